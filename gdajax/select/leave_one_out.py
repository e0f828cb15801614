"""Exact leave-one-out posteriors, for little more than the cost of one fit."""

import functools
import warnings
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from gdajax._base.arrays import Data
from gdajax._base.checks import check_flag
from gdajax._base.faults import if_needed
from gdajax._base.padding import shortened
from gdajax._base.programs import is_traced, jit, jit_with
from gdajax._base.rows import Rows
from gdajax._kernels.arithmetic import divide, log, nan_if
from gdajax._kernels.distances import Scorer
from gdajax._kernels.softmax import log_softmax
from gdajax.covariance import by_group
from gdajax.fitting.diagnosis import FallbackWarning, FewRowsWarning
from gdajax.fitting.penalties import AddedMatrix
from gdajax.fitting.precision import with_enough_digits
from gdajax.fitting.regularizers import LinearShrinkage, Regularizer, as_pytree, leave_one_out_form
from gdajax.fitting.repair import fallback_shares
from gdajax.kinds import KindLike, kind_and_sharing, kind_of
from gdajax.models import Params
from gdajax.scoring.evaluation import evaluate
from gdajax.select._downdates import LEAST_LEFT, Removal, Rule, Sample, refit_missing
from gdajax.select._independent import loo_independent
from gdajax.select._spectral import Blend, Target, by_spectra, by_whitened_spectra, settings_of


def loo_log_posterior(
    x: Data,
    y: Data,
    *,
    num_classes: int | None = None,
    covariance: KindLike = "full",
    shared: bool = False,
    class_prior: Data | None = None,
    weights: Data | None = None,
    regularizer: Regularizer | None = None,
    unbiased: bool = True,
) -> Float[Array, "n k"]:
    """Each row's log-posterior under the fit to all the other rows. The options are `fit`'s.

    The class prior and the intensities of `OAS` and `LedoitWolf` keep their full-data values. For
    full covariances, so do the dropped columns, the amount of a fallback, and the standard
    deviations by which a regularizer standardises, unless the data is short and wide. A row whose
    removal leaves a covariance singular gets a fit of its own.

    A row leaves with all its weight. The only row of a class gets probability 0 for that class.

    A constrained kind, such as the low-rank one, costs a factorisation for each row. So does a full
    covariance with a regularizer that offers no `LinearShrinkage` as its leave-one-out form, except
    for `Penalty` and `Roughness` with `shared` and no weights.

    Example:
        >>> x, y = [[-2.0], [0.0], [0.5], [0.0], [2.0], [3.0]], [0, 0, 0, 1, 1, 1]
        >>> loo_log_posterior(x, y, shared=True).argmax(-1).tolist()
        [0, 0, 1, 0, 1, 1]
    """
    options = *kind_and_sharing(covariance, shared), check_flag(unbiased, "unbiased")
    rule = Rule(class_prior, regularizer, *options)
    rows = Rows.of(x, y, weights, num_classes)
    log_p = with_enough_digits(functools.partial(leave_each_out, rule), rows.labelled().padded())
    return shortened(log_p, (rows.count,))


def leave_each_out(rule: Rule, rows: Rows) -> Array:
    """`loo_log_posterior` for checked rows, with the rule's options as the user gave them."""
    sample, kind, form = Sample.of(rows), kind_of(rule.kind), None
    with warnings.catch_warnings(action="ignore", category=FewRowsWarning):
        params = rule.fit(rows, rule.class_prior)
    if rule.regularizer is not None:
        intensity = params.shrinkage[:1] if rule.shared else params.shrinkage
        form = as_pytree(leave_one_out_form(rule.regularizer, intensity), kind.compact)
        if form is None:
            raise ValueError(
                f"{rule.regularizer} needs the rows, not their statistics. Use kfold_log_posterior."
            )
    rule = replace(rule, class_prior=params.class_prior, regularizer=form)

    if kind.plain and not rule.correlated:
        return loo_independent(sample, rule)
    if kind.plain and form is None:
        log_p = _unregularised(rows.x, sample, params, rule)
    elif kind.plain and isinstance(form, LinearShrinkage):
        settings = rule.class_prior, *_settings(params, form)
        log_p = by_whitened_spectra(sample, *settings, **rule.spectral(form.standardize))[0, 0]
    elif kind.plain and isinstance(form, AddedMatrix) and rule.shared and _counts_rows(sample):
        log_p = _penalised(rows, sample, params, rule)
    else:
        log_p = jnp.full((len(sample.x), sample.num_classes), jnp.nan, params.offsets.dtype)
    return refit_missing(log_p, sample, rule, params.class_prior)


def _unregularised(x: Data, sample: Sample, params: Params, rule: Rule) -> Array:
    def exact() -> Any:
        # The distances stand for the rows, so an empty x of their type spares a second transfer.
        labelled = replace(sample, x=params.offsets[:0])
        return _by_distances(evaluate(_distances, params, x), labelled, params, rule.unbiased)

    def shrunk() -> Any:
        log_p = _by_fallback(sample, params, rule)
        return log_p if plain is None else jnp.where(params.fallback.any(), log_p, plain)

    plain = exact() if is_traced(params.fallback) else None
    log_p: Array = if_needed(params.fallback, shrunk, exact if plain is None else lambda: plain)
    return log_p


def _counts_rows(sample: Sample) -> bool:
    return sample.weights is None or sample.weights.dtype == bool


def _penalised(rows: Rows, sample: Sample, params: Params, rule: Rule) -> Array:
    """For an added matrix P: (W − c·r·rᵀ)/(ν − 1) + P is a downdate of W/ν + P·(ν − 1)/ν."""
    penalty: Any = rule.regularizer
    lighter = replace(penalty, amount=_lighter(penalty.amount, params.counts, rule.unbiased))
    with warnings.catch_warnings(action="ignore", category=FallbackWarning):
        params = replace(rule, regularizer=lighter).fit(rows, rule.class_prior)
    labelled = replace(sample, x=params.offsets[:0])
    log_p = _by_distances(evaluate(_distances, params, rows.x), labelled, params, rule.unbiased)
    return _where_downdated(log_p, labelled, params.fallback)


@jit_with(2)
def _lighter(amount: Array, counts: Array, unbiased: bool) -> Array:
    divisor = jnp.maximum(counts - unbiased, 0).sum()
    return amount * jnp.maximum(1 - divide(1, divisor), 0)


@jit
def _where_downdated(log_p: Array, sample: Sample, fallback: Array) -> Array:
    # The only row of a class may take nothing from the divisor.
    return nan_if(fallback.any() | ~sample.accompanied()[:, None], log_p)


def _distances(params: Params, _: None) -> Scorer:
    return params.gaussians.distances()


@jit_with(3)
def _by_distances(distances: Array, sample: Sample, params: Params, unbiased: bool) -> Array:
    """Sherman and Morrison's formula, on the distances under the fit to all rows."""
    sizes, width = sample.sizes(), params.factor.support.size
    before = by_group(sizes.moments(unbiased=unbiased).divisors, params.shared)
    between = params.gaussians.distances()(params.offsets) if params.shared else None

    def one_row(squares: Array, label: Array, weight: Array) -> Array:
        removal, group = Removal.of(sizes, label, weight), 0 if params.shared else label
        ratio = divide(by_group(removal.divisors(unbiased), params.shared)[group], before[group])
        loss, own = divide(removal.loss, before[group]), squares[label]
        left_over = 1 - loss * own
        singular = (left_over < LEAST_LEFT) | (ratio == 0)
        left_over, ratio = jnp.where(singular, 1, left_over), jnp.where(singular, 1, ratio)
        magnified = removal.magnification**2 * own / left_over
        if between is None:
            change = jnp.log(left_over) - width * jnp.log(ratio)
            terms = jnp.where(removal.own, ratio * magnified + change, squares)
            terms += params.gaussians.log_dets(relative=True)
        else:
            crossed = 0.5 * (squares + own - between[label])
            others = squares + loss * crossed**2 / left_over
            terms = ratio * jnp.where(removal.own, magnified, others)
        scores = log(params.class_prior) - 0.5 * terms
        return jnp.where(singular, jnp.nan, jnp.where(removal.stats.counts == 0, -jnp.inf, scores))

    log_p = log_softmax(jax.vmap(one_row)(distances, *sample.memberships()))
    return jnp.where(sample.dominant()[:, None], jnp.nan, log_p)


def _as_grids(blend: Blend, target: Target) -> tuple[Blend, Target]:
    """A grid of this one setting."""
    return Blend(*(a[None] for a in blend)), Target(*(a[None, None] for a in target))


@jit
def _by_fallback(sample: Sample, params: Params, rule: Rule) -> Array:
    _, moments, columns = sample.judged(rule.shared, rule.unbiased)
    borrowed, pooled, target, unit = fallback_shares(moments, columns)
    own = divide(1 - borrowed, moments.by_group(moments.divisors))
    blend = Blend(own, divide(pooled, moments.divisors.sum()))
    grids = _as_grids(blend, Target(1 - borrowed + pooled, 0 * own, target))
    units = divide(unit, moments.scale)
    log_p: Array = by_spectra(sample, rule.class_prior, *grids, units, **rule.spectral(True))[0][
        0, 0
    ]
    return log_p


@jit
def _settings(params: Params, form: LinearShrinkage) -> tuple[Blend, Target]:
    count = 1 if params.shared else params.num_classes
    blend, target = settings_of(form, count, params.counts.dtype)
    # A fallback on top of a regularizer is outside this form, so its rows are left to refits.
    return _as_grids(blend, nan_if((params.fallback > 0).any(), target))
