import io

import jax
import numpy as np
import pandas as pd
import pytest

import gdajax as gda
from gdajax import streaming
from tests.support import (
    KINDS,
    LDA,
    NAIVE_BAYES,
    QDA,
    SPHERICAL_QDA,
    close,
    over_kinds,
    random_data,
)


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


@pytest.mark.slow
@over_kinds([*KINDS, {"covariance": gda.LowRank(1), "shared": True}])
def test_removing_rows_equals_never_adding_them(kind):
    x, y = random_data()
    x[:, 0], x[:, 3] = x[:, 0] + 1.7e9, 0.1
    w = np.random.default_rng(0).uniform(0.2, 2, 90)
    whole = gda.summarize(x, y, weights=w, **kind)
    # Class 0 loses some rows, class 1 all but one, and class 2 all.
    out = np.where(y == 0, np.arange(90) % 3 == 0, np.arange(90) != np.argmax(y == 1))
    rest = streaming.remove(whole, x[out], y[out], weights=w[out])
    expected = gda.summarize(x, y, weights=w * ~out, num_classes=3, **kind)
    close(rest.counts, expected.counts, 1e-5)
    close(rest.mean_weight, expected.mean_weight, 1e-4)
    # The last row of class 1 has a hundredth of its weight, so it loses two digits.
    close(rest.offsets[:2] + rest.origin.minus(expected.origin), expected.offsets[:2], 1e-4)
    close(rest.covariance.entries, expected.covariance.entries, 2e-5)
    assert (np.asarray(rest.covariance.entries == 0) == (expected.covariance.entries == 0)).all()
    assert not (rest.count_parts[:, 2].any() or rest.offsets[2].any() or rest.mean_weight[2])
    assert not streaming.subtract(whole, whole).covariance.entries.any()


@pytest.mark.slow
@over_kinds([QDA, LDA])
def test_a_window_slides_in_a_scan(kind, dtype):
    x, y = random_data(n=600)
    x = np.c_[x, x[:, 0] + x[:, 1]].astype(dtype)  # A singular matrix is no fault.

    def step(stats, batches):
        return streaming.remove(streaming.update(stats, *batches[0]), *batches[1]), None

    xs, ys = x.reshape(60, 10, 5), y.reshape(60, 10)
    start = gda.summarize(x[:60], y[:60], **kind)
    stats, _ = jax.lax.scan(step, start, ((xs[6:], ys[6:]), (xs[:-6], ys[:-6])))
    assert_same(stats, gda.summarize(x[-60:], y[-60:], **kind), 200 * np.finfo(dtype).eps)


def variance_error(stats, x, y):
    """The largest relative error of a variance, against float64 NumPy."""
    x, y = x.reshape(-1, x.shape[-1]).astype(float), y.ravel()
    expected = np.array([x[y == k].var(0) for k in range(len(stats.offsets))])
    return np.abs(stats.covariance.variances() / expected - 1).max()


@jax.jit
def every_step(stats, entering, leaving):
    """The statistics after each step, in which a batch enters, if there are any, and one leaves."""

    def step(stats, batches):
        stats = stats if entering is None else streaming.update(stats, *batches[0])
        return (streaming.remove(stats, *batches[1]),) * 2

    return jax.lax.scan(step, stats, (entering, leaving))[1]


def last_accepted(steps):
    at = int(np.isfinite(np.asarray(steps.offsets)[:, 0, 0]).sum()) - 1
    return at, jax.tree.map(lambda leaf: np.asarray(leaf)[at], steps)


@pytest.mark.slow
def test_a_slow_drain_is_refused_before_it_is_wrong():
    x = np.random.default_rng(0).standard_normal((1_000_020, 2), np.float32)
    y = np.zeros(len(x), np.int32)
    xs, ys = x[20:].reshape(1000, 1000, 2), y[20:].reshape(1000, 1000)
    at, stats = last_accepted(every_step(gda.summarize(x, y, **NAIVE_BAYES), None, (xs, ys)))
    assert 980 < at < 999
    rest = np.r_[x[:20], x[20 + 1000 * (at + 1) :]]
    assert variance_error(stats, rest, y[: len(rest)]) < 1e-3
    with pytest.raises(ValueError, match="earlier removals have left too much rounding"):
        streaming.remove(stats, xs[at + 1], ys[at + 1])


@pytest.mark.slow
def test_a_long_window_is_refused_only_if_its_rounding_builds_up():
    rng, steps, held = np.random.default_rng(0), 20_000, 10

    def slide(x, y):
        start = gda.summarize(x[:held].reshape(-1, 2), y[:held].ravel())
        at, stats = last_accepted(every_step(start, (x[held:], y[held:]), (x[:-held], y[:-held])))
        return at + 1, variance_error(stats, x[at + 1 :][:held], y[at + 1 :][:held])

    x = rng.standard_normal((steps + held, 12, 2), np.float32)
    # With equal counts at every step, the shares round the same way each time.
    for y in rng.integers(0, 2, x.shape[:2]), np.tile([0, 1], (len(x), 6)):
        done, error = slide(x + np.float32(2 * y[..., None]), y)
        assert done == steps and error < 1e-4
    done, error = slide(x + np.arange(len(x), dtype=np.float32)[:, None, None], y)
    assert done < steps and error < 1e-3


def test_the_rounding_of_removals_stays_with_its_rows():
    x, y = random_data()
    whole, file = gda.summarize(x, y), io.BytesIO()
    stats = streaming.remove(whole, x[:30], y[:30])
    rounding = np.asarray(stats.rounding)
    assert rounding[:2].all() and not whole.rounding.any()
    gda.save(file, stats)
    close(gda.load(io.BytesIO(file.getvalue())).rounding, rounding, 0)
    close(streaming.grow(stats, 4, positions=[1, 2, 3]).rounding[:, 1:], rounding, 0)
    close(streaming.remove_class(stats, 1).rounding, rounding * [[1], [0], [1]], 0)
    merged = streaming.update(stats, x, y, retention=0.5)
    shares = np.asarray(0.5 * stats.counts / merged.counts)[:, None]
    close(merged.rounding[:2], shares * rounding[:2], 0, rtol=1e-5)
    assert not streaming.update(stats, x, y, retention=0.0).rounding.any()


@pytest.mark.slow
@over_kinds([QDA, LDA, NAIVE_BAYES])
def test_a_removal_is_accurate_or_refused(kind):
    x, y = random_data()
    expected, refused = gda.summarize(x[1:], y[1:], **kind), []
    for wild in 10.0 ** np.arange(9):
        x[0, 2] = wild
        whole = gda.summarize(x, y, **kind)
        try:
            assert_same(streaming.remove(whole, x[:1], y[:1]), expected, 3e-4)
        except ValueError as error:
            assert "cancels too many digits in column 2" in str(error)
            refused.append(wild)
    assert refused == list(10.0 ** np.arange(3, 9))
    assert np.isnan(jax.jit(streaming.remove)(whole, x[:1], y[:1]).counts).all()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::gdajax.FallbackWarning")
def test_a_class_that_is_left_short_of_rows_gives_the_same_model():
    x, y = random_data(n=36, d=20)
    rest = streaming.remove(gda.summarize(x, y), x[15:], y[15:])
    models = gda.estimate(rest), gda.estimate(gda.summarize(x[:15], y[:15]))
    close(*(gda.predict_proba(model, x) for model in models), 5e-4)


def test_removals_that_cannot_be_right_are_named():
    x, y = random_data()
    x[:, 1] = x[:, 0] + 0.01 * x[:, 1]
    stats, own = gda.summarize(x, y), x[y == 1]
    for rows, message in [
        (np.r_[own, own[:1]], "Class 1 has less weight"),
        (own + 1, "would empty class 1 are not the ones"),
        (own[:1] + [0, 0, 0, 30], "negative variance in column 3 of class 1"),
        (own[:1] + [0, 0.5, 0, 0], "class 1 with a variance that is negative"),
    ]:
        with pytest.raises(ValueError, match=message):
            streaming.remove(stats, rows, np.ones(len(rows), int))
    # Each column keeps enough digits here, but the small difference of the first two does not.
    x[0, :2] += 60
    with pytest.raises(ValueError, match="lost in rounding"):
        streaming.remove(gda.summarize(x, y), x[:1], y[:1])
    x, y = random_data(n=30_000)
    with pytest.raises(ValueError, match="Too little of class 0 would remain"):
        streaming.remove(gda.summarize(x, y, **LDA), x[12:], y[12:])
    with pytest.raises(ValueError, match="Cannot match"):
        streaming.subtract(stats, streaming.empty(2, 4))


@over_kinds([QDA, SPHERICAL_QDA])
def test_a_removed_class_is_as_if_it_had_no_rows(kind):
    x, y = random_data()
    whole = gda.summarize(x, y, **kind)
    rest = streaming.remove_class(whole, 1)
    assert_same(rest, gda.summarize(x, y, weights=y != 1, **kind))
    assert_same(streaming.update(rest, x, y, weights=y == 1), whole)
    counts = jax.vmap(streaming.remove_class, (None, 0))(whole, np.array([1, 3])).counts
    assert (counts[0] == rest.counts).all() and np.isnan(counts[1]).all()
    with pytest.raises(ValueError, match=r"class number in 0\.\.2"):
        streaming.remove_class(whole, 3)
    with pytest.raises(ValueError, match="shared statistics"):
        streaming.remove_class(streaming.empty(3, 4, shared=True), 1)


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
