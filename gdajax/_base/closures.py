"""A user's function as an argument of `jit`, with the values that it reads from outside itself.

`jit` knows a function by its identity. It would miss a change in a value that the function reads,
and a traced one could not enter a loop or a custom derivative. So those values are looked up: the
traced ones become leaves, and the others become part of the key under which programs are cached.
"""

import gc
import hashlib
import numbers
import sys
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, Self

import jax
import numpy as np
from jax import Array

from gdajax._base.pytree import pytree, static

# The functions and classes of these packages are taken not to change.
PACKAGES = {"gdajax", "jax", "jaxlib", "jaxtyping", "numpy", "pandas", "scipy"}
LIBRARIES = sys.stdlib_module_names | PACKAGES


def _in_library(module: Any) -> bool:
    return str(module).partition(".")[0] in LIBRARIES


def _names(code: CodeType) -> Iterator[str]:
    """The globals and attributes that the code, or a function inside it, refers to."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _describe(value: Any, names: tuple[str, ...]) -> tuple[Any, list[Any]]:
    """What tells a value from others, and the values inside it. `names` may be read from it."""
    if isinstance(value, jax.core.Tracer):
        return jax.core.Tracer, []
    if isinstance(value, np.ndarray):
        return (value.shape, value.dtype, hashlib.sha256(value.tobytes()).digest()), []
    if isinstance(value, FunctionType):
        own = not _in_library(value.__globals__.get("__name__"))
        read = [value.__globals__.get(name) for name in names if own]
        return value.__code__, [value.__closure__, value.__defaults__, value.__kwdefaults__, *read]
    if isinstance(value, ModuleType):
        own = not _in_library(value.__name__)
        return value, [vars(value).get(name) for name in names if own]
    if isinstance(value, type):
        # Of a class's special attributes, only its methods bear on what a call does.
        members = [] if _in_library(value.__module__) else vars(value).items()
        parts = [part for name, part in members if callable(part) or not name.startswith("__")]
        return value, [*parts, *value.__bases__]
    if isinstance(value, dict):
        return type(value), [*value.keys(), *value.values()]
    if isinstance(value, tuple | list | CellType | MethodType):
        return type(value), gc.get_referents(value)
    if isinstance(value, Array) or type(value).__module__.startswith(("jax", "_abc")):
        return id(value), [getattr(value, "__wrapped__", None)]
    # Asking for the attributes as a dictionary makes Python keep them in one from now on.
    return id(value), [getattr(value, "__dict__", None), *gc.get_referents(value)]


def _survey(root: Any) -> tuple[tuple[Hashable, ...], list[Any]]:
    """A key that changes with anything that can be reached from the root, and those objects."""
    key: list[Any] = []
    places: dict[Hashable, int] = {}
    reached: list[Any] = []
    pending: list[tuple[Any, tuple[str, ...]]] = [(root, ())]
    while pending:
        value, names = pending.pop()
        identity = id(value), names if isinstance(value, ModuleType) else None
        if value is None or isinstance(value, numbers.Number | str | bytes | np.generic):
            key.append((type(value), repr(value)))
        elif identity in places:
            key.append(places[identity])
        else:
            places[identity] = len(reached)
            reached.append(value)
            names = tuple(_names(value.__code__)) if isinstance(value, FunctionType) else names
            mark, parts = _describe(value, names)
            key.append((mark, len(parts)))
            pending += [(part, names) for part in parts]
    return tuple(key), reached


def _structure(tree: Any) -> list[Any]:
    """The types and static fields of all the nodes of a pytree's definition."""
    return [tree.node_data(), *map(_structure, tree.children())]


@dataclass(frozen=True)
class _Source:
    """A function as it stood at one moment. Equal sources compute the same thing."""

    key: tuple[Hashable, ...]
    function: Callable[..., Any] = field(compare=False)
    reached: list[Any] = field(compare=False)
    """Held so that no other object can take an identity that is in the key."""
    programs: dict[Hashable, Any] = field(compare=False, default_factory=dict)
    """A derivative may ask for a program again after the function's tracers have expired."""

    @property
    def tracers(self) -> list[Any]:
        return [value for value in self.reached if isinstance(value, jax.core.Tracer)]


@pytree
class Closure:
    """A function of one pytree, whose leaves are the traced values that the function reads."""

    tree: Any
    """The function itself, if it is a callable pytree."""
    traced: list[Array]
    source: _Source = static()

    @classmethod
    def of(cls, function: Callable[[Any], Any]) -> Self:
        plain = jax.tree_util.all_leaves([function])
        key, reached = _survey(function if plain else _structure(jax.tree.structure(function)))
        source = _Source(key, function, reached)
        return cls(None if plain else function, source.tracers, source)

    def __call__(self, argument: Any) -> Any:
        source, (leaves, structure) = self.source, jax.tree.flatten((self.tree, argument))

        def run(*leaves: Any) -> Any:
            tree, argument = jax.tree.unflatten(structure, leaves)
            return (source.function if tree is None else tree)(argument)

        if not self.traced:
            return run(*leaves)
        signature = structure, *map(jax.typeof, leaves)
        if signature not in source.programs:
            source.programs[signature] = jax.make_jaxpr(run, return_shape=True)(*leaves)
        program, shapes = source.programs[signature]
        current = dict(zip(map(id, source.tracers), self.traced, strict=True))
        constants = [current.get(id(constant), constant) for constant in program.consts]
        results = jax.core.eval_jaxpr(program.jaxpr, constants, *leaves)
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    def __repr__(self) -> str:
        return repr(self.source.function)
