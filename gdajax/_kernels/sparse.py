"""Sums over the rows of a SciPy CSR array, on the host in float64, at the cost of its entries.

The zeros that are not stored enter as a total less the stored cells' part of it. Where a column is
nearly full, that difference would cancel, so it is taken in `exact_parts`.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

type Matrix = Any
"""A `scipy.sparse.csr_array` without duplicates."""
type Floats = NDArray[np.float64]
type Term = Callable[[Floats, NDArray[Any]], Floats]
"""From the values `(m,)` of some cells, and their column numbers, to results `(m, K)`."""

# The numbers that one step holds in each of its working arrays.
BLOCK = 2**18
# A column whose term at zero is larger than this would cost digits if it were multiplied out.
LARGEST_EXPANDED = 100.0


def with_values(x: Matrix, values: NDArray[Any]) -> Matrix:
    """A matrix with other values in the same cells."""
    return type(x)((values, x.indices, x.indptr), shape=x.shape)


def _blocks(x: Matrix, most: int, rows: NDArray[Any] | None = None) -> Iterator[tuple[slice, Any]]:
    """Runs of all the rows, or of these, with about `most` entries: their places, and a copy."""
    ends = x.indptr[1:] if rows is None else np.cumsum(x.indptr[rows + 1] - x.indptr[rows])
    cuts = np.searchsorted(ends, np.arange(most, ends[-1], most))
    for start, stop in itertools.pairwise(np.unique([0, *cuts, len(ends)])):
        at = slice(start, stop)
        block = x[at if rows is None else rows[at]]
        yield at, with_values(block, block.data.astype(np.float64, copy=False))


def exact_parts(values: Floats) -> list[Floats]:
    """Arrays that add up to `values`, each so coarse that no sum along its first axis rounds."""
    parts: list[Floats] = []
    while not parts or (np.abs(values) > 0).any():
        _, exponent = np.frexp(np.abs(values).sum(0))
        grid = np.ldexp(1.0, np.maximum(exponent - 52, -1074))
        parts.append(np.trunc(values / grid) * grid)
        values = values - parts[-1]
    return parts


class Columns(NamedTuple):
    """Some weighted rows of a matrix, with the mean `pivot + shift` of each column."""

    x: Matrix
    rows: NDArray[Any]
    weights: Floats
    unstored: Floats
    """`(d,)`: the weight of the rows that have no entry in each column."""
    pivot: Floats
    """One of the rows, so that a constant column gives exact zeros."""
    shift: Floats

    @classmethod
    def of(cls, x: Matrix, rows: NDArray[Any], weights: Floats) -> "Columns":
        """For one or more row numbers, and their positive weights."""
        weights, width = weights / weights.max(), x.shape[1]
        pivot = x[rows[[weights.argmax()]]].toarray()[0].astype(np.float64)
        parts = np.stack(exact_parts(weights), 1)
        unstored, moved = np.tile(parts.sum(0), (width, 1)), np.zeros(width)
        for at, block in _blocks(x, max(BLOCK, width), rows):
            unstored -= with_values(block, np.ones(block.nnz)).T @ parts[at]
            moved += with_values(block, block.data - pivot[block.indices]).T @ weights[at]
        unstored = unstored.sum(1)
        return cls(x, rows, weights, unstored, pivot, (moved - unstored * pivot) / weights.sum())

    def moment(self, function: Callable[[Floats, Any], Floats]) -> Floats:
        """Each column's mean of `function(cells less their means, their columns)`."""
        means = self.pivot + self.shift
        zeros = function(np.where(self.unstored > 0, -means, 0), slice(None))
        total: Floats = self.unstored * zeros
        for at, block in _blocks(self.x, max(BLOCK, len(means)), self.rows):
            at_columns = block.indices.astype(np.intp)
            gaps = (block.data - self.pivot[at_columns]) - self.shift[at_columns]
            terms = function(gaps, at_columns)
            total += with_values(block, terms).T @ self.weights[at]
        total /= self.weights.sum()
        return total

    def variances(self) -> Floats:
        """With the total weight as divisor."""
        return self.moment(lambda residuals, _: residuals * residuals)

    def residuals(self) -> tuple[Matrix, Floats]:
        """A matrix and a row `(d,)` whose difference is the rows less their mean.

        Only a full column can have a mean that dwarfs its spread, and there it is taken off now.
        """
        full, own = self.unstored == 0, self.x[self.rows]
        values = own.data - np.where(full, self.pivot, 0)[own.indices]
        return with_values(own, values), np.where(full, 0, self.pivot) + self.shift


def sum_terms(x: Matrix, columns: NDArray[Any], term: Term) -> Floats:
    """Each row's sum `(n, K)` of a term for each of its cells in these columns, zeros included."""
    parts = exact_parts(term(np.zeros(len(columns)), columns))
    totals, count = [part.sum(0) for part in parts], parts[0].shape[1]
    sums = np.zeros((x.shape[0], count))
    if not len(columns):
        return sums
    for at, block in _blocks(
        x if len(columns) == x.shape[1] else x[:, columns], BLOCK // count + 1
    ):
        ones, shape = np.ones(block.nnz), (block.shape[0], block.nnz)
        by_row = type(block)((ones, np.arange(block.nnz), block.indptr), shape=shape)
        sums[at] = by_row @ term(block.data, columns[block.indices])
        stored = with_values(block, ones)
        sums[at] += sum(total - stored @ part for total, part in zip(totals, parts, strict=True))
    return sums


def _polynomial(x: Matrix, term: Term, constants: Floats, *coefficients: Floats) -> Floats:
    """`sum_terms` over all columns, for a term with these coefficients `(d, K)` of x, x², ..."""
    direct = np.abs(constants).max(1) > LARGEST_EXPANDED
    sums = sum_terms(x, np.flatnonzero(direct), term)
    sums += constants.sum(0, where=~direct[:, None])
    factors = [np.ascontiguousarray(np.where(direct[:, None], 0, own)) for own in coefficients]
    for at, block in _blocks(x, BLOCK):
        for power, factor in enumerate(factors, 1):
            sums[at] += with_values(block, block.data**power) @ factor
    return sums


def sparse_products(x: Matrix, origin: Floats, centre: Floats, slopes: Floats) -> Floats:
    """((x − origin) − centre) @ slopes, for slopes `(d, K)`."""

    def term(values: Floats, columns: NDArray[Any]) -> Floats:
        gaps: Floats = (values - origin[columns]) - centre[columns]
        products: Floats = gaps[:, None] * slopes.take(columns, 0)
        return products

    constants: Floats = -(origin + centre)[:, None] * slopes
    return _polynomial(x, term, constants, slopes)


def standardised_squares(origin: Floats, means: Floats, inverse_sds: Floats) -> Term:
    """The term (((x − origin) − μ_k)·s_k)², for means and inverse sds `(d, K)`."""

    def term(values: Floats, columns: NDArray[Any]) -> Floats:
        gaps: Floats = (values - origin[columns])[:, None] - means.take(columns, 0)
        gaps *= inverse_sds.take(columns, 0)
        gaps *= gaps
        return gaps

    return term


def sparse_distances(x: Matrix, origin: Floats, means: Floats, inverse_sds: Floats) -> Floats:
    """Each row's sums `(n, K)` of its `standardised_squares`."""
    lengths = (origin[:, None] + means) * inverse_sds
    term = standardised_squares(origin, means, inverse_sds)
    slopes, squares = -2 * lengths * inverse_sds, np.broadcast_to(inverse_sds**2, means.shape)
    distances = _polynomial(x, term, lengths**2, slopes, squares)
    return np.maximum(distances, 0, out=distances)
