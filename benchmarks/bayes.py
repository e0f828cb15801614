"""The conjugate predictive beside the plug-in fit, and NUTS beside the textbook NumPyro model."""

import functools
import time
import warnings
from typing import NamedTuple

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC, NUTS, init_to_median
from sklearn import datasets

import gdajax as gda
from benchmarks.harness import Table, measure, ms, ratio, require_close
from experiments.accuracy import SMALL_CLASS, SPLITS, small_sample_scores
from gdajax import mcmc

LONG = {"num_warmup": 200, "num_draws": 300, "num_chains": 1}


def small_samples():
    lines = []
    for name in ("wine", "breast_cancer", "digits"):
        scores = small_sample_scores(*getattr(datasets, f"load_{name}")(return_X_y=True))
        wins = (scores[:, 1, 0] < scores[:, 0, 0]).sum()
        means = [f"{value:.3f}" for value in scores.mean(0).T.ravel()]
        lines.append([name, *means[:2], f"{wins} of {SPLITS}", *means[2:]])
    return Table(
        "The conjugate predictive on small samples",
        f"QDA with every default, in float32, trained on {SMALL_CLASS} rows a class and tested "
        f"on the rest. Means over {SPLITS} random splits.",
        ["data", "log-loss, `fit`", "log-loss, `bayes.fit`", "splits won"]
        + ["error, `fit`", "error, `bayes.fit`"],
        lines,
    )


class Run(NamedTuple):
    values: np.ndarray
    """Means, scales, correlations and class probabilities, `(chain, draw, quantity)`."""
    gradients: int
    """Those after warm-up."""
    seconds: float
    compilation: float

    @property
    def ess(self):
        return effective_sample_size(self.values)


def quantities(means, covariances, class_prior):
    scales = np.sqrt(np.diagonal(covariances, axis1=-2, axis2=-1))
    rows, columns = np.tril_indices(scales.shape[-1], -1)
    correlations = covariances[..., rows, columns] / (scales[..., rows] * scales[..., columns])
    parts = means, scales, correlations, class_prior
    return np.concatenate(
        [np.reshape(part, (*means.shape[:2], -1)) for part in parts], -1, dtype=float
    )


def textbook_model(classes, reach):
    """The default priors of `mcmc.sample`, for rows in pooled standard deviations."""
    count, width = len(classes), len(reach)
    shares = numpyro.sample("shares", dist.Dirichlet(np.ones(count)))
    means = numpyro.sample("means", dist.Normal(0.0, reach).expand((count, width)))
    scales = numpyro.sample("scales", dist.InverseGamma(2.0, 1.0).expand((count, width)))
    roots = numpyro.sample("roots", dist.LKJCholesky(width, 2.0).expand((count,)))
    counts = np.array([len(rows) for rows in classes])
    numpyro.sample("y", dist.Multinomial(counts.sum(), shares), obs=counts)
    for k, rows in enumerate(classes):
        gaussian = dist.MultivariateNormal(means[k], scale_tril=scales[k, :, None] * roots[k])
        numpyro.sample(f"x{k}", gaussian, obs=rows)


def run_textbook(x, y, num_warmup, num_draws, num_chains):
    centre = x.mean(0, dtype=float)
    means = np.array([x[y == k].mean(0, dtype=float) for k in np.unique(y)])
    unit = np.sqrt(((x - means[y]) ** 2).sum(0) / (len(x) - len(means)))
    reach = 2 * np.sqrt(1 + (((means - centre) / unit) ** 2).max(0))
    classes = [((x[y == k] - centre) / unit).astype(np.float32) for k in np.unique(y)]

    def chain(key, classes):
        # From NumPyro's default start, a chain on wine sticks in float32.
        kernel = NUTS(textbook_model, init_strategy=init_to_median)
        sampler = MCMC(kernel, num_warmup=num_warmup, num_samples=num_draws, progress_bar=False)
        sampler.run(key, classes, reach, extra_fields=["num_steps"])
        return sampler.get_samples(), sampler.get_extra_fields()["num_steps"]

    keys, start = jax.random.split(jax.random.key(0), num_chains), time.perf_counter()
    compiled = jax.jit(chain).lower(keys[0], classes).compile()
    middle = time.perf_counter()
    chains = jax.device_get([compiled(key, classes) for key in keys])
    seconds = time.perf_counter() - middle
    draws, steps = jax.tree.map(lambda *parts: np.stack(parts), *chains)
    lower = (draws["scales"] * unit)[..., None] * draws["roots"]
    values = quantities(centre + unit * draws["means"], lower @ lower.mT, draws["shares"])
    return Run(values, steps.sum(), seconds, middle - start)


def run_gdajax(x, y, **settings):
    sample = functools.partial(mcmc.sample, progress_bar=False, **settings)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", gda.ConvergenceWarning)
        timing = measure(sample, jax.random.key(0), x, y, runs=3, budget=1.0)
    draws, info = timing.result
    values = quantities(*jax.device_get((draws.means, draws.covariances, draws.class_prior)))
    steps = np.asarray(info.num_steps).sum()
    return Run(values, steps, timing.seconds, timing.first - timing.seconds), info


def simulated(n):
    rng = np.random.default_rng(0)
    means, roots = rng.normal(size=(3, 8)), np.eye(8) + 0.2 * rng.normal(size=(3, 8, 8))
    x, y = rng.standard_normal((n, 8), np.float32), (np.arange(n) % 3).astype(np.int32)
    for k in range(3):
        x[k::3] = x[k::3] @ roots[k].astype(np.float32) + means[k].astype(np.float32)
    return x, y


def compared(name, own, peer):
    if peer.ess.min() < 50:
        raise AssertionError(f"{name}: the textbook chains stuck, so they are no baseline")
    errors = [run.values.var((0, 1)) / run.ess for run in (own, peer)]
    gaps = (own.values.mean((0, 1)) - peer.values.mean((0, 1))) / np.sqrt(sum(errors))
    require_close(gaps, 0, 5, f"{name}: posterior means, in Monte Carlo standard errors")
    rates = [(run.ess.min() / run.gradients, run.ess.min() / run.seconds) for run in (peer, own)]
    return [
        [
            name,
            model,
            f"{run.ess.min():,.0f}",
            f"{1e3 * per_gradient:.1f} ({ratio(per_gradient, rates[0][0])})",
            f"{per_second:,.1f} ({ratio(per_second, rates[0][1])})",
            f"{run.seconds:.2f}",
            f"{run.compilation:.0f}",
        ]
        for model, run, (per_gradient, per_second) in zip(
            ("textbook", "`mcmc.sample`"), (peer, own), rates, strict=True
        )
    ]


def health(name, info, run):
    figures = f"{info.max_r_hat:.3f}", f"{info.min_ess:,.0f}", str(info.num_divergent)
    return [name, *figures, f"{run.gradients / info.num_steps.size:.1f}", ms(run.seconds)]


def on_wine():
    x, y = datasets.load_wine(return_X_y=True)
    own, info = run_gdajax(x.astype(np.float32), y)
    peer = run_textbook(x, y, num_warmup=500, num_draws=1000, num_chains=2)
    two = own._replace(values=own.values[:2], seconds=own.seconds / 2)
    two = two._replace(gradients=np.asarray(info.num_steps)[:2].sum())
    return compared("wine", two, peer), [health("raw wine", info, own)]


def on_long_data():
    data = simulated(100_000)
    lines = compared("10⁵ × 8", run_gdajax(*data, **LONG)[0], run_textbook(*data, **LONG))
    runs = {n: run_gdajax(*simulated(n)) for n in (100, 100_000, 10_000_000)}
    return lines, [health(f"{n:,} × 8", info, run) for n, (run, info) in runs.items()]


def run():
    (wine, wine_health), (long, long_health) = on_wine(), on_long_data()
    against = Table(
        "NUTS against the textbook model",
        "QDA with three classes in float32, under the same LKJ priors. The textbook model scores "
        "every row, and is given standardised columns and a start at the prior's median. "
        "`mcmc.sample` is given the raw columns. On wine, there are two chains of 500 + 1,000 "
        "steps (for `mcmc.sample`, half of a default run); on the "
        "long data, one of 200 + 300. ESS is NumPyro's, and the least over all means, scales, "
        "correlations and class probabilities. Gradients are counted after warm-up, and seconds "
        "include it. The posterior means agree within Monte Carlo error.",
        ["data", "model", "ESS", "ESS per 1,000 gradients", "ESS per second", "seconds"]
        + ["compilation, s"],
        wine + long,
    )
    diagnostics = Table(
        "NUTS diagnostics",
        "`mcmc.sample` with every default: four chains of 500 + 1,000 steps, in float32. The time "
        "includes the one pass over the rows.",
        ["data", "largest R-hat", "least ESS", "divergences", "gradients a draw", "ms"],
        wine_health + long_health,
    )
    return [small_samples(), against, diagnostics]


if __name__ == "__main__":
    for table in run():
        print(table.markdown())
