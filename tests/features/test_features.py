"""Ranking and stepwise selection against sda, klaR, SciPy and determinants of every subset."""

from functools import partial

import jax
import numpy as np
import pytest
from scipy import linalg, stats
from sklearn.feature_selection import SelectKBest

import gdajax as gda
from experiments.sparse_directions import sparse_data
from gdajax import select, simulate
from tests.support import close, gaussian_posterior, reference, textbook

X, Y = sparse_data(rows=120, width=8, num_classes=3)
WIDE = sparse_data(rows=40, width=200)
KEY = jax.random.key(0)


def wilks(x, y, columns):
    x, means = x[:, columns], np.array([x[y == k][:, columns].mean(0) for k in range(y.max() + 1)])
    within, total = x - means[y], x - x.mean(0)
    return np.linalg.det(within.T @ within) / np.linalg.det(total.T @ total)


def brute_steps(x, y, direction, level, most=np.inf):
    """The set, and (column, entered, Λ, F, p) for each step, from determinants."""
    chosen, steps = list(range(x.shape[1])) if direction == "backward" else [], []

    def test(column):
        others = [j for j in chosen if j != column]
        without, with_it = wilks(x, y, others), wilks(x, y, [*others, column])
        df = y.max(), len(y) - y.max() - 1 - len(others)
        f, enters = (without / with_it - 1) * df[1] / df[0], column not in chosen
        return column, enters, with_it if enters else without, f, stats.f.sf(f, *df)

    while True:
        tests = sorted(map(test, range(x.shape[1])), key=lambda step: step[3])
        leaving = [t for t in tests if not t[1] and t[4] > level and direction != "forward"]
        entering = [t for t in tests if t[1] and t[4] < level and direction != "backward"]
        if leaving:
            steps.append(leaving[0])
            chosen.remove(leaving[0][0])
        elif entering and len(chosen) < most:
            steps.append(entering[-1])
            chosen.append(entering[-1][0])
        else:
            return chosen, np.array(steps).T


def assert_steps(result, expected):
    np.testing.assert_array_equal(result[2:4], expected[:2])
    close(result[4:6], expected[2:4], 1e-5, rtol=1e-3)
    close(result.p_values, expected[4], 1e-30, rtol=1e-2)


@pytest.mark.slow
@pytest.mark.parametrize("direction", ["forward", "backward", "both"])
def test_steps_agree_with_determinants(direction):
    # The last column is the best on its own, and adds nothing once its parts are in.
    noise = np.random.default_rng(1).normal(size=120)
    x = np.c_[X[:, :7], X[:, 0] + X[:, 1] - X[:, 3] - X[:, 4] + noise]
    chosen, expected = brute_steps(x, Y, direction, 0.05)
    result = select.stepwise(
        x * np.array([1e-6, 1, 1e9, 1] * 2) + 1.7e9 * np.eye(8)[1], Y, direction=direction
    )
    assert_steps(result, expected)
    assert direction == "forward" or not result.entered.all()
    assert sorted(result.features.tolist()) == sorted(chosen)
    assert direction == "backward" or result.features.tolist() == chosen
    assert np.flatnonzero(result.selected).tolist() == sorted(chosen)


@pytest.mark.slow
def test_stats_weights_and_wide_rows():
    weights = np.arange(120) % 3
    expected = brute_steps(np.repeat(X, weights, 0), np.repeat(Y, weights), "forward", 0.05)[1]
    x = np.where(weights[:, None], X, np.nan)
    assert_steps(select.stepwise(x, Y, weights=weights), expected)
    assert_steps(select.stepwise(gda.summarize(x, Y, weights=weights)), expected)
    expected = brute_steps(X, Y, "forward", 0.05)[1]
    assert_steps(select.stepwise(X, Y, weights=np.full(120, 1e-3)), expected)
    assert_steps(select.stepwise(*WIDE, max_features=5), brute_steps(*WIDE, "forward", 0.05, 5)[1])


@pytest.mark.slow
def test_redundant_columns_never_enter_and_a_separating_one_does():
    x = np.float32(np.c_[X[:, :5], 2 * X[:, 0], X[:, 1] + X[:, 2], np.full(120, 0.1)])
    features = select.stepwise(x, Y, level=1.0).features
    assert len(features) == np.linalg.matrix_rank(x[:, features] - x[0, features], 1e-3) == 5
    x[:, 7] = 1e-3 * Y
    result = select.stepwise(x, Y)
    assert result.features[0] == 7 and result.f[0] == np.inf and result.wilks_lambda[0] == 0
    assert select.rank_features(x, Y).features[0] == 7
    assert select.stepwise(0 * x, Y).features.size == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["iris", "crabs", "pima_complete", "vowel", "waveform", "satellite"]
)
def test_klar(name):
    data, peer = reference(name), reference(f"more/{name}")
    x, y, first = data["x_train"], data["y_train"], []
    if name == "satellite":
        # klaR starts from the least p-value. Here all underflow to 0, so it takes column 0.
        test = stats.f_oneway(*(x[y == k] for k in range(6)))
        assert (
            not test.pvalue.any() and select.stepwise(x, y).features[0] == test.statistic.argmax()
        )
        first = [0]
    result = select.stepwise(x, y, include=first)
    assert result.features.tolist() == peer["stepwise_features"].tolist()
    close(result.wilks_lambda, peer["stepwise_wilks"], 0, rtol=1e-4)


@pytest.mark.parametrize("data", [(X, Y), WIDE], ids=["narrow", "wide"])
def test_scores_agree_with_scipy_and_dense_matrices(data):
    x, y = data
    ranking = select.rank_features(x * np.geomspace(1e-6, 1e9, x.shape[1]), y)
    test = stats.f_oneway(*(x[y == k] for k in range(y.max() + 1)))
    close(ranking.f, test.statistic, 1e-5, rtol=1e-4)
    close(ranking.p_values, test.pvalue, 0, rtol=1e-3)
    shares, means, (covariance, *_) = textbook(x, y, shared=True)
    sds, share = np.diag(covariance) ** 0.5, float(ranking.shrinkage)
    t = (means - shares @ means) / sds / np.sqrt((1 / shares - 1) / len(y))[:, None]
    shrunk = (1 - share) * covariance / np.outer(sds, sds) + share * np.eye(len(sds))
    assert 0 < share < 1
    close(ranking.t, t @ linalg.inv(linalg.sqrtm(shrunk)), 1e-4)
    assert (np.diff(ranking.scores[ranking.features]) <= 0).all()


def test_sda():
    data, peer = reference("khan"), reference("more/khan")
    ours = select.rank_features(data["x_train"], data["y_train"], max_features=50).features
    assert np.isin(ours, np.argsort(-(peer["sda_cat_scores"] ** 2).sum(1))[:50]).sum() >= 40


def test_a_fit_reads_only_the_chosen_columns():
    x = X + 1.7e9 * (np.arange(8) == 3)
    expected = gaussian_posterior(*textbook(X[:, [0, 3]], Y, shared=True), X[:, [0, 3]])
    fit = partial(select.fit_selected, x, Y)
    traced = jax.jit(lambda features: fit(features=features))
    for model in fit(features=[3, 0]), traced(np.array([3, 0, -1])):
        queries = np.where(model.kept_features, x, 1e6)
        close(gda.predict_proba(model, queries), expected, 5e-4)
        close(gda.log_density(model, queries), gda.log_density(model, x), 1e-4)
    close(gda.predict_proba(fit(features=[]), x), np.full((120, 3), 1 / 3), 1e-6)
    assert np.isnan(traced(np.array([3, 0, 8])).offsets).all()


CHOOSERS = {
    "ranking": partial(select.rank_features, max_features=5, decorrelate=False),
    "stepwise": partial(select.stepwise, max_features=5),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CHOOSERS)
def test_selection_inside_folds_is_at_chance_on_noise(name):
    y = np.arange(40) % 2
    xs = np.random.default_rng(0).normal(size=(30, 40, 200))

    def error(x, features):
        method = partial(select.fit_selected, features=features, covariance="diagonal")
        return gda.metrics.error_rate(select.kfold_log_posterior(KEY, method, x, y), y)

    # One data set's error has a standard deviation near 0.1.
    assert abs(simulate.batched(lambda x: error(x, CHOOSERS[name]))(xs).mean() - 0.5) < 0.06
    assert error(xs[0], CHOOSERS[name](xs[0], y)) < 0.3  # Choosing from all the rows cheats.


@pytest.mark.slow
def test_selection_inside_a_bootstrap_and_a_study():
    chooser = partial(select.rank_features, max_features=2, decorrelate=False)
    method = partial(select.fit_selected, features=chooser, covariance="diagonal", num_classes=3)

    def kept(x, y, weights):
        return method(x, y, weights=weights).kept_features

    draws = simulate.bootstrap(KEY, kept, X, Y, replications=32).draws
    assert (draws.sum(1) == 2).all() and (draws != draws[0]).any()
    truth = gda.from_moments(4 * np.eye(3, 8, -1), np.eye(8), shared=True)
    options = {"sizes": 60, "replications": 4, "test_size": 100, "devices": jax.devices()[:1]}
    assert simulate.study(KEY, truth, {"top": method}, **options).mean()[0, 0] < 0.1


def test_refusals():
    bad = np.where(np.arange(120)[:, None] == 7, np.inf, X)
    for call in select.stepwise, select.rank_features:
        with pytest.raises(ValueError, match="row 7"):
            call(bad, Y)
        with pytest.raises(ValueError, match="two or more classes"):
            call(X, 0 * Y, num_classes=3)
    for data in WIDE, (X[:9], np.arange(9) % 3):
        with pytest.raises(ValueError, match="too few rows"):
            select.stepwise(*data, direction="backward")
    with pytest.raises(ValueError, match="correlations"):
        select.stepwise(gda.summarize(X, Y, covariance="diagonal"))
    with pytest.raises(ValueError, match="direction"):
        select.stepwise(X, Y, direction="up")
    with pytest.raises(ValueError, match="include"):
        select.stepwise(X, Y, include=[8])
    with pytest.raises(ValueError, match="no column number"):
        select.fit_selected(X, Y, features=[8])
    with pytest.raises(ValueError, match="spherical"):
        select.fit_selected(X, Y, features=[0], covariance="spherical")
    with pytest.raises(TypeError, match="weights"):
        select.fit_selected(X, Y, features=lambda x, y: [0], weights=Y + 1)


@pytest.mark.slow
def test_removals_keep_their_digits_on_spectra_in_float32():
    data = reference("more/fruit")
    x, y = np.float32(data["x_train"]), data["y_train"]
    result = select.stepwise(x, y, direction="both")
    chosen = np.float64(x[:, result.features])
    means = np.array([chosen[y == k].mean(0) for k in range(3)])
    within, total = (linalg.svdvals(chosen - centre) for centre in (means[y], chosen.mean(0)))
    assert not result.entered.all()
    close(result.wilks_lambda[-1], np.prod(within / total) ** 2, 0, rtol=1e-2)


def test_a_ranking_serves_as_scikit_learns_score_function():
    x, y = X, Y
    chosen = SelectKBest(gda.select.rank_features, k=2).fit(x, y).get_support()
    assert np.array_equal(chosen, gda.select.rank_features(x, y, max_features=2).selected)
