"""The order of a study's work: sizes in groups, replications in batches, and rare fits last."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from numpy.typing import NDArray

from gdajax._base.chunks import running_ahead
from gdajax._kernels.batches import batch_size_for
from gdajax.fitting.methods import Method
from gdajax.models import Model
from gdajax.scoring.sampling import keeps_first_draws
from gdajax.simulate._programs import Batched, Program, cost_of
from gdajax.simulate.replications import (
    Metric,
    Outcome,
    Trial,
    draw_keys,
    draw_rows,
    try_method,
)
from gdajax.simulate.sources import Sampler

# Sizes share a length while the filler cells of all their data sets cost less than a compilation.
SPARE_CELLS = 2**26
# Calls that may be queued while the host collects an earlier one.
IN_FLIGHT = 4
NUMBER, KEY = jax.ShapeDtypeStruct((), np.uint32), jax.ShapeDtypeStruct((2,), np.uint32)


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


def _rows(design: Design, count: int, length: int) -> Program:
    return Program.of(draw_rows, design.truth, KEY, design.sampler, count, length)


def _first(rows: Any, count: int) -> Any:
    return tuple(jax.ShapeDtypeStruct((count, *a.shape[1:]), a.dtype) for a in rows)


class _Group:
    """The sizes that share a length, and so a batch size and their programs."""

    def __init__(self, design: Design, sizes: list[int]) -> None:
        self.design, self.sizes, length = design, sizes, sizes[0]
        self.seeds = jax.random.key_data(design.key), np.array(sizes, np.uint32)
        self.keys = Program.of(draw_keys, self.seeds, NUMBER)
        # The first rows of a longer draw are the same rows, so one program can serve many counts.
        nested = design.truth is not None and keeps_first_draws(design.key, design.truth)
        self.draws = {size: _rows(design, length if nested else size, length) for size in sizes}
        serves = nested and design.test_size <= length <= 2 * design.test_size
        self.test = _rows(design, *[length if serves else design.test_size] * 2)
        cells = itertools.product(sizes, design.methods)
        self.usual = {cell: self._method(*cell, postpones=True) for cell in cells}

        count = design.replications
        cost = max(map(cost_of, [self.test, *self.draws.values(), *self.usual.values()]))
        self.batch = design.batch_size or batch_size_for(cost, count, design.devices[0])
        self.devices = design.devices[: -(-count // self.batch)]

    def _fixed(self, size: int) -> Any:
        real = np.arange(self.sizes[0]) < size if len(self.sizes) > 1 else None
        return self.design.truth, real

    def _method(self, size: int, name: str, *, postpones: bool) -> Program:
        design, padded = self.design, self.draws[size].results
        item = _first(padded, size), padded, _first(self.test.results, design.test_size), (KEY, KEY)
        trial = Trial(name, design.methods[name], design.metrics, design.num_classes, postpones)
        return Program.of(try_method, self._fixed(size), item, trial)

    def _run(
        self, methods: Mapping[tuple[int, str], Program], numbers: NDArray[Any]
    ) -> Iterator[tuple[int, NDArray[Any], dict[str, Outcome]]]:
        """For each batch and size: that size, the replications' numbers, and what the methods gave.

        Compilation starts at once. A replication has the same place in the same batch on any
        devices.
        """
        truth, place = self.design.truth, (self.batch, self.devices)
        by_size: dict[int, dict[str, Batched]] = {}
        for (size, name), program in methods.items():
            item = *[self.draws[size].results] * 2, self.test.results, (KEY, KEY)
            by_size.setdefault(size, {})[name] = program.batched(self._fixed(size), item, *place)
        draws = {size: self.draws[size].batched(truth, KEY, *place) for size in by_size}
        tests = self.test.batched(truth, KEY, *place)
        keys_of = self.keys.batched(self.seeds, NUMBER, *place)

        def calls() -> Iterator[Any]:
            stride = self.batch * len(self.devices)
            for start in range(0, len(numbers), stride):
                own = numbers[start : start + stride]
                keys = keys_of(np.pad(own, (0, stride - len(own)), "edge").astype(np.uint32))
                test = tests(keys.test)
                for size, functions in by_size.items():
                    rows = draws[size](keys.training[self.sizes.index(size)])
                    items = rows, rows, test, (keys.fit, keys.metric)
                    yield size, own, {name: method(items) for name, method in functions.items()}

        return map(_collected, running_ahead(calls(), IN_FLIGHT))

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
            methods = {
                (size, n): self._method(size, n, postpones=False) for n in names if lacking[n].any()
            }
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


def run(design: Design, advance: Callable[[int], Any]) -> Outcome:
    """All outcomes, by method, size and replication. `advance` is told of finished data sets."""
    width = _rows(design, *[max(design.sizes)] * 2).results[0].shape[1]
    found: dict[tuple[int, str], Outcome] = {}
    for sizes in size_groups(design.sizes, design.replications * width):
        found |= _Group(design, sizes).outcomes(advance)
    rows = [[found[size, name] for size in design.sizes] for name in design.methods]
    fields = range(len(Outcome._fields))
    return Outcome(*(np.array([[cell[i] for cell in row] for row in rows]) for i in fields))
