"""The sample sites of a set of Gaussians, in plain and in whitened coordinates.

Both name the same quantities: what is a sample site in plain coordinates is a deterministic one in
whitened coordinates, whose prior density joins a factor together with the Jacobian. No constant is
left out, since it would not be constant if the frame moved with latent rows.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array, lax
from jax.scipy.special import gammaln
from jaxtyping import Float
from numpyro import handlers

from gdajax._kernels.arithmetic import nan_if
from gdajax.mcmc import _blocks as blocks
from gdajax.mcmc import priors
from gdajax.mcmc._blocks import Blocks
from gdajax.mcmc._frame import Frame, Wishart, without_dropped_columns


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


def _score(name: str, distribution: priors.Distribution, value: Array, kept: Any = True) -> Array:
    """The log-density, over the `kept` entries if they are independent."""
    numpyro.deterministic(f"raw_{name}", value)
    spread = priors.spread_over(distribution, value.shape, name)
    if distribution.event_dim:
        log_density: Array = spread.log_prob(value)
        return log_density
    return jnp.where(kept, distribution.expand(value.shape).log_prob(value), 0).sum()


class _Whitened(dist.Independent):  # type: ignore[misc]
    """A whitened coordinate. It is N(0, 1) only for a start; a factor takes that density out.

    A single draw, as a forward run of the model makes, is therefore the prior's own.
    """

    pytree_aux_fields = ("from_prior",)

    def __init__(self, shape: tuple[int, ...], from_prior: Callable[[], Array]) -> None:
        self.from_prior = from_prior
        super().__init__(dist.Normal().expand(shape), len(shape))

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Any:
        if sample_shape:
            return super().sample(key, sample_shape)
        with handlers.block(), handlers.seed(rng_seed=key):
            return self.from_prior()


def _noise(
    name: str, shape: tuple[int, ...], from_prior: Callable[[], Array], used: Any = True
) -> tuple[Array, Array]:
    """A whitened coordinate, 0 where it is not `used`, and what takes its own density out."""
    value = jnp.where(used, numpyro.sample(f"white_{name}", _Whitened(shape, from_prior)), 0)
    return value, jnp.where(used, value**2 + math.log(math.tau), 0).sum() / 2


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


def _lkj_volume(eta: Array, before: Array, after: Array) -> Array:
    """Each column's term in the logarithm of LKJ's normalising constant."""
    halves = gammaln(eta + after / 2) - gammaln(eta + (before + after) / 2)
    return before * math.log(math.pi) / 2 + halves


def _score_lkj(frame: Frame, prior: priors.LKJ, lower: Blocks) -> Array:
    size, (scale_prior, unit) = lower.shape[-1], _scale_prior(frame, prior, len(lower))
    scales = jnp.sqrt((lower**2).sum(-1))
    kept = jnp.broadcast_to(frame.live[None], scales.shape).reshape(unit.shape)
    total = _score("scales", scale_prior, scales.reshape(unit.shape) * unit, kept)
    total += jnp.where(kept, jnp.log(unit), 0).sum()
    if size == 1:
        return total + jnp.log(scales).sum()
    correlations, given = lower / scales[..., None], _correlation_prior(prior, size)
    total += _score("correlations", given, correlations[:, 0])
    # From (σ, R) to L to W. LKJ's exponents count later columns, and dropped ones must not count.
    before, after = blocks.ranks(frame.live, lower.dtype)
    later = jnp.arange(size - 1, -1, -1, dtype=lower.dtype)[None, None]
    logs, log_scales = jnp.log(blocks.diagonal(lower)), jnp.log(scales)
    terms = (1 - later + after) * (logs - log_scales) - before * log_scales
    eta = jnp.reshape(getattr(given, "concentration", priors.LKJ_CONCENTRATION), (-1, 1, 1))
    terms += _lkj_volume(eta, size - 1 - later, later) - _lkj_volume(eta, before, after)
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


def _white_triangle(
    name: str, frame: Frame, df: Array, reference: Blocks, from_prior: Callable[[], Blocks]
) -> tuple[Array, Blocks, Array]:
    """B, for W = B·`reference`, and the log-Jacobian. `from_prior` draws W's inverse."""
    (count, size), live = frame.live.shape, frame.live

    def whitened() -> Array:
        triangle = blocks.inverse(blocks.product(reference, from_prior()))
        unit = without_dropped_columns(frame).unit
        return nan_if(jnp.isnan(unit).any(), blocks.bartlett_noise(triangle, df, live))

    # An entry is used if its row and its column are kept.
    pairs = blocks.packed(live[:, :, None] & live[:, None])[None]
    noise, total = _noise(name, (len(df), count, size * (size + 1) // 2), whitened, pairs)
    logs, below, jacobian = blocks.bartlett(blocks.lower_triangle(noise, size), df, live)
    return logs, below, total + jacobian + blocks.product_jacobian(reference, live).sum()


def _triangle(logs: Array, below: Blocks) -> Blocks:
    return blocks.from_diagonal(jnp.exp(logs)) + below


def _white_hierarchy(frame: Frame, prior: priors.Hierarchical) -> tuple[Array, Wishart, Array]:
    """s, the prior of each Σ_k given s and Σ₀, and the log-density of the two."""
    strength_prior, typical = _strength_prior(frame, prior)
    noise, total = _noise(
        "strength", (), lambda: jnp.log(_sample("strength", strength_prior, ()) / typical)
    )
    strength = typical * jnp.exp(noise)
    total += _score("strength", strength_prior, strength) + jnp.log(strength)
    # A class tells of Σ₀ no more than its own rows do, nor than the prior lets through.
    passed, seen = frame.cells * strength + 1 + frame.live.shape[1], frame.cells * frame.rows
    df = 2 + (passed * seen / (passed + seen)).sum(keepdims=True)
    logs, below, jacobian = _white_triangle(
        "centre", frame, df, frame.pooled_whitening, lambda: _sample_lkj(frame, prior.centre, 1)
    )
    centre = blocks.inverse(blocks.product(_triangle(logs, below), frame.pooled_whitening))
    total += jacobian + _score_lkj(frame, prior.centre, centre)
    return strength, _about(frame, centre, strength), total


def _white_means(frame: Frame, prior: priors.AnyPrior, lower: Blocks) -> tuple[Array, Array]:
    """μ = m + L·z/√κ, or for a class that its prior must hold, a multiple of z."""
    kept, strength = frame.support.kept[None], frame.counts + frame.prior_mean_strength
    follows = frame.counts >= 1 if isinstance(prior, priors.Prior) else strength > 0
    strength = jnp.where(follows, strength, 1)[:, None]
    pull = frame.prior_mean_strength[:, None] / strength * (frame.prior_means - frame.means)
    widths = jnp.where(follows[:, None], lax.rsqrt(strength), frame.reach[None])
    mean_prior, shift, unit = _mean_prior(frame, prior, lower)

    def whitened() -> Array:
        gaps = (_sample("means", mean_prior, pull.shape) - shift) / unit - frame.means - pull
        return jnp.where(follows[:, None], blocks.apply(blocks.inverse(lower), gaps), gaps) / widths

    noise, total = _noise("means", pull.shape, whitened, kept)
    steps = jnp.where(follows[:, None], blocks.apply(lower, noise), noise)
    means = frame.means + pull + widths * steps
    followers = follows.reshape(len(lower), -1).sum(1, dtype=lower.dtype)
    total += frame.cells * (followers * jnp.log(blocks.diagonal(lower)).sum((1, 2))).sum()
    total += jnp.where(kept, jnp.log(widths * unit), 0).sum()
    if mean_prior.event_dim and not isinstance(prior, priors.Prior):
        # That density has a factor for each dropped column too.
        dropped = len(frame.unit) - frame.support.size
        total += dropped * jnp.log(math.tau / frame.prior_mean_strength).sum() / 2
    return means, total + _score("means", mean_prior, shift + unit * means, kept)


def whitened_gaussians(frame: Frame, prior: priors.AnyPrior) -> Gaussians:
    """Sample coordinates in which a conjugate posterior would be nearly standard normal."""
    own = prior.covariances if isinstance(prior, priors.Prior) else None
    strength, wishart = None, frame.prior_covariances

    def from_prior() -> Blocks:
        if isinstance(own, priors.LKJ):
            return _sample_lkj(frame, own, len(frame.df))
        return _sample_wishart(frame, wishart)

    if isinstance(own, priors.Hierarchical):
        # The reference follows s and Σ₀, which leaves no funnel as the classes draw together.
        strength, wishart, total = _white_hierarchy(frame, own)
        seen = frame.cells * frame.rows
        df = wishart.df + seen
        psi = blocks.outer(blocks.product(frame.whitening, wishart.root))
        psi = (wishart.df / df)[:, None, None, None] * psi
        psi += (seen / df)[:, None, None, None] * frame.covariance
        step = blocks.whitening(blocks.restricted(psi, frame.live, 1))
        reference = blocks.product(step, frame.whitening)
        logs, below, jacobian = _white_triangle("covariances", frame, df, reference, from_prior)
        below = jnp.tril(blocks.product(_triangle(logs, below), step), -1)
        logs += jnp.log(blocks.diagonal(step))
        total += jacobian
    else:
        arguments = frame, frame.df, frame.whitening, from_prior
        logs, below, total = _white_triangle("covariances", *arguments)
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


def reference_likelihood(frame: Frame) -> Array:
    """What `log_likelihood` leaves out."""
    terms = jnp.log(blocks.diagonal(frame.whitening)) - blocks.diagonal(frame.covariance) / 2
    total = frame.cells * (frame.rows * terms.sum((1, 2))).sum()
    return total + frame.counts.sum() * frame.log_unit()


def reference_shares(counts: Array) -> Array:
    """The probabilities `(..., K)` from which `shares` measures its likelihood."""
    return (counts + 1) / (counts + 1).sum(-1, keepdims=True)


def shares(
    name: str, prior: priors.Distribution, counts: Array, whiten: bool
) -> tuple[Array, Array]:
    """Probabilities in the shape of `counts`, `(..., K)`, and the log-likelihood of those counts.

    That is measured from its value at `reference_shares`, as the Gaussians' is.
    """
    size, centre = counts.shape[-1], reference_shares(counts)
    if size == 1:
        return jnp.ones_like(counts), jnp.zeros(())
    if whiten:
        first = np.eye(1, size).reshape(*[1] * (counts.ndim - 1), size)
        normal = jnp.sqrt(centre) + jnp.asarray(first, counts.dtype)

        def reflected(vectors: Array) -> Array:
            """It gives the K − 1 directions that keep the sum as it is, to first order."""
            return vectors - (vectors * normal).sum(-1, keepdims=True) / normal[..., :1] * normal

        def whitened() -> Array:
            logs = jnp.log(_sample(name, prior, counts.shape) / centre)
            return reflected(logs * jnp.sqrt(counts + 1))[..., 1:]

        noise, density = _noise(name, (*counts.shape[:-1], size - 1), whitened)
        padded = jnp.concatenate([jnp.zeros_like(noise[..., :1]), noise], -1)
        logs = reflected(padded) * lax.rsqrt(counts + 1)
        value = jax.nn.softmax(jnp.log(centre) + logs)
        density += (jnp.log((counts + 1).sum(-1)).sum() - jnp.log1p(counts).sum()) / 2
        numpyro.factor(f"{name}_prior", density + _score(name, prior, value) + jnp.log(value).sum())
    else:
        value = _sample(name, prior, counts.shape)
        logs = jnp.log(value / centre)
    logs -= jnp.log1p((centre * jnp.expm1(logs)).sum(-1, keepdims=True))
    return value, (counts * logs).sum()
