"""`fit_incomplete` against direct maximisation, and `impute` against the regression formula."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special

import gdajax as gda
from experiments.data import base_data
from gdajax._kernels import missing
from gdajax.sklearn import GaussianClassifier
from tests.em.support import climbs, with_holes
from tests.support import (
    KINDS,
    central_difference,
    close,
    gaussian_log_joint,
    over_kinds,
    reference,
)

X, Y = base_data()
HOLES = with_holes(X @ (np.eye(3) + 0.4))
HOLES[5] = np.nan


def observed_joint(x, prior, means, covariances):
    """log p(observed cells, class), `(n, K)`."""
    joint = np.tile(np.log(prior), (len(x), 1))
    for seen in np.unique(~np.isnan(x), axis=0):
        if seen.any():
            rows, matrices = (np.isnan(x) != seen).all(1), covariances[:, seen][:, :, seen]
            joint[rows] = gaussian_log_joint(prior, means[:, seen], matrices, x[rows][:, seen])
    return joint


def direct_maximum(x):
    """The mean and covariance of one class by BFGS on the observed-data likelihood."""
    centre, sds, width = np.nanmean(x, 0), np.nanstd(x, 0), x.shape[1]
    z, lower = (x - centre) / sds, np.tril_indices(width)
    patterns = np.unique(~np.isnan(z), axis=0)
    groups = [(seen, z[(np.isnan(z) != seen).all(1)][:, seen]) for seen in patterns]

    def unpack(point):
        root = np.zeros((width, width))
        root[lower] = point[width:]
        return point[:width], root

    def loss(point):
        (mean, root), value = unpack(point), 0
        by_mean, by_matrix = np.zeros(width), np.zeros((width, width))
        for seen, rows in groups:
            matrix = root[seen] @ root[seen].T
            precision, residuals = np.linalg.inv(matrix), rows - mean[seen]
            pulls = residuals @ precision
            value += (len(rows) * np.linalg.slogdet(matrix)[1] + (pulls * residuals).sum()) / 2
            by_mean[seen] -= pulls.sum(0)
            by_matrix[np.ix_(seen, seen)] += len(rows) * precision - pulls.T @ pulls
        return value, np.r_[by_mean, (by_matrix @ root)[lower]]

    start = np.r_[np.zeros(width), np.eye(width)[lower]]
    mean, root = unpack(optimize.minimize(loss, start, jac=True, options={"gtol": 1e-8}).x)
    return centre + sds * mean, root @ root.T * np.outer(sds, sds)


@pytest.mark.slow
def test_pima_agrees_with_direct_maximisation(dtype):
    data, exact = reference("pima_missing"), dtype == np.float64
    x, y = data["x_train"], data["y_train"]
    params, info = gda.fit_incomplete(x, y, tolerance=1e-15 if exact else 1e-8)
    means, covariances = map(
        np.stack, zip(*(direct_maximum(x[y == k]) for k in (0, 1)), strict=True)
    )
    sds, bound = np.nanstd(x, 0), 1e-6 if exact else 2e-3
    close(params.means / sds, means / sds, bound)
    close(params.covariances / np.outer(sds, sds), covariances / np.outer(sds, sds), bound)
    joint = observed_joint(x, np.bincount(y) / len(y), means, covariances)
    close(info.log_likelihood, joint[np.arange(len(y)), y].sum(), 0, 1e-12 if exact else 1e-6)
    assert climbs(info, 1e-14 if exact else 1e-6)


@pytest.mark.slow
def test_shared_covariance_and_unlabelled_rows_give_a_stationary_point(x64):
    known, rng = np.arange(120) % 3 > 0, np.random.default_rng(0)
    params, info = gda.fit_incomplete(HOLES, Y, shared=True, labeled=known, tolerance=1e-15)
    allowed = np.eye(3, dtype=bool)[Y] | ~known[:, None]
    turn = rng.normal(size=(3, 3))

    def varied(amount):
        means = np.asarray(params.means) + amount * turn
        matrices = np.asarray(params.covariances) + amount * (turn + turn.T)
        joint = observed_joint(HOLES, np.asarray(params.class_prior), means, matrices)
        return special.logsumexp(joint, 1, b=allowed).sum()

    close(info.log_likelihood, varied(0), 1e-9)
    close(central_difference(varied, 0, 1), 0, 1e-4)
    assert climbs(info)


def test_diagonal_covariances_are_the_moments_of_each_column(x64):
    params, info = gda.fit_incomplete(HOLES, Y, covariance="diagonal", tolerance=1e-15)
    classes = HOLES.reshape(3, 40, 3)
    close(params.means, np.nanmean(classes, 1), 1e-12)
    close(params.variances, np.nanvar(classes, 1), 1e-7)
    joint = observed_joint(
        HOLES, np.ones(3) / 3, *map(np.asarray, (params.means, params.covariances))
    )
    close(info.log_likelihood, joint[np.arange(120), Y].sum(), 1e-9)


def correlated_classes(seed):
    y, root = np.arange(600) % 2, np.linalg.cholesky(0.3 * np.eye(4) + 0.7)
    x = np.random.default_rng(seed).normal(size=(600, 4)) @ root.T
    return x + np.outer(y, [1.3, 0, 0, 0]) + [0, 0, 0, 5], y


TRAIN, LABELS = correlated_classes(0)
FRESH = correlated_classes(1)[0]


def recorded(cells):
    """With only so many cells of the last column in class 1."""
    x = TRAIN.copy()
    x[1::2, 3][cells:] = np.nan
    return x


@pytest.mark.slow
@over_kinds(KINDS[:3])
def test_a_column_that_a_class_hardly_records_says_nothing(kind):
    without = gda.fit(TRAIN[:, :3], LABELS, unbiased=False, **kind)
    expected = gda.predict_proba(without, FRESH[:, :3])
    for cells in 0, 1, 2:
        params, info = gda.fit_incomplete(recorded(cells), LABELS, **kind)
        assert info.converged and climbs(info, 1e-6) and not params.fallback.any()
        close(gda.predict_proba(params, FRESH), expected, 5e-3)


@pytest.mark.slow
def test_the_estimator_borrows_an_unrecorded_column_too():
    with_it, without = (GaussianClassifier().fit(x, LABELS) for x in (recorded(0), TRAIN[:, :3]))
    assert np.mean(with_it.predict(FRESH) == without.predict(FRESH[:, :3])) > 0.99


@pytest.mark.slow
def test_columns_that_are_never_seen_together():
    def apart(rows):
        x, half = TRAIN.copy(), np.arange(600) % 4 < 2
        x[rows & half, 2] = x[rows & ~half, 3] = np.nan
        params, info = gda.fit_incomplete(x, LABELS)
        assert info.converged and climbs(info, 1e-6)
        precisions = np.linalg.inv(params.covariances)
        return -precisions[:, 2, 3] / np.sqrt(precisions[:, 2, 2] * precisions[:, 3, 3])

    # The true partial correlation is 0.29.
    close(apart(LABELS == 1), 0.29, 0.1)
    close(apart(LABELS >= 0), 0, 1e-4)


@pytest.mark.slow
def test_each_row_is_worked_in_the_tier_of_its_own_missing_cells(x64, monkeypatch):
    histogram = np.bincount(np.r_[np.ones(3999, int), 62], minlength=65)
    assert missing.tier_bounds(4000, 64, histogram) == missing.tier_bounds(4000, 64, None)
    assert missing.tier_bounds(4000, 64, None) == (1, 8, 64)

    rng, y = np.random.default_rng(0), np.arange(3000) % 2
    x = rng.normal(size=(3000, 8)) @ (np.eye(8) + 0.2) + y[:, None]
    x[np.arange(3000), rng.integers(8, size=3000)] = x[7, 2:] = x[100:140, :3] = np.nan
    x[1::2, 7] = np.where(np.arange(1500) < 2, 1.0, np.nan)
    fit = functools.partial(gda.fit_incomplete, num_classes=2, tolerance=0, max_steps=6)
    expected = fit(x, y)
    monkeypatch.setattr(missing, "WORTH_TIERS", 0)
    found = jax.jit(fit)(x, y)
    close(found[0].covariances, expected[0].covariances, 1e-10)
    close(found[1].history, expected[1].history, 1e-7)


def test_infinite_cells_are_refused():
    with pytest.raises(ValueError, match="inf in row 3, column 1"):
        gda.fit_incomplete(np.where(X[3, 1] == X, np.inf, HOLES), Y)


def regressions(x, means, covariances):
    """Each row completed under each Gaussian, `(n, G, d)`."""
    filled = np.repeat(x[:, None], len(means), 1)
    for row, own in zip(x, filled, strict=True):
        seen = ~np.isnan(row)
        for g, (mean, matrix) in enumerate(zip(means, covariances, strict=True)):
            pull = np.linalg.solve(matrix[seen][:, seen], (row - mean)[seen])
            own[g, ~seen] = (mean + matrix[:, seen] @ pull)[~seen]
    return filled


@pytest.mark.slow
@pytest.mark.parametrize("shared", [False, True])
def test_imputed_cells_are_conditional_means(shared, x64):
    params = gda.fit(X @ (np.eye(3) + 0.4), Y, shared=shared)
    parts = [np.asarray(a) for a in (params.class_prior, params.means, params.covariances)]
    filled, odds = regressions(HOLES, *parts[1:]), special.softmax(observed_joint(HOLES, *parts), 1)
    close(gda.impute(params, HOLES), np.einsum("nk,nkd->nd", odds, filled), 1e-12)
    if shared:
        student = gda.Student(params, jnp.full(3, 4.0))
        close(gda.impute(student, HOLES, y=Y), filled[np.arange(120), Y], 1e-12)
    else:
        mixture = gda.Mixture.of(params, [parts[0]])
        close(gda.impute(mixture, HOLES), np.einsum("nk,nkd->nd", odds, filled), 1e-12)


def test_imputation_keeps_digits_column_order_and_dropped_columns():
    frame = pd.DataFrame(np.c_[X + [1.7e9, 0, 0], 2 * X[:, 1]], columns=list("tabc"))
    query = frame[list("cbta")].copy()
    query.loc[:59, "a"] = query.loc[60:, "t"] = np.nan
    filled = gda.impute(gda.fit(frame, Y), query)
    seen = query.notna().to_numpy()
    assert (filled[seen] == query.to_numpy()[seen]).all()
    close(filled[:60, 3], X[:60, 1], 1e-4)
    assert 0.5 < np.std(filled[60:, 2] - frame["t"][60:]) < 1.5


@pytest.mark.parametrize("y", [Y[:5], Y + 1])
def test_imputation_refuses_bad_labels(y):
    with pytest.raises(ValueError, match="y must"):
        gda.impute(gda.from_moments(np.eye(3), np.eye(3), shared=True), HOLES, y=y)
