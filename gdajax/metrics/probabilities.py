"""Metrics of the probabilities themselves: proper scores, and calibration."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from gdajax._base.arrays import Data
from gdajax._base.checks import check_count
from gdajax._kernels.arithmetic import divide
from gdajax.metrics.scored import Scored, measure


class Reliability(NamedTuple):
    """Rows binned by the probability of their most probable class. An empty bin holds zeros."""

    edges: Float[Array, " bins+1"]
    """Bin b holds the probabilities in (edges[b], edges[b + 1]]."""
    confidence: Float[Array, " bins"]
    """The mean probability of the most probable class."""
    accuracy: Float[Array, " bins"]
    """The share of rows for which that class is the true one."""
    share: Float[Array, " bins"]
    """The bin's share of all rows."""


def log_loss(log_p: Data, y: Data, *, weights: Data | None = None) -> Float[Array, ""]:
    """The mean of −log p(y | x), in nats. It is never clipped, so a true class of 0 gives inf.

    Example:
        >>> import numpy as np
        >>> print(f"{log_loss(np.log([[0.5, 0.5], [0.2, 0.8]]), [0, 1]):.4f}")
        0.4581
    """
    return measure(_log_loss, log_p, y, weights)


def _log_loss(scored: Scored) -> Array:
    return -scored.mean(scored.of_truth(scored.log_p))


def brier_score(log_p: Data, y: Data, *, weights: Data | None = None) -> Float[Array, ""]:
    """The mean of Σ_k (p(k | x) − [y = k])², between 0 and 2.

    For two classes it is twice the score of the positive class alone, which some tools report.

    Example:
        >>> import numpy as np
        >>> print(f"{brier_score(np.log([[0.5, 0.5], [0.2, 0.8]]), [0, 1]):.2f}")
        0.29
    """
    return measure(_brier_score, log_p, y, weights)


def _brier_score(scored: Scored) -> Array:
    truth = jax.nn.one_hot(scored.labels, scored.log_p.shape[1], dtype=scored.log_p.dtype)
    return scored.mean(((jnp.exp(scored.log_p) - truth) ** 2).sum(-1))


def reliability(
    log_p: Data, y: Data, *, weights: Data | None = None, num_bins: int = 15
) -> Reliability:
    """Confidence against accuracy, in bins of equal width: the data of a reliability diagram.

    Example:
        >>> import numpy as np
        >>> bins = reliability(np.log([[0.9, 0.1], [0.9, 0.1]]), [0, 1], num_bins=2)
        >>> print(bins.confidence.round(2), bins.accuracy, bins.share)
        [0.  0.9] [0.  0.5] [0. 1.]
    """
    return measure(_reliability, log_p, y, weights, check_count(num_bins, "num_bins"))


def _reliability(scored: Scored, num_bins: int) -> Reliability:
    confidence, right = jnp.exp(scored.log_p.max(-1)), scored.log_p.argmax(-1) == scored.labels
    bins = jnp.clip(jnp.ceil(confidence * num_bins) - 1, 0, num_bins - 1)
    steps = jnp.arange(num_bins + 1, dtype=confidence.dtype)
    # A masked sum, since a scatter adds one row at a time and stalls in float32.
    members = jnp.where(bins[None] == steps[:-1, None], scored.shares[None], 0)
    share = members.sum(-1)
    confidence, accuracy = (divide((members * v[None]).sum(-1), share) for v in (confidence, right))
    return Reliability(steps / num_bins, confidence, accuracy, share)


def calibration_error(
    log_p: Data, y: Data, *, weights: Data | None = None, num_bins: int = 15
) -> Float[Array, ""]:
    """The expected calibration error: Σ_b share_b·|accuracy_b − confidence_b| over `reliability`.

    Sampling noise keeps it above 0, at up to about 0.4·√(num_bins/n), for a perfect model too.

    Example:
        >>> import numpy as np
        >>> print(f"{calibration_error(np.log([[0.9, 0.1], [0.9, 0.1]]), [0, 1]):.2f}")
        0.40
    """
    return measure(_calibration_error, log_p, y, weights, check_count(num_bins, "num_bins"))


def _calibration_error(scored: Scored, num_bins: int) -> Array:
    bins = _reliability(scored, num_bins)
    return (bins.share * jnp.abs(bins.accuracy - bins.confidence)).sum()
