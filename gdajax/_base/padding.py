"""Rows in a few standard counts, so that a new count seldom compiles.

Filler rows repeat the last one. A fit gives them weight 0, and their scores are cut off.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gdajax._base.arrays import AnyArray, on_host
from gdajax._base.chunks import hand_over
from gdajax._base.origin import Origin
from gdajax._base.programs import is_eager, is_traced
from gdajax._kernels.loops import power_of_two

# Up to this many cells, the work costs less than the call, and all inputs share one size.
FREE_CELLS = 2**12
FEWEST_ROWS, MOST_FREE_ROWS = 16, 256
# Up to the first number of cells, sizes double. Beyond it, padding adds at most a quarter, and
# beyond the second an eighth.
COARSE_CELLS, FINE_CELLS = 2**17, 2**19
# Data that would not be copied anyway is padded only up to this many cells.
COPIED_CELLS = 2**18
# A CPU works in place on memory that starts at a multiple of 64 bytes, and copies any other.
ALIGNMENT, ALIGNED_BYTES = 64, 2**16


def standard_size(num_rows: int, cost: int) -> int:
    """The standard count that holds this many rows, each as much work as `cost` cells."""
    least = power_of_two(min(FREE_CELLS // cost, MOST_FREE_ROWS), FEWEST_ROWS)
    size = max(least, 1 << (num_rows - 1).bit_length())
    steps = 16 if size * cost > FINE_CELLS else 8 if size * cost > COARSE_CELLS else 1
    step = max(size // steps, FEWEST_ROWS)
    return -(-num_rows // step) * step


def may_pad(*arrays: AnyArray | None) -> bool:
    """Whether a call is eager, and none of these is a device array that should stay as it is."""
    return is_eager() and not any(
        isinstance(array, Array) and (array.committed or array.size > COPIED_CELLS)
        for array in arrays
    )


def for_padding[T](array: T, *others: AnyArray | None) -> T:
    """The array on the host if it and the others may be padded. There no step on it compiles."""
    own: Any = array
    return cast(T, np.asarray(own)) if isinstance(own, Array) and may_pad(own, *others) else array


def lengthened(rows: AnyArray, size: int, filler: Any = None, origin: Origin | None = None) -> Any:
    """A copy with `size` rows. The new ones hold `filler`, or else repeat the last.

    Host rows can be measured from an `origin` in the same pass.
    """
    if is_traced(rows):
        widths = [(0, size - len(rows))] + [(0, 0)] * (rows.ndim - 1)
        options: Any = {"mode": "edge"} if filler is None else {"constant_values": filler}
        return jnp.pad(rows, widths, **options)
    count, shape = len(rows), (size, *rows.shape[1:])
    longer = _aligned_empty(shape, rows.dtype if origin is None else origin.working_type(rows))
    if origin is None:
        longer[:count] = rows
    else:
        origin.centre(rows, longer[:count])
    longer[count:] = longer[count - 1] if filler is None else filler
    return longer


def _aligned_empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
    length = math.prod(shape) * dtype.itemsize
    if length < ALIGNED_BYTES:
        return np.empty(shape, dtype)
    memory = np.empty(length + ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    return memory[start : start + length].view(dtype).reshape(shape)


def padded_weights(weights: AnyArray | None, count: int, size: int) -> Any:
    """Those of `count` rows and their fillers. Without weights, a mask of the real rows."""
    return np.arange(size) < count if weights is None else lengthened(weights, size, 0)


def shortened(result: Array, shape: tuple[int, ...], axis: int = 0) -> Array:
    """The results of the real rows, which lie first along `axis`, and take this `shape` there."""
    if shape == result.shape[axis : axis + 1]:
        return result
    real = *[slice(None)] * axis, slice(math.prod(shape))
    shape = *result.shape[:axis], *shape, *result.shape[axis + 1 :]
    if not on_host(result) or not result.sharding.is_fully_replicated:
        return result[real].reshape(shape)
    # A device would compile this cut for each count.
    cut = np.asarray(result)[real].reshape(shape)
    placed: Array = jax.device_put(cut, result.sharding if result.committed else None)
    return placed


def map_padded(
    function: Callable[..., Array],
    rows: AnyArray,
    *others: AnyArray | None,
    cost: int | None,
    origin: Origin | None = None,
    send: Callable[[Any], Any] = hand_over,
) -> Array:
    """A function of each of the rows `(..., d)` and its entries in `others`, on a standard count.

    Host rows are first measured from any `origin`. The arrays may be borrowed: those that are not
    copied here go through `send`. Without a `cost`, the count is taken as standard.
    """
    shape = rows.shape[:-1]
    count = math.prod(shape)
    pads = cost is not None and count > 1 and may_pad(rows, *others)
    if not pads or shape == (size := standard_size(count, cost or 1),):
        return function(send(rows) if origin is None else origin.centre(rows), *map(send, others))

    def padded(array: AnyArray | None, origin: Origin | None = None) -> Any:
        if array is None:
            return None
        flat = np.asarray(array).reshape(count, *array.shape[len(shape) :])
        return lengthened(flat, size, origin=origin)

    return shortened(function(padded(rows, origin), *map(padded, others)), shape)


class Offer(NamedTuple):
    """Traced rows and labels, and a padded form of them that a fit may take in their place."""

    x: Array
    y: Array
    padded: tuple[Array, Array, Array]
    """Rows, labels, and the mask of the real ones."""


_offer: ContextVar[Offer | None] = ContextVar("offer", default=None)


@contextlib.contextmanager
def offering(offer: Offer) -> Iterator[None]:
    """Meanwhile, the trace of a fit to these very rows does not depend on their count."""
    token = _offer.set(offer)
    try:
        yield
    finally:
        _offer.reset(token)


def offered(x: AnyArray, y: AnyArray) -> tuple[Array, Array, Array] | None:
    """The padded form that is on offer for these arrays, if any."""
    offer = _offer.get()
    return offer.padded if offer is not None and offer.x is x and offer.y is y else None
