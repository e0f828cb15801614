"""Squared Mahalanobis distances from rows to every class.

Each function does the work that depends on the model alone, and returns a function from a chunk
of rows `(n, d)` to `(n, K)`.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from gdajax._kernels.arithmetic import SHORT_AXIS, einsum, matmul, short_sum, take
from gdajax._kernels.control import branch
from gdajax._kernels.loops import map_each_row

Scorer = Callable[[Array], Array]

# Past this many whitened coordinates a row, the classes take turns so that a chunk can hold more.
STACKED_COORDINATES = 2048
PANEL_WIDTH = 32
MOST_PANELS = 4
# Below this many terms, expanding a square into matrix products gains nothing.
FEW_TERMS = 2**12
FEW_FEATURES, FEW_SLOPES = 8, 32


class Polynomial(NamedTuple):
    """Squared distances as x²·squares + x·slopes + constants, the fastest form there is."""

    squares: Array | None
    """`(d, K)`; None if that term is common to the classes."""
    slopes: Array
    constants: Array
    cancels: Array
    """Whether the terms are so large, beside their sum, that rounding would spoil it."""

    @property
    def term_by_term(self) -> bool:
        """Whether it is so short that one fused pass over the rows beats matrix products."""
        return len(self.slopes) <= FEW_FEATURES and self.slopes.size <= FEW_SLOPES

    def _term(self, x: Array, j: int) -> Array:
        column, slopes = x[:, j, None], self.slopes[None, j]
        return column * (
            slopes if self.squares is None else slopes + column * self.squares[None, j]
        )

    def __call__(self, x: Array) -> Array:
        if self.term_by_term:
            terms = (self._term(x, j) for j in range(x.shape[1]))
            scores: Array = lax.optimization_barrier(sum(terms, self.constants[None]))
            return scores
        return self.by_products(x)

    def by_products(self, x: Array) -> Array:
        linear = matmul(x, self.slopes) + self.constants[None]
        return linear if self.squares is None else linear + matmul(x * x, self.squares)

    def plus(self, constants: Array) -> "Polynomial":
        return self._replace(constants=self.constants + constants)

    def scaled(self, factor: float) -> "Polynomial":
        squares = None if self.squares is None else factor * self.squares
        return Polynomial(squares, factor * self.slopes, factor * self.constants, self.cancels)


def _cancels(sizes: Array, width: int) -> Array:
    limit = 4096 if jnp.finfo(sizes.dtype).bits == 32 else 1e6
    return (sizes > max(limit, 4 * width)).any()


def diagonal_polynomial(inverse_sds: Array, means: Array) -> Polynomial:
    """Σ_j ((x_j − μ_kj)·s_kj)², expanded, for inverse standard deviations s `(K, d)`."""
    standardised = means * inverse_sds
    lengths = (standardised**2).sum(-1)
    slopes = -2 * standardised * inverse_sds
    return Polynomial((inverse_sds**2).T, slopes.T, lengths, _cancels(lengths, means.shape[1]))


def linear_polynomial(solve: Callable[[Array], Array], means: Array, centre: Array) -> Polynomial:
    """Distances from `centre + means` under one covariance, less a term common to the classes.

    `solve` applies Σ⁻¹ to rows, and `means` should be near zero.
    """
    slopes = solve(means)
    lengths, shifts = (slopes * means).sum(-1), 2 * slopes * centre
    sizes = lengths + 4 * jnp.abs(shifts).sum(-1)
    return Polynomial(
        None, -2 * slopes.T, lengths + shifts.sum(-1), _cancels(sizes, means.shape[1])
    )


def about_their_centre(means: Array) -> tuple[Array, Array]:
    """The means less their plain average, and that average `(1, d)`."""
    centre = lax.stop_gradient(means.mean(0, keepdims=True))
    return means - centre, centre


def _in_turns(num_classes: int, width: int) -> bool:
    return num_classes * width > STACKED_COORDINATES and width >= 32


def triangular_cost(num_classes: int, width: int) -> int:
    """The array elements that `triangular_distances` holds for each row."""
    return width + num_classes if _in_turns(num_classes, width) else num_classes * width


def triangular_distances(whitening: Array, means: Array) -> Scorer:
    """‖W_k(x − μ_k)‖² for lower-triangular W `(K, d, d)`."""
    num_classes, width = means.shape
    # Panels of rows of W skip the zeros above the diagonal.
    count = min(MOST_PANELS, max(1, width // PANEL_WIDTH))
    edges = [width * i // count for i in range(count + 1)]
    panels = [
        whitening[:, start:stop, :stop] for start, stop in zip(edges, edges[1:], strict=False)
    ]
    centres = [short_sum(panel * means[:, None, : panel.shape[2]], 2) for panel in panels]

    def stacked(x: Array) -> Array:
        if width <= SHORT_AXIS < len(x):
            # With few features, only the axis of the rows is long enough to vectorise.
            whitened = einsum("md,nd->mn", whitening.reshape(-1, width), x).reshape(
                *means.shape, -1
            )
            squares = [(whitened[:, j] - centres[0][:, j, None]) ** 2 for j in range(width)]
            return functools.reduce(jnp.add, squares).T
        total = jnp.zeros((), x.dtype)
        for panel, centre in zip(panels, centres, strict=True):
            columns = panel.shape[2]
            whitened = einsum("nd,md->nm", x[:, :columns], panel.reshape(-1, columns))
            total += ((whitened.reshape(len(x), *centre.shape) - centre[None]) ** 2).sum(-1)
        return total

    def in_turns(x: Array) -> Array:
        if len(x) * num_classes * width <= 2**20:
            return stacked(x)
        parts = [x[:, :stop] for stop in edges[1:]]

        def one_class(own: tuple[list[Array], list[Array]]) -> Array:
            total = jnp.zeros((), x.dtype)
            for part, panel, centre in zip(parts, *own, strict=True):
                total += ((einsum("nd,md->nm", part, panel) - centre[None]) ** 2).sum(-1)
            return total

        distances: Array = lax.map(one_class, (panels, centres))
        return distances.T

    return in_turns if _in_turns(num_classes, width) else stacked


def diagonal_distances(inverse_sds: Array, means: Array) -> Scorer:
    """Σ_j ((x_j − μ_kj)·s_kj)² for inverse standard deviations s `(K, d)`."""
    centred, centre = about_their_centre(means)
    expanded = diagonal_polynomial(inverse_sds, centred)

    def direct(x: Array) -> Array:
        def one_row(row: Array) -> Array:
            return (((row[None] - means) * inverse_sds) ** 2).sum(-1)

        return map_each_row(one_row, x, means.size)

    def distances(x: Array) -> Array:
        if len(x) * means.size <= FEW_TERMS:
            return direct(x)
        return branch(
            expanded.cancels, lambda: direct(x), lambda: jnp.maximum(expanded(x - centre), 0)
        )

    return distances


def linear_distances(solve: Callable[[Array], Array], means: Array) -> Scorer:
    """Distances under one covariance, less a term common to the classes; `solve` applies Σ⁻¹."""
    centred, centre = about_their_centre(means)
    linear = linear_polynomial(solve, centred, jnp.zeros_like(centre))
    slopes = linear.slopes.T

    def from_nearest(x: Array) -> Array:
        # Differences from the nearest class keep its neighbours exact, however far the others are.
        def one_row(row: tuple[Array, Array]) -> Array:
            point, nearest = row
            mean, slope = take(means, nearest)[None], take(slopes, nearest)[None]
            return ((slopes - slope) * ((point[None] - mean) - (means - mean) / 2)).sum(-1)

        return map_each_row(one_row, (x, linear(x - centre).argmin(-1)), means.size)

    return lambda x: branch(linear.cancels, lambda: from_nearest(x), lambda: linear(x - centre))
