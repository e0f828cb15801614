"""Exact leave-one-out posteriors, for little more than the cost of one fit."""

import functools
import warnings
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from gdajax._base.arrays import AnyArray, Data, as_array, check_flag, on_host
from gdajax._base.checks import check_memory
from gdajax._base.pytree import is_traced, jit, pytree
from gdajax._base.rows import Rows
from gdajax._kernels.arithmetic import divide, log, poison
from gdajax._kernels.control import branch
from gdajax._kernels.distances import Scorer
from gdajax._kernels.softmax import log_softmax
from gdajax.covariance import Kind, LowRank
from gdajax.covariance.moments import Moments
from gdajax.fitting.diagnosis import FewRowsWarning
from gdajax.fitting.fit import fit, fit_rows
from gdajax.fitting.precision import with_enough_digits
from gdajax.fitting.regularizers import OAS, Friedman, LedoitWolf, Regularizer, Ridge, as_pytree
from gdajax.fitting.repair import fallback_shares
from gdajax.fitting.stats import by_group
from gdajax.models.base import check_class_prior
from gdajax.models.gaussian import Params
from gdajax.scoring.evaluation import evaluate
from gdajax.select._downdates import LEAST_REMAINDER, Removal, Rule, Sample, refit_missing
from gdajax.select._independent import loo_independent
from gdajax.select._spectral import Blend, Target, by_spectra, by_whitened_spectra

POOLING = (0.0, 0.125, 0.354, 0.65, 1.0)
SHRINKAGE = (0.0, 0.25, 0.5, 0.75, 1.0)


@pytree
class _HeldShrinkage:
    """What `OAS` and `LedoitWolf` do, at an intensity that is already chosen."""

    shares: Float[Array, " k"]

    def __call__(self, moments: Moments) -> Moments:
        return moments.shrink(self.shares[: len(moments.shrinkage)])


def loo_log_posterior(
    x: Data,
    y: Data,
    *,
    num_classes: int | None = None,
    covariance: Kind = "full",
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

    `LowRank`, and a full covariance with any other regularizer than `Friedman`, `Ridge`, `OAS` or
    `LedoitWolf`, cost a factorisation for each row.

    Example:
        >>> x, y = [[-2.0], [0.0], [0.5], [0.0], [2.0], [3.0]], [0, 0, 0, 1, 1, 1]
        >>> loo_log_posterior(x, y, shared=True).argmax(-1).tolist()
        [0, 0, 1, 0, 1, 1]
    """
    flags = check_flag(shared, "shared"), check_flag(unbiased, "unbiased")
    rule = Rule(None, as_pytree(regularizer, covariance), covariance, *flags)
    scores = functools.partial(_leave_each_out, rule, regularizer, class_prior)
    return with_enough_digits(scores, Rows.of(x, y, weights, num_classes))


def _leave_each_out(
    rule: Rule, regularizer: Regularizer | None, class_prior: Data | None, rows: Rows
) -> Array:
    sample = Sample.of(rows)
    with warnings.catch_warnings(action="ignore", category=FewRowsWarning):
        params = fit_rows(rows, rule.kind, rule.shared, class_prior, regularizer, rule.unbiased)
    if type(regularizer) in (OAS, LedoitWolf):
        rule = replace(rule, regularizer=_HeldShrinkage(params.shrinkage))
    elif getattr(regularizer, "needs_rows", False):
        raise ValueError(
            f"{regularizer} needs the rows, not their statistics. Use kfold_log_posterior."
        )
    rule = replace(rule, class_prior=params.class_prior)

    if not rule.correlated:
        return loo_independent(sample, rule)
    if isinstance(rule.kind, LowRank):
        log_p = _nothing(sample, params)
    elif regularizer is not None:
        log_p = _by_regularizer(sample, params, rule)
    else:
        log_p = _unregularised(rows.x, sample, params, rule)
    return refit_missing(log_p, sample, rule, _is_usable(params))


@jax.jit
def _is_usable(params: Params) -> Array:
    return jnp.isfinite(params.class_prior).all()


def _nothing(sample: Sample, params: Params) -> Array:
    return jnp.full((len(sample.x), sample.num_classes), jnp.nan, params.offsets.dtype)


def _unregularised(x: Data, sample: Sample, params: Params, rule: Rule) -> Array:
    def exact() -> Array:
        # Only the type of x matters from here on, so its values need not travel again.
        labelled = replace(sample, x=params.offsets[:0])
        log_p: Array = _by_distances(
            evaluate(_distances, params, x), labelled, params, rule.unbiased
        )
        return log_p

    if not is_traced(params.fallback):
        log_p: Array = _by_fallback(sample, params, rule) if np.any(params.fallback) else exact()
        return log_p
    plain, shrunk = exact(), (params.fallback > 0).any()
    return branch(
        shrunk, lambda: jnp.where(shrunk, _by_fallback(sample, params, rule), plain), lambda: plain
    )


def _distances(params: Params, _: None) -> Scorer:
    return params.distances()


@jax.jit(static_argnums=3)
def _by_distances(distances: Array, sample: Sample, params: Params, unbiased: bool) -> Array:
    """Sherman and Morrison's formula, on the distances under the fit to all rows."""
    sizes, log_dets, width = sample.sizes(), params.factor.log_det(), params.factor.support.size
    before = by_group(Moments.of(sizes, unbiased=unbiased).divisors, params.shared)
    between = params.distances()(params.offsets) if params.shared else None

    def one_row(squares: Array, label: Array, weight: Array) -> Array:
        removal, group = Removal.of(sizes, label, weight), 0 if params.shared else label
        ratio = divide(by_group(removal.divisors(unbiased), params.shared)[group], before[group])
        loss, own = divide(removal.loss, before[group]), squares[label]
        remainder = 1 - loss * own
        singular = (remainder < LEAST_REMAINDER) | (ratio == 0)
        remainder, ratio = jnp.where(singular, 1, remainder), jnp.where(singular, 1, ratio)
        stretched = removal.stretch**2 * own / remainder
        if between is None:
            change = jnp.log(remainder) - width * jnp.log(ratio)
            terms = jnp.where(removal.own, ratio * stretched + change, squares)
            terms += log_dets - jax.lax.stop_gradient(log_dets.min())
        else:
            crossed = 0.5 * (squares + own - between[label])
            others = squares + loss * crossed**2 / remainder
            terms = ratio * jnp.where(removal.own, stretched, others)
        scores = log(params.class_prior) - 0.5 * terms
        return jnp.where(singular, jnp.nan, jnp.where(removal.stats.counts == 0, -jnp.inf, scores))

    log_p = log_softmax(jax.vmap(one_row)(distances, *sample.memberships()))
    return jnp.where(sample.dominant()[:, None], jnp.nan, log_p)


def _as_grids(rule: Rule, params: Params, blend: Blend, target: Target) -> tuple[Blend, Target]:
    shape = 1, 1 if rule.shared else params.num_classes
    grids: tuple[Blend, Target] = jax.tree.map(
        lambda leaf: jnp.broadcast_to(leaf, shape), (blend, target)
    )
    return grids


@jax.jit
def _by_fallback(sample: Sample, params: Params, rule: Rule) -> Array:
    _, moments, columns = sample.judged(rule.shared, rule.unbiased)
    borrowed, pooled, target, unit = fallback_shares(moments, columns)
    own = divide(1 - borrowed, moments.by_group(moments.divisors))
    blend = Blend(own, divide(pooled, moments.divisors.sum()))
    grids = _as_grids(rule, params, blend, Target(1 - borrowed + pooled, 0 * own, target))
    options = {"standardize": True, "shared": rule.shared, "unbiased": rule.unbiased}
    units = divide(unit, moments.scale)
    log_p: Array = by_spectra(sample, rule.class_prior, *grids, units, **options)[0][0, 0]
    return log_p


@jit
def _setting(params: Params, rule: Rule) -> tuple[Blend, Target]:
    chosen: Any = rule.regularizer
    # A fallback on top of a regularizer is outside this form.
    amount = poison((params.fallback > 0).any(), params.shrinkage[: 1 if rule.shared else None])
    zero, one = jnp.zeros_like(amount), jnp.ones_like(amount)
    blend, target = Blend(one, zero), Target(1 - amount, amount, zero)
    if type(chosen) is Friedman:
        pooling = jnp.asarray(chosen.pooling)
        blend = Blend(1 - pooling, pooling)
    elif type(chosen) is Ridge:
        target = Target(one, zero, amount)
    return _as_grids(rule, params, blend, target)


def _by_regularizer(sample: Sample, params: Params, rule: Rule) -> Array:
    if type(rule.regularizer) not in (Friedman, Ridge, _HeldShrinkage):
        return _nothing(sample, params)
    options = {"shared": rule.shared, "unbiased": rule.unbiased}
    options["standardize"] = getattr(rule.regularizer, "standardize", True)
    blend, target = _setting(params, rule)
    return by_whitened_spectra(sample, rule.class_prior, blend, target, **options)[0, 0]


def check_grid(values: Data, name: str, most: float) -> AnyArray:
    """Settings to try, as a flat array, with their range checked if they can be read."""
    grid = as_array(values, name)
    if grid.ndim > 1 or grid.size == 0:
        raise ValueError(f"{name} must be one or more numbers in a flat list, not {grid.shape}.")
    if on_host(grid) and not np.all((np.asarray(grid) >= 0) & (np.asarray(grid) <= most)):
        raise ValueError(
            f"Every value of {name} must lie between 0 and {most:.3g}, unlike {values}."
        )
    return grid.reshape(-1)


def loo_friedman_grid(
    x: Data,
    y: Data,
    *,
    pooling: Data = POOLING,
    shrinkage: Data = SHRINKAGE,
    standardize: bool = True,
    num_classes: int | None = None,
    class_prior: Data | None = None,
    weights: Data | None = None,
    unbiased: bool = True,
) -> Float[Array, "pooling shrinkage n k"]:
    """`loo_log_posterior` for `Friedman(λ, γ)` at every pair of a `pooling` and a `shrinkage`.

    It takes one eigendecomposition for each λ and class. The default grid is the paper's. A row
    gets NaN wherever a covariance without it is singular, as at γ = 0 with too few rows.

    Example:
        >>> x, y = [[-2.0], [0.0], [0.5], [0.0], [2.0], [3.0]], [0, 0, 0, 1, 1, 1]
        >>> loo_friedman_grid(x, y, pooling=[0, 0.5, 1], shrinkage=[0, 1]).shape
        (3, 2, 6, 2)
    """
    rows = Rows.of(x, y, weights, num_classes)
    grids = check_grid(pooling, "pooling", 1), check_grid(shrinkage, "shrinkage", 1)
    (num_rows, width), classes = rows.x.shape, rows.num_classes
    side, points = min(num_rows, width), len(grids[0]) * len(grids[1])
    check_memory(
        f"A grid of {points} settings for {num_rows:,} rows of {width:,} features",
        classes * (points * num_rows // 2 + side * (side + classes)),
        rows.dtype,
        "Use a smaller grid, or kfold_log_posterior.",
    )
    flags = check_flag(standardize, "standardize"), check_flag(unbiased, "unbiased")
    prior = check_class_prior(class_prior, classes)
    options = {"standardize": flags[0], "shared": False, "unbiased": flags[1]}
    blends, targets = _friedman_grids(*grids)
    log_p = by_whitened_spectra(Sample.of(rows), prior, blends, targets, **options)
    if not is_traced(log_p) and np.isnan(np.asarray(log_p)[..., 0]).all():
        raise_for_bad_input(x, y, weights, classes, class_prior)
    return log_p


def raise_for_bad_input(x: Data, y: Data, weights: Data, num_classes: int, prior: Data) -> None:
    """Raise what `fit` would for these values, if anything."""
    options = {"num_classes": num_classes, "class_prior": prior, "weights": weights}
    fit(x, y, covariance="diagonal", shared=True, regularizer=Ridge(1.0), **options)


@jit
def _friedman_grids(pooling: Any, shrinkage: Any) -> tuple[Blend, Target]:
    pooling, shrinkage = (
        jnp.where((grid >= 0) & (grid <= 1), grid, jnp.nan)[:, None]
        for grid in (pooling, shrinkage)
    )
    return Blend(1 - pooling, pooling), Target(1 - shrinkage, shrinkage, 0 * shrinkage)
