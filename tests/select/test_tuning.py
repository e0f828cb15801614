"""Tuning and k-fold, against refits in NumPy."""

from functools import partial

import jax
import numpy as np
import pandas as pd
import pytest

import gdajax as gda
from gdajax.select import kfold_log_posterior, stratified_folds, tune_centroids, tune_friedman
from gdajax.select._scores import choose, strengths
from gdajax.select.grids import POOLING
from tests.select.brute import (
    brier,
    friedman,
    friedman_refits,
    pooled_variances,
    refits,
    shrunken_centroids,
)
from tests.support import KINDS, close, gaussian_posterior, random_data, textbook

X, Y = random_data(n=36, d=4)
FINE_SHRINKAGE, NUM_THRESHOLDS = (0.0, 0.01, 0.04, 0.1, 0.25, 0.5, 0.75, 1.0), 12
UNIT, KEY = pooled_variances(X, Y), jax.random.key(0)
pytestmark = pytest.mark.usefixtures("x64")


@pytest.mark.slow
def test_friedman_tuning_takes_the_best_refitted_pair():
    params, tuning = tune_friedman(X, Y, shrinkage=FINE_SHRINKAGE)
    pairs = [(a, b) for a in POOLING for b in FINE_SHRINKAGE]
    scores = [brier(friedman_refits(X, Y, *pair, UNIT), Y) for pair in pairs]
    close(tuning.scores.ravel(), scores, 1e-9)
    chosen = pairs[np.argmin(scores)]
    close([tuning.pooling, tuning.shrinkage, tuning.score], [*chosen, min(scores)], 1e-9)
    close(params.covariances, friedman(X, Y, *chosen, UNIT)[1], 1e-9)


def test_ties_go_to_the_more_regularised():
    apart = X + 100 * np.eye(3, 4)[Y]
    _, tuning = tune_friedman(apart, Y, shrinkage=FINE_SHRINKAGE)
    assert (tuning.pooling, tuning.shrinkage) == (1, 1)
    strength = strengths([np.array([0, 0, 1, 1.0]), np.array([0, 1, 0, 1.0])])
    assert choose(np.array([0.1, 0.1, 0.1, np.nan]), strength, 0.5) == 1


def test_the_units_and_origin_of_a_score_change_no_choice():
    def tiny(log_p, y, weights):
        return 1 + 1e-9 * gda.metrics.brier_score(log_p, y, weights=weights)

    plain, moved = (
        tune_friedman(X, Y, shrinkage=FINE_SHRINKAGE, score=score)[1] for score in ("brier", tiny)
    )
    assert (moved.pooling, moved.shrinkage) == (plain.pooling, plain.shrinkage) != (1, 1)


def test_equal_large_weights_score_as_the_likeliest_fit_to_the_rows_does():
    unshrunk = refits(X, Y, lambda x, y: shrunken_centroids(x.repeat(99, 0), y.repeat(99), 0))
    tuning = tune_centroids(X, Y, weights=np.full(len(Y), 99.0), num_thresholds=NUM_THRESHOLDS)[1]
    close(tuning.scores[0], brier(unshrunk, Y), 1e-9)


def test_a_grid_that_is_scored_in_parts_gives_the_same_table(monkeypatch):
    whole = tune_friedman(X, Y, shrinkage=FINE_SHRINKAGE)[1].scores
    monkeypatch.setattr("gdajax.select.grids.MOST_HELD", 4 * 3 * len(Y))
    close(tune_friedman(X, Y, shrinkage=FINE_SHRINKAGE)[1].scores, whole, 1e-12)


def test_a_metric_of_which_more_is_better_is_not_minimised():
    _, tuning = tune_friedman(X, Y, shrinkage=FINE_SHRINKAGE, score=gda.metrics.auc)
    log_p = gda.select.loo_friedman_grid(X, Y, shrinkage=FINE_SHRINKAGE).reshape(-1, len(Y), 3)
    close(tuning.score, 1 - max(gda.metrics.auc(one, Y) for one in log_p), 1e-9)


def test_a_singular_pair_is_never_chosen():
    x = X.copy()
    x[Y == 1, 0] = 0.5
    params, tuning = tune_friedman(x, Y, shrinkage=FINE_SHRINKAGE)
    assert np.isnan(tuning.scores[0, 0]) and np.isfinite(tuning.scores[1:]).all()
    assert tuning.score == np.nanmin(tuning.scores) and not params.fallback.any()


def test_centroid_tuning_selects_the_features_anew_for_each_row():
    params, tuning = tune_centroids(X, Y, num_thresholds=NUM_THRESHOLDS)
    rules = [partial(shrunken_centroids, threshold=t) for t in np.asarray(tuning.thresholds)]
    scores = [brier(refits(X, Y, rule), Y) for rule in rules]
    close(tuning.scores, scores, 1e-9)
    close(params.means, rules[np.argmin(scores)](X, Y)[0], 1e-9)
    close(rules[-1](X, Y)[0], np.tile(X.mean(0), (3, 1)), 1e-12)
    assert np.ptp(rules[-2](X, Y)[0], axis=0).any()


def test_centroid_tuning_refits_a_wild_row():
    x = np.where(X[3, 1] == X, 1e4, X)
    _, tuning = tune_centroids(x, Y, num_thresholds=NUM_THRESHOLDS)
    rule = partial(shrunken_centroids, threshold=float(tuning.thresholds[2]))
    close(tuning.scores[2], brier(refits(x, Y, rule), Y), 1e-6)


def test_a_lone_row_does_not_spoil_the_scores():
    y = np.where(Y == 1, 0, Y)
    y[0] = 1
    _, tuning = tune_friedman(X, y, shrinkage=FINE_SHRINKAGE)
    rows, prior = np.arange(len(y)), np.bincount(y) / len(y)

    def lda(x, y):
        means = np.array([x[y == k].mean(0) for k in range(3)])
        residuals = x - means[y]
        return means, [residuals.T @ residuals / (len(y) - 3)] * 3

    p = [gaussian_posterior(prior, *lda(X[rows != i], y[rows != i]), X[i])[0] for i in rows[1:]]
    close(tuning.scores[-1, 0], brier(np.array(p), y[1:]), 1e-9)


@pytest.mark.parametrize("function", [tune_friedman, tune_centroids])
def test_bad_input_is_named(function):
    options = {tune_friedman: {"shrinkage": FINE_SHRINKAGE}, tune_centroids: {"num_thresholds": 12}}
    with pytest.raises(ValueError, match="nan in row 3, column 1"):
        function(np.where(X[3, 1] == X, np.nan, X), Y, **options.get(function, {}))
    with pytest.raises(ValueError, match="score must be one of"):
        function(X, Y, score="accuracy")


def test_folds_are_stratified_and_ignore_deleted_rows():
    weights = np.arange(len(Y)) % 4 != 0
    for live in (np.ones(len(Y), bool), weights):
        folds = np.asarray(stratified_folds(KEY, Y, weights=live))
        counts = pd.crosstab(Y[live], folds[live]).to_numpy()
        assert counts.shape == (3, 5)
        assert np.ptp(counts, axis=1).max() <= 1 and np.ptp(counts.sum(0)) <= 1
    assert (folds != stratified_folds(jax.random.key(1), Y, weights=weights)).any()
    with pytest.raises(ValueError, match="37 folds need"):
        stratified_folds(KEY, Y, num_folds=37)


def test_kfold_equals_refits_by_weights_by_subsets_and_under_jit():
    folds, expected = np.asarray(stratified_folds(KEY, Y, num_folds=2)), np.zeros((len(Y), 3))
    for out in (folds == 0, folds == 1):
        expected[out] = gaussian_posterior(*textbook(X[~out], Y[~out], **KINDS[3]), X[out])
    weighted, seen = partial(gda.fit, **KINDS[3]), []

    def by_rows(key, x, y):
        seen.append(list(x.columns))
        return weighted(x, y), None

    kfold = partial(kfold_log_posterior, KEY, num_folds=2, num_classes=3)
    close(np.exp(kfold(weighted, X, Y)), expected, 1e-9)
    close(np.exp(jax.jit(partial(kfold, weighted))(X, Y)), expected, 1e-9)
    close(np.exp(kfold(by_rows, pd.DataFrame(X, columns=list("abcd")), Y)), expected, 1e-9)
    assert seen == [list("abcd")] * 2
    with pytest.raises(TypeError, match="must take weights"):
        kfold(by_rows, X, Y, weights=np.ones(len(Y)))


def test_kfold_hides_the_test_fold_from_a_method_that_ignores_weights():
    folds, seen = np.asarray(stratified_folds(KEY, Y, num_folds=2)), []
    kfold = partial(kfold_log_posterior, KEY, num_folds=2, num_classes=3)
    fit = partial(gda.fit, **KINDS[3])

    def careless(x, y, **_):
        seen.append(np.asarray(x))
        return fit(x, y)

    close(kfold(careless, X, Y), kfold(fit, X, Y), 1e-9)
    kfold(lambda x, y, weights: careless(x, y), X, Y)
    for fold, rows in zip([0, 1, 0, 1], seen, strict=True):
        assert set(rows[:, 0]) == set(X[folds != fold, 0])
    for ignores in (lambda x, y, **_: fit(x, y), jax.jit(lambda x, y, weights: fit(x, Y))):
        with pytest.raises(TypeError, match="ignores the keyword weights"):
            jax.jit(lambda x, method=ignores: kfold(method, x, Y))(X)


def test_kfold_keeps_bound_weights():
    first, second = np.random.default_rng(0).uniform(0.1, 1, (2, len(Y)))
    kfold = partial(kfold_log_posterior, KEY, num_folds=2, num_classes=3)
    fit, folds = partial(gda.fit, **KINDS[3]), np.asarray(stratified_folds(KEY, Y, num_folds=2))
    expected = gda.log_posterior(fit(X, Y, weights=first * second * (folds != 0)), X)[folds == 0]
    for method in fit, lambda x, y, **options: fit(x, y, **options):
        bound = partial(method, weights=first)
        close(kfold(bound, X, Y, weights=second)[folds == 0], expected, 1e-9)
    traced = jax.jit(partial(kfold, partial(fit, weights=first * second)))
    close(traced(X, Y)[folds == 0], expected, 1e-9)
