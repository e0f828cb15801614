"""Products at full precision, and scalar operations that keep gradients finite."""

import functools
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

T = TypeVar("T")

SHORT_AXIS = 16


def matmul(a: Array, b: Array) -> Array:
    """`a @ b`, never rounded to TF32 or bfloat16."""
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def einsum(subscripts: str, *operands: Array) -> Array:
    """`jnp.einsum`, never rounded to TF32 or bfloat16."""
    return jnp.einsum(subscripts, *operands, precision=lax.Precision.HIGHEST)


def divide(numerator: ArrayLike, denominator: Array) -> Array:
    """The quotient, or 0 where the denominator is 0. NaN passes through."""
    zero = denominator == 0
    return jnp.where(zero, 0, numerator / jnp.where(zero, 1, denominator))


def log(value: Array) -> Array:
    """The logarithm, with a zero gradient where it is −inf."""
    zero = value == 0
    return jnp.where(zero, -jnp.inf, jnp.log(jnp.where(zero, 1, value)))


def sqrt(value: Array) -> Array:
    """The square root, or 0 with a zero gradient where the value is not positive."""
    zero = value <= 0
    return jnp.where(zero, 0, jnp.sqrt(jnp.where(zero, 1, value)))


@jax.custom_jvp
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
    return functools.reduce(
        jnp.add,
        [lax.index_in_dim(array, i, axis, keepdims=False) for i in range(array.shape[axis])],
    )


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


def repeated(tree: T, count: int) -> T:
    """Each entry of the leading axis several times in a row, so that there are `count`."""
    longer: T = jax.tree.map(lambda a: jnp.repeat(a, count // len(a), 0), tree)
    return longer


def select(condition: Array, if_true: T, if_false: T) -> T:
    """`jnp.where` over two pytrees of one structure."""
    chosen: T = jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)
    return chosen


def nan_if(bad: Array, tree: T) -> T:
    """The pytree, with NaN in every leaf if `bad`."""
    marked: T = jax.tree.map(lambda leaf: jnp.where(bad, jnp.nan, leaf), tree)
    return marked


def all_finite(*trees: Any) -> Array:
    """Whether no leaf holds NaN or an infinity."""
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(trees)]).all()
