"""Covariances of all three structures as blocks `(G, b, p, p)`, and the Bartlett decomposition.

A full matrix is one block of d columns, a diagonal one is d blocks of one, and a spherical one is
a single 1×1 block that every column shares. A dropped column has a 1 on the diagonal and zeros
elsewhere. Densities are of the logarithms of W's diagonal and of the entries below it, where W is
the lower triangle with WᵀW = Σ⁻¹.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float

from gdajax._kernels.arithmetic import einsum, matmul
from gdajax._kernels.cholesky import inverse_cholesky, invert_by_products
from gdajax._kernels.gamma import log_gamma_height
from gdajax._kernels.roots import cholesky_from_root

Blocks = Float[Array, "#g b p p"]
Live = Bool[Array, "b p"]


def product(a: Float[Array, "#g b m p"], b: Float[Array, "#g b p p"]) -> Float[Array, "g b m p"]:
    return a * b if a.shape[-1] == 1 else matmul(a, b)


@jax.custom_jvp
def inverse(lower: Blocks) -> Blocks:
    """The inverses of lower triangles."""
    return invert_by_products(lower)


@inverse.defjvp
def _inverse_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    result = inverse(*primals)
    return result, -product(result, product(jnp.tril(tangents[0]), result))


def _on_diagonal(values: Array) -> Array:
    size = values.shape[-2]
    eye = np.eye(size, dtype=bool).reshape(*[1] * (values.ndim - 2), size, size)
    return jnp.where(eye, values, 0)


def diagonal(blocks: Array) -> Array:
    """`(..., p, p)` to `(..., p)`, as a sum, whose gradient needs no scatter."""
    return _on_diagonal(blocks).sum(-1)


def from_diagonal(values: Array) -> Array:
    """`(..., p)` to `(..., p, p)`."""
    return _on_diagonal(values[..., None])


def restricted(blocks: Blocks, live: Live, stand_in: float) -> Blocks:
    """The blocks with `stand_in` on the diagonal for the dropped columns, and zeros beside it."""
    both = (live[:, :, None] & live[:, None, :])[None]
    return jnp.where(both, blocks, stand_in * from_diagonal((~live).astype(blocks.dtype))[None])


def whitening(matrices: Blocks) -> Blocks:
    """W with W·M·Wᵀ = I."""
    if matrices.shape[-1] == 1:
        return lax.rsqrt(matrices)
    scales = lax.stop_gradient(lax.rsqrt(diagonal(matrices)))[..., None, :]
    return inverse_cholesky(matrices * scales * scales.mT)[0] * scales


def whitening_of_root(root: Float[Array, "g b m p"], live: Live) -> Blocks:
    """`whitening` of the live columns of rootᵀ·root, with all the digits of the root."""
    stand_ins = from_diagonal((~live).astype(root.dtype))[None]
    root = stacked(jnp.where(live[None, :, None], lax.stop_gradient(root), 0), stand_ins)
    if root.shape[-1] == 1:
        return lax.rsqrt((root**2).sum(-2, keepdims=True))
    return inverse(cholesky_from_root(root))


def moving_with(whitening: Blocks, matrices: Blocks, live: Live) -> Blocks:
    """The `whitening` of these matrices, which came without a derivative, with theirs."""
    change = restricted(matrices - lax.stop_gradient(matrices), live, 0)
    inner = product(product(whitening, change), whitening.mT)
    return whitening - product(jnp.tril(inner) - _on_diagonal(inner) / 2, whitening)


def stacked(root: Float[Array, "g b m p"], other: Float[Array, "#g b n p"]) -> Array:
    """The root of a sum, from those of its terms."""
    return jnp.concatenate([root, jnp.broadcast_to(other, (len(root), *other.shape[1:]))], -2)


def in_groups(root: Float[Array, "c b m p"], groups: int) -> Array:
    """The roots of the sums over runs of C/G matrices."""
    split = root.reshape(groups, -1, *root.shape[1:]).swapaxes(1, 2)
    return split.reshape(groups, root.shape[1], -1, root.shape[-1])


def apply(blocks: Blocks, vectors: Float[Array, "c d"]) -> Float[Array, "c d"]:
    """Each vector times its group's matrix. The groups are runs of C/G vectors."""
    size = blocks.shape[-1]
    split = vectors.reshape(len(blocks), -1, vectors.shape[1] // size, size)
    return (blocks[:, None] * split[..., None, :]).sum(-1).reshape(vectors.shape)


def ranks(live: Live, dtype: jnp.dtype) -> tuple[Array, Array]:
    """For each kept column, `(1, b, p)`, the kept columns before it in its block, and after it."""
    so_far = jnp.cumsum(live, -1, dtype=dtype)
    before, after = jnp.where(live, so_far - 1, 0), jnp.where(live, so_far[:, -1:] - so_far, 0)
    return before[None], after[None]


def lower_triangle(packed: Float[Array, "g b t"], size: int) -> Blocks:
    """Lower triangles from their p(p+1)/2 entries, without a scatter."""
    folded = jnp.concatenate([packed[..., size:], packed[..., ::-1]], -1)
    return jnp.tril(folded.reshape(*packed.shape[:-1], size, size))


def packed(triangles: Array) -> Array:
    """The inverse of `lower_triangle`."""
    size = triangles.shape[-1]
    (rows, columns), numbers = np.tril_indices(size), np.arange(size * (size + 1) // 2)
    order = np.argsort(np.r_[numbers[size:], numbers[::-1]][rows * size + columns])
    return triangles[..., rows[order], columns[order]]


def bartlett(noise: Blocks, df: Float[Array, " g"], live: Live) -> tuple[Array, Blocks, Array]:
    """A lower triangle A such that df·AᵀA is nearly Wishart if `noise` is standard normal.

    Returns:
        The logarithms of A's diagonal, the entries below it, and the log-Jacobian.
    """
    before, df = ranks(live, noise.dtype)[0], df[:, None, None]
    noise = restricted(noise, live, 0)
    logs = 0.5 * jnp.log1p(before / df) + diagonal(noise) * lax.rsqrt(2 * (df + before))
    jacobian = jnp.where(live[None], jnp.log(2 * (df + before)) + before * jnp.log(df), 0)
    return logs, jnp.tril(noise, -1) * lax.rsqrt(df)[..., None], -0.5 * jacobian.sum()


def bartlett_noise(triangle: Blocks, df: Float[Array, " g"], live: Live) -> Float[Array, "g b t"]:
    """The inverse of `bartlett`, `packed`."""
    before, df = ranks(live, df.dtype)[0], df[:, None, None]
    logs = jnp.log(diagonal(triangle)) - 0.5 * jnp.log1p(before / df)
    noise = from_diagonal(logs * jnp.sqrt(2 * (df + before)))
    return packed(noise + jnp.tril(triangle, -1) * jnp.sqrt(df)[..., None])


def product_jacobian(right: Blocks, live: Live) -> Float[Array, " g"]:
    """The log-Jacobian of multiplying a lower triangle by `right`."""
    return (ranks(live, right.dtype)[1] * jnp.log(diagonal(right))).sum((1, 2))


def wishart_log_density(w: Blocks, root: Blocks, df: Float[Array, " g"], live: Live) -> Array:
    """The inverse-Wishart log-density of W, for Ψ = df·root·rootᵀ and ν = df + p − 1.

    It is measured from the mode, so that no terms of the size of df cancel.
    """
    (before, after), df = ranks(live, w.dtype), df[:, None, None]
    triangle, half = product(w, root), (df + before) / 2
    logs = 2 * jnp.log(diagonal(triangle)) - jnp.log1p(before / df)
    terms = half * (logs - jnp.expm1(logs)) + log_gamma_height(half) + math.log(2)
    terms += after * jnp.log(df / math.tau) / 2
    terms -= df / 2 * (jnp.tril(triangle, -1) ** 2).sum(-1)
    jacobian = jnp.broadcast_to(product_jacobian(root, live), w.shape[:1])
    return jnp.where(live[None], terms, 0).sum() + jacobian.sum()


def outer(lower: Blocks) -> Blocks:
    """L·Lᵀ."""
    return lower**2 if lower.shape[-1] == 1 else einsum("gbij,gbkj->gbik", lower, lower)
