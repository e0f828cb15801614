"""Leave-one-out beside R's MASS."""

import jax
import numpy as np

from benchmarks.grid import make_data
from benchmarks.harness import Table, has_r_package, measure, ms, ratio, require_close, run_r
from gdajax.select import loo_log_posterior

ROWS, FEATURES, CLASSES = 10**5, 32, 5

MASS = f"""
x <- matrix(readBin("x", "double", {ROWS * FEATURES}), {ROWS}, byrow = TRUE)
y <- factor(readBin("y", "integer", {ROWS}))
for (name in c("qda", "lda")) {{
  method <- getExportedValue("MASS", name)
  seconds <- Inf
  for (run in 1:3) seconds <- min(seconds, system.time(fit <- method(x, y, CV = TRUE))[[3]])
  writeBin(c(seconds, t(fit$posterior)), name)
}}
"""


def mass_leave_one_out(x, y):
    """For "qda" and "lda", the best time of three runs, and the posteriors."""
    outputs = run_r(MASS, {"x": x, "y": y}, ("qda", "lda"))
    return {model: (out[0], out[1:].reshape(ROWS, CLASSES)) for model, out in outputs.items()}


def leave_one_out():
    x, y = make_data(ROWS, FEATURES, CLASSES, np.float64)
    peers, rows = mass_leave_one_out(x, y) if has_r_package("MASS") else {}, []
    with jax.enable_x64(True):
        for model in ("qda", "lda"):
            ours = measure(lambda shared: loo_log_posterior(x, y, shared=shared), model == "lda")
            beside = ["", "", ""]
            if peers:
                seconds, posterior = peers[model]
                require_close(np.exp(ours.result), posterior, 1e-8, f"leave-one-out {model}")
                gap = np.abs(np.exp(ours.result) - posterior).max()
                beside = [ms(seconds), ratio(seconds, ours.seconds), f"{gap:.0e}"]
            compiling = f"{ours.first - ours.seconds:.1f}"
            rows.append([model.upper(), ms(ours.seconds), *beside, compiling])
    return Table(
        "Leave-one-out",
        f"`select.loo_log_posterior` on NumPy arrays of {ROWS:,} rows, {FEATURES} features and "
        f"{CLASSES} classes in float64, beside `CV = TRUE` in R's MASS. The difference is the "
        "largest over all posterior probabilities."
        + ("" if peers else " R with MASS is not installed here, so its figures are left out."),
        ["model", "gdajax, ms", "MASS, ms", "speed-up", "difference", "compile, s"],
        rows,
    )


def run():
    return [leave_one_out()]


if __name__ == "__main__":
    for table in run():
        print(table.markdown())
