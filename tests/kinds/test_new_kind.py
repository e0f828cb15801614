"""The manual's example of a new kind works everywhere, or is refused by name."""

import functools
from dataclasses import dataclass
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, special, stats

import gdajax as gda
from examples import exchangeable
from examples.exchangeable import Exchangeable
from tests.support import close, gaussian_log_joint, random_data

X, Y = random_data(n=48)
KIND = Exchangeable()
fit = functools.partial(gda.fit, covariance=KIND)


def matrix(variance, covariance):
    return covariance + (variance - covariance) * np.eye(4)


def most_likely(residuals, weights=None):
    """By a search over the matrix's two eigenvalues."""

    def of(logs):
        common, other = np.exp(logs)
        return other * np.eye(4) + (common - other) / 4

    def loss(logs):
        return -np.average(stats.multivariate_normal(cov=of(logs)).logpdf(residuals), 0, weights)

    options = {"xatol": 1e-9, "fatol": 1e-14}
    return of(optimize.minimize(loss, np.zeros(2), method="Nelder-Mead", options=options).x)


def test_the_manual_shows_this_file():
    page = Path(__file__).parents[2] / "docs" / "architecture.md"
    assert Path(exchangeable.__file__).read_text() in page.read_text()


@pytest.mark.parametrize("shared", [False, True])
def test_fit_is_the_maximum_likelihood_estimate(shared, x64):
    params = fit(X, Y, shared=shared, unbiased=False)
    residuals = X - np.array([X[k == Y].mean(0) for k in range(3)])[Y]
    for k in range(3):
        close(params.covariances[k], most_likely(residuals[shared | (k == Y)]), 1e-6)
    halves = [gda.summarize(X[i::2], Y[i::2], covariance=KIND, shared=shared) for i in range(2)]
    close(gda.estimate(gda.merge(*halves), unbiased=False).covariances, params.covariances, 1e-12)


def test_few_rows_and_an_empty_class_need_no_fallback_under_jit():
    x, y = X[:6], np.arange(6) % 2
    params = jax.jit(functools.partial(fit, num_classes=3))(x, y)
    assert not params.fallback.any() and params.class_prior[2] == 0
    sample = np.cov(x[y == 0].T)
    close(
        params.covariances[0],
        matrix(sample.trace() / 4, sample[np.tril_indices(4, -1)].mean()),
        1e-5,
    )


@pytest.mark.slow
def test_fit_mixture_reaches_a_fixed_point_of_the_constrained_em(x64):
    x = X + 4 * (np.arange(48) % 2)[:, None] * [1, -1, 1, -1]
    options = {"num_components": 2, "covariance": KIND, "tolerance": 1e-12}
    model, info = gda.fit_mixture(jax.random.key(0), x, Y, **options)
    assert info.converged and np.diff(info.history).min() > -1e-9
    shares = np.asarray(gda.responsibilities(model, x))[Y == 0, 0]
    for m in range(2):
        expected = most_likely(x[Y == 0] - model.means[0, m], shares[:, m])
        close(model.covariances[0, m], expected, 1e-5)
    assert gda.select.num_parameters(model) == 5 + 6 * 4 + 6 * 2
    close(info.bic, gda.select.bic(model, x, Y), 1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("regularizer", [None, gda.Ridge(0.2)], ids=repr)
def test_leave_one_out_equals_refits(regularizer, x64):
    options = {"regularizer": regularizer, "class_prior": [1, 1, 1]}
    expected = [
        gda.log_posterior(fit(np.delete(X, i, 0), np.delete(Y, i), **options), X[i])
        for i in range(len(Y))
    ]
    close(gda.select.loo_log_posterior(X, Y, covariance=KIND, **options), expected, 1e-9)


def test_bic_counts_its_parameters(x64):
    params = fit(X, Y, unbiased=False)
    joint = gaussian_log_joint(params.class_prior, params.means, params.covariances, X)
    expected = -2 * joint[np.arange(48), Y].sum() + (2 + 3 * 4 + 3 * 2) * np.log(48)
    close(gda.select.bic(params, X, Y), expected, 1e-9)


@pytest.mark.slow
def test_student_and_incomplete_fits_keep_the_constraint(x64):
    model, _ = gda.fit_student(X, Y, df=4, covariance=KIND, tolerance=1e-13)
    residuals = (X - model.means[0])[Y == 0]
    weights = 8 / (4 + (residuals * np.linalg.solve(model.scales[0], residuals.T).T).sum(1))
    close(model.scales[0], most_likely(residuals * weights[:, None] ** 0.5), 1e-5)
    holes = np.where(np.arange(X.size).reshape(X.shape) % 7 == 0, np.nan, X)
    found = gda.fit_incomplete(holes, Y, covariance=KIND)[0].covariances[0]
    close(found, matrix(found[0, 0], found[0, 1]), 1e-10)


@dataclass(frozen=True)
class Tied(gda.Kind):
    """A diagonal kind that declares nothing: every class has the mean of their variances."""

    statistics = "diagonal"

    def constrain(self, moments):
        return moments.pool(jnp.ones_like(moments.shrinkage)).covariance

    def num_parameters(self, width, count):
        return width


def test_a_kind_without_correlations_is_left_out_by_refits_too(x64):
    found = gda.select.loo_log_posterior(X, Y, covariance=Tied())
    close(found, gda.select.loo_log_posterior(X, Y, covariance="diagonal", shared=True), 1e-9)
    close(special.logsumexp(found, 1), 0, 1e-12)


@pytest.mark.parametrize(
    "call",
    [
        lambda: gda.fit_mixture(None, X, Y, num_components=1, covariance=Tied()),
        lambda: gda.bayes.fit(X, Y, covariance=Tied()),
        lambda: gda.mcmc.sample(jax.random.key(0), X, Y, covariance=Tied()),
        lambda: gda.train.unconstrain(gda.fit(X, Y, covariance=Tied())),
        lambda: gda.outliers.p_values(gda.fit(X, Y, covariance=Tied()), X),
        lambda: gda.from_moments(X[:3], X[:3] ** 2, covariance=Tied()),
    ],
)
def test_what_it_does_not_declare_is_refused(call):
    with pytest.raises(ValueError, match=r"which Tied\(\) does not"):
        call()


def test_other_units_leave_the_kind_and_one_common_unit_keeps_it():
    params = fit(X, Y)
    assert gda.transform(params, 2.0).kind == KIND
    assert gda.transform(params, np.arange(1.0, 5)).kind == "full"


def test_a_bad_constraint_is_named():
    class Narrow(Exchangeable):
        def constrain(self, moments):
            return gda.LowRank(1).constrain(moments)

    with pytest.raises(TypeError, match="must keep the structure"):
        gda.fit(X, Y, covariance=Narrow())
    with pytest.raises(ValueError, match="constraint gave no finite"):
        gda.fit(X, Y, covariance=type("Lost", (Tied,), {"constrain": _lost})())


def _lost(self, moments):
    return moments.covariance.scaled(jnp.nan * moments.shrinkage)
