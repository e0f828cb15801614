"""How good a classifier's probabilities are.

All take log-posteriors `(n, K)`, as `log_posterior` gives them, and true labels `(n,)`. An integer
weight repeats a row, and 0 deletes it whatever it holds. A row that could not be scored makes the
result NaN. A bad label or weight raises a ValueError, or gives NaN under a transformation.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Shaped

from gdajax._base.arrays import AnyArray, Data, aligned, as_array, borrow, float_type, on_host
from gdajax._base.checks import check_count, first_index, rescaled
from gdajax._base.chunks import hand_over
from gdajax._base.faults import Faults
from gdajax._base.frames import column_names, numbering
from gdajax._base.padding import lengthened, may_pad, padded_weights, standard_size
from gdajax._base.programs import jit_with
from gdajax._base.rows import Rows, class_numbers
from gdajax._kernels.arithmetic import divide

__all__ = ["log_loss", "brier_score", "error_rate"]
__all__ += ["reliability", "Reliability", "calibration_error"]

T = TypeVar("T")

# A log-probability above this is no rounding error, but a probability or a raw score.
LARGEST_LOG_PROBABILITY = 1e-3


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


class Scored(NamedTuple):
    """Checked input. Deleted rows hold zeros, so that they leave values and gradients finite."""

    log_p: Float[Array, "n k"]
    labels: Array
    shares: Float[Array, " n"]
    """The weights, normalised."""

    def mean(self, values: Shaped[Array, " n"]) -> Array:
        return (self.shares * values).sum()

    def of_truth(self, values: Float[Array, "n k"]) -> Float[Array, " n"]:
        """Each row's entry for its true class. Gathering keeps −inf in the others out of it."""
        return jnp.take_along_axis(values, self.labels[:, None], -1)[:, 0]


def borrow_scores(log_p: Data) -> AnyArray:
    """Scores `(..., K)`, with a dataframe's columns in order if they are class numbers."""
    classes = numbering(column_names(log_p))
    return borrow(log_p, "log_p") if classes is None else aligned(log_p, "log_p", classes)


def check_scores(log_p: Data) -> AnyArray:
    """Log-posteriors `(n, K)` as a borrowed array."""
    scores = borrow_scores(log_p)
    if scores.ndim != 2 or 0 in scores.shape:
        raise ValueError(
            f"log_p must have shape (n, K) with n, K ≥ 1, not {scores.shape}. Use jax.vmap for "
            "many data sets."
        )
    return scores


def _check_log_probabilities(scores: AnyArray, weights: AnyArray | None, allow_nan: bool) -> None:
    if all(on_host(a) for a in (scores, weights) if a is not None):
        values = np.asarray(scores)
        live = True if weights is None else np.asarray(weights)[:, None] != 0
        if at := first_index((values > LARGEST_LOG_PROBABILITY) & live):
            raise ValueError(
                f"log_p must hold log-probabilities, as log_posterior gives them, but row {at[0]} "
                f"has {values[at]:.3g}."
            )
        unscored = ~np.isfinite(values.max(1, keepdims=True)) & live
        if not allow_nan and (at := first_index(unscored)):
            raise ValueError(
                f"Row {at[0]} of log_p holds no probabilities. Give it weight 0 to leave it out."
            )


def measure(
    metric: Callable[..., T],
    log_p: Data,
    y: Data,
    weights: Data | None,
    *options: Any,
    extra: tuple[Any, ...] = (),
    allow_nan: bool = True,
) -> T:
    """`metric(Scored, *extra, *options)`, jitted, with the checks that all metrics share.

    `extra` is traced and `options` are static. Bad values turn floats to NaN and the rest to 0.
    """
    scores, labels = check_scores(log_p), as_array(y, "y")
    if labels.shape != scores.shape[:1]:
        raise ValueError(f"y must be labels of shape {scores.shape[:1]}, not {labels.shape}.")
    weights = None if weights is None else rescaled(borrow(weights, "weights"))
    rows = Rows.of(np.zeros((len(scores), 1), bool), labels, weights, scores.shape[1])
    if isinstance(labels, np.ndarray):
        labels = class_numbers(labels, rows.num_classes)  # JAX's own cast would wrap large labels.
    if may_pad(scores, labels, rows.weights):
        size = standard_size(*scores.shape)
        weights = padded_weights(rows.weights, len(scores), size)
        arrays = lengthened(scores, size), lengthened(labels, size), weights
    else:
        arrays = hand_over(scores), labels, rows.weights
    result: T
    result, faults = _measure(*arrays, extra, metric, options)
    if faults.found():
        rows.check_not_empty()
        _check_log_probabilities(scores, rows.weights, allow_nan)
    return result


@jit_with(4, 5)
def _measure(
    log_p: Array,
    y: Array,
    weights: Array | None,
    extra: Any,
    metric: Callable[..., T],
    options: Any,
) -> tuple[T, Faults]:
    log_p = log_p.astype(float_type(log_p))
    weights = jnp.ones_like(log_p[:, 0]) if weights is None else weights.astype(log_p.dtype)
    live, labels = weights != 0, class_numbers(y, log_p.shape[1])
    log_p = jnp.where(live[:, None], log_p, 0)
    valid = (weights >= 0) & jnp.isfinite(weights) & ((labels >= 0) | ~live)
    valid &= (log_p <= LARGEST_LOG_PROBABILITY).all(-1) & (log_p > -jnp.inf).any(-1)
    faults = Faults.of({"A row cannot be measured.": ~(valid.all() & live.any())})
    scored = Scored(log_p, jnp.maximum(labels, 0), divide(weights, weights.sum()))
    return faults.spoil(metric(scored, *extra, *options)), faults


def log_loss(log_p: Data, y: Data, *, weights: Data | None = None) -> Float[Array, ""]:
    """The mean of −log p(y | x), in nats. It is never clipped, so a true class of 0 gives inf.

    Example:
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
        >>> print(f"{brier_score(np.log([[0.5, 0.5], [0.2, 0.8]]), [0, 1]):.2f}")
        0.29
    """
    return measure(_brier_score, log_p, y, weights)


def _brier_score(scored: Scored) -> Array:
    truth = jax.nn.one_hot(scored.labels, scored.log_p.shape[1], dtype=scored.log_p.dtype)
    return scored.mean(((jnp.exp(scored.log_p) - truth) ** 2).sum(-1))


def error_rate(log_p: Data, y: Data, *, weights: Data | None = None) -> Float[Array, ""]:
    """The share of rows whose most probable class is not the true one. Ties go to the first.

    Example:
        >>> print(error_rate(np.log([[0.6, 0.4], [0.2, 0.8]]), [0, 0]))
        0.5
    """
    return measure(_error_rate, log_p, y, weights)


def _error_rate(scored: Scored) -> Array:
    return scored.mean(scored.log_p.argmax(-1) != scored.labels)


def reliability(
    log_p: Data, y: Data, *, weights: Data | None = None, num_bins: int = 15
) -> Reliability:
    """Confidence against accuracy, in bins of equal width: the data of a reliability diagram.

    Example:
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
        >>> print(f"{calibration_error(np.log([[0.9, 0.1], [0.9, 0.1]]), [0, 1]):.2f}")
        0.40
    """
    return measure(_calibration_error, log_p, y, weights, check_count(num_bins, "num_bins"))


def _calibration_error(scored: Scored, num_bins: int) -> Array:
    bins = _reliability(scored, num_bins)
    return (bins.share * jnp.abs(bins.accuracy - bins.confidence)).sum()
