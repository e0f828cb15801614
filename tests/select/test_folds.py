"""Grouped and given folds, against enumeration and scikit-learn."""

import itertools
from functools import partial

import jax
import numpy as np
import pandas as pd
import pytest
from sklearn import model_selection as splitters
from sklearn.naive_bayes import GaussianNB

import gdajax as gda
from gdajax._base.groups import number_groups
from gdajax.select import kfold_log_posterior, stratified_folds
from tests.support import close, random_data

X, Y = random_data(n=60, d=2)
RUNS, KEY = np.random.default_rng(0).integers(0, 6, 60), jax.random.key(0)
NAMES = np.array(list("abcdef"))[RUNS]
fit = partial(gda.fit, covariance="diagonal", unbiased=False)
kfold = partial(kfold_log_posterior, KEY, num_classes=3)


def unevenness(folds, y):
    return (pd.crosstab(np.asarray(folds), y, normalize="columns").to_numpy() ** 2).sum()


def by_scikit_learn(splits):
    model = GaussianNB(var_smoothing=0)
    return splitters.cross_val_predict(model, X, Y, cv=splits, method="predict_proba")


def test_labels_of_any_type_get_the_same_numbers():
    days = np.datetime64("2020-01-01") + RUNS.astype("m8[D]")
    huge = [2**63 - 3 + int(run) for run in RUNS]
    pairs = [(run // 2, "ab"[run % 2]) for run in RUNS]
    series = pd.Series(NAMES), pd.Series(NAMES, dtype="category"), pd.Series(RUNS, dtype="Int64")
    for labels in NAMES, list(NAMES), 2**40 * RUNS, RUNS / 7, days, huge, pairs, *series:
        found = number_groups(labels, 60)
        assert found.num_groups == 6 and (found.numbers == RUNS).all()
    close(jax.jit(lambda labels: number_groups(labels, 60).numbers)(1000 * RUNS - 7), RUNS, 0)


def test_missing_labels_are_named_unless_their_rows_are_deleted():
    masked, nullable = np.ma.masked_equal([1, 9, 2], 9), pd.Series([1, None, 2], dtype="Int64")
    for labels in ["a", None, "b"], ["a", np.nan, "b"], np.array([1, np.nan, 2]), masked, nullable:
        with pytest.raises(ValueError, match="groups has no label for row 1"):
            number_groups(labels, 3)
        assert number_groups(labels, 3, weights=np.array([1, 0, 1])).num_groups == 2
    with pytest.raises(TypeError, match="one type"):
        number_groups([1, "1"], 2)


def test_grouped_folds_are_as_even_as_an_enumeration_finds():
    every = np.eye(3)[list(itertools.product(range(3), repeat=8))]
    for seed in range(10):
        rng = np.random.default_rng(seed)
        groups = np.repeat(np.arange(8), rng.integers(2, 25, 8))
        y = np.array([rng.choice(3, p=p) for p in rng.dirichlet([1] * 3, 8)[groups]])
        folds = np.asarray(stratified_folds(KEY, y, num_folds=3, groups=groups))
        assert len(set(zip(groups, folds, strict=True))) == 8
        shares = pd.crosstab(groups, y, normalize="columns").to_numpy()
        least = (np.einsum("agf,gk->afk", every, shares) ** 2).sum((1, 2)).min()
        close(unevenness(folds, y), least, 1e-4)


def test_single_rows_as_groups_are_stratified_at_random():
    y, live = random_data(n=300)[1], np.arange(300) % 4 > 0
    draw = partial(stratified_folds, y=y, num_folds=3, weights=live, groups=np.arange(300))
    folds = np.asarray(draw(KEY))
    counts = pd.crosstab(y[live], folds[live]).to_numpy()
    assert np.ptp(counts, axis=1).max() <= 1
    assert (folds != draw(jax.random.key(1))).mean() > 0.3


def test_given_folds_equal_scikit_learns():
    runs = list(splitters.LeaveOneGroupOut().split(X, Y, RUNS))
    expected = by_scikit_learn(runs)
    for folds in NAMES, runs, iter(runs):
        close(np.exp(kfold(fit, X, Y, folds=folds)), expected, 1e-5)
    close(np.exp(jax.jit(lambda x: kfold(fit, x, Y, folds=NAMES))(X)), expected, 1e-5)
    traced = jax.jit(
        lambda folds, groups: kfold(fit, X, Y, folds=folds, groups=groups, num_folds=6)
    )
    close(np.exp(traced(10 * RUNS, RUNS)), expected, 1e-5)
    for folds, groups in (RUNS // 2, RUNS), (np.arange(60) % 7, np.arange(60)), (RUNS, Y):
        assert np.isnan(traced(folds, groups)).all()


def test_grouped_kfold_is_the_same_under_jit_and_nan_for_too_few_groups():
    folds = np.asarray(stratified_folds(KEY, Y, num_folds=3, groups=NAMES))
    expected = by_scikit_learn(splitters.PredefinedSplit(folds))
    close(np.exp(kfold(fit, X, Y, num_folds=3, groups=NAMES)), expected, 1e-5)

    def needs_groups(x, y, weights, groups, num_classes):
        return fit(x, y, weights=weights * (groups == groups), num_classes=num_classes)

    traced = jax.jit(lambda x, y, groups: kfold(needs_groups, x, y, num_folds=3, groups=groups))
    close(np.exp(traced(X, Y, RUNS)), expected, 1e-5)
    assert np.isnan(traced(X, Y, RUNS % 2)).all()


def test_a_method_gets_the_groups_of_its_rows_and_never_the_test_fold():
    seen, names = [], dict(zip(X[:, 0], NAMES, strict=True))

    def by_rows(x, y, groups=None):
        assert [names[value] for value in x[:, 0]] == list(groups)
        seen.append(set("abcdef") - set(groups))
        return fit(x, y)

    def by_weights(x, y, weights, groups=None):
        return by_rows(x, y, groups)

    for method in by_rows, by_weights:
        kfold(method, X, Y, folds=RUNS // 2, groups=pd.Series(NAMES))
        kfold(partial(method, groups=NAMES), X, Y, folds=RUNS // 2)
    assert seen == [set("ab"), set("cd"), set("ef")] * 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": RUNS % 4}, "at least 5 groups with rows that count, and there are 4"),
        ({"groups": RUNS, "weights": RUNS > 1}, "there are 4"),
        ({"groups": RUNS[1:]}, r"groups must hold one label for each row, in the shape \(60,\)"),
        ({"folds": RUNS[1:]}, "folds must hold one label for each row"),
        ({"folds": 0 * RUNS}, "every row in one fold"),
        ({"folds": RUNS, "num_folds": 5}, "6 distinct labels, but num_folds is 5"),
        ({"folds": Y, "groups": NAMES}, "The group [a-f] lies in more than one"),
        ({"folds": splitters.KFold()}, "Pass its splits"),
        ({"folds": list(splitters.TimeSeriesSplit().split(X))}, "must fit to all the rows"),
        ({"folds": list(splitters.RepeatedKFold(n_repeats=2).split(X))}, "test row 0 2 times"),
        ({"folds": list(splitters.KFold().split(np.zeros(61)))}, r"row numbers in 0\.\.59"),
    ],
)
def test_bad_folds_are_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        kfold(fit, X, Y, **options)
