"""From `Stats` to `Params`: the textbook estimate, regularised, and repaired if singular."""

import enum
import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gdajax._base.arrays import AnyArray, Data, check_flag
from gdajax._base.checks import fits_in_memory
from gdajax._base.pytree import is_traced
from gdajax._base.rows import Chunk, Rows
from gdajax._kernels.arithmetic import all_finite, poison, select
from gdajax._kernels.cholesky import is_ill_conditioned
from gdajax._kernels.control import branch
from gdajax._kernels.devices import gathered
from gdajax._kernels.loops import batched_in_cache
from gdajax.covariance import Kind, LowRank
from gdajax.covariance.moments import Moments
from gdajax.fitting.diagnosis import (
    ROWS_A_COLUMN,
    warn_of_fallback,
    warn_of_few_rows,
    warn_of_lost_columns,
)
from gdajax.fitting.ranges import out_of_range, small_columns
from gdajax.fitting.record import sample_behind
from gdajax.fitting.regularizers import Regularizer, as_pytree
from gdajax.fitting.repair import Repair, evidently_singular, only_shrunk, repair, without_constants
from gdajax.fitting.sharpening import Source, on_need
from gdajax.fitting.stats import Stats, summarize_rows
from gdajax.kinds.low_rank import subspaces_from_matrices, subspaces_from_rows, wide_covariance
from gdajax.models.base import check_class_prior, normalise_prior
from gdajax.models.gaussian import Params

# Past this many columns, factorising full matrices would take minutes.
WIDEST_MATRICES = 4096


class Status(enum.IntEnum):
    """How an estimate went. From BAD_STATS on, the model is NaN."""

    OK = 0
    LOST_COLUMNS = 1
    FEW_ROWS = 2
    SHRUNK = 3
    SMALL_CLASS = 4
    """A class is singular, and not yet repaired, but the classes together have rows enough."""
    BAD_STATS = 5
    NO_ROWS = 6
    OUT_OF_RANGE = 7
    BAD_PRIOR = 8
    BAD_REGULARIZER = 9


class Outcome(NamedTuple):
    params: Params
    status: Array
    lost: Array
    """The columns of which more than rounding was lost."""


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
    return estimate_stats(stats, class_prior, regularizer, unbiased)


def estimate_stats(
    stats: Stats,
    class_prior: Data | None,
    regularizer: Regularizer | None,
    unbiased: bool,
    rows: Rows | None = None,
) -> Params:
    """`estimate`, with the rows behind the statistics to go back to if it is ill-conditioned."""
    if not isinstance(stats, Stats):
        raise TypeError(f"estimate takes the Stats from summarize, not {type(stats).__name__}.")
    if stats.offsets.ndim != 2:
        raise ValueError(f"{stats} has batch axes. Use jax.vmap(estimate), or merge_all first.")
    if getattr(regularizer, "needs_rows", False):
        raise ValueError(
            f"{regularizer} needs the rows' fourth moments, which Stats do not hold. Use OAS(), or "
            "call fit."
        )
    return estimate_checked(stats, stats.kind, class_prior, regularizer, unbiased, FromRows(), rows)


def estimate_checked(
    stats: Stats,
    kind: Kind,
    class_prior: Data | None,
    regularizer: Regularizer | None,
    unbiased: bool,
    extra: FromRows,
    rows: Rows | None = None,
    axis_name: Hashable | None = None,
    check_rows: Callable[[], None] | None = None,
) -> Params:
    """Estimate, and outside a transformation raise on bad values and warn of any trouble.

    `rows` are those behind the statistics. `check_rows` names a bad one, in place of their own.
    """
    if isinstance(kind, LowRank) and kind.rank >= stats.offsets.shape[1]:
        raise ValueError(f"{kind} needs more than {kind.rank} features; use covariance='full'.")
    prior = check_class_prior(class_prior, stats.offsets.shape[0])
    arguments = stats, prior, as_pytree(regularizer, kind), extra
    options: dict[str, Any] = {"kind": kind, "unbiased": check_flag(unbiased, "unbiased")}

    def run(source: Source | None) -> tuple[Outcome, Array]:
        result: tuple[Outcome, Array] = estimate_with_status(*arguments, source, **options)
        status = result[0].status
        if source is None and not is_traced(status) and np.asarray(status) == Status.SMALL_CLASS:
            # The commonest repair needs no roots, and its program is far smaller.
            result = estimate_with_status(*arguments, None, **options, shrinks=True)
        return result

    # Wide data is sure to need a repair, and its covariances are held as rows already.
    at_once = is_traced(arguments) or (extra.chunk is not None and regularizer is None)
    sources = None if isinstance(kind, LowRank) else rows
    params: Params
    params, status, lost = on_need(run, stats, sources, axis_name, traced=at_once)
    if is_traced(status):
        return params
    outcome = Status(int(np.asarray(status)))
    if outcome >= Status.BAD_STATS:
        if rows is not None and check_rows is None:
            check_rows = rows.check_values
        if check_rows is not None:
            check_rows()
            # Good rows spoil their statistics only by overflow.
            outcome = Status.OUT_OF_RANGE if outcome == Status.BAD_STATS else outcome
        raise ValueError(_failure(outcome, stats, regularizer))
    if outcome != Status.OK:
        wide = kind == "full" and extra.chunk is not None
        if wide and rows is not None and _gains_from_matrices(params, lost):
            stats, extra = summarize_rows(rows, kind, stats.shared), extra._replace(chunk=None)
            return estimate_checked(stats, kind, class_prior, regularizer, unbiased, extra, rows)
        warn_of_lost_columns(np.asarray(lost), params)
    if outcome == Status.SHRUNK:
        warn_of_fallback(params)
    elif outcome == Status.FEW_ROWS:
        warn_of_few_rows(params)
    return params


def _gains_from_matrices(params: Params, lost: Array) -> bool:
    """Whether wide data has tight columns, which only full matrices spare, and room for those."""
    width, groups = params.num_features, 1 if params.shared else params.num_classes
    if width > WIDEST_MATRICES or not fits_in_memory(2 * groups * width**2, params.offsets.dtype):
        return False
    return bool((np.asarray(lost) & (np.asarray(params.factor.support.mask) > 0.5)).any())


def _failure(status: Status, stats: Stats, regularizer: Regularizer | None) -> str:
    if status == Status.OUT_OF_RANGE:
        return out_of_range(stats)
    return {
        Status.BAD_STATS: "The statistics are not finite, because a row held a bad value or one "
        "too large to square. Outside jit, summarize names the row.",
        Status.NO_ROWS: "There are no rows to fit: x is empty, or every weight is 0.",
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
    return moments.replace(covariance=covariance).filled()


@functools.partial(jax.jit, static_argnames=("kind", "unbiased", "shrinks"))
def estimate_with_status(
    stats: Stats,
    class_prior: Array | None,
    regularizer: Regularizer | None,
    extra: FromRows,
    source: Source | None,
    *,
    kind: Kind,
    unbiased: bool,
    shrinks: bool = False,
) -> tuple[Outcome, Array]:
    """The pure core of `estimate`, and whether it needs a repair, for which it takes a `source`.

    With `shrinks`, it applies the fallback without asking.
    """
    core: Callable[..., tuple[Outcome, Array]]
    core = functools.partial(_estimate, kind=kind, unbiased=unbiased, shrinks=shrinks)
    if source is None or not source.is_spread:
        cost = 8 * sum(leaf.size for leaf in jax.tree.leaves((stats, extra)))
        core = batched_in_cache(core, cost + sum(leaf.size for leaf in jax.tree.leaves(source)))
    return core(stats, class_prior, regularizer, extra, source)


def _estimate(
    stats: Stats,
    class_prior: Array | None,
    regularizer: Regularizer | None,
    extra: FromRows,
    source: Source | None,
    kind: Kind,
    unbiased: bool,
    shrinks: bool,
) -> tuple[Outcome, Array]:
    def regularize(textbook: Moments) -> Moments:
        return textbook if regularizer is None else regularizer(textbook)

    textbook = _textbook(stats, kind, unbiased, extra)
    moments, counts, dtype = regularize(textbook), stats.counts, stats.offsets.dtype
    prior = normalise_prior(counts if class_prior is None else class_prior, counts != 0, dtype)
    too_small, vanishing = small_columns(stats, textbook.scale)
    faults = [
        (~all_finite(counts), Status.BAD_STATS),
        (counts.sum() == 0, Status.NO_ROWS),
        (~all_finite(textbook.scale) | too_small.any(), Status.OUT_OF_RANGE),
        (~all_finite(prior), Status.BAD_PRIOR),
    ]
    if regularizer is not None:
        results = moments.shrinkage, moments.offsets, moments.covariance.variances()
        faults.append((~all_finite(results), Status.BAD_REGULARIZER))
    bad = functools.reduce(jnp.logical_or, [fault for fault, _ in faults])

    support = without_constants(moments, stats.origin)
    factor, inflation = moments.covariance.factor(support)
    ill = is_ill_conditioned(inflation).any() & ~bad
    result = plain = Repair.needless(factor, moments)
    is_full = kind == "full"

    def repaired() -> Repair:
        assert source is not None
        sharp = moments
        if is_full and extra.chunk is None:
            sharp = regularize(_textbook(source.sharpen(stats), kind, unbiased, extra))
            sharp = sharp.replace(covariance=sharp.covariance.with_root())
        return select(ill, repair(sharp, stats.origin, plain, regularized=bool(regularizer)), plain)

    if source is not None:
        result = branch(ill, repaired, lambda: plain)
    elif shrinks:
        result, ill = only_shrunk(moments, support)
    elif is_full and regularizer is None and not stats.shared:
        enough = moments.freedom.sum() > support.size
        faults.append(
            (ill & enough & evidently_singular(moments, support).any(), Status.SMALL_CLASS)
        )
    fallback = result.shares.reported(stats.shared)
    failed = ~all_finite(fallback)
    faults += [(failed, Status.OUT_OF_RANGE), (fallback.max() > 0, Status.SHRUNK)]
    if is_full and regularizer is None:
        few = (textbook.freedom < ROWS_A_COLUMN * result.factor.support.size - 0.5) & (counts > 0)
        faults.append((few.any(), Status.FEW_ROWS))
    lost = result.lost | vanishing
    faults.append((lost.any(), Status.LOST_COLUMNS))

    status = jnp.int32(Status.OK)
    for fault, code in reversed(faults):
        status = jnp.where(fault, int(code), status)
    shrinkage, fallback, cause = (
        jnp.broadcast_to(a, counts.shape) for a in (moments.shrinkage, fallback, result.cause)
    )
    offsets, factor, prior, shrinkage, fallback = poison(
        bad | failed, (moments.offsets, result.factor, prior, shrinkage, fallback)
    )
    sample = sample_behind(
        textbook, moments, regularizer, result.shares if source or shrinks else None
    )
    record = counts, shrinkage, fallback, cause, sample
    params = Params(stats.origin, offsets, factor, prior, *record, kind, stats.shared)
    return Outcome(params, status, lost), ill
