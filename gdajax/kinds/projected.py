"""The kind of a model that is LDA on a few projections of its columns."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from gdajax.covariance import Covariance, Moments
from gdajax.kinds.base import Kind


@dataclass(frozen=True)
class Projected(Kind):
    """One covariance that is estimated along `rank` directions, and only filled in off them.

    Distances off those directions have no known distribution, so it supports no p-values.
    """

    rank: int

    statistics = "full"
    supports = ("train", "rescaling")
    compact = True

    def constrain(self, moments: Moments) -> Covariance:
        raise TypeError(f"{self} is the kind of a model from fit_lasso. No other fit takes it.")

    def num_parameters(self, width: Array, count: Array) -> Array:
        # The directions are as many numbers as the differences of the means, which are counted.
        rank = jnp.minimum(width, self.rank)
        return count * (rank * (rank + 1) // 2)
