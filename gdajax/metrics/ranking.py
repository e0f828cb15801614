"""The area under the ROC curve."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from gdajax._base.arrays import Data
from gdajax._base.programs import is_traced
from gdajax._kernels.arithmetic import divide
from gdajax.metrics.scored import Scored, maximised, measure

# Above this, a log-probability has fewer digits than the other classes' have of what it lacks.
SATURATED = -1e-3


@maximised
def auc(log_p: Data, y: Data, *, weights: Data | None = None) -> Float[Array, ""]:
    """The chance that a row of class 1 has higher odds of it than a row of class 0; ties count ½.

    Higher is better, and chance is ½. With more classes it is the plain mean, over those that have
    rows, of each one's area against all the rest. Rows are ranked by their log-odds, so those whose
    probability rounds to 1 keep their order. Rows of one class alone are an error.

    Example:
        >>> log_p = np.log([[0.9, 0.1], [0.6, 0.4], [0.7, 0.3], [0.2, 0.8]])
        >>> print(auc(log_p, [0, 0, 1, 1]))
        0.75
    """
    area, alone = measure(_auc, log_p, y, weights)
    if not is_traced(alone) and np.asarray(alone):
        raise ValueError("auc needs rows of at least two classes, and y has only one that counts.")
    return area


def _auc(scored: Scored) -> tuple[Array, Array]:
    """The mean area, and whether there is none."""
    log_p = lax.stop_gradient(scored.log_p)
    if log_p.shape[1] == 2:
        classes, ranks = jnp.ones(1, np.int32), (log_p[:, 1] - log_p[:, 0])[None]
    else:
        classes, ranks = jnp.arange(log_p.shape[1], dtype=np.int32), _in_order_of_odds(log_p).T
    areas, defined = lax.map(
        lambda one: _area(one[0], scored.labels == one[1], scored.weights), (ranks, classes)
    )
    return areas.sum() / defined.sum(dtype=areas.dtype), ~defined.any()


def _in_order_of_odds(log_p: Float[Array, "n k"]) -> Float[Array, "n k"]:
    """An increasing function of p: log p itself, so that ties stay, and near 1, −log(1 − p)."""
    saturated = log_p > SATURATED
    others = jax.nn.logsumexp(jnp.where(saturated, -jnp.inf, log_p), 1, keepdims=True)
    return jnp.where(saturated, -others, log_p)


def _area(
    ranks: Float[Array, " n"], positive: Bool[Array, " n"], weights: Float[Array, " n"]
) -> tuple[Array, Array]:
    """Mann and Whitney's share of the pairs that are in order, and whether there are any."""
    ranks, signed = lax.sort((ranks, jnp.where(positive, weights, -weights)), num_keys=1)
    positives, negatives = jnp.maximum(signed, 0), jnp.maximum(-signed, 0)
    places, changes = jnp.arange(len(ranks), dtype=np.int32), ranks[1:] != ranks[:-1]
    # Where each row's run of ties starts and stops.
    starts = lax.cummax(jnp.where(jnp.pad(changes, (1, 0)), places, 0))
    stops = lax.cummin(jnp.where(jnp.pad(changes, (0, 1)), places + 1, len(ranks)), reverse=True)
    # Wins and losses are summed apart, so that a perfect ranking gives exactly 1.
    below = jnp.pad(jnp.cumsum(negatives), (1, 0))
    above = jnp.pad(lax.cumsum(negatives, reverse=True), (0, 1))
    shares = divide(positives, positives.sum())
    wins, losses = ((shares * (side[starts] + side[stops])).sum() for side in (below, above))
    return divide(wins, wins + losses), wins + losses > 0
