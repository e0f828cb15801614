"""The way from a user's query rows, of any shape, type and place, to a function of a model."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gdajax._base.arrays import (
    COPIED_BYTES,
    AnyArray,
    Data,
    as_array,
    borrow,
    column_names,
    float_type,
    hand_over,
    is_read_late,
    on_host,
)
from gdajax._base.origin import loses_digits
from gdajax._base.pytree import is_traced
from gdajax._kernels.control import branch
from gdajax._kernels.devices import row_layout
from gdajax._kernels.distances import Polynomial
from gdajax._kernels.loops import in_aligned_parts, is_one_chunk, map_rows, suits_one_product
from gdajax._kernels.platforms import CPU, Tuning, transfer_bytes, tuned
from gdajax.fitting.precision import in_float32, in_float64, scores_in_double
from gdajax.models.base import Model

Prepare = Callable[[Any, Any], Callable[[Array], Array]]
"""From a model and other arrays to a function of rows `(n, d)` measured from its origin.

It keys the compilation cache, so it must be one long-lived object, such as a module's function.
"""


@dataclass(frozen=True)
class OfDensities:
    """A `Prepare` for results that depend on the class densities only through their ratios."""

    finish: Prepare
    """From the model and the other arrays to a function of relative log-densities `(n, K)`."""

    def __call__(self, model: Model, extra: Any) -> Callable[[Array], Array]:
        scorer, finish = model.scorer(relative=True), self.finish(model, extra)
        return lambda x: in_aligned_parts(finish, scorer(x))


def _in_model_order(model: Model, value: Data, name: str) -> AnyArray:
    order, array = model.origin.column_order(column_names(value)), borrow(value, name)
    return array if order is None else array[..., np.array(order)]


def query_rows(model: Model, x: Data) -> AnyArray:
    """Rows `(..., d)` as an array, with a dataframe's columns in the order of the fit."""
    return as_array(borrowed_rows(model, x), "x")


def borrowed_rows(model: Model, x: Data) -> AnyArray:
    """`query_rows`, still in the user's memory."""
    rows = _in_model_order(model, x, "x")
    if rows.shape[-1:] != (model.num_features,):
        raise ValueError(f"x must have shape (..., {model.num_features}), not {rows.shape}.")
    return rows


def _mask(model: Model, observed: Data, x: Data, shape: tuple[int, ...]) -> AnyArray:
    """The mask as `(d,)` if it is known to be common to all rows, else in the shape of the rows."""
    mask = _in_model_order(model, observed, "observed")
    order = model.origin.column_order(column_names(x))
    if mask.dtype != bool:
        raise TypeError(
            f"observed must be a boolean mask, True where x is known, not {mask.dtype}."
        )
    matches = all(m in (1, s) for m, s in zip(mask.shape[::-1], shape[::-1], strict=False))
    if mask.shape[-1:] != shape[-1:] or mask.ndim > len(shape) or not matches:
        raise ValueError(f"observed must have shape {shape[-1:]} or {shape}, not {mask.shape}.")
    if order is not None and column_names(observed) is None:
        mask = mask[..., np.array(order)]  # An unnamed mask follows the columns of x.
    if mask.size == shape[-1]:
        return mask.reshape(-1)
    if not on_host(mask) or mask.size == 0:
        return jnp.broadcast_to(hand_over(mask), shape)
    flat = np.asarray(mask).reshape(-1, shape[-1])
    common: AnyArray = flat[0]
    return common if (flat == common).all() else np.broadcast_to(np.asarray(mask), shape)


def evaluate(
    prepare: Prepare, model: Model, x: Data, observed: Data | None = None, extra: Any = None
) -> Array:
    """`prepare(model, extra)` applied to rows `(..., d)`, with unobserved cells marginalised."""
    rows = borrowed_rows(model, x)
    if not scores_in_double(model, rows, observed, extra):
        return _evaluate_rows(prepare, model, x, rows, observed, extra)
    wanted = float_type(rows)
    with jax.enable_x64(True):
        result = _evaluate_rows(prepare, in_float64(model), x, rows, observed, extra)
        return result.block_until_ready() if wanted == np.float64 else in_float32(result)


def _evaluate_rows(
    prepare: Prepare, model: Model, x: Data, rows: AnyArray, observed: Data | None, extra: Any
) -> Array:
    if any(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(model)):
        model = jax.tree.map(hand_over, model)
    mask = None if observed is None else _mask(model, observed, x, rows.shape)
    if mask is not None and mask.ndim == 1:
        mask = hand_over(mask)
        if on_host(mask) and np.all(np.asarray(mask)):
            mask = None
        else:
            model = _marginal(model, mask)
    dtype = np.promote_types(float_type(rows), model.origin.high.dtype)
    # Waiting for the result spares a copy of many rows. A traced result cannot be waited for.
    waits = is_read_late(rows) and rows.nbytes > COPIED_BYTES and not is_traced(model, mask, extra)

    def run(rows: Any, mask: AnyArray | None) -> Array:
        centred = isinstance(rows, np.ndarray) and loses_digits(rows, dtype)
        rows = model.origin.centre(rows) if centred else rows if waits else hand_over(rows)
        result: Array = _evaluate(model, rows, hand_over(mask), extra, prepare, centred)
        return result

    def finished(result: Array) -> Array:
        return result.block_until_ready() if waits and not is_traced(result) else result

    width = rows.shape[-1]
    size, total = max(1, transfer_bytes() // (width * dtype.itemsize)), rows.size // width
    if total <= 2 * size or isinstance(rows, Array) or is_traced(model, mask, extra):
        return finished(run(rows, mask))

    # A large host array goes to the device in chunks of one shape; the last overlaps its neighbour.
    flat, parts = rows.reshape(total, width), list[Array]()
    masks = None if mask is None or mask.ndim == 1 else np.asarray(mask).reshape(total, width)
    for start in range(0, total, size):
        chunk = slice(min(start, total - size), start + size)
        parts.append(run(flat[chunk], mask if masks is None else masks[chunk]))
        if len(parts) > 2 and not is_traced(parts[-1]):
            parts[-3].block_until_ready()
    joined: Array = _join(parts, rows.shape[:-1])
    return finished(joined)


@functools.partial(jax.jit, static_argnums=1)
def _join(parts: list[Array], shape: tuple[int, ...]) -> Array:
    repeats = -int(np.prod(shape)) % len(parts[0])
    return jnp.concatenate([*parts[:-1], parts[-1][repeats:]]).reshape(*shape, *parts[0].shape[1:])


@jax.jit
def _marginal(model: Model, observed: Array) -> Model:
    return model.marginal(observed)


def _by_polynomial(
    prepare: OfDensities, form: Polynomial, model: Model, extra: Any, x: Array
) -> Array:
    """The shortcut for many rows: products with the rows as they lie, without centring a copy."""

    def for_chunks(fixed: Any) -> Callable[[Array], Array]:
        finish = prepare.finish(*fixed[1:])
        # Terms that are fused with the slicing of a chunk would not vectorise.
        return lambda rows: finish(fixed[0].by_products(rows))

    def kernel(tuning: Tuning, x: Array) -> Array:
        width = x.shape[1]
        if suits_one_product(tuning, x, model.num_classes):
            finish = prepare.finish(model, extra)
            if form.term_by_term:
                return in_aligned_parts(lambda rows: finish(form(rows)), x)
            if form.squares is None or (tuning.accelerated and suits_one_product(tuning, x, width)):
                return in_aligned_parts(finish, form(x))
        results: Array = in_chunks((form, model, extra), x)
        return results

    in_chunks = jax.jit(functools.partial(map_rows, for_chunks, cost=model.scoring_cost()))
    return kernel(CPU, x) if suits_one_product(CPU, x, model.num_classes) else tuned(kernel, x)


@functools.partial(jax.jit, static_argnums=(4, 5))
def _evaluate(
    model: Model, x: Array, mask: Array | None, extra: Any, prepare: Prepare, centred: bool
) -> Array:
    dtype = jnp.promote_types(float_type(x), model.origin.high.dtype)
    model = jax.tree.map(lambda leaf: leaf.astype(dtype), model)
    shape, width = x.shape[:-1], x.shape[-1]
    per_row = mask is not None and mask.ndim > 1
    cost = model.scoring_cost()
    if per_row:
        cost += sum(leaf.size for leaf in jax.tree.leaves(model))

    def for_chunks(fixed: Any) -> Callable[[Any], Array]:
        model, extra, common = fixed

        def centre(rows: Array, mask: Array | None) -> Array:
            rows = rows if centred else model.origin.centre(rows)
            return rows if mask is None else jnp.where(jnp.broadcast_to(mask, rows.shape), rows, 0)

        def one_row(row: Array, mask: Array) -> Array:
            return prepare(model.marginal(mask), extra)(row[None])[0]

        if per_row:
            return lambda chunk: jax.vmap(one_row)(centre(*chunk), chunk[1])
        function = prepare(model, extra)
        return lambda chunk: function(centre(chunk[0], common))

    def on_device(fixed: Any, rows: Any) -> Array:
        def in_chunks() -> Array:
            return map_rows(for_chunks, fixed, rows, cost)

        (model, extra, _), x = fixed, rows[0]
        plain = mask is None and x.dtype == dtype and not is_one_chunk(len(x), cost)
        if not plain or not isinstance(prepare, OfDensities):
            return in_chunks()
        zero = model.origin.high + model.origin.low
        form = model.polynomial(jnp.zeros_like(zero) if centred else zero)
        if form is None:
            return in_chunks()
        return branch(
            form.cancels, in_chunks, lambda: _by_polynomial(prepare, form, model, extra, x)
        )

    flat = x.reshape(-1, width)
    fixed = model, extra, None if per_row else mask
    rows = flat, mask.reshape(-1, width) if mask is not None and per_row else None
    layout = row_layout(flat)
    result = (
        on_device(fixed, rows)
        if layout is None
        else layout.run(on_device, fixed, rows, reduces=False)
    )
    return result.reshape((*shape, *result.shape[1:]))
