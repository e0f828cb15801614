"""The order of a study's work: sizes in groups, replications in batches, and rare fits last."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from numpy.typing import NDArray

from gdajax._base.checks import check_memory
from gdajax._base.chunks import running_ahead
from gdajax._kernels.batches import batch_size_for
from gdajax._kernels.workers import side_by_side, worker_count
from gdajax.kinds import structure_of
from gdajax.simulate._host import Journal, try_on_host
from gdajax.simulate._programs import Batched, Program, cost_of
from gdajax.simulate.measures import Metric
from gdajax.simulate.methods import Procedure
from gdajax.simulate.replications import (
    Outcome,
    Trial,
    draw_keys,
    draw_rows,
    draw_stats,
    try_method,
)
from gdajax.simulate.scenarios import Source

# Sizes share a length while the filler cells of all their data sets cost less than a compilation.
SPARE_CELLS = 2**26
# Calls that may be queued while the host collects an earlier one.
IN_FLIGHT = 4
# A method that cannot be traced for some other cause than its use of values gets so many tries.
PILOT = 3
NUMBER, KEY = jax.ShapeDtypeStruct((), np.uint32), jax.ShapeDtypeStruct((2,), np.uint32)

Cell = tuple[int, str]
"""A size and a method's name."""


class Design(NamedTuple):
    """The checked arguments of a study, for one of its truths."""

    key: Array
    sources: tuple[Source, Source]
    """Of the training rows and of the test rows."""
    methods: Mapping[str, Procedure]
    metrics: tuple[tuple[str, Metric], ...]
    sizes: tuple[int, ...]
    replications: int
    """The number that batches and programs are planned for."""
    test_size: int
    num_classes: int
    batch_size: int | None
    devices: Sequence[Any]


class Draw(NamedTuple):
    """A program that makes data from a key, and its other arguments."""

    program: Program
    fixed: Any


def size_groups(sizes: Sequence[int], cells_a_row: int) -> list[list[int]]:
    """The sizes in groups, each of which is padded to its first and largest."""
    groups: list[list[int]] = []
    for size in sorted(sizes, reverse=True):
        spare = sum(groups[-1][0] - other for other in [*groups[-1], size]) if groups else np.inf
        if spare * cells_a_row > SPARE_CELLS:
            groups.append([])
        groups[-1].append(size)
    return groups


def _rows(design: Design, source: Source, count: int, length: int) -> Draw:
    # The first rows of a longer draw are the same rows, so one program can serve many counts.
    fixed, nested = (source, source.labels(count, length)), source.keeps_first_draws(design.key)
    return Draw(Program.of(draw_rows, fixed, KEY, length if nested else count, length), fixed)


def _draws_stats(design: Design) -> bool:
    """If any method reads rows, the others get the statistics of those, and so stay paired."""
    truth = design.sources[0].gaussian
    whole = truth is not None and truth.num_classes == design.num_classes
    return whole and all(method.reads == "stats" for method in design.methods.values())


def _stats(design: Design, size: int) -> Draw:
    source, kinds = design.sources[0], (method.covariance for method in design.methods.values())
    kind = "full" if any(structure_of(one).correlated for one in kinds) else "diagonal"
    counts = source.class_sizes(size)
    fixed = source.model, np.int32(size) if counts is None else counts
    return Draw(Program.of(draw_stats, fixed, KEY, kind), fixed)


def _first(rows: Any, count: int) -> Any:
    return tuple(jax.ShapeDtypeStruct((count, *a.shape[1:]), a.dtype) for a in rows)


def _needs_values(error: BaseException | None) -> bool:
    """Whether a trace failed because the function reads its arrays in Python or NumPy."""
    if error is None:
        return False
    of_jax = isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError)
    return of_jax or _needs_values(error.__cause__ or error.__context__)


class Group:
    """The sizes of one truth that share a length, and so a batch size and their programs."""

    def __init__(self, design: Design, sizes: list[int], journal: Journal) -> None:
        self.design, self.sizes, self.journal, length = design, sizes, journal, sizes[0]
        self.seeds = jax.random.key_data(design.key), np.array(sizes, np.uint32)
        self.keys = Draw(Program.of(draw_keys, self.seeds, NUMBER), self.seeds)
        self.of_rows = not _draws_stats(design)
        (training, test), count = design.sources, design.test_size
        self.draws = {
            size: _rows(design, training, size, length) if self.of_rows else _stats(design, size)
            for size in sizes
        }
        # Test rows of the same length can share the training rows' program.
        serves = self.of_rows and count <= length <= 2 * count
        serves &= test.keeps_first_draws(design.key)
        self.test = _rows(design, test, count, length if serves else count) if count else None

        self.usual: dict[Cell, Program | None] = {}
        """None for a method that runs on the host."""
        doubts: dict[str, Exception] = {}
        for size, name in itertools.product(sizes, design.methods):
            self.usual[size, name] = None
            if not design.methods[name].on_host and name not in doubts:
                try:
                    self.usual[size, name] = self._method(size, name, postpones=True)
                except Exception as error:
                    doubts[name] = error

        programs = [draw.program for draw in [*self.draws.values(), self.test] if draw is not None]
        cost = max(map(cost_of, [*programs, *filter(None, self.usual.values())]))
        total = design.replications
        self.batch = design.batch_size or batch_size_for(cost, total, design.devices[0])
        self.devices = design.devices[: -(-total // self.batch)]
        self._compiled: dict[Any, Batched] = {}
        for name, cause in doubts.items():
            if not _needs_values(cause):
                self._pilot(name)
            journal.moved_to_host(name, cause)

    def _pilot(self, name: str) -> None:
        """Raise if a method that could not be traced never works on real arrays either."""
        cell, numbers, found = (self.sizes[0], name), np.arange(PILOT), _blank(PILOT)
        try:
            self._fill({cell: found}, {cell: None}, numbers, numbers, lambda _: None)
            if found.failed.all() and name in self.journal.errors:
                raise self.journal.errors[name]
        except Exception as error:
            error.add_note(f"This arose in the method {name!r}, or in a metric of its result.")
            raise

    def _fixed(self, size: int) -> Any:
        padded = self.of_rows and len(self.sizes) > 1
        return self.design.sources, np.arange(self.sizes[0]) < size if padded else None

    def _trial(self, name: str, *, postpones: bool) -> Trial:
        design = self.design
        return Trial(name, design.methods[name], design.metrics, design.num_classes, postpones)

    def _item(self, size: int) -> tuple[Any, ...]:
        """The shapes of what the draws give a method."""
        data = self.draws[size].program.results
        return data, data, self.test and self.test.program.results, (KEY, KEY)

    def _method(self, size: int, name: str, *, postpones: bool) -> Program:
        data, _, test, keys = self._item(size)
        own = _first(data, size) if self.of_rows else data
        test = test and _first(test, self.design.test_size)
        trial = self._trial(name, postpones=postpones)
        return Program.of(try_method, self._fixed(size), (own, data, test, keys), trial)

    def _batched(self, role: Any, program: Program, fixed: Any, item: Any) -> Batched:
        """`role` is a method's cell, or names a draw."""
        if (role, program) not in self._compiled:
            self._compiled[role, program] = program.batched(fixed, item, self.batch, self.devices)
        return self._compiled[role, program]

    def prepare(self, methods: Mapping[Cell, Program | None]) -> tuple[Any, ...]:
        """Start compiling these methods, and the draws that they need."""
        by_size: dict[int, dict[str, Batched | None]] = {}
        for (size, name), program in methods.items():
            arguments = self._fixed(size), self._item(size)
            compiled = None if program is None else self._batched((size, name), program, *arguments)
            by_size.setdefault(size, {})[name] = compiled
        draws = {size: self._batched(size, *self.draws[size], KEY) for size in by_size}
        tests = self.test and self._batched("test", *self.test, KEY)
        return by_size, draws, tests, self._batched("keys", *self.keys, NUMBER)

    def _calls(
        self, methods: Mapping[Cell, Program | None], numbers: NDArray[Any]
    ) -> Iterator[Any]:
        """For each batch and size: the size, the batch's places, its data and its outcomes.

        A replication has the same place in the same batch on any devices.
        """
        by_size, draws, tests, keys_of = self.prepare(methods)
        stride, hosted = self.batch * len(self.devices), None in methods.values()

        def batch(start: int, call: Callable[[Batched, Any], Any]) -> Iterator[Any]:
            own = numbers[start : start + stride]
            keys = call(keys_of, np.pad(own, (0, stride - len(own)), "edge").astype(np.uint32))
            test = tests and call(tests, keys.test)
            for size, functions in by_size.items():
                data = call(draws[size], keys.training[self.sizes.index(size)])
                items = data, data, test, (keys.fit, keys.metric)
                outcomes = {name: one and call(one, items) for name, one in functions.items()}
                yield size, slice(start, start + len(own)), items[1:] if hosted else None, outcomes

        starts, workers = range(0, len(numbers), stride), worker_count(self.devices)
        # XLA itself shares the work on a data set that fills a batch.
        if hosted or workers == 1 or self.batch == 1:
            calls = (one for start in starts for one in batch(start, Batched.__call__))
            return running_ahead(calls, IN_FLIGHT)
        done = side_by_side(lambda start: [*batch(start, Batched.among_workers)], starts, workers)
        return itertools.chain.from_iterable(done)

    def _fill(
        self,
        found: Mapping[Cell, Outcome],
        methods: Mapping[Cell, Program | None],
        numbers: NDArray[Any],
        places: NDArray[Any],
        advance: Callable[[int], Any],
    ) -> None:
        """Run these replications, and write those that are still lacking at these places."""
        for size, span, items, outcomes in self._calls(methods, numbers):
            at = places[span]
            for name, outcome in outcomes.items():
                whole = found[size, name]
                if outcome is None:
                    for place, one in zip(at, self._on_host(name, size, items), strict=False):
                        _write(whole, place, one)
                else:
                    wanted = np.flatnonzero(whole.lacking[at])
                    part = jax.tree.map(lambda leaf, own=wanted: np.asarray(leaf)[own], outcome)
                    _write(whole, at[wanted], part)
            advance(int((~np.any([found[size, name].lacking[at] for name in outcomes], 0)).sum()))

    def _on_host(self, name: str, size: int, items: Any) -> Iterator[Outcome]:
        """The outcomes of a batch, as they are asked for. Any fillers are cut from the rows."""
        data, test, keys = jax.device_get(items)
        data = tuple(array[:, :size] for array in data) if self.of_rows else data
        test = test and tuple(array[:, : self.design.test_size] for array in test)
        trial = self._trial(name, postpones=False)
        for at in itertools.count():
            item = jax.tree.map(lambda leaf, at=at: leaf[at], (data, test, keys))
            yield try_on_host(trial, self.design.sources, item, self.journal)

    def outcomes(self, numbers: NDArray[Any], advance: Callable[[int], Any]) -> dict[Cell, Outcome]:
        """Every method at every size, first without rare paths, and then with them where needed."""
        found = {cell: _blank(len(numbers)) for cell in self.usual}
        self._fill(found, self.usual, numbers, np.arange(len(numbers)), advance)
        reruns: dict[int, dict[Cell, Program | None]] = {}
        for (size, name), outcome in found.items():
            if outcome.lacking.any():
                reruns.setdefault(size, {})[size, name] = self._method(size, name, postpones=False)
        for methods in reruns.values():
            self.prepare(methods)
        for methods in reruns.values():
            places = np.flatnonzero(np.any([found[cell].lacking for cell in methods], 0))
            self._fill(found, methods, numbers[places], places, advance)
        if names := [name for (_, name), outcome in found.items() if outcome.unlogged.any()]:
            raise ValueError(
                f"The method {names[0]!r} gives probabilities. Return their logarithms."
            )
        return found


def _blank(count: int) -> Outcome:
    """Room for so many outcomes, which are all lacking."""
    failed, shrunk, unlogged = np.zeros((3, count), bool)
    return Outcome({}, failed, shrunk, np.ones(count, bool), unlogged)


def _write(whole: Outcome, places: Any, part: Outcome) -> None:
    for name, values in part.values.items():
        if name not in whole.values:
            dtype = np.promote_types(values.dtype, jax.dtypes.canonicalize_dtype(float))
            whole.values[name] = np.full(len(whole.failed), np.nan, dtype)
        whole.values[name][places] = values
    for flags, new in zip(whole[1:], part[1:], strict=True):
        flags[places] = new


def groups_of(design: Design, journal: Journal) -> list[Group]:
    """The groups of one truth, traced, and with their compilation under way."""
    groups, longest = [sorted(design.sizes, reverse=True)], max(design.sizes)
    widths = [_width(design, source) for source in design.sources]
    if widths[0] != widths[1]:
        raise ValueError(
            f"The training rows have {widths[0]} features, and the test rows {widths[1]}."
        )
    if not _draws_stats(design):
        way_out = "Methods that are all functions of Stats need no rows; see of_stats."
        check_memory(f"A data set of {longest:,} rows", longest * widths[0], np.float32, way_out)
        groups = size_groups(design.sizes, design.replications * widths[0])
    made = []
    for sizes in groups:
        made.append(Group(design, sizes, journal))
        made[-1].prepare(made[-1].usual)
    return made


def _width(design: Design, source: Source) -> int:
    if source.model is not None:
        return source.model.num_features
    return int(_rows(design, source, *[max(design.sizes)] * 2).program.results[0].shape[1])
