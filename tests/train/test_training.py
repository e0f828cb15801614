import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import special
from sklearn.linear_model import LogisticRegression

import gdajax as gda
from experiments.data import fit_quietly
from gdajax import metrics, train
from tests.support import (
    CENTROIDS,
    LDA,
    NAIVE_BAYES,
    QDA,
    close,
    gaussian_log_joint,
    in_subspace,
    random_data,
    textbook,
)

X, Y = random_data()
ONES = np.ones(len(Y))
LBFGS = optax.lbfgs()


def mixture(shared):
    """Three classes of two components, with one place unused."""
    rng = np.random.default_rng(1)
    covariances = np.repeat(textbook(X, Y)[2], 2, 0)
    parts = gda.from_moments(rng.normal(size=(6, 4)), covariances)
    return replace(gda.Mixture.of(parts, [[1, 2], [1, 1], [1, 0]]), shared=shared)


def jolted(free, size=0.5):
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda a: (size * rng.normal(size=a.shape)).astype(a.dtype), free)


MODELS = {
    "qda": lambda: gda.fit(X, Y, **QDA),
    "lda": lambda: gda.fit(X, Y, **LDA),
    "naive-bayes": lambda: gda.fit(X, Y, **NAIVE_BAYES),
    "centroids": lambda: gda.fit(X, Y, **CENTROIDS),
    "low-rank": lambda: gda.fit(X, Y, covariance=gda.LowRank(2)),
    "mixture": lambda: mixture("class"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_zero_is_the_model_and_any_coordinates_give_a_valid_one(name):
    model = MODELS[name]()
    free, constrain = train.unconstrain(model)
    close(gda.log_joint(constrain(free), X), gda.log_joint(model, X), 1e-4)
    moved = constrain(jolted(free))
    assert jax.tree.structure(moved) == jax.tree.structure(model)
    prior, covariances = np.asarray(moved.class_prior), np.asarray(moved.covariances)
    assert np.abs(covariances - model.covariances).max() > 0.05
    close(prior.sum(), 1, 1e-6)
    if name == "mixture":
        close(covariances[:, 0], covariances[:, 1], 0)
        close(moved.mixing.sum(1), 1, 1e-6)
        assert moved.mixing[2, 1] == 0
    else:
        expected = gaussian_log_joint(prior, moved.means, covariances, X)
        close(gda.log_joint(moved, X), expected, 1e-3, rtol=1e-4)


def test_dropped_columns_and_empty_classes_stay():
    x = np.c_[X[:, :2], X[:, 0] + X[:, 1], np.full(len(X), 0.1)]
    free, constrain = train.unconstrain(gda.fit(x, Y, weights=1.0 * (Y != 1)))
    moved = constrain(jolted(free))
    assert moved.class_prior[1] == 0
    assert np.asarray(gda.mahalanobis_sq(moved, x))[:, [0, 2]].max() < 1e4
    assert in_subspace(moved, x)
    x[:, 2] += 1
    assert np.asarray(gda.mahalanobis_sq(moved, x)).min() >= 1e6


def test_losses_match_the_definitions_and_ignore_deleted_rows():
    params, w = gda.fit(X, Y), np.arange(len(Y)) % 3.0
    joint = gaussian_log_joint(*textbook(X, Y), X)
    generative, discriminative = (
        -np.average(scores[np.arange(len(Y)), Y], weights=w)
        for scores in (joint, special.log_softmax(joint, 1))
    )
    x, y = np.where(w[:, None] == 0, np.nan, X), np.where(w == 0, -1, Y)
    close(train.generative_loss(params, x, y, weights=w), generative, 1e-5)
    close(train.discriminative_loss(params, x, y, weights=w), discriminative, 1e-5)
    expected = 0.3 * generative + 0.7 * discriminative
    close(train.blended_loss(params, x, y, weights=w, blend=0.3), expected, 1e-5)
    with pytest.raises(ValueError, match="row 0, column 0"):
        train.generative_loss(params, x, Y, weights=ONES)
    with pytest.raises(ValueError, match="blend"):
        train.blended_loss(params, X, Y, blend=2.0)


def test_generative_training_finds_the_closed_form(x64):
    start = gda.from_moments(np.zeros((3, 4)), np.stack([np.eye(4)] * 3))
    params, _ = train.fit(start, X, Y, loss=train.generative_loss, optimizer=LBFGS, num_steps=60)
    found = params.class_prior, params.means, params.covariances
    for actual, expected in zip(found, textbook(X, Y, unbiased=False), strict=True):
        close(actual, expected, 1e-5)


def test_discriminative_lda_is_logistic_regression_and_frozen_parts_stay():
    start = gda.fit(X, Y, **LDA)
    params, _ = train.fit(start, X, Y, freeze="covariances", optimizer=LBFGS, num_steps=60)
    peer = LogisticRegression(alpha=0, tol=1e-10, max_iter=1000).fit(X, Y)
    close(gda.predict_proba(params, X), peer.predict_proba(X), 1e-3)
    close(params.factor.whitening, start.factor.whitening, 0)


def correlated(seed, n):
    """Four columns that mostly repeat one signal, which naive Bayes counts four times."""
    rng = np.random.default_rng(seed)
    y = rng.integers(0, 3, n)
    return (rng.normal(size=n) + y)[:, None] + 0.3 * rng.normal(size=(n, 4)), y


@pytest.mark.parametrize("options", [{}, {"batch_size": 64}], ids=["all-rows", "batches"])
def test_discriminative_training_lowers_the_held_out_loss_of_a_wrong_model(options):
    (x, y), (test, test_y) = correlated(0, 600), correlated(1, 4000)
    weights = 1.0 * (np.arange(600) >= 100)
    x[:100] = np.nan
    start = gda.fit(x, y, weights=weights, **NAIVE_BAYES)
    trained, info = train.fit(start, x, y, weights=weights, key=jax.random.key(0), **options)
    before, after = (metrics.log_loss(gda.log_posterior(m, test), test_y) for m in (start, trained))
    assert before > 1.25 and after < 0.9
    assert info.losses.shape == (200,)


def test_training_is_free_of_units_and_offsets():
    moved = X * [1e-6, 1, 1e9, 1] + [0, 1.7e9, 0, 0]
    results = [train.fit(gda.fit(x, Y), x, Y, weights=ONES)[0] for x in (X, moved)]
    close(gda.predict_proba(results[1], moved), gda.predict_proba(results[0], X), 2e-3)


def test_failures_are_explained():
    params, x = gda.fit(X, Y), X.copy()
    x[5, 2] = np.inf
    with pytest.raises(ValueError, match="row 5, column 2"):
        train.fit(params, x, Y, weights=ONES)
    with pytest.raises(ValueError, match="class 1, to which the model gives probability 0"):
        train.fit(gda.fit(X, Y, weights=1.0 * (Y != 1)), X, Y, weights=ONES)
    with pytest.raises(ValueError, match="freeze takes"):
        train.fit(params, X, Y, freeze=["mixing"])
    with pytest.raises(ValueError, match="needs a key"):
        train.fit(params, X, Y, batch_size=8)
    with pytest.raises(ValueError, match="diverged.*learning rate"):
        train.fit(gda.fit(X, Y, **CENTROIDS), X, Y, optimizer=optax.sgd(1e9), num_steps=5)
    with pytest.raises(TypeError, match="Only a Params or a Mixture"):
        train.unconstrain(gda.Student(params, jnp.ones(3)))


def test_a_mixture_trains_under_vmap_with_a_traced_blend():
    def run(blend):
        loss = jax.tree_util.Partial(train.blended_loss, blend=blend)
        return train.fit(mixture(False), X, Y, loss=loss, num_steps=100)

    models, info = jax.device_get(jax.vmap(run)(np.array([0.0, 1.0, 2.0])))
    assert (info.losses[:2, -1] < 0.8 * info.losses[:2, 0]).all()
    assert np.isfinite(models.means[:2]).all() and np.isnan(models.means[2]).all()


@pytest.mark.slow
def test_a_wide_model_trains():
    x, y = random_data(n=24, d=130)
    start = fit_quietly(x, y, **LDA)
    loss = functools.partial(train.blended_loss, blend=0.01)
    _, info = train.fit(start, x, y, loss=loss, num_steps=20)
    assert info.losses[-1] < info.losses[0]


def test_a_head_learns_with_the_network_below_it():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (200, 2)).astype(np.float32)
    y = (np.sin(5 * x[:, 0]) > 0).astype(np.int32)
    head, constrain = train.unconstrain(gda.from_moments(np.eye(2, 8), np.eye(8), shared=True))
    weights = {"w": rng.normal(size=(2, 8)), "b": rng.normal(size=(1, 8)), "head": head}
    optimizer = optax.adam(0.05)

    def loss(weights):
        features = jnp.tanh(x @ weights["w"] + weights["b"])
        return train.discriminative_loss(constrain(weights["head"]), features, y)

    def step(carry, _):
        value, grad = jax.value_and_grad(loss)(carry[0])
        updates, state = optimizer.update(grad, carry[1])
        return (optax.apply_updates(carry[0], updates), state), value

    _, losses = jax.lax.scan(step, (weights, optimizer.init(weights)), length=200)
    assert losses[0] > 0.6 and losses[-1] < 0.05
