"""Test errors on too few rows, and of the EM fits."""

import functools
import warnings

import jax
import numpy as np
from scipy import special
from sklearn import datasets
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis
from sklearn.preprocessing import StandardScaler

import gdajax as gda
from experiments.data import base_data, fit_quietly

SMALL_CLASS = 20
ROWS_PER_CLASS = {"digits": 20, "breast_cancer": 20, "wine": 8}
SPLITS = 20


def _peer_log_posterior(x, y, queries):
    scaler = StandardScaler().fit(x)
    peer = QuadraticDiscriminantAnalysis(solver="eigen", shrinkage="auto", tol=0)
    scores = peer.fit(scaler.transform(x), y).decision_function(scaler.transform(queries))
    return special.log_softmax(np.c_[0 * scores, scores] if scores.ndim == 1 else scores, 1)


def few_rows(name):
    """The mean accuracy and log-loss of the default fit, and of scikit-learn's shrinkage QDA."""
    (x, y), results = getattr(datasets, f"load_{name}")(return_X_y=True), []
    for seed in range(SPLITS):
        rng, classes = np.random.default_rng(seed), [np.flatnonzero(y == k) for k in np.unique(y)]
        train = np.concatenate([rng.choice(c, ROWS_PER_CLASS[name], False) for c in classes])
        test = np.setdiff1d(np.arange(len(y)), train)
        params = fit_quietly(x[train], y[train])
        assert params.fallback.min() > 0
        ours = np.asarray(gda.log_posterior(params, x[test]))
        results.append(
            [
                [(log_p.argmax(1) == y[test]).mean(), -log_p[np.arange(len(test)), y[test]].mean()]
                for log_p in (ours, _peer_log_posterior(x[train], y[train], x[test]))
            ]
        )
    return np.mean(results, 0)


def _test_error(model, data):
    return np.mean(gda.predict(model, data["x_test"]) != data["y_test"])


def beside_mda(data):
    """The mean test errors of mixture discriminant analysis over ten seeds: ours, and mda's."""
    fit = functools.partial(gda.fit_mixture, num_components=3, shared=True, num_restarts=5)
    models = [fit(jax.random.key(seed), data["x_train"], data["y_train"])[0] for seed in range(10)]
    return np.mean([_test_error(model, data) for model in models]), data["mda_test_error_mean"]


def mixture_on_satellite(data):
    """The test errors of a mixture, and of MASS's QDA."""
    options = {"num_components": 5, "shared": "class"}
    model, _ = gda.fit_mixture(jax.random.key(0), data["x_train"], data["y_train"], **options)
    return _test_error(model, data), data["mass_qda_moment_test_error"]


def with_wild_rows():
    """The mean test errors of `fit_student` and `fit` on noisy rows, and of `fit` on clean ones."""
    test, errors = dict(zip(("x_test", "y_test"), base_data(100, rows=2000), strict=True)), []
    for seed in range(10):
        (clean, y), rng = base_data(seed), np.random.default_rng(seed)
        noisy = clean + 20 * rng.normal(size=clean.shape) * (rng.permutation(120) < 6)[:, None]
        models = gda.fit_student(noisy, y)[0], gda.fit(noisy, y), gda.fit(clean, y)
        errors.append([_test_error(model, test) for model in models])
    return np.mean(errors, 0)


def small_sample_scores(x, y):
    """Test log-loss and error of `fit` and of `bayes.fit`, `(splits, 2, 2)`."""
    scores = np.empty((SPLITS, 2, 2))
    for split in range(SPLITS):
        rng, train = np.random.default_rng(split), np.zeros(len(y), bool)
        for k in np.unique(y):
            train[rng.choice(np.flatnonzero(y == k), SMALL_CLASS, replace=False)] = True
        for place, fit in enumerate((gda.fit, gda.bayes.fit)):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", gda.FallbackWarning)
                logs = np.asarray(gda.log_posterior(fit(x[train], y[train]), x[~train]))
            own = logs[np.arange(len(logs)), y[~train]]
            scores[split, place] = -own.mean(), (logs.argmax(1) != y[~train]).mean()
    return scores
