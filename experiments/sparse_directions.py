"""Two classes that differ along three of many correlated columns."""

import numpy as np

import gdajax as gda


def sparse_truth(width=400):
    """Σ_ij = 0.5^|i−j| and Σ⁻¹(μ₁ − μ₀) = 0.582·(3, 2.5, −2.8, 0, ...). Its Bayes error is 0.10."""
    covariance = 0.5 ** np.abs(np.subtract.outer(np.arange(width), np.arange(width)))
    gap = covariance[:, :3] @ (0.582 * np.array([3, 2.5, -2.8]))
    return gda.from_moments([0 * gap, gap], covariance, shared=True)


def sparse_data(seed=0, rows=100, width=400, num_classes=2):
    """Rows with that covariance. Class k ≥ 1 has that direction, from column 3·(k − 1) on."""
    rng = np.random.default_rng(seed)
    x, y = rng.normal(size=(rows, width)), rng.permutation(rows) % num_classes
    for column in range(1, width):
        x[:, column] = 0.5 * x[:, column - 1] + 0.75**0.5 * x[:, column]
    for k in range(1, num_classes):
        lags = np.subtract.outer(np.arange(width), 3 * (k - 1) + np.arange(3))
        x[y == k] += 0.5 ** np.abs(lags) @ (0.582 * np.array([3, 2.5, -2.8]))
    return x, y
