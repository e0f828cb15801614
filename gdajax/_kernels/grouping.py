"""Reductions by class, and the grouping of row numbers into blocks of one class each."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from gdajax._kernels.arithmetic import matmul, take
from gdajax._kernels.devices import varying_like
from gdajax._kernels.platforms import Tuning

# Below this many indicator entries, comparing with every class beats a scatter everywhere.
FEW_INDICATORS = 2**13
SAMPLE_PLACES = 16
# Multiples of 2³² over the golden ratio spread any run of row numbers evenly, and can be undone.
GOLDEN = 2654435761


def indicators(labels: Array, num_classes: int) -> Array:
    """Whether each row is in each class, `(K, n)`."""
    return labels[None] == jnp.arange(num_classes, dtype=labels.dtype)[:, None]


def _binned(labels: Array, num_classes: int, copies: int) -> Array:
    """Labels that send successive rows to successive copies of the accumulators."""
    # `copies` is a power of two, since a mask vectorises and a remainder does not.
    return labels + num_classes * (jnp.arange(len(labels), dtype=labels.dtype) & (copies - 1))


def _power_of_two(most: int) -> int:
    return 1 << (max(most, 1).bit_length() - 1)


def partial_sums(values: Array, labels: Array, num_classes: int, copies: int) -> Array:
    """Sums by class over about `copies` interleaved parts of the rows, `(copies, K, ...)`."""
    copies = _power_of_two(copies)
    bins = jnp.zeros((copies * num_classes, *values.shape[1:]), values.dtype)
    sums = bins.at[_binned(labels, num_classes, copies)].add(
        values, mode="promise_in_bounds", wrap_negative_indices=False
    )
    return sums.reshape(copies, num_classes, *values.shape[1:])


def sum_by_class(
    tuning: Tuning, values: tuple[Array, ...], labels: Array, num_classes: int
) -> tuple[Array, ...]:
    """The sums `(K, d)` by class of one or two arrays `(n, d)`."""
    if num_classes <= tuning.one_hot_classes or len(labels) * num_classes <= FEW_INDICATORS:
        members = indicators(labels, num_classes).astype(values[0].dtype)
        return tuple(matmul(members, value) for value in values)
    copies = tuning.bins // num_classes
    if len(values) == 1:
        return (partial_sums(values[0], labels, num_classes, copies).sum(0),)
    # As complex numbers, both arrays go through one scatter.
    pairs = partial_sums(lax.complex(*values), labels, num_classes, copies)
    return pairs.real.sum(0), pairs.imag.sum(0)


def max_by_class(tuning: Tuning, values: Array, labels: Array, num_classes: int) -> Array:
    """The largest of each class's values `(n,)`, or 0 if that is larger."""
    if len(labels) * num_classes <= FEW_INDICATORS:
        return jnp.where(indicators(labels, num_classes), values, 0).max(1)
    copies = _power_of_two(tuning.bins // num_classes)
    bins = jnp.zeros(copies * num_classes, values.dtype)
    largest = bins.at[_binned(labels, num_classes, copies)].max(
        values, mode="promise_in_bounds", wrap_negative_indices=False
    )
    return largest.reshape(copies, num_classes).max(0)


def sample_by_class(tuning: Tuning, labels: Array, live: Array | None, num_classes: int) -> Array:
    """Numbers `(m, K)` of some live rows of each class, however rare it is; −1 fills the rest.

    A hash sends each row to one of its class's m places, which keeps the row of the largest hash.
    """
    places = _power_of_two(max(SAMPLE_PLACES, tuning.bins // num_classes))
    hashes = jnp.arange(1, len(labels) + 1, dtype=jnp.uint32) * jnp.uint32(GOLDEN)
    cells = labels + num_classes * (hashes >> (33 - places.bit_length())).astype(labels.dtype)
    kept = (
        jnp.zeros(places * num_classes, jnp.uint32)
        .at[cells]
        .max(
            hashes if live is None else jnp.where(live, hashes, 0),
            mode="promise_in_bounds",
            wrap_negative_indices=False,
        )
    )
    rows: Array = (kept * jnp.uint32(pow(GOLDEN, -1, 2**32))).astype(jnp.int32) - 1
    return rows.reshape(places, num_classes)


class Blocks(NamedTuple):
    """Row numbers in blocks of one class each. The blocks in use come first, in class order."""

    rows: Array
    """`(blocks, size)`; −1 pads the last block of each class, and the unused blocks."""
    classes: Array
    """`(blocks,)`."""
    used: Array
    """The number of blocks that hold a row."""


def _ranks(tuning: Tuning, labels: Array, num_classes: int) -> tuple[Array, Array]:
    """Each row's position within its class, and the class sizes.

    A counting pass, several times faster than a sort. It walks many stretches of the labels at
    once, each with its own counters.
    """
    num_rows = len(labels)
    lanes = max(1, min(tuning.lanes, num_rows // max(num_classes, 16)))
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


def group_rows(
    tuning: Tuning, labels: Array, num_classes: int, size: int, multiple: int = 1
) -> Blocks:
    """Group the row numbers by label into at most n/size + K blocks, in their original order.

    The labels must lie in 0..K−1. The block count is rounded up to a multiple of `multiple`.
    """
    num_rows = len(labels)
    num_blocks = (num_rows + min(num_classes, num_rows) * (size - 1)) // size
    num_blocks = -(-num_blocks // multiple) * multiple
    ranks, counts = _ranks(tuning, labels, num_classes)
    blocks = (counts + size - 1) // size
    ends = jnp.cumsum(blocks)
    places = take((ends - blocks) * size, labels) + ranks
    rows = (
        jnp.full(num_blocks * size, -1, jnp.int32)
        .at[places]
        .set(
            jnp.arange(num_rows, dtype=jnp.int32),
            mode="promise_in_bounds",
            unique_indices=True,
            wrap_negative_indices=False,
        )
    )
    classes = jnp.cumsum(jnp.zeros(num_blocks, jnp.int32).at[ends[:-1]].add(1, mode="drop"))
    return Blocks(rows.reshape(num_blocks, size), classes, ends[-1])
