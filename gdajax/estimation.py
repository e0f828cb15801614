"""From `Stats` to `Params`: the textbook estimate, regularised, and repaired if singular."""

import enum
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gdajax._arrays import AnyArray, Data, check_flag
from gdajax._kernels.arithmetic import all_finite, poison
from gdajax._kernels.cholesky import least_variance
from gdajax._kernels.control import branch
from gdajax._kernels.devices import gathered
from gdajax._kernels.loops import batched_in_cache
from gdajax._pytree import is_traced
from gdajax._repair import Repair, is_singular, repair
from gdajax._rows import Chunk
from gdajax._sample import sample_behind
from gdajax._subspaces import subspaces_from_matrices, subspaces_from_rows, wide_covariance
from gdajax.covariance import Kind, LowRank
from gdajax.diagnosis import warn_of_fallback
from gdajax.model import check_class_prior, normalise_prior
from gdajax.moments import Moments
from gdajax.params import Params
from gdajax.regularizers import Regularizer, as_pytree
from gdajax.stats import OUT_OF_RANGE, Stats


class Status(enum.IntEnum):
    """How an estimate went. From BAD_STATS on, the model is NaN."""

    OK = 0
    SINGULAR = 1
    SHRUNK = 2
    BAD_STATS = 3
    NO_ROWS = 4
    OUT_OF_RANGE = 5
    BAD_PRIOR = 6
    BAD_REGULARIZER = 7


class FromRows(NamedTuple):
    """What `fit` can add to the statistics, since it has the rows."""

    chunk: Chunk | None = None
    """All the rows, if the covariances are to be built from them. The `Stats` are then diagonal."""
    members: AnyArray | None = None
    fourth: Array | None = None


def estimate(
    stats: Stats,
    *,
    class_prior: Data | None = None,
    regularizer: Regularizer | None = None,
    unbiased: bool = True,
) -> Params:
    """The classifier for these statistics: the second half of `fit`, whose options these are.

    Example:
        >>> import gdajax as gda
        >>> stats = gda.summarize([[-2.0], [0.0], [0.0], [2.0]], [0, 0, 1, 1], shared=True)
        >>> estimate(stats)
        Params(2 classes, 1 features, covariance='full', shared=True, float32)
    """
    if not isinstance(stats, Stats):
        raise TypeError(f"estimate takes the Stats from summarize, not {type(stats).__name__}.")
    if stats.offsets.ndim != 2:
        raise ValueError(f"{stats} has batch axes. Use jax.vmap(estimate), or merge_all first.")
    if getattr(regularizer, "needs_rows", False):
        raise ValueError(
            f"{regularizer} needs the rows' fourth moments, which Stats do not hold. Use OAS(), or "
            "call fit."
        )
    return estimate_checked(stats, stats.kind, class_prior, regularizer, unbiased, FromRows())


def estimate_checked(
    stats: Stats,
    kind: Kind,
    class_prior: Data | None,
    regularizer: Regularizer | None,
    unbiased: bool,
    extra: FromRows,
    check_rows: Callable[[], None] | None = None,
) -> Params:
    """Estimate, and outside a transformation raise on bad values and warn of a fallback."""
    if isinstance(kind, LowRank) and kind.rank >= stats.offsets.shape[1]:
        raise ValueError(f"{kind} needs more than {kind.rank} features; use covariance='full'.")
    prior = check_class_prior(class_prior, stats.offsets.shape[0])
    arguments = stats, prior, as_pytree(regularizer), extra
    run = functools.partial(
        estimate_with_status, *arguments, kind=kind, unbiased=check_flag(unbiased, "unbiased")
    )
    # Most fits need no repair, so an eager call compiles that part only when it proves needed.
    repairs = is_traced(arguments) or (extra.chunk is not None and regularizer is None)
    params: Params
    params, status = run(repairs=repairs)
    if not repairs and (is_traced(status) or np.asarray(status) == Status.SINGULAR):
        params, status = run(repairs=True)
    if is_traced(status):
        return params
    outcome = int(np.asarray(status))
    if outcome == Status.SHRUNK:
        warn_of_fallback(params, stacklevel=4)
    elif outcome >= Status.BAD_STATS:
        if check_rows is not None:
            check_rows()
            # Good rows spoil their statistics only by overflow.
            outcome = Status.OUT_OF_RANGE if outcome == Status.BAD_STATS else outcome
        raise ValueError(_failure(Status(outcome), stats, regularizer))
    return params


def _failure(status: Status, stats: Stats, regularizer: Regularizer | None) -> str:
    return {
        Status.BAD_STATS: "The statistics are not finite, because a row held a bad value or one "
        "too large to square. Outside jit, summarize names the row.",
        Status.NO_ROWS: "There are no rows to fit: x is empty, or every weight is 0.",
        Status.OUT_OF_RANGE: OUT_OF_RANGE.format(dtype=stats.offsets.dtype),
        Status.BAD_PRIOR: "class_prior is zero for every class that has rows.",
        Status.BAD_REGULARIZER: f"{regularizer!r} gave no finite estimate: "
        + getattr(regularizer, "requirement", "it must return finite Moments."),
    }[status]


def _textbook(stats: Stats, kind: Kind, unbiased: bool, extra: FromRows) -> Moments:
    moments = Moments.of(stats, unbiased=unbiased).replace(fourth=extra.fourth)
    covariance, extra = moments.covariance, gathered(extra)
    if isinstance(kind, LowRank) and extra.chunk is not None:
        members = None if extra.members is None else jnp.asarray(extra.members)
        covariance = subspaces_from_rows(extra.chunk, members, stats.origin, moments, kind.rank)
    elif isinstance(kind, LowRank):
        covariance = subspaces_from_matrices(moments, kind.rank)
    elif extra.chunk is not None:
        covariance = wide_covariance(extra.chunk, stats.origin, moments)
    # A class with no rows borrows the pooled covariance, so that everything about it is finite.
    empty = (moments.by_group(moments.counts) == 0).astype(moments.counts.dtype)
    return moments.replace(covariance=covariance).pool(empty)


def underflows(stats: Stats, moments: Moments) -> Array:
    """Whether a column's values differ, but by too little to square."""
    sizes = jnp.abs(stats.offsets).max(0)
    differs = (sizes > stats.origin.rounding()) | moments.varying
    return (differs & (moments.scale < least_variance(sizes.dtype))).any()


@functools.partial(jax.jit, static_argnames=("kind", "unbiased", "repairs"))
def estimate_with_status(
    stats: Stats,
    class_prior: Array | None,
    regularizer: Regularizer | None,
    extra: FromRows,
    *,
    kind: Kind,
    unbiased: bool,
    repairs: bool = True,
) -> tuple[Params, Array]:
    """The pure core of `estimate`: the model, and its `Status`."""
    cost = 8 * sum(leaf.size for leaf in jax.tree.leaves((stats, extra)))
    core = functools.partial(_estimate, kind=kind, unbiased=unbiased, repairs=repairs)
    return batched_in_cache(core, cost)(stats, class_prior, regularizer, extra)


def _estimate(
    stats: Stats,
    class_prior: Array | None,
    regularizer: Regularizer | None,
    extra: FromRows,
    kind: Kind,
    unbiased: bool,
    repairs: bool,
) -> tuple[Params, Array]:
    textbook = _textbook(stats, kind, unbiased, extra)
    moments = textbook if regularizer is None else regularizer(textbook)
    counts, dtype = stats.counts, stats.offsets.dtype
    prior = normalise_prior(counts if class_prior is None else class_prior, counts != 0, dtype)
    faults = [
        (~all_finite(counts), Status.BAD_STATS),
        (counts.sum() == 0, Status.NO_ROWS),
        (~all_finite(textbook.scale) | underflows(stats, textbook), Status.OUT_OF_RANGE),
        (~all_finite(prior), Status.BAD_PRIOR),
    ]
    if regularizer is not None:
        results = moments.shrinkage, moments.offsets, moments.covariance.variances()
        faults.append((~all_finite(results), Status.BAD_REGULARIZER))
    bad = functools.reduce(jnp.logical_or, [fault for fault, _ in faults])

    factor, inflation = moments.covariance.factor(moments.covariance.whole_support())
    singular = is_singular(inflation).any() & ~bad
    result = plain = Repair(factor, jnp.zeros_like(inflation), jnp.zeros_like(inflation))
    if repairs:
        rounding = stats.origin.rounding()
        result = branch(singular, lambda: repair(moments, singular, rounding), lambda: plain)
        failed = ~all_finite(result.fallback)
        faults += [(failed, Status.OUT_OF_RANGE), (result.fallback.max() > 0, Status.SHRUNK)]
        bad |= failed
    else:
        faults.append((singular, Status.SINGULAR))

    status = jnp.int32(Status.OK)
    for fault, code in reversed(faults):
        status = jnp.where(fault, int(code), status)
    shrinkage, fallback, cause = (
        jnp.broadcast_to(a, counts.shape) for a in (moments.shrinkage, *result[1:])
    )
    offsets, factor, prior, shrinkage, fallback = poison(
        bad, (moments.offsets, result.factor, prior, shrinkage, fallback)
    )
    sample = sample_behind(textbook, moments, regularizer, result.fallback if repairs else None)
    record = counts, shrinkage, fallback, cause, sample
    return Params(stats.origin, offsets, factor, prior, *record, kind, stats.shared), status
