"""BIC, AIC, Box's M and Wilks' lambda, against their formulas in SciPy and published values."""

import jax
import numpy as np
import pytest
from scipy import optimize, special, stats
from sklearn.datasets import load_iris

import gdajax as gda
from gdajax.select import aic, bic, box_m, num_parameters, wilks_lambda
from tests.support import KINDS, close, gaussian_log_joint, textbook

X, Y = load_iris(return_X_y=True)
pytestmark = pytest.mark.usefixtures("x64")


def test_parameter_counts_of_the_six_kinds():
    # mclust's counts for VVV, EEE, VVI, EEI, VII and EII, with 3 classes and 4 features.
    for kind, expected in zip(KINDS, (44, 24, 26, 18, 17, 15), strict=True):
        shapes = jax.eval_shape(lambda kind=kind: gda.fit(X, Y, **kind))
        model = jax.tree.map(lambda leaf: np.ones(leaf.shape), shapes)
        assert num_parameters(model) == expected


def test_criteria_follow_the_likelihood_and_count_weights():
    model, rows = gda.fit(X, Y), np.arange(len(Y))
    terms = gaussian_log_joint(*textbook(X, Y), X)[rows, Y]
    close(bic(model, X, Y), -2 * terms.sum() + 44 * np.log(150), 1e-8)
    close(aic(model, X, Y), -2 * terms.sum() + 88, 1e-8)
    weights, x = rows % 3, np.where(rows[:, None] == 0, np.nan, X)
    close(bic(model, x, Y, weights=weights), -2 * weights @ terms + 44 * np.log(150), 1e-8)
    with pytest.raises(ValueError, match="nan in row 0"):
        bic(model, x, Y)


def test_empty_classes_and_dropped_columns_are_not_counted():
    x, y = np.c_[X[:, :3], X[:, 0] + X[:, 1]], np.where(Y == 1, 0, Y)
    assert num_parameters(gda.fit(x, y)) == 1 + 2 * (3 + 6)


def test_counts_beyond_int32_and_of_students():
    width = 54_675
    with jax.enable_x64(False):
        shapes = jax.eval_shape(lambda x: gda.fit(x, [0, 0, 1, 1]), np.zeros((4, width), "f"))
        model = jax.tree.map(lambda leaf: np.ones(leaf.shape, "f"), shapes)
        exact = 1 + 2 * (width + width * (width + 1) // 2)
        student = gda.Student(model, np.float32([4, np.inf]))
        mixture = gda.Mixture(model, np.float32([[0.5, 0.5]]), np.float32([1]), False)
        for counted, expected in (model, exact), (student, exact + 1), (mixture, exact):
            assert num_parameters(counted) == expected
            close(jax.jit(num_parameters)(counted), expected, 0, rtol=1e-6)
        close(jax.jit(lambda: 1.0 * num_parameters(model))(), exact, 0, rtol=1e-6)
    student = gda.Student(gda.fit(X, Y), np.full(3, 5.0))
    deviance = -2 * np.asarray(gda.log_joint(student, X))[np.arange(len(Y)), Y].sum()
    close(bic(student, X, Y), deviance + 47 * np.log(150), 1e-8)


def box(x, y):
    freedom, (k, d) = np.bincount(y) - 1, (y.max() + 1, x.shape[1])
    own, pooled = (np.linalg.slogdet(textbook(x, y, shared=s)[2])[1] for s in (False, True))
    m = freedom @ (pooled - own)
    c = (
        ((1 / freedom).sum() - 1 / freedom.sum())
        * (2 * d * d + 3 * d - 1)
        / (6 * (d + 1) * (k - 1))
    )
    df = (k - 1) * d * (d + 1) / 2
    return m, m * (1 - c), df, box_tail(m, freedom, d)


def box_tail(m, freedom, d):
    """The tail of the beta prime distribution that has the first three moments of M."""
    df, signs = np.r_[freedom, freedom.sum()][:, None], np.r_[0 * freedom + 1, -1][:, None]
    halves = (df - np.arange(d)) / 2
    mean = (signs * df * (np.log(df / 2) - special.digamma(halves))).sum()
    variance, third = (
        (signs * (-df) ** r * special.polygamma(r - 1, halves)).sum() for r in (2, 3)
    )

    def fitted(b):
        return stats.betaprime((b - 1) / ((b - 2) * variance / mean**2 - 1), b)

    least = 3 + mean**2 / variance
    b = optimize.brentq(lambda b: fitted(b).stats("s") - third / variance**1.5, least, 1e6)
    return fitted(b).sf(m / mean * fitted(b).mean())


def wilks(x, y):
    """For three classes, where (1 − √Λ)/√Λ is a multiple of an F variable."""
    (n, d), within = x.shape, textbook(x, y, shared=True, unbiased=False)[2][0]
    ratio = np.linalg.det(within) / np.linalg.det(np.cov(x.T, ddof=0))
    f = (ratio**-0.5 - 1) * (n - d - 2) / d
    return ratio, f, 2 * d, 2 * (n - d - 2), stats.f.sf(f, 2 * d, 2 * (n - d - 2))


def test_iris_gives_the_familiar_figures():
    close(box_m(X, Y)[:3], [146.66, 140.94, 20], 0.005)
    close(wilks_lambda(X, Y)[:4], [0.023439, 199.145, 8, 288], 0, rtol=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("test", "formula"), [(box_m, box), (wilks_lambda, wilks)])
def test_statistics_equal_their_formulas(test, formula):
    shuffled = np.random.default_rng(0).permutation(Y)
    for y in (Y, shuffled):
        close(test(X, y), formula(X, y), 0, rtol=1e-7)
    close(test(X * [1e-6, 1, 1e9, 1] + [0, 1e5, 0, 0], shuffled), formula(X, shuffled), 0, 1e-7)
    redundant = np.c_[X[:, :2], X[:, 0] + X[:, 1], np.full(len(Y), 0.1)]
    close(test(redundant, shuffled), formula(X[:, :2], shuffled), 0, rtol=1e-7)
    weights = np.arange(len(Y)) % 3
    repeated = X.repeat(weights, 0), shuffled.repeat(weights)
    close(test(X, shuffled, weights=weights), formula(*repeated), 0, rtol=1e-7)


def test_a_singular_covariance_is_named():
    x = X.copy()
    x[Y == 1, 0] = 0.5
    with pytest.raises(ValueError, match="class 1 is singular: a column is constant"):
        box_m(x, Y)
    with pytest.raises(ValueError, match="pooled covariance is singular"):
        wilks_lambda(np.c_[X[:, :3], Y], Y)
    with pytest.raises(ValueError, match="two or more classes"):
        wilks_lambda(X, 0 * Y, num_classes=3)
