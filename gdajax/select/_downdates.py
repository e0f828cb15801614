"""Leave-one-out from the statistics: the removal of a row, and refits for any kind of model.

A row leaves with all its weight w, since a copy that stayed behind would vouch for it. If its class
has weight N and its residual is r, the row then lies at N/(N − w)·r from the class mean, and the
scatter loses w·N/(N − w)·r·rᵀ.
"""

import functools
from dataclasses import replace
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int, Shaped

from gdajax._base.arrays import on_host
from gdajax._base.faults import if_needed
from gdajax._base.origin import Origin
from gdajax._base.programs import jit
from gdajax._base.pytree import pytree, static
from gdajax._base.rows import Chunk, Rows, class_numbers
from gdajax._kernels.arithmetic import all_finite, divide, nan_if, take
from gdajax._kernels.by_class import partial_sums
from gdajax._kernels.control import branch
from gdajax.covariance import Moments, by_group
from gdajax.covariance.dependence import Columns
from gdajax.fitting.estimation import estimate_from
from gdajax.fitting.fit import fit_rows
from gdajax.fitting.regularizers import Regularizer
from gdajax.fitting.repair import judged_columns
from gdajax.fitting.sharpening import Source
from gdajax.fitting.stats import Stats, no_rounding, summarize
from gdajax.fitting.step import Evidence
from gdajax.kinds import KindLike, structure_of
from gdajax.kinds.plain import Wide, is_wide
from gdajax.models import Params, normalise_prior
from gdajax.scoring.scores import log_posterior

# A downdate that leaves less than this share of a variance has lost too many digits.
LEAST_LEFT = 0.02
# Row-by-row refits beyond this many operations would run for hours.
MOST_REFIT_WORK = 1e13


@pytree
class Sample:
    """Labelled rows on the device, moved to lie near zero if they would otherwise lose digits."""

    x: Shaped[Array, "n_or_0 d"]
    y: Shaped[Array, " n"]
    weights: Shaped[Array, " n"] | None
    num_classes: int = static()
    uneven: bool = static()
    """Whether a row may be `dominant`. If none is, the work for such rows need not be compiled."""
    real: Bool[Array, " n"] | None
    """The rows that are not the fillers of `Rows.padded`."""

    @classmethod
    def of(cls, rows: Rows) -> "Sample":
        chunk, real = rows.labelled().whole(), cast(Any, rows.real)
        return cls(chunk.x, chunk.y, chunk.weights, rows.num_classes, _is_uneven(rows), real)

    def chunk(self) -> Chunk:
        return Chunk(self.x, self.y, self.weights, None, None, self.num_classes, None)

    def memberships(self) -> tuple[Int[Array, " n"], Float[Array, " n"]]:
        """Labels that are safe to index with, and weights."""
        return self.chunk().labels_and_weights()

    def stats(self, kind: KindLike, shared: bool) -> Stats:
        options: dict[str, Any] = {"num_classes": self.num_classes, "weights": self.weights}
        return summarize(self.x, self.y, covariance=kind, shared=shared, **options)

    def sizes(self) -> Stats:
        """Statistics that hold the classes' weights alone."""
        labels, weights = self.memberships()
        # A masked sum, since a scatter adds one row at a time and stalls in float32.
        members = jnp.where(jnp.arange(self.num_classes)[:, None] == labels[None], weights[None], 0)
        counts, zero = nan_if(self.chunk().memberships()[2], members.sum(1)), 0 * members[0, :1]
        mean_weight = (divide(members, counts[:, None]) * members).sum(1)
        parts, offsets = jnp.stack([counts, 0 * counts]), jnp.zeros_like(members[:, :1])
        covariance = structure_of("spherical").of(zero, 1)
        fields = parts, mean_weight, offsets, covariance, no_rounding(offsets)
        return Stats(Origin(zero, zero), *fields, "spherical", True)

    def without(self, row: Array) -> "Sample":
        return replace(self, weights=self.memberships()[1].at[row].set(0))

    def accompanied(self) -> Bool[Array, " n"]:
        """The rows whose class has another row."""
        labels, weights = self.memberships()
        live = (weights != 0).astype(jnp.int32)
        return take(partial_sums(live, labels, self.num_classes, 1)[0], labels) > live

    def dominant(self) -> Bool[Array, " n"]:
        """The rows that so outweigh the rest of their class that no downdate can recover it."""
        if not self.uneven:
            return jnp.zeros(len(self.y), bool)
        labels, weights = self.memberships()
        return (weights > (1 - LEAST_LEFT) * self.sizes().counts[labels]) & self.accompanied()

    def rows(self) -> Rows:
        return Rows(self.x, self.y, self.weights, self.num_classes, None)

    def is_wide(self) -> bool:
        return is_wide(self.rows())

    def judged(self, shared: bool, unbiased: bool) -> tuple[Stats, Moments, Columns]:
        """What the rare path of a full fit has: statistics, their estimate and its columns."""
        stats = self.stats("diagonal" if self.is_wide() else "full", shared)
        if self.is_wide():
            moments = stats.moments(unbiased=unbiased)
            moments = moments.replace(covariance=Wide(self.chunk())(stats.origin, moments))
        else:
            moments = Source(self.chunk()).sharpen(stats).moments(unbiased=unbiased)
        return stats, moments, judged_columns(moments, stats.origin)


def _is_uneven(rows: Rows) -> bool:
    if rows.weights is None or rows.weights.dtype == bool:
        return False
    if not (on_host(rows.weights) and on_host(rows.y)):
        return True
    labels = class_numbers(np.asarray(rows.y), rows.num_classes) + 1
    weights = np.asarray(rows.weights, float)
    return bool((weights > 0.9 * np.bincount(labels, weights)[labels]).any())


def held_prior(stats: Stats, class_prior: Array | None) -> Float[Array, " k"]:
    """The prior of the fit to all rows."""
    given = stats.counts if class_prior is None else class_prior
    return normalise_prior(given, stats.counts != 0, stats.offsets.dtype)


class Removal(NamedTuple):
    """What leaving one row out does to the counts."""

    own: Bool[Array, " k"]
    magnification: Array
    """N/(N − w), by which the row's gap from its class mean grows; 0 if the class is emptied."""
    loss: Array
    """The multiple of r·rᵀ that the scatter loses."""
    stats: Stats
    """With the new counts, but the old means and covariances."""

    @classmethod
    def of(cls, stats: Stats, label: Array, weight: Array) -> "Removal":
        own, left = jnp.arange(len(stats.offsets)) == label, stats.counts[label] - weight
        magnification = divide(stats.counts[label], left)
        mean_weight = stats.mean_weight[label] * magnification - weight * divide(weight, left)
        counts = jnp.where(own, left, stats.counts)
        after = replace(
            stats,
            count_parts=jnp.stack([counts, jnp.zeros_like(counts)]),
            mean_weight=jnp.where(own, jnp.maximum(mean_weight, 0), stats.mean_weight),
        )
        return cls(own, magnification, weight * magnification, after)

    def divisors(self, unbiased: bool) -> Float[Array, " k"]:
        return self.stats.moments(unbiased=unbiased).divisors


def downdate(stats: Stats, x: Array, label: Array, weight: Array) -> tuple[Stats, Array]:
    """The statistics without a row, and the least share of a variance that remains."""
    removal = Removal.of(stats, label, weight)
    residual = jnp.where(weight == 0, 0, stats.origin.centre(x) - stats.offsets[label])
    losses = by_group(removal.own * removal.loss, stats.shared)
    before, after = (by_group(s.counts, stats.shared) for s in (stats, removal.stats))
    kept = stats.covariance.scaled(divide(before, after))
    lost = kept.from_rows(residual[None, None], jnp.ones_like(residual[None, :1]))
    lost = lost.scaled(-divide(losses, after))
    mean = stats.offsets[label] - (removal.magnification - 1) * residual
    mean = jnp.where(removal.magnification == 0, 0, mean)
    offsets = jnp.where(removal.own[:, None], mean[None], stats.offsets)
    left_over = 1 + divide(lost.variances(), kept.variances()).min()
    return replace(removal.stats, offsets=offsets, covariance=kept.plus(lost)), left_over


@pytree
class Rule:
    """The options of a fit."""

    class_prior: Any
    regularizer: Regularizer | None
    kind: KindLike = static()
    shared: bool = static()
    unbiased: bool = static()

    @property
    def correlated(self) -> bool:
        return structure_of(self.kind).correlated

    def spectral(self, standardize: bool) -> dict[str, Any]:
        """The static options of `by_spectra`."""
        return {"standardize": standardize, "shared": self.shared, "unbiased": self.unbiased}

    def estimate(self, stats: Stats, prior: Array, sample: Sample) -> Params:
        evidence = Evidence(stats, self.kind)
        return estimate_from(evidence, prior, self.regularizer, self.unbiased, sample.rows())

    def fit(self, rows: Rows, prior: Any) -> Params:
        return fit_rows(rows, self.kind, self.shared, prior, self.regularizer, self.unbiased)


def refit_missing(log_p: Array, sample: Sample, rule: Rule, of_all: Array) -> Array:
    """Fill in the rows that a shortcut left NaN, each by a fit of its own.

    Nothing is done unless `of_all`, an array from the fit to all rows, is finite.
    """
    missing = _missing(log_p, sample.x, sample.real, of_all)

    def refit() -> Array:
        count = np.asarray(missing).sum() if on_host(missing) else 0
        (num_rows, width) = sample.x.shape
        side = min(num_rows, width) if rule.correlated else 1
        work = side * width * (sample.num_classes * side if side == width else side)
        if float(count) * work > MOST_REFIT_WORK:
            raise ValueError(
                f"With these options, {count:,} rows of {width:,} features would each need a "
                "factorisation of their own. Use kfold_log_posterior."
            )
        return _refit(log_p, missing, sample, rule)

    return if_needed(missing, refit, lambda: log_p)


@jit
def _missing(log_p: Array, x: Array, real: Array | None, of_all: Array) -> Array:
    missing = jnp.isnan(log_p).any(1) & all_finite(of_all) & (True if real is None else real)
    return branch(missing, lambda: missing & jnp.isfinite(x).all(1), lambda: missing)


@jit
def _refit(log_p: Array, missing: Array, sample: Sample, rule: Rule) -> Array:
    labels, weights = sample.memberships()
    from_rows = rule.correlated and sample.is_wide()
    stats = sample.sizes() if from_rows else sample.stats(rule.kind, rule.shared)
    prior, dominant = held_prior(stats, rule.class_prior), sample.dominant()

    def refit(row: Array) -> Array:
        rest = sample.without(row)
        if from_rows:
            model = rule.fit(rest.rows(), prior)
        else:
            without, left_over = downdate(stats, sample.x[row], labels[row], weights[row])
            # What is left may be singular, and the test for that needs nearly every digit.
            afresh = functools.partial(rest.stats, rule.kind, rule.shared)
            cancels = (left_over < 0.5) | dominant[row]
            model = rule.estimate(branch(cancels, afresh, lambda: without), prior, rest)
        return log_posterior(model, sample.x[row])

    @jax.checkpoint
    def step(row: Array) -> Array:
        return branch(missing[row], lambda: refit(row), lambda: log_p[row])

    # With the missing rows first, the members of a vmap batch do their refits in the same steps.
    order = jnp.argsort(~missing)
    return jnp.where(missing[:, None], log_p.at[order].set(lax.map(step, order)), log_p)
