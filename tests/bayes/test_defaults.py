"""The default prior in float32, on small samples and on inputs that break other tools."""

import functools

import jax
import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_wine

import gdajax as gda
from experiments.accuracy import small_sample_scores
from experiments.data import base_data
from gdajax import bayes
from tests.support import NAIVE_BAYES, QDA, close, over_kinds

X, Y = base_data()
PADDED = np.c_[X, np.full(len(Y), 0.1)]


def probabilities(x, y=Y, **options):
    return np.asarray(gda.predict_proba(bayes.fit(x, y, **options), x))


def test_the_predictive_beats_the_plug_in_fit_on_twenty_rows_a_class():
    plug_in, predictive = small_sample_scores(*load_wine(return_X_y=True)).mean(0)[:, 0]
    assert predictive < plug_in / 2


@over_kinds([QDA, NAIVE_BAYES])
def test_units_and_offsets_do_not_matter(kind):
    expected = probabilities(X, **kind)
    for x in (X * [1e-6, 1, 1e9], X * 1e-13, X + [1.7e9, 0, 0]):
        close(probabilities(x, **kind), expected, 5e-5)


def test_redundant_columns_are_dropped():
    expected = probabilities(X)
    for column in (PADDED[:, 3], X[:, 0], X[:, 0] + X[:, 1]):
        close(probabilities(np.c_[X, column]), expected, 5e-4)


def test_columns_that_are_constant_within_classes_still_count():
    noise = np.random.default_rng(0).normal(size=X.shape)
    for scale in (1e-6, 1e6):
        assert (probabilities(np.c_[noise, scale * Y]).argmax(1) == Y).all()
    column = np.where(Y == 0, 0.0, noise[:, 0])
    assert (probabilities(np.c_[X, column]).argmax(1) == Y).mean() >= 0.9
    close(probabilities(0 * PADDED + 0.1), 1 / 3, 1e-6)


@pytest.mark.parametrize("rows", [1, 2])
def test_classes_with_fewer_rows_than_columns(rows):
    x, weights = 3 * np.eye(3)[Y] + X, np.arange(len(Y)) % 40 < rows
    assert (probabilities(x, weights=weights).argmax(1) == Y).mean() > 0.9


def test_a_million_rows_in_float32_agree_with_float64():
    def log_joint(dtype):
        posterior = bayes.fit(X.astype(dtype), Y, weights=np.full(len(Y), 1e4, dtype))
        return np.asarray(gda.log_joint(posterior, X.astype(dtype)))

    with jax.enable_x64(True):
        expected = log_joint(np.float64)
    close(log_joint(np.float32), expected, 1e-4)


def test_under_vmap_an_empty_class_keeps_its_prior_and_a_bad_set_is_nan_alone():
    weights = np.array([Y >= 0, Y < 2, np.where(Y == 2, -1, 1)], np.float32)
    fit = functools.partial(bayes.fit, X, Y)
    posteriors = jax.jit(jax.vmap(lambda own: fit(weights=own)))(weights)
    means, shares = np.asarray(posteriors.means), np.asarray(posteriors.class_prior)
    close(means[0], fit().means, 1e-5)
    close(means[1, 2], X[Y < 2].mean(0), 1e-5)
    close(shares[1], np.array([41, 41, 1]) / 83, 1e-6)
    assert np.isnan(means[2]).all() and np.isnan(shares[2]).all()


def test_update_keeps_the_prior_unless_a_dropped_column_comes_alive():
    early = np.arange(len(Y)) % 2 == 0
    first = bayes.fit(X, Y, weights=early)
    both = bayes.update(first, 2 * X, Y, weights=~early)
    close(bayes.prior_of(both).scales, bayes.prior_of(first).scales, 1e-5)
    x = np.c_[X[:, :2], np.where(early, 0, X[:, 2])]
    both = bayes.update(bayes.fit(x, Y, weights=early), x, Y, weights=~early)
    close(gda.predict_proba(both, x), probabilities(x), 5e-5)


def test_dataframe_columns_are_matched_by_name():
    frame, mean = pd.DataFrame(X, columns=list("abc")), pd.Series([3.0, 1.0, 2.0], list("cab"))
    posterior = bayes.fit(frame, Y, prior=bayes.Prior(mean, mean_strength=40.0))
    expected = (np.array([X[k == Y].sum(0) for k in range(3)]) * 2 + 40 * np.arange(1, 4)) / 120
    close(bayes.update(posterior, frame[list("cba")], Y).means, expected, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prior": bayes.Prior(strength=-1.0)}, "strength must be finite and positive"),
        ({"prior": bayes.Prior(mean=[0.0, 1.0])}, "mean must have one of the shapes"),
        ({"prior": bayes.Prior(scale=np.ones((3, 3)))}, "positive definite"),
        ({"prior": bayes.Jeffreys(), "weights": np.arange(120) >= 37}, "class 0 has 3 rows"),
        ({"weights": np.zeros(120, bool)}, "no rows to scale the prior from"),
        ({"num_classes": 2}, "Row 80 has the label 2"),
        ({"covariance": "tied"}, "shared=True"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        bayes.fit(X, Y, **options)


def test_jeffreys_has_no_evidence():
    with pytest.raises(ValueError, match="improper, so it has no evidence"):
        bayes.log_evidence(bayes.fit(X, Y, prior=bayes.Jeffreys()))
