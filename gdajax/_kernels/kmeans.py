"""k-means within every class at once, on rows in blocks that may lie on several devices."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from gdajax._kernels.arithmetic import divide, einsum, take
from gdajax._kernels.blocks import Blocks, class_totals
from gdajax._kernels.by_class import indicators
from gdajax._kernels.devices import Axes, from_first, total, varying_like

TRIALS = 3
LLOYD_STEPS = 10


def _distances(blocks: Blocks, lengths: Array, centres: Array) -> Array:
    """Squared distances `(B, M, n)` to the centres `(K, M, d)` of each block's class."""
    own = take(centres, blocks.classes)
    products = einsum("bmd,bdn->bmn", own, blocks.x)
    return jnp.maximum(lengths[:, None] - 2 * products + (own**2).sum(-1, keepdims=True), 0)


def _gaps(points: Array, starts: Array, masses: Array) -> Array:
    """How far each point lies outside an interval; infinite if the interval is empty."""
    return jnp.where(masses > 0, jnp.maximum(starts - points, points - starts - masses), jnp.inf)


def _draw(blocks: Blocks, masses: Array, points: Array, axes: Axes) -> Array:
    """The rows `(K, T, d)` at the quantiles `(K, T)` of each class's masses `(B, n)`.

    Rows count in their original order, so a draw does not depend on how they are divided among
    devices, and a row of weight 2 is drawn as two rows would be.
    """
    num_classes, groups = len(points), blocks.classes
    if blocks.open is not None:
        groups = jnp.where(blocks.open, groups + num_classes, groups)
    sizes = masses.sum(1)
    own = class_totals(sizes, groups, 2 * num_classes)
    everywhere, before = total(own, axes), jnp.zeros_like(own)
    if axes:
        devices, index = jnp.arange(lax.axis_size(axes))[:, None], lax.axis_index(axes)
        by_device = total(jnp.where(devices == index, own[None], 0), axes)
        before = jnp.where(devices < index, by_device, 0).sum(0)
    before += jnp.pad(everywhere[:num_classes], (num_classes, 0))
    scale = jnp.tile(divide(1, everywhere.reshape(2, -1).sum(0)), 2)
    masses, sizes, own = masses * scale[groups, None], sizes * scale[groups], own * scale
    starts = jnp.cumsum(sizes) - sizes + (before * scale - (jnp.cumsum(own) - own))[groups]

    members = jnp.where(indicators(blocks.classes, num_classes), sizes[None], 0)
    gaps = _gaps(points[..., None], starts[None, None], members[:, None])
    block, gap = gaps.argmin(-1), gaps.min(-1)
    inside = masses[block]
    row_starts = starts[block][..., None] + jnp.cumsum(inside, -1) - inside
    rows = blocks.x[block, :, _gaps(points[..., None], row_starts, inside).argmin(-1)]
    return from_first((gap == lax.pmin(gap, axes))[..., None], rows, axes) if axes else rows


def _seeds(key: Array, blocks: Blocks, lengths: Array, shape: tuple[int, int], axes: Axes) -> Array:
    """Greedy k-means++ (Arthur and Vassilvitskii 2007): the best of a few draws for each centre."""
    num_classes, count = shape

    def add(nearest: Array, index: Array) -> tuple[Array, Array]:
        # Drawn in float32 and one centre at a time, so that type and count do not change a draw.
        points = jax.random.uniform(
            jax.random.fold_in(key, index), (num_classes, TRIALS), jnp.float32
        )
        first = index == 0
        points = jnp.where(first, points[:, :1], points).astype(lengths.dtype)
        trials = _draw(blocks, blocks.weights * nearest, points, axes)
        distances = _distances(blocks, lengths, trials)
        distances = jnp.where(first, distances, jnp.minimum(distances, nearest[:, None]))
        costs = (distances * blocks.weights[:, None]).sum(-1)
        best = total(class_totals(costs, blocks.classes, num_classes), axes).argmin(-1)
        nearest = jnp.take_along_axis(distances, best[blocks.classes, None, None], 1)[:, 0]
        return nearest, jnp.take_along_axis(trials, best[:, None, None], 1)[:, 0]

    start = varying_like(jnp.ones_like(lengths), (blocks, key))
    return lax.scan(add, start, jnp.arange(count))[1].swapaxes(0, 1)


def weighted_means(blocks: Blocks, shares: Array, num_classes: int, axes: Axes) -> Array:
    """The means `(K, M, d)` of the rows with these shares `(B, M, n)`; 0 where there are none."""
    weights = shares * blocks.weights[:, None]
    parts = einsum("bmn,bdn->bmd", weights, blocks.x), weights.sum(-1, keepdims=True)
    sums, counts = total([class_totals(part, blocks.classes, num_classes) for part in parts], axes)
    return divide(sums, counts)


def kmeans(key: Array, blocks: Blocks, scales: Array, places: Array, axes: Axes) -> Array:
    """Each row's cluster within its class, as indicators `(B, M, n)`. There is no gradient.

    The columns are multiplied by `scales` `(K, d)`. `places` `(K, M)` marks the clusters in use.
    """
    scaled = blocks.x * take(scales, blocks.classes)[..., None]
    blocks = lax.stop_gradient(blocks._replace(x=scaled))
    lengths, clusters = (blocks.x**2).sum(1), jnp.arange(places.shape[1])[None, :, None]

    def assign(centres: Array) -> Array:
        distances = _distances(blocks, lengths, centres)
        nearest = jnp.where(places[blocks.classes, :, None], distances, jnp.inf).argmin(1)
        return (nearest[:, None] == clusters).astype(lengths.dtype)

    def step(_: Any, centres: Array) -> Array:
        return weighted_means(blocks, assign(centres), len(places), axes)

    seeds = _seeds(key, blocks, lengths, (len(places), places.shape[1]), axes)
    return assign(lax.fori_loop(0, LLOYD_STEPS, step, seeds))
