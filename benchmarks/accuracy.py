"""Test errors of the default fit on too few rows, and of the EM fits. The tests bound them."""

from benchmarks.harness import Table
from experiments.accuracy import (
    ROWS_PER_CLASS,
    SPLITS,
    beside_mda,
    few_rows,
    mixture_on_satellite,
    with_wild_rows,
)
from experiments.data import REFERENCE, load_reference


def _em_fits():
    student, dragged, clean = with_wild_rows()
    cases = [
        ("wild rows", "`fit_student`", "`fit`", student, dragged),
        ("wild rows", "`fit_student`", "`fit` before the noise", student, clean),
    ]
    if REFERENCE.is_dir():
        for name in "vowel", "waveform":
            cases.append(
                (name, "3 components, `shared=True`", "mda", *beside_mda(load_reference(name)))
            )
        fit = '5 components, `shared="class"`'
        cases.append(
            ("satellite", fit, "MASS's QDA", *mixture_on_satellite(load_reference("satellite")))
        )
    return Table(
        "Accuracy of the EM fits",
        "Test errors. The wild rows are 6 of 120 simulated ones, with noise of 20 standard "
        "deviations added. Figures are means over ten seeds, but for satellite, which has one. "
        "On vowel and waveform there are five restarts. The R packages' errors are stored ones.",
        ["data", "fit", "error", "compared with", "error"],
        [[data, fit, f"{own:.3f}", peer, f"{other:.3f}"] for data, fit, peer, own, other in cases],
    )


def run():
    rows = [
        [name, str(count), *(f"{value:.3f}" for value in few_rows(name).ravel())]
        for name, count in ROWS_PER_CLASS.items()
    ]
    method = (
        "`fit(x, y)` on raw features, where every fit is singular and so is shrunk, against "
        'scikit-learn\'s `shrinkage="auto"` QDA on standardised features. Means over '
        f"{SPLITS} splits of scikit-learn's bundled data; the log-loss is not clipped."
    )
    columns = ["data", "rows a class", "accuracy", "log-loss", "peer's accuracy", "peer's log-loss"]
    return [Table("Accuracy without options", method, columns, rows), _em_fits()]


if __name__ == "__main__":
    print(run()[0].markdown())
