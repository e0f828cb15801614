"""AUC, balanced accuracy and the confusion matrix, against scikit-learn."""

import jax
import numpy as np
import pytest
from scipy import special
from sklearn import metrics as peer

from gdajax import metrics
from gdajax.metrics import auc, balanced_accuracy, confusion_matrix
from tests.support import close


def scored(k, n=200):
    """Probabilities with many ties and some zeros."""
    rng = np.random.default_rng(k)
    y = rng.choice(k, n, p=np.arange(1, k + 1) / sum(range(k + 1)))
    votes = np.array([rng.multinomial(10, (1 + np.eye(k)[label]) / (k + 1)) for label in y])
    with np.errstate(divide="ignore"):
        return np.log(votes / 10), votes / 10, y, rng.integers(0, 4, n) * rng.random(n)


@pytest.mark.slow
@pytest.mark.parametrize("k", [2, 4])
def test_they_match_scikit_learn(k, dtype):
    log_p, p, y, w = scored(k)
    log_p, atol, found = log_p.astype(dtype), 8 * np.finfo(dtype).eps, p.argmax(1)
    area = peer.roc_auc_score(y, p[:, 1] if k == 2 else p, sample_weight=w, multi_class="ovr")
    recall = peer.balanced_accuracy_score(y, found, sample_weight=w)
    table = peer.confusion_matrix(y, found, sample_weight=w)
    log_p[w == 0] = np.nan
    for scale in 1, 1e-25:
        close(auc(log_p, y, weights=scale * w), area, atol)
        close(balanced_accuracy(log_p, y, weights=scale * w), recall, atol)
        close(confusion_matrix(log_p, y, weights=scale * w), scale * table, 0, rtol=atol)
    for metric in auc, balanced_accuracy, confusion_matrix:
        assert np.isnan(metric(log_p, y, weights=w + 1)).all()


@pytest.mark.parametrize("k", [2, 4])
def test_saturated_rows_keep_their_order(k):
    rng = np.random.default_rng(0)
    y = rng.integers(0, k, 200)
    logits = 300 * (rng.normal(size=(200, k)) + np.eye(k)[y])
    odds = [logits[:, c] - special.logsumexp(np.delete(logits, c, 1), 1) for c in range(k)]
    expected = np.mean([peer.roc_auc_score(y == c, odds[c]) for c in range(k)])
    log_p = np.float32(special.log_softmax(logits, 1))
    close(auc(log_p, y), expected, 1e-6)
    assert auc(log_p, log_p.argmax(1)) == 1


def test_classes_without_rows_are_left_out():
    log_p, p, y, _ = scored(4)
    kept = y != 2
    areas = [peer.roc_auc_score(y[kept] == c, p[kept, c]) for c in (0, 1, 3)]
    close(auc(log_p, y, weights=kept), np.mean(areas), 1e-6)
    recall = peer.recall_score(y[kept], p[kept].argmax(1), labels=[0, 1, 3], average="macro")
    close(balanced_accuracy(log_p, y, weights=kept), recall, 1e-6)
    with pytest.raises(ValueError, match="at least two classes"):
        auc(log_p, y, weights=y == 1)
    assert np.isnan(jax.jit(auc)(log_p, 0 * y))


def test_counts_do_not_stall_or_drift():
    log_p, y = np.log(np.full((100_000, 2), [0.6, 0.4], np.float32)), np.arange(100_000) % 2
    weights = np.where(y, np.float32(0.1), 1)
    weights[0] = 2**24 + 1 - 50_000 + 2**10  # A running sum would lose the last 1,024 rows.
    table = confusion_matrix(log_p, y, weights=weights)
    assert table[0, 0] == 2**24 + 2**10
    weights[0] = 1
    close(confusion_matrix(log_p, y, weights=weights)[:, 0], [50_000, 5000], 0, rtol=2e-7)


def test_the_metrics_to_maximise_are_marked():
    marked = [n for n in metrics.__all__ if getattr(getattr(metrics, n), "greater_is_better", 0)]
    assert marked == ["auc", "balanced_accuracy"]
