"""EM steps beside scikit-learn's `GaussianMixture`, and the cost of the other EM fits."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special
from sklearn.exceptions import ConvergenceWarning
from sklearn.mixture import GaussianMixture

import gdajax as gda
from benchmarks.harness import Table, measure, ms, ratio, require_close

CLASSES, COMPONENTS, STEPS = 4, 4, 20
SHAPES = (100_000, 16), (40_000, 64)
KINDS = ("full", False, "full"), ("full", "class", "tied"), ("diagonal", False, "diag")


def data(n, d, components=COMPONENTS):
    """Overlapping components, and a start near their means."""
    rng = np.random.default_rng(0)
    means = rng.normal(size=(CLASSES, components, d)) * 3 / d**0.5
    y, component = rng.integers(CLASSES, size=n), rng.integers(components, size=n)
    x = rng.normal(size=(n, d)) + means[y, component]
    start = means + rng.normal(size=means.shape) / d**0.5
    return x.astype(np.float32), y.astype(np.int32), start.astype(np.float32)


def scikit_learn(x, y, start, kind):
    identity = np.eye(x.shape[1], dtype=x.dtype)
    precisions = {
        "full": np.stack([identity] * COMPONENTS),
        "tied": identity,
        "diag": np.ones_like(start[0]),
    }[kind]
    options = {"covariance_type": kind, "max_iter": STEPS, "tol": 0, "reg_covar": 0}
    options |= {"weights_init": np.full(COMPONENTS, 1 / COMPONENTS), "precisions_init": precisions}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        return [
            GaussianMixture(COMPONENTS, means_init=start[k], **options).fit(x[y == k])
            for k in range(CLASSES)
        ]


def against_scikit_learn():
    lines = []
    for n, d in SHAPES:
        x, y, start = data(n, d)
        parts = gda.from_moments(
            start.reshape(-1, d), np.ones(d), covariance="diagonal", shared=True
        )
        init = gda.Mixture.of(parts, np.ones((CLASSES, COMPONENTS)))
        for covariance, shared, peer_kind in KINDS:
            fit = functools.partial(
                gda.fit_mixture,
                None,
                num_components=COMPONENTS,
                num_classes=CLASSES,
                covariance=covariance,
                shared=shared,
                init=init,
                max_steps=STEPS,
                tolerance=0,
            )
            ours = measure(fit, jnp.asarray(x), jnp.asarray(y))
            peer = measure(scikit_learn, x, y, start, peer_kind, runs=1)
            model, some = ours.result[0], x[:1000]
            scores = np.stack([mixture.score_samples(some) for mixture in peer.result], -1)
            expected = special.softmax(scores + np.log(np.bincount(y)), -1)
            require_close(model.means, [m.means_ for m in peer.result], 2e-3, "means")
            require_close(gda.predict_proba(model, some), expected, 5e-3, "posteriors")
            lines.append(
                [
                    f"{covariance}, one for each {'class' if shared else 'component'}",
                    f"{n:,} × {d}",
                    ms(peer.seconds),
                    ms(ours.seconds),
                    ratio(peer.seconds, ours.seconds),
                    ms(ours.first - ours.seconds),
                ]
            )
    return Table(
        "Mixtures",
        f"{STEPS} EM steps for {CLASSES} classes of {COMPONENTS} components in float32, from the "
        "same start, against one `GaussianMixture` for each class. gdajax takes device arrays, and "
        "its time includes the checks and the grouping of the rows. Means and posteriors are "
        "checked against scikit-learn's. Times are in ms.",
        ["covariance", "rows", "scikit-learn", "gdajax", "speed-up", "compilation"],
        lines,
    )


def other_fits():
    n, d = SHAPES[0]
    x, y, _ = data(n, d, components=1)
    rng, plain = np.random.default_rng(1), gda.fit(x, y)
    holes, known = np.where(rng.random(x.shape) < 0.05, np.nan, x), rng.random(n) < 0.1
    mixture = functools.partial(gda.fit_mixture, jax.random.key(0), num_restarts=1)
    fits = {
        "`fit_mixture` from k-means++": (functools.partial(mixture, num_components=COMPONENTS), x),
        "`fit_mixture`, 1 component, 90% unlabelled": (
            functools.partial(mixture, num_components=1, labeled=known),
            x,
        ),
        "`fit_student`, `df=4`": (functools.partial(gda.fit_student, df=4), x),
        "`fit_student`, `df` estimated": (gda.fit_student, x),
        "`fit_incomplete`, 5% of cells missing": (gda.fit_incomplete, holes),
    }
    lines = []
    for name, (fit, rows) in fits.items():
        fit = functools.partial(fit, num_classes=CLASSES, max_steps=STEPS, tolerance=0)
        timing = measure(fit, jnp.asarray(rows), jnp.asarray(y), runs=2, budget=1)
        model = timing.result[0]
        means = model.means
        if isinstance(model, gda.Mixture):
            means = (model.mixing[..., None] * means).sum(1)
        require_close(means, plain.means, 0.15, name)
        lines.append([name, ms(timing.seconds), ms(timing.first - timing.seconds)])
    return Table(
        "Other EM fits",
        f"{STEPS} steps on {n:,} × {d} rows of {CLASSES} Gaussian classes, with full kinds in "
        "float32. scikit-learn has no such fits, so the class means are checked against those of "
        "`fit` on the complete data. Times are in ms.",
        ["fit", "time", "compilation"],
        lines,
    )


def run():
    return [against_scikit_learn(), other_fits()]


if __name__ == "__main__":
    print(*(table.markdown() for table in run()), sep="\n")
