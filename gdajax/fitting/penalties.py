"""Penalised discriminant analysis (Hastie, Buja and Tibshirani 1995): Σ + λ·Ω in place of Σ."""

import math
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Float

from gdajax._base.arrays import Data, as_array
from gdajax._base.checks import AMOUNT, Range, check_count
from gdajax._base.frames import axis_labels
from gdajax._base.pytree import pytree, static
from gdajax._kernels.arithmetic import nan_if, sqrt
from gdajax.covariance import FullCovariance, Moments
from gdajax.covariance.full import RootCovariance
from gdajax.covariance.moments import mean_variance
from gdajax.fitting.regularizers import one_number

# A matrix that was rounded to float32 may have eigenvalues this far below 0, for a diagonal of 1.
ROUNDING = 1e-4


class AddedMatrix:
    """A regularizer that adds `amount` times one matrix to every covariance."""

    amount: ArrayLike

    needs_matrices: ClassVar[bool] = True
    limits: ClassVar[dict[str, Range]] = {"amount": AMOUNT}

    def unit_penalty(self, moments: Moments) -> FullCovariance:
        """The matrix for an amount of 1; NaN if it is not valid."""
        raise NotImplementedError

    def __call__(self, moments: Moments) -> Moments:
        if not isinstance(moments.covariance, FullCovariance):
            raise ValueError(
                f"{type(self).__name__} adds a full matrix, so it needs covariance='full'."
            )
        amount = AMOUNT.or_nan(jnp.full_like(moments.shrinkage, one_number(self.amount)))
        added = self.unit_penalty(moments).scaled(amount)
        covariance = moments.covariance.plus(added)
        return moments.replace(covariance=covariance, shrinkage=mean_variance(added, moments.scale))


@pytree
class Penalty(AddedMatrix):
    """Add `amount` times your own `matrix` Ω to each covariance, in the units of the columns.

    A discriminant direction β is then charged `amount`·βᵀΩβ. Ω is `(d, d)`, symmetric and positive
    semi-definite. `params.shrinkage` is the mean of the added variances over the pooled ones.

    Example:
        >>> import gdajax as gda
        >>> x, y = [[-2.0], [0.0], [0.0], [2.0]], [0, 0, 1, 1]
        >>> gda.fit(x, y, shared=True, regularizer=Penalty([[4.0]], 0.5)).variances.tolist()
        [[4.0], [4.0]]
    """

    matrix: Data
    amount: ArrayLike = 1.0

    requirement: ClassVar[str] = (
        "its matrix must be finite, symmetric and positive semi-definite, and amount not negative."
    )

    def __post_init__(self) -> None:
        given: Any = self.matrix
        if axis_labels(given):
            raise TypeError(
                "Penalty reads its matrix by position. Put the frame in the order of the columns "
                "of x, and pass its .to_numpy()."
            )
        dense = given.toarray() if hasattr(given, "toarray") else given
        vars(self)["matrix"] = as_array(dense, "matrix")

    def unit_penalty(self, moments: Moments) -> FullCovariance:
        matrix, width = jnp.asarray(self.matrix, moments.scale.dtype), len(moments.scale)
        if matrix.shape != (width, width):
            raise ValueError(f"Penalty needs a matrix of shape {width, width}, not {matrix.shape}.")
        penalty, lopsided = FullCovariance(matrix[None]).symmetrised()
        fixed = lax.stop_gradient(penalty)
        diagonal = fixed.variances()[0]
        raised = fixed.add_diagonal(jnp.full(1, ROUNDING, matrix.dtype), diagonal)
        used = raised.whole_support().without(~matrix.any(1))
        return nan_if((lopsided | jnp.isinf(raised.factor(used)[1]))[0], penalty)

    def __repr__(self) -> str:
        return f"Penalty(matrix of shape {np.shape(self.matrix)}, amount={self.amount})"


@pytree
class Roughness(AddedMatrix):
    """Ask for smooth discriminant directions, where the columns sample a spectrum or a signal.

    It is `Penalty` with βᵀΩβ = v·Σ(Δβ)², for the differences Δ of this `order` between neighbouring
    columns. v is the mean pooled variance, so `amount` is free of the columns' common unit. For
    pixels in row-major order, give the image's `shape`: the differences along each axis are added.

    Example:
        >>> Roughness(1.0).differences(4).tolist()
        [[1.0, -2.0, 1.0, 0.0], [0.0, 1.0, -2.0, 1.0]]
    """

    amount: ArrayLike
    order: int = static(default=2)
    shape: tuple[int, ...] | None = static(default=None)

    requirement: ClassVar[str] = "amount must be finite and not negative."

    def __post_init__(self) -> None:
        vars(self)["order"] = check_count(self.order, "order")
        if self.shape is not None:
            sides = np.atleast_1d(np.array(self.shape))
            vars(self)["shape"] = tuple(check_count(side, "Each side of shape") for side in sides)

    def differences(self, num_features: int) -> Float[Array, "m d"]:
        """The matrix Δ, so that Ω = v·ΔᵀΔ."""
        shape = self.shape or (num_features,)
        if math.prod(shape) != num_features:
            raise ValueError(
                f"Roughness has the shape {shape}, but there are {num_features} columns."
            )
        if self.order >= max(shape):
            raise ValueError(f"Differences of order {self.order} need a longer axis than {shape}.")
        grid = jnp.eye(num_features).reshape(*shape, num_features)
        parts = (jnp.diff(grid, self.order, axis) for axis in range(len(shape)))
        return jnp.concatenate([part.reshape(-1, num_features) for part in parts])

    def unit_penalty(self, moments: Moments) -> FullCovariance:
        rows = self.differences(len(moments.scale)).astype(moments.scale.dtype)[None]
        level = moments.unit(False)[0]
        return RootCovariance.from_rows(sqrt(level) * rows, jnp.ones_like(rows[..., 0]))
