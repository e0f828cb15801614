"""Block sizes and formulations for the platform that a computation is lowered for."""

import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
from jax import lax

T = TypeVar("T")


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


def tuned(kernel: Callable[..., T], *arguments: Any) -> T:
    """Call `kernel(tuning, *arguments)`; only the lowering platform's version is compiled."""
    result: T = lax.platform_dependent(
        *arguments,
        cpu=functools.partial(kernel, CPU),
        default=functools.partial(kernel, ACCELERATOR),
    )
    return result


@functools.cache
def memory_bytes() -> float:
    """The memory of the default device, or infinity if it does not say."""
    statistics = jax.local_devices()[0].memory_stats()
    if statistics and "bytes_limit" in statistics:
        return float(statistics["bytes_limit"])
    if hasattr(os, "sysconf"):
        return float(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    return float("inf")


def has_float64() -> bool:
    """Whether the default device can work in float64."""
    return jax.default_backend() != "tpu"


def transfer_bytes() -> int:
    """How much of a host array to send to the device at a time.

    On a CPU, a small buffer is reused by the allocator, while a large one is mapped afresh, page
    by page, at more cost than the arithmetic.
    """
    return 2**23 if jax.default_backend() == "cpu" else 2**28


def quick_compilation() -> dict[str, Any] | None:
    """Options with which a CPU compiles one program of small kernels in under half the time.

    Newer versions of XLA have no such choice. What the user has set in XLA_FLAGS stays.
    """
    if jax.default_backend() != "cpu" or jax.__version_info__ >= (0, 11):
        return None
    options = {
        "xla_cpu_use_fusion_emitters": False,
        "xla_cpu_parallel_codegen_split_count": 4,
        "xla_backend_optimization_level": 1,
        "xla_llvm_disable_expensive_passes": True,
    }
    flags = os.environ.get("XLA_FLAGS", "")
    return {name: value for name, value in options.items() if name not in flags}
