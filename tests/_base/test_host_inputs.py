"""Arrays that the user goes on to change, values beyond float32's range, and labelled data."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import gdajax as gda
from experiments.data import base_data
from gdajax import bayes, calibration, metrics, streaming
from gdajax.em.fitting import component_places
from tests.support import LDA, QDA, close, gaussian_posterior, over_kinds, textbook, tolerance

X, Y = base_data()
COLUMNS = ["a", "b", "c"]
FRAME = pd.DataFrame(X, columns=COLUMNS)
SHUFFLE = [2, 0, 1]


def in_buffer(values, offset=0):
    """A copy that starts this far past a multiple of 64 bytes. At 0, a CPU shares it with JAX."""
    values = np.asarray(values)
    memory = np.empty(values.nbytes + 128, np.uint8)
    start = -memory.ctypes.data % 64 + offset
    buffer = memory[start : start + values.nbytes].view(values.dtype).reshape(values.shape)
    buffer[...] = values
    return buffer


@jax.jit
def keep_busy(matrix):
    return matrix @ matrix @ matrix


def check_refilling(call, *arrays, offset=0):
    """The result is the same if the arrays are wiped while the device has a backlog."""
    expected = jax.block_until_ready(call(*arrays))
    buffers = [in_buffer(array, offset) for array in arrays]
    keep_busy(jnp.ones((600, 600), np.float32))
    result = call(*buffers)
    for buffer in buffers:
        buffer[...] = 0
    for actual, wanted in zip(jax.tree.leaves(result), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(actual, wanted)


@pytest.mark.slow
def test_no_call_reads_a_buffer_after_it_returns(dtype):
    x, y, key = X.astype(dtype), Y.astype(np.int32), jax.random.key(0)
    weights, prior = np.linspace(1, 2, len(y), dtype=dtype), np.array([3, 2, 1], dtype)
    params, stats = gda.fit(x, y), gda.summarize(x, y)
    log_p, holed = np.asarray(gda.log_posterior(params, x)), np.where(x > 3, np.nan, x)
    check_refilling(lambda x, p: gda.log_posterior(params, x, class_prior=p), x, prior)
    check_refilling(lambda x, seen: gda.log_posterior(params, x, observed=seen), x, x < 3)
    check_refilling(
        lambda x, loss: gda.conditional_risk(params, x, loss), x, 1 - np.eye(3, 3, 0, dtype)
    )
    check_refilling(lambda x, y, w: streaming.update(stats, x, y, weights=w), x, y, weights)
    check_refilling(lambda share: streaming.forget(stats, share), np.array(0.5, dtype))
    check_refilling(calibration.shift_class_prior, log_p, prior, prior[::-1])
    check_refilling(lambda p: gda.sample(key, params, 9, class_prior=p), prior)
    check_refilling(lambda x: gda.impute(params, x), holed)
    check_refilling(lambda df: gda.log_posterior(gda.Student(params, df), x), prior)


def test_no_mapped_call_reads_a_buffer_after_it_returns():
    x, y = X.astype(np.float32), Y.astype(np.int32)
    weights, log_p = jnp.ones((2, len(y))), np.asarray(gda.log_posterior(gda.fit(x, y), x))
    check_refilling(lambda x, y: jax.vmap(lambda w: gda.summarize(x, y, weights=w))(weights), x, y)
    check_refilling(
        lambda log_p: jax.vmap(lambda w: metrics.log_loss(log_p, y, weights=w))(weights), log_p
    )


@pytest.mark.parametrize("offset", [0, 16])
def test_large_buffers_can_be_refilled(offset, monkeypatch):
    x, y = base_data(rows=10_000)
    x, params = x.astype(np.float32), gda.fit(X, Y)
    priors, weights = jnp.ones((2, 3)), jnp.ones((2, len(y)))

    def by_prior(x):
        return jax.vmap(lambda p: gda.predict(params, x, class_prior=p))(priors)

    def by_weight(x):
        return jax.vmap(lambda w: gda.summarize(x, y, covariance="diagonal", weights=w))(weights)

    for call in by_prior, by_weight, lambda x: gda.predict(params, x):
        check_refilling(call, x, offset=offset)
    monkeypatch.setattr("gdajax._base.chunks.transfer_bytes", lambda: X.size * 400)
    check_refilling(lambda x: gda.predict(params, x), x, offset=offset)


@over_kinds([QDA, LDA])
@pytest.mark.parametrize("faint", [1e-25, 1e-50, 1e-300])
def test_a_class_of_faint_weights_is_fitted(kind, faint, dtype):
    weights, prior = np.where(Y == 1, faint, 1), np.ones(3) / 3
    _, means, covariances = textbook(X, Y)
    if kind["shared"]:
        covariances = [covariances[::2].mean(0)] * 3
    expected = gaussian_posterior(prior, means, covariances, X)
    for params in (
        gda.fit(X, Y, weights=weights, class_prior=prior, **kind),
        gda.fit(X, np.eye(3)[Y] * weights[:, None], class_prior=prior, **kind),
    ):
        close(gda.predict_proba(params, X), expected, tolerance(dtype))


@pytest.mark.parametrize("size", [1e-50, 1e50])
def test_only_the_ratios_of_priors_and_of_a_metrics_weights_matter(size):
    params, prior = gda.fit(X, Y), np.array([3.0, 2.0, 1.0])
    log_p = np.asarray(gda.log_posterior(params, X, class_prior=prior * size))
    close(np.exp(log_p), gaussian_posterior(prior / 6, *textbook(X, Y)[1:], X), 5e-4)
    expected = -np.average(log_p[np.arange(len(Y)), Y], weights=Y + 1)
    close(metrics.log_loss(log_p, Y, weights=(Y + 1) * size), expected, 1e-6)


@pytest.mark.parametrize("size", [1e-50, 1e50])
def test_values_that_float32_cannot_hold_are_refused(size):
    params = gda.fit(X, Y)
    for call in (
        lambda: gda.fit(X, Y, weights=np.full(len(Y), size)),
        lambda: gda.summarize(X, np.eye(3)[Y] * size),
        lambda: gda.predict(params, X, class_prior=[1, 1, size]),
        lambda: gda.decide(params, X, size * (1 - np.eye(3))),
        lambda: gda.from_moments([[0.0]], [[[size]]]),
        lambda: bayes.fit(X, Y, prior=bayes.Prior(mean_strength=size)),
        lambda: calibration.apply_temperature(np.log([0.9, 0.1]), size),
    ):
        with pytest.raises(ValueError, match="beyond the range of float32"):
            call()


def test_a_faint_retention_keeps_the_classes():
    stats = gda.summarize(X, Y)
    close(streaming.forget(stats, 1e-50).means, textbook(X, Y)[1], 1e-5)


def test_from_moments_matches_labels():
    _, means, covariances = textbook(X, Y)
    groups, turned = FRAME.groupby(Y), FRAME[["c", "a", "b"]].groupby(Y)
    frames = [part.cov().iloc[::-1] for _, part in turned]
    params = gda.from_moments(groups.mean().iloc[SHUFFLE], frames)
    close(params.means, means, 1e-5)
    close(params.covariances, covariances, 1e-5)
    close(
        gda.from_moments(groups.mean(), frames[1], shared=True).covariances[0], covariances[1], 1e-5
    )

    names = dict(enumerate(["x", "y", "z"]))
    params = gda.from_moments(
        groups.mean().rename(names),
        turned.var().rename(names).iloc[SHUFFLE],
        class_prior=pd.Series({"z": 5, "x": 2, "y": 3}),
        covariance="diagonal",
    )
    close(params.variances, np.diagonal(covariances, 0, 1, 2), 1e-5)
    close(params.class_prior, [0.2, 0.3, 0.5], 1e-6)
    with pytest.raises(ValueError, match="covariances has the labels"):
        gda.from_moments(groups.mean(), frames[0].rename(columns={"a": "e"}), shared=True)


def test_a_priors_fields_match_labels():
    _, means, covariances = textbook(X, Y)
    numbers = np.array([1.0, 20.0, 300.0])
    fields = dict.fromkeys(["concentration", "strength", "mean_strength", "df"], numbers + 5)
    plain = bayes.Prior(mean=means, scale=covariances, **fields)
    labelled = bayes.Prior(
        mean=pd.DataFrame(means, columns=COLUMNS).iloc[SHUFFLE, ::-1],
        scale=[pd.DataFrame(c, COLUMNS, COLUMNS).iloc[SHUFFLE, ::-1] for c in covariances],
        **{name: pd.Series(value).iloc[SHUFFLE] for name, value in fields.items()},
    )
    actual, expected = (bayes.fit(FRAME, Y, prior=prior) for prior in (labelled, plain))
    jax.tree.map(np.testing.assert_array_equal, actual, expected)
    with pytest.raises(ValueError, match="concentration has the labels"):
        bayes.fit(FRAME, Y, prior=bayes.Prior(concentration=pd.Series(numbers, ["x", "y", "z"])))


def test_a_list_of_series_is_read_by_label():
    rows = [row.iloc[np.roll(SHUFFLE, i)] for i, row in FRAME.iterrows()]
    expected = gaussian_posterior(*textbook(X, Y), X)
    close(gda.predict_proba(gda.fit(FRAME, Y), rows), expected, 5e-4)
    close(gda.predict_proba(gda.fit(rows, Y), FRAME), expected, 5e-4)


def test_columns_that_are_class_numbers_are_read_by_label():
    params, loss = gda.fit(X, Y), np.arange(9.0).reshape(3, 3) ** 2
    expected = gaussian_posterior(*textbook(X, Y), X)
    risks = gda.conditional_risk(params, X, pd.DataFrame(loss).iloc[SHUFFLE, ::-1])
    close(risks, expected @ loss.T, 1e-3)
    with pytest.raises(ValueError, match="loss has the labels"):
        gda.decide(params, X, pd.DataFrame(loss, columns=["x", "y", "z"]))
    close(gda.fit(X, pd.DataFrame(np.eye(3)[Y])[SHUFFLE]).means, params.means, 1e-5)
    error = metrics.error_rate(pd.DataFrame(np.log(expected))[SHUFFLE], Y)
    close(error, np.mean(expected.argmax(1) != Y), 1e-6)


def test_a_transform_matches_labels():
    params, means = gda.fit(FRAME, Y), textbook(X, Y)[1]
    matrix = pd.DataFrame([[1.0, 2, 3], [0, 1, -1]], ["u", "v"], COLUMNS)
    moved = gda.transform(params, matrix.iloc[:, ::-1], pd.Series({"v": 20, "u": 10}))
    close(moved.means, means @ matrix.to_numpy().T + [10, 20], 1e-4)
    scales = pd.Series([1.0, 2, 3], COLUMNS)
    moved = gda.transform(params, scales.iloc[SHUFFLE], scales.iloc[::-1])
    close(moved.means, (means + 1) * [1, 2, 3], 1e-4)


def test_options_of_iterative_fits_match_class_numbers():
    df = pd.Series([3.0, 5.0, 9.0]).iloc[SHUFFLE]
    close(gda.fit_student(X, Y, df=df)[0].df, [3, 5, 9], 1e-5)
    assert component_places(pd.Series([1, 2, 3]).iloc[SHUFFLE], 3).sum(1).tolist() == [1, 2, 3]
    parts = gda.from_moments(np.arange(4.0)[:, None], [[1.0]], shared=True)
    mixing = pd.DataFrame([[0.1, 0.9], [0.7, 0.3]])
    close(gda.Mixture.of(parts, 1e-50 * mixing.iloc[::-1, ::-1]).mixing, mixing, 1e-6)
