"""Against mclust and mda, and accuracy on public data."""

import numpy as np
import pytest

import gdajax as gda
from experiments.accuracy import beside_mda, mixture_on_satellite
from tests.support import close, reference


@pytest.mark.slow
@pytest.mark.parametrize("name", ["iris", "satellite"])
@pytest.mark.parametrize(("model_name", "shared"), [("VVV", False), ("EEE", True)])
def test_fixed_points_match_mclust(name, model_name, shared, x64):
    data = reference(name)
    x, start = data["x_train"][data["y_train"] == data["em_class"]], data["em_init_resp"]
    peer = {key.split("_")[-1]: data[key] for key in data if f"_em_{model_name}_" in key}
    model, info = gda.fit_mixture(
        None,
        x,
        np.zeros(len(x), int),
        num_components=start.shape[1],
        shared=shared,
        init=start,
        tolerance=1e-15,
        max_steps=2000,
    )
    assert info.converged and not info.collapsed.any()
    close(info.log_likelihood, peer["loglik"], 1e-8)
    close(model.mixing[0], peer["weights"], 1e-5)
    for actual, expected in (model.means, peer["means"]), (model.covariances, peer["covariances"]):
        close(actual[0], expected, 1e-5 * max(1, np.abs(expected).max()))
    close(gda.responsibilities(model, x)[:, 0], peer["resp"], 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["vowel", "waveform"])
def test_five_steps_match_mda(name, x64):
    data = reference(name)
    start = data["mda_init_subclass"][0]
    model, info = gda.fit_mixture(
        None,
        data["x_train"],
        data["y_train"],
        num_components=3,
        shared=True,
        init=start - start.min(),
        max_steps=5,
        tolerance=0,
    )
    assert info.num_steps == 5
    posterior = gda.predict_proba(model, data["x_test"][data["test_rows"]])
    close(posterior, data["mda_seed1_posterior"], 1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["vowel", "waveform"])
def test_error_over_ten_seeds_is_near_mda_or_better(name):
    ours, peer = beside_mda(reference(name))
    assert ours <= peer + 0.02


@pytest.mark.slow
def test_a_mixture_beats_qda_on_satellite():
    mixture, qda = mixture_on_satellite(reference("satellite"))
    assert mixture <= qda - 0.01
