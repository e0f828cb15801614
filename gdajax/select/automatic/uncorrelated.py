"""Held-out distances under diagonal and spherical covariances, and to shrunken centroids."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from gdajax._base.programs import jit
from gdajax._kernels.arithmetic import divide, matmul, take
from gdajax._kernels.cholesky import singular_below
from gdajax.fitting.regularizers import centroid_errors, shrunken
from gdajax.select.automatic.held_out import Distances, HeldOut


class Settings(NamedTuple):
    """Some points of a grid."""

    share: Float[Array, " settings"]
    """Of the pooled variances in a class's own."""
    spherical: Bool[Array, " settings"]
    threshold: Float[Array, " settings"]
    """That of `ShrunkenCentroids`; negative for none."""


@jit
def uncorrelated_distances(held: HeldOut, settings: Settings) -> Distances:
    """The row leaves its class's mean and variances. What is pooled stays that of all the rows."""
    moments, labels, residuals = held.moments, held.labels, held.residuals
    variances, pooled = moments.covariance.variances(), moments.pooled().variances()
    centre, (errors, growth) = moments.centre()[None], centroid_errors(moments)
    x = residuals + take(moments.offsets, labels)
    own_means = x - held.magnification[:, None] * residuals
    divisors = moments.divisors[labels][:, None]
    scatters = divisors * take(variances, labels) - held.loss[:, None] * residuals**2
    own_variances = divide(scatters, jnp.maximum(divisors - held.weights[:, None], 0))

    def one(setting: Settings) -> Distances:
        share, spherical, threshold = setting
        kept = (moments.varying | spherical)[None]
        unit = jnp.where(spherical, moments.unit(False), moments.unit(True))[None]

        def precisions_of(variances: Array) -> tuple[Array, Array]:
            mixed = (1 - share) * variances + share * pooled + (threshold >= 0) * growth[None]
            mixed = jnp.where(spherical, mixed.mean(1, keepdims=True), mixed) / unit
            mixed = jnp.where(mixed > singular_below(x.dtype), mixed, jnp.nan)
            logs = jnp.where(kept, jnp.log(mixed.astype(jnp.float32)), 0)
            return jnp.where(kept, 1 / (mixed * unit), 0), logs.sum(1, dtype=x.dtype)

        steps = jnp.maximum(threshold, 0) * errors
        means = shrunken(moments.offsets, centre, steps)
        precisions, log_dets = precisions_of(variances)
        # About the row's own mean, the square can be multiplied out however far the classes are.
        gaps = x - take(means, labels)
        between = ((means[:, None] - means[None]) ** 2 * precisions[None]).sum(-1)
        squares = matmul(precisions, (gaps * (2 * x - gaps)).T) + take(between, labels).T
        squares -= 2 * matmul(means * precisions, gaps.T)
        own_precisions, own_log_dets = precisions_of(own_variances)
        own_steps = take(steps, labels) * jnp.sqrt(held.magnification)[:, None]
        own_gaps = x - shrunken(own_means, centre, own_steps)
        squares = jnp.where(held.own, (own_gaps**2 * own_precisions).sum(1)[None], squares)
        log_dets = jnp.where(held.own, own_log_dets[None], log_dets[:, None])
        return Distances(squares, log_dets, kept.sum(dtype=x.dtype))

    distances: Distances = lax.map(one, settings)
    return distances
