"""The loss that a calibrated model's temperature minimises over held-out rows.

It is their log-loss with the model's floor, which bounds what one row can cost. Half a mistake at a
typical margin is added, so that rows without any mistake do not ask for certainty.

Arrays have the rows along their last axis, where a CPU vectorises the sums over few classes.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from gdajax._base.arrays import AnyArray
from gdajax._kernels.arithmetic import computed_once, divide, weighted_sum

REACH = 9.0
"""The logarithm of a temperature is sought within this distance of that of a typical margin."""
COLDEST = 1e-3
"""The least temperature. A lower one could make evidence of rounding errors."""
# A class that lies this many nats behind is out of reach at any temperature that is sought.
HOPELESS = 1e25


def prior_shares(labels: AnyArray, weights: AnyArray, prior: AnyArray) -> Any:
    """The rows' weights, normalised so that each class has the share that the prior gives it."""
    xp: Any = weights.__array_namespace__()
    members = xp.arange(len(prior))[:, None] == labels[None]
    totals = xp.where(members, weights[None], 0).sum(1)
    shares = weights / xp.where(totals == 0, 1, totals)[labels] * prior[labels]
    return shares / xp.where(shares.any(), shares.sum(), 1)


class Margins(NamedTuple):
    """Held-out log-densities, ready to be tempered."""

    behind: Float[Array, "k n"]
    """Each class's, less the row's largest."""
    truth: Float[Array, " n"]
    """That of the row's own class."""
    own: Bool[Array, "k n"]
    shares: Float[Array, " n"]
    prior: Float[Array, " k"]
    floor: Array
    """ε = 1/(2n), for the effective number of rows n. They cannot show a mistake to be rarer."""
    typical: Array
    """The geometric mean of the gaps between the true class and its best rival; 0 without any."""

    @classmethod
    def of(
        cls, scores: Float[Array, "k n"], labels: Array, shares: Array, prior: Array
    ) -> "Margins":
        """A row of share 0 may hold NaN."""
        own = jnp.arange(len(prior))[:, None] == labels[None]
        scores = jnp.where(jnp.isnan(scores) & (shares == 0)[None], 0, scores)
        scores = jnp.where(prior[:, None] == 0, -HOPELESS, jnp.maximum(scores, -HOPELESS))
        truth = scores[labels, jnp.arange(len(labels))]
        rival = jnp.where(own, -HOPELESS, scores).max(0)
        truth, rival = computed_once((truth, rival))
        gaps, largest = jnp.abs(truth - rival), jnp.maximum(truth, rival)
        voices = jnp.where((gaps == 0) | (gaps > HOPELESS / 2), 0, shares)
        logs = voices * jnp.log(jnp.where(voices == 0, 1, gaps))
        typical = voices.any() * jnp.exp(divide(logs.sum(), voices.sum()))
        rows = scores - largest[None], truth - largest, own, shares
        return cls(*rows, prior, (shares**2).sum() / 2, typical)

    def bounds(self) -> tuple[Array, Array]:
        """On the logarithm of the temperature. Rows that say nothing leave it at 1."""
        silent = self.typical == 0
        middle = lax.stop_gradient(jnp.log(jnp.where(silent, 1, self.typical)))
        low, high = middle - REACH * ~silent, middle + REACH * ~silent
        return jnp.maximum(low, math.log(COLDEST)), jnp.maximum(high, math.log(COLDEST))

    def slope(self, log_temperature: Array) -> Array:
        """The derivative of the loss in 1/T. It falls as T grows."""
        sharpness = jnp.exp(-log_temperature)
        odds = jnp.exp(self.behind * sharpness)
        total, expected = (weighted_sum(self.prior, terms) for terms in (odds, odds * self.behind))
        right = (1 - self.floor) * jnp.exp(self.truth * sharpness)
        pulls = divide(right, right + self.floor * total) * (expected / total - self.truth)
        return (self.shares * pulls).sum() + self.floor * self.typical

    def probabilities(self, temperature: Array) -> Float[Array, "k n"]:
        """The calibrated posteriors."""
        odds = jnp.exp(self.behind / temperature)
        scales = computed_once((1 - self.floor) / weighted_sum(self.prior, odds))
        return self.prior[:, None] * (odds * scales[None] + self.floor)
