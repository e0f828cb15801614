"""Held-out scores by the public fits: for a user's candidates, NaN cells and repaired fits."""

import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gdajax._base.arrays import Data, borrow
from gdajax._base.padding import lengthened
from gdajax._base.rows import Rows
from gdajax.models import Mixture, Model, Params
from gdajax.models.calibrated import with_tails
from gdajax.scoring.imputation import impute
from gdajax.scoring.scores import log_posterior
from gdajax.select.automatic.candidates import Candidate, Options, fit_by_em
from gdajax.select.automatic.contest import Contest, Entry
from gdajax.select.leave_one_out import loo_log_posterior

NUM_FOLDS = 5
# A row with NaN cells costs d³ for each full covariance. This many take some seconds.
MOST_MARGINAL_WORK = 2**33


def can_marginalise(missing: NDArray[np.bool_], num_covariances: int) -> bool:
    """Whether full covariances can be fitted to these rows by EM, and score them, in good time."""
    count, width = missing.shape
    work = int(missing.any(1).sum()) * num_covariances * width**3
    return bool(width < count and work <= MOST_MARGINAL_WORK)


def filled_in(rows: Rows, missing: NDArray[np.bool_]) -> NDArray[Any]:
    """The rows, with each NaN cell at its mean given the row's other cells, but not its label."""
    kind = "full" if can_marginalise(missing, 1) else "diagonal"
    x, holed = np.array(rows.x), missing.any(1)
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        options: Options = {"covariance": kind, "weights": rows.weights}
        params = fit_by_em(x, np.zeros(len(x), np.int32), options)
    x[holed] = impute(params, x[holed])
    return x


@dataclass(frozen=True)
class Training:
    """The user's rows, and the options that all candidates have in common."""

    x: Data
    y: NDArray[Any]
    common: Options
    missing: NDArray[np.bool_] | None
    """The NaN cells, if there are any."""

    def fit(self, candidate: Candidate) -> Params | Mixture:
        return candidate.fit(self.x, self.y, self.common, self.missing is not None)

    def enter(self, candidate: Candidate, contest: Contest, fitted: Model | None = None) -> Entry:
        """Score a user's candidate without each row if it can be, or a `fitted` one in folds."""
        design, options = contest.design, self.common | candidate.options
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            prior = np.asarray((fitted or self.fit(candidate)).class_prior, np.float32)
            if fitted is None and design.folds is None and self.missing is None:
                log_p = np.asarray(loo_log_posterior(self.x, self.y, **options))
                scores = log_p - np.log(np.where(prior > 0, prior, 1))
            else:
                dealt = np.arange(len(design.y)) % NUM_FOLDS
                folds = design.for_user(dealt if design.folds is None else design.folds, -1)
                scores = self._by_folds(candidate, options, folds)
        rows = np.empty(len(design.y), int)
        rows[design.places[design.places >= 0]] = np.flatnonzero(design.places >= 0)
        scores = lengthened(scores[rows[design.scored]].astype(np.float32), contest.size)
        return contest.enter([candidate], np.ascontiguousarray(scores.T[None]), prior)[0]

    def _by_folds(
        self, candidate: Candidate, options: Options, folds: NDArray[Any]
    ) -> NDArray[Any]:
        weights = np.asarray(1 if options["weights"] is None else options["weights"])
        cells, equal = np.asarray(borrow(self.x, "x")), np.ones(options["num_classes"])
        scores = np.zeros((len(cells), len(equal)))
        for fold in np.unique(folds[folds >= 0]):
            tested = folds == fold
            rest = {**options, "weights": np.where(tested, 0, weights), "class_prior": None}
            model = replace(candidate, options=rest).fit(
                cells, self.y, {}, self.missing is not None
            )
            observed = None if self.missing is None else ~self.missing[tested]
            scores[tested] = log_posterior(
                with_tails(model, candidate.df), cells[tested], observed=observed, class_prior=equal
            )
        return scores
