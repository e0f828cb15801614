"""The figures of docs/embeddings.md: `python -m experiments.embeddings [heads] [decoding]`."""

import sys
import warnings
from functools import partial

import jax
import numpy as np
from sklearn.linear_model import LogisticRegressionCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import gdajax as gda
from experiments.data import load_reference
from gdajax import calibration, metrics, select, simulate

SIZES, DRAWS = (1, 5, 10, 30, 100), 3
CENTROIDS = {"covariance": "spherical", "shared": True}
RAW_OAS = {"shared": True, "regularizer": gda.OAS(standardize=False)}


def _plain(x, y, **options):
    return partial(gda.log_posterior, gda.fit(x, y, **options))


def _calibrated(x, y, **options):
    left_out = select.loo_log_posterior(x, y, **options)
    return partial(gda.log_posterior, calibration.calibrate(gda.fit(x, y, **options), left_out, y))


def _best(x, y):
    return partial(gda.log_posterior, select.best(x, y)[0])


def _logistic(x, y):
    tuned = LogisticRegressionCV(cv=5, scoring="neg_log_loss", max_iter=1000)
    return make_pipeline(StandardScaler(), tuned).fit(x, y).predict_log_proba


PLAIN = {
    "nearest centroid": partial(_plain, **CENTROIDS),
    "`LowRank(16)`": partial(_plain, covariance=gda.LowRank(16)),
    "LDA, `OAS()`": partial(_plain, shared=True, regularizer=gda.OAS()),
    "LDA, `OAS(standardize=False)`": partial(_plain, **RAW_OAS),
}
HEADS = PLAIN | {
    "the same, calibrated": partial(_calibrated, **RAW_OAS),
    "nearest centroid, calibrated": partial(_calibrated, **CENTROIDS),
    "`select.best`": _best,
    "tuned logistic regression": _logistic,
}
"""Each fits rows, and gives a function to log-posteriors. All but `PLAIN` must hold rows out."""


def head_scores(data, head, size, seed):
    """The test error and log-loss, given `size` random training rows of each class."""
    x, y, rng = data["x_train"], data["y_train"], np.random.default_rng(seed)
    rows = np.concatenate([rng.permutation(np.flatnonzero(y == k))[:size] for k in np.unique(y)])
    with warnings.catch_warnings(action="ignore"):
        log_p = HEADS[head](x[rows], y[rows])(data["x_test"])
    return [float(one(log_p, data["y_test"])) for one in (metrics.error_rate, metrics.log_loss)]


def print_heads():
    data = load_reference("more/intents")
    whole = np.bincount(data["y_train"]).max()

    def cell(head, size):
        if size == 1 and head not in PLAIN:
            return "–"
        seeds = range(DRAWS if size < whole else 1)
        error, loss = np.mean([head_scores(data, head, size, seed) for seed in seeds], 0)
        return f"{error:.1%} ({loss:{',.0f' if loss > 100 else '.2f'}})"

    print("| rows a class |", " | ".join(map(str, SIZES)), "|")
    print("| --- " * (len(SIZES) + 1) + "|")
    for head in HEADS:
        print(f"| {head} |", " | ".join(cell(head, size) for size in SIZES), "|", flush=True)


def _lda(x, y, weights):
    options = {"shared": True, "regularizer": gda.OAS(), "class_prior": np.ones(2), "strict": True}
    return gda.fit(x, y, num_classes=2, weights=weights, **options)


def _auc(x, y, **folds):
    log_p = select.kfold_log_posterior(jax.random.key(0), _lda, x, y, num_classes=2, **folds)
    return metrics.auc(log_p, y)


def flattery(studies=200):
    """The AUC in each study without an effect, by folds that ignore the runs and that keep them.

    Each of 6 runs has an offset of its own in 8 channels, and 15 trials of one class to 5.
    """
    rng, runs = np.random.default_rng(0), np.arange(120) // 20
    y = ((np.arange(120) % 20 < 5) ^ (runs % 2 == 1)).astype(int)
    x = rng.normal(size=(studies, 120, 8)) + rng.normal(size=(studies, 6, 8))[:, runs]
    ways = {"ungrouped": {"num_folds": 6}, "by run": {"folds": runs}}
    return {
        name: np.asarray(simulate.batched(partial(_auc, y=y, **folds))(x))
        for name, folds in ways.items()
    }


def print_decoding():
    for name, values in flattery().items():
        error = values.std(ddof=1) / len(values) ** 0.5
        print(f"AUC, {name}: {values.mean():.3f} ± {error:.3f}")


if __name__ == "__main__":
    parts = {"heads": print_heads, "decoding": print_decoding}
    for part in sys.argv[1:] or parts:
        parts[part]()
