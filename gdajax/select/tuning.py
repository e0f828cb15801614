"""The choice of a regularizer's settings by leave-one-out. It works under `jit` and `vmap`."""

import functools
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from gdajax._base.arrays import Data
from gdajax._base.checks import SHARE, check_class_prior, check_count, check_flag
from gdajax._base.programs import jit
from gdajax._base.rows import Rows
from gdajax.fitting.diagnosis import FallbackWarning
from gdajax.fitting.precision import with_enough_digits
from gdajax.fitting.regularizers import Friedman, Regularizer, ShrunkenCentroids
from gdajax.kinds import KindLike, kind_and_sharing
from gdajax.models import Params
from gdajax.select._downdates import Rule, Sample
from gdajax.select._independent import centroid_thresholds
from gdajax.select._scores import (
    Measured,
    Score,
    choose,
    comparable,
    measure,
    metric_of,
    rows_to_score,
    strengths,
)
from gdajax.select.grids import POOLING, SHRINKAGE, check_grid, loo_over_grid


class Tuning(NamedTuple):
    """The chosen settings, and what they were chosen from."""

    settings: dict[str, Array]
    score: Float[Array, ""]
    scores: Float[Array, "..."]
    """With an axis for each setting. NaN where leaving some row out makes a covariance singular."""
    grid: dict[str, Array]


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


def tune(
    x: Data,
    y: Data,
    regularizer: Callable[..., Regularizer],
    grid: Mapping[str, Data],
    *,
    score: Score = "brier",
    num_classes: int | None = None,
    covariance: KindLike = "full",
    shared: bool = False,
    class_prior: Data | None = None,
    weights: Data | None = None,
    unbiased: bool = True,
) -> tuple[Params, Tuning]:
    """The fit with the regularizer whose settings have the best leave-one-out score.

    Ties go to the larger sum of the settings. The options that are not listed are those of `fit`.

    Args:
        x: rows `(n, d)`.
        y: labels `(n,)`.
        regularizer: a class or function that makes a regularizer from settings given by keyword.
            They may be traced.
        grid: the values to try for each setting. Every combination is scored.
        score: `"brier"`, `"log_loss"`, `"error"`, or a function `(log_p, y, weights=)` to minimise.
            Error counts tie in most small samples, so they choose poorly.

    Example:
        >>> import gdajax as gda
        >>> x, y = [[-2.0], [0.0], [0.5], [0.0], [2.0], [3.0]], [0, 0, 0, 1, 1, 1]
        >>> params, tuning = tune(x, y, gda.Ridge, {"amount": [0.0, 0.5, 100.0]}, shared=True)
        >>> tuning.scores.shape, float(tuning.settings["amount"])
        ((3,), 0.5)
    """
    rows, metric, checked = Rows.of(x, y, weights, num_classes), metric_of(score), check_grid(grid)
    padded = rows_to_score(rows, metric)
    sample, prior = Sample.of(padded), check_class_prior(class_prior, rows.num_classes)
    options = *kind_and_sharing(covariance, shared), check_flag(unbiased, "unbiased")
    rule = Rule(prior, None, *options)
    parts, order = loo_over_grid(padded, lax.stop_gradient(sample), rule, regularizer, checked)
    with warnings.catch_warnings(action="ignore", category=FallbackWarning):
        measured = measure(parts, sample, prior, metric)
    chosen, least, scores, values = _choose_point(measured, order, list(checked.values()))
    settings, tried = (dict(zip(checked, part, strict=True)) for part in (chosen, values))
    rule = replace(rule, regularizer=regularizer(**settings))
    params = with_enough_digits(lambda rows: rule.fit(rows, prior), rows)
    return params, Tuning(settings, least, scores, tried)


@jit
def _choose_point(parts: list[Measured], order: Array, values: list[Array]) -> Any:
    scores, chance = comparable(parts)
    scores = jnp.zeros_like(scores).at[order].set(scores)
    values = [axis.astype(scores.dtype) for axis in values]
    settings = [axis.ravel() for axis in jnp.meshgrid(*values, indexing="ij")]
    at = choose(scores, strengths(settings), chance)
    return [axis[at] for axis in settings], scores[at], scores.reshape([*map(len, values)]), values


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

    Ties go to the larger λ + γ. The other options are those of `tune` and `Friedman`.

    Args:
        x: rows `(n, d)`.
        y: labels `(n,)`.
        pooling: the values of λ to try.
        shrinkage: the values of γ to try.

    Example:
        >>> x, y = [[-2.0], [0.0], [0.5], [0.0], [2.0], [3.0]], [0, 0, 0, 1, 1, 1]
        >>> params, tuning = tune_friedman(x, y, pooling=[0, 0.5, 1], shrinkage=[0, 1])
        >>> tuning.scores.shape, float(tuning.shrinkage)
        ((3, 2), 1.0)
    """
    grid = check_grid({"pooling": pooling, "shrinkage": shrinkage}, SHARE)
    make = functools.partial(Friedman, standardize=check_flag(standardize, "standardize"))
    options: Any = {"num_classes": num_classes, "class_prior": class_prior, "weights": weights}
    params, found = tune(x, y, make, grid, score=score, unbiased=unbiased, **options)
    fields = *found.settings.values(), found.score, found.scores, *found.grid.values()
    return params, FriedmanTuning(*fields)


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
    diagonal and shared, as in R's pamr; the other options are those of `tune`.

    Args:
        x: rows `(n, d)`.
        y: labels `(n,)`.
        thresholds: the values to try. By default there are `num_thresholds` of them, evenly spaced
            from 0 to where no feature survives.
    """
    options: Any = {"num_classes": num_classes, "class_prior": class_prior, "weights": weights}
    options |= {"covariance": "diagonal", "shared": True, "unbiased": unbiased, "score": score}
    if thresholds is None:
        sample = Sample.of(rows_to_score(Rows.of(x, y, weights, num_classes), metric_of(score)))
        count = check_count(num_thresholds, "num_thresholds", least=2)
        thresholds = centroid_thresholds(sample, check_flag(unbiased, "unbiased"), count)
    params, found = tune(x, y, ShrunkenCentroids, {"threshold": thresholds}, **options)
    chosen, tried = found.settings["threshold"], found.grid["threshold"]
    return params, CentroidTuning(chosen, found.score, found.scores, tried)
