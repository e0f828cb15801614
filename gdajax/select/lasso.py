"""The choice of the lasso's penalty by cross-validation. It works under `jit` and `vmap`."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from gdajax._base.arrays import AnyArray, Data
from gdajax._base.checks import AMOUNT, check_class_prior, check_count, check_memory
from gdajax._base.faults import Faults, warn
from gdajax._base.groups import number_groups
from gdajax._base.origin import Origin
from gdajax._base.padding import lengthened
from gdajax._base.programs import SMALL_WITHOUT_ROWS, is_traced, jit_with
from gdajax._base.rows import Rows
from gdajax._kernels.arithmetic import all_finite, log
from gdajax._kernels.devices import varying_like
from gdajax.fitting.diagnosis import ConvergenceWarning
from gdajax.fitting.pooled import Pooled, pooled_evidence, report
from gdajax.fitting.precision import with_enough_digits
from gdajax.fitting.step import Evidence
from gdajax.lasso.fitting import finish, with_classes_to_separate
from gdajax.lasso.path import MAX_STEPS, TOLERANCE, Point, follow
from gdajax.lasso.problem import Problem, in_units
from gdajax.lasso.projection import Projection
from gdajax.models import Params, normalise_prior
from gdajax.select._downdates import Sample
from gdajax.select._scores import (
    Metric,
    Score,
    choose,
    comparable,
    measure,
    metric_of,
    rows_to_score,
)
from gdajax.select._splits import own_folds
from gdajax.select.folds import DEFAULT_FOLDS, stratified_folds
from gdajax.select.grids import check_grid

# The default path goes down to this part of `Problem.unit`, unless it ends before.
DEPTH = 1e-3
# The fits without a fold are only scored, so their tolerance is this many times as large.
FOLD_SLACK = 10


class LassoTuning(NamedTuple):
    """The chosen penalty and its directions, and what they were chosen from."""

    penalty: Float[Array, ""]
    score: Float[Array, ""]
    scores: Float[Array, " penalties"]
    """NaN where the path has ended, for lack of a minimum or of steps."""
    penalties: Float[Array, " penalties"]
    directions: Float[Array, "k d"]
    """The estimates of Σ⁻¹(μ_k − μ̄), in the units of x."""
    selected: Bool[Array, " d"]
    path: Float[Array, "penalties k d"]
    """The directions at each penalty, from all the rows. NaN where the path has ended."""
    converged: Bool[Array, ""]
    """Whether the path went on past the chosen penalty, or else had no need of more steps."""
    num_steps: Int[Array, ""]
    """Those of the path for all the rows."""


def tune_lasso(
    x: Data,
    y: Data,
    *,
    penalties: Data | None = None,
    num_penalties: int = 30,
    score: Score = "brier",
    num_folds: int | None = None,
    folds: Data | None = None,
    groups: Data | None = None,
    num_classes: int | None = None,
    class_prior: Data | None = None,
    weights: Data | None = None,
    tolerance: Data = TOLERANCE,
    max_steps: int = MAX_STEPS,
) -> tuple[Params, LassoTuning]:
    """`fit_lasso` at the penalty with the best cross-validated score.

    The columns are standardised and selected anew without each fold. Ties go to the larger penalty.
    The options that are not listed are those of `fit_lasso`.

    Args:
        x: rows `(n, d)`.
        y: labels `(n,)`.
        penalties: the values to try. By default there are `num_penalties` of them, falling by equal
            ratios from the one that selects no column to where the path ends.
        score: `"brier"`, `"log_loss"`, `"error"`, or a function `(log_p, y, weights=)` to minimise.
        num_folds: by default 5, or the number in `folds`. Each class's rows are dealt out in their
            order, so the result needs no key.
        folds: your own, as in `kfold_log_posterior`.
        groups: a label of any type for each row. No group is both fitted and tested.

    Returns:
        The model, and a `LassoTuning`.

    Warns:
        ConvergenceWarning: if the steps ran out while the score was still improving.

    Example:
        >>> x = np.random.default_rng(0).normal(size=(60, 8))
        >>> y = np.arange(60) % 2
        >>> x[:, 5] += 3 * y
        >>> model, tuning = tune_lasso(x, y)
        >>> tuning.path.shape, int(abs(tuning.directions[1]).argmax())
        ((30, 2, 8), 5)
    """
    rows, metric = with_classes_to_separate(Rows.of(x, y, weights, num_classes)), metric_of(score)
    prior = check_class_prior(class_prior, rows.labelled().num_classes)
    if penalties is None:
        length = check_count(num_penalties, "num_penalties", least=2)
    else:
        penalties = check_grid({"penalties": penalties}, AMOUNT)["penalties"]
        length = len(penalties)
    cells = length * rows.num_classes * sum(rows.x.shape) // 2
    check_memory(f"A path of {length:,} penalties", cells, rows.dtype, "Try fewer penalties.")
    numbers, count = _given_folds(rows, num_folds, folds, groups)
    settings = prior, penalties, AMOUNT.check(tolerance, "tolerance")
    static = length, count, metric, check_count(max_steps, "max_steps")

    def of_rows(rows: Rows) -> tuple[Params, LassoTuning]:
        padded = rows_to_score(rows, metric)
        evidence = pooled_evidence(rows)
        places = None if numbers is None else lengthened(numbers, len(padded.y))
        params, tuning, faults = _tune(evidence, Sample.of(padded), places, *settings, *static)
        report(faults, evidence.stats, rows)
        return params, tuning

    params, tuning = with_enough_digits(of_rows, rows)
    if not is_traced(tuning) and not np.asarray(tuning.converged):
        warn(
            f"The lasso's path used up its {max_steps:,} steps at the best penalty so far, "
            f"{float(tuning.penalty):.3g}, so a smaller one may be better. Raise max_steps.",
            ConvergenceWarning,
        )
    return params, tuning


def _given_folds(
    rows: Rows, num_folds: int | None, folds: Data | None, groups: Data | None
) -> tuple[AnyArray | None, int]:
    """Each row's fold, or None if the rows are to be dealt out; and the number of folds."""
    if folds is not None:
        whole = None if groups is None else number_groups(groups, rows.count, weights=rows.weights)
        return own_folds(folds, num_folds, rows.count, whole, rows.weights)
    count = check_count(DEFAULT_FOLDS if num_folds is None else num_folds, "num_folds", least=2)
    if groups is None:
        return None, count
    options: Any = {"weights": rows.weights, "groups": groups, "num_classes": rows.num_classes}
    return stratified_folds(jax.random.key(0), rows.y, num_folds=count, **options), count


def _dealt(sample: Sample, num_folds: int) -> Int[Array, " n"]:
    """Stratified folds that depend neither on the classes' numbers nor on rows of weight 0."""
    labels, weights = sample.memberships()
    places = jnp.arange(len(labels), dtype=jnp.int32)
    live = jnp.where(weights != 0, places, len(labels))
    firsts = jnp.full(sample.num_classes, len(labels), jnp.int32).at[labels].min(live)
    order = jnp.argsort(jnp.where(weights != 0, firsts[labels], len(labels)), stable=True)
    return jnp.zeros_like(places).at[order].set(places % num_folds)


def _falling(first: Array, last: Array, length: int) -> Array:
    """Penalties in equal ratios."""
    ratio = jnp.where(first > 0, last / first, 1)
    return first * ratio ** np.linspace(0, 1, length, dtype=first.dtype)


def _posteriors(
    sample: Sample, origin: Origin, pooled: Pooled, path: Array, class_prior: Array | None
) -> Float[Array, "p n k"]:
    """Those of all the rows, for a fit to some of them and each of the directions on its `path`."""
    problem, counts = Problem.of(pooled), pooled.moments.counts
    rows = (origin.centre(sample.x) - pooled.moments.centre()[None]) * pooled.scales[None]
    scores = jax.vmap(lambda own: Projection.of(pooled, problem, own).log_likelihoods(rows))(path)
    given = counts if class_prior is None else class_prior
    scores += log(normalise_prior(given, counts != 0, counts.dtype))[None, None]
    # A row whose class has left with its fold says nothing about the penalty.
    unscored = (counts == 0)[None, sample.memberships()[0], None]
    return jnp.where(unscored, jnp.nan, jax.nn.log_softmax(scores))


@jit_with(6, 7, 8, 9, small=SMALL_WITHOUT_ROWS)
def _tune(
    evidence: Evidence,
    sample: Sample,
    folds: Array | None,
    class_prior: Array | None,
    penalties: Array | None,
    tolerance: Array,
    length: int,
    num_folds: int,
    metric: Metric,
    max_steps: int,
) -> tuple[Params, LassoTuning, Faults]:
    pooled = Pooled.of(evidence)
    problem, dtype = Problem.of(pooled), pooled.scales.dtype
    sample, weights = lax.stop_gradient((sample, sample.memberships()[1]))
    numbers = _dealt(sample, num_folds) if folds is None else folds
    top = problem.largest_penalty
    tried = _falling(top, DEPTH * problem.unit, length) if penalties is None else penalties
    tried = AMOUNT.or_nan(tried).astype(dtype)
    tried, tolerance = lax.stop_gradient((tried, tolerance.astype(dtype)))
    order = jnp.arange(length) if penalties is None else jnp.argsort(-tried)

    # Turns −1 and k leave no fold out, so that all the rows share the folds' compiled path. The
    # first of them only finds where the path ends, so that no default penalty is wasted beyond.
    def turn(fold: Array, state: tuple[Array, Point, Array]) -> tuple[Array, Point, Array]:
        tried, left_out = state[0], numbers == fold
        rest = pooled_evidence(replace(sample, weights=jnp.where(left_out, 0, weights)).rows())
        own, steps = Pooled.of(rest), jnp.int32(max_steps)
        slack = jnp.where(fold < num_folds, FOLD_SLACK * tolerance, tolerance)
        points = follow(Problem.of(own), tried[order], slack, steps)[1]
        if penalties is None:
            end = jnp.where(points.ended, tried, tried[-1]).max()
            tried = jnp.where(fold < 0, _falling(tried[0], end, length), tried)

        def scored() -> Array:
            log_p = _posteriors(sample, rest.stats.origin, own, points.directions, class_prior)
            return jnp.where(left_out[None, :, None], log_p, state[2])

        return tried, points, lax.cond((fold >= 0) & (fold < num_folds), scored, lambda: state[2])

    flags, steps = jnp.zeros(length, bool), jnp.zeros(length, jnp.int32)
    blank = Point(jnp.zeros((length, *problem.targets.shape), dtype), tried, steps, flags, flags)
    start = tried, blank, jnp.zeros((length, len(weights), sample.num_classes), dtype)
    turns = -1 if penalties is None else 0, num_folds + 1
    tried, points, log_p = lax.fori_loop(*turns, turn, varying_like(start, sample))
    scores, chance = comparable(measure([log_p], sample, class_prior, metric))
    scores = jnp.where(points.ended, jnp.nan, scores)
    # With one row in each class nothing can be scored, and the fit uses all that it can.
    last = jnp.maximum((~points.ended).sum() - 1, 0)
    at = jnp.where(jnp.isnan(scores).all(), last, choose(scores, tried[order], chance))

    # The chosen penalty is in doubt only if the steps ran out at the very next one.
    after = jnp.minimum(at + 1, length - 1)
    cut_short = points.ended[after] & ~points.unbounded[after]
    point = jax.tree.map(lambda leaf: leaf[at], points)
    directions = problem.with_derivative(point.directions, point.penalty)
    point = point._replace(directions=directions, ended=cut_short, num_steps=points.num_steps[-1])
    valid = all_finite(tried, tolerance) & (numbers.min() >= 0)
    params, info, faults = finish(evidence, pooled, problem, point, class_prior, valid)
    path = jax.vmap(lambda own: in_units(pooled, own))(points.directions)
    path, back = jnp.where(points.ended[:, None, None], jnp.nan, path), jnp.argsort(order)
    chosen = info.penalty, scores[at], scores[back], tried, info.directions, info.selected
    tuning = LassoTuning(*chosen, lax.stop_gradient(path[back]), info.converged, info.num_steps)
    return params, faults.spoil(tuning), faults
