"""The second pass over the rows that Ledoit and Wolf's intensity needs."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from gdajax._base.chunks import running_ahead
from gdajax._base.programs import jit_with
from gdajax._base.rows import Chunk, Rows
from gdajax._kernels.arithmetic import divide, inverse_sqrt
from gdajax._kernels.by_class import sum_by_class
from gdajax._kernels.devices import Axes, on_devices, total
from gdajax._kernels.loops import sum_rows
from gdajax._kernels.platforms import Tuning, tuned
from gdajax.covariance.moments import by_group
from gdajax.fitting.sparse import sparse_fourth_moments
from gdajax.fitting.stats import Stats
from gdajax.kinds.residuals import residuals_of


def all_fourth_moments(
    stats: Stats, rows: Rows, correlated: bool, unbiased: bool, standardize: bool
) -> Array:
    """`Moments.fourth` for these rows, whose statistics are given."""
    if rows.is_sparse and not correlated:
        scales = np.asarray(_scales(stats, unbiased, standardize), np.float64)
        return jnp.asarray(sparse_fourth_moments(rows, scales, stats.shared), rows.dtype)
    options = correlated, unbiased, standardize
    parts = (fourth_moments(stats, chunk, *options) for chunk in rows.chunks())
    return functools.reduce(jnp.add, running_ahead(parts))


@jit_with(1, 2)
def _scales(stats: Stats, unbiased: bool, standardize: bool) -> Array:
    return inverse_sqrt(stats.moments(unbiased=unbiased).unit(standardize))


@jit_with(2, 3, 4)
def fourth_moments(
    stats: Stats, chunk: Chunk, correlated: bool, unbiased: bool, standardize: bool
) -> Array:
    """These rows' part of `Moments.fourth`, for each covariance."""
    scales = _scales(stats, unbiased, standardize)
    num_classes, cost = chunk.num_classes, len(scales) * chunk.y.size // len(chunk.y)

    def part(tuning: Tuning, fixed: Any, rows: Any, fresh: Array) -> Array:
        origin, offsets, scales, own_origin = fixed
        x, labels, weights = rows
        residuals = residuals_of(origin.rebase(x, own_origin), labels, weights, offsets)
        squares = (residuals.values * scales[None]) ** 2
        norms = squares.sum(-1) ** 2 if correlated else (squares**2).sum(-1)
        counted = jnp.repeat(fresh, len(norms) // len(fresh))
        terms = jnp.where(counted, residuals.weights * norms, 0)[:, None]
        return sum_by_class(tuning, (terms,), residuals.labels, num_classes)[0][:, 0]

    def kernel(tuning: Tuning, fixed: Any, rows: Any) -> Array:
        return sum_rows(functools.partial(part, tuning), fixed, rows, tuning.chunk // cost)

    def local(fixed: Any, rows: Any, axes: Axes) -> Array:
        return total(tuned(kernel, fixed, rows), axes)

    fixed, rows = (stats.origin, stats.offsets, scales, chunk.origin), chunk.memberships()[:2]
    sums = on_devices(local, fixed, (chunk.x, *rows), reduces=True)
    return divide(by_group(sums, stats.shared), by_group(stats.counts, stats.shared))
