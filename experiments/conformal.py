"""Prediction sets and outlier alarms on sentence embeddings, and on digits with unseen classes."""

import jax
import numpy as np
from sklearn.datasets import load_digits

import gdajax as gda
from experiments.data import fit_quietly
from gdajax import conformal, outliers

SPLITS = 20
SCORES = {
    "conformal.outlier_scores": conformal.outlier_scores,
    "log_density": lambda model, x: -np.asarray(gda.log_density(model, x)),
    "mahalanobis_sq": lambda model, x: np.min(np.asarray(gda.mahalanobis_sq(model, x)), -1),
    "outliers.p_values": lambda model, x: -np.max(np.asarray(outliers.p_values(model, x)), -1),
    "outliers.relative_mahalanobis": outliers.relative_mahalanobis,
}
"""Each is high for an outlier."""


def intents(model, data, level=0.99, rate=0.05):
    """Figures for each of `SPLITS` random halves of the test rows, measured on the other half.

    `data` is the reference set `more/intents`, and `model` was fitted to its training rows.
    """
    log_p, y = np.asarray(gda.log_posterior(model, data["x_test"])), data["y_test"]
    usual, odd = (
        np.asarray(conformal.outlier_scores(model, data[rows])) for rows in ("x_test", "x_outliers")
    )
    results = []
    for seed in range(SPLITS):
        held, test = np.array_split(np.random.default_rng(seed).permutation(len(y)), 2)
        thresholds = conformal.set_thresholds(log_p[held], y[held], level=level)
        sets = np.asarray(conformal.prediction_sets(log_p[test], thresholds))
        limit = float(
            conformal.outlier_threshold(usual[held], outliers_are="high", false_alarm_rate=rate)
        )
        covered = sets[np.arange(len(test)), y[test]]
        results.append([a.mean() for a in (covered, sets.sum(1), usual[test] > limit, odd > limit)])
    names = "coverage", "set size", "false alarms", "outliers flagged"
    return dict(zip(names, np.transpose(results), strict=True))


def _digit_splits():
    """Five random digits, half of whose images are for training, and the images of the others."""
    x, y = load_digits(return_X_y=True)
    for seed in range(SPLITS):
        rng = np.random.default_rng(seed)
        labels = rng.permutation(10)[y]
        seen, train = labels < 5, rng.random(len(y)) < 0.5
        yield x[seen & train], labels[seen & train], x[seen & ~train], x[~seen]


def unlit_pixels(**options):
    """For each score, the share of the unseen digits' images that an ordinary image outranks.

    The images are test images of seen digits that light a pixel never lit in training. The first
    result is for those that do so as they are, and the second for all, with such a pixel set to 1.
    """
    natural, added = ({name: [] for name in SCORES} for _ in range(2))
    for x, y, usual, unseen in _digit_splits():
        model, unlit = fit_quietly(x, y, **options), ~x.any(0)
        touched = np.where(np.arange(x.shape[1]) == unlit.argmax(), 1, usual)
        cuts = np.cumsum([len(unseen), len(touched)])
        rows = np.concatenate([unseen, touched, usual[usual[:, unlit].any(1)]])
        for name, score in SCORES.items():
            theirs, *ours = np.split(np.asarray(score(model, rows)), cuts)
            for shares, own in zip((added, natural), ours, strict=True):
                shares[name] += list((own[:, None] > theirs[None]).mean(1))
    return tuple({name: np.array(one[name]) for name in one} for one in (natural, added))


def unseen_digits(rate=0.05, **options):
    """The false alarms and the unseen digits flagged in each split, with no held-out rows.

    The threshold comes from the training rows' scores out of fold, or else from their own.
    """
    results = {"out of fold": [], "in sample": []}
    for x, y, usual, unseen in _digit_splits():
        model = fit_quietly(x, y, **options)
        folded = conformal.kfold_outlier_scores(
            jax.random.key(0), lambda x, y: fit_quietly(x, y, **options), x, y
        )
        scores = [np.asarray(conformal.outlier_scores(model, rows)) for rows in (usual, unseen)]
        for name, own in zip(results, (folded, conformal.outlier_scores(model, x)), strict=True):
            limit = conformal.outlier_threshold(own, outliers_are="high", false_alarm_rate=rate)
            results[name].append([(one > float(limit)).mean() for one in scores])
    return {name: np.array(values) for name, values in results.items()}
