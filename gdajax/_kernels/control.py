"""Control flow that stays cheap under `vmap` and `grad`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from gdajax._kernels.devices import typed_alike

UNUSED_NAN = 0x7FC0DEAD


@custom_vmap
def any_in_batch(flag: Array) -> Array:
    """`flag.any()`, taken over every enclosing `vmap` as well."""
    return flag.any()


@any_in_batch.def_vmap
def _any_batched(size: int, batched: list[bool], flag: Array) -> tuple[Array, bool]:
    return any_in_batch(flag), False


def branch[T](needed: Array, general: Callable[[], T], shortcut: Callable[[], T]) -> T:
    """Run `general` if any member of a `vmap` batch needs it, else `shortcut`.

    `vmap` turns a plain `cond` into both branches. Here it runs one, so `general` must also be
    right for the members that did not need it.
    """
    result: T = lax.cond(any_in_batch(needed), *typed_alike(general, shortcut))
    return result


def with_derivative[T](fast: Callable[..., T], smooth: Callable[..., T]) -> Callable[..., T]:
    """A function that evaluates as `fast` and differentiates as `smooth`.

    Both must take every traced value as an argument.
    """
    function = jax.custom_jvp(fast)

    def rule(primals: Any, tangents: Any) -> Any:
        # Leaving constant inputs out of the derivative spares the products with their zeros.
        values, tree = jax.tree.flatten(primals)
        slopes = jax.tree.leaves(tangents)
        moving = [i for i, slope in enumerate(slopes) if not _is_zero(slope)]

        def of_moving(*moved: Array) -> T:
            new = dict(zip(moving, moved, strict=True))
            return smooth(*jax.tree.unflatten(tree, [new.get(i, v) for i, v in enumerate(values)]))

        return jax.jvp(of_moving, [values[i] for i in moving], [slopes[i] for i in moving])

    function.defjvp(rule, symbolic_zeros=True)
    return function


def _is_zero(tangent: Any) -> bool:
    return isinstance(tangent, jax.custom_derivatives.SymbolicZero)


def in_two_attempts[T](
    needed: Callable[[T, Array], Array], attempt: Callable[[T, Array], T], start: T
) -> T:
    """`state = attempt(state, first)` up to twice, each time if `needed(state, first)`.

    As a loop, the attempt is compiled once.
    """

    def step(number: Array, state: T) -> T:
        first = number == 0
        return branch(needed(state, first), lambda: attempt(state, first), lambda: state)

    state: T = lax.fori_loop(0, 2, step, start)
    return state


def waiting_for(earlier: Any, array: Array) -> Array:
    """The array, once the work for the `earlier` arrays is done.

    It keeps two batches of LAPACK calls from running at once; see `in_small_batches`. The link is
    a test that XLA cannot know to fail: for a NaN with a payload that no arithmetic gives.
    """
    firsts = [leaf.ravel()[0] for leaf in jax.tree.leaves(earlier) if leaf.size]
    if not firsts:
        return array
    bits = lax.bitcast_convert_type(jnp.float32(lax.stop_gradient(sum(firsts))), "int32")
    return jnp.where(bits == UNUSED_NAN, jnp.zeros_like(array), array)
