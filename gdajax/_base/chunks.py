"""Host arrays on their way through the device, a chunk of rows at a time."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax import Array
from numpy.typing import NDArray

from gdajax._base.arrays import detached, is_read_late
from gdajax._base.programs import is_traced
from gdajax._kernels.platforms import transfer_bytes

# Up to this many bytes, a copy costs less than waiting for the device.
COPIED_BYTES = 2**18


def chunk_length(row_bytes: int, least_bytes: int = 0) -> int:
    """How many rows to send at a time."""
    return max(1, max(transfer_bytes(), least_bytes) // row_bytes)


def spans(total: int, size: int) -> Iterator[tuple[slice, int]]:
    """Slices that cover the rows, each with the number of its leading rows that are repeats.

    The last one overlaps its neighbour, so that all have one length and share one program.
    """
    for start in range(0, total, size):
        first = max(min(start, total - size), 0)
        yield slice(first, first + size), start - first


def running_ahead[T](results: Iterable[T], lead: int = 1) -> Iterator[T]:
    """The same results, each once `lead` later ones are under way, so that few are in memory."""
    waiting: list[T] = []
    for result in results:
        waiting.append(result)
        if len(waiting) > lead:
            yield waiting.pop(0) if is_traced(waiting) else jax.block_until_ready(waiting.pop(0))
    yield from waiting


def map_to_host(function: Callable[[Any], Array], rows: NDArray[Any], size: int) -> NDArray[Any]:
    """A function of each row, called on up to `size` at a time, as a new host array."""
    starts = range(0, len(rows), size)
    parts = running_ahead(function(rows[start : start + size]) for start in starts)
    for start, part in zip(starts, map(np.asarray, parts), strict=True):
        if start == 0:
            results = np.empty((len(rows), *part.shape[1:]), part.dtype)
        results[start : start + size] = part[: len(rows) - start]
    return results


def hand_over(array: Any) -> Any:
    """A borrowed array as an argument of a jitted function, free of the user's memory.

    A large one is sent to the device now, so that it is copied once and not twice.
    """
    if not is_read_late(array) or array.nbytes <= COPIED_BYTES:
        return detached(array)
    with jax.ensure_compile_time_eval():
        placed = jax.device_put(array).block_until_ready()
    # A CPU does not copy memory that is suitably aligned.
    shards = placed.addressable_shards
    shared = any(shard.data.unsafe_buffer_pointer() == array.ctypes.data for shard in shards)
    return detached(array) if shared else placed
