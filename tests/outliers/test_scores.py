import jax
import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import roc_auc_score

import gdajax as gda
from gdajax import outliers
from tests.support import LDA, NAIVE_BAYES, QDA, close, over_kinds, random_data, textbook


def distances(means, covariances, x):
    gaps = x[:, None] - means
    return np.einsum("nki,kij,nkj->nk", gaps, np.linalg.inv(covariances), gaps)


def relative(prior, means, covariances, x):
    gaps = means - prior @ means
    total = np.tensordot(prior, covariances, 1) + (prior * gaps.T) @ gaps
    background = distances((prior @ means)[None], total[None], x)[:, 0]
    return distances(means, covariances, x).min(1) - background


def hotelling(squares, rows, freedom, width):
    spare = freedom - width + 1
    return stats.f.sf(squares * rows / (rows + 1) * spare / (freedom * width), width, spare)


@pytest.mark.slow
@over_kinds([QDA, LDA, NAIVE_BAYES])
def test_scores_match_the_definitions(kind):
    x, y = random_data()
    params, (prior, means, covariances) = gda.fit(x, y, **kind), textbook(x, y, **kind)
    squares, rows = distances(means, covariances, 2 * x), np.bincount(y)
    if kind is NAIVE_BAYES:
        params = gda.from_moments(means, covariances.diagonal(0, 1, 2), **kind)
        expected = stats.chi2.sf(squares, 4)
    else:
        expected = hotelling(squares, rows, len(y) - 3 if kind["shared"] else rows - 1, 4)
    close(outliers.p_values(params, 2 * x), expected, 1e-30, rtol=1e-3)
    expected = relative(prior, means, covariances, 2 * x)
    close(outliers.relative_mahalanobis(gda.fit(x, y, **kind), 2 * x), expected, 2e-4)


def test_the_divisor_and_the_scale_of_fractional_weights_change_no_p_value():
    x, y = random_data()
    expected = outliers.p_values(gda.fit(x, y), x)
    close(outliers.p_values(gda.fit(x, y, unbiased=False), x), expected, 1e-5)
    close(outliers.p_values(gda.fit(x, y, weights=np.full(90, 1e-3)), x), expected, 1e-5)
    # Whole weights are repeats, and by a thousand million the parameters are as good as known.
    _, means, covariances = textbook(x, y, unbiased=False)
    found = outliers.p_values(gda.fit(x, y, weights=np.full(90, 1e9)), x)
    close(found, stats.chi2.sf(distances(means, covariances, x), 4), 1e-5)


@pytest.mark.parametrize("width", [4, 8], ids=["dense", "stacked"])
def test_the_background_of_a_low_rank_model_keeps_every_class_axis(width):
    x, y = random_data(d=width)
    params = gda.fit(x, y, covariance=gda.LowRank(2))
    moments = (np.asarray(a, float) for a in (params.class_prior, params.means, params.covariances))
    close(outliers.relative_mahalanobis(params, x), relative(*moments, x), 2e-4)


def test_missing_cells_lose_their_degrees_of_freedom():
    x, y = random_data()
    params, (_, means, covariances) = gda.fit(x, y), textbook(x, y)
    rows = np.bincount(y)
    observed = np.array([[1, 0, 1, 1], [0, 1, 0, 0], [0, 0, 0, 0]], bool)
    found = outliers.p_values(params, np.where(observed, x[:3], np.nan), observed=observed)
    for row, seen in enumerate(observed[:2]):
        squares = distances(means[:, seen], covariances[:, seen][:, :, seen], x[[row]][:, seen])
        close(found[row], hotelling(squares[0], rows, rows - 1, seen.sum()), 1e-5)
    close(found[2], 1, 0)


def test_dropped_columns_empty_classes_and_bad_rows():
    x, y = random_data()
    x[:, 3] = 0.1
    params = gda.fit(x, y, num_classes=3, weights=1.0 * (y != 2))
    _, means, covariances = textbook(x[:, :3], y)
    rows = np.bincount(y)
    expected = hotelling(distances(means, covariances, x[:, :3]), rows, rows - 1, 3) * [1, 1, 0]
    x[0, 3], x[1, 0] = 1.0, np.nan
    found, scores = outliers.p_values(params, x), outliers.relative_mahalanobis(params, x)
    close(found[2:], expected[2:], 1e-5)
    squares = np.asarray(gda.mahalanobis_sq(params, x[:1]))
    close(found[:1], hotelling(squares, rows, rows - 1, 3), 0, rtol=1e-3)
    assert found[0].max() < 0.01 and np.abs(scores[2:]).max() < 100
    close(scores[0], outliers.relative_mahalanobis(params, np.r_[x[0, :3], 0.1]), 1e-4)
    assert np.isnan(found[1]).all() and np.isnan(scores[1])


def test_in_many_dimensions_p_values_are_uniform_and_the_relative_score_is_sharper():
    rng, width = np.random.default_rng(0), 400
    means = 6 * np.eye(2, width)
    params = gda.from_moments(means, 1.0, covariance="spherical", shared=True)
    x = rng.normal(size=(2000, width)) + np.repeat([means[0], means.mean(0)], 1000, 0)
    p, is_outlier = np.asarray(outliers.p_values(params, x)), np.arange(2000) >= 1000
    close(p[:, 0], stats.chi2.sf(((x - means[0]) ** 2).sum(1), width), 2e-4)
    assert stats.kstest(p[:1000, 0], "uniform").pvalue > 0.01
    assert roc_auc_score(is_outlier, -p.max(1)) < 0.7
    assert roc_auc_score(is_outlier, outliers.relative_mahalanobis(params, x)) > 0.95


def test_gradients_are_finite_at_a_mean_and_with_symmetric_classes():
    params = gda.from_moments(np.eye(3), np.eye(3), shared=True)

    def total(params, x):
        return outliers.p_values(params, x).sum() + outliers.relative_mahalanobis(params, x).sum()

    grads = jax.jit(jax.grad(total, (0, 1)))(params, np.eye(3))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(grads))
    assert np.any(grads[1])
