"""From rows to the verdict on each: the subset's size, the search and the reweighting."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from gdajax._base.arrays import float_type
from gdajax._base.faults import Faults
from gdajax._base.programs import jit_with
from gdajax._base.rows import Chunk
from gdajax._kernels.arithmetic import diagonals, divide
from gdajax.robust.columns import Basis, Columns, redundant_columns
from gdajax.robust.reweighting import reweight
from gdajax.robust.search import Task, best_subset, default_starts, winners
from gdajax.robust.subsets import Rules, Scatter
from gdajax.robust.tables import Table

# A row with a cell this many units from its class's median, or 10 standard deviations of a
# Gaussian, stays out of the raw subset if enough others are left. A tight cluster of such rows
# could otherwise lower the determinant in all other directions by more than it adds in one.
WILD = 15.0
# Up to this many cells, the search takes far longer to compile than to run.
QUICKLY_COMPILED = 2**21
# Sums of weights that differ by less than this part are taken to be equal.
ROUNDING = 1e-4


class RobustInfo(NamedTuple):
    """What a robust fit made of its rows. G is the number of covariances: K, or 1 if shared."""

    distances: Float[Array, " n"]
    """Each row's robust distance from its own class, not squared; 0 for a row of weight 0."""
    flagged: Bool[Array, " n"]
    """The outliers, which the model leaves out."""
    subset: Bool[Array, " n"]
    """The rows of the raw subset."""
    subset_size: Float[Array, " k"]
    """h: the number of rows that each class has in it, or their weight."""
    log_det: Float[Array, " g"]
    """log|S| for its covariance S, with the divisor h − 1 or Σ(h − 1); −inf if that is singular."""
    consistency: Float[Array, " g"]
    """The factor by which the covariance of the kept rows was multiplied."""


class Plan(NamedTuple):
    """The static part of the work."""

    shared: bool
    correlated: bool
    """Whether the search uses covariance matrices where a class has rows enough for them."""
    sample_size: int
    """The rows of each class on which the starts are tried."""
    num_starts: int | None
    max_reweightings: int


def _subset_sizes(counts: Array, widths: Array, share: Array) -> Array:
    """h = ⌊(n + d + 1)/2⌋ at a share of ½, rising evenly to n at 1."""
    slack = 1 + 4 * float(jnp.finfo(counts.dtype).eps)
    least = jnp.floor((counts + jnp.maximum(widths, 1) + 1) / 2 * slack)
    sizes = jnp.floor((least + (counts - least) * (2 * share - 1)) * slack)
    return jnp.where(share < 1, jnp.minimum(sizes, counts), counts)


def _task(table: Table, quota: Array, rules: Rules) -> Task:
    """With the wild rows left out."""
    reach = jnp.abs(table.x).max(-1)
    limit = jnp.maximum(table.quantile(reach, table.weights, quota), WILD)
    weights = jnp.where(reach <= table.spread(limit), table.weights, 0)
    return Task(table._replace(weights=weights), quota, rules)


def _without_wild_rows(table: Table, subset: Array, least: Array) -> Array:
    """The subset less its wild rows, in the classes that have at `least` so many others.

    With few rows a column, h is so near n that a subset cannot avoid them.
    """
    tame = jnp.abs(table.x).max(-1) <= WILD
    enough = table.total(jnp.where(tame, table.weights, 0)) > (1 - ROUNDING) * least
    return jnp.where(tame | ~table.spread(enough), subset, 0)


def _has_few_rows(table: Table, rules: Rules) -> Bool[Array, " g"]:
    """Which covariances have no more degrees of freedom than columns."""
    rows = jnp.minimum(table.total(table.weights), table.total(jnp.sign(table.weights)))
    return rules.by_group(jnp.maximum(rows - 1, 0)) < table.x.shape[-1] + 0.5


def _in_rows(table: Table) -> tuple[Table, Array, Array]:
    """With weights in units of what counts as one row, as in `fit`; that unit; and the counts."""
    relative = divide(table.weights, table.spread(table.total(table.weights)))
    row_weight = table.total(relative * table.weights)
    row_weight = jnp.where(row_weight > 1 - ROUNDING, 1, row_weight)
    table = table._replace(weights=divide(table.weights, table.spread(row_weight)))
    counts = table.total(table.weights)
    whole = jnp.abs(counts - counts.round()) < ROUNDING * counts
    return table, row_weight, jnp.where(whole, counts.round(), counts)


class _Standardised(NamedTuple):
    """The rows, ready for the search."""

    table: Table
    sample: Table
    rules: Rules
    few: Bool[Array, " g"]
    redundant: Bool[Array, "g d"]
    log_units: Float[Array, "g d"]
    """The logarithm of the factor by which each column has shrunk the volume."""


def _standardised(key: Array, table: Table, plan: Plan) -> _Standardised:
    width, dtype = table.x.shape[-1], table.x.dtype
    rules = Rules(jnp.zeros((1 if plan.shared else table.num_classes, width), dtype), None)
    few = _has_few_rows(table, rules)
    rules = rules._replace(correlated=~few if plan.correlated else None)

    sample = table.sample(jax.random.uniform(key, (plan.sample_size,), jnp.float32))
    columns = Columns.of(table, sample, few)
    table, sample = columns.standardise(table), columns.standardise(sample)
    log_units = jnp.log(columns.units)
    if plan.correlated:
        basis = Basis.of(sample, rules, columns)
        table, sample = basis.rebase(table), basis.rebase(sample)
        log_units -= jnp.log(diagonals(basis.matrices))
    redundant = redundant_columns(sample, rules)
    # Given the others, a redundant column has no residual, so its cushion changes no distance.
    rules = rules._replace(cushions=(redundant | columns.tied | few[:, None]).astype(dtype))
    return _Standardised(table, sample, rules, few, redundant, log_units)


def _raw_subset(
    key: Array, rows: _Standardised, counts: Array, width: Array, share: Array, plan: Plan
) -> tuple[Array, Array]:
    """The weight of each row in the subset, and h for each class."""
    table, sample, rules = rows[:3]
    # Classes that share a covariance share the d rows that it costs.
    widths = jnp.where(rules.full, width, 1) * divide(counts, rules.by_group(counts))
    quota, sampled = _subset_sizes(counts, widths, share), sample.total(sample.weights)
    part = jnp.where(sampled < (1 - ROUNDING) * counts, divide(sampled, counts), 1)
    num_starts = plan.num_starts or default_starts(table, sample, width.max())
    finalists = winners(key, _task(sample, part * quota, rules), jnp.ceil(widths) + 1, num_starts)
    subset = best_subset(_task(table, quota, rules), finalists)
    # The last place can get a sliver of weight from rounding alone.
    return jnp.where(subset > 10 * ROUNDING * table.weights, subset, 0), quota


@jit_with(4, small=QUICKLY_COMPILED)
def screen(
    key: Array, chunk: Chunk, share: Array, level: Array, plan: Plan
) -> tuple[RobustInfo, Array, Array]:
    """The verdicts, the part of each row's weight that is kept, and whether a subset is flat.

    If any row is bad, all are kept, so that the fit that follows meets it.
    """
    x = chunk.x.astype(float_type(chunk.x))
    labels, weights, bad = chunk.memberships()
    assert labels is not None
    weights = jnp.ones_like(x[:, 0]) if weights is None else weights
    bad |= (~jnp.isfinite(x).all(1) & (weights != 0)).any() | jnp.isnan(share + level)
    share, level = share.astype(x.dtype), level.astype(x.dtype)
    table, places = Table.of(x, labels, jnp.where(bad, 0, weights), chunk.num_classes)
    table, row_weight, counts = _in_rows(table)

    sample_key, start_key = jax.random.split(key)
    rows = _standardised(sample_key, table, plan)
    table, rules, width = rows.table, rows.rules, (~rows.redundant).sum(-1, dtype=x.dtype)
    subset, quota = _raw_subset(start_key, rows, counts, width, share, plan)
    remainders, _ = Scatter.of(table, subset, rules).remainders()
    log_det = jnp.where(rows.redundant, 0, jnp.log(remainders) + 2 * rows.log_units).sum(-1)
    log_det = jnp.where(rows.few, -jnp.inf, log_det)
    core = _without_wild_rows(table, subset, _subset_sizes(counts, jnp.ones_like(counts), share))
    # Rows that lie exactly in a plane would reject every row that does not.
    intact = rules.by_group(table.total(subset - core)) == 0
    flat = (remainders == 0) & (rules.cushions == 0) & intact[:, None]
    few = rows.few | (~intact & _has_few_rows(table._replace(weights=core), rules))
    cushions = jnp.where(flat | few[:, None], 1, rules.cushions)
    rules = Rules(cushions, ~few if plan.correlated else None)
    result = reweight(table, core, rules, width, level, plan.max_reweightings)

    dropped = divide(table.weights - result.members, table.weights)
    distances = jnp.where(table.weights > 0, jnp.sqrt(result.squares), 0)
    verdicts = jnp.stack([distances, subset, result.members, dropped], -1).reshape(-1, 4)
    numbers = jnp.where(places < 0, len(x), places).ravel()
    in_row_order = jnp.zeros((len(x), 4), x.dtype).at[numbers].set(verdicts, mode="drop")
    distances, subset, members, dropped = jnp.unstack(in_row_order, axis=1)
    flagged, sizes = (members == 0) & (weights > 0), quota * row_weight
    info = RobustInfo(distances, flagged, subset > 0, sizes, log_det, result.consistency)
    info = Faults.of({"The rows or the options hold a bad value.": bad}).spoil(info)
    return info, jnp.where(info.flagged, 0, 1 - dropped), flat.any()
