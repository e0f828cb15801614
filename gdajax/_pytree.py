"""Frozen dataclasses that JAX treats as pytrees."""

import dataclasses
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, dataclass_transform

import jax

P = ParamSpec("P")
T = TypeVar("T")


def static(*, default: Any = dataclasses.MISSING) -> Any:
    """Mark a field as structure: it is hashed into the trace, not traced."""
    return dataclasses.field(default=default, metadata={"static": True})


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def pytree(cls: type[T]) -> type[T]:
    """Turn a class into a frozen dataclass and register it with JAX.

    A class keeps a `__repr__` that it defines or inherits.
    """
    plain = cls.__repr__ is object.__repr__
    cls = dataclasses.dataclass(frozen=True, eq=False, repr=plain)(cls)
    return jax.tree_util.register_dataclass(cls)


def jit(function: Callable[P, T]) -> Callable[P, T]:
    """`jax.jit`, with the signature kept for type checkers."""
    return jax.jit(function)


def is_traced(*trees: Any) -> bool:
    """Whether any leaf is a placeholder of `jit`, `vmap` or `grad`."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))
