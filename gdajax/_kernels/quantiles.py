"""Bisection, and the chi-squared quantile, which JAX lacks."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from gdajax._kernels.arithmetic import select


def bisect(is_above: Callable[[Array], Array], bounds: tuple[Array, Array], steps: int) -> Any:
    """Closer bounds, without a gradient, on the point from which `is_above` holds."""

    def halve(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (bounds[0] + bounds[1]) / 2
        return select(is_above(middle), (bounds[0], middle), (middle, bounds[1]))

    return lax.stop_gradient(lax.fori_loop(0, steps, halve, bounds))


def chi_squared_quantile(mass: Array, df: Array) -> Array:
    """The point below which a chi-squared variable lies with probability `mass`, for df ≥ 1."""
    df = lax.stop_gradient(df)

    def excess(point: Array, mass: Array) -> Array:
        # The tail that is small keeps its digits.
        lower, upper = lax.igamma(df / 2, point / 2), lax.igammac(df / 2, point / 2)
        return jnp.where(mass < 0.5, lower - mass, (1 - mass) - upper)

    start = jnp.full_like(mass + df, -80), jnp.log(2 * df + 200) + jnp.zeros_like(mass)
    held = lax.stop_gradient(mass)
    point = jnp.exp(bisect(lambda at: excess(jnp.exp(at), held) > 0, start, 32)[1])
    # One Newton step finishes the root and carries its derivative.
    error, density = jax.jvp(lambda at: excess(at, mass), (point,), (jnp.ones_like(point),))
    quantile: Array = point - error / density
    return quantile
