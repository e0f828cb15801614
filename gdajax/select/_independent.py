"""Leave-one-out without correlations, where an estimate costs no more than scoring a row does."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from gdajax._base.arrays import AnyArray
from gdajax._base.pytree import is_traced
from gdajax._kernels.arithmetic import all_finite, divide, log
from gdajax._kernels.cholesky import least_variance
from gdajax._kernels.loops import map_each_row
from gdajax._kernels.softmax import log_softmax
from gdajax.covariance import structure_of
from gdajax.covariance.moments import Moments
from gdajax.fitting.regularizers import ShrunkenCentroids, centroid_errors
from gdajax.fitting.stats import Stats
from gdajax.select._downdates import (
    LEAST_REMAINDER,
    Rule,
    Sample,
    downdate,
    held_prior,
    refit_missing,
)


@jax.jit
def _class_variances(sample: Sample) -> Stats:
    """The statistics that all four kinds follow from, so that they share one compilation."""
    return sample.stats("diagonal", False)


def _narrowed(stats: Stats, rule: Rule) -> Stats:
    covariance = structure_of(rule.kind).from_products(stats.covariance.variances())
    if rule.shared:
        covariance = covariance.pooled(divide(stats.counts, stats.counts.sum()))
    return replace(stats, covariance=covariance, kind=rule.kind, shared=rule.shared)


def _scores(moments: Moments, x: Array, label: Array) -> Float[Array, " k"]:
    """A centred row's relative log-densities; NaN if `fit` would fall back on shrinkage."""
    variances = moments.covariance.variances()
    present = (moments.by_group(moments.counts) != 0)[:, None]
    vanishing = present & (variances < least_variance(variances.dtype))
    kept = moments.varying[None] | ~vanishing.any()
    variances = jnp.where(kept & present & ~vanishing, variances, 1)
    gaps = x[None] - moments.offsets
    if moments.shared:
        # The linear form, about the row's own class.
        terms = (moments.offsets[label][None] - moments.offsets) * (gaps + gaps[label][None])
        terms /= variances
    else:
        terms = gaps**2 / variances + jnp.log(variances / variances.max(0, keepdims=True))
    usable = ~(vanishing & kept).any() & all_finite(moments.shrinkage)
    return jnp.where(usable, -0.5 * jnp.where(kept, terms, 0).sum(-1), jnp.nan)


@jax.jit
def _by_downdates(sample: Sample, stats: Stats, rule: Rule) -> Float[Array, "n k"]:
    """NaN where a downdate cancels or leaves a covariance singular."""
    stats = _narrowed(stats, rule)
    log_prior = log(held_prior(stats, rule.class_prior))

    def one_row(row: tuple[Array, Array, Array]) -> Array:
        without, remainder = downdate(stats, *row)
        moments = Moments.of(without, unbiased=rule.unbiased)
        moments = moments if rule.regularizer is None else rule.regularizer(moments)
        scores = log_prior + _scores(moments, stats.origin.centre(row[0]), row[1])
        scores = jnp.where(without.counts == 0, -jnp.inf, scores)
        return jnp.where(
            (remainder < LEAST_REMAINDER) | moments.covariance.correlated, jnp.nan, scores
        )

    rows = sample.x, *sample.memberships()
    log_p = log_softmax(map_each_row(one_row, rows, 8 * stats.offsets.size))
    return jnp.where(sample.dominant()[:, None], jnp.nan, log_p)


def loo_independent(sample: Sample, rule: Rule) -> Float[Array, "n k"]:
    """The leave-one-out log-posteriors for a diagonal or spherical kind."""
    stats = _class_variances(sample)
    return refit_missing(_by_downdates(sample, stats, rule), sample, rule, _is_finite(stats))


@jax.jit
def _is_finite(stats: Stats) -> Array:
    return all_finite(stats.counts)


def _centroid_rule(rule: Rule, threshold: Array) -> Rule:
    return replace(rule, regularizer=ShrunkenCentroids(threshold))


def centroid_thresholds(sample: Sample, rule: Rule, count: int) -> Float[Array, " thresholds"]:
    """Even steps from 0 to the threshold that removes the last feature."""
    thresholds: Array = _thresholds(_class_variances(sample), rule, count)
    return thresholds


@jax.jit(static_argnums=2)
def _thresholds(stats: Stats, rule: Rule, count: int) -> Array:
    moments = Moments.of(jax.lax.stop_gradient(_narrowed(stats, rule)), unbiased=rule.unbiased)
    gaps = jnp.abs(moments.offsets - moments.centre()[None])
    largest = divide(gaps, centroid_errors(moments)[0]).max()
    return largest * jnp.linspace(0, 1, count, dtype=largest.dtype)


def loo_centroid_path(sample: Sample, rule: Rule, thresholds: AnyArray) -> Float[Array, "t n k"]:
    """The leave-one-out log-posteriors at each threshold."""
    stats = _class_variances(sample)
    log_p: Array = _path(sample, stats, rule, thresholds)
    # Few data sets need a refit, so an eager call compiles that part only when it proves needed.
    if is_traced(log_p) or (_is_finite(stats) and np.isnan(log_p).any()):
        log_p = _refit_path(log_p, sample, stats, rule, thresholds)
    return log_p


@jax.jit
def _path(sample: Sample, stats: Stats, rule: Rule, thresholds: Array) -> Array:
    log_p: Array = jax.vmap(lambda t: _by_downdates(sample, stats, _centroid_rule(rule, t)))(
        thresholds
    )
    return log_p


@jax.jit
def _refit_path(log_p: Array, sample: Sample, stats: Stats, rule: Rule, thresholds: Array) -> Array:
    def at(threshold: Array, own: Array) -> Array:
        return refit_missing(own, sample, _centroid_rule(rule, threshold), _is_finite(stats))

    return jax.vmap(at)(thresholds, log_p)
