"""The named quantities of a draw, for NumPyro's trace, the diagnostics and ArviZ."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from gdajax._base.programs import jit
from gdajax._kernels.arithmetic import inverse_sqrt
from gdajax.kinds import structure_of
from gdajax.models import Mixture, Params
from gdajax.models.student import Student

type Draw = Params | Student | Mixture


def _tails(model: Draw) -> dict[str, Array]:
    if isinstance(model, Mixture) and isinstance(model.components, Student):
        return {"df": model.by_class(model.components.df)[..., 0]}
    return {"df": model.df} if isinstance(model, Student) else {}


def _invariants(model: Mixture, *, centred: bool = False) -> dict[str, Array]:
    """The mean, standard deviations and sorted weights of each class, with any batch axes.

    With `centred`, the means are measured from the origin, and so keep all their digits.
    """
    weights, parts = model.mixing[..., None], model.component_params
    offsets = model.by_class(parts.offsets)
    centres = (weights * offsets).sum(-2)
    spreads = model.by_class(parts.variances) + (offsets - centres[..., None, :]) ** 2
    return {
        "class_means": centres if centred else model.origin.place(centres),
        "class_scales": jnp.sqrt((weights * spreads).sum(-2)),
        "sorted_mixing": jnp.sort(model.mixing, descending=True),
    }


def _gaussians(params: Params) -> dict[str, Array]:
    if not structure_of(params.kind).correlated:
        return {"means": params.means, "scales": jnp.sqrt(params.variances)}
    covariances = params.covariances
    variances = jnp.diagonal(covariances, axis1=-2, axis2=-1)
    inverse_sds = inverse_sqrt(variances)
    correlations = covariances * inverse_sds[..., None] * inverse_sds[..., None, :]
    return {"means": params.means, "scales": jnp.sqrt(variances), "correlations": correlations}


@jit
def read_outs(model: Draw) -> dict[str, Array]:
    """The parameters in the units of the data, with any batch axes."""
    values = {"class_prior": model.class_prior, **_tails(model)}
    if not isinstance(model, Mixture):
        return values | _gaussians(model.params if isinstance(model, Student) else model)
    parts = {n: model.by_class(v) for n, v in _gaussians(model.component_params).items()}
    return values | parts | {"mixing": model.mixing, **_invariants(model)}


def watched(model: Draw, probes: Array | None = None) -> dict[str, Array]:
    """The distinct quantities of one draw that stay as they are when components swap numbers.

    For a mixture, `probes` `(K·M, d)` are offsets at which each class's log-density is read too.
    """
    values = {"class_prior": model.class_prior, **_tails(model)}
    if isinstance(model, Mixture):
        if probes is not None:
            scores = model.scorer(relative=False)(probes)
            values["log_densities"] = scores.reshape(*model.mixing.shape, -1).diagonal(0, 0, 2).T
        return values | _invariants(model, centred=True)
    params = model.params if isinstance(model, Student) else model
    parts, groups = _gaussians(params), 1 if params.shared else params.num_classes
    width = params.num_features if structure_of(params.kind).axes else 1
    values |= {"means": params.offsets, "scales": parts["scales"][:groups, :width]}
    if "correlations" in parts and width > 1:
        rows, columns = np.tril_indices(width, -1)
        kept = (params.kept_features[rows] & params.kept_features[columns])[None]
        values["correlations"] = jnp.where(kept, parts["correlations"][:groups, rows, columns], 0)
    return values
