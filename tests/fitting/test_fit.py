"""The six kinds against SciPy and scikit-learn, and the properties that a fit must have."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis, QuadraticDiscriminantAnalysis
from sklearn.naive_bayes import GaussianNB

import gdajax as gda
from tests.support import (
    LDA,
    NAIVE_BAYES,
    QDA,
    close,
    gaussian_log_joint,
    gaussian_posterior,
    over_kinds,
    random_data,
    textbook,
    tolerance,
)

seeded = settings(max_examples=8, deadline=None, derandomize=True, database=None)
seeds = st.integers(0, 2**31)


@pytest.mark.slow
@over_kinds()
def test_fit_is_the_textbook_estimate(kind, dtype):
    x, y = random_data()
    for unbiased in True, False:
        params, expected = (
            gda.fit(x, y, unbiased=unbiased, **kind),
            textbook(x, y, **kind, unbiased=unbiased),
        )
        for actual, wanted in zip(
            (params.class_prior, params.means, params.covariances), expected, strict=True
        ):
            assert actual.dtype == dtype
            close(actual, wanted, 100 * np.finfo(dtype).eps)
        assert not np.any(params.fallback) and not np.any(params.shrinkage)


@pytest.mark.slow
@over_kinds()
def test_scores_match_scipy(kind, x64):
    x, y = random_data()
    params, (prior, means, covariances) = gda.fit(x, y, **kind), textbook(x, y, **kind)
    joint, gaps = gaussian_log_joint(prior, means, covariances, x), x[:, None] - means
    close(gda.log_joint(params, x), joint, 1e-10)
    close(gda.log_likelihood(params, x), joint - np.log(prior), 1e-10)
    close(gda.log_posterior(params, x), special.log_softmax(joint, -1), 1e-10)
    close(gda.log_density(params, x), special.logsumexp(joint, -1), 1e-10)
    distances = np.einsum("nki,kij,nkj->nk", gaps, np.linalg.inv(covariances), gaps)
    close(gda.mahalanobis_sq(params, x), distances, 1e-10)
    assert (gda.predict(params, x) == joint.argmax(1)).all()


@pytest.mark.parametrize(
    ("kind", "peer"),
    [
        (LDA, LinearDiscriminantAnalysis(solver="lsqr")),
        (QDA, QuadraticDiscriminantAnalysis()),
        (NAIVE_BAYES, GaussianNB(var_smoothing=0)),
    ],
)
def test_matches_scikit_learn(kind, peer, x64):
    x, y = random_data()
    posterior = gda.predict_proba(gda.fit(x, y, unbiased=False, **kind), x)
    close(posterior, peer.fit(x, y).predict_proba(x), 1e-10)


@over_kinds()
def test_from_moments_rebuilds_a_fit(kind, x64):
    x, y = random_data()
    prior, means, dense = textbook(x, y, **kind)
    entries = {"full": dense, "diagonal": np.einsum("kii->ki", dense), "spherical": dense[:, 0, 0]}
    entries = entries[kind["covariance"]][0 if kind["shared"] else slice(None)]
    params = gda.from_moments(means, entries, class_prior=7 * prior, **kind)
    close(gda.predict_proba(params, x), gaussian_posterior(prior, means, dense, x), 1e-10)


@over_kinds([QDA, LDA])
@seeded
@given(seed=seeds)
def test_full_kinds_are_affine_invariant(kind, seed):
    (x, y), rng = random_data(seed), np.random.default_rng(seed)
    mixing = np.linalg.qr(rng.normal(size=(4, 4)))[0] * 10.0 ** rng.uniform(-3, 3, 4)
    moved = (x + 100 * rng.normal(size=4)) @ mixing
    with jax.enable_x64(True):
        before = gda.predict_proba(gda.fit(x, y, **kind), x)
        close(gda.predict_proba(gda.fit(moved, y, **kind), moved), before, 1e-9)


@over_kinds()
@seeded
@given(seed=seeds)
def test_integer_weights_repeat_rows(kind, seed):
    (x, y), counts = random_data(seed), np.random.default_rng(seed).integers(0, 4, 90)
    expected = textbook(x.repeat(counts, 0), y.repeat(counts), **kind)
    with jax.enable_x64(True):
        params = gda.fit(x, y, weights=counts, **kind)
        close(gda.predict_proba(params, x), gaussian_posterior(*expected, x), 1e-10)


@pytest.mark.slow
@over_kinds()
@seeded
@given(seed=seeds)
def test_any_chunking_equals_the_batch_fit(kind, seed):
    (x, y), rng = random_data(seed), np.random.default_rng(seed)
    weights, owner = rng.uniform(0.1, 2, 90), np.minimum(rng.geometric(0.5, 90), 6)
    with jax.enable_x64(True):
        # Chunk 0 is empty, and the last ones lack some classes.
        parts = [
            gda.summarize(x, y, weights=weights * (owner == i), num_classes=3, **kind)
            for i in range(7)
        ]
        stacked = gda.merge_all(jax.tree.map(lambda *a: np.stack(a), *parts))
        while len(parts) > 1:
            pair = [parts.pop(rng.integers(len(parts))) for _ in range(2)]
            parts.append(gda.merge(*pair))
        batch = gda.log_joint(gda.fit(x, y, weights=weights, **kind), x)
        close(gda.log_joint(gda.estimate(parts[0]), x), batch, 1e-10)
        close(gda.log_joint(gda.estimate(stacked), x), batch, 1e-10)


def test_fractional_weights_are_reliability_weights(x64):
    x, y = random_data()
    weights = np.random.default_rng(0).dirichlet(np.ones(90))
    expected = [np.cov(x[y == k].T, aweights=weights[y == k]) for k in range(3)]
    close(gda.fit(x, y, weights=weights).covariances, expected, 1e-12)


@over_kinds()
def test_responsibilities_are_weighted_copies(kind, x64):
    x, _ = random_data(n=30)
    shares = np.random.default_rng(0).dirichlet(np.ones(3), 30)
    copies = gda.fit(x.repeat(3, 0), np.tile(np.arange(3), 30), weights=shares.ravel(), **kind)
    close(gda.log_joint(gda.fit(x, shares, **kind), x), gda.log_joint(copies, x), 1e-10)


@over_kinds()
def test_stats_are_no_larger_than_the_kind_needs(kind):
    stats = jax.eval_shape(
        lambda x, y: gda.summarize(x, y, num_classes=3, **kind), *random_data(d=20)
    )
    one = {"full": 400, "diagonal": 20, "spherical": 1}[kind["covariance"]]
    assert stats.covariance.entries.size == one * (1 if kind["shared"] else 3)


@over_kinds()
def test_samples_have_the_model_moments(kind):
    params = gda.fit(*random_data(), **kind)
    x, y = gda.sample(jax.random.key(0), params, 60_000)
    prior, means, covariances = textbook(np.asarray(x), np.asarray(y))
    close(prior, params.class_prior, 0.01)
    close(means, params.means, 0.05)
    close(covariances, params.covariances, 0.08)


def test_sample_features_follows_the_labels():
    params = gda.from_moments(
        100.0 * np.arange(20)[:, None], np.arange(1.0, 21)[:, None, None] ** 2
    )
    x = gda.sample_features(jax.random.key(0), params, np.tile(np.arange(20), (3000, 1)))[..., 0]
    close(x.mean(0), 100 * np.arange(20), 1.5)
    close(x.std(0), np.arange(1, 21), 0, rtol=0.06)


@pytest.mark.parametrize("held", [np.uint8, np.int64, np.float16, jnp.bfloat16, object])
def test_other_dtypes_are_computed_in_float32(held):
    x, y = random_data()
    pixels = np.clip(np.round(30 * x + 128), 0, 255)
    expected = gaussian_posterior(*textbook(pixels, y), pixels)
    for array in [pixels.astype(held)] + (
        [] if held is object else [jnp.asarray(pixels.astype(held))]
    ):
        posterior = gda.predict_proba(gda.fit(array, y), array)
        assert posterior.dtype == np.float32
        close(posterior, expected, tolerance(np.float32))


def test_float32_stays_float32_when_x64_is_on(x64):
    x, y = random_data()
    params = gda.fit(
        x.astype(np.float32),
        y,
        weights=np.ones(90),
        regularizer=gda.Ridge(0.1),
        class_prior=[1, 2, 3],
    )
    assert {leaf.dtype.name for leaf in jax.tree.leaves(params)} == {"float32"}
    assert gda.log_posterior(params, x.astype(np.float32)).dtype == np.float32
    assert gda.log_posterior(params, x).dtype == np.float64


def test_queries_keep_their_leading_axes():
    x, y = random_data()
    params = gda.fit(x, y)
    flat = gda.log_posterior(params, x)
    close(gda.log_posterior(params, x.reshape(9, 10, 4)), flat.reshape(9, 10, 3), 1e-5)
    close(gda.log_posterior(params, x[7]), flat[7], 1e-5)
    assert gda.predict(params, x[0]).shape == ()
    assert gda.log_posterior(params, x[:0]).shape == (0, 3)


def test_decisions_minimise_the_expected_loss(x64):
    x, y = random_data()
    loss, prior = np.r_[3 * (1 - np.eye(3)), np.full((1, 3), 0.3)], np.array([0.2, 0.3, 0.5])
    risks = gaussian_posterior(prior, *textbook(x, y)[1:], x) @ loss.T
    params = gda.fit(x, y)
    close(gda.conditional_risk(params, x, loss, class_prior=prior), risks, 1e-10)
    actions = gda.decide(params, x, loss, class_prior=prior)
    assert (actions == risks.argmin(1)).all() and set(actions.tolist()) == {0, 1, 2, 3}
    assert gda.decide(params, np.full(4, np.nan), loss) == -1
