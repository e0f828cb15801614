"""The checks, padding and compilation that all metrics share."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Shaped

from gdajax._base.arrays import AnyArray, Data, aligned, as_array, borrow, detached, float_type
from gdajax._base.checks import rescaled
from gdajax._base.chunks import hand_over
from gdajax._base.faults import Faults
from gdajax._base.frames import column_names, numbering
from gdajax._base.padding import lengthened, may_pad, padded_weights, standard_size
from gdajax._base.programs import jit_with
from gdajax._base.rows import NO_ROWS, Rows, class_numbers
from gdajax._kernels.arithmetic import divide

# A log-probability above this is no rounding error, but a probability or a raw score.
LARGEST_LOG_PROBABILITY = 1e-3

_BAD_ROW = "Row {at} has a label that is no class of log_p, or a negative or infinite weight."
NOT_LOGS = (
    "log_p must hold log-probabilities, as log_posterior gives them, but row {at} has "
    "{largest:.3g}."
)
_UNSCORED = "Row {at} of log_p holds no probabilities. Give it weight 0 to leave it out."


class Scored(NamedTuple):
    """Checked input. Deleted rows hold zeros, so that they leave values and gradients finite."""

    log_p: Float[Array, "n k"]
    labels: Array
    shares: Float[Array, " n"]
    """The weights, normalised."""
    weights: Float[Array, " n"]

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


def measure[T](
    metric: Callable[..., T],
    log_p: Data,
    y: Data,
    weights: Data | None,
    *options: Any,
    extra: tuple[Any, ...] = (),
    allow_nan: bool = True,
    rescale: bool = True,
) -> T:
    """`metric(Scored, *extra, *options)`, jitted, with the checks that all metrics share.

    `extra` is traced and `options` are static. Bad values turn floats to NaN and the rest to 0.
    Without `allow_nan`, a row that could not be scored is an error. A metric to which more than
    the ratios of the weights matters must turn off `rescale`.
    """
    scores, labels = check_scores(log_p), as_array(y, "y")
    if labels.shape != scores.shape[:1]:
        raise ValueError(f"y must be labels of shape {scores.shape[:1]}, not {labels.shape}.")
    given = None if weights is None else borrow(weights, "weights")
    given = rescaled(given) if rescale and given is not None else given
    rows = Rows.of(np.zeros((len(scores), 1), bool), labels, given, scores.shape[1])
    given = rows.weights if rescale or given is None else detached(given)
    if isinstance(labels, np.ndarray):
        labels = class_numbers(labels, rows.num_classes)  # JAX's own cast would wrap large labels.
    if may_pad(scores, labels, given):
        size = standard_size(*scores.shape)
        padded = padded_weights(given, len(scores), size)
        arrays = lengthened(scores, size), lengthened(labels, size), padded
    else:
        arrays = hand_over(scores), labels, given
    result: T
    result, faults = _measure(*arrays, extra, metric, options, allow_nan)
    faults.report(rows.check_not_empty, largest=lambda row: np.nanmax(np.asarray(scores[row])))
    return result


@jit_with(4, 5, 6)
def _measure[T](
    log_p: Array,
    y: Array,
    weights: Array | None,
    extra: Any,
    metric: Callable[..., T],
    options: Any,
    allow_nan: bool,
) -> tuple[T, Faults]:
    """The result, and the faults that an eager call is to report."""
    log_p = log_p.astype(float_type(log_p))
    weights = jnp.ones_like(log_p[:, 0]) if weights is None else weights.astype(log_p.dtype)
    live, labels = weights != 0, class_numbers(y, log_p.shape[1])
    log_p = jnp.where(live[:, None], log_p, 0)
    valid = (weights >= 0) & jnp.isfinite(weights) & ((labels >= 0) | ~live)
    errors = {
        _BAD_ROW: ~valid,
        NO_ROWS: ~live.any(),
        NOT_LOGS: (log_p > LARGEST_LOG_PROBABILITY).any(-1),
    }
    unscored = jnp.isnan(log_p).any(-1) | ~(log_p > -jnp.inf).any(-1)
    faults = Faults.of(errors | {_UNSCORED: unscored})
    scored = Scored(log_p, jnp.maximum(labels, 0), divide(weights, weights.sum()), weights)
    result = faults.spoil(metric(scored, *extra, *options))
    return result, Faults.of(errors) if allow_nan else faults


def maximised[F: Callable[..., Any]](metric: F) -> F:
    """Mark a metric of which more is better, so that a tuner does not minimise it."""
    vars(metric)["greater_is_better"] = True
    return metric
