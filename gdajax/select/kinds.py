"""The choice among mclust's fourteen kinds by BIC, as in Bensmail and Celeux's EDDA."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from gdajax._base.arrays import Data
from gdajax._base.frames import format_table
from gdajax._base.programs import is_traced, jit
from gdajax._base.rows import Rows
from gdajax.fitting.diagnosis import FallbackWarning, PrecisionWarning
from gdajax.fitting.estimation import estimate_from
from gdajax.fitting.fit import fit
from gdajax.fitting.precision import with_enough_digits
from gdajax.fitting.stats import summarize_rows
from gdajax.fitting.step import Evidence
from gdajax.kinds.eigen import Eigen, check_codes, freest_code
from gdajax.kinds.plain import is_wide
from gdajax.kinds.ties import Ties
from gdajax.models import Params


@dataclass(frozen=True, eq=False, repr=False)
class KindRanking:
    """What `rank_kinds` chose, and what it chose from. Printed, it shows the table."""

    covariance: str
    """The code with the least BIC."""
    table: dict[str, NDArray[Any]]
    """`covariance`, `bic`, `log_likelihood` and `num_parameters`, best first, as columns for
    `pandas.DataFrame`. A kind that is singular on these rows has NaN, and comes last."""

    def __repr__(self) -> str:
        return format_table(self.table)


def rank_kinds(
    x: Data,
    y: Data,
    *,
    kinds: str | Sequence[str] = "all",
    num_classes: int | None = None,
    class_prior: Data | None = None,
    weights: Data | None = None,
) -> tuple[Params, KindRanking]:
    """Rank mclust's covariance kinds by BIC, and fit the best. It cannot be traced.

    The BIC is −2·ℓ + p·log n, for ℓ = Σ log p(x, y) at its maximum; mclust reports the negative.
    All kinds are scored on the same columns: those that the freest of them keeps. Weights are
    counts, so their scale matters.

    Args:
        x: rows `(n, d)`.
        y: labels `(n,)` in 0..K−1, or responsibilities `(n, K)`.
        kinds: the codes to try, or `"all"` fourteen.
        class_prior: for the model. The likelihoods take the classes' shares of the rows.

    Returns:
        `fit(x, y, covariance=ranking.covariance, unbiased=False)`, and the ranking.

    Example:
        >>> noise, y = np.random.default_rng(0).normal(size=(200, 2)), np.arange(200) % 2
        >>> x = noise * (1 + 2 * y[:, None])
        >>> model, ranking = rank_kinds(x, y, kinds=("EII", "VII", "VVI"))
        >>> ranking.table["covariance"].tolist()
        ['VII', 'VVI', 'EII']
    """
    if is_traced(x, y, weights, class_prior):
        raise TypeError(
            "rank_kinds chooses a structure, so it cannot run under jit, vmap or grad. There, "
            "compare select.bic of each fit."
        )
    codes, rows = check_codes(kinds), Rows.of(x, y, weights, num_classes)
    scores = with_enough_digits(lambda rows: _scores(rows, codes), rows)
    order = np.argsort(scores["bic"], kind="stable")
    table = {name: column[order] for name, column in scores.items()}
    best = codes[order[0]]
    options: Any = {"num_classes": num_classes, "class_prior": class_prior, "weights": weights}
    return fit(x, y, covariance=best, unbiased=False, **options), KindRanking(best, table)


def _fits(rows: Rows, codes: Sequence[str]) -> list[Params]:
    """One for each code, by one pass over the rows and one program."""
    free = freest_code(codes)
    stats = summarize_rows(rows, free, False)

    def fit_with(code: str) -> Params:
        evidence = Evidence(stats, free, ties=Ties.of([code], [free, *codes]))
        return estimate_from(evidence, None, None, False, rows)

    kept = np.asarray(fit_with(free).factor.support.mask) > 0.5
    if kept.any() and not kept.all():
        return _fits(replace(rows, x=rows.x[:, kept], names=None), codes)
    return [fit_with(code) for code in codes]


@jit
def _log_dets(params: Params) -> jax.Array:
    return params.factor.log_det()


def _scores(rows: Rows, codes: tuple[str, ...]) -> dict[str, NDArray[Any]]:
    # On wide data every kind with an orientation is singular.
    tried = [code for code in codes if code[2] == "I" or not is_wide(rows)] or ["EII"]
    with warnings.catch_warnings(action="ignore", category=FallbackWarning):
        warnings.simplefilter("ignore", PrecisionWarning)
        fits = dict(zip(tried, _fits(rows, tried), strict=True))
    first = fits[tried[0]]
    counts, mask = np.asarray(first.counts, float), np.asarray(first.factor.support.mask)
    present, width = counts > 0, int(mask.sum())
    counts, classes = counts[present], present.sum()

    def log_likelihood(params: Params | None) -> float:
        if params is None or np.asarray(params.fallback).any():
            return np.nan
        # Every kind has a free scale, so at its maximum the mean squared distance is d.
        entropies = (np.asarray(_log_dets(params), float) + width * np.log(2 * np.pi * np.e)) / 2
        return float(counts @ (np.log(counts / counts.sum()) - entropies[present]))

    fitted = np.array([log_likelihood(fits.get(code)) for code in codes])
    tied = [Eigen((code,)).num_parameters(np.int64(width), classes) for code in codes]
    sizes = classes - 1 + classes * width + np.array(tied)
    columns = {"covariance": np.array(codes), "bic": -2 * fitted + sizes * np.log(counts.sum())}
    return columns | {"log_likelihood": fitted, "num_parameters": sizes}
