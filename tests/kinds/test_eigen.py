"""mclust's fourteen kinds, against its stored fits and against their definitions."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import linalg, optimize

import gdajax as gda
from experiments.data import base_data, fit_quietly
from gdajax.kinds.eigen import CODES, PLAIN_CODES
from gdajax.sklearn import GaussianClassifier
from tests.support import central_difference, close, random_data, reference, textbook

TIED = [code for code in CODES if code not in PLAIN_CODES]
# One for each method of estimation.
METHODS = ["VEI", "VEE", "EVE", "VEV", "EVV"]
X, Y = random_data(n=150, d=4)
fit = functools.partial(gda.fit, unbiased=False)


def check_ties(code, covariances, atol=1e-8):
    """The matrices have what the code says that they have."""
    covariances = np.asarray(covariances, float)
    values = np.linalg.eigvalsh(covariances)
    volumes = np.exp(np.log(values).mean(1))
    units = covariances / volumes[:, None, None]
    if code[0] == "E":
        close(volumes / volumes[0], 1, atol)
    if code[1] != "V":
        shapes = values / volumes[:, None]
        close(shapes / (shapes[0] if code[1] == "E" else 1), 1, atol)
    if code[2] == "I":
        close(units * (1 - np.eye(len(values[0]))), 0, atol)
    if code[2] == "E":
        close(units @ units[0], units[0] @ units, 100 * atol)
    if code[1] == "E" and code[2] != "V":
        close(units - units[0], 0, atol)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["iris", "crabs", "pima_complete", "vowel", "waveform", "satellite"]
)
def test_the_ranking_has_the_likelihoods_and_counts_of_mclust(name, x64):
    data, peer = reference(name), reference(f"more/{name}")
    x, y = data["x_train"], data["y_train"]
    model, ranking = gda.select.rank_kinds(x, y)
    assert sorted(ranking.table["covariance"]) == sorted(CODES)
    for code, bic, found, size in zip(*ranking.table.values(), strict=True):
        gain = (found - peer[f"mclust_{code}_loglik"].item()) / len(y)
        assert gain > -1e-9 and (gain < 1e-9 or code in ("EVE", "VVE")), code
        assert size == peer[f"mclust_{code}_num_parameters"].item()
        close(bic, -2 * found + size * np.log(len(y)), 1e-6)
    assert (np.diff(ranking.table["bic"]) >= 0).all() and ranking.covariance in repr(ranking)
    close(gda.select.bic(model, x, y), ranking.table["bic"][0], 0, 1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("code", CODES)
def test_posteriors_are_those_of_mclust(code, x64):
    data, peer = reference("iris"), reference("more/iris")
    params = fit(data["x_train"], data["y_train"], covariance=code)
    check_ties(code, params.covariances)
    assert gda.select.num_parameters(params) == peer[f"mclust_{code}_num_parameters"].item()
    if code != "VVE":  # mclust stops short of the maximum there.
        close(gda.predict_proba(params, data["x_test"]), peer[f"mclust_{code}_posterior"], 1e-6)


def test_vve_is_the_maximum_that_scipy_finds(x64):
    shares, _, matrices = textbook(X, Y, unbiased=False)

    def loss(angles):
        upper = np.zeros((4, 4))
        upper[np.triu_indices(4, 1)] = angles
        axes = linalg.expm(upper - upper.T)
        return shares @ np.log(np.einsum("ij,kjl,il->ki", axes, matrices, axes)).sum(1)

    starts = np.random.default_rng(0).normal(size=(6, 6))
    least = min(optimize.minimize(loss, start).fun for start in starts)
    close(shares @ np.linalg.slogdet(fit(X, Y, covariance="VVE").covariances)[1], least, 1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("code", TIED)
def test_statistics_weights_and_column_order_change_nothing(code, x64):
    expected = fit(X, Y, covariance=code).covariances
    halves = [gda.summarize(X[i::2], Y[i::2], covariance=code) for i in range(2)]
    close(gda.estimate(gda.merge(*halves), unbiased=False).covariances, expected, 1e-8)
    close(fit(X, Y, covariance=code, weights=np.full(150, 1e-10)).covariances, expected, 1e-8)
    close(
        fit(X[:, ::-1] * 1e6, Y, covariance=code).covariances[:, ::-1, ::-1] / 1e12, expected, 1e-8
    )


@pytest.mark.slow
@pytest.mark.parametrize("code", METHODS)
def test_float32_keeps_the_small_axes_of_ill_scaled_columns(code):
    x = X * [1e-5, 1, 1e6, 3] + [0, 1.7e9, 0, 0]
    with jax.enable_x64(True):
        params = fit(x, Y, covariance=code)
        expected = np.asarray(gda.predict_proba(params, x))
        distances = np.asarray(gda.mahalanobis_sq(params, x))[np.arange(150), Y]
    close(distances.mean(), 4, 1e-6)  # That holds at any maximum.
    close(gda.predict_proba(fit(x, Y, covariance=code), x), expected, 5e-4)


@pytest.mark.slow
@pytest.mark.parametrize("code", METHODS[1:])
def test_redundant_columns_and_an_empty_class_change_nothing(code, x64):
    x = np.c_[X[:, :2], np.full(150, 0.1), X[:, 2:], X[:, 0] + X[:, 1]]
    found = gda.predict_proba(fit(x, Y, covariance=code, num_classes=4), x)
    close(found[:, :3], gda.predict_proba(fit(X, Y, covariance=code), X), 1e-7)
    assert not found[:, 3].any()


@pytest.mark.slow
@pytest.mark.parametrize("code", METHODS[1:])
def test_a_small_class_is_shrunk_only_where_no_maximum_exists(code, x64):
    x = np.c_[X, np.random.default_rng(1).normal(size=(150, 2))]
    y = np.where(np.arange(150) < 4, 3, Y)
    params = fit_quietly(x, y, covariance=code, unbiased=False)
    check_ties(code, params.covariances, 1e-6)
    assert params.fallback.any() == (code[1] == "V")
    if not params.fallback.any():
        close(np.asarray(gda.mahalanobis_sq(params, x))[np.arange(150), y].mean(), 6, 1e-6)
    # Every class is singular here, and so is the pooled covariance.
    few = fit_quietly(x, np.arange(150) % 4, covariance=code, weights=np.r_[[1.0] * 8, [0] * 142])
    check_ties(code, few.covariances, 1e-6)
    assert few.fallback.any()


def test_a_shape_that_runs_off_toward_a_large_singular_class_is_shrunk(x64):
    x = np.c_[X, np.random.default_rng(1).normal(size=(150, 2))]
    y = np.where(np.arange(150) < 120, 3, Y)
    x[:120, 2:] = 0
    for code in "VEI", "VEE":
        params = fit_quietly(x, y, covariance=code)
        assert params.fallback.any() and np.linalg.cond(params.covariances).max() < 1e3


@pytest.mark.slow
def test_the_common_axes_of_one_class_are_its_own_in_float32():
    x, y = base_data()
    close(gda.fit(x, 0 * y, covariance="VVE").covariances[0], np.cov(x.T), 2e-5)


def test_a_regularizer_comes_before_the_ties(x64):
    check_ties("EVV", gda.fit(X, Y, covariance="EVV", regularizer=gda.OAS()).covariances)


@pytest.mark.slow
@pytest.mark.parametrize("code", METHODS)
def test_gradients_under_jit_and_vmap(code, x64):
    def loss(x):
        params = fit(x, Y, num_classes=3, covariance=code, strict=True)
        return gda.log_posterior(params, X[:5])[:, 0].sum()

    both = jax.jit(jax.vmap(jax.value_and_grad(loss)))
    direction = np.random.default_rng(1).normal(size=X.shape)
    # Every class of the second data set has the identity as its covariance, so all axes tie.
    white = X.copy()
    for k in range(3):
        white[k == Y] = np.linalg.qr(X[k == Y] - X[k == Y].mean(0))[0] * (k == Y).sum() ** 0.5 + k
    values, gradients = both(np.stack([X, white]))
    close(values[0], loss(X), 1e-9)
    expected = central_difference(lambda x: both(np.stack([x, white]))[0][0], X, direction, 1e-5)
    close((gradients[0] * direction).sum(), expected, 1e-6, 1e-5)
    assert np.isfinite(gradients).all()


def test_a_bad_value_spoils_its_own_data_set_alone():
    fitted = jax.vmap(lambda x: fit(x, Y, num_classes=3, covariance="VVE", strict=True).class_prior)
    priors = fitted(jnp.stack([X, jnp.asarray(X).at[0, 0].set(jnp.nan)]))
    assert np.isfinite(priors[0]).all() and np.isnan(priors[1]).all()


def two_modes(seed=0, rows=400):
    """Class 0 has two equal spheres, and class 1 two crossed ellipses of one shape."""
    rng, y = np.random.default_rng(seed), np.arange(rows) % 2
    mode, x = np.arange(rows) // 2 % 2, rng.normal(size=(rows, 2))
    turns = np.array([[[3, 3], [-0.3, 0.3]], [[4.2, 0], [0, 0.42]]])
    x = np.where(y[:, None] == 1, np.einsum("ni,nij->nj", x, turns[mode]), x)
    return x + 12 * mode[:, None] * [1, -1], y


@pytest.mark.slow
def test_em_climbs_and_keeps_the_ties(x64):
    (x, y), code = two_modes(), "VVE"
    options = {"num_components": 2, "covariance": code, "tolerance": 1e-10}
    model, info = gda.fit_mixture(jax.random.key(0), x, y, **options)
    assert info.converged and np.diff(info.history).min() > -1e-8
    check_ties(code, model.components.covariances)
    shares = np.asarray(gda.responsibilities(model, x)) * np.eye(2)[y][..., None]
    close(
        model.components.covariances,
        fit(x, shares.reshape(-1, 4), covariance=code).covariances,
        1e-4,
    )
    close(info.bic, gda.select.bic(model, x, y), 1e-7)


@pytest.mark.slow
def test_each_class_chooses_its_own_kind_and_count(x64):
    x, y = two_modes()
    kinds = "EII", "VVI", "EEE", "EEV", "VVV"
    model, info = gda.select_mixture(jax.random.key(0), x, y, candidates=(1, 2), kinds=kinds)
    assert model.kind == ("EII", "EEV") and info.num_components == (2, 2)
    for code, covariances in zip(model.kind, model.covariances, strict=True):
        check_ties(code, covariances)
    assert gda.select.num_parameters(model) == 3 + 8 + 1 + 4
    assert info.bic.shape == (5, 2, 2)
    close(info.bic.min((0, 1)).sum(), gda.select.bic(model, x, y), 1e-2)


@pytest.mark.slow
@pytest.mark.parametrize("code", ["VEE", "EVV"])
def test_p_values_allow_for_the_tied_parameters(code):
    y, truth = np.arange(60) % 3, gda.fit(*random_data(d=6), shared=True)

    def rate(key):
        x, fresh = (gda.sample_features(part, truth, y) for part in jax.random.split(key))
        p = gda.outliers.p_values(gda.fit(x, y, num_classes=3, covariance=code, strict=True), fresh)
        return (p[np.arange(60), y] < 0.05).mean()

    assert 0.035 < jax.jit(jax.vmap(rate))(jax.random.split(jax.random.key(1), 300)).mean() < 0.065


def test_singular_kinds_come_last_in_the_ranking():
    x, y = base_data(rows=20, width=200)
    model, ranking = gda.select.rank_kinds(x, y)
    assert ranking.covariance == "EII" and (model.kind, model.shared) == ("spherical", True)
    assert np.isnan(ranking.table["bic"]).tolist() == [False] * 6 + [True] * 8


def test_the_plain_codes_are_the_plain_kinds():
    posterior = gda.bayes.fit(X, Y, covariance="EEI")
    assert (posterior.kind, posterior.shared) == ("diagonal", True)
    assert gda.streaming.empty(3, 4, covariance="EEE").shared


def test_selected_columns_are_tied_as_if_they_were_alone():
    found = gda.select.fit_selected(X, Y, features=[0, 2], covariance="EVI").variances[:, [0, 2]]
    close(np.prod(found, 1) / np.prod(found[0]), 1, 1e-5)


def test_a_saved_model_keeps_its_code(tmp_path):
    for covariance in "VEI", ("VII", "VVI", "VVI"):
        params = gda.fit(X, Y, covariance=covariance)
        gda.save(tmp_path / "model.npz", params)
        loaded = gda.load(tmp_path / "model.npz")
        assert loaded.kind == covariance
        close(loaded.variances, params.variances, 0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gda.fit(X, Y, covariance="VEV", shared=True), "takes no shared"),
        (lambda: gda.fit(X, Y, covariance="EEE", shared=True), "takes no shared"),
        (lambda: gda.fit(X, Y, covariance="VEX"), "mclust's codes"),
        (lambda: gda.fit(X, Y, covariance=("VEV", "EEE")), "each of the 3 classes"),
        (lambda: gda.bayes.fit(X, Y, covariance="VEV"), "'VEV' does not"),
        (lambda: gda.train.unconstrain(gda.fit(X, Y, covariance="VEI")), "'VEI' does not"),
        (lambda: gda.select.rank_kinds(X, Y, kinds=["full"]), "kinds must be"),
        (lambda: gda.select_mixture(None, X, Y, kinds="all", shared=True), "takes no covariance"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_the_estimator_takes_codes():
    linear = GaussianClassifier(covariance="EEE").fit(X[:99], Y[:99]).partial_fit(X[99:], Y[99:])
    close(linear.coef_, GaussianClassifier(shared=True).fit(X, Y).coef_, 1e-9)
    check_ties("VEI", GaussianClassifier(covariance="VEI").fit(X, Y).covariances_)
