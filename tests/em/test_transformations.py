"""The EM fits under `jit`, `vmap` and `grad`, on several devices, and lowered for accelerators."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, PartitionSpec

import gdajax as gda
from gdajax._kernels.floors import floored_whitening
from tests.em.support import KEY, two_modes, with_holes
from tests.meshes import assert_rows_stay, spread
from tests.support import central_difference, check_lowering, close

X, Y, MODES = two_modes()
KNOWN = np.arange(120) % 5 > 0


def mixture(x, y, key=KEY, **options):
    return gda.fit_mixture(key, x, y, num_components=2, num_classes=3, num_restarts=2, **options)


student = functools.partial(gda.fit_student, num_classes=3)
incomplete = functools.partial(gda.fit_incomplete, num_classes=3)
over_fits = pytest.mark.parametrize(
    ("fit", "x"),
    [(mixture, X), (student, X), (incomplete, with_holes(X, share=0.1))],
    ids=["mixture", "student", "incomplete"],
)


@pytest.mark.slow
@over_fits
def test_mapped_fits_match_eager_ones_and_a_bad_data_set_is_nan_alone(fit, x, x64):
    xs, keys = np.stack([x, x[:, ::-1] ** 3, x]), jax.random.split(KEY, 3)
    xs[2, 7] = np.inf

    def run(x, y, key):
        return fit(x, y, key) if fit is mixture else fit(x, y)

    models, infos = jax.jit(jax.vmap(run, (0, None, 0)))(xs, Y, keys)
    for i in range(2):
        model, info = run(xs[i], Y, keys[i])
        close(models.means[i], model.means, 1e-8)
        close(infos.history[i], info.history, 1e-8)
        assert infos.num_steps[i] == info.num_steps
    assert infos.converged.tolist() == [True, True, False]
    assert np.isnan(models.means[2]).all() and np.isnan(models.class_prior[2]).all()


@pytest.mark.slow
@over_fits
def test_gradients_match_finite_differences(fit, x, x64):
    x, rng = np.c_[x, np.ones(120)], np.random.default_rng(0)

    def loss(x, weights):
        model, info = fit(x, Y, weights=weights, max_steps=4, tolerance=0)
        return gda.log_posterior(model, np.c_[X, np.ones(120)][:9])[:, 0].sum() + info.bic / 100

    both = jax.jit(jax.value_and_grad(loss, (0, 1)))
    weights = rng.uniform(1, 2, 120)
    slopes = both(x, weights)[1]
    moves = rng.normal(size=x.shape) * [1, 1, 1, 0], rng.normal(size=120)
    expected = central_difference(lambda t: both(x + t * moves[0], weights + t * moves[1])[0], 0, 1)
    close(sum(np.vdot(*pair) for pair in zip(slopes, moves, strict=True)), expected, 1e-6)
    close(slopes[0][:, 3], 0, 0)
    emptied = both(x, weights * (Y != 1))[1]
    assert all(np.isfinite(slope).all() for slope in emptied)


def test_the_floor_has_the_right_derivative_where_eigenvalues_repeat(x64):
    rng = np.random.default_rng(0)
    basis, turn = np.linalg.qr(rng.normal(size=(4, 4)))[0], rng.normal(size=(4, 4))
    matrix = basis * [0, 0, 1, 1] @ basis.T

    @jax.jit
    def whitening(t):
        return floored_whitening(matrix + t * (turn + turn.T), 0.1 + t)[0]

    close(
        np.linalg.inv(whitening(0.0).T @ whitening(0.0)), basis * [0.1, 0.1, 1, 1] @ basis.T, 1e-12
    )
    close(np.triu(whitening(0.0), 1), 0, 0)
    close(jax.jacrev(whitening)(0.0), central_difference(whitening, 0.0, 1.0), 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fit", "axis_type", "masked"),
    [
        (mixture, AxisType.Explicit, True),
        (mixture, AxisType.Auto, False),
        (student, AxisType.Auto, True),
        (incomplete, AxisType.Explicit, False),
    ],
    ids=["mixture-explicit", "mixture-auto", "student-auto", "incomplete-explicit"],
)
def test_only_statistics_cross_devices(fit, axis_type, masked, x64):
    # Sorted labels leave most devices without some class.
    x = with_holes(X, share=0.1) if fit is incomplete else X

    def run(x, y, known):
        return fit(x, y, labeled=known if masked else None)

    _, arrays = spread(axis_type, x, Y, KNOWN)
    program = jax.jit(run).lower(*arrays).compile()
    assert_rows_stay(program, most=3 * 2 * 3 * 3)
    (model, info), (alone, expected) = program(*arrays), run(x, Y, KNOWN)
    close(model.means, alone.means, 1e-9)
    close(info.history, expected.history, 1e-9)


@pytest.mark.slow
def test_a_fit_inside_shard_map(x64):
    mesh, arrays = spread(AxisType.Explicit, X, Y)
    local = functools.partial(student, axis_name="rows")
    rows, whole = PartitionSpec("rows"), PartitionSpec()
    model, _ = jax.jit(jax.shard_map(local, mesh=mesh, in_specs=rows, out_specs=whole))(*arrays)
    close(model.means, student(X, Y)[0].means, 1e-9)


@pytest.mark.slow
@over_fits
def test_fits_lower_for_accelerators_at_full_precision(fit, x):
    shapes = (
        jax.ShapeDtypeStruct((40_000, 16), jnp.float32),
        jax.ShapeDtypeStruct((40_000,), jnp.int32),
    )
    check_lowering(lambda x, y: fit(x, y)[0].means, *shapes)
