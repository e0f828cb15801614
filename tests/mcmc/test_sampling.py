"""NUTS end to end. Runs of one shape share a compiled sampler."""

import functools
import warnings

import arviz
import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import special, stats
from sklearn.datasets import load_iris

import gdajax as gda
from experiments.data import base_data
from gdajax import bayes, mcmc
from gdajax.bayes.diagnostics import convergence
from tests.support import close, gaussian_log_joint

KEY = jax.random.key(0)
X, Y = base_data()
SHORT = {"num_warmup": 200, "num_draws": 1000, "num_chains": 2, "progress_bar": False}


def sample(*data, sampler=mcmc.sample, **options):
    """A run that is too short to be sure of R-hat ≤ 1.01, but otherwise healthy."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", gda.ConvergenceWarning)
        draws, info = sampler(KEY, *data, **SHORT | options)
    assert info.max_r_hat < 1.05 and info.min_ess > 100, info
    assert not np.any(info.diverging) and not np.any(info.saturated), info
    return draws, info


def probabilities(draws, x):
    return np.asarray(bayes.predictive(draws, x).probabilities)


def within_monte_carlo_error(draws, expected):
    draws = np.asarray(draws, float).reshape(*draws.shape[:2], -1)
    errors = draws.std((0, 1)) / np.sqrt([arviz.ess(q, method="mean") for q in draws.T.mT])
    close((draws.mean((0, 1)) - np.ravel(expected)) / errors, 0, 4.5)


@pytest.fixture(scope="module")
def base():
    return sample(X, Y)


@pytest.mark.slow
def test_a_conjugate_prior_recovers_the_exact_posterior():
    x, y, prior = X[::5], Y[::5], bayes.Prior(strength=6.0, mean_strength=2.0)
    draws, exact = sample(x, y, prior=prior)[0], bayes.fit(x, y, prior=prior)
    centre = bayes.mean(exact)
    within_monte_carlo_error(draws.means, centre.means)
    within_monte_carlo_error(draws.covariances, centre.covariances)
    within_monte_carlo_error(draws.class_prior, centre.class_prior)
    squares = (np.asarray(draws.means) - np.asarray(centre.means)) ** 2
    within_monte_carlo_error(squares, centre.variances / exact.mean_strength[:, None])


@pytest.mark.slow
def test_simulation_based_calibration_under_jit_and_vmap():
    """The rank of the truth among the draws is uniform. The last data set has a NaN cell."""
    sets, n, rng = 160, 12, np.random.default_rng(0)
    means, scales = 2 * rng.normal(size=(sets, 2, 2)), rng.lognormal(0, 0.5, (sets, 2, 2))
    correlations, share = 2 * rng.beta(2, 2, (sets, 2)) - 1, rng.beta(4, 4, sets)
    y = (rng.random((sets, n)) < share[:, None]).astype(np.int32)
    own, x = (np.arange(sets)[:, None], y), rng.normal(size=(sets, n, 2))
    x[..., 1] = correlations[own] * x[..., 0] + np.sqrt(1 - correlations[own] ** 2) * x[..., 1]
    x = (means[own] + scales[own] * x).astype(np.float32)
    x[-1, 0, 0] = np.nan

    def run(key, x, y):
        draws, info = mcmc.sample(
            key,
            x,
            y,
            prior=mcmc.Prior(dist.Normal(0.0, 2.0), mcmc.LKJ(dist.LogNormal(0.0, 0.5))),
            class_prior=dist.Dirichlet(np.full(2, 4.0)),
            num_classes=2,
            num_warmup=50,
            num_draws=57,
            num_chains=1,
            max_tree_depth=4,
        )
        return draws.means, draws.covariances, draws.class_prior[..., 1:]

    drawn = jax.device_get(jax.jit(jax.vmap(run))(jax.random.split(KEY, sets), x, y))
    assert all(np.isnan(part[-1]).all() and np.isfinite(part[:-1]).all() for part in drawn)
    sds = np.sqrt(drawn[1].diagonal(0, -2, -1))
    drawn = drawn[0], sds, drawn[1][..., 0, 1] / sds.prod(-1), drawn[2]
    for values, truth in zip(drawn, (means, scales, correlations, share[:, None]), strict=True):
        ranks = (values[:-1, 0, ::3] < truth[:-1, None]).sum(1)  # In 0..19.
        assert stats.chisquare(np.bincount(ranks.ravel() // 4, minlength=5)).pvalue > 0.005


@pytest.mark.slow
@pytest.mark.parametrize(
    "change", [lambda x: x * [1e-6, 1, 1e9], lambda x: x + [1.7e9, 0, 0]], ids=["units", "offset"]
)
def test_raw_columns_mix_as_standardised_ones_do(base, change):
    draws, info = sample(change(X), Y)
    close(probabilities(draws, change(X)), probabilities(base[0], X), 0.03)
    assert np.mean(info.num_steps) < 1.5 * np.mean(base[1].num_steps)


@pytest.mark.slow
def test_deleted_rows_statistics_and_a_class_without_rows():
    weights = (Y < 2).astype(np.float32)
    x = np.where(weights[:, None] == 0, np.nan, X)
    summary = gda.summarize(x, Y, weights=weights, num_classes=3)
    draws, _ = sample(summary, target_accept_prob=0.95)
    within_monte_carlo_error(draws.class_prior, np.array([41, 41, 1]) / 83)
    within_monte_carlo_error(draws.means[:, :, 2], X[Y < 2].mean(0))


@pytest.mark.slow
def test_a_billion_rows_mix_in_float32():
    draws, _ = sample(X, Y, weights=np.full(len(Y), 1e7))
    fitted, means = gda.fit(X, Y, unbiased=False), np.asarray(draws.offsets)
    close(means.std((0, 1)) / np.sqrt(fitted.variances / 4e8), 1, 0.2)
    close(np.mean(draws.covariances, (0, 1)), fitted.covariances, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "column",
    [np.full(len(Y), 0.1), X[:, 0] + X[:, 1], np.where(Y == 2, 2.5, X[:, 2])],
    ids=["constant", "dependent", "constant in a class"],
)
def test_degenerate_columns(column):
    x = np.c_[X[:, :2], column]
    draws, _ = sample(x, Y)
    redundant = np.linalg.matrix_rank(x - x.mean(0)) == 2
    assert np.asarray(draws.kept_features)[0, 0].tolist() == [True, True, not redundant]
    assert (probabilities(draws, x).argmax(1) == Y).mean() > (0.8 if redundant else 0.9)


def test_poor_chains_warn_and_the_bar_counts_steps(capsys):
    with pytest.warns(gda.ConvergenceWarning, match="diverged: raise target_accept_prob") as caught:
        _, info = mcmc.sample(KEY, X, Y, **SHORT | {"progress_bar": True}, target_accept_prob=0.01)
    assert caught[0].filename == __file__
    assert not info.converged and info.num_divergent > 0
    assert "1200/1200" in capsys.readouterr().err


def test_diagnostics_equal_arvizs():
    rng = np.random.default_rng(0)
    draws = rng.standard_t(3, size=(2, 300, 4))
    for step in range(1, 300):
        draws[:, step] += [0, 0.9, -0.5, 0.3] * draws[:, step - 1]
    draws[0, :, 3] *= 3
    draws = np.round(64 * draws) / 64  # With ties, which are exact in both float types.
    r_hat, ess = convergence(draws)
    close(r_hat, [arviz.rhat(q) for q in draws.T.mT], 1e-4)
    close(ess, [arviz.ess(q) for q in draws.T.mT], 0, rtol=0.02)


def test_conversion_to_arviz(base):
    draws, info = base
    data = mcmc.to_arviz(draws, info, x=X, y=Y)
    assert data.posterior["means"].dims == ("chain", "draw", "class", "feature")
    close(arviz.rhat(data, var_names=["scales"])["scales"], info.r_hat["scales"], 1e-3)
    close(data.sample_stats["n_steps"], info.num_steps, 0)
    last = (np.asarray(a)[1, -1] for a in (draws.class_prior, draws.means, draws.covariances))
    expected, own = gaussian_log_joint(*last, X), (np.arange(len(Y)), Y)
    close(data.log_likelihood["rows"][1, -1], expected[own], 1e-4)
    conditional = mcmc.pointwise_log_likelihood(draws, X, Y, conditional=True)
    close(np.asarray(conditional)[1, -1], special.log_softmax(expected, 1)[own], 1e-4)
    # With weak priors, LOO's effective number of parameters is near the 29 that there are.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # The farthest row's Pareto k is noisy.
        loo = arviz.loo(data)
    close(loo.p_loo if hasattr(loo, "p_loo") else loo.p, 29, 5)


@pytest.mark.slow
def test_a_bounded_prior_is_sampled_in_plain_coordinates():
    x, y = 1e3 * X[:10, :1], np.zeros(10, int)
    prior = mcmc.Prior(dist.Uniform(0.0, 2.4e3), mcmc.LKJ(dist.Uniform(0.0, 3e3)))
    draws, _ = sample(x, y, prior=prior, covariance="diagonal")
    means, sds = np.meshgrid(np.arange(2, 2.4e3, 4), np.arange(5, 3e3, 10))
    weights = special.softmax(stats.norm(means[..., None], sds[..., None]).logpdf(x[:, 0]).sum(-1))
    within_monte_carlo_error(draws.means, (weights * means).sum())
    within_monte_carlo_error(np.sqrt(draws.variances), (weights * sds).sum())


@pytest.mark.slow
def test_the_mixture_starts_from_em_and_finds_the_modes():
    x, y = X[:, :2] - 2.5 * np.eye(3, 2)[Y] + np.array([[8, 0], [-8, 0], [0, 0]])[Y], Y // 2
    draws, info = sample(x, y, sampler=mcmc.sample_mixture, num_components=(2, 1), shared=True)
    assert isinstance(draws, gda.Mixture) and draws.means.shape == (2, 1000, 2, 2, 2)
    assert (probabilities(draws, x).argmax(1) == y).all()
    # So far apart, the assignments are certain and the weights are Beta(44, 44).
    mixing = np.asarray(draws.mixing)
    within_monte_carlo_error((mixing[..., 0, 0] - 0.5) ** 2, stats.beta(44, 44).var())
    assert (mixing[..., 1, :] == [1, 0]).all()

    def swapped(leaf):
        own = leaf.shape[2:3] == (4,)
        return np.stack([leaf[0], leaf[1][:, [1, 0, 2, 3]]]) if own else leaf

    parts = jax.tree.map(swapped, jax.device_get(draws.components))
    mixing = np.stack([mixing[0], np.stack([mixing[1, :, 0, ::-1], mixing[1, :, 1]], 1)])
    switched = mcmc.to_arviz(gda.Mixture(parts, mixing, draws.class_prior, True)).posterior
    assert arviz.rhat(switched["means"].values[:, :, 0, 0, 0]) > 1.5
    assert not {"means", "scales", "mixing"} & set(info.r_hat)
    for name in ("class_means", "class_scales", "sorted_mixing"):
        close(arviz.rhat(switched[name].values[:, :, 0, 0]), info.r_hat[name][0, 0], 1e-3)


@pytest.mark.slow
def test_no_component_is_narrower_than_the_recording_step():
    x, y = load_iris(return_X_y=True)
    x, y = x[:50, 2:], y[:50]
    with warnings.catch_warnings(action="ignore", category=gda.ConvergenceWarning):
        draws, _ = mcmc.sample_mixture(KEY, x, y, num_components=2, **SHORT | {"num_draws": 200})
    assert np.min(draws.variances) > 0.999 * 0.1**2 / 12
    # 29 of these rows have one width, and a spike on it would gain them over 50.
    own = np.sum(np.mean(mcmc.pointwise_log_likelihood(draws, x, y), (0, 1)))
    assert own < gda.log_density(gda.fit(x, y), x).sum() + 15


def lkj(**parts):
    return mcmc.Prior(covariances=mcmc.LKJ(**parts))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"prior": bayes.Jeffreys()}, TypeError, "for bayes.fit"),
        ({"prior": mcmc.LKJ()}, TypeError, r"mcmc.Prior\(covariances"),
        ({"prior": mcmc.Prior(means=1.0)}, TypeError, "NumPyro distribution"),
        ({"prior": lkj(scales=dist.Normal())}, ValueError, "scales must be continuous and within"),
        ({"prior": lkj(correlations=dist.LKJ(3))}, ValueError, "correlations must be"),
        ({"prior": lkj(scales=dist.HalfNormal(np.ones(2)))}, ValueError, r"shape \(3, 3\)"),
        ({"prior": lkj(scales=dist.Uniform()), "whiten": True}, ValueError, "whiten=False"),
        (
            {"prior": mcmc.Prior(covariances=mcmc.Hierarchical()), "shared": True},
            ValueError,
            "pool",
        ),
        ({"class_prior": [0.5, 0.5]}, ValueError, "class_prior must have shape"),
        ({"covariance": gda.LowRank(1)}, ValueError, "Bayesian fits take"),
        ({"num_classes": 2}, ValueError, "Row 80 has the label 2"),
        ({"num_chains": 0}, ValueError, "num_chains"),
        ({"num_draws": 10**12}, ValueError, "GB of memory"),
        ({"max_tree_depth": 40}, ValueError, "at most 20"),
        ({"target_accept_prob": 1.0}, ValueError, "between 0 and 1"),
    ],
)
def test_bad_options_are_named(options, error, message):
    with pytest.raises(error, match=message):
        mcmc.sample(KEY, X, Y, **options)


def test_bad_data_are_named():
    run = functools.partial(mcmc.sample, KEY)
    with pytest.raises(ValueError, match="nan in row 7, column 0"):
        run(np.where(np.arange(len(Y))[:, None] == 7, np.nan, X), Y)
    with pytest.raises(ValueError, match="improper: within class 1.*InverseWishart"):
        run(np.c_[X[:, :2], np.where(Y == 1, X[:, 0], X[:, 2])], Y)
    with pytest.raises(TypeError, match="needs the labels"):
        run(X)
    with pytest.raises(ValueError, match="fixes the labels"):
        run(gda.summarize(X, Y), shared=True)
    for option in {"covariance": "full"}, {"shared": False}, {"num_classes": 9}:
        with pytest.raises(ValueError, match="fixes the labels"):
            run(gda.summarize(X, Y, covariance="diagonal", shared=True), **option)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"prior": bayes.Prior()}, TypeError, "must be an mcmc.Prior"),
        ({"mixing_prior": -1.0}, ValueError, "one number, positive"),
        ({"mixing_prior": dist.Dirichlet(np.ones(2))}, ValueError, "must be a number"),
        ({"y": np.eye(3)[Y]}, ValueError, "takes labels"),
    ],
)
def test_bad_mixture_options_are_named(options, error, message):
    with pytest.raises(error, match=message):
        mcmc.sample_mixture(KEY, X, **{"y": Y, "num_components": (2, 1, 2)} | options)
