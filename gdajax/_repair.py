"""What to do with a singular estimate: drop redundant columns, or else shrink every class."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from gdajax._kernels.arithmetic import divide, select
from gdajax._kernels.cholesky import least_variance, singular_below
from gdajax._kernels.control import branch
from gdajax.covariance import Covariance, Factor, Support
from gdajax.covariance.dependence import drop_dependent
from gdajax.moments import Moments, identity_intensity

CAUSES = (
    "",
    "it has too few rows for its features",
    "a column is constant within it",
    "its columns are linearly dependent within it",
)

# After shrinking, the diagonal target holds at least this part of any variance, which keeps the
# result far from singular however many rows there are.
LEAST_TARGET = 1e-3


class Repair(NamedTuple):
    """A usable factor, and for each covariance the share that was replaced, and why."""

    factor: Factor
    fallback: Array
    cause: Array


def is_singular(inflation: Array) -> Array:
    """Whether matrices with this variance inflation are singular at working precision."""
    return ~(inflation * singular_below(inflation.dtype) < 1)


def without_redundant(
    pooled: Covariance,
    deviations: Array,
    constant: Array,
    rounding: Array,
    most_rank: Array | float,
) -> tuple[Support, Support]:
    """The support without the constant columns, and without the dependent ones as well.

    A matrix of `most_rank` explains any column by the others, which shows nothing.
    """
    varying = pooled.whole_support().without(constant, rounding)
    if varying.combinations is None:
        return varying, varying

    def search() -> Support:
        found, explained = drop_dependent(pooled, deviations, varying, rounding)
        return select(suspect & explained & (found.size < most_rank - 0.5), found, varying)

    suspect = pooled.may_have_dependence(varying, deviations)
    return varying, branch(suspect, search, lambda: varying)


class Shares(NamedTuple):
    """Σ_g = (1 − borrowed)·S_g + pooled·S + target·diag(scale), for the pooled covariance S."""

    borrowed: Array
    pooled: Array
    target: Array


def _mixed(moments: Moments, borrowed: Array, pooled: Array) -> Covariance:
    return moments.covariance.scaled(1 - borrowed).plus(moments.pooled().scaled(pooled))


def fallback_shares(moments: Moments, needed: Array) -> Shares:
    """How much `shrunk` takes from each source."""
    pooled, width = moments.pooled(), moments.varying.sum(dtype=moments.scale.dtype)
    freedom = moments.by_group(divide(moments.divisors, moments.row_weight))
    diagonal = identity_intensity(pooled, moments.scale, freedom.sum(keepdims=True))
    borrowed = jnp.ones_like(freedom)
    if not moments.shared:
        # When even the pooled rows are fewer than the columns, a class's own rows say still less.
        pseudo_rows = width * jnp.maximum(1, divide(width, freedom.sum())) ** 2
        borrowed = 1 - divide(freedom, freedom + pseudo_rows)
    borrowed = jnp.where(needed, borrowed, 0)
    mixed = _mixed(moments, borrowed, borrowed * (1 - diagonal))
    largest = divide(mixed.variances(), moments.scale[None]).max(-1)
    target = jnp.where(needed, jnp.maximum(borrowed * diagonal, LEAST_TARGET * largest), 0)
    return Shares(borrowed, borrowed * (1 - diagonal), target)


def shrunk(moments: Moments, needed: Array) -> tuple[Covariance, Array]:
    """Each class with pseudo-rows of the pooled covariance, itself shrunk toward its diagonal."""
    borrowed, pooled, target = fallback_shares(moments, needed)
    covariance = _mixed(moments, borrowed, pooled).add_diagonal(target, moments.scale)
    return covariance, target if moments.shared else borrowed


def _causes(moments: Moments, support: Support, singular: Array) -> Array:
    freedom = moments.by_group(jnp.maximum(moments.rows - 1, 0))
    few = freedom < (support.size if moments.covariance.correlated else 1) - 0.5
    variances = moments.covariance.variances()
    constant = ((variances < least_variance(variances.dtype)) & support.kept[None]).any(-1)
    cause = jnp.where(few, 1, jnp.where(constant, 2, 3))
    return jnp.where(singular & (moments.by_group(moments.counts) > 0), cause, 0).astype(
        variances.dtype
    )


def repair(moments: Moments, singular: Array, rounding: Array) -> Repair:
    """Steps 2 and 3 of the rule for singular estimates. If not `singular`, the plain factor.

    The choice of step and of columns has no gradient; the amount of shrinkage has.
    """
    fixed = lax.stop_gradient(moments)
    freedom = jnp.maximum(fixed.rows - 1, 0).sum()
    varying, independent = without_redundant(
        fixed.pooled(), fixed.deviations(), ~fixed.varying, rounding, freedom
    )
    still_singular = singular & is_singular(fixed.covariance.factor(independent)[1])
    shrink = still_singular.any()
    covariance, fallback = shrunk(moments, shrink)
    support = select(singular, select(shrink, varying, independent), covariance.whole_support())
    factor, inflation = covariance.factor(support)
    fallback = jnp.where(jnp.isinf(inflation), jnp.nan, fallback)
    return Repair(factor, fallback, _causes(fixed, independent, still_singular))
