"""Draws for ArviZ: pointwise log-likelihoods, and the conversion."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from gdajax._base.arrays import Data, on_host
from gdajax._base.checks import check_flag, check_memory, require
from gdajax._base.origin import Origin
from gdajax._base.programs import jit_with
from gdajax._base.pytree import map_nodes
from gdajax._base.rows import class_numbers
from gdajax.bayes.averaging import Ensemble, ensemble_of
from gdajax.bayes.diagnostics import Info
from gdajax.bayes.posterior import Posterior
from gdajax.bayes.read_outs import read_outs
from gdajax.bayes.replicates import NUM_REPLICATES, in_chains, replicate
from gdajax.em.problem import training_rows
from gdajax.models import Mixture, Model, Params
from gdajax.models.student import Student
from gdajax.scoring.evaluation import query_rows
from gdajax.scoring.scores import log_joint, log_posterior


def pointwise_log_likelihood(
    draws: Model, x: Data, y: Data, *, labeled: Data | None = None, conditional: bool = False
) -> Float[Array, "*draws n"]:
    """log p(x_i, y_i | θ) for each draw and row, as leave-one-out estimates need it.

    NaN cells are integrated out, unless `x` is traced, and so are the labels that `labeled` marks
    as unknown. With `conditional`, it is log p(y_i | x_i, θ), which scores the labels alone.
    """
    ensemble, batch = ensemble_of(draws), draws.origin.high.shape[:-1]
    rows, known = training_rows(query_rows(draws, x), y, None, labeled, draws.num_classes)
    size = int(np.prod(batch)) * len(rows.labelled().x)
    check_memory(f"{size:,} log-likelihoods", size // 2, rows.dtype, "Pass fewer rows or draws.")
    rows.check_values(allow_nan=True)
    observed = ~np.isnan(np.asarray(rows.x)) if on_host(rows.x) else None
    observed = None if observed is None or observed.all() else observed
    labels = class_numbers(rows.y, rows.num_classes)
    arrays = ensemble.origin.centre(rows.x), observed, labels, known
    logs: Array = _pointwise(ensemble, *arrays, check_flag(conditional, "conditional"))
    return logs.reshape(*batch, len(rows.x))


@jit_with(5)
def _pointwise(
    ensemble: Ensemble,
    x: Array,
    observed: Array | None,
    labels: Array,
    known: Array | None,
    conditional: bool,
) -> Array:
    def rebased(origin: Origin) -> Origin:
        return replace(origin, high=origin.minus(ensemble.origin), low=jnp.zeros_like(origin.low))

    def one(member: Model) -> Array:
        score = log_posterior if conditional else log_joint
        scores = score(map_nodes(Origin, rebased, member), x, observed=observed)
        own = jnp.take_along_axis(scores, jnp.maximum(labels, 0)[:, None], 1)[:, 0]
        own = own if known is None else jnp.where(known, own, jax.nn.logsumexp(scores, 1))
        return jnp.where(labels < 0, jnp.nan, own)

    logs: Array = lax.map(one, ensemble.members)
    return logs


def _dimensions(draws: Model) -> dict[str, list[str]]:
    axes = ["class", "component"] if isinstance(draws, Mixture) else ["class"]
    return {
        "means": [*axes, "feature"],
        "scales": [*axes, "feature"],
        "correlations": [*axes, "feature", "other_feature"],
        "class_prior": ["class"],
        "df": ["class"],
        "mixing": axes,
        "class_means": ["class", "feature"],
        "class_scales": ["class", "feature"],
        "sorted_mixing": ["class", "rank"],
        "rows": ["row"],
        "x": ["row", "feature"],
    }


def to_arviz(
    draws: Any,
    info: Info | Posterior | None = None,
    *,
    x: Data | None = None,
    y: Data | None = None,
    labeled: Data | None = None,
    key: Array | None = None,
    num_replicates: int = NUM_REPLICATES,
    class_names: Sequence[Hashable] | None = None,
) -> Any:
    """The draws as a `DataTree` for ArviZ. Features have the names of the fitted frame's columns.

    Args:
        draws: from `bayes.gibbs`, `mcmc.sample`, `mcmc.sample_mixture` or, as one chain,
            `bayes.sample`.
        info: what the sampler returned beside them, or the `Posterior` that they were drawn from.
            It adds the statistics of NUTS, such as `diverging` and `energy`, and holds the prior.
        x: with `y`, the training rows. They add `observed_data`, and the pointwise log-likelihood
            for `arviz.loo` and `arviz.compare`.
        y: their labels. Each `row` has its class's name as the coordinate `label`.
        labeled: `(n,)`, True where the label is known.
        key: adds `posterior_predictive`, `prior_predictive` and `prior`, from `replicate`.
        num_replicates: as in `replicate`.
        class_names: `(K,)`; by default, the numbers.

    Returns:
        The tree. The rows are its variable `x`, with the dimensions `row` and `feature`.
    """
    arviz = require("arviz", "arviz")
    draws = in_chains(draws)
    if not isinstance(draws, Params | Student | Mixture):
        raise TypeError(f"to_arviz takes draws of Params, a Student or a Mixture, not {draws}.")
    if (x is None) != (y is None) or (key is not None and y is None):
        raise ValueError("The log-likelihood and the predictive draws need both x and y.")
    classes = list(range(draws.num_classes) if class_names is None else class_names)
    if len(set(classes)) != len(classes) or len(classes) != draws.num_classes:
        raise ValueError(f"class_names must be {draws.num_classes} different names, not {classes}.")
    extra, statistics = info.by_draw() if isinstance(info, Info) else ({}, {})
    groups: dict[str, Any] = {"posterior": read_outs(draws) | extra, "sample_stats": statistics}
    if x is not None:
        groups["log_likelihood"] = {"rows": pointwise_log_likelihood(draws, x, y, labeled=labeled)}
        groups["observed_data"] = {"x": query_rows(draws, x)}
    if key is not None:
        made = replicate(key, draws, info, y=y, labeled=labeled, num_replicates=num_replicates)
        groups["posterior_predictive"] = {"x": made.posterior}
        if made.prior is not None:
            groups |= {"prior": read_outs(made.prior_draws), "prior_predictive": {"x": made.prior}}
    names = list(draws.origin.names or range(draws.num_features))
    tree = arviz.from_dict(
        jax.device_get({name: group for name, group in groups.items() if group}),
        coords={"class": classes, "feature": names, "other_feature": names},
        dims=_dimensions(draws),
    )
    if key is not None:
        tree["posterior_predictive"].coords["draw"] = np.asarray(made.numbers)
    if x is not None:
        rows, known = training_rows(query_rows(draws, x), y, None, labeled, draws.num_classes)
        labels = np.array(classes)[np.asarray(rows.y, int)]
        labels = labels if known is None else np.where(known, labels.astype(str), "unlabelled")
        for group in tree.children.values():
            if "row" in group.dims:
                group.coords["label"] = "row", labels
    return tree
