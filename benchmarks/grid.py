"""Fitting and scoring on a grid of sizes, beside scikit-learn's fastest solver and obvious JAX."""

import argparse
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.base import clone
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis, QuadraticDiscriminantAnalysis
from sklearn.naive_bayes import GaussianNB

import gdajax as gda
from benchmarks import obvious
from benchmarks.harness import Table, measure, ms, ratio, require_close

# Rows to fit, rows to score, features, classes.
SHAPES = [(10**6, 4 * 10**5, 64, 10), (10**5, 2 * 10**4, 256, 100), (10**6, 10**6, 8, 3)]
CHECKED_ROWS = 500
# scikit-learn's own float32 sums are off by about this much at a million rows.
AGREEMENT = {np.float32: 2e-2, np.float64: 1e-7}


class Family(NamedTuple):
    name: str
    options: dict
    peers: list
    """scikit-learn's solvers. LDA's `svd` is left out: it is the slowest on these shapes."""
    obvious_fit: Callable
    obvious_score: Callable
    fit_flops: Callable
    """The least arithmetic for a row, given d and K, with symmetry and triangles used."""
    score_flops: Callable


FAMILIES = [
    Family(
        "LDA",
        {"shared": True},
        [LinearDiscriminantAnalysis(solver=solver) for solver in ("lsqr", "eigen")],
        obvious.fit_lda,
        obvious.score_lda,
        lambda d, k: d * d,
        lambda d, k: 2 * d * k,
    ),
    Family(
        "QDA",
        {},
        [QuadraticDiscriminantAnalysis(solver=solver) for solver in ("eigen", "svd")],
        obvious.fit_qda,
        obvious.score_qda,
        lambda d, k: d * d,
        lambda d, k: k * d * d,
    ),
    Family(
        "naive Bayes",
        {"covariance": "diagonal"},
        [GaussianNB()],
        obvious.fit_naive_bayes,
        obvious.score_naive_bayes,
        lambda d, k: 4 * d,
        lambda d, k: 4 * d * k,
    ),
]


def make_data(n, d, k, dtype=np.float32, seed=0):
    """Shuffled, overlapping classes with their own means and scales, and correlated features."""
    rng = np.random.default_rng(seed)
    y = rng.integers(0, k, n).astype(np.int32)
    x = rng.standard_normal((n, d), dtype=dtype)
    x[:, 1:] += 0.3 * x[:, :-1]
    x *= rng.uniform(0.9, 1.1, (k, d)).astype(dtype)[y]
    x += (2 * rng.standard_normal((k, d)) / d**0.5).astype(dtype)[y]
    return x, y


def fastest_peer(family, x, y):
    """The timing of the solver that fits fastest; its result is the fitted estimator."""
    timings = [measure(clone(peer).fit, x, y) for peer in family.peers]
    return min(timings, key=lambda timing: timing.seconds)


def ceilings(dtype):
    """The machine's measured floating-point operations and bytes read, per second."""
    square, long = jnp.ones((2048, 2048), dtype), jnp.ones((2**14, 2**12), dtype)
    flops = 2 * 2048**3 / measure(jax.jit(jnp.matmul), square, square, runs=10).seconds
    return flops, long.nbytes / measure(jax.jit(lambda a: a.sum(1)), long, runs=10).seconds


class Cell(NamedTuple):
    work: str
    shape: str
    peer: float
    obvious: float | None
    device: float
    host: float
    compile: float
    floor: float


def _cells(family, x, y, num_scored, k, machine):
    (n, d), dtype = x.shape, x.dtype.type
    on_device, labels, queries = jnp.asarray(x), jnp.asarray(y), x[:num_scored]
    fit = functools.partial(gda.fit, num_classes=k, unbiased=False, **family.options)
    peer = fastest_peer(family, x, y)
    wanted = peer.result.predict_proba(x[:CHECKED_ROWS])

    def check(log_p, what):
        found = np.exp(np.asarray(log_p[:CHECKED_ROWS]))
        require_close(found, wanted, AGREEMENT[dtype], f"{what} {family.name} {x.shape}")

    def cell(work, rows, flops, peer, plain, device, host):
        floor = rows * max(flops(d, k) / machine[0], d * x.itemsize / machine[1])
        shape, first = f"{rows:,} × {d}, K={k}", device.first - device.seconds
        times = peer.seconds, plain and plain.seconds, device.seconds, host.seconds
        return Cell(f"{work} {family.name}", shape, *times, first, floor)

    device, host = measure(fit, on_device, labels), measure(fit, x, y)
    for timing in device, host:
        check(gda.log_posterior(timing.result, x[:CHECKED_ROWS]), "fit")
    plain, params = None, device.result
    # The obvious QDA fit holds n·K·d numbers at once.
    if family.options or x.nbytes * k < 3e9:
        plain = measure(jax.jit(family.obvious_fit, static_argnums=2), on_device, labels, k)
        model = plain.result
    else:
        model = params.counts, params.means, jnp.linalg.cholesky(params.covariances)
    yield cell("fit", n, family.fit_flops, peer, plain, device, host)

    on_device = jnp.asarray(queries)
    peer = measure(peer.result.predict_log_proba, queries)
    plain = measure(jax.jit(family.obvious_score), model, on_device)
    device = measure(gda.log_posterior, params, on_device)
    host = measure(gda.log_posterior, params, queries)
    for timing in plain, device, host:
        check(timing.result, "score")
    yield cell("score", num_scored, family.score_flops, peer, plain, device, host)


def _table(dtype):
    machine, cells = ceilings(dtype), []
    for n, num_scored, d, k in SHAPES:
        x, y = make_data(n, d, k, dtype)
        for family in FAMILIES:
            cells += _cells(family, x, y, num_scored, k, machine)
    cells.sort(key=lambda cell: cell.work)
    rows = [
        [c.work, c.shape, ms(c.peer), ms(c.obvious) if c.obvious else "too large", ms(c.device)]
        + [ratio(c.peer, c.device), ratio(c.peer, c.host)]
        + [ratio(c.obvious, c.device) if c.obvious else "", ratio(c.device, c.floor)]
        + [f"{c.compile:.1f}"]
        for c in cells
    ]
    gains = np.array([[c.peer / c.device, c.peer / c.host] for c in cells])
    for name, values in ("geometric mean", np.exp(np.log(gains).mean(0))), ("worst", gains.min(0)):
        rows.append(
            [f"**{name}**", "", "", "", "", *(f"**{ratio(v, 1)}**" for v in values), "", "", ""]
        )
    return Table(
        f"The grid in {dtype.__name__}",
        "Eager calls of `fit` and `log_posterior`, with all their checks, against scikit-learn's "
        "fastest solver and the jitted code in `benchmarks/obvious.py`. Posteriors are checked "
        "against scikit-learn's. The floor is the longer of reading the rows once, at the measured "
        f"{machine[1] / 1e9:.0f} GB/s, and the least arithmetic, with symmetry used, at "
        f"{machine[0] / 1e9:.0f} GFLOP/s.",
        ["work", "shape", "scikit-learn, ms", "obvious JAX, ms", "gdajax, ms", "gain"]
        + ["gain from NumPy", "gain on obvious", "over the floor", "compile, s"],
        rows,
    )


def run(dtypes=(np.float32, np.float64)):
    tables = []
    for dtype in dtypes:
        with jax.enable_x64(dtype is np.float64):
            tables.append(_table(dtype))
    return tables


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dtypes", nargs="*", default=["float32", "float64"])
    for table in run([np.dtype(name).type for name in parser.parse_args().dtypes]):
        print(table.markdown())
