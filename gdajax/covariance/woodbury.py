"""Covariance matrices that are diagonal plus low rank. Nothing here forms a d×d matrix unasked.

    Σ_g = noise_g·diag(unit) + diag(extra_g) + Σ_i loadings_gi·b_i·b_iᵀ

For wide data, the b_i are the training residuals, common to all classes, and the structure holds
the full covariances exactly. In a subspace model, each class has its own leading axes.
"""

from dataclasses import replace
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from gdajax._base.pytree import pytree, static
from gdajax._kernels.arithmetic import divide, inverse_sqrt, matmul, sqrt
from gdajax._kernels.cholesky import inverse_cholesky, least_share, least_variance
from gdajax._kernels.control import branch
from gdajax._kernels.devices import typed_alike
from gdajax._kernels.distances import Scorer, diagonal_distances
from gdajax._kernels.products import multiply_by_group
from gdajax.covariance.base import Covariance, Factor, worst_inflation
from gdajax.covariance.full import FullCovariance, FullFactor
from gdajax.covariance.support import Support

# A class that borrows the axes of all K classes takes (K·rank)² numbers. This bounds their sum.
MOST_POOLED_ENTRIES = 2**26


@pytree
class WoodburyCovariance(Covariance):
    basis: Float[Array, "#g r d"]
    loadings: Float[Array, "g r"]
    noise: Float[Array, " g"]
    unit: Float[Array, " d"]
    extra: Float[Array, "g d"]
    """The part of the diagonal that is no multiple of `unit`. While it is 0, as it mostly is,
    classes with a common basis share their products with it."""
    own_axes: bool = static()
    """Whether the basis holds the classes' leading axes, and not the residuals."""
    keeps_shape: bool = static(default=False)
    """Whether classes with a basis each pool to their variances alone, so that borrowing from the
    pool changes no shape. Empty classes and the fallback, which are found at run time, need it."""

    correlated = True

    @classmethod
    def of(cls, basis: Array, loadings: Array, noise: Array, unit: Array, own_axes: bool) -> Self:
        """A fit's textbook estimate, whose diagonals are multiples of `unit`."""
        extra = jnp.zeros_like(jnp.outer(noise, unit))
        return cls(basis, loadings, noise, unit, extra, own_axes, keeps_shape=True)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"extra": no_extra(state)} | state)  # Older pickles lack that field.

    def diagonal(self) -> Float[Array, "g d"]:
        """The variances that the basis does not account for."""
        return self.noise[:, None] * self.unit[None] + self.extra

    def _low_rank_variances(self) -> Array:
        return matmul(self.loadings[:, None], self.basis**2)[:, 0]

    def _gram(self, inverse_sds: Array) -> Array:
        standardised = self.basis * inverse_sds[None, None]
        return matmul(standardised, standardised.mT)

    def variances(self) -> Array:
        return self._low_rank_variances() + self.diagonal()

    def dense(self) -> Array:
        spanned = matmul((self.loadings[..., None] * self.basis).mT, self.basis)
        return spanned + jax.vmap(jnp.diag)(self.diagonal())

    def apply(self, vectors: Array) -> Array:
        spanned = matmul(matmul(vectors[None], self.basis.mT) * self.loadings[:, None], self.basis)
        return spanned + self.diagonal()[:, None] * vectors[None]

    def scaled(self, factors: Array) -> Self:
        loadings, extra = self.loadings * factors[:, None], self.extra * factors[:, None]
        return replace(self, loadings=loadings, noise=self.noise * factors, extra=extra)

    def plus(self, other: Self) -> Self:
        if self.basis.shape[1] != other.basis.shape[1]:
            return self._on_common_basis().plus(other._on_common_basis())
        wider = self if len(self.basis) >= len(other.basis) else other
        loadings, extra = self.loadings + other.loadings, self.extra + other.extra
        summed = replace(self, basis=wider.basis, loadings=loadings, extra=extra)
        return summed.add_diagonal(other.noise, other.unit)

    def _on_common_basis(self) -> Self:
        """The same matrices, each with the axes of all classes."""
        count, rank, width = self.basis.shape
        if count == 1:
            return self
        if count * (count * rank) ** 2 > MOST_POOLED_ENTRIES:
            raise ValueError(
                f"Subspaces of rank {rank} cannot be pooled over {count:,} classes: each needs all "
                f"{count * rank:,} axes. Use a regularizer that does not pool, such as Ridge, OAS "
                "or Friedman with a constant pooling of 0; or shared=True."
            )
        own = jnp.eye(count, dtype=self.loadings.dtype)[..., None] * self.loadings[None]
        basis = self.basis.reshape(1, -1, width)
        return replace(self, basis=basis, loadings=own.reshape(count, -1))

    def pooled(self, shares: Array) -> Self:
        noise, extra = matmul(shares[None], self.noise), matmul(shares[None], self.extra)
        if len(self.basis) == 1:
            basis, loadings = self.basis, matmul(shares[None], self.loadings)
        elif self.keeps_shape:
            basis, loadings = self.basis[:1], jnp.zeros_like(self.loadings[:1])
            extra += matmul(shares[None], self._low_rank_variances())
        else:
            basis = self.basis.reshape(1, -1, len(self.unit))
            loadings = (shares[:, None] * self.loadings).reshape(1, -1)
        return replace(self, basis=basis, loadings=loadings, noise=noise, extra=extra)

    def pooling_exactly(self, exactly: bool) -> Self:
        return replace(self, keeps_shape=not exactly)

    def compacted(self) -> Covariance:
        # The axes of many classes can outnumber the columns.
        return FullCovariance(self.dense()) if self.basis.shape[1] >= len(self.unit) else self

    def add_diagonal(self, amounts: Array, variances: Array) -> Self:
        # The first diagonal to be added becomes the unit. One of another form goes to `extra`.
        unit = jnp.where((self.noise == 0).all() & (amounts != 0).any(), variances, self.unit)
        noise, extra = jnp.zeros_like(self.noise), self.extra
        for factors, values in (self.noise, self.unit), (amounts, variances):
            alike = (values == unit).all()
            noise += jnp.where(alike, factors, 0)
            extra += jnp.outer(factors, values - jnp.where(alike, unit, 0))
        return replace(self, noise=noise, unit=unit, extra=extra)

    def square_trace(self, inverse_sds: Array) -> Array:
        precisions = inverse_sds[None] ** 2
        diagonal = self.diagonal() * precisions
        crossed = diagonal * (diagonal + 2 * (self._low_rank_variances() * precisions))
        squares = matmul(self.loadings[:, None], self._gram(inverse_sds) ** 2)[:, 0]
        return (squares * self.loadings).sum(-1) + crossed.sum(-1)

    def rescaled(self, scales: Array) -> Self:
        unit, extra = self.unit * scales**2, self.extra * scales[None] ** 2
        return replace(self, basis=self.basis * scales[None, None], unit=unit, extra=extra)

    def most_independent(self) -> int | None:
        return None if self.own_axes else self.basis.shape[1]

    def root(self) -> Array:
        # Any diagonal was added to the residuals, and hides none of their dependences.
        return sqrt(self.loadings)[..., None] * self.basis

    def root_resolution(self) -> float:
        return least_share(self.basis.dtype)

    def may_have_dependence(self, support: Support, deviations: Array) -> Array:
        # Columns can only be combinations of a few others if the class means differ within the
        # span of the residuals. A slight ridge measures the part that lies outside it.
        ridge, variances = 1e-3, self.variances()[0]
        factor, _ = self.add_diagonal(jnp.full_like(self.noise, ridge), variances).factor(support)
        outside = ridge * (factor.solve(deviations[None])[0] * deviations).sum()
        return outside <= 0.1 * divide(deviations**2, variances[None]).sum()

    def strengths(self) -> Array:
        """√loadings. The floor gives a zero loading its true, finite derivative."""
        return jnp.sqrt(self.loadings + 1e-24)

    def along_basis(self, vectors: Float[Array, "#g n d"], kept: Array) -> Float[Array, "g n r"]:
        """v·D⁻¹·bᵀ over the `kept` columns, for each class's diagonal D."""
        precisions = inverse_sqrt(jnp.where(kept[None], self.diagonal(), 0)) ** 2
        if len(self.basis) > len(vectors):
            return matmul(vectors, (self.basis * precisions[:, None]).mT)
        if len(vectors) == len(precisions):
            return matmul(vectors * precisions[:, None], self.basis.mT)

        def product(precisions: Array) -> Array:
            return matmul(vectors[0] * precisions[None], self.basis[0].T)

        def once_for_all() -> Array:
            common = product(inverse_sqrt(jnp.where(kept, self.unit, 0)) ** 2)
            return divide(common[None], self.noise[:, None, None])

        uneven = _matters(self.extra) > 0
        return branch(uneven, lambda: lax.map(jax.checkpoint(product), precisions), once_for_all)

    def factor(self, support: Support) -> tuple["WoodburyFactor", Array]:
        rank = self.basis.shape[1]

        def by_woodbury() -> tuple[Array, Array]:
            strengths, gram = self.strengths(), self.along_basis(self.basis, support.kept)
            spanned = FullCovariance(gram * strengths[:, :, None] * strengths[:, None])
            capacitance = spanned.add_diagonal(jnp.ones_like(self.noise), jnp.ones_like(gram[0, 0]))
            core, failure = inverse_cholesky(capacitance.entries)
            diagonal = self.diagonal()
            ratios = jnp.where(support.kept[None], divide(self.variances(), diagonal), 0)
            usable = diagonal >= least_variance(diagonal.dtype)
            inflation = jnp.where(jnp.isinf(failure), failure, ratios.max(-1))
            return core, lax.stop_gradient(worst_inflation(support.kept, usable, inflation))

        def by_columns() -> tuple[Array, Array]:
            columns = support.first_kept(rank)
            basis, unit, extra = (a[..., columns] for a in (self.basis, self.unit, self.extra))
            few = replace(self, basis=basis, unit=unit, extra=extra)
            dense = FullCovariance(few.dense())
            padding = jnp.arange(rank) >= support.size
            factor, inflation = dense.factor(dense.whole_support().without(padding))
            return factor.whitening, inflation

        core, inflation = lax.cond(support.size <= rank, *typed_alike(by_columns, by_woodbury))
        return WoodburyFactor(replace(self, keeps_shape=False), core, support), inflation


def no_extra(fields: dict[str, Any]) -> Any:
    """An `extra` of zeros for a `WoodburyCovariance` with these other fields."""
    return 0 * fields["noise"][..., None] * fields["unit"][..., None, :]


@jax.custom_jvp
def _matters(values: Array) -> Array:
    """1 if any value is not 0, or if they are being differentiated; else 0."""
    return (values != 0).any().astype(values.dtype)


@_matters.defjvp
def _matters_jvp(primals: tuple[Array], _: Any) -> tuple[Array, Array]:
    flag = _matters(*primals)
    return jnp.maximum(flag, 1), jnp.zeros_like(flag)


@pytree
class WoodburyFactor(Factor):
    """Woodbury's identity, or a dense factor when no more than r columns are kept.

    The first needs noise; the second holds the exact fit of wide data that has few live columns.
    With U the basis in units of the noise, Σ ∝ I + UᵀU and Σ⁻¹ ∝ I − Uᵀ(I + UUᵀ)⁻¹U.
    """

    source: WoodburyCovariance
    core: Float[Array, "g r r"]
    """The inverse Cholesky factor of I + UUᵀ, or of the kept columns' covariance."""
    support: Support

    @property
    def _by_columns(self) -> Array:
        return self.support.size <= self.core.shape[-1]

    def _scales(self) -> Float[Array, "g 1 d"]:
        """1 over the standard deviations of the noise, or 0 where it is not used."""
        used = self.support.kept & ~self._by_columns
        return inverse_sqrt(jnp.where(used[None], self.source.diagonal(), 0))[:, None]

    def _sign(self) -> Array:
        return jnp.where(self._by_columns, 1, -1).astype(self.core.dtype)

    def _reduce(self, vectors: Array) -> Array:
        """From vectors `(#G, n, d)` to the core's whitened coordinates `(G, n, r)`."""
        spanned = self.source.along_basis(vectors, self.support.kept & ~self._by_columns)
        chosen = vectors[..., self.support.first_kept(self.core.shape[-1])]
        reduced = jnp.where(self._by_columns, chosen, spanned * self.source.strengths()[:, None])
        return matmul(reduced, self.core.mT)

    def _lift(self, reduced: Array, units: Array) -> Array:
        """Back from `(G, n, r)` to `(G, n, d)`."""
        spanned = matmul(reduced * self.source.strengths()[:, None], self.source.basis) * units
        columns = self.support.first_kept(self.core.shape[-1])
        placed = jnp.zeros_like(spanned).at[..., columns].add(reduced)
        return jnp.where(self._by_columns, placed, spanned)

    def log_det(self) -> Array:
        rank = self.core.shape[-1]
        padding = self._by_columns & (jnp.arange(rank) >= self.support.size)
        core = FullFactor(self.core, Support.whole(self.core[0, 0], None).without(padding))
        scales = self._scales()[:, 0]
        return core.log_det() - 2 * jnp.log(jnp.where(scales == 0, 1, scales)).sum(-1)

    def whiten(self, vectors: Array) -> Array:
        # With LLᵀ = I + UUᵀ, a square root of the precision is I − Uᵀ(I + Lᵀ)⁻¹L⁻¹U.
        reduced, units = self._reduce(vectors), self._scales()
        shifted = (
            jnp.where(self._by_columns, 0, self.core)
            + jnp.eye(self.core.shape[-1], dtype=self.core.dtype)[None]
        )
        rooted = lax.linalg.triangular_solve(shifted, matmul(reduced, self.core), lower=True)
        return vectors * units + self._lift(jnp.where(self._by_columns, reduced, -rooted), units)

    def solve(self, vectors: Array) -> Array:
        precisions = self._scales() ** 2
        spanned = self._lift(matmul(self._reduce(vectors), self.core), precisions)
        return vectors * precisions + self._sign() * spanned

    def distances(self, means: Array) -> Scorer:
        diagonal = diagonal_distances(self._scales()[:, 0], means)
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
        return self.support.extend(spanned + noise * sqrt(source.diagonal())[groups])

    def covariance(self) -> WoodburyCovariance:
        return self.source

    def free(self) -> dict[str, Array]:
        source = self.source
        return {"axes": source.basis, "loadings": source.loadings, "noise": source.noise}

    def moved(self, free: dict[str, Array]) -> "WoodburyFactor":
        # Moves of the axes, and log-ratios of the standard deviations along and off them.
        source, sds = self.source, sqrt(self.source.unit)[None, None]
        lengths = sqrt((divide(source.basis, sds) ** 2).mean(-1, keepdims=True))
        basis = source.basis + self.support.extend(free["axes"] * lengths * sds)
        loadings = source.loadings * jnp.exp(2 * free["loadings"])
        noise = source.noise * jnp.exp(2 * free["noise"])
        return replace(source, basis=basis, loadings=loadings, noise=noise).factor(self.support)[0]

    def of_group(self, group: Array) -> Self:
        source = self.source
        basis = source.basis if len(source.basis) == 1 else source.basis[group][None]
        parts = source.loadings, source.noise, source.extra
        loadings, noise, extra = (part[group][None] for part in parts)
        source = replace(source, basis=basis, loadings=loadings, noise=noise, extra=extra)
        return replace(self, source=source, core=self.core[group][None])

    def condition(self) -> Array:
        # Either way, this is the ratio of the core's extreme eigenvalues, or its largest to 1.
        rank = self.core.shape[-1]
        padding = jnp.arange(rank) >= self.support.size
        dense = FullFactor(self.core, Support.whole(self.core[0, 0], rank).without(padding))
        smallest = jnp.linalg.svd(self.core, compute_uv=False)[:, -1]
        return jnp.where(self._by_columns, dense.condition(), smallest**-2)
