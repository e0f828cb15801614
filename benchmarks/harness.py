"""Timing, and the tables that every benchmark module returns from its `run()`."""

import multiprocessing
import re
import shutil
import subprocess
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np


class Timing(NamedTuple):
    seconds: float
    """The best run after the first."""
    first: float
    """The first run, which includes compilation."""
    result: object


class Table(NamedTuple):
    title: str
    method: str
    """What was timed against what, and how the results were checked."""
    columns: list[str]
    rows: list[list[str]]

    def markdown(self):
        lines = [self.columns, ["---"] * len(self.columns), *self.rows]
        grid = "\n".join("| " + " | ".join(line) + " |" for line in lines)
        return f"## {self.title}\n\n{self.method}\n\n{grid}\n"


def measure(function, *arguments, runs=50, budget=1.5):
    """Time a call, with its result blocked on: up to `runs` runs, within `budget` seconds."""
    times = []
    while len(times) < 2 or (len(times) <= runs and sum(times[1:]) < budget):
        result = None  # As with timeit, the last result is freed before the next run.
        start = time.perf_counter()
        result = jax.block_until_ready(function(*arguments))
        times.append(time.perf_counter() - start)
    return Timing(min(times[1:]), times[0], result)


def in_new_process(function, *arguments):
    """The result of a call in a process that has compiled and allocated nothing yet."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def peak_gigabytes():
    """The most memory that this process has held, on Linux. `getrusage` counts its parent's too."""
    status = Path("/proc/self/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024 / 1e9


def has_r_package(name):
    probe = ["Rscript", "-e", f"library({name})"]
    found = shutil.which("Rscript")
    return bool(found) and not subprocess.run(probe, capture_output=True).returncode


def run_r(script, inputs, outputs):
    """Run a script where each input is a file of raw numbers, and read those that it writes."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for file, array in inputs.items():
            array.tofile(folder / file)
        (folder / "script.R").write_text(script)
        subprocess.run(["Rscript", "script.R"], cwd=folder, check=True)
        return {file: np.fromfile(folder / file) for file in outputs}


def require_close(actual, expected, tolerance, what):
    """Stop the run unless a timed result agrees with the peer's."""
    error = np.abs(np.asarray(actual, float) - np.asarray(expected, float)).max()
    if not error <= tolerance:
        raise AssertionError(f"{what}: off by {error:.3g}, and {tolerance:.3g} is allowed")


def ms(seconds):
    value = 1e3 * seconds
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def ratio(slower, faster):
    value = slower / faster
    return f"{value:,.0f}×" if value >= 30 else f"{value:.1f}×"
