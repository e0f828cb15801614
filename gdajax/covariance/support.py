"""The columns that a model keeps, and the subspace in which the dropped ones must lie."""

from dataclasses import replace
from typing import Self

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from gdajax._base.pytree import pytree
from gdajax._kernels.arithmetic import matmul
from gdajax._kernels.cholesky import singular_below
from gdajax._kernels.control import branch

UNCHECKED = -1.0


@pytree
class Support:
    """Densities are over the kept columns. Each other column is a function of those."""

    mask: Float[Array, "*batch d"]
    """1 for a kept column, else 0."""
    tolerance: Float[Array, "*batch d"]
    """How far a dropped column may stray by rounding; negative if it is not checked."""
    combinations: Float[Array, "*batch r d"] | None
    """Row i: what the i-th kept column adds to each dropped one. None if only constants drop."""

    @classmethod
    def whole(cls, like: Float[Array, " d"], most_kept: int | None) -> Self:
        """Every column kept, with room for combinations of up to `most_kept` of them."""
        shape = (most_kept, len(like))
        combinations = None if most_kept is None else jnp.zeros(shape, like.dtype)
        return cls(jnp.ones_like(like), jnp.full_like(like, UNCHECKED), combinations)

    @property
    def kept(self) -> Bool[Array, "*batch d"]:
        return self.mask > 0.5

    @property
    def size(self) -> Float[Array, "*batch"]:
        """The number of kept columns."""
        return self.kept.sum(-1, dtype=self.mask.dtype)

    @property
    def dependent(self) -> Bool[Array, "*batch d"]:
        """The columns dropped as linear combinations of others."""
        if self.combinations is None:
            return jnp.zeros_like(self.kept)
        return (self.combinations != 0).any(-2) & ~self.kept

    def first_kept(self, count: int) -> Array:
        """The numbers of the first `count` kept columns, padded with 0."""
        order = jnp.argsort(~self.kept, stable=True)[:count]
        return jnp.where(jnp.arange(count) < self.size, order, 0)

    def without(self, columns: Bool[Array, " d"], tolerance: Array | float = UNCHECKED) -> Self:
        """Drop more columns, to be checked against `tolerance`."""
        return replace(
            self,
            mask=jnp.where(columns, 0, self.mask),
            tolerance=jnp.where(columns, tolerance, self.tolerance),
        )

    def extend(self, vectors: Float[Array, "*rows d"]) -> Float[Array, "*rows d"]:
        """Fill in the dropped columns of displacements from the kept ones."""
        kept = jnp.broadcast_to(self.kept, vectors.shape)
        if self.combinations is None:
            return jnp.where(kept, vectors, 0)
        combinations = lax.stop_gradient(self.combinations)
        sources = vectors[..., self.first_kept(len(combinations))]
        return jnp.where(kept, vectors, matmul(sources, combinations))

    def departures(
        self, displacements: Float[Array, "n d"], unit: Float[Array, ""]
    ) -> Float[Array, " n"]:
        """Each row's sum of squared departures from the subspace; 0 only if all are rounding.

        A combination's departure is measured in its tolerance. A constant column has no scale of
        its own, and is measured in `unit`.
        """
        displacements, unit, support = lax.stop_gradient((displacements, unit, self))
        checked = (~support.kept & (support.tolerance >= 0))[None]
        tolerance = support.tolerance[None]

        def measured(errors: Array, allowed: Array, units: Array) -> Array:
            squares = jnp.maximum((errors / units) ** 2, jnp.finfo(errors.dtype).tiny)
            return jnp.where(checked & (jnp.abs(errors) > allowed), squares, 0).sum(-1)

        def from_constants() -> Array:
            return measured(displacements, tolerance, unit)

        if support.combinations is None:
            return from_constants()
        sizes = replace(support, combinations=jnp.abs(support.combinations))

        def from_combinations() -> Array:
            slack = singular_below(tolerance.dtype) ** 0.5 * sizes.extend(jnp.abs(displacements))
            units = jnp.where(support.dependent[None], tolerance, unit)
            return measured(displacements - support.extend(displacements), tolerance + slack, units)

        return branch(support.dependent, from_combinations, from_constants)
