"""Control flow that stays cheap under `vmap` and `grad`."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import Array, lax
from jax.custom_batching import custom_vmap

from gdajax._kernels.devices import typed_alike

T = TypeVar("T")


@custom_vmap
def any_lane(flag: Array) -> Array:
    """`flag.any()`, taken over every enclosing `vmap` as well."""
    return flag.any()


@any_lane.def_vmap
def _any_lane_batched(size: int, batched: list[bool], flag: Array) -> tuple[Array, bool]:
    return any_lane(flag), False


def branch(needed: Array, general: Callable[[], T], shortcut: Callable[[], T]) -> T:
    """Run `general` if any lane needs it, else `shortcut`.

    `vmap` turns a plain `cond` into both branches. Here it runs one, so `general` must also be
    right for the lanes that did not need it.
    """
    result: T = lax.cond(any_lane(needed), *typed_alike(general, shortcut))
    return result


def with_derivative(fast: Callable[..., T], smooth: Callable[..., T]) -> Callable[..., T]:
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
