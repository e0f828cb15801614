"""Classify real data with the six kinds of covariance, then run a small study under `vmap`."""

import itertools
import time

import jax
import numpy as np
from sklearn.datasets import load_wine

import gdajax as gda

KINDS = list(itertools.product(["full", "diagonal", "spherical"], [False, True]))


def classify_wine():
    x, y = load_wine(return_X_y=True)
    test = np.arange(len(y)) % 3 == 0
    print(f"Wine in its raw units: {(~test).sum()} training rows and {test.sum()} test rows\n")
    print(f"{'covariance':<12}{'shared':<8}{'accuracy':>9}{'log-loss':>10}")
    for covariance, shared in KINDS:
        params = gda.fit(x[~test], y[~test], covariance=covariance, shared=shared)
        log_p = np.asarray(gda.log_posterior(params, x[test]))
        accuracy = (log_p.argmax(1) == y[test]).mean()
        loss = -np.take_along_axis(log_p, y[test, None], 1).mean()
        print(f"{covariance:<12}{shared!s:<8}{accuracy:>9.3f}{loss:>10.3f}")


def compare_lda_with_qda(replications=2000, rows=60):
    means, variances = [[0, 0, 0, 0], [1, 1, 0, 0]], [[1, 1, 1, 1], [1, 1, 4, 4]]
    truth = gda.from_moments(means, variances, covariance="diagonal")
    x_test, y_test = gda.sample(jax.random.key(0), truth, 1000)

    @jax.jit
    @jax.vmap
    def error_rates(key):
        x, y = gda.sample(key, truth, rows)
        models = [gda.fit(x, y, num_classes=2, shared=shared) for shared in (True, False)]
        return [(gda.predict(model, x_test) != y_test).mean() for model in models]

    keys = jax.random.split(jax.random.key(1), replications)
    jax.block_until_ready(error_rates(keys))
    start = time.perf_counter()
    lda, qda = np.asarray(error_rates(keys))
    seconds = time.perf_counter() - start
    print(
        f"\n{replications} simulated data sets of {rows} rows, in {seconds:.2f} s once compiled\n"
    )
    for name, errors in ("LDA", lda), ("QDA", qda):
        print(f"{name} test error: {errors.mean():.3f}, with sd {errors.std():.3f} over data sets")
    print(f"The true model: {(gda.predict(truth, x_test) != y_test).mean():.3f}")


if __name__ == "__main__":
    classify_wine()
    compare_lda_with_qda()
