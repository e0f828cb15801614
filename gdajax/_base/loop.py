"""The loop of every method that iterates until it settles."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from gdajax._kernels.arithmetic import select
from gdajax._kernels.control import branch, with_derivative
from gdajax._kernels.devices import varying_like


def iterate[S](
    step: Callable[[Any, S], S],
    unsettled: Callable[[S], Array],
    fixed: Any,
    start: S,
    max_steps: int,
) -> tuple[S, Array]:
    """Repeat `state = step(fixed, state)` while `unsettled(state)`, and count the steps.

    Derivatives go through the steps that are taken, to `fixed` and `start` alone.
    """

    def active(run: tuple[S, Array]) -> Array:
        return (run[1] < max_steps) & unsettled(run[0])

    def advance(fixed: Any, run: tuple[S, Array]) -> tuple[S, Array]:
        return step(fixed, run[0]), run[1] + 1

    def until_settled(fixed: Any, run: Any) -> Any:
        return lax.while_loop(active, functools.partial(advance, fixed), run)

    def every_step(fixed: Any, run: Any) -> Any:
        # A while loop cannot be differentiated in reverse. This form skips its idle steps.
        def one(run: Any, _: None) -> tuple[Any, None]:
            going = active(run)
            return branch(going, lambda: select(going, advance(fixed, run), run), lambda: run), None

        return lax.scan(jax.checkpoint(one), run, length=max_steps)[0]

    run = varying_like((start, jnp.int32(0)), start)
    state, num_steps = with_derivative(until_settled, every_step)(fixed, run)
    return state, num_steps
