"""Independent calls on a CPU's cores side by side. One thread's calls would run in turn."""

import math
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
from jax import lax
from jax.extend.core import Primitive

from gdajax._kernels.batches import equations
from gdajax._kernels.loops import UNSHARED_WORK

# More threads than this would wait for Python's lock.
MOST_WORKERS = 8
_LAPACK = {value for value in vars(lax.linalg).values() if isinstance(value, Primitive)}

turns = threading.Lock()
"""Held by a worker while it runs a program that `takes_turns`."""


def worker_count(devices: Sequence[Any]) -> int:
    """How many threads should call programs on these devices."""
    alone = len(devices) == 1 and devices[0].platform == "cpu"
    return min(os.cpu_count() or 1, MOST_WORKERS) if alone else 1


def takes_turns(jaxpr: Any) -> bool:
    """Whether a program has effects, or may wait for XLA's threads; see `in_small_batches`."""

    def waits(equation: Any) -> bool:
        if equation.primitive not in _LAPACK:
            return bool(equation.primitive.name == "ffi_call")
        shapes = [operand.aval.shape for operand in equation.invars]
        count = max(math.prod(shape[:-2]) for shape in shapes)
        return (
            count > 1 and count * max(max(s[-2:], default=1) for s in shapes) ** 3 > UNSHARED_WORK
        )

    return bool(jaxpr.effects) or any(map(waits, equations(jaxpr)))


def side_by_side[T, R](function: Callable[[T], R], tasks: Iterable[T], workers: int) -> Iterator[R]:
    """`map`, in threads, with few results waiting at any time."""
    double = jax.dtypes.canonicalize_dtype(float).itemsize == 8

    def work(task: T) -> R:
        with jax.enable_x64(double):  # Each thread has its own setting.
            return function(task)

    waiting: deque[Future[R]] = deque()
    pool = ThreadPoolExecutor(workers, "gdajax")
    try:
        for task in tasks:
            waiting.append(pool.submit(work, task))
            if len(waiting) > 2 * workers:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
