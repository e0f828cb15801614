"""Weighted sums of residuals, and of their products, about a pivot for each class."""

import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array, lax

from gdajax._kernels.arithmetic import take
from gdajax._kernels.by_class import add_by_class, indicators, sum_by_class
from gdajax._kernels.control import with_derivative
from gdajax._kernels.devices import varying_like
from gdajax._kernels.grouping import Blocks, group_rows, most_blocks
from gdajax._kernels.loops import power_of_two, sum_rows
from gdajax._kernels.platforms import CPU, Tuning
from gdajax._kernels.products import LONGEST_PRODUCT, product_over_rows

Products = Literal["none", "squares", "outer"]
Sums = tuple[Array, Array | None]

# Below this many multiplications, K products over all rows cost less than grouping the rows.
UNGROUPED_WORK = 2**22
# Nor does grouping pay, however many rows there are, with so few entries in all the class means.
UNGROUPED_MEANS = 32
# From this many rows and columns on, a symmetric product is worth taking in two parts.
HALVED_SIZE = 128
# An accelerator groups the rows for every kind of sum once there are more than this.
UNGROUPED_ROWS = 4096


def _residuals(
    x: Array, pivots: Array, weights: Array | None, counted: Array | None = None
) -> tuple[Array, Array]:
    """x − pivots, without and with the weights. A row of weight 0 adds nothing, even NaN."""
    residuals = x - pivots
    if weights is not None and weights.dtype == bool:
        counted, weights = weights if counted is None else counted & weights, None
    if counted is not None:
        residuals = jnp.where(counted[..., None], residuals, 0)
    if weights is None:
        return residuals, residuals
    # Finite values stay, so that the derivative with respect to a zero weight is right.
    weights = weights[..., None]
    residuals = jnp.where((weights != 0) | jnp.isfinite(residuals), residuals, 0)
    return residuals, weights * residuals


def _second_sums(
    tuning: Tuning, products: Products, left: Array, right: Array
) -> tuple[Array, ...]:
    """Σ left_i·right_i or Σ left_i·right_iᵀ over rows `(..., n, d)`, in parts for `_joined`.

    A large symmetric product comes without its lower left quarter, which saves that arithmetic.
    """
    if products != "outer":
        return ((left * right).sum(-2),) if products == "squares" else ()
    product, half = functools.partial(product_over_rows, tuning), left.shape[-1] // 2
    if min(left.shape[-2:]) < HALVED_SIZE:
        return (product(left, right),)
    return product(left[..., :half], right), product(left[..., half:], right[..., half:])


def _joined(parts: tuple[Array, ...]) -> Array:
    if len(parts) == 1:
        return parts[0]
    top, corner = parts
    mirrored = top[..., top.shape[-2] :].mT
    return jnp.concatenate([top, jnp.concatenate([mirrored, corner], -1)], -2)


def _labelled_sums(
    tuning: Tuning, products: Products, shared: bool, pivots: Array, rows: Any, fresh: Array
) -> Sums:
    x, labels, weights = rows
    num_classes, width = pivots.shape
    residuals, weighted = _residuals(x, take(pivots, labels), weights, fresh)
    if products == "outer" and not shared:
        # A column of ones makes the same product give the plain sums too.
        spread = jnp.where(indicators(labels, num_classes).T[..., None], weighted[:, None], 0)
        extended = jnp.pad(residuals, ((0, 0), (0, 1)), constant_values=1)
        sums = product_over_rows(tuning, extended, spread.reshape(len(x), -1))
        sums = sums.reshape(-1, num_classes, width)
        return sums[-1], sums[:-1].swapaxes(0, 1)
    if products == "squares" and not shared:
        first, second = sum_by_class(tuning, (weighted, weighted * residuals), labels, num_classes)
        return first, second
    (first,) = sum_by_class(tuning, (weighted,), labels, num_classes)
    if products == "none":
        return first, None
    return first, _joined(_second_sums(tuning, products, weighted, residuals))[None]


def _soft_sums(
    tuning: Tuning, products: Products, shared: bool, pivots: Array, rows: Any, fresh: Array
) -> Sums:
    x, _, memberships = rows
    residuals, weighted = _residuals(x[None], pivots[:, None], memberships.T, fresh[None])
    first = weighted.sum(1)
    if products == "none":
        return first, None
    second = _joined(_second_sums(tuning, products, weighted, residuals))
    return first, second.sum(0, keepdims=True) if shared else second


def _block_sizes(tuning: Tuning, x: Array, num_classes: int, outer: bool) -> tuple[int, int]:
    """The rows in a block, and the blocks in a step."""
    num_rows, width = x.shape
    # Padding wastes half a block for each class, and every block costs a d×d update.
    if tuning.accelerated:
        size = min(LONGEST_PRODUCT * (1 if outer else 4), num_rows // (8 * num_classes))
    else:
        size = min(CPU.chunk // (8 * width), num_rows // (3 * num_classes))
    size = power_of_two(size, 16)
    most = max(1, tuning.chunk // (2 * width * max(size, width if outer else 1)))
    if tuning.accelerated:
        count = most_blocks(num_rows, num_classes, size)
        return size, -(-count // -(-count // most))
    return size, max(1, min(most, num_rows // size))


def _grouped_sums(
    tuning: Tuning,
    products: Products,
    shared: bool,
    pivots: Array,
    x: Array,
    labels: Array,
    weights: Array | None,
) -> Sums:
    """Sums over blocks of one class each, so that all the classes' outer products cost n·d²."""
    num_classes, width = pivots.shape
    size, together = _block_sizes(tuning, x, num_classes, products == "outer")
    blocks = group_rows(tuning, labels, num_classes, size, together)
    second_sums = functools.partial(_second_sums, tuning, products)

    def steps(blocks: Blocks) -> tuple[Array, Array]:
        return blocks.rows.reshape(-1, together, size), blocks.classes.reshape(-1, together)

    def gather(data: Any, rows: Array) -> Any:
        return jax.tree.map(lambda array: take(array, rows), data)

    def add(pivots: Array, totals: Any, data: Any, rows: Array, classes: Array) -> Any:
        residuals, weighted = _residuals(
            data[0], take(pivots, classes)[:, None], data[1], rows >= 0
        )
        parts = weighted.sum(1), *second_sums(weighted, residuals)
        pairs = zip(totals, parts, strict=True)
        return tuple(add_by_class(tuning, total, part, classes) for total, part in pairs)

    def zeros(*like: Any) -> Any:
        block = jax.ShapeDtypeStruct((1 if shared else num_classes, size, width), x.dtype)
        shapes = [pivots.shape, *(part.shape for part in jax.eval_shape(second_sums, block, block))]
        return varying_like(tuple(jnp.zeros(shape, x.dtype) for shape in shapes), like)

    def in_place(pivots: Array, data: Any, blocks: Blocks) -> Any:
        rows, classes = steps(blocks)
        sources = jnp.maximum(rows, 0)

        def step(i: Array, totals: Any) -> Any:
            return add(pivots, totals, gather(data, sources[i]), rows[i], classes[i])

        # An accelerator would stop at every step, to read a count that is not known in advance.
        count = len(rows) if tuning.accelerated else -(-blocks.used // together)
        return lax.fori_loop(0, count, step, zeros(pivots, data, blocks))

    def stacked(pivots: Array, data: Any, blocks: Blocks) -> Any:
        rows, classes = steps(blocks)
        return lax.scan(
            lambda totals, chunk: (jax.checkpoint(add)(pivots, totals, *chunk), None),
            zeros(pivots, data, blocks),
            (gather(data, jnp.maximum(rows, 0)), rows, classes),
        )[0]

    first, *second = with_derivative(in_place, stacked)(pivots, (x, weights), blocks)
    return first, _joined(tuple(second)) if second else None


def _grouping_pays(tuning: Tuning, x: Array, num_classes: int, outer: bool, shared: bool) -> bool:
    (num_rows, width), means = x.shape, num_classes * x.shape[1]
    if tuning.accelerated and num_rows > max(UNGROUPED_ROWS, 64 * num_classes):
        # The sums by class then come with the gather. A wide pooled product would only be padded.
        return not (outer and shared and width >= HALVED_SIZE)
    return outer and not shared and means > UNGROUPED_MEANS and x.size * means > UNGROUPED_WORK


def pivoted_sums(
    tuning: Tuning,
    pivots: Array,
    x: Array,
    labels: Array | None,
    weights: Array | None,
    products: Products,
    shared: bool,
) -> Sums:
    """Σ w·r by class `(K, d)`, and Σ w·r² or Σ w·r·rᵀ by class or pooled, for r = x − pivot.

    With `labels=None`, `weights` is `(n, K)` and every row counts toward every class.
    """
    num_classes, width = pivots.shape
    separate_outer = products == "outer" and not shared
    if labels is None:
        function = functools.partial(_soft_sums, tuning, products, shared)
    elif _grouping_pays(tuning, x, num_classes, products == "outer", shared):
        return _grouped_sums(tuning, products, shared, pivots, x, labels, weights)
    else:
        function = functools.partial(_labelled_sums, tuning, products, shared)
    cost = 2 * width * (num_classes if labels is None or separate_outer else 1)
    # A chunk's rows should outweigh the accumulators that it updates.
    least = 4 * max(width if products == "outer" else 1, 1 if labels is None else num_classes)
    most = max(tuning.chunk // cost, least)
    if tuning.accelerated and products == "outer":
        # Each short product leaves a matrix of its own.
        most = min(most, LONGEST_PRODUCT * max(1, 2 * tuning.chunk // (cost * width)))
    return sum_rows(function, pivots, (x, labels, weights), most)
