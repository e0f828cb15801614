"""The leading principal axes of sparse classes, by Lanczos' method on products with the rows."""

from typing import Any

import numpy as np

from gdajax._base.rows import Rows
from gdajax._kernels.sparse import Floats


def leading_residuals(rows: Rows, shared: bool, rank: int) -> Floats:
    """Rows `(G, rank, d)` whose outer products sum to the leading part of each covariance.

    That part is found with the columns standardised by their pooled variances. The divisor is the
    total weight. Bad cells give zeros, since the statistics report those.
    """
    width, roots = rows.x.shape[1], []
    result = np.zeros((1 if shared else rows.num_classes, rank, width))
    classes, scatter = list(rows.sparse_classes()), np.zeros(width)
    total = sum(weights.sum() for _, weights, _ in classes)
    with np.errstate(all="ignore"):
        for _, weights, columns in classes:
            scatter += weights.sum() / total * columns.variances()
    if not np.isfinite(scatter).all() or not scatter.any():
        return result
    sds = np.sqrt(scatter)
    for k, weights, columns in classes:
        roots.append((weights / (total if shared else weights.sum()), *columns.residuals()))
        if not shared:
            result[k] = _leading([roots.pop()], sds, rank)
    return _leading(roots, sds, rank)[None] if shared else result


def _leading(roots: list[tuple[Floats, Any, Floats]], sds: Floats, rank: int) -> Floats:
    """For the sum of (X − c)ᵀ·diag(w)·(X − c) over the `roots` (w, X, c)."""
    from scipy.sparse.linalg import LinearOperator, eigsh

    width, scales = len(sds), np.divide(1, sds, out=np.zeros_like(sds), where=sds > 0)

    def times(vector: Floats) -> Floats:
        scaled, product = vector * scales, np.zeros(width)
        for weights, matrix, centre in roots:
            scores = weights * (matrix @ scaled - centre @ scaled)
            product += scores @ matrix - scores.sum() * centre
        return product * scales

    # The shift keeps the solver from stalling on a class of fewer rows than axes.
    start = np.random.default_rng(0).normal(size=width)
    shift = np.linalg.norm(times(start)) / np.linalg.norm(start)
    if shift == 0:
        return np.zeros((rank, width))
    operator = LinearOperator((width, width), lambda v: times(v) + shift * v, dtype=np.float64)
    values, axes = eigsh(operator, rank, which="LA", v0=start, tol=1e-12)
    leading: Floats = np.sqrt(np.maximum(values - shift, 0))[:, None] * axes.T * sds
    return leading
