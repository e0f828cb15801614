"""LDA along sparse directions, at one penalty."""

from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from gdajax._base.arrays import Data
from gdajax._base.checks import AMOUNT, check_class_prior, check_count
from gdajax._base.faults import Faults, warn
from gdajax._base.programs import SMALL_WITHOUT_ROWS, is_traced, jit_with
from gdajax._base.rows import Rows
from gdajax._kernels.arithmetic import all_finite, with_gradient_of
from gdajax.fitting.diagnosis import ConvergenceWarning, FallbackWarning
from gdajax.fitting.pooled import Pooled, pooled_evidence, report
from gdajax.fitting.precision import with_enough_digits
from gdajax.fitting.step import Evidence
from gdajax.lasso.path import MAX_STEPS, TOLERANCE, Point, follow
from gdajax.lasso.problem import Problem, in_units
from gdajax.lasso.projection import Projection
from gdajax.models import Params, normalise_prior

# On its way to the penalty that is wanted, a fit solves up to so many, each this part of the last.
STAGES, STAGE_RATIO = 60, 0.8


class LassoInfo(NamedTuple):
    """The directions behind a model from `fit_lasso`, and how they were found."""

    directions: Float[Array, "k d"]
    """The estimates θ_k of Σ⁻¹(μ_k − μ̄), in the units of x. Mai et al.'s are θ_k − θ_0."""
    selected: Bool[Array, " d"]
    """The columns in which they are not zero."""
    penalty: Float[Array, ""]
    """The one that they solve. It is larger than the one asked for unless the fit `converged`."""
    largest_penalty: Float[Array, ""]
    """The least one that selects no column."""
    converged: Bool[Array, ""]
    unbounded: Bool[Array, ""]
    """Whether the penalty that was asked for is too small to have a minimum."""
    num_steps: Int[Array, ""]


def fit_lasso(
    x: Data,
    y: Data,
    *,
    penalty: Data,
    num_classes: int | None = None,
    class_prior: Data | None = None,
    weights: Data | None = None,
    tolerance: Data = TOLERANCE,
    max_steps: int = MAX_STEPS,
) -> tuple[Params, LassoInfo]:
    """LDA along sparse directions that allow for the correlations (Mai, Yang and Zou).

    For the classes' shares π_k of the rows, their pooled covariance S and its standard deviations
    s_j, the directions θ_k minimise

        Σ_k π_k·(½·θ_kᵀ·S·θ_k − θ_kᵀ(μ_k − μ̄)) + λ·Σ_j s_j·√(Σ_k π_k·θ_kj²).

    So a column is used for all classes or for none, and neither the columns' units nor the order of
    the classes matters. With two classes, the direction is that of a lasso regression on the label.

    Args:
        x: rows `(n, d)`. Wide data needs no d×d matrix.
        y: labels `(n,)` in 0..K−1, or responsibilities `(n, K)`.
        penalty: λ. The first column enters when λ falls below its standard deviation between the
            classes, over that within them. `select.tune_lasso` chooses one.
        num_classes: K. It is needed when the labels are traced.
        class_prior: `(K,)`. It reweights the posteriors, and leaves the directions alone.
        weights: `(n,)`. An integer repeats a row, and 0 deletes it whatever it holds.
        tolerance: by how much the optimality conditions may be missed, as a part of λ.
        max_steps: the most steps of descent, over the whole path down to λ.

    Returns:
        A model with the posteriors of LDA on the projections θ_kᵀx, which reads only the selected
        columns and takes O(K·d) numbers; and a `LassoInfo`.

    Warns:
        FallbackWarning: if S is singular, and λ so small that the objective has no minimum. The
            fit is then that of the last penalty on the path that has one, `info.penalty`.
        ConvergenceWarning: if the steps ran out. The fit is then that of `info.penalty` too.

    Example:
        >>> x = np.random.default_rng(0).normal(size=(60, 8))
        >>> y = np.arange(60) % 2
        >>> x[:, 5] += 3 * y
        >>> model, info = fit_lasso(x, y, penalty=0.6)
        >>> np.flatnonzero(info.selected).tolist(), bool(info.converged)
        ([5], True)
    """
    rows = with_classes_to_separate(Rows.of(x, y, weights, num_classes))
    prior = check_class_prior(class_prior, rows.num_classes)
    settings = AMOUNT.check(penalty, "penalty"), AMOUNT.check(tolerance, "tolerance")
    steps = check_count(max_steps, "max_steps")

    def of_rows(rows: Rows) -> tuple[Params, LassoInfo]:
        evidence = pooled_evidence(rows)
        params, info, faults = _fit(evidence, prior, *settings, max_steps=steps)
        report(faults, evidence.stats, rows)
        return params, info

    params, info = with_enough_digits(of_rows, rows)
    if is_traced(info) or np.asarray(info.converged):
        return params, info
    instead = f"The fit is that of penalty={float(info.penalty):.3g} (info.penalty)."
    if np.asarray(info.unbounded):
        warn(
            f"At penalty={penalty} the lasso has no minimum: the classes differ along a direction "
            f"in which their rows do not vary, as happens with more columns than rows. {instead}",
            FallbackWarning,
        )
    else:
        warn(
            f"The lasso did not reach penalty={penalty} in {steps:,} steps. {instead} Raise "
            "max_steps or tolerance.",
            ConvergenceWarning,
        )
    return params, info


def with_classes_to_separate(rows: Rows) -> Rows:
    """The same rows, if they have two classes or more."""
    if rows.num_classes < 2:
        raise ValueError("The lasso finds directions between classes, and y has only one class.")
    return rows


@jit_with("max_steps", small=SMALL_WITHOUT_ROWS)
def _fit(
    evidence: Evidence, class_prior: Array | None, penalty: Array, tolerance: Array, max_steps: int
) -> tuple[Params, LassoInfo, Faults]:
    pooled = Pooled.of(evidence)
    problem, dtype = Problem.of(pooled), pooled.scales.dtype
    penalty, tolerance = penalty.astype(dtype), tolerance.astype(dtype)
    falls = np.r_[STAGE_RATIO ** np.arange(1, STAGES), 0].astype(dtype)
    stages = jnp.maximum(problem.largest_penalty * falls, penalty)
    point = follow(problem, stages, tolerance, jnp.int32(max_steps))[0]
    stage = jnp.argmin(jnp.abs(stages - point.penalty))
    solved = with_gradient_of(stages[stage], point.penalty)
    directions = problem.with_derivative(lax.stop_gradient(point.directions), solved)
    point = point._replace(directions=directions, penalty=solved)
    return finish(evidence, pooled, problem, point, class_prior, all_finite(penalty, tolerance))


def finish(
    evidence: Evidence,
    pooled: Pooled,
    problem: Problem,
    point: Point,
    class_prior: Array | None,
    valid: Array,
) -> tuple[Params, LassoInfo, Faults]:
    """The results at a point of the path. They are NaN for bad rows, or settings not `valid`."""
    counts, projection = pooled.moments.counts, Projection.of(pooled, problem, point.directions)
    prior = normalise_prior(
        counts if class_prior is None else class_prior, counts != 0, counts.dtype
    )
    flags = {"class_prior is zero for every class that has rows.": ~all_finite(prior)}
    faults = Faults.of(pooled.flags | flags | {"A setting is out of range.": ~valid})
    params = projection.params(pooled, evidence.stats.origin, prior)
    names = "offsets", "factor", "class_prior"
    params = replace(params, **faults.spoil({name: getattr(params, name) for name in names}))
    found = in_units(pooled, point.directions), projection.selected, point.penalty
    info = LassoInfo(
        *found, problem.largest_penalty, ~point.ended, point.unbounded, point.num_steps
    )
    return params, faults.spoil(info), faults
