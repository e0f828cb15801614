"""Model selection: leave-one-out and k-fold scores, tuning, criteria and classical tests."""

from gdajax.models.counts import num_parameters
from gdajax.select.automatic import Selection, best
from gdajax.select.criteria import aic, bic
from gdajax.select.features import Ranking, Stepwise, fit_selected, rank_features, stepwise
from gdajax.select.folds import kfold_log_posterior, stratified_folds
from gdajax.select.grids import loo_friedman_grid
from gdajax.select.hypotheses import BoxM, WilksLambda, box_m, wilks_lambda
from gdajax.select.kinds import KindRanking, rank_kinds
from gdajax.select.lasso import LassoTuning, tune_lasso
from gdajax.select.leave_one_out import loo_log_posterior
from gdajax.select.tuning import (
    CentroidTuning,
    FriedmanTuning,
    Tuning,
    tune,
    tune_centroids,
    tune_friedman,
)

__all__ = ["best", "Selection", "aic", "bic", "num_parameters", "rank_kinds", "KindRanking"]
__all__ += ["loo_log_posterior", "loo_friedman_grid", "kfold_log_posterior", "stratified_folds"]
__all__ += ["tune", "Tuning", "tune_friedman", "FriedmanTuning", "tune_centroids", "CentroidTuning"]
__all__ += ["box_m", "BoxM", "wilks_lambda", "WilksLambda"]
__all__ += ["tune_lasso", "LassoTuning"]
__all__ += ["rank_features", "Ranking", "stepwise", "Stepwise", "fit_selected"]
