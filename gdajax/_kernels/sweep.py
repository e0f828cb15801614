"""Gram and Schmidt's sweep over the columns of a root: what each one adds to those before it."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from gdajax._kernels.arithmetic import entry, matmul
from gdajax._kernels.devices import varying_like


class Sweep(NamedTuple):
    """The pivots are the columns taken so far. Once taken, a column's entries stay as they are."""

    rank: Array
    """The number of pivots."""
    pivots: Array
    """`(r,)`: their column numbers, in the order in which they were taken."""
    places: Array
    """`(d,)`: each column's place in that order; r if it is no pivot."""
    residuals: Array
    """`(m, d)`: the root of what the earlier pivots leave of each column."""
    slopes: Array
    """`(r, d)`: how much of each pivot's residual was taken off each column."""
    coefficients: Array
    """`(r, d)`: each column's regression on the earlier pivots."""
    deviations: Array
    """`(K, d)`: what it leaves of the class means, discounted for its own sampling error."""

    @property
    def remainders(self) -> Array:
        """The variances `(d,)` that the earlier pivots leave unexplained."""
        return (self.residuals**2).sum(0)

    @property
    def taken(self) -> Array:
        """Which columns are pivots."""
        return self.places < self.rank

    def left_of(self, rows: Array) -> Array:
        """What the regressions leave of other rows `(..., d)`."""
        return rows - matmul(rows[..., self.pivots], self.coefficients)

    def stopped_at(self, count: Array) -> tuple[Array, Array]:
        """The coefficients and remainders that a sweep of only `count` pivots would have."""
        early = jnp.arange(len(self.pivots))[:, None] < count
        identity = jnp.eye(len(early), dtype=self.slopes.dtype)
        directions = identity - self.coefficients[:, self.pivots]
        late = matmul(self.remainders[self.pivots], jnp.where(early, 0, self.slopes**2))
        return matmul(directions, jnp.where(early, self.slopes, 0)), self.remainders + late


def sweep(root: Array, deviations: Array, most: int, wanted: Callable[[Sweep], Array]) -> Sweep:
    """Take the first column that is `wanted` as the next pivot, until none is or `most` are."""
    index = jnp.arange(root.shape[1], dtype=jnp.int32)

    def take_next(state: tuple[Sweep, Array]) -> tuple[Sweep, Array]:
        old, j = state[0], state[1].argmax().astype(jnp.int32)
        places = jnp.where(index == j, old.rank, old.places)
        residual, means = entry(old.residuals, j, 1), entry(old.deviations, j, 1)
        products, later = matmul(residual, old.residuals), places == most
        square, newest = entry(products, j), jnp.arange(most) == old.rank
        slopes = jnp.where(later, products / square, 0)
        deviations = old.deviations - jnp.outer(means, slopes)
        # An error in a slope moves the class means along the pivot's own. Potter's square-root
        # update discounts that direction, so that the squares sum to Wilks' partial statistic.
        total = square + (means**2).sum()
        along = jnp.where(later, matmul(means, deviations), 0)
        discount = 1 / (total + jnp.sqrt(total) * jnp.sqrt(square))
        coefficients = old.coefficients - jnp.outer(entry(old.coefficients, j, 1), slopes)
        new = Sweep(
            rank=old.rank + 1,
            pivots=jnp.where(newest, j, old.pivots),
            places=places,
            residuals=old.residuals - jnp.outer(residual, slopes),
            slopes=jnp.where(newest[:, None], slopes[None], old.slopes),
            coefficients=jnp.where(newest[:, None], slopes[None], coefficients),
            deviations=deviations - jnp.outer(discount * means, along),
        )
        return new, wanted(new)

    none, pivots = jnp.zeros((most, len(index)), root.dtype), jnp.zeros(most, jnp.int32)
    start = Sweep(jnp.int32(0), pivots, jnp.full_like(index, most), root, none, none, deviations)
    # Given the zero coefficients, the compiler would reduce them itself, for seconds on wide data.
    first = wanted(start._replace(coefficients=none[:1]))
    return lax.while_loop(
        lambda state: state[1].any() & (state[0].rank < most),
        take_next,
        varying_like((start, first), (root, deviations, first)),
    )[0]
