"""SciPy's sparse matrices as rows. SciPy is not imported for this: whoever has one has done so."""

import math
import sys
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from gdajax._kernels.sparse import Matrix, with_values

# Up to this many cells, sparse rows are made dense all at once where that is the only way.
FEW_CELLS = 2**22
# Up to this many, they are made dense for a model that is itself as large as that.
MOST_CELLS = 2**26


def is_sparse(value: Any) -> bool:
    """Whether this is a `Sparse`, or one of SciPy's sparse matrices or arrays."""
    module = sys.modules.get("scipy.sparse")
    return module is not None and (isinstance(value, Sparse) or module.issparse(value))


def refuse_sparse(value: Any, name: str) -> NoReturn:
    """Raise the TypeError of a call that needs a dense array."""
    size = math.prod(value.shape) * value.dtype.itemsize
    cost = f", which takes {size / 1e9:,.1f} GB" if size >= 1e8 else ""
    message = f"{name} is sparse, and this call needs it dense. Pass {name}.toarray(){cost}."
    if name.lower() == "x":
        message += " fit, summarize, bayes.fit and the scoring functions take sparse rows."
    raise TypeError(message)


@dataclass(frozen=True, eq=False)
class Sparse:
    """Sparse rows `(..., d)`, which stand in for a host array but never become one by accident."""

    matrix: Matrix
    """The rows as `(n, d)`. It may share the user's memory, so nothing writes to it."""
    shape: tuple[int, ...]

    @classmethod
    def of(cls, value: Any, name: str) -> "Sparse":
        """From any of SciPy's formats. Duplicates add up, as they do in `toarray`."""
        if isinstance(value, Sparse):
            return value
        if value.dtype.kind not in "fiub":
            raise TypeError(f"{name} must hold real numbers, not {value.dtype}.")
        shape = tuple(map(int, value.shape))
        flat = value if len(shape) == 2 else value.tocoo().reshape(math.prod(shape[:-1]), shape[-1])
        # A new object, since SciPy caches on the old one whether it is in order, rightly or not.
        matrix = sys.modules["scipy.sparse"].csr_array(flat.tocsr())
        if not matrix.has_canonical_format:
            matrix = matrix.copy()
            matrix.sum_duplicates()
        return cls(matrix, shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        dtype: np.dtype[Any] = self.matrix.dtype
        return dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of cells, zeros included."""
        return math.prod(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> "Sparse":
        """Rows or columns of `matrix`, by slices or arrays of numbers."""
        part = self.matrix[index]
        return Sparse(part, part.shape)

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        refuse_sparse(self, "x")

    def astype(self, dtype: Any, *, copy: bool = False) -> "Sparse":
        values = self.matrix.data.astype(dtype, copy=copy)
        return Sparse(with_values(self.matrix, values), self.shape)

    def toarray(self) -> NDArray[Any]:
        cells: NDArray[Any] = self.matrix.toarray().reshape(self.shape)
        return cells

    def for_trace(self) -> NDArray[Any]:
        """The rows as one array, if that is small. A traced program holds all that it reads."""
        if self.size > FEW_CELLS:
            raise TypeError(
                f"x is sparse, and under jit, vmap or grad its {self.size:,} cells would have to "
                "be made dense. Call this outside the transformation, or pass x.toarray(). To fit "
                "inside one, summarize outside it and give the Stats to estimate."
            )
        return self.toarray()

    def cells_where(self, flags: NDArray[np.bool_]) -> tuple[NDArray[Any], NDArray[Any]]:
        """The rows and the columns of the flagged entries of `matrix.data`, in order."""
        entries = np.flatnonzero(flags)
        rows = np.searchsorted(self.matrix.indptr, entries, side="right") - 1
        return rows, self.matrix.indices[entries]

    def zeroed(self, columns: NDArray[np.bool_]) -> "Sparse":
        """With 0 in the flagged columns, whatever they held."""
        values = self.matrix.data.copy()
        values[columns[self.matrix.indices]] = 0
        return Sparse(with_values(self.matrix, values), self.shape)


def dense(rows: Any) -> Any:
    """The rows as an array, for a caller that knows them to be few. Arrays pass through."""
    return rows.toarray() if isinstance(rows, Sparse) else rows


def flagged_rows(x: Any, test: Any) -> NDArray[np.bool_]:
    """Which host rows `(n, d)` have a cell that passes a `test`, which 0 must fail."""
    if not isinstance(x, Sparse):
        return np.asarray(test(x).any(1))
    flags = np.zeros(x.matrix.shape[0], bool)
    flags[x.cells_where(test(x.matrix.data))[0]] = True
    return flags


def not_finite(values: NDArray[Any]) -> NDArray[np.bool_]:
    """A `test` for `flagged_rows`."""
    return np.asarray(~np.isfinite(values))
