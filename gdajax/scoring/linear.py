"""Read-outs of a model with one covariance for all classes: its weights, and their patterns."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from gdajax._base.arrays import Data, borrow
from gdajax._base.faults import Faults
from gdajax._base.programs import jit
from gdajax._base.rows import Chunk, Rows
from gdajax._kernels.arithmetic import all_finite, divide, log, matmul, sqrt
from gdajax._kernels.spectral import principal_axes
from gdajax.models import Calibrated, Linear, Params, gaussian_fit, uncalibrated
from gdajax.models.gaussian import over_batch

# Along a direction, the scores are taken not to vary if their spread is under this many steps of
# the float type, beside the widest. Means on a line are off it by rounding, which Σ⁻¹ enlarges.
FLAT_STEPS = 1000


class LinearWeights(NamedTuple):
    """The log-posteriors are log_softmax(x @ weights.T + intercepts)."""

    weights: Float[Array, "*batch k d"]
    intercepts: Float[Array, "*batch k"]


def _has_batch_axes(params: Params | Linear | Calibrated) -> bool:
    return isinstance(params, Params | Calibrated) and params.class_prior.ndim > 1


def _check_linear(params: Params, caller: str) -> None:
    if not params.shared:
        raise ValueError(
            f"{caller} needs a linear model, and this one has a covariance for each class. Fit "
            "with shared=True, or read its quadratic form from boundary."
        )


def linear_weights(params: Params | Linear | Calibrated) -> LinearWeights:
    """The weights `(K, d)` and intercepts `(K,)` of a shared kind, in the units of x.

    With μ̄ = Σ_k π_k·μ_k, they are w_k = Σ⁻¹(μ_k − μ̄) and log π_k − w_kᵀ(μ_k + μ̄)/2. Those of the
    log-odds of two classes are differences. A dropped column has weight 0. A class of prior 0 has
    weights 0 and the intercept −inf. The model may have batch axes. One from `from_linear` gives
    back what it was given.

    Example:
        >>> import gdajax as gda
        >>> weights, intercepts = linear_weights(gda.from_moments([[0], [2]], [[1]], shared=True))
        >>> print(weights[1] - weights[0], (intercepts[1] - intercepts[0]).round(3))
        [2.] -2.0
    """
    if isinstance(given := uncalibrated(params), Linear):
        return LinearWeights(given.weights, given.intercepts)
    if _has_batch_axes(params):
        return over_batch(linear_weights, params)
    params = gaussian_fit(params, shared=True)
    _check_linear(params, "linear_weights")
    return linear_form(params)[0]


def _deviations(params: Params) -> tuple[Float[Array, "k d"], Float[Array, "1 d"]]:
    """μ_k − μ̄, or 0 for a class of prior 0; and μ̄, measured from the origin."""
    centre = matmul(params.class_prior, params.offsets)[None]
    return jnp.where(params.class_prior[:, None] == 0, 0, params.offsets - centre), centre


@jit
def linear_form(params: Params) -> tuple[LinearWeights, Float[Array, ""]]:
    """`linear_weights`, and the scores' mean under the prior, which is the same for every x."""
    prior, (deviations, centre) = params.class_prior, _deviations(params)
    weights = params.factor.solve(deviations[None])[0]
    middles = params.origin.place((params.offsets + centre) / 2)
    at_centre = log(prior) - (weights * deviations).sum(-1) / 2
    level = matmul(prior, jnp.where(prior == 0, 0, at_centre))
    return LinearWeights(weights, log(prior) - (weights * middles).sum(-1)), level


def haufe_patterns(
    params: Params | Calibrated, x: Data | None = None, *, weights: Data | None = None
) -> Float[Array, "*batch k d"]:
    """How each column moves with each of a linear model's scores (Haufe et al., 2014).

    A column can have a large weight only to cancel noise in others. Its pattern is then small. For
    the scores s = W·x of `linear_weights`, the patterns `(K, d)` are Cov(s)⁺·Cov(s, x): the slopes
    of x on s. With two classes, both lie along the difference of the means. A dropped copy of a
    column has that column's pattern. The model may have batch axes.

    Args:
        params: a model with a shared covariance.
        x: rows `(n, d)` from which to take the covariances. By default they are the model's own,
            which differ from the data's if it is regularised or not of the full kind.
        weights: `(n,)`, for those rows.

    Example:
        >>> import gdajax as gda
        >>> params = gda.from_moments([[0, 0], [1, 0]], [[2, 1], [1, 1]], shared=True)
        >>> print(linear_weights(params).weights[1].round(3))
        [ 0.5 -0.5]
        >>> print(abs(haufe_patterns(params)[1]).round(3))
        [1. 0.]
    """
    if _has_batch_axes(params):
        return over_batch(lambda one: haufe_patterns(one, x, weights=weights), params)
    params = gaussian_fit(params, shared=True)
    _check_linear(params, "haufe_patterns")
    if x is None:
        if weights is not None:
            raise ValueError("weights are those of the rows x, and no x is given.")
        return _model_patterns(params)
    ordered = params.origin.in_order(x)
    count = len(borrow(ordered, "x"))
    rows = Rows.of(ordered, np.zeros(count, np.int32), weights, 1)
    patterns: Array
    patterns, faults = _data_patterns(params, rows.standard_chunk())
    faults.report(rows.check_not_empty)
    return patterns


def _solve_normal(root: Float[Array, "m k"], right: Float[Array, "k d"]) -> Float[Array, "k d"]:
    """(rootᵀ·root)⁺·right. The K scores have a fixed mean, so its rank is under K."""
    rank = min(len(right) - 1, right.shape[1], len(root))
    if rank == 0:
        return 0 * right
    values, axes = principal_axes(root, rank, precise=True)
    values = jnp.where(
        values > (FLAT_STEPS * jnp.finfo(values.dtype).eps) ** 2 * values[0], values, 0
    )
    return matmul(axes.T, divide(matmul(axes, right), values[:, None]))


@jit
def _model_patterns(params: Params) -> Array:
    # The spread between the classes cancels, which leaves (M·Σ⁻¹·Mᵀ)⁺·M for the deviations M.
    deviations = _deviations(params)[0]
    whitened = params.factor.whiten(deviations[None])[0]
    return _solve_normal(whitened.T, params.factor.support.extend(deviations))


@jit
def _data_patterns(params: Params, chunk: Chunk) -> tuple[Array, Faults]:
    (_, weights), bad = chunk.labels_and_weights(), chunk.memberships()[2]
    rows = jnp.where(weights[:, None] == 0, 0, chunk.features(params.origin))
    shares = divide(weights, weights.sum()).astype(rows.dtype)
    rows = sqrt(shares)[:, None] * (rows - matmul(shares, rows)[None])
    scores = matmul(rows, linear_form(params)[0].weights.T)
    bad |= ~all_finite(rows) | ~weights.any()
    faults = Faults.of({"x and weights must be finite, and some row must count.": bad})
    return faults.spoil(_solve_normal(scores, matmul(scores.T, rows))), faults
