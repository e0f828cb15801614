"""Unrestricted covariance matrices."""

from dataclasses import replace
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from gdajax._kernels.arithmetic import einsum, inverse_sqrt, matmul
from gdajax._kernels.cholesky import inverse_cholesky, invert_lower, least_variance, singular_below
from gdajax._kernels.distances import Scorer
from gdajax._kernels.products import multiply_by_group
from gdajax._kernels.triangular import triangular_cost, triangular_distances
from gdajax._pytree import pytree
from gdajax.covariance.base import Factor, StoredCovariance, worst_inflation
from gdajax.covariance.support import Support


def _diagonal_matrices(diagonals: Array) -> Array:
    """`(G, d)` to `(G, d, d)`."""
    return jnp.where(jnp.eye(diagonals.shape[-1], dtype=bool)[None], diagonals[:, None], 0)


def _both_sides(matrices: Array, scales: Array) -> Array:
    return matrices * scales[:, :, None] * scales[:, None, :]


@pytree
class FullCovariance(StoredCovariance):
    entries: Float[Array, "g d d"]

    kind = "full"
    axes = 2
    correlated = True

    @classmethod
    def of(cls, entries: Array, num_features: int) -> Self:
        return cls(entries)

    @classmethod
    def from_rows(cls, rows: Array, weights: Array) -> Self:
        return cls(einsum("gmi,gmj->gij", weights[..., None] * rows, rows))

    def variances(self) -> Array:
        diagonals: Array = jnp.diagonal(self.entries, axis1=-2, axis2=-1)
        return diagonals

    def dense(self) -> Array:
        return self.entries

    def apply(self, vectors: Array) -> Array:
        return matmul(vectors[None], self.entries)

    def add_diagonal(self, amounts: Array, variances: Array) -> Self:
        return self._with(self.entries + _diagonal_matrices(amounts[:, None] * variances[None]))

    def square_trace(self, inverse_sds: Array) -> Array:
        return (self.rescaled(inverse_sds).entries ** 2).sum((1, 2))

    def rescaled(self, scales: Array) -> Self:
        return self._with(_both_sides(self.entries, scales[None]))

    def factor(self, support: Support) -> tuple["FullFactor", Array]:
        variances = self.variances()
        usable = variances >= least_variance(variances.dtype)
        live = usable & support.kept[None]
        inverse_sds = inverse_sqrt(jnp.where(live, variances, 0))
        # A dropped column enters as an independent one of unit variance, and leaves as zeros.
        stand_ins = _diagonal_matrices((~live).astype(variances.dtype))
        whitening, inflation = inverse_cholesky(_both_sides(self.entries, inverse_sds) + stand_ins)
        factor = FullFactor(whitening * inverse_sds[:, None], support)
        return factor, worst_inflation(support.kept, usable, inflation)

    def most_independent(self) -> int:
        return self.entries.shape[-1]

    def may_have_dependence(self, support: Support, deviations: Array) -> Array:
        return self.factor(support)[1][0] * singular_below(deviations.dtype) >= 1


@pytree
class FullFactor(Factor):
    whitening: Float[Array, "g d d"]
    """The inverse Cholesky factors, with zeros for dropped columns. The lower triangle is read."""
    support: Support

    @classmethod
    def from_cholesky(cls, lower: Float[Array, "g d d"]) -> Self:
        """From L with Σ = LLᵀ, without forming Σ."""
        return cls(invert_lower(lower), Support.whole(lower[0, 0], lower.shape[-1]))

    def _triangle(self) -> Array:
        return jnp.tril(self.whitening)

    def cholesky(self) -> Float[Array, "g d d"]:
        """L with Σ = LLᵀ over all columns."""
        dropped = _diagonal_matrices((~self.support.kept).astype(self.whitening.dtype)[None])
        return self.support.extend((invert_lower(self._triangle() + dropped) - dropped).mT).mT

    def log_det(self) -> Array:
        diagonals = jnp.diagonal(self.whitening, axis1=-2, axis2=-1)
        return -2 * jnp.log(jnp.where(self.support.kept[None], diagonals, 1)).sum(-1)

    def whiten(self, vectors: Array) -> Array:
        return matmul(vectors, self._triangle().mT)

    def solve(self, vectors: Array) -> Array:
        # In this order neither product transposes the matrix, which costs more than they do.
        return matmul(matmul(self._triangle(), vectors.mT).mT, self._triangle())

    def distances(self, means: Array) -> Scorer:
        return triangular_distances(self._triangle(), means)

    def distance_cost(self) -> int:
        return triangular_cost(*self.whitening.shape[:2])

    def draw(self, key: Array, groups: Array) -> Array:
        shape = (len(groups), self.whitening.shape[-1])
        noise = jax.random.normal(key, shape, self.whitening.dtype)
        return multiply_by_group(noise, self.cholesky().mT, groups)

    def covariance(self) -> FullCovariance:
        lower = self.cholesky()
        return FullCovariance(matmul(lower, lower.mT))

    def of_group(self, group: Array) -> Self:
        return replace(self, whitening=self.whitening[group][None])

    def condition(self) -> Array:
        covariance, kept = self.covariance(), self.support.kept[None]
        inverse_sds = inverse_sqrt(jnp.where(kept, covariance.variances(), 0))
        stand_ins = _diagonal_matrices((~kept).astype(inverse_sds.dtype))
        values = jnp.linalg.eigvalsh(_both_sides(covariance.entries, inverse_sds) + stand_ins)
        condition: Array = values[:, -1] / jnp.abs(values[:, 0])
        return condition
