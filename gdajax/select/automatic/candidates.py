"""The models that `best` tries: their grids, their names, and their fit to all the rows."""

import enum
import warnings
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from gdajax._base.arrays import Data
from gdajax.em import ConvergenceWarning, fit_incomplete
from gdajax.fitting.fit import fit
from gdajax.fitting.regularizers import Friedman, ShrunkenCentroids, TowardPooled
from gdajax.models import Mixture, Params
from gdajax.scoring.fisher import reduce_rank

Options = dict[str, Any]

BATCH = 6
"""Every grid below is scored this many points at a time, the most regularised first."""
# Spectra and other strongly correlated columns want very little shrinkage, and few rows much.
SHRINKAGES = (
    (1, 0.9, 0.7, 0.5, 0.3, 0.2),
    (0.1, 0.03, 0.01, 0.003, 1e-3, 1e-4),
    (3e-5, 1e-5, 1e-6, 1e-7, 1e-8, 0),
)
# Each shrinkage of the pooled target costs a factorisation for each class. The shares are free.
TARGET_SHRINKAGES = (1, 0.4, 0.05, 0.003, 1e-4, 0)
SHARES = (0.9, 0.7, 0.4, 0.15, 0.04, 0.01)
# Thresholds are in standard errors, so one grid serves all data.
THRESHOLDS = ((10, 7, 5, 4, 3, 2.5), (2, 1.5, 1, 0.6, 0.3, 0))
RANKS = (1, 2, 3, 5, 8, 13)
COMPONENTS = (2, 4, 8)
MIXTURE_SHRINKAGES = (0.7, 0.3, 0.03, 1e-3, 1e-4, 1e-5)
MIXTURE_TARGET_SHRINKAGES = (1, 0.03, 1e-4)
DF = 5.0
"""Tails so heavy that the kurtosis is only just finite."""

SIX_KINDS = {
    ("full", True): "LDA",
    ("full", False): "QDA",
    ("diagonal", True): "diagonal LDA",
    ("diagonal", False): "naive Bayes",
    ("spherical", True): "nearest centroid",
    ("spherical", False): "spherical QDA",
}


class Family(enum.IntEnum):
    """Each has one place in the blend."""

    LINEAR = 0
    UNCORRELATED = 1
    QUADRATIC = 2
    HEAVY_TAILED_QUADRATIC = 3
    REDUCED_RANK = 4
    MIXTURE = 5


@dataclass(frozen=True, eq=False)
class Candidate:
    """Options for `fit`, and what else is done to make the model."""

    name: str
    options: Options
    family: Family = Family.LINEAR
    df: float | None = None
    rank: int | None = None
    components: NDArray[np.int32] | None = None
    """Each of the user's rows' cluster within its class."""

    @classmethod
    def of(cls, covariance: str, shared: bool, name: str = "", rule: Any = None) -> "Candidate":
        options = {"covariance": covariance, "shared": shared, "regularizer": rule}
        family = Family.LINEAR if shared else Family.QUADRATIC
        family = family if covariance == "full" else Family.UNCORRELATED
        return cls(name or SIX_KINDS[covariance, shared], options, family)

    def heavy_tailed(self) -> "Candidate":
        quadratic = self.family == Family.QUADRATIC
        family = Family.HEAVY_TAILED_QUADRATIC if quadratic else self.family
        return replace(self, name=f"{self.name}, t", df=DF, family=family)

    def reduced(self, rank: int) -> "Candidate":
        return replace(
            self, name=f"{self.name}, rank {rank}", family=Family.REDUCED_RANK, rank=rank
        )

    def mixed(self, components: NDArray[np.int32], count: int) -> "Candidate":
        name = f"{self.name}, {count} components"
        return replace(self, name=name, family=Family.MIXTURE, components=components)

    def fit(self, x: Data, y: Any, common: Options, incomplete: bool) -> Params | Mixture:
        """The model of these rows, without its `df`. If `incomplete`, it is fitted by EM."""
        options = common | self.options
        if self.components is None:
            params = _fit(x, y, options, incomplete)
            return params if self.rank is None else reduce_rank(params, self.rank)
        count, prior = int(self.components.max()) + 1, options["class_prior"]
        options |= {"num_classes": count * options["num_classes"], "class_prior": None}
        parts = _fit(x, y * count + self.components, options, incomplete)
        sizes = np.asarray(parts.class_prior).reshape(-1, count)
        totals = sizes.sum(1)
        prior = totals if prior is None else (np.asarray(prior) * (totals > 0)).astype(sizes.dtype)
        mixing = sizes / np.where(totals > 0, totals, 1)[:, None]
        mixing, prior = jax.device_put((mixing, prior / prior.sum()))
        return Mixture(parts, mixing, prior, parts.shared)


def _fit(x: Data, y: Data, options: Options, incomplete: bool) -> Params:
    return fit_by_em(x, y, options) if incomplete else fit(x, y, **options)


def fit_by_em(x: Data, y: Data, options: Options) -> Params:
    """`fit_incomplete` with the options of `fit`, to the precision that predictions need."""
    options = {name: value for name, value in options.items() if name != "unbiased"}
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return fit_incomplete(x, y, max_steps=50, tolerance=1e-5, **options)[0]


def _named(rule: Friedman | TowardPooled, *values: float) -> str:
    raw = "" if rule.standardize else ", standardize=False"
    return f"{type(rule).__name__}({', '.join(f'{value:g}' for value in values)}{raw})"


def linear(shrinkage: float, standardize: bool) -> Candidate:
    """One full covariance for all classes."""
    if shrinkage == 0:
        return Candidate.of("full", True)
    rule = Friedman(1.0, float(shrinkage), standardize)
    return Candidate.of("full", True, _named(rule, 1, shrinkage), rule)


def quadratic(share: float, shrinkage: float, standardize: bool) -> Candidate:
    """A full covariance for each class."""
    if share == 0:
        return Candidate.of("full", False)
    rule = TowardPooled(float(share), float(shrinkage), standardize)
    return Candidate.of("full", False, _named(rule, share, shrinkage), rule)


def centroids(threshold: float) -> Candidate:
    name = f"ShrunkenCentroids({threshold:g})"
    return Candidate.of("diagonal", True, name, ShrunkenCentroids(float(threshold)))


def uncorrelated(share: float, spherical: bool) -> Candidate:
    """A diagonal or spherical kind, with that share of the pooled variances."""
    kind = "spherical" if spherical else "diagonal"
    if share in (0, 1):
        return Candidate.of(kind, share == 1)
    rule = TowardPooled(float(share), 0.0)
    return Candidate.of(kind, False, f"{SIX_KINDS[kind, False]}, {_named(rule, share, 0)}", rule)
