"""`tune` over any grid, and the leave-one-out forms of regularizers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gdajax as gda
from gdajax.select import loo_log_posterior, tune
from tests.support import LDA, NAIVE_BAYES, QDA, close, random_data, textbook

X, Y = random_data(n=45)


@gda.pytree
class Lift:
    """`Ridge` again, which offers no form."""

    amount: float

    def __call__(self, moments):
        return gda.Ridge(self.amount)(moments)


@gda.pytree
class Offered(Lift):
    def leave_one_out(self, intensity):
        return gda.LinearShrinkage(ridge=self.amount)


def halfway(share):
    return lambda moments: moments.pool(jnp.full_like(moments.shrinkage, share))


def tied(both):
    return gda.Friedman(both / 2, both)


CASES = {
    "ridge": (gda.Ridge, {"amount": [0.0, 0.1, 1.0]}, LDA),
    "pooling last": (gda.Friedman, {"shrinkage": [0.1, 0.6], "pooling": [0.0, 0.3, 1.0]}, QDA),
    "three axes": (
        gda.LinearShrinkage,
        {"ridge": [0.0, 0.3], "pooling": [0.0, 0.3, 1.0], "shrinkage": [0.2]},
        QDA,
    ),
    "derived pooling": (tied, {"both": [0.0, 0.4, 0.9]}, QDA),
    "diagonal": (gda.Friedman, {"pooling": [0.0, 0.7], "shrinkage": [0.0, 0.5]}, NAIVE_BAYES),
    "own form": (Offered, {"amount": [0.0, 0.1, 1.0]}, LDA),
    "own pytree": (Lift, {"amount": [0.1, 1.0]}, NAIVE_BAYES),
    "own function": (halfway, {"share": [0.0, 0.8]}, NAIVE_BAYES),
    "low rank": (gda.Ridge, {"amount": [0.1, 1.0]}, {"covariance": gda.LowRank(1)}),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_each_point_scores_as_it_does_alone_and_the_best_is_fitted(name, x64):
    make, grid, kind = CASES[name]
    params, tuning = tune(X, Y, make, grid, score="log_loss", **kind)
    expected = np.empty([len(values) for values in grid.values()])
    points = {}
    for at in np.ndindex(expected.shape):
        points[at] = {key: grid[key][i] for key, i in zip(grid, at, strict=True)}
        log_p = loo_log_posterior(X, Y, regularizer=make(**points[at]), **kind)
        expected[at] = gda.metrics.log_loss(log_p, Y)
    close(tuning.scores, expected, 1e-9)
    best = points[np.unravel_index(expected.argmin(), expected.shape)]
    assert tuning.settings == best and list(tuning.grid) == list(grid)
    close(params.covariances, gda.fit(X, Y, regularizer=make(**best), **kind).covariances, 1e-12)


@pytest.mark.slow
def test_it_runs_under_vmap_with_a_traced_grid():
    def scores(x, amounts):
        return tune(x, Y, gda.Ridge, {"amount": amounts}, **NAIVE_BAYES)[1].scores

    xs, grids = np.stack([X, X**3]), np.array([[0.1, 1.0], [0.5, -1.0]])
    found = jax.jit(jax.vmap(scores))(xs, grids)
    close(found[0], scores(X, grids[0]), 1e-5)
    assert np.isnan(found[1]).tolist() == [False, True]


@pytest.mark.parametrize("standardize", [True, False])
def test_linear_shrinkage_follows_its_formula_and_its_closed_form(standardize, x64):
    pooling, shrinkage, ridge = np.array([0.0, 0.3, 1.0]), 0.2, np.array([0.1, 0.0, 0.5])
    rule = gda.LinearShrinkage(pooling, shrinkage, ridge, standardize)

    def covariances(x, y, unit):
        freedom, own = np.bincount(y) - 1, textbook(x, y)[2]
        scatters, share = own * freedom[:, None, None], pooling[:, None, None]
        blend = (1 - share) * scatters + share * scatters.sum(0)
        blend /= ((1 - pooling) * freedom + pooling * freedom.sum())[:, None, None]
        levels = shrinkage * (blend.diagonal(0, 1, 2) / unit).mean(1) + ridge
        return (1 - shrinkage) * blend + levels[:, None, None] * np.diag(unit)

    unit = textbook(X, Y, shared=True)[2][0].diagonal()
    unit = unit if standardize else np.full(4, unit.mean())
    params = gda.fit(X, Y, regularizer=rule)
    close(params.covariances, covariances(X, Y, unit), 1e-12)
    found = loo_log_posterior(X, Y, regularizer=rule)
    for i in range(4):
        x, y = np.delete(X, i, 0), np.delete(Y, i)
        moments = textbook(x, y)[1], covariances(x, y, unit)
        without = gda.from_moments(*moments, class_prior=params.class_prior)
        close(found[i], gda.log_posterior(without, X[i]), 1e-9)


def test_an_offered_form_spares_the_refits_and_a_changed_rule_does_not_inherit_it(monkeypatch):
    class Doubled(gda.Ridge):
        def __call__(self, moments):
            return super().__call__(super().__call__(moments))

    loo = functools.partial(loo_log_posterior, X, Y, shared=True)
    monkeypatch.setattr("gdajax.select._downdates.MOST_REFIT_WORK", 0)
    close(loo(regularizer=Offered(0.3)), loo(regularizer=gda.Ridge(0.3)), 1e-6)
    for rule in Lift(0.3), Doubled(0.3):
        with pytest.raises(ValueError, match="factorisation of their own"):
            loo(regularizer=rule)


def test_settings_for_other_covariances_than_the_fits_are_refused():
    with pytest.raises(ValueError, match=r"not shape \(3,\)"):
        gda.fit(X, Y, shared=True, regularizer=gda.LinearShrinkage(ridge=np.ones(3)))


@pytest.mark.parametrize(
    ("make", "grid", "error", "message"),
    [
        (gda.Ridge, [0.1, 1.0], TypeError, "grid must map settings"),
        (gda.Ridge, {"amount": []}, ValueError, "amount must be one or more"),
        (gda.Ridge, {"amount": [0.1, -1.0]}, ValueError, "not negative, unlike -1"),
        (gda.Ridge, {"ridge": [0.1]}, TypeError, "ridge|amount"),
        (lambda amount: amount, {"amount": [0.1]}, TypeError, "regularizer must be"),
    ],
)
def test_bad_arguments_are_named(make, grid, error, message):
    with pytest.raises(error, match=message):
        tune(X, Y, make, grid)
