"""The search for the subset of each class whose covariance has the least determinant.

A concentration step replaces a subset by the rows nearest to it, and never raises the determinant.
But a member is near partly because it is a member, so with few rows a column almost any subset
stays as it is. A loosened step measures each member as if it had left, and escapes that.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from gdajax._kernels.arithmetic import divide, entry, select
from gdajax._kernels.loops import map_each_row
from gdajax.robust.subsets import Metric, Rules, Scatter
from gdajax.robust.tables import Table

# The starts are divided among so many heats, whose winners go on to all the rows.
HEATS = 8
# Many short runs find more than a few long ones. They take this many steps, on a sample of rows.
FIRST_STEPS = 5
# Local minima abound where the rows are few for their columns. So by default there are so many
# starts for each entry of the covariance. Past so many rows a column they thin out, to the last.
STARTS_A_CELL, FEW_ROWS_A_COLUMN, ENOUGH_STARTS = 16, 10, 128
# They are cut so that rows × d² × starts is at most this in a class, and held within these bounds.
WORK, FEWEST_STARTS, MOST_STARTS = 2**24, 16, 2048
# Up to this many columns, each heat takes so many starts at a time, and otherwise one.
NARROW, SIDE_BY_SIDE = 64, 4
# A winner takes steps over about this many rows of a class in all, within these counts of steps.
TRIAL_ROWS, TRIAL_STEPS = 2**14, (3, 30)
# In the course of a run, the looseness falls from 1 by this much.
COOLING = 0.3
# The best one then concentrates until its log-determinant stops falling.
LAST_STEPS, LEAST_FALL = 100, 1e-5
# The last heat's starts depend on the axes, so it must win by this much in the log-determinant.
HANDICAP = 0.02


class Task(NamedTuple):
    """The rows to choose from, and the weight to choose in each class."""

    table: Table
    quota: Array
    rules: Rules

    def no_metric(self) -> Metric:
        return Metric.none(self.table, self.rules)


def _step(task: Task, scores: Array, quota: Array, looseness: Array) -> tuple[Metric, Array]:
    """The metric of the rows with the lowest scores, and the scores that it gives in turn."""
    table, rules = task.table, task.rules
    members = table.lowest(scores, quota)
    scatter = Scatter.of(table, members, rules)
    metric = scatter.metric(rules)
    leverages = scatter.leverages(table, metric.squares(table))
    # Of a row that stands for several, one leaves.
    own = looseness * jnp.minimum(members, 1) * leverages
    own = jnp.where(table.spread(rules.full), own, 0)
    return metric, leverages / jnp.maximum(1 - own, 1e-3)


def _from_start(task: Task, fewest: Array, uniforms: Array, ball: Array) -> Metric:
    """The best of a few steps, from the `fewest` random rows or from a `ball` about one."""
    table = task.table
    scores = jnp.where(table.weights > 0, uniforms[None], 2)
    centres = jnp.take_along_axis(table.x, scores.argmin(1)[:, None, None], 1)
    scores = jnp.where(ball, ((table.x - centres) ** 2).sum(-1), scores)
    # Random rows are drawn whole, so heavy ones need a larger quota.
    row_weight = divide(table.total(table.weights), (table.weights > 0).sum(1))
    first = jnp.where(ball, task.quota, jnp.minimum(fewest * row_weight, task.quota))

    def step(number: Array, state: Any) -> Any:
        looseness = jnp.where(number == 0, 0, _looseness(number, FIRST_STEPS, scores.dtype))
        metric, new = _step(task, state[1], jnp.where(number == 0, first, task.quota), looseness)
        return select(number == 0, state[0], state[0].or_better(metric)), new

    best: Metric = lax.fori_loop(0, FIRST_STEPS, step, (task.no_metric(), scores))[0]
    return best


def _looseness(number: Array, steps: Array | int, dtype: Any) -> Array:
    return (1 - COOLING * number / steps).astype(dtype)


def default_starts(table: Table, sample: Table, width: Array) -> Array:
    """The number of starts for so many columns that are not redundant."""
    cells, rows = jnp.maximum(width, 1) ** 2, table.total(jnp.sign(table.weights))
    most = STARTS_A_CELL * cells
    thinned = most * divide(FEW_ROWS_A_COLUMN * width, rows).max() ** 2
    starts = jnp.minimum(most, jnp.maximum(thinned, ENOUGH_STARTS))
    starts = jnp.minimum(starts, divide(WORK, jnp.sign(sample.weights).sum(1).max() * cells))
    return jnp.clip(starts, FEWEST_STARTS, MOST_STARTS).astype(jnp.int32)


def winners(key: Array, task: Task, fewest: Array, num_starts: Array | int) -> Metric:
    """The best metric of each heat, on a table with one block for each class."""
    num_classes, size, width = task.table.x.shape
    each = SIDE_BY_SIDE if width <= NARROW else 1
    balls = jnp.arange(HEATS * each) % HEATS == HEATS - 1
    cost = 2 * num_classes * (size + (0 if task.rules.correlated is None else width)) * width

    def one_round(number: Array, best: Metric) -> Metric:
        # With the rows first, the numbers that a row gets do not depend on the table's length.
        own_key = jax.random.fold_in(key, number)
        uniforms = jax.random.uniform(own_key, (size, len(balls)), jnp.float32)
        starts = uniforms.T.astype(task.table.x.dtype), balls
        metrics = map_each_row(lambda start: _from_start(task, fewest, *start), starts, cost)
        by_heat = jax.tree.map(lambda leaf: leaf.reshape(each, HEATS, *leaf.shape[1:]), metrics)
        better = jax.vmap(Metric.or_better)
        return lax.scan(lambda best, new: (better(best, new), None), best, by_heat)[0]

    none = jax.tree.map(lambda leaf: jnp.stack([leaf] * HEATS), task.no_metric())
    best: Metric = lax.fori_loop(0, -(-num_starts // len(balls)), one_round, none)
    return best


def best_subset(task: Task, finalists: Metric) -> Array:
    """The weight of each row in the best subset that these metrics lead to."""
    table, dtype = task.table, task.table.x.dtype
    largest = table.total((table.weights > 0).astype(jnp.int32)).max()
    trial_steps = jnp.clip(TRIAL_ROWS // jnp.maximum(largest, 1), *TRIAL_STEPS)

    def run(heat: Array, state: tuple[Metric, Array]) -> tuple[Metric, Array]:
        """One winner's trial or, after the last, the concentration of the best."""
        last = heat == HEATS
        start = select(last, state[0], jax.tree.map(lambda leaf: entry(leaf, heat), finalists))
        steps = jnp.where(last, LAST_STEPS, trial_steps)

        def step(own: Any) -> Any:
            number, best, scores, _ = own
            looseness = jnp.where(last, 0, _looseness(number, steps, dtype))
            metric, scores = _step(task, scores, task.quota, looseness)
            falling = (metric.log_dets < best.log_dets - LEAST_FALL).any()
            return number + 1, best.or_better(metric), scores, falling | ~last

        begin = jnp.int32(0), task.no_metric(), start.squares(table), jnp.asarray(True)
        _, best, scores, _ = lax.while_loop(lambda own: own[3] & (own[0] < steps), step, begin)
        handicap = jnp.where(heat == HEATS - 1, HANDICAP, 0).astype(dtype)
        return state[0].or_better(best._replace(log_dets=best.log_dets + handicap)), scores

    _, scores = lax.fori_loop(0, HEATS + 1, run, (task.no_metric(), jnp.zeros_like(table.weights)))
    return table.lowest(scores, task.quota, in_order=True)
