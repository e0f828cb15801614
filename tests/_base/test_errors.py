"""Bad input gets an error that names the cause; under a transformation, that model is NaN."""

import functools

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import gdajax as gda
from experiments.data import base_data, fit_quietly
from tests.support import close, textbook

X, Y = base_data()
ONES = np.ones(120)


def changed(array, index, value):
    array = np.array(array, np.result_type(array, np.asarray(value)))
    array[index] = value
    return array


BAD_VALUES = [
    ({"x": changed(X, (7, 2), np.nan)}, "nan in row 7, column 2"),
    ({"x": changed(X, (0, 1), np.inf)}, "inf in row 0, column 1"),
    ({"y": changed(Y, 9, 3)}, "Row 9 has the label 3"),
    ({"y": changed(Y, 9, -1)}, "Row 9 has the label -1"),
    ({"weights": changed(ONES, 4, -1)}, "row 4 has -1"),
    ({"weights": changed(ONES, 4, np.nan)}, "row 4 has nan"),
    ({"weights": 0 * ONES}, "no rows"),
    ({"class_prior": np.array([1, -1.0, 1])}, "class 1 has -1"),
    ({"class_prior": np.array([1, np.nan, 1])}, "class 1 has nan"),
    ({"class_prior": np.zeros(3)}, "zero for every class"),
    ({"weights": 1.0 * (Y > 0), "class_prior": np.eye(3)[0]}, "every class that has rows"),
]
GOOD = {"x": X, "y": Y, "weights": ONES, "class_prior": np.ones(3)}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        *BAD_VALUES,
        ({"x": pd.DataFrame(changed(X, (7, 2), np.nan), columns=list("abc"))}, r"column 2 \('c'\)"),
        ({"x": np.ma.masked_greater(X, 4)}, "nan in row"),
        ({"y": changed(Y, 9, 2**32 + 1)}, "label 4294967297"),
        ({"y": changed(Y, 9, 0.5)}, "label 0.5"),
        ({"y": changed(Y, 9, np.nan), "num_classes": None}, "label nan"),
        ({"y": np.array([-1, 7, 10**12])[Y], "num_classes": None}, "GaussianClassifier"),
        ({"y": np.arange(120), "num_classes": None}, "implies 120 classes for 120 rows"),
        ({"y": changed(np.eye(3)[Y], (5, 1), -0.1)}, "row 5 has -0.1 for class 1"),
        ({"y": Y[:, None]}, "ravel"),
        ({"y": Y[1:]}, r"labels \(120,\)"),
        ({"x": X[:, 0]}, r"shape \(n, d\)"),
        ({"weights": ONES[1:]}, r"shape \(120,\)"),
        ({"class_prior": [1.0]}, r"shape \(3,\)"),
        ({"covariance": "tied"}, "shared=True"),
        ({"covariance": gda.LowRank(3)}, "more than 3 features"),
        ({"num_classes": 2.5}, "whole number"),
        ({"regularizer": gda.Friedman(0.5, 1.5)}, "between 0 and 1"),
        ({"regularizer": gda.Friedman(-1.0, 0.5)}, "between 0 and 1"),
        ({"regularizer": gda.Ridge(-0.1)}, "not negative"),
        ({"regularizer": gda.Ridge(np.ones(2))}, "vmap"),
    ],
)
def test_fit_names_the_cause(change, message):
    with pytest.raises(ValueError, match=message):
        gda.fit(**(GOOD | {"num_classes": 3} | change))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": np.array(list("abc"))[Y]}, "GaussianClassifier"),
        ({"y": pd.Series(np.array(list("abc"))[Y], dtype="category")}, "GaussianClassifier"),
        ({"x": X * 1j}, "real numbers"),
        ({"y": sparse.csr_array(np.eye(3)[Y])}, "y.toarray"),
        ({"regularizer": gda.OAS}, "instance"),
        ({"regularizer": 0.1}, "instance"),
        ({"shared": "yes"}, "True or False"),
    ],
)
def test_fit_names_a_wrong_type(change, message):
    with pytest.raises(TypeError, match=message):
        gda.fit(**(GOOD | change))


@pytest.mark.slow
def test_under_vmap_only_the_bad_data_set_is_nan():
    cases = [GOOD] + [GOOD | change for change, _ in BAD_VALUES]
    batch = jax.tree.map(lambda *arrays: np.stack(arrays), *cases)
    many = jax.vmap(functools.partial(gda.fit, num_classes=3))(**batch)
    close(many.covariances[0], textbook(X, Y)[2], 1e-5)
    assert all(np.isnan(a[1:]).all() for a in (many.means, many.covariances, many.class_prior))
    assert (jax.vmap(gda.predict, (0, None))(many, X)[1:] == -1).all()
    assert np.isnan(jax.vmap(gda.log_density, (0, None))(many, X)[1:]).all()


def test_other_functions_name_the_cause():
    qda, stats, key = gda.fit(X, Y), gda.summarize(X, Y), jax.random.key(0)
    for call, message in [
        (lambda: jax.jit(gda.fit)(X, Y), "num_classes is needed"),
        (lambda: gda.summarize(changed(X, (3, 0), np.nan), Y), "row 3, column 0"),
        (lambda: gda.merge(stats, gda.summarize(X[:80], Y[:80])), "same num_classes"),
        (lambda: gda.estimate(stats, regularizer=gda.LedoitWolf()), "OAS"),
        (lambda: gda.predict(qda, X[:, :2]), r"\(\.\.\., 3\)"),
        (lambda: gda.predict(qda, X, class_prior=[1, -1, 1]), "class 1"),
        (lambda: gda.predict(qda, X, observed=np.ones(120, bool)), "observed must have shape"),
        (lambda: gda.decide(qda, X, np.ones((3, 2))), "column for each of the 3"),
        (lambda: gda.decide(qda, X, np.full((3, 3), np.inf)), "finite"),
        (lambda: gda.project(qda, X), "shared=True"),
        (lambda: gda.reduce_rank(gda.fit(X, Y, shared=True), 3), "= 2 of"),
        (lambda: gda.boundary(qda, 0, 3), "class number"),
        (lambda: gda.whiten(qda, X), "needs the class"),
        (lambda: gda.ellipsoids(qda, 95), "between 0 and 1"),
        (lambda: gda.sample_features(key, qda, [0, 3]), "class numbers"),
        (lambda: gda.from_moments(X[:3], np.eye(3)), r"shape \(3, 3, 3\)"),
        (lambda: gda.from_moments(X[:3], np.ones((3, 3)), shared=True), "singular"),
        (lambda: gda.from_moments(X[:3], np.tri(3), shared=True), "not symmetric"),
        (lambda: gda.from_moments(X[:3], [1, -1, 1], covariance="spherical"), "Covariance 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_requests_too_large_for_memory_are_refused_before_any_work():
    x = np.broadcast_to(np.float32(0), (10**5, 20_000))
    with pytest.raises(ValueError, match="GB of memory.*LowRank"):
        gda.fit(x, np.arange(10**5) % 1000)
    wide = gda.from_moments(np.zeros((2, 10**6)), 1.0, covariance="spherical", shared=True)
    with pytest.raises(ValueError, match="params.variances"):
        _ = wide.covariances


@pytest.mark.slow
def test_diagnosis_and_repr():
    frame = pd.DataFrame(np.c_[X, X[:, 0] - X[:, 1], ONES], columns=["a", "b", "c", "gap", "one"])
    params = gda.fit(frame, Y, num_classes=4)
    diagnosis = jax.jit(gda.diagnose)(params)
    close(
        diagnosis.condition[:3], [np.linalg.cond(np.corrcoef(X[k == Y].T)) for k in range(3)], 1e-4
    )
    summary = str(diagnosis)
    assert (
        "no rows" in summary
        and "constant columns dropped: one\ndependent columns dropped: gap" in summary
    )
    assert (
        repr(params)
        == "Params(4 classes, 5 features, covariance='full', shared=False, 2 dropped, float32)"
    )
    assert "singular: it has too few rows" in str(gda.diagnose(fit_quietly(X[:82], Y[:82])))
