"""LDA on the rows' projections along some directions, as a model of the whole rows."""

from dataclasses import replace
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from gdajax._base.origin import Origin
from gdajax._kernels.arithmetic import divide, inverse_sqrt, matmul
from gdajax._kernels.cholesky import inverse_cholesky
from gdajax.covariance import Support
from gdajax.covariance.woodbury import WoodburyCovariance
from gdajax.fitting.pooled import Pooled
from gdajax.kinds.projected import Projected
from gdajax.lasso.problem import Problem
from gdajax.models import Params

# A direction adds nothing if the others leave under this many steps of the float type of it.
DEPENDENT_STEPS = 100


def _orthonormal(directions: Float[Array, "r d"]) -> Float[Array, "r d"]:
    """Orthonormal rows with the same span, and zero rows for what they lack in rank."""
    least = (DEPENDENT_STEPS * float(jnp.finfo(directions.dtype).eps)) ** 2

    def add(index: Array, axes: Array) -> Array:
        rest = row = directions[index]
        for _ in range(2):  # One pass leaves its own rounding.
            rest = rest - matmul(matmul(axes, rest), axes)
        square = (rest**2).sum()
        square = jnp.where(square > least * (row**2).sum(), square, 0)
        return axes.at[index].set(rest * inverse_sqrt(square))

    axes: Array = lax.fori_loop(0, len(directions), add, 0 * directions)
    return axes


class Projection(NamedTuple):
    """Projections z = B·x of standardised rows, for orthonormal B."""

    selected: Bool[Array, " d"]
    axes: Float[Array, "r d"]
    """B."""
    crossed: Float[Array, "r d"]
    """B·S: the covariances of z with the selected columns."""
    covariance: Float[Array, "r r"]
    """G = B·S·Bᵀ, with 1 on the diagonal for an axis that is zero."""
    whitening: Float[Array, "r r"]
    means: Float[Array, "k r"]
    """Those of z, whitened."""

    @classmethod
    def of(cls, pooled: Pooled, problem: Problem, directions: Float[Array, "r d"]) -> Self:
        selected, axes = (directions != 0).any(0), _orthonormal(directions)
        crossed = jnp.where(selected[None], problem.correlations.times(axes), 0)
        # Copies of a column can leave an axis with no variance, or less than none by rounding.
        crossed += jnp.finfo(axes.dtype).eps * (1 + 4 * jnp.abs(crossed * axes).sum()) * axes
        covariance = matmul(crossed, axes.T) + jnp.diag(~axes.any(1)).astype(axes.dtype)
        whitening = inverse_cholesky(covariance[None])[0][0]
        means = matmul(matmul(pooled.gaps(), axes.T), whitening.T)
        return cls(selected, axes, crossed, covariance, whitening, means)

    def log_likelihoods(self, rows: Float[Array, "n d"]) -> Float[Array, "n k"]:
        """Relative ones, of rows that are standardised and measured from the mean of all."""
        whitened = matmul(rows, matmul(self.whitening, self.axes).T)
        return matmul(whitened, self.means.T) - 0.5 * (self.means**2).sum(1)[None]

    def params(self, pooled: Pooled, origin: Origin, class_prior: Array) -> Params:
        """Gaussians of the selected columns that have the posteriors of LDA on z.

        Any Σ with B·Σ = B·S does, if the means are those that a regression on z gives. This one is
        c·I + Eᵀ·(G − c·I)⁻¹·E with E = B·S − c·B, for a c that is below the eigenvalues of G.
        """
        moments, rank = pooled.moments, len(self.axes)
        precision = matmul(matmul(self.whitening.T, self.whitening), matmul(self.axes, self.axes.T))
        noise = 0.5 * inverse_sqrt(jnp.maximum((precision**2).sum(), 1))
        excess = self.covariance - noise * jnp.eye(rank, dtype=noise.dtype)
        basis = matmul(inverse_cholesky(excess[None])[0][0], self.crossed - noise * self.axes)
        sds = jnp.where(self.selected, divide(1, pooled.scales), 0)
        parts = (basis * sds[None])[None], jnp.ones((1, rank), sds.dtype), noise[None], sds**2
        covariance = WoodburyCovariance.of(*parts, own_axes=True)
        factor = covariance.factor(Support.whole(sds, None).without(~self.selected))[0]
        gaps = matmul(self.means, matmul(self.whitening, self.crossed)) * sds[None]
        offsets = moments.centre()[None] + gaps
        params = Params.assemble(origin, offsets, factor, class_prior, Projected(rank), True)
        return replace(params, counts=moments.counts)
