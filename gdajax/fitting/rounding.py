"""Changes to the parts of a model or of statistics, wherever in the pytree they sit."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import jax
import numpy as np

from gdajax._base.arrays import Names
from gdajax._base.origin import Origin
from gdajax._kernels.cholesky import least_variance
from gdajax.covariance import Support
from gdajax.covariance.diagonal import DiagonalFactor
from gdajax.covariance.full import FullFactor
from gdajax.fitting.stats import Stats
from gdajax.models.gaussian import Digits, Params

T = TypeVar("T")
N = TypeVar("N")

BEYOND_FLOAT32 = "The model holds values beyond the range of float32. Use jax.enable_x64(True)."

# Past this factor, the rounding of float32 would move a whitened row by over 1e-4.
MOST_MAGNIFICATION = 500.0


def map_nodes(kind: type[N], function: Callable[[N], N], tree: T) -> T:
    """The pytree with `function` applied to every node of that type."""
    mapped: T = jax.tree.map(
        lambda node: function(node) if isinstance(node, kind) else node,
        tree,
        is_leaf=lambda node: isinstance(node, kind),
    )
    return mapped


def with_names(tree: T, names: Names) -> T:
    """The same model or statistics, of columns with these names."""
    return map_nodes(Origin, lambda origin: replace(origin, names=names), tree)


def _digits_of(params: Params) -> Digits | None:
    """What rounding takes from a host model, if its scores magnify that."""
    factor, sizes = params.factor, np.abs(params.offsets).max(-2, keepdims=True)
    if isinstance(factor, FullFactor):
        whitening = np.tril(factor.whitening)
        dropped = np.eye(params.num_features) * ~factor.support.kept[..., None, None, :]
        if not np.isfinite(whitening).all():
            return None
        sizes = sizes + np.linalg.norm(np.linalg.inv(whitening + dropped), axis=-1)
        scales, lost = np.abs(whitening).max(-2), whitening - whitening.astype(np.float32)
    elif isinstance(factor, DiagonalFactor):
        scales, lost = factor.inverse_sds, None
    else:
        return None
    if not (scales * sizes > MOST_MAGNIFICATION).any():
        return None
    return Digits(params.offsets - params.offsets.astype(np.float32), lost)


def to_float32(tree: T) -> T:
    """A float64 model or `Stats` as float32 NumPy arrays. Origins and counts keep their digits.

    Raises:
        ValueError: if a value is outside the range of float32.
    """
    own: Any = jax.tree.map(np.asarray, tree)
    rounding = 4 * np.finfo(np.float32).eps * np.abs(own.origin.high)

    def in_two_parts(total: Any) -> tuple[Any, Any]:
        high = total.astype(np.float32)
        return high, total - high

    def origin(old: Origin) -> Origin:
        return Origin(*in_two_parts(old.high + old.low), old.names)

    def stats(old: Stats) -> Stats:
        variances = old.covariance.entries
        if old.covariance.correlated:
            variances = variances.diagonal(0, -2, -1)
        if ((variances > 0) & (variances < least_variance(np.float32))).any():
            raise ValueError(BEYOND_FLOAT32)
        return replace(old, count_parts=np.stack(in_two_parts(old.counts), -2))  # type: ignore[arg-type]

    def support(old: Support) -> Support:
        # Rows will be rounded to float32 too, and must not seem to leave the subspace for that.
        extra = rounding
        if old.combinations is not None:
            order = np.argsort(~old.kept, -1, kind="stable")[..., : old.combinations.shape[-2]]
            sources = np.take_along_axis(rounding, order, -1)[..., None]
            extra = rounding + (sources * np.abs(old.combinations)).sum(-2)
        return replace(old, tolerance=old.tolerance + np.where(old.tolerance < 0, 0, extra))

    def params(old: Params) -> Params:
        return replace(old, digits=_digits_of(old))

    def narrow(leaf: Any) -> Any:
        narrowed = leaf.astype(np.float32)
        if (np.isinf(narrowed) & np.isfinite(leaf)).any():
            raise ValueError(BEYOND_FLOAT32)
        return narrowed

    with np.errstate(over="ignore", invalid="ignore"):
        own = map_nodes(Support, support, map_nodes(Stats, stats, map_nodes(Origin, origin, own)))
        narrowed: T = jax.tree.map(narrow, map_nodes(Params, params, own))
    return narrowed
