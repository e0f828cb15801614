"""EM, selection, the sampler and the estimators follow `fit` on ill-conditioned data."""

import functools

import jax
import numpy as np
import pytest
from scipy import stats

import gdajax as gda
from gdajax import mcmc, select
from gdajax.sklearn import BayesianClassifier, GaussianClassifier
from tests import awkward
from tests.awkward import awkward_data, qr_log_posterior, qr_posterior
from tests.support import close, reference

KEY = jax.random.key(0)
X, Y = awkward.prices(0, n=240)
NARROW, FRESH = X.astype(np.float32), awkward.prices(1)
# The same data in a basis where it is well-conditioned.
GAPS = np.c_[NARROW[:, 0], np.diff(NARROW)].astype(float)


def accuracy(model, data=FRESH):
    return (np.asarray(gda.predict(model, data[0])) == data[1]).mean()


@pytest.mark.slow
def test_em_agrees_with_qr_on_awkward_data():
    fit = functools.partial(gda.fit_mixture, None, num_components=1, num_classes=3)
    for seed in range(6):
        x, y = awkward_data(seed, 10.0 ** (4 + seed), wild=seed == 3)
        x = x.astype(np.float32)
        wanted = qr_posterior(x, y, x[1:], unbiased=False)
        close(gda.predict_proba(fit(x, y)[0], x[1:]), wanted, 3e-6 * 10 ** (2 + seed / 2) + 3e-3)


@pytest.mark.slow
def test_em_has_the_likelihood_of_any_other_basis_under_jit():
    fit = jax.jit(functools.partial(gda.fit_student, num_classes=2, df=5.0))
    (model, info), (_, plain) = fit(NARROW, Y), fit(GAPS.astype(np.float32), Y)
    close(info.log_likelihood, plain.log_likelihood, 0.05)
    close(gda.log_joint(model, NARROW)[np.arange(len(Y)), Y].sum(), plain.log_likelihood, 0.05)
    assert accuracy(model) > 0.99


@pytest.mark.slow
def test_an_unlabelled_wild_row_hides_no_column():
    (x, y), fresh = awkward.with_missing_value_code(0), awkward.with_missing_value_code(1)
    known = np.arange(len(y)) > 0
    model, _ = gda.fit_mixture(None, x, y, num_components=1, shared=True, labeled=known)
    assert accuracy(model, fresh) > 0.72


@pytest.mark.slow
def test_missing_cells_hide_no_column():
    x, y = awkward.sessions(0, n=240)
    holes = np.where(np.random.default_rng(0).random(x.shape) < 0.05, np.nan, x)
    model, info = gda.fit_incomplete(holes, y, shared=True)
    assert accuracy(model, awkward.sessions(1)) > 0.99 and info.converged
    assert not info.collapsed.any() and model.offsets.dtype == np.float32


@pytest.mark.slow
def test_the_best_model_uses_the_small_remainder():
    for x, y, fresh in (X, Y, FRESH), (*awkward.sessions(0, n=240), awkward.sessions(1)):
        assert accuracy(select.best(x, y)[0], fresh) > 0.99


@pytest.mark.slow
def test_leave_one_out_agrees_with_qr():
    rest = [np.arange(len(Y)) != i for i in range(len(Y))]
    wanted = np.array([qr_log_posterior(NARROW[r], Y[r], NARROW[~r])[0] for r in rest])
    odds = wanted[:, 1] - wanted[:, 0] + np.where(Y, 1, -1) * np.log(120 / 119)  # The held prior.
    grid = functools.partial(select.loo_friedman_grid, pooling=0, shrinkage=[0, 0.1], num_classes=2)
    for log_p in (
        select.loo_log_posterior(NARROW, Y),
        grid(NARROW, Y)[0, 0],
        jax.jit(grid)(NARROW, Y)[0, 0],
    ):
        close(log_p[:, 1] - log_p[:, 0], odds, 0.02, rtol=2e-3)


@pytest.mark.slow
def test_classical_tests_are_the_same_in_any_basis():
    for test in select.box_m, select.wilks_lambda:
        close(test(NARROW, Y).statistic, test(GAPS, Y).statistic, 0, rtol=0.01)


@pytest.mark.slow
def test_nuts_recovers_the_small_remainder():
    options = {"num_warmup": 200, "num_draws": 1000, "progress_bar": False}
    draws, info = mcmc.sample(KEY, NARROW, Y, shared=True, **options)
    spreads = 1 / np.asarray(draws.factor.whitening)[..., 0, 1, 1]
    pooled = stats.tstd(GAPS[:, 1] - 1.5 * Y)
    close(np.median(spreads), pooled, 0, rtol=0.05)
    assert info.converged


@pytest.mark.slow
@pytest.mark.parametrize("estimator", [GaussianClassifier, BayesianClassifier])
def test_estimators_go_back_to_their_rows(estimator):
    (x, y), (queries, truth) = awkward.sessions(0, n=240), awkward.sessions(1)
    for rows in x, x.astype(np.float32):
        fitted = estimator().fit(rows, y)
        assert (
            fitted.score(queries, truth) > 0.99 and accuracy(fitted.model_, (queries, truth)) > 0.99
        )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::gdajax.PrecisionWarning")
def test_the_estimator_on_spectra_and_embeddings():
    def fitted(name):
        data = reference(f"more/{name}")
        return GaussianClassifier(shared=True).fit(data["x_train"], data["y_train"]), data

    lda, data = fitted("fruit")
    close(lda.predict_proba(data["x_test"]), data["mass_lda_moment_posterior"], 1e-6)
    close(gda.predict_proba(lda.model_, data["x_test"]), data["mass_lda_moment_posterior"], 1e-3)
    for name, least in ("meats", 0.9), ("intents", 0.96):
        lda, data = fitted(name)
        assert lda.score(data["x_test"], data["y_test"]) > least
