"""Fits that compile no repair: strict ones, and those that a ridge keeps well-conditioned."""

from functools import partial

import jax
import numpy as np
import pytest

import gdajax as gda
from tests.support import (
    LDA,
    NAIVE_BAYES,
    QDA,
    close,
    gaussian_posterior,
    over_kinds,
    random_data,
    textbook,
)

X, Y = random_data()
FEW = np.r_[np.flatnonzero(Y < 2), np.flatnonzero(Y == 2)[:3]]
FLAT = np.c_[X[:, :3], np.where(Y == 1, 0.3, X[:, 3])]
COPIED = X[:, [0, 1, 2, 1]]


@over_kinds()
def test_a_strict_fit_is_the_textbook_one(kind):
    expected = gaussian_posterior(*textbook(X, Y, **kind), X)
    close(gda.predict_proba(gda.fit(X, Y, strict=True, **kind), X), expected, 1e-5)
    params = gda.estimate(gda.summarize(X, Y, **kind), strict=True)
    close(gda.predict_proba(params, X), expected, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("x", "y", "kind", "message"),
    [
        (X[FEW], Y[FEW], QDA, "class 2 is singular: it has too few rows"),
        (FLAT, Y, QDA, "class 1 is singular: a column is constant within it"),
        (FLAT, Y, NAIVE_BAYES, "class 1 is singular: a column is constant within it"),
        (COPIED, Y, LDA, "pooled covariance is singular: its columns are linearly dependent"),
        (*random_data(n=18, d=140), LDA, "pooled covariance is singular: the data has too few"),
    ],
    ids=["few", "flat", "flat diagonal", "copy", "wide"],
)
def test_a_singular_estimate_raises(x, y, kind, message, dtype):
    with pytest.raises(ValueError, match=message):
        gda.fit(x.astype(dtype), y, strict=True, **kind)
    assert np.isfinite(gda.fit(x, y, strict=True, regularizer=gda.Ridge(0.1), **kind).offsets).all()


def test_under_vmap_only_the_singular_models_are_nan():
    fit = partial(gda.fit, num_classes=4, strict=True)
    constant = np.c_[X[:, :3], np.full(len(X), 0.1)]
    labels = jax.jit(jax.vmap(lambda x: gda.predict(fit(x, Y), x)))(
        np.stack([X, FLAT, COPIED, constant])
    )
    assert (labels[1:3] == -1).all()
    for found, x in (labels[0], X), (labels[3], X[:, :3]):
        close(found, gaussian_posterior(*textbook(x, Y), x).argmax(1), 0)


def test_rows_with_more_digits_are_solved_in_float64():
    x = np.c_[X[:, :3], X[:, 0] + 1e-3 * (X[:, 3] + Y)]
    expected = gaussian_posterior(*textbook(x, Y, **LDA), x)
    close(gda.predict_proba(gda.fit(x, Y, strict=True, **LDA), x), expected, 1e-4)
    with pytest.raises(ValueError, match="singular"):
        gda.fit(np.float32(x), Y, strict=True, **LDA)


def test_strict_must_be_a_flag():
    with pytest.raises(TypeError, match="strict"):
        gda.fit(X, Y, strict="yes")


@pytest.mark.slow
@over_kinds([QDA, LDA, NAIVE_BAYES])
def test_a_known_ridge_needs_no_repair_however_bad_the_rows(kind):
    """A class of two rows holds all of one column's variance, and another column copies it."""
    y = np.r_[2, 2, Y[2:] % 2]
    lone = np.r_[1.0, -1.0, np.zeros(len(y) - 2)]
    x = np.float32(np.c_[lone, lone, y, X[:, 0]])

    def log_p(x, amount):
        return gda.log_posterior(gda.fit(x, y, regularizer=gda.Ridge(amount), **kind), x)

    known, traced = jax.jit(partial(log_p, amount=0.02)), jax.jit(log_p)
    assert len(known.lower(x).as_text()) < 0.9 * len(traced.lower(x, 0.02).as_text())
    close(known(x), traced(x, 0.02), 1e-3, rtol=1e-3)
    assert np.isfinite(jax.jit(partial(log_p, amount=1e-9))(x)).all()
