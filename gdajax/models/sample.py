"""What a fitted model remembers of its sample, so that a test can allow for its errors."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float


class Sample(NamedTuple):
    """The columns of `Params.sample`. All are 0 for parameters that are taken as known.

    A covariance is `bias`·((1 − `target`)·S + `target`·T), for an unbiased estimate S and a
    diagonal matrix T with the same standardised trace.
    """

    rows: Float[Array, "*batch k"]
    """The effective number of rows behind each mean."""
    freedom: Float[Array, "*batch k"]
    """The degrees of freedom that S has from the class's rows, or from all rows if it is shared."""
    pooling: Float[Array, "*batch k"]
    """The weight in S of another class's row, where that of the class's own is 1."""
    bias: Float[Array, "*batch k"]
    target: Float[Array, "*batch k"]
    evenness: Float[Array, "*batch k"]
    """The share of the columns that count in effect, if some variances were raised the more."""

    @classmethod
    def unpack(cls, packed: Float[Array, "*batch k 6"]) -> "Sample":
        return cls(*jnp.unstack(lax.stop_gradient(packed), axis=-1))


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
    columns = np.stack(np.broadcast_arrays(counts, freedom, 0, 1, target, 1), -1)
    return np.where(usable[..., None], columns, 0).astype(counts.dtype)
