"""Model selection: leave-one-out and k-fold scores, tuning, criteria and classical tests."""

from gdajax.models.counts import num_parameters
from gdajax.select.automatic import Selection, best
from gdajax.select.criteria import aic, bic
from gdajax.select.folds import kfold_log_posterior, stratified_folds
from gdajax.select.grids import loo_friedman_grid
from gdajax.select.hypotheses import BoxM, WilksLambda, box_m, wilks_lambda
from gdajax.select.leave_one_out import loo_log_posterior
from gdajax.select.tuning import (
    CentroidTuning,
    FriedmanTuning,
    Tuning,
    tune,
    tune_centroids,
    tune_friedman,
)

__all__ = [
    "BoxM",
    "CentroidTuning",
    "FriedmanTuning",
    "Selection",
    "Tuning",
    "WilksLambda",
    "aic",
    "best",
    "bic",
    "box_m",
    "kfold_log_posterior",
    "loo_friedman_grid",
    "loo_log_posterior",
    "num_parameters",
    "stratified_folds",
    "tune",
    "tune_centroids",
    "tune_friedman",
    "wilks_lambda",
]
