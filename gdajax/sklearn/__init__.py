"""scikit-learn estimators over the functions: any labels, dataframes, NaN cells and pipelines."""

from gdajax._base.extras import require

require("sklearn", "sklearn")

from gdajax.sklearn.bayesian import BayesianClassifier
from gdajax.sklearn.gaussian import GaussianClassifier
from gdajax.sklearn.mixture import MixtureClassifier

__all__ = ["BayesianClassifier", "GaussianClassifier", "MixtureClassifier"]
