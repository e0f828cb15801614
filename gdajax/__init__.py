"""Gaussian discriminant analysis as pure JAX functions."""

import importlib
import sys
from typing import TYPE_CHECKING

from gdajax._base.origin import Origin
from gdajax._base.pytree import pytree, static
from gdajax._old_pickles import MovedClasses
from gdajax.covariance import Moments
from gdajax.fitting.diagnosis import (
    Diagnosis,
    FallbackWarning,
    FewRowsWarning,
    PrecisionWarning,
    diagnose,
)
from gdajax.fitting.estimation import estimate
from gdajax.fitting.fit import fit
from gdajax.fitting.penalties import Penalty, Roughness
from gdajax.fitting.regularizers import (
    OAS,
    Friedman,
    LedoitWolf,
    LinearShrinkage,
    Regularizer,
    Ridge,
    ShrunkenCentroids,
    TowardPooled,
)
from gdajax.fitting.stats import Stats, merge, merge_all, summarize
from gdajax.kinds.base import Kind
from gdajax.kinds.low_rank import LowRank
from gdajax.models import Calibrated, Linear, Mixture, Model, Params
from gdajax.models.construction import from_moments
from gdajax.models.linear import from_linear
from gdajax.models.student import Student
from gdajax.scoring.decisions import conditional_risk, decide
from gdajax.scoring.fisher import FisherBasis, fisher_basis, project, reduce_rank
from gdajax.scoring.geometry import Boundary, Ellipsoids, boundary, ellipsoids, transform, whiten
from gdajax.scoring.imputation import impute
from gdajax.scoring.linear import LinearWeights, haufe_patterns, linear_weights
from gdajax.scoring.sampling import sample, sample_features
from gdajax.scoring.scores import (
    log_density,
    log_joint,
    log_likelihood,
    log_posterior,
    mahalanobis_sq,
    predict,
    predict_proba,
    responsibilities,
)

__all__ = ["fit", "summarize", "merge", "merge_all", "estimate", "from_moments", "diagnose"]
__all__ += ["fit_mixture", "fit_student", "fit_incomplete", "select_mixture", "save", "load"]
__all__ += ["fit_lasso", "fit_robust"]
__all__ += ["Model", "Params", "Mixture", "Student", "Calibrated", "Stats", "Moments", "Diagnosis"]
__all__ += ["Kind", "LowRank", "Origin", "pytree", "static"]
__all__ += ["Regularizer", "Friedman", "Ridge", "LinearShrinkage"]
__all__ += ["LedoitWolf", "OAS", "ShrunkenCentroids", "TowardPooled", "Penalty", "Roughness"]
__all__ += ["log_likelihood", "log_joint", "log_posterior", "log_density", "mahalanobis_sq"]
__all__ += ["predict", "predict_proba", "decide", "conditional_risk", "responsibilities"]
__all__ += ["sample", "sample_features", "impute"]
__all__ += ["boundary", "Boundary", "ellipsoids", "Ellipsoids", "transform", "whiten"]
__all__ += ["fisher_basis", "FisherBasis", "project", "reduce_rank"]
__all__ += ["from_linear", "Linear", "linear_weights", "LinearWeights", "haufe_patterns"]
__all__ += ["FallbackWarning", "FewRowsWarning", "PrecisionWarning"]
__all__ += ["CollapseWarning", "ConvergenceWarning", "FormatError"]
__all__ += [
    "bayes",
    "calibration",
    "conformal",
    "metrics",
    "outliers",
    "select",
    "simulate",
    "streaming",
    "train",
]

sys.meta_path.append(MovedClasses())

if TYPE_CHECKING:
    from gdajax import (
        bayes,
        calibration,
        conformal,
        metrics,
        outliers,
        select,
        simulate,
        streaming,
        train,
    )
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
    from gdajax.lasso import fit_lasso
    from gdajax.robust import fit_robust
    from gdajax.storage import FormatError, load, save
else:
    # What is built on the core loads on first use. That keeps the import quick, and free of
    # optional packages.
    _MODULES = {"bayes", "calibration", "metrics", "outliers", "select", "simulate", "streaming"}
    _MODULES |= {"conformal", "em", "lasso", "robust", "train", "mcmc", "plot", "sklearn"}
    _HOMES = {"FormatError": "storage", "load": "storage", "save": "storage"}
    _HOMES |= {"fit_lasso": "lasso", "fit_robust": "robust"}

    def __getattr__(name):
        if name in _MODULES:
            return importlib.import_module(f"gdajax.{name}")
        if name not in __all__:
            raise AttributeError(f"module 'gdajax' has no attribute {name!r}")
        home = importlib.import_module(f"gdajax.{_HOMES.get(name, 'em')}")
        return globals().setdefault(name, getattr(home, name))

    def __dir__():
        return __all__
