"""R-hat and effective sample sizes in pure JAX, so that they run under `jit` and `vmap`.

They follow Vehtari, Gelman, Simpson, Carpenter and Bürkner (2021): split chains, normalised ranks.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Bool, Float

from gdajax._base.faults import warn
from gdajax._base.programs import is_traced, jit
from gdajax._base.pytree import pytree, static
from gdajax._kernels.arithmetic import nan_if
from gdajax._kernels.variates import as_normals
from gdajax.bayes.chains import Drawable, Schedule
from gdajax.fitting.diagnosis import ConvergenceWarning

MOST_R_HAT = 1.01
LEAST_ESS_PER_CHAIN = 100


@pytree
class Info:
    """How a sampler's run went. The read-outs also work with leading batch axes."""

    r_hat: dict[str, Array]
    """For each checked quantity; NaN for an entry that is fixed."""
    ess: dict[str, Array]
    """The bulk effective sample sizes of the same quantities."""
    max_r_hat: Float[Array, "*batch"]
    min_ess: Float[Array, "*batch"]
    prior: Drawable | None
    """The prior with its defaults filled in, for `bayes.replicate`; None if it is improper."""
    schedule: Schedule = static()

    @property
    def converged(self) -> Bool[Array, "*batch"]:
        """R-hat ≤ 1.01, ESS ≥ 100 a chain, and any checks of the sampler's own."""
        return jnp.stack(self._passes()).all(0)

    def _passes(self) -> list[Array]:
        least = LEAST_ESS_PER_CHAIN * self.schedule.num_chains
        return [self.max_r_hat <= MOST_R_HAT, self.min_ess >= least]

    def _complaints(self) -> list[str]:
        """What to say if each of `_passes` fails."""

        def worst(values: dict[str, Array], sign: int) -> str:
            return max(values, key=lambda n: np.nan_to_num(sign * values[n], nan=-np.inf).max())

        r_hat, ess = worst(self.r_hat, 1), worst(self.ess, -1)
        return [
            f"R-hat is {self.max_r_hat:.3f} for {r_hat}: raise num_warmup and num_draws",
            f"the effective sample is {self.min_ess:.0f} for {ess}: raise num_draws",
        ]

    def _figures(self) -> str:
        return f"max_r_hat={self.max_r_hat:.3f}, min_ess={self.min_ess:.0f}"

    def by_draw(self) -> tuple[dict[str, Array], dict[str, Array]]:
        """What `to_arviz` adds to its groups `posterior` and `sample_stats`."""
        return {}, {}

    def warn_if_poor(self) -> None:
        """Outside a transformation, say which checks failed, and what to try."""
        if is_traced(self):
            return
        info = jax.device_get(self)
        verdicts = zip(info._complaints(), info._passes(), strict=True)
        if failed := [text for text, passed in verdicts if not passed]:
            warn(f"The chains may not have converged. {'; '.join(failed)}.", ConvergenceWarning)

    def __repr__(self) -> str:
        if getattr(self.max_r_hat, "ndim", 1) or is_traced(self):
            return f"Info(batch={getattr(self.max_r_hat, 'shape', None)})"
        return f"Info({jax.device_get(self)._figures()})"


def diagnose(watched: dict[str, Array], bad: Array) -> tuple[Any, Any, Array, Array]:
    """The first four fields of `Info`, for quantities with leading axes (chain, draw)."""
    unflatten = ravel_pytree(jax.tree.map(lambda a: a[0, 0], watched))[1]
    r_hat, ess = convergence(jax.vmap(jax.vmap(lambda a: ravel_pytree(a)[0]))(watched))
    return unflatten(r_hat), unflatten(ess), *nan_if(bad, (jnp.nanmax(r_hat), jnp.nanmin(ess)))


def _normal_scores(values: Float[Array, "q s"]) -> tuple[Array, Array]:
    """Normal quantiles of the ranks, where ties share their mean rank, and the medians."""
    count = values.shape[1]
    places = jnp.broadcast_to(jnp.arange(count), values.shape)
    ordered, order = lax.sort_key_val(values, places, is_stable=False)
    steps = ordered[:, 1:] != ordered[:, :-1]
    first = lax.cummax(jnp.where(jnp.pad(steps, ((0, 0), (1, 0))), places, 0), 1)
    last = lax.cummin(jnp.where(jnp.pad(steps, ((0, 0), (0, 1))), places, count - 1), 1, True)
    scores = as_normals(((first + last).astype(values.dtype) / 2 + 5 / 8) / (count + 1 / 4))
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

    def ranked(values: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
        scores, medians = _normal_scores(values)
        scores = scores.reshape(split.shape)
        return jnp.abs(values - medians[:, None]), (scores, _r_hat(scores))

    # The bulk and then the tails, in a loop so that the work is compiled once.
    scores, r_hats = lax.scan(ranked, flat, length=2)[1]
    varies = flat.max(1) > flat.min(1)
    return jnp.where(varies, r_hats.max(0), jnp.nan), jnp.where(varies, _ess(scores[0]), jnp.nan)
