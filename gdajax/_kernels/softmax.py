"""Reductions over the classes of scores `(n, K)`. A row that holds NaN gives NaN, or −1."""

import functools

import jax.numpy as jnp
from jax import Array, lax

from gdajax._kernels.control import with_derivative
from gdajax._kernels.platforms import CPU, tuned


def _by_columns(scores: Array) -> bool:
    """A CPU vectorises operations between few columns, and not a reduction over them."""
    return scores.shape[1] <= (12 if scores.dtype.itemsize == 4 else 8)


def _across_rows(scores: Array) -> tuple[Array, Array]:
    largest = lax.stop_gradient(scores.max(1, keepdims=True))
    return largest, jnp.exp(scores - largest).sum(1, keepdims=True)


def _between_columns(scores: Array) -> tuple[Array, Array]:
    columns = [scores[:, k] for k in range(scores.shape[1])]
    largest = lax.stop_gradient(functools.reduce(jnp.maximum, columns))
    total = functools.reduce(jnp.add, [jnp.exp(column - largest) for column in columns])
    return largest[:, None], total[:, None]


def _exponentials(scores: Array) -> tuple[Array, Array]:
    """Each row's largest score m, and Σ_k exp(score_k − m); both `(n, 1)`."""
    if not _by_columns(scores):
        return _across_rows(scores)
    if scores.size <= CPU.chunk:
        return with_derivative(_between_columns, _across_rows)(scores)
    return tuned(lambda t, own: (_across_rows if t.accelerated else _between_columns)(own), scores)


def log_sum_exp(scores: Array) -> Array:
    """log Σ_k exp(scores_k)."""
    largest, total = _exponentials(scores)
    return jnp.where(jnp.isinf(largest), largest, largest + jnp.log(total))[:, 0]


def log_softmax(scores: Array) -> Array:
    """Log-probabilities in proportion to exp(scores)."""
    largest, total = _exponentials(scores)
    return (scores - largest) - jnp.log(total)


def softmax(scores: Array) -> Array:
    """Probabilities in proportion to exp(scores)."""
    largest, total = _exponentials(scores)
    return jnp.exp(scores - largest) / total


def best_index(scores: Array) -> Array:
    """The position of each row's largest score, or −1 if the row has NaN or no finite best."""
    if not _by_columns(scores):
        best = scores.argmax(-1).astype(jnp.int32)  # It points at a NaN, if there is one.
        largest = jnp.take_along_axis(scores, best[:, None], -1)[:, 0]
    else:
        best, largest = jnp.zeros(len(scores), jnp.int32), scores[:, 0]
        for k in range(1, scores.shape[1]):
            best = jnp.where(scores[:, k] > largest, k, best)
            largest = jnp.maximum(largest, scores[:, k])
    return jnp.where(jnp.isfinite(largest), best, -1)
