"""Covariance matrices that are a multiple of the identity."""

from typing import Self

import jax.numpy as jnp
from jaxtyping import Array, Float

from gdajax._base.pytree import pytree, static
from gdajax.covariance.diagonal import IndependentCovariance


@pytree
class SphericalCovariance(IndependentCovariance):
    entries: Float[Array, " g"]
    num_features: int = static()

    axes = 0

    @classmethod
    def of(cls, entries: Array, num_features: int) -> Self:
        return cls(entries, num_features)

    @classmethod
    def from_products(cls, products: Array) -> Self:
        return cls(products.mean(-1), products.shape[-1])

    def variances(self) -> Array:
        return jnp.broadcast_to(self.entries[..., None], (*self.entries.shape, self.num_features))

    def as_variances(self, values: Array) -> Array:
        return jnp.broadcast_to(values.mean(), values.shape)
