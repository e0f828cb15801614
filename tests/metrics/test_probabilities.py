import jax
import numpy as np
import pytest
from scipy import special
from sklearn import metrics as peer
from sklearn.calibration import calibration_curve

from gdajax import metrics
from tests.support import close

METRICS = [metrics.log_loss, metrics.brier_score, metrics.error_rate, metrics.calibration_error]
each_metric = pytest.mark.parametrize("metric", METRICS, ids=lambda metric: metric.__name__)


def scored(seed=0, n=200):
    rng = np.random.default_rng(seed)
    y = rng.integers(0, 3, n)
    log_p = special.log_softmax(rng.normal(size=(n, 3)) + np.eye(3)[y], -1)
    return log_p, y, rng.integers(0, 4, n).astype(float)


def test_matches_scikit_learn(dtype):
    log_p, y, w = scored()
    p, atol = np.exp(log_p), 20 * np.finfo(dtype).eps
    log_p = log_p.astype(dtype)
    squares = ((p - np.eye(3)[y]) ** 2).sum(1)
    assert metrics.log_loss(log_p, y, weights=w).dtype == dtype
    close(metrics.log_loss(log_p, y, weights=w), peer.log_loss(y, p, sample_weight=w), atol)
    close(metrics.brier_score(log_p, y, weights=w), np.average(squares, weights=w), atol)
    wrong = peer.zero_one_loss(y, p.argmax(1), sample_weight=w)
    close(metrics.error_rate(log_p, y, weights=w), wrong, atol)


def test_bins_match_scikit_learn_on_repeated_rows():
    log_p, y, w = scored()
    bins = jax.device_get(metrics.reliability(log_p, y, weights=w))
    right, p = (np.repeat(a, w.astype(int)) for a in (log_p.argmax(1) == y, np.exp(log_p.max(1))))
    accuracy, confidence = calibration_curve(right, p, n_bins=15, strategy="uniform")
    shares = np.histogram(p, bins.edges)[0] / len(p)
    close(bins.share, shares, 1e-6)
    close(bins.accuracy[shares > 0], accuracy, 1e-6)
    close(bins.confidence[shares > 0], confidence, 1e-6)
    assert not bins.confidence[shares == 0].any()
    expected = shares[shares > 0] @ np.abs(accuracy - confidence)
    close(metrics.calibration_error(log_p, y, weights=w), expected, 1e-6)


@each_metric
def test_deleted_rows_and_the_scale_of_weights_do_not_matter(metric):
    log_p, y, w = scored()
    expected = metric(log_p, y, weights=w)
    log_p[w == 0], y[w == 0] = np.nan, 10**12
    close(metric(log_p, y, weights=w * 1e-10), expected, 1e-6)


@each_metric
def test_a_bad_data_set_alone_is_nan_under_vmap(metric):
    log_p, y, w = (np.stack([a] * 4) for a in scored())
    w[:, 0], y[1, 0], w[2, 0], log_p[3, 0] = 1, 3, -1, np.nan
    values = np.asarray(jax.vmap(lambda *a: metric(*a[:2], weights=a[2]))(log_p, y, w))
    close(values[0], metric(log_p[0], y[0], weights=w[0]), 1e-6)
    assert np.isnan(values[1:]).all()


def test_an_impossible_class_costs_only_when_it_is_true():
    log_p = np.array([[0.0, -np.inf], [-1.0, np.log1p(-np.exp(-1))]])
    value, grad = jax.value_and_grad(metrics.log_loss)(log_p, np.array([0, 0]))
    close(value, 0.5, 1e-7)
    close(grad, [[-0.5, 0], [-0.5, 0]], 0)
    assert metrics.log_loss(log_p, [1, 0]) == np.inf


def test_bad_input_is_named():
    log_p, y, w = scored()
    for arguments, weights, message in [
        ((np.exp(log_p), y), w, "must hold log-probabilities"),
        ((log_p, np.where(np.arange(200) == 7, 2**32, y)), w + 1, "Row 7 has the label 4294967296"),
        ((log_p, y), w - 1, "not negative"),
        ((log_p, y), 0 * w, "every weight is 0"),
        ((log_p, np.eye(3)[y]), w, "y must be labels"),
        ((log_p[0], y), w, r"shape \(n, K\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            metrics.log_loss(*arguments, weights=weights)
