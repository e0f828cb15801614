"""Rows spread over four devices, and over two processes, against the result on one device."""

import functools
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

import gdajax as gda
from gdajax._kernels.platforms import device_for
from tests.meshes import ROWS, assert_rows_stay, spread
from tests.support import (
    LDA,
    NAIVE_BAYES,
    QDA,
    close,
    gaussian_posterior,
    over_kinds,
    random_data,
    textbook,
)

mesh_types = pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)


def sorted_data(n, d):
    """Sorted labels leave most devices without some class."""
    x, y = random_data(n=n, d=d)
    return x[np.argsort(y)].astype(np.float32), np.sort(y)


@pytest.mark.slow
@mesh_types
@over_kinds([QDA, LDA, NAIVE_BAYES])
def test_only_statistics_cross_devices(kind, axis_type):
    x, y = sorted_data(24_000, 16)
    _, arrays = spread(axis_type, x, y)

    def run(x, y):
        return gda.predict_proba(gda.fit(x, y, num_classes=3, **kind), x)

    program = jax.jit(run).lower(*arrays).compile()
    assert_rows_stay(program, most=3 * 16 * 16)
    posterior = program(*arrays)
    assert posterior.sharding.shard_shape(posterior.shape) == (6000, 3)
    close(posterior, gaussian_posterior(*textbook(x, y, **kind), x), 5e-4)


@pytest.mark.slow
@mesh_types
def test_eager_calls_with_every_option(axis_type):
    x, y = sorted_data(120, 4)
    x[:, 3] = x[:, 0]
    weights, observed = np.arange(120.0) % 3, np.random.default_rng(0).random(x.shape) < 0.8
    mesh, arrays = spread(axis_type, x, y, weights, observed)

    def run(x, y, weights, observed):
        plain, shrunk = (
            gda.fit(x, y, weights=weights, regularizer=r) for r in (None, gda.LedoitWolf())
        )
        return gda.log_density(plain, x), gda.log_posterior(shrunk, x, observed=observed)

    expected = run(x, y, weights, observed)
    with jax.set_mesh(mesh):
        jax.tree.map(functools.partial(close, atol=1e-3), run(*arrays), expected)


@pytest.mark.slow
@mesh_types
def test_gradients_and_bad_values_cross_devices(axis_type):
    x, y = sorted_data(120, 4)
    gradient = jax.jit(
        jax.grad(lambda x, y: gda.log_density(gda.fit(x, y, num_classes=3), x).mean())
    )
    expected = gradient(x, y)
    mesh, arrays = spread(axis_type, x, y)
    with jax.set_mesh(mesh):
        close(gradient(*arrays), expected, 1e-5)
    x[100, 2] = np.nan
    with pytest.raises(ValueError, match="row 100, column 2"):
        gda.fit(*spread(axis_type, x, y)[1])


@pytest.mark.slow
@mesh_types
def test_inside_shard_map(axis_type):
    x, y = sorted_data(24_000, 16)
    mesh, arrays = spread(axis_type, x, y)

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=ROWS, out_specs=ROWS)
    def run(x, y):
        together = gda.fit(x, y, num_classes=3, shared=True, axis_name="rows")
        return gda.predict_proba(together, x), gda.fit(x, y, num_classes=3).means[None]

    posterior, local_means = run(*arrays)
    close(posterior, gaussian_posterior(*textbook(x, y, shared=True), x), 5e-4)
    close(np.asarray(local_means)[0, 0], x[:6000].mean(0, dtype=float), 1e-5)


@pytest.mark.slow
def test_two_processes(tmp_path):
    x, y = sorted_data(120, 4)
    np.savez(tmp_path / "data.npz", x=x, y=y)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    script = Path(__file__).parents[1] / "scripts" / "distributed_fit.py"
    workers = [
        subprocess.Popen([sys.executable, script, address, str(i), tmp_path]) for i in range(2)
    ]
    try:
        assert [worker.wait(timeout=240) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    halves = [np.load(tmp_path / f"posterior{i}.npy") for i in range(2)]
    close(np.concatenate(halves), gaussian_posterior(*textbook(x, y), x), 5e-4)


def test_a_call_is_planned_for_the_device_that_it_runs_on():
    _, second, third, _ = jax.devices("cpu")
    assert device_for([np.zeros(2), jax.device_put(0.0, second)]) == second
    with jax.default_device(third):
        assert device_for([np.zeros(2)]) == third
    with jax.default_device("cpu"):
        assert device_for().platform == "cpu"
