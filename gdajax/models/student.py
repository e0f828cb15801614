"""Student-t classes, with a log-density that stays accurate at any degrees of freedom."""

from dataclasses import replace
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from gdajax._base.origin import Origin
from gdajax._base.pytree import pytree
from gdajax._kernels.distances import Scorer
from gdajax._kernels.gamma import log_gamma_ratio
from gdajax.kinds import KindLike
from gdajax.models.base import Model, describe
from gdajax.models.gaussian import Params


def _finite(df: Array) -> Array:
    """Infinite degrees of freedom as a number that gives the Gaussian to the last digit."""
    return jnp.minimum(df, float(jnp.finfo(df.dtype).eps) ** -2)


def log_kernel(distances: Array, df: Array, width: Array | float) -> Array:
    """The part of the log-density that depends on the squared distance m: −(ν+d)/2·log(1 + m/ν)."""
    df = _finite(df)
    return -0.5 * (df + width) * jnp.log1p(distances / df)


def log_constant(log_det: Array, df: Array, width: Array | float) -> Array:
    """The log-density at the centre, for a scale matrix of that log-determinant."""
    half = jnp.asarray(width, df.dtype) / 2
    return log_gamma_ratio(_finite(df) / 2, half) - half * float(np.log(2 * np.pi)) - log_det / 2


def log_mean_square(key: Array, df: Array) -> Array:
    """Draws of log(χ²_ν/ν), one for each entry of `df`."""
    shape, keys = _finite(df) / 2, jax.random.split(key)
    # Past this shape, rounding spoils the rejection test, and the cube of a normal is exact to
    # working precision (Wilson and Hilferty).
    large = shape > (1e4 if jnp.finfo(df.dtype).bits == 32 else 1e10)
    low = jnp.where(large | ~(shape > 0), 1, shape)
    exact = jax.random.loggamma(keys[0], low, dtype=df.dtype) - jnp.log(low)
    variance = 1 / (9 * jnp.where(large, shape, 1e4))
    noise = jnp.sqrt(variance) * jax.random.normal(keys[1], df.shape, df.dtype)
    return jnp.where(shape > 0, jnp.where(large, 3 * jnp.log1p(noise - variance), exact), jnp.nan)


def student_scorer(params: Params, df: Array, spread: Array, *, relative: bool) -> Scorer:
    """Log-densities of t classes whose scale matrices are `spread` `(K,)` times `params`'s.

    They are over the kept columns, without the penalty for leaving their subspace.
    """
    distances, width = params.gaussians.distances(), params.factor.support.size
    log_det = params.gaussians.log_dets(relative=relative)
    constants = log_constant(log_det + width * jnp.log(spread), df, width)

    def scores(x: Array) -> Array:
        return constants[None] + log_kernel(distances(x) / spread[None], df[None], width)

    return scores


def student_noise(key: Array, params: Params, df: Array, y: Array) -> Float[Array, "n d"]:
    """Zero-centred draws for the classes `y`, with a χ² for each entry of `df`, `(n, 1 or d)`."""
    normal_key, mixing_key = jax.random.split(key)
    return params.factor.draw(normal_key, y) * jnp.exp(-0.5 * log_mean_square(mixing_key, df))


@pytree
class LocationScale(Model):
    """A model whose centres, shapes and class prior are held as those of Gaussians."""

    params: Params
    """The centres as its means, and the scale matrices, up to a factor, as its covariances."""

    @property
    def origin(self) -> Origin:  # type: ignore[override]
        return self.params.origin

    @property
    def class_prior(self) -> Float[Array, "*batch k"]:  # type: ignore[override]
        """The probability that the next row is of each class."""
        return self.params.class_prior

    @property
    def kind(self) -> KindLike:
        return self.params.kind

    @property
    def shared(self) -> bool:
        return self.params.shared

    @property
    def means(self) -> Float[Array, "*batch k d"]:
        """The centres in the user's units."""
        return self.params.means

    @property
    def kept_features(self) -> Bool[Array, "*batch d"]:
        """False for the columns that were dropped as constant or as combinations of others."""
        return self.params.kept_features

    def marginal(self, observed: Array) -> Self:
        return replace(self, params=self.params.marginal(observed))

    def __repr__(self) -> str:
        details = f"covariance={self.kind!r}", f"shared={self.shared}"
        return describe(type(self).__name__, self.params.offsets, *details)


@pytree
class Student(LocationScale):
    """Class k has prior π_k and a multivariate t density with ν_k degrees of freedom.

    With m the squared Mahalanobis distance from μ_k under the scale matrix S_k, the density is
    Γ((ν+d)/2) / (Γ(ν/2)·(νπ)^(d/2)·|S_k|^½) · (1 + m/ν)^(−(ν+d)/2). An infinite ν gives the
    Gaussian.

    Example:
        >>> import gdajax as gda
        >>> cauchy = Student(gda.from_moments([[0.0]], [[[1.0]]]), jnp.array([1.0]))
        >>> print(f"{1 / jnp.exp(gda.log_density(cauchy, [0.0])):.4f}")
        3.1416
    """

    df: Float[Array, "*batch k"]

    @property
    def scales(self) -> Float[Array, "*batch k d d"]:
        """The scale matrices, dense."""
        return self.params.covariances

    @property
    def covariances(self) -> Float[Array, "*batch k d d"]:
        """ν/(ν − 2) times the scale matrices; NaN where ν ≤ 2, as there is no covariance."""
        return self.scales * self._inflation()[..., None, None]

    @property
    def variances(self) -> Float[Array, "*batch k d"]:
        """The diagonals of the covariances."""
        return self.params.variances * self._inflation()[..., None]

    @property
    def present(self) -> Array:
        return self.params.present

    def _inflation(self) -> Array:
        return jnp.where(self.df > 2, 1 / (1 - 2 / self.df), jnp.nan)

    def scorer(self, *, relative: bool) -> Scorer:
        scorer = student_scorer(self.params, self.df, jnp.ones_like(self.df), relative=relative)
        return scorer if relative else self.params.gaussians.penalised(scorer)

    def scoring_cost(self) -> int:
        return self.params.scoring_cost() + self.num_classes

    def draw(self, key: Array, y: Array) -> Array:
        df = self.df.astype(self.params.offsets.dtype)
        return self.params.offsets[y] + student_noise(key, self.params, df[y, None], y)
