"""Prediction sets and outlier thresholds with a stated error rate, for any model."""

from gdajax.conformal.alarms import outlier_p_values, outlier_threshold
from gdajax.conformal.scores import kfold_outlier_scores, outlier_scores
from gdajax.conformal.sets import prediction_sets, set_thresholds

__all__ = ["set_thresholds", "prediction_sets"]
__all__ += ["outlier_scores", "kfold_outlier_scores", "outlier_threshold", "outlier_p_values"]
