"""Small calls, the first compilation and the import."""

import functools
import subprocess
import sys
import time

import jax.numpy as jnp
import numpy as np
from sklearn.base import clone
from sklearn.datasets import load_iris

import gdajax as gda
from benchmarks.grid import FAMILIES
from benchmarks.harness import Table, in_new_process, measure, ms, ratio, require_close

IMPORT = """
import time, jax
start = time.perf_counter()
import gdajax
print(time.perf_counter() - start)
"""


def first_calls(options):
    x, y = load_iris(return_X_y=True)
    (jnp.zeros(1) + 1).block_until_ready()
    start = time.perf_counter()
    gda.predict(gda.fit(x, y, **options), x).block_until_ready()
    return time.perf_counter() - start


def run():
    (x, y), rows = load_iris(return_X_y=True), []
    for family in FAMILIES:
        peers = (measure(clone(peer).fit, x, y, runs=300) for peer in family.peers)
        peer = min(peers, key=lambda timing: timing.seconds)
        ours = measure(functools.partial(gda.fit, unbiased=False, **family.options), x, y, runs=300)
        peer_score = measure(peer.result.predict_log_proba, x[70:71], runs=300)
        score = measure(gda.log_posterior, ours.result, x[70:71], runs=300)
        require_close(np.exp(score.result), np.exp(peer_score.result), 5e-4, family.name)
        first = min(in_new_process(first_calls, family.options) for _ in range(3))
        row = [family.name]
        for theirs, own in (peer, ours), (peer_score, score):
            row += [ms(own.seconds), ratio(theirs.seconds, own.seconds)]
        rows.append([*row, f"{first:.2f}"])
    imported = min(float(subprocess.check_output([sys.executable, "-c", IMPORT])) for _ in range(5))
    method = (
        "Eager calls on iris from NumPy, against scikit-learn's fastest solver. The first calls "
        "are `fit` and `predict` with their compilation, in a new process whose JAX has started. "
        f"`import gdajax` adds {imported:.3f} s to `import jax`."
    )
    columns = ["model", "fit, ms", "gain", "score one row, ms", "gain", "first calls, s"]
    return [Table("Small calls", method, columns, rows)]


if __name__ == "__main__":
    print(run()[0].markdown())
