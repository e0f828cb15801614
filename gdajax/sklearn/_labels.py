"""Labels of any type as class numbers, and priors that are given by label."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.preprocessing import LabelEncoder
from sklearn.utils import check_consistent_length, column_or_1d

from gdajax._base.frames import by_class
from gdajax._base.groups import is_missing

# Integer labels that span fewer values than this are counted, which is far quicker than sorting.
COUNTED_SPAN = 2**16


def as_labels(y: Any) -> Any:
    """`y` for scikit-learn's validation, which would make floats of nullable integers and bools."""
    if not hasattr(y, "__array__") and not isinstance(y, list):
        return y
    labels = np.asarray(y)
    # NumPy turns a NaN in a list of strings into the string "nan".
    given = np.asarray(y, object) if isinstance(y, list) and labels.dtype.kind == "U" else labels
    if (
        np.ma.isMaskedArray(y)
        and np.ma.is_masked(y)
        or (given.dtype.kind in "OmM" and any(map(is_missing, set(given.ravel().tolist()))))
    ):
        raise ValueError(
            "y has missing labels, such as None, NaN or masked ones. Leave those rows out."
        )
    return labels


def matches(found: NDArray[Any], truth: NDArray[Any]) -> NDArray[np.bool_]:
    """Which labels are equal, as Python objects. scikit-learn's metrics take few kinds of those."""
    check_consistent_length(found, truth := column_or_1d(truth))
    if truth.dtype.kind == "f" and np.isnan(truth).any():
        raise ValueError("y has missing labels: it contains NaN. Leave those rows out.")
    if isinstance(found[0], str) != isinstance(truth[0], str):
        raise ValueError(f"y mixes strings and numbers: it has {truth[:5]} for {found[:5]}.")
    return np.array([one == other for one, other in zip(found, truth, strict=True)], bool)


def encode(y: NDArray[Any]) -> tuple[NDArray[Any], NDArray[np.int32]]:
    """The sorted distinct labels, and each row's position among them."""
    if y.dtype.kind in "iu" and int(y.max()) - int(least := y.min()) < COUNTED_SPAN:
        # Narrow signed labels could overflow in the subtraction.
        shifted = (
            y if least == 0 else np.subtract(y, least, dtype=f"{y.dtype.kind}8").view(np.int64)
        )
        seen = np.bincount(shifted.astype(np.intp, copy=False)) > 0
        classes = np.flatnonzero(seen).astype(y.dtype) + least
        if seen.all():
            return classes, shifted.astype(np.int32, copy=False)
        return classes, (np.cumsum(seen, dtype=np.int32) - 1)[shifted]
    encoder = LabelEncoder()
    codes = encoder.fit_transform(y)
    for label in encoder.classes_:
        if isinstance(label, float | np.floating) and not float(label).is_integer():
            raise ValueError(
                f"Unknown label type: y is continuous, with values such as {label}. If these name "
                "classes, make them strings."
            )
    return encoder.classes_, codes.astype(np.int32)


def positions(labels: NDArray[Any], classes: NDArray[Any]) -> NDArray[np.int32]:
    """Where each label is among the classes."""
    index = {label: k for k, label in enumerate(classes.tolist())}
    if unknown := [label for label in labels.tolist() if label not in index]:
        raise ValueError(f"y has the labels {unknown[:5]}, which are not among classes={classes}.")
    return np.array([index[label] for label in labels.tolist()], np.int32)


def union(old: NDArray[Any], new: NDArray[Any]) -> NDArray[Any]:
    """The sorted labels of both. NumPy's own union would turn mixed numbers and text into text."""
    if set(new.tolist()) <= set(old.tolist()):
        return old
    if isinstance(old[0], str) != isinstance(new[0], str):
        raise ValueError(f"y mixes strings and numbers: it has {new[:5]} after {old[:5]}.")
    return np.union1d(old, new)


def by_label(option: Any, classes: NDArray[Any], name: str, *, growing: bool = False) -> Any:
    """A mapping from labels as a list in the order of the classes; any other value as it is.

    A label that y lacks is passed over, since a fold may miss a rare class. But 0..K−1 may stand
    for any K labels, so they must match the mapping, unless later batches may bring the rest.
    """
    labels = classes.tolist()
    if hasattr(option, "items") and classes.dtype.kind == "i":
        keys = list(dict(option.items()))
        numbered = labels == list(range(len(labels)))
        if numbered and set(keys) != set(labels) and not (growing and set(keys) > set(labels)):
            missing = [label for label in labels if label not in keys]
            fault = f"has no entry for the labels {missing[:5]}" if missing else f"names {keys[:9]}"
            raise ValueError(
                f"{name} {fault}, and y holds 0..{len(labels) - 1}. cross_val_predict, Bagging, "
                "Voting and others renumber the labels like that, so a mapping cannot be matched "
                "to them. Pass an array, in the order of the sorted labels."
            )
    return by_class(option, labels, name)


def prior_by_class(
    class_prior: Any, classes: NDArray[Any], *, growing: bool
) -> NDArray[np.float64] | None:
    """A value of `class_prior=` as weights in the order of the classes."""
    if class_prior is None:
        return None
    if isinstance(class_prior, str):
        if class_prior != "uniform":
            raise ValueError(
                "class_prior must be None, 'uniform', a mapping from labels to probabilities or an "
                f"array in the order of classes_, not {class_prior!r}."
            )
        return np.ones(len(classes))
    return np.asarray(by_label(class_prior, classes, "class_prior", growing=growing), np.float64)
