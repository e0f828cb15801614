"""Scores for rows that belong to no class. `x` and `observed` are as in the scoring functions."""

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy import special
from jaxtyping import Float

from gdajax._arrays import Data
from gdajax._evaluation import evaluate
from gdajax._kernels.arithmetic import matmul, sqrt
from gdajax._kernels.distances import Scorer
from gdajax._kernels.spectral import principal_axes
from gdajax._pooling import with_pooled_covariance
from gdajax.model import check_model
from gdajax.params import Params
from gdajax.scoring import mahalanobis_scorer

__all__ = ["p_values", "relative_mahalanobis"]


def p_values(params: Params, x: Data, *, observed: Data | None = None) -> Float[Array, "... k"]:
    """The chance that a row of class k lies further from its mean than x does: P(χ²_d > D_k²).

    d counts the columns that are kept and observed. A class that had no rows gives 0, as does a
    point off the subspace of the training rows. `p_values(...).max(-1)` is small for a row that
    fits no class. The parameters are taken as known, so with few rows for each column the values
    for new rows run too small.

    Example:
        >>> import gdajax as gda
        >>> params = gda.from_moments([[0.0], [10.0]], [[1.0]], shared=True)
        >>> print(p_values(params, [1.96]).round(3))
        [0.05 0.  ]
    """
    check_model(params, Params)
    return evaluate(_tail_probabilities, params, x, observed)


def _tail_probabilities(params: Params, _: None) -> Scorer:
    distances = mahalanobis_scorer(params, None)
    freedom = lax.stop_gradient(jnp.maximum(params.factor.support.size, 1))

    def tails(x: Array) -> Array:
        squares = distances(x)
        # The two ends are exact, and the gamma function's slope is not finite there.
        centre, far = squares <= 0, squares == jnp.inf
        inner = special.gammaincc(freedom / 2, jnp.where(centre | far, 1, squares) / 2)
        return jnp.where(centre, 1, jnp.where(far, 0, inner))

    return tails


def relative_mahalanobis(
    params: Params, x: Data, *, observed: Data | None = None
) -> Float[Array, "..."]:
    """min_k D_k²(x) − D₀²(x), which is large for an outlier (Ren and others, 2021).

    D₀ is the distance under one Gaussian with the mean and covariance of the whole model:
    μ₀ = Σ_k π_k·μ_k and Σ₀ = Σ_k π_k·(Σ_k + (μ_k − μ₀)(μ_k − μ₀)ᵀ). Subtracting it cancels the
    directions in which the classes do not differ, whose noise hides outliers in wide embeddings.

    Example:
        >>> import gdajax as gda
        >>> params = gda.from_moments([[-3.0, 0.0], [3.0, 0.0]], jnp.eye(2), shared=True)
        >>> [f"{score:.1f}" for score in relative_mahalanobis(params, [[0.0, 0.0], [3.0, 5.0]])]
        ['9.0', '-0.9']
    """
    check_model(params, Params)
    return evaluate(_relative_distances, params, x, observed)


def _relative_distances(params: Params, _: None) -> Scorer:
    distances, prior = mahalanobis_scorer(params, None), params.class_prior
    within, centre = with_pooled_covariance(params, prior).factor, matmul(prior, params.offsets)

    def whiten(rows: Array) -> Array:
        return within.whiten((rows - centre[None])[None])[0]

    # Whitened, Σ₀ is the identity but along the few axes on which the means lie.
    rank = max(1, min(params.num_classes - 1, params.num_features))
    between = sqrt(prior)[:, None] * whiten(params.offsets)
    variances, axes = principal_axes(between, rank, precise=True)

    def relative(x: Array) -> Array:
        whitened = whiten(x)
        along = matmul(whitened, axes.T)
        across = whitened - matmul(along, axes)
        background = (across**2).sum(-1) + (along**2 / (1 + variances[None])).sum(-1)
        return distances(x).min(-1) - background

    return relative
