"""One EM engine: lay the rows out, start, iterate, and keep the best of the restarts."""

from dataclasses import replace
from typing import Any, NamedTuple, Protocol, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float

from gdajax._base.faults import Faults
from gdajax._base.programs import is_traced, jit
from gdajax._kernels.arithmetic import all_finite, divide, inverse_sqrt, matmul, repeated, take
from gdajax._kernels.blocks import Blocks, block_rows, in_blocks
from gdajax._kernels.devices import Axes, on_devices
from gdajax.covariance.base import map_matrices
from gdajax.em.basis import Basis
from gdajax.em.expectation import Components, Design, Gaussian, by_covariance, expect
from gdajax.em.loop import Info, Run, climb, warn_of_trouble
from gdajax.em.maximization import Expected, Floored, Safeguard, maximize, rows_needed
from gdajax.em.problem import GaussianFourth, Problem
from gdajax.fitting.ranges import out_of_range
from gdajax.kinds import structure_of
from gdajax.kinds.ties import Ties
from gdajax.models import Mixture, Params, normalise_prior
from gdajax.models.counts import num_parameters

# A deleted row within this many standard deviations stays, so that its weight has a derivative.
FARTHEST_DELETED = 1e4
# The rounding of the rows of far modes averages out to under this part of itself.
BLUR_IN_OBJECTIVE = 0.02


class Start(Protocol):
    """A pytree that gives the statistics from which EM starts."""

    @property
    def restarts(self) -> Any:
        """A number for each run, or None for one run."""

    def __call__(self, problem: Problem, design: Design, run: Any, shares: Any, /) -> Expected:
        """The start of one run. `shares` are the given responsibilities, in blocks."""


class State(NamedTuple):
    expected: Expected
    family: Gaussian
    params: Any
    floored: Floored
    ties: Ties | None


class Solution(NamedTuple):
    mixture: Mixture
    family: Any
    info: Info
    by_class: Float[Array, " k"]
    """The log-likelihood of each class's rows."""
    degenerate: Bool[Array, "k m"]
    """The components that are at the floor, or rest on so few rows that they may be spurious."""
    faults: Faults


def _design(problem: Problem, sds: Array, axes: Axes) -> tuple[Design, Array]:
    """The rows in blocks, and their row numbers."""
    reference, chunk = problem.reference, problem.rows
    labels, weights, _ = chunk.memberships()
    assert labels is not None
    guessed = None if problem.labeled is None else ~jnp.asarray(problem.labeled)
    rows, classes, is_open = block_rows(labels, guessed, chunk.num_classes)
    centres, unit = lax.stop_gradient(reference.offsets), jnp.ones((), sds.dtype)
    if weights is not None:
        # Relative weights keep the products in range whatever the weights' scale.
        unit = lax.stop_gradient(weights.max())
        unit = lax.pmax(unit, axes) if axes else unit
    kept = jnp.where(rows >= 0, unit if weights is None else in_blocks(weights, rows), 0) / unit
    x = in_blocks(chunk.features(reference.origin), rows) - take(centres, classes)[..., None]
    observed = ~jnp.isnan(x) if problem.incomplete else None
    counted = (rows >= 0)[:, None]
    if weights is not None:
        reach = jnp.abs(x) * inverse_sqrt(reference.variances.max(0))[None, :, None]
        counted &= (kept != 0)[:, None] | (reach < FARTHEST_DELETED)
    x = jnp.where(counted if observed is None else counted & observed, x, 0)
    observed = None if observed is None else observed | ~counted
    design = Design(
        Blocks(x, kept, classes, is_open, observed),
        centres,
        reference.origin,
        unit,
        jnp.ones_like(reference.counts),
        sds,
        reference.kind,
        problem.shared,
        isinstance(problem.regularizer, GaussianFourth),
        axes,
    )
    if weights is not None:
        squares, sums = design.class_sums(jnp.stack([kept**2, kept], 1).sum(-1)).T
        mean_weight = unit * jnp.where(squares == 0, sums, divide(squares, sums))
        design = replace(design, mean_weight=mean_weight)
    return design, rows


def _step(fixed: Any, state: State) -> tuple[State, Array]:
    (design, safeguard, regularizer, weight), shared = fixed, fixed[0].shared
    expected = state.expected._replace(stats=state.family.complete(state.expected.stats, design))
    before = state.floored, state.ties
    params, floored, ties, scale = maximize(expected, safeguard, regularizer, shared, *before)
    components = Components.of(params, design, shared)
    family = state.family.improve(components, design)
    expected, terms = expect(components, family, design, scale)
    family = family.after(terms.sum() / weight)
    return State(expected, family, params, floored, ties), terms / weight


def _troubles(state: State, design: Design) -> tuple[Array, Array]:
    """The components `(K, M)` that are at the floor, and those that may be spurious."""
    params: Params = state.params
    counts = params.counts.reshape(len(design.centres), -1)
    rows = by_covariance(divide(counts, jnp.minimum(1, design.mean_weight)[:, None]), design.shared)
    # On one row more than a covariance needs, chance alone makes it nearly singular.
    needed = rows_needed(structure_of(design.kind).correlated, params.factor.support)
    if state.ties is not None:
        needed = repeated(state.ties.rows_needed(params.factor.support.size), len(rows))
    low, few = (
        repeated(flags, counts.size).reshape(counts.shape) & (counts > 0)
        for flags in (state.floored.collapsed, rows < needed + 1.5)
    )
    return low, low | few


def _best(runs: Run[State], design: Design, independent: bool, rounding: Array) -> Run[State]:
    """The run with the fewest degenerate components, and then the greatest likelihood.

    If the classes are fitted independently, each one has its own best run. Runs within
    `rounding`, which is given for each class, are tied. The first of them wins, so that the order
    of the components does not hang on the last digit.
    """
    faults = jax.vmap(lambda state: _troubles(state, design)[1].sum(-1))(runs.state)
    scores = runs.history[:, -1]
    if not independent:
        faults, scores = faults.sum(1, keepdims=True), scores.sum(1, keepdims=True)
        rounding = rounding.sum(keepdims=True)
    faults = jnp.where(jnp.isnan(scores), jnp.iinfo(faults.dtype).max, faults)
    scores = jnp.where(faults == faults.min(0, keepdims=True), scores, -jnp.inf)
    best = (scores >= scores.max(0, keepdims=True) - rounding[None]).argmax(0)
    run: Run[State] = jax.tree.map(lambda leaf: leaf[best[0]], runs)
    if not independent:
        return run

    def own(leaf: Array) -> Array:
        return leaf[repeated(best, leaf.shape[1]), jnp.arange(leaf.shape[1])]

    every = runs.state.params
    factor = replace(every.factor, support=run.state.params.factor.support)
    names = "offsets", "class_prior", "counts", "shrinkage", "fallback", "sample"
    fields = {name: own(getattr(every, name)) for name in names}
    params = replace(run.state.params, factor=map_matrices(own, factor), **fields)
    floored = jax.tree.map(own, runs.state.floored._replace(factor=None))
    state = run.state._replace(params=params, floored=floored)
    history = own(runs.history.mT).T
    return Run(state, history, runs.num_steps[best].max(), runs.quiet[best].min())


def _solution(
    run: Run[State], problem: Problem, design: Design, weights: Array, log_det: Any
) -> Solution:
    reference, blocks = problem.reference, design.blocks
    params = replace(run.state.params, cause=repeated(reference.cause, len(run.state.params.cause)))
    counts = params.counts.reshape(len(weights), -1)
    totals = counts.sum(1)
    prior = totals if problem.class_prior is None else jnp.asarray(problem.class_prior)
    prior = normalise_prior(prior, totals != 0, totals.dtype)
    mixture = Mixture(params, divide(counts, totals[:, None]), prior, problem.shared)

    # The loop left out each cell's −½·log(2πe·sd²).
    kept, seen = design.sds > 0, weights[:, None]
    if blocks.observed is not None:
        seen = design.class_sums(jnp.where(blocks.observed, blocks.weights[:, None], 0).sum(-1))
    entropies = jnp.log(jnp.where(kept, design.sds, 1)) + 0.5 * float(np.log(2 * np.pi * np.e))
    constants = (seen * jnp.where(kept, entropies, 0)[None]).sum(-1) - weights * log_det
    terms = run.history * weights.sum()
    history = design.unit * (terms.sum(1) - constants.sum())
    size = num_parameters(mixture) + run.state.family.num_parameters(totals != 0, design.shared)
    deviance, size = -2 * history[-1], size.astype(history.dtype)
    bic, aic = deviance + size * jnp.log(design.unit * weights.sum()), deviance + 2 * size

    bad = ~all_finite(reference.class_prior, history, params.offsets, prior, params.factor)
    faults = Faults.of({"{out_of_range}": bad | jnp.isnan(problem.tolerance + problem.floor)})
    offsets, factor, mixing, prior, history, converged, bic, aic = faults.spoil(
        (params.offsets, params.factor, mixture.mixing, prior, history, run.converged, bic, aic)
    )
    params = replace(params, offsets=offsets, factor=factor)
    low, degenerate = _troubles(run.state, design)
    return Solution(
        Mixture(params, mixing, prior, problem.shared),
        run.state.family,
        Info(history[-1], history, run.num_steps, converged, low, bic, aic),
        design.unit * (terms[-1] - constants),
        degenerate,
        faults,
    )


def _solve_local(fixed: Any, rows: Any, axes: Axes) -> Solution:
    (problem, family, start), (labeled, shares) = fixed, rows[3:]
    chunk = problem.rows.with_rows(rows[:3])
    problem = replace(problem, rows=chunk, labeled=labeled)
    if not problem.whitens:
        return _solve_in_place(problem, family, start, shares, axes)
    basis = Basis.of(problem.reference)
    reference = basis.entered(problem.reference)
    stats, chunk = basis.statistics(problem.stats, reference), basis.rows(chunk, reference)
    grain = None if problem.grain is None else matmul(problem.grain, basis.forward.T[None])
    problem = replace(problem, rows=chunk, stats=stats, reference=reference, grain=grain)
    start = start.entered(basis, reference) if hasattr(start, "entered") else start
    solution = _solve_in_place(problem, family, start, shares, axes, basis.log_det)
    components = basis.left(solution.mixture.component_params)
    return solution._replace(mixture=replace(solution.mixture, components=components))


def _solve_in_place(
    problem: Problem, family: Gaussian, start: Start, shares: Any, axes: Axes, log_det: Any = 0.0
) -> Solution:
    """EM on the rows as they are. `log_det` is what a change of basis adds to a log-density."""
    dtype = problem.reference.offsets.dtype
    floor = jnp.asarray(problem.floor, dtype)
    safeguard = Safeguard.of(problem.reference, floor, problem.yields, problem.grain)
    design, numbers = _design(problem, lax.stop_gradient(safeguard.sds), axes)
    family, design = family.begin(design)
    shares = None if shares is None else in_blocks(shares.astype(dtype), numbers)
    weights = design.class_sums(design.blocks.weights.sum(1))
    constants = design, safeguard, problem.regularizer, weights.sum()
    rounding = 4 * float(jnp.finfo(dtype).eps) * (len(design.sds) + 2)

    ties = problem.ties and problem.ties.remembering(design.sds)

    def noise(state: State) -> Array:
        return jnp.add(rounding, BLUR_IN_OBJECTIVE * state.floored.blur.max())

    def run_from(number: Any) -> Run[State]:
        expected = start(problem, design, number, shares)
        state = State(expected, family, None, safeguard.start(expected), ties)
        tolerance = jnp.asarray(problem.tolerance, dtype)
        return climb(_step, constants, state, problem.max_steps, tolerance, noise)

    if start.restarts is None or len(start.restarts) == 1:
        run = run_from(None if start.restarts is None else start.restarts[0])
    else:
        runs = lax.map(run_from, start.restarts)
        run = _best(runs, design, problem.independent, rounding * weights / weights.sum())
    return _solution(run, problem, design, weights, log_det)


@jit
def solve(problem: Problem, family: Gaussian, start: Start, shares: Any = None) -> Solution:
    """Run EM. Only statistics cross devices. Bad values give a NaN model."""
    rows, none = (*problem.rows.rows, problem.labeled, shares), cast(Any, (None,) * 3)
    bare = replace(problem, rows=problem.rows.with_rows(none), labeled=None)
    return on_devices(_solve_local, (bare, family, start), rows, problem.axis_name, reduces=True)


def report(solution: Solution, problem: Problem) -> Info:
    """Outside a transformation, raise if the fit is NaN, and warn if it is in doubt."""
    solution.faults.report(out_of_range=lambda _: out_of_range(problem.stats))
    if not is_traced(solution.info):
        warn_of_trouble(solution.info, float(np.asarray(problem.tolerance)))
    return solution.info


def single_component(solution: Solution) -> Solution:
    """A solution with one component for each class, such that the components are the classifier."""
    mixture, info = solution.mixture, solution.info
    params = replace(mixture.component_params, class_prior=mixture.class_prior)
    info = info._replace(collapsed=info.collapsed[:, 0])
    return solution._replace(mixture=replace(mixture, components=params), info=info)
