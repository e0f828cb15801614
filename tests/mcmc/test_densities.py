"""Both sets of coordinates give the textbook joint density, with every constant."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.flatten_util import ravel_pytree
from numpyro import handlers
from numpyro.distributions.transforms import biject_to
from numpyro.infer.util import potential_energy
from scipy import special, stats

import gdajax as gda
from gdajax import bayes, mcmc
from gdajax.mcmc._blocks import lower_triangle
from tests.support import (
    CENTROIDS,
    DIAGONAL_LDA,
    LDA,
    NAIVE_BAYES,
    QDA,
    SPHERICAL_QDA,
    close,
    gaussian_log_joint,
    random_data,
    textbook,
)

pytestmark = pytest.mark.usefixtures("x64")

X, Y = random_data(n=24, d=3)
X = X * [3.0, 1.0, 0.5] + 2
STEP, POINTS = 1e-5, 3
FLAT = stats.dirichlet(np.ones(3)).logpdf(np.ones(3) / 3)


def latent_shapes(model):
    def shapes():
        trace = handlers.trace(handlers.seed(model, 0)).get_trace()
        return {
            name: biject_to(site["fn"].support).inv(site["value"])
            for name, site in trace.items()
            if site["type"] == "sample" and not site["is_observed"]
        }

    return jax.tree.map(lambda s: np.zeros(s.shape), jax.eval_shape(shapes))


def evaluate(model, free):
    """The log-density at unconstrained coordinates, and the value of every site."""

    def value(site):
        if site["name"] in free:
            return biject_to(site["fn"].support)(free[site["name"]])
        return None

    trace = handlers.trace(handlers.substitute(model, substitute_fn=value)).get_trace()
    values = {name: site["value"] for name, site in trace.items()}
    return -potential_energy(model, (), {}, free), values


def excess_over(textbook_density, model):
    """At a few points, the model's log-density less the textbook's, on the same coordinates.

    `textbook_density` takes the sites' values. It returns the parameters that it is a density of,
    and its logarithm; the Jacobian comes from central differences.
    """
    zeros, unravel = ravel_pytree(latent_shapes(model))
    moves = STEP * np.r_[np.zeros((1, len(zeros))), np.eye(len(zeros)), -np.eye(len(zeros))]
    points = 0.7 * np.random.default_rng(0).normal(size=(POINTS, 1, len(zeros))) + moves
    function = jax.jit(jax.vmap(lambda point: evaluate(model, unravel(point))))
    logs, values = jax.device_get(function(points.reshape(-1, len(zeros))))
    excess = []
    for first in range(0, len(logs), len(moves)):
        sites = [{name: v[first + i] for name, v in values.items()} for i in range(len(moves))]
        ahead, behind = np.split(np.array([textbook_density(s)[0] for s in sites[1:]]), 2)
        jacobian = np.linalg.slogdet((ahead - behind) / (2 * STEP))[1]
        excess.append(logs[first] - jacobian - textbook_density(sites[0])[1]())
    return np.array(excess)


def assert_textbook(textbook_density, model):
    for whiten in (True, False):
        excess = excess_over(textbook_density, functools.partial(model, whiten=whiten))
        close(excess, 0, 1e-5)


def dense(scales, correlations=None):
    correlations = np.eye(scales.shape[-1]) if correlations is None else correlations
    return scales[..., None] * correlations * scales[..., None, :]


def entries(covariance, kind):
    """The free entries of a covariance matrix."""
    if kind == "full":
        return covariance[np.tril_indices(len(covariance))]
    return covariance.diagonal()[: 1 if kind == "spherical" else None]


def lkj_density(covariance, kind, scale_prior, eta):
    """Of `entries`. For a full matrix, dΣ = 2^d·Π σ^d·dσ·dR (Barnard, McCulloch and Meng)."""
    sds = np.sqrt(entries(covariance, "diagonal" if kind == "full" else kind))
    total = (scale_prior.logpdf(sds) - (len(sds) if kind == "full" else 1) * np.log(sds)).sum()
    if kind == "full":
        total += (eta - 1) * np.linalg.slogdet(covariance / np.outer(sds, sds))[1]
        # The volume of Lewandowski, Kurowicka and Joe's C-vine, whose level k has d − k betas.
        counts = np.arange(1, len(sds))
        shapes = eta + (counts - 1) / 2
        total -= counts @ ((2 * shapes - 1) * np.log(2) + special.betaln(shapes, shapes))
    return total - len(sds) * np.log(2)


def wishart_density(covariance, kind, mean, strength):
    """Of `entries`, under the conjugate prior with this mean, worth `strength` rows."""
    if kind == "full":
        return stats.invwishart(strength + len(mean) + 1, strength * mean).logpdf(covariance)
    values = strength * (len(mean) if kind == "spherical" else 1)
    prior = stats.invgamma(values / 2 + 1, scale=values * entries(mean, kind) / 2)
    return prior.logpdf(entries(covariance, kind)).sum()


def gaussian_density(x, kind, log_prior, extra=lambda site: []):
    structure = kind["covariance"]

    def density(site):
        means, shares = site["means"], site["class_prior"]
        covariances = dense(site["scales"], site.get("correlations"))
        own = covariances[:1] if kind["shared"] else covariances
        free = [means.ravel(), shares[1:], *(entries(c, structure) for c in own), *extra(site)]

        def log_density():
            rows = gaussian_log_joint(shares, means, covariances, x)[np.arange(len(Y)), Y]
            return rows.sum() + log_prior(site, own)

        return np.concatenate(free), log_density

    return density


def model_of(x, kind, **options):
    return functools.partial(mcmc.gaussian_model, gda.summarize(x, Y, **kind), **options)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "width"), [(QDA, 3), (NAIVE_BAYES, 3), (QDA, 1)])
def test_the_default_prior_is_as_documented(kind, width):
    x = X[:, :width]
    _, means, pooled = textbook(x, Y, shared=True)
    unit = np.sqrt(pooled[0].diagonal())
    reach = 2 * np.sqrt(unit**2 + ((means - x.mean(0)) ** 2).max(0))

    def log_prior(site, own):
        scales = stats.invgamma(2, scale=unit)
        total = sum(lkj_density(c, kind["covariance"], scales, 2) for c in own) + FLAT
        return total + stats.norm(x.mean(0), reach).logpdf(site["means"]).sum()

    assert_textbook(gaussian_density(x, kind, log_prior), model_of(x, kind))


@pytest.mark.slow
@pytest.mark.parametrize("kind", [LDA, CENTROIDS])
def test_given_priors_are_in_the_units_of_the_data(kind):
    def log_prior(site, own):
        total = lkj_density(own[0], kind["covariance"], stats.halfnorm(scale=2), 3.5)
        total += stats.dirichlet([1, 2, 3]).logpdf(site["class_prior"])
        return total + stats.t(4, 1, 3).logpdf(site["means"]).sum()

    covariances = mcmc.LKJ(dist.HalfNormal(2.0), dist.LKJCholesky(3, 3.5))
    prior = mcmc.Prior(dist.StudentT(4.0, 1.0, 3.0), covariances)
    model = model_of(X, kind, prior=prior, class_prior=dist.Dirichlet(np.array([1.0, 2.0, 3.0])))
    assert_textbook(gaussian_density(X, kind, log_prior), model)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [QDA, DIAGONAL_LDA, SPHERICAL_QDA])
def test_a_conjugate_prior_is_the_one_of_bayes(kind):
    def log_prior(site, own):
        total = sum(wishart_density(c, kind["covariance"], 1.5 * np.eye(3), 2.5) for c in own)
        for mean, covariance in zip(site["means"], np.resize(own, (3, 3, 3)), strict=True):
            total += stats.multivariate_normal(np.ones(3), covariance / 0.7).logpdf(mean)
        return total + stats.dirichlet([2, 2, 2]).logpdf(site["class_prior"])

    model = model_of(X, kind, prior=bayes.Prior(1.0, 1.5, 2.5, 0.7, 2.0))
    assert_textbook(gaussian_density(X, kind, log_prior), model)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [QDA, SPHERICAL_QDA])
def test_the_hierarchy_is_a_wishart_about_a_learned_centre(kind):
    structure = kind["covariance"]

    def centre(site):
        root = site.get("raw_correlations", np.eye(3)[None])[0]
        return dense(site["raw_scales"][0] * np.ones(3), root @ root.T)

    def log_prior(site, own):
        strength = site["raw_strength"]
        total = sum(wishart_density(c, structure, centre(site), strength) for c in own)
        total += lkj_density(centre(site), structure, stats.halfnorm(scale=2), 2)
        total += stats.gamma(3, scale=2).logpdf(strength) + FLAT
        return total + stats.norm(0, 5).logpdf(site["means"]).sum()

    def extra(site):
        return [entries(centre(site), structure), site["raw_strength"][None]]

    hierarchy = mcmc.Hierarchical(dist.Gamma(3.0, 0.5), mcmc.LKJ(dist.HalfNormal(2.0)))
    model = model_of(X, kind, prior=mcmc.Prior(dist.Normal(0.0, 5.0), hierarchy))
    assert_textbook(gaussian_density(X, kind, log_prior, extra), model)


@pytest.mark.slow
def test_redundant_columns_leave_the_density_as_it_was():
    wide = np.c_[X[:, 0], 2 * X[:, 0], X[:, 1], np.full(len(X), 0.1), X[:, 2]]
    narrow_model, wide_model = (model_of(x, QDA, whiten=True) for x in (X, wide))
    kept, rng = np.array([0, 2, 4]), np.random.default_rng(1)
    small, large = (
        np.asarray(lower_triangle(np.arange(t * 1.0)[None, None], d), int)[0, 0]
        for d, t in ((3, 6), (5, 15))
    )
    below = np.tril_indices(3)
    narrow = jax.tree.map(lambda z: rng.normal(size=(4, *z.shape)), latent_shapes(narrow_model))
    padded = narrow | {
        "white_means": np.zeros((4, 3, 5)),
        "white_covariances": np.zeros((4, 3, 1, 15)),
    }
    padded["white_means"][..., kept] = narrow["white_means"]
    moved = narrow["white_covariances"][..., small[below]]
    padded["white_covariances"][..., large[np.ix_(kept, kept)][below]] = moved
    (logs, values), (wide_logs, wide_values) = (
        jax.device_get(jax.jit(jax.vmap(functools.partial(evaluate, model)))(free))
        for model, free in ((narrow_model, narrow), (wide_model, padded))
    )
    # The coordinates that are not used keep their standard normal densities.
    close(wide_logs - logs, 3 * (2 + 9) * stats.norm.logpdf(0), 1e-8)
    close(wide_values["scales"][..., kept], values["scales"], 1e-10)
    close(wide_values["means"][..., 1], 2 * values["means"][..., 0], 1e-8)
    with pytest.raises(ValueError, match=r"Columns \[1, 3\]"):
        wide_model(whiten=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "shared", "sizes"),
    [("full", False, (2, 1, 2)), ("diagonal", "class", (2, 2, 2)), ("spherical", True, (2, 2, 2))],
)
def test_the_mixture_sums_out_its_assignments(kind, shared, sizes):
    used = np.arange(2) < np.array(sizes)[:, None]
    owners = {False: used, "class": np.tile([True, False], (3, 1)), True: np.eye(1, 6, dtype=bool)}
    weights = np.arange(len(Y)) % 3

    def density(site):
        means, mixing, shares = site["means"], site["mixing"], site["class_prior"]
        covariances = dense(site["scales"], site.get("correlations"))
        own = covariances[owners[shared].reshape(3, 2)]
        free = [means[used].ravel(), shares[1:], mixing[used[:, 1], 1]]

        def log_density():
            total = stats.norm(0, 5).logpdf(means[used]).sum() + FLAT
            total += stats.beta(3, 3).logpdf(mixing[used[:, 1], 1]).sum()
            for covariance in own:
                total += wishart_density(covariance, kind, 1.5 * np.eye(3), 2.5)
            for k, size in enumerate(sizes):
                parts = shares[k] * mixing[k, :size], means[k, :size], covariances[k, :size]
                rows = special.logsumexp(gaussian_log_joint(*parts, X[k == Y]), 1)
                total += weights[k == Y] @ rows
            return total

        return np.concatenate(free + [entries(c, kind) for c in own]), log_density

    unit = {"full": np.eye(3), "diagonal": np.ones(3), "spherical": np.array(1.0)}[kind]
    covariances = 4 * (unit if shared is True else np.array([unit] * 6))
    parts = gda.from_moments(X[:6], covariances, covariance=kind, shared=shared is True)
    start = gda.Mixture(parts, jnp.asarray(used / used.sum(1)[:, None]), np.ones(3) / 3, shared)
    model = functools.partial(
        mcmc.mixture_model,
        np.where(weights[:, None] == 0, np.nan, X),
        Y,
        start,
        num_components=sizes,
        prior=mcmc.Prior(dist.Normal(0.0, 5.0), mcmc.InverseWishart(1.5, 2.5)),
        mixing_prior=3.0,
        weights=weights,
    )
    assert_textbook(density, model)
