"""A learning curve from drawn statistics, beside a scikit-learn loop."""

import time

import jax
import numpy as np
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis, QuadraticDiscriminantAnalysis
from threadpoolctl import threadpool_limits

from benchmarks.harness import Table, in_new_process, measure, ratio, require_close
from gdajax.simulate import of_stats, random_model, study

FEATURES, REPLICATIONS, TEST_SIZE, LOOPED = 10, 10_000, 1000, 25
SIZES = np.geomspace(50, 100_000, 10).round().astype(int).tolist()


def the_truth():
    return random_model(jax.random.key(0), num_classes=2, num_features=FEATURES, separation=2.0)


def curve(test_size):
    methods = {"LDA": of_stats(shared=True), "QDA": of_stats()}
    options = {"sizes": SIZES, "replications": REPLICATIONS, "test_size": test_size}
    return study(jax.random.key(1), the_truth(), methods, progress=False, **options)


def ours(test_size):
    jax.block_until_ready(jax.device_put(0))
    seconds, first, result = measure(curve, test_size, runs=2, budget=60)
    return seconds, first, result.mean()


def loop(means, roots, solvers, count):
    """The errors `(replication, size, method)`, and the seconds that a replication takes."""
    rng = np.random.default_rng(0)

    def draw(size):
        first = rng.binomial(size, 0.5)
        counts = first, size - first
        parts = (
            rng.standard_normal((n, FEATURES)) @ r + m
            for n, r, m in zip(counts, roots, means, strict=True)
        )
        return np.concatenate(list(parts)), np.repeat([0, 1], counts)

    def errors(training, x, y):
        models = (
            LinearDiscriminantAnalysis(solver=solvers[0]),
            QuadraticDiscriminantAnalysis(solver=solvers[1]),
        )
        return [(model.fit(*training).predict(x) != y).mean() for model in models]

    start = time.perf_counter()
    found = [[errors(draw(n), *test) for n in SIZES] for test in map(draw, [TEST_SIZE] * count)]
    return np.array(found), (time.perf_counter() - start) / count


def fastest_loop():
    truth = the_truth()
    moments = np.float64(truth.means), np.linalg.cholesky(np.float64(truth.covariances)).mT
    runs = []
    for threads in 1, None:
        with threadpool_limits(threads):
            runs += [loop(*moments, pair, LOOPED) for pair in (("lsqr", "eigen"), ("svd", "svd"))]
    return min(runs, key=lambda run: run[1])


def run():
    errors, each = fastest_loop()
    looped, rows = each * REPLICATIONS, []
    for name, test_size in ("exact errors", 0), ("with Brier scores and log-losses", TEST_SIZE):
        seconds, first, means = in_new_process(ours, test_size)
        bounds = 5 * errors.std(0) / LOOPED**0.5
        require_close((means.T - errors.mean(0)) / bounds, 0, 1, "the mean errors")
        rows.append(
            [name, f"{first:.1f}", f"{seconds:.2f}", ratio(looped, first), ratio(looped, seconds)]
        )
    method = (
        f"LDA and QDA for two classes and {FEATURES} features, at {len(SIZES)} sizes from "
        f"{SIZES[0]} to {SIZES[-1]:,}, with {REPLICATIONS:,} replications, by "
        f"`simulate.of_stats` in float32. The second row also scores {TEST_SIZE:,} test rows. The "
        "scikit-learn loop draws rows, fits with its fastest solvers and thread count, and counts "
        f"errors on that many test rows. It is timed on {LOOPED} replications and scaled, to "
        f"{looped:,.0f} s; the mean errors are checked against its. Cold is the first run in a new "
        "process in which JAX has started."
    )
    columns = ["measures", "cold (s)", "warm (s)", "cold gain", "warm gain"]
    return [Table("A learning curve from drawn statistics", method, columns, rows)]
