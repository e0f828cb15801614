import warnings
from functools import partial

import jax
import numpy as np
import pandas as pd
import pytest

import gdajax as gda
from experiments.data import fit_quietly
from gdajax.select import loo_friedman_grid, loo_log_posterior
from gdajax.select.grids import POOLING, SHRINKAGE
from tests.select.brute import friedman, friedman_refits, pooled_variances, refits
from tests.support import (
    LDA,
    NAIVE_BAYES,
    QDA,
    central_difference,
    close,
    gaussian_posterior,
    over_kinds,
    random_data,
    reference,
    textbook,
    tolerance,
)

X, Y = random_data(n=36, d=4)
ONES, UNIT = np.ones(len(Y)), pooled_variances(X, Y)


def loo(x=X, y=Y, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", gda.FallbackWarning)
        return np.exp(loo_log_posterior(x, y, **options))


def refit_rows(x, y, rows, **options):
    """The library's own fit without each of these rows."""
    prior = np.bincount(y)
    fit = partial(fit_quietly, x, y, class_prior=prior, num_classes=len(prior), **options)
    others = (1.0 * (np.arange(len(y)) != i) for i in rows)
    return [gda.predict_proba(fit(weights=w), x[i]) for i, w in zip(rows, others, strict=True)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "model", "method"),
    [
        ("iris", "lda", "moment"),
        ("iris", "qda", "mle"),
        ("fgl", "lda", "mle"),
        ("default_income", "qda", "moment"),
    ],
)
def test_equals_mass(x64, name, model, method):
    data, key = reference(name), f"mass_{model}_{method}_loo"
    p = loo(data["x_train"], data["y_train"], shared=model == "lda", unbiased=method == "moment")
    close(p[data["train_rows"]], data[f"{key}_posterior"], 1e-8)
    close((p.argmax(-1) != data["y_train"]).mean(), data[f"{key}_error"], 1e-12)


@pytest.mark.slow
@over_kinds()
def test_six_kinds_equal_refits(x64, kind):
    close(loo(**kind), refits(X, Y, lambda x, y: textbook(x, y, **kind)[1:]), 1e-8)


@over_kinds([QDA, NAIVE_BAYES])
def test_float32_keeps_the_digits_of_a_timestamp_and_ignores_units(kind):
    frame = pd.DataFrame(X * [1e-6, 1, 1e9, 1] + [0, 1.7e9, 0, 0], columns=list("abcd"))
    close(loo(frame, **kind), refits(X, Y, lambda x, y: textbook(x, y, **kind)[1:]), 5e-4)


def test_a_class_prior_only_reweights(x64):
    prior = np.array([0.7, 0.2, 0.1])
    close(loo(class_prior=prior), refits(X, Y, lambda x, y: textbook(x, y)[1:], prior), 1e-8)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [QDA, LDA, NAIVE_BAYES, {"regularizer": gda.Friedman(0.3, 0.2, standardize=False)}],
    ids=str,
)
def test_a_weighted_row_leaves_whole(x64, options):
    weights, x = 1.0 + np.arange(len(Y)) % 4, X.copy()
    weights[:2], x[0] = 0, np.nan

    def refit(weights, row):
        rest = weights.astype(int) * (np.arange(len(Y)) != row)
        repeated = X.repeat(rest, 0), Y.repeat(rest)
        if "regularizer" in options:
            moments = friedman(*repeated, 0.3, 0.2, np.ones(4))
        else:
            moments = textbook(*repeated, **options)[1:]
        return gaussian_posterior(np.bincount(Y, weights), *moments, X[row])[0]

    weighted = loo(x, weights=weights, **options)
    close(weighted[1:], [refit(weights, row) for row in range(1, len(Y))], 1e-8)
    assert np.isnan(weighted[0]).all()
    close(loo(weights=1e-10 * ONES, **options), loo(**options), 1e-8)
    # Nothing of this row's class is left in the digits of its sums.
    weights[5] = 1e15
    options = options | {"class_prior": np.ones(3)}
    rest = gda.fit(X, Y, weights=np.where(weights == 1e15, 0, weights), **options)
    close(loo(weights=weights, **options)[5], gda.predict_proba(rest, X[5]), 1e-8)


def test_a_fractional_weight_leaves_whole(x64):
    weights = np.random.default_rng(0).uniform(0.2, 1, len(Y))
    prior, rest = np.bincount(Y, weights), np.where(np.arange(len(Y)) == 5, 0, weights)
    refit = gda.fit(X, Y, weights=rest, class_prior=prior)
    close(loo(weights=weights)[5], gda.predict_proba(refit, X[5]), 1e-8)


@pytest.mark.slow
def test_regularizers_hold_their_intensity_and_scale(x64):
    close(loo(regularizer=gda.Friedman(0.3, 0.2)), friedman_refits(X, Y, 0.3, 0.2, UNIT), 1e-8)
    held = np.asarray(gda.fit(X, Y, regularizer=gda.LedoitWolf()).shrinkage)
    close(loo(regularizer=gda.LedoitWolf()), friedman_refits(X, Y, 0, held, UNIT), 1e-8)

    def ridge(x, y):
        _, means, covariances = textbook(x, y, shared=True)
        return means, covariances + 0.3 * np.diag(UNIT)

    close(loo(shared=True, regularizer=gda.Ridge(0.3)), refits(X, Y, ridge), 1e-8)


@pytest.mark.slow
def test_any_other_regularizer_is_refitted(x64):
    def inflate(moments):
        return moments.replace(covariance=moments.covariance.scaled(2 + moments.shrinkage))

    expected = refits(X, Y, lambda x, y: (textbook(x, y)[1], 2 * textbook(x, y)[2]))
    close(loo(regularizer=inflate), expected, 1e-8)


@pytest.mark.slow
@over_kinds([QDA, NAIVE_BAYES])
def test_rows_whose_removal_is_singular_or_cancels_are_refitted(x64, kind):
    x, (lone, wild) = X.copy(), np.flatnonzero(Y == 1)[:2]
    x[Y == 1, 0], x[lone, 0], x[wild, 1] = 0.5, 0.7, 1e7
    close(loo(x, **kind)[[lone, wild]], refit_rows(x, Y, [lone, wild], **kind), 1e-8)


@pytest.mark.slow
def test_redundant_columns_change_nothing(x64):
    x = np.c_[X[:, :2], X[:, 0] + X[:, 1], np.full(len(Y), 0.1)]
    expected = refits(X[:, :2], Y, lambda x, y: textbook(x, y)[1:])
    close(loo(x), expected, 1e-8)
    for standardize in (True, False):
        grid = np.exp(loo_friedman_grid(x, Y, standardize=standardize, unbiased=standardize))
        alone = friedman_refits(X[:, :2], Y, POOLING[2], 0, np.ones(2), unbiased=standardize)
        close(grid[2, 0], alone, 1e-8)
    constant = np.exp(loo_friedman_grid(np.c_[X[:, :3], x[:, 3]], Y))
    close(constant[1, 2], friedman_refits(X[:, :3], Y, POOLING[1], 0.5, UNIT[:3]), 1e-8)
    close(loo(np.ones_like(X)), np.tile(np.bincount(Y) / len(Y), (len(Y), 1)), 1e-12)


def test_independent_kinds_drop_constants_and_fall_back_as_fit_does(x64):
    x, kind = np.c_[X[:, :3], np.full(len(Y), 0.1)], NAIVE_BAYES
    close(loo(x, **kind), refits(X[:, :3], Y, lambda x, y: textbook(x, y, **kind)[1:]), 1e-8)
    x[Y == 1, 0] = 0.5
    close(loo(x, **kind)[:4], refit_rows(x, Y, range(4), **kind), 1e-8)


@pytest.mark.slow
def test_a_fallback_keeps_its_amount(x64):
    x = X.copy()
    x[Y == 1, 0] = 0.5
    params, unit = fit_quietly(x, Y), np.diag(pooled_variances(x, Y))
    share = np.asarray(params.fallback)[:, None, None]
    # Read the two other coefficients off the fitted matrices.
    rest, pooled = params.covariances - (1 - share) * textbook(x, Y)[2], textbook(x, Y, **LDA)[2]
    borrowed = (rest / pooled)[:, 1:2, 2:3]
    ridge = ((rest - borrowed * pooled)[:, 1, 1] / unit[1, 1])[:, None, None]
    first, second = np.bincount(Y) - 1, len(Y) - 3
    own, common = (1 - share) / first[:, None, None], borrowed / second

    def held(x, y):
        _, means, covariances = textbook(x, y)
        divisors = (np.bincount(y) - 1)[:, None, None]
        scatters = covariances * divisors
        blend = (own * scatters + common * scatters.sum(0)) / (
            own * divisors + common * divisors.sum()
        )
        return means, (1 - share + borrowed) * blend + ridge * unit

    with pytest.warns(gda.FallbackWarning):
        close(np.exp(loo_log_posterior(x, Y)), refits(x, Y, held), 1e-8)


def test_empty_and_lone_classes_get_probability_zero(x64):
    y = np.where(Y == 1, 0, Y)
    pair = refits(X, y // 2, lambda x, y: textbook(x, y)[1:])
    close(loo(X, y), np.insert(pair, 1, 0, axis=1), 1e-8)
    y[0] = 1
    for kind in (QDA, LDA, NAIVE_BAYES):
        p = loo(X, y, **kind)
        assert p[0, 1] == 0
        close(p.sum(-1), 1, 1e-12)
    close(loo(X, y, **LDA)[0], refit_rows(X, y, [0], **LDA)[0], 1e-8)


@pytest.mark.slow
def test_under_vmap_each_data_set_is_on_its_own(x64):
    xs = np.stack([X] * 4)
    xs[1, 0, 0], xs[2, Y == 1, 0], xs[3, 0, 1] = np.nan, 0.5, 1e7
    p = np.exp(jax.vmap(partial(loo_log_posterior, num_classes=3), (0, None))(xs, Y))
    assert np.isnan(p[1]).all()
    close(p[[0, 2, 3]], [loo(xs[i]) for i in (0, 2, 3)], 1e-8)


@pytest.mark.slow
def test_gradient_equals_finite_differences(x64):
    def loss(x):
        return gda.metrics.log_loss(loo_log_posterior(x, Y, shared=True, covariance="spherical"), Y)

    direction = np.random.default_rng(1).normal(size=X.shape)
    close((jax.grad(loss)(X) * direction).sum(), central_difference(loss, X, direction), 1e-7)


@pytest.mark.parametrize("standardize", [True, False])
def test_grid_equals_refits(x64, standardize):
    grid = np.exp(loo_friedman_grid(X, Y, standardize=standardize, unbiased=standardize))
    unit = UNIT if standardize else np.ones(4)
    for i, j in np.ndindex(5, 5):
        expected = friedman_refits(X, Y, POOLING[i], SHRINKAGE[j], unit, unbiased=standardize)
        close(grid[i, j], expected, 1e-8)


def test_grid_in_float32_ignores_units():
    grid = np.exp(loo_friedman_grid(X * [1e-6, 1, 1e9, 1] + [0, 1.7e9, 0, 0], Y))
    for i, j in [(0, 0), (2, 1), (4, 4)]:
        expected = friedman_refits(X, Y, POOLING[i], SHRINKAGE[j], UNIT)
        close(grid[i, j], expected, tolerance(np.float32))


@pytest.mark.slow
@pytest.mark.parametrize("standardize", [True, False])
def test_wide_grid_equals_whole_refits_and_is_nan_where_singular(x64, standardize):
    x, y = random_data(n=15, d=20)
    grid = np.exp(loo_friedman_grid(x, y, standardize=standardize))
    assert np.isnan(grid[:, 0]).all()

    def moments(x, y):
        return friedman(x, y, 0.65, 0.5, pooled_variances(x, y) if standardize else np.ones(20))

    close(grid[3, 2], refits(x, y, moments), 1e-8)


@pytest.mark.slow
def test_wide_noise_is_not_flattered():
    x, y = np.random.default_rng(0).normal(size=(24, 3000)), np.arange(24) % 2
    p = loo(x, y, shared=True)
    # With the standard deviations of all the rows, nearly every row would look right.
    assert (p.argmax(-1) != y).mean() > 0.3


@pytest.mark.slow
@pytest.mark.parametrize("function", [loo_log_posterior, loo_friedman_grid])
def test_bad_input_is_named(x64, function):
    with pytest.raises(ValueError, match="nan in row 3, column 1"):
        function(np.where(X[3, 1] == X, np.nan, X), Y)
    with pytest.raises(ValueError, match="has the label 2"):
        function(X, Y, num_classes=2)
    with pytest.raises(ValueError, match="not responsibilities"):
        function(X, np.eye(3)[Y])


def test_bad_grids_and_endless_refits_are_refused(x64, monkeypatch):
    with pytest.raises(ValueError, match="pooling must be between 0 and 1"):
        loo_friedman_grid(X, Y, pooling=[0.5, 2])
    monkeypatch.setattr("gdajax.select._downdates.MOST_REFIT_WORK", 100)
    with pytest.raises(ValueError, match="36 rows of 4 features would each need"):
        loo_log_posterior(X, Y, regularizer=gda.ShrunkenCentroids(1.0))
