"""Corrections to a classifier's probabilities: a temperature, and the prior of a new population.

All work on log-posteriors, so they serve every model, and one's output is another's input.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from gdajax._base import checks
from gdajax._base.arrays import AnyArray, Data, float_type
from gdajax._base.faults import shows_nan, warn
from gdajax._base.loop import iterate
from gdajax._base.padding import map_padded
from gdajax._base.programs import is_traced, jit
from gdajax._kernels.arithmetic import divide, log, matmul
from gdajax._kernels.quantiles import bisect
from gdajax.metrics import Scored, borrow_scores, check_scores, measure
from gdajax.models import normalise_prior

__all__ = ["fit_temperature", "apply_temperature", "estimate_class_prior", "shift_class_prior"]
__all__ += ["CalibrationInfo", "CalibrationWarning"]

HOTTEST = 1e9
"""Temperatures are sought between this and its reciprocal."""
HALVINGS = 22
"""They leave the temperature's logarithm within 1e-5, and a Newton step squares that error."""


class CalibrationWarning(UserWarning):
    """The rows do not determine the correction, or the search for it was cut short."""


class CalibrationInfo(NamedTuple):
    """How a search ended."""

    converged: Bool[Array, ""]
    num_steps: Int[Array, ""]


def _warn_unless_converged(info: CalibrationInfo, value: Array, message: str) -> None:
    if not is_traced(info, value) and not info.converged and not jnp.isnan(value).any():
        warn(message, CalibrationWarning)


def _check_rank(log_p: Data) -> AnyArray:
    scores = borrow_scores(log_p)
    if scores.ndim == 0 or scores.shape[-1] == 0:
        raise ValueError(f"log_p must have shape (..., K), not {scores.shape}.")
    return scores


def fit_temperature(
    log_p: Data, y: Data, *, weights: Data | None = None
) -> tuple[Float[Array, ""], CalibrationInfo]:
    """The temperature T for which softmax(log_p / T) has the least log-loss on held-out rows.

    T > 1 softens an overconfident model. Rows whose true class has probability 0 are left out, as
    no temperature changes them. In two cases there is no best T, `info.converged` is False and an
    eager call warns. Rows without one mistake would ask for certainty, so they give T = 1. Scores
    that are no better than a uniform guess give 10⁹.

    Args:
        log_p: log-posteriors `(n, K)` of rows that the model was not fitted to.
        y: their labels `(n,)`.
        weights: `(n,)`. An integer repeats a row, and 0 deletes it whatever it holds.

    Example:
        >>> log_p = np.log([[0.9, 0.1]] * 4)  # It claims 90% and is right in 75%.
        >>> temperature, info = fit_temperature(log_p, [0, 0, 0, 1])
        >>> print(f"{temperature:.3f}", info.converged)
        2.000 True
    """
    temperature, info = measure(_fit_temperature, log_p, y, weights, allow_nan=False)
    _warn_unless_converged(
        info,
        temperature,
        "No temperature is best for these rows: the model makes no mistake on them, which leaves "
        "the temperature at 1, or it is no better than a uniform guess. Use more held-out rows.",
    )
    return temperature, info


def _fit_temperature(scored: Scored) -> tuple[Array, CalibrationInfo]:
    truth = scored.of_truth(scored.log_p)[:, None]
    counted = (truth > -jnp.inf) & (scored.shares[:, None] > 0)
    possible = (scored.log_p > -jnp.inf) | ~counted
    margins = jnp.where(counted & possible, scored.log_p - jnp.where(counted, truth, 0), 0)

    def slope(log_temperature: Array) -> Array:
        # The derivative of the loss in 1/T. The loss is convex in that, so this falls as T grows.
        scaled = jnp.where(possible, margins * jnp.exp(-log_temperature), -jnp.inf)
        return scored.mean((jax.nn.softmax(scaled) * margins).sum(-1))

    reach = jnp.full_like(margins[0, 0], np.log(HOTTEST))
    low, high = bisect(lambda at: ~(lax.stop_gradient(slope(at)) > 0), (-reach, reach), HALVINGS)
    mistakes = (margins > 0).any()
    converged = mistakes & (low > -reach) & (high < reach)
    # One Newton step finishes the root and carries its derivative.
    excess, curvature = jax.jvp(slope, (high,), (jnp.ones_like(high),))
    root = high - divide(excess, lax.stop_gradient(jnp.where(converged, curvature, 0)))
    temperature = jnp.where(mistakes, jnp.exp(root), 1)
    return temperature, CalibrationInfo(converged, jnp.int32(HALVINGS + 1))


def apply_temperature(log_p: Data, temperature: Data) -> Float[Array, "... k"]:
    """log softmax(log_p / T) for log-posteriors `(..., K)`. The most probable class stays.

    Example:
        >>> print(jnp.exp(apply_temperature(np.log([0.9, 0.1]), 2.0)).round(2))
        [0.75 0.25]
    """
    value, scores = checks.POSITIVE.check(temperature, "temperature"), _check_rank(log_p)
    if isinstance(value, np.ndarray):
        checks.check_representable(value, "temperature", float_type(scores))
    return map_padded(lambda own: _apply_temperature(own, value), scores, cost=scores.shape[-1])


@jit
def _apply_temperature(log_p: Array, temperature: Array) -> Array:
    log_p = log_p.astype(float_type(log_p))
    temperature, impossible = temperature.astype(log_p.dtype), log_p == -jnp.inf
    scaled = jnp.where(impossible, -jnp.inf, jnp.where(impossible, 0, log_p) / temperature)
    return jax.nn.log_softmax(scaled)


def _prior(values: Data, num_classes: int) -> AnyArray:
    prior = checks.check_class_prior(values, num_classes)
    if prior is None:
        raise TypeError("The class prior is needed: pass model.class_prior, not None.")
    return prior


def _log_likelihood_ratios(log_p: Array, source: Array) -> Array:
    """log p(x | k) up to a term for each row; −inf for a class that the source prior rules out."""
    known = jnp.broadcast_to(source != 0, log_p.shape)
    return jnp.where(known, log_p - jnp.broadcast_to(log(source), log_p.shape), -jnp.inf)


def shift_class_prior(log_p: Data, source_prior: Data, target_prior: Data) -> Float[Array, "... k"]:
    """Log-posteriors `(..., K)` under another prior: p(k | x)·target_k/source_k, normalised.

    A class whose source prior is 0 keeps probability 0. Where no temperature was applied, this is
    `log_posterior(model, x, class_prior=target_prior)`.

    Example:
        >>> print(jnp.exp(shift_class_prior(np.log([0.5, 0.5]), [0.5, 0.5], [3, 1])).round(2))
        [0.75 0.25]
    """
    scores = _check_rank(log_p)
    priors = [_prior(prior, scores.shape[-1]) for prior in (source_prior, target_prior)]
    return map_padded(lambda own: _shift_class_prior(own, *priors), scores, cost=scores.shape[-1])


@jit
def _shift_class_prior(log_p: Array, source: Array, target: Array) -> Array:
    log_p = log_p.astype(float_type(log_p))
    source, target = (normalise_prior(p, source != 0, log_p.dtype) for p in (source, target))
    log_target = jnp.broadcast_to(log(target), log_p.shape)
    return jax.nn.log_softmax(_log_likelihood_ratios(log_p, source) + log_target)


def estimate_class_prior(
    log_p: Data,
    source_prior: Data,
    *,
    weights: Data | None = None,
    tolerance: float | None = None,
    max_steps: int = 10_000,
) -> tuple[Float[Array, " k"], CalibrationInfo]:
    """The class prior of an unlabelled sample whose classes look as they did in training.

    This is the EM algorithm of Saerens, Latinne and Decaestecker (2002). It repeats
    π_k ← mean_i p(k | x_i; π), which maximises the sample's likelihood, a concave function of π.
    The estimate is only as good as the calibration of `log_p`.

    Args:
        log_p: the sample's log-posteriors `(n, K)`.
        source_prior: `(K,)`, the prior under which they were computed: `model.class_prior`. A
            temperature flattens that too, so fit and apply one under equal priors, and pass those.
        weights: `(n,)`. An integer repeats a row, and 0 deletes it whatever it holds.
        tolerance: it stops once the mean log-likelihood is provably this near its maximum. The
            default is 4e-6 in float32 and 1e-9 in float64.
        max_steps: if they run out, `info.converged` is False and an eager call warns.

    Example:
        >>> log_p = np.log([[0.9, 0.1]] * 7 + [[0.1, 0.9]] * 3)
        >>> prior, info = estimate_class_prior(log_p, [0.5, 0.5])
        >>> print(prior.round(2))
        [0.75 0.25]
    """
    scores = check_scores(log_p)
    if tolerance is None:
        tolerance = 4e-6 if float_type(scores) == np.float32 else 1e-9
    extra = _prior(source_prior, scores.shape[1]), checks.NOT_NEGATIVE.check(tolerance, "tolerance")
    unlabelled, steps = np.zeros(len(scores), np.int32), checks.check_count(max_steps, "max_steps")
    prior, info = measure(
        _estimate_prior, scores, unlabelled, weights, steps, extra=extra, allow_nan=False
    )
    if shows_nan(prior):
        raise ValueError("A row of log_p has all its probability in classes of source_prior 0.")
    _warn_unless_converged(
        info,
        prior,
        f"The class prior had not converged after {max_steps:,} steps. The classes may overlap too "
        "much for these rows to tell their shares. Raise max_steps to go on.",
    )
    return prior, info


def _estimate_prior(
    scored: Scored, source: Array, tolerance: Array, max_steps: int
) -> tuple[Array, CalibrationInfo]:
    source = normalise_prior(source, source != 0, scored.log_p.dtype)
    likelihoods = jax.nn.softmax(_log_likelihood_ratios(scored.log_p, source)).T

    def gradient(prior: Array) -> Array:
        # Of the mean log-likelihood. Its largest entry, less 1, bounds the gain that is left.
        return (likelihoods * divide(scored.shares, matmul(prior, likelihoods))[None]).sum(-1)

    def step(_: None, state: tuple[Array, Array]) -> tuple[Array, Array]:
        slopes = gradient(state[0])
        prior = state[0] * slopes
        return prior / prior.sum(), slopes.max() / prior.sum() - 1

    def solve(_: Any, start: Array) -> tuple[Array, tuple[Array, Array]]:
        state = start, jnp.full_like(start[0], jnp.inf)
        (prior, gain), steps = iterate(step, lambda s: s[1] > tolerance, None, state, max_steps)
        return prior, (gain, steps.astype(gain.dtype))

    def solve_tangent(linear: Any, target: Array) -> Array:
        solution: Array = jnp.linalg.solve(jax.jacfwd(linear)(target), target)
        return solution

    # Derivatives come from the fixed point, which costs far less than going back through the steps.
    known = (source != 0).astype(source.dtype)
    start = lax.stop_gradient(known / known.sum()) + jnp.zeros_like(likelihoods[:, 0])
    prior, (gain, steps) = lax.custom_root(
        lambda prior: prior * gradient(prior) - prior, start, solve, solve_tangent, has_aux=True
    )
    return prior, CalibrationInfo(gain <= tolerance, steps.astype(jnp.int32))
