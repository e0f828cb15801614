"""Float32 products on a GPU's bfloat16 units, to float32's accuracy.

A float32 is the sum of three bfloat16s, and six of their nine products matter. Those units
truncate as they add, so this suits short sums, over the features, and not those over the rows.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from gdajax._kernels.arithmetic import einsum

# The parts that meet, with 0 the largest. Small terms come first, before the sum can swamp them.
ROW_PARTS, MATRIX_PARTS = (2, 1, 0, 1, 0, 0), (0, 1, 2, 0, 1, 0)


@functools.cache
def splitting_pays() -> bool:
    """Whether the default device multiplies bfloat16 well over six times as fast as float32.

    NVIDIA's data-centre GPUs do from the A100 on. Its desktop ones do not.
    """
    capability = str(getattr(jax.local_devices()[0], "compute_capability", ""))
    return capability in ("8.0", "9.0") or capability.startswith("10.")


def _side_by_side(array: Array, order: tuple[int, ...]) -> Array:
    parts = []
    for _ in range(3):
        # The compiler may skip a cast to bfloat16 and back, but not this.
        parts.append(lax.reduce_precision(array, exponent_bits=8, mantissa_bits=7))
        array -= parts[-1]
    joined = jnp.concatenate([parts[i].astype(jnp.bfloat16) for i in order], -1)
    # Fused into the product, the parts would be worked out again for every tile.
    written: Array = lax.optimization_barrier(joined)
    return written


def product_with(matrix: Array, split: bool) -> Callable[[Array], Array]:
    """The function from rows `(n, d)` to `rows @ matrix.T`. If split, it has no derivative."""
    if not split:
        return lambda rows: einsum("nd,md->nm", rows, matrix)
    parts = _side_by_side(matrix, MATRIX_PARTS)
    return lambda rows: jnp.einsum(
        "nd,md->nm", _side_by_side(rows, ROW_PARTS), parts, preferred_element_type=jnp.float32
    )
