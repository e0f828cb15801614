"""A covariance kind in one file."""

from dataclasses import dataclass

import jax.numpy as jnp

import gdajax as gda


@dataclass(frozen=True)
class Exchangeable(gda.Kind):
    """One variance for all columns and one covariance for all pairs, as for repeated measures."""

    statistics = "full"
    supports = ("em",)

    def constrain(self, moments):
        # The likelihood is greatest at the means of the entries on and off the diagonal.
        matrices = moments.covariance.dense()
        diagonal = jnp.eye(matrices.shape[-1], dtype=bool)
        on = matrices.mean((1, 2), keepdims=True, where=diagonal)
        off = matrices.mean((1, 2), keepdims=True, where=~diagonal)
        return moments.covariance.from_products(jnp.where(diagonal, on, off))

    def num_parameters(self, width, count):
        return count * jnp.minimum(width, 2)
