"""The reweighted MCD against robustbase, brute force and its own invariances."""

import itertools
import warnings

import jax
import numpy as np
import pytest
from scipy import stats
from sklearn.datasets import load_iris

import gdajax as gda
from experiments.data import REFERENCE
from tests.support import close, reference

KEY = jax.random.key(0)


def draw(seed, rows=50):
    """Three classes of four columns. With 50 rows each, they share the programs of iris."""
    rng, y = np.random.default_rng(seed), np.arange(3 * rows) % 3
    mixing = np.linalg.cholesky(0.5 + 0.5 * np.eye(4)).T
    return ((rng.normal(size=(len(y), 4)) + 2.5 * np.eye(4)[y]) @ mixing).astype(np.float32), y


X, Y = draw(0)
TEST = draw(1, 1000)


def robust(x, y=Y, **options):
    with warnings.catch_warnings(action="ignore", category=gda.FallbackWarning):
        return gda.fit_robust(KEY, np.float32(x), y, num_classes=3, **options)


def accuracy(model, x, y):
    return np.mean(np.asarray(gda.predict(model, np.float32(x))) == y)


def log_det(*parts):
    """Of the pooled covariance of these sets of rows."""
    residuals = np.concatenate([part - part.mean(0) for part in map(np.float64, parts)])
    return np.linalg.slogdet(residuals.T @ residuals / (len(residuals) - len(parts)))[1]


def same_verdicts(info, other):
    rows = slice(len(other.subset))
    np.testing.assert_array_equal(np.asarray(info.subset)[rows], other.subset)
    np.testing.assert_array_equal(np.asarray(info.flagged)[rows], other.flagged)
    close(np.asarray(info.distances)[rows], other.distances, 2e-3, 2e-3)


OTHER_SETS = "crabs", "pima_complete", "waveform", "satellite"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["vowel", *OTHER_SETS])
def test_determinants_are_as_low_as_robustbases(name):
    data = reference(name)
    peer, x, y = np.load(REFERENCE / "more" / f"{name}.npz"), data["x_train"], data["y_train"]
    for seed in range(2):
        _, info = gda.fit_robust(jax.random.key(seed), x, y)
        subsets = [x[np.asarray(info.subset) & (y == k)] for k in range(y.max() + 1)]
        close([list(map(len, subsets)), info.subset_size], [peer["mcd_h"]] * 2, 0)
        close(info.log_det, [log_det(subset) for subset in subsets], 5e-3)
        assert (np.asarray(info.log_det) <= peer["mcd_log_det"] + 0.05).all()


@pytest.mark.slow
@pytest.mark.parametrize("shared", [False, True])
def test_the_subset_is_the_one_that_brute_force_finds(shared):
    sizes = (7, 7, 0) if shared else (14, 12, 13)
    used = np.arange(150) // 3 < np.array(sizes)[Y]
    _, info = robust(X, weights=used, shared=shared)
    choices = [
        list(map(np.array, itertools.combinations(X[used & (k == Y)], int(info.subset_size[k]))))
        for k in range(3 - shared)
    ]
    if shared:
        least = [min(log_det(*parts) for parts in itertools.product(*choices))]
    else:
        least = [min(map(log_det, own)) for own in choices]
    close(info.subset_size, (5, 5, 0) if shared else (9, 8, 9), 0)
    close(info.log_det, least, 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("shared", [False, True])
def test_the_model_is_the_fit_to_the_other_rows_and_gives_the_distances(shared):
    x = X + 30 * (np.arange(150) % 10 == 0)[:, None]
    model, info = robust(x, shared=shared)
    plain = gda.fit(np.float32(x), Y, weights=~np.asarray(info.flagged), shared=shared)
    factor = 0.975 / stats.chi2.cdf(stats.chi2.ppf(0.975, 4), 6)
    close(info.consistency, factor, 1e-4)
    close(model.means, plain.means, 1e-5)
    close(model.covariances, factor * np.asarray(plain.covariances), 1e-4)
    squares = np.asarray(gda.mahalanobis_sq(model, np.float32(x)))[np.arange(150), Y]
    close(np.square(info.distances), squares, 1e-4, 1e-3)
    close(model.class_prior, 1 / 3, 1e-6)


def test_the_whole_share_gives_fit():
    model, info = robust(X, subset_share=1.0)
    close(model.covariances, gda.fit(X, Y).covariances, 1e-6)
    assert not np.any(info.flagged)
    close(robust(X, subset_share=0.75)[1].subset_size, 38, 0)


@pytest.mark.slow
def test_both_stages_are_consistent_at_the_gaussian():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(60_000, 2)).astype(np.float32), np.zeros(60_000, int)
    raw, _ = gda.fit_robust(KEY, x, y, max_reweightings=0)
    close(np.mean(raw.variances), 1, 0.025)
    model, info = gda.fit_robust(KEY, x, y)
    close(model.covariances[0], np.eye(2), 0.025)
    close(np.mean(info.flagged), 0.025, 0.004)
    fresh = rng.normal(size=(20_000, 2)).astype(np.float32)
    close(np.mean(np.asarray(gda.outliers.p_values(model, fresh)) < 0.05), 0.05, 0.008)


@pytest.mark.slow
def test_small_classes_are_not_overflagged():
    used = np.arange(150) < 48
    flags = [np.asarray(robust(draw(seed)[0], weights=used)[1].flagged) for seed in range(40)]
    assert np.mean(flags, where=used[None]) < 0.045


MOVES = {
    "shifted": lambda x: x + 50,
    "across the correlation": lambda x: x + 5 * np.array([1, -1, 1, -1]),
    "tight cluster": lambda x: 20 + 1e-3 * x,
    "sentinel": lambda x: 99999 + 0 * x,
    "unsquarable": lambda x: 1e20 * x,
}


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("move", MOVES)
def test_three_tenths_of_a_class_moved_away(move, shared):
    moved = (Y == 0) & (np.arange(150) < 45)
    model, info = robust(np.where(moved[:, None], MOVES[move](X), X), shared=shared)
    assert np.asarray(info.flagged)[moved].all() and np.isfinite(info.distances).all()
    assert accuracy(model, *TEST) >= accuracy(gda.fit(X, Y, shared=shared), *TEST) - 0.015
    close(model.means, robust(X + 99 * moved[:, None], shared=shared)[0].means, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("shared", [False, True])
def test_affine_equivariance(shared):
    _, expected = robust(X, shared=shared)
    tight = np.eye(4) * [1, 1, 1, 1e-3] + np.eye(4, k=3)
    for matrix in np.diag([1e-6, 1, 1e9, 3]), np.random.default_rng(2).normal(size=(4, 4)), tight:
        _, info = robust((X + 3) @ matrix, shared=shared)
        same_verdicts(info, expected)
        close(info.log_det, expected.log_det + 2 * np.linalg.slogdet(matrix)[1], 2e-3)


def test_float64_rows_keep_their_digits_whichever_are_outliers():
    x = np.float64(X)
    x[[0, 75, 149]] = 1e12
    same_verdicts(*(gda.fit_robust(KEY, rows, Y)[1] for rows in (x + 1.7e9, x)))


@pytest.mark.slow
def test_weights():
    model, expected = robust(X)
    for weight in 1e-10, 1 / 150:
        same_verdicts(robust(X, weights=np.full(150, weight))[1], expected)
    x, y = np.r_[X, np.full((4, 4), np.nan)], np.r_[Y, 0, 1, 2, 9]
    deleted, info = robust(x, y, weights=np.arange(154) < 150)
    same_verdicts(info, expected)
    close(deleted.covariances, model.covariances, 1e-6)

    repeats, x = 1 + (np.arange(150) % 4 == 0), X + 20 * (np.arange(150) < 20)[:, None]
    weighted, info = robust(x, weights=np.float64(repeats))
    repeated, other = robust(np.repeat(x, repeats, 0), np.repeat(Y, repeats))
    close(info.subset_size, other.subset_size, 0)
    close(info.log_det, other.log_det, 1e-3)
    close(weighted.covariances, repeated.covariances, 1e-5)
    close(weighted.class_prior, repeated.class_prior, 1e-6)


def test_iris_whose_ties_make_the_raw_subset_singular():
    x, y = load_iris(return_X_y=True)
    model, info = robust(x, y)
    assert accuracy(model, x, y) >= 0.97 and not np.any(model.fallback)
    assert np.sum(info.flagged) <= 8 and np.sqrt(model.variances[0, 3]) > 0.08


@pytest.mark.parametrize("ones", [0.5, 0.2, 0.08])
def test_a_binary_column_keeps_both_values_and_loses_an_outlier(ones):
    x = np.c_[X[:, :3], np.arange(150) // 3 < 50 * ones]
    x[-1, 3] = 99999
    model, info = robust(x)
    assert info.flagged[-1] and np.sum(info.flagged) <= 6
    close(np.asarray(model.means)[:, 3], ones, 0.03)


def test_exact_fits():
    plane, copies = X.copy(), X.copy()
    plane[:100, 3], copies[:90] = plane[:100, 0] - plane[:100, 1], X[Y[:90]]
    for x in plane, copies:
        model, info = robust(np.r_[x[:-1], x[-1:] + 1e3], covariance="diagonal")
        assert np.isneginf(info.log_det).all() and info.flagged[-1]
        assert accuracy(model, x, Y) >= accuracy(gda.fit(x, Y, covariance="diagonal"), x, Y) - 0.03


@pytest.mark.slow
@pytest.mark.parametrize("column", ["constant", "copy", "sum"])
def test_a_redundant_column_changes_no_verdict(column):
    extra = {"constant": np.full(150, 0.1), "copy": X[:, 0], "sum": X[:, 0] + X[:, 1]}[column]
    x = np.c_[X, extra]
    _, info = robust(x, covariance="diagonal")
    same_verdicts(info, robust(X)[1])
    close(info.log_det, robust(X)[1].log_det, 1e-3)
    x[7, 4] = 1e20
    assert robust(x, covariance="diagonal")[1].flagged[7]


@pytest.mark.parametrize("rows", range(8))
def test_a_class_with_few_rows(rows):
    used, x = (Y < 2) | (np.arange(150) // 3 < rows), X.copy()
    x[2] += 1e6 * (rows > 2)
    model, info = robust(x, weights=used)
    assert bool(info.flagged[2]) == (rows > 2) and np.sum(info.flagged) <= 6
    assert accuracy(model, X[Y < 2], Y[Y < 2]) > 0.85 and np.abs(model.means).max() < 10


@pytest.mark.parametrize("rows", [7, 9])
def test_more_wild_rows_than_the_subset_can_avoid(rows):
    used = (Y < 2) | (np.arange(150) // 3 < rows)
    wild = (Y == 2) & (np.arange(150) // 3 < rows // 2 - 1)
    model, info = robust(np.where(wild[:, None], 1e20 * X, X), weights=used)
    assert info.subset_size[2] > rows - wild.sum() and np.asarray(info.flagged)[wild].all()
    close(model.means[2], X[used & ~wild & (Y == 2)].mean(0), 1e-5)


@pytest.mark.slow
def test_wide_rows():
    rng, y = np.random.default_rng(0), np.arange(30) % 3
    x = rng.normal(size=(30, 200)) + y[:, None]
    x[0], x[1] = 1e20, x[1] + 10
    model, info = robust(x, y, covariance="diagonal", shared=True)
    assert np.flatnonzero(info.flagged).tolist() == [0, 1]
    close(np.mean(model.variances), 1, 0.05)


def test_a_regularizer_gets_the_consistent_covariance():
    options = {"regularizer": gda.Friedman(0.3, 0.2), "shared": True, "class_prior": [1, 1, 2]}
    model, info = robust(X + 30 * (np.arange(150) < 9)[:, None], **options)
    plain = gda.fit(X, Y, weights=~np.asarray(info.flagged), **options)
    close(model.covariances, info.consistency[0] * plain.covariances, 1e-5)
    close(model.class_prior, [0.25, 0.25, 0.5], 1e-6)


@pytest.mark.slow
def test_under_a_trace_a_bad_value_spoils_one_fit():
    def fit(x, share):
        options = {"num_classes": 3, "covariance": "diagonal", "strict": True}
        return gda.fit_robust(KEY, x, Y, subset_share=share, **options)

    xs = np.stack([X, X, X])
    xs[1, 5, 0] = np.nan
    models, infos = jax.jit(jax.vmap(fit))(xs, np.float32([0.5, 0.5, 0.2]))
    same_verdicts(jax.tree.map(lambda leaf: np.asarray(leaf)[0], infos), robust(X)[1])
    for result in models.offsets, infos.distances:
        assert np.isfinite(result[0]).all() and np.isnan(result[1:]).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": np.where(np.arange(150)[:, None] == 4, np.nan, X)}, "nan in row 4"),
        ({"y": Y - 1}, "Row 0 has the label -1"),
        ({"y": np.eye(3)[Y]}, "not responsibilities"),
        ({"weights": -np.ones(150)}, "weights must be"),
        ({"weights": np.zeros(150)}, "no rows"),
        ({"subset_share": 0.4}, "subset_share must be"),
        ({"level": 0}, "level must be"),
        ({"num_starts": 0}, "num_starts must be"),
        ({"covariance": "tied"}, "covariance must be"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises(ValueError, match=message):
        robust(**{"x": X} | changes)
