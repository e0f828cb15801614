"""Rows that are spread over several devices."""

import functools
import math
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AxisType, PartitionSpec

type Axes = tuple[Hashable, ...]
"""The named axes over which the rows are divided; empty on one device."""


def total[T](tree: T, axes: Axes) -> T:
    """The sum over the devices."""
    summed: T = lax.psum(tree, axes) if axes else tree
    return summed


def varying_like[T](tree: T, like: Any) -> T:
    """Inside `shard_map`, type the leaves as differing between devices wherever `like` does.

    Loops and conditionals need that of their starting values. Elsewhere this does nothing.
    """
    return _cast(tree, _varying([jax.typeof(leaf) for leaf in jax.tree.leaves(like)]))


def typed_alike[T](*functions: Callable[[], T]) -> list[Callable[[], T]]:
    """The branches of a conditional, typed to differ between devices wherever any of them does."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return list(functions)
    jitted = [jax.jit(function) for function in functions]  # So that each is traced once.
    axes = _varying([kind for function in jitted for kind in jax.make_jaxpr(function)().out_avals])
    return [functools.partial(lambda call: _cast(call(), axes), function) for function in jitted]


def _varying(kinds: list[Any]) -> frozenset[str]:
    return frozenset().union(*(kind.manual_axis_type.varying for kind in kinds))


def _cast[T](tree: T, axes: frozenset[str]) -> T:
    def cast(leaf: Array) -> Array:
        missing = tuple(axes - _varying([jax.typeof(leaf)]))
        return lax.pcast(leaf, missing, to="varying") if missing else leaf

    typed: T = jax.tree.map(cast, tree) if axes else tree
    return typed


def on_a_mesh(arrays: list[Array]) -> bool:
    """Whether any of the arrays may be spread over devices, in a way that slicing would undo."""
    meshes = [jax.typeof(array).sharding.mesh for array in arrays]
    return any(set(mesh.axis_names) - set(mesh.manual_axes) for mesh in meshes)


def gathered[T](tree: T) -> T:
    """The arrays whole on every device. On an Auto mesh, that is left to the compiler."""

    def gather(leaf: Array) -> Array:
        sharding = jax.typeof(leaf).sharding
        return (
            jax.reshard(leaf, sharding.update(spec=PartitionSpec())) if any(sharding.spec) else leaf
        )

    whole: T = jax.tree.map(gather, tree)
    return whole


def row_axes(x: Array) -> tuple[str, ...]:
    """The mesh axes over which the leading axis of `x` is spread.

    A trace knows an Auto mesh but not what it divides, so the rows are taken to span all of it.
    """
    sharding = jax.typeof(x).sharding
    mesh, named = sharding.mesh, sharding.spec[0] if sharding.spec else None
    if named is None:
        kinds = zip(mesh.axis_names, mesh.axis_types, strict=True)
        axes = tuple(name for name, kind in kinds if kind == AxisType.Auto)
    else:
        axes = named if isinstance(named, tuple) else (named,)
    devices = math.prod(mesh.shape[name] for name in axes)
    return () if (named is None and devices == 1) or len(x) % devices else axes


def on_devices[T](
    function: Callable[[Any, Any, Axes], T],
    fixed: Any,
    rows: tuple[Any, ...],
    axis_name: Hashable | None = None,
    *,
    reduces: bool,
) -> T:
    """`function(fixed, local rows, axes)` on each device that holds rows of `rows[0]`.

    If it `reduces`, it combines its results over `axes`, which include the user's `axis_name`.
    Otherwise it gives a result for each row.
    """
    named = () if axis_name is None else axis_name if isinstance(axis_name, tuple) else (axis_name,)
    if not (axes := row_axes(rows[0])):
        return function(fixed, rows, named)
    mesh, by_row, whole = jax.typeof(rows[0]).sharding.mesh, PartitionSpec(axes), PartitionSpec()
    if set(axes) <= set(mesh.explicit_axes):
        rows = jax.reshard(rows, jax.NamedSharding(mesh, by_row))
    result: T = jax.shard_map(
        lambda fixed, rows: function(fixed, rows, axes + named),
        mesh=mesh,
        in_specs=(whole, by_row),
        out_specs=whole if reduces else by_row,
        axis_names=set(axes),
    )(fixed, rows)
    return result


def from_first[T](flag: Array, tree: T, axis_name: Any) -> T:
    """On every device, the values of the first device whose `flag` is set; zeros if none is."""
    index = lax.axis_index(axis_name)
    first = lax.pmin(jnp.where(flag, index, lax.axis_size(axis_name)), axis_name)
    chosen: T = lax.psum(jax.tree.map(lambda a: jnp.where(index == first, a, 0), tree), axis_name)
    return chosen
