"""Robust units for the columns, and what to do about those that are tied or redundant."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from gdajax._kernels.arithmetic import diagonals, inverse_sqrt
from gdajax.robust.subsets import Rules, Scatter
from gdajax.robust.tables import Table

# A column is tied if one value has this share of the rows. That is three quarters of the least
# subset, whose variance would then hang on the few other rows in it.
TIED_SHARE = 0.375
# A class with fewer rows off its median takes the unit of all the classes.
LEAST_DEVIATIONS = 3
# In the test for redundant columns, no row counts for more than one this many units out.
TAME = 4.0
# A column that is not redundant must still be resolved in a subset, where its remainder is less.
MARGIN = 4.0
# A column is replaced by its residual if that has between these shares of its variance.
NEGLIGIBLE, TIGHT = 1e-8, 1e-2


class Columns(NamedTuple):
    """Each class's medians, and a unit of spread for each covariance."""

    medians: Float[Array, "k d"]
    units: Float[Array, "g d"]
    """The median of the deviations from the median that are not 0. So ties cannot make it 0."""
    tied: Bool[Array, "g d"]

    @classmethod
    def of(cls, table: Table, sample: Table, few: Bool[Array, " g"]) -> "Columns":
        """Mostly from the table's `sample`. Groups with `few` rows borrow their units."""
        x, weights, (num_classes, _, width) = sample.x, sample.weights[..., None], sample.x.shape
        counts = sample.total(weights)
        # A value with over a third of the rows is at one of the outer two of these quantiles.
        levels = jnp.array([1 / 3, 1 / 2, 2 / 3], x.dtype)[None, :, None]
        copies = jnp.broadcast_to(x[:, :, None], (*x.shape[:2], 3, width))
        quantiles = sample.quantile(copies, weights[..., None], levels * counts[..., None])
        # One heavy row is no tie, so the rows are counted as well as weighed.
        equal = jnp.where(copies == quantiles[:, None], weights[..., None], 0)
        ties = jnp.where((equal > 0).sum(1) > 1, equal.sum(1), 0).max(1)

        deviations = jnp.abs(x - quantiles[:, None, 1])
        off = jnp.where(deviations > 0, weights, 0)

        def median_deviation(groups: int) -> Array:
            values, counted = (a.reshape(groups, -1, width) for a in (deviations, off))
            return sample._replace(num_classes=groups).quantile(values, counted, counted.sum(1) / 2)

        # The sample can miss the few rows in which a column is not at its median. There, a value
        # too large to square is an outlier though nothing else gives it a scale.
        gaps = jnp.abs(table.x - table.spread(quantiles[:, 1]))
        least = jnp.where((gaps > 0) & (table.weights[..., None] > 0), gaps, jnp.inf).min((0, 1))
        least = jnp.minimum(least, 1e-4 * float(jnp.finfo(x.dtype).max) ** 0.5)[None]
        scarce = (off > 0).sum((0, 1))[None] < LEAST_DEVIATIONS
        units = jnp.where(scarce, least, median_deviation(1))
        if len(few) > 1:
            borrows = few[:, None] | ((off > 0).sum(1) < LEAST_DEVIATIONS)
            units = jnp.where(borrows, units, median_deviation(num_classes))
        else:
            ties, counts = ties.sum(0, keepdims=True), counts.sum(0, keepdims=True)
        return cls(quantiles[:, 1], units, ties >= TIED_SHARE * counts)

    def standardise(self, table: Table) -> Table:
        return table.with_cells((table.x - table.spread(self.medians)) / table.spread(self.units))


def _tamed(sample: Table) -> Array:
    """Weights under which a gross outlier cannot make all columns seem to follow from one."""
    return sample.weights * (TAME / jnp.maximum(jnp.abs(sample.x).max(-1), TAME)) ** 2


class Basis(NamedTuple):
    """Standardised columns, each tight one replaced by what the earlier ones leave of it.

    That changes no distance, and lets a covariance matrix resolve what only the rows did.
    """

    centres: Float[Array, "k d"]
    matrices: Float[Array, "g d d"]
    """Upper triangular."""

    @classmethod
    def of(cls, sample: Table, rules: Rules, columns: Columns) -> "Basis":
        members = _tamed(sample)
        scatter = Scatter.of(sample, members, rules)
        matrices = scatter.remainders(MARGIN)[1]
        assert matrices is not None
        residuals = sample._replace(x=sample.mapped(scatter.means, matrices))
        left = Scatter.of(residuals, members, rules._replace(correlated=None)).covariance
        variances = diagonals(scatter.covariance)
        sizes = jnp.abs(columns.medians)
        sizes = sizes.max(0, keepdims=True) if len(variances) == 1 else sizes
        steps = 4 * float(jnp.finfo(sizes.dtype).eps) * (sizes / columns.units + 1)
        rounding = (steps[:, :, None] * jnp.abs(matrices)).sum(1)
        real = left > jnp.maximum(NEGLIGIBLE * variances, rounding**2)
        tight = real & (left < TIGHT * variances) & rules.full[:, None] & ~columns.tied
        identity = jnp.eye(left.shape[1], dtype=left.dtype)[None]
        matrices = jnp.where(tight[:, None], matrices * inverse_sqrt(left)[:, None], identity)
        return cls(jnp.where(tight.any(1, keepdims=True), scatter.means, 0), matrices)

    def rebase(self, table: Table) -> Table:
        return table.with_cells(table.mapped(self.centres, self.matrices))


def redundant_columns(sample: Table, rules: Rules) -> Bool[Array, "g d"]:
    """The standardised columns that are constant, or follow from earlier ones, in each group."""
    remainders, _ = Scatter.of(sample, _tamed(sample), rules).remainders(MARGIN)
    constant = rules.by_group(sample.total(jnp.abs(sample.x))) == 0
    return constant | (rules.full[:, None] & (remainders == 0))
