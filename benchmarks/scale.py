"""Time and memory on long data, on a memory-mapped file, and on wide data."""

import functools
import tempfile
import tracemalloc
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import gdajax as gda
from benchmarks.grid import FAMILIES, make_data
from benchmarks.harness import (
    Table,
    in_new_process,
    measure,
    ms,
    peak_gigabytes,
    ratio,
    require_close,
)
from experiments.data import REFERENCE, load_reference

WIDTH, CLASSES = 64, 10


def long_data():
    x, y = make_data(10**6, WIDTH, CLASSES)
    cells = {family.name: [] for family in FAMILIES}
    for copies in 1, 10:
        rows, labels = jnp.tile(x, (copies, 1)), jnp.tile(y, copies)
        for family in FAMILIES:
            fit = functools.partial(gda.fit, num_classes=CLASSES, **family.options)
            program = jax.jit(fit).lower(rows, labels).compile()
            working = program.memory_analysis().temp_size_in_bytes
            seconds = measure(program, rows, labels).seconds
            cells[family.name] += [ms(seconds), f"{working / 1e6:.0f}"]
    with tempfile.TemporaryDirectory() as folder:
        np.save(Path(folder) / "x.npy", rows)
        mapped, labels = np.load(Path(folder) / "x.npy", mmap_mode="r"), np.asarray(labels)
        for family in FAMILIES:
            fit = functools.partial(gda.fit, **family.options)
            timing = measure(fit, mapped, labels)
            require_close(timing.result.means, fit(x, y).means, 1e-5, "a mapped file")
            tracemalloc.start()
            fit(mapped, labels)
            held = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            cells[family.name] += [ms(timing.seconds), f"{held / 1e6:.1f}"]
    return Table(
        "Long data",
        f"`fit` with {WIDTH} features and {CLASSES} classes in float32. Working memory is the "
        "compiled program's, beyond its inputs and outputs. The mapped file holds the 10⁷ rows "
        "(2.56 GB) and is in the page cache; its memory is the peak of what NumPy allocates.",
        ["model", "10⁶ rows, ms", "MB", "10⁷ rows, ms", "MB", "mapped file, ms", "MB"],
        [[name, *row] for name, row in cells.items()],
    )


def wide_fit(options):
    warnings.simplefilter("ignore", gda.FallbackWarning)
    x, y = make_data(200, 50_000, 4)
    timing = measure(lambda: gda.predict(gda.fit(x, y, **options), x))
    return [ms(timing.seconds), f"{timing.first:.1f}", f"{peak_gigabytes():.2f}"]


def wide_data():
    fits = {
        "QDA": {},
        "LDA": {"shared": True},
        "LDA, `LedoitWolf`": {"shared": True, "regularizer": gda.LedoitWolf()},
    }
    return Table(
        "Wide data",
        "`fit` and `predict` on 200 × 50,000 in 4 classes, from NumPy. Memory is the peak of the "
        "whole process.",
        ["model", "ms", "first call, s", "memory, GB"],
        [[name, *in_new_process(wide_fit, options)] for name, options in fits.items()],
    )


def khan():
    title, columns = "Shrinkage LDA on khan", ["scikit-learn, ms", "gdajax, ms", "gain"]
    if not REFERENCE.is_dir():
        return Table(title, "Not run: the reference data is absent.", columns, [])
    data = load_reference("khan")
    x, y, queries = data["x_train"], data["y_train"], data["x_test"]
    peer = measure(LinearDiscriminantAnalysis(solver="lsqr", shrinkage="auto").fit, x, y, runs=2)
    with jax.enable_x64(True):
        fit = functools.partial(gda.fit, shared=True, regularizer=gda.LedoitWolf())
        ours = measure(fit, x, y, runs=20)
        require_close(gda.predict(ours.result, queries), peer.result.predict(queries), 0, "khan")
    return Table(
        title,
        '63 × 2,308 in float64: `LedoitWolf()` against `solver="lsqr", shrinkage="auto"`. '
        "The formulas differ a little, so the check is that the test rows get the same labels.",
        [*columns, "compile, s"],
        [
            [ms(peer.seconds), ms(ours.seconds), ratio(peer.seconds, ours.seconds)]
            + [f"{ours.first - ours.seconds:.1f}"]
        ],
    )


def run():
    return [wide_data(), khan(), long_data()]


if __name__ == "__main__":
    for table in run():
        print(table.markdown())
