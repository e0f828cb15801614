"""Temperature scaling of log-posteriors."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from gdajax._base import checks
from gdajax._base.arrays import Data, float_type
from gdajax._base.padding import map_padded
from gdajax._base.programs import jit
from gdajax._kernels.arithmetic import divide
from gdajax._kernels.quantiles import bisect
from gdajax.calibration._results import CalibrationInfo, check_rank, warn_unless_converged
from gdajax.metrics import Scored, measure

HOTTEST = 1e9
"""Temperatures are sought between this and its reciprocal."""
HALVINGS = 22
"""They leave the temperature's logarithm within 1e-5, and a Newton step squares that error."""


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
    warn_unless_converged(
        info,
        temperature,
        "No temperature is best for these rows: the model makes no mistake on them, which leaves "
        "the temperature at 1, or it is no better than a uniform guess. Use more held-out rows.",
    )
    return temperature, info


def falling_root(
    function: Callable[[Array], Array], start: Array, stop: Array, halvings: int
) -> tuple[Array, Array]:
    """Where a function falls through 0, or else the nearer end; and whether that lies inside."""
    low, high = bisect(lambda at: ~(lax.stop_gradient(function(at)) > 0), (start, stop), halvings)
    inside = (low > start) & (high < stop)
    # One Newton step finishes the root and carries its derivative.
    excess, slope = jax.jvp(function, (high,), (jnp.ones_like(high),))
    step = divide(excess, lax.stop_gradient(jnp.where(inside, slope, 0)))
    return high - jnp.where(jnp.abs(step) <= 2 * (high - low), step, 0), inside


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
    root, inside = falling_root(slope, -reach, reach, HALVINGS)
    mistakes = (margins > 0).any()
    converged, temperature = mistakes & inside, jnp.where(mistakes, jnp.exp(root), 1)
    return temperature, CalibrationInfo(converged, jnp.int32(HALVINGS + 1))


def apply_temperature(log_p: Data, temperature: Data) -> Float[Array, "... k"]:
    """log softmax(log_p / T) for log-posteriors `(..., K)`. The most probable class stays.

    Example:
        >>> print(jnp.exp(apply_temperature(np.log([0.9, 0.1]), 2.0)).round(2))
        [0.75 0.25]
    """
    value, scores = checks.POSITIVE.check(temperature, "temperature"), check_rank(log_p)
    if isinstance(value, np.ndarray):
        checks.check_representable(value, "temperature", float_type(scores))
    return map_padded(lambda own: _apply_temperature(own, value), scores, cost=scores.shape[-1])


@jit
def _apply_temperature(log_p: Array, temperature: Array) -> Array:
    log_p = log_p.astype(float_type(log_p))
    temperature, impossible = temperature.astype(log_p.dtype), log_p == -jnp.inf
    scaled = jnp.where(impossible, -jnp.inf, jnp.where(impossible, 0, log_p) / temperature)
    return jax.nn.log_softmax(scaled)
