"""Data, tolerances and a textbook implementation for the tests."""

import contextlib
import os
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import gdajax as gda
from experiments.data import REFERENCE, load_reference
from gdajax._kernels.split import splitting_pays

KINDS = [
    {"covariance": covariance, "shared": shared}
    for covariance in ("full", "diagonal", "spherical")
    for shared in (False, True)
]
QDA, LDA, NAIVE_BAYES, DIAGONAL_LDA, SPHERICAL_QDA, CENTROIDS = KINDS
UNIT_FREE_KINDS = KINDS[:4]


def kind_id(kind):
    return f"{kind['covariance']}-{'shared' if kind['shared'] else 'separate'}"


def over_kinds(kinds=KINDS):
    return pytest.mark.parametrize("kind", kinds, ids=kind_id)


def tolerance(dtype):
    """The bound on an error in a posterior probability."""
    return 1e-8 if dtype == np.float64 else 5e-4


def close(actual, expected, atol, rtol=0.0):
    """Like `assert_allclose`, but NaN never passes."""
    np.testing.assert_allclose(actual, expected, atol=atol, rtol=rtol, equal_nan=False)


def reference(name):
    """A data set with the peers' outputs. Without the folder, skip; in CI, fail."""
    if not REFERENCE.is_dir():
        message = "the reference data is not in ../shared/reference"
        if os.environ.get("CI"):
            pytest.fail(message)
        pytest.skip(message)
    return load_reference(name)


def random_data(seed=0, n=90, d=4, k=3):
    """Shuffled, overlapping classes with unequal sizes, means and covariances."""
    rng = np.random.default_rng(seed)
    y = rng.permutation(np.r_[np.arange(n - n // 6) % k, np.zeros(n // 6, int)])
    x, means = rng.normal(size=(n, d)), rng.normal(size=(k, d)) * min(1, 2 / d**0.5)
    common = np.eye(d) + 0.4 * rng.normal(size=(d, d)) / d**0.5
    for c in range(k):
        x[y == c] = x[y == c] @ (common + 0.4 * rng.normal(size=(d, d)) / d) + means[c]
    return x, y


def textbook(x, y, covariance="full", shared=False, unbiased=True):
    """Priors, means and dense covariances, straight from the definitions in float64."""
    x = np.asarray(x, np.float64)
    classes = [x[y == k] for k in range(y.max() + 1)]
    counts, means = np.array([len(c) for c in classes]), np.array([c.mean(0) for c in classes])
    scatters = np.array([(c - m).T @ (c - m) for c, m in zip(classes, means, strict=True)])
    divisors, identity = counts - unbiased, np.eye(x.shape[1])
    if shared:
        matrices = np.array([scatters.sum(0) / divisors.sum()] * len(classes))
    else:
        matrices = scatters / divisors[:, None, None]
    if covariance == "diagonal":
        matrices = matrices * identity
    elif covariance == "spherical":
        matrices = np.array([np.trace(m) / len(m) * identity for m in matrices])
    return counts / counts.sum(), means, matrices


def gaussian_log_joint(prior, means, covariances, x):
    """log π_k + log N(x; μ_k, Σ_k) by SciPy, `(n, K)`."""
    roots = [
        stats.Covariance.from_cholesky(np.linalg.cholesky(np.asarray(c, float)))
        for c in covariances
    ]
    pairs = zip(np.asarray(means, float), roots, strict=True)
    densities = [np.atleast_1d(stats.multivariate_normal(m, c).logpdf(x)) for m, c in pairs]
    return np.stack(densities, -1) + np.log(np.asarray(prior, float))


def gaussian_posterior(prior, means, covariances, x):
    return special.softmax(gaussian_log_joint(prior, means, covariances, x), -1)


def in_subspace(params, x):
    """Whether the distances of all these rows are what they would be with no column checked."""
    support = params.factor.support
    unchecked = replace(support, tolerance=jnp.full_like(support.tolerance, -1))
    lenient = replace(params, factor=replace(params.factor, support=unchecked))
    return np.array_equal(gda.mahalanobis_sq(params, x), gda.mahalanobis_sq(lenient, x))


def check_lowering(function, *arguments, multiplies=True, precise=True):
    """It exports for a TPU and a GPU, with no float64, host callback or rounded product."""
    program = jax.export.export(jax.jit(function), platforms=["tpu", "cuda"])(*arguments)
    lines = [line for line in program.mlir_module().splitlines() if not line.startswith("#loc")]
    assert not any("f64" in line or "callback" in line for line in lines)
    products = [line for line in lines if "stablehlo.dot_general" in line]
    if splitting_pays():  # Those parts add up to the float32 product; see test_accelerator_forms.
        products = [line for line in products if "xbf16>" not in line]
    assert products or not multiplies
    assert not precise or all("[HIGHEST, HIGHEST]" in line for line in products)


@contextlib.contextmanager
def compilations():
    """A list that gains the name of each program that XLA compiles meanwhile."""
    names = []

    def listen(event, seconds, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            names.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def central_difference(function, point, direction, step=1e-6):
    return (function(point + step * direction) - function(point - step * direction)) / (2 * step)


def scalar(tree):
    """A fixed mixture of every float in a pytree."""
    leaves = [leaf for leaf in jax.tree.leaves(tree) if leaf.dtype.kind == "f"]
    return sum((jnp.cos(jnp.arange(leaf.size)) * leaf.ravel()).sum() for leaf in leaves)
