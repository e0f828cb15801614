"""Ill-conditioned data, and solutions for it that never form a covariance matrix."""

import numpy as np
from scipy import linalg, special


def qr_log_posterior(x, y, queries, shared=False, unbiased=True):
    """The Gaussian classifier by a float64 QR decomposition of the residuals."""
    x, queries = np.asarray(x, np.float64), np.asarray(queries, np.float64)
    x, queries, counts = x - x[1], queries - x[1], np.bincount(y)
    means = np.array([x[y == k].mean(0) for k in range(len(counts))])
    scores = []
    for k, mean in enumerate(means):
        members = np.ones(len(y), bool) if shared else y == k
        divisor = members.sum() - unbiased * (len(counts) if shared else 1)
        root = np.linalg.qr((x - means[y])[members], mode="r") / divisor**0.5
        whitened = linalg.solve_triangular(root, (queries - mean).T, trans="T")
        log_det = np.log(np.abs(root.diagonal())).sum()
        scores.append(np.log(counts[k]) - log_det - 0.5 * (whitened**2).sum(0))
    return special.log_softmax(np.stack(scores, 1), 1)


def qr_posterior(x, y, queries, **options):
    return np.exp(qr_log_posterior(x, y, queries, **options))


def awkward_data(seed, condition, offset=0.0, wild=False, n=240, d=6):
    """Three classes that differ most along the direction of least variance, in extreme units.

    `offset` is the size of the columns' means, in standard deviations. With `wild`, it is one far
    row that makes the covariance so ill-conditioned.
    """
    rng, y = np.random.default_rng(seed), np.arange(n) % 3
    means = np.c_[0.5 * rng.normal(size=(3, d - 1)), [-2, 0, 2]]
    x = rng.normal(size=(n, d)) * rng.uniform(0.7, 1.4, (3, d))[y] + means[y]
    if wild:
        x[0, 0] = (n * condition) ** 0.5
    else:
        x *= np.geomspace(1, condition**-0.5, d)
    x = x @ np.linalg.qr(rng.normal(size=(d, d)))[0] + offset * rng.normal(size=d)
    return x * 10.0 ** rng.uniform(-8, 8, d), y


def _alternating(seed, n):
    rng = np.random.default_rng(seed)
    return rng, np.arange(n) % 2, rng.normal(size=n)


def prices(seed, n=2000):
    """Bid and ask, whose gap tells the class."""
    rng, y, noise = _alternating(seed, n)
    bid = rng.normal(1000, 200, n)
    return np.c_[bid, bid + 1 + 1.5 * y + 0.2 * noise], y


def price_spreads(seed, n=2000):
    """Bid and ask, whose gap varies more in one class."""
    rng, y, noise = _alternating(seed, n)
    bid = rng.normal(1000, 200, n)
    return np.c_[bid, bid + 1 + np.where(y, 1, 0.1) * noise], y


def sessions(seed, n=2000):
    """Starts and ends in Unix time, ten minutes or an hour apart."""
    rng, y, noise = _alternating(seed, n)
    start = 1.7e9 + rng.uniform(0, 365 * 86400, n)
    return np.round(np.c_[start, start + np.where(y, 3600, 600) + 300 * noise]), y


def with_missing_value_code(seed, n=2000):
    """With seed 0, one row holds 99999 in every column."""
    rng, y, _ = _alternating(seed, n)
    x = rng.normal(size=(n, 4)) + y[:, None] * [0, 1.5, 1.5, 1.5]
    x[0] = 99999 if seed == 0 else x[0]
    return x, y


def spectra(seed, n=2000, d=50):
    """A faint peak in one class, over baselines that are a thousand times the noise."""
    (rng, y, _), t = _alternating(seed, n), np.linspace(-1, 1, d)
    peak = 5 * y[:, None] * np.exp(-((t / 0.06) ** 2))
    baseline = rng.normal(size=(n, 3)) @ np.stack([t**0, t, t**2])
    return baseline + 1e-3 * (rng.normal(size=(n, d)) + peak), y


def far_pairs(seed, n=2000):
    """Two overlapping classes near 0, and two near 1.7e9."""
    rng, y = np.random.default_rng(seed), np.arange(n) % 4
    return rng.normal(size=(n, 2)) + np.outer(2 * (y % 2) + 1.7e9 * (y // 2), [1, 0]), y


def rounded_shares(seed, n=120):
    """Five shares that sum to 1, but for their rounding to six decimals."""
    rng, y, _ = _alternating(seed, n)
    return np.round([rng.dirichlet([2 + k, 2, 2, 2, 3 - k]) for k in y], 6), y
