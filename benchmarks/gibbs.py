"""Gibbs sampling of a mixture beside NUTS."""

import time
import warnings

import jax
import numpy as np

import gdajax as gda
from benchmarks.harness import Table, ratio, require_close

SHAPE, CLASSES, COMPONENTS = (20_000, 8), 2, 3
SPREADS = {"apart": 1.5, "touching": 1.0, "overlapping": 0.5}


def mixture_rows(spread):
    rng, places = np.random.default_rng(1), (CLASSES, COMPONENTS, SHAPE[1])
    means = spread * rng.normal(size=places)
    roots = np.eye(SHAPE[1]) + 0.2 * rng.normal(size=(*places, SHAPE[1]))
    own = rng.integers(CLASSES, size=SHAPE[0]), rng.integers(COMPONENTS, size=SHAPE[0])
    x = means[own] + np.einsum("nij,nj->ni", roots[own], rng.normal(size=SHAPE))
    return x.astype(np.float32), own[0]


def timed(sampler, x, y):
    start = time.perf_counter()
    result = sampler(jax.random.key(0), x, y, num_components=COMPONENTS, progress_bar=False)
    draws, info = jax.block_until_ready(result)
    seconds = time.perf_counter() - start
    return seconds, info, np.sort(np.asarray(draws.mixing, float)).reshape(-1, CLASSES, COMPONENTS)


def against_nuts(name, spread):
    runs = [timed(sampler, *mixture_rows(spread)) for sampler in samplers()]
    ours, theirs = (weights for *_, weights in runs)
    require_close((ours.mean(0) - theirs.mean(0)) / theirs.std(0), 0, 0.5, f"{name}: the weights")
    rates = [float(info.min_ess) / seconds for seconds, info, _ in runs]
    figures = [f"{info.min_ess:,.0f} in {seconds:.1f} s" for seconds, info, _ in runs]
    return [name, *figures, *(f"{rate:.0f}" for rate in rates), ratio(*rates)]


def samplers():
    return gda.bayes.gibbs, gda.mcmc.sample_mixture


def run():
    warnings.simplefilter("ignore", gda.ConvergenceWarning)
    for sampler in samplers():
        timed(sampler, *mixture_rows(SPREADS["apart"]))
    against = Table(
        "Gibbs sampling against NUTS",
        f"`bayes.gibbs` and `mcmc.sample_mixture` on {SHAPE[0]:,} × {SHAPE[1]}, with {CLASSES} "
        f"classes of {COMPONENTS} full components, in float32. Each has its default prior and four "
        "chains of 500 + 1,000 steps, and is timed once, warm-up included, after a run that "
        "compiles it. The components' means have standard deviations of "
        f"{', '.join(map(str, SPREADS.values()))} times their own. ESS is the least over the "
        "quantities that label switching leaves alone. The posterior weights agree.",
        ["components", "ESS, Gibbs", "ESS, NUTS", "a second, Gibbs", "a second, NUTS", "gain"],
        [against_nuts(*case) for case in SPREADS.items()],
    )
    return [against]


if __name__ == "__main__":
    for table in run():
        print(table.markdown())
