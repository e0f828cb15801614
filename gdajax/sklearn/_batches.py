"""Rows in a few standard sizes, so that a new fold or batch size seldom compiles."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from numpy.typing import NDArray

from gdajax._base.checks import first_index
from gdajax._base.chunks import chunk_length, map_to_host
from gdajax._base.rows import Rows
from gdajax._kernels.loops import power_of_two
from gdajax.fitting.stats import least_chunk_bytes
from gdajax.kinds import KindLike

# Up to this many cells, the work costs less than the call, and all inputs share one size.
FREE_CELLS = 2**12
FEWEST_ROWS, MOST_FREE_ROWS = 16, 512
# Up to this many cells, sizes double. Beyond, padding adds at most a quarter.
COARSE_CELLS = 2**20


def bucket(num_rows: int, width: int) -> int:
    """The standard size that holds this many rows."""
    least = power_of_two(min(FREE_CELLS // width, MOST_FREE_ROWS), FEWEST_ROWS)
    size = max(least, 1 << (num_rows - 1).bit_length())
    step = size // 8 if size * width > COARSE_CELLS else size
    return -(-num_rows // step) * step


def _filled(x: NDArray[Any], size: int) -> NDArray[Any]:
    """The rows, and after them copies of the last."""
    if len(x) == size:
        return x
    filled = np.empty((size, *x.shape[1:]), x.dtype)
    filled[: len(x)], filled[len(x) :] = x, x[-1]
    return filled


class Batch(NamedTuple):
    """Training rows with class numbers for labels."""

    x: NDArray[Any]
    y: NDArray[np.int32]
    weights: NDArray[np.float64] | None
    classes: NDArray[Any]

    def check_values(self) -> None:
        """Raise a ValueError that names the first row that counts and is not finite."""
        live = True if self.weights is None else self.weights != 0
        if at := first_index(~np.isfinite(self.x).all(1) & live):
            raise ValueError(
                f"Row {at[0]} of X contains NaN or infinity. Only GaussianClassifier.fit takes NaN "
                "cells; otherwise impute them, or give the row a sample_weight of 0."
            )

    def take(self, rows: NDArray[np.intp]) -> "Batch":
        """Some of the rows, in that order."""
        weights = None if self.weights is None else self.weights[rows]
        return Batch(self.x[rows], self.y[rows], weights, self.classes)

    def rows(self) -> Rows:
        return Rows.of(self.x, self.y, self.weights, len(self.classes))

    def for_summary(self, kind: KindLike, shared: bool) -> "Batch":
        """`padded`, unless `summarize` will cut the rows into chunks of one size, uncopied."""
        rows = self.rows()
        streamed = rows.chunk_size(least_chunk_bytes(rows, kind, shared)) < len(self.x)
        return self if streamed else self.padded()

    def padded(self) -> "Batch":
        """In a standard size, with rows of weight 0."""
        count, size = len(self.x), bucket(*self.x.shape)
        weights = np.zeros(size)
        weights[:count] = 1 if self.weights is None else self.weights
        spare = np.arange(size - count, dtype=np.int32) % len(self.classes)
        return Batch(_filled(self.x, size), np.concatenate([self.y, spare]), weights, self.classes)


def map_batches(function: Callable[[NDArray[Any]], Array], x: NDArray[Any]) -> NDArray[Any]:
    """A function of each row, called on standard sizes, as a new host array."""
    size = power_of_two(chunk_length(x.shape[1] * x.itemsize), FEWEST_ROWS)
    return map_to_host(lambda rows: function(_filled(rows, bucket(*rows.shape))), x, size)
