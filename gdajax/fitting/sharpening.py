"""The rare path of a fit: statistics with roots, taken from the rows where those are at hand."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from gdajax._base.chunks import running_ahead
from gdajax._base.faults import on_need
from gdajax._base.programs import jit, jit_with
from gdajax._base.pytree import pytree, static
from gdajax._base.rows import Chunk, NeedsDouble, Rows
from gdajax._kernels.arithmetic import divide, matmul
from gdajax._kernels.devices import Axes, row_axes, varying_like
from gdajax._kernels.loops import cached_chunks
from gdajax._kernels.roots import Guide, Tally, add_rows, joined_across
from gdajax.covariance import by_group
from gdajax.covariance.full import RootCovariance
from gdajax.fitting.stats import Stats, least_chunk_bytes
from gdajax.kinds.residuals import residuals_of


def _local_tally(stats: Stats, guide: Guide, chunk: Chunk) -> Tally:
    """Of these rows' residuals, a segment at a time. The weights of each covariance sum to 1."""
    total, (groups, width) = len(chunk.x), guide.sds.shape
    copies = chunk.y.size // total  # A row with responsibilities has a residual for each class.
    count, size = cached_chunks(total, width * copies, 2 * groups * width // copies)
    counts = jnp.broadcast_to(by_group(stats.counts, stats.shared), stats.counts.shape)

    def add_segment(index: Array, tally: Tally) -> Tally:
        start = jnp.minimum(index * size, total - size)
        rows = jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, start, size), chunk.rows)
        first, stop = chunk.span or (0, total)
        span = jnp.maximum(index * size, first) - start, stop - start
        part = replace(chunk.with_rows(rows), span=span)
        values, labels, weights = residuals_of(
            part.features(stats.origin), *part.memberships()[:2], stats.offsets
        )
        return add_rows(tally, guide, values, labels, divide(weights, counts[labels]))

    empty = varying_like(Tally.empty(stats.offsets, guide.upper), (stats, chunk))
    tally: Tally = lax.fori_loop(0, count, add_segment, empty)
    return tally


@jit_with(2)
def _tally(stats: Stats, chunk: Chunk, axis_name: Hashable | None) -> tuple[Guide, Tally]:
    stats, chunk = lax.stop_gradient((stats, chunk))
    guide = Guide.of(stats.covariance.entries)

    def local(fixed: tuple[Stats, Guide], own: Chunk, axes: Axes) -> Tally:
        tally = _local_tally(*fixed, own)
        return joined_across(tally, axes) if axes else tally

    tally = chunk.on_devices(local, (stats, guide))
    return guide, tally if axis_name is None else joined_across(tally, axis_name)


_joined = jit(Tally.joined)


@pytree
class Source:
    """Where the roots come from: these rows, an earlier pass, or else the statistics themselves."""

    chunk: Chunk | None = None
    tallied: tuple[Guide, Tally] | None = None
    axis_name: Hashable | None = static(default=None)

    @property
    def is_spread(self) -> bool:
        """Whether `sharpen` exchanges statistics along a named axis."""
        spread = self.chunk is not None and bool(row_axes(self.chunk.x))
        return spread or self.axis_name is not None

    def sharpen(self, stats: Stats) -> Stats:
        """The same statistics, with roots beside any full covariances."""
        covariance: Any = stats.covariance
        tallied = self.tallied if self.chunk is None else _tally(stats, self.chunk, self.axis_name)
        if tallied is None:
            return replace(stats, covariance=covariance.with_root())
        rough, (_, means, roots) = tallied[0].roots(), tallied[1]
        shifts = matmul(means.reshape(len(rough), -1, means.shape[1]), rough).reshape(means.shape)
        covariance = RootCovariance.exact(covariance.entries, matmul(roots, rough))
        return replace(stats, offsets=stats.offsets + shifts, covariance=covariance)


def source_of(
    stats: Stats, rows: Rows | None, axis_name: Hashable | None, *, traced: bool
) -> Source:
    """The source of roots for these statistics. Concrete rows are read now, a chunk at a time."""
    if rows is None or not stats.covariance.correlated:
        return Source()
    if traced:
        return Source(rows.standard_chunk(), None, axis_name)
    if rows.may_retry:
        raise NeedsDouble
    chunks = rows.chunks(least_chunk_bytes(rows, stats.kind, stats.shared))
    parts = running_ahead(_tally(stats, chunk, axis_name) for chunk in chunks)
    return Source(None, functools.reduce(lambda a, b: (a[0], _joined(a[1], b[1])), parts))


def with_roots_on_need[T](
    run: Callable[[Source | None], tuple[T, Array]],
    stats: Stats,
    rows: Rows | None,
    axis_name: Hashable | None = None,
    *,
    traced: bool,
    certain: bool = False,
) -> T:
    """The result of `run(source)`. Without a source, its second result says if it needs one."""

    def complete(lacking: T | None) -> T:
        return run(source_of(stats, rows, axis_name, traced=lacking is None))[0]

    return on_need(lambda: run(None), complete, traced=traced, certain=certain)
