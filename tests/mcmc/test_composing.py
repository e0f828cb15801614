"""What a larger model relies on: the whole density, its derivative, and the prior's draws."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.infer import MCMC, NUTS, Predictive
from numpyro.infer.util import log_density
from scipy import special, stats

import gdajax as gda
from gdajax import bayes, mcmc
from tests.support import close, random_data

KEY = jax.random.key(0)
X, Y = random_data(n=24, d=3)
STATED = mcmc.Prior(dist.Normal(5.0, 2.0), mcmc.LKJ(dist.HalfNormal(3.0)))
CONJUGATE = bayes.Prior(mean=1.0, scale=1.5, mean_strength=0.7)


def whitened_density(model, points):
    return log_density(model, (), {}, points)[0]


def white_points(model, count):
    trace = lambda: handlers.trace(handlers.seed(model, 0)).get_trace()  # noqa: E731
    sites = jax.eval_shape(lambda: {n: s["value"] for n, s in trace().items() if "white" in n})
    rng = np.random.default_rng(0)
    return {name: rng.normal(size=(count, *site.shape)) for name, site in sites.items()}


@pytest.mark.slow
def test_the_density_integrates_to_the_evidence_without_the_dropped_columns(x64):
    x, y = random_data(n=150, d=2)
    narrow, wide = 50 * x, np.c_[50 * x[:, 0], np.full(150, 3.0), 50 * x[:, 1]]
    model = functools.partial(mcmc.gaussian_model, prior=bayes.Prior(), whiten=True)
    points = white_points(functools.partial(model, gda.summarize(X, Y)), 4000)
    density = functools.partial(whitened_density, functools.partial(model, gda.summarize(wide, y)))
    logs = jax.jit(jax.vmap(density))(points)
    logs -= sum(stats.norm.logpdf(p).reshape(4000, -1).sum(1) for p in points.values())
    evidence = bayes.log_evidence(bayes.fit(narrow, y))
    assert logs.mean() < evidence
    close(special.logsumexp(logs) - np.log(4000), evidence, 0.08)


@pytest.mark.slow
@pytest.mark.parametrize("prior", [STATED, CONJUGATE], ids=["LKJ", "conjugate"])
def test_the_derivative_through_latent_rows_is_the_true_one(prior, x64):
    direction = np.random.default_rng(1).normal(size=X.shape)

    def model(t):
        return mcmc.gaussian_model(gda.summarize(X + t * direction, Y), prior=prior, whiten=True)

    point = jax.tree.map(lambda p: p[0], white_points(lambda: model(0.0), 1))
    slope = jax.jit(
        lambda t: jax.jvp(lambda t: whitened_density(lambda: model(t), point), (t,), (1.0,))
    )
    close(slope(0.0)[1], (slope(1e-6)[0] - slope(-1e-6)[0]) / 2e-6, 1e-5)


@pytest.mark.parametrize(
    "prior",
    [
        None,
        mcmc.Prior(means=dist.Normal()),
        mcmc.Prior(dist.Normal(), mcmc.InverseWishart()),
        mcmc.Prior(dist.Normal(), mcmc.Hierarchical()),
        bayes.Prior(mean=0.0, scale=1.0),
    ],
)
def test_a_default_prior_is_refused_for_latent_rows_but_not_for_traced_ones(prior):
    def model(shift):
        summary = gda.summarize(X + shift, Y, covariance="diagonal")
        return handlers.seed(mcmc.gaussian_model, 0)(summary, prior=prior).means.sum()

    assert jax.eval_shape(model, 0.0).shape == ()
    with pytest.raises(ValueError, match="State the prior in full"):
        jax.eval_shape(jax.grad(model), 0.0)


@pytest.mark.slow
def test_predictive_draws_the_whitened_model_from_its_prior():
    hierarchy = mcmc.Hierarchical(dist.Gamma(9.0, 1.0), STATED.covariances)
    options = {"prior": mcmc.Prior(STATED.means, hierarchy), "whiten": True}
    options["class_prior"] = dist.Dirichlet(np.array([1.0, 2.0, 3.0]))
    model = functools.partial(mcmc.gaussian_model, gda.summarize(X, Y), **options)
    drawn = jax.device_get(jax.jit(Predictive(model, num_samples=3000))(KEY))
    centre, strength = drawn["raw_scales"][:, 0, 0], drawn["raw_strength"]
    for values, truth in (
        (drawn["means"].ravel(), stats.norm(5, 2)),
        (centre, stats.halfnorm(0, 3)),
        (drawn["raw_correlations"][:, 0, 2, 0], stats.beta(2.5, 2.5, -1, 2)),
        (strength, stats.gamma(9)),
        (drawn["class_prior"][:, 1], stats.beta(2, 4)),
        (
            stats.chi2(strength + 2).cdf(strength * (centre / drawn["scales"][:, 1, 0]) ** 2),
            stats.uniform(),
        ),
    ):
        assert stats.kstest(values, truth.cdf).pvalue > 0.002


def test_the_prior_alone_needs_no_rows():
    model = functools.partial(mcmc.prior_model, num_classes=2, num_features=2, shared=True)
    drawn = jax.jit(Predictive(functools.partial(model, prior=STATED), num_samples=3000))(KEY)
    assert stats.kstest(np.ravel(drawn["means"]), stats.norm(5, 2).cdf).pvalue > 0.01
    assert stats.kstest(drawn["scales"][:, 0, 1], stats.halfnorm(0, 3).cdf).pvalue > 0.01
    with pytest.raises(ValueError, match="nothing can scale a default prior"):
        model()
    with pytest.raises(TypeError, match="either the Stats"):
        mcmc.prior_model(prior=STATED)


@pytest.mark.slow
def test_a_billion_rows_mix_in_the_users_sampler_and_keep_their_likelihood_in_an_elbo():
    summary = gda.summarize(X, Y, covariance="diagonal", weights=np.full(len(Y), 4e7))
    model = functools.partial(mcmc.gaussian_model, summary, whiten=True)
    sampler = MCMC(NUTS(model), num_warmup=150, num_samples=400, progress_bar=False)
    draws = jax.jit(lambda key: (sampler.run(key), sampler.get_samples())[1])(KEY)
    close(np.std(draws["white_means"]), 1, 0.1)
    point = {name: jnp.zeros_like(v[0]) for name, v in draws.items() if "white" in name}
    evidence = bayes.log_evidence(bayes.from_stats(summary))
    close(jax.jit(lambda p: whitened_density(handlers.seed(model, 0), p))(point), evidence, 0, 1e-5)
