"""From rows to the verdict on each: the subset's size, the search and the reweighting."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from gdajax._base.arrays import float_type
from gdajax._base.faults import Faults
from gdajax._base.programs import jit_with
from gdajax._base.rows import Chunk
from gdajax._kernels.arithmetic import divide
from gdajax.robust.columns import Columns, redundant_columns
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


@jit_with(4, small=QUICKLY_COMPILED)
def screen(
    key: Array, chunk: Chunk, share: Array, level: Array, plan: Plan
) -> tuple[RobustInfo, Array]:
    """The verdicts, and the part of each row's weight that is kept.

    A bad row is kept whole, so that the fit that follows meets it.
    """
    x = chunk.x.astype(float_type(chunk.x))
    labels, weights, bad = chunk.memberships()
    assert labels is not None
    weights = jnp.ones_like(x[:, 0]) if weights is None else weights
    bad |= (~jnp.isfinite(x).all(1) & (weights != 0)).any() | jnp.isnan(share + level)
    share, level = share.astype(x.dtype), level.astype(x.dtype)
    table, places = Table.of(x, labels, jnp.where(bad, 0, weights), chunk.num_classes)

    # As in `fit`, fractional weights are measured in the weight that counts as one row.
    relative = divide(table.weights, table.spread(table.total(table.weights)))
    row_weight = jnp.minimum(1, table.total(relative * table.weights))
    row_weight = jnp.where(row_weight > 0.9999, 1, row_weight)
    table = table._replace(weights=divide(table.weights, table.spread(row_weight)))
    counts = table.total(table.weights)
    counts = jnp.where(jnp.abs(counts - counts.round()) < 1e-4 * counts, counts.round(), counts)

    rules = Rules(jnp.zeros((1 if plan.shared else chunk.num_classes, x.shape[1]), x.dtype), None)
    distinct = jnp.minimum(counts, table.total(jnp.sign(table.weights)))
    few = rules.by_group(jnp.maximum(distinct - 1, 0)) <= x.shape[1]
    rules = rules._replace(correlated=~few if plan.correlated else None)

    sample_key, start_key = jax.random.split(key)
    sample = table.sample(jax.random.uniform(sample_key, (plan.sample_size,), jnp.float32))
    columns = Columns.of(sample, few)
    table, sample = columns.standardise(table), columns.standardise(sample)
    redundant = redundant_columns(sample, rules)
    # Given the others, a redundant column has no residual, so its cushion changes no distance.
    rules = rules._replace(cushions=(redundant | columns.tied | few[:, None]).astype(x.dtype))
    width = (~redundant).sum(-1, dtype=x.dtype)

    # Classes that share a covariance share the d rows that it costs.
    widths = jnp.where(few | (not plan.correlated), 1, width)
    widths = widths * divide(counts, rules.by_group(counts))
    quota = _subset_sizes(counts, widths, share)
    sampled = sample.total(sample.weights)
    sample_quota = jnp.where(sampled < 0.9999 * counts, divide(quota, counts) * sampled, quota)
    fewest = jnp.ceil(widths) + 1
    num_starts = plan.num_starts or default_starts(sample, width.max())
    finalists = winners(start_key, _task(sample, sample_quota, rules), fewest, num_starts)
    subset = best_subset(_task(table, quota, rules), finalists)
    # The last place can get a sliver of weight from rounding alone.
    subset = jnp.where(subset > 1e-3 * table.weights, subset, 0)
    remainders = Scatter.of(table, subset, rules).remainders()
    log_det = jnp.where(redundant, 0, jnp.log(remainders) + 2 * jnp.log(columns.units)).sum(-1)
    # Rows that lie exactly in a plane would otherwise reject every row that does not.
    rules = rules._replace(cushions=jnp.where(remainders == 0, 1, rules.cushions))
    result = reweight(table, subset, rules, width, level, plan.max_reweightings)

    def in_row_order(values: Array) -> Array:
        rows = jnp.where(places < 0, len(x), places).ravel()
        return jnp.zeros(len(x), values.dtype).at[rows].set(values.ravel(), mode="drop")

    live = table.weights > 0
    verdicts = jnp.where(live, jnp.sqrt(result.squares), 0), divide(subset, table.weights)
    dropped = jnp.where(live, 1 - divide(result.members, table.weights), 0)
    distances, inside, dropped = map(in_row_order, (*verdicts, dropped))
    sizes = quota * row_weight
    info = RobustInfo(distances, dropped == 1, inside > 0, sizes, log_det, result.consistency)
    return Faults.of({"The rows hold a bad value.": bad}).spoil(info), 1 - dropped
