"""Eager calls share their programs among row counts, and the fillers change no result."""

from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest

import gdajax as gda
from gdajax import bayes, calibration, metrics, outliers, select, streaming
from gdajax._base import padding, programs
from gdajax.scoring.sampling import keeps_first_draws
from tests.public_calls import MODELS
from tests.support import close, compilations, gaussian_posterior, random_data, textbook

KEY = jax.random.key(3)
STEPS = {"max_steps": 5, "tolerance": 0}


def scores(x, y):
    return gda.log_posterior(gda.fit(x, y), x)


def holes(x):
    return np.where(np.arange(x.size).reshape(x.shape) % 7 == 0, np.nan, np.asarray(x))


def weights(y):
    return 1.0 + np.arange(len(y)) % 3


def known(y):
    return np.arange(len(y)) % 4 > 0


def runs(y):
    return np.arange(len(y)) // 20


CALLS = {
    "fit": scores,
    "weights": lambda x, y: gda.fit(x, y, weights=weights(y), regularizer=gda.LedoitWolf()).means,
    "shares": lambda x, y: gda.fit(x, 0.1 + np.eye(3)[np.asarray(y)], shared=True).covariances,
    "repair": lambda x, y: scores(np.asarray(x)[:, [0, 1, 2, 1]], y),
    "stream": lambda x, y: streaming.update(gda.summarize(x, y), x, y).means,
    "batch axes": lambda x, y: gda.predict(gda.fit(x, y), np.stack([np.asarray(x)] * 2)),
    "masks": lambda x, y: gda.log_density(gda.fit(x, y), x, observed=~np.isnan(holes(x))),
    "impute": lambda x, y: gda.impute(gda.fit(x, y), holes(x), y=y),
    "p_values": lambda x, y: outliers.p_values(gda.fit(x, y), x),
    "sample": lambda x, y: gda.sample(KEY, gda.fit(x, y), len(x)),
    "sample_features": lambda x, y: gda.sample_features(KEY, gda.fit(x, y), y),
    "metrics": lambda x, y: metrics.brier_score(scores(x, y), y),
    "temperature": lambda x, y: calibration.apply_temperature(scores(x, y), 2.0),
    "bayes": lambda x, y: gda.predict_proba(bayes.update(bayes.fit(x, y), x, y), x),
    "mixture": lambda x, y: gda.fit_mixture(KEY, x, y, num_components=2, **STEPS)[1].bic,
    "init": lambda x, y: (
        gda.fit_mixture(
            None, x, y, num_components=2, init=np.arange(len(x)) % 2, labeled=known(y), **STEPS
        )[1].bic
    ),
    "student": lambda x, y: gda.fit_student(x, y, covariance="diagonal", **STEPS)[0].df,
    "incomplete": lambda x, y: gda.fit_incomplete(holes(x), y, **STEPS)[0].means,
    "leave-one-out": select.loo_log_posterior,
    "grid": partial(select.loo_friedman_grid, pooling=[0, 1], shrinkage=[0.5]),
    "tune": lambda x, y: select.tune_centroids(x, y, num_thresholds=3)[1].scores,
    "best": lambda x, y: np.sort(select.best(x, y)[1].table["brier"]),
    "folds": lambda x, y: select.kfold_log_posterior(KEY, gda.fit, x, y, num_folds=3),
    "groups": lambda x, y: select.kfold_log_posterior(KEY, gda.fit, x, y, groups=runs(y)),
    "own folds": lambda x, y: select.kfold_log_posterior(KEY, gda.fit, x, y, folds=runs(y)),
    "auc": lambda x, y: metrics.auc(scores(x, y), y),
    "confusion": lambda x, y: metrics.confusion_matrix(scores(x, y), y, weights=weights(y)),
    "patterns": lambda x, y: gda.haufe_patterns(gda.fit(x, y, shared=True), x),
    "remove": lambda x, y: streaming.remove(gda.summarize(x, y), x, y, weights=known(y)).means,
    "bic": lambda x, y: select.bic(gda.fit(x, y), x, y),
    "wilks": select.wilks_lambda,
}


@pytest.mark.slow
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_new_row_count_compiles_nothing(call):
    x, y = random_data(0, n=102, d=3)
    for place in np.asarray, jax.device_put:
        call(place(x[:-1]), place(y[:-1]))
        with compilations() as names:
            call(place(x), place(y))
        assert names == []


@pytest.mark.slow
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_fillers_change_no_result(call, monkeypatch):
    x, y = random_data(0, n=101, d=3)
    padded = call(x, y)
    monkeypatch.setattr(padding, "is_eager", lambda: False)
    monkeypatch.setattr("gdajax.scoring.sampling.is_eager", lambda: False)
    jax.tree.map(lambda a, b: close(a, b, 2e-5, rtol=2e-4), padded, call(x, y))


def test_a_users_score_sees_only_the_real_rows():
    x, y = random_data(0, n=101, d=3)

    def count(log_p, y, weights):
        return len(log_p) + 0 * log_p.sum()

    close(select.tune_centroids(x, y, num_thresholds=3, score=count)[1].scores, 101, 0)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_a_longer_draw_begins_with_the_shorter(name):
    model = MODELS[name]()
    assert keeps_first_draws(KEY, model) == (name != "own model")
    eager, exact = gda.sample(KEY, model, 50), jax.jit(lambda m: gda.sample(KEY, m, 50))(model)
    close(eager[0], exact[0], 1e-5, rtol=1e-5)
    close(eager[1], exact[1], 0)


def test_other_generators_are_not_padded():
    assert not keeps_first_draws(jax.random.key(0, impl="rbg"))
    assert keeps_first_draws(jax.random.PRNGKey(0))
    with jax.threefry_partitionable(False):
        assert not keeps_first_draws(KEY)


def test_standard_sizes_are_few_and_close():
    counts = np.arange(1, 200_000, 13)
    sizes = np.array([padding.standard_size(int(n), 8) for n in counts])
    assert (sizes >= counts).all() and len(set(sizes)) < 32
    assert (sizes <= 1.25 * counts)[counts > 20_000].all()
    for cost in 8, 9, 100, 10**6:
        assert all(padding.standard_size(int(size), cost) == size for size in set(sizes))


def count_maps():
    maps = Path("/proc/self/maps")
    return maps.read_bytes().count(b"\n") if maps.exists() else 0


@pytest.mark.slow
@pytest.mark.parametrize("place", [np.asarray, jax.device_put], ids=["host", "device"])
def test_two_thousand_row_counts(place):
    x, y = random_data(n=2060, d=3)
    before = count_maps()
    with compilations() as names:
        for count in range(60, 2060):
            rows = place(x[:count])
            found = gda.predict_proba(gda.fit(rows, place(y[:count])), rows)
    close(found, gaussian_posterior(*textbook(x[:-1], y[:-1]), x[:-1]), 1e-5)
    assert len(names) < 16 and count_maps() - before < 2000


def test_programs_that_cannot_be_shared_do_not_pile_up(monkeypatch):
    monkeypatch.setattr(programs, "MOST_PROGRAMS", 4)
    monkeypatch.setattr(programs, "_held", type(programs._held)())
    doubled = programs.jit(lambda rows: 2 * rows)

    def compiles(count):
        with compilations() as names:
            close(doubled(np.ones(count)), 2, 0)
        return len(names)

    assert [compiles(count) for count in (1, 2, 3, 4, 1, 5, 1, 1)] == [1, 1, 1, 1, 0, 1, 1, 0]


def test_results_stay_on_the_device_that_the_user_chose():
    device, (x, y) = jax.devices("cpu")[1], random_data()
    params = gda.fit(*jax.device_put((x, y), device))
    assert params.offsets.devices() == gda.predict(params, x).devices() == {device}
    assert not gda.predict(gda.fit(x, y), x).committed
