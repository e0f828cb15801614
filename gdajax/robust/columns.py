"""Robust units for the columns, and what to do about those that are tied or redundant."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from gdajax._kernels.arithmetic import divide
from gdajax.robust.subsets import Rules, Scatter
from gdajax.robust.tables import Table

# A column is tied if one value has this share of the rows. That is three quarters of the least
# subset, whose variance would then hang on the few other rows in it.
TIED_SHARE = 0.375
# A class with fewer rows off its median takes the unit of all the classes.
LEAST_DEVIATIONS = 3
# Standardised cells are held within this, so that their squares stay finite in float32.
FARTHEST = 1e12
# In the test for redundant columns, no row counts for more than one this many units out.
TAME = 4.0
# A column that is not redundant must still be resolved in a subset, where its remainder is less.
MARGIN = 4.0


class Columns(NamedTuple):
    """Each class's medians, and a unit of spread for each covariance."""

    medians: Float[Array, "k d"]
    units: Float[Array, "g d"]
    """The median of the deviations from the median that are not 0. So ties cannot make it 0."""
    tied: Bool[Array, "g d"]

    @classmethod
    def of(cls, sample: Table, few: Bool[Array, " g"]) -> "Columns":
        """From a table with one block for each class. Groups with `few` rows borrow their units."""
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

        units = median_deviation(1)
        if len(few) > 1:
            borrows = few[:, None] | ((off > 0).sum(1) < LEAST_DEVIATIONS)
            units = jnp.where(borrows, units, median_deviation(num_classes))
        else:
            ties, counts = ties.sum(0, keepdims=True), counts.sum(0, keepdims=True)
        return cls(quantiles[:, 1], jnp.where(units > 0, units, 1), ties >= TIED_SHARE * counts)

    def standardise(self, table: Table) -> Table:
        x = (table.x - table.spread(self.medians)) / table.spread(self.units)
        x = jnp.where(table.weights[..., None] > 0, jnp.clip(x, -FARTHEST, FARTHEST), 0)
        return table._replace(x=x)


def redundant_columns(sample: Table, rules: Rules) -> Bool[Array, "g d"]:
    """The standardised columns that are constant, or follow from earlier ones, in each group."""
    # A gross outlier would make all columns seem to follow from one.
    tamed = jnp.minimum(1, divide(TAME, jnp.maximum(jnp.abs(sample.x).max(-1), TAME))) ** 2
    scatter = Scatter.of(sample, sample.weights * tamed, rules)
    constant = rules.by_group(sample.total(jnp.abs(sample.x))) == 0
    if rules.correlated is None:
        return constant
    return constant | (rules.correlated[:, None] & (scatter.remainders(MARGIN) == 0))
