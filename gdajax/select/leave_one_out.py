"""Exact leave-one-out posteriors, for little more than the cost of one fit."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from gdajax._arrays import AnyArray, Data, as_array, check_flag, on_host
from gdajax._evaluation import evaluate
from gdajax._kernels.arithmetic import divide, log
from gdajax._kernels.control import branch
from gdajax._kernels.distances import Scorer
from gdajax._kernels.softmax import log_softmax
from gdajax._limits import check_memory
from gdajax._pytree import is_traced, pytree
from gdajax._repair import fallback_shares
from gdajax._rows import Rows
from gdajax._subspaces import wide_covariance
from gdajax.covariance import Kind, LowRank
from gdajax.fitting import fit
from gdajax.model import check_class_prior
from gdajax.moments import Moments
from gdajax.params import Params
from gdajax.regularizers import OAS, Friedman, LedoitWolf, Regularizer, Ridge, as_pytree
from gdajax.select._downdates import (
    LEAST_REMAINDER,
    Removal,
    Rule,
    Sample,
    refit_missing,
)
from gdajax.select._independent import loo_independent
from gdajax.select._spectral import Blend, Target, by_spectra
from gdajax.stats import by_group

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
    rows = Rows.of(x, y, weights, num_classes)
    sample, flags = (
        Sample.of(rows),
        (check_flag(shared, "shared"), check_flag(unbiased, "unbiased")),
    )
    rule = Rule(None, as_pytree(regularizer), covariance, *flags)
    params = rule.fit(x, y, weights, rows.num_classes, class_prior)
    if type(regularizer) in (OAS, LedoitWolf):
        rule = replace(rule, regularizer=_HeldShrinkage(params.shrinkage))
    elif getattr(regularizer, "needs_rows", False):
        raise ValueError(
            f"{regularizer} needs the rows, not their statistics. Use kfold_log_posterior."
        )
    rule = replace(rule, class_prior=params.class_prior)

    if not rule.correlated:
        return loo_independent(sample, rule)
    if isinstance(covariance, LowRank):
        log_p = _nothing(sample, params)
    elif regularizer is not None:
        log_p = _by_regularizer(sample, params, rule)
    else:
        log_p = _unregularised(x, sample, params, rule)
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
        log_p: Array = _by_fallback(sample, rule) if np.any(params.fallback) else exact()
        return log_p
    plain, shrunk = exact(), (params.fallback > 0).any()
    return branch(
        shrunk, lambda: jnp.where(shrunk, _by_fallback(sample, rule), plain), lambda: plain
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


def _one_setting(
    sample: Sample, rule: Rule, blend: Blend, target: Target, standardize: bool
) -> Array:
    groups = 1 if rule.shared else sample.num_classes
    grids = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (1, groups)), (blend, target))
    options = {"standardize": standardize, "shared": rule.shared, "unbiased": rule.unbiased}
    log_p: Array = by_spectra(sample, rule.class_prior, *grids, **options)[0, 0]
    return log_p


@jax.jit
def _by_fallback(sample: Sample, rule: Rule) -> Array:
    wide = sample.is_wide()
    stats = sample.stats("diagonal" if wide else "full", rule.shared)
    moments = Moments.of(stats, unbiased=rule.unbiased)
    if wide:
        moments = moments.replace(covariance=wide_covariance(sample.chunk(), stats.origin, moments))
    borrowed, pooled, target, _ = fallback_shares(moments)
    own = divide(1 - borrowed, moments.by_group(moments.divisors))
    blend = Blend(own, divide(pooled, moments.divisors.sum()))
    return _one_setting(sample, rule, blend, Target(1 - borrowed + pooled, 0 * own, target), True)


@jax.jit
def _by_regularizer(sample: Sample, params: Params, rule: Rule) -> Array:
    chosen: Any = rule.regularizer
    amount = params.shrinkage[: 1 if rule.shared else None]
    zero, one = jnp.zeros_like(amount), jnp.ones_like(amount)
    blend, target, standardize = Blend(one, zero), Target(1 - amount, amount, zero), True
    if type(chosen) is Friedman:
        pooling = jnp.asarray(chosen.pooling)
        blend, standardize = Blend(1 - pooling, pooling), chosen.standardize
    elif type(chosen) is Ridge:
        target = Target(one, zero, amount)
    elif type(chosen) is not _HeldShrinkage:
        return _nothing(sample, params)
    log_p = _one_setting(sample, rule, blend, target, standardize)
    # A fallback on top of a regularizer is outside this form.
    return jnp.where((params.fallback > 0).any(), jnp.nan, log_p)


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
    log_p, scored = _friedman_grid(Sample.of(rows), prior, *grids, *flags)
    if not is_traced(scored) and not scored:
        raise_for_bad_input(x, y, weights, classes, class_prior)
    return log_p  # type: ignore[no-any-return]


def raise_for_bad_input(x: Data, y: Data, weights: Data, num_classes: int, prior: Data) -> None:
    """Raise what `fit` would for these values, if anything."""
    options = {"num_classes": num_classes, "class_prior": prior, "weights": weights}
    fit(x, y, covariance="diagonal", shared=True, regularizer=Ridge(1.0), **options)


@jax.jit(static_argnums=(4, 5))
def _friedman_grid(
    sample: Sample,
    class_prior: Array | None,
    pooling: Array,
    shrinkage: Array,
    standardize: bool,
    unbiased: bool,
) -> tuple[Array, Array]:
    pooling, shrinkage = (
        jnp.where((grid >= 0) & (grid <= 1), grid, jnp.nan)[:, None]
        for grid in (pooling, shrinkage)
    )
    grids = Blend(1 - pooling, pooling), Target(1 - shrinkage, shrinkage, 0 * shrinkage)
    options = {"standardize": standardize, "shared": False, "unbiased": unbiased}
    log_p = by_spectra(sample, class_prior, *grids, **options)
    return log_p, ~jnp.isnan(log_p).all()
