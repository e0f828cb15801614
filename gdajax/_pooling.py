"""A model's classes under one covariance."""

from dataclasses import replace

from jax import Array
from jaxtyping import Float

from gdajax.covariance import Covariance
from gdajax.covariance.full import FullCovariance
from gdajax.covariance.woodbury import LowRankCovariance
from gdajax.models.gaussian import Params


def with_pooled_covariance(params: Params, shares: Float[Array, " k"]) -> Params:
    """The same means, with Σ_k shares_k·Σ_k as the covariance of every class."""
    if params.shared:
        return params
    factor, _ = _pooled(params.factor.covariance(), shares).factor(params.factor.support)
    return replace(params, factor=factor, shared=True)


def _pooled(covariance: Covariance, shares: Array) -> Covariance:
    pooled = covariance.pooled(shares)
    # The axes of many classes can outnumber the columns.
    if isinstance(pooled, LowRankCovariance) and pooled.basis.shape[1] >= len(pooled.unit):
        return FullCovariance(pooled.dense())
    return pooled
