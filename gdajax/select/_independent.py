"""Leave-one-out without correlations, where an estimate costs no more than scoring a row does."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from gdajax._base.arrays import AnyArray
from gdajax._base.faults import if_needed
from gdajax._base.programs import jit, jit_with
from gdajax._kernels.arithmetic import all_finite, divide, log
from gdajax._kernels.cholesky import least_variance
from gdajax._kernels.loops import map_each_row
from gdajax._kernels.softmax import log_softmax
from gdajax.covariance import Moments
from gdajax.fitting.regularizers import centroid_errors
from gdajax.fitting.stats import Stats
from gdajax.kinds import structure_of
from gdajax.select._downdates import LEAST_LEFT, Rule, Sample, downdate, held_prior, refit_missing


@jit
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


@jit
def _by_downdates(sample: Sample, stats: Stats, rule: Rule) -> Float[Array, "n k"]:
    """NaN where a downdate cancels or leaves a covariance singular."""
    stats = _narrowed(stats, rule)
    log_prior = log(held_prior(stats, rule.class_prior))

    def one_row(row: tuple[Array, Array, Array]) -> Array:
        without, left_over = downdate(stats, *row)
        moments = without.moments(unbiased=rule.unbiased)
        moments = moments if rule.regularizer is None else rule.regularizer(moments)
        scores = log_prior + _scores(moments, stats.origin.centre(row[0]), row[1])
        scores = jnp.where(without.counts == 0, -jnp.inf, scores)
        unusable = (left_over < LEAST_LEFT) | moments.covariance.correlated
        return jnp.where(unusable, jnp.nan, scores)

    rows = sample.x, *sample.memberships()
    log_p = log_softmax(map_each_row(one_row, rows, 8 * stats.offsets.size))
    return jnp.where(sample.dominant()[:, None], jnp.nan, log_p)


def loo_independent(sample: Sample, rule: Rule) -> Float[Array, "n k"]:
    """The leave-one-out log-posteriors for a diagonal or spherical kind."""
    stats = _class_variances(sample)
    return refit_missing(_by_downdates(sample, stats, rule), sample, rule, stats.count_parts)


def centroid_thresholds(sample: Sample, unbiased: bool, count: int) -> Float[Array, " thresholds"]:
    """Even steps from 0 to the threshold that removes the last feature."""
    rule = Rule(None, None, "diagonal", True, unbiased)
    return _thresholds(_class_variances(sample), rule, count)


@jit_with(2)
def _thresholds(stats: Stats, rule: Rule, count: int) -> Array:
    moments = jax.lax.stop_gradient(_narrowed(stats, rule)).moments(unbiased=rule.unbiased)
    gaps = jnp.abs(moments.offsets - moments.centre()[None])
    largest = divide(gaps, centroid_errors(moments)[0]).max()
    # Bad rows give NaN. The fit that follows names them.
    return jnp.nan_to_num(largest, posinf=0) * jnp.linspace(0, 1, count, dtype=largest.dtype)


def loo_independent_grid(sample: Sample, rule: Rule, chosen: AnyArray) -> Float[Array, "c n k"]:
    """`loo_independent` for the `chosen` ones of a rule's regularizers, which are stacked."""
    arguments = sample, _class_variances(sample), rule, chosen
    log_p, lacking = _each(*arguments, None)
    scores: Array = if_needed(lacking, lambda: _each(*arguments, log_p)[0], lambda: log_p)
    return scores


@jit
def _each(sample: Sample, stats: Stats, rule: Rule, chosen: Array, log_p: Array | None) -> Any:
    """The scores by downdates or, given those, with the rest refitted; and whether any is NaN."""

    def one(position: Array, log_p: Array | None) -> Any:
        own = replace(rule, regularizer=jax.tree.map(lambda a: a[position], rule.regularizer))
        if log_p is None:
            return _by_downdates(sample, stats, own)
        return refit_missing(log_p, sample, own, stats.count_parts)

    scores = jax.vmap(one)(chosen, log_p)
    return scores, all_finite(stats.count_parts) & jnp.isnan(scores).any()
