"""Sufficient statistics: from rows to `Stats`, and from several `Stats` to one."""

import functools
from collections.abc import Hashable
from dataclasses import replace
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from gdajax._base.arrays import Data, float_type
from gdajax._base.checks import check_memory
from gdajax._base.chunks import running_ahead
from gdajax._base.faults import shows_nan
from gdajax._base.origin import Origin, loses_digits
from gdajax._base.programs import is_eager, is_traced, jit, jit_with
from gdajax._base.pytree import pytree, static
from gdajax._base.rows import Chunk, Rows
from gdajax._kernels.arithmetic import computed_once, divide, nan_if, weighted_sum
from gdajax._kernels.cholesky import least_variance
from gdajax._kernels.devices import Axes, from_first
from gdajax._kernels.loops import batched_in_cache, fold_segments
from gdajax._kernels.moments import class_moments, exact_total
from gdajax.covariance import Moments, StoredCovariance, by_group
from gdajax.covariance.dependence import SEPARATING_SCALE
from gdajax.fitting.ranges import check_digits, out_of_range
from gdajax.fitting.sparse import sparse_moments
from gdajax.kinds import KindLike, kind_and_sharing, kind_of, structure_of
from gdajax.kinds.low_rank import SMALLER_MODELS
from gdajax.models.base import describe

# Rows are split only into parts that are this many times the size of their statistics.
MERGE_MARGIN = 8


@pytree
class Stats:
    """All that a Gaussian fit needs to know of its rows. Bad rows make it NaN."""

    origin: Origin
    count_parts: Float[Array, "*batch 2 k"]
    """Each class's total weight, rounded, and what the rounding lost."""
    mean_weight: Float[Array, "*batch k"]
    """Σw²/Σw in each class."""
    offsets: Float[Array, "*batch k d"]
    """The class means, measured from `origin`; 0 for a class with no rows."""
    covariance: StoredCovariance
    """The maximum-likelihood covariances: one for each class, or one pooled if `shared`."""
    rounding: Float[Array, "*batch 3 k d"]
    """The likely errors that removals have left, and 0 before any: in each class's mean; in the
    variances of its group; and, with a sign, in those variances through the mean's error."""
    kind: KindLike = static()
    shared: bool = static()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "rounding" not in state:  # It was pickled by a gdajax that did not have the field.
            vars(self)["rounding"] = no_rounding(state["offsets"])

    @property
    def counts(self) -> Float[Array, "*batch k"]:
        """Each class's total weight."""
        parts = self.count_parts
        # In a program, slices take no kernel of their own.
        return parts.sum(-2) if is_eager() else parts[..., 0, :] + parts[..., 1, :]

    @property
    def means(self) -> Float[Array, "*batch k d"]:
        """The class means in the user's units."""
        return self.origin.place(self.offsets)

    @property
    def scatter(self) -> StoredCovariance:
        """The sums of weighted outer products about the class means."""
        return self.covariance.scaled(by_group(self.counts, self.shared))

    def moments(self, *, unbiased: bool) -> Moments:
        """The estimate before any constraint or regularizer."""
        counts, row_weight = self.counts, jnp.minimum(1, self.mean_weight)
        divisors = counts
        if unbiased:
            # With fractional weights, one row leaves a rounding error in place of 0.
            divisors = counts - row_weight
            divisors = jnp.where(divisors <= 4 * jnp.finfo(counts.dtype).eps * counts, 0, divisors)
        correction = divide(by_group(counts, self.shared), by_group(divisors, self.shared))
        covariance, sizes = self.covariance.scaled(correction), (counts, divisors, row_weight)
        shrinkage, scale = jnp.zeros_like(correction), jnp.zeros_like(self.offsets[0])
        moments = Moments(self.offsets, covariance, shrinkage, *sizes, scale, None, self.shared)
        centre = moments.centre()[None]
        moments = moments.replace(offsets=jnp.where(counts[:, None] == 0, centre, self.offsets))
        within = weighted_sum(moments.divisor_shares(), covariance.variances())
        between = covariance.as_variances(
            weighted_sum(moments.shares, (moments.offsets - centre) ** 2)
        )
        floor = least_variance(within.dtype)
        scale = jnp.where(within < floor, SEPARATING_SCALE * between, within)
        return moments.replace(scale=computed_once(scale))

    def __repr__(self) -> str:
        return describe("Stats", self.offsets, f"covariance={self.kind!r}", f"shared={self.shared}")


def no_rounding(offsets: Any) -> Any:
    """`Stats.rounding` before any removal, on the host if `offsets` are."""
    module: Any = np if isinstance(offsets, np.ndarray) else jnp
    return module.zeros_like(offsets, shape=(*offsets.shape[:-2], 3, *offsets.shape[-2:]))


def carried_rounding(
    stats: Stats, counts: Float[Array, " k"], moves: Float[Array, "k d"]
) -> Float[Array, "3 k d"]:
    """`stats.rounding` once the classes have these weights, and their means have moved so far.

    The errors of the sums stay as they were, so they grow as rows leave and fade as rows arrive.
    A mean that is off by e, and moves by m, puts 2·e·m into its variance.
    """
    weights = divide(stats.counts, by_group(counts, stats.shared))
    shares = by_group(weights, stats.shared)[:, None]
    means, variances, crossed = jnp.unstack(stats.rounding)
    crossed = shares * crossed + 2 * weights[:, None] * means * moves
    carried = divide(stats.counts, counts)[:, None] * means, shares * variances, crossed
    return lax.stop_gradient(jnp.stack(carried))


def check_stats(stats: Stats, caller: str) -> None:
    """Raise unless these are the statistics of one data set."""
    if not isinstance(stats, Stats):
        raise TypeError(f"{caller} takes the Stats from summarize, not {type(stats).__name__}.")
    if stats.offsets.ndim != 2:
        raise ValueError(f"{stats} has batch axes. Use jax.vmap({caller}), or merge_all first.")


def summarize(
    x: Data,
    y: Data,
    *,
    num_classes: int | None = None,
    covariance: KindLike = "full",
    shared: bool = False,
    weights: Data | None = None,
    axis_name: Hashable | None = None,
) -> Stats:
    """The counts, means and covariances of the classes: the first half of `fit`.

    Args:
        x: rows `(n, d)`. A NumPy array, memory-mapped or not, is read a chunk at a time. So is a
            SciPy sparse matrix, of which the diagonal and spherical kinds read only the entries.
        y: labels `(n,)` in 0..K−1, or responsibilities `(n, K)`.
        num_classes: K. Give it when a chunk may lack the last class, or the labels are traced.
        covariance: the kind, as in `fit`.
        shared: whether to keep one pooled covariance in place of one for each class.
        weights: `(n,)`. An integer repeats a row, and 0 deletes it whatever it holds.
        axis_name: inside `shard_map` or `vmap`, the axis over which the rows are divided.

    Example:
        >>> stats = summarize([[0.0], [2.0], [7.0]], [0, 0, 1])
        >>> stats.counts.tolist(), stats.means.tolist()
        ([2.0, 1.0], [[1.0], [7.0]])
    """
    rows = Rows.of(x, y, weights, num_classes, sparse=True)
    return checked_summary(rows, *kind_and_sharing(covariance, shared), axis_name)


def checked_summary(
    rows: Rows, kind: KindLike, shared: bool, axis_name: Hashable | None = None
) -> Stats:
    """`summarize_rows`, which outside a transformation raises for bad values."""
    stats = summarize_rows(rows, kind, shared, axis_name)
    if shows_nan(stats.count_parts):
        rows.check_values()
        raise ValueError(out_of_range(stats))
    return stats


def least_chunk_bytes(rows: Rows, kind: KindLike, shared: bool) -> int:
    """A chunk this large costs much more to summarize than its statistics cost to merge."""
    return MERGE_MARGIN * kind_of(kind).stats_size(rows, shared) * rows.dtype.itemsize


def summarize_rows(
    rows: Rows, kind: KindLike, shared: bool, axis_name: Hashable | None = None
) -> Stats:
    """`summarize` for rows whose shapes are checked. Bad values give NaN."""
    kind_of(kind).check(rows.num_classes, shared)
    size = kind_of(kind).stats_size(rows, shared)
    check_memory(
        f"Statistics for {rows.num_classes:,} classes of {rows.x.shape[1]:,} features",
        size,
        rows.dtype,
        SMALLER_MODELS,
    )
    if rows.is_sparse and not structure_of(kind).correlated and axis_name is None:
        total = _summarize_sparse(rows, kind, shared)
    else:
        chunks = rows.chunks(least_chunk_bytes(rows, kind, shared))
        parts = (_summarize_chunk(chunk, kind, shared, axis_name) for chunk in chunks)
        total = functools.reduce(_merge, running_ahead(parts))
    if not isinstance(rows.x, Array) and loses_digits(rows.x, rows.dtype) and not is_traced(total):
        check_digits(total, rows)
    return total


def _summarize_sparse(rows: Rows, kind: KindLike, shared: bool) -> Stats:
    origin, counts, mean_weight, offsets, variances = sparse_moments(rows, shared)

    def narrow(values: Any) -> Any:
        return values.astype(rows.dtype)

    with np.errstate(all="ignore"):
        covariance = jax.tree.map(narrow, structure_of(kind).from_products(cast(Any, variances)))
        count_parts = narrow(np.stack([narrow(counts), counts - narrow(counts)]))
        means = narrow(offsets)
    if not all(np.isfinite(part).all() for part in (count_parts, means, covariance.entries)):
        count_parts[:], means[:] = np.nan, np.nan
    parts = count_parts, narrow(mean_weight), means, covariance, no_rounding(means)
    stats: Stats = jax.device_put(Stats(origin, *parts, kind, shared))
    return stats


@jit_with(1, 2, 3)
def _summarize_chunk(
    chunk: Chunk, kind: KindLike, shared: bool, axis_name: Hashable | None
) -> Stats:
    def of_rows(origin: Origin | None, rows: Any) -> Stats:
        return _summarize_at_once(replace(chunk.with_rows(rows), origin=origin), kind, shared)

    def in_segments(own: Chunk) -> Any:
        if own.span is not None:
            return _summarize_at_once(own, kind, shared)
        width, converts = own.x.shape[1], own.x.dtype != float_type(own.x)
        least = MERGE_MARGIN * kind_of(kind).stats_size(own, shared) // width
        return fold_segments(of_rows, _merge, own.origin, own.rows, width, least, converts)

    def local(_: None, own: Chunk, axes: Axes) -> Any:
        if axes:
            return merge_across(in_segments(own), axes)
        return batched_in_cache(in_segments, own.x.size * own.num_classes)(own)

    stats: Stats = chunk.on_devices(local, None)
    return stats if axis_name is None else merge_across(stats, axis_name)


def _summarize_at_once(chunk: Chunk, kind: KindLike, shared: bool) -> Stats:
    structure, x = structure_of(kind), chunk.x.astype(float_type(chunk.x))
    labels, weights, bad = chunk.memberships()
    if labels is not None and weights is not None and chunk.is_masked:
        weights = weights != 0
    products: Any = "outer" if structure.correlated else "squares"
    moments = class_moments(x, labels, weights, chunk.num_classes, products, shared)
    origin, pivots = chunk.origin, moments.pivots
    if origin is None:
        if labels is not None and chunk.weights is None:
            origin = Origin.near(x, names=chunk.names, span=chunk.span)
        else:
            assert weights is not None
            origin = Origin.near(x, weights.sum(1) if labels is None else weights, chunk.names)
        pivots = origin.centre(pivots)
    offsets = jnp.where(moments.count_parts[0, :, None] == 0, 0, pivots + moments.shifts)
    covariance = structure.from_products(computed_once(moments.covariance))
    finite = jnp.isfinite(offsets) & jnp.isfinite(covariance.variances())
    bad |= ~(finite & jnp.isfinite(moments.count_parts[0, :, None])).all()
    count_parts, offsets = computed_once(nan_if(bad, (moments.count_parts, offsets)))
    parts = count_parts, moments.mean_weight, offsets, covariance, no_rounding(offsets)
    return Stats(origin, *parts, kind, shared)


def merge(a: Stats, b: Stats) -> Stats:
    """The statistics of two sets of rows together. The order does not matter.

    Example:
        >>> first = summarize([[0.0], [2.0]], [0, 0], num_classes=2)
        >>> second = summarize([[4.0], [7.0]], [0, 1], num_classes=2)
        >>> merge(first, second).means.tolist()
        [[2.0], [7.0]]
    """
    return _merge(*matched(a, b, "merge"))


def matched(a: Stats, b: Stats, caller: str) -> tuple[Stats, Stats]:
    """Both, with the column names that either has. Raise unless they are of one kind and shape."""
    for stats in a, b:
        check_stats(stats, caller)
    verb = "merge" if caller == "merge" else "match"
    if (a.kind, a.shared, a.offsets.shape) != (b.kind, b.shared, b.offsets.shape):
        raise ValueError(
            f"Cannot {verb} {a} with {b}. Give summarize the same num_classes, covariance and "
            "shared for every chunk."
        )
    if a.origin.names != b.origin.names:
        if a.origin.names and b.origin.names:
            raise ValueError(f"Cannot {verb} the columns {a.origin.names} with {b.origin.names}.")
        names = a.origin.names or b.origin.names
        a, b = (replace(s, origin=replace(s.origin, names=names)) for s in (a, b))
    return a, b


@jit
def _merge(a: Stats, b: Stats) -> Stats:
    return _merge_all(jax.tree.map(lambda *parts: jnp.stack(parts), a, b))


def merge_all(stats: Stats) -> Stats:
    """Merge statistics along their one leading batch axis, as `jax.vmap(summarize)` gives them."""
    if stats.offsets.ndim != 3:
        raise ValueError(f"merge_all needs exactly one batch axis, and got {stats}.")
    return _merge_all(stats)


@jit
def _merge_all(stats: Stats) -> Stats:
    part = "gdajax.merge"
    return jax.vmap(lambda own: merge_across(own, part), axis_name=part, out_axes=None)(stats)


def merge_across(stats: Stats, axis_name: Hashable) -> Stats:
    """Merge the statistics of every member of a named axis (Chan, Golub and LeVeque)."""

    def total(value: Any) -> Any:
        return lax.psum(value, axis_name)

    origin = lax.stop_gradient(from_first((stats.counts != 0).any(), stats.origin, axis_name))
    move, present = stats.origin.minus(origin)[None], stats.counts[:, None] != 0
    offsets = stats.offsets + move
    anchors = lax.stop_gradient(from_first(present, offsets, axis_name))
    gaps = jnp.where(present, offsets - anchors, 0)

    # A column that is constant within a class stays so, though a move of the origin rounds it.
    reach = total(jnp.abs(lax.stop_gradient(stats.offsets)).max(0, keepdims=True) + jnp.abs(move))
    rounding = 4 * jnp.finfo(gaps.dtype).eps * reach / lax.axis_size(axis_name)
    constant = total(stats.covariance.variances() + (jnp.abs(gaps) > rounding)) == 0
    gaps -= lax.stop_gradient(jnp.where(constant, gaps, 0))

    count_parts = exact_total(stats.count_parts, lambda parts: total(parts.sum(0)))
    counts = count_parts[0]
    shares = divide(stats.counts, counts)
    shifts = total(shares[:, None] * gaps)
    weights = divide(stats.counts, by_group(counts, stats.shared))
    groups = (1, -1) if stats.shared else (-1, 1)
    between = stats.covariance.from_rows(
        (gaps - shifts).reshape(*groups, gaps.shape[1]), weights.reshape(groups)
    )
    return replace(
        stats,
        origin=origin,
        count_parts=count_parts,
        mean_weight=total(shares * stats.mean_weight),
        offsets=anchors + shifts,
        covariance=total(stats.covariance.scaled(by_group(weights, stats.shared)).plus(between)),
        rounding=total(carried_rounding(stats, counts, shifts - gaps)),
    )
