"""Leave-one-out for full covariances that are blended and shrunk (Friedman 1989).

In standardised coordinates, every such covariance without one row is

    Σ = a·(P − β·r·rᵀ) + s·I,

where P blends the class's scatter with the pooled one and does not depend on the row. In P's
eigenvectors, Σ is a diagonal less a rank-one term, whatever a, β and s are.
"""

import functools
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from gdajax._base.arrays import float_type
from gdajax._base.faults import on_need
from gdajax._base.programs import is_traced, jit, jit_with
from gdajax._kernels.arithmetic import divide, einsum, inverse_sqrt, log, matmul
from gdajax._kernels.cholesky import is_ill_conditioned, singular_below
from gdajax._kernels.control import branch, in_two_attempts
from gdajax._kernels.loops import map_each_row, zeros_of
from gdajax._kernels.spectral import eigenpairs
from gdajax.covariance import by_group
from gdajax.fitting.regularizers import LinearShrinkage
from gdajax.fitting.stats import Stats
from gdajax.select._downdates import Removal, Sample, held_prior


class Blend(NamedTuple):
    """C = (own·W_k + pooled·W) / (own·ν_k + pooled·ν), for scatters W and divisors ν."""

    own: Float[Array, "*blends g"]
    pooled: Float[Array, "*blends g"]


class Target(NamedTuple):
    """Σ = keep·C + (level·tr(C)/d + ridge)·I. A grid has several for each blend."""

    keep: Float[Array, "*grid g"]
    level: Float[Array, "*grid g"]
    ridge: Float[Array, "*grid g"]


def settings_of(form: LinearShrinkage, count: int, dtype: Any) -> tuple[Blend, Target]:
    """The rule for `count` covariances, in this file's terms."""
    pooling, shrinkage, ridge = form.settings(count, dtype)
    return Blend(1 - pooling, pooling), Target(1 - shrinkage, shrinkage, ridge)


class _Frame(NamedTuple):
    """The data in coordinates where the target of the shrinkage is the identity."""

    rows: Float[Array, "n m"]
    stats: Stats
    """Of those rows, whatever their `origin` says."""
    width: Array
    """The dimensions that the identity has. Any beyond m hold no data."""
    rotated: bool


class _Spectrum(NamedTuple):
    values: Float[Array, "g m"]
    vectors: Float[Array, "g m m"]
    """As rows."""
    sizes: Float[Array, "g m"]
    """What each eigenvalue would be without correlations; its rounding error is in proportion."""
    redundant: Bool[Array, "g m"]
    """The directions in which no row differs from another."""
    gaps: Float[Array, "k k m"]
    """Entry (c, k) is μ_c − μ_k in the eigenvectors of class k."""


def restandardises(num_rows: int, width: int, num_classes: int) -> bool:
    """Whether the standard deviations must be found anew without each row.

    A row that has helped to standardise the features looks nearer to its own class than it is, by
    about √(2dK/n)/n times the noise in its scores. This tests for 0.1, on wide data.
    """
    return width > num_rows and 200 * num_classes * width > num_rows**3


def _frame(
    sample: Sample, units: Array | float, standardize: bool, shared: bool, unbiased: bool
) -> _Frame:
    rotated = sample.x.shape[1] > len(sample.x)
    stats = sample.stats("diagonal", True) if rotated else sample.stats("full", shared)
    unit = stats.moments(unbiased=unbiased).unit(standardize) * units
    scales, width = inverse_sqrt(unit), (unit > 0).sum(dtype=unit.dtype)
    rows = stats.origin.centre(sample.x) * scales[None]
    if not rotated:
        covariance: Any = stats.covariance.rescaled(scales)
        stats = replace(stats, offsets=stats.offsets * scales[None], covariance=covariance)
        return _Frame(rows, stats, width, False)
    # n rows span at most n dimensions, so a rotation takes them to n columns.
    finite = jnp.isfinite(rows).all(1, keepdims=True)
    rows = jnp.where(finite, jnp.linalg.qr(jnp.where(finite, rows, 0).T, mode="r").T, jnp.nan)
    stats = replace(sample, x=rows).stats("full", shared)
    return _Frame(stats.origin.centre(rows), stats, width, True)


def _spectrum(frame: _Frame, blend: Blend) -> _Spectrum:
    scatter = frame.stats.scatter
    within = scatter.pooled(jnp.ones_like(scatter.variances()[:, 0]))
    blended = scatter.scaled(blend.own).plus(within.scaled(blend.pooled))
    values, vectors = jax.vmap(eigenpairs)(blended.entries)
    fixed, dtype = lax.stop_gradient(vectors), values.dtype

    def sizes_of(variances: Array) -> Array:
        if frame.rotated:  # The rotation has spread each row's rounding over all its columns.
            variances += jnp.finfo(dtype).eps * variances.sum(-1, keepdims=True)
        return lax.stop_gradient((fixed**2 * variances[:, None]).sum(-1))

    deviations = frame.stats.moments(unbiased=False).deviations()
    deviations *= jnp.sqrt(frame.stats.counts.sum())
    spread = (matmul(fixed, within.entries) * fixed).sum(-1)
    spread += (matmul(fixed, deviations.T[None]) ** 2).sum(-1)
    # As in the search for dependent columns, errors grow with the distance between the classes.
    noise = sizes_of(within.variances() + 1e-3 * (deviations**2).sum(0)[None])
    redundant = spread <= singular_below(dtype) * noise
    means = frame.stats.offsets
    gaps = matmul(means[None] - means[:, None], vectors.mT).swapaxes(0, 1)
    sizes = sizes_of(blended.variances())
    return _Spectrum(jnp.maximum(values, 0), vectors, sizes, redundant, gaps)


def _score_row(
    frame: _Frame,
    blend: Blend,
    spectrum: _Spectrum,
    targets: Target,
    prior: Array,
    unbiased: bool,
    row: tuple[Array, Array, Array],
) -> Float[Array, "targets k"]:
    (x, label, weight), stats, (values, vectors, sizes, redundant) = row, frame.stats, spectrum[:4]
    removal, cut = Removal.of(stats, label, weight), singular_below(x.dtype)
    divisors, present = removal.divisors(unbiased), removal.stats.counts != 0
    divisor = blend.own * by_group(divisors, stats.shared) + blend.pooled * divisors.sum()
    loss = removal.loss * (blend.own * by_group(removal.own, stats.shared) + blend.pooled)

    residual = x - stats.offsets[label]
    turned = einsum("gij,j->gi", vectors, residual)
    gaps = turned + spectrum.gaps[label]
    gaps = jnp.where(removal.own[:, None], removal.magnification * turned, gaps)
    trace = values.sum(-1) - loss * (residual**2).sum()
    cancelled = trace < 30 * cut * values.sum(-1)

    def for_target(target: Target) -> Array:
        scale = divide(target.keep, divisor)[:, None]
        shift = (target.level * divide(trace, divisor * frame.width) + target.ridge)[:, None]
        dropped = redundant & (shift == 0)
        diagonal = jnp.where(dropped, 1, scale * values + shift)
        singular = (~dropped & (diagonal <= cut * scale * sizes)).any(-1)
        inverse = jnp.where(dropped, 0, divide(1, diagonal))
        pull = scale * loss[:, None] * turned * inverse
        left_over = 1 - (pull * turned).sum(-1)
        noise = 1 + (pull * turned * scale * sizes * inverse).sum(-1)
        singular |= cancelled | (left_over < cut * noise)
        left_over = jnp.where(singular, 1, left_over)
        crossed = (gaps * pull).sum(-1) * (gaps * turned * inverse).sum(-1)
        distances = (gaps**2 * inverse).sum(-1) + crossed / left_over
        log_det = jnp.log(jnp.where(singular[:, None], 1, diagonal)).sum(-1) + jnp.log(left_over)
        log_det += (frame.width - len(x)) * jnp.log(jnp.where(shift > 0, shift, 1))[:, 0]
        scores = jnp.where(present, log(prior) - 0.5 * (distances + log_det), -jnp.inf)
        return jnp.where((singular & present).any(), jnp.nan, jax.nn.log_softmax(scores))

    return jax.vmap(for_target)(targets)


@jit_with("standardize", "shared", "unbiased")
def by_spectra(
    sample: Sample,
    class_prior: Array | None,
    blends: Blend,
    targets: Target,
    units: Array | float = 1.0,
    *,
    standardize: bool,
    shared: bool,
    unbiased: bool,
) -> tuple[Float[Array, "blends targets n k"], Array]:
    """Each row's log-posterior for every blend and target; NaN where a covariance is singular.

    The identity is `units` times the pooled variances. The flag says whether the targets that add
    nothing to the diagonal need `by_whitened_spectra`.
    """
    prior = held_prior(sample.sizes(), class_prior)
    blends, targets = jax.tree.map(lambda leaf: leaf.astype(prior.dtype), (blends, targets))
    labels, weights = sample.memberships()

    def score(frame: _Frame, rows: tuple[Array, Array, Array]) -> Array:
        def for_blend(settings: tuple[Blend, Target]) -> Array:
            blend, targets = settings
            fixed = frame, blend, _spectrum(frame, blend), targets, prior, unbiased
            cost = 2 * len(targets.keep) * frame.stats.offsets.size
            return map_each_row(functools.partial(_score_row, *fixed), rows, cost).swapaxes(0, 1)

        scores: Array = lax.map(for_blend, (blends, targets))
        return scores

    def alone(row: Array) -> Array:
        frame = _frame(sample.without(row), units, standardize, shared, unbiased)
        own = frame.rows[row][None], labels[row][None], jnp.zeros_like(weights[:1])
        return score(frame, own)[:, :, 0]

    if standardize and restandardises(len(sample.x), sample.x.shape[1], sample.num_classes):
        return jnp.moveaxis(lax.map(alone, jnp.arange(len(labels))), 0, 2), jnp.asarray(False)
    frame = _frame(sample, units, standardize, shared, unbiased)
    log_p, dominant = score(frame, (frame.rows, labels, weights)), sample.dominant()

    def redo(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        log_p, waiting = state
        row = waiting.argmax()
        own = log_p[:, :, row]
        own = branch(waiting, lambda: jnp.where(waiting[row], alone(row), own), lambda: own)
        return log_p.at[:, :, row].set(own), waiting.at[row].set(False)

    if sample.uneven:  # A class has one dominant row at most.
        log_p, _ = lax.fori_loop(0, sample.num_classes, redo, (log_p, dominant))
    return log_p, _is_ill(frame, unbiased) & _unshrunk(targets).any()


def _unshrunk(targets: Target) -> Bool[Array, "blends targets"]:
    return ((targets.level == 0) & (targets.ridge == 0)).all(-1)


def _is_ill(frame: _Frame, unbiased: bool) -> Array:
    """Whether the pooled covariance has rows enough, and yet is ill-conditioned."""
    if frame.rotated:
        return jnp.asarray(False)
    moments = lax.stop_gradient(frame.stats).moments(unbiased=unbiased)
    pooled = moments.pooled()
    _, inflation = pooled.factor(pooled.whole_support().without(~moments.varying))
    return is_ill_conditioned(inflation[0]) & (moments.freedom.sum() > frame.width)


@jit_with(1, 2)
def _whitened(sample: Sample, shared: bool, unbiased: bool) -> Sample:
    """The rows where the pooled covariance is the identity, with 0 for the columns that drop."""
    stats, moments, columns = lax.stop_gradient(sample).judged(shared, unbiased)
    factor, _ = moments.pooled().factor(columns.support)
    return replace(sample, x=factor.whiten(stats.origin.centre(sample.x)[None])[0])


@jit
def _where_unshrunk(ill: Array, targets: Target, whitened: Array, plain: Array) -> Array:
    return jnp.where(ill & _unshrunk(targets)[..., None, None], whitened, plain)


def by_whitened_spectra(
    sample: Sample, class_prior: Any, blends: Blend, targets: Target, **options: bool
) -> Float[Array, "blends targets n k"]:
    """`by_spectra`, made right for ill-conditioned data too.

    Eigenvalues resolve half the digits of the rows. But without shrinkage the scores are the same
    in any basis, so those are taken again from whitened rows.
    """
    settings = class_prior, blends, targets

    def complete(plain: Array | None) -> Any:
        if plain is None:
            return _plain_then_whitened(sample, *settings, **options)
        rows = _whitened(sample, options["shared"], options["unbiased"])
        return _where_unshrunk(True, targets, by_spectra(rows, *settings, **options)[0], plain)

    usual = functools.partial(by_spectra, sample, *settings, **options)
    log_p: Array = on_need(usual, complete, traced=is_traced(sample, settings))
    return log_p


@jit_with("standardize", "shared", "unbiased")
def _plain_then_whitened(
    sample: Sample, class_prior: Array | None, blends: Blend, targets: Target, **options: bool
) -> Array:
    def scores(sample: Sample) -> tuple[Array, Array]:
        log_p, ill = by_spectra(sample, class_prior, blends, targets, **options)
        return log_p, ill

    if sample.x.shape[1] > len(sample.x):
        return scores(sample)[0]
    sample = replace(sample, x=sample.x.astype(float_type(sample.x)))

    def attempt(state: tuple[Array, Array], first: Array) -> tuple[Array, Array]:
        whiten = functools.partial(_whitened, sample, options["shared"], options["unbiased"])
        log_p, ill = scores(lax.cond(first, lambda: sample, whiten))
        return jnp.where(first, log_p, _where_unshrunk(state[1], targets, log_p, state[0])), ill

    start = zeros_of(scores, sample, like=sample)
    return in_two_attempts(lambda state, first: first | state[1], attempt, start)[0]
