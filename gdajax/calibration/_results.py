"""What the corrections share: their input, and the report of a search."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Int

from gdajax._base.arrays import AnyArray, Data
from gdajax._base.faults import warn
from gdajax._base.programs import is_traced
from gdajax.metrics import borrow_scores


class CalibrationWarning(UserWarning):
    """The rows do not determine the correction, or the search for it was cut short."""


class CalibrationInfo(NamedTuple):
    """How a search ended."""

    converged: Bool[Array, ""]
    num_steps: Int[Array, ""]


def warn_unless_converged(info: CalibrationInfo, value: Array, message: str) -> None:
    if not is_traced(info, value) and not info.converged and not jnp.isnan(value).any():
        warn(message, CalibrationWarning)


def check_rank(log_p: Data) -> AnyArray:
    scores = borrow_scores(log_p)
    if scores.ndim == 0 or scores.shape[-1] == 0:
        raise ValueError(f"log_p must have shape (..., K), not {scores.shape}.")
    return scores
