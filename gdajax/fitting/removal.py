"""Taking rows out of `Stats`, with a bound on the digits that the subtraction cancels."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from gdajax._base.faults import Faults
from gdajax._base.frames import describe_column
from gdajax._base.programs import jit
from gdajax._kernels.arithmetic import divide, inverse_sqrt, sqrt, two_sum, weighted_sum
from gdajax._kernels.cholesky import inverse_cholesky, singular_below
from gdajax._kernels.control import branch
from gdajax.covariance import StoredCovariance, by_group
from gdajax.fitting.stats import Stats, carried_rounding, matched

# Sums of squares are taken to be off by this many steps of the float type.
ROUNDING_STEPS = 4
# Rounding that grows by no more than this factor is still what `estimate` allows for.
MILD = 8
# A class's last rows must have its mean, to this part of a standard deviation.
SAME_MEAN = 0.01

_AGAIN = " Summarize the remaining rows afresh, or keep the statistics in float64."
_ADDED = " Remove only rows that were added, with the labels and weights that they have now."
_BAD = "The statistics are not finite."
_TOO_MANY = "Class {at} has less weight than is to be removed from it." + _ADDED
_OTHER_ROWS = "The rows that would empty class {at} are not the ones that it holds." + _ADDED
_NEGATIVE = "The removal would leave a negative variance in {cell}." + _ADDED
_WEIGHTS = (
    "Too little of class {at} would remain to be told from rounding, or its rows were added with "
    "other weights." + _AGAIN
)
_CANCELS = (
    "The removal cancels too many digits in {cell}: the rows that leave are wild, or hold nearly "
    "all of its spread, or earlier removals have left too much rounding." + _AGAIN
)
_MEAN_CANCELS = _CANCELS.replace("{cell}", "the mean of {mean}")
_INDEFINITE = (
    "The removal would leave {group} with a variance that is negative, or lost in rounding, along "
    "a combination of columns. The rows were never added, or hold most of its spread, or earlier "
    "removals have left too much rounding." + _AGAIN
)


def subtract(stats: Stats, part: Stats) -> Stats:
    """The statistics without the rows of `part`, which must be among theirs. It undoes `merge`.

    For a class of weight n, of which m leaves, and with g the mean less that of the leaving rows,
    the mean moves by g·m/(n − m), and the scatter loses theirs and g·gᵀ·n·m/(n − m).

    If that would cancel over half the digits of a variance, or leave what no rows could give, it
    raises a ValueError, or gives NaN under a transformation. The rounding of earlier removals
    counts too: the statistics carry an estimate of it.

    Example:
        >>> from gdajax import summarize
        >>> whole = summarize([[0.0], [2.0], [7.0]], [0, 0, 0])
        >>> subtract(whole, summarize([[7.0]], [0])).means.tolist()
        [[1.0]]
    """
    stats, part = matched(stats, part, "subtract")
    rest: Stats
    rest, faults = _subtract(stats, part)
    width = stats.offsets.shape[1]

    def group(number: int) -> str:
        return "the pooled covariance" if stats.shared else f"class {number}"

    def column(at: int) -> str:
        return describe_column(at % width, stats.origin.names)

    def cell(at: int) -> str:
        return (
            f"{column(at)} of {group(at // width)}" if stats.covariance.axes else group(at // width)
        )

    faults.report(group=group, cell=cell, mean=lambda at: f"{column(at)} of class {at // width}")
    return rest


class _Counts(NamedTuple):
    """What remains of each class's weight."""

    parts: Float[Array, "2 k"]
    mean_weight: Float[Array, " k"]
    emptied: Bool[Array, " k"]
    single: Bool[Array, " k"]
    """Whether at most one row remains."""
    faults: dict[str, Array]


def _remaining_counts(stats: Stats, part: Stats, eps: float) -> _Counts:
    high, error = two_sum(stats.count_parts[0], -part.count_parts[0])
    parts = jnp.stack(two_sum(high, error + (stats.count_parts[1] - part.count_parts[1])))
    # Fractional weights leave a rounding error in place of 0. That is never as much as a row.
    slack = jnp.minimum(32 * eps * stats.counts, jnp.minimum(1, stats.mean_weight) / 4)
    touched = part.counts != 0
    emptied = touched & (jnp.abs(parts[0]) <= slack)
    parts = jnp.where(emptied[None], 0, parts)
    counts = parts[0]
    change = divide(part.counts, counts) * (stats.mean_weight - part.mean_weight)
    mean_weight = jnp.where(emptied, 0, stats.mean_weight + change)
    # What rounding may have added to Σw².
    noise = ROUNDING_STEPS * eps * stats.counts * stats.mean_weight
    lost = touched & ~emptied & (noise > eps**0.5 * counts * mean_weight)
    single = counts <= (1 + eps**0.5) * mean_weight
    return _Counts(parts, mean_weight, emptied, single, {_TOO_MANY: counts < 0, _WEIGHTS: lost})


@jit
def _subtract(stats: Stats, part: Stats) -> tuple[Stats, Faults]:
    eps = max(float(jnp.finfo(own.offsets.dtype).eps) for own in (stats, part))
    part = jax.tree.map(lambda leaf: leaf.astype(stats.offsets.dtype), part)
    left, shared, whole = _remaining_counts(stats, part, eps), stats.shared, stats.covariance
    counts, touched = left.parts[0], part.counts[:, None] != 0

    move = part.origin.minus(stats.origin)[None]
    gaps = jnp.where(touched, stats.offsets - (part.offsets + move), 0)
    sizes = jnp.abs(stats.offsets) + jnp.abs(part.offsets) + jnp.abs(move)
    # How far rounding may have moved each gap.
    blur = eps * (sizes + sqrt(whole.variances())) + part.rounding[0]
    # A column that is constant within a class stays so, though a move of the origin rounds it.
    constant = (whole.variances() == 0) & (jnp.abs(gaps) <= ROUNDING_STEPS * blur)
    gaps -= lax.stop_gradient(jnp.where(constant, gaps, 0))
    leverage = divide(part.counts, counts)[:, None]
    offsets = jnp.where(left.emptied[:, None], 0, stats.offsets + leverage * gaps)

    totals, groups = by_group(counts, shared), (1, -1) if shared else (-1, 1)
    weights = (divide(stats.counts, totals) * leverage[:, 0]).reshape(groups)

    def between(rows: Array) -> StoredCovariance:
        return whole.from_rows(rows.reshape(*groups, rows.shape[1]), weights)

    changed = by_group(part.counts, shared) != 0
    # Any factor but the inverse of `merge`'s would err the same way at each step of a sliding
    # window. So the shares are formed as there, in one stack, and round alike.
    shares = divide(jnp.stack([counts, part.counts]), by_group(stats.counts, shared)[None])
    kept, gone = (by_group(own, shared) for own in shares)
    kept = jnp.where(changed, kept, 1)
    before = _divided(whole, kept)
    after = _divided(whole.plus(part.covariance.scaled(-gone)), kept)
    after = after.plus(between(gaps).scaled(-jnp.ones_like(totals)))
    # The errors of the variances: from the rounding of the old ones, and from the blur of the gaps.
    blurred = between(sqrt(2 * jnp.abs(gaps) * blur)).variances()
    noise = jnp.where(changed[:, None], ROUNDING_STEPS * eps * before.variances() + blurred, 0)
    noise += divide(gone, kept)[:, None] * _variance_error(part.rounding, shared)
    past = carried_rounding(stats, counts, leverage * gaps)
    worn = _variance_error(past, shared)
    error = jnp.hypot(noise, worn)

    # Single rows have no scatter, so there is nothing for the subtraction to get right.
    slack = error / eps**0.5 + _spread(before, totals) * eps**0.5
    flat = left.single.reshape(groups).all(1) & changed
    flat &= (jnp.abs(after.variances()) <= slack).all(1)
    after = after.scaled(1 - flat.astype(totals.dtype))
    variances, judged = after.variances(), changed & ~flat

    # A mean's error is judged beside the spread of its class, or of all classes if that is more.
    sds, drift = sqrt(jnp.maximum(variances, _spread(after, totals))), leverage * blur
    allowed = eps**0.5 * sds + 2 * MILD * eps * jnp.abs(offsets)
    vague = touched & ~constant & (sds > 0) & (jnp.hypot(drift, past[0]) > allowed)
    apart = jnp.abs(gaps) > SAME_MEAN * sqrt(whole.variances()) + MILD * (blur + stats.rounding[0])
    flags = {
        _BAD: jnp.isnan(counts).any() | jnp.isnan(variances).any(),
        _TOO_MANY: left.faults[_TOO_MANY],
        _OTHER_ROWS: left.emptied & (apart & (whole.variances() > 0)).any(1),
        _NEGATIVE: judged[:, None] & (variances < -MILD * error),
        _WEIGHTS: left.faults[_WEIGHTS],
        _CANCELS: judged[:, None] & (error > eps**0.5 * variances),
        _MEAN_CANCELS: vague,
    }
    if whole.correlated:
        spare = jnp.maximum(divide(counts, jnp.minimum(1, left.mean_weight)) - 1, 0)
        short = by_group(spare, shared) < offsets.shape[1] - 0.5
        errors = lax.stop_gradient((after, noise, worn))
        flags[_INDEFINITE] = _is_indefinite(*errors, judged, short, eps)
    faults = Faults.of(flags)

    # Calls err independently, so their likely errors, which are under the bounds, add in squares.
    fresh = jnp.where(touched & ~constant, drift + eps * jnp.abs(offsets), 0) / 2
    in_variances = jnp.hypot(past[1], noise / ROUNDING_STEPS), past[2]
    rows = jnp.hypot(past[0], fresh), *(jnp.where(flat[:, None], 0, own) for own in in_variances)
    rounding = lax.stop_gradient(jnp.stack(rows))
    rest = replace(stats, count_parts=left.parts, mean_weight=left.mean_weight, offsets=offsets)
    return faults.spoil(replace(rest, covariance=after, rounding=rounding)), faults


def _divided(covariance: StoredCovariance, divisors: Float[Array, " g"]) -> StoredCovariance:
    """Each matrix over its divisor, or 0 where that is 0."""
    entries, width = covariance.entries, covariance.variances().shape[1]
    # XLA would multiply by the rounded reciprocal of a divisor that is merely broadcast.
    each = jnp.where(jnp.isnan(entries), 1, divisors.reshape(-1, *[1] * covariance.axes))
    return covariance.of(divide(entries, each), width)


def _variance_error(rounding: Float[Array, "3 k d"], shared: bool) -> Float[Array, "g d"]:
    """The likely error that earlier removals have left in each variance."""
    own, crossed = rounding[1], jnp.abs(rounding[2])
    if shared:
        own, crossed = own.max(0, keepdims=True), crossed.sum(0, keepdims=True)
    return jnp.hypot(own, crossed)


def _spread(covariance: StoredCovariance, totals: Float[Array, " g"]) -> Float[Array, "1 d"]:
    """The pooled variances."""
    return weighted_sum(divide(totals, totals.sum()), covariance.variances())[None]


def _is_indefinite(
    covariance: StoredCovariance,
    noise: Float[Array, "g d"],
    worn: Float[Array, "g d"],
    judged: Bool[Array, " g"],
    short: Bool[Array, " g"],
    eps: float,
) -> Bool[Array, " g"]:
    """Whether each judged matrix is negative in some direction, or too near it for its `noise`.

    It may be singular if it is `short` of rows, or after a mild loss of digits. After a greater
    loss, `estimate` could take noise for a variance, so every direction must stand clear of that.
    The error that earlier removals have `worn` into it is mild while `estimate` cannot resolve it.
    """
    resolution = singular_below(np.float32 if eps > np.finfo(float).eps else np.float64)
    ridge = 30 * resolution

    def of_one(one: Any) -> Array:
        matrix, variances, noise, worn, judged, short = one
        scales, shares = inverse_sqrt(variances), divide(jnp.hypot(noise, worn), variances)
        small = noise <= MILD * ROUNDING_STEPS * eps * variances
        mild = short | (small & (worn <= resolution * variances) | (variances <= 0)).all()
        shifts = jnp.where(
            variances > 0, jnp.where(mild, ridge + MILD * shares, -shares / eps**0.25), 1
        )
        shifted = matrix * scales[:, None] * scales[None] + jnp.diag(shifts)
        failed: Array = branch(
            judged,
            lambda: jnp.isinf(inverse_cholesky(shifted[None])[1][0]),
            lambda: jnp.asarray(False),
        )
        return jnp.logical_and(failed, judged)

    each = covariance.dense(), covariance.variances(), noise, worn, judged, short
    indefinite: Array = lax.map(of_one, each)
    return indefinite
