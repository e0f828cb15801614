"""The search for columns that are linear combinations of earlier ones."""

from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from gdajax._kernels.arithmetic import inverse_sqrt, matmul
from gdajax._kernels.cholesky import COLUMNS_PER_DEPENDENCE, singular_below
from gdajax._kernels.devices import varying_like
from gdajax.covariance.base import Covariance
from gdajax.covariance.support import Support


class _Sweep(NamedTuple):
    """A Cholesky factorisation of the correlations that passes over explained columns."""

    rank: Array
    last: Array
    kept: Array
    factor: Array
    """`(r, d)`: a row for each kept column."""
    coefficients: Array
    """`(r, d)`: each column's regression on the kept columns before it."""
    unexplained: Array
    deviations: Array
    """`(K, d)`: what that regression leaves of the class means."""


def _noise_gain(coefficients: Array) -> Array:
    """How much each regression magnifies rounding; it matches `inverse_cholesky`'s inflation."""
    squares = coefficients**2
    return jnp.maximum(squares.max(0, initial=1), (1 + squares.sum(0)) / COLUMNS_PER_DEPENDENCE)


def drop_dependent(
    pooled: Covariance, deviations: Float[Array, "k d"], support: Support, rounding: Array
) -> tuple[Support, Array]:
    """Drop from `support` each column that earlier ones explain within the classes.

    `deviations` are the class means about their centre, times the roots of the class shares.
    `rounding` `(d,)` is the error with which each column is stored. The flag that is returned says
    whether the same combinations explain the class means too. If not, the columns tell the classes
    apart and must stay. Nothing here has a gradient.
    """
    pooled, deviations, support, rounding = lax.stop_gradient(
        (pooled, deviations, support, rounding)
    )
    assert support.combinations is not None
    most, width = support.combinations.shape
    variances, index = pooled.variances()[0], jnp.arange(width, dtype=jnp.int32)
    inverse_sds = inverse_sqrt(jnp.where(support.kept, variances, 0))
    cut = singular_below(variances.dtype)

    def candidates(sweep: _Sweep) -> Array:
        return (index > sweep.last) & (sweep.unexplained > cut * _noise_gain(sweep.coefficients))

    def keep_next(state: tuple[_Sweep, Array]) -> tuple[_Sweep, Array]:
        sweep, j = state[0], state[1].argmax().astype(jnp.int32)
        column = pooled.apply(jnp.where(index == j, inverse_sds, 0)[None])[0, 0] * inverse_sds
        column = jnp.where(index >= j, column - matmul(sweep.factor[:, j], sweep.factor), 0)
        slopes = column / sweep.unexplained[j]
        coefficients = sweep.coefficients - jnp.outer(sweep.coefficients[:, j], slopes)
        sweep = _Sweep(
            rank=sweep.rank + 1,
            last=j,
            kept=sweep.kept | (index == j),
            factor=sweep.factor.at[sweep.rank].set(column * lax.rsqrt(sweep.unexplained[j])),
            coefficients=coefficients.at[sweep.rank].set(slopes),
            unexplained=sweep.unexplained - column * slopes,
            deviations=sweep.deviations - jnp.outer(sweep.deviations[:, j], slopes),
        )
        return sweep, candidates(sweep)

    empty, standardised = jnp.zeros_like(support.combinations), deviations * inverse_sds[None]
    none = jnp.int32(0), jnp.int32(-1), jnp.zeros(width, bool)
    start = _Sweep(*none, empty, empty, jnp.sign(inverse_sds), standardised)
    # Given the zero coefficients, the compiler would reduce them itself, for seconds on wide data.
    first = candidates(start._replace(coefficients=empty[:1]))
    sweep, left = lax.while_loop(
        lambda state: state[1].any() & (state[0].rank < most),
        keep_next,
        varying_like((start, first), (pooled, deviations, support)),
    )

    dropped, noise = support.kept & ~sweep.kept, cut * _noise_gain(sweep.coefficients)
    # Errors in the coefficients grow with the distance between the classes.
    agrees = (sweep.deviations**2).sum(0) <= noise * (1 + 1e-3 * (standardised**2).sum(0))
    explained = (~dropped | (agrees & (variances > 0))).all() & ~left.any()

    sds, sources = jnp.sqrt(variances), jnp.nonzero(sweep.kept, size=most, fill_value=0)[0]
    combinations = (
        sweep.coefficients * inverse_sds[sources, None] * jnp.where(dropped, sds, 0)[None]
    )
    spread = 10 * sds * jnp.sqrt(jnp.maximum(sweep.unexplained, noise / 30))
    tolerance = spread + rounding + matmul(rounding[sources], jnp.abs(combinations))
    return replace(support.without(dropped, tolerance), combinations=combinations), explained
