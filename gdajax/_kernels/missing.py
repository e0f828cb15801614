"""The conditional distribution of each row's missing cells, at a cost set by how many there are."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gdajax._kernels.arithmetic import (
    computed_once,
    diagonals,
    einsum,
    entry,
    inverse_sqrt,
    matmul,
    short_sum,
)
from gdajax._kernels.cholesky import inverse_cholesky
from gdajax._kernels.control import any_in_batch

# Each tier of rows is a program to compile, so their bounds are this factor apart,
TIER_RATIO = 8
# and a step of fewer multiplications than this has only one.
WORTH_TIERS = 2**24


def tier_bounds(num_rows: int, width: int, histogram: Any | None) -> tuple[int, ...]:
    """Rising values of `most` for `condition`. Each row takes the first that covers its cells.

    `histogram` counts the rows that miss 0, 1, ... cells, if that is known. The bounds are powers
    of two or the width, so that data sets share a program.
    """

    def covering(cells: int) -> int:
        return min(width, 1 << max(int(cells) - 1, 0).bit_length())

    most, usual = width, 1
    if histogram is not None:
        totals = np.cumsum(histogram)
        most, usual = (covering((totals >= part * totals[-1]).argmax()) for part in (1, 0.95))
    if num_rows * most * width**2 < WORTH_TIERS or 4 * usual > most:
        return (most,)
    bounds = [most]
    while bounds[0] >= TIER_RATIO * (1 if histogram is None else 4 * usual):
        bounds.insert(0, covering(bounds[0] // TIER_RATIO))
    return (*bounds,) if histogram is None else (usual, *bounds)


def tier_of(counts: Array, bounds: tuple[int, ...]) -> Array:
    """The tier of each row `(B, n)` that misses this many cells."""
    return (counts[..., None] > np.array(bounds[:-1])[None, None]).sum(-1)


class Conditional(NamedTuple):
    means: Array
    """`(C, d, n)`: the expected residuals in the missing cells, and 0 in the others."""
    roots: Array
    """`(C, n, q, d)`: R with RᵀR the conditional covariance, which is 0 outside those cells."""
    log_det: Array
    """`(C, n)`: its log-determinant over those cells."""


def condition(precision: Array, residuals: Array, missing: Array, most: int) -> Conditional:
    """For precisions P `(#C, d, d)`: the mean −P_mm⁻¹·P_mo·r_o and the covariance P_mm⁻¹.

    `residuals` `(C, d, n)` is 0 where `missing` `(d, n)`, which it is in at most `most` cells of
    a row. Only that many columns are factorised.
    """
    ranks, slots = jnp.cumsum(missing, 0, dtype=jnp.int32).T, jnp.arange(1, most + 1)
    picks = (missing.T[:, None] & (ranks[:, None] == slots[None, :, None])).astype(residuals.dtype)
    unused = jnp.eye(most, dtype=picks.dtype)[None] * (1 - picks.sum(-1, keepdims=True))
    rows = einsum("nqi,cij->cnqj", picks, precision)
    whitening, _ = inverse_cholesky(matmul(rows, picks.mT[None]) + unused[None])
    roots = matmul(whitening, picks[None])
    pulls = (roots * matmul(precision, residuals).mT[:, :, None]).sum(-1, keepdims=True)
    log_det = 2 * jnp.log(diagonals(whitening)).sum(-1)
    return Conditional(-(roots * pulls).sum(2).mT, roots, log_det)


class Split(NamedTuple):
    """Whitened residuals as the sum of what the observed cells fix, and a draw of the rest."""

    fixed: Array
    """`(C, M, d, n)`. Its squared length is the distance of the observed cells alone."""
    drawn: Array
    """`(#C, #M, d, n)`."""
    log_det: Array
    """`(#C, #M, n)`: that of the missing cells' conditional covariance."""


def split_residuals(whitening: Array, gaps: Array, missing: Array, noise: Array) -> Split:
    """For `gaps` W(x − μ) of rows with any values in their `missing` cells `(d, n)`.

    Those cells move a gap within the span of their columns of W. Gram-Schmidt takes that span out,
    and forms no precision matrix, which would lose half the digits of close columns. `noise` is
    standard normal: `(d, n)` for diagonal W, and else `(q, n)`, where no row misses more than q.
    """
    if whitening.ndim == 3:
        lacks = missing[None, None]
        logs = -2 * jnp.log(jnp.where(lacks, whitening[..., None], 1))
        drawn = jnp.where(missing, noise, 0)[None, None]
        return Split(jnp.where(lacks, 0, gaps), drawn, logs.sum(2))
    ranks, slots = jnp.cumsum(missing, 0, dtype=jnp.int32), jnp.arange(len(noise))[:, None]
    places = (ranks[None] <= slots[..., None]).sum(1)
    columns = jnp.take(whitening, places, 3, mode="fill", fill_value=0)

    def dot(a: Array, b: Array) -> Array:
        # Fused with what follows, a reduction takes ten times as long on a CPU.
        sums: Array = lax.optimization_barrier(short_sum(a * b, 2))
        return computed_once(sums)[:, :, None]

    def take_out(state: tuple[Array, Array, Split]) -> tuple[Array, Array, Split]:
        slot, columns, (fixed, drawn, log_det) = state
        column = computed_once(entry(columns, slot, 3))
        square = dot(column, column)[:, :, 0]
        unit = computed_once(column * inverse_sqrt(square)[:, :, None])
        columns -= unit[:, :, :, None] * dot(unit[:, :, :, None], columns)
        fixed -= unit * dot(unit, fixed)
        drawn += unit * entry(noise, slot)[None, None, None]
        log_det -= jnp.log(jnp.where(square > 0, square, 1))
        return slot + 1, columns, Split(fixed, drawn, log_det)

    nothing = jnp.zeros_like(columns[:, :, :, 0])
    start = jnp.int32(0), columns, Split(gaps, nothing, nothing[:, :, 0])
    return lax.while_loop(lambda state: any_in_batch(ranks[-1] > state[0]), take_out, start)[2]
