"""The classes of a Gaussian truth as linear maps of independent standard normals."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from gdajax._kernels.arithmetic import divide, matmul, sqrt
from gdajax.covariance import DiagonalFactor, Factor, FullFactor
from gdajax.covariance.woodbury import WoodburyFactor
from gdajax.models import Params, gaussian_fit, uncalibrated


def gaussian_truth(truth: Any, caller: str) -> Params:
    """The truth as one `Params`; any other is refused."""
    if not isinstance(uncalibrated(truth), Params):
        raise TypeError(
            f"{caller} needs Gaussian classes, a Params, as its truth, not a "
            f"{type(uncalibrated(truth)).__name__}."
        )
    return gaussian_fit(truth)


class Latent(NamedTuple):
    """x − μ = z·loadings + e∘sds over all columns, the dropped ones too. A part may be None."""

    loadings: Float[Array, "g r d"] | None
    sds: Float[Array, "g d"] | None

    @classmethod
    def of(cls, factor: Factor) -> "Latent":
        support = factor.support
        if isinstance(factor, FullFactor):
            return cls(factor.cholesky().mT, None)
        if isinstance(factor, DiagonalFactor):
            return cls(None, divide(1, jnp.where(support.kept[None], factor.inverse_sds, 0)))
        assert isinstance(factor, WoodburyFactor)
        source = factor.source
        loadings = sqrt(source.loadings)[..., None] * source.basis
        sds = jnp.where(support.kept[None], sqrt(source.diagonal()), 0)
        if support.combinations is not None:
            # Dropped columns follow the first kept ones, whose noise is thus not theirs alone.
            count = len(support.combinations)
            copied = jax.nn.one_hot(support.first_kept(count), sds.shape[1], dtype=sds.dtype)
            copied = jnp.where((jnp.arange(count) < support.size)[:, None], copied, 0)
            loadings = jnp.concatenate([loadings, copied[None] * sds[:, None]], 1)
            sds = jnp.where(copied.any(0)[None], 0, sds)
        return cls(support.extend(loadings), sds)

    def root(self) -> Float[Array, "g m d"]:
        """Rows whose outer products sum to each covariance."""
        own = None if self.sds is None else jax.vmap(jnp.diag)(self.sds)
        return jnp.concatenate([part for part in (self.loadings, own) if part is not None], 1)

    def variances_along(self, slope: Float[Array, " d"]) -> Float[Array, " g"]:
        """The variance of slopeᵀx."""
        parts = [] if self.loadings is None else [matmul(self.loadings, slope)]
        parts += [] if self.sds is None else [self.sds * slope[None]]
        return (jnp.concatenate(parts, 1) ** 2).sum(1)
