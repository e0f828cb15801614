"""The way from rows to every result of a Gaussian model, under jit, vmap, scan and grad."""

import functools

import chex
import jax
import jax.flatten_util
import jax.numpy as jnp
import numpy as np
import pytest

import gdajax as gda
from experiments.data import base_data
from tests.support import (
    LDA,
    NAIVE_BAYES,
    QDA,
    central_difference,
    check_lowering,
    close,
    gaussian_posterior,
    over_kinds,
    random_data,
    scalar,
    textbook,
)

LOSS, KEY = np.r_[1 - np.eye(3), np.full((1, 3), 0.3)], 7
OBSERVED = np.array([True, True, False, True])

OF_MODEL = {
    "log_likelihood": gda.log_likelihood,
    "log_joint": gda.log_joint,
    "log_posterior": gda.log_posterior,
    "predict_proba": gda.predict_proba,
    "predict": gda.predict,
    "log_density": gda.log_density,
    "mahalanobis_sq": gda.mahalanobis_sq,
    "marginal": functools.partial(gda.log_posterior, observed=OBSERVED),
    "conditional_risk": lambda p, x: gda.conditional_risk(p, x, LOSS),
    "decide": lambda p, x: gda.decide(p, x, LOSS),
    "sample": lambda p, x: gda.sample(jax.random.key(KEY), p, 5)[0],
    "boundary": lambda p, x: gda.boundary(p, 0, 2),
    "whiten": lambda p, x: gda.whiten(p, x, 1),
    "ellipsoids": lambda p, x: gda.ellipsoids(p, 0.9).radii,
    "transform": lambda p, x: gda.transform(p, x[:2], x[2, :2]).covariances,
    "from_moments": lambda p, x: gda.log_joint(gda.from_moments(p.means, p.covariances), x),
}
OF_SHARED_MODEL = {
    "project": gda.project,
    "fisher_basis": lambda p, x: gda.fisher_basis(p),
    "reduce_rank": lambda p, x: gda.reduce_rank(p, 1).means,
}


def everything(params, x):
    table = OF_MODEL | (OF_SHARED_MODEL if params.shared else {})
    return {name: function(params, x) for name, function in table.items()}


def pipeline(kind):
    def run(x, y, weights):
        halves = [
            gda.summarize(x[s], y[s], weights=weights[s], num_classes=3, **kind)
            for s in (slice(45), slice(45, 90))
        ]
        return everything(gda.estimate(gda.merge(*halves)), x[:6])

    return run


def data_sets(count):
    xs, ys = map(np.stack, zip(*map(random_data, range(count)), strict=True))
    return xs, ys, np.random.default_rng(0).uniform(1.2, 2, ys.shape)


def assert_gradient_matches(function, *point):
    flat, rebuild = jax.flatten_util.ravel_pytree(point)
    value_and_slope = jax.jit(jax.value_and_grad(lambda v: scalar(function(*rebuild(v)))))
    slope = value_and_slope(flat)[1]
    for seed in range(2):
        direction = np.random.default_rng(seed).normal(size=flat.shape)
        expected = central_difference(lambda v: value_and_slope(v)[0], flat, direction)
        close(slope @ direction, expected, 1e-6, rtol=1e-6)


@pytest.mark.slow
@over_kinds([QDA, LDA, NAIVE_BAYES])
def test_vmap_equals_a_loop(kind):
    mapped = jax.jit(jax.vmap(pipeline(kind)))
    for batch in data_sets(2), [array[2:] for array in data_sets(4)]:
        with jax.numpy_rank_promotion("raise"):
            results = jax.tree.map(np.asarray, mapped(*batch))
        for i, one in enumerate(zip(*batch, strict=True)):
            chex.assert_trees_all_close(
                jax.tree.map(lambda a, i=i: a[i], results),
                pipeline(kind)(*one),
                atol=5e-4,
                rtol=1e-4,
            )


@pytest.mark.slow
@over_kinds([QDA, LDA, NAIVE_BAYES])
def test_new_values_and_near_row_counts_trace_nothing_and_far_ones_do(kind, caplog):
    def traces(x, y, weights):
        caplog.clear()
        with jax.log_compiles():
            gda.log_posterior(gda.fit(x, y, weights=weights, **kind), x)
            pipeline(kind)(x, y, weights)
        return caplog.text.count("Finished tracing")

    first, second = zip(*data_sets(2), strict=True)
    traces(*first)
    assert traces(*second) == 0
    assert traces(*(np.r_[array, array[:1]] for array in second)) == 0
    assert traces(*(np.concatenate([array] * 30) for array in second)) > 0


@pytest.mark.slow
@over_kinds()
def test_gradients_with_respect_to_rows_and_weights(kind, x64):
    x, y, weights = (array[0] for array in data_sets(1))
    if kind in (QDA, LDA):
        assert_gradient_matches(lambda x, w: pipeline(kind)(x, y, w), x, weights)
    else:
        assert_gradient_matches(
            lambda x, w: gda.log_joint(gda.fit(x, y, weights=w, **kind), x), x, weights / 90
        )


@pytest.mark.slow
@over_kinds([QDA, LDA, NAIVE_BAYES])
def test_gradients_with_respect_to_parameters(kind, x64):
    x, y = random_data()
    assert_gradient_matches(
        lambda p: (gda.log_posterior(p, x), gda.log_density(p, x)), gda.fit(x, y, **kind)
    )


@pytest.mark.slow
def test_gradients_with_respect_to_settings(x64):
    for x, y in random_data(), random_data(n=15, d=140):

        def run(pooling, shrinkage, x=x, y=y):
            return (
                gda.log_joint(gda.fit(x, y, regularizer=gda.Friedman(pooling, shrinkage)), x + 1)
                / 100
            )

        assert_gradient_matches(run, 0.3, 0.2)


@pytest.mark.slow
def test_gradients_at_the_identity_and_second_derivatives(x64):
    x, y = random_data()

    def run(root):
        params = gda.from_moments(x[:3], root @ root.T, shared=True)
        return scalar((gda.log_joint(params, x[:5]), gda.project(params, x[:5])))

    assert_gradient_matches(jax.grad(run), np.eye(4))
    volume = jax.grad(
        lambda c: jnp.log(gda.ellipsoids(gda.from_moments(x[:1], c[None])).radii).sum()
    )
    close(volume(np.eye(4)), np.eye(4) / 2, 1e-10)


@pytest.mark.slow
@over_kinds([QDA, LDA])
def test_few_shot_training_with_dead_features_and_an_empty_class(kind):
    (x, y), (queries, truth) = base_data(0, 5, 64), base_data(1, 5, 64)
    live = np.arange(64) % 7 != 3

    def loss(x):
        log_p = gda.log_posterior(gda.fit(x, y, num_classes=4, **kind), queries * live)
        return -log_p[np.arange(15), truth].mean()

    gradient = jax.jit(jax.grad(loss))((x * live).astype(np.float32))
    assert np.isfinite(gradient).all() and gradient[:, live].all() and not gradient[:, ~live].any()
    with jax.enable_x64(True):
        assert_gradient_matches(lambda x: loss(x * live), x)


@pytest.mark.slow
def test_nested_vmap_and_scan_and_batched_read_outs():
    xs, ys, _ = data_sets(2)
    counts = np.random.default_rng(0).integers(1, 4, (3, 90))

    def fit(x, y, weights):
        return gda.fit(x, y, weights=weights, num_classes=3)

    many = jax.vmap(jax.vmap(fit, (None, None, 0)), (0, 0, None))(xs, ys, counts)
    scanned = jax.lax.scan(
        lambda _, one: (None, jax.vmap(gda.predict_proba, (0, None))(one, xs[0])), None, many
    )[1]
    diagnosis = gda.diagnose(many)
    for i, j in np.ndindex(2, 3):
        moments = textbook(xs[i].repeat(counts[j], 0), ys[i].repeat(counts[j]))
        for found, wanted in zip(
            (many.class_prior, many.means, many.covariances), moments, strict=True
        ):
            close(found[i, j], wanted, 1e-5)
        close(scanned[i, j], gaussian_posterior(*moments, xs[0]), 5e-4)
        assert diagnosis.counts[i, j].sum() == counts[j].sum()
    assert "batch=(2, 3)" in repr(many)
    with pytest.raises(ValueError, match="batch axes"):
        gda.predict(many, xs[0])


def test_eager_calls_compile_once_for_a_shape(caplog):
    def run(seed):
        x, y = random_data(seed)
        return gda.decide(
            gda.fit(x, y, regularizer=gda.Ridge(0.1 * seed), class_prior=[seed, 1, 1]),
            x,
            seed * LOSS,
        )

    with jax.log_compiles():
        run(1)
        assert "Compiling" in caplog.text
        caplog.clear()
        run(2)
        assert "Compiling" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((90, 4), QDA),
        ((90, 4), LDA),
        ((10**6, 4), NAIVE_BAYES),
        ((10**5, 64), QDA),
        ((20, 200), LDA | {"regularizer": gda.LedoitWolf()}),
        ((20, 30), {"covariance": gda.LowRank(2)}),
    ],
    ids=str,
)
def test_lowers_for_accelerators_at_full_precision(shape, options):
    def run(x, y):
        params = gda.fit(x, y, num_classes=3, **options)
        return everything(params, x) if shape == (90, 4) else gda.log_posterior(params, x)

    arguments = jax.ShapeDtypeStruct(shape, np.float32), jax.ShapeDtypeStruct(shape[:1], np.int32)
    check_lowering(run, *arguments)
