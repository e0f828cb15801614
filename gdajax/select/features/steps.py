"""Stepwise selection of columns by Wilks' Λ."""

import functools
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from gdajax._base.arrays import AnyArray, Data, as_array
from gdajax._base.checks import SHARE, check_count
from gdajax._base.faults import Faults
from gdajax._base.origin import loses_digits
from gdajax._base.programs import SMALL_WITHOUT_ROWS, is_traced, jit_with
from gdajax._base.rows import Rows
from gdajax._kernels.arithmetic import divide, sqrt
from gdajax._kernels.cholesky import singular_below
from gdajax._kernels.devices import varying_like
from gdajax._kernels.tails import ScaledF
from gdajax.covariance.base import TIGHT
from gdajax.covariance.dependence import NEGLIGIBLE
from gdajax.fitting.pooled import Pooled, pooled_evidence, report
from gdajax.fitting.precision import with_enough_digits
from gdajax.fitting.sharpening import Source, with_roots_on_need
from gdajax.fitting.stats import Stats, check_stats
from gdajax.fitting.step import Evidence
from gdajax.select.features._sweeps import Sweeps
from gdajax.select.features.ranking import comparable_classes

Direction = Literal["forward", "backward", "both"]

# There is room for this many steps for each column that can be in the set.
STEPS_A_COLUMN = {"forward": 1, "backward": 1, "both": 8}
# A remainder that may be no more than the rounding of the values enters only with an F this large.
DECISIVE = 25.0
# A column with no remainder separates the classes if its excess is this many times the least one.
SEPARATING = 100.0
# Products of the rows serve while every remainder is this many times the least that they resolve.
RESOLVED = 300.0
_LACKS_ROWS = (
    "Backward selection starts from all the columns, and there are too few rows to estimate their "
    'covariance. Use direction="forward" or "both".'
)


class Stepwise(NamedTuple):
    """The chosen columns, and an entry for each step.

    Under a transformation, the lists have a fixed length, and are filled up with −1, False or NaN.
    """

    features: Int[Array, " m"]
    """The numbers of the chosen columns, in order of entry."""
    selected: Bool[Array, " d"]
    """The same columns, as a mask."""
    columns: Int[Array, " steps"]
    """The column that each step moved."""
    entered: Bool[Array, " steps"]
    """Whether it came in, or else went out."""
    wilks_lambda: Float[Array, " steps"]
    """Λ of the set after the step."""
    f: Float[Array, " steps"]
    """The partial F of that column, given the others in the set."""
    p_values: Float[Array, " steps"]
    """Those of `f`. They are too small, since the column was picked for its F."""
    failed: Bool[Array, ""]
    """Whether the input was bad under a transformation. No column is then selected."""


def stepwise(
    x: Data | Stats,
    y: Data | None = None,
    *,
    direction: Direction = "forward",
    level: Data = 0.05,
    max_features: int | None = None,
    include: Data = (),
    num_classes: int | None = None,
    weights: Data | None = None,
) -> Stepwise:
    """Choose columns one at a time, by what they do for Wilks' Λ = |W|/|W + B|.

    Beside p others, a column that takes Λ to Λ′ has F = (Λ/Λ′ − 1)·(n − K − p)/(K − 1). A column
    that is constant, or a combination of those in the set, never enters. One that tells classes
    apart and does not vary within them enters with F = ∞.

    Args:
        x: rows `(n, d)`, or `Stats` with full covariances. Wide rows need no d×d matrix.
        y: labels `(n,)` in 0..K−1, or responsibilities `(n, K)`; none with `Stats`.
        direction: `"forward"` adds the column of largest F, as klaR's `greedy.wilks` does.
            `"backward"` starts from all, and removes that of least F. `"both"` goes forward, and
            makes any removals after each entry.
        level: a column enters if its p-value is under this, and leaves if it is over.
        max_features: the most columns to end with. Among very many, some column of noise is nearly
            always under the level, so give this for wide data.
        include: the numbers of columns that enter first, in this order and whatever their F, and
            never leave. They count toward `max_features`, and must be static under `jit`.
        num_classes: K. It is needed when the labels are traced.
        weights: `(n,)`. An integer repeats a row, and 0 deletes it whatever it holds.

    Example:
        >>> x = [[1, 0], [2, 1], [0, 2], [1, 3], [0, 4], [2, 5]]
        >>> result = stepwise(x, [0, 0, 0, 1, 1, 1])
        >>> print(result.features, f"{result.wilks_lambda[0]:.3f} {result.p_values[0]:.3f}")
        [1] 0.229 0.021
    """
    if not isinstance(direction, str) or direction not in STEPS_A_COLUMN:
        raise ValueError(f"direction must be 'forward', 'backward' or 'both', not {direction!r}.")
    level = SHARE.check(level, "level")
    most = None if max_features is None else check_count(max_features, "max_features")

    def of_evidence(evidence: Evidence, rows: Rows | None) -> Stepwise:
        stats, traced = evidence.stats, is_traced(evidence, level)
        centred = rows is not None and loses_digits(rows.x, rows.dtype)
        forced = _check_included(include, stats.offsets.shape[1], most)
        run = functools.partial(_search, evidence, level, forced, direction, most, centred)
        if evidence.route is not None and direction == "backward":
            raise ValueError(_LACKS_ROWS)
        if evidence.route is not None or rows is None:
            result, faults = run(None)[0]
        else:
            result, faults = with_roots_on_need(run, stats, rows, traced=traced)
        report(faults, stats, rows)
        return result if is_traced(result) else _trimmed(result)

    if not isinstance(x, Stats):
        if y is None:
            raise TypeError("stepwise needs the labels y, unless x is the Stats from summarize.")
        rows = Rows.of(x, y, weights, num_classes)
        return with_enough_digits(lambda rows: of_evidence(pooled_evidence(rows), rows), rows)
    check_stats(x, "stepwise")
    if any(given is not None for given in (y, num_classes, weights)):
        raise TypeError("With Stats, y, num_classes and weights go to summarize, not to stepwise.")
    if not x.covariance.correlated:
        raise ValueError(
            f"stepwise needs the correlations, which {x} lacks. Use covariance='full'."
        )
    return of_evidence(Evidence(x, "full"), None)


def _check_included(include: Data, width: int, most: int | None) -> AnyArray:
    """Each column's turn among those that must enter; the width for any other."""
    if is_traced(include):
        raise TypeError("include must be a list of column numbers, static under jit.")
    columns = as_array(include, "include")
    numbers = columns.ndim == 1 and (columns.dtype.kind in "iu" or not columns.size)
    columns = np.asarray(columns).astype(np.int32) if numbers else np.array([-1])
    if ((columns < 0) | (columns >= width)).any() or len(set(columns)) < len(columns):
        raise ValueError(f"include must list different columns in 0..{width - 1}, not {include!r}.")
    if len(columns) > (most or width):
        raise ValueError(f"include has {len(columns)} columns, and max_features is {most}.")
    turns = np.full(width, width, np.int32)
    turns[columns] = np.arange(len(columns))
    return turns


def _trimmed(result: Stepwise) -> Stepwise:
    """Without the fillers. They are cut on the host, where a new length compiles nothing."""
    features, selected, *steps, failed = map(np.asarray, result)
    steps = [values[steps[0] >= 0] for values in steps]
    return Stepwise(*jax.device_put([features[features >= 0], selected, *steps, failed]))


class _Step(NamedTuple):
    column: Array
    enters: Array
    ratio: Array
    """log(Λ without the column / Λ with it)."""
    f: Array
    p_value: Array


class _State(NamedTuple):
    sweeps: Sweeps
    entry: Array
    """When each column came in, or −1 if it is out."""
    log_lambda: Array
    time: Array
    filling: Array
    """Whether a backward search is still taking in the columns that it starts from."""
    step: _Step
    """The next one. Its column is −1 if there is none."""
    least: Array
    """The least remainder that has been met."""


class _Rule(NamedTuple):
    """What decides each step."""

    between: Array
    within: Array
    level: Array
    turns: Array
    """Those of the columns that must enter; d for the others."""
    most: int
    direction: Direction
    variances: Array
    """Each column's own, over all rows."""
    resolution: Array
    rounding: Array
    """The remainder that the rounding of its values could leave each column."""

    def decide(self, state: _State) -> _State:
        """The state with its next step."""
        inside = state.entry >= 0
        size, (remainders, excess) = inside.sum(dtype=self.within.dtype), state.sweeps.parts(inside)
        flat = ~(remainders > self.resolution)
        gains = jnp.where(flat, jnp.inf, divide(excess, remainders))
        freedom = jnp.stack([self.within - size, self.within - size + 1])
        separates = excess > SEPARATING * self.resolution * self.variances
        clear = (remainders > self.rounding) | (gains * freedom[0] > DECISIVE * self.between)
        # The column that has just moved would meet the same F again, but for rounding.
        free = state.filling | (jnp.arange(len(inside)) != state.step.column)
        can_enter = ~inside & jnp.where(flat, separates, clear) & free & (self.variances > 0)
        forced = self.turns < len(inside)
        can_leave = inside & ~forced & (free | (self.direction == "backward"))
        due = (can_enter & forced).any()
        offers = jnp.where(can_enter, gains, -1), jnp.where(can_leave, gains, jnp.inf)
        best = jnp.where(
            due, jnp.where(can_enter, self.turns, len(inside)).argmin(), offers[0].argmax()
        )
        columns = jnp.stack([best, offers[1].argmin()]).astype(jnp.int32)
        f = gains[columns] * freedom / self.between
        p_values = ScaledF(
            jnp.ones_like(f), jnp.full_like(f, self.between), jnp.maximum(freedom, 1)
        ).tail(f)

        possible = can_enter.any() & (freedom[0] >= 1) & (size < len(state.sweeps.holders))
        filling = state.filling & possible
        significant = (p_values[0] < self.level) | (self.level == 1) | due
        enters = possible & significant & (size < self.most) & (self.direction != "backward")
        leaves = can_leave[columns[1]] & ((p_values[1] > self.level) | (size > self.most))
        leaves &= ~filling & (self.direction != "forward")
        both = _Step(columns, jnp.array([True, False]), jnp.log1p(gains[columns]), f, p_values)
        step = jax.tree.map(lambda pair: jnp.where(leaves, pair[1], pair[0]), both)
        step = step._replace(column=jnp.where(filling | enters | leaves, step.column, -1))
        least = jnp.minimum(state.least, jnp.where(self.variances > 0, remainders, 1).min())
        return state._replace(filling=filling, step=step, least=least)


def _advance(state: _State) -> _State:
    """The state after its step."""
    column, enters, ratio = state.step[:3]
    return state._replace(
        sweeps=state.sweeps.moved(state.entry >= 0, column, jnp.isinf(ratio)),
        entry=state.entry.at[column].set(jnp.where(enters, state.time, -1)),
        log_lambda=state.log_lambda
        + jnp.where(enters, -ratio, jnp.where(jnp.isinf(ratio), 0, ratio)),
        time=state.time + 1,
    )


@jit_with(3, 4, 5, small=SMALL_WITHOUT_ROWS)
def _search(
    evidence: Evidence,
    level: Array,
    turns: Array,
    direction: Direction,
    most: int | None,
    centred: bool,
    source: Source | None,
) -> tuple[tuple[Stepwise, Faults], Array]:
    """The result, and whether it needs the sharper roots of a `source`."""
    if source is not None:
        evidence = replace(evidence, stats=source.sharpen(evidence.stats))
    evidence, level = lax.stop_gradient((evidence, level))
    pooled = Pooled.of(evidence).effective()
    (between, within, flags), moments = comparable_classes(pooled), pooled.moments
    correlations = pooled.correlations().with_root()
    means = moments.deviations() * pooled.scales[None] * sqrt(divide(moments.counts.sum(), within))
    root, width = correlations.root()[0], len(pooled.scales)
    resolution = jnp.maximum(correlations.root_resolution(), NEGLIGIBLE)
    stored = 0 if centred else evidence.stats.origin.rounding()
    rounding = jnp.minimum((stored * pooled.scales) ** 2, TIGHT)
    room = min(width, len(root))
    limit = min(most or room, room)
    slots, variances = (
        room if direction == "backward" else limit,
        (root**2).sum(0) + (means**2).sum(0),
    )
    first = Sweeps.of(root, means, slots)
    rule = _Rule(between, within, level, turns, limit, direction, variances, resolution, rounding)
    length = STEPS_A_COLUMN[direction] * slots

    def advance(run: Any) -> Any:
        old, count, history = run
        # The first turn moves no column, and only finds the first step.
        new = lax.cond(old.time < 0, lambda old: old._replace(time=old.time + 1), _advance, old)
        counts = (old.time >= 0) & ~old.filling
        row = old.step.column, old.step.enters, jnp.exp(new.log_lambda), *old.step[3:]
        at = jnp.where(counts, count, length)
        history = [
            past.at[at].set(now, mode="drop") for past, now in zip(history, row, strict=True)
        ]
        return rule.decide(new), count + counts, history

    def going(run: Any) -> Array:
        return jnp.asarray(((run[0].time < 0) | (run[0].step.column >= 0)) & (run[1] < length))

    zero, none, blank = 0 * within, jnp.int32(-1), jnp.full(length, jnp.nan, within.dtype)
    filling, step = (
        jnp.asarray(direction == "backward"),
        _Step(none, jnp.asarray(False), *[zero] * 3),
    )
    start = _State(first, jnp.full(width, none), zero, none, filling, step, zero + 1)
    history = [jnp.full(length, none), jnp.zeros(length, bool), blank, blank, blank]
    run = varying_like((start, jnp.int32(0), history), first)
    last, _, history = lax.while_loop(going, advance, run)

    flags["level is out of range."] = jnp.isnan(level)
    if direction == "backward":
        taken = (last.entry >= 0).sum() + (history[0] >= 0).sum()
        flags[_LACKS_ROWS] = (within - taken < 1) & (taken < (variances > 0).sum())
    flags["The columns keep entering and leaving. Lower the level."] = last.step.column >= 0
    faults = Faults.of(flags)
    selected = (last.entry >= 0) & ~faults.any()
    order = jnp.argsort(jnp.where(selected, last.entry, last.time))[:limit].astype(jnp.int32)
    features, columns = (
        jnp.where(selected[order], order, -1),
        jnp.where(faults.any(), -1, history[0]),
    )
    result = Stepwise(features, selected, columns, *faults.spoil(history[1:]) + [faults.any()])
    return (result, faults), (last.least < RESOLVED * singular_below(within.dtype)) & ~faults.any()
