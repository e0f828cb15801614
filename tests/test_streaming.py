import jax
import numpy as np
import pandas as pd
import pytest

import gdajax as gda
from gdajax import streaming
from tests.support import LDA, QDA, SPHERICAL_QDA, close, over_kinds, random_data


def assert_same(actual, expected, atol=2e-5):
    close(actual.counts, expected.counts, 0, rtol=1e-5)
    close(actual.mean_weight, expected.mean_weight, 0, rtol=1e-5)
    close(actual.means[actual.counts > 0], expected.means[actual.counts > 0], atol)
    close(actual.covariance.entries, expected.covariance.entries, atol)


@over_kinds([QDA, LDA, SPHERICAL_QDA])
def test_forgetting_in_a_scan_is_a_fit_with_geometric_weights(kind):
    x, y = random_data()

    def step(stats, batch):
        return streaming.update(stats, *batch, retention=0.8), None

    batches = x.reshape(18, 5, 4), y.reshape(18, 5)
    stats, _ = jax.lax.scan(step, streaming.empty(3, 4, **kind), batches)
    weights = np.repeat(0.8 ** np.arange(17, -1, -1), 5)
    assert_same(stats, gda.summarize(x, y, weights=weights, **kind))


def test_an_unseen_class_outlasts_any_amount_of_forgetting():
    x, y = random_data()
    first = gda.summarize(x, y)
    stats = jax.lax.fori_loop(0, 300, lambda _, stats: streaming.forget(stats, 0.5), first)
    stats = streaming.update(stats, x, y, weights=1.0 * (y != 2))
    assert 0 < stats.counts[2] < 1e-18
    found, expected = (
        gda.predict_proba(gda.estimate(own, class_prior=np.ones(3)), x) for own in (stats, first)
    )
    close(found, expected, 1e-4)


def test_retention_zero_starts_again_wherever_the_rows_have_moved():
    x, y = random_data()
    stats = streaming.update(gda.summarize(x + 1e9, y), x, y, retention=0.0)
    assert_same(stats, gda.summarize(x, y))


@over_kinds([QDA, LDA])
def test_grown_statistics_take_new_classes(kind):
    x, y = random_data()
    early = gda.summarize(x, y // 2, weights=1.0 * (y != 1), **kind)
    stats = streaming.update(
        streaming.grow(early, 3, positions=[0, 2]),
        x,
        y,
        weights=1.0 * (y == 1),
    )
    assert_same(stats, gda.summarize(x, y, **kind))


def test_timestamps_keep_their_digits_and_columns_are_matched_by_name():
    x, y = random_data()
    frame = pd.DataFrame(x + [1.7e9, 0, 0, 0], columns=list("abcd"))
    stats = streaming.update(streaming.empty(3, 4), frame, y)
    stats = streaming.update(stats, frame[list("dcba")], y)
    assert stats.origin.names == tuple("abcd")
    close(stats.covariance.entries, gda.summarize(x, y).covariance.entries, 2e-5)


def test_bad_input():
    x, y = random_data()
    stats = streaming.empty(3, 4)
    with pytest.raises(ValueError, match="between 0 and 1"):
        streaming.update(stats, x, y, retention=1.5)
    with pytest.raises(ValueError, match=r"shape \(n, 4\)"):
        streaming.update(stats, x[:, :3], y)
    with pytest.raises(ValueError, match="not in 0..2"):
        streaming.update(stats, x, y + 1)
    with pytest.raises(ValueError, match="at least 3"):
        streaming.grow(stats, 2)
    with pytest.raises(ValueError, match="distinct"):
        streaming.grow(stats, 4, positions=[0, 1, 1])
    counts = jax.vmap(streaming.forget, (None, 0))(stats, np.array([0.5, 2.0])).counts
    assert not counts[0].any() and np.isnan(counts[1]).all()
