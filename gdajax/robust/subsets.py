"""The mean and covariance of a subset of each class, and every row's distance from them."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from gdajax._kernels.arithmetic import diagonals, divide, einsum, entry, matmul
from gdajax._kernels.cholesky import inverse_cholesky, singular_below
from gdajax.robust.tables import Table

# A subset's variances are raised by so many roundings, which lets an exact fit be factorised.
ROUNDINGS = 16
# In standardised units, what stands for a variance of 0 in that ridge.
LEAST_VARIANCE = 1e-4


class Rules(NamedTuple):
    """How the covariances of subsets are formed. G is K, or 1 if they are pooled."""

    cushions: Float[Array, "g d"]
    """What is added to each variance, so that no subset gains by making that column constant."""
    correlated: Bool[Array, " g"] | None
    """Which covariances keep their correlations. With None, no matrix is formed."""

    @property
    def full(self) -> Bool[Array, " g"]:
        """`correlated`, as an array in any case."""
        return jnp.zeros(len(self.cushions), bool) if self.correlated is None else self.correlated

    def by_group(self, values: Array) -> Array:
        """The classes' own values, or their sum if they share a covariance."""
        return values.sum(0, keepdims=True) if len(self.cushions) == 1 else values


class Scatter(NamedTuple):
    """The textbook estimate from a subset."""

    counts: Float[Array, " k"]
    means: Float[Array, "k d"]
    freedom: Float[Array, " g"]
    covariance: Array
    """`(G, d, d)`, or the diagonals `(G, d)`."""

    @classmethod
    def of(cls, table: Table, members: Array, rules: Rules) -> "Scatter":
        """`members` has the weight that each row of the table has in the subset."""
        counts = table.total(members)
        sums = table.by_class(einsum("bs,bsd->bd", members, table.x))
        means = divide(sums, counts[:, None])
        roots = jnp.sqrt(members)[..., None] * (table.x - table.spread(means))
        if rules.correlated is None:
            products = rules.by_group(table.total(roots**2))
        else:
            products = rules.by_group(table.by_class(matmul(roots.mT, roots)))
        freedom = jnp.maximum(rules.by_group(jnp.maximum(counts - 1, 0)), 1)
        covariance = products / jnp.expand_dims(freedom, tuple(range(1, products.ndim)))
        return cls(counts, means, freedom, covariance)

    def remainders(self, margin: float = 1.0) -> tuple[Float[Array, "g d"], Array | None]:
        """The variance that earlier columns leave in each, or 0 within a `margin` of rounding.

        With it come the matrices that, from the right, take rows to those residuals.
        """
        if self.covariance.ndim == 2:
            return self.covariance, None
        least = margin * singular_below(self.covariance.dtype) * diagonals(self.covariance)
        width = least.shape[1]
        columns = jnp.arange(width)

        def eliminate(work: Array, j: Array) -> tuple[Array, Array]:
            row = entry(work, j, 1)
            pivot = entry(row, j, 1)
            pivot = jnp.where(pivot > entry(least, j, 1), pivot, 0)
            slopes = jnp.where(columns[None] > j, divide(row, pivot[:, None]), 0)
            return work - entry(work, j, 2)[:, :, None] * slopes[:, None], pivot

        identity = jnp.broadcast_to(jnp.eye(width, dtype=least.dtype), self.covariance.shape)
        work, pivots = lax.scan(eliminate, jnp.concatenate([self.covariance, identity], 1), columns)
        return pivots.T, work[:, width:]

    def metric(self, rules: Rules) -> "Metric":
        """The cushioned covariance, ready to measure with."""
        matrices, dtype = self.covariance, self.covariance.dtype
        variances = rules.cushions + (matrices if matrices.ndim == 2 else diagonals(matrices))
        variances += ROUNDINGS * float(jnp.finfo(dtype).eps) * (variances + LEAST_VARIANCE)
        scales, log_dets = lax.rsqrt(variances), jnp.log(variances).sum(-1)
        if rules.correlated is None:
            return Metric(self.means, scales, log_dets)
        correlations = scales[:, :, None] * matrices * scales[:, None]
        correlations = jnp.where(rules.correlated[:, None, None], correlations, 0)
        diagonal = jnp.eye(scales.shape[1], dtype=bool)[None]
        whitening, inflation = inverse_cholesky(jnp.where(diagonal, 1, correlations))
        log_dets -= 2 * jnp.log(diagonals(whitening)).sum(-1)
        # A subset that could not be factorised must not win, but is still a start.
        log_dets = jnp.where(inflation < jnp.inf, log_dets, jnp.finfo(dtype).max)
        return Metric(self.means, (whitening * scales[:, None]).mT, log_dets)

    def leverages(self, table: Table, squares: Array) -> Array:
        """1/n_k + D²/ν. Without a row of the subset, the determinant is 1 − that times as large."""
        return table.spread(divide(1, self.counts)) + squares / table.spread(self.freedom)


class Metric(NamedTuple):
    """What measures the distance of a row from its class."""

    means: Float[Array, "k d"]
    whitening: Array
    """`(G, d, d)`, by which rows are multiplied on the right, or the diagonals `(G, d)`."""
    log_dets: Float[Array, " g"]

    @classmethod
    def none(cls, table: Table, rules: Rules) -> "Metric":
        """One that any other is better than."""
        (groups, width), dtype = rules.cushions.shape, table.x.dtype
        matrices = (groups, width) if rules.correlated is None else (groups, width, width)
        means = jnp.zeros((table.num_classes, width), dtype)
        return cls(means, jnp.zeros(matrices, dtype), jnp.full(groups, jnp.inf, dtype))

    def squares(self, table: Table) -> Array:
        """Each row's squared distance."""
        return (table.mapped(self.means, self.whitening) ** 2).sum(-1)

    def or_better(self, other: "Metric") -> "Metric":
        """For each covariance, the one with the lower determinant."""
        better = other.log_dets < self.log_dets
        pairs = zip(other, self, strict=True)
        return Metric(*(jnp.where(better.reshape(-1, *[1] * (a.ndim - 1)), a, b) for a, b in pairs))
