"""Traced functions of one replication, which share a compilation if they do the same work."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from gdajax._kernels.batches import batch_shardings, largest_array, over_devices
from gdajax._kernels.platforms import compiler_options
from gdajax._kernels.workers import takes_turns, turns

# The compiled programs that are kept for later studies.
MOST_KEPT = 64
_compiler = ThreadPoolExecutor(thread_name_prefix="gdajax")


def _fingerprint(jaxpr: Any) -> tuple[Hashable, ...]:
    """What a trace does. Inputs count only where they are read, and inner functions by identity."""
    places = {var: place for place, var in enumerate([*jaxpr.invars, *jaxpr.constvars])}

    def name(atom: Any) -> Hashable:
        value = np.asarray(atom.val).tobytes() if isinstance(atom, Literal) else places[atom]
        return atom.aval, value

    steps = []
    for step in jaxpr.eqns:
        steps.append((step.primitive, *step.params.items(), *map(name, step.invars)))
        places |= {var: len(places) + place for place, var in enumerate(step.outvars)}
    return len(jaxpr.invars), len(jaxpr.constvars), *steps, *map(name, jaxpr.outvars)


@dataclass(frozen=True)
class Program:
    """A function `(fixed, item)` of two pytrees. Equal programs differ in their constants alone.

    So a method has one program for all the sizes that it meets only as padded rows, however often
    it is wrapped anew.
    """

    fingerprint: tuple[Hashable, ...]
    closed: Any = field(compare=False)
    results: Any = field(compare=False)
    """The shapes of what it returns."""

    @classmethod
    def of(cls, jitted: Any, *arguments: Any) -> Self:
        """The trace of a jitted function, whose static arguments come last."""
        traced = jitted.trace(*arguments)
        results = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), traced.out_info)
        return cls(_fingerprint(traced.jaxpr.jaxpr), traced.jaxpr, results)

    def batched(self, fixed: Any, item: Any, size: int, devices: Sequence[Any]) -> "Batched":
        """Start compiling it for `size` items a device, which have the shapes of `item`."""
        shapes = (_shapes(tree) for tree in (self.closed.consts, fixed, item))
        compiled = _compiled(self, *shapes, size, tuple(devices))
        whole = batch_shardings(devices)[0]
        constants, fixed = jax.device_put((list(self.closed.consts), fixed), whole)
        return Batched(
            *compiled, constants, jax.tree.leaves(fixed), jax.tree.structure(self.results)
        )


@dataclass(frozen=True)
class Batched:
    """A program with its fixed arguments, as a function of a batch of items."""

    compiled: Future[Callable[..., Any]]
    takes_turns: bool
    constants: list[Any]
    fixed: list[Any]
    structure: Any

    def __call__(self, items: Any) -> Any:
        results = self.compiled.result()((self.constants, self.fixed), jax.tree.leaves(items))
        return jax.tree.unflatten(self.structure, results)

    def among_workers(self, items: Any) -> Any:
        """The same call, finished, from one of several threads."""
        self.compiled.result()
        with turns if self.takes_turns else contextlib.nullcontext():
            return jax.block_until_ready(self(items))


@functools.lru_cache(MOST_KEPT)
def cost_of(program: Program) -> int:
    """The elements in its largest array."""
    return largest_array(program.closed)


def _shapes(tree: Any) -> tuple[jax.ShapeDtypeStruct, ...]:
    kinds = (
        a if isinstance(a, jax.ShapeDtypeStruct) else jax.typeof(a) for a in jax.tree.leaves(tree)
    )
    return tuple(jax.ShapeDtypeStruct(kind.shape, kind.dtype) for kind in kinds)


@functools.lru_cache(MOST_KEPT)
def _compiled(
    program: Program, constants: Any, fixed: Any, item: Any, size: int, devices: tuple[Any, ...]
) -> tuple[Future[Callable[..., Any]], bool]:
    """XLA works in another thread, while this one goes on to the next program."""
    jaxpr = program.closed.jaxpr
    atoms = [*jaxpr.outvars, *(atom for step in jaxpr.eqns for atom in step.invars)]
    read = {atom for atom in atoms if not isinstance(atom, Literal)}

    def argument(var: Any, given: Any) -> Any:
        # Rows come padded, and the program may have been traced for fewer.
        if var not in read:
            return jnp.zeros(var.aval.shape, var.aval.dtype)
        return given if given.shape == var.aval.shape else given[: var.aval.shape[0]]

    def replications(both: Any, item: Any) -> Any:
        arguments = map(argument, jaxpr.invars, [*both[1], *item])
        return jax.core.eval_jaxpr(jaxpr, both[0], *arguments)

    whole, divided = batch_shardings(devices)
    items = [jax.ShapeDtypeStruct((size * len(devices), *a.shape), a.dtype) for a in item]
    jitted = jax.jit(
        over_devices(replications, devices), in_shardings=(whole, divided), out_shardings=divided
    )
    traced = jitted.trace((list(constants), list(fixed)), items)
    options = compiler_options(devices[0], quick=True)
    return _compiler.submit(traced.lower().compile, options), takes_turns(traced.jaxpr)
