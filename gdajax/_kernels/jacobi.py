"""Eigenvalues of many small symmetric matrices, side by side in array operations."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gdajax._kernels.arithmetic import divide, take

MOST_SWEEPS = 16


def _next_round(size: int) -> np.ndarray[tuple[int], np.dtype[np.int32]]:
    """The seating of a round-robin tournament, in which place i meets place i + size/2."""
    order, half = np.arange(size, dtype=np.int32), size // 2
    ring = np.r_[order[1:half], order[half:][::-1]]
    order[ring] = np.roll(ring, 1)
    return order


def diagonalise(matrices: Array, vectors: Array) -> tuple[Array, Array]:
    """The eigenvalues `(d, b)` of matrices `(d, d, b)`, and vectors `(d, m, b)` in their axes.

    Jacobi's rotations take d/2 pairs at a time. They keep the small eigenvalues of a matrix whose
    large entries have rows of their own. There is no derivative.
    """
    width, odd = len(matrices), len(matrices) % 2
    size, half, eps = width + odd, (width + odd) // 2, float(jnp.finfo(matrices.dtype).eps)
    order = _next_round(size)
    partners = (order + half) % size
    signs = np.where(order < half, -1, 1).astype(matrices.dtype)[:, None]
    places, pairs = np.arange(size, dtype=np.int32), np.arange(half, dtype=np.int32)

    def entries(matrices: Array, rows: np.ndarray, columns: np.ndarray) -> Array:
        return take(matrices.reshape(size * size, -1), jnp.asarray(rows * size + columns))

    def one_round(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        matrices, vectors = state
        first, second = (entries(matrices, at, at) for at in (pairs, pairs + half))
        gap, twice = second - first, 2 * entries(matrices, pairs, pairs + half)
        tangent = divide(twice, gap + jnp.copysign(jnp.sqrt(gap**2 + twice**2), gap))
        tangent = jnp.where(jnp.abs(tangent) <= 1, tangent, jnp.sign(tangent))
        tangent = take(tangent, jnp.asarray(order % half)) * signs
        length = jnp.sqrt(1 + tangent**2)
        cosine, sine = (1 / length)[:, None], (tangent / length)[:, None]

        def rotate(rows: Array) -> Array:
            return cosine * take(rows, jnp.asarray(order)) + sine * take(
                rows, jnp.asarray(partners)
            )

        return rotate(rotate(matrices).swapaxes(0, 1)), rotate(vectors)

    def unsettled(state: tuple[Array, tuple[Array, Array]]) -> Array:
        sweeps, (matrices, _) = state
        sizes = jnp.abs(entries(matrices, places, places))
        sizes = jnp.sqrt(sizes + jnp.minimum(sizes.max(0, keepdims=True), 1))
        large = jnp.abs(matrices) > 4 * eps * sizes[:, None] * sizes[None]
        return (sweeps < MOST_SWEEPS) & (large & ~np.eye(size, dtype=bool)[..., None]).any()

    def sweep(state: tuple[Array, tuple[Array, Array]]) -> tuple[Array, tuple[Array, Array]]:
        return state[0] + 1, lax.fori_loop(0, size - 1, one_round, state[1])

    spare, none = (0, odd), (0, 0)
    start = jnp.pad(matrices, [spare, spare, none]), jnp.pad(vectors, [spare, none, none])
    # After a whole sweep, every row is back in its place.
    matrices, vectors = lax.while_loop(unsettled, sweep, (jnp.int32(0), start))[1]
    return entries(matrices, places, places)[:width], vectors[:width]
