"""Columns whose values the float type cannot hold: too large, too small, or too far apart."""

from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from gdajax._base.arrays import on_host
from gdajax._base.checks import first_index
from gdajax._base.frames import describe_column
from gdajax._base.origin import vanishing_below
from gdajax._base.rows import NeedsDouble, Rows, class_numbers
from gdajax._base.sparse import Sparse, dense
from gdajax._kernels.cholesky import least_variance

if TYPE_CHECKING:
    from gdajax.fitting.stats import Stats

# Rounding matters where the classes' spread is under this many steps of the float type. Without a
# way to do better, a fit is refused only under the second figure.
COARSE, UNUSABLE = 1000.0, 4.0
# With fewer rows to spare, a spread may be small by chance.
LEAST_FREEDOM = 10
SAMPLED_ROWS = 64


def small_columns(stats: "Stats", scale: Array) -> tuple[Array, Array]:
    """The columns whose values differ by too little to square: those to refuse, and those to drop.

    A column is dropped if its values are as good as 0 beside others that vary, as are the dead
    units of a network. `scale` is that of the `Moments`.
    """
    sizes, limits = jnp.abs(stats.offsets).max(0), jnp.finfo(scale.dtype)
    differs = (sizes > 4 * float(limits.eps) * jnp.abs(stats.origin.high)) | (scale > 0)
    small = differs & (scale < least_variance(scale.dtype))
    vanishing = small & (sizes < vanishing_below(scale.dtype)) & (differs & ~small).any()
    return small & ~vanishing, vanishing


def _refusal(stats: "Stats", columns: Any) -> str:
    at = first_index(columns)
    subject = "x" if at is None else describe_column(at[0], stats.origin.names)
    return (
        f"The squares of {subject} leave the range of {stats.offsets.dtype}. Rescale it, or work "
        "in float64."
    )


def out_of_range(stats: "Stats") -> str:
    """The message for statistics that overflowed or underflowed, with the column at fault."""
    variances = np.asarray(stats.covariance.variances()).max(0)
    large = ~np.isfinite(variances)
    return _refusal(stats, large if large.any() else np.asarray(small_columns(stats, variances)[0]))


def _varies_within_classes(rows: Rows, column: int) -> bool:
    y, live = np.asarray(rows.y), True if rows.weights is None else np.asarray(rows.weights) != 0
    labels = class_numbers(y, rows.num_classes) if y.ndim == 1 else y.argmax(1)
    counted = np.flatnonzero((labels >= 0 if y.ndim == 1 else y.any(1)) & live)
    values, labels = dense(rows.x[:, column : column + 1])[counted, 0], labels[counted]
    examples = np.zeros(rows.num_classes, values.dtype)
    examples[labels] = values
    return bool((values != examples[labels]).any())


def check_digits(stats: "Stats", rows: Rows) -> None:
    """Raise if rounding these host rows to the working type has wiped out a column's spread."""
    if not all(on_host(array) for array in (rows.y, rows.weights) if array is not None):
        return
    offsets, entries = np.asarray(stats.offsets), np.asarray(stats.covariance.entries)
    variances = entries.diagonal(0, 1, 2) if stats.covariance.correlated else entries
    limits, sizes = np.finfo(offsets.dtype), np.abs(offsets).max(0)
    steps = np.sqrt(np.abs(variances).max(0)) / (COARSE if rows.may_retry else UNUSABLE)
    suspects = np.flatnonzero(steps <= limits.eps * sizes)
    if not len(suspects) or not np.isfinite(sizes).all():
        return

    sample, flushed = rows.x[:: max(1, len(rows.x) // SAMPLED_ROWS)], sizes == 0
    if isinstance(sample, Sparse):
        flushed &= np.bincount(sample.matrix.indices, minlength=len(sizes)) > 0
    cells = np.abs(dense(sample[:, np.flatnonzero(flushed)]).astype(np.float64))
    flushed[flushed.copy()] = (np.ptp(cells, 0) > 0) & (cells.max(0) < limits.tiny)
    if flushed.any():
        raise ValueError(_refusal(stats, flushed))
    counts, weights = np.asarray(stats.count_parts).sum(0), np.asarray(stats.mean_weight)
    freedom = (counts[counts > 0] / weights[counts > 0] - 1).sum()
    # Smaller values have lost their squares, and not their digits.
    for column in suspects[sizes[suspects] > least_variance(offsets.dtype) ** 0.5]:
        if (rows.may_retry or freedom >= LEAST_FREEDOM) and _varies_within_classes(rows, column):
            raise NeedsDouble(
                f"In {describe_column(column, rows.names)}, the classes lie so far apart that "
                f"{offsets.dtype} loses the spread within them. Use fit on all the rows at once, "
                "or work in float64."
            )
