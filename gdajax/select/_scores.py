"""Scores of leave-one-out posteriors, and the choice among them."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float

from gdajax._base.arrays import AnyArray
from gdajax._base.programs import is_traced, jit, jit_with
from gdajax._base.rows import Rows
from gdajax._kernels.arithmetic import divide, log
from gdajax._kernels.loops import map_each_row
from gdajax.metrics import brier_score, error_rate, log_loss
from gdajax.select._downdates import Sample, held_prior
from gdajax.select.grids import MOST_HELD

type Metric = Callable[..., Array]
type Score = Literal["brier", "log_loss", "error"] | Metric
SCORES: dict[str, Metric] = {"brier": brier_score, "log_loss": log_loss, "error": error_rate}
# A score ties with the least if it gives up under this part of the least's gain over chance.
TIE = 1e-6


@functools.cache
def _shortfall(metric: Metric) -> Metric:
    """1 − metric. One function for each metric, since it keys a compilation."""
    return lambda log_p, y, weights: 1 - metric(log_p, y, weights=weights)


def metric_of(score: Score) -> Metric:
    """The function to minimise that a `score` option stands for."""
    if callable(score):
        maximised = getattr(getattr(score, "func", score), "greater_is_better", False)
        return _shortfall(score) if maximised else score
    if score not in SCORES:
        raise ValueError(
            f"score must be one of {', '.join(map(repr, SCORES))} or a function "
            f"(log_p, y, weights=), not {score!r}."
        )
    return SCORES[score]


def rows_to_score(rows: Rows, metric: Metric) -> Rows:
    """The rows, padded unless a user's own score would then be shown the fillers."""
    return rows.labelled().padded() if metric in SCORES.values() else rows


class Measured(NamedTuple):
    """Some candidates' scores, each over the rows that it could score."""

    scores: Float[Array, " c"]
    scored: Bool[Array, "c n"]
    """Of the rows that say something about the choice."""
    chance: Float[Array, ""]
    """The score of predicting the prior."""


@jit_with(3)
def _measure(
    parts: list[Array],
    sample: Sample,
    class_prior: Array | None,
    metric: Metric,
) -> Measured:
    """Each candidate's score, with the classes weighted as the prior has them.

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
        value = metric(one, labels, weights=jnp.where(scored, weights, 0))
        return jnp.asarray(value).astype(one.dtype), scored

    scores, scored = map_each_row(of_one, jnp.arange(len(log_p) + 1), 2 * log_p[0].size)
    return Measured(scores[:-1], scored[:-1], scores[-1])


@jit
def comparable(parts: list[Measured]) -> tuple[Float[Array, " c"], Float[Array, ""]]:
    """The scores of all candidates, and of chance. One that lacks a row that another has is NaN."""
    scores, scored = (jnp.concatenate([part[i] for part in parts]) for i in range(2))
    complete = (scored == scored.any(0, keepdims=True)).all(1)
    return jnp.where(complete, scores, jnp.nan), parts[0].chance


def choose(scores: AnyArray, strength: AnyArray, chance: Any) -> Any:
    """The position of the least score. Among ties, it is that of the greatest strength."""
    xp = scores.__array_namespace__()
    scores = xp.where(xp.isnan(scores), np.inf, scores)
    least = scores.min()
    gain = xp.nan_to_num(xp.abs(chance - least), posinf=0)
    tied = scores <= least + TIE * gain + 8 * xp.finfo(scores.dtype).eps * xp.abs(least)
    return xp.where(tied, strength, -np.inf).argmax()


def measure(
    parts: Iterable[Array],
    sample: Sample,
    class_prior: AnyArray | None,
    metric: Metric,
) -> list[Measured]:
    """The scores of log-posteriors `(..., n, K)`. Small parts wait, to share a compilation."""
    results: list[Measured] = []
    waiting: list[Array] = []
    for part in parts:
        waiting.append(part)
        del part
        if 2 * sum(held.size for held in waiting) > MOST_HELD:
            results.append(_measure(waiting, sample, class_prior, metric))
            waiting = []
            if not is_traced(results[-1]):
                results[-1].scores.block_until_ready()  # These are freed before the next are made.
    return results + ([_measure(waiting, sample, class_prior, metric)] if waiting else [])


def strengths(settings: Iterable[AnyArray]) -> Any:
    """How regularised each point is: the sum of its settings, the last deciding between equals."""
    return sum((1 + place * 2**-16) * values for place, values in enumerate(settings))
