"""Metrics of each row's most probable class."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from gdajax._base.arrays import Data
from gdajax._kernels.arithmetic import computed_once, divide
from gdajax.metrics.scored import Scored, maximised, measure


def error_rate(log_p: Data, y: Data, *, weights: Data | None = None) -> Float[Array, ""]:
    """The share of rows whose most probable class is not the true one. Ties go to the first.

    Example:
        >>> print(error_rate(np.log([[0.6, 0.4], [0.2, 0.8]]), [0, 0]))
        0.5
    """
    return measure(_error_rate, log_p, y, weights)


def _error_rate(scored: Scored) -> Array:
    return scored.mean(scored.log_p.argmax(-1) != scored.labels)


@maximised
def balanced_accuracy(log_p: Data, y: Data, *, weights: Data | None = None) -> Float[Array, ""]:
    """The mean, over the classes that have rows, of the share of their rows that is labelled right.

    Higher is better. Chance is 1/K for K such classes, whatever their sizes.

    Example:
        >>> print(balanced_accuracy(np.log([[0.6, 0.4]] * 4), [0, 0, 0, 1]))
        0.5
    """
    return measure(_balanced_accuracy, log_p, y, weights)


def _balanced_accuracy(scored: Scored) -> Array:
    right = scored.log_p.argmax(-1) == scored.labels
    cells = 2 * scored.labels + right.astype(np.int32)
    counts = _totals(cells, scored.weights, 2 * scored.log_p.shape[1]).reshape(-1, 2)
    sizes = counts.sum(1)
    return divide(counts[:, 1], sizes).sum() / (sizes > 0).sum(dtype=sizes.dtype)


def confusion_matrix(log_p: Data, y: Data, *, weights: Data | None = None) -> Float[Array, "k k"]:
    """Entry (i, j) is the total weight of the rows of class i whose most probable class is j.

    Whole counts are exact wherever the float type can hold them: up to 2²⁴ in a float32 entry.

    Example:
        >>> confusion_matrix(np.log([[0.6, 0.4], [0.2, 0.8]]), [0, 0], weights=[3, 1]).tolist()
        [[3.0, 1.0], [0.0, 0.0]]
    """
    return measure(_confusion_matrix, log_p, y, weights, rescale=False)


def _confusion_matrix(scored: Scored) -> Array:
    count = scored.log_p.shape[1]
    cells = count * scored.labels + scored.log_p.argmax(-1).astype(np.int32)
    return _totals(cells, scored.weights, count**2).reshape(count, count)


def _totals(cells: Array, weights: Float[Array, " n"], num_cells: int) -> Array:
    """The weight in each cell. A running sum of floats would drift, and stall at 2²⁴ rows.

    So whole multiples of 2⁻³⁰ of the total are added as integers, and then the same of the rest.
    """

    def add_up(values: Array) -> Array:
        return jnp.zeros(num_cells, values.dtype).at[cells].add(values)

    totals, rest = [], weights
    for _ in range(2):
        _, exponent = jnp.frexp(lax.stop_gradient(rest.sum()))
        unit = jnp.ldexp(jnp.ones((), rest.dtype), exponent - 30)
        units = jnp.floor(divide(lax.stop_gradient(rest), unit))
        totals.append(add_up(units.astype(np.int32)).astype(rest.dtype) * unit)
        rest = rest - units * unit
    # XLA would start the last sum from the others, where its small terms are lost.
    last: Array = computed_once(add_up(rest))
    return totals[0] + (totals[1] + last)
