"""The named quantities of a draw, for NumPyro's trace, the diagnostics and ArviZ."""

import jax.numpy as jnp
from jax import Array

from gdajax._base.programs import jit
from gdajax._kernels.arithmetic import inverse_sqrt
from gdajax.kinds import structure_of
from gdajax.models import Mixture, Params


def invariants(model: Mixture, *, centred: bool = False) -> dict[str, Array]:
    """The mean, standard deviations and sorted weights of each class, with any batch axes.

    With `centred`, the means are measured from the origin, and so keep all their digits.
    """
    weights = model.mixing[..., None]
    offsets = model.components.offsets.reshape(*model.mixing.shape, -1)
    centres = (weights * offsets).sum(-2)
    spreads = model.variances + (offsets - centres[..., None, :]) ** 2
    return {
        "class_means": centres if centred else model.origin.place(centres),
        "class_scales": jnp.sqrt((weights * spreads).sum(-2)),
        "sorted_mixing": jnp.sort(model.mixing, descending=True),
    }


@jit
def read_outs(model: Params | Mixture) -> dict[str, Array]:
    """The parameters in the units of the data, with any batch axes."""
    values = {"means": model.means, "class_prior": model.class_prior}
    if isinstance(model, Mixture):
        values |= {"mixing": model.mixing, **invariants(model)}
    if not structure_of(model.kind).correlated:
        return values | {"scales": jnp.sqrt(model.variances)}
    covariances = model.covariances
    variances = jnp.diagonal(covariances, axis1=-2, axis2=-1)
    inverse_sds = inverse_sqrt(variances)
    correlations = covariances * inverse_sds[..., None] * inverse_sds[..., None, :]
    return values | {"scales": jnp.sqrt(variances), "correlations": correlations}
