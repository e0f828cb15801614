"""The way from a user's query rows, of any shape, type and place, to a function of a model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gdajax._base.arrays import (
    AnyArray,
    Data,
    as_array,
    borrow,
    borrow_rows,
    float_type,
    is_read_late,
    on_host,
)
from gdajax._base.chunks import (
    COPIED_BYTES,
    chunk_length,
    hand_over,
    map_to_host,
    running_ahead,
    spans,
)
from gdajax._base.frames import column_names
from gdajax._base.origin import loses_digits
from gdajax._base.padding import map_padded
from gdajax._base.programs import is_eager, is_traced, jit, jit_with
from gdajax._base.sparse import Sparse
from gdajax._kernels.control import branch
from gdajax._kernels.devices import Axes, on_devices
from gdajax._kernels.distances import Scorer, by_polynomial
from gdajax._kernels.loops import in_aligned_parts, is_one_chunk, map_rows
from gdajax.fitting.precision import in_float32, in_float64, scores_in_double
from gdajax.models import Model
from gdajax.models.discriminant import plus_log_prior
from gdajax.scoring.sparse import Shortcut, by_table

Prepare = Callable[[Any, Any], Callable[[Array], Array]]
"""From a model and other arrays to a function of rows `(n, d)` measured from its origin.

It keys the compilation cache, so it must be one long-lived object, such as a module's function.
"""


@dataclass(frozen=True)
class OfDiscriminants:
    """A `Prepare` for `reduce(δ, *arrays)`, which ignores a term common to all the classes' δ.

    Its other arrays are the class prior or None, and then those that `reduce` takes.
    """

    reduce: Callable[..., Array]

    def of_densities(self, model: Model, extra: Any) -> Scorer:
        """The function of relative log-densities `(n, K)`."""
        add_prior = plus_log_prior(model, extra[0])
        return lambda log_densities: self.reduce(add_prior(log_densities), *extra[1:])

    def __call__(self, model: Model, extra: Any) -> Scorer:
        scorer, finish = model.scorer(relative=True), self.of_densities(model, extra)
        return lambda x: in_aligned_parts(finish, scorer(x))


def _in_model_order(model: Model, value: Data, array: AnyArray) -> AnyArray:
    order = model.origin.column_order(column_names(value))
    return array if order is None else array[..., np.array(order)]


def query_rows(model: Model, x: Data) -> AnyArray:
    """Rows `(..., d)` as an array, with a dataframe's columns in the order of the fit."""
    return as_array(borrowed_rows(model, x), "x")


def borrowed_rows(model: Model, x: Data) -> AnyArray:
    """`query_rows`, still in the user's memory. Sparse rows come as a `Sparse`."""
    rows = _in_model_order(model, x, borrow_rows(x))
    if rows.shape[-1:] != (model.num_features,):
        raise ValueError(f"x must have shape (..., {model.num_features}), not {rows.shape}.")
    return rows


def _mask(model: Model, observed: Data, x: Data, shape: tuple[int, ...]) -> AnyArray:
    """The mask as `(d,)` if it is known to be common to all rows, else in the shape of the rows."""
    mask = _in_model_order(model, observed, borrow(observed, "observed"))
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
    prepare: Prepare,
    model: Model,
    x: Data,
    observed: Data | None = None,
    extra: Any = None,
    *,
    shortcut: Shortcut | None = None,
) -> Array:
    """`prepare(model, extra)` applied to rows `(..., d)`, with unobserved cells marginalised.

    Sparse rows take the `shortcut` if it can serve the model, and else go in dense chunks.
    """
    rows = borrowed_rows(model, x)
    if isinstance(rows, Sparse) and not (is_eager() and rows.size):
        rows = rows.for_trace()

    def run(model: Model) -> Array:
        if isinstance(rows, Sparse):
            return _evaluate_sparse(prepare, model, rows, observed, extra, shortcut)
        return _evaluate_rows(prepare, model, x, rows, observed, extra)

    if not scores_in_double(model, rows, observed, extra):
        return run(model)
    wanted = float_type(rows)
    with jax.enable_x64(True):
        result = run(in_float64(model))
        return result.block_until_ready() if wanted == np.float64 else in_float32(result)


def _evaluate_sparse(
    prepare: Prepare,
    model: Model,
    rows: Sparse,
    observed: Data | None,
    extra: Any,
    shortcut: Shortcut | None,
) -> Array:
    model, (total, width) = jax.tree.map(hand_over, model), rows.matrix.shape
    masks = None if observed is None else np.asarray(_mask(model, observed, None, rows.shape))
    if masks is not None and masks.ndim == 1:
        if not masks.all():
            model, rows = _marginal(model, hand_over(masks)), rows.zeroed(~masks)
        masks = None
    masks = None if masks is None else masks.reshape(total, width)

    def of_dense(model: Model, cells: AnyArray, mask: AnyArray | None = None) -> Array:
        return _evaluate_rows(prepare, model, None, cells, mask, extra)

    def of_chunk(at: Any) -> Array:
        return of_dense(model, rows[at].toarray(), None if masks is None else masks[at])

    if isinstance(prepare, OfDiscriminants) and extra[0] is not None:
        model.check_reweighting()  # A table's stand-in would not.
    shortcut = by_table(relative=True) if isinstance(prepare, OfDiscriminants) else shortcut
    result: Any = shortcut(model, rows, extra, of_dense) if shortcut and masks is None else None
    if result is None:
        size = chunk_length(width * model.origin.working_type(rows).itemsize)
        result = map_to_host(of_chunk, np.arange(total), size)
    elif rows.ndim == 2:
        return cast(Array, result)
    placed: Array = jax.device_put(np.asarray(result).reshape(rows.shape[:-1] + result.shape[1:]))
    return placed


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
    dtype = model.origin.working_type(rows)
    # Waiting for the result spares a copy of many rows. A traced result cannot be waited for.
    waits = is_read_late(rows) and rows.nbytes > COPIED_BYTES and not is_traced(model, mask, extra)

    centred = isinstance(rows, np.ndarray) and loses_digits(rows, dtype)
    common, masks = (mask, None) if mask is None or mask.ndim == 1 else (None, mask)

    def score(rows: Any, masks: Any) -> Array:
        return _evaluate(model, rows, common if masks is None else masks, extra, prepare, centred)

    def run(rows: AnyArray, masks: AnyArray | None, cost: int | None = None) -> Array:
        origin = model.origin if centred else None
        return map_padded(score, rows, masks, cost=cost, origin=origin, send=send)

    def send(array: Any) -> Any:
        return array if waits and array is not None and array.dtype != bool else hand_over(array)

    def finished(result: Array) -> Array:
        return result.block_until_ready() if waits and not is_traced(result) else result

    width = rows.shape[-1]
    size, total = chunk_length(width * dtype.itemsize), rows.size // width
    if total <= 2 * size or isinstance(rows, Array) or is_traced(model, mask, extra):
        cost = max(width, model.num_classes) * (1 if masks is None else width)
        return finished(run(rows, masks, cost))

    flat = rows.reshape(total, width)
    masks = None if masks is None else np.asarray(masks).reshape(total, width)
    parts = (run(flat[at], None if masks is None else masks[at]) for at, _ in spans(total, size))
    joined: Array = _join(list(running_ahead(parts)), rows.shape[:-1])
    return finished(joined)


@jit_with(1)
def _join(parts: list[Array], shape: tuple[int, ...]) -> Array:
    repeats = -int(np.prod(shape)) % len(parts[0])
    return jnp.concatenate([*parts[:-1], parts[-1][repeats:]]).reshape(*shape, *parts[0].shape[1:])


@jit
def _marginal(model: Model, observed: Array) -> Model:
    return model.marginal(observed)


@jit_with(4, 5)
def _evaluate(
    model: Model, x: Array, mask: Array | None, extra: Any, prepare: Prepare, centred: bool
) -> Array:
    dtype = model.origin.working_type(x)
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

    def on_device(fixed: Any, rows: Any, _: Axes) -> Array:
        def in_chunks() -> Array:
            return map_rows(for_chunks, fixed, rows, cost)

        (model, extra), x = fixed[:2], rows[0]
        plain = mask is None and x.dtype == dtype and not is_one_chunk(len(x), cost)
        if not plain or not isinstance(prepare, OfDiscriminants):
            return in_chunks()
        zero = model.origin.high + model.origin.low
        form = model.polynomial(jnp.zeros_like(zero) if centred else zero)
        if form is None:
            return in_chunks()

        def multiplied_out() -> Array:
            return by_polynomial(lambda a: prepare.of_densities(*a), (model, extra), form, x, cost)

        return branch(form.cancels, in_chunks, multiplied_out)

    flat = x.reshape(-1, width)
    fixed = model, extra, None if per_row else mask
    rows = flat, mask.reshape(-1, width) if mask is not None and per_row else None
    result = on_devices(on_device, fixed, rows, reduces=False)
    return result.reshape((*shape, *result.shape[1:]))
