"""Products over many rows: summed without drift, or each with the matrix of its group."""

import jax.numpy as jnp
from jax import Array

from gdajax._kernels.arithmetic import einsum, matmul, take
from gdajax._kernels.loops import map_each_row
from gdajax._kernels.platforms import Tuning

# Up to this many groups, a product with every matrix beats fetching one for each row.
FEW_GROUPS = 16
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


def multiply_by_group(rows: Array, matrices: Array, groups: Array) -> Array:
    """`rows[i] @ matrices[groups[i]]` for rows `(n, a)` and matrices `(G or 1, a, b)`."""
    num_groups, _, width = matrices.shape
    if num_groups == 1:
        return matmul(rows, matrices[0])
    if num_groups > FEW_GROUPS:
        return map_each_row(
            lambda row: matmul(row[0], take(matrices, row[1])), (rows, groups), matrices[0].size
        )

    def one_row(row: tuple[Array, Array]) -> Array:
        own = jnp.arange(num_groups) == row[1]
        return jnp.where(own[:, None], einsum("a,gab->gb", row[0], matrices), 0).sum(0)

    return map_each_row(one_row, (rows, groups), num_groups * width)
