"""From a prior and rows to the conjugate posterior, at once or a batch at a time."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gdajax._base.arrays import Data, as_array
from gdajax._base.checks import check_class_prior, check_count
from gdajax._base.faults import Faults, shows_nan
from gdajax._base.programs import is_traced, jit
from gdajax._base.rows import Rows
from gdajax._kernels.arithmetic import all_finite, divide, nan_if, select
from gdajax._kernels.cholesky import is_ill_conditioned
from gdajax._kernels.control import branch
from gdajax.bayes.families import family_of
from gdajax.bayes.posterior import Posterior
from gdajax.bayes.priors import (
    Conjugate,
    Jeffreys,
    Prior,
    Resolved,
    check_prior,
    drops_columns,
    resolve,
    scales_from_rows,
)
from gdajax.covariance import StoredCovariance, by_group
from gdajax.fitting.diagnosis import warn_of_lost_columns
from gdajax.fitting.precision import with_enough_digits
from gdajax.fitting.ranges import out_of_range, small_columns
from gdajax.fitting.sharpening import Source, with_roots_on_need
from gdajax.fitting.stats import Stats, check_stats, merge, summarize_rows
from gdajax.kinds import KindLike, kind_and_sharing
from gdajax.models import Params, check_model, normalise_prior
from gdajax.scoring.evaluation import borrowed_rows

_NO_ROWS = (
    "There are no rows to scale the prior from: x is empty, or every weight is 0. Give a Prior its "
    "own mean, scale and mean_strength."
)
_BAD_PRIOR = (
    "The prior is not proper: its scale must be symmetric and positive definite, its df above "
    "d − 1 for full covariances, and its other numbers positive."
)
_FEW_ROWS = (
    "Under Jeffreys() the posterior is improper: class {at} has {rows}. The default prior is "
    "proper."
)
_SINGULAR_SCATTER = (
    "Under Jeffreys() the posterior is improper. {scatter} is singular: a column is constant or "
    "dependent on others within it. The default prior is proper."
)
_SINGULAR_POSTERIOR = (
    "{scatter} is singular in {dtype}, even with the prior's added. Raise the prior's strength, "
    "remove dependent columns, or work in float64."
)


class Outcome(NamedTuple):
    posterior: Posterior
    faults: Faults
    lost: Array
    """The columns of which more than rounding was lost."""


def fit(
    x: Data,
    y: Data,
    *,
    prior: Prior | Jeffreys | None = None,
    num_classes: int | None = None,
    covariance: KindLike = "full",
    shared: bool = False,
    class_prior: Data | None = None,
    weights: Data | None = None,
    axis_name: Hashable | None = None,
) -> Posterior:
    """The exact posterior of a Gaussian classifier. It is a model: the Student-t predictive.

    With x̄ and W a class's mean and scatter: κ = κ₀ + n, m = (κ₀m₀ + n·x̄)/κ, ν = ν₀ + n and
    Ψ = Ψ₀ + W + (κ₀n/κ)·(x̄ − m₀)(x̄ − m₀)ᵀ. A class with no rows keeps its prior.

    Args:
        x: rows `(n, d)`, dense or sparse.
        y: labels `(n,)` in 0..K−1, or responsibilities `(n, K)`.
        prior: a `Prior` or `Jeffreys()`. The default is proper and scaled from these rows. Unless
            the prior has its own `scale`, constant and dependent columns are dropped.
        num_classes: K. It is needed when the labels are traced.
        covariance: `"full"`, `"diagonal"` or `"spherical"`.
        shared: whether all classes have one covariance.
        class_prior: `(K,)` known class probabilities, in place of the Dirichlet.
        weights: `(n,)` counts, so their scale matters. 0 deletes a row whatever it holds.
        axis_name: inside `shard_map` or `vmap`, the axis over which the rows are divided.

    Raises:
        ValueError: for a bad shape or option, a bad value, or an improper posterior. Under a
            transformation, the last two make the posterior NaN.

    Example:
        >>> import gdajax as gda
        >>> posterior = fit([[-2.0], [0.0], [0.0], [2.0]], [0, 0, 1, 1], prior=Jeffreys())
        >>> print(f"{gda.predict_proba(posterior, [0.5])[1]:.4f}")
        0.6176
    """
    covariance, shared = kind_and_sharing(covariance, shared)
    family_of(covariance)
    return with_enough_digits(
        lambda rows: posterior_of_rows(rows, prior, covariance, shared, class_prior, axis_name),
        Rows.of(x, y, weights, num_classes, sparse=True),
    )


def posterior_of_rows(
    rows: Rows,
    prior: Prior | Jeffreys | None,
    kind: KindLike,
    shared: bool,
    class_prior: Data | None,
    axis_name: Hashable | None = None,
) -> Posterior:
    """`fit` for rows whose shapes are checked."""
    stats = summarize_rows(rows, kind, shared, axis_name)
    return posterior_of(stats, prior, class_prior, rows.check_values, rows, axis_name)


def from_stats(
    stats: Stats, *, prior: Prior | Jeffreys | None = None, class_prior: Data | None = None
) -> Posterior:
    """`bayes.fit` for rows that `summarize` and `merge` have reduced."""
    check_stats(stats, "from_stats")
    return posterior_of(stats, prior, class_prior, lambda: None)


def from_prior(
    prior: Prior,
    *,
    num_classes: int,
    num_features: int,
    covariance: KindLike = "full",
    shared: bool = False,
    class_prior: Data | None = None,
) -> Posterior:
    """The posterior after no rows: the prior predictive, and a start for `update`.

    The prior must have its own `mean`, `scale` and `mean_strength`.

    Example:
        >>> prior = Prior(mean=0.0, scale=1.0, mean_strength=1.0)
        >>> start = from_prior(prior, num_classes=2, num_features=1)
        >>> update(start, [[4.0]], [1]).means.tolist()
        [[0.0], [2.0]]
    """
    if not isinstance(prior, Prior) or scales_from_rows(prior):
        raise ValueError(
            "Without rows, the prior must be a Prior with its own mean, scale and mean_strength."
        )
    width = check_count(num_features, "num_features")
    mean = as_array(prior.mean, "The prior's mean")
    # One deleted row at the prior's mean sets the origin and the float type.
    xp: Any = np if isinstance(mean, np.ndarray) else jnp
    row = xp.resize(mean * 1.0, (1, width))
    return fit(
        row,
        np.zeros(1, np.int32),
        prior=prior,
        num_classes=check_count(num_classes, "num_classes"),
        covariance=covariance,
        shared=shared,
        class_prior=class_prior,
        weights=np.zeros(1, np.float32),
    )


def update(
    posterior: Posterior,
    x: Data,
    y: Data,
    *,
    weights: Data | None = None,
    axis_name: Hashable | None = None,
) -> Posterior:
    """The posterior after more rows, under the same prior. Their order and grouping do not matter.

    A prior that was scaled from the first rows stays as it was. The one exception is that these
    rows show a dropped column to be needed after all: the prior is then scaled from all the rows.
    """
    check_model(posterior, Posterior)
    rows = Rows.of(borrowed_rows(posterior, x), y, weights, posterior.num_classes, sparse=True)
    batch = summarize_rows(rows, posterior.kind, posterior.shared, axis_name)
    stats = merge(posterior.stats, batch)
    return _checked(functools.partial(_update, posterior, stats), stats, rows.check_values)


def prior_of(posterior: Posterior) -> Posterior:
    """The posterior with its rows forgotten: the prior predictive, with the defaults filled in.

    `bayes.sample` then draws parameters from the prior, and `bayes.sample_predictive` data sets.
    """
    check_model(posterior, Posterior)
    if isinstance(posterior.stated, Jeffreys):
        raise ValueError("Jeffreys() is improper, so it has no predictive of its own.")
    return _forget(posterior)


def posterior_of(
    stats: Stats,
    prior: Prior | Jeffreys | None,
    class_prior: Data | None,
    check_rows: Callable[[], None],
    rows: Rows | None = None,
    axis_name: Hashable | None = None,
) -> Posterior:
    """The posterior of statistics, with their `rows` if at hand. Eagerly, a bad value raises."""
    family_of(stats.kind)
    known = check_class_prior(class_prior, stats.offsets.shape[0])
    if shows_nan(stats.count_parts):
        check_rows()
    run = functools.partial(_fit, stats, check_prior(prior, stats), known)
    return _checked(run, stats, check_rows, rows, axis_name)


def _checked(
    run: "functools.partial[tuple[Outcome, Array]]",
    stats: Stats,
    check_rows: Callable[[], None],
    rows: Rows | None = None,
    axis_name: Hashable | None = None,
) -> Posterior:
    traced = is_traced(run.args)
    posterior, faults, lost = with_roots_on_need(run, stats, rows, axis_name, traced=traced)
    faults.report(
        check_rows,
        out_of_range=lambda _: out_of_range(stats),
        rows=lambda k: f"{np.asarray(stats.counts)[k]:g} rows, too few for {stats}",
        scatter=lambda k: "The pooled scatter" if stats.shared else f"Class {k}'s scatter",
        dtype=str(stats.offsets.dtype),
    )
    if not is_traced(lost) and np.asarray(lost).any():
        warn_of_lost_columns(np.asarray(lost), posterior.params)
    return posterior


def conjugate_update(
    prior: Conjugate,
    counts: Array,
    means: Array,
    covariance: StoredCovariance,
    rows: Array,
    kind: KindLike,
) -> tuple[Array, Array, Array, StoredCovariance]:
    """The posterior's m, κ, τ and Ψ/τ. `counts` weigh the means, and `rows` the covariances."""
    width, groups = means.shape[1], (len(rows), -1)
    cells = family_of(kind).cells(width)
    strength, df = prior.mean_strength + counts, prior.df + cells * rows
    borrowed = divide(prior.mean_strength, strength)
    gaps = jnp.where(counts[:, None] == 0, 0, prior.offsets - means)
    offsets = jnp.where(counts[:, None] == 0, prior.offsets, means + borrowed[:, None] * gaps)
    # Each part is divided by the degrees of freedom first, since Ψ itself may overflow.
    share = cells / df
    surprise = covariance.from_rows(
        gaps.reshape(*groups, width), (borrowed * counts).reshape(groups) * share[:, None]
    )
    scale = covariance.scaled(rows * share).plus(prior.scatter.scaled(share)).plus(surprise)
    return offsets, strength, df, scale


def _combine(
    stats: Stats, prior: Conjugate, stated: Prior | Jeffreys, known: Array | None
) -> tuple[Posterior, Array, Array]:
    """The posterior, the variance inflation of each Ψ, and whether that is singular."""
    counts, (num_classes, width) = stats.counts, stats.offsets.shape
    offsets, strength, df, scale = conjugate_update(
        prior, counts, stats.offsets, stats.covariance, by_group(counts, stats.shared), stats.kind
    )
    factor, inflation = scale.factor(prior.support)
    concentration = prior.concentration + counts if known is None else None
    everyone = jnp.ones(num_classes, bool)
    shares = prior.concentration + counts if known is None else known
    probabilities = normalise_prior(shares, everyone, counts.dtype)
    params = Params.assemble(stats.origin, offsets, factor, probabilities, stats.kind, stats.shared)
    df = jnp.broadcast_to(df, counts.shape)
    # A proper posterior is never singular, so it is refused only when no digit of it is left.
    improper = isinstance(stated, Jeffreys)
    singular = scale.is_singular(inflation) if improper else jnp.isinf(inflation)
    stats = replace(stats, covariance=stats.covariance.of(stats.covariance.entries, width))
    return Posterior(params, df, strength, concentration, stats, prior, stated), inflation, singular


def _judged(
    stats: Stats, prior: Resolved, stated: Prior | Jeffreys, known: Array | None, no_rows: Array
) -> tuple[Outcome, Array]:
    """The posterior, NaN if anything is wrong with it, and whether it needs the rare path."""
    posterior, inflation, singular = _combine(stats, prior.numbers, stated, known)
    small = small_columns(stats, stats.moments(unbiased=True).scale)
    too_small, vanishing = (columns & drops_columns(stated) for columns in small)
    spoiled = ~all_finite(stats.counts) | too_small.any()
    improper = ~((posterior.df > 0) & (posterior.mean_strength > 0))
    counts = jnp.where(improper, stats.counts, jnp.inf)
    faults = Faults.of(
        {
            "{out_of_range}": spoiled,
            _NO_ROWS: no_rows,
            _BAD_PRIOR: prior.bad | ~all_finite(posterior.class_prior),
            _FEW_ROWS: improper & (counts == counts.min()),
            _SINGULAR_SCATTER if isinstance(stated, Jeffreys) else _SINGULAR_POSTERIOR: singular,
        }
    )
    params = posterior.params
    offsets, factor, probabilities, df = faults.spoil(
        (params.offsets, params.factor, params.class_prior, posterior.df)
    )
    params = replace(params, offsets=offsets, factor=factor, class_prior=probabilities)
    outcome = Outcome(replace(posterior, params=params, df=df), faults, prior.lost | vanishing)
    return outcome, (prior.unsure | is_ill_conditioned(inflation).any()) & ~spoiled


def _carefully(
    solve: Callable[[Stats, bool], tuple[Outcome, Array]], stats: Stats, source: Source | None
) -> tuple[Outcome, Array]:
    """`solve(stats, search)`, and again with roots and a search where that proves needed."""
    plain, needed = solve(stats, False)
    if source is None or not stats.covariance.correlated:
        return plain, needed

    def again() -> Outcome:
        return select(needed, solve(source.sharpen(stats), True)[0], plain)

    return branch(needed, again, lambda: plain), needed


@jit
def _fit(
    stats: Stats, stated: Prior | Jeffreys, known: Array | None, source: Source | None
) -> tuple[Outcome, Array]:
    no_rows = (stats.counts.sum() == 0) & scales_from_rows(stated)

    def solve(stats: Stats, search: bool) -> tuple[Outcome, Array]:
        prior = resolve(stated, stats, search)
        # Later updates are NaN too.
        numbers = replace(prior.numbers, df=nan_if(prior.bad | no_rows, prior.numbers.df))
        return _judged(stats, prior._replace(numbers=numbers), stated, known, no_rows)

    return _carefully(solve, stats, source)


@jit
def _update(old: Posterior, stats: Stats, source: Source | None) -> tuple[Outcome, Array]:
    old = jax.tree.map(lambda leaf: leaf.astype(stats.offsets.dtype), old)
    move, stated, nothing = old.origin.minus(stats.origin)[None], old.stated, jnp.asarray(False)
    if isinstance(stated, Prior) and stated.mean is not None:
        stated = replace(stated, mean=stated.mean + move)
    known = old.class_prior if old.concentration is None else None

    def solve(stats: Stats, search: bool) -> tuple[Outcome, Array]:
        prior = replace(old.prior, offsets=old.prior.offsets + move)
        unsure, before = nothing, prior.support.kept
        if drops_columns(stated):
            fresh, _, unsure, _ = resolve(stated, stats, search)
            now = fresh.support.kept
            support = select((before == now).all(), fresh.support, prior.support)
            renewed = (now & ~before).any() | isinstance(stated, Jeffreys)
            prior = select(renewed, fresh, replace(prior, support=support))
        resolved = Resolved(prior, ~all_finite(prior.df), unsure, jnp.zeros_like(before))
        return _judged(stats, resolved, stated, known, nothing)

    return _carefully(solve, stats, source)


@jit
def _forget(old: Posterior) -> Posterior:
    stats = replace(jax.tree.map(jnp.zeros_like, old.stats), origin=old.origin)
    known = old.class_prior if old.concentration is None else None
    return _combine(stats, old.prior, old.stated, known)[0]
