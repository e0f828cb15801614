"""R-hat and effective sample sizes in pure JAX, so that they run under `jit` and `vmap`.

They follow Vehtari, Gelman, Simpson, Carpenter and Bürkner (2021): split chains, normalised ranks.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import ndtri
from jaxtyping import Bool, Float, Int

from gdajax._base.faults import warn
from gdajax._base.programs import is_traced, jit
from gdajax._base.pytree import pytree
from gdajax.em import ConvergenceWarning

MOST_R_HAT = 1.01
LEAST_ESS_PER_CHAIN = 100
MOST_SATURATED = 0.01


@pytree
class Info:
    """How a run of NUTS went. The read-outs also work with leading batch axes."""

    r_hat: dict[str, Array]
    """For each checked quantity; NaN for an entry that is fixed."""
    ess: dict[str, Array]
    """The bulk effective sample sizes of the same quantities."""
    max_r_hat: Float[Array, "*batch"]
    min_ess: Float[Array, "*batch"]
    diverging: Bool[Array, "*batch chain draw"]
    saturated: Bool[Array, "*batch chain draw"]
    """Whether the trajectory reached `max_tree_depth`."""
    num_steps: Int[Array, "*batch chain draw"]
    """The gradients that each draw took."""
    accept_prob: Float[Array, "*batch chain draw"]
    energy: Float[Array, "*batch chain draw"]
    step_size: Float[Array, "*batch chain"]
    strength: Float[Array, "*batch chain draw"] | None
    """The draws of s, under a `Hierarchical` prior."""

    @property
    def num_divergent(self) -> Int[Array, "*batch"]:
        return self.diverging.sum((-2, -1))

    @property
    def num_saturated(self) -> Int[Array, "*batch"]:
        return self.saturated.sum((-2, -1))

    @property
    def converged(self) -> Bool[Array, "*batch"]:
        """R-hat ≤ 1.01, ESS ≥ 100 a chain, no divergence, and at most 1% of trees saturated."""
        return jnp.stack(self._passes()).all(0)

    def _passes(self) -> list[Array]:
        chains, draws = self.diverging.shape[-2:]
        return [
            self.max_r_hat <= MOST_R_HAT,
            self.min_ess >= LEAST_ESS_PER_CHAIN * chains,
            self.num_divergent == 0,
            self.num_saturated <= MOST_SATURATED * chains * draws,
        ]

    def __repr__(self) -> str:
        if getattr(self.diverging, "ndim", 0) != 2 or is_traced(self):
            return f"Info(draws={getattr(self.diverging, 'shape', None)})"
        info = jax.device_get(self)
        return (
            f"Info(max_r_hat={info.max_r_hat:.3f}, min_ess={info.min_ess:.0f}, "
            f"num_divergent={info.num_divergent}, num_saturated={info.num_saturated})"
        )


def warn_if_poor(info: Info) -> None:
    """Say which checks failed, and what to try."""
    info = jax.device_get(info)

    def worst(values: dict[str, Array], sign: int) -> str:
        return max(values, key=lambda name: np.nan_to_num(sign * values[name], nan=-np.inf).max())

    complaints = [
        f"R-hat is {info.max_r_hat:.3f} for {worst(info.r_hat, 1)}: raise num_warmup and num_draws",
        f"the effective sample is {info.min_ess:.0f} for {worst(info.ess, -1)}: raise num_draws",
        f"{info.num_divergent} draws diverged: raise target_accept_prob, or use a firmer prior",
        f"{info.num_saturated} trees reached max_tree_depth: raise it",
    ]
    failed = [text for text, passed in zip(complaints, info._passes(), strict=True) if not passed]
    if failed:
        message = f"The chains may not have converged. {'; '.join(failed)}."
        warn(message, ConvergenceWarning)


def _normal_scores(values: Float[Array, "q s"]) -> tuple[Array, Array]:
    """Normal quantiles of the ranks, where ties share their mean rank, and the medians."""
    count = values.shape[1]
    places = jnp.broadcast_to(jnp.arange(count), values.shape)
    ordered, order = lax.sort_key_val(values, places, is_stable=False)
    steps = ordered[:, 1:] != ordered[:, :-1]
    first = lax.cummax(jnp.where(jnp.pad(steps, ((0, 0), (1, 0))), places, 0), 1)
    last = lax.cummin(jnp.where(jnp.pad(steps, ((0, 0), (0, 1))), places, count - 1), 1, True)
    scores = ndtri(((first + last).astype(values.dtype) / 2 + 5 / 8) / (count + 1 / 4))
    scores = jnp.zeros_like(values).at[jnp.arange(len(values))[:, None], order].set(scores)
    return scores, (ordered[:, (count - 1) // 2] + ordered[:, count // 2]) / 2


def _variances(chains: Float[Array, "q c n"]) -> tuple[Array, Array]:
    """The variance within chains, and the estimate of the posterior's."""
    within, length = chains.var(-1, ddof=1).mean(-1), chains.shape[-1]
    return within, within * (length - 1) / length + chains.mean(-1).var(-1, ddof=1)


def _r_hat(chains: Float[Array, "q c n"]) -> Array:
    within, total = _variances(chains)
    return jnp.sqrt(total / within)


def _ess(chains: Float[Array, "q c n"]) -> Array:
    """By Geyer's initial monotone sequence."""
    (_, count, length), (within, total) = chains.shape, _variances(chains)
    spectrum = jnp.fft.rfft(chains - chains.mean(-1, keepdims=True), 2 * length)
    covariances = jnp.fft.irfft((jnp.abs(spectrum) ** 2).mean(1))[:, :length] / length
    rho = (1 - (within[:, None] - covariances) / total[:, None]).at[:, 0].set(1)
    pairs = rho[:, : length - 1 : 2] + rho[:, 1::2]
    time = 2 * lax.cummin(jnp.maximum(pairs, 0), 1).sum(1) - 1
    # The even lag of the first pair that is left out still counts, if it is positive.
    ended = pairs <= 0
    left_out = rho[jnp.arange(len(rho)), 2 * ended.argmax(1)]
    time += jnp.where(ended.any(1), jnp.maximum(left_out, 0), 0)
    return count * length / jnp.maximum(time, 1 / float(np.log10(count * length)))


@jit
def convergence(draws: Float[Array, "chain draw q"]) -> tuple[Array, Array]:
    """R-hat and the bulk effective sample size `(q,)`; NaN for a quantity that never changes."""
    half = draws.shape[1] // 2
    split = jnp.moveaxis(jnp.concatenate([draws[:, :half], draws[:, -half:]]), -1, 0)
    flat = split.reshape(len(split), -1)
    bulk, medians = _normal_scores(flat)
    tails = _normal_scores(jnp.abs(flat - medians[:, None]))[0].reshape(split.shape)
    bulk = bulk.reshape(split.shape)
    varies = flat.max(1) > flat.min(1)
    r_hat = jnp.maximum(_r_hat(bulk), _r_hat(tails))
    return jnp.where(varies, r_hat, jnp.nan), jnp.where(varies, _ess(bulk), jnp.nan)
