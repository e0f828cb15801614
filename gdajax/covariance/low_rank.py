"""Covariance matrices that are diagonal plus low rank. Nothing here forms a d×d matrix unasked.

    Σ_g = noise_g·diag(unit) + Σ_i loadings_gi·b_i·b_iᵀ

For wide data, the b_i are the training residuals, common to all classes, and the structure holds
the full covariances exactly. For `LowRank(rank)`, each class has its own leading axes.
"""

import numbers
from dataclasses import dataclass, replace
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from gdajax._kernels.arithmetic import divide, inverse_sqrt, matmul, sqrt
from gdajax._kernels.cholesky import inverse_cholesky, least_variance
from gdajax._kernels.devices import typed_alike
from gdajax._kernels.distances import Scorer, diagonal_distances
from gdajax._kernels.products import multiply_by_group
from gdajax._pytree import pytree, static
from gdajax.covariance.base import Covariance, Factor, worst_inflation
from gdajax.covariance.full import FullCovariance, FullFactor
from gdajax.covariance.support import Support


@dataclass(frozen=True)
class LowRank:
    """A value for `covariance=`: each class is a subspace of `rank` dimensions plus noise.

    This is probabilistic PCA for each class, on features divided by their pooled within-class
    standard deviations. A model takes K·rank·d numbers in place of K·d².
    """

    rank: int

    def __post_init__(self) -> None:
        if not isinstance(self.rank, numbers.Integral) or self.rank < 1:
            raise ValueError(f"LowRank needs a whole rank of at least 1, not {self.rank!r}.")


@pytree
class LowRankCovariance(Covariance):
    basis: Float[Array, "#g r d"]
    loadings: Float[Array, "g r"]
    noise: Float[Array, " g"]
    unit: Float[Array, " d"]
    own_axes: bool = static()
    """Whether each class has its own basis. The classes then pool to a diagonal."""

    correlated = True

    def _low_rank_variances(self) -> Array:
        return matmul(self.loadings[:, None], self.basis**2)[:, 0]

    def _gram(self, inverse_sds: Array) -> Array:
        standardised = self.basis * inverse_sds[None, None]
        return matmul(standardised, standardised.mT)

    def variances(self) -> Array:
        return self._low_rank_variances() + self.noise[:, None] * self.unit[None]

    def dense(self) -> Array:
        spanned = matmul((self.loadings[..., None] * self.basis).mT, self.basis)
        return FullCovariance(spanned).add_diagonal(self.noise, self.unit).entries

    def apply(self, vectors: Array) -> Array:
        spanned = matmul(matmul(vectors[None], self.basis.mT) * self.loadings[:, None], self.basis)
        return spanned + self.noise[:, None, None] * (vectors * self.unit[None])[None]

    def scaled(self, factors: Array) -> Self:
        return replace(self, loadings=self.loadings * factors[:, None], noise=self.noise * factors)

    def plus(self, other: Self) -> Self:
        wider = self if len(self.basis) >= len(other.basis) else other
        return replace(
            wider, loadings=self.loadings + other.loadings, noise=self.noise + other.noise
        )

    def pooled(self, shares: Array) -> Self:
        if len(self.basis) == 1:
            loadings, noise = matmul(shares[None], self.loadings), matmul(shares[None], self.noise)
            return replace(self, loadings=loadings, noise=noise)
        level = _mean_ratio(matmul(shares, self.variances()), self.unit)
        flat = jnp.zeros_like(self.loadings[:1])
        return replace(self, basis=self.basis[:1], loadings=flat, noise=level[None])

    def add_diagonal(self, amounts: Array, variances: Array) -> Self:
        # There is one diagonal for all classes. A new one takes over, and the old one, which is
        # zero or the same in every use that the library makes, is carried at its mean level.
        unit = jnp.where((amounts == 0).all() & (self.noise != 0).any(), self.unit, variances)
        return replace(self, noise=self.noise * _mean_ratio(self.unit, unit) + amounts, unit=unit)

    def square_trace(self, inverse_sds: Array) -> Array:
        precisions = inverse_sds[None] ** 2
        diagonal = self.noise[:, None] * (self.unit[None] * precisions)
        crossed = diagonal * (diagonal + 2 * (self._low_rank_variances() * precisions))
        squares = matmul(self.loadings[:, None], self._gram(inverse_sds) ** 2)[:, 0]
        return (squares * self.loadings).sum(-1) + crossed.sum(-1)

    def rescaled(self, scales: Array) -> Self:
        return replace(self, basis=self.basis * scales[None, None], unit=self.unit * scales**2)

    def most_independent(self) -> int | None:
        return None if self.own_axes else self.basis.shape[1]

    def may_have_dependence(self, support: Support, deviations: Array) -> Array:
        # Columns can only be combinations of a few others if the class means differ within the
        # span of the residuals. A slight ridge measures the part that lies outside it.
        ridge, variances = 1e-3, self.variances()[0]
        factor, _ = self.add_diagonal(jnp.full_like(self.noise, ridge), variances).factor(support)
        outside = ridge * (factor.solve(deviations[None])[0] * deviations).sum()
        return outside <= 0.1 * divide(deviations**2, variances[None]).sum()

    def strengths(self) -> Array:
        """√(loadings/noise). The floor gives a zero loading its true, finite derivative."""
        return jnp.sqrt(divide(self.loadings, self.noise[:, None]) + 1e-18)

    def factor(self, support: Support) -> tuple["LowRankFactor", Array]:
        rank = self.basis.shape[1]

        def by_woodbury() -> tuple[Array, Array]:
            strengths = self.strengths()
            gram = self._gram(inverse_sqrt(jnp.where(support.kept, self.unit, 0)))
            spanned = FullCovariance(gram * strengths[:, :, None] * strengths[:, None])
            capacitance = spanned.add_diagonal(jnp.ones_like(self.noise), jnp.ones_like(gram[0, 0]))
            core, failure = inverse_cholesky(capacitance.entries)
            diagonal = self.noise[:, None] * self.unit[None]
            ratios = jnp.where(support.kept[None], divide(self.variances(), diagonal), 0)
            usable = diagonal >= least_variance(diagonal.dtype)
            inflation = jnp.where(jnp.isinf(failure), failure, ratios.max(-1))
            return core, lax.stop_gradient(worst_inflation(support.kept, usable, inflation))

        def by_columns() -> tuple[Array, Array]:
            columns = support.first_kept(rank)
            few = replace(self, basis=self.basis[..., columns], unit=self.unit[columns])
            dense = FullCovariance(few.dense())
            padding = jnp.arange(rank) >= support.size
            factor, inflation = dense.factor(dense.whole_support().without(padding))
            return factor.whitening, inflation

        core, inflation = lax.cond(support.size <= rank, *typed_alike(by_columns, by_woodbury))
        return LowRankFactor(self, core, support), inflation


def _mean_ratio(values: Array, unit: Array) -> Array:
    return divide(divide(values, unit).sum(), (unit > 0).sum(dtype=unit.dtype))


@pytree
class LowRankFactor(Factor):
    """Woodbury's identity, or a dense factor when no more than r columns are kept.

    The first needs noise; the second holds the exact fit of wide data that has few live columns.
    With U the basis in units of the noise, Σ ∝ I + UᵀU and Σ⁻¹ ∝ I − Uᵀ(I + UUᵀ)⁻¹U.
    """

    source: LowRankCovariance
    core: Float[Array, "g r r"]
    """The inverse Cholesky factor of I + UUᵀ, or of the kept columns' covariance."""
    support: Support

    @property
    def _by_columns(self) -> Array:
        return self.support.size <= self.core.shape[-1]

    def _inverse_units(self) -> Array:
        return inverse_sqrt(jnp.where(self.support.kept, self.source.unit, 0))[None, None]

    def _inverse_noise(self) -> Array:
        return jnp.where(self._by_columns, 0, inverse_sqrt(self.source.noise))[:, None, None]

    def _sign(self) -> Array:
        return jnp.where(self._by_columns, 1, -(self._inverse_noise() ** 2))

    def _reduce(self, vectors: Array) -> Array:
        """From vectors `(#G, n, d)` to the core's whitened coordinates `(G, n, r)`."""
        spanned = matmul(vectors * self._inverse_units() ** 2, self.source.basis.mT)
        chosen = vectors[..., self.support.first_kept(self.core.shape[-1])]
        reduced = jnp.where(self._by_columns, chosen, spanned * self.source.strengths()[:, None])
        return matmul(reduced, self.core.mT)

    def _lift(self, reduced: Array, units: Array) -> Array:
        """Back from `(G, n, r)` to `(G, n, d)`."""
        spanned = matmul(reduced * self.source.strengths()[:, None], self.source.basis) * units
        columns = self.support.first_kept(self.core.shape[-1])
        return jnp.where(
            self._by_columns, jnp.zeros_like(spanned).at[..., columns].add(reduced), spanned
        )

    def log_det(self) -> Array:
        rank = self.core.shape[-1]
        padding = self._by_columns & (jnp.arange(rank) >= self.support.size)
        core = FullFactor(self.core, Support.whole(self.core[0, 0], None).without(padding))
        scales = (self._inverse_noise() * self._inverse_units())[:, 0]
        return core.log_det() - 2 * jnp.log(jnp.where(scales == 0, 1, scales)).sum(-1)

    def whiten(self, vectors: Array) -> Array:
        # With LLᵀ = I + UUᵀ, a square root of the precision is I − Uᵀ(I + Lᵀ)⁻¹L⁻¹U.
        reduced, units = self._reduce(vectors), self._inverse_units()
        shifted = (
            jnp.where(self._by_columns, 0, self.core)
            + jnp.eye(self.core.shape[-1], dtype=self.core.dtype)[None]
        )
        rooted = lax.linalg.triangular_solve(shifted, matmul(reduced, self.core), lower=True)
        spanned = self._lift(
            jnp.where(self._by_columns, reduced, -rooted * self._inverse_noise()), units
        )
        return vectors * units * self._inverse_noise() + spanned

    def solve(self, vectors: Array) -> Array:
        precisions = self._inverse_units() ** 2
        spanned = self._lift(matmul(self._reduce(vectors), self.core), precisions)
        return vectors * precisions * self._inverse_noise() ** 2 + self._sign() * spanned

    def distances(self, means: Array) -> Scorer:
        diagonal = diagonal_distances((self._inverse_noise() * self._inverse_units())[:, 0], means)
        centres = self._reduce(means[:, None])

        def distances(x: Array) -> Array:
            spanned = (self._sign() * (self._reduce(x[None]) - centres) ** 2).sum(-1)
            return jnp.maximum(diagonal(x) + spanned.T, 0)

        return distances

    def distance_cost(self) -> int:
        # A chunk should hold enough rows to be worth a pass over the basis.
        return self.source.loadings.size + min(len(self.source.unit), 2**13)

    def draw(self, key: Array, groups: Array) -> Array:
        source, (first, second) = self.source, jax.random.split(key)
        groups = jnp.minimum(groups, len(source.noise) - 1)
        rank, width = source.basis.shape[1:]
        scores = jax.random.normal(first, (len(groups), rank), source.unit.dtype)
        noise = jax.random.normal(second, (len(groups), width), source.unit.dtype)
        spanned = multiply_by_group(scores * sqrt(source.loadings)[groups], source.basis, groups)
        return spanned + noise * sqrt(source.noise)[groups, None] * sqrt(source.unit)[None]

    def covariance(self) -> LowRankCovariance:
        return self.source

    def of_group(self, group: Array) -> Self:
        source = self.source
        basis = source.basis if len(source.basis) == 1 else source.basis[group][None]
        loadings, noise = source.loadings[group][None], source.noise[group][None]
        source = replace(source, basis=basis, loadings=loadings, noise=noise)
        return replace(self, source=source, core=self.core[group][None])

    def condition(self) -> Array:
        # Either way, this is the ratio of the core's extreme eigenvalues, or its largest to 1.
        rank = self.core.shape[-1]
        padding = jnp.arange(rank) >= self.support.size
        dense = FullFactor(self.core, Support.whole(self.core[0, 0], rank).without(padding))
        smallest = jnp.linalg.svd(self.core, compute_uv=False)[:, -1]
        return jnp.where(self._by_columns, dense.condition(), smallest**-2)
