"""Rows less their class means, from which covariances can be built without d×d statistics."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from gdajax._base.origin import Origin
from gdajax._base.rows import Chunk
from gdajax._kernels.arithmetic import divide
from gdajax._kernels.by_class import indicators
from gdajax.covariance import Moments


class Residuals(NamedTuple):
    """Rows less their class means, their classes and their weights. Deleted rows are zero."""

    values: Array
    labels: Array
    weights: Array


def residuals_of(
    x: Array, labels: Array | None, weights: Array | None, offsets: Array
) -> Residuals:
    """The residuals of centred rows. With responsibilities, a row appears once for each class."""
    if labels is None:
        assert weights is not None
        labels = jnp.tile(jnp.arange(len(offsets), dtype=jnp.int32), len(x))
        x, weights = jnp.repeat(x, len(offsets), 0), weights.ravel()
    weights = jnp.ones_like(x[:, 0]) if weights is None else weights
    return Residuals(jnp.where(weights[:, None] != 0, x - offsets[labels], 0), labels, weights)


def weighted_residuals(chunk: Chunk, origin: Origin, moments: Moments) -> Residuals:
    """The residuals, with weights under which their outer products sum to the covariances."""
    labels, weights, _ = chunk.memberships()
    residuals = residuals_of(chunk.features(origin), labels, weights, moments.offsets)
    # Rounding must not give a variance to a column that has none.
    spread = moments.covariance.variances()[0 if moments.shared else residuals.labels]
    flat = jnp.broadcast_to(spread == 0, residuals.values.shape)
    noise = lax.stop_gradient(jnp.where(flat, residuals.values, 0))
    divisors = moments.by_group(moments.divisors)[0 if moments.shared else residuals.labels]
    weights = divide(residuals.weights, divisors)
    return Residuals(residuals.values - noise, residuals.labels, weights)


def group_weights(residuals: Residuals, moments: Moments) -> Array:
    """Each residual's weight in each covariance, `(G, n)`."""
    if moments.shared:
        return residuals.weights[None]
    return jnp.where(indicators(residuals.labels, len(moments.counts)), residuals.weights[None], 0)
