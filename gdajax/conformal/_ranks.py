"""Where a new score falls among those of n other rows. Here a high score is a strange one.

If all n + 1 rows are exchangeable, p = (1 + the number of scores at least as high)/(n + 1) is at
most α with a chance of at most α.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from gdajax._base.arrays import AnyArray, float_type


class Rate(NamedTuple):
    """An error rate α, and how far rounding may have lowered it.

    A level such as 0.9 is not a binary fraction. Without the slack, ten rows would ask for rank 10
    where it happens to round up.
    """

    value: AnyArray
    slack: AnyArray | float = 0.0

    @classmethod
    def missed_by(cls, level: AnyArray) -> "Rate":
        """1 − level. A host number is subtracted before it is narrowed, which keeps its digits."""
        given = level.dtype if level.dtype.kind == "f" else float_type(level)
        return cls(1 - level, float(jnp.finfo(given).eps) / 4)

    def of(self, count: Array) -> Array:
        """α·count, raised just enough that it is not under a whole number that it should equal."""
        rounding = float(jnp.finfo(jnp.result_type(self.value)).eps)
        return (self.value * (1 + 2 * rounding) + self.slack).astype(count.dtype) * count


class Ranked(NamedTuple):
    """Scores from the highest down, and their weights."""

    scores: Float[Array, " n"]
    weights: Float[Array, " n"]

    @classmethod
    def of(cls, scores: Array, weights: Array) -> tuple["Ranked", Array]:
        """The ranking, and the row from which each entry comes. Rows of weight 0 go last."""
        scores = jnp.where(weights != 0, scores, -jnp.inf)
        order = jnp.argsort(-lax.stop_gradient(scores))
        return cls(scores[order], lax.stop_gradient(weights[order]).astype(float)), order

    def threshold(self, rate: Rate) -> Float[Array, ""]:
        """The value above which p ≤ α: the score of rank ⌈(n + 1)·(1 − α)⌉ from below, or inf."""
        allowed = rate.of(1 + self.weights.sum())
        too_many = (1 + jnp.cumsum(self.weights) > allowed) & (self.weights > 0)
        found = jnp.where(allowed < 1, jnp.inf, self.scores[too_many.argmax()])
        return jnp.where(jnp.isnan(allowed), jnp.nan, found)

    def p_values(self, scores: Array) -> Array:
        """p for each new score. A tie counts as higher, and NaN gives NaN."""
        counts = 1 + jnp.append(0, jnp.cumsum(self.weights))
        places = jnp.searchsorted(-self.scores, -scores, side="right")
        # XLA would multiply by the reciprocal of a single total, and 5/100 could then exceed 0.05.
        shares = counts / jnp.maximum(counts, counts[-1])
        return jnp.where(jnp.isnan(scores), jnp.nan, shares[places])
