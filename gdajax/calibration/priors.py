"""Label shift: the class prior of a new population, and posteriors under it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from gdajax._base import checks
from gdajax._base.arrays import AnyArray, Data, float_type
from gdajax._base.faults import shows_nan
from gdajax._base.loop import iterate
from gdajax._base.padding import map_padded
from gdajax._base.programs import jit
from gdajax._kernels.arithmetic import divide, log, matmul
from gdajax.calibration._results import CalibrationInfo, check_rank, warn_unless_converged
from gdajax.metrics import Scored, check_scores, measure
from gdajax.models import normalise_prior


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
    scores = check_rank(log_p)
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
    warn_unless_converged(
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
