"""Training rows: their checks, and their passage to the device in chunks."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NoReturn, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from gdajax._base import padding
from gdajax._base.arrays import (
    AnyArray,
    Data,
    aligned,
    as_array,
    borrow,
    borrow_rows,
    float_type,
    on_host,
)
from gdajax._base.checks import check_count, check_representable, first_index
from gdajax._base.chunks import chunk_length, hand_over, spans
from gdajax._base.frames import Names, column_names, describe_column, numbering
from gdajax._base.origin import Origin, loses_digits
from gdajax._base.programs import is_eager, is_traced
from gdajax._base.pytree import pytree, static
from gdajax._base.sparse import MOST_CELLS, Sparse, dense, not_finite
from gdajax._kernels.devices import Axes, on_devices
from gdajax._kernels.sparse import Columns, Floats

NO_ROWS = "There are no rows: x is empty, or every weight is 0."
_ANY_LABELS = "Labels must be whole numbers 0..K−1; gdajax.sklearn.GaussianClassifier takes any."

# More classes than this, with under two rows each on average, are taken for row IDs.
MOST_SPARSE_CLASSES = 64
# A device finds the largest of more labels than this long before it could send them to the host.
LONG_LABELS = 2**20
# Work that passes over the rows often is padded as if each were this many times as long.
PASSES = 8


class NeedsDouble(ValueError):
    """Host rows have lost too much in being rounded to float32."""


def class_numbers(y: Any, num_classes: int) -> Any:
    """The labels as int32, with −1 for any that is not a class number."""
    xp: Any = np if isinstance(y, np.ndarray) else jnp
    with np.errstate(invalid="ignore"):
        labels = y.astype(np.int32)
    valid = (labels.astype(y.dtype) == y) & (labels >= 0) & (labels < num_classes)
    return xp.where(valid, labels, np.int32(-1))


def _row_weights(y: AnyArray, weights: AnyArray | None) -> AnyArray | None:
    """How much each row counts, or None if all count alike."""
    if y.ndim == 1:
        return weights
    counted: AnyArray = (y != 0).any(1)
    if weights is None:
        return counted
    with np.errstate(invalid="ignore"):
        return counted * weights


@pytree
class Chunk:
    """Training rows on their way into a jitted function."""

    x: Array
    y: Array
    weights: Array | None
    origin: Origin | None
    """If set, `x` is already measured from it."""
    span: tuple[Any, Any] | None
    """Where the rows that count start and stop. The others are repeats or fillers."""
    num_classes: int = static()
    names: Names = static()

    @property
    def rows(self) -> tuple[Array, Array, Array | None]:
        """The arrays that have an entry for each row."""
        return self.x, self.y, self.weights

    @property
    def is_masked(self) -> bool:
        """Whether each row counts either once or not at all."""
        return self.weights is None or self.weights.dtype == bool

    def with_rows(self, rows: tuple[Array, Array, Array | None]) -> "Chunk":
        """The same chunk with other `rows`."""
        return replace(self, x=rows[0], y=rows[1], weights=rows[2])

    def on_devices[T](
        self,
        function: Callable[[Any, "Chunk", Axes], T],
        fixed: Any,
        axis_name: Hashable | None = None,
        *,
        reduces: bool = True,
    ) -> T:
        """`function(fixed, chunk, axes)` for each device's rows, as in `devices.on_devices`."""

        def local(both: Any, rows: Any, axes: Axes) -> T:
            return function(both[0], replace(self.with_rows(rows), origin=both[1]), axes)

        return on_devices(local, (fixed, self.origin), self.rows, axis_name, reduces=reduces)

    def features(self, origin: Origin) -> Array:
        """The rows as offsets from `origin`."""
        return origin.rebase(self.x, self.origin)

    def labels_and_weights(self) -> tuple[Array, Array]:
        """`memberships` of rows that have labels, with weights of 1 if none were given."""
        labels, weights, _ = self.memberships()
        assert labels is not None
        return labels, jnp.ones(len(labels), float_type(self.x)) if weights is None else weights

    def memberships(self) -> tuple[Array | None, Array | None, Array]:
        """Labels that are safe to index with, weights, and whether a value among them was bad.

        For responsibilities, the labels are None and the weights are `(n, K)`.
        """
        dtype, weights = float_type(self.x), self.weights
        if self.span is not None:
            places = jnp.arange(len(self.x), dtype=jnp.int32)
            fresh = (places >= self.span[0]) & (places < self.span[1])
            weights = fresh if weights is None else jnp.where(fresh, weights, 0)
        bad = jnp.asarray(False)
        if weights is not None:
            weights = weights.astype(dtype)
            bad = ~((weights >= 0) & jnp.isfinite(weights)).all()
        if self.y.ndim == 1:
            labels = class_numbers(self.y, self.num_classes)
            wrong = labels < 0 if weights is None else (labels < 0) & (weights != 0)
            return jnp.maximum(labels, 0), weights, bad | wrong.any()
        shares = self.y.astype(dtype)
        if weights is not None:
            counted = (weights[:, None] != 0) | jnp.isfinite(shares)
            shares = weights[:, None] * jnp.where(counted, shares, 0)
        return None, shares, bad | ~((shares >= 0) & jnp.isfinite(shares)).all()


@dataclass(frozen=True)
class Rows:
    """Training data of the right shapes, with `x` still in the user's memory.

    Give `x` to JAX as a `Chunk`, or through `hand_over`. For a caller that has asked for that,
    `x` may be a `Sparse`, whose chunks are dense.
    """

    x: AnyArray
    y: AnyArray
    weights: AnyArray | None
    num_classes: int
    names: Names
    may_retry: bool = False
    """Whether the fit will be done again in float64 if it raises `NeedsDouble`."""
    fillers: int = 0
    """The number of last rows that `padded` has added."""
    real: AnyArray | None = None
    """The mask of the other rows, if these are padded."""

    @classmethod
    def of(
        cls,
        x: Data,
        y: Data,
        weights: Data | None,
        num_classes: int | None,
        *,
        sparse: bool = False,
    ) -> Self:
        """Check the shapes, and find the class count if it is not given.

        A sparse `x` is refused, unless the caller says by `sparse` that it can take one.
        """
        names, x = column_names(x), borrow_rows(x) if sparse else borrow(x, "x")
        y = _labels_or_shares(y)
        if isinstance(x, Sparse) and not is_eager():
            x = x.for_trace()
        if x.ndim != 2 or x.shape[1] == 0:
            raise ValueError(
                f"x must have shape (n, d) with d ≥ 1, not {x.shape}. Pass x[:, None] for one "
                "feature, and use jax.vmap for many data sets."
            )
        if y.ndim not in (1, 2) or len(y) != len(x):
            raise ValueError(
                f"y must be labels ({len(x)},) or responsibilities ({len(x)}, K), to go with x of "
                f"shape {x.shape}, not {y.shape}."
            )
        if weights is not None:
            weights = as_array(weights, "weights")
            if weights.shape != (len(x),):
                raise ValueError(f"weights must have shape ({len(x)},), not {weights.shape}.")
        if num_classes is not None:
            num_classes = check_count(num_classes, "num_classes")
        if y.ndim == 2:
            if y.shape[1] == 1 and num_classes != 1:
                raise ValueError(f"y has shape {y.shape}; pass labels as a flat array, y.ravel().")
            if num_classes not in (None, y.shape[1]):
                raise ValueError(
                    f"y has responsibilities for {y.shape[1]}, not {num_classes}, classes."
                )
            num_classes = y.shape[1]
        elif num_classes is None:
            num_classes = _infer_num_classes(y, weights)
        if len(x) == 0:
            # One deleted row stands for none.
            x, y = (np.zeros((1, *array.shape[1:]), array.dtype) for array in (x, y))
            weights = np.zeros(1, np.float32)
        y, weights = _within_range(y, weights, num_classes, float_type(x))
        y, weights = padding.for_padding(y, x, weights), padding.for_padding(weights, x, y)
        return cls(x, y, weights, num_classes, names)

    @property
    def dtype(self) -> np.dtype[Any]:
        return float_type(self.x)

    @property
    def is_sparse(self) -> bool:
        return isinstance(self.x, Sparse)

    def sparse_classes(self) -> Iterator[tuple[int, Floats, Columns]]:
        """For each class that has sparse rows: its number, their weights and their columns."""
        assert isinstance(self.x, Sparse)
        live, y = self._live_rows(), np.asarray(self.y)
        weights = np.ones(len(y)) if self.weights is None else np.asarray(self.weights, np.float64)
        counted = np.flatnonzero(live)
        if y.ndim == 1:
            labels = y[counted].astype(np.intp)
            ends = np.cumsum(np.bincount(labels, minlength=self.num_classes))
            members = np.split(counted[np.argsort(labels, kind="stable")], ends[:-1])
        for k in range(self.num_classes):
            rows = members[k] if y.ndim == 1 else counted[weights[counted] * y[counted, k] > 0]
            own = weights[rows] if y.ndim == 1 else weights[rows] * y[rows, k]
            if len(rows):
                with np.errstate(all="ignore"):
                    columns = Columns.of(self.x.matrix, rows, own)
                yield k, own, columns

    def sparse_origin(self) -> Origin:
        """The origin that the same rows would get if they were dense."""
        weights = None if self.weights is None else np.asarray(self.weights)
        return Origin.near(self.x, _row_weights(np.asarray(self.y), weights), self.names)

    def check_not_empty(self) -> None:
        """`check_values`, and raise if every weight is 0."""
        self.check_values()
        if self.weights is not None and on_host(self.weights) and not np.any(self.weights):
            raise ValueError(NO_ROWS)

    def labelled(self) -> Self:
        """The same rows, for a caller that cannot take responsibilities."""
        if self.y.ndim != 1:
            raise ValueError(f"This call takes labels y (n,), not responsibilities {self.y.shape}.")
        return self

    @property
    def count(self) -> int:
        """The number of real rows."""
        return len(self.x) - self.fillers

    def padded(self) -> Self:
        """The rows in a standard count where that can be had, for work that passes over them often.

        Wide rows stay as they are, since their count chooses the method and shapes the result.
        """
        (count, width), arrays = self.x.shape, (self.x, self.y, self.weights)
        if self.real is not None or width > count or self.is_sparse:
            return self
        if self.weights is None and (offer := padding.offered(self.x, self.y)):
            x, y, real = offer
            weights = real
        elif self.x.size <= padding.COPIED_CELLS and padding.may_pad(*arrays):
            size = padding.standard_size(count, PASSES * width)
            x, y = (padding.lengthened(array, size) for array in arrays[:2])
            weights, real = (padding.padded_weights(w, count, size) for w in (self.weights, None))
        else:
            return self
        return replace(self, x=x, y=y, weights=weights, fillers=len(x) - count, real=real)

    def whole(self) -> Chunk:
        """All the rows as one chunk."""
        if self.is_sparse and self.x.size > MOST_CELLS:
            raise ValueError(
                f"x is sparse, and this model would hold its {len(self.x):,} × {self.x.shape[1]:,} "
                f"cells dense, in {self.x.size * self.dtype.itemsize / 1e9:,.1f} GB. Use "
                "covariance='diagonal' or a low-rank kind, or pass x.toarray() if there is room."
            )
        return self._chunk(slice(None))

    def standard_chunk(self) -> Chunk:
        """`whole`, in a standard count where that can be had, for one pass of sums."""
        if self.is_sparse:
            return replace(self, x=dense(self.x)).standard_chunk()
        if self.weights is None and (offer := padding.offered(self.x, self.y)):
            return self.whole().with_rows(offer)
        if not padding.may_pad(self.x, self.y, self.weights):
            return self.whole()
        weights = None if self.weights is None else np.asarray(self.weights)
        rows = replace(self, x=np.asarray(self.x), y=np.asarray(self.y), weights=weights)
        return rows._chunk(slice(None), 0, padding.standard_size(*self.x.shape))

    def chunk_size(self, least_bytes: int = 0) -> int:
        """The number of rows in each of `chunks`."""
        total, size = len(self.x), chunk_length(self.x.shape[1] * self.dtype.itemsize, least_bytes)
        whole = total <= 2 * size or isinstance(self.x, Array) or is_traced(self.y, self.weights)
        return total if whole else size

    def chunks(self, least_bytes: int = 0) -> Iterator[Chunk]:
        """The rows in chunks of one shape. Only a large host array makes more than one."""
        total, size = len(self.x), self.chunk_size(least_bytes)
        if size == total:
            yield self.standard_chunk()
            return
        # The host slices for free, and a device would compile for each position.
        weights = None if self.weights is None else np.asarray(self.weights)
        rows = Rows(self.x, np.asarray(self.y), weights, self.num_classes, self.names)
        yield from (rows._chunk(part, repeats) for part, repeats in spans(total, size))

    def _chunk(self, part: slice, repeats: int = 0, size: int | None = None) -> Chunk:
        arrays: Any = self.x, self.y, self.weights
        if part != slice(None):
            arrays = [None if array is None else array[part] for array in arrays]
        x, y, weights = arrays
        x = dense(x)
        origin = None
        if loses_digits(x, self.dtype):
            origin = Origin.near(x, _row_weights(y, weights), self.names)
        if isinstance(y, np.ndarray) and y.ndim == 1 and y.dtype.itemsize > 4:
            y = class_numbers(y, self.num_classes)  # JAX's own cast would wrap large labels.
        span = (repeats, len(x)) if repeats or size else None
        if size is None:
            x = hand_over(x) if origin is None else origin.centre(x)
        else:
            weights = None if weights is None else padding.lengthened(weights, size)
            x, y = padding.lengthened(x, size, origin=origin), padding.lengthened(y, size)
        return Chunk(x, y, weights, origin, span, self.num_classes, self.names)

    def check_values(self, *, allow_nan: bool = False) -> None:
        """Raise a ValueError that names the first bad weight, label or cell, if it can be read."""
        if not all(on_host(a) for a in (self.x, self.y, self.weights) if a is not None):
            return
        live = self._live_rows()
        if found := _first_bad_cell(self.x, live, allow_nan):
            value, row, column = found
            raise ValueError(
                f"x has {value} in row {row}, {describe_column(column, self.names)}. Give the row "
                "weight 0 to leave it out; fit_incomplete takes NaN cells."
            )

    def _live_rows(self) -> NDArray[np.bool_]:
        """Which rows count. Raise for the first bad weight or label."""
        y = np.asarray(self.y)
        weights = np.ones(len(y)) if self.weights is None else np.asarray(self.weights)
        largest = np.finfo(self.dtype).max
        if at := first_index(~((weights >= 0) & (weights <= largest))):
            raise ValueError(
                f"weights must be finite and not negative; row {at[0]} has {weights[at]}."
            )
        live: NDArray[np.bool_] = weights != 0
        if y.ndim == 2:
            if at := first_index(~((y >= 0) & np.isfinite(y)) & live[:, None]):
                raise ValueError(
                    f"Responsibilities must be finite and not negative; row {at[0]} has {y[at]} "
                    f"for class {at[1]}."
                )
            live &= (y != 0).any(1)
        elif at := first_index((class_numbers(y, self.num_classes) < 0) & live):
            _refuse_label(y, at[0], f", which is not in 0..{self.num_classes - 1}")
        return live


def _first_bad_cell(x: Any, live: NDArray[Any], allow_nan: bool) -> tuple[Any, int, int] | None:
    """The value, row and column of the first cell that is not finite, in a row that counts."""
    is_bad: Any = np.isinf if allow_nan else not_finite
    if isinstance(x, Sparse):
        rows, columns = x.cells_where(wrong := is_bad(x.matrix.data))
        at = first_index(live[rows])
        return (x.matrix.data[wrong][at], int(rows[at]), int(columns[at])) if at else None
    x, step = np.asarray(x), max(1, 2**22 // x.shape[1])
    for start in range(0, len(x), step):
        cells = x[start : start + step].astype(np.float64)
        if at := first_index(is_bad(cells) & live[start : start + step, None]):
            return cells[at], start + at[0], at[1]
    return None


def _labels_or_shares(y: Data) -> AnyArray:
    if getattr(y, "ndim", None) == 2 and (classes := numbering(column_names(y))):
        return aligned(y, "y", classes)
    return as_array(y, "y", _ANY_LABELS)


def _within_range(
    y: AnyArray, weights: AnyArray | None, num_classes: int, dtype: np.dtype[Any]
) -> tuple[AnyArray, AnyArray | None]:
    """Host weights and responsibilities, such that no class is lost in the working type.

    The weights of a class that are too faint to square beside the heaviest are all raised by one
    factor. It keeps its mean and covariance, and its share of anything pooled stays negligible.
    """
    given = [array for array in (y if y.ndim == 2 else None, weights) if array is not None]
    if not any(isinstance(a, np.ndarray) and a.dtype.kind == "f" for a in given):
        return y, weights
    if not all(on_host(array) for array in given):
        return y, weights
    cells, limits = np.asarray(given[0]), np.finfo(dtype)
    if len(given) == 2:
        with np.errstate(all="ignore"):
            scales = np.asarray(weights, np.float64)[:, None]
            cells = np.where(scales == 0, 0, cells * scales)
    largest, faintest = float(cells.max()), 64 * float(limits.tiny) ** 0.5
    if not 0 < largest < np.inf:
        return y, weights
    if largest * len(cells) > float(limits.max):
        check_representable([largest, cells.sum(dtype=np.float64)], "The total weight", dtype)
    floor = largest * faintest
    if y.ndim == 2:
        heaviest = cells.max(0).astype(np.float64)
    elif not ((cells > 0) & (cells < np.float64(max(floor, float(limits.tiny))))).any():
        return y, weights
    elif on_host(y):
        # The last entry takes the rows of no class.
        labels, heaviest = class_numbers(np.asarray(y), num_classes), np.zeros(num_classes + 1)
        np.maximum.at(heaviest, labels, cells)
    else:
        check_representable(cells, "A weight", dtype)
        return y, weights
    faint = (heaviest > 0) & (heaviest < floor)
    check_representable(np.where(faint, floor, heaviest), "A class's weight", dtype)
    if not faint.any():
        return y, weights
    old, new = np.where(faint, heaviest, 1), np.where(faint, floor, 1)
    if y.ndim == 1:
        return y, cells / old[labels] * new[labels]
    # Bad values stay where `check_values` looks for them.
    bad = weights is not None and np.any(np.asarray(weights) < 0)
    return (y, weights) if bad else (cells / old * new, None)


def _refuse_label(y: Any, row: int, fault: str = "") -> NoReturn:
    raise ValueError(f"Row {row} has the label {y[row]}{fault}. {_ANY_LABELS}")


def _infer_num_classes(y: AnyArray, weights: AnyArray | None) -> int:
    if is_traced(y):
        raise ValueError(
            "num_classes is needed when the labels are traced, as under jit or vmap. Pass it as "
            "a Python integer, for example with functools.partial(fit, num_classes=3)."
        )
    if not on_host(y):
        return int(y.max()) + 1
    labels = y if isinstance(y, Array) and len(y) > LONG_LABELS else np.asarray(y)
    if weights is not None and on_host(weights):
        labels = np.where(np.asarray(weights) != 0, labels, 0)
    if len(labels) == 0:
        raise ValueError("There are no rows to tell the number of classes from.")
    if labels.dtype.kind == "f" and (at := first_index(~np.isfinite(np.asarray(labels)))):
        _refuse_label(labels, at[0])
    count = max(int(labels.max()), 0) + 1
    if count > MOST_SPARSE_CLASSES and 2 * count > len(labels):
        raise ValueError(
            f"Row {labels.argmax()} has the label {labels.max()}, which implies {count} classes "
            f"for {len(labels)} rows. {_ANY_LABELS} If there are that many, pass num_classes."
        )
    return count
