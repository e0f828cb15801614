"""Every form of method meets the same data, and estimates get the measures of a report."""

import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import RidgeClassifier
from sklearn.naive_bayes import GaussianNB

import gdajax as gda
from gdajax.simulate import (
    Estimate,
    FailedFitWarning,
    Scenario,
    SlowMethodWarning,
    of_stats,
    on_host,
    study,
)
from tests.support import close, compilations

KEY = jax.random.key(0)
TRUTH = gda.from_moments([[0.0, 0.0], [1.5, 1.0]], [[1.0, 0.3], [0.3, 2.0]], shared=True)
OPTIONS = {"sizes": [40, 25], "replications": 10, "test_size": 50, "devices": jax.devices()[:1]}
LDA = partial(gda.fit, num_classes=2, shared=True, unbiased=False)


def in_numpy(x, y):
    """LDA as a linear rule. It spoils its rows, which no other method may notice."""
    means = np.array([x[y == k].mean(0) for k in range(2)])
    x -= means[y]
    slope = np.linalg.solve(x.T @ x / len(x), means[1] - means[0])
    return gda.from_linear(slope, np.log(y.mean() / (1 - y.mean())) - slope @ means.mean(0))


@pytest.mark.slow
def test_six_forms_of_lda_agree_on_every_data_set():
    methods = {
        "NumPy": in_numpy,
        "model": LDA,
        "statistics": of_stats(partial(gda.estimate, unbiased=False), shared=True),
        "linear": lambda x, y: gda.from_linear(*gda.linear_weights(LDA(x, y))),
        "scores": lambda x, y, x_test: gda.log_joint(LDA(x, y), x_test),
        "scikit-learn": LinearDiscriminantAnalysis(solver="lsqr"),
    }
    metrics = {"counted": gda.metrics.error_rate}
    with pytest.warns(SlowMethodWarning, match="'NumPy'") as caught:
        result = study(KEY, TRUTH, methods, metrics=metrics, **OPTIONS)
    assert len(caught) == 1
    errors, counted, briers = (result.values[name] for name in ("error", "counted", "brier"))
    close(briers - briers[1], 0, 1e-5)
    close(errors[:4] - errors[1], 0, 1e-5)
    close(errors[4:] - counted[1], 0, 1e-6)
    assert errors[1].min() > gda.simulate.linear_error(TRUTH, TRUTH) and not result.failed.any()


def test_failures_and_warnings_on_the_host_do_not_end_the_study():
    def fussy(x, y, x_test):
        warnings.warn("slow", RuntimeWarning, stacklevel=1)
        if x[0, 0] > 1:
            raise np.linalg.LinAlgError("too far out")
        return np.zeros((len(x_test), 2))

    methods, metrics = (
        {"fussy": on_host(fussy), "ridge": RidgeClassifier()},
        {"x": lambda run: run.x[0, 0]},
    )
    with pytest.warns((FailedFitWarning, RuntimeWarning)) as caught:
        result = study(KEY, TRUTH, methods, metrics=metrics, **OPTIONS)
    assert sum("In the method 'fussy'" in str(one.message) for one in caught) == 1
    assert "too far out" in str(caught[-1].message)
    assert result.failed[0].any() and (result.failed[0] == (result.values["x"][1] > 1)).all()
    close(result.mean("log_loss")[0], np.log(2), 1e-6)
    # A classifier without probabilities has an error rate and no more.
    assert result.mean()[1].max() < 0.35 and np.isnan(result.mean("brier")[1]).all()


def test_a_classifier_with_nan_probabilities_has_failed():
    lone = OPTIONS | {"sizes": 2, "replications": 3}
    with warnings.catch_warnings(action="ignore"):
        result = study(
            KEY, Scenario(TRUTH, class_shares=[1, 1]), {"nb": GaussianNB(var_smoothing=0)}, **lone
        )
    assert result.failed.all()


def test_a_method_whose_labels_are_optional_is_given_rows():
    result = study(KEY, TRUTH, {"optional": lambda x, y=None: LDA(x, y), "plain": LDA}, **OPTIONS)
    close(*result.values["error"], 0)


def test_random_classifiers_are_seeded_by_the_key_and_absent_classes_have_no_chance():
    calls = []

    def counting(x, y):
        calls.append(x.dtype)
        return TRUTH

    methods = {"guess": DummyClassifier(strategy="uniform"), "counting": on_host(counting)}
    first, second = (study(KEY, TRUTH, methods, **OPTIONS) for _ in range(2))
    np.testing.assert_equal(first.values, second.values)
    assert calls == [np.float64] * 40
    methods = {"prior": DummyClassifier(), "fit": on_host(lambda x, y: gda.fit(x, y))}
    lone = study(KEY, Scenario(TRUTH, class_shares=[1, 0]), methods, **OPTIONS)
    close(lone.values["brier"], 2 * lone.values["error"], 1e-6)


def test_drawn_statistics_serve_any_size_with_one_program():
    def first_mean(run):
        value = run.model.means[1, 0]
        reach = stats.norm.isf(0.1) / jnp.sqrt(run.stats.counts[1])
        return Estimate(value, run.truth.means[1, 0], (value - reach, value + reach))

    truth, methods = Scenario(TRUTH, class_shares=[1, 1]), {"LDA": of_stats(shared=True)}
    options = OPTIONS | {"sizes": [50, 800, 10**6], "replications": 2000, "test_size": 0}
    with compilations() as names:
        result = study(KEY, truth, methods, metrics={"mean": first_mean}, **options)
    assert names.count("jit(replications)") <= 3
    assert result.metrics == [
        "error",
        *(f"mean{p}" for p in ("", "_bias", "_rmse", "_coverage", "_width")),
    ]
    sds = (np.array(options["sizes"]) / 2) ** -0.5
    for name, expected in ("mean_bias", 0), ("mean_rmse", sds), ("mean_coverage", 0.8):
        assert (np.abs(result.mean(name) - expected) < 3.5 * result.standard_error(name)).all()
    close(result.standard_error("mean_rmse")[0], sds / (2 * 2000) ** 0.5, 0, 0.1)
    close(result.mean()[0, -1], gda.simulate.linear_error(TRUTH, TRUTH), 1e-5)

    rows = study(KEY, truth, {"LDA": partial(gda.fit, shared=True)}, **options | {"sizes": 50})
    assert stats.ks_2samp(rows.values["error"][0, 0], result.values["error"][0, 0]).pvalue > 0.01


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        (lambda x, y, x_test: jnp.full((len(x_test), 2), 0.5), {}, "gives probabilities"),
        (lambda x, y, x_test: x_test[:, 0], {}, r"shape \(50, 2\)"),
        (lambda x, y: gda.fit(x, y, covariance="fool"), {}, "covariance must be"),
        (RidgeClassifier, {}, "must be an instance"),
        (RidgeClassifier(), {"test_size": 0}, "needs test rows"),
        (lambda x, y: gda.Student(TRUTH, jnp.ones(2)), {"test_size": 0}, "no exact form"),
        (LDA, {"sizes": 2 * 10**9}, "see of_stats"),
    ],
)
def test_a_mistake_in_a_method_is_raised_and_not_counted(method, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        study(KEY, TRUTH, {"method": method}, **OPTIONS | options)
