"""Checks of options, of the memory that a request needs, and of optional packages."""

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from gdajax._base.arrays import AnyArray, Data, as_array, float_type, on_host
from gdajax._base.frames import by_class
from gdajax._base.programs import is_traced
from gdajax._kernels.platforms import memory_bytes

# A fit holds its covariances about this many times over while it factorises them.
WORKING_COPIES = 6


class Range(NamedTuple):
    """The values that a numeric option may take."""

    words: str
    holds: Callable[[Any], Any]

    def check(self, value: Data, name: str) -> AnyArray:
        """One number as an array. Out of range, it raises, or is NaN if it is traced."""
        number = as_array(value, name)
        if number.ndim or (on_host(number) and not self.holds(np.asarray(number))):
            raise ValueError(f"{name} must be one number, {self.words}, not {value!r}.")
        return number if on_host(number) else self.or_nan(number)

    def check_each(self, values: AnyArray, name: str) -> None:
        """Raise if any of these values can be read and is out of range."""
        if on_host(values) and (at := first_index(~self.holds(np.ravel(np.asarray(values))))):
            bad = np.ravel(np.asarray(values))[at]
            raise ValueError(f"Every value of {name} must be {self.words}, unlike {bad}.")

    def or_nan(self, values: AnyArray) -> Array:
        """The values, with NaN for those out of range."""
        return jnp.where(self.holds(values), values, jnp.nan)


SHARE = Range("between 0 and 1", lambda v: (v >= 0) & (v <= 1))
PROPER_SHARE = Range("strictly between 0 and 1", lambda v: (v > 0) & (v < 1))
POSITIVE = Range("positive and finite", lambda v: (v > 0) & (v < np.inf))
AMOUNT = Range("finite and not negative", lambda v: (v >= 0) & (v < np.inf))
NOT_NEGATIVE = Range("not negative", lambda v: v >= 0)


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


def check_class_number(value: Any, num_classes: int, name: str) -> Any:
    """One class number as an array. Its range is checked only if it can be read."""
    number = as_array(value, name)
    wrong = number.ndim or number.dtype.kind not in "iu"
    if wrong or (on_host(number) and not 0 <= np.asarray(number) < num_classes):
        raise ValueError(f"{name} must be a class number in 0..{num_classes - 1}, not {value!r}.")
    return number


def check_representable(sizes: Any, name: str, dtype: np.dtype[Any]) -> None:
    """Raise if a finite host value other than 0 would become 0 or infinite in the working type."""
    sizes, limits = np.abs(np.asarray(sizes, np.float64)).ravel(), np.finfo(dtype)
    lost = ((sizes > 0) & (sizes < limits.tiny)) | ((sizes > limits.max) & (sizes < np.inf))
    if lost.any():
        raise ValueError(
            f"{name} reaches {sizes[lost][0]:.3g}, which is beyond the range of {dtype}. Rescale "
            "it, or work in float64."
        )


def check_class_prior(
    class_prior: Data | None, num_classes: int, name: str = "class_prior"
) -> AnyArray | None:
    """A given prior as an array, with its shape checked, and its values if they can be read."""
    if class_prior is None:
        return None
    prior = as_array(by_class(class_prior, range(num_classes), name), name)
    if prior.shape != (num_classes,):
        raise ValueError(f"{name} must have shape ({num_classes},), not {prior.shape}.")
    if len(class_prior) != num_classes:
        raise ValueError(f"{name} has {len(class_prior)} entries for {num_classes} classes.")
    if on_host(prior):
        values = np.asarray(prior)
        if at := first_index(~((values >= 0) & np.isfinite(values))):
            raise ValueError(
                f"{name} must be finite and not negative; class {at[0]} has {values[at]}."
            )
        if not values.any():
            raise ValueError(f"{name} is zero for every class.")
        prior = rescaled(prior)
        if prior.dtype.itemsize > float_type(prior).itemsize:
            check_representable(prior, name, float_type(prior))
    return prior


def fits_in_memory(elements: int, dtype: Any, copies: int = WORKING_COPIES) -> bool:
    """Whether that many copies of an array fit in the device's memory."""
    return bool(copies * elements * np.dtype(dtype).itemsize <= memory_bytes())


def check_memory(what: str, elements: int, dtype: Any, way_out: str) -> None:
    """Raise a ValueError unless there is room to work on an array of that many elements."""
    if not fits_in_memory(elements, dtype):
        needed = WORKING_COPIES * elements * np.dtype(dtype).itemsize
        raise ValueError(
            f"{what} would need about {needed / 1e9:,.0f} GB of memory, and the device has "
            f"{memory_bytes() / 1e9:,.0f} GB. {way_out}"
        )


def require(module: str, extra: str) -> ModuleType:
    """Import an optional package, or raise an ImportError that names the extra that installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"This part of gdajax needs {module}, from the '{extra}' extra. In a clone of gdajax, "
            f'run: pip install ".[{extra}]"'
        ) from error


def rescaled(weights: AnyArray) -> AnyArray:
    """Numbers of which only the ratios matter, brought near 1 if they are extreme host values."""
    if not isinstance(weights, np.ndarray) or weights.dtype.kind != "f":
        return weights
    _, exponent = np.frexp(weights.max(initial=0))
    near_one: AnyArray = weights if abs(exponent) < 32 else np.ldexp(weights, -exponent)
    return near_one


def first_index(mask: NDArray[np.bool_]) -> tuple[int, ...] | None:
    """The position of the first True, or None."""
    if not mask.any():
        return None
    return tuple(int(i) for i in np.unravel_index(mask.argmax(), mask.shape))
