"""One call that chooses, calibrates and blends the best classifiers."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from gdajax._base.arrays import Data
from gdajax._base.checks import check_class_prior, check_flag
from gdajax._base.frames import format_table
from gdajax._base.origin import with_names
from gdajax._base.programs import is_traced
from gdajax._base.rows import NO_ROWS, Rows, class_numbers
from gdajax._kernels.platforms import has_float64
from gdajax.calibration import calibrate
from gdajax.fitting.diagnosis import FewRowsWarning
from gdajax.models import Calibrated
from gdajax.scoring.scores import log_posterior
from gdajax.select._scores import SCORES, Score, metric_of
from gdajax.select.automatic.candidates import Candidate, Family, Options
from gdajax.select.automatic.contest import Contest, Entry
from gdajax.select.automatic.design import Design
from gdajax.select.automatic.refits import Training, can_marginalise, filled_in
from gdajax.select.automatic.search import Search

SHOWN = 10


@dataclass(frozen=True, eq=False, repr=False)
class Selection:
    """What `best` chose, and what it chose from. Printed, it shows the leading candidates."""

    name: str
    """The candidate with the best score."""
    options: Options
    """`fit(x, y, **options)` gives the model's `base`."""
    table: dict[str, NDArray[Any]]
    """Each candidate's scores after calibration, best first, as columns for `pandas.DataFrame`.

    They are NaN for a covariance that is singular without some row.
    """
    members: dict[str, float] = field(default_factory=dict)
    """The candidates in the model's blend, with their shares."""
    log_p: NDArray[Any] | None = None
    """The blend's held-out log-posteriors `(n, K)`; None unless all the rows were scored."""

    def __repr__(self) -> str:
        rest = len(self.table["model"]) - SHOWN
        text = format_table({name: column[:SHOWN] for name, column in self.table.items()})
        blend = "".join(f"\n  {share:4.0%} {name}" for name, share in self.members.items())
        return text + (f"\nand {rest} more" if rest > 0 else "") + f"\nThe model blends:{blend}"


def best(
    x: Data,
    y: Data,
    *,
    score: Score = "log_loss",
    candidates: Mapping[str, Options] | None = None,
    num_classes: int | None = None,
    class_prior: Data | None = None,
    weights: Data | None = None,
    groups: Data | None = None,
    unbiased: bool = True,
) -> tuple[Calibrated, Selection]:
    """The classifier that predicts best, with calibrated probabilities, and how it was chosen.

    Every candidate gets a temperature from its own leave-one-out scores, and is compared with it.
    They are linear and quadratic rules with all degrees of shrinkage, on standardised and raw
    columns; the diagonal and spherical kinds; shrunken centroids; reduced rank; each of those with
    heavy tails; and mixtures. The best linear rule is blended with the best of the other
    families, unless they do worse. The winners' scores flatter them, as the least of many;
    `kfold_log_posterior(key, best, x, y)` does not.

    The kind of the result depends on the data, so this cannot run under `jit` or `vmap`.

    Args:
        x: rows `(n, d)`. NaN marks a missing cell.
        y: labels `(n,)`.
        score: `"log_loss"`, `"brier"`, `"error"`, or a function `(log_p, y, weights=)` to minimise.
        candidates: by name, other options for `fit` to try in place of those. One wins, and ties go
            to the first.
        groups: a label for each row, such as its subject. A group is left out as a whole.
        num_classes: as in `fit`, as are the remaining options.

    Example:
        >>> import gdajax as gda
        >>> x, y = np.r_[0:6, 4:10][:, None], [0] * 6 + [1] * 6
        >>> model, choice = best(x, y)
        >>> gda.predict(model, [[2.0], [7.0]]).tolist()
        [0, 1]
    """
    if is_traced(x, y, weights, class_prior, groups):
        raise TypeError(
            "best chooses the kind of model, which must be static under jit and vmap. Use "
            "tune_friedman or tune_centroids there."
        )
    if candidates is not None and not (isinstance(candidates, Mapping) and candidates):
        raise TypeError('candidates must map names to options, as {"lda": {"shared": True}} does.')
    rows, metric = Rows.of(x, y, weights, num_classes).labelled(), metric_of(score)
    common: Options = {"num_classes": rows.num_classes, "weights": rows.weights}
    common["class_prior"] = check_class_prior(class_prior, rows.num_classes)
    common["unbiased"] = check_flag(unbiased, "unbiased")
    cells, missing = _checked_cells(rows)
    complete = cells if missing is None else filled_in(rows, missing)
    design = Design.of(rows, complete, groups)
    contest = Contest(design, _prior(design, common["class_prior"]), metric)
    training = Training(x, class_numbers(np.asarray(rows.y), rows.num_classes), common, missing)

    if not design.accompanied().any():
        return _unvalidated(Training(complete, training.y, common, None), candidates, rows)
    if candidates is None:
        with jax.enable_x64(has_float64()):
            Search(contest, common["unbiased"]).run()
        if missing is not None and not can_marginalise(missing, rows.num_classes):
            training = Training(complete, training.y, common, None)
    for name, options in (candidates or {}).items():
        training.enter(Candidate(name, dict(options)), contest)

    entries, final = _base_first(contest.finalists()), contest
    with warnings.catch_warnings(action="ignore", category=FewRowsWarning):
        fits = [training.fit(entry.candidate) for entry in entries]
    repaired = any(np.any(np.asarray(fitted.fallback)) for fitted in fits)
    if candidates is None and (repaired or (training.missing is not None and design.scores_all)):
        # These are not quite the models that the search scored, so they are calibrated anew.
        final, pairs = contest.again(), zip(entries, fits, strict=True)
        entries = [training.enter(entry.candidate, final, fitted) for entry, fitted in pairs]
    shares = final.blend(entries)
    model = with_names(_blended(fits, entries, shares, final.floor), rows.names)
    members = {e.candidate.name: float(share) for e, share in zip(entries, shares, strict=True)}
    chosen = contest.winner().candidate.name, entries[0].candidate.options, contest.table()
    return model, Selection(*chosen, members, _held_out(design, entries, shares))


def _unvalidated(
    training: Training, candidates: Mapping[str, Options] | None, rows: Rows
) -> tuple[Calibrated, Selection]:
    """With one row of each class, none can be left out: a plain rule, tempered on its own rows."""
    given = (Candidate(name, dict(options)) for name, options in (candidates or {}).items())
    candidate = next(given, Candidate.of("diagonal", True))
    fitted = training.fit(candidate)
    model = calibrate(fitted, log_posterior(fitted, training.x), training.y, weights=rows.weights)
    table = {"model": np.array([candidate.name]), **dict.fromkeys(SCORES, np.array([np.nan]))}
    choice = Selection(candidate.name, candidate.options, table, {candidate.name: 1.0})
    return with_names(model, rows.names), choice


def _checked_cells(rows: Rows) -> tuple[NDArray[Any], NDArray[np.bool_] | None]:
    """The rows on the host, and their NaN cells if any of those count."""
    cells = np.asarray(rows.x)
    live = np.ones(len(cells), bool) if rows.weights is None else np.asarray(rows.weights) != 0
    rows.check_values(allow_nan=True)
    if not live.any():
        raise ValueError(NO_ROWS)
    missing = np.isnan(cells) & live[:, None]
    return cells, missing if missing.any() else None


def _prior(design: Design, given: Any) -> NDArray[np.float64]:
    totals = np.bincount(design.y, design.weights, design.num_classes)
    prior = np.asarray(totals if given is None else np.asarray(given) * (totals > 0), np.float64)
    if not prior.any():
        raise ValueError("class_prior is zero for every class that has rows.")
    return prior / float(prior.sum())


def _base_first(entries: list[Entry]) -> list[Entry]:
    """The base must be what `fit` gives, so that its options, read-outs and geometry all hold."""
    derived = Family.REDUCED_RANK, Family.MIXTURE
    return sorted(entries, key=lambda entry: entry.candidate.family in derived)


def _blended(members: list[Any], entries: list[Entry], shares: Any, floor: Any) -> Calibrated:
    numbers = [entry.temperature for entry in entries], shares, floor
    dtype, df = members[0].class_prior.dtype, tuple(entry.candidate.df for entry in entries)
    temperatures, shares, floor = jax.device_put([np.array(own, dtype) for own in numbers])
    return Calibrated(tuple(members), temperatures, shares, floor, df)


def _held_out(design: Design, entries: list[Entry], shares: Any) -> NDArray[Any] | None:
    if not design.scores_all:
        return None
    p: Any = sum(np.float32(share) * entry.p for entry, share in zip(entries, shares, strict=True))
    with np.errstate(divide="ignore"):
        return design.for_user(np.log(p), np.nan)
