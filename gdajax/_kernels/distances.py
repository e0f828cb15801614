"""Squared Mahalanobis distances from rows to every class.

Each function does the work that depends on the model alone, and returns a function from a chunk
of rows `(n, d)` to `(n, K)`.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from gdajax._kernels.arithmetic import matmul, take
from gdajax._kernels.control import branch
from gdajax._kernels.loops import in_aligned_parts, map_each_row, map_rows
from gdajax._kernels.platforms import CPU, Tuning, tuned

Scorer = Callable[[Array], Array]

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
        slopes = slopes if self.squares is None else slopes + column * self.squares[None, j]
        return column * slopes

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
    constants = lengths + shifts.sum(-1)
    return Polynomial(None, -2 * slopes.T, constants, _cancels(sizes, means.shape[1]))


def about_their_centre(means: Array) -> tuple[Array, Array]:
    """The means less their plain average, and that average `(1, d)`."""
    centre = lax.stop_gradient(means.mean(0, keepdims=True))
    return means - centre, centre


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


def by_polynomial(
    prepare: Callable[[Any], Scorer], fixed: Any, form: Polynomial, x: Array, cost: int
) -> Array:
    """`prepare(fixed)(form(x))` for many rows, which are used as they lie, without a copy."""

    def for_chunks(both: tuple[Polynomial, Any]) -> Scorer:
        finish = prepare(both[1])
        # Terms that are fused with the slicing of a chunk would not vectorise.
        return lambda rows: finish(both[0].by_products(rows))

    def is_modest(tuning: Tuning, width: int) -> bool:
        return len(x) * width <= 8 * tuning.chunk

    def kernel(tuning: Tuning, x: Array) -> Array:
        # One product of all the rows spares the copies that a loop over chunks makes.
        if is_modest(tuning, len(form.constants)):
            finish = prepare(fixed)
            if form.term_by_term:
                return in_aligned_parts(lambda rows: finish(form(rows)), x)
            if form.squares is None or (tuning.accelerated and is_modest(tuning, x.shape[1])):
                return in_aligned_parts(finish, form(x))
        results: Array = in_chunks((form, fixed), x)
        return results

    in_chunks = jax.jit(functools.partial(map_rows, for_chunks, cost=cost))
    return kernel(CPU, x) if is_modest(CPU, len(form.constants)) else tuned(kernel, x)
