"""The grouping of row numbers into blocks of one class each."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gdajax._kernels.arithmetic import take
from gdajax._kernels.by_class import partial_totals
from gdajax._kernels.devices import varying_like
from gdajax._kernels.platforms import Tuning

# Stretches of the labels that are counted side by side.
LANES = 512


class Blocks(NamedTuple):
    """Row numbers in blocks of one class each. The blocks in use come first, in class order."""

    rows: Array
    """`(blocks, size)`; −1 pads the last block of each class, and the unused blocks."""
    classes: Array
    """`(blocks,)`."""
    used: Array
    """The number of blocks that hold a row."""


def _ranks(labels: Array, num_classes: int) -> tuple[Array, Array]:
    """Each row's position within its class, and the class sizes.

    A counting pass, on a CPU several times faster than a sort. It walks many stretches of the
    labels at once, each with its own counters.
    """
    num_rows = len(labels)
    lanes = max(1, min(LANES, num_rows // max(num_classes, 16)))
    steps = -(-num_rows // lanes)
    slots = num_classes + 1  # The extra class takes the padding.
    padded = jnp.pad(labels, (0, lanes * steps - num_rows), constant_values=num_classes)
    cells = padded.reshape(lanes, steps) + slots * jnp.arange(lanes, dtype=labels.dtype)[:, None]

    def count(seen: Array, cell: Array) -> tuple[Array, Array]:
        seen = seen.at[cell].add(
            1, mode="promise_in_bounds", unique_indices=True, wrap_negative_indices=False
        )
        return seen, take(seen, cell) - 1

    none = varying_like(jnp.zeros(lanes * slots, jnp.int32), labels)
    seen, within_lane = lax.scan(count, none, cells.T)
    seen = seen.reshape(lanes, slots)
    earlier = (jnp.cumsum(seen, 0) - seen).ravel()
    ranks = take(earlier, cells) + within_lane.T
    return ranks.ravel()[:num_rows], seen.sum(0, dtype=jnp.int32)[:-1]


def _layout(counts: Array, size: int, num_blocks: int) -> tuple[Array, Array, Array]:
    """The place of each class's first row, each block's class, and the number of blocks in use."""
    blocks = (counts + size - 1) // size
    ends = jnp.cumsum(blocks)
    classes = jnp.cumsum(jnp.zeros(num_blocks, jnp.int32).at[ends[:-1]].add(1, mode="drop"))
    return (ends - blocks) * size, classes, ends[-1]


def _by_counting(labels: Array, num_classes: int, size: int, num_blocks: int) -> Blocks:
    ranks, counts = _ranks(labels, num_classes)
    starts, classes, used = _layout(counts, size, num_blocks)
    rows = (
        jnp.full(num_blocks * size, -1, jnp.int32)
        .at[take(starts, labels) + ranks]
        .set(
            jnp.arange(len(labels), dtype=jnp.int32),
            mode="promise_in_bounds",
            unique_indices=True,
            wrap_negative_indices=False,
        )
    )
    return Blocks(rows.reshape(num_blocks, size), classes, used)


def _by_sorting(labels: Array, counts: Array, size: int, num_blocks: int) -> Blocks:
    # A radix sort takes one pass for each byte of the keys.
    keys = labels.astype(np.min_scalar_type(len(counts) - 1))
    _, order = lax.sort_key_val(keys, jnp.arange(len(labels), dtype=jnp.int32))
    starts, classes, used = _layout(counts, size, num_blocks)
    start, count, earlier = (
        take(array, classes)[:, None] for array in (starts, counts, jnp.cumsum(counts) - counts)
    )
    ranks = jnp.arange(num_blocks * size, dtype=jnp.int32).reshape(num_blocks, size) - start
    rows = take(order, jnp.minimum(earlier + ranks, len(labels) - 1))
    return Blocks(jnp.where(ranks < count, rows, -1), classes, used)


def most_blocks(num_rows: int, num_classes: int, size: int) -> int:
    """The number of blocks that the rows can need, at most n/size + K."""
    return (num_rows + min(num_classes, num_rows) * (size - 1)) // size


def group_rows(
    tuning: Tuning, labels: Array, num_classes: int, size: int, multiple: int = 1
) -> Blocks:
    """Group the row numbers by label, in their original order.

    The labels must lie in 0..K−1. The block count is rounded up to a multiple of `multiple`.
    """
    num_blocks = -(-most_blocks(len(labels), num_classes, size) // multiple) * multiple
    if not tuning.accelerated:
        return _by_counting(labels, num_classes, size, num_blocks)
    counts = partial_totals(tuning, jnp.ones_like(labels), labels, num_classes, 1)
    return _by_sorting(labels, counts.sum(0, dtype=jnp.int32), size, num_blocks)
