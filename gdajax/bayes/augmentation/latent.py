"""One pass over the rows that draws their components, missing cells and scale factors.

A row's component is drawn with its other unknowns integrated out. So a chain keeps nothing about
its rows, and missing cells cannot hold a row in its component.
"""

import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from gdajax._base.pytree import pytree, static
from gdajax._kernels.arithmetic import (
    SHORT_AXIS,
    computed_once,
    divide,
    repeated,
    short_sum,
)
from gdajax._kernels.blocks import Blocks, Tier, sum_blocks
from gdajax._kernels.components import Metric, component_gaps, component_products, component_sums
from gdajax._kernels.missing import split_residuals
from gdajax._kernels.variates import as_normals, log_mean_squares, uniforms
from gdajax.bayes.augmentation.parameters import DF_RATE, Completed, Hierarchy, State, finite_df
from gdajax.covariance import StoredCovariance
from gdajax.em.expectation import NEVER, Components, joint_scores, whitening_of
from gdajax.kinds import structure_of
from gdajax.models import Sharing
from gdajax.models.student import log_constant, log_kernel

# A learned ν moves on a grid of this many points, in log(ν − 1), that holds its present value.
GRID = 8
# The arrays that a block holds for each missing cell of a row, in the size of the row.
MISSING_COST = 4


@pytree
class Table:
    """The rows in blocks. Each is measured from its class's centre, and is 0 in missing cells."""

    tiers: tuple[Tier, ...]
    centres: Float[Array, "k d"]
    grain: StoredCovariance | None
    """For each covariance, the variances that the rounding of a mixture's rows gives."""
    has_unknowns: Array
    """False if the rows prove whole, labelled and Gaussian, which a trace cannot know before."""
    most: tuple[int, ...] = static()
    """The bound on a row's missing cells in each tier."""

    @property
    def has_unlabelled(self) -> bool:
        return self.tiers[0].blocks.open is not None


class Extra(NamedTuple):
    """By class, what a block needs beside the Gaussians."""

    roughness: Float[Array, "k m"] | None
    """tr(Σ⁻¹·grain): what a squared distance gains, on average, over a row's rounding cell."""
    df: Float[Array, " k"] | None
    next_df: Float[Array, "k j"] | None
    """The grid; or the one value on it that has been drawn."""
    constants: Float[Array, "k counts"] | None
    """Those of the t density, for each count of observed cells."""
    next_constants: Float[Array, "k j counts"] | None


class Assigned(NamedTuple):
    members: Float[Array, "c m n"]
    """1 for each row's component. Padding has none."""
    fixed: Float[Array, "d n"]
    drawn: Float[Array, "d n"] | None
    distances: Float[Array, " n"]
    seen: Array
    """The number of each row's observed cells."""
    points: Array
    """A spare uniform for each row, if its tails are heavy."""
    log_likelihood: Array


class Sums(NamedTuple):
    counts: Float[Array, "k m"]
    influence: Float[Array, "k m"]
    products: tuple[Array, Array]
    log_likelihood: Float[Array, " k"]


def _one_of(scores: Float[Array, "j n"], points: Array) -> tuple[Array, Array]:
    """Indicators of each column's draw in proportion to exp(scores), and the log of the total."""
    if len(scores) == 1:
        return jnp.ones_like(scores), scores[0]
    # Slice by slice, a short axis takes one kernel, and a fraction of a reduction's time.
    scores, short = computed_once(scores), len(scores) <= SHORT_AXIS
    best = functools.reduce(jnp.maximum, jnp.unstack(scores)) if short else scores.max(0)
    odds = jnp.exp(scores - best[None])
    ends: Any = list(itertools.accumulate(jnp.unstack(odds))) if short else odds.cumsum(0)
    point = points * ends[-1]
    number: Any = sum(end < point for end in ends[:-1]) if short else (ends < point[None]).sum(0)
    places = jnp.arange(len(scores), dtype=scores.dtype)[:, None]
    chosen = computed_once(number.astype(scores.dtype))[None] == places
    return chosen.astype(scores.dtype), computed_once(best + jnp.log(ends[-1]))


def _at_members(members: Array, values: Array) -> Array:
    """Of values `(#C, #M, ..., n)`, each row's own."""
    chosen = jnp.expand_dims(members, range(2, values.ndim - 1)) > 0
    return short_sum(short_sum(jnp.where(chosen, values, 0), 1), 0)


def _assign(most: int, own: Components, kept: Array, block: Blocks, key: Array) -> Assigned:
    extra, (width, size), dtype = own.extra, block.x.shape, block.x.dtype
    diagonal, is_alone = own.metric.whitening.ndim == 3, own.constants.size == 1
    slots = 0 if block.observed is None else width if diagonal else most
    shapes = [(size * (not is_alone),), (slots, size), (size * (extra.df is not None),)]
    choices, noise, points = uniforms(key, shapes, dtype)
    gaps, drawn = component_gaps(own.rows_of(block), own.metric), None
    seen, logs = kept.sum(keepdims=True), jnp.zeros((1, 1, 1), dtype)
    if block.observed is not None:
        missing = ~block.observed & kept[:, None]
        gaps, drawn, logs = split_residuals(own.metric.whitening, gaps, missing, as_normals(noise))
        seen, logs = seen - missing.sum(0), logs / 2
    distances = short_sum(gaps * gaps, 2)
    distances += 0 if extra.roughness is None else extra.roughness[..., None]
    cells = seen.astype(dtype)[None, None]
    if extra.df is None:
        logs -= (distances + float(np.log(2 * np.pi)) * cells) / 2
    else:
        logs += log_kernel(distances, extra.df[:, None, None], cells)
        logs += extra.constants[:, None, seen]
    scores = joint_scores(own, logs, block)
    members, terms = _one_of(scores.reshape(-1, size), choices)
    members = members.reshape(scores.shape) * block.weights[None, None]
    log_likelihood = jnp.where(block.weights > 0, terms, 0).sum()
    own_part = functools.partial(_at_members, members)
    gaps, drawn, distances = jax.tree.map(own_part, (gaps, drawn, distances))
    return Assigned(members, gaps, drawn, distances, seen, points, log_likelihood)


def _grid_sums(most: int, own: Components, kept: Array, block: Any) -> tuple[Array, Array]:
    """What each class's rows gain in log-likelihood `(C, J)` at each ν of the grid."""
    rows, extra = _assign(most, own, kept, *block), own.extra
    distances, cells = rows.distances[None, None], rows.seen.astype(own.means.dtype)[None, None]
    gains = log_kernel(distances, extra.next_df[..., None], cells)
    gains -= log_kernel(distances, extra.df[:, None, None], cells)
    gains += (extra.next_constants - extra.constants[:, None])[..., rows.seen]
    return (gains * rows.members.sum(1, keepdims=True)).sum(-1), rows.log_likelihood


def _block_sums(
    outer: bool, shared: Sharing, most: int, own: Components, kept: Array, block: Any
) -> tuple[Sums, Array]:
    rows, (blocks, key) = _assign(most, own, kept, *block), block
    weights, drawn = rows.members, rows.drawn
    if own.extra.df is not None:
        # A deleted row has no class, and takes any ν.
        df = _at_members(weights, own.extra.next_df[..., None]) + (blocks.weights == 0)
        freedom = df + rows.seen.astype(df.dtype)
        logs = log_mean_squares(jax.random.fold_in(key, 1), freedom, rows.points)
        factors = jnp.exp(logs) * freedom / (df + rows.distances)
        factors = jnp.maximum(factors, jnp.finfo(df.dtype).tiny)
        weights = weights * factors[None, None]
        drawn = None if drawn is None else drawn * lax.rsqrt(factors)[None]
    residuals = computed_once(rows.fixed if drawn is None else rows.fixed + drawn)[None]
    centres = jnp.zeros_like(own.means)
    products = component_products(residuals, centres, weights, outer=outer, shared=shared)
    holder = jnp.arange(len(centres)) == (blocks.classes if len(centres) > 1 else 0)
    terms = jnp.where(holder, rows.log_likelihood, 0)
    return Sums(rows.members.sum(-1), weights.sum(-1), products, terms), rows.log_likelihood


def _constants(df: Array, width: int) -> Array:
    counts = jnp.arange(width + 1, dtype=df.dtype).reshape(*[1] * df.ndim, -1)
    return log_constant(jnp.zeros_like(counts), df[..., None], counts)


def _components(prior: Hierarchy, table: Table, state: State) -> Components:
    factor, shape, whitening = state.factor, state.mixing.shape, whitening_of(state.factor)
    whitening = whitening.reshape(1 if prior.shared is True else shape[0], -1, *whitening.shape[1:])
    means = state.offsets.reshape(*shape, -1) - table.centres[:, None]

    def by_place(values: Array) -> Array:
        return repeated(values, state.mixing.size).reshape(shape)

    # A class that is given no probability must still take its own labelled rows.
    shares = jnp.maximum(state.class_prior, jnp.finfo(means.dtype).tiny)
    constants = jnp.log(shares)[:, None] + jnp.log(state.mixing) - by_place(factor.log_det()) / 2
    roughness = None
    if table.grain is not None:
        roughness = by_place(prior.family.whitened(factor, table.grain).variances().sum(-1))
    extra = Extra(roughness, None, None, None, None)
    if state.df is not None:
        df = repeated(finite_df(state.df), shape[0])
        extra = Extra(roughness, df, df[:, None], _constants(df, means.shape[-1]), None)
    metric = Metric.of(means, whitening)
    return Components(table.centres, means, metric, jnp.maximum(constants, NEVER), extra)


def _over_rows(
    function: Any, key: Array, own: Components, table: Table, kept: Array, guesses: Array
) -> Any:
    """The total of `function` over the blocks. Unlabelled rows count only if it `guesses`."""

    def part(number: int, most: int, tier: Tier) -> Any:
        blocks = tier.blocks
        if blocks.open is not None:
            weights = jnp.where((guesses | ~blocks.open)[:, None], blocks.weights, 0)
            blocks = blocks._replace(weights=weights)
        keys = jax.random.key_data(jax.random.split(jax.random.fold_in(key, number), len(blocks.x)))

        def keyed(own: Components, kept: Array, block: Any) -> Any:
            own_key = jax.random.wrap_key_data(block[1], impl=jax.random.key_impl(key))
            return function(most, own, kept, (block[0], own_key))

        cost = own.means[0].size * (1 + MISSING_COST * most)
        return sum_blocks(keyed, own, kept, (blocks, keys), cost, tier.needed)[0]

    parts = map(part, range(len(table.most)), table.most, table.tiers)
    return jax.tree.map(lambda *sums: functools.reduce(jnp.add, sums), *parts)


def _next_df(key: Array, df: Array, spacing: Array, gains_at: Any) -> tuple[Array, Array]:
    """A draw of ν given the rows' components, and the spacing that its posterior calls for.

    The present value has a random place on the grid, which leaves the posterior as it is.
    """
    places, stretches, choices = uniforms(key, [df.shape] * 3, df.dtype)
    spacing *= 0.5 + stretches
    steps = jnp.arange(GRID, dtype=df.dtype)[None] - jnp.floor(GRID * places)[:, None]
    excess = (df - 1)[:, None] * jnp.exp(steps * spacing[:, None])
    gains = gains_at(1 + excess)
    logs = gains.reshape(len(df), -1, GRID).sum(1) + 2 * jnp.log(excess) - DF_RATE * excess
    chosen = _one_of(logs.T, choices)[0].T
    middle, ends = logs[:, GRID // 2 - 1] + logs[:, GRID // 2], logs[:, 0] + logs[:, -1]
    bend = (middle - ends) * 4 / (GRID * (GRID - 2))
    return 1 + (chosen * excess).sum(1), lax.rsqrt(jnp.maximum(bend / spacing**2, 1))


class Pass(NamedTuple):
    rows: Completed
    log_likelihood: Float[Array, " k"]
    """Of the state that the pass began with, by the class of each block."""
    df: Float[Array, " #k"] | None
    spacing: Float[Array, " #k"]


def complete(
    key: Array, prior: Hierarchy, table: Table, state: State, spacing: Array, guesses: Array
) -> Pass:
    """Draw all that is unknown about the rows, and between their components and the rest, ν."""
    own, df, (key, df_key) = _components(prior, table, state), state.df, jax.random.split(key)
    fixed = table, prior.numbers.support.kept, guesses
    num_classes, width = table.centres.shape

    def at(grid: Array) -> Components:
        grid = repeated(grid, num_classes)
        extra = own.extra._replace(next_df=grid, next_constants=_constants(grid, width))
        return own._replace(extra=extra)

    if prior.learns_df:
        assert df is not None
        # With the same key, the second pass gives the rows the same components.
        df, spacing = _next_df(
            df_key, df, spacing, lambda grid: _over_rows(_grid_sums, key, at(grid), *fixed)
        )
        own = at(df[:, None])
    structure, groups = structure_of(prior.kind), len(prior.strength)
    sum_block = functools.partial(_block_sums, structure.correlated, prior.shared)
    sums = _over_rows(sum_block, key, own, *fixed)
    first, second = component_sums(sums.products, jnp.zeros_like(own.means), groups)
    means = divide(first, sums.influence[..., None]).reshape(-1, width)
    influence = prior.by_covariance(sums.influence.ravel())
    scatter = structure.from_products(second)
    scatter = scatter.plus(structure.from_rows(prior.by_covariance(means), -influence))
    if table.grain is not None:
        rounding = prior.family.whitened(state.factor, table.grain)
        scatter = scatter.plus(rounding.scaled(influence.sum(1)))
    rows = Completed(sums.counts, sums.influence, means, scatter)
    return Pass(rows, sums.log_likelihood, df, spacing)
