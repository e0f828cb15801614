"""Labels that say which rows belong together, such as subjects, runs or folds, as numbers."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from gdajax._base.arrays import AnyArray, Data, on_host
from gdajax._base.checks import first_index
from gdajax._base.programs import is_traced


class Groups(NamedTuple):
    """Rows in groups."""

    labels: AnyArray
    """`(n,)`, as they were given."""
    numbers: AnyArray
    """`(n,)` in 0..G−1, in the order of the sorted labels. On the host unless they are traced."""
    num_groups: int | None
    """G; None if the labels are traced."""


def number_groups(
    groups: Data, num_rows: int, name: str = "groups", weights: AnyArray | None = None
) -> Groups:
    """Number the distinct labels: of any type on the host, and integers under a trace.

    A missing label is an error, except in a row of weight 0, which then joins group 0.

    Example:
        >>> found = number_groups(["b", "a", "b"], 3)
        >>> found.numbers.tolist(), found.num_groups
        ([1, 0, 1], 2)
    """
    labels = jnp.asarray(groups) if is_traced(groups) else _host_labels(groups)
    if labels.shape != (num_rows,):
        raise ValueError(
            f"{name} must hold one label for each row, in the shape ({num_rows},), not "
            f"{labels.shape}."
        )
    if isinstance(labels, Array):
        if labels.dtype.kind not in "iub":
            raise TypeError(f"Under jit or vmap, {name} must be integers, not {labels.dtype}.")
        ranks = jnp.unique(labels, return_inverse=True, size=num_rows)[1]
        return Groups(labels, ranks.astype(np.int32), None)
    missing = _missing(labels) | (np.ma.isMaskedArray(groups) and np.ma.getmaskarray(groups))
    live = np.asarray(weights) != 0 if weights is not None and on_host(weights) else True
    if at := first_index(missing & live):
        raise ValueError(f"{name} has no label for row {at[0]}. Give it one, or leave the row out.")
    numbers = np.zeros(num_rows, np.int32)
    numbers[~missing] = _ranks(labels[~missing], name)
    return Groups(labels, numbers, int(numbers.max(initial=0)) + 1)


def _host_labels(groups: Data) -> NDArray[Any]:
    if not isinstance(groups, list | tuple):
        return np.array(groups)
    if groups and all(isinstance(label, tuple) for label in groups):
        return np.fromiter(groups, object)
    # Left to itself, NumPy makes text of a NaN among strings, and rounds huge integers to floats.
    labels = np.array(groups)
    return labels if labels.dtype.kind in "iub" else np.array(groups, object)


def _missing(labels: NDArray[Any]) -> NDArray[np.bool_]:
    if labels.dtype == object:
        return np.fromiter(map(is_missing, labels), bool, len(labels))
    unequal: NDArray[np.bool_] = labels != labels
    return unequal


def is_missing(label: Any) -> bool:
    """Whether a label is None, NaN, or pandas' NA or NaT."""
    try:
        return label is None or bool(label != label)
    except TypeError:  # pandas.NA is neither equal nor unequal to itself.
        return True


def _ranks(labels: NDArray[Any], name: str) -> Any:
    if labels.dtype != object:
        return np.unique(labels, return_inverse=True)[1]
    # Sorting only the distinct objects is many times quicker than sorting them all.
    try:
        ranks = {label: rank for rank, label in enumerate(sorted(set(labels)))}
    except TypeError as error:
        raise TypeError(
            f"{name} must hold labels of one type that can be sorted: {error}."
        ) from None
    return [ranks[label] for label in labels]
