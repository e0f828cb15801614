"""mclust's fourteen kinds, beside mclust itself if R has it."""

import jax
import numpy as np

import gdajax as gda
from benchmarks.harness import Table, has_r_package, in_new_process, measure, ms, ratio, run_r

MCLUST = """
suppressMessages(library(mclust))
x <- matrix(readBin("x", "double", {rows} * {width}), {rows}, byrow = TRUE)
y <- readBin("y", "double", {rows})
seconds <- Inf
fit <- function() MclustDA(x, y, {options}, verbose = FALSE)
for (run in 1:2) seconds <- min(seconds, system.time(fit())[[3]])
writeBin(seconds, "seconds")
"""
EDDA, MIXTURES = 'modelType = "EDDA"', "G = 1:3"
JOBS = [(EDDA, 300, 6, 3), (EDDA, 5_000, 25, 5), (EDDA, 100_000, 12, 4), (MIXTURES, 3_000, 6, 3)]


def make_data(rows, width, classes):
    """Each class has two modes, and a covariance of its own."""
    rng, y = np.random.default_rng(rows), np.arange(rows) % classes
    roots = np.eye(width) + 0.3 * rng.normal(size=(classes, width, width)) / width**0.5
    modes = 1.5 * rng.normal(size=(classes, 2, width))[y, rng.integers(2, size=rows)]
    return np.einsum("ni,nij->nj", rng.normal(size=(rows, width)), roots[y]) + modes, y


def ours(options, *shape):
    x, y = make_data(*shape)

    def choose():
        if options == EDDA:
            return gda.select.rank_kinds(x, y)[0]
        return gda.select_mixture(jax.random.key(0), x, y, candidates=(1, 2, 3), kinds="all")[0]

    with jax.enable_x64(True):
        return measure(choose, runs=3)[:2]


def run():
    rows = []
    for options, count, width, classes in JOBS:
        seconds, first = in_new_process(ours, options, count, width, classes)
        beside = ["", ""]
        if has_r_package("mclust"):
            x, y = make_data(count, width, classes)
            script = MCLUST.format(rows=count, width=width, options=options)
            peer = run_r(script, {"x": x, "y": y.astype(float)}, ["seconds"])["seconds"][0]
            beside = [ms(peer), ratio(peer, seconds)]
        call = "`rank_kinds`" if options == EDDA else "`select_mixture`"
        shape = f"{count:,} × {width}, K={classes}"
        rows.append([call, shape, ms(seconds), *beside, f"{first:.1f}"])
    method = (
        "The choice among all fourteen kinds in float64, beside `MclustDA` in R's mclust: for one "
        "Gaussian a class (EDDA), and for one to three components a class. mclust starts each "
        "mixture once, from a hierarchical clustering, and we do three times, from k-means. The "
        "tests compare the likelihoods."
    )
    columns = ["call", "data", "gdajax (ms)", "mclust (ms)", "gain", "first call (s)"]
    return [Table("The fourteen kinds", method, columns, rows)]
