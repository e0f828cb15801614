"""Data as people hold it, for each EM fit. All cases have one shape, so they share a program."""

import jax
import numpy as np
import pytest

import gdajax as gda
from experiments.data import base_data, fit_quietly
from tests.em.support import KEY, climbs, quietly, two_modes, with_holes
from tests.support import close, textbook

X, Y, MODES = two_modes()
ONES, SEEN = np.ones(120), ~np.isnan(with_holes(X, share=0.15))
# Tight, so that rounding cannot move the step at which a fit stops by enough to show.
OPTIONS = {"num_classes": 3, "tolerance": 1e-9}


def mixture(x, y=Y, weights=ONES):
    return gda.fit_mixture(KEY, x, y, num_components=2, weights=weights, **OPTIONS)


def student(x, y=Y, weights=ONES):
    return gda.fit_student(x, y, df=4, weights=weights, **OPTIONS)


def incomplete(x, y=Y, weights=ONES):
    return gda.fit_incomplete(
        np.where(SEEN[:, [0, 1, 2, 0]], x, np.nan), y, weights=weights, **OPTIONS
    )


def beside(column, x=X):
    return np.c_[x, np.broadcast_to(column, len(x))]


def flat_within_modes():
    """Two far modes a class, and a column that is constant in each, so components collapse."""
    x = beside(MODES, base_data()[0])
    x[:, 0] += 12 * MODES
    return x


def posterior(fit, x, **options):
    return np.asarray(gda.predict_proba(fit(x, **options)[0], x))


def bound(dtype):
    return 1e-8 if dtype == np.float64 else 5e-3


BASE = beside(0.0)
over_fits = pytest.mark.parametrize("fit", [mixture, student, incomplete])


@pytest.mark.slow
@over_fits
def test_units_offsets_and_redundant_columns_change_nothing(fit, dtype):
    expected = posterior(fit, BASE)
    assert np.mean(expected.argmax(1) == Y) > 0.7
    for x in (
        BASE * 1e-5,
        BASE * [1e-6, 1, 1e9, 1],
        BASE * 1e-13,
        BASE * 1e10,
        beside(0.1),
        beside(X[:, 0]),
        beside(3 - 2 * X[:, 0]),
    ):
        close(posterior(fit, x), expected, bound(dtype))
    close(posterior(fit, BASE + [1.7e9, 0, 0, 1.7e9]), expected, max(bound(dtype), 1e-5))


@pytest.mark.slow
@over_fits
def test_weights_have_no_scale_and_zero_deletes(fit, dtype):
    close(posterior(fit, BASE, weights=1e-10 * ONES), posterior(fit, BASE), bound(dtype))
    kept = np.arange(120) % 7 != 0
    expected = posterior(fit, BASE, weights=1.0 * kept)
    for junk in np.nan, np.inf, 1e7:
        model, _ = fit(np.where(kept[:, None], BASE, junk), np.where(kept, Y, -1), 1.0 * kept)
        close(gda.predict_proba(model, BASE), expected, bound(dtype))


@over_fits
def test_an_integer_weight_repeats_a_row(fit, x64):
    source = np.arange(120) - (np.arange(120) % 4 == 1)
    x = np.where(SEEN[:, [0, 1, 2, 0]].all(1, keepdims=True), BASE, BASE)
    pairs = SEEN[source].all(1) & SEEN.all(1)
    source = np.where(pairs, source, np.arange(120))
    weighted, info = fit(x, weights=1.0 * np.bincount(source, minlength=120))
    repeated, same = fit(x[source])
    close(gda.predict_proba(weighted, x), gda.predict_proba(repeated, x), 1e-8)
    close(info.bic, same.bic, 1e-8)


@pytest.mark.slow
@over_fits
def test_singular_classes_fall_back_and_empty_ones_get_probability_zero(fit, dtype):
    noise = np.random.default_rng(0).normal(size=(120, 3))
    with pytest.warns(gda.FallbackWarning, match="constant within"):
        close(posterior(fit, beside(1e-3 * Y, noise)).argmax(1), Y, 0)
    for rows in 1, 2:
        few = quietly(posterior, fit, BASE, weights=1.0 * (np.arange(120) >= 40 - rows))
        assert np.isfinite(few).all() and np.mean(few.argmax(1)[40:] == Y[40:]) > 0.75
    without = posterior(fit, BASE, weights=1.0 * (Y != 1))
    assert (without[:, 1] == 0).all() and np.isfinite(without).all()
    constant = posterior(fit, np.full((120, 4), 0.1), weights=1.0 + Y)
    close(constant, np.tile([1 / 6, 2 / 6, 3 / 6], (120, 1)), 1e-6)


def test_a_collapsed_component_is_finite_flagged_and_free_of_units(dtype):
    x = flat_within_modes()
    with pytest.warns(gda.CollapseWarning, match="component . of class 0"):
        model, info = mixture(x)
    assert info.collapsed.all() and info.converged
    assert climbs(info, 1e-12 if dtype == np.float64 else 1e-5)
    rescaled = quietly(posterior, mixture, x * [1e-6, 1, 1e9, 1e-3])
    close(rescaled, gda.predict_proba(model, x), bound(dtype))
    assert np.mean(rescaled.argmax(1) == Y) > 0.9


def test_rounding_decides_neither_convergence_nor_the_order_of_components(dtype):
    x = flat_within_modes()
    first = quietly(mixture, x)[0]
    for scale in 1 + np.arange(1, 30) / 37:
        model, info = quietly(mixture, x * scale)
        assert info.converged
        close(model.means / scale, first.means, 1e-4)


def test_a_component_with_no_rows_gets_weight_zero(dtype):
    x = np.where((Y == 0)[:, None], BASE[0], BASE)
    model, info = quietly(mixture, x)
    assert model.num_components.tolist() == [1, 2, 2] and np.isfinite(info.bic)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(model))


def test_far_modes_keep_their_own_width(dtype):
    x = two_modes(gap=150)[0]
    model, info = mixture(beside(0.0, x))
    expected = np.sort([[x[(k == Y) & (m == MODES)].var(0) for m in (0, 1)] for k in range(3)], 1)
    close(np.sort(model.variances[..., :3], 1), expected, 1e-4)


@pytest.mark.slow
def test_modes_at_any_distance_are_no_collapse(dtype):
    for gap in 800, 1e5 if dtype == np.float32 else 1e12:
        x = two_modes(gap=gap)[0]
        model, info = mixture(beside(0.0, x))
        assert info.converged and not info.collapsed.any() and climbs(info, 1e-3)
        expected = [[x[(k == Y) & (m == MODES)].var(0) for m in (0, 1)] for k in range(3)]
        close(np.sort(model.variances[..., :3], 1), np.sort(expected, 1), 0, 0.01)


@pytest.mark.slow
def test_far_modes_are_found_among_many_columns_and_selected():
    rng, y = np.random.default_rng(0), np.arange(4000) % 2
    x = rng.normal(size=(4000, 20))
    x[:, 0] += 400 * rng.choice([-1, 1], 4000) + 4 * y
    model, choice = gda.select_mixture(KEY, x[:2000], y[:2000], candidates=(1, 2))
    assert choice.num_components == (2, 2) and climbs(choice.fit, 1e-6)
    assert np.mean(gda.predict(model, x[2000:]) == y[2000:]) > 0.96


@pytest.mark.slow
def test_a_stated_floor_does_not_yield():
    x = base_data()[0] + 800 * MODES[:, None] * [1, 0, 0]
    with pytest.warns(gda.CollapseWarning):
        model, _ = gda.fit_mixture(None, x, Y, num_components=2, init=MODES, floor=0.01)
    pooled = textbook(x, Y, shared=True, unbiased=False)[2][0]
    close(np.linalg.eigvals(np.linalg.solve(pooled, model.covariances)).min(-1), 0.01, 0, 1e-4)


def test_a_column_that_is_always_missing_is_dropped(dtype):
    model, _ = incomplete(beside(np.nan))
    close(gda.predict_proba(model, BASE), posterior(incomplete, BASE), bound(dtype))


@pytest.mark.slow
def test_one_component_falls_back_as_the_plain_fit_does(x64):
    x = beside(np.where(Y == 0, 1.0, X[:, 0] ** 2))
    model, _ = quietly(gda.fit_mixture, None, x, Y, num_components=1, weights=ONES)
    plain = fit_quietly(x, Y, weights=ONES, unbiased=False)
    assert (plain.fallback > 0).all()
    close(model.fallback[:, 0], plain.fallback, 1e-12)
    close(model.covariances[:, 0], plain.covariances, 1e-10)


@pytest.mark.slow
@pytest.mark.parametrize("covariance", ["full", "diagonal"])
def test_no_component_is_narrower_than_the_recording_step(covariance):
    rng, y = np.random.default_rng(0), np.zeros(200, int)
    x = np.c_[rng.normal(size=200), np.where(rng.random(200) < 0.6, 0, rng.normal(size=200))]
    x[:, 1] = 2.54 * np.round(x[:, 1], 1) + 7
    with pytest.warns(gda.CollapseWarning):
        model, info = gda.fit_mixture(
            jax.random.key(0), x, y, num_components=2, covariance=covariance
        )
    close(np.min(model.variances[..., 1]), 0.254**2 / 12, 0, 0.01)
    assert np.diff(info.history).min() > -1e-3
