"""Each class as a subspace plus noise."""

import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gdajax._base.arrays import AnyArray, on_host
from gdajax._base.checks import fits_in_memory
from gdajax._base.origin import Origin
from gdajax._base.pytree import pytree, static
from gdajax._base.rows import Chunk, Rows
from gdajax._base.sparse import FEW_CELLS
from gdajax._kernels.arithmetic import divide, inverse_sqrt, sqrt
from gdajax._kernels.spectral import eigenpairs, principal_axes
from gdajax.covariance import Covariance
from gdajax.covariance.moments import Moments, standardised_trace
from gdajax.covariance.woodbury import WoodburyCovariance
from gdajax.kinds.base import Kind, Route
from gdajax.kinds.residuals import group_weights, weighted_residuals
from gdajax.kinds.sparse_axes import leading_residuals

USAGE = "LowRank(rank)"
SMALLER_MODELS = f"Use shared=True, covariance='diagonal', or fit with covariance={USAGE}."


@dataclass(frozen=True)
class LowRank(Kind):
    """A value for `covariance=`: each class is a subspace of `rank` dimensions plus noise.

    This is probabilistic PCA for each class, on features divided by their pooled within-class
    standard deviations. A model takes K·rank·d numbers in place of K·d².
    """

    rank: int

    statistics = "full"
    supports = ("train", "p_values", "rescaling")
    compact = True

    def __post_init__(self) -> None:
        if not isinstance(self.rank, numbers.Integral) or self.rank < 1:
            raise ValueError(f"LowRank needs a whole rank of at least 1, not {self.rank!r}.")

    def _check_width(self, width: int) -> None:
        if self.rank >= width:
            raise ValueError(f"{self} needs more than {self.rank} features; use covariance='full'.")

    def constrain(self, moments: Moments) -> Covariance:
        def leading(matrix: Array) -> tuple[Array, Array]:
            values, axes = eigenpairs(matrix)
            return values[: self.rank], axes[: self.rank]

        self._check_width(len(moments.scale))
        standardised = moments.covariance.rescaled(inverse_sqrt(moments.scale)).dense()
        subspaces = _truncated(leading, standardised, moments, self.rank)
        return moments.replace(covariance=subspaces).filled().covariance

    def num_parameters(self, width: Array, count: Array) -> Array:
        # Loadings up to a rotation, and the noise level (Tipping and Bishop 1999).
        rank = jnp.clip(width - 1, 0, self.rank)
        return count * (width * rank - rank * (rank - 1) // 2 + jnp.minimum(width, 1))

    def route(self, rows: Rows, shared: bool) -> Route | None:
        self._check_width(rows.x.shape[1])
        members = _class_members(rows, shared)
        longest = rows.y.size if members is None else members.shape[1]
        too_large = not fits_in_memory(self.stats_size(rows, shared), rows.dtype)
        if rows.is_sparse and rows.x.size > FEW_CELLS and (too_large or longest < rows.x.shape[1]):
            return _SparseSubspaces(leading_residuals(rows, shared, self.rank).astype(rows.dtype))
        if longest < rows.x.shape[1] or (members is not None and too_large):
            return _Subspaces(rows.whole(), members, self.rank)
        return None


@pytree
class _Subspaces:
    """The `Route` that finds the leading axes from the rows, one class at a time."""

    chunk: Chunk
    members: AnyArray | None
    rank: int = static()

    def __call__(self, origin: Origin, moments: Moments) -> Covariance:
        residuals = weighted_residuals(self.chunk, origin, moments)
        scales = inverse_sqrt(moments.scale)[None]

        def leading(weights: Array, values: Array = residuals.values) -> tuple[Array, Array]:
            standardised = sqrt(weights)[:, None] * values * scales
            return principal_axes(standardised, self.rank, precise=False)

        def of_members(rows: Array) -> tuple[Array, Array]:
            return leading(jnp.where(rows < 0, 0, residuals.weights[rows]), residuals.values[rows])

        if self.members is None:
            return _truncated(leading, group_weights(residuals, moments), moments, self.rank)
        return _truncated(of_members, self.members, moments, self.rank)


@pytree
class _SparseSubspaces:
    """The `Route` for sparse rows, whose leading axes the host has found."""

    residuals: AnyArray

    def __call__(self, origin: Origin, moments: Moments) -> Covariance:
        factors = sqrt(divide(*map(moments.by_group, (moments.counts, moments.divisors))))
        rows = factors[:, None, None] * self.residuals * inverse_sqrt(moments.scale)[None, None]
        rank = rows.shape[1]
        return _truncated(lambda own: principal_axes(own, rank, precise=False), rows, moments, rank)


def _class_members(rows: Rows, shared: bool) -> np.ndarray[Any, Any] | None:
    """The row numbers `(K, m)` of each class, padded with −1; None if they cannot be known."""
    if shared or rows.y.ndim == 2 or not on_host(rows.y):
        return None
    with np.errstate(invalid="ignore"):
        labels = np.clip(np.asarray(rows.y).astype(np.int64), 0, rows.num_classes - 1)
    counts = np.bincount(labels, minlength=rows.num_classes)
    order = np.argsort(labels, kind="stable")
    # Rounding the length up lets similar data sets share a compilation.
    places = np.arange(-(-counts.max() // 16) * 16)[None] < counts[:, None]
    members = np.full(places.shape, -1, np.int32)
    members[places] = order
    return members


def _truncated(
    leading: Callable[[Any], tuple[Array, Array]], groups: Any, moments: Moments, rank: int
) -> WoodburyCovariance:
    """Probabilistic PCA (Tipping and Bishop 1999): the other eigenvalues become their mean."""
    values, axes = lax.map(leading, groups)
    trace = standardised_trace(moments.covariance, moments.scale)
    others = jnp.maximum(moments.varying.sum(dtype=trace.dtype) - rank, 0)
    rest = trace - values.sum(-1)
    noise = divide(jnp.where(rest > 64 * jnp.finfo(rest.dtype).eps * trace, rest, 0), others)
    basis = axes * sqrt(moments.scale)[None, None]
    loadings = jnp.maximum(values - noise[:, None], 0)
    return WoodburyCovariance.of(basis, loadings, noise, moments.scale, own_axes=True)
