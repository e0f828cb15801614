"""Summaries of draws, against NumPy over each draw's own scores."""

import jax
import numpy as np
import pytest
from scipy import special, stats

import gdajax as gda
from experiments.data import base_data
from gdajax import bayes
from tests.support import close, gaussian_log_joint

X, Y = base_data()
QUERY = 1.5 * X[::12]


@pytest.fixture(scope="module")
def posterior():
    return bayes.fit(X, Y)


@pytest.fixture(scope="module")
def draws(posterior):
    return bayes.sample(jax.random.key(0), posterior, 200)


def scipy_joints(draws, columns=slice(None)):
    shares, means, covariances = jax.device_get((draws.class_prior, draws.means, draws.covariances))
    parts = zip(shares, means[..., columns], covariances[..., columns, columns], strict=True)
    return np.array([gaussian_log_joint(*part, QUERY[:, columns]) for part in parts])


@pytest.fixture(scope="module")
def joints(draws):
    return scipy_joints(draws)


@pytest.mark.slow
def test_probabilities_are_averaged_by_default(draws, joints):
    result = bayes.predictive(draws, QUERY)
    close(result.probabilities, special.softmax(joints, -1).mean(0), 1e-5)
    close(result.effective_draws, 200, 1e-2)


def test_averaged_densities_tend_to_the_predictive_and_report_their_sample(
    posterior, draws, joints
):
    result = bayes.predictive(draws, QUERY, average="densities")
    close(result.probabilities, special.softmax(special.logsumexp(joints, 0), -1), 1e-5)
    weights = special.softmax(special.logsumexp(joints, -1), 0)
    close(result.effective_draws, 1 / (weights**2).sum(0), 0, rtol=1e-3)
    close(result.probabilities, gda.predict_proba(posterior, QUERY), 0.05)
    assert np.max(bayes.predictive(draws, QUERY + 20, average="densities").effective_draws) < 5


def test_intervals_and_entropies(draws, joints):
    each = special.softmax(joints, -1)
    close(bayes.credible_interval(draws, QUERY, mass=0.8), np.quantile(each, [0.1, 0.9], 0), 1e-5)
    total, noise = stats.entropy(each.mean(0), axis=-1), stats.entropy(each, axis=-1).mean(0)
    close(bayes.uncertainty(draws, QUERY), [total, noise, total - noise], 1e-5)


def test_missing_cells_another_prior_and_two_axes_of_draws(draws):
    chains = jax.tree.map(lambda leaf: leaf.reshape(2, 100, *leaf.shape[1:]), jax.device_get(draws))
    observed, prior = np.array([True, True, False]), np.array([0.7, 0.3, 0])
    query = np.where(observed, QUERY, np.nan)
    result = bayes.predictive(chains, query, observed=observed, class_prior=prior)
    odds = np.exp(scipy_joints(draws, slice(2))) / np.asarray(draws.class_prior)[:, None] * prior
    close(result.probabilities, (odds / odds.sum(-1, keepdims=True)).mean(0), 1e-5)


def test_bad_arguments_are_named(posterior, draws):
    with pytest.raises(ValueError, match="no axis of draws"):
        bayes.predictive(posterior, QUERY)
    with pytest.raises(TypeError, match=r"returns \(draws, info\)"):
        bayes.uncertainty((draws, None), QUERY)
    with pytest.raises(ValueError, match="between 0 and 1"):
        bayes.credible_interval(draws, QUERY, mass=90)
    with pytest.raises(ValueError, match="'probabilities' or 'densities'"):
        bayes.predictive(draws, QUERY, average="mean")
    with pytest.raises(ValueError, match="GB of memory"):
        bayes.sample(jax.random.key(0), posterior, 10**12)
