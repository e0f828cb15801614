"""Parameter counts and information criteria. Lower criteria are better."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float

from gdajax._base.arrays import Data
from gdajax._base.pytree import is_traced
from gdajax._base.rows import Chunk, Rows
from gdajax._kernels.arithmetic import poison
from gdajax.covariance import Kind, LowRank, structure_of
from gdajax.models.base import Model, check_model
from gdajax.models.gaussian import Params
from gdajax.models.student import Student
from gdajax.scoring.scores import log_joint

F = TypeVar("F", bound=Callable[..., Any])


def _wide(count: ArrayLike) -> Array:
    """A count in a type that its products cannot overflow: int64 if JAX has it, else float32."""
    has_int64 = jax.dtypes.canonicalize_dtype(np.int64) == np.int64
    return jnp.asarray(count).astype(np.int64 if has_int64 else np.float32)


def _exact_if_concrete(count: F) -> F:
    @functools.wraps(count)
    def exact(model: Model) -> Any:
        if is_traced(model):
            return count(model)
        with jax.enable_x64(True), jax.ensure_compile_time_eval():
            result = count(model)
        return result if is_traced(result) else np.asarray(result)[()]

    return cast(F, exact)


def covariance_parameters(kind: Kind, width: ArrayLike) -> Array:
    """The free entries of one covariance of this kind over `width` columns."""
    d = _wide(width)
    if isinstance(kind, LowRank):
        # Loadings up to a rotation, and the noise level (Tipping and Bishop 1999).
        rank = jnp.clip(d - 1, 0, kind.rank)
        return d * rank - rank * (rank - 1) // 2 + jnp.minimum(d, 1)
    return (jnp.minimum(d, 1), d, d * (d + 1) // 2)[structure_of(kind).axes]


@_exact_if_concrete
@functools.singledispatch
def num_parameters(model: Model) -> Array:
    """The number of free parameters: class probabilities, means and covariances.

    Classes with no rows and dropped columns do not count, and a regularizer changes nothing.
    A `Student`'s finite degrees of freedom count, once if it is shared. Batch axes carry through.
    Other models join with `@num_parameters.register`.

    The result is a NumPy int64. Under a transformation it is an int64 too, or a float32 while JAX
    is limited to 32 bits.

    Example:
        >>> import gdajax as gda
        >>> params = gda.from_moments([[0.0, 0.0], [3.0, 0.0]], [[1, 0], [0, 1]], shared=True)
        >>> int(num_parameters(params))
        8
    """
    raise TypeError(f"No parameter count is registered for {type(model).__name__}.")


@num_parameters.register
def _gaussian_parameters(model: Params) -> Array:
    classes, width = model.present.sum(-1), _wide(model.kept_features.sum(-1))
    covariances = (1 if model.shared else classes) * covariance_parameters(model.kind, width)
    return classes - 1 + classes * width + covariances


@num_parameters.register
def _student_parameters(model: Student) -> Array:
    free = model.present & jnp.isfinite(model.df)
    return _gaussian_parameters(model.params) + (free.any(-1) if model.shared else free.sum(-1))


def bic(model: Model, x: Data, y: Data, *, weights: Data | None = None) -> Float[Array, ""]:
    """Schwarz's criterion −2·ℓ + p·log n, with ℓ = Σ_i w_i·log p(x_i, y_i) and n = Σ_i w_i.

    ℓ is largest for a fit with `unbiased=False`. Weights are counts, so their scale matters.
    mclust reports the negative of this.

    Example:
        >>> import gdajax as gda
        >>> x, y = [[-2.0], [0.0], [0.0], [2.0]], [0, 0, 1, 1]
        >>> print(f"{bic(gda.fit(x, y, shared=True, unbiased=False), x, y):.2f}")
        22.44
    """
    deviance, count = _deviance(model, x, y, weights)
    return deviance + num_parameters(model).astype(count.dtype) * jnp.log(count)


def aic(model: Model, x: Data, y: Data, *, weights: Data | None = None) -> Float[Array, ""]:
    """Akaike's criterion −2·ℓ + 2·p, with ℓ as in `bic`."""
    deviance, count = _deviance(model, x, y, weights)
    return deviance + 2 * num_parameters(model).astype(count.dtype)


def _deviance(model: Model, x: Data, y: Data, weights: Data | None) -> tuple[Array, Array]:
    """−2·ℓ, and the total weight."""
    check_model(model)
    rows = Rows.of(x, y, weights, model.num_classes)
    joint = log_joint(model, x)
    scored = Rows(joint, rows.y, rows.weights, rows.num_classes, None)
    totals: tuple[Array, Array] = _totals(scored.whole())
    if not is_traced(totals) and np.isnan(totals[0]):
        rows.check_values()
    return totals


@jax.jit
def _totals(chunk: Chunk) -> tuple[Array, Array]:
    labels, weights, bad = chunk.memberships()
    terms = chunk.x if labels is None else jnp.take_along_axis(chunk.x, labels[:, None], 1)[:, 0]
    weights = jnp.ones_like(terms) if weights is None else weights
    return poison(bad, (-2 * (weights * jnp.where(weights != 0, terms, 0)).sum(), weights.sum()))
