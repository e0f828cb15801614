"""Rows in a few standard counts, so that a new count seldom compiles.

Filler rows repeat the last one. A fit gives them weight 0, and their scores are cut off.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gdajax._base.arrays import AnyArray, on_host
from gdajax._base.chunks import hand_over
from gdajax._base.programs import is_eager, is_traced
from gdajax._kernels.loops import power_of_two

# Up to this many cells, the work costs less than the call, and all inputs share one size.
FREE_CELLS = 2**13
FEWEST_ROWS, MOST_FREE_ROWS = 16, 512
# Up to this many cells, sizes double. Beyond, padding adds at most a quarter.
COARSE_CELLS = 2**17
# Data that would not be copied anyway is padded only up to this many cells.
COPIED_CELLS = 2**18
# A CPU works in place on memory that starts at a multiple of this many bytes.
ALIGNMENT = 64


def standard_size(num_rows: int, cost: int) -> int:
    """The standard count that holds this many rows, each as much work as `cost` cells."""
    least = power_of_two(min(FREE_CELLS // cost, MOST_FREE_ROWS), FEWEST_ROWS)
    size = max(least, 1 << (num_rows - 1).bit_length())
    step = size // 8 if size * cost > COARSE_CELLS and size > FEWEST_ROWS else size
    return -(-num_rows // step) * step


def may_pad(*arrays: AnyArray | None) -> bool:
    """Whether a call is eager, and none of these is a device array that should stay as it is."""
    return is_eager() and not any(
        isinstance(array, Array) and (array.committed or array.size > COPIED_CELLS)
        for array in arrays
    )


def lengthened(rows: AnyArray, size: int, filler: Any = None) -> Any:
    """A copy with `size` rows. The new ones hold `filler`, or else repeat the last."""
    if is_traced(rows):
        widths = [(0, size - len(rows))] + [(0, 0)] * (rows.ndim - 1)
        options: Any = {"mode": "edge"} if filler is None else {"constant_values": filler}
        return jnp.pad(rows, widths, **options)
    rows, shape = np.asarray(rows), (size, *rows.shape[1:])
    length = math.prod(shape) * rows.itemsize
    memory = np.empty(length + ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    longer = memory[start : start + length].view(rows.dtype).reshape(shape)
    longer[: len(rows)], longer[len(rows) :] = rows, rows[-1] if filler is None else filler
    return longer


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
    cost: int,
    send: Callable[[Any], Any] = hand_over,
) -> Array:
    """A function of each of the rows `(..., d)` and its entries in `others`, on a standard count.

    The arrays may be borrowed. Those that are not padded go through `send`.
    """
    shape = rows.shape[:-1]
    count = math.prod(shape)
    if count < 2 or not may_pad(rows, *others) or shape == (size := standard_size(count, cost),):
        return function(*map(send, (rows, *others)))

    def padded(array: AnyArray | None) -> Any:
        if array is None:
            return None
        return lengthened(np.asarray(array).reshape(count, *array.shape[len(shape) :]), size)

    return shortened(function(*map(padded, (rows, *others))), shape)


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
