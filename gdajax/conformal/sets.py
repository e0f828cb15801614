"""Sets of classes that hold the true one with a stated probability.

Classes are ranked by their log-odds, log p/(1 − p). That is the order of their probabilities, but
1 − p comes from the other classes' logarithms, so it is kept where p itself rounds to 1.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from gdajax._base.arrays import Data, as_array, float_type, on_host
from gdajax._base.checks import PROPER_SHARE, check_flag, first_index
from gdajax._base.frames import by_class as in_class_order
from gdajax._base.padding import map_padded
from gdajax._base.programs import jit
from gdajax._kernels.softmax import log_sum_exp
from gdajax.conformal._ranks import Ranked, Rate
from gdajax.metrics.scored import LARGEST_LOG_PROBABILITY, NOT_LOGS, Scored, borrow_scores, measure

# Two programs may round the same log-odds differently, by far fewer than this many last digits.
TIED = 16


def _log_odds(log_p: Float[Array, "n k"]) -> Float[Array, "n k"]:
    best = log_p.argmax(-1, keepdims=True)
    is_best = jnp.arange(log_p.shape[1])[None] == best
    gaps = jnp.where(is_best, -jnp.inf, log_p - jnp.take_along_axis(log_p, best, -1))
    alone, ratios = (gaps == -jnp.inf).all(-1, keepdims=True), jnp.exp(gaps)
    of_best = jnp.where(alone, jnp.inf, -log_sum_exp(jnp.where(alone, 0, gaps))[:, None])
    return jnp.where(is_best, of_best, gaps - jnp.log1p(ratios.sum(-1, keepdims=True) - ratios))


def set_thresholds(
    log_p: Data,
    y: Data,
    *,
    level: Data = 0.9,
    by_class: bool = False,
    weights: Data | None = None,
) -> Float[Array, " k"]:
    """The least log-odds with which each class enters `prediction_sets`.

    Of the n rows' log-odds for their true classes, it is the ⌈(n + 1)·level⌉-th largest. The set of
    a new row that is exchangeable with these then holds its class with a chance of at least
    `level`, and without ties of at most level + 1/(n + 1). Under level/(1 − level) rows are too few
    for that, and give −inf, which admits the class to every set.

    Args:
        log_p: log-posteriors `(n, K)` of rows that the model was not fitted to.
        y: their labels `(n,)`.
        level: the coverage. It may be traced.
        by_class: take each class's threshold from its own rows, so that each class is covered.
            Otherwise all K are equal, and the coverage is the mean over the classes' rows.
        weights: `(n,)` counts. An integer repeats a row, and 0 deletes it whatever it holds.

    Example:
        >>> log_p = np.log([[0.9, 0.1], [0.8, 0.2], [0.4, 0.6], [0.75, 0.25]])
        >>> print(jnp.exp(set_thresholds(log_p, [0, 0, 1, 1], level=0.6)).round(2))
        [1.5 1.5]
        >>> thresholds = set_thresholds(log_p, [0, 0, 1, 1], level=0.6, by_class=True)
        >>> [f"{odds:.2f}" for odds in jnp.exp(thresholds)]
        ['4.00', '0.33']
    """
    rate = Rate.missed_by(PROPER_SHARE.check(level, "level"))
    separate = check_flag(by_class, "by_class")
    return measure(
        _set_thresholds, log_p, y, weights, separate, extra=(rate,), allow_nan=False, rescale=False
    )


def _set_thresholds(scored: Scored, rate: Rate, by_class: bool) -> Array:
    ranked, order = Ranked.of(-scored.of_truth(_log_odds(scored.log_p)), scored.weights)
    classes = jnp.arange(scored.log_p.shape[1])

    def of_class(label: Array) -> Array:
        weights = jnp.where(scored.labels[order] == label, ranked.weights, 0)
        return ranked._replace(weights=weights).threshold(rate)

    found = jax.vmap(of_class)(classes) if by_class else ranked.threshold(rate)
    return jnp.broadcast_to(-found, classes.shape)


def prediction_sets(log_p: Data, thresholds: Data) -> Bool[Array, "... k"]:
    """For log-posteriors `(..., K)`, whether each class's log-odds reach its threshold.

    A set is empty if no class does. A row that could not be scored gets every class, as do
    thresholds of NaN, so a fault never lowers the coverage.

    Args:
        log_p: from the same model as those that gave the thresholds.
        thresholds: `(K,)`, from `set_thresholds`.

    Example:
        >>> held_out = np.log([[0.9, 0.1], [0.8, 0.2], [0.4, 0.6], [0.75, 0.25]])
        >>> thresholds = set_thresholds(held_out, [0, 0, 1, 1], level=0.8)
        >>> prediction_sets(np.log([[0.95, 0.05], [0.7, 0.3]]), thresholds).tolist()
        [[True, False], [True, True]]
    """
    scores = borrow_scores(log_p)
    width = scores.shape[-1] if scores.ndim else 0
    least = as_array(in_class_order(thresholds, range(width), "thresholds"), "thresholds")
    if width == 0 or least.shape != (width,):
        raise ValueError(
            "log_p must have shape (..., K), and thresholds (K,) as set_thresholds gives them, not "
            f"{scores.shape} and {least.shape}."
        )
    if on_host(scores):
        rows = np.asarray(scores).reshape(-1, width)
        if at := first_index(rows > LARGEST_LOG_PROBABILITY):
            raise ValueError(NOT_LOGS.format(at=at[0], largest=rows[at]))
    return map_padded(lambda own: _prediction_sets(own, least), scores, cost=width)


@jit
def _prediction_sets(log_p: Array, thresholds: Array) -> Array:
    rounding = TIED * max(float(jnp.finfo(float_type(a)).eps) for a in (log_p, thresholds))
    flat = log_p.astype(float_type(log_p)).reshape(-1, log_p.shape[-1])
    valid = (flat <= LARGEST_LOG_PROBABILITY).all(-1) & (flat > -jnp.inf).any(-1)
    slack = jnp.where(jnp.isfinite(thresholds), rounding * (1 + jnp.abs(thresholds)), 0)
    excluded = valid[:, None] & (_log_odds(flat) < (thresholds - slack)[None])
    return ~excluded.reshape(log_p.shape)
