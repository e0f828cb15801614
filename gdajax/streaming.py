"""Running statistics: `Stats` that take in batches, forget or remove rows, and gain classes.

All but `grow` keep the shapes of `Stats`, so these can be the carry of a `scan` or part of a
training state. `estimate` turns them into a model at any time.
"""

import functools
from collections.abc import Hashable
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from gdajax._base.arrays import AnyArray, Data, float_type
from gdajax._base.checks import SHARE, check_class_number, check_count
from gdajax._base.origin import Origin
from gdajax._base.programs import jit, jit_with
from gdajax._kernels.arithmetic import divide, nan_if
from gdajax.fitting.removal import subtract
from gdajax.fitting.stats import Stats, check_stats, merge, no_rounding, summarize
from gdajax.kinds import KindLike, kind_and_sharing, kind_of, structure_of

__all__ = ["empty", "forget", "grow", "remove", "remove_class", "subtract", "update"]


def empty(
    num_classes: int,
    num_features: int,
    *,
    covariance: KindLike = "full",
    shared: bool = False,
    dtype: DTypeLike = float,
) -> Stats:
    """The statistics of no rows, from which a stream starts. `dtype` is JAX's default float type.

    Example:
        >>> empty(3, 8, shared=True)
        Stats(3 classes, 8 features, covariance='full', shared=True, float32)
    """
    count = check_count(num_classes, "num_classes")
    width = check_count(num_features, "num_features")
    covariance, shared = kind_and_sharing(covariance, shared)
    kind_of(covariance).check(count, shared)
    structure = structure_of(covariance)
    zeros = functools.partial(jnp.zeros, dtype=float_type(np.zeros(0, dtype)))
    entries = zeros((1 if shared else count, *[width] * structure.axes))
    offsets = zeros((count, width))
    return Stats(
        origin=Origin(zeros(width), zeros(width)),
        count_parts=zeros((2, count)),
        mean_weight=zeros(count),
        offsets=offsets,
        covariance=structure.of(entries, width),
        rounding=no_rounding(offsets),
        kind=covariance,
        shared=shared,
    )


def forget(stats: Stats, retention: Data) -> Stats:
    """The statistics with the weight of every row so far multiplied by `retention`, in 0..1.

    Means and covariances stay as they are until new rows arrive. Unless `retention` is 0, a class
    never fades to nothing: its weight stops at about 1e-19 in float32.

    Example:
        >>> forget(summarize([[0.0], [2.0], [7.0]], [0, 0, 1]), 0.5).counts.tolist()
        [1.0, 0.5]
    """
    check_stats(stats, "forget")
    share = SHARE.check(retention, "retention")
    if isinstance(share, np.ndarray) and share > 0:
        share = np.maximum(share, np.finfo(stats.offsets.dtype).tiny)  # Only 0 forgets everything.
    return _forget(stats, share)


@jit
def _forget(stats: Stats, retention: Array) -> Stats:
    retention = retention.astype(stats.offsets.dtype)
    # A count that underflowed would delete its class, even under a prior that the user sets.
    least = float(np.finfo(retention.dtype).tiny) ** 0.5
    floors = jnp.minimum(1, divide(least, jax.lax.stop_gradient(stats.counts)))
    factors = jnp.where(retention == 0, 0, jnp.maximum(retention, floors))
    return replace(
        stats,
        count_parts=stats.count_parts * factors[None],
        mean_weight=stats.mean_weight * factors,
        offsets=jnp.where(retention == 0, 0, stats.offsets),
    )


def update(
    stats: Stats,
    x: Data,
    y: Data,
    *,
    weights: Data | None = None,
    retention: Data | None = None,
    axis_name: Hashable | None = None,
) -> Stats:
    """The statistics with one more batch, after the earlier ones are discounted by `retention`.

    A batch that is t calls old has weight retention^t, so the memory is about 1/(1 − retention)
    batches. By default nothing is forgotten. The other arguments are those of `summarize`.

    Example:
        >>> stats = update(empty(1, 1), [[0.0]], [0])
        >>> update(stats, [[3.0]], [0], retention=0.5).means.tolist()
        [[2.0]]
    """
    check_stats(stats, "update")
    batch = _summarize_like(stats, x, y, weights, axis_name)
    return merge(stats if retention is None else forget(stats, retention), batch)


def _summarize_like(
    stats: Stats, x: Data, y: Data, weights: Data | None, axis_name: Hashable | None
) -> Stats:
    return summarize(
        stats.origin.in_order(x),
        y,
        num_classes=len(stats.offsets),
        covariance=stats.kind,
        shared=stats.shared,
        weights=weights,
        axis_name=axis_name,
    )


def remove(
    stats: Stats,
    x: Data,
    y: Data,
    *,
    weights: Data | None = None,
    axis_name: Hashable | None = None,
) -> Stats:
    """The statistics without these rows, which were added with these labels and weights.

    It is `subtract` of their statistics. So it raises, or gives NaN under a transformation, if the
    rest cannot be had accurately. A class that loses all its rows is exactly empty. The arguments
    are those of `summarize`.

    Example:
        >>> stats = remove(summarize([[0.0], [2.0], [7.0]], [0, 0, 1]), [[2.0], [7.0]], [0, 1])
        >>> stats.counts.tolist(), stats.means[0].tolist()
        ([1.0, 0.0], [0.0])
    """
    check_stats(stats, "remove")
    return subtract(stats, _summarize_like(stats, x, y, weights, axis_name))


def remove_class(stats: Stats, k: ArrayLike) -> Stats:
    """The statistics with no rows in class k. The others keep their numbers, and every digit.

    The class gets probability 0 until it has rows again. Shared statistics are refused.

    Example:
        >>> remove_class(summarize([[0.0], [2.0], [7.0]], [0, 0, 1]), 0).counts.tolist()
        [0.0, 1.0]
    """
    check_stats(stats, "remove_class")
    if stats.shared:
        raise ValueError(
            "remove_class cannot take one class's scatter out of shared statistics, which hold "
            "only the pooled one. Pass the class's rows to remove, or its statistics to subtract."
        )
    return _remove_class(stats, check_class_number(k, len(stats.offsets), "k"))


@jit
def _remove_class(stats: Stats, k: Array) -> Stats:
    kept = jnp.arange(len(stats.offsets), dtype=np.int32) != k
    factors = nan_if(kept.all(), kept.astype(stats.offsets.dtype))
    return replace(
        stats,
        count_parts=stats.count_parts * factors[None],
        mean_weight=stats.mean_weight * factors,
        offsets=stats.offsets * factors[:, None],
        covariance=stats.covariance.scaled(factors),
        rounding=stats.rounding * factors[None, :, None],
    )


def grow(stats: Stats, num_classes: int, *, positions: Data | None = None) -> Stats:
    """The statistics with room for more classes, which have no rows yet.

    The old classes keep their numbers, or take the distinct ones in `positions`. A new class count
    is a new shape, and compiles afresh. To avoid that, start with spare classes: they get
    probability 0 until they have rows.

    Example:
        >>> grow(summarize([[0.0], [2.0], [7.0]], [0, 0, 1]), 4).counts.tolist()
        [2.0, 1.0, 0.0, 0.0]
    """
    check_stats(stats, "grow")
    old = len(stats.offsets)
    count = check_count(num_classes, "num_classes", least=old)
    places: AnyArray = np.arange(old) if positions is None else np.array(positions)
    if not (
        places.shape == (old,)
        and places.dtype.kind in "iu"
        and len(np.intersect1d(places, np.arange(count))) == old
    ):
        raise ValueError(
            f"positions must be {old} distinct class numbers in 0..{count - 1}, not {positions!r}."
        )
    return _grow(stats, places, count)


@jit_with(2)
def _grow(stats: Stats, positions: Array, num_classes: int) -> Stats:
    def spread(values: Array) -> Array:
        return jnp.zeros((num_classes, *values.shape[1:]), values.dtype).at[positions].set(values)

    return replace(
        stats,
        count_parts=spread(stats.count_parts.T).T,
        mean_weight=spread(stats.mean_weight),
        offsets=spread(stats.offsets),
        covariance=stats.covariance if stats.shared else jax.tree.map(spread, stats.covariance),
        rounding=jax.vmap(spread)(stats.rounding),
    )
