"""Whole jobs on a GPU, cold and warm, beside the same jobs on that machine's processors."""

import os
from functools import partial

import jax

import gdajax as gda
from benchmarks import cold, curves
from benchmarks.harness import Table, in_new_process, require_close


def mixture(x, y):
    options = {"num_components": 4, "num_restarts": 1, "max_steps": 50, "tolerance": 0}
    return gda.fit_mixture(jax.random.key(0), x, y, **options)[1].log_likelihood / len(x)


def student(x, y):
    return gda.fit_student(x, y, max_steps=20, tolerance=0)[1].log_likelihood / len(x)


def best(x, y):
    return gda.metrics.error_rate(gda.log_posterior(gda.select.best(x, y)[0], x), y)


def gibbs(x, y):
    options = {"df": 5, "num_warmup": 50, "num_draws": 50, "progress_bar": False}
    return gda.bayes.gibbs(jax.random.key(0), x, y, **options)[0].means.mean((0, 1))


def drawn_curve():
    return lambda: curves.curve(0).mean()


# Each makes its job. The results of the two devices must agree within the tolerance.
JOBS = {
    "learning curve": (cold.JOBS["curve"], 0.005),
    "learning curve from drawn statistics": (drawn_curve, 0.005),
    "`jit` of QDA's fit and scores, 210 × 7": (cold.JOBS["jit"], 1e-3),
    "few-shot gradient": (cold.JOBS["few-shot"], 1e-3),
    "39 lengths, eagerly": (cold.JOBS["lengths"], None),
    "`fit_mixture`, 10⁶ × 32, 50 steps": (partial(cold.on_rows, mixture, (10**6, 32, 5)), 0.01),
    "`fit_student`, 10⁶ × 32, 20 steps": (partial(cold.on_rows, student, (10**6, 32, 5)), 0.01),
    "`select.best`, 20,000 × 100": (partial(cold.on_rows, best, (20_000, 100, 5)), 0.005),
    "`bayes.gibbs` of t classes, 10⁵ × 16, 100 sweeps": (
        partial(cold.on_rows, gibbs, (10**5, 16, 5)),
        0.01,
    ),
}


def first_and_second(name):
    *times, result = cold.twice(JOBS[name][0])
    return *times, result, jax.devices()[0].device_kind


def row(name):
    runs = []
    for platform in "cuda", "cpu":
        os.environ["JAX_PLATFORMS"] = platform
        runs.append(in_new_process(first_and_second, name))
    (first, second, result, kind), (cpu_first, cpu_second, expected, _) = runs
    if JOBS[name][1] is not None:
        require_close(result, expected, JOBS[name][1], name)
    times = f"{first:.1f}", f"{second:.2g}", f"{cpu_first:.1f}", f"{cpu_second:.2g}"
    return [name, *times, cold.compared(second, cpu_second)], kind


def run():
    """No table unless JAX has a GPU."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    if in_new_process(jax.default_backend) != "gpu":
        return []
    rows, kinds = zip(*map(row, JOBS), strict=True)
    method = (
        f"One {kinds[0]} against the {os.cpu_count()} processor cores beside it, in float32. Each "
        "job runs twice in one new process for each device, and the two results are compared. The "
        "jobs without a shape are [those above](#whole-jobs-from-a-fresh-process). The last four "
        "have five classes and start from NumPy rows, and the mixture has four components a class."
    )
    columns = ["job", "GPU cold, s", "GPU warm, s", "CPU cold, s", "CPU warm, s", "the GPU, warm"]
    return [Table("Whole jobs on a GPU", method, columns, list(rows))]
