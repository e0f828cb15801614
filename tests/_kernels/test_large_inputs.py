"""The chunked, grouped and streamed paths give what the plain ones do, in bounded memory."""

import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gdajax as gda
from tests.support import (
    KINDS,
    LDA,
    NAIVE_BAYES,
    QDA,
    central_difference,
    close,
    gaussian_log_joint,
    gaussian_posterior,
    over_kinds,
    random_data,
    textbook,
)


@pytest.mark.slow
@over_kinds(KINDS[:4])
def test_awkward_rows_on_the_device(kind):
    """Sorted labels, a drift, a dominant class, a prime row count, and an outlier as the pivot."""
    x, y = random_data(n=70_001, d=20)
    y = np.sort(np.where(np.arange(len(y)) % 100, 0, y))
    x = (x + np.outer(np.linspace(0, 5, len(x)), np.eye(20)[0])).astype(np.float32)
    x[-1, 1] = 300
    params, expected = gda.fit(jnp.asarray(x), y, **kind), textbook(x, y, **kind)
    close(params.covariances, expected[2], 2e-5, rtol=2e-5)
    close(gda.predict_proba(params, jnp.asarray(x)), gaussian_posterior(*expected, x), 5e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("n", "d", "kind"),
    [(20_011, 3, QDA), (400_009, 3, LDA), (400_009, 3, NAIVE_BAYES), (100_003, 11, LDA)],
)
def test_the_last_rows_of_an_odd_count_keep_their_places(n, d, kind):
    x, y = random_data(n=n, d=d)
    params, expected = gda.fit(x[:500], y[:500], **kind), textbook(x[:500], y[:500], **kind)
    wanted = gaussian_posterior(*expected, x)
    x[-2], wanted[-2] = np.nan, np.nan
    found = np.asarray(gda.predict_proba(params, jnp.asarray(x)))
    np.testing.assert_allclose(found, wanted, atol=5e-4)


@over_kinds([QDA, NAIVE_BAYES])
def test_a_sampled_pivot_skips_deleted_rows_and_survives_wild_ones(kind):
    """Class 2 has five live rows and class 3 none. Half of class 1 is far off and very light."""
    x, y = random_data(n=9000)
    x, weights = np.c_[x, np.full(len(x), 0.1)].astype(np.float32), np.ones(len(x))
    weights[np.flatnonzero(y == 2)[5:]], weights[np.flatnonzero(y == 1)[::2]] = 0, 1e-20
    x[weights == 0], x[weights == 1e-20, 0] = np.nan, 1e4
    params = gda.fit(x, y, weights=weights, num_classes=4, **kind)
    _, means, covariances = textbook(x[weights == 1, :4], y[weights == 1], **kind)
    assert params.kept_features.tolist() == [True] * 4 + [False] and not params.fallback.any()
    close(params.means[:3, :4], means, 1e-5)
    close(params.covariances[:3, :4, :4], covariances, 1e-5, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("n", "d", "k"), [(3000, 131, 17), (20_000, 2, 300)])
def test_many_features_or_classes(n, d, k, x64):
    x, y = random_data(n=n, d=d, k=k)
    params, expected = gda.fit(x, y), textbook(x, y)
    close(gda.log_joint(params, x[:1500]), gaussian_log_joint(*expected, x[:1500]), 1e-8, rtol=1e-9)


def test_large_symmetric_products():
    x, y = random_data(n=3000, d=131)
    for shared in False, True:
        close(gda.fit(x, y, shared=shared).covariances, textbook(x, y, shared=shared)[2], 2e-5)


@pytest.mark.slow
@over_kinds([LDA, NAIVE_BAYES])
@pytest.mark.parametrize("offset", [0, 30, 1e4])
@pytest.mark.parametrize(("n", "d"), [(70_001, 20), (400_001, 3)])
def test_the_polynomial_shortcut_stays_accurate(kind, offset, n, d):
    x, y = random_data(n=n, d=d)
    x = jnp.asarray(x + offset)
    expected = gaussian_posterior(*textbook(x, y, **kind), x)
    close(gda.predict_proba(gda.fit(x, y, **kind), x), expected, 1e-4)


@pytest.mark.slow
@over_kinds([QDA, NAIVE_BAYES])
def test_weights_and_gradients_in_chunks(kind, x64):
    x, y = random_data(n=70_001, d=20)
    rng = np.random.default_rng(0)
    counts, direction = rng.integers(0, 3, len(x)), rng.normal(size=x.shape)
    expected = gaussian_log_joint(*textbook(x.repeat(counts, 0), y.repeat(counts), **kind), x)

    @jax.jit
    @jax.value_and_grad
    def run(x):
        return gda.log_joint(gda.fit(x, y, weights=counts, **kind), x).mean()

    value, gradient = run(x)
    close(value, expected.mean(), 1e-9)
    close((gradient * direction).sum(), central_difference(lambda v: run(v)[0], x, direction), 1e-7)


@pytest.mark.slow
def test_a_long_batch_of_small_data_sets():
    rng = np.random.default_rng(0)
    xs, ys = rng.normal(size=(2, 701, 100, 10)), rng.integers(0, 3, (2, 701, 100))
    xs[1, 5, :, 9], xs[1, 700, 0, 0] = xs[1, 5, :, 0], np.nan
    run = jax.vmap(jax.vmap(lambda x, y: gda.predict_proba(gda.fit(x, y, num_classes=3), x)))
    posteriors = np.asarray(jax.jit(run)(xs, ys))
    assert np.argwhere(np.isnan(posteriors).any((2, 3))).tolist() == [[1, 700]]
    for index, width in ((0, 0), 10), ((0, 700), 10), ((1, 5), 9), ((1, 699), 10):
        x = xs[index][:, :width]
        close(posteriors[index], gaussian_posterior(*textbook(x, ys[index]), x), 5e-4)


@pytest.mark.slow
def test_a_memory_mapped_array_is_streamed(tmp_path, monkeypatch):
    # A GPU would take a file of this size whole.
    monkeypatch.setattr("gdajax._base.chunks.transfer_bytes", lambda: 2**23)
    x, y = random_data(n=1_500_007, d=8)
    np.save(tmp_path / "x.npy", x + 1e9)
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    gda.fit(mapped, y, shared=True)
    tracemalloc.start()
    params = gda.fit(mapped, y, shared=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < mapped.nbytes / 2
    assert params.counts.tolist() == np.bincount(y).tolist()
    close(
        gda.predict_proba(params, mapped), gaussian_posterior(*textbook(x, y, shared=True), x), 1e-4
    )


@pytest.mark.slow
@over_kinds([QDA, NAIVE_BAYES])
def test_millions_of_rows_on_the_device(kind):
    x, y = random_data(n=1_200_011, d=3)
    x, y = (x[np.argsort(y)] + 100).astype(np.float32), np.sort(y)
    params = gda.fit(jnp.asarray(x), jnp.asarray(y), **kind)
    _, means, covariances = textbook(x, y, **kind)
    assert params.counts.tolist() == np.bincount(y).tolist()
    close(params.means, means, 2e-5)
    close(params.covariances, covariances, 2e-5)


@pytest.mark.slow
@over_kinds(KINDS[:3])
def test_working_memory_does_not_grow_with_the_rows(kind):
    def run(x, y):
        return gda.predict(gda.estimate(gda.summarize(x, y, num_classes=50, **kind)), x)

    shapes = jax.ShapeDtypeStruct((10**8, 32), np.float32), jax.ShapeDtypeStruct((10**8,), np.int32)
    # The rows take 12.8 GB. An accelerator has longer chunks, and sorts the row numbers at once.
    most = 5e7 if jax.default_backend() == "cpu" else 3e9
    assert jax.jit(run).lower(*shapes).compile().memory_analysis().temp_size_in_bytes < most
