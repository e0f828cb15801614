"""The formulations that a GPU or a TPU gets, run here on whatever the default device is."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gdajax as gda
from gdajax._kernels import platforms, triangular
from gdajax._kernels.grouping import group_rows
from gdajax._kernels.split import product_with
from tests.support import (
    KINDS,
    NAIVE_BAYES,
    QDA,
    central_difference,
    close,
    gaussian_log_joint,
    over_kinds,
    random_data,
    textbook,
)

# With chunks this short, modest inputs take several steps of every loop.
TUNING = platforms.ACCELERATOR._replace(chunk=2**21)


@pytest.fixture(autouse=True, scope="module")
def _as_an_accelerator():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(platforms, "CPU", TUNING)
        patch.setattr(platforms, "ACCELERATOR", TUNING)
        patch.setattr(triangular, "splitting_pays", lambda: True)
        jax.clear_caches()
        yield
    jax.clear_caches()


@pytest.mark.parametrize("num_classes", [3, 256, 257])
def test_sorting_groups_every_row_once_and_in_order(num_classes):
    y = np.random.default_rng(0).choice([0, 0, 0, 2, num_classes - 1], 1001).astype(np.int32)
    grouped = jax.jit(lambda y: group_rows(TUNING, y, num_classes, 16, 5))(y)
    rows, classes, used = map(np.asarray, grouped)
    assert rows[rows >= 0].tolist() == np.argsort(y, kind="stable").tolist()
    assert (y[rows] == classes[:, None])[rows >= 0].all()
    assert used == (rows >= 0).any(1).sum() == (-(-np.bincount(y) // 16)).sum()


@pytest.mark.slow
@over_kinds(KINDS[:4])
@pytest.mark.parametrize(("d", "k"), [(40, 5), (3, 150)])
def test_weighted_fits(kind, d, k):
    x, y = random_data(n=40_009, d=d, k=k)
    x, counts = x.astype(np.float32), np.random.default_rng(0).integers(0, 3, len(x))
    _, means, covariances = textbook(x.repeat(counts, 0), y.repeat(counts), **kind)
    x[counts == 0] = np.nan
    params = gda.fit(jnp.asarray(x), y, weights=counts, **kind)
    assert params.counts.tolist() == np.bincount(y, counts).tolist()
    close(params.means, means, 1e-5)
    close(params.covariances, covariances, 1e-5, rtol=1e-5)


@pytest.mark.slow
def test_long_products_are_taken_in_blocks():
    x, y = random_data(n=9001, d=131)
    x[:, -1] = x[:, 0] - x[:, 1]
    params = gda.fit(jnp.asarray(x), y, shared=True)
    assert params.kept_features.sum() == 130 and not params.fallback.any()
    close(params.covariances, textbook(x, y, shared=True)[2], 2e-5, rtol=2e-5)
    close(gda.fit(x[:, :5], np.eye(3)[y]).covariances, textbook(x[:, :5], y)[2], 1e-5)


def test_split_products_keep_float32_digits():
    rng = np.random.default_rng(0)
    a, b = (rng.uniform(1, 2, (n, 64)) * 10.0 ** rng.integers(-9, 9, (n, 1)) for n in (200, 100))
    a, b = a.astype(np.float32), b.astype(np.float32)
    found = jax.jit(lambda a, b: product_with(b, split=True)(a))(a, b)
    close(found, a.astype(float) @ b.astype(float).T, 0, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(("n", "d", "k"), [(20_011, 33, 17), (1031, 131, 251), (5003, 7, 3)])
def test_scores_in_tiles(n, d, k):
    rng = np.random.default_rng(0)
    x, means, roots = (rng.normal(size=shape) for shape in [(n, d), (k, d), (k, d, 2 * d)])
    x, means, covariances = (np.float32(a) for a in (x, means, roots @ roots.mT / d))
    expected = gaussian_log_joint(np.full(k, 1 / k), means, covariances, x)
    x[-2], expected[-2] = np.inf, np.nan
    found = gda.log_joint(gda.from_moments(means, covariances), jnp.asarray(x))
    np.testing.assert_allclose(found, expected, rtol=5e-6)


@pytest.mark.slow
@over_kinds([QDA, NAIVE_BAYES])
def test_gradients(kind):
    x, y = random_data(n=12_007, d=32, k=16)

    def loss(x):
        return (gda.log_joint(gda.fit(x, y, **kind), x) ** 2).mean()

    def by_scipy(x):
        return (gaussian_log_joint(*textbook(x, y, **kind), x) ** 2).mean()

    gradient = np.asarray(jax.jit(jax.grad(loss))(jnp.asarray(x)), float)
    direction = gradient / np.linalg.norm(gradient) + np.random.default_rng(0).normal(size=32) / 1e3
    close((gradient * direction).sum(), central_difference(by_scipy, x, direction, 1e-3), 0, 1e-4)


@pytest.mark.slow
def test_a_mixture_of_one_component_is_the_plain_fit():
    x, y = random_data(n=40_009, d=20)
    model, _ = gda.fit_mixture(jax.random.key(0), x, y, num_components=1)
    expected = gaussian_log_joint(*textbook(x, y, unbiased=False), x[:500])
    close(gda.log_joint(model, x[:500]), expected, 5e-4)
