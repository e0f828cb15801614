import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import gdajax as gda
from gdajax.models.student import log_mean_square
from tests.support import close, random_data, textbook

X, Y = random_data()
PRIOR, MEANS, SCALES = textbook(X, Y)


def student(df, dtype=np.float32):
    params = gda.from_moments(MEANS.astype(dtype), SCALES.astype(dtype), class_prior=PRIOR)
    return gda.Student(params, jnp.asarray(df, dtype))


def scipy_densities(df, columns=slice(None)):
    parts = zip(MEANS[:, columns], SCALES[:, columns][:, :, columns], df, strict=True)
    return np.stack([stats.multivariate_t(*part).logpdf(X[:, columns]) for part in parts], -1)


@pytest.mark.parametrize("df", [[0.5, 3, 19.9], [20, 500, 1e6], [1, 1e5, np.inf]])
def test_log_density_equals_scipys(df, dtype):
    actual = gda.log_likelihood(student(df, dtype), X.astype(dtype))
    close(actual, scipy_densities(df), 1e-8 if dtype == np.float64 else 3e-5)


def test_marginals_keep_the_degrees_of_freedom():
    observed, df = np.array([True, False, True, True]), [2, 5, 1e6]
    actual = gda.log_likelihood(student(df), np.where(observed, X, np.nan), observed=observed)
    close(actual, scipy_densities(df, observed), 3e-5)


def test_distances_of_draws_follow_the_f_distribution():
    model = student([2, 6, 1e7])
    x, y = map(np.asarray, gda.sample(jax.random.key(0), model, 100_000))
    for k, df in enumerate(np.asarray(model.df, float)):
        gaps = x[y == k] - MEANS[k]
        distances = (np.linalg.solve(SCALES[k], gaps.T) * gaps.T).sum(0)
        assert stats.kstest(distances / 4, stats.f(4, df).cdf).pvalue > 0.01
    assert np.isnan(model.covariances[0]).all()
    close(model.covariances[1], 1.5 * SCALES[1], 1e-5)


def test_chi_square_draws_hold_at_any_degrees_of_freedom():
    df = np.array([0.3, 7, 1.9e4, 2.1e4, 2e7], np.float32)
    logs = jax.jit(log_mean_square)(jax.random.key(1), np.tile(df[:, None], 4000))
    for own, drawn in zip(df.astype(float), np.asarray(logs, float), strict=True):
        assert stats.kstest(own * np.exp(drawn), stats.chi2(own).cdf).pvalue > 0.01
