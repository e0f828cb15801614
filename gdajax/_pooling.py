"""A model's classes under one covariance."""

from dataclasses import replace

from jax import Array
from jaxtyping import Float

from gdajax.covariance import Covariance
from gdajax.covariance.full import FullCovariance
from gdajax.covariance.low_rank import LowRankCovariance
from gdajax.params import Params


def with_pooled_covariance(params: Params, shares: Float[Array, " k"]) -> Params:
    """The same means, with Σ_k shares_k·Σ_k as the covariance of every class."""
    if params.shared:
        return params
    factor, _ = _pooled(params.factor.covariance(), shares).factor(params.factor.support)
    return replace(params, factor=factor, shared=True)


def _pooled(covariance: Covariance, shares: Array) -> Covariance:
    if not isinstance(covariance, LowRankCovariance) or len(covariance.basis) == 1:
        return covariance.pooled(shares)
    # `pooled` would keep only the level of classes with axes of their own. The sum has them all.
    basis = covariance.basis.reshape(1, -1, len(covariance.unit))
    loadings = (shares[:, None] * covariance.loadings).reshape(1, -1)
    noise = (shares * covariance.noise).sum(keepdims=True)
    if basis.shape[1] < basis.shape[2]:
        return replace(covariance, basis=basis, loadings=loadings, noise=noise)
    return FullCovariance.from_rows(basis, loadings).add_diagonal(noise, covariance.unit)
