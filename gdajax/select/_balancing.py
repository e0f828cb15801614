"""Whole groups into folds that are even in each class.

With s_fk the share of class k's rows that fold f holds, the folds are most even where Σ s_fk² is
least. Finding that least is NP-hard, so this takes the best of a few local searches.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from gdajax._base.programs import jit_with
from gdajax._kernels.arithmetic import divide, matmul

SEARCHES = 8
# Only this many of the largest groups are exchanged. Where there are more, they fill the gaps.
MOST_EXCHANGED = 128
MOST_EXCHANGES = 256
# Costs that differ by less than this part are tied, so that no program's rounding decides.
TIE = 1e-5


@jit_with(2)
def balance(key: Array, counts: Int[Array, "g k"], num_folds: int) -> Int[Array, " g"]:
    """Each group's fold, from its count of each class; all −1 if too few groups have rows.

    Groups without rows change nothing, so they can pad the table.
    """
    counts = counts.astype(jnp.float32)
    shares = divide(counts, counts.sum(0, keepdims=True))
    search = functools.partial(_search, shares, counts.sum(1), num_folds)
    folds, costs = jax.vmap(search)(jax.random.split(key, SEARCHES))
    return jnp.where(counts.any(1).sum() < num_folds, -1, folds[_least(costs).argmax()])


def _least(costs: Array) -> Array:
    return costs <= costs.min() + TIE * jnp.abs(costs.min())


def _search(shares: Array, sizes: Array, num_folds: int, key: Array) -> tuple[Array, Array]:
    """Folds for the groups, taken in a random order in which the large ones tend to come first."""
    # With a key for each group, its draw does not depend on the length of the table.
    keys = jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(len(shares), dtype=jnp.int32))
    draws = jax.vmap(lambda own: jax.random.uniform(own, (), shares.dtype, 1, 3))(keys)
    order = jnp.argsort(-draws * shares.max(1), stable=True)
    folds, held = _fill(shares[order], sizes[order], num_folds, (sizes > 0).sum(dtype=jnp.int32))
    first, held = _exchange(shares[order[:MOST_EXCHANGED]], folds[:MOST_EXCHANGED], held)
    folds = jnp.zeros_like(folds).at[order].set(folds.at[:MOST_EXCHANGED].set(first))
    return jnp.where(sizes > 0, folds, 0), ((held - held.mean(0, keepdims=True)) ** 2).sum() + TIE


def _fill(shares: Array, sizes: Array, num_folds: int, count: Array) -> tuple[Array, Array]:
    """Put each of the first `count` groups where it costs least, or else in the smallest fold."""

    def place(group: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        folds, held, totals = state
        cheapest = _least((held * shares[group][None]).sum(1))
        fold = jnp.where(cheapest, totals, jnp.inf).argmin().astype(jnp.int32)
        held, totals = held.at[fold].add(shares[group]), totals.at[fold].add(sizes[group])
        return folds.at[group].set(fold), held, totals

    held = jnp.zeros((num_folds, shares.shape[1]), shares.dtype)
    start = jnp.zeros(len(shares), jnp.int32), held, held[:, 0]
    folds, held, _ = lax.fori_loop(jnp.int32(0), count, place, start)
    return folds, held


def _exchange(
    shares: Float[Array, "m k"], folds: Int[Array, " m"], held: Float[Array, "f k"]
) -> tuple[Array, Array]:
    """Make the best exchange of two groups, or move of one, until none lowers the cost."""
    count, every = len(shares), jnp.arange(len(held), dtype=jnp.int32)
    # A move is an exchange with an empty group, of which each fold gets one.
    partners = jnp.concatenate([shares, jnp.zeros_like(held)])
    products = matmul(partners, partners.T)
    squares = jnp.diagonal(products)[:count, None] + jnp.diagonal(products)[None]
    distances = squares - 2 * products[:count]

    def step(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        folds, held, steps = state
        homes = jnp.concatenate([folds, every])
        # With i in fold a and j in b, half the gain is (s_i − s_j)·(h_a − h_b) − |s_i − s_j|².
        pulls = matmul(partners, (held - held.mean(0, keepdims=True)).T)
        leaving = jnp.take_along_axis(pulls, homes[:, None], 1) - pulls
        gains = leaving[:count, homes] + leaving[:, folds].T - distances
        useful = (gains > 10 * TIE * squares) & shares.any(1)[:, None]
        useful &= partners.any(1)[None] | (jnp.arange(len(partners)) >= count)[None]
        i, j = jnp.divmod(_least(jnp.where(useful, -gains, 0)).argmax(), len(partners))
        change = partners[j] - partners[i]
        moved = held.at[homes[i]].add(change).at[homes[j]].add(-change)
        swapped = homes.at[i].set(homes[j]).at[j].set(homes[i])[:count]
        found = useful.any()
        steps = jnp.where(found, steps + 1, MOST_EXCHANGES)
        return jnp.where(found, swapped, folds), jnp.where(found, moved, held), steps

    start = folds, held, jnp.int32(0)
    folds, held, _ = lax.while_loop(lambda state: state[2] < MOST_EXCHANGES, step, start)
    return folds, held
