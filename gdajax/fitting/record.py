"""What a fitted model remembers of its sample, so that a test can allow for its errors."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from gdajax._kernels.arithmetic import divide, select
from gdajax.covariance.moments import Moments, standardised_trace
from gdajax.fitting.repair import Shares


class Sample(NamedTuple):
    """The columns of `Params.sample`. All are 0 for parameters that are taken as known.

    A covariance is `bias`·((1 − `target`)·S + `target`·T), for an unbiased estimate S and a
    diagonal matrix T with the same standardised trace.
    """

    rows: Float[Array, "*batch k"]
    """The effective number of rows behind each mean."""
    freedom: Float[Array, "*batch k"]
    """The degrees of freedom that S has from the class's rows, or from all rows if it is shared."""
    pooling: Float[Array, "*batch k"]
    """The weight in S of another class's row, where that of the class's own is 1."""
    bias: Float[Array, "*batch k"]
    target: Float[Array, "*batch k"]
    evenness: Float[Array, "*batch k"]
    """The share of the columns that count in effect, if some variances were raised the more."""

    @classmethod
    def unpack(cls, packed: Float[Array, "*batch k 6"]) -> "Sample":
        return cls(*jnp.unstack(lax.stop_gradient(packed), axis=-1))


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
    if hasattr(rule, "pooling"):
        return replaced._replace(pooling=jnp.full_like(trace, rule.pooling))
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


def guessed_sample(fields: dict[str, Any]) -> Any:
    """`Params.sample` for a model that was saved without it.

    Whole counts are taken to come from a fit with the default options. Others are sums of
    fractional weights, which do not show how many rows there were.
    """
    counts = np.asarray(fields["counts"])
    usable = (counts == np.round(counts)).all(-1, keepdims=True)
    usable &= (counts > 1).any(-1, keepdims=True)
    freedom = np.maximum(counts - 1, 0)
    freedom = freedom.sum(-1, keepdims=True) if fields["shared"] else freedom
    target = np.clip(np.asarray(fields["shrinkage"]), 0, 1)
    columns = np.stack(np.broadcast_arrays(counts, freedom, 0, 1, target, 1), -1)
    return np.where(usable[..., None], columns, 0).astype(counts.dtype)
