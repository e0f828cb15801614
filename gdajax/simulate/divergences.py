"""How far apart the classes of a Gaussian model are. Dropped columns are left out."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from gdajax._base.programs import jit_with
from gdajax.covariance import Covariance, Factor, FullCovariance
from gdajax.covariance.diagonal import DiagonalCovariance
from gdajax.models import Calibrated, Params, gaussian_fit

Row = Callable[[Params, FullCovariance | DiagonalCovariance, Array], Array]


def bhattacharyya(params: Params | Calibrated) -> Float[Array, "k k"]:
    """The Bhattacharyya distance B between each pair of classes; NaN for a class with no rows.

    With Σ = (Σ_a + Σ_b)/2 and δ = μ_a − μ_b, B = δᵀΣ⁻¹δ/8 + ½·log(|Σ|/√(|Σ_a|·|Σ_b|)). The Bayes
    error of two classes is at most √(π_a·π_b)·exp(−B).

    Example:
        >>> import gdajax as gda
        >>> params = gda.from_moments([[0.0], [2.0]], [[1.0]], shared=True)
        >>> bhattacharyya(params).tolist()
        [[0.0, 0.5], [0.5, 0.0]]
    """
    params = gaussian_fit(params)
    return _between_classes(params, _bhattacharyya_row, 1 / 8)


def kl_divergence(params: Params | Calibrated) -> Float[Array, "k k"]:
    """Entry (a, b) is KL(class a ‖ class b), in nats; NaN for a class with no rows.

    With δ = μ_a − μ_b, it is ½·(tr(Σ_b⁻¹Σ_a) − d + δᵀΣ_b⁻¹δ + log|Σ_b| − log|Σ_a|).
    """
    params = gaussian_fit(params)
    return _between_classes(params, _kl_row, 1 / 2)


def _squared_gaps(factor: Factor, params: Params, a: Array) -> Array:
    """The squared distance of each class's mean from that of class a, by that class's factor."""
    gaps = params.offsets - params.offsets[a][None]
    return (factor.whiten(gaps[None] if params.shared else gaps[:, None]) ** 2).sum(-1).ravel()


def _bhattacharyya_row(
    params: Params, matrices: FullCovariance | DiagonalCovariance, a: Array
) -> Array:
    middle: Covariance = type(matrices)(0.5 * (matrices.entries + matrices.entries[a][None]))
    factor, log_dets = middle.factor(params.factor.support)[0], params.factor.log_det()
    spread = factor.log_det() - 0.5 * (log_dets + log_dets[a])
    return _squared_gaps(factor, params, a) / 8 + spread / 2


def _kl_row(params: Params, matrices: FullCovariance | DiagonalCovariance, a: Array) -> Array:
    factor, own = params.factor, matrices.entries[a]
    if matrices.correlated:
        traces = jnp.trace(factor.solve(own[None]), axis1=1, axis2=2)
    else:
        traces = factor.solve(own[None, None]).sum((1, 2))
    spread = traces - factor.support.size + factor.log_det() - factor.log_det()[a]
    return (_squared_gaps(factor, params, a) + spread) / 2


@jit_with(1, 2)
def _between_classes(params: Params, row: Row, share_if_shared: float) -> Array:
    classes = jnp.arange(params.num_classes)
    if params.shared:
        gaps = lax.map(lambda a: _squared_gaps(params.factor, params, a), classes)
        values = share_if_shared * gaps
    else:
        correlated = params.factor.covariance().correlated
        matrices = (
            FullCovariance(params.covariances)
            if correlated
            else DiagonalCovariance(params.variances)
        )
        values = lax.map(lambda a: row(params, matrices, a), classes)
    values = jnp.maximum(values, 0) * (classes[:, None] != classes[None])
    return jnp.where(params.present[:, None] & params.present[None], values, jnp.nan)
