"""The diagonal moments of sparse rows, in time that follows their entries."""

from typing import NamedTuple

import numpy as np

from gdajax._base.origin import Origin
from gdajax._base.rows import Rows
from gdajax._kernels.sparse import Floats


class SparseMoments(NamedTuple):
    """The fields of `Stats`, on the host in float64."""

    origin: Origin
    counts: Floats
    mean_weight: Floats
    offsets: Floats
    variances: Floats


def _by_group(values: Floats, counts: Floats, shared: bool) -> Floats:
    """The classes' own means of something, or the mean over all rows if they share a covariance."""
    return (counts / (counts.sum() or 1) @ values)[None] if shared else values


def sparse_moments(rows: Rows, shared: bool) -> SparseMoments:
    """Counts, means and variances. Bad labels and weights raise, and bad cells give NaN."""
    (counts, mean_weight), origin = np.zeros((2, rows.num_classes)), rows.sparse_origin()
    offsets, variances = np.zeros((2, rows.num_classes, rows.x.shape[1]))
    point = origin.on_host()
    with np.errstate(all="ignore"):
        for k, weights, columns in rows.sparse_classes():
            counts[k] = weights.sum()
            mean_weight[k] = weights @ (weights / counts[k])
            offsets[k], variances[k] = (columns.pivot - point) + columns.shift, columns.variances()
        variances = _by_group(variances, counts, shared)
    return SparseMoments(origin, counts, mean_weight, offsets, variances)


def sparse_fourth_moments(rows: Rows, inverse_sds: Floats, shared: bool) -> Floats:
    """`Moments.fourth` for a kind without correlations, in units of 1/`inverse_sds`."""
    counts, fourth = np.zeros((2, rows.num_classes))
    with np.errstate(all="ignore"):
        for k, weights, columns in rows.sparse_classes():
            powers = columns.moment(lambda gaps, at: np.square(np.square(gaps * inverse_sds[at])))
            counts[k], fourth[k] = weights.sum(), powers.sum()
        return _by_group(fourth, counts, shared)
