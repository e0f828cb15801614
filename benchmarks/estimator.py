"""The grid through `GaussianClassifier`, from NumPy arrays, beside scikit-learn's estimators."""

import argparse

import numpy as np
from sklearn.base import clone
from sklearn.datasets import load_iris

from benchmarks.grid import AGREEMENT, CHECKED_ROWS, FAMILIES, SHAPES, fastest_peer, make_data
from benchmarks.harness import Table, measure, ms, ratio, require_close
from gdajax.sklearn import GaussianClassifier

COLUMNS = ["work", "shape", "scikit-learn, ms", "gdajax, ms", "gain", "compile, s"]


def _row(work, shape, peer, ours):
    times = [ms(peer.seconds), ms(ours.seconds), ratio(peer.seconds, ours.seconds)]
    return [work, shape, *times, f"{ours.first - ours.seconds:.1f}"]


def _cells(family, x, y, queries, peer, runs):
    """The fit and the score, each as the work, its shape, and the two timings."""
    ours = measure(GaussianClassifier(unbiased=False, **family.options).fit, x, y, runs=runs)
    width = f"× {x.shape[1]}, K={len(ours.result.classes_)}"
    yield f"fit {family.name}", f"{len(x):,} {width}", peer, ours
    peer, ours = (
        measure(timing.result.predict_log_proba, queries, runs=runs) for timing in (peer, ours)
    )
    rows = np.linspace(0, len(queries) - 1, CHECKED_ROWS, dtype=int)
    found, wanted = (np.exp(timing.result[rows]) for timing in (ours, peer))
    require_close(found, wanted, AGREEMENT[x.dtype.type], f"{family.name} {x.shape}")
    yield f"score {family.name}", f"{len(queries):,} {width}", peer, ours


def _grid(dtype, shapes):
    cells = []
    for n, num_scored, d, k in shapes:
        x, y = make_data(n, d, k, dtype)
        for family in FAMILIES:
            cells += _cells(family, x, y, x[:num_scored], fastest_peer(family, x, y), runs=50)
    gains = np.array([peer.seconds / ours.seconds for *_, peer, ours in cells])
    rows = [_row(*cell) for cell in sorted(cells, key=lambda cell: cell[0])]
    for name, gain in ("geometric mean", np.exp(np.log(gains).mean())), ("worst", gains.min()):
        rows.append([f"**{name}**", "", "", "", f"**{ratio(gain, 1)}**", ""])
    return Table(
        f"The estimator in {dtype.__name__}",
        "`GaussianClassifier.fit` and `predict_log_proba` against scikit-learn's fastest solver, "
        "from NumPy arrays to NumPy arrays, with validation and label encoding. Probabilities are "
        "checked against scikit-learn's.",
        COLUMNS,
        rows,
    )


def _small_calls():
    x, y = load_iris(return_X_y=True)
    rows = []
    for family in FAMILIES:
        peers = (measure(clone(peer).fit, x, y, runs=200) for peer in family.peers)
        peer = min(peers, key=lambda timing: timing.seconds)
        rows += [_row(*cell) for cell in _cells(family, x, y, x[:1], peer, runs=200)]
    method = "The same calls on iris in float64, where the cost of a call is all there is."
    return Table("The estimator on small inputs", method, COLUMNS, rows)


def run(dtypes=(np.float32,), shapes=SHAPES):
    return [*(_grid(dtype, shapes) for dtype in dtypes), _small_calls()]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dtypes", nargs="*", default=["float32"])
    for table in run([np.dtype(name).type for name in parser.parse_args().dtypes]):
        print(table.markdown())
