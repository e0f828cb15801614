"""The statistics in standard units, and a conjugate posterior near the one to be sampled.

For fixed rows, all of this is worked out once. For latent ones it moves with them, so every part
has its true derivative.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from gdajax import bayes
from gdajax._base.arrays import on_host
from gdajax._base.origin import Origin
from gdajax._base.programs import is_traced, jit_with
from gdajax._base.pytree import pytree, static
from gdajax._base.rows import Rows
from gdajax._kernels.arithmetic import all_finite, inverse_sqrt, matmul, nan_if, with_gradient_of
from gdajax._kernels.cholesky import least_share
from gdajax.bayes.priors import pooled_variances
from gdajax.bayes.updating import posterior_of
from gdajax.covariance import DiagonalFactor, Factor, FullFactor, StoredCovariance, Support
from gdajax.fitting.sharpening import Source, source_of
from gdajax.fitting.stats import Stats
from gdajax.kinds import KindLike, kind_of
from gdajax.mcmc import _blocks as blocks
from gdajax.mcmc import priors
from gdajax.mcmc._blocks import Blocks, Live

# LKJ(2) has the correlations of an inverse-Wishart whose predictive has this `df`.
REFERENCE_DF = 2 * priors.LKJ_CONCENTRATION
REFERENCE_STEPS = 4


@pytree
class Wishart:
    """An inverse-Wishart with Ψ = df·root·rootᵀ and ν = df + p − 1."""

    root: Blocks
    df: Float[Array, " g"]


@pytree
class Frame:
    """C Gaussians with G covariances, in standard units: (x − centre)/unit."""

    origin: Origin
    centre: Float[Array, " d"]
    unit: Float[Array, " d"]
    support: Support
    live: Live
    counts: Float[Array, " c"]
    means: Float[Array, "c d"]
    reach: Float[Array, " d"]
    """The standard deviation of the default prior on the means."""
    prior_means: Float[Array, "c d"]
    prior_mean_strength: Float[Array, " c"]
    """κ₀ of a conjugate prior; otherwise 0."""
    prior_covariances: Wishart
    concentration: Float[Array, " c"]
    whitening: Blocks
    """The reference: W₀, with W₀ᵀW₀ near the posterior's Σ⁻¹."""
    df: Float[Array, " g"]
    covariance: Blocks
    """The maximum-likelihood covariances, whitened by W₀."""
    pooled_whitening: Blocks
    kind: KindLike = static()

    @property
    def cells(self) -> int:
        """The number of columns that share each variance."""
        return len(self.unit) // self.live.size

    @property
    def rows(self) -> Float[Array, " g"]:
        """The total weight behind each covariance."""
        return self.counts.reshape(len(self.df), -1).sum(1)

    def log_unit(self) -> Array:
        """What a row's Gaussian log-density has beside its distance and W: units, and the 2π."""
        return -jnp.where(self.support.kept, jnp.log(self.unit) + math.log(math.tau) / 2, 0).sum()

    def offsets(self, means: Float[Array, "c d"]) -> Float[Array, "c d"]:
        """Means in standard units as offsets from the origin."""
        return self.centre[None] + self.support.extend(means * self.unit[None])

    def factor(self, whitening: Blocks) -> Factor:
        """W in standard units as a factor in the data's."""
        if self.kind == "full":
            kept = blocks.restricted(whitening, self.live, 0)
            return FullFactor(kept[:, 0] / self.unit[None, None], self.support)
        inverse_sds = whitening[:, :, 0, 0] / self.unit[None, : len(self.live)]
        return DiagonalFactor(inverse_sds, self.support)


def frame_of(
    stats: Stats,
    prior: priors.AnyPrior,
    check_rows: Callable[[], None],
    rows: Rows | None = None,
    groups: int | None = None,
) -> Frame:
    """The frame of these statistics. A bad value raises, or makes it NaN under a transformation.

    `rows` are those behind the statistics, if at hand. With `groups`, runs of classes are pooled
    into that many covariances.
    """
    posterior = posterior_of(stats, priors.conjugate_part(prior), None, check_rows, rows)
    return _frame_about(posterior, prior, rows, groups)


def frame_without_rows(prior: priors.AnyPrior, **shape: Any) -> Frame:
    """The frame of a prior that has no default from the data. `shape` is as `from_prior` has it."""
    given = priors.conjugate_part(prior)
    unread = {"mean": 0.0, "scale": 1.0, "mean_strength": 1.0}
    filled = replace(given, **{n: v for n, v in unread.items() if getattr(given, n) is None})
    return _frame_about(bayes.from_prior(filled, **shape), prior, None, None)


def _frame_about(
    posterior: bayes.Posterior, prior: priors.AnyPrior, rows: Rows | None, groups: int | None
) -> Frame:
    stats = posterior.stats
    own = prior.covariances if isinstance(prior, priors.Prior) else None
    learned = own is not None and not isinstance(own, priors.InverseWishart)
    eta = None
    if isinstance(own, priors.LKJ) and stats.covariance.correlated and groups is None:
        given = priors.LKJ_CONCENTRATION if own.correlations is None else own.correlations
        eta = getattr(given, "concentration", priors.LKJ_CONCENTRATION)
    groups = len(stats.covariance.entries) if groups is None else groups
    source = source_of(stats, rows, None, traced=is_traced(posterior))
    frame: Frame
    frame, improper = _frame(posterior, source, eta, groups, own is None, learned)
    if not is_traced(improper) and (flat := np.flatnonzero(improper)).size:
        whose = "the classes" if stats.shared else f"class {flat[0]}"
        raise ValueError(
            f"Under the LKJ prior the posterior is improper: within {whose}, several columns are "
            "constant, or one is a combination of others. Use "
            "prior=mcmc.Prior(covariances=mcmc.InverseWishart()), which is always proper."
        )
    return frame


def without_dropped_columns(frame: Frame) -> Frame:
    """The frame, for plain coordinates or a draw from the prior, which cannot drop a column."""
    if not on_host(frame.support.mask):
        return replace(frame, unit=nan_if(~frame.support.kept.all(), frame.unit))
    if (dropped := np.flatnonzero(np.asarray(frame.support.mask) < 0.5)).size:
        raise ValueError(
            f"Columns {dropped.tolist()} are constant or combinations of others. Remove them: "
            "they can be dropped only from a posterior, with whiten=True and unbounded priors."
        )
    return frame


def as_blocks(covariance: StoredCovariance, unit: Array) -> Blocks:
    """The matrices in standard units."""
    entries = covariance.entries
    if covariance.correlated:
        return (entries / unit[None, :, None] / unit[None, None])[:, None]
    entries = entries.reshape(len(entries), -1)
    return (entries / unit[None, : entries.shape[1]] ** 2)[..., None, None]


def _as_roots(covariance: StoredCovariance, unit: Array) -> Float[Array, "g b m p"]:
    if covariance.correlated:
        return lax.stop_gradient(covariance.with_root().root() / unit[None, None])[:, None]
    return lax.stop_gradient(jnp.sqrt(as_blocks(covariance, unit)))


def _learned_root(root: Array, scatter: Blocks, df: Array, live: Live) -> Blocks:
    """The diagonal √Ψ₀ that the data favour. With it, an inverse-Wishart acts much as LKJ does."""
    size, df = live.sum(-1, dtype=df.dtype)[None, :, None], df[:, None, None]
    variances = (root**2).sum(-2)
    floor = jnp.where(variances > 0, least_share(df.dtype), 1 / df)

    def step(_: Array, psi: Array) -> Array:
        total = blocks.stacked(root, blocks.from_diagonal(jnp.sqrt(psi)))
        whitening = blocks.whitening_of_root(total, live)
        whitening = blocks.moving_with(whitening, scatter + blocks.from_diagonal(psi), live)
        precisions = (whitening**2).sum(-2)
        return jnp.maximum((REFERENCE_DF + size - 1) / ((df + size - 1) * precisions), floor)

    start = jnp.full_like(variances, REFERENCE_DF - 2)
    return blocks.from_diagonal(jnp.sqrt(lax.fori_loop(0, REFERENCE_STEPS, step, start)))


def _improper(
    root: Array, resolution: Array | float, freedom: Array, live: Live, eta: Array
) -> Array:
    """Whether more rows lie flat in a subspace than LKJ's barrier against singular R can offset."""
    scales = inverse_sqrt((root**2).sum(-2, keepdims=True))
    values = jnp.linalg.svd(root * scales, compute_uv=False)[:, 0] ** 2
    rank = (values > resolution / 4).sum(-1, dtype=values.dtype)
    constants = ((scales[:, 0, 0] == 0) & live).sum(-1)
    # One constant column is the scale's business, and leaves the correlations alone.
    flat = live.sum(dtype=rank.dtype) - rank > (constants == 1).astype(rank.dtype)
    improper: Array = flat & (freedom - rank > 2 * eta - 0.5)
    return improper


@jit_with(3, 4, 5)
def _frame(
    posterior: bayes.Posterior,
    source: Source,
    eta: Array | None,
    groups: int,
    conjugate: bool,
    learned: bool,
) -> tuple[Frame, Array]:
    stats, prior, support = posterior.stats, posterior.prior, posterior.prior.support
    counts, width = stats.counts, posterior.num_features
    moments, present = stats.moments(unbiased=True), counts > 0
    variances = pooled_variances(moments)
    stated = prior.scatter.variances().mean(0)
    unit = jnp.sqrt(jnp.where(variances > 0, variances, jnp.where(stated > 0, stated, 1)))
    centre = jnp.where(present.any(), moments.centre(), prior.offsets[0])

    def standard(offsets: Array) -> Array:
        return jnp.where(support.kept[None], (offsets - centre[None]) / unit[None], 0)

    covariance = as_blocks(stats.covariance, unit)
    shape = covariance.shape[1:3]
    live = support.kept[: shape[0] * shape[1]].reshape(shape)
    cells, rows = width // live.size, counts.reshape(groups, -1).sum(1)
    own_rows = counts.reshape(len(covariance), -1).sum(1)[:, None, None, None]
    scatter = blocks.restricted(cells * own_rows * covariance, live, 0)
    scatter = scatter.reshape(groups, -1, *scatter.shape[1:]).sum(1)
    covariance = scatter / jnp.where(rows > 0, cells * rows, 1)[:, None, None, None]
    freedom = jnp.maximum(counts - 1, 0).reshape(groups, -1).sum(1)

    # Roots keep the digits of ill-conditioned covariances. Derivatives come from the matrices.
    sharp = source.sharpen(stats).covariance
    root = jnp.where(live[None, :, None], _as_roots(sharp, unit), 0)
    root = blocks.in_groups(lax.stop_gradient(jnp.sqrt(cells * own_rows)) * root, groups)

    def reference(root: Array, psi: Blocks, df: Array) -> Blocks:
        df = df[:, None, None, None]
        return blocks.moving_with(
            blocks.whitening_of_root(root * lax.rsqrt(df), live), psi / df, live
        )

    firsts = slice(None, None, len(prior.df) // groups)
    prior_psi, prior_df = cells * as_blocks(prior.scatter, unit)[firsts], prior.df[firsts]
    prior_psi = blocks.restricted(prior_psi / prior_df[:, None, None, None], live, 1)
    prior_root = blocks.inverse(blocks.whitening(prior_psi))
    means = jnp.where(present[:, None], standard(stats.offsets), 0)
    if conjugate:
        df = posterior.df[:groups]
        scale: Any = posterior.params.factor.covariance()
        psi_root = _as_roots(scale, unit)[:, : len(live)] * jnp.sqrt(df)[:, None, None, None]
        psi = as_blocks(scale, unit)[:, : len(live)] * df[:, None, None, None]
    else:
        df = (REFERENCE_DF if learned else prior_df) + cells * freedom
        stated = prior_root.mT * jnp.sqrt(prior_df)[:, None, None, None]
        stated = _learned_root(root, scatter, df, live) if learned else stated
        psi_root, psi = blocks.stacked(root, stated), scatter + blocks.outer(stated.mT)
    whitening = reference(psi_root, psi, df)
    rough = blocks.product(blocks.product(whitening, covariance), whitening.mT)
    white = blocks.product(root * inverse_sqrt(cells * rows)[:, None, None, None], whitening.mT)
    improper = jnp.zeros(groups, bool)
    if eta is not None:
        improper = _improper(root, sharp.resolution(), freedom, live, eta)
    frame = Frame(
        origin=stats.origin,
        centre=centre,
        unit=unit,
        support=support,
        live=live,
        counts=counts,
        means=means,
        reach=2 * jnp.sqrt(1 + (means**2).max(0)),
        prior_means=standard(prior.offsets),
        prior_mean_strength=prior.mean_strength * conjugate,
        prior_covariances=Wishart(prior_root, prior_df),
        concentration=prior.concentration,
        whitening=whitening,
        df=df,
        covariance=with_gradient_of(rough, matmul(white.mT, white)),
        pooled_whitening=reference(
            blocks.in_groups(psi_root, 1), psi.sum(0, keepdims=True), df.sum(keepdims=True)
        ),
        kind=kind_of(stats.kind).statistics,
    )
    bad = ~all_finite(posterior.df) | improper.any()
    return jax.tree.map(lambda leaf: _finished(leaf, bad), frame), improper


def _finished(leaf: Array, bad: Array) -> Array:
    # NumPyro samples in JAX's default float type.
    return leaf if leaf.dtype == bool else nan_if(bad, leaf.astype(jnp.result_type(float)))
