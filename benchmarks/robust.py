"""`fit_robust` beside scikit-learn's `MinCovDet`."""

import jax
import numpy as np
from sklearn.covariance import MinCovDet

import gdajax as gda
from benchmarks.harness import Table, in_new_process, measure, ms, ratio, require_close

SHAPES = (150, 4, 3), (2_000, 10, 4), (10_000, 20, 1), (100_000, 20, 1)
MOVED = 0.2


def data(n, d, classes):
    """Correlated Gaussian classes, a share of whose rows is moved far away."""
    rng, y = np.random.default_rng(0), np.arange(n) % classes
    x = (rng.normal(size=(n, d)) + y[:, None]) @ (np.eye(d) + rng.normal(size=(d, d)) / d)
    moved = np.arange(n) < MOVED * n
    return x + 20 * moved[:, None], y, moved


def scikit_learn(x, y):
    return [MinCovDet(random_state=0).fit(x[y == k]) for k in range(y.max() + 1)]


def line(n, d, classes):
    x, y, moved = data(n, d, classes)
    ours = measure(gda.fit_robust, jax.random.key(0), x, y)
    peer = measure(scikit_learn, x, y, runs=1)
    info = ours.result[1]
    require_close(np.asarray(info.flagged)[moved], 1, 0, "flags of the moved rows")
    # scikit-learn rounds h up, and robustbase down, so its subset is cut to our size.
    theirs = []
    for k, (fit, size) in enumerate(zip(peer.result, np.asarray(info.subset_size), strict=True)):
        subset = x[y == k][fit.raw_support_]
        gaps = subset - subset.mean(0)
        order = (gaps @ np.linalg.inv(np.cov(subset.T)) * gaps).sum(1).argsort()
        theirs.append(np.linalg.slogdet(np.cov(subset[order[: int(size)]].T))[1])
    excess = (np.asarray(info.log_det) - theirs).max()
    require_close(max(excess, 0), 0, 0.05, "log-determinants")
    times = ms(peer.seconds), ms(ours.seconds), ratio(peer.seconds, ours.seconds)
    cold = ms(ours.first), f"{peer.first / ours.first:.2f}×"
    return [f"{n:,} × {d}", str(classes), *times, *cold, f"{excess:+.3f}"]


def run():
    return [
        Table(
            "Robust fits",
            "`fit_robust` against one `MinCovDet` for each class, both with their defaults, on "
            f"float64 NumPy rows of which {MOVED:.0%} are moved far away. gdajax works in float32. "
            "Each line has a process of its own, so the first call includes all compilation. The "
            "last column is our log-determinant less scikit-learn's, in the worst class; lower is "
            "better. Times are in ms.",
            ["rows", "classes", "scikit-learn", "gdajax", "speed-up", "first call"]
            + ["its speed-up", "log-determinant"],
            [in_new_process(line, *shape) for shape in SHAPES],
        )
    ]


if __name__ == "__main__":
    print(*(table.markdown() for table in run()), sep="\n")
