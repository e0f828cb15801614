"""Run the benchmarks, and write their tables and the chart to docs/."""

import argparse
import importlib
import os
import platform
import re
from importlib.metadata import version
from pathlib import Path

from benchmarks.chart import draw_gains
from benchmarks.harness import in_new_process

MODULES = [
    "cold",
    "grid",
    "gpu",
    "gpu_jobs",
    "shapes",
    "functions",
    "small",
    "scale",
    "sparse",
    "estimator",
    "studies",
    "curves",
    "selection",
    "kinds",
    "sparse_directions",
    "prediction",
    "em",
    "robust",
    "bayes",
    "gibbs",
    "gibbs_cold",
    "accuracy",
    "probabilities",
]
DOCS = Path(__file__).resolve().parents[1] / "docs"

HEADER = """# Benchmarks

`make bench` writes this page; `python -m benchmarks grid em` rewrites those parts alone.

The first table has whole jobs, with their compilation. In the others, after a warm-up, each call is
repeated for about 1.5 s, with results blocked on, and the best time is kept. A gain is the peer's
time over ours, on the same data in the same run. Compilation is not in those times, and is given
beside them. Timed results are checked against the peer's. The machine is shared, and a single ratio
can move by half between runs.
[What limits the speed](speed.md) explains the slowest rows.

Each part ends with the machine and the versions that it was measured on. The GPU's tables are
rewritten only where there is a GPU.

![Gains over scikit-learn on the grid](figures/benchmarks.png)
"""


def processor():
    cpus = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", cpus.read_text()) if cpus.exists() else []
    return names[0] if names else platform.processor()


def setting():
    versions = ", ".join(
        f"{name} {version(name)}" for name in ("jax", "numpy", "scikit-learn", "numpyro")
    )
    machine = f"{os.cpu_count()} cores of {processor()}"
    return f"\nMeasured on {machine}: Python {platform.python_version()}, {versions}.\n"


def main(names):
    page = DOCS / "benchmarks.md"
    parts = re.split(r"\n<!-- (\w+) -->\n", page.read_text() if page.exists() else "")
    sections = dict(zip(parts[1::2], parts[2::2], strict=True))
    for name in names:
        os.environ["JAX_PLATFORMS"] = "" if name.startswith("gpu") else "cpu"
        tables = in_new_process(importlib.import_module(f"benchmarks.{name}").run)
        if not tables:
            print(f"Skipped {name}, which this machine cannot run.")
            continue
        sections[name] = "\n".join(table.markdown() for table in tables) + setting()
        print(sections[name], flush=True)
        if name == "grid":
            draw_gains(tables[0], DOCS / "figures" / "benchmarks.png")
        body = [f"\n<!-- {part} -->\n{sections[part]}" for part in MODULES if part in sections]
        page.write_text(HEADER + "".join(body))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"by default, all of: {' '.join(MODULES)}")
    chosen = parser.parse_args().names or MODULES
    if unknown := set(chosen) - set(MODULES):
        parser.error(f"there is no benchmark named {', '.join(sorted(unknown))}")
    main(chosen)
