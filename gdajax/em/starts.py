"""Where EM starts: the plain fit, k-means, given responsibilities, or a given model."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from gdajax._kernels.arithmetic import divide
from gdajax._kernels.kmeans import kmeans, weighted_means
from gdajax._pytree import pytree
from gdajax.em.expectation import Components, Design, Gaussian, by_covariance, expect
from gdajax.em.maximization import Expected, repeated
from gdajax.em.mixture import Mixture
from gdajax.em.problem import Problem


@pytree
class FromPlainFit:
    """One component for each class, at the statistics from which the safeguard was fixed."""

    restarts = None

    def __call__(self, problem: Problem, design: Design, key: None, shares: None) -> Expected:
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

    def __call__(self, problem: Problem, design: Design, key: None, shares: Array) -> Expected:
        blocks = design.blocks
        shares = jnp.where(self.places[blocks.classes, :, None], shares, 0)
        sums = shares.sum(1, keepdims=True)
        valid = (shares >= 0).all(1, keepdims=True) & (sums > 0) & jnp.isfinite(sums)
        otherwise = jnp.where(blocks.weights[:, None] == 0, 0, jnp.nan)
        return _from_shares(jnp.where(valid, shares / jnp.where(valid, sums, 1), otherwise), design)


@pytree
class FromClusters:
    """k-means on the standardised rows of each class."""

    restarts: Array
    places: Bool[Array, "k m"]

    def __call__(self, problem: Problem, design: Design, key: Array, shares: None) -> Expected:
        clusters = kmeans(key, design.blocks, divide(1, design.sds), self.places, design.axes)
        expected = _from_shares(clusters, design)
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

    def __call__(self, problem: Problem, design: Design, key: None, shares: None) -> Expected:
        params, counts = self.model.components, problem.reference.counts
        # A class that the model lacks starts as one component.
        mixing = jnp.where(self.places, self.model.mixing, 0)
        first = jnp.arange(mixing.shape[1])[None] == 0
        mixing = jnp.where((mixing != 0).any(1, keepdims=True), mixing, first)
        prior = jnp.where(self.model.class_prior > 0, self.model.class_prior, counts / counts.sum())
        params = replace(
            params,
            offsets=params.offsets + params.origin.minus(design.origin)[None],
            class_prior=(mixing * jnp.where(counts > 0, prior, 0)[:, None]).ravel(),
        )
        return expect(Components.of(params, design, False), Gaussian(), design)[0]
