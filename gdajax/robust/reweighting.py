"""From the raw subset to all the rows that a Gaussian class could have given."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from gdajax._kernels.arithmetic import divide
from gdajax._kernels.gamma import log_gamma_height
from gdajax._kernels.quantiles import bisect
from gdajax._kernels.tails import ENDLESS, ScaledF
from gdajax.robust.subsets import Rules, Scatter
from gdajax.robust.tables import Table

# Where correlations are unknown, so is the distribution of D². A row must then also lie this many
# standard deviations above the mean D² of the kept rows, which suffices if all columns are alike.
DEVIATIONS = 4.0
# The raw subset was picked for being thin, so its covariance is far less sure than its size says.
# So many first tests count only half its spare degrees of freedom, which matters if they are few.
LENIENT_STEPS = 3
# The logarithms of the least and the greatest quantile of an F variable that can be found.
LOG_QUANTILES = -4.0, 20.0


class Reweighted(NamedTuple):
    """The state of the loop. The raw subset is its first."""

    members: Array
    """The weight with which each row is kept."""
    squares: Array
    """Each row's squared distance, under the consistent covariance of the `members`."""
    consistency: Array
    proposal: Array
    """The next `members`."""
    num_steps: Array


def _f_quantiles(tails: Array, df1: Array, df2: Array) -> Array:
    null = ScaledF(jnp.ones_like(tails), *jnp.broadcast_arrays(df1, df2))
    low, high = (jnp.full_like(tails, bound) for bound in LOG_QUANTILES)
    return jnp.exp(bisect(lambda at: null.tail(jnp.exp(at)) < tails, (low, high), 26)[1])


def _consistency(share: Array, width: Array, ratio: Array) -> Array:
    """share/P(χ²_{d+2} ≤ q), which undoes the trimming of a Gaussian to its innermost `share`.

    `ratio` is q/d, for the quantile q of χ²_d at that share.
    """
    half = width / 2
    lost = jnp.exp(log_gamma_height(half) + half * (jnp.log(ratio) + 1 - ratio)) / half
    return jnp.where(share < 1, share / (share - lost), 1)


class _Limits(NamedTuple):
    """For each covariance, the numbers that judge its rows."""

    outside: Array
    """The most that D²/ν·n/(n + 1) may be for a row that is not kept yet."""
    inside: Array
    """The most that D²/ν·n/(n − 1) may be for a kept row: the same test, had it been left out."""
    uncorrelated: Array
    """The most that D² may be for independent columns."""
    consistency: Array


def _limits(
    freedom: Array, width: Array, level: Array, share: Array, kept: Array, full: Array, doubt: Array
) -> _Limits:
    """For rows that were trimmed to a `share` if Gaussian, and of which a share was in fact `kept`.

    The spare degrees of freedom are divided by `doubt`.
    """
    others, width = jnp.stack([freedom, freedom - 1]), width[None]
    spare = jnp.maximum(jnp.where(full[None], others - width + 1, others) / doubt, 1)
    # Where fewer rows have gone than a Gaussian would lose, there is less to undo.
    shares = jnp.stack([share, jnp.maximum(share, kept)])
    tails = jnp.concatenate([jnp.full_like(shares, level), 1 - shares])
    quantiles = _f_quantiles(tails, width, jnp.concatenate([spare, jnp.full_like(spare, ENDLESS)]))
    nominal, actual = _consistency(shares, width, quantiles[2:])
    squares = nominal[None] * width * quantiles[:2]
    outside, inside = squares / spare
    return _Limits(outside, inside / (1 + inside), squares[0], actual)


def _passing(
    table: Table, rules: Rules, members: Array, scatter: Scatter, squares: Array, limits: _Limits
) -> Array:
    counts, scaled = table.spread(scatter.counts), squares / table.spread(scatter.freedom)
    by_hotelling = jnp.where(
        members > 0,
        scaled * divide(counts, counts - 1) <= table.spread(limits.inside),
        scaled * counts / (counts + 1) <= table.spread(limits.outside),
    )

    def mean(values: Array) -> Array:
        total = table.total(jnp.where(members > 0, members * values, 0))
        return divide(rules.by_group(total), rules.by_group(scatter.counts))

    centre = mean(squares)
    limit = centre + DEVIATIONS * jnp.sqrt(mean((squares - table.spread(centre)) ** 2))
    by_spread = squares <= table.spread(jnp.maximum(limit, limits.uncorrelated))
    return jnp.where(table.spread(rules.full), by_hotelling, by_spread)


def reweight(
    table: Table, subset: Array, rules: Rules, width: Array, level: Array, max_steps: int
) -> Reweighted:
    """Keep the subset and every row that passes a test at this level, until those stay the same.

    The test is Hotelling's, of a row against the other kept rows. With few rows a column, a χ²
    limit would reject many that are good.
    """

    def share_of(members: Array) -> Array:
        whole, gone = (
            rules.by_group(table.total(w)) for w in (table.weights, table.weights - members)
        )
        return 1 - divide(gone, whole)

    raw_share, width = share_of(subset), jnp.maximum(width, 1)

    def step(state: Reweighted) -> Reweighted:
        members, number = state.proposal, state.num_steps + 1
        scatter = Scatter.of(table, members, rules)
        squares = scatter.metric(rules).squares(table)
        share = jnp.where(number == 0, raw_share, jnp.maximum(raw_share, 1 - level))
        doubt = jnp.where(number < LENIENT_STEPS, 2, 1).astype(width.dtype)
        limits = _limits(scatter.freedom, width, level, share, share_of(members), rules.full, doubt)
        passes = _passing(table, rules, members, scatter, squares, limits)
        # The limit for unknown correlations trims next to nothing from a Gaussian.
        consistency = jnp.where(rules.full | (number == 0), limits.consistency, 1)
        squares /= table.spread(consistency)
        proposal = jnp.where(passes, table.weights, subset)
        return Reweighted(members, squares, consistency, proposal, number)

    def unsettled(state: Reweighted) -> Array:
        changes = (state.num_steps < LENIENT_STEPS) | (state.proposal != state.members).any()
        return changes & (state.num_steps < max_steps)

    start = Reweighted(subset, subset, width, subset, jnp.int32(-1))
    result: Reweighted = lax.while_loop(unsettled, step, start)
    return result
