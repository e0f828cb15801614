"""Many small data sets beside a scikit-learn loop and obvious JAX; Friedman's table; memory."""

import functools
import time

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis

import gdajax as gda
from benchmarks import obvious
from benchmarks.harness import (
    Table,
    in_new_process,
    measure,
    ms,
    peak_gigabytes,
    ratio,
    require_close,
)
from gdajax.select import tune_friedman
from gdajax.simulate import batched, friedman_setting, random_model, study

COUNT, ROWS, FEATURES, CLASSES = 10_000, 100, 10, 3
LOOPED = 500

# Mean test errors by an independent implementation, good to about 0.01.
INDEPENDENT = {6: (0.11, 0.13), 10: (0.13, 0.17), 20: (0.15, 0.25), 40: (0.19, None)}

QDA = functools.partial(gda.fit, num_classes=CLASSES, unbiased=False)


def scikit_learn_loop(solver, xs, ys):
    pairs = zip(xs, ys, strict=True)
    fits = (QuadraticDiscriminantAnalysis(solver=solver).fit(x, y) for x, y in pairs)
    return np.stack([fitted.predict(x) for fitted, x in zip(fits, xs, strict=True)])


def obvious_labels(x, y):
    return obvious.score_qda(obvious.fit_qda(x, y, CLASSES), x).argmax(-1)


def our_labels(x, y):
    return gda.predict(QDA(x, y), x)


def obvious_replication(means, lowers, key):
    """Draw training and test rows, fit, and take the three metrics that `study` takes."""
    label_key, row_key = jax.random.split(key)
    y = jax.random.randint(label_key, (2 * ROWS,), 0, CLASSES)
    noise = jax.random.normal(row_key, (2 * ROWS, FEATURES))
    x = means[y] + jnp.einsum("kij,nj->nki", lowers, noise)[jnp.arange(2 * ROWS), y]
    log_p = obvious.score_qda(obvious.fit_qda(x[:ROWS], y[:ROWS], CLASSES), x[ROWS:])
    hot = jax.nn.one_hot(y[ROWS:], CLASSES)
    brier = ((jnp.exp(log_p) - hot) ** 2).sum(-1).mean()
    return (log_p.argmax(-1) != y[ROWS:]).mean(), brier, -(log_p * hot).sum(-1).mean()


def many_data_sets():
    truth = random_model(jax.random.key(0), num_classes=CLASSES, num_features=FEATURES)
    keys = jax.random.split(jax.random.key(1), COUNT)
    xs, ys = batched(lambda key: gda.sample(key, truth, ROWS))(keys)

    host = np.asarray(xs[:LOOPED]), np.asarray(ys[:LOOPED])
    loops = [measure(scikit_learn_loop, solver, *host) for solver in ("svd", "eigen")]
    loop = min(loops, key=lambda timing: timing.seconds)
    looped = loop.seconds * COUNT / LOOPED
    plain = measure(jax.jit(jax.vmap(obvious_labels)), xs, ys)
    given = {
        "obvious `jax.vmap`": plain,
        "`jax.vmap` of `fit` and `predict`": measure(jax.jit(jax.vmap(our_labels)), xs, ys),
        "`simulate.batched` of the same": measure(batched(our_labels), xs, ys),
    }
    for name, timing in given.items():
        require_close((timing.result[:LOOPED] != loop.result).mean(), 0, 1e-4, name)

    moments = truth.means, jnp.linalg.cholesky(truth.covariances)
    drawing = measure(jax.jit(jax.vmap(obvious_replication, (None, None, 0))), *moments, keys)
    options = {"sizes": ROWS, "test_size": ROWS, "replications": COUNT, "progress": False}
    whole = measure(lambda: study(jax.random.key(1), truth, {"qda": QDA}, **options))
    for metric, values in zip(("error", "brier"), drawing.result, strict=False):
        bound = 6 * whole.result.standard_error(metric).item()
        require_close(whole.result.mean(metric), np.nanmean(values), bound, f"study's {metric}")

    def row(name, timing, peer):
        ratios = ratio(looped, timing.seconds), ratio(peer.seconds, timing.seconds)
        return [name, ms(timing.seconds), *ratios, f"{timing.first - timing.seconds:.1f}"]

    return Table(
        "Ten thousand small data sets",
        f"QDA, fitted to each of {COUNT:,} data sets of {ROWS} rows, {FEATURES} features and "
        f"{CLASSES} classes, and used to label {ROWS} rows, in float32. The loop is timed on "
        f"{LOOPED} data sets with scikit-learn's faster solver, and scaled; the labels are checked "
        "against its. The last two rows do more than the loop: they also draw the training and "
        "test rows and take three metrics, and are compared with and checked against each other.",
        ["method", "ms", "against the loop", "against obvious `vmap`", "compile, s"],
        [
            ["scikit-learn loop", ms(looped), "", "", ""],
            *(row(name, timing, plain) for name, timing in given.items()),
            row("obvious `jax.vmap`, with draws and metrics", drawing, drawing),
            row("`simulate.study`, with draws and metrics", whole, drawing),
        ],
    )


def friedmans_studies():
    paper = {"class_prior": np.ones(3), "unbiased": False}
    methods = {
        "RDA": functools.partial(tune_friedman, standardize=False, **paper),
        "LDA": functools.partial(gda.fit, shared=True, **paper),
    }
    truths = {d: friedman_setting("equal-spherical", d) for d in INDEPENDENT}
    options = {"sizes": 40, "replications": 100, "progress": False}
    return {d: study(jax.random.key(d), t, methods, **options) for d, t in truths.items()}


def friedmans_table():
    rows = []
    for d, result in friedmans_studies().items():
        cells = [str(d)]
        columns = result.mean()[:, 0], result.standard_error()[:, 0], INDEPENDENT[d]
        for name, mean, error, expected in zip(result.methods, *columns, strict=True):
            if expected is not None:
                require_close(mean, expected, 0.01 + 3 * error, f"{name} at d = {d}")
            cells += [f"{mean:.3f} ± {error:.3f}", "" if expected is None else f"{expected:.2f}"]
        rows.append([*cells, str(result.shrunk[1].sum()), str(result.failed.sum())])
    return Table(
        "Friedman's equal-spherical setting",
        "Mean test error and its standard error over 100 replications of 40 training rows and "
        "1,000 test rows, with known equal priors, `standardize=False` and `unbiased=False`. RDA "
        "is tuned by leave-one-out on a 5×5 grid. An independent implementation's figures are good "
        "to about 0.01. At d = 40 the pooled covariance is singular, so LDA falls back on "
        "shrinkage. [The first table](#whole-jobs-from-a-fresh-process) has its time.",
        ["d", "tuned RDA", "independent", "LDA", "independent", "LDA fits shrunk", "fits failed"],
        rows,
    )


def long_study():
    truth = random_model(jax.random.key(0), num_classes=CLASSES, num_features=FEATURES)
    options = {"sizes": ROWS, "test_size": ROWS, "replications": 10**6, "progress": False}
    start = time.perf_counter()
    summary = study(jax.random.key(1), truth, {"qda": gda.fit}, **options).summary()
    return time.perf_counter() - start, peak_gigabytes(), summary


def a_million_replications():
    seconds, peak, columns = in_new_process(long_study)
    summary = {name: column.item() for name, column in columns.items()}
    return Table(
        "A million replications",
        "`simulate.study` of QDA on data sets of the same size, in a process of its own. Memory is "
        "that process's peak resident size, with Python, JAX and the compiler. The time includes "
        "compilation.",
        ["replications", "seconds", "peak memory, GB", "mean error", "failed"],
        [
            [
                f"{summary['replications']:,}",
                f"{seconds:.0f}",
                f"{peak:.2f}",
                f"{summary['error']:.5f} ± {summary['error_se']:.5f}",
                str(summary["failed"]),
            ]
        ],
    )


def run():
    return [many_data_sets(), friedmans_table(), a_million_replications()]


if __name__ == "__main__":
    for table in run():
        print(table.markdown())
