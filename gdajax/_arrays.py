"""Users' arrays as they come: lists, dataframes, NumPy and JAX arrays of any numeric type."""

from collections.abc import Hashable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from gdajax._pytree import is_traced

Data: TypeAlias = Any
"""Anything that `numpy.asarray` takes, or a JAX array."""
AnyArray: TypeAlias = Array | NDArray[Any]
Names: TypeAlias = tuple[Hashable, ...] | None

ESTIMATOR = "gdajax.sklearn.GaussianClassifier"


def as_array(value: Data, name: str, advice: str = "") -> AnyArray:
    """A real-valued array. Host data stays on the host, uncopied and at its own precision."""
    if isinstance(value, Array):
        array: AnyArray = value
    elif isinstance(value, np.ma.MaskedArray):
        array = np.ma.filled(value.astype(np.result_type(value.dtype, np.float32)), np.nan)
    elif isinstance(value, list | tuple) and is_traced(value):
        array = jnp.asarray(value)
    elif hasattr(value, "toarray"):
        raise TypeError(f"{name} is sparse; pass {name}.toarray().")
    else:
        array = np.asarray(value)
    if array.dtype.kind in "fiub" or jnp.issubdtype(array.dtype, jnp.floating):
        return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
    if array.dtype == object:
        # pandas marks a missing cell of a nullable column with an object that is no number.
        cells = np.where(value.isna(), np.nan, array) if hasattr(value, "isna") else array
        try:
            return cells.astype(np.float64)
        except (TypeError, ValueError) as error:
            raise TypeError(f"{name} must hold real numbers: {error}. {advice}".strip()) from None
    raise TypeError(f"{name} must hold real numbers, not {array.dtype}. {advice}".strip())


def column_names(value: Data) -> Names:
    """The column labels of a dataframe, or of one row of it; None for a plain array."""
    if isinstance(value, Array | np.ndarray):
        return None
    if hasattr(value, "iloc") and value.ndim == 1:
        return tuple(value.index)
    return tuple(value.columns) if hasattr(value, "columns") else None


def by_class(option: Any, labels: Sequence[Hashable], name: str) -> Any:
    """A mapping from labels, or a pandas Series, as a list in the order of `labels`.

    Any other value passes through.
    """
    if not hasattr(option, "items"):
        return option
    given = dict(option.items())
    if missing := [label for label in labels if label not in given]:
        raise ValueError(f"{name} has no entry for the labels {missing[:5]}.")
    return [given[label] for label in labels]


def float_type(array: AnyArray) -> np.dtype[Any]:
    """The type in which an array is worked on: float64 if it is and JAX allows, else float32."""
    if array.dtype.kind == "f" and array.dtype.itemsize >= 8:
        return np.dtype(jax.dtypes.canonicalize_dtype(np.float64))
    return np.dtype(np.float32)


def on_host(array: AnyArray) -> bool:
    """Whether the values can be read here, without a trace or another process in the way."""
    if isinstance(array, Array):
        return not is_traced(array) and array.is_fully_addressable
    return True


def first_index(mask: NDArray[np.bool_]) -> tuple[int, ...] | None:
    """The position of the first True, or None."""
    if not mask.any():
        return None
    return tuple(int(i) for i in np.unravel_index(mask.argmax(), mask.shape))


def check_flag(value: Any, name: str) -> bool:
    """A static boolean option."""
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, and static under jit, not {value!r}.")
    return bool(value)


def check_count(value: Any, name: str, least: int = 1) -> int:
    """A static whole number."""
    if is_traced(value):
        raise TypeError(f"{name} sets a shape, so it must be a Python integer, static under jit.")
    if np.ndim(value) or np.asarray(value).dtype.kind not in "iu" or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def describe_column(column: int, names: Names) -> str:
    """'column 2', with its name if it has one."""
    return f"column {column}" if names is None else f"column {column} ({names[column]!r})"
