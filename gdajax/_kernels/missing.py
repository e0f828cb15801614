"""The conditional distribution of each row's missing cells, at a cost set by how many there are."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from gdajax._kernels.arithmetic import diagonals, einsum, matmul
from gdajax._kernels.cholesky import inverse_cholesky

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
