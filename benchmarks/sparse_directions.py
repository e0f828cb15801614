"""The lasso and the choice of columns, beside scikit-learn."""

import warnings

import jax
import numpy as np
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.feature_selection import SequentialFeatureSelector, f_classif
from sklearn.linear_model import LassoCV, MultiTaskLassoCV
from sklearn.preprocessing import scale

from benchmarks.harness import Table, in_new_process, measure, ms, ratio, require_close
from experiments.sparse_directions import sparse_data, sparse_truth
from gdajax import select, simulate

PATH = {"alphas": 30, "cv": 5}
STEPS = 3


def lasso(x, y):
    def peer():
        if y.max() == 1:
            return LassoCV(**PATH).fit(scale(x), y)
        return MultiTaskLassoCV(**PATH).fit(scale(x), np.eye(y.max() + 1)[y])

    ours, theirs = measure(select.tune_lasso, x, y), measure(peer, runs=3)
    # Each class's first column is its strongest, and both must have found it.
    strongest = 3 * np.arange(y.max())
    require_close(np.asarray(ours.result[1].selected)[strongest], True, 0, "tune_lasso")
    require_close(np.atleast_2d(theirs.result.coef_).any(0)[strongest], True, 0, "its peer")
    return ours, theirs


def f_scores(x, y):
    ours = measure(lambda: select.rank_features(x, y, decorrelate=False))
    theirs = measure(f_classif, x, y)
    require_close(np.log1p(ours.result.f), np.log1p(theirs.result[0]), 1e-3, "F")
    return ours, theirs


def forward(x, y):
    peer = SequentialFeatureSelector(LinearDiscriminantAnalysis(), n_features_to_select=STEPS)
    ours = measure(lambda: select.stepwise(x, y, max_features=STEPS))
    theirs = measure(lambda: peer.fit(x, y), runs=1)
    require_close(theirs.result.support_[int(ours.result.features[0])], True, 0, "first column")
    return ours, theirs


JOBS = [
    ("`tune_lasso`", lasso, 100, 400, 2),
    ("`tune_lasso`", lasso, 200, 10_000, 2),
    ("`tune_lasso`", lasso, 200, 2_000, 4),
    ("`tune_lasso`", lasso, 20_000, 100, 2),
    ("`rank_features` by F", f_scores, 100, 20_000, 2),
    ("`rank_features` by F", f_scores, 100_000, 100, 4),
    ("`stepwise`", forward, 1_000, 50, 2),
]


def timed_row(name, job, *shape):
    with warnings.catch_warnings(action="ignore"):
        ours, theirs = job(*sparse_data(0, *shape))
    warm = ms(ours.seconds), ms(theirs.seconds), ratio(theirs.seconds, ours.seconds)
    cold = f"{ours.first:.2f}", f"{theirs.first:.2f}"
    return [name, "{:,} × {:,}, K={}".format(*shape), *warm, *cold]


def speed():
    return Table(
        "Sparse directions and the choice of columns",
        "Float64 NumPy rows with correlations of 0.5 between neighbouring columns; gdajax works in "
        "float32. The peer of `tune_lasso` is `LassoCV`, or `MultiTaskLassoCV` on the class "
        "indicators, with 5 folds and 30 penalties on both sides; each must find every class's "
        "strongest column. That of `rank_features` is `f_classif`, with the same F. That of "
        f"`stepwise` is `SequentialFeatureSelector` around LDA, for {STEPS} columns; it refits and "
        "cross-validates, so it does more than a test of Λ. Each row has a new process, and the "
        "first call includes compilation.",
        ["call", "data", "gdajax, ms", "peer, ms", "gain", "first call, s", "peer's first, s"],
        [in_new_process(timed_row, *job) for job in JOBS],
    )


def accuracy():
    methods = {"`tune_lasso`": select.tune_lasso, "`tune_centroids`": select.tune_centroids}
    options = {"sizes": 100, "replications": 200, "progress": False}
    study = simulate.study(jax.random.key(0), sparse_truth(), methods, **options)
    errors, losses = study.values["error"][:, 0], study.values["log_loss"][:, 0]
    return Table(
        "The error of sparse rules",
        "Means over 200 training sets of 100 rows and 400 columns, with Σ_ij = 0.5^|i−j| and "
        "Σ⁻¹(μ₁ − μ₀) = 0.582·(3, 2.5, −2.8, 0, ...). The Bayes error is 0.100.",
        ["method", "error", "its standard error", "log-loss"],
        [
            [name, f"{error.mean():.3f}", f"{error.std() / len(error) ** 0.5:.3f}", f"{loss:.3f}"]
            for name, error, loss in zip(methods, errors, losses.mean(1), strict=True)
        ],
    )


def run():
    return [speed(), accuracy()]


if __name__ == "__main__":
    for table in run():
        print(table.markdown())
