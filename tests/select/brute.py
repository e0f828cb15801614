"""Leave-one-out by refitting in NumPy, straight from the definitions."""

import numpy as np

from tests.support import gaussian_posterior, textbook


def pooled_variances(x, y, unbiased=True):
    return textbook(x, y, "diagonal", True, unbiased)[2][0].diagonal()


def friedman(x, y, pooling, shrinkage, unit, unbiased=True):
    """Means and covariances. `shrinkage` may differ by class, and `unit` is the target."""
    _, means, own = textbook(x, y, unbiased=unbiased)
    divisors = (np.bincount(y) - unbiased)[:, None, None]
    scatters, shrinkage = own * divisors, np.reshape(shrinkage, (-1, 1, 1))
    blended = (1 - pooling) * scatters + pooling * scatters.sum(0)
    blended /= (1 - pooling) * divisors + pooling * divisors.sum()
    levels = (blended.diagonal(0, 1, 2) / unit).mean(-1)[:, None, None]
    return means, (1 - shrinkage) * blended + shrinkage * levels * np.diag(unit)


def refits(x, y, moments, prior=None):
    """Each row's posterior under `moments(other rows, their labels)` and the full-data prior."""
    prior, rows = np.bincount(y) / len(y) if prior is None else prior, np.arange(len(y))
    fits = (moments(x[rows != i], y[rows != i]) for i in rows)
    return np.array([gaussian_posterior(prior, *fit, x[i])[0] for i, fit in enumerate(fits)])


def friedman_refits(x, y, pooling, shrinkage, unit, unbiased=True, prior=None):
    return refits(x, y, lambda a, b: friedman(a, b, pooling, shrinkage, unit, unbiased), prior)


def shrunken_centroids(x, y, threshold):
    """Means and covariances by the rule of R's pamr."""
    sds, means = np.sqrt(pooled_variances(x, y)), textbook(x, y)[1]
    sds = sds + np.median(sds)
    steps = threshold * np.outer(np.sqrt(1 / np.bincount(y) - 1 / len(y)), sds)
    gaps = means - x.mean(0)
    return means - np.clip(gaps, -steps, steps), [np.diag(sds**2)] * len(means)


def brier(p, y):
    return ((p - np.eye(p.shape[1])[y]) ** 2).sum(-1).mean()
