"""Gibbs sampling against exact posteriors, brute force and EM. One shape has one program."""

import functools
import io

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import gdajax as gda
from gdajax import bayes
from gdajax.bayes.diagnostics import convergence
from tests.support import (
    DIAGONAL_LDA,
    QDA,
    SPHERICAL_QDA,
    close,
    over_kinds,
    random_data,
    reference,
)

pytestmark = pytest.mark.filterwarnings("ignore::gdajax.ConvergenceWarning")

KEY = jax.random.key(0)
X, Y = random_data(n=30, d=2)
gibbs = functools.partial(bayes.gibbs, progress_bar=False)
short = functools.partial(gibbs, KEY, num_warmup=200, num_draws=100, num_chains=2)


def within_monte_carlo_error(draws, expected):
    draws = np.asarray(draws, float).reshape(*draws.shape[:2], -1)
    errors = draws.std((0, 1)) / np.sqrt(np.nan_to_num(convergence(draws)[1], nan=1))
    assert (abs(draws.mean((0, 1)) - np.ravel(expected)) <= 4.5 * errors + 1e-6).all()


def assert_exact(draws, posterior):
    centre = bayes.mean(posterior)
    squares = (np.asarray(draws.means) - np.asarray(centre.means)) ** 2
    parts = [
        (draws.means, centre.means),
        (draws.covariances, centre.covariances),
        (draws.class_prior, centre.class_prior),
        (squares, centre.variances / posterior.mean_strength[:, None]),
    ]
    ours = np.concatenate([np.reshape(a, (*squares.shape[:2], -1)) for a, _ in parts], -1)
    within_monte_carlo_error(ours, np.concatenate([np.ravel(b) for _, b in parts]))


@pytest.mark.slow
@over_kinds([QDA, DIAGONAL_LDA, SPHERICAL_QDA])
def test_with_nothing_latent_the_posterior_is_the_exact_one(kind):
    weights = np.linspace(0.5, 2, len(Y))
    draws, info = gibbs(KEY, X, Y, weights=weights, **kind)
    assert info.converged and draws.means.shape == (4, 1000, 3, 2)
    assert_exact(draws, bayes.fit(X, Y, weights=weights, **kind))


@pytest.mark.slow
def test_so_is_that_of_the_sweeps_under_vmap_and_a_bad_data_set_is_nan_alone():
    weights = np.ones((3, len(Y)), np.float32)
    weights[0, :3], weights[2, 0] = 0, 0.5
    x = np.stack([np.where(weights[0, :, None] == 0, 1e7, X), X, X]).astype(np.float32)
    x[1, 4, 0] = np.inf

    def run(x, weights):
        return gibbs(KEY, x, Y, weights=weights, num_warmup=20, num_draws=500)

    draws, info = jax.jit(jax.vmap(run))(x, weights)
    assert info.converged.tolist() == [True, False, False] and np.isnan(draws.means[1:]).all()
    assert_exact(jax.tree.map(lambda leaf: leaf[0], draws), bayes.fit(X[3:], Y[3:]))


@pytest.mark.slow
def test_heavy_tails_with_repeated_rows_agree_with_a_grid():
    x, copies = np.array([-0.9, -0.3, 0.1, 0.4, 1.2, 7.0]), np.array([1, 2, 3, 1, 0, 1])
    prior = bayes.Prior(mean=0.5, scale=1.0, strength=2.0, mean_strength=0.5)
    options = {"df": None, "prior": prior, "weights": copies, "covariance": "diagonal"}
    draws, _ = gibbs(KEY, x[:, None], np.zeros(6, int), num_draws=3000, **options)
    axes = np.linspace(-3, 4, 71), np.linspace(-4, 4, 61), np.linspace(-4, 5, 61)
    mean, log_variance, log_excess = grid = np.stack(np.meshgrid(*axes))
    variance, excess = np.exp(grid[1:])
    logs = stats.invgamma(2, scale=1).logpdf(variance) + log_variance
    logs += stats.gamma(2, scale=10).logpdf(excess) + log_excess
    logs += stats.norm(0.5, np.sqrt(2 * variance)).logpdf(mean)
    logs += sum(stats.t.logpdf(v, 1 + excess, mean, variance**0.5) for v in np.repeat(x, copies))
    ours = draws.means[..., 0], np.log(draws.params.variances[..., 0]), np.log(draws.df - 1)
    for power in 1, 2:
        expected = (special.softmax(logs) * grid**power).sum((1, 2, 3))
        within_monte_carlo_error(np.concatenate(ours, -1) ** power, expected)


@pytest.mark.slow
def test_missing_cells_agree_with_em_on_pima():
    data = reference("pima_missing")
    x, y = data["x_train"], data["y_train"]
    (draws, info), fitted = gibbs(KEY, x, y), gda.fit_incomplete(x, y)[0]
    assert np.isnan(x).any() and info.converged
    for name, most in ("means", 0.2), ("covariances", 1):
        values = np.asarray(getattr(draws, name))
        close((values.mean((0, 1)) - getattr(fitted, name)) / values.std((0, 1)), 0, most)


LABELS = np.arange(1000) % 2


def noise(rng):
    return rng.normal(size=len(LABELS))


def plain(rng):
    return np.c_[noise(rng), noise(rng)] + 2 * LABELS[:, None]


def prices(rng):
    bid = 1000 + 200 * noise(rng)
    return np.c_[bid, bid + 1 + 1.5 * LABELS + 0.2 * noise(rng)]


def times(rng):
    start = 1.7e9 + 3.15e7 * rng.random(len(LABELS))
    return np.c_[start, start + 600 + 3000 * LABELS + 300 * noise(rng)]


def accuracy(draws, x):
    some = jax.tree.map(lambda leaf: leaf[:, ::20], draws)
    return (bayes.predictive(some, x).probabilities.argmax(1) == LABELS).mean()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "least"),
    [
        (lambda rng: plain(rng) * [1e-6, 1e9], 0.9),
        (lambda rng: plain(rng) + [1.7e9, 0], 0.9),
        (prices, 0.99),
        (times, 0.99),
        (lambda rng: plain(rng) * [1, 0] + 0.1, 0.81),
        (lambda rng: plain(rng)[:, [0, 0]], 0.81),
        (lambda rng: np.c_[noise(rng), LABELS], 1),
    ],
    ids=["units", "offset", "prices", "times", "constant", "copy", "label"],
)
def test_missing_cells_in_awkward_columns(make, least):
    rng = np.random.default_rng(0)
    x = make(rng)
    draws, info = short(np.where(rng.random(x.shape) < 0.1, np.nan, x), LABELS)
    assert accuracy(draws, make(rng)) >= least and info.max_r_hat < 1.1


@pytest.mark.slow
@pytest.mark.parametrize("gap", [400, 4e4])
def test_far_modes_do_not_widen_the_default_prior(gap):
    rng = np.random.default_rng(0)
    x = plain(rng) + np.c_[gap * rng.choice([-1, 1], len(LABELS)), 0 * LABELS]
    draws, _ = short(x, LABELS, num_components=2)
    close(np.mean(draws.variances, (0, 1)), 1, 0.3)


@pytest.mark.slow
def test_no_component_sits_on_a_tied_value():
    rng = np.random.default_rng(0)
    x = np.c_[noise(rng), np.where(rng.random(len(LABELS)) < 0.6, 0, np.round(noise(rng), 1))]
    # A prior this weak holds no variance up.
    draws, _ = short(x, LABELS, num_components=2, prior=bayes.Prior(strength=1e-3))
    close(np.sqrt(np.min(draws.variances[..., 1], -1)), 0.1 / 12**0.5, 0, 0.25)


@pytest.mark.slow
def test_a_mixture_of_heavy_tails_with_wild_rows_holes_and_few_labels():
    rng = np.random.default_rng(0)
    centres = np.array([[[-6, 0], [6, 0]], [[0, 6], [0, 6]]])[LABELS, rng.integers(2, size=1000)]
    x = centres + rng.standard_normal((1000, 2)) / np.sqrt(rng.chisquare(3, (1000, 1)) / 3)
    spoiled = np.where(rng.random(x.shape) < 0.1, np.nan, x)
    spoiled[7], known = 1e10, np.arange(1000) < 60
    options = {"num_components": (2, 1), "df": 3, "labeled": known, "covariance": "diagonal"}
    draws, _ = short(spoiled, np.where(known, LABELS, -1), **options)
    close(np.mean(draws.component_params.variances[:, :, :3]), 1, 0.2)
    assert accuracy(draws, x) > 0.97 and (np.asarray(draws.mixing)[..., 1, 1] == 0).all()

    one, rows = jax.tree.map(lambda leaf: leaf[0, 0], draws), x[:5]
    parts = zip(one.components.means, one.components.scales, strict=True)
    densities = np.array([stats.multivariate_t(*part, df=3).pdf(rows) for part in parts])
    expected = np.log((np.asarray(one.mixing)[..., None] * densities.reshape(2, 2, 5)).sum(1)).T
    gda.save(file := io.BytesIO(), one)
    file.seek(0)
    close(gda.log_likelihood(gda.load(file), rows), expected, 1e-4)
    close(gda.impute(one, [[0, np.nan]], y=[1])[0, 1], one.means[1, 0, 1], 1e-4)
    assert gda.select.num_parameters(one) == 2 + 3 * 4 + 2
    with pytest.raises(TypeError, match="not Student"):
        gda.train.unconstrain(one)


@pytest.mark.slow
@pytest.mark.filterwarnings("default::gdajax.ConvergenceWarning")
def test_poor_chains_warn_and_the_bar_counts_sweeps(capsys):
    x = plain(np.random.default_rng(0))
    x[2:, 0] = np.nan
    with pytest.warns(gda.ConvergenceWarning, match="R-hat is .* raise num_warmup") as caught:
        _, info = short(x, LABELS, progress_bar=True)
    assert caught[0].filename == __file__ and not info.converged
    assert "300/300" in capsys.readouterr().err


UNRECORDED = pd.DataFrame(np.where(np.c_[0 * LABELS, LABELS] == 1, np.nan, 1.0), columns=[*"ab"])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"prior": bayes.Jeffreys()}, ValueError, "improper"),
        ({"weights": np.full(30, 0.5)}, ValueError, "whole numbers; row 0 has 0.5"),
        ({"weights": np.full(30, 1e13)}, ValueError, "GB of memory"),
        ({"y": np.eye(3)[Y]}, ValueError, "takes labels"),
        ({"df": -1}, ValueError, "df must be positive"),
        ({"mixing_prior": 0}, ValueError, "mixing_prior"),
        ({"covariance": gda.LowRank(1)}, ValueError, "Bayesian fits take"),
        ({"num_draws": 10**12}, ValueError, "GB of memory"),
        ({"labeled": np.zeros(30, bool)}, ValueError, "False for every row"),
        ({"x": UNRECORDED, "y": LABELS}, ValueError, "Class 1 has no value in column 1 .'b'"),
        ({"x": np.where(X > 2, np.nan, X), "missing": False}, ValueError, "x has nan in row"),
    ],
)
def test_bad_input_is_named(options, error, message):
    with pytest.raises(error, match=message):
        gibbs(KEY, **{"x": X, "y": Y, "num_components": 2} | options)
