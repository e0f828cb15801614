"""What to do with an ill-conditioned estimate: drop redundant columns, solve, or else shrink."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from gdajax._base.origin import Origin
from gdajax._kernels.arithmetic import divide, nan_if, select
from gdajax._kernels.cholesky import least_share, least_variance
from gdajax._kernels.control import branch, in_two_attempts
from gdajax._kernels.devices import varying_like
from gdajax.covariance import Covariance, Factor, Support
from gdajax.covariance.base import TIGHT
from gdajax.covariance.dependence import Classes, Columns, judge_columns
from gdajax.covariance.full import RootCovariance
from gdajax.covariance.moments import Moments, identity_intensity

CAUSES = (
    "",
    "it has too few rows for its features",
    "a column is constant within it",
    "its columns are linearly dependent within it",
)

# After shrinking, the diagonal target holds at least this part of any column's unit, which keeps
# the result far from singular however many rows there are.
LEAST_TARGET = 1e-3


def is_flat(covariance: Covariance) -> Array:
    """Which columns `(G, d)` have no variance to divide by."""
    variances = covariance.variances()
    return variances < least_variance(variances.dtype)


def without_constants(moments: Moments, origin: Origin) -> Support:
    """The support of the columns that vary, or that a regularizer has given a variance."""
    constant = ~moments.varying & is_flat(moments.covariance).any(0)
    return moments.covariance.whole_support().without(constant, origin.rounding())


def judged_columns(moments: Moments, origin: Origin) -> Columns:
    """Which columns are redundant, and the units of the others. Full covariances need roots."""
    moments = lax.stop_gradient(moments)
    covariance, deviations = moments.covariance, moments.deviations()
    varying = covariance.whole_support().without(~moments.varying, origin.rounding())
    if varying.combinations is None:
        return Columns.plain(varying)
    pooled = moments.pooled()

    def judge() -> Columns:
        separate = isinstance(covariance, RootCovariance) and not moments.shared
        classes = Classes(deviations, moments.freedom, covariance.root() if separate else None)
        rounding = origin.rounding(jnp.abs(moments.offsets).max(0))
        return judge_columns(pooled, classes, moments.scale, varying, rounding)

    suspect = pooled.may_have_dependence(varying, deviations)
    if suspect is True:
        return judge()
    plain = Columns.plain(varying)
    return branch(suspect, lambda: select(suspect, judge(), plain), lambda: plain)


class Shares(NamedTuple):
    """Σ_g = (1 − borrowed)·S_g + pooled·S + target·diag(unit), for the pooled covariance S."""

    borrowed: Array
    pooled: Array
    target: Array
    unit: Array

    @classmethod
    def none(cls, moments: Moments) -> "Shares":
        zeros = jnp.zeros_like(moments.shrinkage)
        return cls(zeros, zeros, zeros, jnp.zeros_like(moments.scale))

    def applied(self, moments: Moments) -> Covariance:
        return _mixed(moments, self.borrowed, self.pooled).add_diagonal(self.target, self.unit)

    def reported(self, shared: bool) -> Array:
        """`params.fallback`."""
        return self.target if shared else self.borrowed


class Repair(NamedTuple):
    """A usable factor, and for each covariance what was replaced, and why."""

    factor: Factor
    shares: Shares
    cause: Array
    lost: Array
    """The columns `(d,)` of which more than rounding was lost."""

    @classmethod
    def needless(cls, factor: Factor, moments: Moments) -> "Repair":
        none = Shares.none(moments)
        return cls(factor, none, none.target, jnp.zeros_like(factor.support.kept))


def _mixed(moments: Moments, borrowed: Array, pooled: Array) -> Covariance:
    if moments.shared:
        return moments.covariance.scaled(1 - borrowed + pooled)
    return moments.covariance.scaled(1 - borrowed).plus(moments.pooled().scaled(pooled))


def fallback_shares(moments: Moments, columns: Columns | None = None) -> Shares:
    """Each class gets pseudo-rows of the pooled covariance, itself shrunk toward a diagonal.

    That diagonal holds the pooled variances, but for any tight `columns`, which it would swamp.
    """
    pooled, units = moments.pooled(), jnp.ones_like(moments.scale)
    scale = moments.scale if columns is None else jnp.where(columns.support.kept, moments.scale, 0)
    width = (scale > 0).sum(dtype=scale.dtype)
    freedom = moments.by_group(divide(moments.divisors, moments.row_weight))
    diagonal = identity_intensity(pooled, scale, freedom.sum(keepdims=True))
    if columns is not None:
        # A tight column gets a pseudo-row of its remainder for each column.
        multiple = jnp.maximum(1, divide(width, freedom.sum() * diagonal[0]))
        units = jnp.clip(multiple * columns.unit, pooled.least_ridge() / LEAST_TARGET, 1)
    borrowed = jnp.ones_like(freedom)
    if not moments.shared:
        # When even the pooled rows are fewer than the columns, a class's own rows say still less.
        pseudo_rows = width * jnp.maximum(1, divide(width, freedom.sum())) ** 2
        borrowed = 1 - divide(freedom, freedom + pseudo_rows)
    # No column may lose more of its variance than the diagonal gives back.
    kept = borrowed * (1 - diagonal * units.min())
    largest = divide(_mixed(moments, borrowed, kept).variances(), scale[None]).max(-1)
    target = jnp.maximum(borrowed * diagonal, LEAST_TARGET * largest)
    return Shares(borrowed, kept, target, scale * units)


def shrunk(moments: Moments, needed: Array) -> tuple[Covariance, Shares]:
    """The covariances after the fallback if it is `needed`, and what went into them."""
    shares = select(needed, fallback_shares(moments), Shares.none(moments))
    return shares.applied(moments), shares


def _causes(moments: Moments, support: Support) -> Array:
    """Why each class would be singular."""
    few = moments.freedom < (support.size if moments.covariance.correlated else 1) - 0.5
    constant = (is_flat(moments.covariance) & support.kept[None]).any(-1)
    return jnp.where(few, 1, jnp.where(constant, 2, 3))


def causes_of(singular: Array, moments: Moments, support: Support) -> Array:
    """`params.cause`, if these covariances `(G,)` are singular."""
    present = moments.by_group(moments.counts) > 0
    return jnp.where(singular & present, _causes(moments, support), 0).astype(support.mask.dtype)


def evidently_singular(moments: Moments, support: Support) -> Array:
    """Which textbook covariances `(G,)` have too few rows, or a constant column."""
    return (_causes(moments, support) < 3) & (moments.by_group(moments.counts) > 0)


def only_shrunk(moments: Moments, factor: Factor, shares: Shares) -> tuple[Repair, Array]:
    """`repair` of evidently singular classes without roots, and whether a column is tight."""
    support = factor.support
    cause = causes_of(evidently_singular(moments, support), moments, support)
    result = Repair(factor, shares, cause, jnp.zeros_like(support.kept))
    return result, moments.pooled().factor(support)[1][0] * TIGHT >= 1


def repair(
    moments: Moments,
    origin: Origin,
    plain: Repair,
    tie: Callable[[Moments, Covariance, Support], tuple[Covariance, Any]],
    *,
    regularized: bool,
) -> Repair:
    """The factor without the redundant columns, of the shrunk covariances if any is singular.

    Two attempts share one factorisation: the first judges, and the second, if needed, mends. The
    decisions have no gradient; the amount of shrinkage has. The shares are NaN if even they fail.
    `tie` is `Evidence.tied`.
    """
    columns, covariance = judged_columns(moments, origin), moments.covariance
    shares, support = fallback_shares(moments, columns), columns.support
    # A faint column gets the variance of its rounding, so it makes no class singular. Only roots
    # can hold so little, and those of mere products have more already.
    faint = columns.faint & ~is_flat(covariance).any(0) & isinstance(covariance, RootCovariance)
    resolved, zeros = support.without(faint), plain.cause
    lift = zeros + least_share(zeros.dtype)
    lifted = Shares(zeros, zeros, lift, jnp.where(faint, moments.scale, 0))
    evident = evidently_singular(moments, resolved) & (not regularized)

    def needed(state: Any, first: Array) -> Array:
        return jnp.where(first, ~state[2].any(), state[2].any() | faint.any())

    def factorise(state: Any, first: Array) -> Any:
        shrinks = state[2].any()
        chosen = select(shrinks, shares, lifted).applied(moments)
        columns = select(first & ~shrinks, resolved, support)
        factor, inflation = tie(moments, chosen, columns)[0].factor(columns)
        return factor, inflation, state[2] | (first & ~shrinks & covariance.is_singular(inflation))

    if covariance.correlated:
        start = varying_like((plain.factor, zeros, evident), moments)
        factor, inflation, singular = in_two_attempts(needed, factorise, start)
    else:
        # Independent columns are judged by their variances, with no first attempt.
        flat = (is_flat(tie(moments, covariance, support)[0]) & support.kept[None]).any(-1)
        state = None, None, jnp.where(evident.any(), evident, flat)
        factor, inflation, singular = factorise(state, jnp.asarray(False))
    shares = nan_if(jnp.isinf(inflation).any(), select(singular.any(), shares, plain.shares))
    cause = causes_of(singular, moments, resolved)
    swamped = singular.any() & support.kept & (columns.unit < covariance.least_ridge())
    return Repair(factor, shares, cause, columns.lost | swamped)
