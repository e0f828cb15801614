"""The model functions in the user's own NumPyro code."""

import functools
import subprocess
import sys

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO
from numpyro.infer.autoguide import AutoNormal
from scipy import stats

import gdajax as gda
from experiments.data import base_data
from gdajax import mcmc
from tests.support import close

KEY = jax.random.key(0)
X, Y = base_data(width=1)


def summary():
    return gda.summarize(X, Y, covariance="diagonal")


@pytest.mark.slow
def test_a_larger_model_learns_a_hyperprior_in_the_users_own_mcmc():
    def larger():
        centre = numpyro.sample("centre", dist.Normal(0.0, 10.0))
        prior = mcmc.Prior(means=dist.Normal(centre, 2.0))
        return mcmc.gaussian_model(given, prior=prior, class_prior=[1, 1, 2], whiten=True)

    given, sampler = (
        summary(),
        MCMC(NUTS(larger), num_warmup=100, num_samples=600, progress_bar=False),
    )
    samples = jax.jit(lambda key: (sampler.run(key), sampler.get_samples())[1])(KEY)
    close(np.mean(samples["centre"]), X.mean(), 0.25)
    close(np.std(samples["centre"]), 2 / 3**0.5, 0.25)
    draws = mcmc.replay(larger, samples)
    close(draws.means, samples["means"], 1e-5)
    close(draws.class_prior, np.tile([0.25, 0.25, 0.5], (600, 1)), 1e-7)
    with pytest.raises(ValueError, match="samples has no 'centre'"):
        mcmc.replay(larger, {"means": samples["means"]})


@pytest.mark.slow
def test_svi_finds_the_posterior_in_whitened_coordinates():
    model = functools.partial(mcmc.gaussian_model, summary(), whiten=True)
    guide = AutoNormal(model)

    @jax.jit
    def fitted(key):
        svi = SVI(model, guide, numpyro.optim.Adam(0.02), Trace_ELBO())
        params = svi.run(key, 600, progress_bar=False).params
        return Predictive(model, guide=guide, params=params, num_samples=500)(key)["means"]

    means, exact = np.asarray(fitted(KEY)), gda.fit(X, Y, covariance="diagonal")
    close(means.mean(0), exact.means, 0.08)
    close(means.std(0) / np.sqrt(exact.variances / 40), 1, 0.3)


def test_predictive_draws_the_plain_model_from_its_prior():
    prior = mcmc.Prior(dist.Normal(5.0, 2.0), mcmc.LKJ(dist.HalfNormal(3.0)))
    model = functools.partial(mcmc.gaussian_model, summary(), prior=prior)
    drawn = jax.jit(Predictive(model, num_samples=5000))(KEY)
    assert stats.kstest(np.ravel(drawn["means"]), stats.norm(5, 2).cdf).pvalue > 0.01
    assert stats.kstest(np.ravel(drawn["scales"]), stats.halfnorm(0, 3).cdf).pvalue > 0.01


def test_numpyro_is_loaded_on_first_use_and_named_when_missing():
    script = """
import sys, gdajax
assert "numpyro" not in sys.modules
sys.modules["numpyro"] = None
gdajax.mcmc
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert 'pip install ".[numpyro]"' in result.stderr.splitlines()[-1]
