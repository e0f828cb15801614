"""What all the distances of held-out rows share: the rows, and the step to class scores.

A class is one or more components, laid out as in a `Mixture`. Arrays have the rows along their last
axis, where a CPU vectorises. A row that leaves alone changes its component's mean and the scatters,
as in `_downdates.py`. The divisors and the target of a shrinkage stay those of all the rows.
"""

from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int
from numpy.typing import NDArray

from gdajax._base.origin import Origin
from gdajax._base.programs import jit_with
from gdajax._kernels.arithmetic import divide, log, take
from gdajax.covariance import Moments
from gdajax.fitting.stats import Stats, no_rounding
from gdajax.kinds import KindLike, structure_of
from gdajax.models.student import log_kernel
from gdajax.select._downdates import Removal


class HeldOut(NamedTuple):
    """Rows to score, beside the estimate that they have left or are to leave."""

    moments: Moments
    residuals: Float[Array, "n d"]
    """From the means of their own components."""
    labels: Int[Array, " n"]
    weights: Float[Array, " n"]
    """What each has in `moments`: 0 if its fold was left out."""
    magnification: Float[Array, " n"]
    loss: Float[Array, " n"]
    log_mixing: Float[Array, "k m n"]

    @property
    def own(self) -> Bool[Array, "c n"]:
        return jnp.arange(len(self.moments.counts))[:, None] == self.labels[None]


class Distances(NamedTuple):
    """For each of some settings. Both are NaN where a covariance is singular."""

    squares: Float[Array, "settings c n"]
    log_dets: Float[Array, "settings c n"]
    """Less any term that is common to the components."""
    width: Float[Array, " settings"]


def statistics(
    x: NDArray[Any], labels: NDArray[Any], weights: NDArray[Any], count: int, *, correlated: bool
) -> Stats:
    """`summarize` for checked float64 rows near zero, on the host, which spares its compilation."""
    width = x.shape[1]
    kind: KindLike = "full" if correlated else "diagonal"
    counts = np.bincount(labels, weights, count)
    shapes = count, (count, width), (count, width, width) if correlated else (count, width)
    mean_weight, means, products = (cast(Any, np.zeros(shape)) for shape in shapes)
    order = np.argsort(np.where(weights == 0, count, labels), kind="stable")
    groups = np.split(order, np.cumsum(np.bincount(labels[weights != 0], minlength=count)))
    for k in np.flatnonzero(counts):
        own = weights[groups[k]]
        # About one of the rows, a constant column gives exact zeros.
        rows, shares = x[groups[k]] - x[groups[k][0]], own / counts[k]
        shift = shares @ rows
        rows = (rows - shift) * np.sqrt(shares)[:, None]
        means[k], mean_weight[k] = x[groups[k][0]] + shift, shares @ own
        products[k] = rows.T @ rows if correlated else (rows**2).sum(0)
    parts: Any = np.stack([counts, 0 * counts])
    covariance, origin = structure_of(kind).of(products, width), Origin(*np.zeros((2, width)))
    return Stats(origin, parts, mean_weight, means, covariance, no_rounding(means), kind, False)


@jit_with(4, 5)
def hold_out(
    stats: Stats, x: Array, labels: Array, weights: Array, num_classes: int, unbiased: bool
) -> HeldOut:
    """These rows, whose `labels` are components, and which have these weights in the statistics."""
    moments = stats.moments(unbiased=unbiased)
    removals = jax.vmap(Removal.of, (None, 0, 0))(stats, labels, weights)
    counts = jnp.maximum(removals.stats.counts.T, 0).reshape(num_classes, -1, len(x))
    log_mixing = log(divide(counts, counts.sum(1, keepdims=True)).astype(jnp.float32))
    residuals = x - take(moments.offsets, labels)
    changes = removals.magnification, removals.loss
    return HeldOut(moments, residuals, labels, weights, *changes, log_mixing)


@jit_with(2)
def class_scores(distances: Distances, log_mixing: Array, df: float) -> Array:
    """Relative log-densities `(2, settings, K, n)`: of Gaussians, and of Student-t classes."""
    weights = log_mixing.reshape(1, -1, log_mixing.shape[-1])
    used = weights > -jnp.inf
    # Less their least values, the terms need no more than float32.
    nearest = jnp.where(used, distances.squares, jnp.inf).min(1, keepdims=True)
    excess = (distances.squares - nearest).astype(jnp.float32)
    log_dets = distances.log_dets - jnp.where(used, distances.log_dets, jnp.inf).min(1)[:, None]
    # ν + m = (ν + nearest)·(1 + excess/(ν + nearest)), and the first factor is common.
    scaled = excess * (df / (df + nearest)).astype(jnp.float32)
    tails = log_kernel(scaled, jnp.float32(df), distances.width[:, None, None].astype(jnp.float32))
    terms = jnp.stack([-0.5 * excess, tails]) + (weights - 0.5 * log_dets.astype(jnp.float32))[None]
    terms = jnp.where(used[None], terms, -jnp.inf).reshape(2, -1, *log_mixing.shape)
    return terms[..., 0, :] if terms.shape[-2] == 1 else jax.nn.logsumexp(terms, -2)
