"""The choice of columns: by their scores, or step by step; and fits that read only the chosen."""

from gdajax.select.features.ranking import Ranking, rank_features
from gdajax.select.features.steps import Stepwise, stepwise
from gdajax.select.features.subsets import fit_selected

__all__ = ["rank_features", "Ranking", "stepwise", "Stepwise", "fit_selected"]
