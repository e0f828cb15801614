"""P-values of distances, and distances relative to all the data."""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from gdajax._base.arrays import Data
from gdajax._kernels.arithmetic import matmul, sqrt
from gdajax._kernels.distances import Scorer
from gdajax._kernels.spectral import principal_axes
from gdajax.kinds import kind_of
from gdajax.models import Calibrated, Params, location_and_scale
from gdajax.models.student import Student
from gdajax.outliers._nulls import distance_null, student_null, tempered
from gdajax.scoring.evaluation import evaluate
from gdajax.scoring.scores import kept_distances, mahalanobis_scorer


def p_values(
    params: Params | Student | Calibrated, x: Data, *, observed: Data | None = None
) -> Float[Array, "... k"]:
    """The chance that a new row of class k lies further from its mean than x does.

    For known parameters, that is P(χ²_d > D_k²), where d counts the columns that are kept and
    observed. For a fit, it allows for the errors of the estimates. With a full covariance of ν
    degrees of freedom and a mean of n rows, D_k²·n/(n + 1)·(ν − d + 1)/(νd) is Hotelling's
    F(d, ν − d + 1). The values are approximate for a regularised, shrunk, low-rank or tied fit.
    For a `Student` with known parameters, D_k²/d is F(d, df), and a fit adds its errors.

    A class that had no rows gives 0. D_k² is that of `mahalanobis_sq`, with its penalty for a row
    off the subspace of the training rows.
    `p_values(...).max(-1)` is small for a row that fits no class.

    Example:
        >>> import gdajax as gda
        >>> params = gda.from_moments([[0.0], [10.0]], [[1.0]], shared=True)
        >>> print(p_values(params, [1.96]).round(3))
        [0.05 0.  ]
        >>> fitted = gda.fit([[-1.0], [0.0], [1.0]], [0, 0, 0])
        >>> print(f"{p_values(fitted, [1.96])[0]:.3f}")
        0.232
    """
    params, df = location_and_scale(params)
    kind_of(params.kind, "p_values")
    return evaluate(_tail_probabilities, params, x, observed, extra=df)


def _tail_probabilities(params: Params, df: Array | None) -> Scorer:
    distances = mahalanobis_scorer(params, None)
    null = distance_null(params) if df is None else student_null(params, df)

    def tails(x: Array) -> Array:
        squares = distances(x)
        statistics, nulls = squares, null
        if df is None and kind_of(params.kind).statistics == "diagonal":
            statistics, nulls = tempered(params, x, squares, null)
        p = jax.tree.map(lambda leaf: leaf[None], nulls).tail(statistics)
        return jnp.where(squares == jnp.inf, 0, p)

    return tails


def relative_mahalanobis(
    params: Params | Student | Calibrated, x: Data, *, observed: Data | None = None
) -> Float[Array, "..."]:
    """min_k D_k²(x) − D₀²(x), which is large for an outlier (Ren and others, 2021).

    D₀ is the distance under one Gaussian with the mean and covariance of the whole model:
    μ₀ = Σ_k π_k·μ_k and Σ₀ = Σ_k π_k·(Σ_k + (μ_k − μ₀)(μ_k − μ₀)ᵀ). Subtracting it cancels the
    directions in which the classes do not differ, whose noise hides outliers in wide embeddings.
    The dropped columns are among those, so the penalty for leaving their subspace cancels too. A
    `Student` has its scale matrices as Σ_k.

    Example:
        >>> import gdajax as gda
        >>> params = gda.from_moments([[-3.0, 0.0], [3.0, 0.0]], jnp.eye(2), shared=True)
        >>> [f"{score:.1f}" for score in relative_mahalanobis(params, [[0.0, 0.0], [3.0, 5.0]])]
        ['9.0', '-0.9']
    """
    return evaluate(relative_scorer, location_and_scale(params)[0], x, observed)


def relative_scorer(params: Params, _: None) -> Scorer:
    """A function from centred rows to what `relative_mahalanobis` gives."""
    distances, prior = kept_distances(params), params.class_prior
    within, centre = params.pooled(prior).factor, matmul(prior, params.offsets)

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
        # The derivative of `min` compares its result with a copy that may be rounded otherwise.
        squares = distances(x)
        return jnp.take_along_axis(squares, squares.argmin(-1, keepdims=True), 1)[:, 0] - background

    return relative
