"""A study that is saved, extended, interrupted or stopped early has the same replications."""

from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest

import gdajax as gda
from gdajax.simulate import Estimate, MonteCarloWarning, grid, on_host, study
from tests.support import close


def pair(gap):
    return gda.from_moments([[0.0], [gap]], 1.0, covariance="spherical", shared=True)


def run(**options):
    given = {
        "key": jax.random.key(0),
        "truth": grid(pair, gap=[1.0, 2.5]),
        "methods": {"centroids": partial(gda.fit, covariance="spherical", shared=True)},
        "metrics": {"größe/µ": lambda run: Estimate(run.model.means[1, 0], run.truth.means[1, 0])},
    }
    fixed = {"sizes": [20, 30], "replications": 60, "test_size": 30, "batch_size": 16}
    return study(**given | fixed | {"devices": jax.devices()[:1]} | options)


def check_equal(found, expected):
    assert list(found.summary()) == list(expected.summary())
    np.testing.assert_equal(found.records(), expected.records())


@pytest.fixture(scope="module")
def whole():
    return run()


def test_a_saved_study_is_extended(whole, tmp_path):
    gda.save(tmp_path / "study", run(replications=25))
    loaded = gda.load(tmp_path / "study")
    check_equal(loaded, whole.first(25))
    check_equal(run(resume=loaded), whole)
    check_equal(run(resume=whole, replications=25), loaded)


def test_the_stored_study_opens():
    loaded = gda.load(Path(__file__).parents[1] / "fixtures" / "studies" / "v2.npz")
    assert loaded.metrics == ["error", "mean", "mean_bias", "mean_rmse"]
    close(loaded.where(truth="b").mean("mean_rmse"), [[3.0]], 1e-12)


def test_an_interrupted_study_resumes_where_it_was_saved(tmp_path):
    calls = []

    def method(x, y):
        calls.append(None)
        if len(calls) == 100:
            raise KeyboardInterrupt
        return gda.fit(x, y, covariance="spherical", shared=True)

    options = {"methods": {"host": on_host(method)}, "replications": 30}
    with pytest.raises(KeyboardInterrupt):
        run(checkpoint=tmp_path / "run", **options)
    assert gda.load(tmp_path / "run").replications == 16
    resumed = run(checkpoint=tmp_path / "run", **options)
    assert len(calls) == 100 + 4 * (3 + 14)
    check_equal(resumed, run(**options))
    check_equal(gda.load(tmp_path / "run"), resumed)


def test_a_study_stops_at_the_first_look_that_is_precise_enough(whole):
    result = run(standard_error={"größe/µ_rmse": 0.015}, replications=10_000)
    earlier = result.first(int(result.replications / 1.25))
    errors = (one.standard_error("größe/µ_rmse").max() for one in (result, earlier))
    assert next(errors) <= 0.015 < next(errors)
    check_equal(result.first(60), whole)
    with pytest.warns(MonteCarloWarning, match="After 60 replications, 'error'"):
        run(standard_error=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"key": jax.random.key(1)}, "differs in its key"),
        ({"sizes": [30, 20]}, "differs in its sizes"),
        ({"truth": grid(pair, gap=[1.0, 2.0])}, "differs in its settings"),
        ({"truth": grid(lambda gap: pair(gap + 0.1), gap=[1.0, 2.5])}, "no longer give"),
        ({"standard_error": {"auc": 0.1}}, "names 'auc'"),
    ],
)
def test_another_study_is_not_resumed(whole, options, message):
    with pytest.raises(ValueError, match=message):
        run(resume=whole, **options)


def test_a_checkpoint_never_replaces_another_file(tmp_path):
    gda.save(tmp_path / "model", pair(1.0))
    with pytest.raises(gda.FormatError, match="holds no study"):
        run(checkpoint=tmp_path / "model")
    assert isinstance(gda.load(tmp_path / "model"), gda.Params)
    with pytest.raises(FileNotFoundError):
        run(checkpoint=tmp_path / "absent" / "run")
