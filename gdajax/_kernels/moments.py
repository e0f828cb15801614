"""Class counts, means and covariances in one pass over the rows, without cancellation.

The sums are taken about a pivot near each class's mean. The pivot starts at one of the class's
own rows, so that a constant column gives exact zeros, and moves to the mean of a sample. If it
still proves far from the mean, the pass is repeated about the mean.
"""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from gdajax._kernels import by_class
from gdajax._kernels.arithmetic import diagonals, divide, einsum, take, two_sum
from gdajax._kernels.control import in_two_attempts
from gdajax._kernels.loops import zeros_of
from gdajax._kernels.platforms import CPU, Tuning, tuned
from gdajax._kernels.products import LONGEST_PRODUCT
from gdajax._kernels.sums import Products, Sums, pivoted_sums

# Partial sums of this many weights are exact for any modest integer weights.
WEIGHTS_PER_SUM = 1024
# Up to this many rows, a second pass costs less than a sample.
UNSAMPLED_ROWS = 4096


class ClassMoments(NamedTuple):
    """The mean of class k is `pivots[k] + shifts[k]`."""

    count_parts: Array
    """`(2, K)`: the total weights, rounded, and what the rounding lost."""
    mean_weight: Array
    """`(K,)`: Σw²/Σw."""
    pivots: Array
    shifts: Array
    covariance: Array
    """`(G, d, d)` or `(G, d)`, with the total weight as divisor; G is 1 if pooled, else K."""


def _whole_numbers(most: int) -> Any:
    """A type for counting. On a CPU, small reductions are several times faster in floats."""
    return jnp.float32 if most <= by_class.FEW_INDICATORS else jnp.int32


def _partial_totals(
    tuning: Tuning, labels: Array | None, weights: Array, num_classes: int
) -> Array:
    """Sums of the weights by class over parts of the rows, `(parts, K)`."""
    parts = -(-len(weights) // WEIGHTS_PER_SUM)
    if labels is None:
        padded = jnp.pad(weights, ((0, -len(weights) % parts), (0, 0)))
        return padded.reshape(parts, -1, num_classes).sum(1)
    if len(labels) * num_classes <= by_class.FEW_INDICATORS:
        return jnp.where(by_class.indicators(labels, num_classes), weights, 0).sum(1)[None]
    if jnp.issubdtype(weights.dtype, jnp.integer):
        parts = 1
    return by_class.partial_totals(
        tuning, weights, labels, num_classes, min(parts, len(labels) // num_classes)
    )


def exact_total(parts: Array, total: Any = None) -> Array:
    """Σ parts over the leading axis, as `(2, ...)`: the rounded sum and what the rounding lost.

    `total` replaces the sum over that axis, for parts that lie on different devices.
    """
    total = total or functools.partial(jnp.sum, axis=0)
    # On a grid of one part in 2^mantissa of the sum, every partial sum is exact.
    _, exponent = jnp.frexp(lax.stop_gradient(total(parts)))
    grid = jnp.ldexp(jnp.asarray(jnp.finfo(parts.dtype).eps, parts.dtype), exponent)
    coarse = jnp.round(divide(parts, grid[None])) * grid[None]
    return jnp.stack(two_sum(total(coarse), total(parts - coarse)))


def _counts(
    tuning: Tuning, labels: Array | None, weights: Array | None, num_classes: int, dtype: Any
) -> Array:
    if weights is None or weights.dtype == bool:
        assert labels is not None
        ones = jnp.full(len(labels), 1 if weights is None else weights, _whole_numbers(len(labels)))
        counts = _partial_totals(tuning, labels, ones, num_classes).sum(0)
        rounded = counts.astype(dtype)
        return jnp.stack([rounded, (counts - rounded.astype(counts.dtype)).astype(dtype)])
    parts = _partial_totals(tuning, labels, weights, num_classes)
    return jnp.pad(parts, ((0, 1), (0, 0))) if len(parts) == 1 else exact_total(parts)


def _heaviest_rows(
    tuning: Tuning, labels: Array | None, weights: Array | None, num_classes: int
) -> Array:
    if labels is None:
        assert weights is not None
        return weights.argmax(0)
    rows = jnp.arange(len(labels), dtype=_whole_numbers(len(labels)))
    if weights is not None and weights.dtype == bool:
        rows = jnp.where(weights, rows, 0)
    elif weights is not None:
        heaviest = take(by_class.max_by_class(tuning, weights, labels, num_classes), labels)
        rows = jnp.where(weights == heaviest, rows, 0)
    return by_class.max_by_class(tuning, rows, labels, num_classes).astype(jnp.int32)


def _rough_means(
    tuning: Tuning, x: Array, labels: Array | None, weights: Array | None, counts: Array
) -> Array:
    """Each class's mean, by a pass over all the rows."""
    own = take(x, _heaviest_rows(tuning, labels, weights, len(counts)))
    own = jnp.where(counts[:, None] == 0, 0, own)
    first, _ = pivoted_sums(tuning, own, x, labels, weights, "none", False)
    return own + divide(first, counts[:, None])


def _sample_means(
    tuning: Tuning, x: Array, labels: Array, weights: Array | None, num_classes: int
) -> Array:
    """Each class's mean over a few of its rows."""
    live = None if weights is None else weights != 0
    rows = by_class.sample_by_class(tuning, labels, live, num_classes)
    found, rows = rows >= 0, jnp.maximum(rows, 0)
    shares = jnp.where(found, 1 if weights is None else take(weights, rows), 0).astype(x.dtype)
    points = jnp.where(found[..., None], take(x, rows), 0)
    own = jnp.take_along_axis(points, shares.argmax(0)[None, :, None], 0)
    shares = divide(shares, shares.sum(0, keepdims=True))
    return own[0] + (shares[..., None] * (points - own)).sum(0)


def _about_means(sums: Sums, counts: Array, products: Products, shared: bool) -> tuple[Array, ...]:
    """Mean shifts, covariances, and whether the shifts cancelled most of a variance."""
    first, second = sums
    assert second is not None
    shifts = divide(first, counts[:, None])
    removed = (first * shifts).sum(0, keepdims=True) if shared else first * shifts
    if products == "outer":
        squares = diagonals(second)
        if shared:
            scatter = second - einsum("ki,kj->ij", first, shifts)[None]
        else:
            scatter = second - first[:, :, None] * shifts[:, None]
    else:
        squares, scatter = second, second - removed
    totals = counts.sum(keepdims=True) if shared else counts
    covariance = scatter * jnp.expand_dims(divide(1, totals), tuple(range(1, scatter.ndim)))
    return shifts, covariance, (removed > 0.75 * squares).any()


def _class_moments(
    num_classes: int,
    products: Products,
    shared: bool,
    tuning: Tuning,
    x: Array,
    labels: Array | None,
    weights: Array | None,
) -> ClassMoments:
    count_parts = _counts(tuning, labels, weights, num_classes, x.dtype)
    counts = count_parts[0]
    mean_weight = jnp.sign(counts)
    if weights is not None and weights.dtype != bool:
        # Relative weights keep the products in range whatever the weights' scale.
        largest = lax.stop_gradient(weights.max())
        weights, counts = divide(weights, largest), divide(counts, largest)
        squares = _partial_totals(tuning, labels, weights**2, num_classes).sum(0)
        # A class of negligible weight has squares that underflow; its rows then count as one.
        mean_weight = largest * jnp.where(squares == 0, counts, divide(squares, counts))

    def sums_about(pivots: Array) -> tuple[Array, ...]:
        sums = pivoted_sums(tuning, pivots, x, labels, weights, products, shared)
        return pivots, *_about_means(sums, counts, products, shared)

    if labels is None or len(x) <= max(UNSAMPLED_ROWS, 4 * by_class.SAMPLE_PLACES * num_classes):
        pivots = _rough_means(tuning, *lax.stop_gradient((x, labels, weights, counts)))
        return ClassMoments(count_parts, mean_weight, *sums_about(pivots)[:3])
    pivots = _sample_means(tuning, *lax.stop_gradient((x, labels, weights)), num_classes)

    def attempt(state: tuple[Array, ...], first: Array) -> tuple[Array, ...]:
        return sums_about(lax.stop_gradient(jnp.where(first, pivots, state[0] + state[1])))

    start = zeros_of(sums_about, pivots, like=(x, labels, weights))
    state = in_two_attempts(lambda state, first: first | state[3], attempt, start)
    return ClassMoments(count_parts, mean_weight, *state[:3])


def class_moments(
    x: Array,
    labels: Array | None,
    weights: Array | None,
    num_classes: int,
    products: Products,
    shared: bool,
) -> ClassMoments:
    """The moments of rows `(n, d)` with int32 labels in 0..K−1 and optional weights `(n,)`.

    With `labels=None`, `weights` is `(n, K)` and every row counts toward every class. With labels
    they may be boolean, which costs hardly anything.
    """
    kernel = functools.partial(_class_moments, num_classes, products, shared)
    short = len(x) <= min(LONGEST_PRODUCT, by_class.FEW_INDICATORS // num_classes)
    if short and x.size <= CPU.chunk:
        return kernel(CPU, x, labels, weights)
    return tuned(kernel, x, labels, weights)
