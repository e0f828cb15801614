"""The package's own `jit`. Its programs compile quickly for small inputs, and do not pile up."""

import functools
from collections import Counter
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import get_opaque_trace_state

from gdajax._kernels.platforms import compiler_options, device_for

# Up to this many elements in any argument, a program takes far longer to compile than to run.
SMALL = 2**16
# The same for a program that makes no pass over rows, whose time goes to libraries or tiny steps.
SMALL_WITHOUT_ROWS = 2**21
# A program holds up to a hundred memory maps, and Linux ends a process at about 65,000.
MOST_PROGRAMS = 256

with jax.core.eval_context():
    _EAGER = get_opaque_trace_state()
_held: Counter[Any] = Counter()
"""The number of programs that each jitted function has compiled for eager calls."""


def is_eager() -> bool:
    """Whether this call is outside every `jit`, `vmap` and `grad`."""
    return bool(get_opaque_trace_state() == _EAGER)


def is_traced(*trees: Any) -> bool:
    """Whether any leaf is a placeholder of `jit`, `vmap` or `grad`."""
    if is_eager():
        return False
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def _make_room() -> None:
    """Past `MOST_PROGRAMS`, the function that holds the most loses its own."""
    if _held.total() > MOST_PROGRAMS:
        ((fullest, _),) = _held.most_common(1)
        _held.pop(fullest, None)
        fullest.clear_cache()


def _counted_jit(function: Callable[..., Any], **options: Any) -> Any:
    @functools.wraps(function)
    def counting(*arguments: Any, **keywords: Any) -> Any:
        _held[jitted] += 1
        return function(*arguments, **keywords)

    jitted = jax.jit(counting, **options)
    return jitted


class _Jitted[T]:
    def __init__(self, function: Callable[..., T], small: int = SMALL, **options: Any) -> None:
        functools.update_wrapper(self, function)
        self.nested, self.small = jax.jit(function, **options), small

        # JAX takes compiler options only for a whole program.
        @functools.cache
        def alone(device: Any, small: bool) -> Any:
            compiler = compiler_options(device, small)
            return _counted_jit(function, compiler_options=compiler, **options)

        self.alone = alone

    def __call__(self, *arguments: Any, **keywords: Any) -> T:
        jitted = self.nested
        if is_eager():
            _make_room()
            leaves = jax.tree.leaves((arguments, keywords))
            jitted = self.alone(device_for(leaves), _largest(leaves) <= self.small)
        result: T = jitted(*arguments, **keywords)
        return result


def _largest(leaves: list[Any]) -> int:
    # A static whole number may be the length of a result.
    return max([a if type(a) is int else getattr(a, "size", 0) for a in leaves], default=0)


def jit[T](function: Callable[..., T]) -> Callable[..., T]:
    """`jax.jit`, with the result's type kept for type checkers. It takes NumPy arrays too."""
    return _Jitted(function)


def jit_with[T](
    *static: int | str, **options: Any
) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """`jit` with static arguments, given by their positions or else by their names.

    The options are those of `jax.jit`, and `small`, in place of `SMALL`.
    """
    options["static_argnames" if isinstance(static[0], str) else "static_argnums"] = static
    return lambda function: _Jitted(function, **options)
