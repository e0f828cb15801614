"""Tables: the labels of those of pandas, Polars and Arrow, and small ones as text."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from jax import Array

type Names = tuple[Hashable, ...] | None


def format_table(columns: Mapping[str, Sequence[Any] | np.ndarray[Any, Any]]) -> str:
    """Aligned lines: words to the left, numbers to the right."""
    padded = []
    for name, values in columns.items():
        cells = [f"{v:.4f}" if isinstance(v, float | np.floating) else str(v) for v in values]
        width = max(map(len, [name, *cells]))
        justify = str.ljust if all(isinstance(v, str) for v in values) else str.rjust
        padded.append([justify(cell, width) for cell in [name, *cells]])
    return "\n".join("  ".join(line).rstrip() for line in zip(*padded, strict=True))


def lists_labelled(value: Any) -> bool:
    """Whether this is a list of Series or of dataframes."""
    if not isinstance(value, list | tuple) or not value:
        return False
    return hasattr(value[0], "iloc") or hasattr(value[0], "columns")


def axis_labels(value: Any) -> tuple[Names, ...]:
    """The labels along each axis of a Series, a dataframe or a list of them; () for other data."""
    if isinstance(value, Array | np.ndarray):
        return ()
    if lists_labelled(value):
        return None, *axis_labels(value[0])
    if hasattr(value, "iloc"):
        return tuple(tuple(axis) for axis in value.axes)
    names = column_names(value)
    return () if names is None else (None, names)


def row_labels(value: Any) -> Names:
    """The index of a Series or a dataframe; else None."""
    return tuple(value.index) if hasattr(value, "iloc") else None


def column_names(value: Any) -> Names:
    """The column labels of a dataframe, of one row of it or of a list of rows; else None."""
    if isinstance(value, Array | np.ndarray):
        return None
    if lists_labelled(value):
        return column_names(value[0])
    if hasattr(value, "iloc") and value.ndim == 1:
        return tuple(value.index)
    if hasattr(value, "column_names"):  # The `columns` of an Arrow table are its data.
        return tuple(value.column_names)
    return tuple(value.columns) if hasattr(value, "columns") else None


def numbering(labels: Names) -> Names:
    """0..n−1 if the labels are these in some order, which they then stand for; else the labels."""
    if labels is None or set(labels) != set(range(len(labels))):
        return labels
    return tuple(range(len(labels)))


def by_class(option: Any, labels: Sequence[Hashable], name: str) -> Any:
    """A mapping from labels, or a pandas Series, as a list in the order of `labels`.

    Any other value passes through.
    """
    if not hasattr(option, "items"):
        return option
    given = dict(option.items())
    if missing := [label for label in labels if label not in given]:
        raise ValueError(f"{name} has no entry for the labels {missing[:5]}.")
    return [given[label] for label in labels]


def describe_column(column: int, names: Names) -> str:
    """'column 2', with its name if it has one."""
    return f"column {column}" if names is None else f"column {column} ({names[column]!r})"
