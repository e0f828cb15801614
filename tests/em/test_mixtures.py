"""`fit_mixture` against a textbook EM, and its starts, restarts and criteria."""

import functools

import jax
import numpy as np
import pytest

import gdajax as gda
from experiments.data import base_data, fit_quietly
from tests.em.support import (
    KEY,
    climbs,
    parts_of,
    textbook_e_step,
    textbook_m_step,
    two_modes,
)
from tests.support import close

pytestmark = pytest.mark.usefixtures("x64")

X, Y, MODES = two_modes()
OWN = np.eye(3, dtype=bool)[Y]
SHARES = np.random.default_rng(1).dirichlet([1, 1], len(X))
WEIGHTS = 1.0 + np.arange(len(X)) % 3
fit_two = functools.partial(gda.fit_mixture, num_components=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("covariance", "shared", "parameters"),
    [
        ("full", False, 6 * 6),
        ("full", "class", 3 * 6),
        ("full", True, 6),
        ("diagonal", "class", 3 * 3),
        ("diagonal", True, 3),
        ("spherical", False, 6),
    ],
)
def test_steps_match_the_textbook(covariance, shared, parameters):
    kind = {"covariance": covariance, "shared": shared}
    model, info = fit_two(
        None, X, Y, init=SHARES, weights=WEIGHTS, max_steps=6, tolerance=0, **kind
    )
    shares, history = OWN[..., None] * SHARES[:, None], []
    for _ in range(6):
        parts = textbook_m_step(X, WEIGHTS[:, None, None] * shares, **kind)
        shares, terms = textbook_e_step(X, OWN, *parts)
        history.append(WEIGHTS @ terms)
    for actual, expected in zip(parts_of(model), parts, strict=True):
        close(actual, expected, 1e-10)
    close(info.history, history, 1e-9)
    parameters += 2 + 3 + 6 * 3
    close(info.aic, -2 * history[-1] + 2 * parameters, 1e-8)
    close(info.bic, -2 * history[-1] + parameters * np.log(WEIGHTS.sum()), 1e-8)


@pytest.mark.slow
def test_unlabelled_rows_match_the_textbook_when_blocks_are_many():
    rng = np.random.default_rng(0)
    y, known = rng.integers(3, size=12_000), rng.random(12_000) < 0.6
    means = rng.normal(size=(3, 2, 8))
    x = rng.normal(size=(len(y), 8)) + means[y, rng.integers(2, size=len(y))]
    start = gda.from_moments(
        means.reshape(6, 8) + 0.3, np.ones(8), covariance="diagonal", shared=True
    )
    start = gda.Mixture.of(start, np.ones((3, 2)))
    fit = functools.partial(fit_two, None, x, np.where(known, y, -1), labeled=known, tolerance=0)
    first, _ = fit(init=start, max_steps=1)
    allowed = np.eye(3, dtype=bool)[y] | ~known[:, None]
    shares, _ = textbook_e_step(x, allowed, *parts_of(start))
    for actual, expected in zip(parts_of(first), textbook_m_step(x, shares), strict=True):
        close(actual, expected, 1e-10)


@pytest.mark.slow
@pytest.mark.parametrize(("count", "shared"), [(1, False), (2, True)])
def test_unlabelled_rows_reach_a_fixed_point_and_help(count, shared):
    x, y = base_data() if count == 1 else (X, Y)
    known = np.arange(len(x)) % 40 < 4
    model, info = gda.fit_mixture(
        KEY,
        x,
        np.where(known, y, np.nan),
        num_components=count,
        shared=shared,
        labeled=known,
        tolerance=1e-14,
    )
    shares, terms = textbook_e_step(x, OWN | ~known[:, None], *parts_of(model))
    for actual, expected in zip(
        parts_of(model), textbook_m_step(x, shares, shared=shared), strict=True
    ):
        close(actual, expected, 1e-5)
    close(info.log_likelihood, terms.sum(), 1e-9)
    assert climbs(info)
    few = fit_quietly(x, y, weights=known, shared=shared)
    assert np.mean(gda.predict(model, x) == y) > np.mean(gda.predict(few, x) == y) + 0.05


@pytest.mark.slow
@pytest.mark.parametrize(
    ("regularizer", "shared"),
    [
        (None, False),
        (gda.Friedman(0.3, 0.2), False),
        (gda.LedoitWolf(), "class"),
        (gda.ShrunkenCentroids(0.5), True),
    ],
    ids=lambda value: type(value).__name__,
)
def test_one_component_is_the_plain_fit(regularizer, shared):
    options = {"regularizer": regularizer, "weights": WEIGHTS, "class_prior": [0.7, 0.3, 0]}
    model, info = gda.fit_mixture(None, X, Y, num_components=1, shared=shared, **options)
    plain = gda.fit(X, Y, unbiased=False, shared=shared is True, **options)
    close(model.means[:, 0], plain.means, 1e-12)
    close(model.covariances[:, 0], plain.covariances, 1e-12)
    close(model.shrinkage[:, 0], plain.shrinkage, 1e-12)
    close(model.class_prior, plain.class_prior, 1e-15)
    assert info.converged and info.num_steps <= 4


@pytest.mark.slow
def test_a_regularized_mixture_is_a_fixed_point_of_fit_on_its_responsibilities():
    options = {"regularizer": gda.LedoitWolf(), "weights": WEIGHTS}
    model, _ = fit_two(None, X, Y, init=MODES, tolerance=1e-14, **options)
    shares = textbook_e_step(X, OWN, *parts_of(model))[0] * WEIGHTS[:, None, None]
    residuals = X[:, None, None] - np.asarray(model.means)
    _, _, matrices = textbook_m_step(X, shares)
    unit = np.diag(textbook_m_step(X, shares, shared=True)[2][0, 0])
    fourth = (shares * (residuals**2 / unit).sum(-1) ** 2).sum(0) / shares.sum(0)
    scaled = matrices / np.sqrt(np.outer(unit, unit))
    squares, level = (scaled**2).sum((2, 3)), np.einsum("kmii->km", scaled) / 3
    share = np.minimum(1, (fourth - squares) / shares.sum(0) / (squares - 3 * level**2))
    close(model.shrinkage, share, 1e-6)
    share, level = share[..., None, None], level[..., None, None]
    close(model.covariances, (1 - share) * matrices + share * level * np.diag(unit), 1e-6)


@pytest.mark.slow
def test_the_modes_are_found_and_the_criteria_agree_with_scoring():
    model, info = fit_two(KEY, X, Y)
    found = np.asarray(gda.responsibilities(model, X))[np.arange(len(X)), Y].argmax(-1)
    for k in range(3):
        agreement = np.mean((found == MODES)[k == Y])
        assert max(agreement, 1 - agreement) >= 0.95
    close(info.bic, gda.select.bic(model, X, Y), 1e-9)
    assert info.converged and info.history[info.num_steps - 1] == info.history[-1]


def test_each_class_may_have_its_own_count():
    model, _ = gda.fit_mixture(KEY, X, Y, num_components=(1, 2, 1))
    assert model.num_components.tolist() == [1, 2, 1]
    close(model.covariances[0, 0], np.cov(X[Y == 0].T, bias=True), 1e-12)
    close(model.means[1], fit_two(KEY, X, Y)[0].means[1], 1e-2)


@pytest.mark.slow
def test_a_warm_start_stays_at_its_fixed_point_whatever_its_origin():
    model, info = fit_two(KEY, X, Y, tolerance=1e-13)
    parts = gda.from_moments(model.means.reshape(6, 3), model.covariances.reshape(6, 3, 3))
    again, more = fit_two(None, X, Y, init=gda.Mixture.of(parts, model.mixing))
    close(again.means, model.means, 1e-5)
    assert more.num_steps == 3 and more.log_likelihood >= info.log_likelihood - 1e-9


@pytest.mark.slow
def test_responsibilities_as_labels_are_weighted_copies():
    soft = 0.9 * OWN + 0.1 / 3
    model, _ = gda.fit_mixture(None, X[::3], soft[::3], num_components=1, class_prior=[1, 1, 1])
    shares = soft[::3, :, None]
    close(model.covariances, textbook_m_step(X[::3], shares)[2], 1e-12)


@pytest.mark.slow
def test_the_likelihood_never_falls_and_spikes_lose_the_restarts():
    # Four copies of a far row invite a component of no width.
    x = base_data()[0]
    x[:4] = [7, 0, 0]
    keys = jax.random.split(KEY, 12)
    _, single = jax.vmap(lambda key: fit_two(key, x, Y, num_restarts=1))(keys)
    assert all(climbs(jax.tree.map(lambda a, i=i: a[i], single)) for i in range(len(keys)))
    spiked = np.asarray(single.collapsed[:, 0].any(-1))
    assert 0 < spiked.sum() < len(keys)
    assert single.log_likelihood[spiked].max() > single.log_likelihood[~spiked].max()
    _, several = fit_two(KEY, x, Y, num_restarts=12)
    assert not several.collapsed.any() and climbs(several)


def test_bic_chooses_a_count_for_each_class():
    x = np.where((Y == 1)[:, None], base_data()[0], two_modes(gap=12)[0])
    model, info = gda.select_mixture(KEY, x, Y, candidates=(2, 1))
    assert info.num_components == (2, 1, 2) == tuple(model.num_components.tolist())
    close(info.bic[0].sum(), gda.select.bic(gda.fit(x, Y, unbiased=False), x, Y), 1e-8)
    close(info.bic.min(0).sum(), info.fit.bic, 1e-2)


@pytest.mark.slow
def test_running_out_of_steps_warns_unless_they_were_asked_for():
    with pytest.warns(gda.ConvergenceWarning, match="6 steps"):
        _, info = fit_two(None, X, Y, init=SHARES, weights=WEIGHTS, max_steps=6)
    assert not info.converged and info.num_steps == 6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_components": 0}, "num_components must be a whole number"),
        ({"num_components": (1, 2)}, "one for each of the 3 classes"),
        ({"num_restarts": 0}, "num_restarts"),
        ({"max_steps": 0}, "max_steps"),
        ({"max_steps": 10**12}, "GB of memory"),
        ({"tolerance": -1}, "tolerance must be one number"),
        ({"floor": 0}, "floor must be one number"),
        ({"shared": "all"}, "shared, unless 'class'"),
        ({"covariance": gda.LowRank(1)}, "EM fits take covariance="),
        ({"key": None}, "need a key"),
        ({"init": SHARES[:5]}, "init must be a model"),
        ({"init": MODES + 1}, "init gives row 1 no share"),
        ({"init": -SHARES}, "init gives row 0 no share"),
        ({"labeled": MODES}, "boolean mask"),
        ({"labeled": MODES[:5] > 0}, "one entry for each"),
        ({"labeled": MODES < 0}, "False for every row"),
        ({"class_prior": [1, -1, 1]}, "class 1 has -1"),
        ({"regularizer": gda.Friedman(2.0, 0.0)}, "must lie between 0 and 1"),
        ({"x": np.where(np.arange(120)[:, None] == 7, np.nan, X)}, "nan in row 7"),
        ({"y": Y - 1}, "Row 0 has the label -1"),
        ({"y": Y - 1, "labeled": MODES > 0}, "Row 1 has the label -1"),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_bad_input_is_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        gda.fit_mixture(**{"key": KEY, "x": X, "y": Y, "num_components": 2} | options)
