"""The estimators on SciPy's sparse matrices."""

import numpy as np
import pytest
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_pipeline

from gdajax.sklearn import BayesianClassifier, GaussianClassifier
from tests.support import close

pytestmark = pytest.mark.filterwarnings("ignore::gdajax.FallbackWarning")

RNG = np.random.default_rng(0)
TOPICS = {"pets": "cat dog fur the and", "food": "egg jam dog the and"}
LABELS = np.array([*TOPICS] * 30)
TEXTS = [" ".join(RNG.choice(TOPICS[label].split(), 8)) for label in LABELS]
X = TfidfVectorizer().fit_transform(TEXTS)


@pytest.mark.slow
@pytest.mark.parametrize("estimator", [GaussianClassifier, BayesianClassifier])
def test_a_text_pipeline_matches_the_dense_fit(estimator):
    pipeline = make_pipeline(TfidfVectorizer(), estimator(covariance="diagonal")).fit(TEXTS, LABELS)
    dense = estimator(covariance="diagonal").fit(X.toarray(), LABELS)
    close(pipeline.predict_log_proba(TEXTS), dense.predict_log_proba(X.toarray()), 1e-9, 1e-9)
    assert pipeline.predict(["cat fur", "jam and egg"]).tolist() == ["pets", "food"]
    parts = estimator(covariance="diagonal").partial_fit(X[:25], LABELS[:25])
    close(parts.partial_fit(X[25:], LABELS[25:]).means_, dense.means_, 1e-12)


def test_nan_cells_are_missing_in_a_query_and_refused_in_a_fit():
    model, x = GaussianClassifier(covariance="diagonal").fit(X, LABELS), X.toarray()
    x[3, 1], x[5] = np.nan, np.nan
    found = model.score_samples(sparse.csr_array(x))
    np.testing.assert_allclose(found, model.score_samples(x), rtol=1e-9)
    assert np.flatnonzero(np.isnan(found)).tolist() == [5]
    with pytest.raises(ValueError, match="Row 3 of X contains NaN.*dense X"):
        model.fit(sparse.csr_array(x), LABELS)
