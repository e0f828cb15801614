"""`select.best` beside tuned logistic regression: errors, log-losses and times."""

from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.harness import Table, measure
from experiments import prediction
from experiments.data import REFERENCE

COLUMNS = ["problem", "rows × columns, classes", "error", "peer", "log-loss", "peer"]
COLUMNS += ["fit, s", "peer", "first fit, s"]
FORMATS = ".3f", ".3f", ".3f", ".3f", ".2f", ".2f", ".1f"


def compare(title, method, problems):
    rows, figures = [], []
    for name, x, y, *test in problems:
        timed = partial(measure, runs=2, budget=np.inf)
        ours, peers = timed(prediction.fit_best, x, y), [timed(prediction.fit_logistic, x, y)]
        with threadpool_limits(1):
            peers.append(timed(prediction.fit_logistic, x, y))
        timings = ours, min(peers, key=lambda timing: timing.seconds)
        errors, losses = zip(
            *(prediction.error_and_loss(t.result, *test) for t in timings), strict=True
        )
        figures.append([*errors, *losses, *(t.seconds for t in timings), timings[0].first])
        shape = f"{len(x):,} × {x.shape[1]:,}, {y.max() + 1}"
        rows.append([name.removeprefix("more/"), shape, *map(format, figures[-1], FORMATS)])
    summary = *np.mean(figures, 0)[:4], *np.sum(figures, 0)[4:]
    rows.append(["**mean; total time**", "", *map(format, summary, FORMATS)])
    return Table(title, method, COLUMNS, rows)


def run():
    if not REFERENCE.is_dir():
        return []
    suite = (
        "`select.best` with its defaults, from NumPy rows to a float32 model. The peer is "
        '`StandardScaler` and `LogisticRegressionCV(cv=5, scoring="neg_log_loss", max_iter=1000)`. '
        "A number after a name is the count of training rows that are kept of each class, the "
        "first ones. A set without a split of its own is tested on every third row of each class. "
        "Both sides get the best of two fits after the first. The peer gets two more with one BLAS "
        "thread, which is several times quicker for it on the widest sets. "
        "Our first fit includes compilation, "
        "less what earlier problems have compiled. The candidates and the blend were developed on "
        "these problems, with no setting for any one of them."
    )
    others = (
        "The same comparison on data sets of the UCI repository, as KEEL distributes them, without "
        "their incomplete rows; and on a sample of MNIST (LeCun, Cortes and Burges). No choice in "
        "the method was based on those marked †."
    )
    return [
        compare("The automatic choice", suite, prediction.suite()),
        compare("The automatic choice on other data", others, prediction.other_problems()),
    ]
