"""`select.best` as its users meet it."""

import functools
import io

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import special

import gdajax as gda
from gdajax import calibration, conformal, metrics, outliers, select, simulate, train
from gdajax.select import best
from tests.select.brute import refits
from tests.support import KINDS, close, random_data, textbook

X, Y = random_data(n=36, d=4)
KEY = jax.random.key(0)


def chequers(seed, n=240):
    """Two classes of two clusters each, on the corners of a square, beside a line."""
    rng = np.random.default_rng(seed)
    place = rng.integers(4, size=n)
    return np.c_[6 * place + rng.normal(size=n), rng.normal(size=n)], place % 2


@functools.cache
def blend():
    return best(*chequers(0))


def loss(model, x, y):
    return float(metrics.log_loss(gda.log_posterior(model, x), y))


def test_the_table_holds_the_metrics_of_the_calibrated_refits():
    prior, kinds = np.array([0.1, 0.1, 0.8]), {"bayes": KINDS[2], "lda": KINDS[3]}
    model, choice = best(X, Y, candidates=kinds, class_prior=prior, score="log_loss")
    weights, table = (prior / np.bincount(Y))[Y], pd.DataFrame(choice.table).set_index("model")
    for name, kind in kinds.items():
        log_p = np.log(refits(X, Y, lambda x, y, kind=kind: textbook(x, y, **kind)[1:], prior))
        own = calibration.calibrate(gda.fit(X, Y, class_prior=prior, **kind), log_p, Y)
        p = special.softmax((log_p - np.log(prior)) / own.temperatures + np.log(prior), 1)
        log_p = np.log((1 - own.floor) * p + own.floor * prior)
        functions = metrics.brier_score, metrics.log_loss, metrics.error_rate
        close(table.loc[name], [f(log_p, Y, weights=weights) for f in functions], 1e-3)
        if name == choice.name:
            close(gda.predict_proba(model, X), gda.predict_proba(own, X), 1e-3)
            close(np.exp(choice.log_p), np.exp(log_p), 1e-3)
    assert choice.name == table.log_loss.idxmin() and choice.members == {choice.name: 1}
    close(model.class_prior, prior, 1e-7)


def test_the_default_table_has_every_family():
    model, choice = best(X, Y)
    table = pd.DataFrame(choice.table).set_index("model")
    kinds = "QDA", "LDA", "naive Bayes", "diagonal LDA", "spherical QDA", "nearest centroid"
    others = "LDA, t", "ShrunkenCentroids(1)", "Friedman(1, 1e-06, standardize=False)"
    assert table.index.is_unique and {*kinds, *others} <= set(table.index)
    assert table.index.str.endswith("rank 1").any()
    assert (
        table.log_loss[1:].is_monotonic_increasing
        and table.log_loss.iloc[0] < table.log_loss.min() + 1e-6
    )
    assert choice.name == table.index[0] and choice.name in choice.members
    assert all(name in repr(choice) for name in choice.members)
    close(model.shares, list(choice.members.values()), 1e-7)


def test_clustered_classes_get_a_mixture_with_honest_probabilities():
    (model, choice), (x, y) = blend(), chequers(1, 2000)
    assert choice.name.endswith("components") and isinstance(model.members[-1], gda.Mixture)
    assert np.mean(gda.predict(model, x) != y) < 0.01
    close(loss(model, x, y), metrics.log_loss(choice.log_p, chequers(0)[1]), 0.02)


@pytest.mark.slow
def test_the_calls_for_a_gaussian_fit_read_the_base_of_a_blend():
    (model, choice), (x, y) = blend(), chequers(0)
    base = gda.fit(x, y, **choice.options)
    linear = next(member for member in model.members if member.shared)
    holes = np.where([True, False], x[:3], np.nan)
    calls = [
        lambda m: (m.means, m.covariances, m.variances, m.counts, m.shrinkage, m.kept_features),
        lambda m: (gda.boundary(m, 0, 1), gda.ellipsoids(m), gda.whiten(m, x, 1)),
        lambda m: (gda.mahalanobis_sq(m, x), gda.log_density(m, x), gda.impute(m, holes)),
        lambda m: (outliers.p_values(m, x), conformal.outlier_scores(m, x)),
        lambda m: (select.bic(m, x, y), gda.diagnose(m).condition, simulate.kl_divergence(m)),
        lambda m: (gda.sample(KEY, m, 4), simulate.bayes_error(KEY, m, num_draws=64).value),
        lambda m: train.unconstrain(m)[0],
    ]
    for call in calls:
        jax.tree.map(lambda a, b: close(a, b, 1e-5, 1e-6), call(model), call(base))
    for call in gda.fisher_basis, gda.linear_weights, functools.partial(gda.project, x=x):
        jax.tree.map(lambda a, b: close(a, b, 0), call(model), call(linear))
    with pytest.raises(TypeError, match="model.base"):
        simulate.linear_error(model, linear)


@pytest.mark.slow
def test_means_on_a_line_get_reduced_rank_beside_a_base_of_full_rank():
    rng, y = np.random.default_rng(0), np.arange(120) % 6
    x = rng.normal(size=(120, 16)) + 1.5 * y[:, None] * np.eye(16)[0]
    model, choice = best(x, y)
    assert any("rank 1" in name for name in choice.members)
    close(model.means, gda.fit(x, y, **choice.options).means, 0)
    assert gda.fisher_basis(model).eigenvalues[1] > 0


def test_a_blend_is_transformed_saved_and_jitted_whole():
    (model, _), (x, _) = blend(), chequers(1)
    expected, file = gda.log_posterior(model, x), io.BytesIO()
    close(gda.log_posterior(gda.transform(model, 2.0, 10.0), 2 * x + 10), expected, 1e-3)
    close(jax.jit(gda.log_posterior)(model, np.float32(x)), expected, 1e-3)
    gda.save(file, model)
    close(gda.log_posterior(gda.load(io.BytesIO(file.getvalue())), x), expected, 0)
    close(jax.nn.log_softmax(gda.log_joint(model, x)), expected, 1e-4)


@pytest.mark.slow
def test_members_take_turns_to_marginalise():
    """Two large batches of LAPACK calls at once would wait for each other for ever."""
    x, y = random_data(n=300, d=64)
    members = tuple(gda.fit(x, y, regularizer=gda.Ridge(amount)) for amount in (0.1, 1))
    model = gda.Calibrated(members, np.ones(2), np.ones(2) / 2, np.zeros(()), (None, None))
    seen = np.random.default_rng(0).random(x.shape) > 0.1
    expected = np.mean([gda.predict_proba(one, x, observed=seen) for one in members], 0)
    close(gda.predict_proba(model, x, observed=seen), expected, 1e-4)


def test_the_order_of_rows_and_columns_changes_nothing():
    (model, choice), (x, y) = blend(), chequers(0)
    order = np.random.default_rng(0).permutation(len(y))
    frame = pd.DataFrame(x + 1e9, columns=["a", "b"])
    other, again = best(frame.iloc[order, ::-1], y[order])
    assert list(again.members) == list(choice.members)
    close(np.exp(again.log_p), np.exp(choice.log_p[order]), 1e-3)
    close(gda.predict_proba(other, frame), gda.predict_proba(model, x), 1e-3)


def test_copies_leave_together_and_deleted_rows_do_not_count():
    counts = np.arange(len(Y)) % 4
    wild = np.where(counts[:, None] == 0, np.inf, X)
    weighted, choice = best(wild, np.where(counts == 0, -1, Y), weights=counts)
    repeated, again = best(X.repeat(counts, 0), Y.repeat(counts))
    close(again.log_p, choice.log_p.repeat(counts, 0), 1e-5)
    close(gda.predict_proba(weighted, X), gda.predict_proba(repeated, X), 1e-4)
    assert np.isnan(choice.log_p[counts == 0]).all()


def test_rows_that_agree_by_chance_leave_alone():
    rng = np.random.default_rng(0)
    y = np.arange(240) % 2
    x = rng.random((240, 2)) < np.where(y, 0.8, 0.2)[:, None]
    close(gda.predict_proba(best(x, y)[0], [True, True])[1], 16 / 17, 0.04)


def test_equal_large_weights_do_not_vouch_for_their_rows():
    heavy, plain = best(X, Y, weights=np.full(len(Y), 1e9))[1], best(X, Y, unbiased=False)[1]
    heavy, plain = (pd.DataFrame(c.table).set_index("model") for c in (heavy, plain))
    names = [name for name in plain.index if name.startswith(("Friedman", "Toward", "LDA"))]
    close(heavy.loc[names], plain.loc[names], 1e-3)


@pytest.mark.parametrize("candidates", [None, {"bayes": KINDS[2]}], ids=["default", "own"])
def test_groups_keep_a_subject_from_vouching_for_itself(candidates):
    rng, subject = np.random.default_rng(0), np.arange(12).repeat(3)
    x, y = rng.normal(size=(12, 4))[subject] + 0.01 * rng.normal(size=(36, 4)), subject % 3
    flattered = best(x, y, candidates=candidates)[1].table["log_loss"][0]
    honest = best(x, y, candidates=candidates, groups=[f"s{s}" for s in subject])[1]
    assert flattered < 0.6 and honest.table["log_loss"][0] > 0.9


@pytest.mark.slow
def test_nan_cells_are_marginalised():
    def draw(seed, n):
        rng, y = np.random.default_rng(seed), np.arange(n) % 2
        common = rng.normal(size=(n, 1))
        x = common + 0.3 * rng.normal(size=(n, 3)) + np.outer(y, [1, 0, 0])
        return x, np.where(rng.random(x.shape) < 0.25, np.nan, x), y

    (whole, holed, y), (x_test, holed_test, y_test) = draw(0, 70), draw(1, 4000)
    model, choice = best(holed, y)
    assert loss(model, x_test, y_test) < loss(gda.fit(whole, y, shared=True), x_test, y_test) + 0.06
    close(
        model.means, gda.fit_incomplete(holed, y, **choice.options)[0].means, 0.01
    )  # EM stops sooner.
    log_p = gda.log_posterior(model, holed_test, observed=~np.isnan(holed_test))
    assert metrics.calibration_error(log_p, y_test) < 0.07


@pytest.mark.slow
def test_a_fit_that_needs_a_repair_is_calibrated_as_it_is(monkeypatch):
    """The search works in float64. In float32, so little shrinkage of wide data is singular."""
    monkeypatch.setattr("gdajax.select.automatic.candidates.SHRINKAGES", [[1e-7] * 6])
    monkeypatch.setattr("gdajax.select.automatic.candidates.TARGET_SHRINKAGES", [])
    monkeypatch.setattr("gdajax.select.automatic.search.LEAST_IF_SINGULAR", 1e-7)
    rng, y = np.random.default_rng(0), np.arange(330) % 2
    nuisance = 3 * rng.normal(size=(330, 1)) * (-1) ** np.arange(130)
    x = np.float32(rng.normal(size=(330, 130)) + nuisance + 0.5 * y[:, None])
    with pytest.warns(gda.FallbackWarning):
        model, _ = best(x[:30], y[:30])
    assert loss(model, x[30:], y[30:]) < 0.2


@pytest.mark.slow
def test_of_very_many_rows_some_are_scored_and_a_rare_class_is_not_lost(monkeypatch):
    monkeypatch.setattr("gdajax.select.automatic.design.MOST_SCORED", 200)
    rng, y = np.random.default_rng(0), (np.arange(20_000) < 30).astype(int)
    x = rng.normal(size=(20_000, 2)) + np.outer(y, [2, 0])
    model, choice = best(x, y, class_prior=[1, 1])
    close(gda.predict_proba(model, [[0, 0], [2, 0]])[:, 1], special.expit([-2, 2]), 0.1)
    assert choice.log_p is None


def test_scores_of_the_users_own():
    def watched(log_p, y, weights):
        assert np.array_equal(y, Y)
        return metrics.log_loss(log_p, y, weights=weights)

    table = best(X, Y, score=watched)[1].table
    close(table["score"], table["log_loss"], 1e-5)
    choice = best(X, Y, score=metrics.auc, candidates={"a": KINDS[2], "b": KINDS[3]})[1]
    assert choice.table["score"][0] <= choice.table["score"][1] < 0.5


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::gdajax.FallbackWarning")
def test_degenerate_data_gets_a_usable_model():
    lone = np.where((Y == 1) & (np.arange(36) != np.argmax(Y == 1)), 0, Y)
    close(gda.predict_proba(best(X, lone)[0], X).sum(1), 1, 1e-5)
    close(gda.predict_proba(best(X, 2 * (Y > 0))[0], X)[:, 1], 0, 0)
    close(gda.predict_proba(best(0 * X, Y)[0], X[0]), np.bincount(Y) / 36, 1e-5)
    for column in Y, np.where(Y == 2, 1.7e9, 9 * Y) + X[:, 3]:
        x = np.c_[X[:, :3], column]
        assert (gda.predict(best(x, Y)[0], x) == Y).all()


def test_one_row_of_each_class_gives_cautious_probabilities():
    rng, y = np.random.default_rng(0), np.arange(1000) % 10
    x = 0.7 * rng.normal(size=(10, 30))[y] + rng.normal(size=(1000, 30))
    with pytest.warns(gda.FallbackWarning):
        model, choice = best(x[:10], y[:10])
    assert loss(model, x[10:], y[10:]) < 0.7 * np.log(10) and choice.log_p is None


def test_class_covariances_that_cannot_be_held_are_not_tried(monkeypatch):
    whole = pd.DataFrame(best(X, Y)[1].table).set_index("model")
    monkeypatch.setattr("gdajax.select.automatic.search.fits_in_memory", lambda *_: False)
    rest = pd.DataFrame(best(X, Y)[1].table).set_index("model")
    assert "LDA" in rest.index and not rest.index.str.startswith(("QDA", "Toward")).any()
    close(rest, whole.loc[rest.index], 1e-3)


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="inf in row 3, column 1"):
        best(np.where(X[3, 1] == X, np.inf, X), Y)
    with pytest.raises(ValueError, match="score must be one of"):
        best(X, Y, score="accuracy")
    with pytest.raises(ValueError, match="at least 2 groups"):
        best(X, Y, groups=0 * Y)
    with pytest.raises(ValueError, match="No class has rows in two groups"):
        best(X, Y, groups=Y)
    with pytest.raises(ValueError, match="no rows"):
        best(X, Y, weights=0 * Y)
    with pytest.raises(TypeError, match="Use tune_friedman"):
        jax.jit(best)(X, Y)
    with pytest.raises(TypeError, match="candidates must map names"):
        best(X, Y, candidates=[{"shared": True}])
