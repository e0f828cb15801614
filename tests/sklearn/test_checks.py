"""scikit-learn's own checks, none of them excused."""

import pytest
from sklearn.utils import estimator_checks

from gdajax.sklearn import AutoClassifier, BayesianClassifier, GaussianClassifier, MixtureClassifier

# The checks' data sets are tiny, so that many are singular.
pytestmark = pytest.mark.filterwarnings(
    "ignore::gdajax.FallbackWarning",
    "ignore::gdajax.em.CollapseWarning",
    "ignore::gdajax.em.ConvergenceWarning",
)


@pytest.mark.slow
@estimator_checks.parametrize_with_checks([GaussianClassifier(), BayesianClassifier()])
def test_check_estimator(estimator, check):
    check(estimator)


@pytest.mark.slow
@pytest.mark.parametrize("estimator", [MixtureClassifier, AutoClassifier])
def test_check_estimator_on_searches(estimator):
    estimator_checks.check_estimator(estimator(), on_skip=None)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:X .* feature names")
def test_dataframe_checks():
    name, estimator = "GaussianClassifier", GaussianClassifier()
    estimator_checks.check_dataframe_column_names_consistency(name, estimator)
    estimator_checks.check_transformer_get_feature_names_out_pandas(name, estimator)
    estimator_checks.check_set_output_transform_pandas(name, estimator)
