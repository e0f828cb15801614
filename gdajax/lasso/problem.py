"""The objective of the sparse directions, on standardised columns:

    ½·tr(Θ·S·Θᵀ) − tr(Θ·Δᵀ) + λ·Σ_j ‖Θ_j‖.

S holds the correlations within the classes, and Θ_j is a column of Θ. The K rows √π_k·(μ_k − μ̄)
have rank K − 1, and Δ is those rows after a reflection that makes one of them zero, without it. The
objective does not notice a reflection, so no class is special.
"""

from dataclasses import replace
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import lax
from jax.scipy.sparse.linalg import cg
from jaxtyping import Array, Float, Int

from gdajax._base.pytree import pytree
from gdajax._kernels.arithmetic import divide, inverse_sqrt, matmul, short_sum, sqrt
from gdajax.covariance.woodbury import WoodburyCovariance
from gdajax.fitting.pooled import Pooled


def lengths(directions: Float[Array, "r d"]) -> Float[Array, " d"]:
    """‖Θ_j‖ for each column."""
    return sqrt(short_sum(directions**2, 0))


def contrasts(shares: Float[Array, " k"]) -> Float[Array, "r k"]:
    """K − 1 orthonormal rows that are orthogonal to √π. A class with no rows has one to itself."""
    roots, largest, count = sqrt(shares), shares.argmax(), len(shares)
    identity = jnp.eye(count, dtype=shares.dtype)
    normal = roots + identity[largest]
    reflection = identity - jnp.outer(normal, normal) / normal[largest]
    others = jnp.arange(count - 1)
    return reflection[others + (others >= largest)]


class Correlations(NamedTuple):
    """S, as a matrix or, for wide data, as a root and a diagonal."""

    entries: Float[Array, "m d"]
    diagonal: Float[Array, " d"] | None
    """None if the entries are S itself."""

    def times(self, directions: Float[Array, "r d"]) -> Float[Array, "r d"]:
        """Θ·S."""
        if self.diagonal is None:
            return matmul(directions, self.entries)
        spanned = matmul(matmul(directions, self.entries.T), self.entries)
        return spanned + directions * self.diagonal[None]


@pytree
class Problem:
    """All of the objective but λ."""

    correlations: Correlations
    targets: Float[Array, "r d"]
    """Δ."""
    freedom: Float[Array, ""]
    """The rank that the rows allow S."""

    @classmethod
    def of(cls, pooled: Pooled) -> Self:
        moments, within = pooled.moments, pooled.correlations()
        # A column that varies only between the classes takes its scale as its variance, as in
        # `fit`. With no variance, no penalty would bound its weight.
        added = (within.variances()[0] < 0.5).astype(pooled.scales.dtype)
        if isinstance(within, WoodburyCovariance):
            correlations = Correlations(within.root()[0], added)
        else:
            correlations = Correlations(within.dense()[0] + jnp.diag(added), None)
        targets = matmul(contrasts(moments.shares), moments.deviations() * pooled.scales[None])
        return cls(correlations, targets, moments.freedom.sum())

    @property
    def largest_penalty(self) -> Float[Array, ""]:
        """The least λ at which Θ = 0."""
        return lengths(self.targets).max()

    @property
    def unit(self) -> Float[Array, ""]:
        """What a penalty is small beside. One class that lies far off must not hide the others."""
        return jnp.minimum(self.largest_penalty, 1)

    @property
    def lacks_rows(self) -> Array:
        """Whether S is singular for want of rows."""
        return (self.targets != 0).any(0).sum() > self.freedom

    def slopes(self, directions: Float[Array, "r d"]) -> Float[Array, "r d"]:
        """The gradient of the objective's smooth part."""
        return self.correlations.times(directions) - self.targets

    def of_columns(self, columns: Int[Array, " m"]) -> Self:
        """The problem of these columns of wide data."""
        entries, diagonal = self.correlations
        assert diagonal is not None
        correlations = Correlations(entries[:, columns], diagonal[columns])
        return replace(self, correlations=correlations, targets=self.targets[:, columns])

    def with_derivative(self, solution: Float[Array, "r d"], penalty: Array) -> Float[Array, "r d"]:
        """The solution as a function of the problem and the penalty, by its optimality conditions.

        The selected columns stay the same under a small change.
        """
        selected = (solution != 0).any(0, keepdims=True)

        def conditions(directions: Array) -> Array:
            own = jnp.where(selected, directions, 0)
            pull = penalty * own * inverse_sqrt((own**2).sum(0, keepdims=True))
            return jnp.where(selected, self.slopes(own) + pull, directions)

        def iterate(hessian: Any, right: Array) -> Any:
            return cg(hessian, right, tol=100 * float(jnp.finfo(right.dtype).eps))[0]

        def solve(hessian: Any, right: Array) -> Any:
            # On its own, `cg` cannot be transposed here, as a gradient needs.
            return lax.custom_linear_solve(hessian, right, iterate, symmetric=True)

        root: Array = lax.custom_root(conditions, solution, lambda _, found: found, solve)
        return root


def in_units(pooled: Pooled, directions: Float[Array, "r d"]) -> Float[Array, "k d"]:
    """Θ as an estimate of Σ⁻¹(μ_k − μ̄) for each class, in the units of x."""
    shares = pooled.moments.shares
    weighted = matmul(contrasts(shares).T, directions) * pooled.scales[None]
    return divide(weighted, sqrt(shares)[:, None])
