"""The order of a study's work: sizes in groups, replications in batches, and rare fits last."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from numpy.typing import NDArray

from gdajax._kernels.batches import batch_size_for
from gdajax.fitting.methods import Method
from gdajax.models import Model
from gdajax.scoring.sampling import keeps_first_draws
from gdajax.simulate._programs import Batched, Program, cost_of
from gdajax.simulate.replications import (
    Metric,
    Outcome,
    Trial,
    draw_test,
    draw_training,
    try_method,
)
from gdajax.simulate.sources import Sampler

# Sizes share a length while the filler cells of all their data sets cost less than a compilation.
SPARE_CELLS = 2**26
# Calls that may be queued while the host collects an earlier one.
IN_FLIGHT = 4
NUMBER = jax.ShapeDtypeStruct((), np.uint32)


class Design(NamedTuple):
    """The checked arguments of a study."""

    key: Array
    truth: Model | None
    sampler: Sampler | None
    methods: Mapping[str, Method]
    metrics: tuple[tuple[str, Metric], ...]
    sizes: tuple[int, ...]
    replications: int
    test_size: int
    num_classes: int
    batch_size: int | None
    devices: Sequence[Any]


def size_groups(sizes: Sequence[int], cells_a_row: int) -> list[list[int]]:
    """The sizes in groups, each of which is padded to its first and largest."""
    groups: list[list[int]] = []
    for size in sorted(sizes, reverse=True):
        spare = sum(groups[-1][0] - other for other in [*groups[-1], size]) if groups else np.inf
        if spare * cells_a_row > SPARE_CELLS:
            groups.append([])
        groups[-1].append(size)
    return groups


@dataclass
class _Group:
    """The sizes that share a length, and so a batch size and their programs."""

    design: Design
    sizes: list[int]
    test: Program

    def __post_init__(self) -> None:
        design, count = self.design, self.design.replications
        self.draws = {size: self._draws(size) for size in self.sizes}
        self.usual = {
            (size, name): self._method(size, name, True)
            for size in self.sizes
            for name in design.methods
        }
        cost = max(map(cost_of, [self.test, *self.draws.values(), *self.usual.values()]))
        self.batch = design.batch_size or batch_size_for(cost, count, design.devices[0])
        self.devices = design.devices[: -(-count // self.batch)]

    def _draws(self, size: int) -> Program:
        design, length = self.design, self.sizes[0]
        whole = design.truth is not None and keeps_first_draws(design.key, design.truth)
        arguments = (design.truth, np.uint32(size)), self.test.results[0], design.sampler
        return Program.of(draw_training, *arguments, length if whole else size, length)

    def _fixed(self, size: int) -> Any:
        real = np.arange(self.sizes[0]) < size if len(self.sizes) > 1 else None
        return self.design.truth, real

    def _method(self, size: int, name: str, postpones: bool) -> Program:
        design, padded = self.design, self.draws[size].results
        rows = tuple(jax.ShapeDtypeStruct((size, *a.shape[1:]), a.dtype) for a in padded)
        trial = Trial(name, design.methods[name], design.metrics, design.num_classes, postpones)
        return Program.of(
            try_method, self._fixed(size), (rows, padded, self.test.results[1]), trial
        )

    def _batched(self, program: Program, fixed: Any, item: Any) -> Batched:
        return program.batched(fixed, item, self.batch, self.devices)

    def _run(
        self, methods: Mapping[tuple[int, str], Program], numbers: NDArray[Any]
    ) -> Iterator[tuple[int, NDArray[Any], dict[str, Outcome]]]:
        """For each batch and size: that size, the replications' numbers, and what the methods gave.

        A replication has the same place in the same batch on any devices, which change no digit.
        """
        design, (key, rest) = self.design, self.test.results
        by_size: dict[int, dict[str, Batched]] = {}
        for (size, name), program in methods.items():
            item = *[self.draws[size].results] * 2, rest
            by_size.setdefault(size, {})[name] = self._batched(program, self._fixed(size), item)
        test = self._batched(self.test, (design.truth, jax.random.key_data(design.key)), NUMBER)
        draws = {
            size: self._batched(self.draws[size], (design.truth, np.uint32(size)), key)
            for size in by_size
        }

        def calls() -> Iterator[Any]:
            stride = self.batch * len(self.devices)
            for start in range(0, len(numbers), stride):
                own = numbers[start : start + stride]
                keys, rest = test(np.pad(own, (0, stride - len(own)), "edge").astype(np.uint32))
                for size, functions in by_size.items():
                    rows = draws[size](keys)
                    yield size, own, {name: f((rows, rows, rest)) for name, f in functions.items()}

        return map(_collected, _queued(calls()))

    def outcomes(self, advance: Callable[[int], Any]) -> dict[tuple[int, str], Outcome]:
        """Every method at every size, first without rare paths, and then with them where needed."""
        count, names = self.design.replications, list(self.design.methods)
        found = {
            cell: jax.tree.map(lambda a: np.zeros((count, *a.shape), a.dtype), program.results)
            for cell, program in self.usual.items()
        }
        for size, own, outcomes in self._run(self.usual, np.arange(count)):
            for name, outcome in outcomes.items():
                for whole, part in zip(found[size, name], outcome, strict=True):
                    whole[own] = part
            advance(int((~np.any([outcome.lacking for outcome in outcomes.values()], 0)).sum()))

        reruns = []
        for size in self.sizes:
            lacking = {name: found[size, name].lacking for name in names}
            methods = {(size, n): self._method(size, n, False) for n in names if lacking[n].any()}
            if methods:
                reruns.append(self._run(methods, np.flatnonzero(np.any([*lacking.values()], 0))))
        for size, own, outcomes in (batch for rerun in reruns for batch in rerun):
            for name, outcome in outcomes.items():
                wanted = found[size, name].lacking[own]
                for whole, part in zip(found[size, name], outcome, strict=True):
                    whole[own[wanted]] = part[wanted]
            advance(len(own))
        return found


def _collected(call: Any) -> Any:
    size, numbers, outcomes = call
    return size, numbers, jax.tree.map(lambda leaf: np.asarray(leaf)[: len(numbers)], outcomes)


def _queued(calls: Iterator[Any]) -> Iterator[Any]:
    """The same calls, each once a few later ones are under way."""
    queue: deque[Any] = deque()
    for call in calls:
        queue.append(call)
        if len(queue) > IN_FLIGHT:
            yield queue.popleft()
    yield from queue


def run(design: Design, advance: Callable[[int], Any]) -> Outcome:
    """All outcomes, by method, size and replication. `advance` is told of finished data sets."""
    fixed = design.truth, jax.random.key_data(design.key)
    test = Program.of(draw_test, fixed, NUMBER, design.sampler, design.test_size)
    width, found = test.results[1].x.shape[1], {}
    for sizes in size_groups(design.sizes, design.replications * width):
        found |= _Group(design, sizes, test).outcomes(advance)
    rows = [[found[size, name] for size in design.sizes] for name in design.methods]
    fields = range(len(Outcome._fields))
    return Outcome(*(np.array([[cell[i] for cell in row] for row in rows]) for i in fields))
