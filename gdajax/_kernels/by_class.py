"""Reductions by class."""

import jax.numpy as jnp
from jax import Array, lax

from gdajax._kernels.arithmetic import einsum
from gdajax._kernels.loops import even_chunks, power_of_two
from gdajax._kernels.platforms import Tuning
from gdajax._kernels.products import LONGEST_PRODUCT, product_over_rows

# Below this many indicator entries, comparing with every class beats a scatter everywhere.
FEW_INDICATORS = 2**13
# So does a masked sum of up to this many terms, which also compiles to one kernel.
FEW_MASKED = 2**14
SAMPLE_PLACES = 16
CACHED_SUMS = 2**11
# Multiples of 2³² over the golden ratio spread any run of row numbers evenly, and can be undone.
GOLDEN = 2654435761


def indicators(labels: Array, num_classes: int) -> Array:
    """Whether each row is in each class, `(K, n)`."""
    return labels[None] == jnp.arange(num_classes, dtype=labels.dtype)[:, None]


def _binned(labels: Array, num_classes: int, copies: int) -> Array:
    """Labels that send successive rows to successive copies of the accumulators."""
    # `copies` is a power of two, since a mask vectorises and a remainder does not.
    return labels + num_classes * (jnp.arange(len(labels), dtype=labels.dtype) & (copies - 1))


def _masked_sums(values: Array, labels: Array, num_classes: int) -> Array:
    members = jnp.expand_dims(indicators(labels, num_classes), range(2, values.ndim + 1))
    return jnp.where(members, values[None], 0).sum(1, dtype=values.dtype)


def partial_sums(values: Array, labels: Array, num_classes: int, copies: int) -> Array:
    """Sums by class over about `copies` interleaved parts of the rows, `(copies, K, ...)`."""
    if num_classes * values.size <= FEW_MASKED:
        return _masked_sums(values, labels, num_classes)[None]
    copies = power_of_two(copies)
    bins = jnp.zeros((copies * num_classes, *values.shape[1:]), values.dtype)
    sums = bins.at[_binned(labels, num_classes, copies)].add(
        values, mode="promise_in_bounds", wrap_negative_indices=False
    )
    return sums.reshape(copies, num_classes, *values.shape[1:])


def _stretches(values: Array, labels: Array, num_classes: int, count: int) -> Array:
    """Values `(n,)` in about `count` stretches, `(count, K, m)`, with 0 for the other classes."""
    count, size = even_chunks(len(labels), -(-len(labels) // count))
    values, labels = (
        jnp.pad(array, (0, count * size - len(array))).reshape(count, 1, size)
        for array in (values, labels)
    )
    classes = jnp.arange(num_classes, dtype=labels.dtype)
    return jnp.where(labels == classes[None, :, None], values, 0)


def partial_totals(
    tuning: Tuning, values: Array, labels: Array, num_classes: int, copies: int
) -> Array:
    """`partial_sums` of values `(n,)`, in at least as many parts as suit the platform."""
    copies = max(copies, tuning.bins // num_classes)
    if num_classes <= tuning.compared_classes:
        return _stretches(values, labels, num_classes, copies).sum(2, dtype=values.dtype)
    return partial_sums(values, labels, num_classes, copies)


def add_by_class(tuning: Tuning, totals: Array, values: Array, labels: Array) -> Array:
    """Totals `(K, ...)` with the sums `(n, ...)` of some blocks added. One total takes them all."""
    if len(totals) == 1:
        return totals + values.sum(0, keepdims=True)
    if len(totals) <= tuning.one_hot_classes:
        members = indicators(labels, len(totals)).astype(values.dtype)
        return totals + einsum("kn,n...->k...", members, values)
    if len(totals) * values.size <= FEW_MASKED:
        return totals + _masked_sums(values, labels, len(totals))
    return totals.at[labels].add(values, mode="promise_in_bounds", wrap_negative_indices=False)


def sum_by_class(
    tuning: Tuning, values: tuple[Array, ...], labels: Array, num_classes: int
) -> tuple[Array, ...]:
    """The sums `(K, d)` by class of one or two arrays `(n, d)`."""
    if num_classes <= tuning.one_hot_classes or len(labels) * num_classes <= FEW_INDICATORS:
        members = indicators(labels, num_classes).astype(values[0].dtype)
        return tuple(product_over_rows(tuning, members.T, value) for value in values)
    # Each accumulator adds in order, so it takes as few rows as the nearest cache allows.
    cached = CACHED_SUMS // (num_classes * values[0].shape[1])
    copies = max(tuning.bins // num_classes, min(len(labels) // LONGEST_PRODUCT, cached))
    if len(values) == 1:
        return (partial_sums(values[0], labels, num_classes, copies).sum(0),)
    # As complex numbers, both arrays go through one scatter.
    pairs = partial_sums(lax.complex(*values), labels, num_classes, copies)
    return pairs.real.sum(0), pairs.imag.sum(0)


def max_by_class(tuning: Tuning, values: Array, labels: Array, num_classes: int) -> Array:
    """The largest of each class's values `(n,)`, or 0 if that is larger."""
    if len(labels) * num_classes <= FEW_INDICATORS:
        return jnp.where(indicators(labels, num_classes), values, 0).max(1)
    copies = power_of_two(tuning.bins // num_classes)
    if num_classes <= tuning.compared_classes:
        return _stretches(values, labels, num_classes, copies).max(2).max(0)
    bins = jnp.zeros(copies * num_classes, values.dtype)
    largest = bins.at[_binned(labels, num_classes, copies)].max(
        values, mode="promise_in_bounds", wrap_negative_indices=False
    )
    return largest.reshape(copies, num_classes).max(0)


def sample_by_class(tuning: Tuning, labels: Array, live: Array | None, num_classes: int) -> Array:
    """Numbers `(m, K)` of some live rows of each class, however rare it is; −1 fills the rest.

    Each row goes to one of its class's m places, which keeps the row of the largest hash.
    """
    places = power_of_two(min(tuning.bins // num_classes, len(labels)), SAMPLE_PLACES)
    hashes = jnp.arange(1, len(labels) + 1, dtype=jnp.uint32) * jnp.uint32(GOLDEN)
    offers = hashes if live is None else jnp.where(live, hashes, 0)
    if num_classes <= tuning.compared_classes:
        kept = _stretches(offers, labels, num_classes, places).max(2)
    else:
        cells = labels + num_classes * (hashes >> (33 - places.bit_length())).astype(labels.dtype)
        kept = (
            jnp.zeros(places * num_classes, jnp.uint32)
            .at[cells]
            .max(offers, mode="promise_in_bounds", wrap_negative_indices=False)
        )
    rows: Array = (kept * jnp.uint32(pow(GOLDEN, -1, 2**32))).astype(jnp.int32) - 1
    return rows.reshape(-1, num_classes)
