"""How precise a fit is, after what a regularizer and the fallback have done to it."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from gdajax._kernels.arithmetic import divide, select
from gdajax.covariance.moments import Moments, standardised_trace
from gdajax.fitting.regularizers import Friedman, LinearShrinkage, TowardPooled
from gdajax.fitting.repair import Shares
from gdajax.models.sample import Sample


class _Changes(NamedTuple):
    """What has been done to each covariance."""

    pooling: Array
    trace: Array
    target: Array
    evenness: Array


def sample_behind(
    textbook: Moments, regularized: Moments, regularizer: object, fallback: Shares | None = None
) -> Float[Array, "k 6"]:
    """`Params.sample`, given what `regularizer` made of the textbook estimate, and any fallback."""
    moved = regularized.offsets is not textbook.offsets and regularizer is not None
    textbook, regularized = lax.stop_gradient((textbook, regularized))
    rows, unit = textbook.rows, textbook.row_weight.max()
    # Satterthwaite's rule, for classes whose rows differ in weight.
    weights, own = divide(textbook.row_weight, unit), jnp.maximum(rows - 1, 0)
    sums, squares = (textbook.by_group(own * weights**power) for power in (1, 2))
    freedom = sums * divide(sums, squares)

    before = standardised_trace(textbook.covariance, textbook.scale)
    changes = _Changes(0 * sums, before, 0 * sums, jnp.ones_like(sums))
    if regularizer is not None:
        changes = _by_regularizer(changes, textbook, regularized, regularizer)
    if fallback is not None:
        changes = _by_fallback(changes, regularized, lax.stop_gradient(fallback))
    bias = divide(sums * unit, textbook.by_group(textbook.divisors))
    bias = jnp.where((before > 0) & (sums > 0), bias * divide(changes.trace, before), 1)
    if moved:
        bias = divide(bias, _by_moved_means(textbook, regularized))
    columns = Sample(rows, freedom, changes.pooling, bias, changes.target, changes.evenness)
    return lax.stop_gradient(jnp.stack(jnp.broadcast_arrays(*columns), -1))


def _by_regularizer(plain: _Changes, textbook: Moments, moments: Moments, rule: object) -> _Changes:
    trace = standardised_trace(moments.covariance, moments.scale)
    replaced = plain._replace(trace=trace, target=jnp.clip(moments.shrinkage, 0, 1))
    form = rule.leave_one_out(None) if isinstance(rule, Friedman) else rule
    if isinstance(rule, TowardPooled):
        share = jnp.asarray(rule.share, trace.dtype)
        borrowed = share * (1 - rule.shrinkage) * textbook.divisor_shares()
        return replaced._replace(pooling=divide(borrowed, 1 - share + borrowed))
    if isinstance(form, LinearShrinkage):
        pooling = form.settings(len(trace), trace.dtype)[0]
        plain, replaced = plain._replace(pooling=pooling), replaced._replace(pooling=pooling)
        if form.ridge is None:
            return replaced
    # A rule either replaces a share of the covariance, or adds to it, perhaps unevenly.
    shares = divide(textbook.covariance.variances(), moments.covariance.variances())
    width = moments.varying.sum(dtype=trace.dtype)
    share, square = divide(shares.sum(-1), width), divide((shares**2).sum(-1), width)
    evenness = jnp.where(square > 0, divide(share**2, square), 1)
    added = _Changes(plain.pooling, divide(plain.trace, share), 1 - share, evenness)
    return select(trace > 1.001 * plain.trace, added, replaced)


def _by_moved_means(textbook: Moments, moments: Moments) -> Float[Array, " k"]:
    """The factor by which a move of the means changes the distances of new rows.

    This is Stein's estimate, for a mean that either shifts or becomes that of all the classes.
    """
    moves, errors = moments.offsets - textbook.offsets, divide(1, textbook.rows)[:, None]
    common = (moves != 0) & (moments.offsets == moments.offsets[:1]).all(0, keepdims=True)
    saved = jnp.where(common, 2 * (errors - divide(1, textbook.rows.sum())), 0)
    variances, fitted = textbook.covariance.variances(), moments.covariance.variances()
    change = divide(moves**2 - saved * variances, fitted).sum(-1)
    return 1 + divide(change, divide((1 + errors) * variances, fitted).sum(-1))


def _by_fallback(old: _Changes, moments: Moments, shares: Shares) -> _Changes:
    borrowed, pooled, target, unit = shares
    divisors, total = moments.by_group(moments.divisors), moments.divisors.sum()
    own = divide(1 - borrowed, divisors + old.pooling * (total - divisors))
    pooling = divide(own * old.pooling + divide(pooled, total), own + divide(pooled, total))

    def mixed(traces: Array) -> Array:
        return (1 - borrowed) * traces + pooled * (moments.divisor_shares() * traces).sum()

    added = target * divide(unit, moments.scale).sum()
    trace = mixed(old.trace) + added
    target = divide(mixed(old.target * old.trace) + added, trace)
    return _Changes(pooling, trace, target, old.evenness)
