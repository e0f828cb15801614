"""Users' arrays as they come: lists, dataframes, NumPy and JAX arrays of any numeric type."""

from collections.abc import Hashable, Sequence
from typing import Any, NoReturn, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from gdajax._base.frames import Names, axis_labels, column_names, describe_column, lists_labelled
from gdajax._base.programs import is_traced
from gdajax._base.sparse import Sparse, is_sparse, refuse_sparse

type Data = Any
"""Anything that `numpy.asarray` takes, or a JAX array."""
type AnyArray = Array | NDArray[Any]

# How pandas, Polars and Arrow begin the names of their column types that are not numbers.
_NOT_NUMBERS = ("categor", "dictionary", "enum", "str", "large_str", "date", "timestamp")


def as_array(value: Data, name: str, advice: str = "") -> AnyArray:
    """A real-valued array that JAX may read at any time. Host data stays there, with its digits."""
    return detached(borrow(value, name, advice))


def borrow(value: Data, name: str, advice: str = "") -> AnyArray:
    """`as_array` without a copy, for data that may be large. It goes to JAX by `hand_over`."""
    if isinstance(value, Array):
        array: AnyArray = value
    elif isinstance(value, np.ma.MaskedArray):
        array = np.ma.filled(value.astype(np.result_type(value.dtype, np.float32)), np.nan)
    elif isinstance(value, list | tuple) and is_traced(value):
        array = jnp.asarray(value)
    elif lists_labelled(value):
        array = np.stack([aligned(part, name, *axis_labels(value)[1:]) for part in value])
    elif hasattr(value, "toarray"):
        refuse_sparse(value, name)
    else:
        check_numeric_columns(value, name)
        array = np.asarray(value)
    if array.dtype.kind in "fiub" or jnp.issubdtype(array.dtype, jnp.floating):
        return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
    if array.dtype == object:
        # pandas marks a missing cell of a nullable column with an object that is no number.
        cells = np.where(value.isna(), np.nan, array) if hasattr(value, "isna") else array
        try:
            return cells.astype(np.float64)
        except (TypeError, ValueError) as error:
            if cells.ndim == 2 and (column := _first_text_column(cells)) is not None:
                _refuse_column(name, column, column_names(value), "holds text")
            raise TypeError(f"{name} must hold real numbers: {error}. {advice}".strip()) from None
    raise TypeError(f"{name} must hold real numbers, not {array.dtype}. {advice}".strip())


def borrow_rows(x: Data) -> AnyArray:
    """`borrow`, for a caller that also takes sparse rows. They come as a `Sparse`."""
    return cast(AnyArray, Sparse.of(x, "x")) if is_sparse(x) else borrow(x, "x")


def check_numeric_columns(value: Data, name: str) -> None:
    """Raise if a pandas, Polars or Arrow table has a column of categories, text or dates.

    NumPy would read categories such as 10, 20 and 35 as quantities.
    """
    if isinstance(value, np.ndarray) or len(getattr(value, "shape", ())) != 2:
        return
    types = value.schema.types if hasattr(value, "column_names") else getattr(value, "dtypes", ())
    for column, dtype in enumerate(types):
        if getattr(dtype, "kind", "O") in "fiub":
            continue
        if str(dtype).lower().startswith(_NOT_NUMBERS):
            _refuse_column(name, column, column_names(value), f"is of type {dtype}")
        mixed = str(dtype) == "object" and hasattr(value, "iloc")
        if mixed and _first_text_column(np.asarray(value.iloc[:, [column]])) is not None:
            _refuse_column(name, column, column_names(value), "holds text")


def _first_text_column(cells: AnyArray) -> int | None:
    texts = (any(isinstance(cell, str) for cell in column) for column in cells.T)
    return next((column for column, text in enumerate(texts) if text), None)


def _refuse_column(name: str, column: int, names: Names, fault: str) -> NoReturn:
    raise TypeError(
        f"{name} must hold real numbers, but {describe_column(column, names)} {fault}. Encode it, "
        "with one-hot columns for categories, or convert it to floats if it is a quantity."
    )


def is_read_late(array: Any) -> bool:
    """Whether JAX may read this memory after a call has returned, when the user may refill it.

    That is so for every host array but one that JAX narrows, which it does at once.
    """
    host = isinstance(array, np.ndarray)
    return host and jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype


def detached(array: AnyArray) -> AnyArray:
    """The array, or a copy of it if JAX would read it late."""
    return np.copy(array) if is_read_late(array) else array


def aligned(value: Data, name: str, *wanted: Sequence[Hashable] | None) -> AnyArray:
    """`as_array`, with the labelled axes in the `wanted` orders, which describe the last axes.

    An axis is read by position if nothing is wanted of it, or if it has pandas' default labels.
    """
    array = as_array(value, name)
    pairs = zip(axis_labels(value)[::-1], wanted[::-1], strict=False)
    for back, (labels, order) in enumerate(pairs, 1):
        # A wrong length is left to the caller's check of the shape.
        if labels is None or order is None or len(labels) != len(order) or labels == tuple(order):
            continue
        places = {label: place for place, label in enumerate(labels)}
        if len(places) == len(labels) and set(places) == set(order):
            array = np.take(array, [places[label] for label in order], -back)
        elif labels != tuple(range(len(labels))):
            raise ValueError(
                f"{name} has the labels {list(labels[:5])} where {list(order[:5])} are expected. "
                "Relabel it, or pass a plain array to have it read by position."
            )
    return array


def float_type(array: AnyArray | Sparse) -> np.dtype[Any]:
    """The type in which an array is worked on: float64 if it is and JAX allows, else float32."""
    if array.dtype.kind == "f" and array.dtype.itemsize >= 8:
        return np.dtype(jax.dtypes.canonicalize_dtype(np.float64))
    return np.dtype(np.float32)


def on_host(array: AnyArray) -> bool:
    """Whether the values can be read here, without a trace or another process in the way."""
    if isinstance(array, Array):
        return not is_traced(array) and array.is_fully_addressable
    return True
