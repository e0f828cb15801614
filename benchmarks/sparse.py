"""Time and memory on SciPy's sparse matrices."""

import functools
import warnings

import numpy as np
from scipy import sparse
from sklearn.naive_bayes import GaussianNB, MultinomialNB
from sklearn.neighbors import NearestCentroid

import gdajax as gda
from benchmarks.harness import (
    Table,
    in_new_process,
    measure,
    ms,
    peak_gigabytes,
    ratio,
    require_close,
)

CLASSES, DENSITY = 20, 1e-3
NAIVE_BAYES = {"covariance": "diagonal"}
CENTROIDS = {"covariance": "spherical", "shared": True}


def make_data(n, d):
    """Float64 CSR rows. A tenth of a row's entries lie in columns that its class favours."""
    rng, each = np.random.default_rng(0), round(DENSITY * d)
    y, columns = np.arange(n) % CLASSES, rng.integers(d, size=(n, each), dtype=np.int32)
    favoured = columns[:, ::10]
    favoured += (y[:, None] - favoured % CLASSES).astype(np.int32)
    starts = np.arange(0, columns.size + 1, each, dtype=np.int32)
    x = sparse.csr_array((rng.gamma(2, size=columns.size), columns.ravel(), starts), (n, d))
    x.sum_duplicates()
    return x, y


def functions(options):
    return functools.partial(gda.fit, **options), gda.predict


def estimator(make, **options):
    return lambda x, y: make(**options).fit(x, y), lambda model, x: model.predict(x)


def gaussian_classifier(**options):
    return gda.sklearn.GaussianClassifier(**options)


METHODS = {
    "naive Bayes": functions(NAIVE_BAYES),
    "naive Bayes, the estimator": estimator(gaussian_classifier, **NAIVE_BAYES),
    "diagonal LDA": functions(NAIVE_BAYES | {"shared": True}),
    "nearest centroid": functions(CENTROIDS),
    "scikit-learn's `MultinomialNB`": estimator(MultinomialNB),
}


def large(name):
    warnings.simplefilter("ignore", gda.FallbackWarning)
    (x, y), (fit, predict) = make_data(10**5, 10**5), METHODS[name]
    fitting = measure(fit, x, y, runs=3)
    scoring = measure(predict, fitting.result, x, runs=3)
    return fitting.seconds, scoring.seconds, fitting.first + scoring.first, peak_gigabytes()


def large_data():
    results = {name: in_new_process(large, name) for name in METHODS}
    peer = sum(results["scikit-learn's `MultinomialNB`"][:2])
    return Table(
        "Sparse data",
        f"`fit` and `predict` on 10⁵ × 10⁵ in {CLASSES} classes, with 0.1% non-zeros in float64: "
        "0.12 GB, or 80 GB dense. Memory is the peak of the whole process. `GaussianNB` refuses "
        "sparse rows. `MultinomialNB` is another model, with one sparse product to fit and one to "
        "score, so it marks the floor.",
        ["model", "fit, ms", "predict, ms", "time over the floor", "first calls, s", "memory, GB"],
        [
            [name, ms(fit), ms(score), ratio(fit + score, peer), f"{first:.1f}", f"{peak:.2f}"]
            for name, (fit, score, first, peak) in results.items()
        ],
    )


def same_model():
    warnings.simplefilter("ignore")
    x, y = make_data(5_000, 10_000)
    # GaussianNB adds a share of the largest variance to every variance.
    cells, smoothing = x.toarray(), 1e-2
    added = smoothing * cells.var(0).max()

    def smoothed(moments):
        raised = moments.covariance.add_diagonal(np.full(CLASSES, added), np.ones(x.shape[1]))
        return moments.replace(covariance=raised)

    cases = {
        "`GaussianNB`, on the dense array": (
            GaussianNB(var_smoothing=smoothing),
            cells,
            NAIVE_BAYES | {"regularizer": smoothed, "unbiased": False},
        ),
        "`NearestCentroid`, on the sparse one": (NearestCentroid(), x, CENTROIDS),
    }
    rows = []
    for name, (model, given, options) in cases.items():
        peer = measure(lambda m, rows: m.fit(rows, y).predict(rows), model, given, runs=1)
        own = gaussian_classifier(**options)
        ours = measure(lambda m: m.fit(x, y).predict(x), own)
        require_close(ours.result, peer.result, 0, name)
        rows.append([name, ms(peer.seconds), ms(ours.seconds), ratio(peer.seconds, ours.seconds)])
    return Table(
        "Sparse data against the same models",
        "The estimator's `fit` and `predict` on 5,000 × 10,000 of the same kind, which the peers "
        "can hold. Every row gets the peer's label.",
        ["peer", "scikit-learn, ms", "gdajax, ms", "gain"],
        rows,
    )


def run():
    return [large_data(), same_model()]


if __name__ == "__main__":
    for table in run():
        print(table.markdown())
