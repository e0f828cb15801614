"""Between float32 and float64: data that needs more digits is fitted, and scored, in the latter."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from gdajax._base.arrays import AnyArray, on_host
from gdajax._base.origin import Origin, loses_digits
from gdajax._base.programs import is_traced, jit
from gdajax._base.pytree import map_nodes
from gdajax._base.rows import NeedsDouble, Rows
from gdajax._base.sparse import Sparse
from gdajax._kernels.cholesky import least_variance
from gdajax._kernels.platforms import has_float64
from gdajax.covariance import DiagonalFactor, FullFactor, Support
from gdajax.fitting.stats import Stats
from gdajax.models import Linear, Model
from gdajax.models.gaussian import Digits, Params
from gdajax.models.linear import keeping_digits

BEYOND_FLOAT32 = "The model holds values beyond the range of float32. Use jax.enable_x64(True)."
# Past this factor, the rounding of float32 would move a whitened row by over 1e-4.
MOST_MAGNIFICATION = 500.0


def _has_more_digits(x: AnyArray) -> bool:
    return (
        isinstance(x, np.ndarray | Sparse)
        and loses_digits(x, np.dtype(np.float32))
        and has_float64()
    )


def in_float32[T](result: T) -> T:
    """Float64 results as float32 arrays on the device. Models keep the digits that they need."""

    def narrow(node: Any) -> Any:
        if isinstance(node, Model):
            return jax.device_put(to_float32(node))
        if isinstance(node, jax.Array) and node.dtype.itemsize == 8:
            return jax.device_put(np.asarray(node).astype(f"{node.dtype.kind}4"))
        return node

    narrowed: T = jax.tree.map(narrow, result, is_leaf=lambda node: isinstance(node, Model))
    return narrowed


def with_enough_digits[T](fit: Callable[[Rows], T], rows: Rows) -> T:
    """`fit(rows)`, done again in float64 if it meets host rows that float32 cannot resolve."""
    concrete = all(on_host(array) for array in (rows.y, rows.weights) if array is not None)
    if rows.dtype != np.float32 or not concrete or not _has_more_digits(rows.x):
        return fit(rows)
    try:
        return fit(replace(rows, may_retry=True))
    except NeedsDouble:
        pass
    with jax.enable_x64(True):
        return in_float32(fit(replace(rows, x=rows.x.astype(np.float64, copy=False))))


@jit
def _anything() -> int:
    return 0


def scores_in_double(model: Model, rows: AnyArray, *others: Any) -> bool:
    """Whether these rows should, and can, meet all the digits of a model that JAX would round."""
    if model.origin.high.dtype == np.float64:
        gains = jax.dtypes.canonicalize_dtype(np.float64) != np.float64 and on_host(rows)
    else:
        nodes = jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, Params | Linear))
        kept = any(getattr(node, "digits", None) is not None for node in nodes)
        gains = kept and _has_more_digits(rows)
    # Inside jit, even a call on concrete values gives a traced result.
    return bool(gains) and not is_traced(model, others, _anything())


def in_float64[M: Model](model: M) -> M:
    """The model as float64 NumPy arrays, with any extra digits put back."""

    def whole(params: Params) -> Params:
        return params if params.digits is None else params.digits.added_to(params)

    widened: M = jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), model)
    return map_nodes(Linear, Linear.with_digits, map_nodes(Params, whole, widened))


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


def to_float32[T](tree: T) -> T:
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
        narrowed: T = jax.tree.map(
            narrow, map_nodes(Linear, keeping_digits, map_nodes(Params, params, own))
        )
    return narrowed
