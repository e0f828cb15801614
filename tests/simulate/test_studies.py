from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import tqdm
from scipy import stats

import gdajax as gda
from gdajax.select import tune_friedman
from gdajax.simulate import FailedFitWarning, Study, friedman_setting, study
from tests.support import close

KEY, GAP = jax.random.key(0), 2.0


def sampler(key, n):
    """Two classes in one dimension, alternating, with means 0 and GAP."""
    y = jnp.arange(n) % 2
    return jax.random.normal(key, (n, 1)) + GAP * y[:, None], y


def threshold(x, y):
    """The rule that cuts midway between the first two rows."""
    return gda.from_moments(x[:2], 1.0, covariance="spherical", shared=True)


def fragile(key, x, y):
    """The same rule, but NaN for the data sets whose first cell is above 1."""
    return threshold(jnp.where(x[0, 0] > 1, jnp.nan, x), y), {"draw": jax.random.uniform(key)}


METRICS = {
    "first": lambda run: run.x[0, 0],
    "second": lambda run: run.x[1, 0],
    "draw": lambda run: 0 if run.info is None else run.info["draw"],
    "positives": lambda log_p, y: y.mean(),
}


def run(key=KEY, **options):
    options = {"sizes": 4, "replications": 200, "test_size": 400, "batch_size": 16} | options
    with pytest.warns(FailedFitWarning, match="for 'fragile'"):
        return study(
            key, sampler, {"cut": threshold, "fragile": fragile}, metrics=METRICS, **options
        )


@pytest.fixture(scope="module")
def result():
    return run()


def test_each_error_is_that_of_its_own_fit(result):
    first, second = (result.values[name][0, 0].astype(float) for name in ("first", "second"))
    cut = (first + second) / 2
    error = (stats.norm.sf(cut) + stats.norm.cdf(cut - GAP)) / 2
    exact = np.where(second > first, error, 1 - error)
    z = (result.values["error"][0, 0] - exact) / np.sqrt(exact * (1 - exact) / 400)
    assert abs(z.mean()) < 0.25 and 0.75 < z.std() < 1.15
    assert stats.kstest(first, "norm").pvalue > 0.01 and len(set(first)) == 200
    assert stats.kstest(result.values["draw"][1, 0, ~result.failed[1, 0]], "uniform").pvalue > 0.01
    close(result.mean("positives"), 0.5, 1e-6)


def test_methods_share_their_data_and_failures_are_counted(result):
    failed = result.values["first"][0, 0] > 1
    assert failed.any() and (result.failed[:, 0] == [0 * failed, failed]).all()
    close(*result.values["error"][:, 0, ~failed], 0)
    assert np.isnan(result.values["error"][1, 0, failed]).all()
    assert result.summary()["failed"].tolist() == [0, failed.sum()]
    assert result.difference("cut", "fragile")["pairs"].tolist() == [200 - failed.sum()]


@pytest.mark.slow
def test_results_depend_on_the_key_alone(result):
    cpus = jax.devices("cpu")
    assert len(cpus) == 4
    np.testing.assert_equal(run().values, result.values)
    spread = run(devices=cpus)
    np.testing.assert_equal(run(devices=cpus[:1]).values, spread.values)
    shorter = run(batch_size=None, replications=50, devices=cpus[1:4])
    for name, values in shorter.values.items():
        np.testing.assert_allclose(values, spread.values[name][..., :50], rtol=1e-5)
    assert not np.any(run(jax.random.key(1)).values["first"] == result.values["first"])


def test_the_bar_counts_every_data_set(monkeypatch, capsys):
    real = tqdm.tqdm
    monkeypatch.setattr(tqdm, "tqdm", lambda **o: real(**o | {"delay": 0, "leave": True}))
    run()
    assert "200/200" in capsys.readouterr().err
    run(progress=False)
    assert not capsys.readouterr().err


def test_tables_agree_with_pandas():
    rng = np.random.default_rng(0)
    failed, shrunk = rng.random((2, 2, 3, 20)) < 0.2
    errors = np.where(failed, np.nan, rng.random(failed.shape))
    result = Study(("a", "b"), (10, 20, 30), {"error": errors}, failed, shrunk)
    records, summary = pd.DataFrame(result.records()), pd.DataFrame(result.summary())
    groups = records.groupby(["method", "size"])
    assert list(groups.groups) == list(zip(summary.method, summary["size"], strict=True))
    close(summary[["error", "error_se"]], groups.error.agg(["mean", "sem"]), 1e-12)
    close(summary[["failed", "shrunk"]], groups[["failed", "shrunk"]].sum(), 0)
    close(result.standard_error().ravel(), summary.error_se, 0)
    wide = records.pivot(index=["size", "replication"], columns="method", values="error")
    paired = (wide.a - wide.b).groupby("size").agg(["mean", "sem", "count"])
    close(pd.DataFrame(result.difference("a", "b")).set_index("size"), paired, 1e-12)
    assert repr(result).splitlines()[0].split() == list(summary.columns)
    with pytest.raises(ValueError, match="not 'c'"):
        result.difference("a", "c")
    with pytest.raises(ValueError, match="not 'auc'"):
        result.mean("auc")


def test_linear_errors_are_exact_and_shrunk_fits_are_counted():
    truth = gda.from_moments([[0.0], [GAP]], 1.0, covariance="spherical", shared=True)
    methods = {
        "lda": partial(gda.fit, covariance="spherical", shared=True),
        "truth": lambda x, y: truth,
    }
    metrics = {"classes": lambda run: 1 + (run.y[0] != run.y[1])}
    result = study(KEY, truth, methods, sizes=2, replications=16, test_size=1, metrics=metrics)
    close(result.values["error"][1], stats.norm.cdf(-GAP / 2), 1e-6)
    # Two rows of two classes leave no degree of freedom, and two of one class give a blind guess.
    both = result.values["classes"][0] == 2
    assert both.any() and (result.shrunk == [both, 0 * both]).all() and not result.failed.any()
    close(result.values["error"][0][~both], 0.5, 1e-6)


@pytest.mark.slow
def test_tuned_rda_in_friedmans_setting():
    paper = {"class_prior": np.ones(3), "unbiased": False, "standardize": False}
    methods, truth = (
        {"rda": partial(tune_friedman, **paper)},
        friedman_setting("equal-spherical", 10),
    )
    options = {"sizes": 40, "replications": 48, "test_size": 300, "devices": jax.devices()[:1]}
    result = study(KEY, truth, methods, **options)
    close(result.mean(), 0.13, 0.01 + 2 * result.standard_error().item())
    assert not result.failed.any() and not result.shrunk.any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sizes": [4, 4]}, "different numbers"),
        ({"sizes": 4.5}, "Each size must be a whole number"),
        ({"replications": 0}, "replications must be"),
        ({"replications": 10**12}, "would need about"),
        ({"methods": [threshold]}, "must map names"),
        ({"methods": {"mean": lambda x, y: x.mean()}}, "Expected a Model"),
        ({"metrics": {"failed": len}}, "column of the table"),
        ({"metrics": {"rows": lambda run: run.x}}, "'rows' must give a scalar"),
        ({"truth": np.zeros(3)}, "truth must be a model or a function"),
        ({"truth": lambda key, n: sampler(key, 3)}, "must return x of shape"),
        ({"devices": []}, "at least one device"),
    ],
)
def test_bad_input_is_named(options, message):
    given = {"truth": sampler, "methods": {"cut": threshold}, "sizes": 4, "replications": 8}
    with pytest.raises((TypeError, ValueError), match=message):
        study(KEY, **given | options, num_classes=2)
