"""How many free parameters a model has."""

import functools
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from gdajax._base.programs import is_traced, jit
from gdajax.kinds import KindLike, kind_of
from gdajax.models.base import Model
from gdajax.models.calibrated import Calibrated
from gdajax.models.gaussian import Params
from gdajax.models.linear import Linear
from gdajax.models.mixture import Mixture
from gdajax.models.student import Student


def _wide(count: ArrayLike) -> Array:
    """A count in a type that its products cannot overflow: int64 if JAX has it, else float32."""
    has_int64 = jax.dtypes.canonicalize_dtype(np.int64) == np.int64
    return jnp.asarray(count).astype(np.int64 if has_int64 else np.float32)


def _exact_if_concrete[F: Callable[..., Any]](count: F) -> F:
    @functools.wraps(count)
    def exact(model: Model) -> Any:
        if is_traced(model):
            return count(model)
        with jax.enable_x64(True), jax.ensure_compile_time_eval():
            result = count(model)
        return result if is_traced(result) else np.asarray(result)[()]

    return cast(F, exact)


@_exact_if_concrete
@functools.singledispatch
def num_parameters(model: Model) -> Array:
    """The number of free parameters: class probabilities, means and covariances.

    Classes with no rows and dropped columns do not count, and a regularizer changes nothing.
    A `Student`'s finite degrees of freedom count, once if it is shared. Batch axes carry through.
    A `Linear` has d + 1 for each class but one. Other models join with `@num_parameters.register`.

    The result is a NumPy int64. Under a transformation it is an int64 too, or a float32 while JAX
    is limited to 32 bits.

    Example:
        >>> import gdajax as gda
        >>> params = gda.from_moments([[0.0, 0.0], [3.0, 0.0]], [[1, 0], [0, 1]], shared=True)
        >>> int(num_parameters(params))
        8
    """
    raise TypeError(f"No parameter count is registered for {type(model).__name__}.")


@num_parameters.register(Params)
@jit
def _gaussian_parameters(model: Params) -> Array:
    classes, width = model.present.sum(-1), _wide(model.kept_features.sum(-1))
    distinct = _wide(jnp.ones_like(classes)[..., None] if model.shared else model.present)
    return classes - 1 + classes * width + kind_of(model.kind).total_parameters(width, distinct)


@num_parameters.register(Linear)
@jit
def _linear_parameters(model: Linear) -> Array:
    return _wide(model.present.sum(-1) - 1) * (model.num_features + 1)


@num_parameters.register(Calibrated)
def _base_parameters(model: Calibrated) -> Array:
    return num_parameters(model.base)


@num_parameters.register(Student)
@jit
def _student_parameters(model: Student) -> Array:
    return _gaussian_parameters(model.params) + _free_df(model.present, model.df, model.shared)


def _free_df(present: Array, df: Array, shared: bool) -> Array:
    free = present & jnp.isfinite(df)
    return free.any(-1) if shared else free.sum(-1)


def class_parameters(model: Mixture, kind: KindLike) -> Any:
    """Each class's weights, means and covariances of that kind `(K,)`, if they share nothing."""
    counts: Any = (np.asarray(model.mixing) > 0).sum(-1)
    width = np.asarray(model.component_params.factor.support.mask, float).sum()
    covariances = np.minimum(counts, 1) if model.shared else counts
    return counts * (1 + width) + np.asarray(kind_of(kind).num_parameters(width, covariances))


@num_parameters.register(Mixture)
@jit
def _mixture_parameters(model: Mixture) -> Array:
    count, width = model.num_components.sum(-1), _wide(model.components.kept_features.sum(-1))
    tied = model.present if model.shared == "class" else jnp.ones_like(count)[..., None]
    distinct = _wide(tied if model.shared else model.num_components)
    total = count - 1 + count * width + kind_of(model.kind).total_parameters(width, distinct)
    if isinstance(model.components, Student):
        df = model.by_class(model.components.df)[..., 0]
        total += _free_df(model.present, df, model.shared is True)
    return total
