"""Where EM starts: the plain fit, k-means, given responsibilities, or a given model."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from gdajax._base.arrays import AnyArray
from gdajax._base.origin import Origin
from gdajax._base.pytree import pytree
from gdajax._kernels.arithmetic import divide, repeated
from gdajax._kernels.kmeans import kmeans, weighted_means
from gdajax.em.basis import Basis
from gdajax.em.expectation import Components, Design, Gaussian, by_covariance, expect
from gdajax.em.maximization import Expected
from gdajax.em.problem import Problem
from gdajax.models import Mixture, Params

# Under this value of the measure in `_has_modes`, a column is less even than a uniform one.
MODES_UNDER = 0.7


@pytree
class FromPlainFit:
    """One component for each class, at the statistics from which the safeguard was fixed."""

    restarts = None

    def __call__(self, problem: Problem, design: Design, run: None, shares: None) -> Expected:
        ones = jnp.ones_like(problem.stats.covariance.variances()[:, 0])
        return Expected(problem.stats, -ones if design.needs_fourth else None, ones)


def _from_shares(shares: Float[Array, "b m n"], design: Design) -> Expected:
    means = weighted_means(design.blocks, shares, len(design.centres), design.axes)
    unread: Any = None
    pivots = Components(design.centres, lax.stop_gradient(means), unread, unread)
    return expect(pivots, Gaussian(), design, shares=shares)[0]


@pytree
class FromResponsibilities:
    """Each row divided among the components of its class in given proportions."""

    places: Bool[Array, "k m"]

    restarts = None

    def __call__(self, problem: Problem, design: Design, run: None, shares: Array) -> Expected:
        blocks = design.blocks
        shares = jnp.where(self.places[blocks.classes, :, None], shares, 0)
        sums = shares.sum(1, keepdims=True)
        valid = (shares >= 0).all(1, keepdims=True) & (sums > 0) & jnp.isfinite(sums)
        otherwise = jnp.where(blocks.weights[:, None] == 0, 0, jnp.nan)
        return _from_shares(jnp.where(valid, shares / jnp.where(valid, sums, 1), otherwise), design)


def _has_modes(design: Design) -> Bool[Array, "k d"]:
    """Whether a column's values in a class gather about a few points.

    Kurtosis − skewness² − 1 is 0 for two points, 0.5 for three in a row and 2 for a Gaussian.
    """
    blocks = lax.stop_gradient(design.blocks)
    x, weights = blocks.x * divide(1, design.sds)[None, :, None], blocks.weights[:, None]
    sums = design.class_sums(jnp.stack([(weights * x**n).sum(-1) for n in (0, 2, 3, 4)], 1))
    second, third, fourth = jnp.unstack(divide(sums[:, 1:], sums[:, :1]), axis=1)
    return fourth * second - third**2 < (1 + MODES_UNDER) * second**3


def clusters_of(key: Array, run: Array, design: Design, places: Any) -> Float[Array, "b m n"]:
    """Each row's cluster as indicators, from one of several numbered runs of k-means."""
    # Standardised, a column of distinct modes is lost among many others. Every second run lets it
    # outweigh them all.
    emphasis = jnp.where(_has_modes(design) & (run % 2 == 1), 2 * len(design.sds) ** 0.5, 1)
    scales = emphasis * divide(1, design.sds)[None]
    # Further restarts leave the earlier ones as they were.
    return kmeans(jax.random.fold_in(key, run), design.blocks, scales, places, design.axes)


@pytree
class FromClusters:
    """k-means on the standardised rows of each class."""

    key: Array
    restarts: AnyArray
    places: Bool[Array, "k m"]

    def __call__(self, problem: Problem, design: Design, run: Array, shares: None) -> Expected:
        expected = _from_shares(clusters_of(self.key, run, design, self.places), design)
        # Pseudo-rows of the whole class keep a small cluster from starting out collapsed.
        stats, whole = expected.stats, problem.stats.covariance
        rows = divide(stats.counts, jnp.minimum(1, stats.mean_weight)).reshape(self.places.shape)
        pseudo_rows = (design.sds > 0).sum(dtype=rows.dtype) + 1 if whole.correlated else 2
        borrowed = pseudo_rows / (pseudo_rows + by_covariance(rows, design.shared))
        covariance = stats.covariance.scaled(1 - borrowed)
        covariance = covariance.plus(repeated(whole, len(borrowed)).scaled(borrowed))
        return expected._replace(stats=replace(stats, covariance=covariance))


@pytree
class FromModel:
    """The responsibilities that a model gives, whatever its structure and origin."""

    model: Mixture
    places: Bool[Array, "k m"]

    restarts = None

    def entered(self, basis: Basis, reference: Params) -> "FromModel":
        """The same start, for rows in that basis."""
        components = basis.entered(self._components(reference.origin))
        return replace(self, model=replace(self.model, components=components))

    def _components(self, origin: Origin) -> Params:
        params = self.model.component_params
        offsets = params.offsets + params.origin.minus(origin)[None]
        return replace(params, origin=origin, offsets=offsets)

    def __call__(self, problem: Problem, design: Design, run: None, shares: None) -> Expected:
        params, counts = self._components(design.origin), problem.reference.counts
        # A class that the model lacks starts as one component.
        mixing = jnp.where(self.places, self.model.mixing, 0)
        first = jnp.arange(mixing.shape[1])[None] == 0
        mixing = jnp.where((mixing != 0).any(1, keepdims=True), mixing, first)
        prior = jnp.where(self.model.class_prior > 0, self.model.class_prior, counts / counts.sum())
        params = replace(
            params,
            class_prior=(mixing * jnp.where(counts > 0, prior, 0)[:, None]).ravel(),
        )
        return expect(Components.of(params, design, False), Gaussian(), design)[0]
