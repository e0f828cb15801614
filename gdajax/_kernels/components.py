"""Distances and weighted sums between one block of rows and the components that it meets.

Rows are `(#C, d, n)` and means `(C, M, d)`, for C classes of M components, both measured from a
point near each class. An axis of length 1 is common to the classes, or to a class's components.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
from jax import Array, lax

from gdajax._kernels.arithmetic import einsum


def _over_classes(function: Callable[..., Any], *arrays: Array) -> Any:
    """`vmap` with broadcasting. Idle axes would keep the compiler from its fast products."""
    axes = tuple(None if len(array) == 1 else 0 for array in arrays)
    own = [array[0] if len(array) == 1 else array for array in arrays]
    if 0 not in axes:
        return jax.tree.map(lambda result: result[None], function(*own))
    return jax.vmap(function, axes)(*own)


class Metric(NamedTuple):
    """What `component_distances` needs of a model, worked out once for all the blocks."""

    whitening: Array
    """The matrices W `(#C, #M, d, d)`, or their diagonals `(#C, #M, d)`."""
    centres: Array
    """W·μ for matrices, and μ for diagonals."""

    @classmethod
    def of(cls, means: Array, whitening: Array) -> Self:
        diagonal = whitening.ndim == 3
        return cls(whitening, means if diagonal else (whitening * means[:, :, None]).sum(-1))


def _gaps(x: Array, whitening: Array, centres: Array) -> Array:
    if whitening.ndim == 2:
        return (x[None] - centres[..., None]) * whitening[..., None]
    # Fused with what follows, the product runs at half its speed on a CPU.
    whitened: Array = lax.optimization_barrier(
        einsum("ad,dn->an", whitening.reshape(-1, len(x)), x)
    )
    return whitened.reshape(-1, *x.shape) - centres[..., None]


def _distances(x: Array, whitening: Array, centres: Array) -> Array:
    gaps = _gaps(x, whitening, centres)
    return (gaps * gaps).sum(1)


def component_gaps(x: Array, metric: Metric) -> Array:
    """W(x − μ), `(C, M, d, n)`."""
    gaps: Array = _over_classes(_gaps, x, *metric)
    return gaps


def component_distances(x: Array, metric: Metric) -> Array:
    """‖W(x − μ)‖², `(C, M, n)`."""
    distances: Array = _over_classes(_distances, x, *metric)
    return distances


def _products(outer: bool, tied: bool, x: Array, means: Array, weights: Array) -> Any:
    residuals = x[None] - means[..., None]
    weighted = weights[:, None] * residuals
    if not outer:
        return weighted.sum(-1), (weighted * residuals).sum(-1)
    # With the rows themselves on the right, all components go through one product.
    stacked = weighted.reshape(-1, x.shape[1])
    second = einsum("an,jn->aj", weighted.sum(0) if tied else stacked, x)
    return stacked.sum(-1).reshape(means.shape), second.reshape(-1, len(x), len(x))


def component_products(
    x: Array, means: Array, weights: Array, *, outer: bool, shared: bool | str
) -> tuple[Array, Array]:
    """One block's part in `component_sums`, for weights `(C, M, n)`.

    Outer products that share a covariance are pooled at once, at the cost of one of them.
    """
    kernel = functools.partial(_products, outer, bool(shared))
    first, second = _over_classes(kernel, x, means, weights)
    return first, second.sum(0, keepdims=True) if outer and shared is True else second


def component_sums(products: tuple[Array, Array], means: Array, groups: int) -> tuple[Array, Array]:
    """Σ w·r `(K, M, d)` for r = x − μ, and Σ w·r·rᵀ or Σ w·r² for each of `groups` covariances."""
    (first, second), shape = products, (groups, -1, means.shape[-1])
    if second.ndim == 3:
        return first, second.reshape(shape).sum(1)
    excess = einsum("gmi,gmj->gij", first.reshape(shape), means.reshape(shape))
    second = second.reshape(excess.shape) - excess
    return first, 0.5 * (second + second.mT)
