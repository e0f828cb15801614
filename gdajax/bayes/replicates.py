"""Predictive checks: data sets that the posterior, and the prior, would give."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from gdajax._base.arrays import Data, as_array
from gdajax._base.checks import check_count, check_memory
from gdajax._base.programs import jit
from gdajax._base.rows import class_numbers
from gdajax._kernels.arithmetic import log
from gdajax.bayes.averaging import ensemble_of
from gdajax.bayes.chains import Drawable
from gdajax.bayes.diagnostics import Info
from gdajax.bayes.draws import ExactPrior
from gdajax.bayes.posterior import Posterior
from gdajax.em.problem import training_rows
from gdajax.models import Model
from gdajax.scoring.sampling import sample_features

NUM_REPLICATES = 100


class Replicates(NamedTuple):
    """Data sets with the labels of the real one. Each has its own draw of the parameters."""

    posterior: Float[Array, "chain draw n d"]
    prior: Float[Array, "chain draw n d"] | None
    """None if the prior is improper, or was not given."""
    prior_draws: Any
    """The models behind `prior`."""
    numbers: Int[Array, " draw"]
    """Which draws of each chain are behind `posterior`."""


def in_chains[M: Model](draws: M) -> M:
    """Checked draws with the leading axes (chain, draw). One axis is taken as one chain."""
    ensemble_of(draws)
    if draws.origin.high.ndim > 3:
        raise ValueError(f"{draws} must have the leading axes (chain, draw) alone.")
    return draws if draws.origin.high.ndim == 3 else jax.tree.map(lambda leaf: leaf[None], draws)


def prior_behind(info: Info | Posterior | None) -> Drawable | None:
    """The prior of a sampler's run or of a conjugate posterior, if it can be drawn from."""
    if not isinstance(info, Info | Posterior | None):
        raise TypeError(f"info must be a sampler's Info or a bayes.Posterior, not {info!r}.")
    if info is None:
        return None
    prior = ExactPrior.of(info) if isinstance(info, Posterior) else info.prior
    if prior is not None:
        # Here its arrays can still be read, so that what cannot be drawn raises.
        jax.eval_shape(prior.draw, jax.random.key(0))
    return prior


def replicate(
    key: Array,
    draws: Model,
    info: Info | Posterior | None = None,
    *,
    y: Data,
    labeled: Data | None = None,
    num_replicates: int = NUM_REPLICATES,
) -> Replicates:
    """Posterior and prior predictive data sets, to hold against the real one.

    Args:
        key: a random key.
        draws: from `bayes.gibbs`, `mcmc.sample`, `mcmc.sample_mixture` or `bayes.sample`.
        info: what the sampler returned beside them, or the `Posterior` that they were drawn from.
            It holds the prior.
        y: the labels `(n,)`. Row i of every data set is of class `y[i]`.
        labeled: `(n,)`, True where the label is known. The other rows draw their classes.
        num_replicates: the data sets for each chain, from evenly spaced draws; at most one a draw.

    Returns:
        Rows `(chain, draw, n, d)` from the posterior and from the prior.

    Example:
        >>> import gdajax as gda
        >>> y = [0, 0, 1, 1]
        >>> posterior = gda.bayes.fit([[-2.0], [0.0], [0.0], [2.0]], y)
        >>> def check(key):
        ...     return replicate(key, gda.bayes.sample(key, posterior, 500), posterior, y=y)
        >>> jax.eval_shape(check, jax.random.key(0)).prior.shape
        (1, 100, 4, 1)
    """
    draws, prior = in_chains(draws), prior_behind(info)
    (chains, length, width), count = draws.origin.high.shape, len(as_array(y, "y"))
    rows, mask = training_rows(np.zeros((count, 1)), y, None, labeled, draws.num_classes)
    rows.labelled().check_values()
    kept = min(length, check_count(num_replicates, "num_replicates"))
    check_memory(
        f"{2 * chains * kept:,} data sets of {count:,} rows",
        chains * kept * count * width,
        draws.origin.high.dtype,
        "Lower num_replicates.",
    )
    numbers = np.arange(kept, dtype=np.int32) * (length // kept)
    labels = class_numbers(rows.y, rows.num_classes)
    return _replicate(key, draws, prior, labels, mask, numbers)


@jit
def _replicate(
    key: Array,
    draws: Model,
    prior: Drawable | None,
    labels: Array,
    known: Array | None,
    numbers: Array,
) -> Replicates:
    draws, keys = jax.tree.map(lambda leaf: leaf[:, numbers], draws), jax.random.split(key, 3)
    shape = draws.origin.high.shape[:2]

    def rows_of(key: Array, model: Model) -> Array:
        label_key, row_key = jax.random.split(key)
        classes = labels
        if known is not None:
            guesses = jax.random.categorical(label_key, log(model.class_prior), shape=labels.shape)
            classes = jnp.where(known, labels, guesses)
        return sample_features(row_key, model, classes)

    def over(key: Array, models: Model) -> Array:
        keys = jax.random.split(key, shape)
        rows: Array = lax.map(lambda chain: jax.vmap(rows_of)(*chain), (keys, models))
        return rows

    if prior is None:
        return Replicates(over(keys[0], draws), None, None, numbers)
    others = jax.vmap(jax.vmap(prior.draw))(jax.random.split(keys[1], shape))
    return Replicates(over(keys[0], draws), over(keys[2], others), others, numbers)
