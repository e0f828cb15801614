"""Weighted medians of columns whose rows may lie on several devices."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from gdajax._kernels.devices import Axes, total, varying_like


def column_medians(x: Array, weights: Array, axes: Axes) -> Array:
    """The lower weighted median of each column of `(n, d)`, which is one of its own values.

    It is found bit by bit, so only counts cross devices. There is no gradient.
    """
    x, weights = lax.stop_gradient((x, weights))
    bits = jnp.finfo(x.dtype).bits
    unsigned = jnp.dtype(f"uint{bits}")
    sign = jnp.asarray(2 ** (bits - 1), unsigned)
    # With these bits flipped, floats sort as the unsigned integers do.
    codes = lax.bitcast_convert_type(x, unsigned)
    codes = jnp.where(codes >= sign, ~codes, codes | sign)
    half = total(weights.sum(), axes) / 2

    def step(state: tuple[Array, Array], _: Any) -> tuple[tuple[Array, Array], None]:
        found, bit = state
        below = total(jnp.where(codes < (found | bit)[None], weights[:, None], 0).sum(0), axes)
        return (jnp.where(below < half, found | bit, found), bit >> 1), None

    start = varying_like(jnp.zeros(x.shape[1], unsigned), (half, total(x[0], axes)))
    (found, _), _ = lax.scan(step, (start, sign), length=bits)
    return lax.bitcast_convert_type(jnp.where(found >= sign, found ^ sign, ~found), x.dtype)
