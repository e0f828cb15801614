"""The choice of a regularizer's settings by leave-one-out. It works under `jit` and `vmap`."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from gdajax._arrays import AnyArray, Data, check_count, check_flag
from gdajax._kernels.arithmetic import divide
from gdajax._rows import Rows
from gdajax.fitting import fit
from gdajax.metrics import brier_score, error_rate, log_loss
from gdajax.model import check_class_prior
from gdajax.params import Params
from gdajax.regularizers import Friedman, ShrunkenCentroids
from gdajax.select._downdates import Rule, Sample, held_prior
from gdajax.select._independent import centroid_thresholds, loo_centroid_path
from gdajax.select.leave_one_out import POOLING, SHRINKAGE, check_grid, loo_friedman_grid

Metric: TypeAlias = Callable[..., Array]
Score: TypeAlias = Literal["brier", "log_loss", "error"] | Metric
SCORES: dict[str, Metric] = {"brier": brier_score, "log_loss": log_loss, "error": error_rate}

# Scores this close to the least, in units of 1 + that score, tie with it.
TIE = 1e-6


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


@jax.jit(static_argnums=3)
def score_candidates(
    log_p: Float[Array, "c n k"],
    sample: Sample,
    class_prior: Array | None,
    metrics: tuple[Metric, ...],
) -> Float[Array, "metrics c"]:
    """Each candidate's scores, with the classes weighted as the prior has them.

    Rows that say nothing about the choice are left out: the only row of a class, and a row that no
    candidate can score. A candidate that cannot score any other row gets NaN.
    """
    (labels, weights), sizes = sample.memberships(), sample.sizes()
    unscored = jnp.isnan(log_p).any(-1)
    telling = (sizes.counts[labels] > jnp.minimum(weights, 1)) & ~unscored.all(0)
    factors = divide(held_prior(sizes, class_prior), sizes.counts)
    weights = jnp.where(telling, weights * factors[labels], 0)

    def measure(one: Array) -> Array:
        one = jnp.where(weights[:, None] == 0, -float(np.log(sample.num_classes)), one)
        values = jnp.stack([metric(one, labels, weights=weights) for metric in metrics])
        return jnp.where(jnp.isnan(one).any(), jnp.nan, values)

    scores: Array = jax.vmap(measure, out_axes=1)(log_p)
    return scores


@jax.jit
def choose(scores: Float[Array, " c"], strengths: Array) -> Array:
    """The position of the least score. Among ties, it is that of the greatest strength."""
    scores = jnp.where(jnp.isnan(scores), jnp.inf, scores)
    tied = scores <= scores.min() + TIE * (1 + jnp.abs(scores.min()))
    return jnp.where(tied, strengths, -jnp.inf).argmax()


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
    log_p = loo_friedman_grid(
        x, y, pooling=grids[0], shrinkage=grids[1], standardize=standardize, **options
    )
    tuning: FriedmanTuning = _choose_pair(log_p, Sample.of(rows), prior, *grids, metric)
    regularizer = Friedman(tuning.pooling, tuning.shrinkage, standardize)
    return fit(x, y, regularizer=regularizer, **options), tuning


@jax.jit(static_argnums=5)
def _choose_pair(
    log_p: Array,
    sample: Sample,
    prior: Array | None,
    pooling: Array,
    shrinkage: Array,
    metric: Metric,
) -> FriedmanTuning:
    pooling, shrinkage = pooling.astype(log_p.dtype), shrinkage.astype(log_p.dtype)
    flat = lax.stop_gradient(log_p).reshape(-1, *log_p.shape[2:])
    scores = score_candidates(flat, sample, prior, (metric,))[0]
    chosen = choose(scores, friedman_strengths(pooling, shrinkage).ravel())
    pair = pooling[chosen // len(shrinkage)], shrinkage[chosen % len(shrinkage)]
    return FriedmanTuning(
        *pair, scores[chosen], scores.reshape(log_p.shape[:2]), pooling, shrinkage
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
    log_p = loo_centroid_path(*lax.stop_gradient((sample, rule, grid)))
    tuning: CentroidTuning = _choose_threshold(log_p, sample, prior, grid, metric)
    chosen = Rule(None, ShrunkenCentroids(tuning.threshold), "diagonal", True, rule.unbiased)
    return chosen.fit(x, y, weights, rows.num_classes, prior), tuning


@jax.jit(static_argnums=4)
def _choose_threshold(
    log_p: Array, sample: Sample, prior: Array | None, thresholds: Array, metric: Metric
) -> CentroidTuning:
    scores = score_candidates(log_p, sample, prior, (metric,))[0]
    thresholds = thresholds.astype(log_p.dtype)
    chosen = choose(scores, thresholds)
    return CentroidTuning(thresholds[chosen], scores[chosen], scores, thresholds)
