"""The sample sites of a set of Gaussians, in plain and in whitened coordinates.

Both name the same quantities: what is a sample site in plain coordinates is a deterministic one in
whitened coordinates, whose prior density joins a factor together with the Jacobian.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array, lax
from jaxtyping import Float

from gdajax._kernels.arithmetic import matmul
from gdajax.mcmc import _blocks as blocks
from gdajax.mcmc import priors
from gdajax.mcmc._blocks import Blocks
from gdajax.mcmc._frame import Frame, Wishart


class Gaussians(NamedTuple):
    """One draw in standard units. Its W is B·W₀, and B is near the identity."""

    means: Float[Array, "c d"]
    whitening: Blocks
    logs: Float[Array, "g b p"]
    """The logarithms of B's diagonal."""
    below: Blocks
    """The entries below it."""
    strength: Array | None
    """s, under a hierarchical prior."""


def _sample(name: str, distribution: priors.Distribution, shape: tuple[int, ...]) -> Array:
    value: Array = numpyro.sample(f"raw_{name}", priors.spread_over(distribution, shape, name))
    return value


def _score(name: str, distribution: priors.Distribution, value: Array) -> Array:
    numpyro.deterministic(f"raw_{name}", value)
    log_density: Array = priors.spread_over(distribution, value.shape, name).log_prob(value)
    return log_density


def _noise(name: str, shape: tuple[int, ...]) -> Array:
    """A whitened coordinate. It is N(0, 1) only for a start; the factor takes that density out."""
    value: Array = numpyro.sample(f"white_{name}", dist.Normal().expand(shape).to_event())
    return value


def _scale_prior(frame: Frame, prior: priors.LKJ, groups: int) -> tuple[priors.Distribution, Array]:
    """The distribution, and one standard unit in its units, in the shape of its site."""
    shape = (groups,) if frame.kind == "spherical" else (groups, len(frame.unit))
    if prior.scales is None:
        return dist.InverseGamma(2.0, 1.0), jnp.ones(shape)
    return prior.scales, jnp.broadcast_to(frame.unit[: frame.live.size], shape)


def _correlation_prior(prior: priors.LKJ, size: int) -> priors.Distribution:
    given = prior.correlations
    return dist.LKJCholesky(size, priors.LKJ_CONCENTRATION) if given is None else given


def _strength_prior(frame: Frame, prior: priors.Hierarchical) -> tuple[priors.Distribution, Array]:
    typical = jnp.maximum(frame.support.size, 1) / frame.cells
    given = prior.strength
    return dist.LogNormal(jnp.log(typical), 1.5) if given is None else given, typical


def _mean_prior(
    frame: Frame, prior: priors.AnyPrior, lower: Blocks
) -> tuple[priors.Distribution, Any, Any]:
    """The distribution, and the shift and the scale from standard units to its own."""
    if isinstance(prior, priors.Prior) and prior.means is not None:
        return prior.means, frame.origin.place(frame.centre[None]), frame.unit[None]
    if isinstance(prior, priors.Prior):
        return dist.Normal(0.0, frame.reach), 0.0, 1.0
    lower = jnp.repeat(lower, len(frame.counts) // len(lower), 0)
    lower *= lax.rsqrt(frame.prior_mean_strength)[:, None, None, None]
    if lower.shape[-1] == 1:
        return dist.Normal(frame.prior_means, lower[:, :, 0, 0]), 0.0, 1.0
    return dist.MultivariateNormal(frame.prior_means, scale_tril=lower[:, 0]), 0.0, 1.0


def _about(frame: Frame, centre: Blocks, strength: Array) -> Wishart:
    """The inverse-Wishart whose mean has the Cholesky factor `centre`, worth `strength` rows."""
    values = frame.cells * strength
    return Wishart(centre * jnp.sqrt(values / (values + 2)), jnp.full_like(frame.df, values + 2))


def _sample_lkj(frame: Frame, prior: priors.LKJ, groups: int) -> Blocks:
    (count, size), (scale_prior, unit) = frame.live.shape, _scale_prior(frame, prior, groups)
    scales = (_sample("scales", scale_prior, unit.shape) / unit).reshape(groups, count, size, 1)
    if size == 1:
        return scales
    shape = groups, size, size
    return scales * _sample("correlations", _correlation_prior(prior, size), shape)[:, None]


def _score_lkj(frame: Frame, prior: priors.LKJ, lower: Blocks) -> Array:
    size, (scale_prior, unit) = lower.shape[-1], _scale_prior(frame, prior, len(lower))
    scales = jnp.sqrt((lower**2).sum(-1))
    total = _score("scales", scale_prior, scales.reshape(unit.shape) * unit)
    if size == 1:
        return total + jnp.log(scales).sum()
    correlations = lower / scales[..., None]
    total += _score("correlations", _correlation_prior(prior, size), correlations[:, 0])
    # From (σ, R) to L to W. LKJ's exponents count later columns, and dropped ones must not count.
    before, after = blocks.ranks(frame.live, lower.dtype)
    dropped_after = jnp.arange(size - 1, -1, -1, dtype=lower.dtype)[None, None] - after
    logs, log_scales = jnp.log(blocks.diagonal(lower)), jnp.log(scales)
    terms = (1 - dropped_after) * (logs - log_scales) - before * log_scales
    return total + (terms + (before + after + 1) * logs).sum()


def _sample_wishart(frame: Frame, prior: Wishart) -> Blocks:
    shape, df = frame.whitening.shape, prior.df[:, None, None, None]
    root = jnp.broadcast_to(prior.root, shape)
    if shape[-1] == 1:
        return jnp.sqrt(_sample("variances", dist.InverseGamma(df / 2, df / 2 * root**2), shape))
    scale = (root * jnp.sqrt(df))[:, 0]
    wishart = dist.InverseWishartCholesky(prior.df + shape[-1] - 1, scale_tril=scale)
    return _sample("cholesky", wishart, (shape[0], *shape[2:]))[:, None]


def _score_wishart(frame: Frame, prior: Wishart, whitening: Blocks, lower: Blocks) -> Array:
    if lower.shape[-1] == 1:
        numpyro.deterministic("raw_variances", lower**2)
    else:
        numpyro.deterministic("raw_cholesky", lower[:, 0])
    return blocks.wishart_log_density(whitening, prior.root, prior.df, frame.live)


def plain_gaussians(frame: Frame, prior: priors.AnyPrior) -> Gaussians:
    """Sample each quantity from its prior."""
    own, strength = prior.covariances if isinstance(prior, priors.Prior) else None, None
    if isinstance(own, priors.LKJ):
        lower = _sample_lkj(frame, own, len(frame.df))
    elif isinstance(own, priors.Hierarchical):
        strength = _sample("strength", _strength_prior(frame, own)[0], ())
        lower = _sample_wishart(frame, _about(frame, _sample_lkj(frame, own.centre, 1), strength))
    else:
        lower = _sample_wishart(frame, frame.prior_covariances)
    mean_prior, shift, unit = _mean_prior(frame, prior, lower)
    means = (_sample("means", mean_prior, frame.means.shape) - shift) / unit
    whitening = blocks.inverse(lower)
    change = blocks.product(whitening, blocks.inverse(frame.whitening))
    logs = jnp.log(blocks.diagonal(change))
    return Gaussians(means, whitening, logs, jnp.tril(change, -1), strength)


def _white_triangle(name: str, frame: Frame, df: Array) -> tuple[Array, Blocks, Array]:
    count, size = frame.live.shape
    noise = blocks.lower_triangle(_noise(name, (len(df), count, size * (size + 1) // 2)), size)
    logs, below, jacobian = blocks.bartlett(noise, df, frame.live)
    return logs, below, jacobian + 0.5 * (blocks.restricted(noise, frame.live, 0) ** 2).sum()


def _triangle(logs: Array, below: Blocks) -> Blocks:
    return blocks.from_diagonal(jnp.exp(logs)) + below


def _white_hierarchy(frame: Frame, prior: priors.Hierarchical) -> tuple[Array, Wishart, Array]:
    """s, the prior of each Σ_k given s and Σ₀, and the log-density of the two."""
    (strength_prior, typical), noise = _strength_prior(frame, prior), _noise("strength", ())
    strength = typical * jnp.exp(noise)
    total = _score("strength", strength_prior, strength) + noise + noise**2 / 2
    # A class tells of Σ₀ no more than its own rows do, nor than the prior lets through.
    passed, seen = frame.cells * strength + 1 + frame.live.shape[1], frame.cells * frame.rows
    df = 2 + (passed * seen / (passed + seen)).sum(keepdims=True)
    logs, below, jacobian = _white_triangle("centre", frame, df)
    centre = blocks.inverse(blocks.product(_triangle(logs, below), frame.pooled_whitening))
    total += jacobian + _score_lkj(frame, prior.centre, centre)
    return strength, _about(frame, centre, strength), total


def _white_means(frame: Frame, prior: priors.AnyPrior, lower: Blocks) -> tuple[Array, Array]:
    """μ = m + L·z/√κ, or for a class that its prior must hold, a multiple of z."""
    noise = jnp.where(frame.support.kept[None], _noise("means", frame.means.shape), 0)
    strength = frame.counts + frame.prior_mean_strength
    follows = frame.counts >= 1 if isinstance(prior, priors.Prior) else strength > 0
    strength = jnp.where(follows, strength, 1)[:, None]
    pull = frame.prior_mean_strength[:, None] / strength * (frame.prior_means - frame.means)
    steps = blocks.apply(lower, noise) * lax.rsqrt(strength)
    means = frame.means + pull + jnp.where(follows[:, None], steps, frame.reach[None] * noise)
    followers = follows.reshape(len(lower), -1).sum(1, dtype=lower.dtype)
    jacobian = frame.cells * (followers * jnp.log(blocks.diagonal(lower)).sum((1, 2))).sum()
    mean_prior, shift, unit = _mean_prior(frame, prior, lower)
    log_density = _score("means", mean_prior, shift + unit * means)
    return means, log_density + jacobian + (noise**2).sum() / 2


def whitened_gaussians(frame: Frame, prior: priors.AnyPrior) -> Gaussians:
    """Sample coordinates in which a conjugate posterior would be nearly standard normal."""
    own = prior.covariances if isinstance(prior, priors.Prior) else None
    strength, wishart = None, frame.prior_covariances
    if isinstance(own, priors.Hierarchical):
        # The reference follows s and Σ₀, which leaves no funnel as the classes draw together.
        strength, wishart, total = _white_hierarchy(frame, own)
        seen = frame.cells * frame.rows
        df = wishart.df + seen
        psi = blocks.outer(blocks.product(frame.whitening, wishart.root))
        psi = (wishart.df / df)[:, None, None, None] * psi
        psi += (seen / df)[:, None, None, None] * frame.covariance
        step = blocks.whitening(blocks.restricted(psi, frame.live, 1))
        logs, below, jacobian = _white_triangle("covariances", frame, df)
        below = jnp.tril(blocks.product(_triangle(logs, below), step), -1)
        logs += jnp.log(blocks.diagonal(step))
        total += jacobian + blocks.product_jacobian(step, frame.live).sum()
    else:
        logs, below, total = _white_triangle("covariances", frame, frame.df)
    whitening = blocks.product(_triangle(logs, below), frame.whitening)
    lower = blocks.inverse(whitening)
    if isinstance(own, priors.LKJ):
        total += _score_lkj(frame, own, lower)
    else:
        total += _score_wishart(frame, wishart, whitening, lower)
    means, of_means = _white_means(frame, prior, lower)
    numpyro.factor("gaussian_prior", total + of_means)
    return Gaussians(means, whitening, logs, below, strength)


def log_likelihood(frame: Frame, drawn: Gaussians) -> Array:
    """The log-likelihood, less its value at the reference.

    Its terms are of the size of √n, not n, which keeps it smooth in float32 at any row count.
    """
    change = blocks.from_diagonal(jnp.expm1(drawn.logs)) + drawn.below
    moved = blocks.product(change, frame.covariance)
    terms = drawn.logs.sum((1, 2)) - (change * (frame.covariance + moved / 2)).sum((1, 2, 3))
    gaps = blocks.apply(drawn.whitening, frame.means - drawn.means)
    return frame.cells * (frame.rows * terms).sum() - (frame.counts[:, None] * gaps**2).sum() / 2


def shares(
    name: str, prior: priors.Distribution, counts: Array, whiten: bool
) -> tuple[Array, Array]:
    """Probabilities in the shape of `counts`, `(..., K)`, and the log-likelihood of those counts.

    That is measured from its value at (counts + 1)/(n + K), as the Gaussians' is.
    """
    size = counts.shape[-1]
    if size == 1:
        return jnp.ones_like(counts), jnp.zeros(())
    centre = (counts + 1) / (counts + 1).sum(-1, keepdims=True)
    if whiten:
        # A reflection gives the K − 1 directions that keep the sum as it is, to first order.
        noise = _noise(name, (*counts.shape[:-1], size - 1))
        padded = jnp.concatenate([jnp.zeros_like(noise[..., :1]), noise], -1)
        normal = jnp.sqrt(centre) + jnp.asarray(
            np.eye(1, size).reshape(*[1] * (counts.ndim - 1), size), counts.dtype
        )
        along = matmul(padded[..., None, :], normal[..., None])[..., 0] / normal[..., :1]
        logs = (padded - along * normal) * lax.rsqrt(counts + 1)
        value = jax.nn.softmax(jnp.log(centre) + logs)
        density = _score(name, prior, value) + jnp.log(value).sum() + (noise**2).sum() / 2
        numpyro.factor(f"{name}_prior", density)
    else:
        value = _sample(name, prior, counts.shape)
        logs = jnp.log(value / centre)
    logs -= jnp.log1p((centre * jnp.expm1(logs)).sum(-1, keepdims=True))
    return value, (counts * logs).sum()
