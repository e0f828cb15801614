"""scikit-learn estimators over the functions: any labels, dataframes, NaN cells and pipelines."""

from gdajax._base.checks import require

require("sklearn", "sklearn")

from gdajax.sklearn.automatic import AutoClassifier  # noqa: E402
from gdajax.sklearn.bayesian import BayesianClassifier  # noqa: E402
from gdajax.sklearn.gaussian import GaussianClassifier  # noqa: E402
from gdajax.sklearn.mixture import MixtureClassifier  # noqa: E402

__all__ = ["AutoClassifier", "BayesianClassifier", "GaussianClassifier", "MixtureClassifier"]
