"""What differs between the conjugate families of the three covariance structures.

Each is written in terms of the predictive's degrees of freedom τ and a matrix C = Ψ/τ, where Ψ is
the scale of an inverse-Wishart with ν = τ + d − 1, or that of inverse-gammas (τ/2, Ψ/2). Then
E[Σ⁻¹] = C⁻¹·ν/τ and E[Σ] = C·τ/(τ − 2), and dropping columns leaves τ as it is.
"""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from gdajax._kernels.arithmetic import matmul
from gdajax._kernels.distances import Scorer
from gdajax.covariance import Factor, Support
from gdajax.kinds import KindLike, kind_of
from gdajax.models import Params
from gdajax.models.student import log_constant, log_kernel, log_mean_square, student_scorer


class Family(ABC):
    """The distribution of G covariances of one structure."""

    def cells(self, width: int) -> int:
        """The degrees of freedom that one row adds."""
        return 1

    def ranks(self, support: Support) -> Float[Array, " d"]:
        """The degrees of freedom, beyond τ, of each column's variance given the earlier columns."""
        return jnp.zeros_like(support.mask)

    def excess(self, support: Support) -> Array:
        """ν − τ."""
        return jnp.maximum(self.ranks(support).max(), 0)

    def mixing_width(self, width: int) -> int:
        """The number of independent χ² variables in a predictive draw."""
        return 1

    def scorer(self, params: Params, df: Array, spread: Array, *, relative: bool) -> Scorer:
        """The predictive's log-densities over the kept columns."""
        return student_scorer(params, df, spread, relative=relative)

    def scoring_cost(self, params: Params) -> int:
        return params.scoring_cost() + params.num_classes

    @abstractmethod
    def scaled(self, factor: Any, multiples: Float[Array, " g"]) -> Factor:
        """The factor of these multiples of the matrices."""

    @abstractmethod
    def draw(self, key: Array, factor: Any, df: Float[Array, " g"]) -> Factor:
        """One draw of the covariances, given the factor of C."""


class InverseWishart(Family):
    def ranks(self, support: Support) -> Array:
        return jnp.maximum(jnp.cumsum(support.kept, dtype=support.mask.dtype) - 1, 0)

    def scaled(self, factor: Any, multiples: Array) -> Factor:
        whitening = factor.whitening * lax.rsqrt(multiples)[:, None, None]
        scaled: Factor = replace(factor, whitening=whitening)
        return scaled

    def draw(self, key: Array, factor: Any, df: Array) -> Factor:
        # Bartlett's A, with its columns reversed so that AᵀA is Wishart and A·W stays a lower
        # triangle: the draw's own whitening matrix, with nothing to factorise.
        normal_key, chi_key = jax.random.split(key)
        whitening, support = jnp.tril(factor.whitening), factor.support
        freedom = df[:, None] + self.ranks(support)[None]
        roots = jnp.sqrt(freedom) * jnp.exp(0.5 * log_mean_square(chi_key, freedom))
        below = jnp.tril(jax.random.normal(normal_key, whitening.shape, whitening.dtype), -1)
        product = matmul(below, whitening) + roots[:, :, None] * whitening
        product = jnp.where(support.kept[None, :, None], product, 0)
        return self.scaled(replace(factor, whitening=product), df)


class InverseGammas(Family):
    def scaled(self, factor: Any, multiples: Array) -> Factor:
        inverse_sds = factor.inverse_sds * lax.rsqrt(multiples)[:, None]
        scaled: Factor = replace(factor, inverse_sds=inverse_sds)
        return scaled

    def draw(self, key: Array, factor: Any, df: Array) -> Factor:
        logs = log_mean_square(key, jnp.broadcast_to(df[:, None], factor.inverse_sds.shape))
        drawn: Factor = replace(factor, inverse_sds=factor.inverse_sds * jnp.exp(0.5 * logs))
        return drawn


class OneForEachColumn(InverseGammas):
    """The predictive is a product of univariate t distributions."""

    def mixing_width(self, width: int) -> int:
        return width

    def scorer(self, params: Params, df: Array, spread: Array, *, relative: bool) -> Scorer:
        width, log_det = params.factor.support.size, params.gaussians.log_dets(relative=relative)
        constants = width * log_constant(jnp.log(spread), df, 1) - log_det / 2

        def scores(x: Array) -> Array:
            squares = params.factor.whiten(x[None] - params.offsets[:, None]) ** 2
            terms = log_kernel(squares / spread[:, None, None], df[:, None, None], 1)
            return constants[None] + terms.sum(-1).T

        return scores

    def scoring_cost(self, params: Params) -> int:
        return params.num_classes * params.num_features


class OneForAllColumns(InverseGammas):
    def cells(self, width: int) -> int:
        return width


_FAMILIES = {
    "full": InverseWishart(),
    "diagonal": OneForEachColumn(),
    "spherical": OneForAllColumns(),
}


def family_of(kind: KindLike) -> Family:
    """The conjugate family of a covariance structure."""
    return _FAMILIES[kind_of(kind, "bayes").statistics]
