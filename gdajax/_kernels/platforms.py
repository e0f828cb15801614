"""Block sizes and formulations for the platform that a computation is lowered for."""

import functools
import os
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
from jax import lax


class Tuning(NamedTuple):
    """How a kernel divides its work."""

    chunk: int
    """Array elements that one step of a loop over rows may hold."""
    bins: int
    """Accumulators to spread a sum by class over, so that updates seldom meet."""
    one_hot_classes: int
    """Up to this many classes, a sum by class is a product with indicators, not a scatter."""
    compared_classes: int
    """Up to this many, a reduction by class of one number a row compares it with every class."""
    accelerated: bool
    """Whether sorts are quick, a loop's steps are dear, and products add their terms in turn."""


# A CPU wants chunks that stay in cache. An accelerator wants few, wide steps and no contention.
CPU = Tuning(chunk=2**20, bins=32, one_hot_classes=0, compared_classes=0, accelerated=False)
ACCELERATOR = Tuning(
    chunk=2**27, bins=2**13, one_hot_classes=128, compared_classes=32, accelerated=True
)


def tuned[T](kernel: Callable[..., T], *arguments: Any) -> T:
    """Call `kernel(tuning, *arguments)`; only the lowering platform's version is compiled."""
    result: T = lax.platform_dependent(
        *arguments,
        cpu=functools.partial(kernel, CPU),
        default=functools.partial(kernel, ACCELERATOR),
    )
    return result


def device_for(arrays: Iterable[Any] = ()) -> Any:
    """Where a call on these runs: on the device of one that is committed, or else the default."""
    for array in arrays:
        if getattr(array, "committed", False):
            return next(iter(array.devices()))
    chosen = jax.config.jax_default_device
    return jax.local_devices(backend=chosen)[0] if isinstance(chosen, str | None) else chosen


def devices_for(arrays: Iterable[Any]) -> list[Any]:
    """All the local devices of that one's platform."""
    return list(jax.local_devices(backend=device_for(arrays).platform))


def memory_bytes() -> float:
    """The memory of the default device, or infinity if it does not say."""
    return _memory_of(device_for())


@functools.cache
def _memory_of(device: Any) -> float:
    statistics = device.memory_stats()
    if statistics and "bytes_limit" in statistics:
        return float(statistics["bytes_limit"])
    if hasattr(os, "sysconf"):
        return float(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    return float("inf")


def has_float64() -> bool:
    """Whether the default device can work in float64."""
    return bool(device_for().platform != "tpu")


def transfer_bytes() -> int:
    """How much of a host array to send to the default device at a time.

    On a CPU, a small buffer is reused by the allocator, while a large one is mapped afresh, page
    by page, at more cost than the arithmetic.
    """
    return 2**23 if device_for().platform == "cpu" else 2**28


def compiler_options(device: Any, quick: bool) -> dict[str, Any] | None:
    """For a whole program on that device. What the user has set in XLA_FLAGS stays.

    `quick` suits a program of small kernels, which takes far longer to compile than to run.
    """
    options: dict[str, Any] = {}
    if device.platform == "cpu" and quick:
        options = {
            "xla_cpu_parallel_codegen_split_count": 4,
            "xla_backend_optimization_level": 2,
            "xla_llvm_disable_expensive_passes": True,
        }
    flags = os.environ.get("XLA_FLAGS", "")
    return {name: value for name, value in options.items() if name not in flags} or None
