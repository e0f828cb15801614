"""Squared distances ‖W_k(x − μ_k)‖² from rows `(n, d)` to every class, for lower-triangular W."""

import functools

import jax.numpy as jnp
from jax import Array, lax

from gdajax._kernels.arithmetic import SHORT_AXIS, computed_once, einsum, short_sum
from gdajax._kernels.control import with_derivative
from gdajax._kernels.distances import Scorer
from gdajax._kernels.loops import map_stacked
from gdajax._kernels.platforms import CPU, Tuning, tuned
from gdajax._kernels.split import product_with, splitting_pays

# Past this many whitened coordinates a row, the classes take turns so that a chunk can hold more.
STACKED_COORDINATES = 2048
TILE_COORDINATES = 2**15
PANEL_WIDTH, TILE_PANEL_WIDTH = 32, 64
MOST_PANELS = 4
# With fewer rows, or whitened coordinates a row, splitting costs more than it saves.
SPLIT_ROWS, SPLIT_COORDINATES = 1024, 512
# With more features, the truncation in a split product could pass 1e-6 of a distance.
SPLIT_WIDTH = 256
# The bfloat16 units run at speed only on rows of whole multiples of 16 bytes.
SPLIT_ALIGNMENT = 8

Panels = list[tuple[Array, Array]]
"""Bands of the rows of W, without the zeros to their right, `(K, m, c)`, each with its W·μ."""


def _in_turns(num_classes: int, width: int) -> bool:
    return num_classes * width > STACKED_COORDINATES and width >= 32


def triangular_cost(num_classes: int, width: int) -> int:
    """The array elements that `triangular_distances` holds for each row."""
    return width + num_classes if _in_turns(num_classes, width) else num_classes * width


def _panels(whitening: Array, means: Array, panel_width: int, unit: int = 1) -> Panels:
    width = means.shape[1]
    count = min(MOST_PANELS, max(1, width // panel_width))
    edges = [width // unit * i // count * unit for i in range(count + 1)]
    bands = [whitening[:, start:stop, :stop] for start, stop in zip(edges, edges[1:], strict=False)]
    return [(band, short_sum(band * means[:, None, : band.shape[2]], 2)) for band in bands]


def _stacked(panels: Panels, split: bool = False) -> Scorer:
    """One product a panel, for all the classes."""
    products = [product_with(band.reshape(-1, band.shape[2]), split) for band, _ in panels]

    def distances(x: Array) -> Array:
        total = jnp.zeros((), x.dtype)
        for product, (band, centres) in zip(products, panels, strict=True):
            whitened = product(x[:, : band.shape[2]]).reshape(len(x), *centres.shape)
            total += ((whitened - centres[None]) ** 2).sum(-1)
        return total

    return distances


def _along_rows(panels: Panels, x: Array) -> Array:
    """With few features, only the axis of the rows is long enough for a CPU to vectorise."""
    ((band, centres),), width = panels, x.shape[1]
    whitened = einsum("md,nd->mn", band.reshape(-1, width), x).reshape(*centres.shape, -1)
    squares = [(whitened[:, j] - centres[:, j, None]) ** 2 for j in range(width)]
    return computed_once(functools.reduce(jnp.add, squares)).T


def _class_by_class(panels: Panels, x: Array) -> Array:
    parts = [x[:, : band.shape[2]] for band, _ in panels]

    def one_class(own: Panels) -> Array:
        total = jnp.zeros((), x.dtype)
        for part, (band, centre) in zip(parts, own, strict=True):
            total += ((einsum("nd,md->nm", part, band) - centre[None]) ** 2).sum(-1)
        return total

    distances: Array = lax.map(one_class, panels)
    return distances.T


def _in_tiles(tuning: Tuning, split: bool, whitening: Array, means: Array, x: Array) -> Array:
    """An accelerator's form: large products, of many rows with many classes."""

    def some_classes(panels: Panels) -> Array:
        coordinates = len(panels[0][0]) * x.shape[1]
        return map_stacked(_stacked(panels, split), x, tuning.chunk // coordinates).T

    unit = SPLIT_ALIGNMENT if split else 1
    spare = 0, -x.shape[1] % unit
    whitening = jnp.pad(whitening, [(0, 0), spare, spare])
    means, x = (jnp.pad(array, [(0, 0), spare]) for array in (means, x))
    panels = _panels(whitening, means, TILE_PANEL_WIDTH, unit)
    return map_stacked(some_classes, panels, TILE_COORDINATES // x.shape[1]).T


def _splits(x: Array, num_classes: int) -> bool:
    num_rows, width = x.shape
    large = num_rows >= SPLIT_ROWS and num_classes * width >= SPLIT_COORDINATES
    suits = PANEL_WIDTH <= width <= SPLIT_WIDTH and x.dtype == jnp.float32
    return large and suits and splitting_pays()


def triangular_distances(whitening: Array, means: Array) -> Scorer:
    """A function from a chunk of rows to `(n, K)`, for W `(K, d, d)`."""
    num_classes, width = means.shape
    panels = _panels(whitening, means, PANEL_WIDTH)

    def kernel(tuning: Tuning, x: Array) -> Array:
        if tuning.accelerated:
            plain, split = (functools.partial(_in_tiles, tuning, flag) for flag in (False, True))
            chosen = with_derivative(split, plain) if _splits(x, num_classes) else plain
            # Fused with what follows, the sums of squares would be taken for each of its uses.
            distances: Array = lax.optimization_barrier(chosen(whitening, means, x))
            return distances
        if width <= SHORT_AXIS:
            return _along_rows(panels, x)
        return _class_by_class(panels, x) if _in_turns(num_classes, width) else _stacked(panels)(x)

    def distances(x: Array) -> Array:
        if width <= SHORT_AXIS < len(x) or len(x) * means.size > CPU.chunk:
            return tuned(kernel, x)
        return _stacked(panels)(x)

    return distances
