"""Information criteria. Lower ones are better."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from gdajax._base.arrays import Data
from gdajax._base.faults import shows_nan
from gdajax._base.programs import jit
from gdajax._base.rows import Chunk, Rows
from gdajax._kernels.arithmetic import nan_if
from gdajax.models import Model, check_model, uncalibrated
from gdajax.models.counts import num_parameters
from gdajax.scoring.scores import log_joint


def bic(model: Model, x: Data, y: Data, *, weights: Data | None = None) -> Float[Array, ""]:
    """Schwarz's criterion −2·ℓ + p·log n, with ℓ = Σ_i w_i·log p(x_i, y_i) and n = Σ_i w_i.

    ℓ is largest for a fit with `unbiased=False`. Weights are counts, so their scale matters.
    mclust reports the negative of this.

    Example:
        >>> import gdajax as gda
        >>> x, y = [[-2.0], [0.0], [0.0], [2.0]], [0, 0, 1, 1]
        >>> print(f"{bic(gda.fit(x, y, shared=True, unbiased=False), x, y):.2f}")
        22.44
    """
    deviance, count = _deviance(model, x, y, weights)
    return deviance + num_parameters(model).astype(count.dtype) * jnp.log(count)


def aic(model: Model, x: Data, y: Data, *, weights: Data | None = None) -> Float[Array, ""]:
    """Akaike's criterion −2·ℓ + 2·p, with ℓ as in `bic`."""
    deviance, count = _deviance(model, x, y, weights)
    return deviance + 2 * num_parameters(model).astype(count.dtype)


def _deviance(model: Model, x: Data, y: Data, weights: Data | None) -> tuple[Array, Array]:
    """−2·ℓ, and the total weight."""
    check_model(model)
    rows = Rows.of(x, y, weights, model.num_classes, sparse=True)
    joint = log_joint(uncalibrated(model), x)
    scored = Rows(joint, rows.y, rows.weights, rows.num_classes, None)
    totals: tuple[Array, Array] = _totals(scored.standard_chunk())
    if shows_nan(totals[0]):
        rows.check_values()
    return totals


@jit
def _totals(chunk: Chunk) -> tuple[Array, Array]:
    labels, weights, bad = chunk.memberships()
    terms = chunk.x if labels is None else jnp.take_along_axis(chunk.x, labels[:, None], 1)[:, 0]
    weights = jnp.ones_like(terms) if weights is None else weights
    return nan_if(bad, (-2 * (weights * jnp.where(weights != 0, terms, 0)).sum(), weights.sum()))
