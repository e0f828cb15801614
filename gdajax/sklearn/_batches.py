"""Rows in a few standard sizes, so that a new fold or batch size seldom compiles."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gdajax._base.checks import first_index
from gdajax._base.chunks import chunk_length, map_to_host
from gdajax._base.padding import FEWEST_ROWS, lengthened, padded_weights, standard_size
from gdajax._base.rows import Rows
from gdajax._base.sparse import dense, flagged_rows, not_finite
from gdajax._kernels.loops import power_of_two
from gdajax.fitting.stats import least_chunk_bytes
from gdajax.kinds import KindLike


def _standard(x: NDArray[Any]) -> NDArray[Any]:
    size = standard_size(*x.shape)
    rows: NDArray[Any] = x if len(x) == size else lengthened(x, size)
    return rows


class Batch(NamedTuple):
    """Training rows with class numbers for labels."""

    x: NDArray[Any]
    """Or a `Sparse`, for an estimator that takes one."""
    y: NDArray[np.int32]
    weights: NDArray[np.float64] | None
    classes: NDArray[Any]

    def check_values(self) -> None:
        """Raise a ValueError that names the first row that counts and is not finite."""
        live = True if self.weights is None else self.weights != 0
        if at := first_index(flagged_rows(self.x, not_finite) & live):
            raise ValueError(
                f"Row {at[0]} of X contains NaN or infinity. The fit of GaussianClassifier and of "
                "AutoClassifier takes NaN cells in a dense X; otherwise impute them, or give the "
                "row a sample_weight of 0."
            )

    def take(self, rows: NDArray[np.intp]) -> "Batch":
        """Some of the rows, in that order."""
        weights = None if self.weights is None else self.weights[rows]
        return Batch(self.x[rows], self.y[rows], weights, self.classes)

    def rows(self) -> Rows:
        return Rows.of(self.x, self.y, self.weights, len(self.classes), sparse=True)

    def for_summary(self, kind: KindLike, shared: bool) -> "Batch":
        """`padded`, unless `summarize` will cut the rows into chunks of one size, uncopied."""
        rows = self.rows()
        streamed = rows.chunk_size(least_chunk_bytes(rows, kind, shared)) < len(self.x)
        return self if streamed or rows.is_sparse else self.padded()

    def padded(self) -> "Batch":
        """In a standard size, with rows of weight 0."""
        x, count = _standard(self.x), len(self.x)
        spare = np.arange(len(x) - count, dtype=np.int32) % len(self.classes)
        weights = padded_weights(self.weights, count, len(x))
        return Batch(x, np.concatenate([self.y, spare]), weights, self.classes)


def map_batches(function: Callable[[NDArray[Any]], Any], x: NDArray[Any]) -> NDArray[Any]:
    """A function of each row, called on dense ones of standard sizes, as a new host array."""
    size = power_of_two(chunk_length(x.shape[1] * x.dtype.itemsize), FEWEST_ROWS)
    return map_to_host(lambda rows: function(_standard(dense(rows))), x, size)
