"""The variance that rounding gives recorded values, which no component of a mixture may go under.

On one tied value a component has an unbounded density, though no value has a probability over 1.
"""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from gdajax._base.arrays import on_host
from gdajax._base.origin import Origin
from gdajax._base.programs import jit_with
from gdajax._base.rows import Chunk
from gdajax._kernels.arithmetic import divide
from gdajax._kernels.devices import Axes
from gdajax._kernels.grids import recording_steps
from gdajax.covariance import Factor, FullFactor
from gdajax.em.problem import Problem
from gdajax.models import Params

# Rounding may explain up to this part of what the other columns leave of a class's variance.
MOST_SHARE = 0.5


def steps_of(chunk: Chunk, origin: Origin, axis_name: Hashable | None = None) -> Float[Array, " d"]:
    """The step h in which each column was recorded, or 0."""

    def local(origin: Origin, own: Chunk, axes: Axes) -> Array:
        steps = recording_steps(own.features(origin), own.labels_and_weights()[1] != 0)
        if not axes:
            return steps
        return jnp.nan_to_num(lax.pmin(jnp.where(steps > 0, steps, jnp.inf), axes), posinf=0)

    return chunk.on_devices(local, origin, axis_name)


def grain(steps: Array, remainders: Array, places: Any, pooled: bool) -> Float[Array, "#k d"]:
    """h²/12 for each class that has several `places`, or once if they are `pooled`."""
    variances = jnp.minimum(steps[None] ** 2 / 12, MOST_SHARE * lax.stop_gradient(remainders))
    variances = jnp.where(places.sum(1, keepdims=True) > 1, variances, 0)
    return variances.min(0, keepdims=True) if pooled else variances


def remainders_of(factor: Factor) -> Float[Array, "g d"]:
    """The variance of each kept column given the others."""
    if isinstance(factor, FullFactor):
        return divide(1, (jnp.tril(factor.whitening) ** 2).sum(1))
    return factor.covariance().variances()


@jit_with(3, 4)
def _as_rows(
    chunk: Chunk, reference: Params, places: Array, pooled: bool, axis_name: Hashable | None
) -> tuple[Array, Array]:
    steps, factor = steps_of(chunk, reference.origin, axis_name), reference.factor
    sds = jnp.sqrt(grain(steps, remainders_of(factor), places, pooled))
    rows = jax.vmap(jnp.diag)(sds) if isinstance(factor, FullFactor) else sds[:, None]
    return rows, steps.any()


def with_grain(problem: Problem, places: Any) -> Problem:
    """The problem of a mixture with these places. Where no column is rounded, it stays as it is."""
    if not problem.yields or places.shape[1] == 1:
        return problem
    pooled = problem.shared is True
    rows, rounded = _as_rows(problem.rows, problem.reference, places, pooled, problem.axis_name)
    return problem if on_host(rounded) and not rounded else replace(problem, grain=rows)
