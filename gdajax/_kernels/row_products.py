"""Products that sum over rows, without the drift of a long sum taken in order.

A discrete column adds the same few values again and again, so its rounding errors do not cancel.
In float32, 2,048 such terms can hide the exact dependence among a set of dummy columns.
"""

import jax.numpy as jnp
from jax import Array

from gdajax._kernels.arithmetic import einsum
from gdajax._kernels.platforms import Tuning

# The most rows whose terms may be added in order. An accelerator's products all add that way.
LONGEST_PRODUCT = 512
# So do a CPU's, when neither side is wider than this, or one is a single column.
UNBLOCKED_WIDTH = 3


def product_over_rows(tuning: Tuning, left: Array, right: Array) -> Array:
    """Σ_i left_i·right_iᵀ for rows `(..., n, a)` and `(..., n, b)`."""
    *batch, num_rows, _ = left.shape
    narrow, wide = sorted([left.shape[-1], right.shape[-1]])
    thin = narrow == 1 or wide <= UNBLOCKED_WIDTH
    if thin and LONGEST_PRODUCT // 2 < num_rows <= LONGEST_PRODUCT:
        return (left.mT[..., :, None, :] * right.mT[..., None, :, :]).sum(-1)
    if num_rows <= LONGEST_PRODUCT or not (thin or tuning.accelerated):
        return einsum("...ni,...nj->...ij", left, right)
    padding = [(0, 0)] * len(batch) + [(0, -num_rows % LONGEST_PRODUCT), (0, 0)]
    left, right = (
        jnp.pad(side, padding).reshape(*batch, -1, LONGEST_PRODUCT, side.shape[-1])
        for side in (left, right)
    )
    return product_over_rows(tuning, left, right).sum(-3)
