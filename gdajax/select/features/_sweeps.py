"""Sweeps that take a column in or out of a set, and what each column then does for Wilks' Λ.

They act on roots of the scatters W within the classes and T of all rows, which keep twice the
digits of the matrices. A column outside the set is held as its residual on the set. One inside is
held as its dual: its residual on the rest of the set, over that residual's squared length. Going
in and going out are then nearly the same operation, and each is one pass over the roots.
"""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from gdajax._kernels.arithmetic import divide, entry, matmul


def _squares(rows: Float[Array, "m d"]) -> Float[Array, " d"]:
    """Each column's sum of squares. As a product, it is far quicker than a sum down the columns."""
    return matmul(jnp.ones(len(rows), rows.dtype), rows**2)


class _Swept(NamedTuple):
    """One scatter. Each column in the set has one of s slots."""

    root: Float[Array, "m d"]
    coefficients: Float[Array, "s d"]
    """The regression of each outside column on the set. Products with the duals would give it too,
    but with errors that grow as the square of the condition number."""

    def moved(
        self, holders: Array, inside: Array, column: Array, slot: Array, skip: Array | bool
    ) -> Self:
        leaves, own = inside[column], jnp.arange(len(inside)) == column
        pivot = jnp.where(skip, 0, entry(self.root, column, 1))
        dual = divide(pivot, (pivot**2).sum())
        along, same_side = matmul(pivot, self.root), (inside == leaves) & ~own
        slopes = jnp.where(same_side, divide(along, (pivot**2).sum()), 0)
        # What ties the column to those on the other side, and to those in the set.
        row, regression = entry(self.coefficients, slot), entry(self.coefficients, column, 1)
        placed = jnp.zeros_like(row).at[holders].add(jnp.where(holders < 0, 0, regression))
        across = jnp.where(leaves, -row, placed)
        root = self.root - jnp.outer(dual, jnp.where(same_side, along, across))
        ties = jnp.where(holders < 0, 0, jnp.where(leaves, slopes[holders], regression))
        coefficients = self.coefficients - jnp.outer(ties, jnp.where(leaves, row, slopes))
        coefficients = jnp.where(own[None], jnp.where(leaves, -ties, 0)[:, None], coefficients)
        coefficients = coefficients.at[slot].set(jnp.where(leaves, 0, slopes))
        return type(self)(jnp.where(own[None], dual[:, None], root), coefficients)


class Sweeps(NamedTuple):
    """W and T, swept on one set. The last K rows of T's root are the class means."""

    within: _Swept
    total: _Swept
    holders: Int[Array, " s"]
    """The column in each slot, or −1."""

    @classmethod
    def of(cls, within: Float[Array, "m d"], between: Float[Array, "k d"], slots: int) -> Self:
        """From roots of W and B, with an empty set."""
        none = jnp.zeros((slots, within.shape[1]), within.dtype)
        total, holders = jnp.concatenate([within, between]), jnp.full(slots, -1, jnp.int32)
        return cls(_Swept(within, none), _Swept(total, none), holders)

    def parts(self, inside: Bool[Array, " d"]) -> tuple[Float[Array, " d"], Float[Array, " d"]]:
        """What the set's other columns leave of each one's scatter in W, and how much more in T.

        A column multiplies Λ by w/(w + excess). The excess is a sum of squares, so it keeps its
        digits when it is small beside w.
        """
        within, total = self.within.root, self.total.root
        squares = _squares(within)
        own, other = (jnp.where(inside, divide(1, sums), 1) for sums in (squares, _squares(total)))
        shared, means = total[: len(within)], total[len(within) :]
        excess = _squares(shared * other[None] - within * own[None]) + _squares(means * other[None])
        return jnp.where(inside, own, squares), excess

    def moved(self, inside: Bool[Array, " d"], column: Array, flat: Array) -> Self:
        """With a column moved in or out. A `flat` one, with no remainder, leaves W alone."""
        slot = (self.holders == jnp.where(inside[column], column, -1)).argmax()
        place = self.holders, inside, column, slot
        holders = self.holders.at[slot].set(jnp.where(inside[column], -1, column))
        return type(self)(self.within.moved(*place, flat), self.total.moved(*place, False), holders)
