"""Simulation-based calibration (Talts, Betancourt, Simpson, Vehtari and Gelman 2018)."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from gdajax._base.arrays import Data, as_array, on_host
from gdajax._base.checks import check_count, check_memory
from gdajax._base.programs import jit
from gdajax.bayes.augmentation.sampling import gibbs
from gdajax.bayes.read_outs import watched
from gdajax.em.problem import training_rows
from gdajax.scoring.sampling import sample
from gdajax.scoring.scores import log_joint

# A truth is ranked among this many draws, and the test joins the ranks in pairs.
KEPT, BINS = 19, 10
LEVEL = 0.01
SETTINGS = {"num_chains": 1, "num_warmup": 200, "num_draws": 20 * KEPT, "progress_bar": False}


class Ranks(NamedTuple):
    """For each quantity that the diagnostics check, and for the log-likelihood."""

    ranks: dict[str, NDArray[Any]]
    """`(datasets, ...)`: how many of 19 evenly spaced draws lie under the truth."""
    p_values: dict[str, NDArray[Any]]
    """Of a χ² test that each entry's ranks are uniform; NaN for an entry that is fixed."""
    p_value: float
    """The least of those, times their number. It is NaN if any data set's draws were."""

    @property
    def passed(self) -> bool:
        """Whether `p_value` is at least 0.01, as it is for a right sampler 99 times in 100."""
        return self.p_value >= LEVEL

    def __repr__(self) -> str:
        worst = min(self.p_values, key=lambda name: np.nan_to_num(self.p_values[name], nan=1).min())
        return f"Ranks(passed={self.passed}, p_value={self.p_value:.2g}, worst={worst!r})"


def sbc(
    key: Array,
    x: Data,
    y: Data,
    *,
    sampler: Callable[..., Any] = gibbs,
    num_datasets: int = 200,
    **options: Any,
) -> Ranks:
    """Check a sampler on data sets like yours, all in one mapped program.

    Each data set comes from its own draw of the prior. If the sampler is right, and its kept draws
    are far enough apart, the rank of that truth among them is uniform.

    Args:
        key: a random key.
        x: rows `(n, d)`. The data sets have their shape and their NaN cells.
        y: labels `(n,)`, which give the number of classes.
        sampler: `bayes.gibbs`, `mcmc.sample`, `mcmc.sample_mixture`, or a function like them.
        num_datasets: at least 50.
        **options: for the sampler. Its `prior` must be stated in full. By default there is one
            chain, with 200 warm-up steps and 380 draws.

    Returns:
        The ranks and their tests. Read `passed`.
    """
    from scipy.stats import chisquare

    count, options = check_count(num_datasets, "num_datasets", least=5 * BINS), SETTINGS | options
    if options.get("weights") is not None:
        raise ValueError("sbc draws every row afresh, so it takes no weights. Repeat the rows.")
    rows, known = training_rows(x, y, None, options.get("labeled"), options.get("num_classes"))
    if not on_host(rows.x):
        raise TypeError("sbc runs its own program, so it cannot be transformed.")
    holes, options["num_classes"] = np.isnan(np.asarray(rows.x)), rows.num_classes
    if sampler is gibbs:
        options.setdefault("missing", bool(holes.any()))
    length = options["num_chains"] * check_count(options["num_draws"], "num_draws", least=KEPT)
    size = count * holes.shape[1] * rows.num_classes * (len(holes) + length * holes.shape[1])
    check_memory(f"{count:,} data sets and their draws", size, rows.dtype, "Take fewer data sets.")
    # The likelihood of whole, labelled rows shows a sampler that does not heed its data.
    whole = ~holes.any(1) & (True if known is None else np.asarray(known))

    def one(prior: Any, key: Array) -> tuple[dict[str, Array], dict[str, Array]]:
        keys = jax.random.split(key, 3)
        truth = prior.draw(keys[0])
        cells, labels = sample(keys[1], truth, len(holes))

        def quantities(model: Any) -> dict[str, Array]:
            own = jnp.take_along_axis(log_joint(model, cells), labels[:, None], 1)[:, 0]
            values = watched(model) | {"log_likelihood": jnp.where(whole, own, 0).sum()}
            # Each model has an origin of its own.
            name = "means" if "means" in values else "class_means"
            return values | {name: model.origin.place(values[name])}

        draws = sampler(keys[2], jnp.where(holes, jnp.nan, cells), labels, **options)[0]
        chosen = (np.arange(KEPT) + 1) * length // KEPT - 1

        def stacked(true: Array, drawn: Array) -> Array:
            return jnp.concatenate([true[None], drawn.reshape(length, *true.shape)[chosen]])

        values = jax.vmap(quantities)(jax.tree.map(stacked, truth, draws))
        return {n: v[0] for n, v in values.items()}, {n: v[1:] for n, v in values.items()}

    def simulate(key: Array) -> Any:
        # Only the prior of this run is used, so the compiler leaves out its chains.
        prior = sampler(key, as_array(rows.x, "x"), rows.y, **options)[1].prior
        if prior is None or prior.from_rows:
            raise ValueError(
                "sbc draws its data from the prior, so that must be proper and stated in full: for "
                "example prior=bayes.Prior(mean=0.0, scale=1.0, mean_strength=1.0)."
            )
        return jax.vmap(lambda key: one(prior, key))(jax.random.split(key, count))

    truths, drawn = jax.device_get(jit(simulate)(key))
    ranks, p_values = {}, {}
    for name, values in drawn.items():
        ranks[name] = (values < truths[name][:, None]).sum(1)
        counts = (ranks[name][..., None] * BINS // (KEPT + 1) == np.arange(BINS)).sum(0)
        fixed = (values == values[:, :1]).all((0, 1))
        p_values[name] = np.where(fixed, np.nan, chisquare(counts, axis=-1).pvalue)
    tests = np.concatenate([p[~np.isnan(p)] for p in p_values.values()])
    spoiled = any(np.isnan(values).any() for values in drawn.values())
    return Ranks(ranks, p_values, np.nan if spoiled else min(1.0, float(tests.min()) * len(tests)))
