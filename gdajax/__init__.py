"""Gaussian discriminant analysis as pure JAX functions."""

import importlib
import sys
from typing import TYPE_CHECKING

from gdajax._base.origin import Origin
from gdajax._base.pytree import pytree, static
from gdajax._old_pickles import MovedClasses
from gdajax.covariance.moments import Moments
from gdajax.fitting.diagnosis import (
    Diagnosis,
    FallbackWarning,
    FewRowsWarning,
    PrecisionWarning,
    diagnose,
)
from gdajax.fitting.estimation import estimate
from gdajax.fitting.fit import fit
from gdajax.fitting.regularizers import (
    OAS,
    Friedman,
    LedoitWolf,
    LinearShrinkage,
    Regularizer,
    Ridge,
    ShrunkenCentroids,
)
from gdajax.fitting.stats import Stats, merge, merge_all, summarize
from gdajax.kinds.base import Kind
from gdajax.kinds.low_rank import LowRank
from gdajax.models.base import Model
from gdajax.models.construction import from_moments
from gdajax.models.gaussian import Params
from gdajax.models.mixture import Mixture
from gdajax.models.student import Student
from gdajax.scoring.decisions import conditional_risk, decide
from gdajax.scoring.fisher import FisherBasis, fisher_basis, project, reduce_rank
from gdajax.scoring.geometry import Boundary, Ellipsoids, boundary, ellipsoids, transform, whiten
from gdajax.scoring.imputation import impute
from gdajax.scoring.mixtures import responsibilities
from gdajax.scoring.sampling import sample, sample_features
from gdajax.scoring.scores import (
    log_density,
    log_joint,
    log_likelihood,
    log_posterior,
    mahalanobis_sq,
    predict,
    predict_proba,
)

__all__ = [
    "OAS",
    "Boundary",
    "CollapseWarning",
    "ConvergenceWarning",
    "Diagnosis",
    "Ellipsoids",
    "FallbackWarning",
    "FewRowsWarning",
    "FisherBasis",
    "FormatError",
    "Friedman",
    "Kind",
    "LedoitWolf",
    "LinearShrinkage",
    "LowRank",
    "Mixture",
    "Model",
    "Moments",
    "Origin",
    "Params",
    "PrecisionWarning",
    "Regularizer",
    "Ridge",
    "ShrunkenCentroids",
    "Stats",
    "Student",
    "bayes",
    "boundary",
    "calibration",
    "conditional_risk",
    "decide",
    "diagnose",
    "ellipsoids",
    "estimate",
    "fisher_basis",
    "fit",
    "fit_incomplete",
    "fit_mixture",
    "fit_student",
    "from_moments",
    "impute",
    "load",
    "log_density",
    "log_joint",
    "log_likelihood",
    "log_posterior",
    "mahalanobis_sq",
    "merge",
    "merge_all",
    "metrics",
    "outliers",
    "predict",
    "predict_proba",
    "project",
    "pytree",
    "reduce_rank",
    "responsibilities",
    "sample",
    "sample_features",
    "save",
    "select",
    "select_mixture",
    "simulate",
    "static",
    "streaming",
    "summarize",
    "train",
    "transform",
    "whiten",
]

sys.meta_path.append(MovedClasses())

if TYPE_CHECKING:
    from gdajax import bayes, calibration, metrics, outliers, select, simulate, streaming, train
    from gdajax import mcmc as mcmc
    from gdajax import plot as plot
    from gdajax import sklearn as sklearn
    from gdajax.em import (
        CollapseWarning,
        ConvergenceWarning,
        fit_incomplete,
        fit_mixture,
        fit_student,
        select_mixture,
    )
    from gdajax.storage import FormatError, load, save
else:
    # What is built on the core loads on first use. That keeps the import quick, and free of
    # optional packages.
    _MODULES = {"bayes", "calibration", "metrics", "outliers", "select", "simulate", "streaming"}
    _MODULES |= {"em", "train", "mcmc", "plot", "sklearn"}
    _HOMES = {
        "FormatError": "storage",
        "load": "storage",
        "save": "storage",
        "Student": "models.student",
    }

    def __getattr__(name):
        if name in _MODULES:
            return importlib.import_module(f"gdajax.{name}")
        if name not in __all__:
            raise AttributeError(f"module 'gdajax' has no attribute {name!r}")
        home = importlib.import_module(f"gdajax.{_HOMES.get(name, 'em')}")
        return globals().setdefault(name, getattr(home, name))

    def __dir__():
        return __all__
