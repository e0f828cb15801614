"""The textbook estimate before it is factorised: what a regularizer reads and changes."""

import dataclasses
from typing import Any, Self

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Shaped

from gdajax._base.pytree import pytree, static
from gdajax._kernels.arithmetic import divide, entry, inverse_sqrt, sqrt, weighted_sum
from gdajax.covariance import Covariance


@pytree
class Moments:
    """Class means and covariances, which may be singular, with what is known of their sample.

    G is the number of covariances: K, or 1 if they are shared.
    """

    offsets: Float[Array, "k d"]
    """The class means, less a fixed point near the data."""
    covariance: Covariance
    shrinkage: Float[Array, " g"]
    """The intensity to report as `params.shrinkage`."""
    counts: Float[Array, " k"]
    """Each class's total weight."""
    divisors: Float[Array, " k"]
    """Each class's part of the covariance's divisor: n_k − 1, or n_k."""
    row_weight: Float[Array, " k"]
    """The weight that counts as one row: 1, unless the weights are fractions."""
    scale: Float[Array, " d"]
    """The pooled within-class variances, which make a rule free of units. 0 for constants."""
    fourth: Float[Array, " g"] | None
    """The mean ‖r·rᵀ‖² of the residuals in `unit`s, if the regularizer has `needs_rows`."""
    shared: bool = static()

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed."""
        return dataclasses.replace(self, **changes)

    @property
    def varying(self) -> Bool[Array, " d"]:
        """The columns that are not constant over all rows."""
        return self.scale > 0

    @property
    def rows(self) -> Float[Array, " k"]:
        """The effective number of rows in each class."""
        return divide(self.counts, self.row_weight)

    @property
    def shares(self) -> Float[Array, " k"]:
        """Each class's share of the total weight."""
        return self.counts / self.counts.sum()

    @property
    def freedom(self) -> Float[Array, " g"]:
        """The degrees of freedom of each covariance: its effective rows, less one for each mean."""
        return self.by_group(jnp.maximum(self.rows - 1, 0))

    def unit(self, standardize: bool) -> Float[Array, " d"]:
        """The variances that a rule takes as 1: `scale`, or else its mean in every column."""
        return self.scale if standardize else jnp.full_like(self.scale, self.scale.mean())

    def by_group(self, values: Float[Array, " k"]) -> Float[Array, " g"]:
        """The classes' own values, or their sum if they share a covariance."""
        return by_group(values, self.shared)

    def centre(self) -> Float[Array, " d"]:
        """The mean of all rows. It is exact in a column where the class means are equal."""
        anchor = lax.stop_gradient(entry(self.offsets, self.counts.argmax()))
        return anchor + weighted_sum(self.shares, self.offsets - anchor[None])

    def deviations(self) -> Float[Array, "k d"]:
        """Rows whose outer products sum to the covariance between classes."""
        return sqrt(self.shares)[:, None] * (self.offsets - self.centre()[None])

    def divisor_shares(self) -> Float[Array, " g"]:
        """Each covariance's share of the pooled one."""
        return divide(self.by_group(self.divisors), self.divisors.sum())

    def pooled(self) -> Covariance:
        """The pooled within-class covariance."""
        return self.covariance if self.shared else self.covariance.pooled(self.divisor_shares())

    def pool(self, shares: Float[Array, " g"]) -> Self:
        """Replace that share of each covariance by the pooled one."""
        if self.shared:
            return self
        mixed = self.covariance.scaled(1 - shares).plus(self.pooled().scaled(shares))
        return self.replace(covariance=mixed)

    def filled(self) -> Self:
        """With the pooled covariance for a class without rows, so that all about it is finite."""
        if self.shared:
            return self
        return self.replace(covariance=self.covariance.filled(self.counts == 0, self.pooled()))

    def shrink(self, shares: Float[Array, " g"], unit: Float[Array, " d"] | None = None) -> Self:
        """Replace that share of each covariance by a multiple of diag(unit) with the same trace.

        `unit` defaults to `scale`, which is the identity for standardised features.
        """
        unit = self.scale if unit is None else unit
        level = mean_variance(self.covariance, unit)
        shrunk = self.covariance.scaled(1 - shares).add_diagonal(shares * level, unit)
        return self.replace(covariance=shrunk, shrinkage=shares)


def standardised_trace(covariance: Covariance, unit: Float[Array, " d"]) -> Float[Array, " g"]:
    """tr S, for S the covariance of features divided by √unit."""
    scales = inverse_sqrt(unit)[None]
    return (covariance.variances() * scales * scales).sum(-1)


def mean_variance(covariance: Covariance, unit: Float[Array, " d"]) -> Float[Array, " g"]:
    """tr S/d for that S, where d counts the columns that have a unit."""
    return divide(standardised_trace(covariance, unit), (unit > 0).sum(dtype=unit.dtype))


def identity_intensity(
    covariance: Covariance, unit: Array, rows: Float[Array, " g"], fourth: Array | None = None
) -> Float[Array, " g"]:
    """The share of a multiple of the identity that best offsets a covariance's sampling error.

    It is the variance of S's entries over ‖S − (tr S/d)·I‖², at most 1. The variance is Ledoit and
    Wolf's, given `fourth`, the mean ‖r·rᵀ‖² on the scale of S. Otherwise it is a Gaussian's (OAS).
    """
    trace = standardised_trace(covariance, unit)
    squares = covariance.square_trace(inverse_sqrt(unit))
    spread = squares - divide(trace**2, (unit > 0).sum(dtype=unit.dtype))
    if fourth is None:
        error = (squares + (trace**2 if covariance.correlated else squares)) / (rows + 1)
    else:
        error = jnp.maximum(divide(fourth - squares, rows), 0)
    whole = error >= spread
    return jnp.where(whole, 1, error / jnp.where(whole, 1, spread))


def by_group(values: Shaped[Array, " k"], shared: bool) -> Shaped[Array, " g"]:
    """Totals for each covariance: the classes' own values, or their sum if they share one."""
    return values.sum(keepdims=True) if shared else values
