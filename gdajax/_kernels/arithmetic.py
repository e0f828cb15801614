"""Products at full precision, and scalar operations that keep gradients finite."""

import functools
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

SHORT_AXIS = 16


def _traced_once[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Jitted, a helper is traced, transformed and lowered once for each shape."""
    return cast("Callable[P, T]", jax.jit(function))


def matmul(a: Array, b: Array) -> Array:
    """`a @ b`, never rounded to TF32 or bfloat16."""
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def einsum(subscripts: str, *operands: Array) -> Array:
    """`jnp.einsum`, never rounded to TF32 or bfloat16."""
    return jnp.einsum(subscripts, *operands, precision=lax.Precision.HIGHEST)


@_traced_once
def divide(numerator: ArrayLike, denominator: Array) -> Array:
    """The quotient, or 0 where the denominator is 0. NaN passes through."""
    zero = denominator == 0
    return jnp.where(zero, 0, numerator / jnp.where(zero, 1, denominator))


@_traced_once
def log(value: Array) -> Array:
    """The logarithm, with a zero gradient where it is −inf."""
    zero = value == 0
    return jnp.where(zero, -jnp.inf, jnp.log(jnp.where(zero, 1, value)))


@_traced_once
def sqrt(value: Array) -> Array:
    """The square root, or 0 with a zero gradient where the value is not positive."""
    zero = value <= 0
    return jnp.where(zero, 0, jnp.sqrt(jnp.where(zero, 1, value)))


@jax.custom_jvp
@_traced_once
def inverse_sqrt(value: Array) -> Array:
    """1/√value, or 0 where the value is not positive."""
    zero = value <= 0
    return jnp.where(zero, 0, lax.rsqrt(jnp.where(zero, 1, value)))


@inverse_sqrt.defjvp
def _inverse_sqrt_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # The usual rule forms value^(−3/2), which leaves float32's range for variances well inside it.
    root = inverse_sqrt(*primals)
    return root, (-0.5 * root) * (tangents[0] * root**2)


def short_sum(array: Array, axis: int) -> Array:
    """`array.sum(axis)`. A short axis is added slice by slice, which fuses and vectorises."""
    if not 0 < array.shape[axis] <= SHORT_AXIS:
        return array.sum(axis)
    total: Array = _by_slices(array, axis)
    return total


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
@functools.partial(jax.jit, static_argnums=1)
def _by_slices(array: Array, axis: int) -> Array:
    return functools.reduce(jnp.add, jnp.unstack(array, axis=axis))


@_by_slices.defjvp
def _by_slices_jvp(axis: int, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # In reverse, each slice would take a kernel of its own.
    return _by_slices(*primals, axis), tangents[0].sum(axis)


@jax.custom_jvp
def diagonals(matrices: Array) -> Array:
    """Those of `(..., d, d)`, as a slice. `jnp.diagonal` gathers, which takes two more kernels."""
    *batch, width = matrices.shape[:-1]
    return lax.slice_in_dim(matrices.reshape(*batch, width * width), 0, None, width + 1, -1)


@diagonals.defjvp
def _diagonals_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # In reverse this is a select, where the slice would become a slow padding.
    on = jnp.broadcast_to(jnp.eye(tangents[0].shape[-1], dtype=bool), tangents[0].shape)
    return diagonals(*primals), jnp.where(on, tangents[0], 0).sum(-1)


def weighted_sum(weights: Array, array: Array) -> Array:
    """Σ_i weights[i]·array[i]."""
    if len(array) > SHORT_AXIS:
        return einsum("i,i...->...", weights, array)
    return short_sum(weights.reshape(-1, *[1] * (array.ndim - 1)) * array, 0)


def with_gradient_of(rough: Array, precise: Array) -> Array:
    """The value of `precise`, with the derivative of `rough`, another way to the same result."""
    return lax.stop_gradient(precise) + (rough - lax.stop_gradient(rough))


def two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """The rounded sum and its exact rounding error (Knuth)."""
    total = a + b
    b_part = total - a
    return total, (a - (total - b_part)) + (b - b_part)


def take(array: Array, index: Array) -> Array:
    """`array[index]` for indices known to be in range."""
    return array.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def entry(array: Array, index: Array, axis: int = 0) -> Array:
    """`take` of one index, along any axis."""
    one: Array = lax.dynamic_index_in_dim(array, index, axis, False, allow_negative_indices=False)
    return one


def repeated[T](tree: T, count: int) -> T:
    """Each entry of the leading axis several times in a row, so that there are `count`."""
    longer: T = jax.tree.map(lambda a: jnp.repeat(a, count // len(a), 0), tree)
    return longer


def select[T](condition: Array, if_true: T, if_false: T) -> T:
    """`jnp.where` over two pytrees of one structure."""
    chosen: T = jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)
    return chosen


@_traced_once
def computed_once[T](tree: T) -> T:
    """The same floats, which XLA will store and not work out again in each kernel that reads them.

    It repeats any chain of cheap operations, through an optimization barrier too, but no division.
    """
    stored: T = jax.tree.map(lambda leaf: leaf / jnp.where(jnp.isnan(leaf), 2, 1), tree)
    return stored


def nan_if[T](bad: Array, tree: T) -> T:
    """The pytree, with NaN in every leaf if `bad`."""
    marked: T = jax.tree.map(lambda leaf: jnp.where(bad, jnp.nan, leaf), tree)
    return marked


def all_finite(*trees: Any) -> Array:
    """Whether no leaf holds NaN or an infinity."""
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(trees)]).all()
