"""Functions of log Γ that keep their digits at any argument."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import gammaln

# From here on, these terms of Stirling's series give log Γ to the last digit of float64.
STIRLING_FROM = 10.0
STIRLING_SERIES = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)


def _stirling_remainder(a: Array) -> Array:
    inverse, total = 1 / a, jnp.zeros_like(a)
    for coefficient in reversed(STIRLING_SERIES):
        total = coefficient + total * inverse**2
    return total * inverse


def _once(value: Array) -> Array:
    """Keep a long formula out of the work on each row, where a GPU takes minutes to compile it."""
    kept: Array = lax.optimization_barrier(value)
    return kept


def log_gamma_ratio(a: Array, step: Array) -> Array:
    """log Γ(a + step) − log Γ(a) − step·log a, which tends to 0 as `a` grows.

    Subtracting two log-gammas would leave nothing of it in float32.
    """
    a, step = jnp.broadcast_arrays(a, step)
    large = a >= STIRLING_FROM
    low, high = jnp.where(large, 1, a), jnp.where(large, a, STIRLING_FROM)
    direct = gammaln(low + step) - gammaln(low) - step * jnp.log(low)
    leading = (high + step - 0.5) * jnp.log1p(step / high) - step
    series = leading + (_stirling_remainder(high + step) - _stirling_remainder(high))
    return _once(jnp.where(large, series, direct))


def log_gamma_height(a: Array) -> Array:
    """a·log a − a − log Γ(a): the log-density of log G at its mode, for G ~ Gamma(a)."""
    large = a >= STIRLING_FROM
    low, high = jnp.where(large, 1, a), jnp.where(large, a, STIRLING_FROM)
    series = 0.5 * jnp.log(high / float(2 * np.pi)) - _stirling_remainder(high)
    return _once(jnp.where(large, series, low * jnp.log(low) - low - gammaln(low)))
