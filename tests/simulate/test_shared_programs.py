"""A study compiles a method once, and gives what a plain loop over its data sets would."""

from functools import partial

import jax
import numpy as np
import pytest

import gdajax as gda
from gdajax._kernels.workers import takes_turns
from gdajax.select import tune_friedman
from gdajax.simulate import FailedFitWarning, bootstrap, random_model, study
from gdajax.simulate._schedule import SPARE_CELLS, size_groups
from tests.support import close, compilations

KEY, COUNT, TEST_SIZE = jax.random.key(5), 12, 40
TRUTH = random_model(jax.random.key(0), num_classes=2, num_features=3)
OPTIONS = {"replications": COUNT, "test_size": TEST_SIZE, "devices": jax.devices("cpu")[:1]}
NAIVE_BAYES = partial(gda.fit, num_classes=2, covariance="diagonal")


def sampler(key, n):
    x, y = gda.sample(key, TRUTH, n)
    return x - x.mean(0), y


def data_set(truth, size, number):
    """The rows of one replication, as the first release drew them."""
    key = jax.random.wrap_key_data(jax.random.bits(KEY, (2,), np.uint32))
    training, test, _, _ = jax.random.split(jax.random.fold_in(key, number), 4)
    draw = truth if callable(truth) else lambda key, n: gda.sample(key, truth, n)
    return draw(jax.random.fold_in(training, size), size), draw(test, TEST_SIZE)


def check_against_a_loop(truth, methods, sizes):
    result = study(KEY, truth, methods, sizes=sizes, **OPTIONS)
    for place, size in enumerate(sizes):
        for number in range(COUNT):
            training, (x, y) = data_set(truth, size, number)
            for row, method in enumerate(methods.values()):
                model = method(*training)
                expected = gda.metrics.brier_score(gda.log_posterior(model, x), y)
                close(result.values["brier"][row, place, number], expected, 2e-4)
                assert result.shrunk[row, place, number] == bool(model.fallback.any())
    return result


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::gdajax.FallbackWarning")
def test_fits_that_need_a_repair_get_it():
    result = check_against_a_loop(TRUTH, {"qda": partial(gda.fit, num_classes=2)}, (9, 50, 12))
    assert 0 < result.shrunk[0, 0].sum() < COUNT and not result.shrunk[0, 1].any()


@pytest.mark.slow
@pytest.mark.parametrize("truth", [TRUTH, sampler], ids=["model", "sampler"])
def test_methods_that_read_their_rows_or_their_count_get_the_real_ones(truth):
    methods = {
        "plain": lambda x, y: NAIVE_BAYES(x, y),
        "count": lambda x, y: NAIVE_BAYES(x, y, regularizer=gda.Ridge(30 / len(x))),
        "rows": lambda x, y: NAIVE_BAYES(x - x.mean(0), y),
    }
    check_against_a_loop(truth, methods, (20, 45))


@pytest.mark.slow
def test_a_tuner_is_padded_too():
    def tuned(x, y):
        return tune_friedman(x, y, num_classes=2, pooling=[0, 1], shrinkage=[0.1, 0.9])[0]

    with compilations() as names:
        study(KEY, TRUTH, {"tuned": tuned}, sizes=(25, 30, 45), **OPTIONS)
    assert names.count("jit(replications)") <= 3
    check_against_a_loop(TRUTH, {"tuned": tuned}, (25, 30, 45))


def test_sizes_truths_and_equal_methods_share_their_programs():
    def run(truth, sizes, prior):
        methods = {
            "partial": partial(gda.fit, covariance="spherical", class_prior=np.array(prior)),
            "lambda": lambda x, y: gda.fit(
                x, y, num_classes=2, covariance="spherical", class_prior=np.array(prior)
            ),
        }
        with compilations() as names:
            result = study(KEY, truth, methods, sizes=sizes, **OPTIONS)
        return result, names.count("jit(replications)")

    first, programs = run(TRUTH, (30, 40, 50, 61), [1.0, 1.0])
    assert programs == 3  # The keys, the rows and the method.
    other = random_model(jax.random.key(1), num_classes=2, num_features=3)
    assert run(other, (35, 45, 55, 61), [1.0, 1.0])[1] == 0
    skewed, programs = run(TRUTH, (30, 40, 50, 61), [1.0, 1e6])
    assert programs == 0 and (skewed.mean() > first.mean()).all()


@pytest.mark.slow
def test_strict_fits_fail_where_others_are_shrunk():
    methods = {"default": NAIVE_BAYES, "strict": partial(NAIVE_BAYES, strict=True)}
    with pytest.warns(FailedFitWarning, match="for 'strict'"):
        result = study(KEY, TRUTH, methods, sizes=(4, 5), **OPTIONS)
    assert result.shrunk[0].any() and (result.shrunk[0] == result.failed[1]).all()


def test_far_sizes_are_not_padded_to_one_length():
    sizes = [50, 100_000, 100, 1000, 95_000]
    assert size_groups(sizes, SPARE_CELLS // 10_000) == [[100_000, 95_000], [1000, 100, 50]]


@pytest.mark.slow
def test_a_resample_that_needs_a_repair_gets_it():
    x, y = np.random.default_rng(0).normal(size=(23, 2)), np.repeat([0, 1], [20, 3])

    def shrunk(x, y, weights):
        return NAIVE_BAYES(x, y, weights=weights).fallback.max()

    resample = partial(bootstrap, statistic=shrunk, x=x, y=y, replications=40)
    eager, traced = resample(KEY).draws, jax.jit(resample)(KEY).draws
    assert 0 < (eager > 0).sum() < 40
    close(eager, traced, 1e-6)


def test_only_large_batches_of_lapack_calls_take_turns():
    def turns(function, *shape):
        return takes_turns(jax.make_jaxpr(jax.jit(function))(np.zeros(shape, np.float32)))

    assert turns(jax.numpy.linalg.eigh, 100, 30, 30)
    assert not turns(jax.numpy.linalg.eigh, 300, 300) and not turns(jax.numpy.linalg.eigh, 4, 5, 5)
    assert not turns(lambda a: a @ a, 100, 30, 30)


@pytest.mark.slow
def test_threads_keep_the_float_type_and_the_order(x64):
    truth = gda.from_moments([[0.0], [2.0]], [1.0, 2.0], covariance="spherical")
    threaded, alone = (
        study(KEY, truth, {"nb": NAIVE_BAYES}, sizes=30, batch_size=size, **OPTIONS)
        for size in (2, 1)
    )
    close(threaded.values["brier"], alone.values["brier"], 1e-12)
