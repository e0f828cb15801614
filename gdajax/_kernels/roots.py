"""Roots of covariance matrices: rows R with RᵀR = Σ.

A matrix of products resolves half the digits that its rows hold, and a root resolves them all.
Nothing here has a gradient.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from gdajax._kernels.arithmetic import diagonals, divide, inverse_sqrt, sqrt, take
from gdajax._kernels.by_class import partial_sums
from gdajax._kernels.devices import from_first, varying_like
from gdajax._kernels.loops import in_small_batches, power_of_two

# A longer block would leave the cache, unless the rows are so wide that it does anyway.
LONGEST_BLOCK = 1024


def triangular_root(rows: Array) -> Array:
    """The upper-triangular root `(..., d, d)` of the same matrix as rows `(..., m, d)`."""
    spare = max(rows.shape[-1] - rows.shape[-2], 0)
    padded = jnp.pad(rows, [(0, 0)] * (rows.ndim - 2) + [(0, spare), (0, 0)])
    return in_small_batches(lambda stack: jnp.linalg.qr(stack, mode="r"), padded)


def cholesky_from_root(rows: Array) -> Array:
    """The Cholesky factors `(..., d, d)` of the matrices that have these roots."""
    upper = triangular_root(rows)
    return upper.mT * jnp.sign(diagonals(upper))[..., None, :]


class Guide(NamedTuple):
    """Roots of correlation matrices whose diagonals were raised by their rounding."""

    upper: Array
    """`(G, d, d)`."""
    sds: Array
    """`(G, d)`."""
    shift: Array
    """The share by which they were raised."""

    @classmethod
    def of(cls, matrices: Array) -> "Guide":
        """Rounding can leave a singular matrix with a negative eigenvalue. The shift grows until
        it outweighs that with a margin: until two attempts in a row succeed."""
        matrices = lax.stop_gradient(matrices)
        scales = inverse_sqrt(diagonals(matrices))
        correlations = matrices * scales[:, :, None] * scales[:, None]
        diagonal = jnp.eye(matrices.shape[-1], dtype=bool)[None]

        def attempt(state: Any) -> Any:
            shift, successes = 4 * state[1], state[2]
            shifted = jnp.where(diagonal, 1 + shift, correlations)
            lower = in_small_batches(lax.linalg.cholesky, shifted)
            return lower, shift, jnp.where(jnp.isnan(lower).any(), 0, successes + 1)

        start = correlations, jnp.asarray(jnp.finfo(matrices.dtype).eps / 4), jnp.int32(0)
        lower, shift, _ = lax.while_loop(
            lambda state: (state[2] < 2) & (state[1] < 1), attempt, varying_like(start, matrices)
        )
        return cls(lower.mT, divide(1, scales), shift)

    def roots(self) -> Array:
        """Those of the raised matrices."""
        return self.upper * self.sds[:, None]

    def whiten(self, rows: Array, group: Array) -> Array:
        """Rows `(n, d)` in units of one root. A column that has no variance there gives 0."""
        width = rows.shape[1]

        def solve(both: Array) -> Array:
            return lax.linalg.triangular_solve(both[..., :width, :], both[..., width:, :])

        standardised = rows * divide(1, take(self.sds, group))[None]
        return in_small_batches(solve, jnp.concatenate([take(self.upper, group), standardised]))


class Tally(NamedTuple):
    """Running statistics of rows that a `Guide` has whitened.

    Long sums drift, by far more than one rounding. Once the rows are whitened, that drift is in
    proportion to the spread in each direction, however small the spread is.
    """

    weights: Array
    """`(K,)`."""
    means: Array
    """`(K, d)`."""
    roots: Array
    """`(G, d, d)`: of the scatters about those means."""

    @classmethod
    def empty(cls, means: Array, matrices: Array) -> "Tally":
        return cls(jnp.zeros_like(means[:, 0]), jnp.zeros_like(means), jnp.zeros_like(matrices))

    def _moved(self, weights: Array, means: Array) -> tuple["Tally", Array]:
        """With more rows in the means. The rows returned have the scatter that a unit of their
        weight adds by lying off the earlier means (Chan, Golub and LeVeque)."""
        total, gaps = self.weights + weights, means - self.means
        moved = self.means + divide(weights, total)[:, None] * gaps
        return Tally(total, moved, self.roots), sqrt(divide(self.weights, total))[:, None] * gaps

    def with_block(self, rows: Array, labels: Array, weights: Array, group: Array) -> "Tally":
        """With whitened rows `(n, d)` that all belong to one root."""
        extended = jnp.pad(rows, [(0, 0), (0, 1)], constant_values=1) * weights[:, None]
        sums = partial_sums(extended, labels, len(self.means), 1)[0]
        means = divide(sums[:, :-1], sums[:, -1:])
        new, gaps = self._moved(sums[:, -1], means)
        rows = sqrt(weights)[:, None] * (rows - take(means - gaps, labels))
        root = triangular_root(jnp.concatenate([take(self.roots, group), rows]))
        return new._replace(roots=lax.dynamic_update_index_in_dim(self.roots, root, group, 0))

    def joined(self, other: "Tally") -> "Tally":
        new, gaps = self._moved(other.weights, other.means)
        gaps = (sqrt(other.weights)[:, None] * gaps).reshape(len(self.roots), -1, gaps.shape[1])
        return new._replace(roots=triangular_root(jnp.hstack([self.roots, other.roots, gaps])))


def add_rows(tally: Tally, guide: Guide, rows: Array, labels: Array, weights: Array) -> Tally:
    """The tally with more rows `(n, d)`.

    They go in blocks that belong to one root each, so all the roots together cost about n·d².
    """
    (count, width), num_groups = rows.shape, len(tally.roots)
    typical = 2 * power_of_two(count // num_groups, 4)
    size = min(count, typical, max(LONGEST_BLOCK, 2 * width))
    groups, order = jnp.zeros_like(labels), jnp.arange(count, dtype=jnp.int32)
    if num_groups > 1:
        groups, order = lax.sort_key_val(labels, order)

    def step(state: tuple[Array, Tally]) -> tuple[Array, Tally]:
        start, tally = state
        places = start + jnp.arange(size, dtype=jnp.int32)
        inside = jnp.minimum(places, count - 1)
        group, chosen = take(groups, inside[0]), take(order, inside)
        own = (places < count) & (take(groups, inside) == group)
        block = guide.whiten(jnp.where(own[:, None], take(rows, chosen), 0), group)
        shares = jnp.where(own, take(weights, chosen), 0)
        tally = tally.with_block(block, take(labels, chosen), shares, group)
        return start + own.sum(dtype=jnp.int32), tally

    start = varying_like((jnp.int32(0), tally), (rows, labels, weights))
    return lax.while_loop(lambda state: state[0] < count, step, start)[1]


def joined_across(tally: Tally, axis_name: Any) -> Tally:
    """The tally of every member's rows, on every member of a named axis."""

    def of_member(member: Array | int) -> Tally:
        return from_first(lax.axis_index(axis_name) == member, tally, axis_name)

    joined: Tally = lax.fori_loop(
        1, lax.axis_size(axis_name), lambda i, total: total.joined(of_member(i)), of_member(0)
    )
    return joined
