"""Rows laid out once in blocks of one class each, for fits that pass over them many times.

A block holds its rows as columns, so that work on each row vectorises whatever the width.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from gdajax._kernels.arithmetic import take
from gdajax._kernels.by_class import add_by_class, partial_sums
from gdajax._kernels.control import branch
from gdajax._kernels.devices import varying_like
from gdajax._kernels.grouping import group_rows
from gdajax._kernels.loops import even_chunks
from gdajax._kernels.platforms import CPU, Tuning, tuned

# A long block would round its sums too coarsely, and leave the cache.
SHORTEST_BLOCK, LONGEST_BLOCK = 16, 512
# A chunk is skipped only as a whole, so those that may be skipped are this many times shorter.
SKIPPING = 8


class Blocks(NamedTuple):
    """B blocks of n rows. Padding has weight 0."""

    x: Array
    """`(B, d, n)`."""
    weights: Array
    """`(B, n)`."""
    classes: Array
    """`(B,)`."""
    open: Array | None
    """`(B,)`: whether a block's class is only a guess, so that its rows meet every class."""
    observed: Array | None = None
    """`(B, d, n)`."""


def block_rows(
    labels: Array, guessed: Array | None, num_classes: int
) -> tuple[Array, Array, Array | None]:
    """Row numbers `(B, n)`, padded with −1, with each block's class and whether it is open."""
    groups = num_classes
    if guessed is not None:
        labels, groups = jnp.where(guessed, labels + num_classes, labels), 2 * num_classes
    size = min(LONGEST_BLOCK, len(labels) // (4 * groups))
    size = SHORTEST_BLOCK * max(1, size // SHORTEST_BLOCK)
    rows, ids, used = tuned(lambda tuning, own: group_rows(tuning, own, groups, size), labels)
    is_open = None if guessed is None else (ids >= num_classes) & (jnp.arange(len(ids)) < used)
    return rows, ids % num_classes, is_open


def in_blocks(values: Array, rows: Array) -> Array:
    """Values `(N, ...)` as `(B, ..., n)`. Padding repeats the first row."""
    return jnp.moveaxis(take(values, jnp.maximum(rows, 0)), 1, -1)


class Tier(NamedTuple):
    """Some of the rows, as blocks in which the others have weight 0 and no missing cell."""

    blocks: Blocks
    needed: Array | None
    """`(B,)`: whether a block holds any of them. None if nearly all do."""


def in_tiers(blocks: Blocks, tiers: Array, count: int) -> tuple[Tier, ...]:
    """Divide the rows by their tier `(B, n)`, which is 0 for most of them.

    The rows of the higher tiers are gathered in short blocks, and those that are needed come first.
    """

    def only(blocks: Blocks, chosen: Array) -> Blocks:
        observed = None if blocks.observed is None else blocks.observed | ~chosen[:, None]
        return blocks._replace(weights=jnp.where(chosen, blocks.weights, 0), observed=observed)

    order, parts = jnp.argsort(tiers, axis=1), tiers.shape[1] // SHORTEST_BLOCK

    def shortened(array: Array) -> Array:
        if array.ndim == 1:
            return jnp.repeat(array, parts)
        array = jax.vmap(lambda block, places: block[..., places])(array, order)
        array = jnp.moveaxis(array.reshape(*array.shape[:-1], parts, SHORTEST_BLOCK), -2, 1)
        return array.reshape(-1, *array.shape[2:])

    short, short_tiers = jax.tree.map(shortened, (blocks, tiers))

    def higher(tier: int) -> Tier:
        chosen = short_tiers == tier
        needed = chosen.any(1)
        first = jnp.argsort(~needed)
        whole: Tier = jax.tree.map(lambda a: take(a, first), Tier(only(short, chosen), needed))
        return whole

    return Tier(only(blocks, tiers == 0), None), *map(higher, range(1, count))


def class_totals(values: Array, classes: Array, num_classes: int) -> Array:
    """Sums `(K, ...)` of one value for each block, in short runs so that little is rounded."""
    copies = min(64, len(classes) // (8 * num_classes))
    return partial_sums(values, classes, num_classes, copies).sum(0)


def sum_blocks[T](
    function: Callable[[Any, Any, Any], tuple[T, Array]],
    by_class: Any,
    common: Any,
    blocks: tuple[Blocks, Any],
    cost: int,
    needed: Array | None = None,
) -> tuple[T, Array]:
    """Sum `function(by_class, common, block)` over the blocks, each meeting only its own class.

    The arrays of `by_class` lead with the class, or with an axis of length 1 if all classes share
    them. `function` gets that axis cut to the block's own class, unless the block is open, and
    its sums lead with an axis of the same kind. Its second result is one number for the block;
    those come back as `(B,)`. `cost` is the array elements that a row needs for one class.
    Blocks that are not `needed` must add nothing, and are skipped where they lie together.
    """
    function, (count, size) = jax.jit(function), blocks[0].weights.shape
    num_classes = max(len(leaf) for leaf in jax.tree.leaves(by_class))
    has_open = blocks[0].open is not None
    cost *= 2 * size * (num_classes if has_open else 1) * (1 if needed is None else SKIPPING)

    def add_open(fixed: Any, sums: T | None, chunk: Any) -> tuple[T, Array]:
        parts, numbers = jax.vmap(lambda block: function(*fixed, block))(chunk)
        parts = jax.tree.map(lambda part: part.sum(0), parts)
        return parts if sums is None else jax.tree.map(jnp.add, sums, parts), numbers

    def add_own(tuning: Tuning, fixed: Any, sums: T, chunk: Any) -> tuple[T, Array]:
        def one(block: Any) -> Any:
            def own(array: Array) -> Array:
                return array if len(array) == 1 else take(array, block[0].classes)[None]

            closed = block[0]._replace(open=None), block[1]
            return function(jax.tree.map(own, fixed[0]), fixed[1], closed)

        def add(whole: Array, part: Array) -> Array:
            return add_by_class(tuning, whole, part[:, 0], chunk[0].classes)

        parts, numbers = jax.vmap(one)(chunk)
        return jax.tree.map(add, sums, parts), numbers

    def zeros(fixed: Any, blocks: Any) -> Any:
        return varying_like(
            jax.tree.map(
                lambda part: jnp.zeros(part.shape, part.dtype),
                jax.eval_shape(function, *fixed, jax.tree.map(lambda a: a[0], blocks))[0],
            ),
            (fixed, blocks),
        )

    def at_once(tuning: Tuning, fixed: Any, blocks: Any) -> tuple[T, Array]:
        if has_open:
            return add_open(fixed, None, blocks)
        return add_own(tuning, fixed, zeros(fixed, blocks), blocks)

    def kernel(tuning: Tuning, fixed: Any, blocks: Any, needed: Array | None) -> tuple[T, Array]:
        steps, together = even_chunks(count, tuning.chunk // cost)
        if steps == 1:
            return at_once(tuning, fixed, blocks)

        def stacked(array: Array) -> Array:
            padding = [(0, steps * together - count)] + [(0, 0)] * (array.ndim - 1)
            return jnp.pad(array, padding).reshape(steps, together, *array.shape[1:])

        def step(sums: T, chunk: Any) -> tuple[T, Array]:
            if not has_open:
                return add_own(tuning, fixed, sums, chunk)
            return branch(
                chunk[0].open,
                lambda: add_open(fixed, sums, chunk),
                lambda: add_own(tuning, fixed, sums, chunk),
            )

        def if_needed(sums: T, part: Any) -> tuple[T, Array]:
            chunk, wanted = part
            if wanted is None:
                return step(sums, chunk)
            nothing = jnp.zeros_like(chunk[0].weights[:, 0])
            return branch(wanted, lambda: step(sums, chunk), lambda: (sums, nothing))

        chunks = jax.tree.map(stacked, (blocks, needed))
        sums, numbers = lax.scan(jax.checkpoint(if_needed), zeros(fixed, blocks), chunks)
        return sums, numbers.ravel()[:count]

    if count * cost <= CPU.chunk:
        return at_once(CPU, (by_class, common), blocks)
    return tuned(kernel, (by_class, common), blocks, needed)
