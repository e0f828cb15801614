"""The first call of Gibbs sampling in a process."""

import functools

import jax
import numpy as np
from sklearn.datasets import load_iris

import gdajax as gda
from benchmarks.cold import twice
from benchmarks.harness import Table, in_new_process

ON_IRIS = {
    "every default": {},
    "`num_components=2`": {"num_components": 2},
    "`df=None`": {"df": None},
    "`labeled=` a third of the rows": {"labeled": np.arange(150) % 3 == 0},
}


def on_iris(options):
    x, y = load_iris(return_X_y=True)
    return lambda: (
        gda.bayes.gibbs(jax.random.key(0), x, y, progress_bar=False, **options)[1].min_ess
    )


def first_call(name):
    runs = [in_new_process(twice, functools.partial(on_iris, ON_IRIS[name])) for _ in range(3)]
    first, second, ess = np.min(runs, 0)
    return [name, f"{first:.1f}", f"{second:.2f}", f"{ess:,.0f}"]


def run():
    cold = Table(
        "Gibbs sampling from a fresh process",
        "`bayes.gibbs` on iris, once JAX has started: the best of three processes. Iris has one "
        "mode in each class, so two components mix poorly, and that call warns. The time is "
        "nearly all compilation, which takes up to twice as long while the shared host is busy.",
        ["options", "first call, s", "second call, s", "least ESS"],
        [first_call(name) for name in ON_IRIS],
    )
    return [cold]


if __name__ == "__main__":
    for table in run():
        print(table.markdown())
