"""Weights and Haufe patterns, against scikit-learn and the dense formulas."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import special
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LinearRegression

import gdajax as gda
from gdajax.scoring.linear import haufe_patterns, linear_weights
from tests.support import CENTROIDS, DIAGONAL_LDA, LDA, close, random_data

X, Y = random_data()
CASES = {
    "full": (4, 3, LDA),
    "two classes": (4, 2, LDA),
    "more classes than columns": (2, 5, DIAGONAL_LDA),
    "spherical": (4, 3, CENTROIDS),
    "low rank": (4, 3, {"covariance": gda.LowRank(1), "shared": True}),
    "wide": (200, 3, LDA | {"regularizer": gda.Ridge(0.5)}),
}


@pytest.mark.slow
@pytest.mark.parametrize(("width", "count", "options"), CASES.values(), ids=CASES)
def test_they_follow_the_dense_formulas(width, count, options, x64):
    x, y = random_data(d=width, k=count)
    x = x * np.geomspace(0.1, 10, width) + 5
    params = gda.fit(x, y, **options)
    weights, intercepts = map(np.asarray, linear_weights(params))
    scores = x @ weights.T + intercepts
    close(special.log_softmax(scores, 1), gda.log_posterior(params, x), 1e-8)
    between = np.cov(np.asarray(params.means).T, aweights=params.class_prior, ddof=0)
    total = np.asarray(params.covariances[0]) + between
    inverse = np.linalg.pinv(weights @ total @ weights.T, 1e-10)
    close(haufe_patterns(params), inverse @ weights @ total, 1e-8)
    w = np.arange(90) % 3
    slopes = LinearRegression(tol=1e-10).fit(scores, x, sample_weight=w).coef_.T
    close(haufe_patterns(params, x, weights=w), slopes, 1e-8)


def test_the_weights_are_scikit_learns():
    peer = LinearDiscriminantAnalysis(solver="lsqr").fit(X, Y)
    found = linear_weights(gda.fit(X, Y, shared=True, unbiased=False))
    close(found.weights - found.weights[:1], peer.coef_ - peer.coef_[:1], 1e-5)
    close(found.intercepts - found.intercepts[0], peer.intercept_ - peer.intercept_[0], 1e-5)


@pytest.mark.slow
def test_units_dropped_columns_and_empty_classes():
    plain, scales = gda.fit(X, Y, shared=True), np.array([1e-6, 1, 1e6, 1])
    x = np.c_[X * scales + [0, 1.7e9, 0, 0], np.full(90, 0.1), 2 * X[:, 3]]
    frame = pd.DataFrame(x, columns=list("abcdef"))
    params = gda.fit(frame, Y, shared=True, num_classes=4)
    weights, intercepts = linear_weights(params)
    close(weights[:3, :4] * scales, linear_weights(plain).weights, 1e-4)
    assert not weights[:, 4:].any() and not weights[3].any() and intercepts[3] == -np.inf
    expected = np.asarray(haufe_patterns(plain))
    expected = np.pad(np.c_[expected, np.zeros(3), 2 * expected[:, 3]], ((0, 1), (0, 0)))
    for rows in None, frame[list("fedcba")]:
        close(haufe_patterns(params, rows) / np.r_[scales, 1, 1], expected, 1e-4)


def test_collinear_means_give_patterns_along_their_line():
    line = np.array([0.3, 0.7, 0.1])
    params = gda.from_moments(np.outer([0, 1, 2], line), np.eye(3), shared=True)
    close(haufe_patterns(params), np.outer([-0.5, 0, 0.5], line) / (line @ line), 1e-5)
    x = X + 30 * X[:, :1]
    reduced = gda.reduce_rank(gda.fit(x, Y, shared=True), 1)
    for rows in None, x:
        spreads = np.linalg.svd(haufe_patterns(reduced, rows), compute_uv=False)
        assert spreads[1] < 1e-5 * spreads[0] and spreads[0] < 100 * x.std()


def test_batch_axes():
    models = [gda.fit(x, Y, **DIAGONAL_LDA) for x in (X, X**2)]
    both = jax.tree.map(lambda *leaves: jnp.stack(leaves), *models)
    for read in lambda m: linear_weights(m).weights, haufe_patterns, lambda m: haufe_patterns(m, X):
        close(read(both), [read(model) for model in models], 1e-5)


def test_bad_input_is_named():
    params = gda.fit(X, Y, **DIAGONAL_LDA)
    for read in linear_weights, haufe_patterns:
        with pytest.raises(ValueError, match=f"{read.__name__} needs a linear model"):
            read(gda.fit(X, Y, covariance="diagonal"))
        with pytest.raises(TypeError, match="Expected a Params, not Student"):
            read(gda.Student(params, jnp.full(3, 5.0)))
    with pytest.raises(ValueError, match=r"shape \(n, 4\)"):
        haufe_patterns(params, X[:, :3])
    with pytest.raises(ValueError, match="nan in row 3, column 1"):
        haufe_patterns(params, np.where(X[3, 1] == X, np.nan, X))
    with pytest.raises(ValueError, match="no x is given"):
        haufe_patterns(params, weights=Y)
