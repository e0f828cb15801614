"""Loops over chunks of rows, so that working memory does not grow with the row count.

Each loop has two forms. Evaluation slices the input in place, which copies nothing. The transpose
of such a slice would touch the whole input at every step, so derivatives scan a reshaped copy and
recompute each chunk on the way back.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from gdajax._kernels.control import with_derivative
from gdajax._kernels.devices import on_a_mesh, varying_like
from gdajax._kernels.platforms import CPU, Tuning, tuned

type Prepare[T] = Callable[[Any], Callable[[Any], T]]

# Loops over a multiple of this many rows vectorise whole.
ALIGNMENT = 64
# Rows wider than this vectorise along their own length, whatever their number.
NARROW = 16
# A batch of LAPACK calls with no more multiplications than this runs on the calling thread.
UNSHARED_WORK = 2**15
# Loops of uneven length are batched as if their arrays were this many times as large.
UNEVEN_COST = 64


def count_rows(rows: Any) -> int:
    """The length of the leading axis of a pytree of arrays."""
    return len(jax.tree.leaves(rows)[0])


def power_of_two(most: int, least: int = 1) -> int:
    """The largest power of two up to `most`, or up to `least` if that is larger."""
    return 1 << (max(most, least).bit_length() - 1)


def even_chunks(num_rows: int, most: int) -> tuple[int, int]:
    """The fewest equal chunks of up to about `most` rows that cover them all, and their size."""
    count = -(-num_rows // max(most, 1))
    size = -(-num_rows // count)
    if count > 1 and size >= 16 * ALIGNMENT:
        size += -size % ALIGNMENT
    return -(-num_rows // size), size


def cached_chunks(num_rows: int, cost: int, least: int = 1) -> tuple[int, int]:
    """`even_chunks` that stay in a CPU's cache, at `cost` elements a row, on every platform."""
    return even_chunks(num_rows, max(CPU.chunk // cost, least))


def in_aligned_parts(function: Callable[[Array], Array], rows: Array) -> Array:
    """A row-wise function of `(n, width)`, with the last few rows taken apart from the rest.

    XLA does not vectorise a loop over narrow rows that its threads cannot share equally.
    """
    head = len(rows) - len(rows) % ALIGNMENT
    if head == len(rows) or head < 256 * ALIGNMENT or rows.shape[1] > NARROW or on_a_mesh([rows]):
        return function(rows)
    return jnp.concatenate([function(rows[:head]), function(rows[head:])])


def zeros_of[T](
    function: Callable[..., T], *arguments: Any, like: Any, rows: int | None = None
) -> T:
    """Zeros shaped as the function's result, to start a loop whose steps read `like`."""

    def zeros(result: jax.ShapeDtypeStruct) -> Array:
        shape = result.shape if rows is None else (rows, *result.shape[1:])
        return jnp.zeros(shape, result.dtype)

    start: T = varying_like(jax.tree.map(zeros, jax.eval_shape(function, *arguments)), like)
    return start


def _slice[T](rows: T, start: Array | int, size: int) -> T:
    chunk: T = jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, start, size), rows)
    return chunk


def _stack[T](rows: T, count: int, size: int) -> T:
    def stacked(array: Array) -> Array:
        filler = jnp.broadcast_to(array[-1:], (count * size - len(array), *array.shape[1:]))
        return jnp.concatenate([array, filler]).reshape(count, size, *array.shape[1:])

    chunks: T = jax.tree.map(stacked, rows)
    return chunks


def map_stacked[T](function: Callable[[Any], T], rows: Any, most: int) -> T:
    """`function(rows)`, up to `most` rows at a time. The function may close over traced values."""
    num_rows = count_rows(rows)
    if num_rows <= max(most, 1):
        return function(rows)
    count, size = even_chunks(num_rows, most)
    stacked = lax.map(jax.checkpoint(function), _stack(rows, count, size))
    results: T = jax.tree.map(lambda a: a.reshape(count * size, *a.shape[2:])[:num_rows], stacked)
    return results


def map_each_row[T](function: Callable[[Any], T], rows: Any, cost: int) -> T:
    """`vmap(function)(rows)` in bounded memory, for a function that needs `cost` elements a row."""
    if is_one_chunk(count_rows(rows), cost // 2):
        return jax.vmap(function)(rows)
    each = jax.vmap(jax.jit(function))  # Once jitted, it is traced once for both platforms.
    results: T = tuned(lambda tuning, own: map_stacked(each, own, 2 * tuning.chunk // cost), rows)
    return results


def in_small_batches(routine: Callable[[Array], Array], matrices: Array) -> Array:
    """A LAPACK routine on matrices `(..., m, d)`, without a gradient.

    A CPU shares a large batch among its threads and waits for them. Two such calls at once, as
    from two fits in one program, can wait for each other for ever.
    """
    rows, width = matrices.shape[-2:]
    most = UNSHARED_WORK // (rows * width * width)

    def kernel(tuning: Tuning, flat: Array) -> Array:
        return routine(flat) if tuning.accelerated else map_stacked(routine, flat, most)

    @custom_vmap
    def batched(matrices: Array) -> Array:
        flat = matrices.reshape(-1, rows, width)
        if len(flat) <= max(most, 1) or on_a_mesh([flat]):
            return routine(matrices)
        results = tuned(kernel, flat)
        return results.reshape(*matrices.shape[:-2], *results.shape[1:])

    batched.def_vmap(lambda size, flags, matrices: (batched(matrices), True))
    results: Array = batched(lax.stop_gradient(matrices))
    return results


def is_one_chunk(num_rows: int, cost: int) -> bool:
    """Whether so many rows, at `cost` array elements each, are one chunk on every platform."""
    return num_rows * cost <= CPU.chunk or num_rows == 1


def _map_in_place[T](prepare: Prepare[T], cost: int, tuning: Tuning, fixed: Any, rows: Any) -> T:
    num_rows = count_rows(rows)
    count, size = even_chunks(num_rows, tuning.chunk // cost)
    if count == 1:
        return prepare(fixed)(rows)
    function = jax.jit(prepare(fixed))

    def step(index: Array, results: T) -> Any:
        start = jnp.minimum(index * size, num_rows - size)
        # Work that is fused into the update would run on one thread.
        parts = lax.optimization_barrier(function(_slice(rows, start, size)))
        return jax.tree.map(
            lambda whole, part: lax.dynamic_update_slice_in_dim(whole, part, start, 0),
            results,
            parts,
        )

    empty = zeros_of(function, _slice(rows, 0, size), like=(fixed, rows), rows=num_rows)
    results: T = lax.fori_loop(0, count, step, empty)
    return results


def _chunked_batches[T](function: Callable[..., T], cost: int) -> Callable[..., T]:
    wrapped = custom_vmap(function)

    @wrapped.def_vmap
    def rule(size: int, batched: Any, *arguments: Any) -> tuple[T, Any]:
        leaves, tree = jax.tree.flatten(arguments)
        flags = jax.tree.leaves(batched)

        def prepare(fixed: list[Any]) -> Callable[[list[Any]], T]:
            def one(own: list[Any]) -> T:
                joined = [a if flag else b for a, b, flag in zip(own, fixed, flags, strict=True)]
                return function(*jax.tree.unflatten(tree, joined))

            return jax.vmap(one)

        fixed = [None if flag else leaf for leaf, flag in zip(leaves, flags, strict=True)]
        rows = [leaf if flag else None for leaf, flag in zip(leaves, flags, strict=True)]
        if is_one_chunk(size, cost) or on_a_mesh(leaves):
            # An enclosing vmap may yet make it large.
            results = _chunked_batches(lambda a, b: prepare(a)(b), size * cost)(fixed, rows)
        else:
            results = tuned(functools.partial(_map_in_place, prepare, cost), fixed, rows)
        return results, jax.tree.map(lambda _: True, results)

    return wrapped


@custom_vmap
def _mapped_true(arguments: Any) -> Array:
    """True, with the axis of every `vmap` that maps one of the arguments."""
    return jnp.asarray(True)


@_mapped_true.def_vmap
def _mapped_true_batched(size: int, batched: Any, arguments: Any) -> tuple[Array, bool]:
    return jnp.broadcast_to(_mapped_true(arguments), (size,)), True


def batched_in_cache[T](function: Callable[..., T], cost: int) -> Callable[..., T]:
    """The function, such that `vmap` takes a long batch a chunk at a time.

    It must take every traced value as an argument, and needs `cost` array elements a call.
    """
    if cost > CPU.chunk:
        return function
    function = jax.jit(function)  # So that the rules for vmap and grad do not trace it again.

    def smooth(*arguments: Any) -> Any:
        # The chunked form maps every result, and under jit its derivative must have that type too.
        mapped = _mapped_true(lax.stop_gradient(arguments))
        return jax.tree.map(lambda leaf: jnp.where(mapped, leaf, leaf), function(*arguments))

    return with_derivative(_chunked_batches(function, max(cost, 1)), smooth)


def batched_unevenly[T](function: Callable[..., T], cost: int) -> Callable[..., T]:
    """`batched_in_cache` for a loop whose length differs widely among the members of a batch.

    All wait for the slowest, so a CPU takes far fewer at a time. It has no derivative.
    """
    return _chunked_batches(function, min(UNEVEN_COST * cost, CPU.chunk))


def map_rows[T](prepare: Prepare[T], fixed: Any, rows: Any, cost: int) -> T:
    """`prepare(fixed)(rows)`, a chunk of rows at a time.

    `prepare` runs once and must close over no traced value. `cost` is the number of array
    elements that one row needs while it is worked on.
    """
    num_rows = count_rows(rows)
    if is_one_chunk(num_rows, cost):
        return batched_in_cache(lambda a, b: prepare(a)(b), num_rows * cost)(fixed, rows)

    def stacked(tuning: Tuning, fixed: Any, rows: Any) -> T:
        return map_stacked(prepare(fixed), rows, tuning.chunk // cost)

    in_place = functools.partial(tuned, functools.partial(_map_in_place, prepare, cost))
    return with_derivative(in_place, functools.partial(tuned, stacked))(fixed, rows)


def sum_rows[T](function: Callable[[Any, Any, Array], T], fixed: Any, rows: Any, most: int) -> T:
    """The sum of `function(fixed, chunk, fresh)` over chunks of at most `most` rows.

    Rows where `fresh` is False are repeats that fill the last chunk, and must add nothing.
    """
    num_rows = count_rows(rows)
    count, size = even_chunks(num_rows, most)
    if count == 1:
        return function(fixed, rows, jnp.ones(size, bool))
    function = jax.jit(function)

    def start_sum(fixed: Any, rows: Any) -> Any:
        chunk = _slice(rows, 0, size)
        return zeros_of(function, fixed, chunk, jnp.ones(size, bool), like=(fixed, rows))

    def in_place(fixed: Any, rows: Any) -> T:
        def step(index: Array, total: T) -> Any:
            start = jnp.minimum(index * size, num_rows - size)
            fresh = start + jnp.arange(size) >= index * size
            return jax.tree.map(jnp.add, total, function(fixed, _slice(rows, start, size), fresh))

        total: T = lax.fori_loop(0, count, step, start_sum(fixed, rows))
        return total

    def stacked(fixed: Any, rows: Any) -> T:
        def step(total: T, chunk: Any) -> tuple[Any, None]:
            return jax.tree.map(jnp.add, total, jax.checkpoint(function)(fixed, *chunk)), None

        fresh = (jnp.arange(count * size) < num_rows).reshape(count, size)
        total: T = lax.scan(step, start_sum(fixed, rows), (_stack(rows, count, size), fresh))[0]
        return total

    return with_derivative(in_place, stacked)(fixed, rows)


def fold_segments[T](
    function: Callable[[Any, Any], T],
    combine: Callable[[T, T], T],
    fixed: Any,
    rows: Any,
    cost: int,
    least: int,
    converts: bool,
) -> T:
    """`function(fixed, rows)`, for a function that keeps a few numbers for every row.

    Very many rows, of `cost` elements each, go in segments of at least `least`, whose results
    are combined. Memory then stays flat, at the price of copying each segment. An accelerator
    pays that only for narrow rows, or if the function `converts` them and so copies them anyway.
    """
    num_rows = count_rows(rows)
    if num_rows <= max(CPU.chunk, 2 * least):
        return function(fixed, rows)

    def in_segments(tuning: Tuning, fixed: Any, rows: Any) -> T:
        count = -(-num_rows // max(4 * tuning.chunk // max(cost, 8), least))
        if count == 1 or (tuning.accelerated and cost > NARROW and not converts):
            return function(fixed, rows)
        # A few leading rows start the fold, and leave equal segments.
        size = (num_rows - 1) // count
        lead = num_rows - count * size

        def step(index: Array, total: T) -> T:
            return combine(total, function(fixed, _slice(rows, lead + index * size, size)))

        total: T = lax.fori_loop(0, count, step, function(fixed, _slice(rows, 0, lead)))
        return total

    return with_derivative(functools.partial(tuned, in_segments), function)(fixed, rows)
