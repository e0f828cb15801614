"""What a fitted model remembers of its sample, so that a test can allow for its errors."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from gdajax._kernels.arithmetic import divide
from gdajax.moments import Moments, standardised_trace


class Sample(NamedTuple):
    """The columns of `Params.sample`. All are 0 for parameters that are taken as known.

    A covariance is `bias`·((1 − `target`)·S + `target`·T), for an unbiased estimate S and a
    diagonal matrix T of the same size.
    """

    rows: Float[Array, "*batch k"]
    """The effective number of rows behind each mean."""
    freedom: Float[Array, "*batch k"]
    """The degrees of freedom of S."""
    bias: Float[Array, "*batch k"]
    target: Float[Array, "*batch k"]

    @classmethod
    def unpack(cls, packed: Float[Array, "*batch k 4"]) -> "Sample":
        return cls(*jnp.unstack(lax.stop_gradient(packed), axis=-1))


def sample_behind(
    textbook: Moments, regularized: Moments, regularizer: object, fallback: Array | None = None
) -> Float[Array, "k 4"]:
    """`Params.sample` for the estimate that `regularizer` made of the textbook one."""
    rows = textbook.rows
    # Relative weights keep the squares in range.
    unit = textbook.row_weight.max()
    weights, own = divide(textbook.row_weight, unit), jnp.maximum(rows - 1, 0)
    sums, squares = (textbook.by_group(own * weights**power) for power in (1, 2))
    bias = divide(sums * unit, textbook.by_group(textbook.divisors))
    target = jnp.zeros_like(bias)
    if regularizer is not None:
        pooling = getattr(regularizer, "pooling", None)
        before, after = (
            standardised_trace(m.covariance, textbook.scale) for m in (textbook, regularized)
        )
        growth = jnp.where(before > 0, divide(after, before), 1)
        bias, target = bias * growth, jnp.clip(regularized.shrinkage, 0, 1)
        if pooling is None:
            # A rule either replaces a share of the covariance, or adds to it.
            target = jnp.where(growth > 1.001, 1 - divide(1, growth), target)
        else:
            share = jnp.asarray(pooling, sums.dtype)
            sums += share * (sums.sum() - sums)
            squares += share**2 * (squares.sum() - squares)
    freedom = sums * divide(sums, squares)  # Satterthwaite's rule
    return lax.stop_gradient(jnp.stack(jnp.broadcast_arrays(rows, freedom, bias, target), -1))


def guessed_sample(fields: dict[str, Any]) -> Any:
    """`Params.sample` for a model that was saved without it.

    Whole counts are taken to come from a fit with the default options. Others are sums of
    fractional weights, which do not show how many rows there were.
    """
    counts = np.asarray(fields["counts"])
    usable = (counts == np.round(counts)).all(-1, keepdims=True)
    usable &= (counts > 1).any(-1, keepdims=True)
    freedom = np.maximum(counts - 1, 0)
    freedom = freedom.sum(-1, keepdims=True) if fields["shared"] else freedom
    target = np.clip(np.asarray(fields["shrinkage"]), 0, 1)
    columns = np.stack(np.broadcast_arrays(counts, freedom, 1, target), -1)
    return np.where(usable[..., None], columns, 0).astype(counts.dtype)
