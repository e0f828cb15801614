"""The minima of a `Problem` at falling penalties, each started from the last.

The method is accelerated proximal gradient descent, with restarts, and with a step that follows the
curvature that it meets. On wide data, a round of it moves only the columns that are selected or
nearest to being so. Every round ends with a test of all the columns.

Where S is singular, a direction V may have V·S = 0 and tr(V·Δᵀ) > λ·Σ_j ‖V_j‖. The objective then
falls for ever along V, at this penalty and all smaller ones, and the path ends.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from gdajax._kernels.arithmetic import divide, select
from gdajax._kernels.devices import varying_like
from gdajax._kernels.loops import batched_unevenly
from gdajax.covariance.dependence import NEGLIGIBLE
from gdajax.lasso.problem import Problem, lengths

TOLERANCE, MAX_STEPS = 1e-4, 200_000
# A round has at least this many steps. Later ones are longer, since each starts without momentum.
SHORTEST_ROUND = 100
# The tolerance is a part of the penalty, or of this part of `Problem.unit` if that is more.
SMALL_PENALTY = 1e-3
# With more columns than rows, a minimum counts as none if its variance between the classes, along
# each direction, would be this many times that of the best column, or that within the classes.
RUNAWAY = 1e3


class Point(NamedTuple):
    """The last minimum that a path has found, and how the path stands."""

    directions: Float[Array, "*p r d"]
    penalty: Float[Array, "*p"]
    num_steps: Array
    ended: Array
    """Whether a penalty has been asked for and not solved."""
    unbounded: Array
    """Whether that was for lack of a minimum, and not of steps."""


class _Descent(NamedTuple):
    directions: Array
    slopes: Array
    num_steps: Array
    unbounded: Array


class _Momentum(NamedTuple):
    shift: Array
    """The change of the directions in this round."""
    move: Array
    """Its last part."""
    turn: Array
    """What it did to the slopes."""
    age: Array
    """The steps since a restart."""
    curvature: Array
    """1 over the length of a step."""


def _violations(descent: _Descent, penalty: Array) -> Float[Array, " d"]:
    """How far each column is from its optimality condition. For one at zero, it can be negative."""
    sizes = lengths(descent.directions)
    pull = descent.directions * divide(penalty, sizes)[None]
    return lengths(descent.slopes + pull) - jnp.where(sizes == 0, penalty, 0)


def _is_unsolved(descent: _Descent, penalty: Array, allowed: Array, margin: float = 1) -> Array:
    # The slopes are sums of terms as large as the directions, and are rounded accordingly.
    size = jnp.sqrt((descent.directions**2).sum()) + penalty
    rounding = 6 * jnp.finfo(size.dtype).eps * size
    return margin * _violations(descent, penalty).max() > jnp.maximum(allowed, rounding)


def _round(
    problem: Problem, start: _Descent, penalty: Array, allowed: Array, last_step: Array, most: Array
) -> _Descent:
    """Descend until the conditions hold, or until tr(Θ·S·Θᵀ) at the minimum proves over `most`."""

    def step(state: tuple[_Descent, _Momentum]) -> tuple[_Descent, _Momentum]:
        old, (shift, last_move, last_turn, age, curvature) = state
        inertia = age / (age + 3)
        # Moves are worked out, summed and multiplied apart from the directions, beside which they
        # may be lost in rounding.
        free = inertia * last_move - (old.slopes + inertia * last_turn) / curvature
        aim, cut = old.directions + free, penalty / curvature
        sizes = lengths(aim)[None]
        move = jnp.where(sizes > cut, free - aim * divide(cut, sizes), -old.directions)
        moved = jnp.where(sizes > cut, shift + move, -start.directions)
        turn = problem.correlations.times(move)
        push, bend = move - inertia * last_move, turn - inertia * last_turn
        terms = [push * bend, push * push, push * move, move * turn, move * problem.targets]
        bent, pushed, along, spread, gain = jnp.stack(terms).sum((1, 2))
        # Along the ray of the move, the objective falls to −gain²/(2·spread). Its minimum is no
        # higher, and is −tr(Θ·S·Θᵀ)/2.
        gain -= penalty * lengths(move).sum()
        unbounded = (gain > 0) & (gain**2 > most * jnp.abs(spread))
        kept = bent <= curvature * pushed
        slopes, shift = select(kept, (old.slopes + turn, moved), (old.slopes, shift))
        # No eigenvalue of S is above its trace, whatever rounding suggests.
        steeper = jnp.minimum(1.25 * divide(bent, pushed), move.shape[1] + 1)
        age = jnp.where(kept & (along >= 0), age + 1, 0)
        momentum = _Momentum(shift, move, turn, age, jnp.where(kept, curvature, steeper))
        return _Descent(start.directions + shift, slopes, old.num_steps + 1, unbounded), momentum

    def going(state: tuple[_Descent, _Momentum]) -> Array:
        # The margin lets the result pass the test with slopes that are worked out afresh.
        unsolved = _is_unsolved(state[0], penalty, allowed, margin=2)
        return unsolved & (state[0].num_steps < last_step) & ~state[0].unbounded

    still, zero = jnp.zeros_like(start.directions), jnp.zeros_like(penalty)
    first = varying_like((start, _Momentum(still, still, still, zero, zero + 1)), (problem, start))
    return lax.while_loop(going, step, first)[0]


def _working_size(problem: Problem) -> int:
    """The columns that a round moves. Two classes select under n of them, and more seldom 3·n."""
    count, width = problem.correlations.entries.shape
    return min(width, count * min(len(problem.targets) + 1, 4))


def _solve(
    problem: Problem, start: _Descent, penalty: Array, allowed: Array, max_steps: Array
) -> _Descent:
    ratio = jnp.where(problem.lacks_rows, RUNAWAY, 1 / NEGLIGIBLE)
    most = ratio * len(problem.targets) * jnp.maximum(problem.largest_penalty, 1) ** 2

    def one_round(old: _Descent) -> _Descent:
        length = jnp.maximum(old.num_steps - start.num_steps, SHORTEST_ROUND)
        limits = penalty, allowed, jnp.minimum(old.num_steps + length, max_steps), most
        size = _working_size(problem)
        if size == problem.targets.shape[1]:
            new = _round(problem, old, *limits)
        else:
            columns = lax.top_k(_violations(old, penalty), size)[1]
            few = _Descent(old.directions[:, columns], old.slopes[:, columns], *old[2:])
            new = _round(problem.of_columns(columns), few, *limits)
            new = new._replace(directions=old.directions.at[:, columns].set(new.directions))
        # A round counts as a step too, so that no disagreement in rounding can make this endless.
        return new._replace(slopes=problem.slopes(new.directions), num_steps=new.num_steps + 1)

    def going(state: _Descent) -> Array:
        return (
            _is_unsolved(state, penalty, allowed) & (state.num_steps < max_steps) & ~state.unbounded
        )

    return lax.while_loop(going, one_round, start)


def follow(
    problem: Problem, penalties: Float[Array, " p"], tolerance: Array, max_steps: Array
) -> tuple[Point, Point]:
    """The last `Point` along these falling penalties, and those at all of them, stacked."""
    problem, penalties, tolerance = lax.stop_gradient((problem, penalties, tolerance))
    solve = batched_unevenly(_solve, problem.correlations.entries.size)

    def advance(state: tuple[Point, Array], penalty: Array) -> tuple[tuple[Point, Array], Any]:
        old, slopes = state
        allowed = tolerance * jnp.maximum(penalty, SMALL_PENALTY * problem.unit)
        start = _Descent(old.directions, slopes, old.num_steps, old.unbounded)
        new = solve(problem, start, penalty, allowed, jnp.where(old.ended, 0, max_steps))
        ended = old.ended | new.unbounded | _is_unsolved(new, penalty, allowed)
        found = select(ended, (old.directions, old.penalty), (new.directions, penalty))
        point = Point(*found, new.num_steps, ended, new.unbounded)
        return (point, new.slopes), point

    no = jnp.asarray(False)
    first = Point(jnp.zeros_like(problem.targets), problem.largest_penalty, jnp.int32(0), no, no)
    start = varying_like((first, -problem.targets), (problem, penalties))
    (last, _), points = lax.scan(advance, start, penalties)
    return last, points
