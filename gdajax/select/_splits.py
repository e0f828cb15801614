"""The user's own folds, as labels or as a splitter's pairs of row numbers."""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from gdajax._base.arrays import AnyArray, Data, on_host
from gdajax._base.checks import check_count, first_index
from gdajax._base.groups import Groups, number_groups
from gdajax._base.programs import is_traced


def own_folds(
    folds: Data, num_folds: int | None, num_rows: int, groups: Groups | None, weights: Any
) -> tuple[AnyArray, int]:
    """Each row's fold in 0..k−1, and k. Traced folds that prove bad are all −1."""
    if hasattr(folds, "get_n_splits"):
        raise TypeError("folds is a splitter. Pass its splits: folds=splitter.split(x, y, groups).")
    folds = list(folds) if isinstance(folds, Iterator) else folds
    labels = _from_pairs(folds, num_rows) if _lists_pairs(folds) else folds
    _, numbers, found = number_groups(labels, num_rows, "folds", weights)
    if num_folds is None and found is None:
        raise ValueError("num_folds is needed when the folds are traced, as under jit or vmap.")
    if found is not None and found < 2:
        raise ValueError("folds puts every row in one fold, which leaves none to fit to.")
    count = check_count(found if num_folds is None else num_folds, "num_folds", least=2)
    if found not in (None, count):
        raise ValueError(f"folds has {found} distinct labels, but num_folds is {count}.")
    live = np.ones(num_rows, bool) if weights is None else weights != 0
    if found is None or (groups is not None and is_traced(groups.numbers, live)):
        bad = jnp.max(numbers) != count - 1
        if groups is not None:
            bad |= _strays(jnp, numbers, groups.numbers, live).any()
        return jnp.where(bad, -1, numbers), count
    if groups is not None and (at := first_index(_strays(np, numbers, groups.numbers, live))):
        raise ValueError(
            f"The group {groups.labels[at[0]]} lies in more than one of the folds, so it would be "
            "both fitted and tested. Keep each group in one fold, or leave out groups."
        )
    return numbers, count


def _strays(xp: Any, folds: AnyArray, groups: AnyArray, live: AnyArray) -> Any:
    """The rows that count, and are not in the last fold that holds such a row of their group."""
    last, marks = xp.zeros(len(folds), np.int32), xp.where(xp.asarray(live), folds, np.int32(0))
    if isinstance(last, Array):
        last = last.at[groups].max(marks)
    else:
        np.maximum.at(last, groups, marks)
    return xp.asarray(live) & (last[groups] != folds)


def _lists_pairs(folds: Data) -> bool:
    if not isinstance(folds, list | tuple) or not folds:
        return False
    first = folds[0]
    return isinstance(first, list | tuple) and len(first) == 2 and np.ndim(first[0]) == 1


def _from_pairs(pairs: Any, num_rows: int) -> NDArray[np.int32]:
    """Fold labels that stand for exactly these (train, test) pairs."""
    labels, tests = np.zeros(num_rows, np.int32), np.zeros(num_rows, int)
    for fold, pair in enumerate(pairs):
        train, test = (_times_listed(part, num_rows, fold) for part in pair)
        if at := first_index(train + test != 1):
            raise ValueError(
                f"Split {fold} of folds must fit to all the rows that it does not test, but row "
                f"{at[0]} is {train[at]} times in its train part and {test[at]} in its test part."
            )
        labels[test > 0] = fold
        tests += test
    if at := first_index(tests != 1):
        raise ValueError(
            f"The splits in folds must test each row once, but test row {at[0]} {tests[at]} times. "
            "For repeated k-fold, make a call for each repetition."
        )
    return labels


def _times_listed(part: Data, num_rows: int, fold: int) -> NDArray[Any]:
    if isinstance(part, Array) and not on_host(part):
        raise TypeError("(train, test) pairs cannot be traced. Pass a fold label for each row.")
    rows = np.asarray(part)
    if rows.dtype == bool and rows.shape == (num_rows,):
        return rows.astype(int)
    if rows.ndim != 1 or rows.dtype.kind not in "iu" or ((rows < 0) | (rows >= num_rows)).any():
        raise ValueError(f"Split {fold} of folds must hold row numbers in 0..{num_rows - 1}.")
    return np.bincount(rows.astype(np.intp), minlength=num_rows)
