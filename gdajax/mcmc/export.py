"""Draws for ArviZ: pointwise log-likelihoods, and the conversion."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from gdajax._base.arrays import Data
from gdajax._base.checks import check_flag, check_memory, require
from gdajax._base.programs import jit_with
from gdajax._base.rows import Rows, class_numbers
from gdajax.bayes.averaging import Ensemble, ensemble_of
from gdajax.mcmc.diagnostics import Info
from gdajax.mcmc.read_outs import read_outs
from gdajax.models import Mixture, Model, Params
from gdajax.models.discriminant import discriminants
from gdajax.scoring.evaluation import query_rows


def pointwise_log_likelihood(
    draws: Model, x: Data, y: Data, *, conditional: bool = False
) -> Float[Array, "*draws n"]:
    """log p(x_i, y_i | θ) for each draw and row, as leave-one-out estimates need it.

    With `conditional`, it is log p(y_i | x_i, θ), which scores the classification alone.
    """
    ensemble, batch = ensemble_of(draws), draws.origin.high.shape[:-1]
    rows = Rows.of(query_rows(draws, x), y, None, draws.num_classes).labelled()
    size = int(np.prod(batch)) * len(rows.x)
    check_memory(f"{size:,} log-likelihoods", size // 2, rows.dtype, "Pass fewer rows or draws.")
    rows.check_values()
    labels = class_numbers(rows.y, rows.num_classes)
    conditional = check_flag(conditional, "conditional")
    logs: Array = _pointwise(ensemble, ensemble.origin.centre(rows.x), labels, conditional)
    return logs.reshape(*batch, len(rows.x))


@jit_with(3)
def _pointwise(ensemble: Ensemble, x: Array, labels: Array, conditional: bool) -> Array:
    def one(member: Model) -> Array:
        rows = member.origin.rebase(x, ensemble.origin)
        scores = discriminants(member, None, relative=conditional)(rows)
        scores = jax.nn.log_softmax(scores) if conditional else scores
        own = jnp.take_along_axis(scores, jnp.maximum(labels, 0)[:, None], 1)[:, 0]
        return jnp.where(labels < 0, jnp.nan, own)

    logs: Array = lax.map(one, ensemble.members)
    return logs


def to_arviz(
    draws: Any, info: Info | None = None, *, x: Data | None = None, y: Data | None = None
) -> Any:
    """The draws as a `DataTree` for ArviZ.

    Args:
        draws: from `mcmc.sample`, `mcmc.sample_mixture` or, as one chain, `bayes.sample`.
        info: adds the sampler's statistics, such as `diverging` and `energy`.
        x: with `y`, the training rows. They add the pointwise log-likelihood, for `arviz.loo`.
        y: their labels.
    """
    arviz = require("arviz", "numpyro")
    ensemble_of(draws)
    if not isinstance(draws, Params | Mixture):
        raise TypeError(f"to_arviz takes draws of Params or of a Mixture, not {draws}.")
    if (x is None) != (y is None):
        raise ValueError("The pointwise log-likelihood needs both x and y.")
    if draws.origin.high.ndim == 2:
        draws = jax.tree.map(lambda leaf: leaf[None], draws)
    if draws.origin.high.ndim != 3:
        raise ValueError(f"{draws} must have the leading axes (chain, draw) alone.")
    axes = ["class", "component"] if isinstance(draws, Mixture) else ["class"]
    dims = {
        "means": [*axes, "feature"],
        "scales": [*axes, "feature"],
        "correlations": [*axes, "feature", "other_feature"],
        "class_prior": ["class"],
        "mixing": axes,
        "class_means": ["class", "feature"],
        "class_scales": ["class", "feature"],
        "sorted_mixing": ["class", "rank"],
    }
    posterior = read_outs(draws)
    groups = {"posterior": posterior}
    if info is not None:
        groups["sample_stats"] = {
            "diverging": info.diverging,
            "reached_max_treedepth": info.saturated,
            "n_steps": info.num_steps,
            "acceptance_rate": info.accept_prob,
            "energy": info.energy,
        }
        if info.strength is not None:
            posterior["strength"] = info.strength
    if x is not None:
        groups["log_likelihood"] = {"rows": pointwise_log_likelihood(draws, x, y)}
        dims["rows"] = ["row"]
    names = list(draws.origin.names or range(draws.num_features))
    labels = {"coords": {"feature": names, "other_feature": names}, "dims": dims}
    groups = jax.device_get(groups)
    # Version 0.23 would take the newer form without complaint, and build something else.
    return arviz.from_dict(groups, **labels)
