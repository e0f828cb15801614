"""The few lines that a JAX user would write, with no checks, for comparison."""

import jax
import jax.numpy as jnp


def _class_means(x, y, num_classes):
    members = jax.nn.one_hot(y, num_classes, dtype=x.dtype)
    counts = members.sum(0)
    means = members.T @ x / counts[:, None]
    return members, counts, means, x - means[y]


def fit_lda(x, y, num_classes):
    _, counts, means, residuals = _class_means(x, y, num_classes)
    slopes = jnp.linalg.solve(residuals.T @ residuals / len(x), means.T)
    return slopes, jnp.log(counts) - 0.5 * (means * slopes.T).sum(1)


def score_lda(model, x):
    return jax.nn.log_softmax(x @ model[0] + model[1])


def fit_qda(x, y, num_classes, ridge=0):
    members, counts, means, residuals = _class_means(x, y, num_classes)
    covariances = jnp.einsum("nk,ni,nj->kij", members, residuals, residuals) / counts[:, None, None]
    if ridge:
        covariances += jnp.diag(ridge * (residuals**2).mean(0))
    return counts, means, jnp.linalg.cholesky(covariances)


def fit_qda_in_turns(x, y, num_classes):
    """For sizes at which `fit_qda`, which holds n·K·d numbers at once, does not fit in memory."""
    members, counts, means, residuals = _class_means(x, y, num_classes)
    scatters = jax.lax.map(lambda own: (own[:, None] * residuals).T @ residuals, members.T)
    return counts, means, jnp.linalg.cholesky(scatters / counts[:, None, None])


def score_qda(model, x):
    def one_class(count, mean, lower):
        whitened = jax.scipy.linalg.solve_triangular(lower, (x - mean).T, lower=True)
        return jnp.log(count) - jnp.log(jnp.diag(lower)).sum() - 0.5 * (whitened**2).sum(0)

    return jax.nn.log_softmax(jax.vmap(one_class, out_axes=1)(*model))


def fit_naive_bayes(x, y, num_classes):
    members, counts, means, residuals = _class_means(x, y, num_classes)
    return counts, means, members.T @ residuals**2 / counts[:, None]


def score_naive_bayes(model, x):
    counts, means, variances = model
    distances = ((x[:, None] - means) ** 2 / variances).sum(-1)
    return jax.nn.log_softmax(jnp.log(counts) - 0.5 * (jnp.log(variances).sum(1) + distances))
