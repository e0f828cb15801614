"""Float32 models of data that needs more digits: they are fitted, and score, in float64."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from gdajax._base.arrays import AnyArray, on_host
from gdajax._base.origin import loses_digits
from gdajax._base.pytree import is_traced
from gdajax._base.rows import NeedsDouble, Rows
from gdajax._kernels.platforms import has_float64
from gdajax.fitting.rounding import map_nodes, to_float32
from gdajax.models.base import Model
from gdajax.models.gaussian import Params

T = TypeVar("T")
M = TypeVar("M", bound=Model)


def _has_more_digits(x: AnyArray) -> bool:
    return isinstance(x, np.ndarray) and loses_digits(x, np.dtype(np.float32)) and has_float64()


def in_float32(result: T) -> T:
    """Float64 results as float32 arrays on the device. Models keep the digits that they need."""

    def narrow(node: Any) -> Any:
        if isinstance(node, Model):
            return jax.tree.map(jnp.asarray, to_float32(node))
        if isinstance(node, jax.Array) and node.dtype.itemsize == 8:
            return jnp.asarray(np.asarray(node).astype(f"{node.dtype.kind}4"))
        return node

    narrowed: T = jax.tree.map(narrow, result, is_leaf=lambda node: isinstance(node, Model))
    return narrowed


def with_enough_digits(fit: Callable[[Rows], T], rows: Rows) -> T:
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


@jax.jit
def _anything() -> int:
    return 0


def scores_in_double(model: Model, rows: AnyArray, *others: Any) -> bool:
    """Whether these rows should, and can, meet all the digits of a model that JAX would round."""
    if model.origin.high.dtype == np.float64:
        gains = jax.dtypes.canonicalize_dtype(np.float64) != np.float64 and on_host(rows)
    else:
        nodes = jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, Params))
        gains = any(getattr(node, "digits", None) for node in nodes) and _has_more_digits(rows)
    # Inside jit, even a call on concrete values gives a traced result.
    return bool(gains) and not is_traced(model, others, _anything())


def in_float64(model: M) -> M:
    """The model as float64 NumPy arrays, with any extra digits put back."""

    def whole(params: Params) -> Params:
        return params if params.digits is None else params.digits.added_to(params)

    widened: M = jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), model)
    return map_nodes(Params, whole, widened)
