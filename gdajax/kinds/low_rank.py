"""Low-rank covariances for a fit: the residuals of wide data, and each class's leading axes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gdajax._base.arrays import on_host
from gdajax._base.origin import Origin
from gdajax._base.rows import Chunk, Rows
from gdajax._kernels.arithmetic import divide, inverse_sqrt, sqrt
from gdajax._kernels.by_class import indicators
from gdajax._kernels.spectral import eigenpairs, principal_axes
from gdajax.covariance.moments import Moments, standardised_trace
from gdajax.covariance.woodbury import LowRankCovariance

# Narrower data gains nothing from the low-rank form.
LEAST_WIDE = 128


class Residuals(NamedTuple):
    """Rows less their class means, their classes and their weights. Deleted rows are zero."""

    values: Array
    labels: Array
    weights: Array


def residuals_of(
    x: Array, labels: Array | None, weights: Array | None, offsets: Array
) -> Residuals:
    """The residuals of centred rows. With responsibilities, a row appears once for each class."""
    if labels is None:
        assert weights is not None
        labels = jnp.tile(jnp.arange(len(offsets), dtype=jnp.int32), len(x))
        x, weights = jnp.repeat(x, len(offsets), 0), weights.ravel()
    weights = jnp.ones_like(x[:, 0]) if weights is None else weights
    return Residuals(jnp.where(weights[:, None] != 0, x - offsets[labels], 0), labels, weights)


def residual_count(rows: Rows) -> int:
    """The number of residuals that the rows have."""
    return rows.y.size


def is_wide(rows: Rows) -> bool:
    """Whether full covariances are better held as the residuals themselves."""
    width = rows.x.shape[1]
    return width > LEAST_WIDE and width >= 2 * residual_count(rows)


def class_members(rows: Rows, shared: bool) -> np.ndarray[Any, Any] | None:
    """The row numbers `(K, m)` of each class, padded with −1; None if they cannot be known."""
    if shared or rows.y.ndim == 2 or not on_host(rows.y):
        return None
    with np.errstate(invalid="ignore"):
        labels = np.clip(np.asarray(rows.y).astype(np.int64), 0, rows.num_classes - 1)
    counts, order = (
        np.bincount(labels, minlength=rows.num_classes),
        np.argsort(labels, kind="stable"),
    )
    # Rounding the length up lets similar data sets share a compilation.
    places = np.arange(-(-counts.max() // 16) * 16)[None] < counts[:, None]
    members = np.full(places.shape, -1, np.int32)
    members[places] = order
    return members


def _chunk_residuals(chunk: Chunk, origin: Origin, moments: Moments) -> Residuals:
    labels, weights, _ = chunk.memberships()
    residuals = residuals_of(chunk.features(origin), labels, weights, moments.offsets)
    # Rounding must not give a variance to a column that has none.
    spread = moments.covariance.variances()[0 if moments.shared else residuals.labels]
    flat = jnp.broadcast_to(spread == 0, residuals.values.shape)
    noise = lax.stop_gradient(jnp.where(flat, residuals.values, 0))
    divisors = moments.by_group(moments.divisors)[0 if moments.shared else residuals.labels]
    return Residuals(
        residuals.values - noise, residuals.labels, divide(residuals.weights, divisors)
    )


def _loadings(residuals: Residuals, moments: Moments) -> Array:
    """Each residual's weight in each covariance, `(G, n)`."""
    if moments.shared:
        return residuals.weights[None]
    return jnp.where(indicators(residuals.labels, len(moments.counts)), residuals.weights[None], 0)


def wide_covariance(chunk: Chunk, origin: Origin, moments: Moments) -> LowRankCovariance:
    """The full covariances, held as residuals. `moments` are the diagonal ones of the same rows."""
    residuals = _chunk_residuals(chunk, origin, moments)
    none = jnp.zeros_like(moments.shrinkage)
    loadings = _loadings(residuals, moments)
    return LowRankCovariance.of(
        residuals.values[None], loadings, none, moments.scale, own_axes=False
    )


def _truncated(
    leading: Callable[[Any], tuple[Array, Array]], groups: Any, moments: Moments, rank: int
) -> LowRankCovariance:
    """Probabilistic PCA (Tipping and Bishop 1999): the other eigenvalues become their mean."""
    values, axes = lax.map(leading, groups)
    trace = standardised_trace(moments.covariance, moments.scale)
    others = jnp.maximum(moments.varying.sum(dtype=trace.dtype) - rank, 0)
    rest = trace - values.sum(-1)
    noise = divide(jnp.where(rest > 64 * jnp.finfo(rest.dtype).eps * trace, rest, 0), others)
    basis = axes * sqrt(moments.scale)[None, None]
    loadings = jnp.maximum(values - noise[:, None], 0)
    return LowRankCovariance.of(basis, loadings, noise, moments.scale, own_axes=True)


def subspaces_from_matrices(moments: Moments, rank: int) -> LowRankCovariance:
    """Each class's leading axes, from full covariances."""

    def leading(matrix: Array) -> tuple[Array, Array]:
        values, axes = eigenpairs(matrix)
        return values[:rank], axes[:rank]

    standardised = moments.covariance.rescaled(inverse_sqrt(moments.scale)).dense()
    return _truncated(leading, standardised, moments, rank)


def subspaces_from_rows(
    chunk: Chunk, members: Array | None, origin: Origin, moments: Moments, rank: int
) -> LowRankCovariance:
    """Each class's leading axes, one class at a time. `moments` are the diagonal ones."""
    residuals, scales = _chunk_residuals(chunk, origin, moments), inverse_sqrt(moments.scale)[None]

    def leading(values: Array, weights: Array) -> tuple[Array, Array]:
        return principal_axes(sqrt(weights)[:, None] * values * scales, rank, precise=False)

    def of_members(own: Array) -> tuple[Array, Array]:
        return leading(residuals.values[own], jnp.where(own < 0, 0, residuals.weights[own]))

    if members is not None:
        return _truncated(of_members, members, moments, rank)
    loadings = _loadings(residuals, moments)
    return _truncated(lambda weights: leading(residuals.values, weights), loadings, moments, rank)
