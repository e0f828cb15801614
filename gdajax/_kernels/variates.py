"""Chi-squared and binomial variates, with one rejection loop for a whole array.

Those of `jax.random` compile slowly, and lose their distribution in float32 at large parameters.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from gdajax._kernels.arithmetic import computed_once, divide

# Under this size, the first terms of the series of log(1 + t) would cancel what is left of it.
SERIES_BELOW = 0.01


def quick_key(key: Array) -> Array:
    """A key of Philox, which on a CPU is one kernel where JAX's default is a loop of ten."""
    quick: Array = jax.random.wrap_key_data(jax.random.bits(key, (1,), "uint32"), impl="philox2x32")
    return quick


def normals(key: Array, shape: tuple[int, ...], dtype: Any) -> Array:
    """`jax.random.normal`, made along one axis. With several short ones, it is 5 times slower."""
    return computed_once(jax.random.normal(key, (math.prod(shape),), dtype)).reshape(shape)


def _gamma_attempt(key: Array, shapes: Array) -> tuple[Array, Array, Array]:
    """Marsaglia and Tsang's proposals for shapes of 1 or more, whether each stands, its normal."""
    least = jnp.finfo(shapes.dtype).epsneg - 1
    first, second = jnp.split(
        jax.random.uniform(key, (2 * len(shapes),), shapes.dtype, least, 1), 2
    )
    normal, level = 2**0.5 * lax.erf_inv(first), shapes - 1 / 3
    t = normal * lax.rsqrt(9 * level)
    series = t**4 * (-1 / 4 + t * (1 / 5 + t * (-1 / 6 + t * (1 / 7 - t / 8))))
    direct = jnp.log1p(jnp.maximum(t, -1)) - t * (1 - t * (1 / 2 - t / 3))
    bound = 3 * level * jnp.where(jnp.abs(t) < SERIES_BELOW, series, direct)
    return level * (1 + t) ** 3, jnp.log((1 + second) / 2) < bound, normal


def chi_squared(key: Array, freedom: Array) -> Array:
    """A draw for each whole number of degrees of freedom, as floats; 0 unless that is positive."""
    shape, freedom = freedom.shape, lax.stop_gradient(freedom).ravel()

    def attempt(state: tuple[Array, Array]) -> tuple[Array, Array]:
        number, draws = state
        gamma, stands, normal = _gamma_attempt(jax.random.fold_in(key, number), freedom / 2)
        fresh = jnp.where(freedom < 2, normal**2, jnp.where(stands, 2 * gamma, -1))
        return number + 1, jnp.where(draws < 0, fresh, draws)

    pending = -((freedom > 0) & jnp.isfinite(freedom)).astype(freedom.dtype)
    _, draws = lax.while_loop(lambda state: (state[1] < 0).any(), attempt, (jnp.int32(0), pending))
    return draws.reshape(shape)


def log_mean_squares(key: Array, freedom: Array, uniforms: Array) -> Array:
    """log(χ²_ν/ν) for any ν > 0, as χ²_(ν+2)·U^(2/ν). `uniforms` are the U, in (0, 1)."""
    return jnp.log(chi_squared(key, freedom + 2) / freedom) + 2 * jnp.log(uniforms) / freedom


def uniforms(key: Array, shapes: list[tuple[int, ...]], dtype: Any) -> list[Array]:
    """Arrays of draws from (0, 1), out of one call of the generator, which is slow to compile."""
    sizes = [math.prod(shape) for shape in shapes]
    flat = jax.random.uniform(key, (sum(sizes),), dtype) + jnp.finfo(dtype).epsneg
    parts = lax.split(computed_once(flat), sizes)
    return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]


def as_normals(uniforms: Array) -> Array:
    """The standard normal quantiles at these draws."""
    return 2**0.5 * lax.erf_inv(2 * uniforms - 1)


def binomial(key: Array, trials: Array, success: Array, failure: Array) -> Array:
    """One draw, of the integer type of `trials`, for the odds `success` to `failure`.

    It counts the uniform points that lie under p. The i-th of them is a beta variate, and settles
    all those on one side of it. With i near the mean, about its square root is left to count.
    """

    def of_rarer(total: Array, sign: Array, left: Array, under: Array, over: Array) -> Any:
        turns, share = under > over, divide(jnp.minimum(under, over), under + over)
        total, sign = total + jnp.where(turns, sign * left, 0), jnp.where(turns, -sign, sign)
        return total, sign, jnp.where(share > 0, left, 0), share

    def step(numbered: Any) -> Any:
        number, (total, sign, left, share) = numbered
        rank = 1 + (left.astype(share.dtype) * share).astype(left.dtype)
        rank = jnp.minimum(rank, left)
        shapes = jnp.stack([rank, left - rank + 1]).astype(share.dtype)
        gammas, stand, _ = _gamma_attempt(jax.random.fold_in(key, number), shapes)
        point = gammas[0] / (gammas[0] + gammas[1])
        above = total + sign * rank, sign, left - rank, share - point, 1 - share
        below = total, sign, rank - 1, share, point - share
        moved = of_rarer(
            *(jnp.where(point <= share, *pair) for pair in zip(above, below, strict=True))
        )
        kept = zip(moved, numbered[1], strict=True)
        return number + 1, tuple(jnp.where(stand[0] & stand[1], *pair) for pair in kept)

    odds = lax.stop_gradient((success, failure))
    start = of_rarer(jnp.zeros_like(trials), jnp.ones_like(trials), trials, *odds)
    total: Array = lax.while_loop(lambda s: s[1][2] > 0, step, (jnp.int32(0), start))[1][0]
    return total
