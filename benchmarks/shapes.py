"""Awkward shapes and label patterns, away from the grid."""

import functools

import jax.numpy as jnp
import numpy as np

import gdajax as gda
from benchmarks.grid import AGREEMENT, CHECKED_ROWS, FAMILIES, fastest_peer, make_data
from benchmarks.harness import Table, measure, ratio, require_close


def sorted_labels(x, y):
    order = np.argsort(y, kind="stable")
    return x[order], y[order]


def one_dominant_class(x, y):
    return x, np.where(np.arange(len(y)) % 100, 0, y)


# Rows to fit, rows to score, features, classes, and a change to the data.
CASES = [
    (2_003, 2_003, 13, 4, None),
    (31_337, 31_337, 23, 6, None),
    (333_331, 100_003, 37, 7, None),
    (333_331, 100_003, 37, 7, sorted_labels),
    (333_331, 100_003, 37, 7, one_dominant_class),
    (1_000_003, 1_000_003, 2, 2, None),
    (200_003, 5_003, 24, 1000, None),
    (20_011, 3_001, 1024, 5, None),
]


def gains(family, x, y, num_scored, k):
    fit = functools.partial(gda.fit, num_classes=k, unbiased=False, **family.options)
    peer, ours = fastest_peer(family, x, y), measure(fit, jnp.asarray(x), jnp.asarray(y))
    queries = x[:num_scored]
    peer_score = measure(peer.result.predict_log_proba, queries)
    score = measure(gda.log_posterior, ours.result, jnp.asarray(queries))
    found, wanted = (np.exp(timing.result[:CHECKED_ROWS]) for timing in (score, peer_score))
    require_close(found, wanted, AGREEMENT[np.float32], f"{family.name} {x.shape}")
    return [ratio(peer.seconds, ours.seconds), ratio(peer_score.seconds, score.seconds)]


def run():
    rows = []
    for n, num_scored, d, k, change in CASES:
        x, y = make_data(n, d, k)
        x, y = change(x, y) if change else (x, y)
        name = f"{n:,} × {d}, K={k:,}" + (
            f", {change.__name__.replace('_', ' ')}" if change else ""
        )
        cells = [cell for family in FAMILIES for cell in gains(family, x, y, num_scored, k)]
        rows.append([name, f"{num_scored:,}", *cells])
    columns = [f"{work} {family.name}" for family in FAMILIES for work in ("fit", "score")]
    method = (
        "Gains over scikit-learn's fastest solver, from float32 device arrays, as in the grid. "
        "The dominant class has 99% of the rows."
    )
    return [Table("Other shapes", method, ["shape", "rows scored", *columns], rows)]


if __name__ == "__main__":
    print(run()[0].markdown())
