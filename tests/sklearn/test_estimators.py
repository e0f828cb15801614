import pickle
import subprocess
import sys

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import special
from sklearn.calibration import CalibratedClassifierCV
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis, QuadraticDiscriminantAnalysis
from sklearn.ensemble import BaggingClassifier, VotingClassifier
from sklearn.model_selection import GridSearchCV, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_html_repr

import gdajax as gda
from gdajax.sklearn import BayesianClassifier, GaussianClassifier, MixtureClassifier
from tests.support import (
    LDA,
    QDA,
    close,
    gaussian_posterior,
    over_kinds,
    random_data,
    reference,
    textbook,
)

X, Y = random_data(d=3)
NAMES, COLUMNS = np.array(["ash", "birch", "cedar"]), ["height", "girth", "age"]
WEIGHTS = np.arange(len(Y)) % 3 + 0.5


def shuffled(library):
    order = np.random.default_rng(1).permutation(len(Y))
    frame = library.DataFrame(dict(zip(COLUMNS, X[order].T, strict=True)))
    return frame, library.Series(NAMES[Y[order]].tolist()), WEIGHTS[order]


@pytest.mark.parametrize("library", [pd, pl], ids=["pandas", "polars"])
@over_kinds([QDA, LDA])
def test_shuffled_string_labelled_frames_give_the_results_of_the_functions(library, kind):
    frame, labels, weights = shuffled(library)
    prior = {"cedar": 5, "ash": 2, "birch": 3, "not in this fold": 1}
    model = GaussianClassifier(class_prior=prior, **kind).fit(frame, labels, weights)
    with jax.enable_x64(True):
        params = gda.fit(X, Y, class_prior=[2, 3, 5], weights=WEIGHTS, **kind)
        expected = np.asarray(gda.log_posterior(params, frame.to_numpy()))
        close(model.means_, params.means, 1e-12)
    assert model.classes_.tolist() == NAMES.tolist()
    close(model.predict_log_proba(frame), expected, 1e-10)
    assert (model.predict(frame) == NAMES[expected.argmax(1)]).all()
    with pytest.raises(ValueError, match="same order"):
        model.predict(frame[COLUMNS[::-1]])
    assert not jax.config.jax_enable_x64


@pytest.mark.slow
def test_the_siblings_give_the_results_of_their_functions():
    frame, labels, weights = shuffled(pd)
    order, query = np.argsort(X[:, 0]), frame.to_numpy(copy=True)
    query[0, 1] = np.nan
    with jax.enable_x64(True):
        mixture, info = gda.fit_mixture(
            jax.random.key(3), X[order], Y[order], weights=WEIGHTS[order], num_components=(2, 1, 1)
        )
        expected = [
            np.asarray(gda.predict_proba(model, query, observed=~np.isnan(query)))
            for model in (mixture, gda.bayes.fit(X, Y, weights=WEIGHTS))
        ]
    counts, query = {"cedar": 1, "birch": 1, "ash": 2}, pd.DataFrame(query, columns=COLUMNS)
    models = MixtureClassifier(n_components=counts, random_state=3), BayesianClassifier()
    for model, probabilities in zip(models, expected, strict=True):
        with pytest.raises(ValueError, match="Row 0 of X contains NaN.*GaussianClassifier"):
            model.fit(query, labels)
        with pytest.raises(ValueError, match="Row 0 of X contains NaN.*nan_policy"):
            model.fit(frame, labels, weights).predict(query)
        close(model.set_params(nan_policy="marginalize").predict_proba(query), probabilities, 1e-9)
    close(models[0].bic_, float(info.bic), 1e-8)


LABELS = {
    "large": np.array([-1, 7, 10**12])[Y],
    "adjacent-large": (2**62 + np.arange(3))[Y],
    "uint64": (np.uint64(2**64 - 4) + np.arange(3, dtype=np.uint64))[Y],
    "int8": np.int8([-128, 0, 127])[Y],
    "from-one": Y + 1,
    "beyond-int64": np.array([2**70, 2**70 + 1, 2**71], object)[Y],
    "nullable": pd.Series((2**62 + np.arange(3))[Y], dtype="Int64"),
    "float": Y - 1.0,
    "categorical": pd.Categorical(NAMES[Y], categories=["unused", *NAMES[::-1]]),
    "polars-enum": pl.Series(NAMES[Y], dtype=pl.Enum(NAMES[::-1].tolist())),
    "intervals": pd.cut(Y, 3),
    "dates": np.datetime64("2020-01-01") + Y.astype("m8[D]"),
    "list": NAMES[Y].tolist(),
}


@pytest.mark.parametrize("name", LABELS)
def test_any_labels_come_back_as_they_were(name):
    labels = np.asarray(LABELS[name])
    model, expected = (
        GaussianClassifier().fit(X, LABELS[name]),
        gaussian_posterior(*textbook(X, Y), X),
    )
    close(model.predict_proba(X), expected, 1e-10)
    assert model.predict(X).tolist() == np.unique(labels)[expected.argmax(1)].tolist()
    assert model.score(X, LABELS[name]) == (expected.argmax(1) == Y).mean()


def test_boolean_labels_and_bad_ones():
    for labels in Y == 0, pd.Series(Y == 0, dtype="boolean"):
        assert GaussianClassifier().fit(X, labels).classes_.dtype == bool
    for missing in None, np.nan, pd.NA:
        with pytest.raises(ValueError, match="missing labels"):
            GaussianClassifier().fit(X, [missing, *NAMES[Y[1:]].tolist()])
    with pytest.raises(ValueError, match="missing labels"):
        GaussianClassifier().fit(X, np.array(["NaT", "2020", "2021"], "datetime64[Y]")[Y])
    with pytest.raises(ValueError, match="continuous, with values such as 0.5"):
        GaussianClassifier().fit(X, (Y / 2).astype(object))


def test_lda_matches_scikit_learn():
    model = GaussianClassifier(shared=True, unbiased=False).fit(X + 5, Y)
    peer = LinearDiscriminantAnalysis(solver="eigen").fit(X + 5, Y)
    close(model.predict_proba(X + 5), peer.predict_proba(X + 5), 1e-10)
    close(model.explained_variance_ratio_, peer.explained_variance_ratio_, 1e-10)
    close(np.abs(model.scalings_), np.abs(peer.scalings_[:, :2]), 1e-10)
    close(model.transform(X + 5), (X - X.mean(0)) @ model.scalings_, 1e-10)
    close(np.diff(model.coef_, axis=0), np.diff(peer.coef_, axis=0), 1e-10)
    close(np.diff(model.intercept_), np.diff(peer.intercept_), 1e-9)
    quadratic = GaussianClassifier(unbiased=False, n_components=1).fit(X + 5, Y)
    close(quadratic.transform(X), model.transform(X)[:, :1], 1e-10)
    assert not hasattr(quadratic, "coef_")


@pytest.mark.parametrize("prior", [None, [1, 0, 3]])
def test_ldas_decision_function_is_its_linear_form(prior):
    model = GaussianClassifier(shared=True, unbiased=False, class_prior=prior).fit(X + 5, Y)
    query = np.r_[X + 5, 1e4 * X]
    scores = model.decision_function(query)
    close(scores, query @ model.coef_.T + model.intercept_, 1e-8)
    assert (scores.argmax(1) == model.predict(query)).all()
    if prior is None:
        close(scores, LinearDiscriminantAnalysis().fit(X + 5, Y).decision_function(query), 1e-8)


@over_kinds([QDA, LDA])
def test_a_class_of_probability_zero_has_a_finite_score(kind):
    model = GaussianClassifier(class_prior=[1, 0, 1], **kind)
    scores = model.fit(X, Y).decision_function(X)
    close(special.softmax(scores, 1), model.predict_proba(X), 1e-12)
    assert np.isfinite(scores).all()
    close(CalibratedClassifierCV(model, cv=2).fit(X, Y).predict_proba(X).sum(1), 1, 1e-12)
    binary = GaussianClassifier(**kind).fit(X, Y == 1, sample_weight=Y == 1)
    close(binary.decision_function(X), 700, 1e-9)
    if kind["shared"]:
        close(X @ binary.coef_.T + binary.intercept_, 700, 1e-9)


def test_masked_labels_and_weights_are_missing():
    model, masked = GaussianClassifier().fit(X, Y), np.ma.masked_equal(Y, 2)
    for call in model.score, GaussianClassifier().fit, GaussianClassifier().partial_fit:
        with pytest.raises(ValueError, match="missing labels"):
            call(X, masked)
        with pytest.raises(ValueError, match="sample_weight contains NaN"):
            call(X, Y, sample_weight=masked)
    assert model.score(X, np.ma.masked_equal(Y, 9)) == model.score(X, Y)


def test_score_compares_labels_by_value():
    y = np.minimum(Y, 1)
    expected = np.average(gaussian_posterior(*textbook(X, y), X).argmax(1) == y, weights=WEIGHTS)
    for fitted, scored in (object, float), (object, bool), (int, object):
        model = GaussianClassifier().fit(X, y.astype(fitted))
        close(model.score(X, y.astype(scored), WEIGHTS), expected, 1e-12)
    with pytest.raises(ValueError, match="mixes strings and numbers"):
        model.score(X, NAMES[y].astype(object))


def test_a_mapping_is_refused_where_labels_may_have_been_renumbered():
    for labels, keys in (NAMES[Y], NAMES), (Y + 1, [1, 2, 3]), (Y + 1, [0, 1, 2, 3]):
        model = GaussianClassifier(class_prior={key: i + 1 for i, key in enumerate(keys)})
        for outer in BaggingClassifier(model), VotingClassifier([("only", model)]):
            with pytest.raises(ValueError, match="Pass an array"):
                outer.fit(X, labels)
        with pytest.raises(ValueError, match="Pass an array"):
            cross_val_predict(model, X, labels, method="predict_proba")
    close(model.fit(X, Y + 1).class_prior_, np.array([2, 3, 4]) / 9, 1e-12)
    stream = GaussianClassifier(class_prior=model.class_prior).partial_fit(X, Y)
    close(stream.class_prior_, np.array([1, 2, 3]) / 6, 1e-12)
    with pytest.raises(ValueError, match="n_components.*Pass an array"):
        MixtureClassifier(n_components=model.class_prior).fit(X, Y)


def test_a_priors_series_are_read_by_label():
    counts = pd.Series({"cedar": 300.0, "ash": 1.0, "birch": 20.0})
    model = BayesianClassifier(prior=gda.bayes.Prior(concentration=counts)).fit(X, NAMES[Y])
    close(model.class_prior_, (np.bincount(Y) + [1, 20, 300]) / (len(Y) + 321), 1e-12)


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
def test_a_list_of_series_is_read_by_label():
    frame = pd.DataFrame(X, columns=COLUMNS)
    model, rows = GaussianClassifier().fit(frame, Y), [frame.iloc[0], frame.iloc[1, ::-1]]
    close(model.predict_proba(rows), gaussian_posterior(*textbook(X, Y), X[:2]), 1e-10)
    with pytest.raises(ValueError, match="same order"):
        model.predict(rows[::-1])


def test_an_arrow_table_is_a_dataframe():
    table, expected = pa.table(list(X.T), COLUMNS), gaussian_posterior(*textbook(X, Y), X)
    model, turned = GaussianClassifier().fit(table, pa.array(NAMES[Y])), table.select(COLUMNS[::-1])
    close(model.predict_proba(table), expected, 1e-10)
    assert b"pyarrow" not in pickle.dumps(model)
    with pytest.raises(ValueError, match="same order"):
        model.predict(turned)
    for params in model.model_, gda.fit(table, pa.array(Y)):
        close(gda.predict_proba(params, turned), expected, 5e-4)


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, pa.table])
def test_a_column_that_is_no_quantity_is_named(convert):
    levels = np.array([10, 20, 35])[Y]
    columns = [pd.Categorical(NAMES[Y]), NAMES[Y], pd.Series(levels.astype(str), dtype=object)]
    columns += [] if convert is pl.from_pandas else [pd.Categorical(levels)]
    frame = pd.DataFrame(X, columns=COLUMNS)
    model, message = GaussianClassifier().fit(frame, Y), r"column 1 \('girth'\).*Encode it"
    for column in columns:
        table = convert(frame.assign(girth=column))
        with pytest.raises(TypeError, match=message):
            gda.fit(table, Y)
        with pytest.raises(ValueError, match=message):
            GaussianClassifier().fit(table, Y)
        with pytest.raises(ValueError, match=message):
            model.predict(table)


def test_any_fit_displays_without_building_large_attributes():
    x, y = np.random.default_rng(0).normal(size=(30, 10_000)), np.arange(30) % 2
    for model, absent in [
        (GaussianClassifier(covariance="diagonal").fit(x, y), "covariances_"),
        (GaussianClassifier().fit(X, 0 * Y), "scalings_"),
        (BayesianClassifier(prior=gda.bayes.Jeffreys()).fit(X, Y), "log_evidence_"),
    ]:
        assert type(model).__name__ in estimator_html_repr(model)
        assert not hasattr(model, absent) and absent not in dir(model) and "means_" in dir(model)


@pytest.mark.slow
def test_nan_cells_are_missing_values():
    x = np.where(np.arange(X.size).reshape(X.shape) % 7 == 0, np.nan, X)
    model = GaussianClassifier().fit(x, Y)
    with jax.enable_x64(True):
        close(model.covariances_, gda.fit_incomplete(x, Y)[0].covariances, 1e-8)
    prior, means, covariances = model.class_prior_, model.means_, model.covariances_
    query = np.array([x[0], x[1], [np.nan] * 3])
    expected = [
        gaussian_posterior(prior, means[:, 1:], covariances[:, 1:, 1:], x[0, 1:])[0],
        gaussian_posterior(prior, means, covariances, x[1])[0],
        prior,
    ]
    close(model.predict_proba(pd.DataFrame(query).astype("Float64")), expected, 1e-10)
    masked = np.ma.masked_array(np.nan_to_num(query, nan=1e3), np.isnan(query))
    close(model.predict_proba(masked), expected, 1e-10)
    close(model.transform(query)[2], 0, 1e-10)
    assert np.isnan(model.score_samples(query)).tolist() == [False, False, True]
    with pytest.raises(ValueError, match="kept no statistics"):
        model.partial_fit(X, Y)


def test_a_row_that_cannot_be_scored_is_an_error_and_never_a_label():
    model = GaussianClassifier().fit(X, Y)
    with pytest.raises(ValueError, match="infinity"):
        model.predict([[0, np.inf, 0]])
    with pytest.raises(ValueError, match="Row 1 of X is too far"):
        model.predict([[0, 0, 0], [1e200, 0, 0]])


@pytest.mark.parametrize("estimator", [GaussianClassifier, BayesianClassifier])
@pytest.mark.filterwarnings("ignore::gdajax.FallbackWarning")
def test_partial_fit_is_fit_and_new_labels_add_classes(estimator):
    model, order = estimator(), np.argsort(Y == 1, kind="stable")
    for rows in np.split(order, [30, 31, 50]):
        model.partial_fit(X[rows], NAMES[Y[rows]])
    with pytest.raises(ValueError, match="Row 0 of X contains NaN"):
        model.partial_fit([[np.nan, 0, 0]], ["ash"])
    with pytest.raises(ValueError, match="mixes strings and numbers"):
        model.partial_fit(X, Y)
    close(model.predict_proba(X), estimator().fit(X, NAMES[Y]).predict_proba(X), 1e-10)


def test_partial_fit_continues_fit_forgets_and_keeps_to_declared_classes():
    model = GaussianClassifier(retention=0.25).fit(X[:50], Y[:50])
    model = pickle.loads(pickle.dumps(model)).partial_fit(X[50:], Y[50:], classes=[0, 1, 2])
    expected = GaussianClassifier().fit(X, Y, np.where(np.arange(90) < 50, 0.25, 1))
    close(model.predict_proba(X), expected.predict_proba(X), 1e-10)
    with pytest.raises(ValueError, match=r"labels \[3\]"):
        model.partial_fit(X, Y + 1)


def test_timestamps_survive_pickling_float32_and_the_exported_model():
    frame = pd.DataFrame(X + [1.7e9, 0, 0], columns=[4, 5, 6])
    model, expected = GaussianClassifier().fit(frame, Y), gaussian_posterior(*textbook(X, Y), X)
    close(pickle.loads(pickle.dumps(model)).predict_proba(frame), model.predict_proba(frame), 0)
    close(gda.predict_proba(model.model_, frame[[6, 5, 4]]), expected, 1e-4)
    single = GaussianClassifier(dtype="float32").fit(frame, Y).predict_proba(frame)
    assert single.dtype == np.float32
    close(single, expected, 1e-4)
    with pytest.raises(ValueError, match="same order"):
        model.predict(frame[[6, 5, 4]])


@pytest.mark.filterwarnings("ignore::gdajax.FallbackWarning")
def test_a_regularizer_that_needs_the_rows_is_blind_to_the_padding():
    model = GaussianClassifier(regularizer=gda.LedoitWolf()).fit(X, Y)
    with jax.enable_x64(True):
        close(model.shrinkage_, gda.fit(X, Y, regularizer=gda.LedoitWolf()).shrinkage, 1e-12)


@pytest.fixture
def compilations(caplog):
    def count(work):
        caplog.clear()
        with jax.log_compiles():
            work()
        return sum("Compiling" in record.getMessage() for record in caplog.records)

    return count


def test_a_search_and_new_batch_sizes_compile_nothing_after_the_first_fit(compilations):
    grid = [gda.Friedman(pooling, 0.1) for pooling in (0.0, 0.5, 1.0)]
    pipeline = make_pipeline(StandardScaler(), GaussianClassifier(regularizer=grid[0]))
    search = GridSearchCV(pipeline, {"gaussianclassifier__regularizer": grid}, cv=7)
    assert compilations(lambda: pipeline.fit(X[:40], Y[:40]).predict(X[:1])) > 0
    assert compilations(lambda: search.fit(X, NAMES[Y])) == 0
    assert compilations(lambda: [search.predict(X[:n]) for n in range(1, 90, 7)]) == 0
    assert len(set(search.cv_results_["mean_test_score"])) > 1


@pytest.mark.slow
@pytest.mark.parametrize(("n", "d"), [(110, 24_000), (45_000, 64)], ids=["whole", "streamed"])
def test_folds_of_large_arrays_compile_nothing_new(compilations, n, d):
    x, y = np.random.default_rng(0).normal(size=(n, d)), np.arange(n) % 10
    model = GaussianClassifier(covariance="diagonal")
    model.fit(x, y)
    assert compilations(lambda: model.fit(x[:-7], y[:-7])) == 0
    close(model.variances_[0], x[:-7:10].var(0, ddof=1), 1e-10)


def test_the_siblings_and_streams_compile_nothing_for_a_new_size(compilations):
    counts = {0: 2, 1: 1, 2: 1}
    for learn in (
        MixtureClassifier(n_components=counts).fit,
        BayesianClassifier().fit(X, Y).partial_fit,
        GaussianClassifier().fit(X, Y).partial_fit,
    ):
        learn(X, Y).predict_proba(X)
        assert compilations(lambda: learn(X[:77], Y[:77]).predict_proba(X[:5])) == 0  # noqa: B023


def test_the_manuals_equivalents_of_scikit_learns_shrinkage():
    for shared, peer in (True, LinearDiscriminantAnalysis), (False, QuadraticDiscriminantAnalysis):
        regularizer = gda.Friedman(0.0, 0.3, standardize=False)
        model = GaussianClassifier(shared=shared, regularizer=regularizer, unbiased=False).fit(X, Y)
        expected = peer(solver="eigen", shrinkage=0.3).fit(X, Y).predict_proba(X)
        close(model.predict_proba(X), expected, 1e-10)


def test_the_manuals_equivalents_of_klar():
    def klar(moments):
        each = np.ones(moments.shrinkage.shape)
        return moments.pool(0.5 * each).shrink(0.1 * each, np.ones(moments.scale.shape))

    friedman = gda.Friedman(0.5 / (3 - 2 * 0.5), 0.1, standardize=False)
    for name, regularizer in ("iris", friedman), ("smarket", klar):
        data = reference(name)
        model = GaussianClassifier(regularizer=regularizer).fit(data["x_train"], data["y_train"])
        found = model.predict_proba(data["x_test"][data["test_rows"]])
        close(found, data["klar_rda_gamma0.1_lambda0.5_posterior"], 1e-10)


def test_chunks_cover_every_row(monkeypatch):
    monkeypatch.setattr("gdajax._base.chunks.transfer_bytes", lambda: 512 * 3 * 8)
    model, x = GaussianClassifier().fit(X, Y), np.tile(X, (15, 1))
    close(model.predict_proba(x), np.tile(model.predict_proba(X), (15, 1)), 1e-14)


def test_bad_options_are_named():
    for options, message in [
        ({"class_prior": {0: 1, 1: 1}}, r"no entry for the labels \[2\]"),
        ({"class_prior": "balanced"}, "'uniform'"),
        ({"class_prior": [1, 1]}, "shape"),
        ({"covariance": "tied"}, "shared=True"),
        ({"n_components": 3}, "at most"),
        ({"dtype": "float16"}, "dtype"),
    ]:
        with pytest.raises(ValueError, match=message):
            GaussianClassifier(**options).fit(X, Y)


def test_missing_extras_are_named_and_nothing_else_needs_them():
    script = """
import sys
sys.modules.update(sklearn=None, optax=None)
import gdajax as gda
params = gda.from_moments([[0.0], [1.0]], 1.0, covariance="spherical", shared=True)
for attempt in lambda: __import__("gdajax.sklearn"), lambda: gda.train.fit(params, [[0.0]], [0]):
    try:
        attempt()
    except ImportError as error:
        print(error)
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert "'sklearn' extra" in run.stdout and "'optax' extra" in run.stdout
