"""The manual's recipes, each against the same model in plain NumPyro."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC, NUTS

from tests.support import close
from tests.test_docs import RECIPES, run_blocks

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def page():
    names = {}
    run_blocks(RECIPES, names)
    return type("Page", (), names)


def plain_joint(rows):
    """Sample LDA's parameters under the page's prior, and give log p(row, class) `(n, 2)`."""
    shares = numpyro.sample("class_prior", dist.Dirichlet(np.ones(2)))
    means = numpyro.sample("means", dist.Normal(0.0, 5.0).expand((2, 2)).to_event())
    scales = numpyro.sample("sds", dist.LogNormal(0.0, 1.0).expand((2,)).to_event())
    root = numpyro.sample("root", dist.LKJCholesky(2, 2.0))
    numpyro.deterministic("scales", jnp.stack([scales, scales]))
    numpyro.deterministic("correlations", jnp.stack([root @ root.T] * 2))
    gaussians = dist.MultivariateNormal(means, scale_tril=scales[:, None] * root)
    return gaussians.log_prob(rows[:, None]) + jnp.log(shares)


def observe(rows, y):
    numpyro.factor("rows", plain_joint(rows)[np.arange(len(y)), y].sum())


def site_effects(page):
    effects = numpyro.sample("effects", dist.Normal().expand((3, 2)).to_event())
    observe(page.shifted - effects[page.site], page.y)


def measurement_error(page):
    true = numpyro.sample("true", dist.ImproperUniform(dist.constraints.real, (), page.x.shape))
    numpyro.sample("measured", dist.Normal(true, page.errors), obs=page.measured)
    observe(true, page.y)


def noisy_labels(page):
    rate, joint = numpyro.sample("rate", dist.Beta(2.0, 18.0)), plain_joint(page.x)
    right, wrong = (joint[np.arange(60), y] for y in (page.reported, 1 - page.reported))
    numpyro.factor("rows", jnp.logaddexp(right + jnp.log1p(-rate), wrong + jnp.log(rate)).sum())


def missing_cells(page):
    flat = dist.ImproperUniform(dist.constraints.real, (), page.holes[0].shape)
    observe(jnp.asarray(page.x).at[page.holes].set(numpyro.sample("cells", flat)), page.y)


def posterior(model):
    sampler = MCMC(NUTS(model), num_warmup=300, num_samples=1200, progress_bar=False)
    return jax.jit(lambda key: (sampler.run(key), sampler.get_samples())[1])(jax.random.key(0))


def agree(ours, theirs):
    """The means and the variances, within Monte Carlo error."""
    centre = np.mean(theirs, 0)
    for power in 1, 2:
        both = [(np.asarray(draws, float) - centre) ** power for draws in (ours, theirs)]
        sizes = [np.minimum(effective_sample_size(v[None]), len(v)) for v in both]
        assert min(size.min() for size in sizes) > 50
        errors = np.sqrt(sum(v.var(0) / size for v, size in zip(both, sizes, strict=True)))
        close((both[0].mean(0) - both[1].mean(0)) / errors, 0, 4.5)


@pytest.mark.parametrize("plain", [site_effects, measurement_error, noisy_labels, missing_cells])
def test_recipe(page, plain):
    ours, theirs = posterior(getattr(page, plain.__name__)), posterior(lambda: plain(page))
    agree(*(draws.pop("correlations")[:, 0, 0, 1] for draws in (ours, theirs)))
    assert len(common := ours.keys() & theirs.keys()) == 4
    for name in common:
        agree(ours[name], theirs[name])


def test_blackjax_on_the_log_density(page):
    theirs = posterior(lambda: observe(page.x, page.reported))
    agree(page.draws.means[100:], theirs["means"])
    agree(np.sqrt(page.draws.variances[100:]), theirs["scales"])
