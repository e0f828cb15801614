"""Tail probabilities of F and χ² variables that keep their digits at any degrees of freedom.

JAX's incomplete beta and gamma functions subtract log-gammas, and in float32 nothing is left of the
difference once there are a million degrees of freedom.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from gdajax._kernels.devices import varying_like
from gdajax._kernels.gamma import log_gamma_height

# So many degrees of freedom in the denominator give χ²/df to the last digit, and do not overflow.
ENDLESS = 1e20
MOST_TERMS = 10_000


class ScaledF(NamedTuple):
    """The distribution of `scale` times an F variable."""

    scale: Array
    df1: Array
    df2: Array

    @classmethod
    def with_cumulants(cls, mean: Array, variance: Array, third: Array) -> "ScaledF":
        """The one with this mean and variance whose third cumulant is nearest to `third`."""
        spread = variance / mean**2
        skew = third / variance * mean / variance
        excess = jnp.clip((skew - 2) / (skew + 2 / spread), 1 / ENDLESS, 0.999 * spread)
        scale = mean * (1 + excess) / (1 + 2 * excess)
        return cls(scale, 2 * (1 + excess) / (spread - excess), 4 + 2 / excess)

    def tail(self, value: Array) -> Array:
        """The chance of a larger value. The distribution itself is held fixed in a gradient."""
        scale, df1, df2 = lax.stop_gradient(self)
        # The two ends are exact, and the slope is not finite there.
        low, high = value <= 0, value / scale * jnp.maximum(df1, 1) == jnp.inf
        ratio = jnp.where(low | high, 1, value / scale)
        halves = (jnp.minimum(df, ENDLESS).astype(ratio.dtype) / 2 for df in (df2, df1))
        return jnp.where(low, 1, jnp.where(high, 0, _f_tail(ratio, *halves)))


def _beta_terms(f: Array, a: Array, b: Array) -> tuple[Array, Array, Array, Array]:
    """x = a/(a + b·f), y = 1 − x, a·y − b·x and xᵃyᵇ/B(a, b), each without cancellation."""
    x, y = a / (a + b * f), b * f / (a + b * f)
    gap = jnp.where(f < 2, b * (f - 1) * x, a * y - b * x)
    growth = (a + b) / (a + b * f)

    def fall(shape: Array, change: Array, ratio: Array) -> Array:
        """shape·log(ratio) − change, for a ratio of 1 + change/shape."""
        step = change / shape
        return shape * jnp.where(step > -0.5, jnp.log1p(step), jnp.log(ratio)) - change

    height = log_gamma_height(a) - log_gamma_height(a + b) + log_gamma_height(b)
    return x, y, gap, jnp.exp(height + fall(a, -gap, growth) + fall(b, gap, f * growth))


@jax.custom_jvp
def _f_tail(f: Array, a: Array, b: Array) -> Array:
    """I_x(a, b), by the continued fraction of DiDonato and Morris (1992) and Lentz's method."""
    x, y, gap, front = _beta_terms(f, a, b)
    # The fraction is quick for the smaller tail.
    other = gap < x - y
    a, b = jnp.where(other, b, a), jnp.where(other, a, b)
    x, gap = jnp.where(other, y, x), jnp.where(other, -gap, gap)
    eps = float(jnp.finfo(f.dtype).eps)

    def step(state: Any) -> Any:
        m, value, upper, lower, moving = state
        part = m * ((b - m) * x / (a + 2 * m - 1))
        numerator = (a + m - 1) / (a + 2 * m - 1) * ((a + b + m - 1) * x) * part
        denominator = m + part + (a + m) / (a + 2 * m + 1) * (gap + 1 + m * (2 - x))
        upper, lower = denominator + numerator / upper, denominator + numerator / lower
        change = jnp.where(moving, upper / lower, 1)
        return m + 1, value * change, upper, lower, jnp.abs(change - 1) > eps

    first = a / (a + 1) * (gap + 1)
    start = first, first, jnp.full_like(first, jnp.inf), front > 0
    value: Array = lax.while_loop(
        lambda state: state[-1].any() & (state[0] < MOST_TERMS),
        step,
        (jnp.ones((), f.dtype), *varying_like(start, first)),
    )[1]
    return jnp.where(other, 1 - front / value, front / value)


@_f_tail.defjvp
def _f_tail_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    return _f_tail(*primals), -_beta_terms(*primals)[3] / primals[0] * tangents[0]
