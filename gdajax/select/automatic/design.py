"""Which rows `best` scores, and what is left out with each. This is bookkeeping, on the host."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from gdajax._base.arrays import Data
from gdajax._base.groups import number_groups
from gdajax._base.origin import vanishing_below
from gdajax._base.rows import Rows, class_numbers
from gdajax.select._spectral import restandardises
from gdajax.select.folds import stratified_folds

MOST_FOLDS = 10
# More rows than the first number hardly change a choice. With many classes, the scores of one
# candidate are kept to the second, though the rows not to under the third.
MOST_SCORED, MOST_SCORES, FEWEST_SCORED = 2**13, 2**19, 2**10
# Equal rows are copies if under this many would be expected to agree by chance.
COINCIDENCE = 0.01

type Floats = NDArray[np.float64]
type Numbers = NDArray[np.intp]


@dataclass(frozen=True)
class Design:
    """The distinct rows that count, by class, in an order that the user's order does not affect."""

    x: Floats
    """Measured from a point near them."""
    y: Numbers
    weights: Floats
    num_classes: int
    places: Numbers
    """Where each of the user's rows is among these; −1 if its weight is 0."""
    folds: Numbers | None
    """Each row's fold, or None to leave out one row at a time."""
    scored: Numbers
    """The rows that are scored."""

    @classmethod
    def of(cls, rows: Rows, x: NDArray[Any], groups: Data | None) -> "Design":
        """The design for checked rows, whose cells are `x`, with none missing."""
        weights = np.ones(len(x)) if rows.weights is None else np.asarray(rows.weights, float)
        live, y = np.flatnonzero(weights), class_numbers(np.asarray(rows.y), rows.num_classes)
        x = x[live].astype(np.float64, copy=False)
        spans = np.ptp(x, axis=0)
        x[:, spans < vanishing_below(rows.dtype)] = 0  # `fit` takes these for constants.
        order = np.lexsort((_remoteness(x, weights[live], spans), y[live]))
        x, live = x[order], live[order]
        fresh = np.ones(len(x), bool) if groups is not None else ~_copies(x, y[live])
        places = np.full(len(y), -1)
        places[live] = np.cumsum(fresh) - 1
        totals, kept = np.bincount(places[live], weights[live]).astype(np.float64), live[fresh]
        x, labels = x[fresh], y[kept].astype(np.intp)
        x -= x[0].copy()
        folds = None
        if groups is not None:
            folds = _grouped_folds(groups, y, weights, rows.num_classes)[kept]
        elif restandardises(len(x), x.shape[1], rows.num_classes):
            folds = np.arange(len(x)) % (len(x) if len(x) <= 3 * MOST_FOLDS else MOST_FOLDS)
        scored = _sample(labels, rows.num_classes)
        design = cls(x, labels, totals, rows.num_classes, places, folds, scored)
        if groups is not None and design.sizes.max() > 1 and not design.accompanied().any():
            raise ValueError("No class has rows in two groups, so no group can be left out.")
        return design

    @property
    def sizes(self) -> Numbers:
        """The number of rows in each class."""
        return np.bincount(self.y, minlength=self.num_classes)

    @property
    def scores_all(self) -> bool:
        return len(self.scored) == len(self.y)

    def accompanied(self) -> NDArray[np.bool_]:
        """The rows whose class has a row that does not leave with them."""
        cells = None if self.folds is None else self.folds * self.num_classes + self.y
        return self.sizes[self.y] > (1 if cells is None else np.bincount(cells)[cells])

    def for_user(self, values: NDArray[Any], deleted: Any = 0) -> NDArray[Any]:
        """Values of these rows, as those of the user's."""
        spread: NDArray[Any] = values[self.places]
        spread[self.places < 0] = deleted
        return spread


def _remoteness(x: Floats, weights: Floats, spans: Floats) -> Floats:
    """Each row's squared distance from the mean, whatever the columns' units and order."""
    shares = weights / weights.sum()
    squares = x - x.min(0)
    squares /= np.where(spans > 0, spans, 1)
    squares -= shares @ squares
    squares **= 2
    variances = shares @ squares
    squares /= np.where(variances > 0, variances, 1)
    distances: Floats = squares.sum(1)
    return distances


def _copies(x: Floats, y: NDArray[Any]) -> NDArray[np.bool_]:
    """The rows that repeat the one before, as after resampling. A copy would vouch for its row.

    Rows of a few discrete values agree by chance, and those are no copies.
    """
    equal: NDArray[np.bool_] = np.r_[False, (y[1:] == y[:-1]) & (x[1:] == x[:-1]).all(1)]
    if equal.any():
        log_expected = np.log(len(x))
        for column in x.T:
            _, value, counts = np.unique(column, return_inverse=True, return_counts=True)
            log_expected = log_expected + np.log(counts[value[equal]] / len(x))
        equal[equal.copy()] = log_expected < np.log(COINCIDENCE)
    return equal


def _grouped_folds(groups: Data, y: NDArray[Any], weights: Floats, num_classes: int) -> Numbers:
    numbers = np.asarray(number_groups(groups, len(y), weights=weights).numbers)
    found = np.unique(numbers[weights != 0])
    if len(found) < 2:
        raise ValueError("groups must name at least 2 groups, so that one can be left out.")
    if len(found) <= MOST_FOLDS:
        return np.asarray(np.searchsorted(found, numbers))
    options: Any = {"weights": weights, "groups": numbers, "num_classes": num_classes}
    return np.asarray(stratified_folds(jax.random.key(0), y, num_folds=MOST_FOLDS, **options), int)


def _sample(y: Numbers, num_classes: int) -> Numbers:
    """All the rows or, of very many, evenly spaced ones of each class. Rare classes get more."""
    most = min(MOST_SCORED, max(MOST_SCORES // num_classes, FEWEST_SCORED))
    if len(y) <= most:
        return np.arange(len(y))
    sizes = np.bincount(y, minlength=num_classes)
    quotas = most * (0.75 * sizes / len(y) + 0.25 / num_classes)
    counts = np.minimum(np.maximum(quotas.astype(int), 1), sizes)
    classes = zip(np.cumsum(sizes) - sizes, sizes, counts, strict=True)
    return np.concatenate([at + (np.arange(m) * n + n // 2) // max(m, 1) for at, n, m in classes])
