"""Which columns are redundant: explained by others, with nothing left that tells classes apart.

A column's remainder is the variance that a regression on other columns leaves within the classes.
Here the columns are standardised, so it is a share. Nothing here has a gradient.
"""

from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float

from gdajax._kernels.arithmetic import divide, inverse_sqrt, matmul
from gdajax._kernels.cholesky import COLUMNS_PER_DEPENDENCE, least_share, singular_below
from gdajax._kernels.sweep import Sweep, sweep
from gdajax.covariance.base import TIGHT, Covariance
from gdajax.covariance.support import Support

# Where MASS and scikit-learn cut: the variance of a combination with coefficients of unit length.
NEGLIGIBLE = 1e-8
# Columns are taken in their order, unless one has under this part of the best remainder on offer.
POSTPONED = 0.01
# A remainder tells the classes apart if chance would do as well less than once in e to this power.
SURPRISE = 7.0
# Values that were rounded to a few digits give remainders whose variances differ by up to this.
ROUNDED_SPREADS = 3.0
# What is known only by the differences between classes takes this part of those as its variance.
SEPARATING_SCALE = 1e-4


class Classes(NamedTuple):
    """What is known of the classes behind a pooled covariance."""

    deviations: Float[Array, "k d"]
    """The class means about their centre, times the roots of the class shares."""
    freedom: Float[Array, " g"]
    """The degrees of freedom of each covariance."""
    roots: Float[Array, "g m d"] | None
    """Of the classes' own covariances, if their spreads count."""


class Columns(NamedTuple):
    """The verdict on each column."""

    support: Support
    lost: Bool[Array, " d"]
    """Dropped though its remainder was more than rounding, or else faint."""
    faint: Bool[Array, " d"]
    """Kept for its class means, though its remainder cannot be resolved."""
    unit: Float[Array, " d"]
    """The part of its variance that shrinkage takes as its unit: 1, or its remainder if tight."""

    @classmethod
    def plain(cls, support: Support) -> "Columns":
        """The verdict on columns that are far from dependent."""
        none = jnp.zeros_like(support.kept)
        return cls(support, none, none, jnp.ones_like(support.mask))


class _Search(NamedTuple):
    """A sweep that has taken every column whose remainder can be resolved."""

    sweep: Sweep
    scales: Array
    """The inverse standard deviations, and 0 for a column that was dropped beforehand."""
    rounding: Array
    """The remainder that rounding could give each column, in storage and in arithmetic."""
    rounding_of_means: Array
    """The variance between the classes that it could give each remainder."""

    @property
    def between(self) -> Array:
        """The variance of each remainder between the classes; 0 if rounding could explain it."""
        between = (self.sweep.deviations**2).sum(0)
        return jnp.where(between > self.rounding_of_means, between, 0)


def _squared_length(coefficients: Array) -> Array:
    return 1 + (coefficients**2).sum(0)


def _noise_gain(coefficients: Array) -> Array:
    """How much each regression magnifies rounding; it matches `inverse_cholesky`'s inflation."""
    largest = (coefficients**2).max(0, initial=1)
    return jnp.maximum(largest, _squared_length(coefficients) / COLUMNS_PER_DEPENDENCE)


def _search(
    pooled: Covariance, deviations: Array, scale: Array, support: Support, rounding: Array
) -> _Search:
    assert support.combinations is not None
    scales, most = inverse_sqrt(jnp.where(support.kept, scale, 0)), len(support.combinations)
    resolution = pooled.root_resolution()

    def wanted(state: Sweep) -> Array:
        resolved = state.remainders > resolution * _noise_gain(state.coefficients)
        sizes = state.remainders / _squared_length(state.coefficients)
        sizes = jnp.where(resolved & ~state.taken, sizes, 0)
        least = POSTPONED * sizes.max()
        return sizes > jnp.where(sizes.max() > NEGLIGIBLE, jnp.maximum(least, NEGLIGIBLE), least)

    done = sweep(pooled.root()[0] * scales[None], deviations * scales[None], most, wanted)
    # `rounding` is a bound, about four times what a few operations leave. Values with hardly any
    # digits to spare may well be exact, as counts are.
    stored = jnp.minimum((rounding * scales / 4) ** 2, singular_below(scale.dtype))
    stored += matmul(stored[done.pivots], done.coefficients**2)
    gain = _noise_gain(done.coefficients)
    # Means keep all their digits, even where the covariances keep half.
    in_means = jnp.maximum(resolution**2, least_share(scale.dtype))
    return _Search(done, scales, stored + resolution * gain, stored + in_means * gain)


def _without(
    search: _Search, dropped: Array, count: Array, support: Support, rounding: Array
) -> Support:
    """The support less the `dropped` columns, as combinations of the first `count` pivots."""
    done, sds = search.sweep, divide(1, search.scales)
    coefficients, remainders = done.stopped_at(count)
    slopes = coefficients * search.scales[done.pivots, None] * jnp.where(dropped, sds, 0)[None]
    allowed = jnp.maximum(search.rounding / 30, NEGLIGIBLE * _squared_length(coefficients))
    spread = 10 * sds * jnp.sqrt(jnp.maximum(remainders, allowed))
    tolerance = spread + rounding + matmul(rounding[done.pivots], jnp.abs(slopes))
    support = support.without(dropped, tolerance)
    places = done.places[support.first_kept(len(slopes))]
    used = (places < count) & (jnp.arange(len(slopes)) < support.size)
    return replace(support, combinations=jnp.where(used[:, None], slopes[places], 0))


def drop_dependent(
    pooled: Covariance, deviations: Float[Array, "k d"], support: Support, rounding: Array
) -> Support:
    """Drop from `support` the columns of a known model that others explain, class means and all.

    `rounding` `(d,)` bounds the error with which each column is stored.
    """
    pooled, deviations, support, rounding = lax.stop_gradient(
        (pooled, deviations, support, rounding)
    )
    search = _search(pooled, deviations, pooled.variances()[0], support, rounding)
    dropped = support.kept & ~search.sweep.taken & (search.between == 0)
    return _without(search, dropped, search.sweep.rank, support, rounding)


def _surprising(statistic: Array, df: Array) -> Array:
    """Whether a χ² statistic passes Laurent and Massart's bound on its upper tail."""
    return statistic > df + 2 * jnp.sqrt(SURPRISE * df) + 2 * SURPRISE


def _spreads_differ(search: _Search, classes: Classes) -> Array:
    """Bartlett's test on the variance that each class has in each remainder."""
    if classes.roots is None:
        return jnp.zeros_like(search.sweep.taken)
    variances = (search.sweep.left_of(classes.roots * search.scales[None, None]) ** 2).sum(1)
    # Rows that were once float32 have rounding errors whose size differs between the classes.
    length = _squared_length(search.sweep.coefficients)
    floor = jnp.maximum(search.rounding, float(np.finfo(np.float32).eps) ** 2 * 8 * length)
    variances = jnp.maximum(variances, floor[None])
    weights = jnp.maximum(classes.freedom - 1 / 3, 0)[:, None]
    ratios = variances / divide((weights * variances).sum(0), weights.sum())[None]
    statistic = (weights * (ratios - 1 - jnp.log(ratios))).sum(0)
    least, most = (f(ratios, 0, initial=1, where=weights > 0) for f in (jnp.min, jnp.max))
    others = (weights > 0).sum(dtype=weights.dtype) - 1
    return _surprising(statistic, others) & (most > ROUNDED_SPREADS * least)


def _means_differ(
    between: Array, within: Array, spare: Array, classes: Classes
) -> tuple[Array, Array]:
    """Wilks' partial statistic for each remainder, and the degrees of freedom of one of them."""
    present = (classes.deviations != 0).any(1).sum(dtype=within.dtype)
    within = jnp.maximum(within, least_share(within.dtype))
    return jnp.maximum(spare, 0) * jnp.log1p(between / within), jnp.maximum(present - 1, 1)


def _units(
    search: _Search, classes: Classes, count: Array, kept: Array, by_spreads: Array
) -> Array:
    """Each column's unit, from the least remainder that involves it.

    Only regressions with rows to spare count. Unless one of their small remainders tells the
    classes apart, all units are 1: the directions that shrinkage then swamps hold only noise.
    """
    done, freedom = search.sweep, classes.freedom.sum()
    fewer = jnp.minimum(count, freedom // 4).astype(count.dtype)
    count = jnp.where(2 * count <= freedom, count, fewer)
    coefficients, remainders = done.stopped_at(count)
    by_spreads &= done.places < count
    deviations = classes.deviations * search.scales[None]
    between = ((deviations - matmul(deviations[:, done.pivots], coefficients)) ** 2).sum(0)
    # The errors of a regression move its class means the more, the further apart its pivots' are.
    distances = divide(between, remainders)[done.pivots]
    before = jnp.append(0, jnp.cumsum(distances))[jnp.minimum(done.places, count)]
    between = jnp.where(between > search.rounding_of_means, between, 0)
    spare = freedom - jnp.minimum(done.places, count)
    by_means = _surprising(*_means_differ(between / (1 + before), remainders, spare, classes))

    telling = by_means | by_spreads
    # A dependence that is exact, and says nothing of the classes, has nothing to be swamped.
    counted = kept & ((remainders > search.rounding) | telling)
    remainders = jnp.maximum(remainders, jnp.where(done.taken, 0, SEPARATING_SCALE * between))
    remainders = jnp.maximum(remainders * divide(freedom, spare), search.rounding)
    matters = (kept & telling & (remainders < TIGHT)).any()
    precisions = jnp.where(counted & matters, 1 / remainders, 0)
    # The equation of one column can be solved for any of its pivots.
    precisions = precisions.at[done.pivots].max((coefficients**2 * precisions[None]).max(1))
    return tight_unit(1 / jnp.maximum(precisions, 1))


def tight_unit(shares: Array) -> Array:
    """`Columns.unit` for these remainders."""
    # The power joins the two units without a jump.
    return jnp.maximum(shares, jnp.minimum(shares / TIGHT, 1) ** 8)


def judge_columns(
    pooled: Covariance, classes: Classes, scale: Array, support: Support, rounding: Array
) -> Columns:
    """Drop from `support` each column whose remainder is negligible and tells no classes apart.

    `scale` `(d,)` holds the variances by which to standardise, and `rounding` bounds the error with
    which each column is stored.
    """
    pooled, classes, scale, support, rounding = lax.stop_gradient(
        (pooled, classes, scale, support, rounding)
    )
    search = _search(pooled, classes.deviations, scale, support, rounding)
    done, freedom = search.sweep, classes.freedom.sum()
    remainders, negligible = done.remainders, NEGLIGIBLE * _squared_length(done.coefficients)
    # As many pivots as there are degrees of freedom explain any column, which shows nothing.
    exhausted = done.rank > freedom - 0.5

    # Means that a negligible remainder could not give show that an unresolved one is not so.
    within = jnp.where(done.taken, remainders, jnp.minimum(remainders, negligible))
    spare = freedom - jnp.minimum(done.places, done.rank)
    statistics, others = _means_differ(search.between, within, spare, classes)
    by_spreads = _spreads_differ(search, classes)
    telling = _surprising(statistics, others) | by_spreads
    needed = done.taken & ((remainders > jnp.maximum(negligible, search.rounding)) | telling)

    # A remainder depends on the pivots before it, so they all stay with it. The later ones stay
    # too if they tell the classes apart together, or if a column beyond them does.
    count = jnp.where(needed, done.places + 1, 0).max()
    rest, beyond = done.taken & (done.places >= count), support.kept & ~done.taken & telling
    of_rest = jnp.where(rest, statistics, 0).sum()
    together = _surprising(of_rest, others * rest.sum(dtype=spare.dtype))
    count = jnp.where(exhausted | together | beyond.any(), done.rank, count)
    dropped = support.kept & (done.places >= count) & ~beyond & ~exhausted

    kept = support.kept & ~dropped
    # Means that lie further apart still make a matrix singular, as a copy of the label does.
    faint = beyond & (SEPARATING_SCALE * search.between <= pooled.root_resolution())
    return Columns(
        support=_without(search, dropped, count, support, rounding),
        lost=faint | (dropped & (done.stopped_at(count)[1] > search.rounding)),
        faint=faint,
        unit=_units(search, classes, count, kept, by_spreads),
    )
