"""Covariance matrices with independent features."""

from dataclasses import replace
from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from gdajax._base.pytree import pytree
from gdajax._kernels.arithmetic import divide, inverse_sqrt
from gdajax._kernels.cholesky import least_variance
from gdajax._kernels.distances import Polynomial, Scorer, diagonal_distances, diagonal_polynomial
from gdajax.covariance.base import Factor, StoredCovariance, worst_inflation
from gdajax.covariance.support import Support


class IndependentCovariance(StoredCovariance):
    """What the diagonal and the spherical structure have in common."""

    correlated = False

    def dense(self) -> Array:
        return jax.vmap(jnp.diag)(self.variances())

    def apply(self, vectors: Array) -> Array:
        return self.variances()[:, None] * vectors[None]

    def add_diagonal(self, amounts: Array, variances: Array) -> Self:
        return self.plus(self.from_products(variances[None]).scaled(amounts))

    def square_trace(self, inverse_sds: Array) -> Array:
        return (self.rescaled(inverse_sds).entries ** 2).sum(1)

    def rescaled(self, scales: Array) -> "DiagonalCovariance":
        return DiagonalCovariance(self.variances() * scales[None] * scales[None])

    def factor(self, support: Support) -> tuple["DiagonalFactor", Array]:
        variances = self.entries.reshape(len(self.entries), -1)
        usable = variances >= least_variance(variances.dtype)
        factor = DiagonalFactor(inverse_sqrt(jnp.where(usable, variances, 0)), support)
        return factor, worst_inflation(support.kept, usable, jnp.ones_like(variances[:, 0]))


@pytree
class DiagonalCovariance(IndependentCovariance):
    entries: Float[Array, "g d"]

    axes = 1

    @classmethod
    def of(cls, entries: Array, num_features: int) -> Self:
        return cls(entries)

    def variances(self) -> Array:
        return self.entries


@pytree
class DiagonalFactor(Factor):
    inverse_sds: Float[Array, "*batch g d_or_1"]
    """One column wide when every feature has the same variance."""
    support: Support

    def _scales(self) -> Array:
        return jnp.where(self.support.kept[None], self.inverse_sds, 0)

    def log_det(self) -> Array:
        logs = jnp.log(jnp.where(self.inverse_sds == 0, 1, self.inverse_sds))
        return -2 * jnp.where(self.support.kept[None], logs, 0).sum(-1)

    def whiten(self, vectors: Array) -> Array:
        return vectors * self._scales()[:, None]

    def solve(self, vectors: Array) -> Array:
        return self.whiten(self.whiten(vectors))

    def distances(self, means: Array) -> Scorer:
        return diagonal_distances(self._scales(), means)

    def polynomial(self, means: Array) -> Polynomial:
        return diagonal_polynomial(self._scales(), means)

    def distance_cost(self) -> int:
        return len(self.inverse_sds) + len(self.support.mask)

    def draw(self, key: Array, groups: Array) -> Array:
        sds = divide(1, self._scales())
        noise = jax.random.normal(key, (len(groups), sds.shape[1]), sds.dtype)
        return noise * (sds if len(sds) == 1 else sds[groups])

    def covariance(self) -> DiagonalCovariance:
        return DiagonalCovariance(divide(1, self._scales()) ** 2)

    def free(self) -> Array:
        return self.inverse_sds

    def moved(self, free: Array) -> Self:
        return replace(self, inverse_sds=self.inverse_sds * jnp.exp(-free))

    def of_group(self, group: Array) -> Self:
        return replace(self, inverse_sds=self.inverse_sds[group][None])

    def condition(self) -> Array:
        return jnp.ones_like(self.inverse_sds[:, 0])

    def refactor(self, support: Support) -> Self:
        return replace(self, support=support)
