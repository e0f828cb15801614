"""The default outlier score against its formula, out of fold, and on real data."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import gdajax as gda
from experiments import conformal as experiments
from experiments.data import base_data
from gdajax import conformal
from tests.own_model import Laplace
from tests.support import close, gaussian_log_joint, random_data, reference, textbook

X, Y = random_data()
KEY = jax.random.key(0)
naive_bayes = functools.partial(gda.fit, covariance="diagonal")


def between(prior, means, covariances, x):
    """½·(d/r)·R from dense matrices."""
    pooled, centred = np.tensordot(prior, covariances, 1), means - means.mean(0)

    def squares(rows, matrix):
        return (rows * (rows @ np.linalg.inv(matrix))).sum(-1)

    background = squares(x - means.mean(0), pooled + centred.T @ centred / len(means))
    relative = squares(x[:, None] - means, pooled).min(1) - background
    return 0.5 * x.shape[1] / min(len(means) - 1, x.shape[1]) * relative


@gda.pytree
class Wrapper(gda.Model):
    inner: gda.Model
    origin = property(lambda self: self.inner.origin)
    class_prior = property(lambda self: self.inner.class_prior)

    def scorer(self, *, relative):
        return self.inner.scorer(relative=relative)


def test_the_score_follows_its_formula():
    # The last class has no rows, and the last column is not observed.
    params, kept = gda.fit(X, Y, num_classes=4), X[:, :3]
    parts = textbook(kept, Y)
    expected = between(*parts, kept) - special.logsumexp(gaussian_log_joint(*parts, kept), 1)
    close(conformal.outlier_scores(params, X, observed=np.arange(4) < 3), expected, 1e-4, 1e-5)


def test_other_models_use_their_own_density_and_the_gaussians_that_they_hold():
    params, (prior, means, covariances) = naive_bayes(X, Y), textbook(X, Y, "diagonal")
    student = gda.Student(params, jnp.full(3, 4.0))
    mixture = gda.Mixture.of(params, [[1, 0, 3]])
    for model, expected in (
        (student, between(prior, means, covariances, X)),
        (Wrapper(mixture), between([0.25, 0.75], means[::2], covariances[::2], X)),
        (Laplace.fit(X, Y), 0),
    ):
        found = conformal.outlier_scores(model, X) + gda.log_density(model, X)
        close(found, expected, 1e-4, rtol=1e-5)


def test_far_rows_are_flagged_in_every_direction():
    x, y = base_data(rows=100)
    rare = np.where(y == 2, 0.02, 1)
    x = x + 100 * (y == 2)[:, None] * np.eye(3)[2]
    params = naive_bayes(x, y, weights=rare)
    directions = np.random.default_rng(0).normal(size=(100, 3))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    usual = np.max(conformal.outlier_scores(params, x))
    for reach in 8, 1e4, 1e10, 1e30:
        rows = x[y == 2].mean(0) + reach * np.tile(directions, (3, 1))
        assert np.min(conformal.outlier_scores(params, rows)) > usual
    assert np.isnan(conformal.outlier_scores(params, np.where(x > 0, np.nan, np.inf))).all()


def test_out_of_fold_scores_are_those_of_refits():
    weights = np.arange(len(Y)) % 4
    folds = np.asarray(gda.select.stratified_folds(KEY, Y, num_folds=3, weights=weights))
    refits = [naive_bayes(X, Y, weights=weights * (folds != fold)) for fold in range(3)]
    expected = np.choose(folds, [conformal.outlier_scores(model, X) for model in refits])
    for method, options in (
        (naive_bayes, {"weights": weights}),
        (functools.partial(lambda x, y, **bound: naive_bayes(x, y, **bound), weights=weights), {}),
        (naive_bayes, {"weights": weights, "folds": folds}),
        (
            lambda key, x, y, weights: (naive_bayes(x, y, weights=weights), key),
            {"weights": weights},
        ),
    ):
        found = conformal.kfold_outlier_scores(KEY, method, X, Y, num_folds=3, **options)
        close(found, expected, 1e-4, rtol=1e-5)


def test_sentence_embeddings():
    data = reference("more/intents")
    with pytest.warns(gda.PrecisionWarning):
        model = gda.fit(data["x_train"], data["y_train"], shared=True)
    found = experiments.intents(model, data)
    assert found["set size"].max() < 1.5 and found["outliers flagged"].min() > 0.88
    # Of 751 ranks, 744 are covered and 37 raise an alarm.
    for name, expected in ("coverage", 744 / 751), ("false alarms", 37 / 751):
        error = np.sqrt(2 * expected * (1 - expected) / 750 / experiments.SPLITS)
        close(found[name].mean(), expected, 3 * error)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::gdajax.PrecisionWarning")
def test_a_pixel_never_lit_in_training_does_not_outrank_unseen_digits():
    natural, added = experiments.unlit_pixels(shared=True)
    assert all(shares.mean() < 0.2 for shares in added.values())
    assert len(natural["conformal.outlier_scores"]) > 30
    assert np.median(natural["conformal.outlier_scores"]) < 0.5
    assert np.median(natural["outliers.relative_mahalanobis"]) < 0.5


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::gdajax.PrecisionWarning")
def test_out_of_fold_scores_keep_the_rate_that_the_training_rows_own_scores_break():
    found = {name: one.mean(0) for name, one in experiments.unseen_digits(shared=True).items()}
    assert 0.03 < found["out of fold"][0] < 0.06 < found["in sample"][0]
    assert found["out of fold"][1] > 0.5
