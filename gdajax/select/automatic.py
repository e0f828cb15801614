"""One call that chooses among the kinds and the regularizers."""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax import Array
from numpy.typing import NDArray

from gdajax._arrays import Data, check_flag
from gdajax._pytree import is_traced
from gdajax._rows import Rows
from gdajax.diagnosis import FallbackWarning
from gdajax.fitting import fit
from gdajax.model import check_class_prior
from gdajax.params import Params
from gdajax.regularizers import Friedman, ShrunkenCentroids
from gdajax.select._downdates import Rule, Sample
from gdajax.select._independent import centroid_thresholds, loo_centroid_path, loo_independent
from gdajax.select._tables import format_table
from gdajax.select.leave_one_out import POOLING, loo_friedman_grid, loo_log_posterior
from gdajax.select.tuning import (
    SCORES,
    Score,
    choose,
    friedman_strengths,
    metric_of,
    score_candidates,
)

Options = dict[str, Any]
Candidate = tuple[str, Options, NDArray[Any] | Array]
"""A name, options for `fit`, and leave-one-out log-posteriors."""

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


def _friedman_candidates(x: Data, y: Data, common: Options) -> Iterator[Candidate]:
    log_p = np.asarray(loo_friedman_grid(x, y, shrinkage=FINE_SHRINKAGE, **common))
    strengths = np.asarray(friedman_strengths(np.array(POOLING), np.array(FINE_SHRINKAGE)))
    for i, j in sorted(np.ndindex(strengths.shape), key=lambda at: -strengths[at]):
        pooling, shrinkage = POOLING[i], FINE_SHRINKAGE[j]
        if shrinkage == 0 and pooling in (0, 1):
            yield "LDA" if pooling else "QDA", _options("full", pooling == 1), log_p[i, j]
        else:
            options = _options("full", pooling == 1, Friedman(pooling, shrinkage))
            yield f"Friedman({pooling:g}, {shrinkage:g})", options, log_p[i, j]


def _default_candidates(x: Data, y: Data, sample: Sample, common: Options) -> Iterator[Candidate]:
    """The candidates from the most regularised to the least."""
    full = list(_friedman_candidates(x, y, common))  # This also raises for bad values.
    prior, unbiased = common["class_prior"], common["unbiased"]
    rule = Rule(prior, None, "diagonal", True, unbiased)
    # Rounded thresholds make a name that gives the very same model when it is typed in.
    exact = np.asarray(centroid_thresholds(sample, rule, NUM_THRESHOLDS))
    thresholds = [float(f"{threshold:.3g}") for threshold in exact[::-1]]
    path = np.asarray(loo_centroid_path(sample, rule, np.array(thresholds)))
    for threshold, log_p in dict(zip(thresholds, path, strict=True)).items():
        options = _options("diagonal", True, ShrunkenCentroids(threshold))
        yield f"ShrunkenCentroids({threshold:g})", options, log_p
    for name, (kind, shared) in _INDEPENDENT_KINDS.items():
        rule = Rule(prior, None, kind, shared, unbiased)  # type: ignore[arg-type]
        yield name, _options(kind, shared), loo_independent(sample, rule)
    yield from full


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
    sample, prior = Sample.of(rows), check_class_prior(class_prior, rows.num_classes)
    common: Options = {"num_classes": rows.num_classes, "class_prior": prior, "weights": weights}
    common["unbiased"] = check_flag(unbiased, "unbiased")
    if candidates is None:
        tried = list(_default_candidates(x, y, sample, common))
    elif not isinstance(candidates, Mapping) or not candidates:
        raise TypeError('candidates must map names to options, as {"lda": {"shared": True}} does.')
    else:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FallbackWarning)  # The winner warns when it is fitted.
            tried = [
                (name, dict(options), loo_log_posterior(x, y, **(common | options)))
                for name, options in candidates.items()
            ]

    metrics = SCORES | ({"score": metric} if callable(score) else {})
    log_p = np.stack([candidate[2] for candidate in tried])
    scores = np.asarray(score_candidates(log_p, sample, prior, tuple(metrics.values())))
    deciding = scores[list(metrics.values()).index(metric)]
    winner = int(choose(deciding, -np.arange(len(tried), dtype=np.float32)))
    order = [winner, *(i for i in np.argsort(deciding, kind="stable") if i != winner)]
    table = {"model": np.array([candidate[0] for candidate in tried])[order]}
    table |= dict(zip(metrics, scores[:, order], strict=True))
    name, options, _ = tried[winner]
    return fit(x, y, **(common | options)), Selection(name, options, table)
