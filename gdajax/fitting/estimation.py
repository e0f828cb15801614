"""From `Stats` to `Params`: the textbook estimate, regularised, and repaired if singular."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from gdajax._base.arrays import Data
from gdajax._base.checks import check_class_prior, check_flag, fits_in_memory
from gdajax._base.faults import Faults
from gdajax._base.programs import SMALL_WITHOUT_ROWS, is_traced, jit_with
from gdajax._base.rows import NO_ROWS, NeedsDouble, Rows
from gdajax._kernels.arithmetic import all_finite, select
from gdajax._kernels.cholesky import is_ill_conditioned, most_inflation
from gdajax._kernels.control import branch
from gdajax._kernels.loops import batched_in_cache
from gdajax.covariance import FullCovariance
from gdajax.fitting import diagnosis
from gdajax.fitting.ranges import out_of_range, small_columns
from gdajax.fitting.regularizers import Regularizer, as_pytree, known_ridge, needs_rows, requirement
from gdajax.fitting.repair import Repair, causes_of, evidently_singular, only_shrunk, repair
from gdajax.fitting.sharpening import Source, with_roots_on_need
from gdajax.fitting.stats import Stats, check_stats, summarize_rows
from gdajax.fitting.step import Evidence, Step
from gdajax.kinds import kind_of
from gdajax.models import Params, normalise_prior

# Past this many columns, factorising full matrices would take minutes.
WIDEST_MATRICES = 4096
_NOT_FINITE = (
    "The statistics are not finite, because a row held a bad value or one too large to square. "
    "Outside jit, summarize names the row."
)
_SINGULAR = "{singular} Pass a regularizer, or leave out strict=True to have it repaired."


class Outcome(NamedTuple):
    params: Params
    faults: Faults
    lost: Array
    """The columns of which more than rounding was lost."""
    notes: Bool[Array, " 4"]
    """Whether there is a singular class that only lacks rows and is not yet repaired; whether any
    column was lost; whether the fallback was applied; and whether the rows are few."""


def estimate(
    stats: Stats,
    *,
    class_prior: Data | None = None,
    regularizer: Regularizer | None = None,
    unbiased: bool = True,
    strict: bool = False,
) -> Params:
    """The classifier for these statistics: the second half of `fit`, whose options these are.

    Example:
        >>> import gdajax as gda
        >>> stats = gda.summarize([[-2.0], [0.0], [0.0], [2.0]], [0, 0, 1, 1], shared=True)
        >>> estimate(stats)
        Params(2 classes, 1 features, covariance='full', shared=True, float32)
    """
    check_stats(stats, "estimate")
    arguments = Evidence(stats, stats.kind), class_prior, regularizer, unbiased
    return estimate_from(*arguments, strict=check_flag(strict, "strict"))


def estimate_from(
    evidence: Evidence,
    class_prior: Data | None,
    regularizer: Regularizer | None,
    unbiased: bool,
    rows: Rows | None = None,
    axis_name: Hashable | None = None,
    check_rows: Callable[[], None] | None = None,
    *,
    strict: bool = False,
) -> Params:
    """Estimate, and outside a transformation raise on bad values and warn of any trouble.

    `rows` are those behind the statistics, to go back to if they are ill-conditioned. `check_rows`
    names a bad one, in place of their own check.
    """
    stats, kind, from_rows = evidence.stats, kind_of(evidence.kind), evidence.route is not None
    if needs_rows(regularizer) and evidence.fourth is None:
        raise ValueError(
            f"{regularizer} needs the rows' fourth moments, which Stats do not hold. Use OAS(), or "
            "call fit."
        )
    prior = check_class_prior(class_prior, stats.offsets.shape[0])
    arguments = evidence, prior, as_pytree(regularizer, kind.compact)
    core = functools.partial(estimate_purely, *arguments, unbiased=check_flag(unbiased, "unbiased"))

    def run(source: Source | None) -> tuple[Outcome, Array]:
        outcome, ill = core(source)
        if source is None and not is_traced(ill) and np.asarray(outcome.notes)[0]:
            # The commonest repair needs no roots, and its program is far smaller.
            outcome, ill = core(None, shrinks=True)
        return outcome, ill

    traced, sources = is_traced(arguments), None if kind.compact else rows
    whole = rows if axis_name is None else None
    if strict or (traced and _never_needs_repair(evidence, regularizer, whole)):
        (params, faults, lost, notes), ill = core(None, strict=True)
        if rows is not None and rows.may_retry and not is_traced(ill) and np.asarray(ill):
            raise NeedsDouble
    else:
        # Wide data is sure to need a repair, and its covariances are held as rows already.
        certain = regularizer is None and (from_rows or (traced and _lacks_rows(evidence, whole)))
        params, faults, lost, notes = with_roots_on_need(
            run, stats, sources, axis_name, traced=traced, certain=certain
        )
    if is_traced(notes):
        return params
    check_rows = check_rows or (None if rows is None else rows.check_values)
    faults.report(
        check_rows,
        # Good rows spoil their statistics only by overflow.
        not_finite=lambda _: out_of_range(stats) if check_rows else _NOT_FINITE,
        out_of_range=lambda _: out_of_range(stats),
        regularizer=lambda _: repr(regularizer),
        requirement=requirement(regularizer),
        singular=lambda _: diagnosis.why_singular(params),
    )
    _, any_lost, shrunk, few_rows = np.asarray(notes)
    if any_lost:
        if from_rows and kind.plain and rows is not None and _gains_from_matrices(params, lost):
            matrices = summarize_rows(rows, evidence.kind, stats.shared)
            evidence = replace(evidence, stats=matrices, route=None)
            return estimate_from(evidence, class_prior, regularizer, unbiased, rows, strict=strict)
        diagnosis.warn_of_lost_columns(np.asarray(lost), params)
    if shrunk:
        diagnosis.warn_of_fallback(params)
    elif few_rows:
        diagnosis.warn_of_few_rows(params)
    return params


def _lacks_rows(evidence: Evidence, rows: Rows | None) -> bool:
    """Whether the shapes alone show that a full covariance has too few rows."""
    kind, (num_classes, width) = kind_of(evidence.kind), evidence.stats.offsets.shape
    if rows is None or rows.y.ndim == 2 or not (kind.plain and kind.structure.correlated):
        return False
    return rows.count - num_classes < width * (1 if evidence.stats.shared else num_classes)


def _never_needs_repair(
    evidence: Evidence, regularizer: Regularizer | None, rows: Rows | None
) -> bool:
    """Whether a ridge keeps the estimate well-conditioned, whatever the rows hold.

    If a variance is at most r pooled ones, a ridge ρ leaves an inflation of at most 1 + r/ρ. For a
    class among n rows of equal weight, r is at most n. `rows` are all those of the fit, if at hand.
    """
    kind, ridge = kind_of(evidence.kind), known_ridge(regularizer)
    if not kind.plain or evidence.route is not None or not ridge > 0:
        return False
    most = 1.0
    if kind.structure.correlated and not evidence.stats.shared:
        counted = rows is not None and rows.weights is None and rows.y.ndim == 1
        most = rows.count if rows is not None and counted else np.inf
    return most / ridge < most_inflation(evidence.stats.offsets.dtype) / 2


def _gains_from_matrices(params: Params, lost: Array) -> bool:
    """Whether wide data has tight columns, which only full matrices spare, and room for those."""
    width, groups = params.num_features, 1 if params.shared else params.num_classes
    if width > WIDEST_MATRICES or not fits_in_memory(2 * groups * width**2, params.offsets.dtype):
        return False
    return bool((np.asarray(lost) & (np.asarray(params.factor.support.mask) > 0.5)).any())


@jit_with("unbiased", "shrinks", "strict", small=SMALL_WITHOUT_ROWS)
def estimate_purely(
    evidence: Evidence,
    class_prior: Array | None,
    regularizer: Regularizer | None,
    source: Source | None,
    *,
    unbiased: bool,
    shrinks: bool = False,
    strict: bool = False,
) -> tuple[Outcome, Array]:
    """The estimate, and whether it needs a repair, for which it takes a `source`.

    With `shrinks`, it applies the fallback without asking. With `strict`, singularity is a fault.
    """
    core: Callable[..., tuple[Outcome, Array]] = functools.partial(
        _estimate, unbiased, shrinks, strict
    )
    if source is None or not source.is_spread:
        cost = 8 * sum(leaf.size for leaf in jax.tree.leaves(evidence))
        core = batched_in_cache(core, cost + sum(leaf.size for leaf in jax.tree.leaves(source)))
    return core(evidence, class_prior, regularizer, source)


def _estimate(
    unbiased: bool,
    shrinks: bool,
    strict: bool,
    evidence: Evidence,
    class_prior: Array | None,
    regularizer: Regularizer | None,
    source: Source | None,
) -> tuple[Outcome, Array]:
    step, stats = Step.of(evidence, regularizer, unbiased, shrinks=shrinks), evidence.stats
    moments, counts, kind = step.regularized, stats.counts, kind_of(evidence.kind)
    too_small, vanishing = small_columns(stats, step.textbook.scale)
    flags = {
        "{not_finite}": ~jnp.isfinite(counts.sum()),
        NO_ROWS: counts.sum() == 0,
        "{out_of_range}": (~jnp.isfinite(step.textbook.scale) | too_small).any(),
    }
    prior = step.textbook.shares
    if class_prior is not None:
        prior = normalise_prior(class_prior, counts != 0, counts.dtype)
        flags["class_prior is zero for every class that has rows."] = ~all_finite(prior)
    if not kind.plain:
        variances = step.textbook.covariance.variances()
        flags["The kind's constraint gave no finite covariance."] = ~all_finite(variances)
    if regularizer is not None:
        results = moments.shrinkage, moments.offsets, moments.covariance.variances()
        flags["{regularizer} gave no finite estimate: {requirement}"] = ~all_finite(results)
    ill = is_ill_conditioned(step.inflation).any() & ~Faults.of(flags).any()
    result = plain = Repair.needless(step.factor, moments)

    def repaired() -> Repair:
        assert source is not None
        sharp = moments
        if isinstance(moments.covariance, FullCovariance):
            with_roots = replace(evidence, stats=source.sharpen(stats))
            sharp = with_roots.estimates(regularizer, unbiased)[1]
            sharp = sharp.replace(covariance=sharp.covariance.with_root())
        mended = repair(sharp, stats.origin, plain, evidence.tied, regularized=regularized)
        return select(ill, mended, plain)

    # Few rows make an estimate singular only if nothing constrains it.
    regularized = regularizer is not None or not (kind.plain or kind.compact)
    unrestricted = not regularized and kind.plain and kind.structure.correlated
    small_class = few_rows = jnp.asarray(False)
    if strict:
        singular = moments.covariance.is_singular(step.inflation)
        result = plain._replace(cause=causes_of(singular, moments, step.factor.support))
        flags[_SINGULAR] = singular.any()
    elif source is not None:
        result = branch(ill, repaired, lambda: plain)
        step = step._replace(factor=result.factor, fallback=result.shares)
    elif step.fallback is not None:
        result, tight = only_shrunk(moments, step.factor, step.fallback)
        ill |= tight
    elif unrestricted and not stats.shared:
        enough = moments.freedom.sum() > step.factor.support.size
        small_class = ill & enough & evidently_singular(moments, step.factor.support).any()
    if unrestricted:
        few = step.textbook.freedom < diagnosis.ROWS_A_COLUMN * step.factor.support.size - 0.5
        few_rows = (few & (counts > 0)).any()

    # A column of vanishing values that a regularizer has given a variance is as good as constant.
    lost = result.lost | (vanishing & ~step.factor.support.kept)
    cause = jnp.broadcast_to(result.cause, counts.shape)
    params = step.params(evidence, regularizer, class_prior=prior, cause=cause)
    if step.fallback is not None:
        flags["{out_of_range}"] |= ~all_finite(params.fallback)
    faults = Faults.of(flags)
    names = "offsets", "factor", "class_prior", "shrinkage", "fallback"
    notes = jnp.stack([small_class, lost.any(), params.fallback.max() > 0, few_rows])
    params = replace(params, **faults.spoil({name: getattr(params, name) for name in names}))
    return Outcome(params, faults, lost, notes), ill
