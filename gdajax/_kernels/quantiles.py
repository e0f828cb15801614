"""The chi-squared quantile, which JAX lacks."""

import jax
import jax.numpy as jnp
from jax import Array, lax


def chi_squared_quantile(mass: Array, df: Array) -> Array:
    """The point below which a chi-squared variable lies with probability `mass`, for df ≥ 1."""
    df = lax.stop_gradient(df)

    def excess(point: Array, mass: Array) -> Array:
        # The tail that is small keeps its digits.
        lower, upper = lax.igamma(df / 2, point / 2), lax.igammac(df / 2, point / 2)
        return jnp.where(mass < 0.5, lower - mass, (1 - mass) - upper)

    def halve(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (bounds[0] + bounds[1]) / 2
        above = excess(jnp.exp(middle), lax.stop_gradient(mass)) > 0
        return jnp.where(above, bounds[0], middle), jnp.where(above, middle, bounds[1])

    start = jnp.full_like(mass + df, -80), jnp.log(2 * df + 200) + jnp.zeros_like(mass)
    point = jnp.exp(lax.stop_gradient(lax.fori_loop(0, 32, halve, start)[1]))
    # One Newton step finishes the root and carries its derivative.
    error, density = jax.jvp(lambda at: excess(at, mass), (point,), (jnp.ones_like(point),))
    quantile: Array = point - error / density
    return quantile
