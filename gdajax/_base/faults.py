"""Bad values and rare cases, which an eager call can act on and a traced one must carry along."""

import contextlib
import itertools
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import get_opaque_trace_state

from gdajax._base.programs import is_traced
from gdajax._base.pytree import pytree, static
from gdajax._kernels.control import branch


@pytree
class Faults:
    """The first thing that is wrong with a result. Jitted code finds it, and the caller reports it.

    So a bad value raises where the input is concrete, and otherwise makes that one result NaN.
    """

    code: Array
    """−1 for none; else the fault's number, plus its position times the number of faults."""
    messages: tuple[str, ...] = static()

    @classmethod
    def of(cls, flags: Mapping[str, Array]) -> Self:
        """From messages and their flags, by precedence. A flag may be an array over the classes."""
        code = jnp.int32(-1)
        for number, flag in reversed(list(enumerate(flags.values()))):
            position = flag.argmax().astype(np.int32) if flag.ndim else 0
            code = jnp.where(flag.any(), number + len(flags) * position, code)
        return cls(code, tuple(flags))

    def any(self) -> Array:
        return self.code >= 0

    def found(self) -> bool:
        """Whether there is a fault and it can be read."""
        return not is_traced(self.code) and bool(np.asarray(self.code) >= 0)

    def spoil[T](self, tree: T) -> T:
        """The pytree; if there is a fault, with NaN in every float and 0 in its other leaves."""
        spoiled: T = jax.tree.map(
            lambda leaf: jnp.where(self.any(), jnp.nan if leaf.dtype.kind == "f" else False, leaf),
            tree,
        )
        return spoiled

    def report(self, check_input: Callable[[], None] | None = None, **details: Any) -> None:
        """Raise a ValueError if a fault is `found`.

        `check_input` gets the first chance, so that it can name the row at fault. The message is
        formatted with the position as `at`, and with the `details`, which may be functions of that.
        """
        if not self.found():
            return
        if check_input is not None:
            check_input()
        at, number = divmod(int(self.code), len(self.messages))
        message = self.messages[number]
        used = {name: detail for name, detail in details.items() if "{" + name in message}
        values = {name: detail(at) if callable(detail) else detail for name, detail in used.items()}
        raise ValueError(message.format(at=at, **values))


def shows_nan(values: Any) -> bool:
    """Whether an array can be read, and holds a NaN."""
    return not is_traced(values) and bool(np.isnan(np.asarray(values)).any())


_postponed: ContextVar[tuple[Any, list[Array]] | None] = ContextVar("postponed", default=None)


@contextlib.contextmanager
def postponing() -> Iterator[list[Array]]:
    """Meanwhile, leave rare paths out of this trace, and list the flags that would call for them.

    A result is good only if no flag is set. Flags cannot leave an inner trace, so that is complete.
    """
    flags: list[Array] = []
    token = _postponed.set((get_opaque_trace_state(), flags))
    try:
        yield flags
    finally:
        _postponed.reset(token)


def any_set(flags: list[Array]) -> Array:
    """Whether the flags from `postponing` call for a rare path."""
    return jnp.array([flag.any() for flag in flags], bool).any()


def _waiting_flags() -> list[Array] | None:
    postponed = _postponed.get()
    return postponed[1] if postponed and postponed[0] == get_opaque_trace_state() else None


def if_needed[T](needed: Any, rare: Callable[[], T], usual: Callable[[], T]) -> T:
    """`rare()` if any flag is set, else `usual()`. Eagerly, only the one that runs is compiled."""
    if not is_traced(needed):
        return rare() if np.asarray(needed).any() else usual()
    if (flags := _waiting_flags()) is None:
        return branch(needed, rare, usual)
    flags.append(needed)
    return usual()


def on_need[T](
    usual: Callable[[], tuple[T, Array]],
    complete: Callable[[T | None], T],
    *,
    traced: bool,
    certain: bool = False,
) -> T:
    """The result of a computation that has a rare path, which an eager call compiles on need.

    `usual` leaves that path out, and says whether it was needed. `complete` includes it. It gets
    the usual result if that has proved lacking, and None if it must itself decide: under a trace,
    or if the need is all but `certain`.
    """
    flags = _waiting_flags()
    if not certain and (not traced or flags is not None):
        result, needed = usual()
        if not is_traced(needed):
            return complete(result) if np.asarray(needed) else result
        if flags is not None:
            flags.append(needed)
            return result
    return complete(None)


def warn(message: str, category: type[Warning]) -> None:
    """A warning that points at the first line outside this package and its shape checker."""
    frames = traceback.walk_stack(sys._getframe())
    modules = (frame.f_globals.get("__name__", "") for frame, _ in frames)
    inside = itertools.takewhile(lambda name: name.startswith(("gdajax.", "jaxtyping.")), modules)
    warnings.warn(message, category, stacklevel=len(list(inside)) + 1)
