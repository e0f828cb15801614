"""Frozen dataclasses that JAX treats as pytrees."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, dataclass_transform

import jax


def static(*, default: Any = dataclasses.MISSING) -> Any:
    """Mark a field as structure: it is hashed into the trace, not traced."""
    return dataclasses.field(default=default, metadata={"static": True})


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def pytree[T](cls: type[T]) -> type[T]:
    """Turn a class into a frozen dataclass and register it with JAX.

    Its fields are leaves, unless they are marked `static()`. It keeps a `__repr__` that it
    defines or inherits.
    """
    plain = cls.__repr__ is object.__repr__
    cls = dataclasses.dataclass(frozen=True, eq=False, repr=plain)(cls)
    fields = dataclasses.fields(cls)  # type: ignore[arg-type]
    parts = [field.name for field in fields if not field.metadata.get("static")]
    settings = [field.name for field in fields if field.name not in parts]
    keys = [jax.tree_util.GetAttrKey(name) for name in parts]

    def flatten(node: T) -> tuple[list[Any], tuple[Any, ...]]:
        return [getattr(node, name) for name in parts], tuple(getattr(node, n) for n in settings)

    def flatten_with_keys(node: T) -> tuple[list[Any], tuple[Any, ...]]:
        children, values = flatten(node)
        return list(zip(keys, children, strict=True)), values

    def unflatten(values: tuple[Any, ...], children: Iterable[Any]) -> T:
        node = object.__new__(cls)  # JAX may put anything in the leaves, so no check may run.
        vars(node).update(zip(parts + settings, (*children, *values), strict=True))
        return node

    # With `register_dataclass`, jax 0.10 finds the structures of two classes equal if their fields
    # match in number. Now and then, `jit` then runs the program of the wrong class.
    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)
    return cls


def map_nodes[N, T](kind: type[N], function: Callable[[N], N], tree: T) -> T:
    """The pytree with `function` applied to every node of that type."""
    mapped: T = jax.tree.map(
        lambda node: function(node) if isinstance(node, kind) else node,
        tree,
        is_leaf=lambda node: isinstance(node, kind),
    )
    return mapped
