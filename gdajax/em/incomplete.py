"""Fitting Gaussian classes to rows with missing cells."""

import warnings
from collections.abc import Hashable
from dataclasses import replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Bool, Int

from gdajax._base.arrays import Data, float_type, on_host
from gdajax._base.origin import Origin
from gdajax._base.programs import is_traced, jit, jit_with
from gdajax._base.pytree import pytree, static
from gdajax._base.rows import Chunk, Rows
from gdajax._kernels.arithmetic import divide, einsum, matmul, select, take
from gdajax._kernels.blocks import Blocks, Tier, in_tiers
from gdajax._kernels.components import component_distances
from gdajax._kernels.control import branch
from gdajax._kernels.devices import Axes, total
from gdajax._kernels.missing import condition, tier_bounds, tier_of
from gdajax._kernels.platforms import has_float64
from gdajax.em import borrowing
from gdajax.em.engine import Solution, report, single_component, solve
from gdajax.em.expectation import Components, Design, Gaussian, Terms
from gdajax.em.loop import Info
from gdajax.em.maximization import FLOOR
from gdajax.em.problem import Options, Problem, centred_chunk, training_rows
from gdajax.em.starts import FromPlainFit
from gdajax.fitting.precision import in_float32
from gdajax.fitting.regularizers import Regularizer
from gdajax.fitting.stats import Stats, summarize_rows
from gdajax.kinds import KindLike, kind_and_sharing, kind_of, structure_of
from gdajax.models import Params

# The lowest floor whose covariances the sums of products resolve in float64.
LEAST_FLOOR = 1e-11

# A class's borrowed columns are part of what it borrows from. The likelihood cannot show when that
# has settled, so each step goes round several times.
ROUNDS = 8


@pytree
class MissingCells(Gaussian):
    """Each missing cell is replaced by its conditional mean, and adds its conditional variance.

    EM leaves what the cells do not determine near its start. Where there is any such thing, the
    first steps therefore fit one Gaussian to all classes, from which they then start alike.
    """

    scarce: Bool[Array, "k d"] | None
    """The columns that a class borrows. Its own few cells in them count as missing."""
    tied_steps: Any
    """The most steps for which the classes will yet be one."""
    tolerance: Any
    """They part when a step changes the `objective` by less than this."""
    objective: Any
    most: tuple[int, ...] = static()
    """The bounds on a row's missing cells in each tier, for full covariances; otherwise 1."""

    @property
    def cost(self) -> int:
        return self.most[0]

    def begin(self, design: Design) -> tuple[Self, Design]:
        blocks, kept, tied = design.blocks, design.sds > 0, jnp.asarray(False)
        assert blocks.observed is not None
        observed = blocks.observed
        if self.scarce is not None:
            observed &= ~take(self.scarce, blocks.classes)[..., None]
            tied = (self.scarce & kept[None]).any()
        design = replace(design, blocks=blocks._replace(observed=observed))
        if structure_of(design.kind).correlated and not design.shared:
            tied |= borrowing.has_unseen_pairs(design)
        if len(self.most) > 1:
            counts = (~observed & kept[None, :, None]).sum(1)
            tiers = tier_of(counts, self.most)
            design = replace(design, tiers=in_tiers(design.blocks, tiers, len(self.most)))
        # The classes must part before the loop can take the tied fit for converged.
        rounding = 16 * float(jnp.finfo(design.sds.dtype).eps) * (len(kept) + 2)
        tolerance = 2 * lax.stop_gradient(self.tolerance) + rounding + 1e-7
        steps, objective = jnp.where(tied, self.tied_steps, 0), jnp.full_like(design.unit, jnp.inf)
        return replace(self, tied_steps=steps, tolerance=tolerance, objective=objective), design

    def passes(self, design: Design) -> list[tuple[Self, Tier]]:
        tiers = design.tiers or (Tier(design.blocks, None),)
        return [(replace(self, most=(q,)), tier) for q, tier in zip(self.most, tiers, strict=True)]

    def complete(self, stats: Stats, design: Design) -> Stats:
        tied, kept = self.tied_steps > 0, design.sds > 0
        scarce = None if self.scarce is None else self.scarce & kept[None]
        needed = tied if scarce is None else tied | scarce.any()

        def general() -> Stats:
            rounds = 1 if scarce is None else ROUNDS
            lent = lax.fori_loop(
                0, rounds, lambda _, own: borrowing.borrowed(own, scarce, tied, kept), stats
            )
            return select(needed, lent, stats)

        return branch(needed, general, lambda: stats)

    def after(self, objective: Array) -> Self:
        settled = jnp.abs(objective - self.objective) < self.tolerance
        steps = jnp.where(settled, 0, jnp.maximum(self.tied_steps - 1, 0))
        return replace(self, tied_steps=steps, objective=lax.stop_gradient(objective))

    def attach(self, components: Components, design: Design) -> Components:
        if components.metric.whitening.ndim == 3:
            return components
        standardised = components.metric.whitening[:, 0] * design.sds[None, None]
        return components._replace(extra=matmul(standardised.mT, standardised))

    def terms(self, own: Components, sds: Array, block: Blocks) -> Terms:
        assert block.observed is not None
        missing, means = ~block.observed & (sds > 0)[:, None], own.means.mT
        x = jnp.where(block.observed[None], own.rows_of(block), means)
        if own.extra is None:
            relative_sds = divide(1, own.metric.whitening.mT * sds[None, :, None])
            ratios = jnp.where(missing[None], relative_sds, 1)
            log_det = 2 * jnp.log(ratios).sum(1)
            variances = jnp.where(missing[None], (ratios * sds[None, :, None]) ** 2, 0)

            def unseen(weights: Array) -> Array:
                return (weights * variances).sum(-1)[:, None]

        else:
            residuals = (x - means) * divide(1, sds)[None, :, None]
            shifts, roots, log_det = condition(own.extra, residuals, missing, self.most[0])
            x = x + shifts * sds[None, :, None]

            def unseen(weights: Array) -> Array:
                weighted = weights[:, 0, :, None, None] * roots
                sums = einsum("cnqi,cnqj->cij", weighted, jnp.broadcast_to(roots, weighted.shape))
                return (sums * jnp.outer(sds, sds)[None])[:, None]

        # At the conditional mean, a row's distance is that of its observed cells alone.
        distances = component_distances(x, own.metric)
        seen = (block.observed & (sds > 0)[:, None]).sum(0, dtype=sds.dtype)
        return Terms(x, -0.5 * (distances - (log_det + seen[None])[:, None]), None, unseen)


class Survey(NamedTuple):
    """The pattern of the missing cells, among which count those of the scarce columns."""

    scarce: Bool[Array, "k d"]
    histogram: Int[Array, " d_plus_1"]
    """How many rows miss 0, 1, ... cells."""
    apart: Bool[Array, "d d"] | None
    """For full covariances, the recorded columns that no row has together."""


@jit_with(1, 2, 3)
def _survey(chunk: Chunk, kind: KindLike, shared: bool, axis_name: Hashable | None) -> Survey:
    correlated = structure_of(kind).correlated

    def local(unused: None, chunk: Chunk, axes: Axes) -> Survey:
        labels, weights = chunk.labels_and_weights()
        missing, dtype = jnp.isnan(chunk.x), float_type(chunk.x)
        # A row counts as one cell, unless a weight above 1 repeats it.
        copies = lax.stop_gradient(jnp.where(weights > 0, jnp.maximum(weights, 1), 0))
        parts = jnp.where(missing, 0, copies[:, None]), copies
        sums = [jax.ops.segment_sum(part, labels, chunk.num_classes) for part in parts]
        cells, sizes = total(sums, axes)
        scarce = borrowing.scarce_columns(cells, sizes > 0, correlated, shared)
        missing, live = missing | take(scarce, labels), weights != 0
        histogram = jax.ops.segment_sum(live.astype(jnp.int32), missing.sum(1), len(cells[0]) + 1)
        apart = None
        if correlated:
            seen = (live[:, None] & ~missing).astype(dtype)
            together = total(matmul(seen.T, seen), axes) > 0
            apart = ~together & jnp.outer(together.any(0), together.any(0))
        return Survey(scarce, total(histogram, axes), apart)

    return chunk.on_devices(local, None, axis_name)


@jit_with(2)
def filled_cells(chunk: Chunk, scarce: Array, axis_name: Hashable | None) -> Array:
    """The rows with their class's mean in each NaN cell, and the overall one in scarce columns."""

    def local(scarce: Array, chunk: Chunk, axes: Axes) -> Array:
        labels, weights = chunk.labels_and_weights()
        x, count = chunk.x.astype(float_type(chunk.x)), chunk.num_classes
        missing = jnp.isnan(x) | (take(scarce, labels) & jnp.isfinite(x))
        seen = jnp.where(missing, 0, weights[:, None])

        def means(groups: Array, count: int) -> tuple[Array, Array]:
            # About one of the group's own values, the mean of a constant is exact.
            values = lax.stop_gradient(jnp.where(seen > 0, x, -jnp.inf))
            pivots = jax.ops.segment_max(values, groups, count)
            pivots = jnp.nan_to_num(lax.pmax(pivots, axes) if axes else pivots, neginf=0)
            parts = seen * jnp.where(seen > 0, x - take(pivots, groups), 0), seen
            sums, counts = total([jax.ops.segment_sum(p, groups, count) for p in parts], axes)
            return pivots + divide(sums, counts), counts

        (own, counts), (overall, _) = means(labels, count), means(jnp.zeros_like(labels), 1)
        return jnp.where(missing, take(jnp.where(counts > 0, own, overall), labels), x)

    return chunk.on_devices(local, scarce, axis_name, reduces=False)


def _summarize_filled(
    rows: Rows, kind: KindLike, shared: bool, axis_name: Hashable | None
) -> tuple[Stats, None]:
    chunk = centred_chunk(rows)
    scarce = _survey(chunk, kind, shared, axis_name).scarce
    filled = replace(rows, x=filled_cells(chunk, scarce, axis_name))
    stats: Stats = summarize_rows(filled, kind, shared, axis_name)
    if _may_hold(scarce):
        stats = borrowing.with_pooled_spread(stats, scarce)
    return stats if chunk.origin is None else measured_from(stats, chunk.origin), None


@jit
def measured_from(stats: Stats, origin: Origin) -> Stats:
    """The statistics of rows that were centred on `origin`, as those of the rows themselves."""
    offsets = jnp.where(stats.counts[:, None] == 0, 0, stats.means)
    return replace(stats, origin=origin, offsets=offsets)


def _may_hold(flags: Array) -> bool:
    """Whether any flag is set, or they cannot be read."""
    return not on_host(flags) or bool(np.asarray(flags).any())


def _family(problem: Problem, survey: Survey) -> MissingCells:
    scarce, histogram, _ = survey
    most: tuple[int, ...] = (1,)
    if problem.stats.covariance.correlated:
        known = np.asarray(histogram) if on_host(histogram) else None
        most = tier_bounds(len(problem.rows.x), problem.rows.x.shape[1], known)
    steps = np.int32(problem.max_steps // 2)
    return MissingCells(scarce if _may_hold(scarce) else None, steps, problem.tolerance, None, most)


@jit
def _in_subspace(params: Params, reference: Params) -> Params:
    """The means of the dropped columns as the combinations of the kept ones that they are."""
    moves = params.factor.support.extend(params.offsets - reference.offsets)
    return replace(
        params,
        offsets=jnp.where(params.kept_features[None], params.offsets, reference.offsets + moves),
    )


def fit_incomplete(
    x: Data,
    y: Data,
    *,
    num_classes: int | None = None,
    covariance: KindLike = "full",
    shared: bool = False,
    class_prior: Data | None = None,
    weights: Data | None = None,
    regularizer: Regularizer | None = None,
    labeled: Data | None = None,
    max_steps: int = 500,
    tolerance: ArrayLike = 1e-8,
    floor: ArrayLike = FLOOR,
    axis_name: Hashable | None = None,
) -> tuple[Params, Info]:
    """Fit a Gaussian to each class by maximising the likelihood of the cells that are not NaN.

    That is the right estimate when cells are missing at random: when whether one is missing does
    not depend on its own value, given the rest of its row. A column that a class hardly ever
    records takes, given the other columns, its distribution over all classes. The options are those
    of `fit_mixture`. Score incomplete rows with `observed=`, and fill them in with `impute`.

    Example:
        >>> x = [[0.0, 0.0], [1.0, 2.0], [2.0, 1.0], [3.0, 3.0], [9.0, float("nan")]]
        >>> params, info = fit_incomplete(x, [0] * 5)
        >>> print(f"{params.means[0, 0]:.1f} {params.means[0, 1]:.1f}")
        3.0 2.7
    """
    rows, mask = training_rows(x, y, weights, labeled, num_classes)
    covariance, shared = kind_and_sharing(covariance, shared)
    in_double = rows.dtype == np.float64

    def fit_with(rows: Rows, floor: ArrayLike) -> tuple[Params, Solution, Problem]:
        options = Options(covariance, shared, class_prior, regularizer, floor, tolerance, max_steps)
        problem = Problem.of(
            rows, mask, options, axis_name, summarize=_summarize_filled, incomplete=True
        )
        survey = _survey(problem.rows, covariance, shared, axis_name)
        solution = single_component(solve(problem, _family(problem, survey), FromPlainFit()))
        params = solution.mixture.component_params
        if survey.apart is not None and kind_of(covariance).plain and _may_hold(survey.apart):
            params = borrowing.without_unseen_links(params, survey.apart)
        return _in_subspace(params, problem.reference), solution, problem

    params, solution, problem = fit_with(rows, floor)
    retries = floor is FLOOR and covariance == "full" and has_float64() and on_host(rows.x)
    if retries and not is_traced(solution.info) and np.any(solution.info.collapsed):
        # Filled cells hide a close dependence from the plain fit, so the floor may hold down a
        # sound covariance. A true collapse reaches any floor.
        with jax.enable_x64(True), warnings.catch_warnings(action="ignore"):
            lower, run, _ = fit_with(replace(rows, x=np.asarray(rows.x, np.float64)), LEAST_FLOOR)
            if run.info.converged and not np.any(run.info.collapsed):
                return (lower, run.info) if in_double else in_float32((lower, run.info))
    return params, report(solution, problem)
