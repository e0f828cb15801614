"""The discriminant, from which every posterior, label and decision follows:

    δ_k(x) = log π_k + log p(x | k).

For a Gaussian class, with the squared distance D_k²(x) = (x − μ_k)ᵀ Σ_k⁻¹ (x − μ_k),

    log p(x | k) = −½·(D_k²(x) + log|Σ_k| + d·log 2π).

A `relative` score leaves out terms that all classes have in common, since posteriors do not need
them. A `Scorer` maps rows `(n, d)` to `(n, K)`, and is built once for many chunks of rows.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from gdajax._kernels.arithmetic import log, short_sum, take
from gdajax._kernels.distances import (
    Polynomial,
    Scorer,
    about_their_centre,
    linear_distances,
    linear_polynomial,
)
from gdajax.covariance import Factor
from gdajax.models.base import Model, normalise_prior

UNRECORDED_ROWS = 1e6
"""The n of `Gaussians.penalty` for parameters that are taken as known, such as posterior draws."""


def discriminants(model: Model, class_prior: Array | None, relative: bool = True) -> Scorer:
    """δ_k(x), for rows that are measured from the model's origin."""
    log_densities, add_prior = model.scorer(relative=relative), plus_log_prior(model, class_prior)
    # Where a row is not finite, what follows a relative score is NaN without a test.
    log_densities = log_densities if relative else finite_rows_only(log_densities)
    return lambda x: add_prior(log_densities(x))


def plus_log_prior(model: Model, class_prior: Array | None) -> Scorer:
    """From log p(x | k) to δ_k(x)."""
    log_prior = log(class_probabilities(model, class_prior))
    return lambda log_densities: log_densities + log_prior[None]


def class_probabilities(model: Model, class_prior: Array | None) -> Array:
    """π: the model's prior, or a given one, normalised over the classes that have a density."""
    if class_prior is None:
        return model.class_prior
    model.check_reweighting()
    return normalise_prior(class_prior, model.present, model.class_prior.dtype)


def finite_rows_only(function: Scorer) -> Scorer:
    """The same function, with NaN for a row that is not finite."""
    return lambda x: jnp.where(jnp.isfinite(x).all(-1, keepdims=True), function(x), jnp.nan)


class Gaussians(NamedTuple):
    """The densities N(μ_k, Σ_k) over the kept columns."""

    means: Float[Array, "k d"]
    factor: Factor
    shared: bool
    rows: Float[Array, " k"]
    """The number of training rows in each class; 0 if they are not on record."""

    def log_densities(self, *, relative: bool) -> Scorer:
        """log p(x | k)."""
        distances = self.distances(relative=relative)
        if relative and self.shared:
            return lambda x: -0.5 * distances(x)
        log_dets = self.log_dets(relative=relative)
        if relative:
            return lambda x: -0.5 * (distances(x) + log_dets[None])
        constants = log_dets + self.factor.support.size * math.log(2 * math.pi)
        return self.penalised(lambda x: -0.5 * (distances(x) + constants[None]))

    def distances(self, *, relative: bool = False) -> Scorer:
        """D_k²(x). With one Σ, its relative form is linear: μ_kᵀΣ⁻¹μ_k − 2·xᵀΣ⁻¹μ_k."""
        if not self.shared:
            return self.factor.distances(self.means)
        linear = linear_distances(self._solve, self.means)

        def complete(x: Array) -> Array:
            # The common term is measured from the nearest class, where nothing cancels.
            partial = linear(x)
            nearest = partial.argmin(-1)
            whitened = self.factor.whiten((x - take(self.means, nearest))[None])[0]
            excess = partial - jnp.take_along_axis(partial, nearest[:, None], -1)
            return excess + short_sum(whitened**2, 1)[:, None]

        return linear if relative else complete

    def log_dets(self, *, relative: bool) -> Float[Array, " g"]:
        """log|Σ_k|. Its relative form lacks a common part, which could round the distances away."""
        log_dets = self.factor.log_det()
        return log_dets - lax.stop_gradient(log_dets.min()) if relative else log_dets

    def penalty(self, x: Float[Array, "n d"]) -> Float[Array, "n 1"]:
        """What rows add to every squared distance for leaving the subspace of the kept columns.

        That is 2·log(n + 1)·(1 + z²) for a departure of size z, and has no gradient. The n training
        rows show only that departures have a chance of about 1/(n + 1), which is the first term.
        By the second, a departure of one unit is that much rarer again than a slight one. The unit
        of a constant column is the typical standard deviation of the kept ones, |Σ|^(1/2d).
        """
        support, count = self.factor.support, lax.stop_gradient(self.rows.sum())
        unit = jnp.exp(self.factor.log_det().mean() / (2 * jnp.maximum(support.size, 1)))
        squares = support.departures(x - self.means[:1], unit)
        surprise = 2 * jnp.log1p(jnp.where(count > 0, count, UNRECORDED_ROWS))
        return jnp.where(squares > 0, surprise * (1 + squares), 0)[:, None]

    def penalised(self, log_densities: Scorer) -> Scorer:
        """Log-densities over the kept columns, less half of each row's `penalty`."""
        return lambda x: log_densities(x) - 0.5 * self.penalty(x)

    def polynomial(self, zero: Array) -> Polynomial | None:
        """The relative `log_densities` multiplied out, as `Model.polynomial` gives them."""
        if self.shared:
            centred, centre = about_their_centre(self.means)
            return linear_polynomial(self._solve, centred, centre + zero[None]).scaled(-0.5)
        distances = self.factor.polynomial(self.means + zero[None])
        return distances and distances.plus(self.log_dets(relative=True)).scaled(-0.5)

    def _solve(self, rows: Array) -> Array:
        return self.factor.solve(rows[None])[0]
