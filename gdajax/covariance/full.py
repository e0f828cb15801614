"""Unrestricted covariance matrices."""

from dataclasses import replace
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from gdajax._base.pytree import pytree
from gdajax._kernels.arithmetic import (
    computed_once,
    diagonals,
    divide,
    einsum,
    inverse_sqrt,
    matmul,
    select,
    sqrt,
    with_gradient_of,
)
from gdajax._kernels.cholesky import (
    inverse_cholesky,
    invert_lower,
    is_ill_conditioned,
    least_share,
    least_variance,
    singular_below,
)
from gdajax._kernels.control import branch
from gdajax._kernels.distances import Scorer
from gdajax._kernels.products import multiply_by_group
from gdajax._kernels.roots import Guide, cholesky_from_root, triangular_root
from gdajax._kernels.triangular import triangular_cost, triangular_distances
from gdajax.covariance.base import TIGHT, Factor, StoredCovariance, worst_inflation
from gdajax.covariance.support import Support

# Up to this many columns, a search for dependent ones costs no more than a test for them.
CHEAP_SEARCH = 64


def _diagonal_matrices(values: Array) -> Array:
    """`(G, d)` to `(G, d, d)`."""
    return jnp.where(jnp.eye(values.shape[-1], dtype=bool)[None], values[:, None], 0)


def _both_sides(matrices: Array, scales: Array) -> Array:
    return matrices * scales[:, :, None] * scales[:, None, :]


@pytree
class FullCovariance(StoredCovariance):
    entries: Float[Array, "g d d"]

    axes = 2
    correlated = True

    @classmethod
    def of(cls, entries: Array, num_features: int) -> Self:
        return cls(entries)

    @classmethod
    def from_rows(cls, rows: Array, weights: Array) -> Self:
        return cls(einsum("gmi,gmj->gij", weights[..., None] * rows, rows))

    def variances(self) -> Array:
        return diagonals(self.entries)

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
        variances = computed_once(self.variances())
        usable = variances >= least_variance(variances.dtype)
        live = usable & support.kept[None]
        inverse_sds = inverse_sqrt(jnp.where(live, variances, 0))
        # A dropped column enters as an independent one of unit variance, and leaves as zeros.
        stand_ins = _diagonal_matrices((~live).astype(variances.dtype))
        correlations = _both_sides(self.entries, inverse_sds) + stand_ins
        whitening, inflation = inverse_cholesky(correlations, self._lower(inverse_sds, support))
        factor = FullFactor(computed_once(whitening * inverse_sds[:, None]), support)
        return factor, worst_inflation(support.kept, usable, inflation)

    def _lower(self, inverse_sds: Array, support: Support) -> Array | None:
        """The Cholesky factors of the correlations, if there is a better way to them."""
        return None

    def most_independent(self) -> int:
        return self.entries.shape[-1]

    def with_root(self) -> "RootCovariance":
        guide = Guide.of(self.entries)
        rounding = jnp.maximum(4 * guide.shift, singular_below(self.entries.dtype))
        return RootCovariance(self.entries, guide.roots(), rounding)


@pytree
class RootCovariance(FullCovariance):
    """Full matrices that are also held as roots, so that ill-conditioned ones keep their digits.

    Factors take their values from the roots, and their derivatives from the entries.
    """

    rows: Float[Array, "g m d"]
    """Their outer products sum to the matrices."""
    rounding: Float[Array, ""]
    """The `resolution`."""

    @classmethod
    def of(cls, entries: Array, num_features: int) -> FullCovariance:  # type: ignore[override]
        return FullCovariance(entries)

    @classmethod
    def from_rows(cls, rows: Array, weights: Array) -> Self:
        entries = FullCovariance.from_rows(rows, weights).entries
        return cls.exact(entries, sqrt(weights)[..., None] * rows)

    @classmethod
    def exact(cls, entries: Array, rows: Array) -> Self:
        """From matrices and roots of them that have all their digits."""
        return cls(entries, rows, jnp.asarray(least_share(rows.dtype), rows.dtype))

    def products(self) -> FullCovariance:
        """The matrices without their roots."""
        return FullCovariance(self.entries)

    def _both(self, products: FullCovariance, *rows: Array) -> Self:
        shapes = [(len(products.entries), *part.shape[1:]) for part in rows]
        stacked = jnp.concatenate(list(map(jnp.broadcast_to, rows, shapes)), 1)
        return replace(self, entries=products.entries, rows=lax.stop_gradient(stacked))

    def apply(self, vectors: Array) -> Array:
        precise = matmul(matmul(vectors[None], self.rows.mT), self.rows)
        return with_gradient_of(self.products().apply(vectors), precise)

    def scaled(self, factors: Array) -> Self:
        return self._both(self.products().scaled(factors), self.rows * sqrt(factors)[:, None, None])

    def plus(self, other: FullCovariance) -> Self:
        return self._both(self.products().plus(other), self.rows, other.with_root().rows)

    def pooled(self, shares: Array) -> Self:
        rows = self.scaled(shares).rows.reshape(1, -1, self.rows.shape[-1])
        return self._both(self.products().pooled(shares), triangular_root(rows))

    def filled(self, empty: Array, other: Self) -> Self:
        if other.rows.shape[1] != self.rows.shape[1]:
            return super().filled(empty, other)
        parts = select(empty[:, None, None], (other.entries, other.rows), (self.entries, self.rows))
        return replace(self, entries=parts[0], rows=parts[1])

    def add_diagonal(self, amounts: Array, variances: Array) -> Self:
        added = _diagonal_matrices(sqrt(amounts)[:, None] * sqrt(variances)[None])
        return self._both(self.products().add_diagonal(amounts, variances), self.rows, added)

    def rescaled(self, scales: Array) -> Self:
        return self._both(self.products().rescaled(scales), self.rows * scales[None, None])

    def mapped(self, matrix: Float[Array, "m d"]) -> Self:
        """A·Σ·Aᵀ."""
        entries = matmul(self.apply(matrix), matrix.T[None])
        return self._both(FullCovariance(entries), matmul(self.rows, matrix.T[None]))

    def _lower(self, inverse_sds: Array, support: Support) -> Array:
        # With the dropped columns last, they take nothing from the others.
        order = jnp.argsort(~support.kept)
        lower = cholesky_from_root((self.rows * inverse_sds[:, None])[..., order])
        back, both = jnp.argsort(order), support.kept[:, None] & support.kept[None]
        identity = jnp.eye(len(order), dtype=lower.dtype)
        return jnp.where(both[None], lower[:, back][:, :, back], identity[None])

    def may_have_dependence(self, support: Support, deviations: Array) -> Array | bool:
        if len(support.mask) <= CHEAP_SEARCH:
            return True
        return self.factor(support)[1][0] * TIGHT >= 1

    def root(self) -> Array:
        return self.rows

    def resolution(self) -> Array:
        return self.rounding

    def least_ridge(self) -> float:
        return 0.0

    def with_root(self) -> Self:
        return self


@pytree
class FullFactor(Factor):
    whitening: Float[Array, "*batch g d d"]
    """The inverse Cholesky factors, with zeros for dropped columns. The lower triangle is read."""
    support: Support

    def _triangle(self) -> Array:
        return jnp.tril(self.whitening)

    def cholesky(self) -> Float[Array, "g d d"]:
        """L with Σ = LLᵀ over all columns."""
        dropped = _diagonal_matrices((~self.support.kept).astype(self.whitening.dtype)[None])
        return self.support.extend((invert_lower(self._triangle() + dropped) - dropped).mT).mT

    def log_det(self) -> Array:
        kept = jnp.where(self.support.kept[None], diagonals(self.whitening), 1)
        return -2 * jnp.log(kept).sum(-1)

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

    def covariance(self) -> RootCovariance:
        lower = self.cholesky()
        return RootCovariance.exact(matmul(lower, lower.mT), lax.stop_gradient(lower.mT))

    def refactor(self, support: Support) -> "FullFactor":
        covariance = self.covariance()
        factor, inflation = covariance.products().factor(support)
        ill = is_ill_conditioned(inflation)
        return branch(ill, lambda: covariance.factor(support)[0], lambda: factor)

    def free(self) -> Array:
        return self.whitening

    def moved(self, free: Array) -> Self:
        # W becomes T·W, for a lower triangle T with a positive diagonal. A row of T has up to d
        # entries, which together should move as far as its diagonal does.
        below = jnp.where(self.support.kept[None, :, None], jnp.tril(free, -1), 0)
        scales, whitening = jnp.exp(-jnp.diagonal(free, 0, 1, 2))[..., None], self._triangle()
        moved = whitening + matmul(below / free.shape[-1] ** 0.5, whitening)
        return replace(self, whitening=scales * moved)

    def of_group(self, group: Array) -> Self:
        return replace(self, whitening=self.whitening[group][None])

    def condition(self) -> Array:
        # Each extreme eigenvalue comes from the matrix in which it is the largest.
        kept, lower = self.support.kept, self.cholesky()
        sds = jnp.where(kept[None], sqrt((lower**2).sum(-1)), 0)
        both = jnp.stack([lower * divide(1, sds)[..., None], self._triangle() * sds[:, None]])
        largest = jnp.linalg.eigvalsh(matmul(both, both.mT))[..., -1]
        return jnp.maximum(largest.prod(0), 1)
