"""Ill-conditioned data is solved, and only columns that hold nothing are dropped."""

import functools
import io
import pickle
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import train_test_split

import gdajax as gda
from experiments.data import base_data
from gdajax import bayes
from tests import awkward
from tests.awkward import awkward_data, qr_log_posterior, qr_posterior
from tests.support import central_difference, close, in_subspace, reference

both_kinds = pytest.mark.parametrize("shared", [False, True], ids=["qda", "lda"])
ignores_shrinkage = pytest.mark.filterwarnings("ignore::gdajax.FallbackWarning")


@functools.cache
def mapped(fit, shared, num_classes=2):
    return jax.jit(jax.vmap(functools.partial(fit, num_classes=num_classes, shared=shared)))


def lane(models, index):
    return jax.tree.map(lambda leaf: np.asarray(leaf)[index], models)


def routes(x, y, shared, fit=gda.fit):
    """Fits with x64 off: of float64 rows, and of float32 rows both eagerly and under vmap."""
    narrow = x.astype(np.float32)
    yield fit(x, y, shared=shared)
    yield fit(narrow, y, shared=shared)
    yield lane(mapped(fit, shared)(narrow[None], y[None]), 0)


def accuracy(model, data):
    return (np.asarray(gda.predict(model, data[0])) == data[1]).mean()


def exact_accuracy(draw, shared):
    queries, truth = draw(1)
    return (qr_posterior(*draw(0), queries, shared=shared).argmax(1) == truth).mean()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fit", "shared"),
    [(gda.fit, False), (gda.fit, True), (bayes.fit, False)],
    ids=["qda", "lda", "bayes"],
)
@pytest.mark.parametrize("draw", [awkward.prices, awkward.price_spreads, awkward.sessions])
def test_a_small_remainder_that_holds_the_signal_is_used(draw, fit, shared):
    for model in routes(*draw(0), shared, fit):
        assert accuracy(model, draw(1)) > exact_accuracy(draw, shared) - 0.01


@pytest.mark.slow
@pytest.mark.parametrize(
    ("draw", "shared", "least"),
    [(awkward.with_missing_value_code, True, 0.72), (awkward.spectra, False, 0.99)],
)
def test_columns_that_a_wild_row_or_a_baseline_ties_together_all_stay(draw, shared, least):
    for model in routes(*draw(0), shared):
        assert model.kept_features.all() and not model.fallback.any()
        assert accuracy(model, draw(1)) > least


def test_int64_timestamps(dtype):
    (x, y), (queries, truth) = awkward.sessions(0), awkward.sessions(1)
    model = gda.fit(x.astype(np.int64), y)
    found = gda.log_posterior(model, queries.astype(np.int64))
    close(found, qr_log_posterior(x, y, queries), 1e-4, rtol=1e-5)
    assert found.dtype == np.float32 and (found.argmax(1) == truth).all()


@pytest.mark.slow
def test_a_negligible_remainder_stays_if_its_spreads_differ(dtype):
    x, y = awkward.price_spreads(0)
    x[:, 1] = x[:, 0] + 0.01 * (x[:, 1] - x[:, 0])
    x = (x - 1000).astype(dtype)
    # In float32, one rounding of a row is a twentieth of the narrower class's spread.
    # The gap between the columns gives the same model, with no rounding in the reference.
    gaps = np.c_[x[:, 0], np.float64(x[:, 1]) - x[:, 0]]
    errors = np.abs(gda.predict_proba(gda.fit(x, y), x) - qr_posterior(gaps, y, gaps))
    assert errors.mean() < 5e4 * np.finfo(dtype).eps
    with pytest.warns(gda.PrecisionWarning, match="Dropped the columns 1"):
        assert gda.fit(x, y, shared=True).kept_features.tolist() == [True, False]


@pytest.mark.slow
@both_kinds
def test_the_rounding_of_shares_is_not_fitted(shared, dtype):
    for seed in range(5):
        x, y = awkward.rounded_shares(seed)
        frame = pd.DataFrame(x.astype(dtype), columns=list("abcde"))
        with pytest.warns(gda.PrecisionWarning, match=r"Dropped the columns e \("):
            model = gda.fit(frame, y, shared=shared)
        wanted = qr_posterior(x[:, :4], y, x[:, :4], shared=shared)
        close(gda.predict_proba(model, frame), wanted, 1e-3)
        assert gda.mahalanobis_sq(model, awkward.rounded_shares(9)[0]).max() < 1e3
        assert in_subspace(model, awkward.rounded_shares(9)[0])


def test_float32_rounding_is_not_fitted_once_the_rows_are_float64(x64):
    rng, y = np.random.default_rng(0), np.arange(120) % 2
    logits = (rng.normal(size=(120, 5)) + 3 * np.eye(5)[y]).astype(np.float32)
    x = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    with warnings.catch_warnings(action="ignore"):
        assert gda.fit(x.astype(np.float64), y).kept_features.sum() == 4


def test_statistics_keep_a_remainder_that_they_cannot_resolve():
    stats = gda.summarize(*awkward.prices(0), shared=True)
    with pytest.warns(gda.PrecisionWarning, match="columns 1 tell the classes apart"):
        model = gda.estimate(stats)
    assert accuracy(model, awkward.prices(1)) > 0.99 and not model.fallback.any()


@pytest.mark.slow
@ignores_shrinkage
@pytest.mark.filterwarnings("ignore::gdajax.PrecisionWarning")
def test_shrinkage_for_a_singular_class_spares_the_small_remainder():
    x, y = awkward.prices(0)
    y[0] = 2
    narrow = x.astype(np.float32)
    for model in gda.fit(x, y), gda.fit(narrow, y):
        assert model.fallback.all() and accuracy(model, awkward.prices(1)) > 0.99
    for shared, rows, least in (False, 70, 0.98), (True, 40, 0.75):
        model = gda.fit(*awkward.spectra(0, n=rows), shared=shared)
        assert model.fallback.all() and accuracy(model, awkward.spectra(1)) > least


@pytest.mark.slow
@ignores_shrinkage
def test_wide_spectra():
    (x, y), fresh = awkward.spectra(0, n=100, d=200), awkward.spectra(1, d=200)
    model = gda.fit(x, y, shared=True)
    assert accuracy(model, fresh) > 0.95
    narrow = gda.predict_proba(model, fresh[0].astype(np.float32))
    close(narrow, gda.predict_proba(model, fresh[0]), 0.01)


@ignores_shrinkage
def test_shrinkage_swamps_a_small_remainder_that_holds_only_noise():
    x, y = awkward.price_spreads(0)
    x[:, 1], y[0] = x[:, 0] + np.random.default_rng(1).normal(0, 0.2, len(y)), 2
    assert np.linalg.cond(gda.fit(x, y).covariances[2]) < 1e4


@ignores_shrinkage
def test_an_exact_combination_that_separates_the_classes_is_kept():
    x, y = awkward.prices(0)
    x = np.round(x)
    x[:, 1] = x[:, 0] + y
    for model in routes(x, y, True):
        assert accuracy(model, (x, y)) == 1


@pytest.mark.slow
@pytest.mark.parametrize("covariance", ["full", "diagonal"])
def test_classes_far_apart_keep_the_spread_within_them(covariance):
    (x, y), fresh = awkward.far_pairs(0), awkward.far_pairs(1)
    for fit in gda.fit, bayes.fit:
        assert accuracy(fit(x, y, covariance=covariance, shared=True), fresh) > 0.82
    with pytest.raises(ValueError, match="In column 0, the classes lie so far apart"):
        gda.summarize(x, y, covariance=covariance, shared=True)


def test_a_model_keeps_its_extra_digits_in_a_file_and_a_pickle():
    (x, y), queries = awkward.sessions(0), awkward.sessions(1)[0]
    model, file = gda.fit(x, y), io.BytesIO()
    gda.save(file, model)
    file.seek(0)
    for copy in gda.load(file), pickle.loads(pickle.dumps(model)):
        assert {leaf.dtype for leaf in jax.tree.leaves(copy)} == {np.dtype(np.float32)}
        close(gda.log_posterior(copy, queries), qr_log_posterior(x, y, queries), 1e-4, rtol=1e-5)
    under_jit = jax.jit(lambda: gda.predict(model, queries))()
    assert (under_jit == awkward.sessions(1)[1]).all()


@pytest.mark.slow
def test_a_float64_model_keeps_its_offsets_where_x64_is_off():
    x, y = base_data()
    x = x + [1.7e9, 0, 0]
    with jax.enable_x64(True):
        models = gda.fit(x, y), jax.jit(lambda x: gda.fit(x, y))(x)
        pickled = pickle.dumps(models)
    for model in (*models, *pickle.loads(pickled), jax.jit(lambda model: model)(models[0])):
        close(gda.predict_proba(model, x), qr_posterior(x, y, x), 5e-4)


@pytest.mark.parametrize("scale", [1e-25, 1e25, 1e-50])
def test_a_column_past_the_float_range_is_refused_by_name(scale):
    x, y = base_data()
    frame = pd.DataFrame(x * [1, scale, 1], columns=list("abc"))
    for fit in gda.fit, bayes.fit:
        with pytest.raises(ValueError, match=r"column 1 \('b'\) leave the range of float32"):
            fit(frame, y)


def test_columns_that_are_as_good_as_zero_are_dropped_unless_all_are():
    x, y = base_data()
    with pytest.warns(gda.PrecisionWarning, match="Dropped the columns 1"):
        model = gda.fit(x * [1, 1e-33, 1], y)
    queries = base_data(1)[0] * [1, 1e-33, 1]
    close(gda.predict_proba(model, queries), qr_posterior(x[:, ::2], y, queries[:, ::2]), 5e-4)
    assert gda.mahalanobis_sq(model, queries).max() < 1e3
    assert in_subspace(model, queries)
    with pytest.raises(ValueError, match="leave the range of float32"):
        gda.fit(x * 1e-33, y)


@both_kinds
def test_a_fit_near_the_edge_of_singularity_says_so(shared):
    x, y = base_data(rows=40, width=6)
    place, edge = np.arange(len(y)) % 40, 5 if shared else 13
    with pytest.warns(gda.FewRowsWarning, match="predict poorly.*select.best") as caught:
        gda.fit(x, y, shared=shared, weights=place < edge - 1)
    assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        gda.fit(x, y, shared=shared, weights=place < edge)
        gda.fit(x, y, shared=shared, weights=place < edge - 1, regularizer=gda.OAS())


def awkward_cases(dtype):
    """Data sets, each with the error in a posterior that the rounding of its rows allows."""
    rng, eps = np.random.default_rng(0), np.finfo(dtype).eps
    for seed in range(24):
        condition = 10.0 ** (2 + seed % 11) if dtype == np.float64 else 10.0 ** (2 + seed % 8)
        offset = 10.0 ** rng.uniform(0, 3) if dtype == np.float64 else 1.0
        x, y = awkward_data(seed, condition, offset, wild=seed % 5 == 4)
        # Short of the rare path, products lose twice as many digits as rows do.
        lost = max(condition**0.5, min(condition, 1e7 if dtype == np.float64 else 1e4))
        yield x.astype(dtype), y, max(20 * eps * lost, 1e-9)


@pytest.mark.slow
@both_kinds
def test_every_route_agrees_with_qr_on_awkward_data(shared, dtype):
    cases = list(awkward_cases(dtype))
    many = mapped(gda.fit, shared, 3)(
        *(np.stack(part) for part in list(zip(*cases, strict=True))[:2])
    )
    for index, (x, y, allowed) in enumerate(cases):
        models = (
            gda.fit(x, y, shared=shared),
            gda.fit(x, np.eye(3, dtype=dtype)[y], shared=shared),
            lane(many, index),
        )
        for model in models:
            close(
                gda.predict_proba(model, x[1:]), qr_posterior(x, y, x[1:], shared=shared), allowed
            )


@both_kinds
def test_float64_rows_agree_with_qr_while_x64_is_off(shared):
    for x, y, _ in awkward_cases(np.float64):
        found = gda.predict_proba(gda.fit(x, y, shared=shared), x[1:])
        close(found, qr_posterior(x, y, x[1:], shared=shared), 5e-3)


@pytest.mark.slow
@both_kinds
def test_float64_statistics_agree_with_qr_on_awkward_data(shared, x64):
    for seed in range(9):
        x, y = awkward_data(seed, 10.0 ** (2 + seed), offset=10.0)
        halves = (gda.summarize(x[i::2], y[i::2], shared=shared) for i in range(2))
        found = gda.predict_proba(gda.estimate(gda.merge(*halves)), x)
        close(found, qr_posterior(x, y, x, shared=shared), 1e-13 * 10.0 ** (2 + seed))


def test_float32_finds_a_signal_at_the_limit_of_its_digits():
    for seed in range(6):
        x, y = awkward_data(seed, 10.0 ** (10 + seed % 3))
        x = x.astype(np.float32)
        with warnings.catch_warnings(action="ignore"):
            model = gda.fit(x, y, shared=True)
        exact = (qr_posterior(x, y, x, shared=True).argmax(1) == y).mean()
        assert accuracy(model, (x, y)) > exact - 0.06


@pytest.mark.slow
def test_light_shrinkage_is_exact_in_float32():
    x, y = awkward_data(0, 1e7)
    x = x.astype(np.float32)
    for regularizer in gda.Ridge(1e-7), gda.Friedman(0.5, 1e-7):
        found = gda.predict_proba(gda.fit(x, y, regularizer=regularizer), x)
        with jax.enable_x64(True):
            wide = x.astype(np.float64)
            wanted = np.asarray(gda.predict_proba(gda.fit(wide, y, regularizer=regularizer), wide))
        close(found, wanted, 5e-3)


def test_marginals_and_maps_of_an_ill_conditioned_model():
    x, y = awkward.prices(0)
    x = np.c_[x, np.random.default_rng(2).normal(size=len(y))].astype(np.float32)
    model, wanted = gda.fit(x, y), qr_posterior(x[:, :2], y, x[:, :2])
    close(gda.predict_proba(model, x, observed=[True, True, False]), wanted, 5e-3)
    close(gda.predict_proba(gda.transform(model, np.eye(2, 3)), x[:, :2]), wanted, 5e-3)
    singular = np.linalg.svd(np.corrcoef(x[y == 0].T.astype(float)), compute_uv=False)
    close(gda.diagnose(model).condition[0], singular[0] / singular[-1], 0, rtol=0.01)


@pytest.mark.slow
def test_gradients_through_the_rare_path(x64):
    x, y = awkward_data(0, 1e8)
    x /= x.std(0)

    @jax.jit
    def loss(weights):
        log_p = gda.log_posterior(gda.fit(x, y, num_classes=3, weights=weights), x)
        return -jnp.take_along_axis(log_p, y[:, None], 1).mean()

    weights, direction = np.ones(len(y)) + 1, np.random.default_rng(0).normal(size=len(y))
    slope = jax.grad(loss)(weights) @ direction
    close(slope, central_difference(loss, weights, direction, 1e-4), 0, rtol=1e-4)


@pytest.mark.slow
def test_rows_in_many_chunks_or_on_many_devices():
    x, y = awkward.prices(0, n=2**21 + 4 * 999)
    x, queries = x.astype(np.float32), awkward.prices(1)[0].astype(np.float32)
    mesh = jax.make_mesh((4,), ("rows",), devices=jax.devices("cpu"))
    spread = jax.device_put((x, y), jax.NamedSharding(mesh, jax.P("rows")))
    for model in gda.fit(x, y), gda.fit(*spread):
        close(gda.predict_proba(jax.device_get(model), queries), qr_posterior(x, y, queries), 0.01)


@pytest.mark.slow
def test_fruit_has_the_posteriors_of_mass():
    data = reference("more/fruit")
    model = gda.fit(data["x_train"], data["y_train"], shared=True)
    close(gda.predict_proba(model, data["x_test"]), data["mass_lda_moment_posterior"], 1e-3)


@pytest.mark.slow
def test_meats_in_both_float_types(dtype):
    data, scores = reference("more/meats"), []
    x, y = (np.concatenate([data[f"{part}_train"], data[f"{part}_test"]]) for part in "xy")
    for seed in range(10):
        train, test = train_test_split(np.arange(len(y)), test_size=1 / 3, random_state=seed)
        with pytest.warns(gda.PrecisionWarning, match="Dropped the columns"):
            model = gda.fit(x[train].astype(dtype), y[train], shared=True)
        kept = np.asarray(model.kept_features)
        wanted = qr_posterior(x[train][:, kept], y[train], x[test][:, kept], shared=True)
        # Rounding in the factor moves a row's log-odds in proportion to its distance.
        rows = x[test].astype(dtype)
        distances = np.sqrt(gda.mahalanobis_sq(model, rows).min(1, keepdims=True))
        close((gda.predict_proba(model, rows) - wanted) / distances, 0, 2e-3)
        scores.append(accuracy(model, (x[test].astype(dtype), y[test])))
    assert np.mean(scores) >= 0.92


@pytest.mark.slow
def test_embeddings_with_dead_units():
    data = reference("more/intents")
    x, y, queries = data["x_train"], data["y_train"], data["x_test"]
    live = x.astype(float).std(0) > 1e-30
    with pytest.warns(gda.PrecisionWarning, match="Dropped the columns 127, 223"):
        model = gda.fit(x, y, shared=True)
    wanted = qr_posterior(x[:, live], y, queries[:, live], shared=True)
    close(gda.predict_proba(model, queries), wanted, 5e-3)
    assert gda.mahalanobis_sq(model, queries).max() < 1e5
    assert in_subspace(model, queries)
