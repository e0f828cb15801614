"""How good a classifier's probabilities, labels and rankings are.

All take log-posteriors `(n, K)`, as `log_posterior` gives them, and true labels `(n,)`. An integer
weight repeats a row, and 0 deletes it whatever it holds. A row that could not be scored makes the
result NaN. A bad label or weight raises a ValueError, or gives NaN under a transformation.
"""

from gdajax.metrics.labels import balanced_accuracy, confusion_matrix, error_rate
from gdajax.metrics.probabilities import (
    Reliability,
    brier_score,
    calibration_error,
    log_loss,
    reliability,
)
from gdajax.metrics.ranking import auc
from gdajax.metrics.scored import Scored as Scored
from gdajax.metrics.scored import borrow_scores as borrow_scores
from gdajax.metrics.scored import check_scores as check_scores
from gdajax.metrics.scored import measure as measure

__all__ = ["log_loss", "brier_score", "error_rate"]
__all__ += ["auc", "balanced_accuracy", "confusion_matrix"]
__all__ += ["reliability", "Reliability", "calibration_error"]
