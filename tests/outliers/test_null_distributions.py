"""Every p-value is uniform when its null hypothesis holds."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import gdajax as gda
from gdajax._kernels.tails import ENDLESS, ScaledF
from gdajax.outliers.scores import p_values
from gdajax.select import box_m, wilks_lambda
from gdajax.simulate import permutation_test
from tests.support import KINDS, LDA, NAIVE_BAYES, QDA, close, kind_id

NEW_ROWS = 30


def assert_uniform(p, slack=0.0):
    """The rates under 5% and 50%, to 3.5 standard errors among the data sets on the first axis.

    `slack` is the error in the first rate that an approximation may add.
    """
    p = np.asarray(p).reshape(len(p), -1)
    assert np.isfinite(p).all()
    for level, allowed in (0.05, slack), (0.5, 3 * slack):
        rates = (p <= level).mean(1)
        close(rates.mean(), level, allowed + 3.5 * rates.std() / len(rates) ** 0.5)


def gaussian_rows(count, y, width, covariance="full", seed=0):
    """`count` data sets whose classes have one covariance of that kind, and the same mean."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(count, len(y), width))
    if covariance == "full":
        x = x @ np.linalg.cholesky(0.6 ** np.abs(np.subtract.outer(*[np.arange(width)] * 2))).T
    elif isinstance(covariance, gda.LowRank):
        shape = covariance.rank, width
        x += rng.normal(size=(count, len(y), shape[0])) @ rng.choice([-0.6, 0.6], shape)
    return x if covariance == "spherical" else x * np.exp(rng.normal(size=width))


def own_p_values(rows, width, count=200, observed=None, **options):
    """The p-values of new rows for their own classes, from eager fits of three classes."""
    y = np.arange(rows + NEW_ROWS) % 3
    data = gaussian_rows(count, y, width, options.get("covariance", "full"))
    data += y[:, None] * data.std((0, 1)) * (np.arange(width) < 4)
    fits = (gda.fit(x[:rows], y[:rows], **options) for x in data)
    p = [p_values(fit, x[rows:], observed=observed) for fit, x in zip(fits, data, strict=True)]
    return np.array(p)[:, np.arange(NEW_ROWS), y[rows:]]


def test_f_tails_equal_scipy_s_at_any_degrees_of_freedom(dtype):
    df1, df2, p = np.meshgrid([1, 3.5, 256, 1e6], [1, 47, 1e7, ENDLESS], [1e-9, 0.05, 0.5, 0.999])
    known = df2 == ENDLESS
    f = np.where(known, stats.chi2.isf(p, df1) / df1, stats.f.isf(p, df1, df2))
    f = f.astype(dtype).astype(float)
    expected = np.where(known, stats.chi2.sf(f * df1, df1), stats.f.sf(f, df1, df2))
    tail, slope = jax.jit(lambda f: jax.jvp(ScaledF(jnp.ones_like(f), df1, df2).tail, (f,), (f,)))(
        f
    )
    rtol = 1e-8 if dtype is np.float64 else 1e-3
    close(tail, expected, 0, rtol)
    densities = np.where(known, df1 * stats.chi2.pdf(f * df1, df1), stats.f.pdf(f, df1, df2))
    close(slope, -f * densities, 0, max(rtol, 1e-6))


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS, ids=kind_id)
def test_new_rows_under_the_six_kinds(kind):
    assert_uniform(own_p_values(48, 13, **kind))


def test_new_rows_with_three_rows_behind_each_variance():
    assert_uniform(own_p_values(9, 13, **NAIVE_BAYES))


def test_new_rows_with_missing_cells_fractional_weights_and_the_other_divisor():
    weights = np.random.default_rng(0).uniform(0.3, 1, 48) * np.tile([0.01, 0.008, 0.006], 16)
    options = {"observed": np.arange(13) % 3 > 0, "weights": weights, "unbiased": False}
    assert_uniform(own_p_values(48, 13, **options, **LDA), 0.005)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::gdajax.FallbackWarning")
@pytest.mark.parametrize(
    ("width", "options"),
    [
        (13, {"regularizer": gda.Friedman(0.3, 0.1)}),
        (13, {"covariance": gda.LowRank(2)}),
        (13, {"regularizer": gda.ShrunkenCentroids(1.0), "covariance": "diagonal", "shared": True}),
        (20, QDA),
        (130, LDA),
    ],
    ids=["friedman", "low-rank", "centroids", "fallback", "wide"],
)
def test_new_rows_under_shrunken_fits(width, options):
    assert_uniform(own_p_values(48, width, 100, **options), 0.015)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sizes", "width", "count"), [([4, 5, 9], 3, 2000), ([36] * 10, 24, 300)], ids=["few", "many"]
)
@pytest.mark.parametrize("test", [box_m, wilks_lambda])
def test_classical_tests(test, sizes, width, count):
    y, rng = np.repeat(np.arange(len(sizes)), sizes), np.random.default_rng(0)
    p_value = jax.jit(jax.vmap(lambda x: test(x, y).p_value))
    p = np.asarray(p_value(rng.standard_normal((count, len(y), width), np.float32)))
    # In a few of the small samples a class is singular at working precision.
    assert np.isnan(p).mean() < 0.02
    assert_uniform(p[~np.isnan(p)])


@pytest.mark.slow
def test_wilks_lambda_with_weights_that_differ_by_class():
    y = np.repeat([0, 1, 2], [4, 5, 9])
    weights = np.array([1, 0.7, 0.4])[y]
    test = jax.jit(jax.vmap(partial(wilks_lambda, y=y, weights=weights)))
    assert_uniform(test(gaussian_rows(4000, y, 3)).p_value, 0.005)


def test_permutation_tests():
    y = np.arange(20) % 2

    def p_value(key, x):
        return permutation_test(key, lambda x, y: y @ x[:, 0], x, y, replications=19).p_value

    keys = jax.random.split(jax.random.key(0), 4000)
    p = jax.jit(jax.vmap(p_value))(keys, gaussian_rows(4000, y, 1) ** 3)
    assert_uniform(np.asarray(p) - 1e-6)
