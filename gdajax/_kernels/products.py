"""Rows times a matrix that differs from row to row."""

import jax.numpy as jnp
from jax import Array

from gdajax._kernels.arithmetic import einsum, matmul, take
from gdajax._kernels.loops import map_each_row

# Up to this many groups, a product with every matrix beats fetching one for each row.
FEW_GROUPS = 16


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
