"""Rows in blocks of one class each, so that all classes are worked on at once in n·d² time."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from gdajax._kernels.arithmetic import divide, matmul, take
from gdajax._kernels.grouping import group_rows
from gdajax._kernels.loops import power_of_two
from gdajax._kernels.platforms import tuned

SHORTEST_BLOCK, LONGEST_BLOCK = 16, 512
FARTHEST = 1e12


class Table(NamedTuple):
    """Weighted rows. A place that holds no row has weight 0."""

    x: Float[Array, "blocks size d"]
    weights: Float[Array, "blocks size"]
    classes: Int[Array, " blocks"] | None
    """The class of each block; None if block k is class k."""
    num_classes: int

    @classmethod
    def of(cls, x: Array, labels: Array, weights: Array, num_classes: int) -> tuple[Self, Array]:
        """The rows that have weight, and the number of the row in each place, or −1."""
        size = max(len(x) // (4 * num_classes), min(x.shape[1], len(x) // num_classes))
        size = power_of_two(min(size, LONGEST_BLOCK), SHORTEST_BLOCK)
        # Rows without weight go last, so they move no other row and change no random choice.
        labels = jnp.where(weights > 0, labels, num_classes)
        blocks = tuned(lambda tuning, own: group_rows(tuning, own, num_classes + 1, size), labels)
        places = jnp.maximum(blocks.rows, 0)
        weights = jnp.where(blocks.rows >= 0, take(weights, places), 0)
        x = jnp.where(weights[..., None] > 0, take(x, places), 0)
        classes = jnp.minimum(blocks.classes, num_classes - 1)
        return cls(x, weights, classes, num_classes), blocks.rows

    def by_class(self, values: Array) -> Array:
        """Totals for each class, of values for each block."""
        if self.classes is None:
            return values
        return jax.ops.segment_sum(values, self.classes, self.num_classes, mode="promise_in_bounds")

    def total(self, values: Array) -> Array:
        """Totals for each class, of values for each row."""
        return self.by_class(values.sum(1))

    def spread(self, values: Array) -> Array:
        """Values for each class, or one for all, with axes `(blocks, 1, ...)` to meet the rows."""
        if self.classes is None or len(values) == 1:
            return values[:, None]
        return take(values, self.classes)[:, None]

    def mapped(self, centres: Array, maps: Array) -> Array:
        """The rows less their class's centre, times matrices `(G, d, d)` or diagonals `(G, d)`."""
        residuals = self.x - self.spread(centres)
        if maps.ndim == 2:
            return residuals * self.spread(maps)
        return matmul(residuals, maps[0] if len(maps) == 1 else self.spread(maps)[:, 0])

    def with_cells(self, x: Array) -> "Table":
        """The same rows in other coordinates, held where their squares stay finite in float32."""
        x = jnp.where(self.weights[..., None] > 0, jnp.clip(x, -FARTHEST, FARTHEST), 0)
        return self._replace(x=x)

    def earlier(self, values: Array) -> Array:
        """For each row, the total of the values of the rows before it in its class."""
        running = jnp.cumsum(values.ravel()).reshape(values.shape) - values
        totals = self.total(values)
        return running - self.spread(jnp.cumsum(totals) - totals)

    def sample(self, uniforms: Float[Array, " size"]) -> "Table":
        """One row from each of so many equal runs of a class, or all the rows of a smaller one."""
        size, live = len(uniforms), self.weights > 0
        counts = self.total(live.astype(jnp.int32))[:, None]
        lengths = -(-counts // live.shape[1]) * live.shape[1]
        whole, extra = jnp.divmod(jnp.maximum(counts, size), size)
        runs = jnp.arange(size + 1, dtype=jnp.int32)[None]
        edges = runs * whole + runs * extra // size
        ranks = edges[:, :-1] + (uniforms[None] * jnp.diff(edges)).astype(jnp.int32)
        places = jnp.where(ranks < counts, jnp.cumsum(lengths, 0) - lengths + ranks, 0)
        weights = jnp.where(ranks < counts, take(self.weights.ravel(), places), 0)
        x = take(self.x.reshape(live.size, -1), places)
        return Table(jnp.where(weights[..., None] > 0, x, 0), weights, None, self.num_classes)

    def quantile(self, values: Array, weights: Array, quota: Array) -> Array:
        """In each class, the least of the values at which their weights add up to the quota.

        It is found bit by bit, several times sooner than by a sort.
        """
        bits = jnp.finfo(values.dtype).bits
        signed = jnp.dtype(f"int{bits}")
        sign = jnp.asarray(jnp.iinfo(signed).min, signed)

        def flipped(codes: Array) -> Array:
            """With these bits flipped, floats sort as the integers do."""
            return jnp.where(codes < 0, ~codes ^ sign, codes)

        codes = flipped(lax.bitcast_convert_type(values, signed))

        def step(bit: Array, found: Array) -> Array:
            trial = found ^ lax.shift_right_logical(sign, bit.astype(signed))
            below = self.total(jnp.where(codes < self.spread(trial), weights, 0))
            return jnp.where(below < quota, trial, found)

        start = jnp.full((self.num_classes, *values.shape[2:]), sign)
        found = lax.bitcast_convert_type(flipped(lax.fori_loop(0, bits, step, start)), values.dtype)
        # The quota of an empty class is met at once, and one that rounding has raised never is.
        return jnp.where(jnp.isnan(found), jnp.where(quota > 0, jnp.inf, 0), found)

    def lowest(self, scores: Array, quota: Array, *, in_order: bool = False) -> Array:
        """The weights, cut down in each class to the quota that has the lowest scores.

        Rows that tie for the last places share them, or else take them `in_order`.
        """
        scores = scores.astype(jnp.float32)
        last = self.spread(self.quantile(scores, self.weights, quota))
        inside, tied = (
            jnp.where(side, self.weights, 0) for side in (scores < last, scores == last)
        )
        left = quota - self.total(inside)
        if in_order:
            return inside + jnp.clip(self.spread(left) - self.earlier(tied), 0, tied)
        return inside + tied * self.spread(jnp.minimum(divide(left, self.total(tied)), 1))
