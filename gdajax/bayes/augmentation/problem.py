"""From a user's rows and options to the sampler's table of rows, and its prior."""

import functools
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gdajax._base.arrays import AnyArray, Data, on_host
from gdajax._base.checks import check_memory, first_index
from gdajax._base.frames import describe_column
from gdajax._base.padding import lengthened
from gdajax._base.programs import jit_with
from gdajax._base.pytree import pytree
from gdajax._base.rows import Chunk, Rows
from gdajax._kernels.arithmetic import all_finite, repeated, take
from gdajax._kernels.blocks import Blocks, Tier, block_rows, in_blocks, in_tiers
from gdajax._kernels.missing import tier_bounds, tier_of
from gdajax.bayes.augmentation.latent import Table
from gdajax.bayes.augmentation.parameters import Defaults, Hierarchy
from gdajax.bayes.posterior import Posterior
from gdajax.bayes.priors import Prior, strength_of
from gdajax.bayes.updating import posterior_of
from gdajax.covariance import Factor, StoredCovariance
from gdajax.covariance.base import map_matrices
from gdajax.em.expectation import Design
from gdajax.em.grain import grain, remainders_of, steps_of
from gdajax.em.incomplete import filled_cells, measured_from
from gdajax.em.problem import centred_chunk
from gdajax.em.student import tamed_weights
from gdajax.fitting.stats import summarize_rows
from gdajax.kinds import KindLike, structure_of
from gdajax.models import Sharing

# A chain takes a few sweeps for each of a class's rows to cross the prior of an unrecorded column.
MOST_UNRECORDED = 30


class Options(NamedTuple):
    """The checked model, as the caller has stated it."""

    prior: Prior | None
    kind: KindLike
    shared: Sharing
    sizes: tuple[int, ...]
    class_prior: Data | None
    mixing_prior: AnyArray
    df: AnyArray | None
    learns_df: bool

    @property
    def has_tails(self) -> bool:
        return self.learns_df or self.df is not None


class Shape(NamedTuple):
    """What a compiled sampler is specialised to."""

    sizes: tuple[int, ...]
    shared: Sharing
    learns_df: bool
    most: tuple[int, ...]
    """The bound on a row's missing cells in each tier; `(0,)` if there are none."""


@pytree
class Problem:
    table: Table
    design: Design
    """The labelled rows, for the starts."""
    prior: Hierarchy
    factor: Factor
    """The covariances of whole classes, repeated for the starts."""
    bad: Array

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.table.centres.dtype

    @staticmethod
    def of(rows: Rows, labeled: AnyArray | None, holes: bool, options: Options) -> "Problem":
        """Check the values. Cells may be NaN only if there are `holes`."""
        check = functools.partial(rows.check_values, allow_nan=holes)
        rows, labeled = _counted_once(rows, labeled)
        if holes and labeled is None:
            _refuse_unrecorded(rows)
        most = _tier_bounds(rows, options.kind) if holes else (0,)
        rows = rows.padded()
        if labeled is not None and rows.fillers:
            labeled = lengthened(labeled, len(rows.x), True)
        chunk = centred_chunk(rows) if holes else rows.whole()
        reference = _reference(rows, chunk, holes, options, check)
        shape = Shape(options.sizes, options.shared, options.learns_df, most)
        return _prepare(chunk, labeled, reference, options.mixing_prior, options.df, shape)


def _counted_once(rows: Rows, labeled: AnyArray | None) -> tuple[Rows, AnyArray | None]:
    """A copy of a row for each unit of its weight, since each has unknowns of its own."""
    if rows.weights is None or not on_host(rows.weights):
        return rows, labeled
    rows.check_values(allow_nan=True)
    weights = np.asarray(rows.weights)
    if at := first_index(weights != np.round(weights.astype(np.float64))):
        raise ValueError(
            f"Weights are counts of rows, and gibbs draws unknowns for each, so they must be whole "
            f"numbers; row {at[0]} has {weights[at]}."
        )
    if weights.max() <= 1:
        return rows, labeled
    count = int(weights.sum(dtype=np.float64))
    way_out = "Weights are counts here, and each copy of a row has unknowns of its own."
    check_memory(f"{count:,} rows", count * rows.x.shape[1], rows.dtype, way_out)
    order = np.repeat(np.arange(len(weights)), weights.astype(np.int64))
    copies = replace(rows, x=rows.x[order], y=rows.y[order], weights=None)
    return copies, None if labeled is None else labeled[order]


def _refuse_unrecorded(rows: Rows) -> None:
    """Raise if a large class has no value in a column that others have."""
    if not all(on_host(a) for a in (rows.x, rows.y, rows.weights) if a is not None):
        return
    live = np.ones(len(rows.x), bool) if rows.weights is None else np.asarray(rows.weights) != 0
    seen, labels = ~np.isnan(np.asarray(rows.x)[live]), np.asarray(rows.y)[live]
    for k in range(rows.num_classes):
        own = seen[labels == k]
        if len(own) > MOST_UNRECORDED and (at := first_index(~own.any(0) & seen.any(0))):
            raise ValueError(
                f"Class {k} has no value in {describe_column(at[0], rows.names)}, so only the "
                "prior could say what it looks like there. Remove the column, or use "
                "fit_incomplete, which borrows it from the other classes."
            )


def _tier_bounds(rows: Rows, kind: KindLike) -> tuple[int, ...]:
    if not structure_of(kind).correlated:
        return (1,)
    histogram = None
    if on_host(rows.x):
        histogram = np.bincount(np.isnan(np.asarray(rows.x)).sum(1))
    return tier_bounds(len(rows.x), rows.x.shape[1], histogram)


def _reference(rows: Rows, chunk: Chunk, holes: bool, options: Options, check: Any) -> Posterior:
    """The conjugate posterior of one Gaussian for each class, with the unknowns roughly filled in.

    It checks the prior, finds the redundant columns, and gives the defaults their first values.
    """
    if holes:
        no_column = np.zeros((rows.num_classes, rows.x.shape[1]), bool)
        rows = replace(rows, x=filled_cells(chunk, no_column, None))
    if options.has_tails:
        rows = replace(rows, weights=tamed_weights(rows.whole(), None))
    stats = summarize_rows(rows, options.kind, options.shared is True)
    if holes and chunk.origin is not None:
        stats = measured_from(stats, chunk.origin)
    return posterior_of(stats, options.prior, options.class_prior, check, None if holes else rows)


def _hierarchy(reference: Posterior, mixing: Array, df: Array | None, shape: Shape) -> Hierarchy:
    numbers, stated, count = reference.prior, reference.stated, len(shape.sizes) * max(shape.sizes)
    assert isinstance(stated, Prior)
    groups = len(numbers.df) if shape.shared else count
    strength = strength_of(stated, numbers.support, reference.kind, len(numbers.df))
    offsets, mean_strength = repeated((numbers.offsets, numbers.mean_strength), count)
    scatter, freedom, strength = repeated((numbers.scatter, numbers.df, strength), groups)
    return Hierarchy(
        reference.origin,
        offsets[0],
        replace(numbers, offsets=offsets, mean_strength=mean_strength, scatter=scatter, df=freedom),
        strength,
        mixing.astype(offsets.dtype),
        reference.class_prior if reference.concentration is None else None,
        None if df is None else df.astype(offsets.dtype),
        shape.learns_df,
        shape.sizes,
        reference.kind,
        shape.shared,
        Defaults(*(getattr(stated, name) is None for name in Defaults._fields)),
    )


def _grain(chunk: Chunk, reference: Posterior, prior: Hierarchy) -> StoredCovariance | None:
    if not prior.is_mixture:
        return None
    steps, remainders = steps_of(chunk, prior.origin), remainders_of(reference.params.factor)
    variances = grain(steps, remainders, prior.places, prior.shared is True)
    return structure_of(prior.kind).from_variances(repeated(variances, len(prior.strength)))


def _by_missing_cells(x: Array, labels: Array, guessed: Array | None, num_classes: int) -> Any:
    """`block_rows` in order of their missing cells. A chunk takes as many steps as its most."""
    counts = jnp.isnan(x).sum(1)
    order = jnp.argsort(counts)
    guessed = None if guessed is None else guessed[order]
    places, classes, is_open = block_rows(labels[order], guessed, num_classes)
    rows = jnp.where(places >= 0, order[places], -1)
    ranks = jnp.where(rows >= 0, counts[rows], 0).max(1)
    ranks += 0 if is_open is None else is_open * (x.shape[1] + 1)
    return jax.tree.map(lambda array: array[jnp.argsort(ranks)], (rows, classes, is_open))


@jit_with(5)
def _prepare(
    chunk: Chunk,
    labeled: Array | None,
    reference: Posterior,
    mixing: Array,
    df: Array | None,
    shape: Shape,
) -> Problem:
    prior, centres = _hierarchy(reference, mixing, df, shape), reference.params.offsets
    (labels, weights), features = chunk.labels_and_weights(), chunk.features(reference.origin)
    guessed = None if labeled is None else ~labeled
    if shape.most[0] > 1:
        rows, classes, is_open = _by_missing_cells(features, labels, guessed, len(centres))
    else:
        rows, classes, is_open = block_rows(labels, guessed, len(centres))
    live, kept = (rows >= 0) & in_blocks(weights != 0, rows), prior.numbers.support.kept
    x = in_blocks(features, rows) - take(centres, classes)[..., None]
    missing = jnp.isnan(x) & live[:, None]
    x = jnp.where(live[:, None] & ~missing, x, 0)
    blocks = Blocks(x, live.astype(x.dtype), classes, is_open, ~missing if shape.most[0] else None)
    tiers: tuple[Tier, ...] = (Tier(blocks, None),)
    if len(shape.most) > 1:
        counts = (missing & kept[None, :, None]).sum(1)
        tiers = in_tiers(blocks, tier_of(counts, shape.most), len(shape.most))
    unknowns = missing.any() | (prior.is_mixture or prior.learns_df)
    unknowns |= False if is_open is None else is_open.any()
    unknowns |= False if df is None else jnp.isfinite(df).any()
    table = Table(tiers, centres, _grain(chunk, reference, prior), unknowns, shape.most)

    factor = reference.params.factor
    sds = jnp.sqrt(prior.family.variances(factor).mean(0))
    known = blocks.weights if is_open is None else jnp.where(is_open[:, None], 0, blocks.weights)
    labelled, one = Blocks(x, known, classes, None), jnp.ones_like(centres[:, 0])
    design = Design(
        labelled, centres, prior.origin, one[0], one, sds, prior.kind, prior.shared, False, ()
    )
    factor = map_matrices(lambda array: repeated(array, len(prior.strength)), factor)
    bad = ~all_finite(reference.df, prior.mixing) | ((weights != 0) & (weights != 1)).any()
    return Problem(table, design, prior, factor, bad)
