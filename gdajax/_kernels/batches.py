"""One function over very many inputs: in batches that stay in cache, and over devices."""

import functools
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, PartitionSpec

from gdajax._kernels.loops import count_rows, even_chunks, map_each_row, map_rows
from gdajax._kernels.platforms import ACCELERATOR, CPU

T = TypeVar("T")

# A run is cut into at least this many batches, so that it can be divided among devices whatever
# their number, unless the batches would be narrower than the second figure.
LEAST_BATCHES = 8
NARROW_BATCH = 16
# Calls that may be queued while the host collects an earlier one.
IN_FLIGHT = 4


def _largest_in(jaxpr: Any) -> int:
    largest = 1
    for equation in jaxpr.eqns:
        sizes = [math.prod(getattr(result.aval, "shape", ())) for result in equation.outvars]
        inner = [p for p in jax.tree.leaves(equation.params) if hasattr(p, "eqns")]
        largest = max(largest, *sizes, *map(_largest_in, inner), 1)
    return largest


def largest_array(function: Callable[..., Any], *arguments: Any) -> int:
    """The elements in the largest array that the function makes. The arguments may be abstract."""
    return _largest_in(jax.make_jaxpr(function)(*arguments))


def map_batches(function: Callable[..., T], items: tuple[Any, ...]) -> T:
    """`vmap(function)(*items)`, as many at a time as the function's arrays allow."""
    # Once jitted, measuring it and running it share one trace.
    function = cast("Callable[..., T]", jax.jit(function))
    one = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[1:], a.dtype), items)
    if count_rows(items) == 0:
        return jax.vmap(function)(*items)
    traced = jax.make_jaxpr(function)(*one)
    cost = _largest_in(traced)
    if any(isinstance(constant, jax.core.Tracer) for constant in traced.consts):
        # The loop that slices in place takes no function that closes over a traced value.
        return map_each_row(lambda item: function(*item), items, cost)
    return map_rows(lambda _: lambda batch: jax.vmap(function)(*batch), None, items, cost)


def batch_size_for(cost: int, count: int, device: Any) -> int:
    """How many of `count` items to take at a time. It does not depend on the number of devices."""
    tuning = CPU if device.platform == "cpu" else ACCELERATOR
    most = min(tuning.chunk // cost, max(-(-count // LEAST_BATCHES), NARROW_BATCH))
    return even_chunks(count, most)[1]


def numbered_batches(
    function: Callable[[Any, Array], T], fixed: Any, count: int, size: int, devices: Sequence[Any]
) -> Iterator[T]:
    """`function(fixed, i)` for i in 0..count−1, as successive stretches of NumPy arrays.

    Item i always has the same place in the same batch, so the devices do not change a digit.
    `function` keys the compilation cache.
    """
    devices = devices[: -(-count // size)]
    mesh, stride = Mesh(np.array(devices), ("batch",)), size * len(devices)
    fixed = jax.device_put(fixed, jax.NamedSharding(mesh, PartitionSpec()))
    queued: deque[tuple[int, T]] = deque()

    def collect() -> T:
        wanted, results = queued.popleft()
        stretch: T = jax.tree.map(lambda leaf: np.asarray(leaf)[:wanted], results)
        return stretch

    for start in range(0, count, stride):
        queued.append((count - start, _batch(fixed, np.uint32(start), function, size, mesh)))
        if len(queued) > IN_FLIGHT:
            yield collect()
    while queued:
        yield collect()


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _batch(fixed: Any, start: Array, function: Callable[..., T], size: int, mesh: Mesh) -> T:
    numbers = start + jnp.arange(size * mesh.size, dtype=start.dtype)
    batch = jax.vmap(function, in_axes=(None, 0))
    if mesh.size == 1:
        return batch(fixed, numbers)
    # The devices exchange nothing, and users' loops need not be typed for `shard_map`.
    whole, divided = PartitionSpec(), PartitionSpec("batch")
    results: T = jax.shard_map(
        batch, mesh=mesh, in_specs=(whole, divided), out_specs=divided, check_vma=False
    )(fixed, numbers)
    return results
