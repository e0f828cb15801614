"""Wide data against the dense result, and class subspaces against probabilistic PCA."""

import functools

import jax
import numpy as np
import pytest

import gdajax as gda
from experiments.data import fit_quietly
from tests.support import LDA, QDA, close, gaussian_log_joint, over_kinds, random_data, textbook

pytestmark = pytest.mark.filterwarnings("ignore::gdajax.FallbackWarning")

X, Y = random_data(n=30, d=140)
X = X * np.exp(np.random.default_rng(0).normal(size=140))
X[:, 5] = 2.5
QUERIES = (X + X[::-1]) / 2 + X.std(0) * np.random.default_rng(1).normal(size=X.shape)


def dense_fit(x, y, regularizer=None, **kind):
    """Deleted rows make the data long, which takes the dense route to the same estimate."""
    padding = np.arange(3 * len(x)) % len(x)
    return gda.fit(
        x[padding],
        y[padding],
        weights=np.arange(3 * len(x)) < len(x),
        regularizer=regularizer,
        **kind,
    )


def assert_same_model(wide, dense, queries):
    assert "Woodbury" in type(wide.factor).__name__ and "Full" in type(dense.factor).__name__
    close(gda.log_joint(wide, queries), gda.log_joint(dense, queries), 1e-7, rtol=1e-9)
    for name in "shrinkage", "fallback", "kept_features":
        close(getattr(wide, name), getattr(dense, name), 1e-9)


@pytest.mark.slow
@over_kinds([QDA, LDA])
@pytest.mark.parametrize(
    "regularizer",
    [
        None,
        gda.Friedman(0.3, 0.2),
        gda.Friedman(0.5, 0.1, False),
        gda.Ridge(0.1),
        gda.LedoitWolf(),
        gda.ShrunkenCentroids(0.5),
    ],
    ids=str,
)
def test_wide_equals_dense(kind, regularizer, x64):
    wide, dense = (
        gda.fit(X, Y, regularizer=regularizer, **kind),
        dense_fit(X, Y, regularizer, **kind),
    )
    assert_same_model(wide, dense, QUERIES)
    close(wide.covariances, dense.covariances, 1e-9)


@pytest.mark.slow
@over_kinds([QDA, LDA])
def test_wide_data_with_few_live_columns_is_fitted_exactly(kind, x64):
    mixing = np.zeros((3, 140))
    mixing[:, 50:90] = np.random.default_rng(0).normal(size=(3, 40))
    for x in X * (np.arange(140) % 50 == 7), X[:, :3] @ mixing + 1:
        wide = gda.fit(x, Y, **kind)
        assert wide.kept_features.sum() == 3 and not wide.fallback.any()
        assert_same_model(wide, dense_fit(x, Y, **kind), np.r_[x[:15], QUERIES[:15]])


@pytest.mark.slow
@over_kinds([QDA, LDA])
def test_float32_is_accurate_and_everything_else_works(kind):
    with jax.enable_x64(True):
        observed = np.arange(140) % 3 > 0
        dense = dense_fit(X, Y, **kind)
        expected = [
            np.asarray(gda.predict_proba(dense, QUERIES, observed=mask))
            for mask in (None, observed)
        ]
    wide = gda.fit(X, Y, **kind)
    for mask, posterior in zip((None, observed), expected, strict=True):
        close(gda.predict_proba(wide, QUERIES, observed=mask), posterior, 5e-4)
    close(
        (gda.whiten(wide, QUERIES, 1) ** 2).sum(1),
        gda.mahalanobis_sq(wide, QUERIES)[:, 1],
        0,
        rtol=1e-4,
    )
    draws = gda.sample_features(jax.random.key(0), wide, np.ones(4000, int))
    close(np.cov(np.delete(gda.whiten(wide, draws, 1), 5, 1).T), np.eye(139), 0.1)


@pytest.mark.slow
@over_kinds([QDA, LDA])
def test_very_wide_data_never_forms_a_square_matrix(kind):
    def run(x, y):
        return gda.log_posterior(gda.fit(x, y, num_classes=10, **kind), x)

    shapes = jax.ShapeDtypeStruct((200, 50_000), np.float32), jax.ShapeDtypeStruct((200,), np.int32)
    assert jax.jit(run).lower(*shapes).compile().memory_analysis().temp_size_in_bytes < 1e9


def probabilistic_pca(x, y, rank, shared):
    prior, means, matrices = textbook(x, y, shared=shared)
    sds = np.sqrt(np.diag(textbook(x, y, shared=True)[2][0]))
    values, vectors = np.linalg.eigh(matrices / np.outer(sds, sds))
    values[:, :-rank] = values[:, :-rank].mean(1, keepdims=True)
    return prior, means, (vectors * values[:, None]) @ vectors.mT * np.outer(sds, sds)


@pytest.mark.slow
@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize(("n", "d"), [(90, 6), (30, 40)])
def test_class_subspaces_are_probabilistic_pca(n, d, shared, x64):
    x, y = random_data(n=n, d=d)
    expected = gaussian_log_joint(*probabilistic_pca(x, y, 2, shared), x)
    options = {"covariance": gda.LowRank(2), "shared": shared, "num_classes": 3}
    fit = functools.partial(gda.fit, **options)
    for params in fit(x, y), jax.jit(fit)(x, y), gda.estimate(gda.summarize(x, y, **options)):
        close(gda.log_joint(params, x), expected, 1e-8)
        assert max(leaf.size for leaf in jax.tree.leaves(params)) <= 3 * 2 * d


@pytest.mark.slow
def test_class_subspaces_with_tiny_and_empty_classes():
    x, y = random_data(n=30, d=40)
    x = x + 3 * np.eye(3, 40).repeat(4, 1)[y, :40]
    weights = (y != 1) | (np.cumsum(y == 1) <= 2)
    params = fit_quietly(x, y, covariance=gda.LowRank(2), weights=weights, num_classes=4)
    assert params.fallback.min() > 0 and (gda.predict(params, x) == y).mean() > 0.9
    assert not gda.predict_proba(params, x)[:, 3].any()
