"""Drawn statistics, against the Wishart's moments, SciPy's distributions and summarised rows."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import gdajax as gda
from gdajax._kernels.variates import chi_squared
from gdajax.simulate import linear_error, sample_stats
from gdajax.simulate.statistics import as_kind, sample_counts
from tests.support import KINDS, close, random_data

KEY, DRAWS = jax.random.key(0), 20_000
KEYS = jax.random.split(KEY, DRAWS)
X, Y = random_data(d=4, k=2)


@functools.cache
def truth_of(name):
    if name == "dropped":
        return gda.fit(np.c_[X[:, :2], X[:, 0] - X[:, 1], np.ones(len(X))] + 1.7e9, Y)
    return gda.fit(X, Y, covariance=gda.LowRank(2) if name == "low rank" else name)


@jax.jit
def many(truth, counts):
    return jax.vmap(lambda key: sample_stats(key, truth, counts))(KEYS)


def has_mean(values, expected):
    values = np.asarray(values, np.float64)
    bound = 4.5 * values.std(0) / len(values) ** 0.5 + 1e-5
    assert (np.abs(values.mean(0) - expected) <= bound).all()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["full", "dropped", "diagonal", "low rank"])
def test_the_moments_are_those_of_independent_normals_and_wisharts(name):
    truth = truth_of(name)
    for counts in np.int32([[2, 3], [4, 30], [2**24 + 1, 10**9 + 7]]):
        drawn = many(truth, counts)
        close(np.float64(drawn.count_parts[0]).sum(0), counts, 0)
        for k, (n, sigma) in enumerate(zip(counts, np.float64(truth.covariances), strict=True)):
            mean = np.float64(drawn.offsets[:, k] - truth.offsets[k][None]) * n**0.5
            scatter = np.float64(drawn.covariance.entries[:, k]) * n
            assert n > 4 or (np.linalg.eigvalsh(scatter)[:, -n] < 1e-4).all()
            scatter = (scatter - (n - 1) * sigma) / (n - 1) ** 0.5
            pairs = np.einsum("ik,jl->ijkl", sigma, sigma)
            has_mean(mean, 0)
            has_mean(scatter, 0)
            has_mean(mean[:, :, None] * mean[:, None], sigma)
            has_mean(scatter * mean[:, :, None], 0)
            has_mean(np.einsum("nij,nkl->nijkl", scatter, scatter), pairs + pairs.swapaxes(2, 3))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["full", "diagonal", "low rank"])
def test_every_kind_describes_the_same_data_set(name):
    full = sample_stats(KEY, truth_of(name), [3, 9])
    for kind in KINDS[3], KINDS[4]:
        drawn, reduced = sample_stats(KEY, truth_of(name), [3, 9], **kind), as_kind(full, **kind)
        close(drawn.offsets, full.offsets, 1e-6)
        close(drawn.covariance.entries, reduced.covariance.entries, 1e-5)


def test_reduced_statistics_are_those_of_summarize():
    full = gda.summarize(X, Y)
    for kind in KINDS[1], KINDS[5], {"covariance": "EEI", "shared": False}:
        reduced, direct = as_kind(full, **kind), gda.summarize(X, Y, **kind)
        jax.tree.map(lambda a, b: close(a, b, 1e-5), reduced, direct)
    with pytest.raises(ValueError, match="do not determine"):
        as_kind(reduced, "full", True)


def test_fitted_error_rates_are_those_of_summarised_rows():
    truth, y = truth_of("full"), np.repeat([0, 1], [4, 7])
    kind = {"covariance": "diagonal", "shared": True}

    def both(key):
        rows = gda.summarize(gda.sample_features(key, truth, y), y, **kind)
        pair = jax.tree.map(lambda *a: jnp.stack(a), rows, sample_stats(key, truth, [4, 7], **kind))
        return jax.vmap(lambda own: linear_error(gda.estimate(own, strict=True), truth))(pair)

    assert stats.ks_2samp(*np.asarray(jax.jit(jax.vmap(both))(KEYS)).T).pvalue > 0.001


def test_empty_and_small_classes():
    truth = truth_of("full")
    drawn = sample_stats(KEY, truth, [0, 1])
    close(drawn.covariance.entries, 0, 0)
    close(drawn.offsets[0], 0, 0)
    close(drawn.mean_weight, gda.summarize(X[:1], [1]).mean_weight, 0)
    fit = jax.jit(jax.vmap(lambda own: gda.estimate(own, strict=True).class_prior[0]))
    assert np.isnan(fit(many(truth, np.int32([4, 30])))).all()
    assert not np.isnan(fit(many(truth, np.int32([12, 30])))).any()


def test_a_wide_truth_makes_no_square_matrix():
    wide = gda.from_moments(np.zeros((2, 200_000)), [1.0, 4.0], covariance="spherical")
    drawn = sample_stats(KEY, wide, [5, 10], covariance="spherical")
    close(drawn.covariance.entries, [0.8, 3.6], 0, 0.01)


def test_a_truth_fitted_to_wide_rows_keeps_its_dependent_columns():
    rows = X[:12, :2] @ np.random.default_rng(0).normal(size=(2, 130))
    with warnings.catch_warnings(action="ignore"):
        truth = gda.fit(rows, Y[:12], shared=True, regularizer=gda.Ridge(0.1))
    drawn = sample_stats(KEY, truth, [10**9, 10**9], covariance="diagonal")
    sampled = gda.sample_features(KEY, truth, np.zeros(20_000, int))
    close(drawn.covariance.entries[0], np.var(np.float64(sampled), 0), 0, 0.05)


def test_bad_input_is_named_or_gives_nan():
    truth = truth_of("full")
    for counts in [-1, 3], [2.5, 3], [np.nan, 3], [3]:
        with pytest.raises(ValueError, match="counts must"):
            sample_stats(KEY, truth, counts)
    assert np.isnan(many(truth, np.int32([-1, 3])).counts).all()
    with pytest.raises(TypeError, match="sample_stats needs Gaussian classes.*Student"):
        sample_stats(KEY, gda.Student(truth, jnp.array([3.0, 3.0])), [3, 3])


def test_chi_squared_draws_have_their_distribution(dtype):
    freedom = np.array([1, 2, 3, 10, 2000, 1e9], dtype)
    draws = np.float64(jax.jit(chi_squared)(KEY, np.tile(freedom, (100_000, 1))))
    for own, df in zip(draws.T, freedom, strict=True):
        assert stats.kstest(own, stats.chi2(float(df)).cdf).pvalue > 0.001


@pytest.mark.parametrize("n", [0, 1, 7, 300, 10**9 + 7])
def test_class_sizes_are_multinomial(n):
    prior = np.float32([0.7, 0, 1e-8, 0.05, 0.25, 0])
    counts = np.asarray(jax.vmap(sample_counts, (0, None, None))(KEYS, prior, n))
    assert (counts.sum(1) == n).all() and not counts[:, prior == 0].any()
    jitter = np.random.default_rng(0).uniform(size=DRAWS)
    for own, p in zip(counts.T, np.float64(prior), strict=True):
        uniform = stats.binom.cdf(own - 1, n, p) + jitter * stats.binom.pmf(own, n, p)
        assert stats.kstest(uniform, "uniform").pvalue > 0.001
    assert (sample_counts(KEY, np.nan * prior, n) == -1).all()
