"""The conjugate formulas, against SciPy, MASS and each other."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, special, stats

import gdajax as gda
from gdajax import bayes
from tests.support import KINDS, LDA, QDA, close, over_kinds, random_data, reference

pytestmark = pytest.mark.usefixtures("x64")

X, Y = random_data(n=24, d=3)
MEAN, KAPPA, STRENGTH, ALPHA = np.array([0.3, -0.2, 0.1]), 0.7, 3.5, np.array([1.0, 2.0, 0.5])
SCALES = {
    "full": np.array([[1.5, 0.4, 0.0], [0.4, 1.0, -0.2], [0.0, -0.2, 0.8]]),
    "diagonal": np.array([1.5, 1.0, 0.8]),
    "spherical": np.array(1.2),
}


def prior_for(kind):
    return bayes.Prior(MEAN, SCALES[kind["covariance"]], STRENGTH, KAPPA, ALPHA)


def textbook_posterior(x, y, covariance, shared):
    """m, κ, ν, Ψ and α for each class, from raw sums (Murphy 2007)."""
    n = np.bincount(y, minlength=3)
    kappa = KAPPA + n
    m = np.array([KAPPA * MEAN + x[y == k].sum(0) for k in range(3)]) / kappa[:, None]
    added = np.array([x[y == k].T @ x[y == k] - kappa[k] * np.outer(m[k], m[k]) for k in range(3)])
    added += KAPPA * np.outer(MEAN, MEAN)
    rows = np.full(3, n.sum()) if shared else n
    added = np.array([added.sum(0)] * 3) if shared else added
    if covariance == "full":
        nu, psi = STRENGTH + 4 + rows, STRENGTH * SCALES["full"] + added
    elif covariance == "diagonal":
        nu, psi = STRENGTH + 2 + rows, STRENGTH * SCALES["diagonal"] + added.diagonal(0, 1, 2)
    else:
        nu = 3 * (STRENGTH + rows) + 2
        psi = 3 * STRENGTH * SCALES["spherical"] + added.trace(0, 1, 2)
    return m, kappa, nu, psi, ALPHA + n


def textbook_log_joint(x, y, query, covariance, shared, columns=slice(None)):
    m, kappa, nu, psi, alpha = textbook_posterior(x, y, covariance, shared)
    df, logs = nu - 2 * (covariance == "full"), []
    for k in range(3):
        scale = psi[k] * (1 + 1 / kappa[k]) / df[k]
        if covariance == "diagonal":
            logs.append(stats.t(df[k], m[k], scale**0.5).logpdf(query)[:, columns].sum(-1))
        else:
            scale = scale if covariance == "full" else scale * np.eye(3)
            t = stats.multivariate_t(m[k, columns], scale[columns][:, columns], df[k])
            logs.append(np.atleast_1d(t.logpdf(query[:, columns])))
    return np.stack(logs, -1) + np.log(alpha / alpha.sum())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["iris", "vowel", "crabs", "default_income"])
def test_jeffreys_predictive_is_geissers_rule(name):
    data = reference(name)
    posterior = bayes.fit(data["x_train"], data["y_train"], prior=bayes.Jeffreys())
    actual = gda.predict_proba(posterior, data["x_test"][data["test_rows"]])
    close(actual, data["mass_qda_mle_predictive_exact_posterior"], 1e-8)


@pytest.mark.slow
@over_kinds()
def test_jeffreys_is_the_limit_of_vague_priors(kind):
    posterior = bayes.fit(X, Y, prior=bayes.Jeffreys(), **kind)
    counts = np.bincount(Y)
    freedom = np.full(3, len(Y) - 3) if kind["shared"] else counts - 1
    df = {"full": freedom - 2, "diagonal": freedom, "spherical": 3 * freedom}[kind["covariance"]]
    close(posterior.df, df, 0)
    close(posterior.class_prior, counts / len(Y), 1e-15)
    multiples = (1 + 1 / counts) * (freedom / df if kind["covariance"] == "full" else 1)
    close(posterior.scales, gda.fit(X, Y, **kind).covariances * multiples[:, None, None], 1e-12)


@pytest.mark.slow
@over_kinds()
def test_predictive_and_its_marginals_equal_scipys(kind):
    posterior = bayes.fit(X, Y, prior=prior_for(kind), **kind)
    expected = textbook_log_joint(X, Y, 2 * X, **kind)
    close(gda.log_joint(posterior, 2 * X), expected, 1e-10)
    close(gda.predict_proba(posterior, 2 * X), special.softmax(expected, -1), 1e-10)
    observed = np.array([True, False, True])
    marginal = gda.log_joint(posterior, np.where(observed, 2 * X, np.nan), observed=observed)
    close(marginal, textbook_log_joint(X, Y, 2 * X, columns=observed, **kind), 1e-10)


@pytest.mark.slow
@over_kinds()
def test_evidence_is_the_product_of_sequential_predictives(kind):
    running = bayes.from_prior(prior_for(kind), num_classes=3, num_features=3, **kind)
    close(bayes.log_evidence(running), 0, 1e-12)
    own = scipys = 0
    for i, label in enumerate(Y):
        own += np.asarray(gda.log_joint(running, X))[i, label]
        scipys += textbook_log_joint(X[:i], Y[:i], X[i : i + 1], **kind)[0, label]
        running = bayes.update(running, X[i : i + 1], Y[i : i + 1])
    whole = bayes.fit(X, Y, prior=prior_for(kind), **kind)
    close([own, bayes.log_evidence(running), bayes.log_evidence(whole)], scipys, 1e-9)
    close(gda.log_joint(running, X), gda.log_joint(whole, X), 1e-10)


def within_monte_carlo_error(draws, expected):
    draws = np.asarray(draws)
    assert (
        np.abs(draws.mean(0) - expected) <= 4.5 * draws.std(0) / len(draws) ** 0.5 + 1e-12
    ).all()


def dense(psi):
    return psi if psi.ndim == 3 else psi.reshape(3, -1, 1) * np.eye(3)


@pytest.mark.slow
@over_kinds()
def test_draws_have_the_analytic_moments(kind):
    posterior = bayes.fit(X, Y, prior=prior_for(kind), **kind)
    m, kappa, nu, psi, alpha = textbook_posterior(X, Y, **kind)
    full, psi, nu = kind["covariance"] == "full", dense(psi), nu[:, None, None]
    draws = bayes.sample(jax.random.key(0), posterior, 4000)
    means, covariances = np.asarray(draws.means), np.asarray(draws.covariances)
    divisor = nu - (4 if full else 2)
    expected = psi / divisor
    within_monte_carlo_error(covariances, expected)
    within_monte_carlo_error(np.linalg.inv(covariances), nu * np.linalg.inv(psi))
    variances = (2 * expected**2 / (divisor - 2)).diagonal(0, 1, 2)
    within_monte_carlo_error((covariances - expected).diagonal(0, 2, 3) ** 2, variances)
    within_monte_carlo_error(means, m)
    gaps = means - m
    within_monte_carlo_error(gaps[..., None] * gaps[:, :, None], expected / kappa[:, None, None])
    shares = stats.dirichlet(alpha)
    within_monte_carlo_error(draws.class_prior, shares.mean())
    within_monte_carlo_error((np.asarray(draws.class_prior) - shares.mean()) ** 2, shares.var())
    assert (covariances[:, 0] == covariances[:, 1]).all() == kind["shared"]

    centre = bayes.mean(posterior)
    close(centre.covariances, expected, 1e-12)
    close(centre.means, m, 1e-12)
    close(centre.class_prior, shares.mean(), 1e-12)


@pytest.mark.slow
@over_kinds([QDA, LDA, KINDS[2], KINDS[5]])
def test_predictive_draws_follow_the_predictive(kind):
    posterior = bayes.fit(X, Y, prior=prior_for(kind), **kind)
    x, y = map(np.asarray, gda.sample(jax.random.key(1), posterior, 30_000))
    df, means, scales = map(np.asarray, (posterior.df, posterior.means, posterior.scales))
    for k in range(3):
        t = (x[y == k] - means[k]) / scales[k].diagonal() ** 0.5
        assert stats.kstest(t[:, 2], stats.t(df[k]).cdf).pvalue > 1e-3
        if kind["covariance"] == "diagonal":
            within_monte_carlo_error((t[:, 0] * t[:, 1]) ** 2, (df[k] / (df[k] - 2)) ** 2)


@over_kinds()
def test_mode_maximises_the_posterior_density(kind):
    peak = bayes.mode(bayes.fit(X, Y, prior=prior_for(kind), **kind))
    m, kappa, nu, psi, alpha = textbook_posterior(X, Y, **kind)
    covariances = np.asarray(peak.covariances)

    def loss(multiple):
        sigma, groups = multiple * covariances, range(1 if kind["shared"] else 3)
        total = sum(
            stats.multivariate_normal(m[k], sigma[k] / kappa[k]).logpdf(m[k]) for k in range(3)
        )
        for k in groups:
            if kind["covariance"] == "full":
                total += stats.invwishart(nu[k], psi[k]).logpdf(sigma[k])
            else:
                variances = sigma[k].diagonal()[: np.size(psi[k])]
                total += stats.invgamma(nu[k] / 2, scale=psi[k] / 2).logpdf(variances).sum()
        return -total

    best = optimize.minimize_scalar(loss, bounds=(0.3, 3), options={"xatol": 1e-7})
    close(best.x, 1, 1e-6)
    close(peak.class_prior, (alpha - 1) / (alpha - 1).sum(), 1e-12)


def test_a_textbook_prior_is_given_by_its_df():
    prior = bayes.Prior(MEAN, STRENGTH * SCALES["full"], 1.0, KAPPA, ALPHA, df=STRENGTH + 4)
    close(gda.log_joint(bayes.fit(X, Y, prior=prior), X), textbook_log_joint(X, Y, X, **QDA), 1e-10)


def test_a_known_class_prior_replaces_the_dirichlet():
    known = np.array([0.7, 0.2, 0.1])
    free, fixed = (bayes.fit(X, Y, prior=prior_for(QDA), class_prior=p) for p in (None, known))
    counts = np.bincount(Y)
    labels = stats.dirichlet_multinomial(ALPHA, len(Y)).logpmf(counts)
    expected = bayes.log_evidence(free) - labels + stats.multinomial(len(Y), known).logpmf(counts)
    close(bayes.log_evidence(fixed), expected, 1e-10)
    close(bayes.update(fixed, X, Y).class_prior, known, 1e-15)


def test_replicated_data_sets_share_one_draw_of_the_parameters():
    prior = bayes.prior_of(bayes.fit(X, Y, prior=prior_for(QDA)))
    close(gda.log_joint(prior, X), textbook_log_joint(X[:0], Y[:0], X, **QDA), 1e-10)
    x, y = map(np.asarray, bayes.sample_predictive(jax.random.key(2), prior, 4000, 2))
    gaps = (x - MEAN)[y[:, 0] == y[:, 1]]
    within_monte_carlo_error(gaps[:, 0] * gaps[:, 1], SCALES["full"].diagonal() / KAPPA)


@pytest.mark.slow
def test_vmap_and_grad_sweep_the_strength():
    def evidence(strength):
        return bayes.log_evidence(bayes.fit(X, Y, prior=bayes.Prior(strength=strength)))

    strengths = np.array([0.5, 3.0, 400.0])
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(evidence)))(strengths)
    close(values, [evidence(s) for s in strengths], 1e-9)
    close(slopes, [(evidence(s + 1e-4) - evidence(s - 1e-4)) / 2e-4 for s in strengths], 1e-6)


@functools.cache
def shifted_noise():
    rng = np.random.default_rng(3)
    y = np.arange(600) % 3
    return rng.normal(size=(600, 3)), y


@pytest.mark.slow
@pytest.mark.parametrize("truth", range(6))
def test_evidence_finds_the_true_kind(truth):
    (noise, y), kind = shifted_noise(), KINDS[truth]
    roots = {
        "full": np.array([[1.0, 0.8, 0.0], [0.0, 2.0, 1.0], [0.0, 0.0, 0.5]]),
        "diagonal": np.diag([1.0, 2.0, 0.5]),
        "spherical": np.eye(3),
    }[kind["covariance"]]
    x = noise @ roots * (1 if kind["shared"] else 1 + y[:, None]) + 3 * np.eye(3)[y]
    assert next(iter(bayes.compare(x, y))) == (kind["covariance"], kind["shared"])
    if truth == 0:
        padded = np.c_[x, np.full(600, 0.1), x[:, 0]]
        assert bayes.compare(padded, y) == pytest.approx(bayes.compare(x, y))


def test_statistics_and_weights_give_the_same_posterior():
    weights = np.arange(len(Y)) % 3
    repeated = bayes.from_stats(gda.summarize(np.repeat(X, weights, 0), np.repeat(Y, weights)))
    weighted = bayes.fit(jnp.where(weights[:, None] == 0, np.nan, X), Y, weights=weights)
    close(gda.log_joint(weighted, X), gda.log_joint(repeated, X), 1e-10)
    close(bayes.log_evidence(weighted), bayes.log_evidence(repeated), 1e-10)
