"""Penalised discriminant analysis, against dense NumPy."""

import functools

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import gdajax as gda
from tests.support import close, gaussian_posterior, random_data, textbook

X, Y = random_data(n=48, d=6)
SECOND = np.diff(np.eye(6), 2, axis=0)
OMEGA = SECOND.T @ SECOND
lda = functools.partial(gda.fit, shared=True)


@pytest.mark.parametrize("shared", [False, True])
def test_the_matrix_is_added_to_each_covariance(shared, x64):
    expected = textbook(X, Y, shared=shared)[2] + 0.3 * OMEGA
    for matrix in OMEGA, OMEGA.tolist(), sparse.csr_array(OMEGA):
        params = gda.fit(X, Y, shared=shared, regularizer=gda.Penalty(matrix, 0.3))
        close(params.covariances, expected, 1e-10)


def test_roughness_of_a_signal_and_of_an_image(x64):
    pooled = textbook(X, Y, shared=True)[2][0]
    level = pooled.trace() / 6
    close(
        lda(X, Y, regularizer=gda.Roughness(2.0)).covariances[0], pooled + 2 * level * OMEGA, 1e-10
    )
    added = lda(X, Y, regularizer=gda.Roughness(1.0, 1, (2, 3))).covariances[0] - pooled
    image = np.random.default_rng(0).normal(size=(2, 3))
    expected = sum((np.diff(image, axis=axis) ** 2).sum() for axis in (0, 1))
    close(image.ravel() @ added @ image.ravel(), level * expected, 1e-10)


def test_wide_spectra_get_the_dense_answer_in_float32():
    rng, y = np.random.default_rng(0), np.arange(80) % 2
    bump = np.exp(-(np.linspace(-4, 4, 200) ** 2))
    x = 1e-4 * (rng.normal(size=(80, 200)) + 0.5 * y[:, None] * bump)
    prior, means, matrices = textbook(x[:40], y[:40], shared=True)
    second = np.diff(np.eye(200), 2, axis=0)
    matrices = matrices + 1000 * matrices[0].trace() / 200 * second.T @ second
    found = gda.predict_proba(lda(x[:40], y[:40], regularizer=gda.Roughness(1000.0)), x[40:])
    close(found, gaussian_posterior(prior, means, matrices, x[40:]), 2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("shared", [False, True])
def test_leave_one_out_equals_refits(shared, x64):
    options = {"regularizer": gda.Penalty(OMEGA, 0.5), "class_prior": [1, 1, 1], "shared": shared}
    expected = [
        gda.log_posterior(gda.fit(np.delete(X, i, 0), np.delete(Y, i), **options), X[i])
        for i in range(48)
    ]
    close(gda.select.loo_log_posterior(X, Y, **options), expected, 1e-9)


@pytest.mark.slow
def test_a_tuned_penalty_finds_a_smooth_direction_that_shrinkage_misses():
    rng, y = np.random.default_rng(0), np.arange(40) % 2
    bump = 0.7 * np.exp(-(np.linspace(-4, 4, 100) ** 2))
    truth = gda.from_moments([0 * bump, bump], 1.0, covariance="spherical", shared=True)
    x, grid = rng.normal(size=(40, 100)) + y[:, None] * bump, {"amount": np.logspace(-1, 4, 6)}
    tuned, _ = gda.select.tune(x, y, gda.Roughness, grid, shared=True)
    shrunk = lda(x, y, regularizer=gda.OAS())
    assert gda.simulate.linear_error(tuned, truth) < 0.8 * gda.simulate.linear_error(shrunk, truth)


def test_the_amount_can_be_traced_and_differentiated(x64):
    def variance(amount):
        return lda(X, Y, regularizer=gda.Penalty(OMEGA, amount), strict=True).variances[0, 2]

    close(jax.vmap(jax.grad(variance))(np.array([0.1, 2.0])), OMEGA[2, 2], 1e-9)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"regularizer": gda.Penalty(OMEGA - 0.01 * np.eye(6))}, "positive semi-definite"),
        ({"regularizer": gda.Penalty(np.triu(OMEGA))}, "symmetric"),
        ({"regularizer": gda.Penalty(np.eye(6)[::-1])}, "positive semi-definite"),
        ({"regularizer": gda.Penalty(OMEGA, -1.0)}, "not negative"),
        ({"regularizer": gda.Penalty(np.eye(5))}, r"shape \(6, 6\)"),
        ({"regularizer": gda.Roughness(1.0, shape=(2, 2))}, "6 columns"),
        ({"regularizer": gda.Roughness(1.0, 6)}, "longer axis"),
        ({"regularizer": gda.Roughness(1.0), "covariance": "diagonal"}, "covariance='full'"),
        ({"regularizer": gda.Roughness(1.0), "covariance": gda.LowRank(1)}, "covariance='full'"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        lda(X, Y, **options)


def test_a_frame_is_not_read_by_position():
    with pytest.raises(TypeError, match="to_numpy"):
        gda.Penalty(pd.DataFrame(OMEGA))
