"""The rare path of a fit: statistics with roots, taken from the rows where those are at hand."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gdajax._kernels.arithmetic import divide, sqrt
from gdajax._kernels.devices import row_layout, varying_like
from gdajax._kernels.loops import even_chunks
from gdajax._kernels.platforms import CPU
from gdajax._kernels.roots import add_rows, joined_across, triangular_root
from gdajax._pytree import is_traced, pytree, static
from gdajax._rows import Chunk, NeedsDouble, Rows
from gdajax._subspaces import residuals_of
from gdajax.covariance.full import RootCovariance
from gdajax.stats import Stats, by_group

T = TypeVar("T")


def _local_roots(stats: Stats, chunk: Chunk) -> Array:
    """Roots of these rows' parts of the covariances, a stretch of rows at a time."""
    entries, total = stats.covariance.entries, len(chunk.x)
    copies, width = chunk.y.size // total, entries.shape[-1]
    count, size = even_chunks(total, max(CPU.chunk // width, 2 * len(entries) * width) // copies)
    inverse_counts = divide(1, sqrt(by_group(stats.counts, stats.shared)))

    def add_stretch(index: Array, roots: Array) -> Array:
        start = jnp.minimum(index * size, total - size)
        rows = jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, start, size), chunk.rows)
        repeats = jnp.maximum(index * size, 0 if chunk.repeats is None else chunk.repeats) - start
        part = replace(chunk.with_rows(chunk.origin, rows), repeats=repeats)
        values, labels, weights = residuals_of(
            part.features(stats.origin), *part.memberships()[:2], stats.offsets
        )
        groups = jnp.zeros_like(labels) if stats.shared else labels
        return add_rows(roots, values * (sqrt(weights) * inverse_counts[groups])[:, None], groups)

    roots: Array = lax.fori_loop(
        0, count, add_stretch, varying_like(jnp.zeros_like(entries), (stats, chunk))
    )
    return roots


@functools.partial(jax.jit, static_argnums=2)
def _roots(stats: Stats, chunk: Chunk, axis_name: Hashable | None) -> Array:
    stats, chunk = lax.stop_gradient((stats, chunk))
    if (layout := row_layout(chunk.x)) is None:
        roots = _local_roots(stats, chunk)
    else:
        axes = layout.axes

        def on_device(fixed: Any, rows: Any) -> Array:
            return joined_across(_local_roots(fixed[0], chunk.with_rows(fixed[1], rows)), axes)

        roots = layout.run(on_device, (stats, chunk.origin), chunk.rows, reduces=True)
    return roots if axis_name is None else joined_across(roots, axis_name)


@jax.jit
def _joined(first: Array, second: Array) -> Array:
    return triangular_root(jnp.concatenate([first, second], 1))


@pytree
class Source:
    """Where the roots come from: these rows, an earlier pass, or else the statistics themselves."""

    chunk: Chunk | None = None
    roots: Array | None = None
    axis_name: Hashable | None = static(default=None)

    @property
    def is_spread(self) -> bool:
        """Whether `sharpen` exchanges statistics along a named axis."""
        spread = self.chunk is not None and row_layout(self.chunk.x) is not None
        return spread or self.axis_name is not None

    def sharpen(self, stats: Stats) -> Stats:
        """The same statistics, with roots beside any full covariances."""
        covariance: Any = stats.covariance
        roots = self.roots if self.chunk is None else _roots(stats, self.chunk, self.axis_name)
        if roots is None:
            return replace(stats, covariance=covariance.with_root())
        # Rounding must not give a variance to a column that has none.
        roots = jnp.where(covariance.variances()[:, None] == 0, 0, roots)
        return replace(stats, covariance=RootCovariance.exact(covariance.entries, roots))


def on_need(
    run: Callable[[Source | None], tuple[T, Array]],
    stats: Stats,
    rows: Rows | None,
    axis_name: Hashable | None,
    *,
    traced: bool,
) -> T:
    """The result of `run(source)`, which compiles the rare path only if it is given a source.

    Without one, its second result says whether that path is needed. Few data sets need it, so an
    eager call tries without first.
    """
    rows = rows if stats.covariance.correlated else None
    if not traced:
        result, needed = run(None)
        traced = is_traced(needed)
        if not traced and not np.asarray(needed):
            return result
    if rows is None:
        return run(Source())[0]
    if traced:
        return run(Source(rows.whole(), None, axis_name))[0]
    if rows.may_retry:
        raise NeedsDouble
    roots = None
    for chunk in rows.chunks(stats.covariance.entries.nbytes):
        part = _roots(stats, chunk, axis_name)
        roots = part if roots is None else _joined(roots, part).block_until_ready()
    return run(Source(None, roots))[0]
