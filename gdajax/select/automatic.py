"""One call that chooses among the kinds and the regularizers."""

import itertools
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax import Array
from numpy.typing import NDArray

from gdajax._base.arrays import AnyArray, Data
from gdajax._base.checks import check_class_prior, check_flag
from gdajax._base.frames import format_table
from gdajax._base.padding import lengthened
from gdajax._base.programs import is_traced
from gdajax._base.rows import Rows
from gdajax.fitting.diagnosis import FallbackWarning, FewRowsWarning
from gdajax.fitting.fit import fit
from gdajax.fitting.regularizers import Friedman, ShrunkenCentroids
from gdajax.models import Params
from gdajax.select._downdates import Rule, Sample
from gdajax.select._independent import centroid_thresholds, loo_independent_kinds
from gdajax.select._scores import (
    SCORES,
    Score,
    choose,
    comparable,
    measure,
    metric_of,
    rows_to_score,
    strengths,
)
from gdajax.select.grids import POOLING, Grid, loo_over_grid, points
from gdajax.select.leave_one_out import loo_log_posterior

Options = dict[str, Any]
Candidate = tuple[str, Options]
"""A name, and options for `fit`."""

# Strongly correlated features want little shrinkage, so the grid is dense near 0.
FINE_SHRINKAGE = (0.0, 0.01, 0.04, 0.1, 0.25, 0.5, 0.75, 1.0)
NUM_THRESHOLDS = 12
SHOWN = 10

_INDEPENDENT_KINDS = {
    "nearest centroid": ("spherical", True),
    "spherical QDA": ("spherical", False),
    "diagonal LDA": ("diagonal", True),
    "naive Bayes": ("diagonal", False),
}


@dataclass(frozen=True, eq=False, repr=False)
class Selection:
    """What `best` chose, and what it chose from. Printed, it shows the leading candidates."""

    name: str
    options: Options
    """`fit(x, y, **options)` fits the same kind with the same regularizer."""
    table: dict[str, NDArray[Any]]
    """Each candidate's leave-one-out scores, best first, as columns that `pandas.DataFrame` takes.

    They are NaN for a full covariance that is singular without some row.
    """

    def __repr__(self) -> str:
        rest = len(self.table["model"]) - SHOWN
        text = format_table({name: column[:SHOWN] for name, column in self.table.items()})
        return text + (f"\nand {rest} more" if rest > 0 else "")


def _options(covariance: str, shared: bool, regularizer: Any = None) -> Options:
    return {"covariance": covariance, "shared": shared, "regularizer": regularizer}


def _friedman_candidate(pooling: float, shrinkage: float) -> Candidate:
    if shrinkage == 0 and pooling in (0, 1):
        return "LDA" if pooling else "QDA", _options("full", pooling == 1)
    options = _options("full", pooling == 1, Friedman(pooling, shrinkage))
    return f"Friedman({pooling:g}, {shrinkage:g})", options


def _default_candidates(
    rows: Rows, sample: Sample, prior: AnyArray | None, unbiased: bool
) -> tuple[list[Candidate], Iterator[Array], NDArray[Any]]:
    """The candidates, their log-posteriors, and their order from the most regularised down."""
    grid: Grid = {"pooling": np.array(POOLING), "shrinkage": np.array(FINE_SHRINKAGE)}
    # Rounded thresholds make a name that gives the very same model when it is typed in.
    exact = np.asarray(centroid_thresholds(sample, unbiased, NUM_THRESHOLDS))
    thresholds = [float(f"{threshold:.3g}") for threshold in exact[::-1]]

    def rule(kind: Any, shared: bool) -> Rule:
        return Rule(prior, None, kind, shared, unbiased)

    def log_posteriors() -> Iterator[Array]:
        # Friedman's grid comes first, since it raises for bad values.
        yield from loo_over_grid(rows, sample, rule("full", False), Friedman, grid)[0]
        path: Grid = {"threshold": np.array(thresholds)}
        yield from loo_over_grid(rows, sample, rule("diagonal", True), ShrunkenCentroids, path)[0]
        yield from loo_independent_kinds(sample, [rule(*k) for k in _INDEPENDENT_KINDS.values()])

    full = [_friedman_candidate(*pair) for pair in itertools.product(POOLING, FINE_SHRINKAGE)]
    simple = [
        (f"ShrunkenCentroids({value:g})", _options("diagonal", True, ShrunkenCentroids(value)))
        for value in thresholds
    ]
    simple += [(name, _options(*kind)) for name, kind in _INDEPENDENT_KINDS.items()]
    distinct = {name: at for at, (name, _) in enumerate(simple, len(full))}
    by_strength = np.argsort(-strengths(points(grid).values()), kind="stable")
    return full + simple, log_posteriors(), np.r_[list(distinct.values()), by_strength]


def best(
    x: Data,
    y: Data,
    *,
    score: Score = "brier",
    candidates: Mapping[str, Options] | None = None,
    num_classes: int | None = None,
    class_prior: Data | None = None,
    weights: Data | None = None,
    unbiased: bool = True,
) -> tuple[Params, Selection]:
    """The model with the best leave-one-out score, and the table that it was chosen from.

    It tries the six kinds, Friedman's pair on a 5×8 grid, and shrunken centroids at 12 thresholds.
    Ties go to the more regularised model. The winner's score flatters it, since it is the least of
    many; `kfold_log_posterior(key, best, x, y)` does not.

    The kind of the result depends on the data, so this cannot run under `jit` or `vmap`.

    Args:
        x: rows `(n, d)`.
        y: labels `(n,)`.
        score: `"brier"`, `"log_loss"`, `"error"`, or a function `(log_p, y, weights=)` to minimise.
        candidates: by name, other options for `fit` to try in place of those. Ties go to the first.
        num_classes: as in `fit`, as are the remaining options.
    """
    if is_traced(x, y, weights, class_prior):
        raise TypeError(
            "best chooses the kind of model, which must be static under jit and vmap. Use "
            "tune_friedman or tune_centroids there."
        )
    rows, metric = Rows.of(x, y, weights, num_classes), metric_of(score)
    rows = rows_to_score(rows, metric)
    sample, prior = Sample.of(rows), check_class_prior(class_prior, rows.num_classes)
    common: Options = {"num_classes": rows.num_classes, "class_prior": prior, "weights": weights}
    common["unbiased"] = check_flag(unbiased, "unbiased")
    metrics = SCORES | ({"score": metric} if callable(score) else {})
    functions = tuple(metrics.values())
    if candidates is None:
        tried, log_p, ranks = _default_candidates(rows, sample, prior, common["unbiased"])
    elif not isinstance(candidates, Mapping) or not candidates:
        raise TypeError('candidates must map names to options, as {"lda": {"shared": True}} does.')
    else:
        tried = [(name, dict(options)) for name, options in candidates.items()]
        ranks = np.arange(len(tried))
        each = (loo_log_posterior(x, y, **(common | options)) for _, options in tried)
        log_p = (lengthened(one, len(rows.x)) if rows.fillers else one for one in each)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FallbackWarning)  # The winner warns when it is fitted.
        scores, chance = map(np.asarray, comparable(measure(log_p, sample, prior, functions)))
    tried, scores, used = [tried[i] for i in ranks], scores[:, ranks], functions.index(metric)
    deciding = scores[used]
    winner = int(choose(deciding, -np.arange(len(tried), dtype=np.float32), chance[used]))
    order = [winner, *(i for i in np.argsort(deciding, kind="stable") if i != winner)]
    table = {"model": np.array([candidate[0] for candidate in tried])[order]}
    table |= dict(zip(metrics, scores[:, order], strict=True))
    name, options = tried[winner]
    with warnings.catch_warnings(action="ignore", category=FewRowsWarning):
        return fit(x, y, **(common | options)), Selection(name, options, table)
