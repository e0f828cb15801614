"""One function over very many inputs: in batches that stay in cache, and over devices."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import jax
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from gdajax._kernels.loops import count_rows, even_chunks, map_each_row, map_rows
from gdajax._kernels.platforms import ACCELERATOR, CPU

# A run is cut into at least this many batches, so that it can be divided among devices whatever
# their number, unless the batches would be narrower than the second figure.
LEAST_BATCHES = 8
NARROW_BATCH = 16


def equations(jaxpr: Any) -> Iterator[Any]:
    """Those of a traced function, and of the functions inside it."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jax.tree.leaves(equation.params):
            if hasattr(inner, "eqns"):
                yield from equations(inner)


def largest_array(jaxpr: Any) -> int:
    """The elements in the largest array that a traced function makes."""
    results = (result for equation in equations(jaxpr) for result in equation.outvars)
    return max([1, *(math.prod(getattr(result.aval, "shape", ())) for result in results)])


def map_batches[T](function: Callable[..., T], items: tuple[Any, ...]) -> T:
    """`vmap(function)(*items)`, as many at a time as the function's arrays allow."""
    # Once jitted, measuring it and running it share one trace.
    function = cast("Callable[..., T]", jax.jit(function))
    one = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[1:], a.dtype), items)
    if count_rows(items) == 0:
        return jax.vmap(function)(*items)
    traced = jax.make_jaxpr(function)(*one)
    cost = largest_array(traced)
    if any(isinstance(constant, jax.core.Tracer) for constant in traced.consts):
        # The loop that slices in place takes no function that closes over a traced value.
        return map_each_row(lambda item: function(*item), items, cost)
    return map_rows(lambda _: lambda batch: jax.vmap(function)(*batch), None, items, cost)


def batch_size_for(cost: int, count: int, device: Any) -> int:
    """How many of `count` items to take at a time. It does not depend on the number of devices."""
    tuning = CPU if device.platform == "cpu" else ACCELERATOR
    most = min(tuning.chunk // cost, max(-(-count // LEAST_BATCHES), NARROW_BATCH))
    return even_chunks(count, most)[1]


def batch_shardings(devices: Sequence[Any]) -> tuple[Any, Any]:
    """The places of what all items share, and of the items, for `over_devices`."""
    if len(devices) == 1:
        return (jax.sharding.make_single_device_sharding(devices[0]),) * 2
    mesh = Mesh(np.array(devices), ("batch",))
    return jax.NamedSharding(mesh, PartitionSpec()), jax.NamedSharding(mesh, PartitionSpec("batch"))


def over_devices[T](function: Callable[[Any, Any], T], devices: Sequence[Any]) -> Callable[..., T]:
    """`function(fixed, item)` for a batch of items, of which each device takes an equal part."""
    batch = jax.vmap(function, in_axes=(None, 0))
    if len(devices) == 1:
        return batch
    # The devices exchange nothing, and users' loops need not be typed for `shard_map`.
    whole, divided = batch_shardings(devices)
    specs: Any = {"in_specs": (whole.spec, divided.spec), "out_specs": divided.spec}
    return jax.shard_map(batch, mesh=whole.mesh, check_vma=False, **specs)
