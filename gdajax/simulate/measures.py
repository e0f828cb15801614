"""What a study measures of each fit."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from gdajax._base.programs import is_eager
from gdajax.fitting.methods import required_positions
from gdajax.fitting.stats import Stats
from gdajax.metrics import brier_score, error_rate, log_loss
from gdajax.models import Model, Params
from gdajax.simulate.errors import exact_error, has_exact_error

Metric = Callable[..., Any]

# What is kept of an `Estimate` in each replication, by the ending of its name.
ESTIMATE_PARTS = ("", "_bias", "_coverage", "_width")


class Replication(NamedTuple):
    """One method on one data set: what a metric of one argument receives."""

    model: Any
    """The model or fitted scikit-learn classifier; None for a method that gives only `log_p`."""
    info: Any
    """The second part of a fit that returns `(model, info)`; otherwise None."""
    truth: Model | None
    """That of the training rows; None if they came from a sampling function."""
    x: Any
    """`(n, d)`, and `y` `(n,)`; None where the statistics were drawn without rows."""
    y: Any
    x_test: Any
    """`(m, d)`, and `y_test` `(m,)`; None with `test_size=0`."""
    y_test: Any
    log_p: Any
    """The log-posteriors `(m, K)` of `x_test`; NaN for a classifier that has no probabilities."""
    key: Array
    """For a metric that draws at random. All methods get the same one."""
    method: str = ""
    """The method's name."""
    stats: Stats | None = None
    """What a method of statistics was given."""
    test_truth: Params | None = None
    """The Gaussian model that the test rows follow, if there is one."""
    predicted: Any = None
    """A scikit-learn classifier's own labels for `x_test`."""


class Estimate(NamedTuple):
    """What a metric returns to have a quantity's bias, root mean squared error and coverage found.

    For a metric named `gap`, the results have `gap`, `gap_bias` and `gap_rmse`; and with an
    interval, `gap_coverage` and `gap_width`.

    Example:
        >>> metrics = {"mean": lambda run: Estimate(run.model.means[0, 0], run.truth.means[0, 0])}
    """

    value: Any
    truth: Any
    """The quantity's true value. It may differ between replications, as a rule's error does."""
    interval: Any = None
    """The lower and upper ends of a confidence or credible interval."""


def _error(run: Replication) -> Any:
    if isinstance(run.model, Model) and has_exact_error(run.model, run.test_truth):
        return exact_error(run.model, run.test_truth)  # type: ignore[arg-type]
    if run.y_test is None:
        raise ValueError(
            f"The error of {run.method!r} has no exact form, which takes a linear or quadratic "
            "rule and two Gaussian classes. So test_size cannot be 0."
        )
    if run.predicted is not None:
        return np.mean(run.predicted != run.y_test)
    return error_rate(run.log_p, run.y_test)


def default_metrics(test_size: int) -> dict[str, Metric]:
    """Those that every study has."""
    return {"error": _error} | ({"brier": brier_score, "log_loss": log_loss} if test_size else {})


def reads_scores(metric: Metric) -> bool:
    """Whether it is a function of `(log_p, y)`, and not of a `Replication`."""
    return len(required_positions(metric)) == 2


def measured(metrics: tuple[tuple[str, Metric], ...], run: Replication) -> dict[str, Any]:
    """A scalar for each metric, and for each part of an `Estimate`."""
    xp: Any = np if is_eager() else jnp
    values = {}
    for name, metric in metrics:
        result = metric(run.log_p, run.y_test) if reads_scores(metric) else metric(run)
        parts = [result]
        if isinstance(result, Estimate):
            value, truth = xp.asarray(result.value), xp.asarray(result.truth)
            parts = [value, value - truth]
            if result.interval is not None:
                lower, upper = map(xp.asarray, result.interval)
                unknown = xp.isnan(lower) | xp.isnan(upper) | xp.isnan(truth)
                parts += [
                    xp.where(unknown, np.nan, (lower <= truth) & (truth <= upper)),
                    upper - lower,
                ]
        for ending, part in zip(ESTIMATE_PARTS, map(xp.asarray, parts), strict=False):
            if part.ndim:
                raise ValueError(
                    f"The metric {name!r} must give a scalar, not the shape {part.shape}."
                )
            if name + ending in values:
                raise ValueError(f"Two measures would be named {name + ending!r}. Rename a metric.")
            values[name + ending] = part
    return values
