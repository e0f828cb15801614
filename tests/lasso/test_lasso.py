"""The sparse directions against their optimality conditions, scikit-learn and a linear program."""

import io
import os

import jax
import numpy as np
import pytest
from scipy.optimize import linprog
from sklearn.linear_model import Lasso

import gdajax as gda
from experiments.sparse_directions import sparse_data, sparse_truth
from gdajax import select, simulate
from tests.support import close, gaussian_posterior, textbook

X, Y = sparse_data(rows=120, width=8, num_classes=3)
WIDE = sparse_data(rows=40, width=200)


def violation(x, y, info):
    """How far the directions are from the conditions for a minimum, as a part of the penalty."""
    shares, means, (covariance, *_) = textbook(x, y, shared=True)
    sds, roots, penalty = np.diag(covariance) ** 0.5, shares[:, None] ** 0.5, float(info.penalty)
    directions, on = np.float64(info.directions), np.asarray(info.selected)
    slopes = roots * (directions @ covariance - (means - shares @ means)) / sds
    units = (roots * directions)[:, on] / np.linalg.norm((roots * directions)[:, on], axis=0)
    assert not directions[:, ~on].any()
    inside = np.linalg.norm(slopes[:, on] + penalty * units, axis=0).max(initial=0)
    return max(inside, np.linalg.norm(slopes[:, ~on], axis=0).max(initial=0) - penalty) / penalty


def posteriors(x, y, queries=None, **options):
    model, info = gda.fit_lasso(x, y, **{"penalty": 0.1, "num_classes": 3} | options)
    assert info.converged
    return gda.predict_proba(model, x if queries is None else queries)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("data", "penalties"),
    [((X, Y), [0.01, 0.3, 1.0]), (WIDE, [0.5, 0.8]), (sparse_data(1, 40, 200, 4), [0.6, 0.8])],
    ids=["narrow", "wide", "wide with four classes"],
)
def test_it_is_lda_along_directions_that_meet_the_optimality_conditions(data, penalties):
    x, y = data
    for penalty in penalties:
        model, info = gda.fit_lasso(x, y, penalty=penalty)
        assert info.converged and info.selected.any() and violation(x, y, info) < 2e-4
        _, values, axes = np.linalg.svd(np.float64(info.directions), full_matrices=False)
        projections = x @ axes[values > 1e-5 * values[0]].T
        expected = gaussian_posterior(*textbook(projections, y, shared=True), projections)
        close(gda.predict_proba(model, np.where(info.selected, x, 1e9)), expected, 5e-4)
        np.testing.assert_array_equal(gda.linear_weights(model).weights.any(0), info.selected)
    assert sum(leaf.size for leaf in jax.tree.leaves(model)) < 8 * model.offsets.size + 100


def test_two_classes_have_the_direction_of_a_lasso_regression():
    x, y = WIDE
    info = gda.fit_lasso(x, y, penalty=0.4)[1]
    _, means, (covariance, *_) = textbook(x, y, shared=True)
    sds, direction = np.diag(covariance) ** 0.5, np.diff(np.float64(info.directions), axis=0)[0]
    # Regression has the total covariance in place of S, which rescales the solution and λ.
    alpha = 0.4 / 2 / (1 + direction @ (means[1] - means[0]) / 4 * 40 / 38)
    peer = Lasso(alpha, tol=1e-12, max_iter=10**5).fit(x / sds, y).coef_
    ours = direction * sds
    assert np.count_nonzero(peer) > 5 and np.array_equal(peer != 0, info.selected)
    close(ours / np.linalg.norm(ours), peer / np.linalg.norm(peer), 1e-3)


def test_the_path_ends_where_the_objective_has_no_minimum():
    x, y = WIDE
    _, means, (covariance, *_) = textbook(x, y, shared=True)
    sds = np.diag(covariance) ** 0.5
    span, gap, ones = ((x - means[y]) / sds).T, (means[1] - means[0]) / sds / 2, np.ones((200, 1))
    # There is a minimum if the residuals' span comes within λ of the gap in every column.
    bounds = np.block([[span, -ones], [-span, -ones]]), np.r_[gap, -gap]
    least = linprog(np.eye(41)[-1], *bounds, bounds=(None, None)).fun
    assert gda.fit_lasso(x, y, penalty=1.02 * least)[1].converged
    for penalty in 0.98 * least, 0.0:
        with pytest.warns(gda.FallbackWarning, match="no minimum"):
            _, info = gda.fit_lasso(x, y, penalty=penalty)
        assert info.unbounded and not info.converged and least < info.penalty < least / 0.8
        assert violation(x, y, info) < 2e-4


def test_the_ends_of_the_path_are_the_prior_and_lda():
    close(posteriors(X, Y, penalty=50.0), np.full((120, 3), 1 / 3), 1e-6)
    expected = gaussian_posterior(*textbook(X, Y, shared=True), X)
    close(posteriors(X, Y, penalty=0.0), expected, 5e-4)


def test_units_offsets_and_the_order_of_the_classes_do_not_matter():
    expected, units = posteriors(X, Y), np.array([1e-6, 1, 1e9, 1] * 2)
    close(posteriors(X * units + 1.7e9 * (np.arange(8) == 1), Y), expected, 5e-4)
    close(posteriors(X, 2 - Y)[:, ::-1], expected, 5e-4)
    close(posteriors(X, Y + 1, num_classes=4), np.c_[0 * Y, expected], 5e-4)


def test_weights_repeat_and_delete_rows():
    weights = np.arange(120.0) % 3
    expected = posteriors(np.repeat(X, np.int32(weights), 0), np.repeat(Y, np.int32(weights)), X)
    close(posteriors(np.where(weights[:, None], X, np.nan), Y, X, weights=weights), expected, 5e-4)
    close(posteriors(X, Y, weights=np.full(120, 1e-10)), posteriors(X, Y), 5e-4)


@pytest.mark.slow
def test_constant_copied_and_separating_columns():
    plain = np.c_[X[:, :6], np.zeros((120, 2))]
    odd = np.c_[X[:, :6], 3 * X[:, 0], np.full(120, 0.1)]
    close(posteriors(odd, Y), posteriors(plain, Y), 5e-4)
    close(posteriors(0 * X, Y), np.full((120, 3), 1 / 3), 1e-6)
    for scale in 1e-6, 1e6:
        x = np.c_[X[:, :7], scale * Y]
        assert (posteriors(x, Y).argmax(1) == Y).all()
        assert (gda.predict(select.tune_lasso(x, Y)[0], x) == Y).all()


def test_bad_input_raises_or_spoils_its_own_model():
    bad = np.where(np.arange(120)[:, None] == 7, np.nan, X)
    for call in (lambda x, y: gda.fit_lasso(x, y, penalty=0.1), select.tune_lasso):
        with pytest.raises(ValueError, match="row 7"):
            call(bad, Y)
        with pytest.raises(ValueError, match="only one class"):
            call(X, 0 * Y)
    with pytest.raises(ValueError, match="penalty must be"):
        gda.fit_lasso(X, Y, penalty=-1)
    with pytest.warns(gda.ConvergenceWarning, match="max_steps"):
        info = gda.fit_lasso(X, Y, penalty=0.01, max_steps=40)[1]
    assert not info.converged and not info.unbounded and violation(X, Y, info) < 2e-4
    fit = jax.jit(jax.vmap(lambda x, penalty: gda.fit_lasso(x, Y, penalty=penalty)[0].offsets))
    offsets = fit(np.stack([X, bad, X]), np.array([0.1, 0.1, -1]))
    assert np.isnan(offsets).all((1, 2)).tolist() == [False, True, True]


def test_the_model_is_saved_and_has_no_p_values():
    model, file = gda.fit_lasso(X, Y, penalty=0.1)[0], io.BytesIO()
    gda.save(file, model)
    file.seek(0)
    close(gda.predict_proba(gda.load(file), X), gda.predict_proba(model, X), 0)
    with pytest.raises(ValueError, match="P-values"):
        gda.outliers.p_values(model, X)


def test_the_tuner_scores_refits_without_each_fold():
    folds, penalties = np.arange(120) % 4, [0.1, 0.8, 0.4]
    model, tuning = select.tune_lasso(X, Y, penalties=penalties, folds=folds, tolerance=1e-6)
    for penalty, score, directions in zip(penalties, tuning.scores, tuning.path, strict=True):
        held_out = np.zeros((120, 3))
        for fold in range(4):
            rest = folds != fold
            held_out[~rest] = posteriors(X[rest], Y[rest], X, penalty=penalty)[~rest]
        close(score, gda.metrics.brier_score(np.log(held_out), Y), 1e-4)
        close(directions, gda.fit_lasso(X, Y, penalty=penalty)[1].directions, 1e-3)
    assert tuning.penalty == np.float32(penalties[tuning.scores.argmin()]) and tuning.converged
    close(gda.predict_proba(model, X), posteriors(X, Y, penalty=float(tuning.penalty)), 5e-4)


def test_the_default_folds_ignore_class_numbers_and_deleted_rows():
    expected = select.tune_lasso(X, Y)[1].scores
    close(select.tune_lasso(X, 2 - Y)[1].scores, expected, 1e-3)
    x, y = np.insert(X, [0, 5], np.nan, 0), np.insert(Y, [0, 5], 1)
    close(select.tune_lasso(x, y, weights=~np.isnan(x[:, 0]))[1].scores, expected, 1e-3)


def test_a_single_row_in_each_class_gives_a_useful_fit():
    x, y = 3 * np.eye(3, 8), np.arange(3)
    assert gda.predict(select.tune_lasso(x, y)[0], x + 0.1).tolist() == [0, 1, 2]


def study_of(truth, rows, replications):
    options = {"sizes": rows, "replications": replications, "test_size": 100, "progress": False}
    methods, devices = {"lasso": select.tune_lasso}, jax.devices()[:1]
    result = simulate.study(jax.random.key(0), truth, methods, devices=devices, **options)
    assert not result.failed.any()
    return result.values["error"].mean()


@pytest.mark.slow
def test_the_tuner_is_a_method_in_a_study():
    assert 0.10 < study_of(sparse_truth(130), 30, 4) < 0.25


@pytest.mark.slow
@pytest.mark.skipif(not os.environ.get("GDAJAX_DEFAULT_COMPILER"), reason="it needs optimised code")
def test_the_tuned_error_on_wide_data():
    assert 0.10 < study_of(sparse_truth(), 100, 64) < 0.14
