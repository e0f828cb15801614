"""The choice of a regularizer's settings by leave-one-out. It works under `jit` and `vmap`."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Bool, Float

from gdajax._base.arrays import AnyArray, Data, check_count, check_flag
from gdajax._base.pytree import is_traced
from gdajax._base.rows import Rows
from gdajax._kernels.arithmetic import divide, log
from gdajax._kernels.loops import even_chunks, map_each_row
from gdajax.fitting.fit import fit
from gdajax.fitting.regularizers import Friedman, ShrunkenCentroids
from gdajax.metrics import brier_score, error_rate, log_loss
from gdajax.models.base import check_class_prior
from gdajax.models.gaussian import Params
from gdajax.select._downdates import Rule, Sample, held_prior
from gdajax.select._independent import centroid_thresholds, loo_centroid_path
from gdajax.select.leave_one_out import POOLING, SHRINKAGE, check_grid, loo_friedman_grid

Metric: TypeAlias = Callable[..., Array]
Score: TypeAlias = Literal["brier", "log_loss", "error"] | Metric
SCORES: dict[str, Metric] = {"brier": brier_score, "log_loss": log_loss, "error": error_rate}

# A score ties with the least if it gives up under this part of the least's gain over chance.
TIE = 1e-6
# The most log-posteriors that are held at once.
MOST_HELD = 2**23


class FriedmanTuning(NamedTuple):
    """The chosen pair, and what it was chosen from."""

    pooling: Float[Array, ""]
    shrinkage: Float[Array, ""]
    score: Float[Array, ""]
    scores: Float[Array, "pooling shrinkage"]
    """NaN where leaving some row out makes a covariance singular."""
    pooling_grid: Float[Array, " pooling"]
    shrinkage_grid: Float[Array, " shrinkage"]


class CentroidTuning(NamedTuple):
    """The chosen threshold, and what it was chosen from."""

    threshold: Float[Array, ""]
    score: Float[Array, ""]
    scores: Float[Array, " thresholds"]
    thresholds: Float[Array, " thresholds"]


def metric_of(score: Score) -> Metric:
    """The function that a `score` option stands for."""
    if callable(score):
        return score
    if score not in SCORES:
        raise ValueError(
            f"score must be one of {', '.join(map(repr, SCORES))} or a function "
            f"(log_p, y, weights=), not {score!r}."
        )
    return SCORES[score]


class Measured(NamedTuple):
    """Some candidates' scores, each over the rows that it could score."""

    scores: Float[Array, "c metrics"]
    scored: Bool[Array, "c n"]
    """Of the rows that say something about the choice."""
    chance: Float[Array, " metrics"]
    """The scores of predicting the prior."""


@jax.jit(static_argnums=3)
def _measure(
    parts: list[Array],
    sample: Sample,
    class_prior: Array | None,
    metrics: tuple[Metric, ...],
) -> Measured:
    """Each candidate's scores, with the classes weighted as the prior has them.

    The only row of a class says nothing about the choice, and is left out.
    """
    (labels, weights), sizes = sample.memberships(), sample.sizes()
    prior = held_prior(sizes, class_prior)
    log_p = lax.stop_gradient(jnp.concatenate([a.reshape(-1, *a.shape[-2:]) for a in parts]))
    weights = jnp.where(sample.accompanied(), weights * divide(prior, sizes.counts)[labels], 0)

    def of_one(index: Array) -> tuple[Array, Array]:
        one = jnp.where(index < len(log_p), log_p[index % len(log_p)], log(prior)[None])
        scored = (weights != 0) & ~jnp.isnan(one).any(-1)
        one = jnp.where(scored[:, None], one, -float(np.log(sample.num_classes)))
        values = [metric(one, labels, weights=jnp.where(scored, weights, 0)) for metric in metrics]
        return jnp.stack(values).astype(one.dtype), scored

    scores, scored = map_each_row(of_one, jnp.arange(len(log_p) + 1), 2 * log_p[0].size)
    return Measured(scores[:-1], scored[:-1], scores[-1])


@jax.jit
def comparable(parts: list[Measured]) -> tuple[Float[Array, "metrics c"], Float[Array, " metrics"]]:
    """The scores of all candidates, and of chance. One that lacks a row that another has is NaN."""
    scores, scored = (jnp.concatenate([part[i] for part in parts]) for i in range(2))
    complete = (scored == scored.any(0, keepdims=True)).all(1)
    return jnp.where(complete[None], scores.T, jnp.nan), parts[0].chance


def in_parts(grid: AnyArray, entries: int) -> list[AnyArray]:
    """Stretches of a grid whose posteriors, at `entries` for each setting, take little memory."""
    size = even_chunks(len(grid), MOST_HELD // entries)[1]
    return [grid] if size >= len(grid) else [grid[i : i + size] for i in range(0, len(grid), size)]


@jax.jit
def choose(scores: Float[Array, " c"], strengths: Array, chance: ArrayLike) -> Array:
    """The position of the least score. Among ties, it is that of the greatest strength."""
    scores = jnp.where(jnp.isnan(scores), jnp.inf, scores)
    least = scores.min()
    gain = jnp.nan_to_num(jnp.abs(chance - least), posinf=0)
    tied = scores <= least + TIE * gain + 8 * jnp.finfo(scores.dtype).eps * jnp.abs(least)
    return jnp.where(tied, strengths, -jnp.inf).argmax()


def friedman_parts(
    x: Data, y: Data, grids: tuple[AnyArray, AnyArray], entries: int, **options: Any
) -> Iterator[Array]:
    """`loo_friedman_grid` a part at a time, with λ varying slowest. `entries` is n·K."""
    for pooling in in_parts(grids[0], len(grids[1]) * entries):
        for shrinkage in in_parts(grids[1], entries):
            yield loo_friedman_grid(x, y, pooling=pooling, shrinkage=shrinkage, **options)


def centroid_parts(sample: Sample, rule: Rule, thresholds: AnyArray) -> Iterator[Array]:
    """`loo_centroid_path` a part at a time."""
    for part in in_parts(thresholds, len(sample.x) * sample.num_classes):
        yield loo_centroid_path(sample, rule, part)


def measure(
    parts: Iterable[Array],
    sample: Sample,
    class_prior: AnyArray | None,
    metrics: tuple[Metric, ...],
) -> list[Measured]:
    """The scores of log-posteriors `(..., n, K)`. Small parts wait, to share a compilation."""
    results: list[Measured] = []
    waiting: list[Array] = []
    for part in parts:
        waiting.append(part)
        del part
        if 2 * sum(held.size for held in waiting) > MOST_HELD:
            results.append(_measure(waiting, sample, class_prior, metrics))
            waiting = []
            if not is_traced(results[-1]):
                results[-1].scores.block_until_ready()  # These are freed before the next are made.
    return results + ([_measure(waiting, sample, class_prior, metrics)] if waiting else [])


def friedman_strengths(pooling: AnyArray, shrinkage: AnyArray) -> AnyArray:
    """How far each pair is from QDA: λ + γ, with γ deciding between equal sums."""
    return pooling[:, None] + (1 + 2**-16) * shrinkage[None]


def tune_friedman(
    x: Data,
    y: Data,
    *,
    pooling: Data = POOLING,
    shrinkage: Data = SHRINKAGE,
    standardize: bool = True,
    score: Score = "brier",
    num_classes: int | None = None,
    class_prior: Data | None = None,
    weights: Data | None = None,
    unbiased: bool = True,
) -> tuple[Params, FriedmanTuning]:
    """Regularised discriminant analysis at the pair (λ, γ) with the best leave-one-out score.

    Ties go to the larger λ + γ. The other options are those of `fit` and `Friedman`.

    Args:
        x: rows `(n, d)`.
        y: labels `(n,)`.
        pooling: the values of λ to try.
        shrinkage: the values of γ to try.
        score: `"brier"`, `"log_loss"`, `"error"`, or a function `(log_p, y, weights=)` to minimise.
            Error counts tie in most small samples, so they choose poorly.

    Example:
        >>> x, y = [[-2.0], [0.0], [0.5], [0.0], [2.0], [3.0]], [0, 0, 0, 1, 1, 1]
        >>> params, tuning = tune_friedman(x, y, pooling=[0, 0.5, 1], shrinkage=[0, 1])
        >>> tuning.scores.shape, float(tuning.shrinkage)
        ((3, 2), 1.0)
    """
    rows, metric = Rows.of(x, y, weights, num_classes), metric_of(score)
    grids = check_grid(pooling, "pooling", 1), check_grid(shrinkage, "shrinkage", 1)
    prior = check_class_prior(class_prior, rows.num_classes)
    options: dict[str, Any] = {"class_prior": prior, "weights": weights, "unbiased": unbiased}
    options["num_classes"] = rows.num_classes
    log_p = friedman_parts(
        x, y, grids, len(rows.y) * rows.num_classes, standardize=standardize, **options
    )
    parts = measure(log_p, Sample.of(rows), prior, (metric,))
    tuning: FriedmanTuning = _choose_pair(parts, *grids)
    regularizer = Friedman(tuning.pooling, tuning.shrinkage, standardize)
    return fit(x, y, regularizer=regularizer, **options), tuning


@jax.jit
def _choose_pair(parts: list[Measured], pooling: Array, shrinkage: Array) -> FriedmanTuning:
    (scores,), (chance,) = comparable(parts)
    pooling, shrinkage = pooling.astype(scores.dtype), shrinkage.astype(scores.dtype)
    chosen = choose(scores, friedman_strengths(pooling, shrinkage).ravel(), chance)
    pair = pooling[chosen // len(shrinkage)], shrinkage[chosen % len(shrinkage)]
    return FriedmanTuning(
        *pair, scores[chosen], scores.reshape(len(pooling), -1), pooling, shrinkage
    )


def tune_centroids(
    x: Data,
    y: Data,
    *,
    thresholds: Data | None = None,
    num_thresholds: int = 30,
    score: Score = "brier",
    num_classes: int | None = None,
    class_prior: Data | None = None,
    weights: Data | None = None,
    unbiased: bool = True,
) -> tuple[Params, CentroidTuning]:
    """Nearest shrunken centroids at the threshold with the best leave-one-out score.

    The features are selected anew without each row. Ties go to the larger threshold. The model is
    diagonal and shared, as in R's pamr; the other options are those of `fit`.

    Args:
        x: rows `(n, d)`.
        y: labels `(n,)`.
        thresholds: the values to try. By default there are `num_thresholds` of them, evenly spaced
            from 0 to where no feature survives.
        score: as in `tune_friedman`.
    """
    rows, metric = Rows.of(x, y, weights, num_classes), metric_of(score)
    sample, prior = Sample.of(rows), check_class_prior(class_prior, rows.num_classes)
    rule = Rule(prior, None, "diagonal", True, check_flag(unbiased, "unbiased"))  # type: ignore[arg-type]
    if thresholds is None:
        count = check_count(num_thresholds, "num_thresholds", least=2)
        grid: AnyArray = centroid_thresholds(sample, rule, count)
    else:
        grid = check_grid(thresholds, "thresholds", float(np.finfo(np.float32).max))
    parts = measure(
        centroid_parts(*lax.stop_gradient((sample, rule, grid))), sample, prior, (metric,)
    )
    tuning: CentroidTuning = _choose_threshold(parts, grid)
    chosen = Rule(None, ShrunkenCentroids(tuning.threshold), "diagonal", True, rule.unbiased)
    return chosen.fit(x, y, weights, rows.num_classes, prior), tuning


@jax.jit
def _choose_threshold(parts: list[Measured], thresholds: Array) -> CentroidTuning:
    (scores,), (chance,) = comparable(parts)
    thresholds = thresholds.astype(scores.dtype)
    chosen = choose(scores, thresholds, chance)
    return CentroidTuning(thresholds[chosen], scores[chosen], scores, thresholds)
