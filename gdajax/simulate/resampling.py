"""Many data sets at once: given ones, bootstrap resamples and relabellings."""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from gdajax._base.arrays import AnyArray, Data, as_array, borrow, float_type, on_host
from gdajax._base.checks import PROPER_SHARE, check_count, check_flag
from gdajax._base.faults import any_set, postponing
from gdajax._base.groups import number_groups
from gdajax._base.programs import SMALL, is_eager, jit_with
from gdajax._base.rows import Rows, class_numbers
from gdajax._kernels.batches import map_batches
from gdajax._kernels.platforms import compiler_options, device_for
from gdajax.fitting.methods import Method, bound_weights, call, check_weights_count, takes_weights
from gdajax.fitting.stats import Stats
from gdajax.models import Model


def batched[T](function: Callable[..., T]) -> Callable[..., T]:
    """`jit(vmap(function))`, in batches that stay in cache, so that only the results take memory.

    Every argument is mapped over its leading axis.

    Example:
        >>> batched(lambda a, b: (a * b).sum())(jnp.ones((3, 2)), jnp.arange(3.0)).tolist()
        [0.0, 2.0, 4.0]
    """

    def mapped(*arguments: Any) -> T:
        shapes = [leaf.shape for leaf in jax.tree.leaves(arguments)]
        if len({shape[:1] for shape in shapes}) != 1 or not shapes[0]:
            raise ValueError(f"The arguments must share a leading axis, and have shapes {shapes}.")
        return map_batches(function, arguments)

    return jax.jit(mapped)


def _replicated[T](function: Callable[..., T], rows: Rows, *items: Array) -> T:
    """`batched(function)(*items)`. An eager call compiles rare paths only if an item needs them."""
    if not is_eager():
        return batched(function)(*items)

    def usual(*item: Array) -> tuple[T, Array]:
        with postponing() as flags:
            return function(*item), any_set(flags)

    def run(each: Callable[..., Any]) -> Any:
        options = compiler_options(device_for([rows.x, *items]), rows.x.size <= SMALL)
        return jax.jit(batched(each), compiler_options=options)(*items)

    first, lacking = run(usual)
    results: T = run(function) if np.asarray(lacking).any() else first
    return results


class Bootstrap(NamedTuple):
    """A statistic and its resampled values. One NaN draw makes the summaries NaN."""

    estimate: Any
    """The statistic of the data as given."""
    draws: Any
    """The same pytree, with a leading axis of replications."""

    def standard_error(self) -> Any:
        """The standard deviation of the draws."""
        return jax.tree.map(lambda leaf: leaf.std(0, ddof=1), self._arrays())

    def interval(self, level: float = 0.95) -> tuple[Any, Any]:
        """The lower and upper ends of the percentile interval."""
        PROPER_SHARE.check(level, "level")
        lower, upper = (
            jax.tree.map(
                functools.partial(jnp.quantile, q=(1 + side * level) / 2, axis=0), self._arrays()
            )
            for side in (-1, 1)
        )
        return lower, upper

    def _arrays(self) -> Any:
        # A model's leaves are factors and offsets from its own origin, so they do not line up.
        kinds = Model, Stats
        parts = jax.tree.leaves(self.draws, is_leaf=lambda part: isinstance(part, kinds))
        if any(isinstance(part, kinds) for part in parts):
            raise TypeError(
                "Models and Stats have no standard error or interval. Have the statistic return "
                "their read-outs, such as params.means, or use draws.means directly."
            )
        return self.draws


def _labelled(x: Data, y: Data, num_classes: int | None) -> Rows:
    """The labels, checked. Only the statistic reads x, so the rows stand for its size alone."""
    shape, labels = borrow(x, "x").shape, np.shape(y)
    if not shape or 0 in shape[1:] or shape[:1] != labels[:1]:
        raise ValueError(
            f"x must have the shape (n, ...) and y the shape (n,), not {shape} and {labels}."
        )
    cells = np.broadcast_to(False, (shape[0], math.prod(shape[1:])))
    rows = Rows.of(cells, y, None, num_classes)
    if rows.y.ndim != 1 or rows.weights is not None:
        raise ValueError("Resampling needs one or more rows, and labels y of shape (n,).")
    return rows


def bootstrap_weights(key: Array, y: Data, *, stratified: bool = False) -> Int[Array, " n"]:
    """How often each row is drawn in one resample. `stratified` keeps every class's size."""
    labels = as_array(y, "y")
    if labels.ndim != 1:
        raise ValueError(f"y must be labels of shape (n,), not {labels.shape}.")
    return _bootstrap_weights(key, labels, check_flag(stratified, "stratified"))


@jit_with(2)
def _bootstrap_weights(key: Array, y: Array, stratified: bool) -> Array:
    if stratified:
        order = jnp.argsort(y)
        ends = [jnp.searchsorted(y[order], y, side=side) for side in ("left", "right")]
        drawn = order[jax.random.randint(key, y.shape, *ends)]
    else:
        drawn = jax.random.randint(key, y.shape, 0, len(y))
    return jnp.zeros(len(y), jnp.int32).at[drawn].add(1)


def bootstrap(
    key: Array,
    statistic: Method,
    x: Data,
    y: Data,
    *,
    replications: int = 1000,
    stratified: bool = False,
    num_classes: int | None = None,
) -> Bootstrap:
    """A statistic of rows drawn with replacement. The rows stay in place, and their weights vary.

    Args:
        key: a random key.
        statistic: a function `(x, y, weights=...)` that works under `jit` and returns any pytree,
            such as `fit`. As in `study`, it may take `key` first, and `num_classes`.
            Weights that are bound to it are multiplied by the resample's.
        x: rows `(n, ...)`, of any shape that the statistic takes.
        y: labels `(n,)`.
        replications: the number of resamples.
        stratified: whether to draw within each class. Otherwise a small class may get no rows.
        num_classes: K. It is needed when the labels are traced.

    Example:
        >>> def mean(x, y, weights):
        ...     return jnp.average(x[:, 0], weights=weights)
        >>> result = bootstrap(jax.random.key(0), mean, jnp.arange(100.0)[:, None], [0] * 100)
        >>> print(result.estimate, result.standard_error().round())
        49.5 3.0
    """
    rows, count = _labelled(x, y, num_classes), check_count(replications, "replications")
    if not takes_weights(statistic):
        raise TypeError("The statistic must take the keyword weights, as fit(x, y, weights=) does.")
    draw_key, own_key = jax.random.split(key)

    bound = bound_weights(statistic, len(rows.y))

    def weighted(key: Array, counts: Any) -> Any:
        weights = counts if bound is None else counts * bound
        return call(statistic, key, x, y, rows.num_classes, weights=weights)

    def resampled(key: Array) -> Any:
        first, second = jax.random.split(key)
        return weighted(second, bootstrap_weights(first, rows.y, stratified=stratified))

    # The plain call comes first, since it is the one that can name a bad row.
    ones = jnp.ones(len(rows.y), jnp.int32)
    estimate = weighted(own_key, ones)
    check_weights_count(statistic, own_key, x, rows.y, rows.num_classes, ones)
    return Bootstrap(estimate, _replicated(resampled, rows, jax.random.split(draw_key, count)))


class PermutationTest(NamedTuple):
    """A test of whether the labels are independent of the rows."""

    statistic: Float[Array, "..."]
    p_value: Float[Array, "..."]
    """(1 + the null values at least as extreme) / (1 + their number); NaN if any is NaN."""
    null: Float[Array, "replications ..."]


def permutation_test(
    key: Array,
    statistic: Method,
    x: Data,
    y: Data,
    *,
    replications: int = 999,
    alternative: Literal["greater", "less", "two-sided"] = "greater",
    num_classes: int | None = None,
    blocks: Data | None = None,
    correction: Literal["max"] | None = None,
) -> PermutationTest:
    """Compare a statistic with its values under shuffled labels.

    Args:
        key: a random key.
        statistic: a function `(x, y)` that works under `jit` and returns an array. As in `study`,
            it may take `key` first, and `num_classes`. Each entry gets its own p-value.
        x: rows `(n, ...)`, of any shape that the statistic takes.
        y: labels `(n,)`.
        replications: the number of shuffles.
        alternative: which values count against independence; `"less"` for an error rate.
        num_classes: K. It is needed when the labels are traced.
        blocks: a label of any type for each row, such as its run or subject; an integer if it is
            traced. Labels are then shuffled only within each block.
        correction: with `"max"`, each entry is compared with the most extreme entry of each
            shuffle. If the labels are independent of the rows, the chance that any p-value is at
            most α is then at most α. The entries should be on one scale.

    Example:
        >>> def gaps(x, y):
        ...     return jnp.tensordot(2.0 * y - 1, x, 1)
        >>> y, runs = np.arange(40) % 2, np.arange(40) // 10
        >>> x = np.random.default_rng(0).normal(size=(40, 2, 3))
        >>> x[:, 1, 2] += 3 * y
        >>> test = permutation_test(jax.random.key(0), gaps, x, y, blocks=runs, correction="max")
        >>> np.argwhere(test.p_value < 0.01).tolist()
        [[1, 2]]
    """
    rows, count = _labelled(x, y, num_classes), check_count(replications, "replications")
    if alternative not in ("greater", "less", "two-sided"):
        raise ValueError(f"alternative is 'greater', 'less' or 'two-sided', not {alternative!r}.")
    if correction not in (None, "max"):
        raise ValueError(f"correction is None or 'max', not {correction!r}.")
    numbers = None if blocks is None else _block_numbers(blocks, rows.y)
    draw_key, own_key = jax.random.split(key)

    def labelled(key: Array, labels: Data) -> Array:
        value = jnp.asarray(call(statistic, key, x, labels, rows.num_classes))
        return value.astype(float_type(value))

    def shuffled(key: Array, moves: Array) -> Array:
        first, second = jax.random.split(key)
        labels = class_numbers(rows.y, rows.num_classes)
        labels = jnp.where(moves, _shuffle(first, labels, numbers), labels)
        return labelled(jax.lax.select(moves, second, own_key), labels)

    # The plain call can name a bad row. The data also goes through the program that the shuffles
    # take, since another program rounds in another way.
    observed, keys = labelled(own_key, rows.y), jax.random.split(draw_key, count)
    values = _replicated(
        shuffled, rows, jnp.concatenate([own_key[None], keys]), jnp.arange(count + 1) > 0
    )
    return PermutationTest(observed, _p_value(values, alternative, correction), values[1:])


def _block_numbers(blocks: Data, y: AnyArray) -> AnyArray:
    numbers = number_groups(blocks, len(y), "blocks").numbers
    if on_host(numbers) and on_host(y):
        labels, examples = np.asarray(y), np.zeros(len(y), y.dtype)
        examples[numbers] = labels
        if (labels == examples[numbers]).all():
            raise ValueError(
                "No block holds more than one class, so a shuffle within blocks changes nothing. "
                "If labels belong to whole blocks, test one row for each block, without blocks."
            )
    return numbers


def _shuffle(key: Array, labels: AnyArray, blocks: AnyArray | None) -> Array:
    """The labels in a random order, in which each stays in its block."""
    if blocks is None:
        return jax.random.permutation(key, labels)
    # Sorted by block, once at random and once as given, the rows of a block take the same places.
    parts: Any = blocks, jax.random.bits(key, labels.shape, jnp.uint32), labels
    drawn = jax.lax.sort(parts, num_keys=2)
    xp: Any = np if isinstance(blocks, np.ndarray) else jnp
    moved: Array = drawn[2][xp.argsort(xp.argsort(blocks, stable=True))]
    return moved


@jit_with(1, 2)
def _p_value(values: Array, alternative: str, correction: str | None) -> Array:
    """The rank of the first value among them all, or among the extremes of each."""
    observed, null = values[0], values[1:]
    # A shuffle that ties with the data must count, though its sums were rounded in another order.
    # But a statistic may vary in its last digits alone, as Wilks' lambda does in a large sample.
    size, gaps = (
        jnp.where(jnp.isfinite(value), jnp.abs(value), 0)
        for value in (observed, null - observed[None])
    )
    slack = jnp.minimum(100 * jnp.finfo(observed.dtype).eps * size, 1e-3 * gaps.mean(0))
    highs = lows = null
    if correction:
        entries = tuple(range(1, null.ndim))
        highs, lows = (most(null, entries, keepdims=True) for most in (jnp.nanmax, jnp.nanmin))
    greater, less = (
        (1 + extreme.sum(0, dtype=observed.dtype)) / (1 + len(null))
        for extreme in (highs >= (observed - slack)[None], lows <= (observed + slack)[None])
    )
    both = jnp.minimum(2 * jnp.minimum(greater, less), 1)
    chosen = {"greater": greater, "less": less, "two-sided": both}[alternative]
    return jnp.where(jnp.isnan(null).any(0) | jnp.isnan(observed), jnp.nan, chosen)
