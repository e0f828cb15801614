"""Leave-one-out beside R's MASS, and `best` beside scikit-learn's discriminant settings."""

import shutil
import subprocess
import tempfile
import warnings
from pathlib import Path

import jax
import numpy as np
from sklearn.base import clone
from sklearn.covariance import OAS
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis, QuadraticDiscriminantAnalysis
from sklearn.model_selection import StratifiedShuffleSplit
from sklearn.naive_bayes import GaussianNB

import gdajax as gda
from benchmarks.grid import make_data
from benchmarks.harness import Table, measure, ms, ratio, require_close
from experiments.data import REFERENCE
from gdajax.select import best, loo_log_posterior

ROWS, FEATURES, CLASSES = 10**5, 32, 5
NUM_SPLITS = 10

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


def has_mass():
    probe = ["Rscript", "-e", "library(MASS)"]
    return (
        bool(shutil.which("Rscript")) and not subprocess.run(probe, capture_output=True).returncode
    )


def mass_leave_one_out(x, y):
    """For "qda" and "lda", the best time of three runs, and the posteriors."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        x.tofile(folder / "x")
        y.tofile(folder / "y")
        (folder / "loo.R").write_text(MASS)
        subprocess.run(["Rscript", "loo.R"], cwd=folder, check=True)
        outputs = {model: np.fromfile(folder / model) for model in ("qda", "lda")}
    return {model: (out[0], out[1:].reshape(ROWS, CLASSES)) for model, out in outputs.items()}


def leave_one_out():
    x, y = make_data(ROWS, FEATURES, CLASSES, np.float64)
    peers, rows = mass_leave_one_out(x, y) if has_mass() else {}, []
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


def scikit_learn_settings():
    lda, qda = LinearDiscriminantAnalysis, QuadraticDiscriminantAnalysis
    settings = {
        "LDA": lda(),
        "LDA, Ledoit-Wolf": lda(solver="lsqr", shrinkage="auto"),
        "LDA, OAS": lda(solver="lsqr", covariance_estimator=OAS(store_precision=False)),
        "QDA": qda(),
        "QDA, Ledoit-Wolf": qda(solver="eigen", shrinkage="auto"),
        "naive Bayes": GaussianNB(),
    }
    for amount in (0.01, 0.1, 0.5):
        settings[f"LDA, shrinkage {amount}"] = lda(solver="lsqr", shrinkage=amount)
        settings[f"QDA, shrinkage {amount}"] = qda(solver="eigen", shrinkage=amount)
        settings[f"QDA, reg_param {amount}"] = qda(reg_param=amount)
    return settings


def complete_data_sets():
    """By name, the splits `(x, y, x_test, y_test)`: the set's own, or else seeded 70/30 ones."""
    for path in sorted(REFERENCE.glob("*.npz")):
        with np.load(path) as file:
            x, y, *test = (file[key] for key in ("x_train", "y_train", "x_test", "y_test"))
        if np.isnan(x).any():
            continue
        if np.array_equal(x, test[0]):
            splitter = StratifiedShuffleSplit(NUM_SPLITS, test_size=0.3, random_state=0)
            yield path.stem, [(x[a], y[a], x[b], y[b]) for a, b in splitter.split(x, y)]
        else:
            yield path.stem, [(x, y, *test)]


def peer_error(estimator, splits):
    """The mean test error, or NaN if the estimator refuses a split."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return np.mean([1 - clone(estimator).fit(*s[:2]).score(*s[2:]) for s in splits])
        except np.linalg.LinAlgError:
            return np.nan


def our_error(splits):
    return np.mean([np.mean(gda.predict(best(*s[:2])[0], s[2]) != s[3]) for s in splits])


def automatic_choice():
    title = "The automatic choice"
    if not REFERENCE.is_dir():
        return Table(title, "The reference data sets are not present here.", ["data"], [])
    data = dict(complete_data_sets())
    ours = np.array([our_error(splits) for splits in data.values()])
    peers, refused = {}, []
    for name, estimator in scikit_learn_settings().items():
        errors = []
        for splits in data.values():
            errors.append(peer_error(estimator, splits))
            if np.isnan(errors[-1]):
                refused.append(name)
                break
        else:
            peers[name] = np.array(errors)
    ranked = {"`select.best`": ours} | dict(sorted(peers.items(), key=lambda p: p[1].mean()))
    return Table(
        title,
        f"Test errors on {len(data)} public data sets, each with its own split or else the mean of "
        f"{NUM_SPLITS} seeded, stratified 70/30 splits. `best` runs with its defaults, in float32. "
        "The other rows are scikit-learn's settings that fit every set. Those that refuse one are: "
        f"{'; '.join(refused) or 'none'}.",
        ["method", "mean", *data],
        [[name, f"{e.mean():.4f}", *(f"{v:.3f}" for v in e)] for name, e in ranked.items()],
    )


def run():
    return [leave_one_out(), automatic_choice()]


if __name__ == "__main__":
    for table in run():
        print(table.markdown())
