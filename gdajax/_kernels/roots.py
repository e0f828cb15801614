"""Roots of covariance matrices: rows R with RᵀR = Σ.

A matrix of products resolves half the digits that its rows hold, and a root resolves them all.
Nothing here has a gradient.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from gdajax._kernels.arithmetic import divide, inverse_sqrt, take
from gdajax._kernels.devices import varying_like
from gdajax._kernels.loops import power_of_two

# A longer block would round its sums too coarsely, unless the rows are as wide.
LONGEST_BLOCK = 1024


def triangular_root(rows: Array) -> Array:
    """The upper-triangular root `(..., d, d)` of the same matrix as rows `(..., m, d)`."""
    spare = max(rows.shape[-1] - rows.shape[-2], 0)
    padded = jnp.pad(lax.stop_gradient(rows), [(0, 0)] * (rows.ndim - 2) + [(0, spare), (0, 0)])
    root: Array = jnp.linalg.qr(padded, mode="r")
    return root


def shifted_root(matrices: Array) -> tuple[Array, Array]:
    """Roots of matrices `(G, d, d)` whose variances are raised by their rounding, and that share.

    Rounding can leave a singular matrix with a negative eigenvalue. The share grows until it
    outweighs that with a margin: until two attempts in a row succeed.
    """
    matrices = lax.stop_gradient(matrices)
    scales = inverse_sqrt(jnp.diagonal(matrices, axis1=1, axis2=2))
    correlations = matrices * scales[:, :, None] * scales[:, None]
    diagonal = jnp.eye(matrices.shape[-1], dtype=bool)[None]

    def attempt(state: Any) -> Any:
        shift, successes = 4 * state[1], state[2]
        shifted = jnp.where(diagonal, 1 + shift, correlations)
        lower = lax.linalg.cholesky(shifted, symmetrize_input=False)
        return lower, shift, jnp.where(jnp.isnan(lower).any(), 0, successes + 1)

    start = correlations, jnp.asarray(jnp.finfo(matrices.dtype).eps / 4), jnp.int32(0)
    lower, shift, _ = lax.while_loop(
        lambda state: (state[2] < 2) & (state[1] < 1), attempt, varying_like(start, matrices)
    )
    return lower.mT * divide(1, scales)[:, None], shift


def block_size(num_rows: int, width: int, num_groups: int) -> int:
    """How many rows `add_rows` takes into a root at a time."""
    typical = 2 * power_of_two(num_rows // num_groups, 4)
    return min(num_rows, typical, max(LONGEST_BLOCK, 2 * width))


def add_rows(roots: Array, rows: Array, groups: Array) -> Array:
    """The roots `(G, d, d)` with each of the rows `(n, d)` added to that of its group.

    Rows go in blocks of one group each, so all the groups together cost about n·d².
    """
    count, size = len(rows), block_size(*rows.shape, len(roots))
    order = jnp.arange(count, dtype=jnp.int32)
    if len(roots) > 1:
        groups, order = lax.sort_key_val(groups, order)

    def step(state: tuple[Array, Array]) -> tuple[Array, Array]:
        start, roots = state
        places = start + jnp.arange(size, dtype=jnp.int32)
        inside = jnp.minimum(places, count - 1)
        group = take(groups, inside[0])
        own = (places < count) & (take(groups, inside) == group)
        block = jnp.where(own[:, None], take(rows, take(order, inside)), 0)
        root = triangular_root(jnp.concatenate([take(roots, group), block]))
        return start + own.sum(dtype=jnp.int32), roots.at[group].set(root)

    start = varying_like((jnp.int32(0), roots), (rows, groups))
    return lax.while_loop(lambda state: state[0] < count, step, start)[1]


def joined_across(roots: Array, axis_name: Any) -> Array:
    """The roots of the sum of every member's matrices, on every member of a named axis."""

    def of_member(member: Array | int) -> Array:
        own: Array = lax.psum(jnp.where(lax.axis_index(axis_name) == member, roots, 0), axis_name)
        return own

    def add(member: Array, total: Array) -> Array:
        return triangular_root(jnp.concatenate([total, of_member(member)], 1))

    joined: Array = lax.fori_loop(1, lax.axis_size(axis_name), add, of_member(0))
    return joined
