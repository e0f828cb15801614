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

from gdajax._kernels.arithmetic import divide, matmul
from gdajax._kernels.cholesky import invert_by_products
from gdajax._kernels.distances import Scorer
from gdajax.covariance import Factor, StoredCovariance, Support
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

    def draw(self, key: Array, factor: Any, df: Float[Array, " g"]) -> Factor:
        """One draw of the covariances, given the factor of C."""
        return self.drawn(factor, df, log_mean_square(key, self.freedom(factor, df)), None)

    @abstractmethod
    def freedom(self, factor: Any, df: Float[Array, " g"]) -> Float[Array, "g d_or_1"]:
        """The degrees of freedom of the χ² variables in a draw."""

    @abstractmethod
    def drawn(self, factor: Any, df: Array, logs: Array, normals: Any) -> Factor:
        """The draw for these log(χ²/`freedom`), and normals in the shape of `factor.free()`."""

    @abstractmethod
    def whitened(self, factor: Any, matrices: StoredCovariance) -> StoredCovariance:
        """W·M·Wᵀ."""

    @abstractmethod
    def coloured(self, factor: Any, vectors: Float[Array, "g n d"]) -> Float[Array, "g n d"]:
        """W⁻¹·v, over the kept columns."""

    @abstractmethod
    def chained(self, inner: Any, outer: Any) -> Factor:
        """The factor that whitens by `outer`, and then by `inner`."""

    @abstractmethod
    def variances(self, factor: Any) -> Float[Array, "g d"]:
        """Those of the kept columns."""


class InverseWishart(Family):
    def ranks(self, support: Support) -> Array:
        return jnp.maximum(jnp.cumsum(support.kept, dtype=support.mask.dtype) - 1, 0)

    def scaled(self, factor: Any, multiples: Array) -> Factor:
        whitening = factor.whitening * lax.rsqrt(multiples)[:, None, None]
        scaled: Factor = replace(factor, whitening=whitening)
        return scaled

    def draw(self, key: Array, factor: Any, df: Array) -> Factor:
        normal_key, chi_key = jax.random.split(key)
        normals = jax.random.normal(normal_key, factor.whitening.shape, factor.whitening.dtype)
        return self.drawn(factor, df, log_mean_square(chi_key, self.freedom(factor, df)), normals)

    def freedom(self, factor: Any, df: Array) -> Array:
        return df[:, None] + self.ranks(factor.support)[None]

    def drawn(self, factor: Any, df: Array, logs: Array, normals: Array) -> Factor:
        # Bartlett's A, with its columns reversed so that AᵀA is Wishart and A·W stays a lower
        # triangle: the draw's own whitening matrix, with nothing to factorise.
        whitening = jnp.tril(factor.whitening)
        roots = jnp.sqrt(self.freedom(factor, df)) * jnp.exp(0.5 * logs)
        product = matmul(jnp.tril(normals, -1), whitening) + roots[:, :, None] * whitening
        product = jnp.where(factor.support.kept[None, :, None], product, 0)
        return self.scaled(replace(factor, whitening=product), df)

    def whitened(self, factor: Any, matrices: StoredCovariance) -> StoredCovariance:
        return matrices.from_products(factor.whiten(factor.whiten(matrices.entries).mT))

    def _lower(self, factor: Any) -> Array:
        dropped = jnp.diag(1 - factor.support.mask)[None]
        return invert_by_products(factor.whitening + dropped) - dropped

    def coloured(self, factor: Any, vectors: Array) -> Array:
        return matmul(vectors, self._lower(factor).mT)

    def chained(self, inner: Any, outer: Any) -> Factor:
        chained: Factor = replace(outer, whitening=matmul(inner.whitening, outer.whitening))
        return chained

    def variances(self, factor: Any) -> Array:
        return (self._lower(factor) ** 2).sum(2)


class InverseGammas(Family):
    def scaled(self, factor: Any, multiples: Array) -> Factor:
        inverse_sds = factor.inverse_sds * lax.rsqrt(multiples)[:, None]
        scaled: Factor = replace(factor, inverse_sds=inverse_sds)
        return scaled

    def freedom(self, factor: Any, df: Array) -> Array:
        return jnp.broadcast_to(df[:, None], factor.inverse_sds.shape)

    def drawn(self, factor: Any, df: Array, logs: Array, normals: Any) -> Factor:
        drawn: Factor = replace(factor, inverse_sds=factor.inverse_sds * jnp.exp(0.5 * logs))
        return drawn

    def whitened(self, factor: Any, matrices: StoredCovariance) -> StoredCovariance:
        return matrices.from_products(factor.solve(matrices.variances()[:, None])[:, 0])

    def coloured(self, factor: Any, vectors: Array) -> Array:
        return vectors * divide(factor.support.mask[None], factor.inverse_sds)[:, None]

    def chained(self, inner: Any, outer: Any) -> Factor:
        chained: Factor = replace(outer, inverse_sds=inner.inverse_sds * outer.inverse_sds)
        return chained

    def variances(self, factor: Any) -> Array:
        variances: Array = factor.covariance().variances()
        return variances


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
