"""Inverse Cholesky factors, with a test for singularity that holds in float32."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap

from gdajax._kernels.arithmetic import diagonals, entry, matmul, short_sum
from gdajax._kernels.devices import on_a_mesh, varying_like
from gdajax._kernels.loops import in_small_batches, is_one_chunk, map_rows

# Small matrices are factorised side by side in array operations. That spares a LAPACK call for
# each, and the loading of LAPACK in a first fit.
SIDE_BY_SIDE_WIDTH = 24
# Larger triangles are inverted by halves, which turns most of the work into matrix products.
# It also keeps OpenBLAS from waking its threads, which then spin on XLA's cores for 0.1 s.
DIRECT_INVERSE_WIDTH = 31
# A dependence that is spread over many columns (rows that sum to 1, say) inflates each one little.
# Past this many, it is judged by their sum.
COLUMNS_PER_DEPENDENCE = 10


def singular_below(dtype: Any) -> float:
    """The least share of a column's variance that a matrix of products can resolve.

    In float32, exactly singular matrices measure up to 4e-6, or 2e-5 with discrete columns.
    """
    return 3e-5 if jnp.finfo(dtype).bits == 32 else 1e-12


def least_share(dtype: Any) -> float:
    """The least share of a column's variance that the rows themselves can resolve."""
    return (16 * float(jnp.finfo(dtype).eps)) ** 2


def most_inflation(dtype: Any) -> float:
    """The inflation from which a matrix is ill-conditioned."""
    return 1e4 if jnp.finfo(dtype).bits == 32 else 1e6


def is_ill_conditioned(inflation: Array) -> Array:
    """Whether a factor from products has lost too many digits, or may hide a redundant column."""
    return ~(inflation < most_inflation(inflation.dtype))


def least_variance(dtype: Any) -> float:
    """The smallest variance whose terms do not underflow."""
    return float(jnp.finfo(dtype).tiny) * 2**13


def invert_lower(lower: Array) -> Array:
    """The inverses of lower-triangular matrices `(..., d, d)`."""
    width = lower.shape[-1]
    if width <= DIRECT_INVERSE_WIDTH:
        identity = jnp.broadcast_to(jnp.eye(width, dtype=lower.dtype), lower.shape)
        return lax.linalg.triangular_solve(lower, identity, left_side=True, lower=True)
    half = -(-width // 2)
    # An odd size is padded with a unit diagonal entry, so that both halves invert as one batch.
    odd = 2 * half - width
    batch = [(0, 0)] * (lower.ndim - 2)
    last = jnp.pad(lower[..., half:, half:], [*batch, (0, odd), (0, odd)])
    last = last.at[..., -1, -1].set(1) if odd else last
    top, bottom = invert_lower(jnp.stack([lower[..., :half, :half], last]))
    bottom = bottom[..., : width - half, : width - half]
    corner = -matmul(bottom, matmul(lower[..., half:, :half], top))
    upper = jnp.pad(top, [*batch, (0, 0), (0, width - half)])
    return jnp.concatenate([upper, jnp.concatenate([corner, bottom], -1)], -2)


def invert_by_products(lower: Array) -> Array:
    """`invert_lower` by joining diagonal blocks that double in size.

    It suits a sampler's many small matrices. On a CPU, large batched LAPACK calls that run at once
    can each wait for the other's threads for ever.
    """
    index = np.arange(lower.shape[-1])

    def only(entries: Any, values: Array) -> Array:
        return jnp.where(jnp.broadcast_to(entries, lower.shape), values, 0)

    result = only(index[:, None] == index, 1 / diagonals(lower)[..., None])
    for level in range((len(index) - 1).bit_length()):
        rows, columns = index[:, None] >> level, index[None] >> level
        corners = only((rows == columns + 1) & (rows % 2 == 1), lower)
        result -= matmul(result, matmul(corners, result))
    return result


def _left_inverse(lower: Array) -> Array:
    """W with W·L = I up to rounding, however ill-conditioned L is.

    `invert_lower` makes L·W as close, and that is no help in whitening.
    """
    identity = jnp.broadcast_to(jnp.eye(lower.shape[-1], dtype=lower.dtype), lower.shape)
    return lax.linalg.triangular_solve(lower, identity, left_side=False, lower=True)


def _side_by_side(matrices: Array) -> Array:
    """Gaussian elimination with the batch as the minor axis, where it vectorises."""
    work = jnp.moveaxis(matrices, 0, -1)

    def eliminate(j: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        # Columns up to j come to hold the inverse factor; the others hold the Schur complement.
        # Carrying the pivot row keeps the compiler from working it out again for every entry.
        work, (multipliers, finished) = state
        index, j = jnp.arange(len(work), dtype=j.dtype)[:, None], j + 1
        rows, columns = index[:, None], index[None]
        replaced = (rows == j - 1) | ((rows >= j) & (columns == j - 1))
        work = jnp.where(replaced, 0, work) - multipliers[:, None] * finished[None]
        row = entry(work, j)
        root = lax.rsqrt(entry(row, j))[None]
        multipliers = jnp.where(index > j, row * root, -(index == j).astype(row.dtype))
        return work, jnp.stack([multipliers, jnp.where(index == j, 1, row) * root])

    # The step before the first changes nothing, and only finds a pivot row.
    nothing = varying_like(jnp.zeros((2, *work.shape[1:]), work.dtype), work)
    work = lax.fori_loop(-1, len(work), eliminate, (work, nothing))[0]
    return jnp.tril(jnp.moveaxis(work, -1, 0))


def _one_by_one(matrices: Array) -> Array:
    # The transpose of a symmetric matrix is already in the column order that LAPACK reads.
    return invert_lower(lax.linalg.cholesky(matrices.mT, symmetrize_input=False))


@custom_vmap
def _factorise(matrices: Array) -> Array:
    flat = matrices.reshape(-1, *matrices.shape[-2:])
    if flat.shape[-1] <= SIDE_BY_SIDE_WIDTH:
        return _side_by_side(flat).reshape(matrices.shape)
    cost = 4 * flat[0].size
    if is_one_chunk(len(flat), cost) or on_a_mesh([flat]):
        return _one_by_one(matrices)
    return map_rows(lambda _: _one_by_one, None, flat, cost).reshape(matrices.shape)


@_factorise.def_vmap
def _factorise_batched(size: int, batched: list[bool], matrices: Array) -> tuple[Array, bool]:
    return _factorise(matrices), True


@jax.custom_jvp
def inverse_cholesky(matrices: Array, lower: Array | None = None) -> tuple[Array, Array]:
    """Lower-triangular W with W·A·Wᵀ = I for matrices `(..., d, d)`, and A's inflation.

    For a correlation matrix, the inflation is the largest variance inflation factor, max diag(A⁻¹);
    it has no gradient. Where the factorisation fails, it is infinite and W is the identity, so that
    a caller who then discards W still has finite gradients. If the Cholesky factors are given
    as `lower`, the values come from those, and only the derivative from the matrices.
    """
    whitening = _factorise(matrices) if lower is None else in_small_batches(_left_inverse, lower)
    precisions = short_sum(whitening**2, whitening.ndim - 2)
    # The bound keeps the derivative's products of three such factors in range.
    worked = (precisions < jnp.finfo(matrices.dtype).eps ** -2).all(-1)
    inflation = precisions.max(-1)
    if matrices.shape[-1] > COLUMNS_PER_DEPENDENCE:
        # One step of inverse iteration from the worst column estimates 1/λ_min.
        worst = jnp.take_along_axis(whitening, precisions.argmax(-1)[..., None, None], -1)
        spread = (matmul(worst.mT, whitening) ** 2).sum((-2, -1)) / inflation
        inflation = jnp.maximum(inflation, spread / COLUMNS_PER_DEPENDENCE)
    identity = jnp.broadcast_to(jnp.eye(matrices.shape[-1], dtype=matrices.dtype), matrices.shape)
    whitening = jnp.where(worked[..., None, None], whitening, identity)
    return whitening, jnp.where(worked, inflation, jnp.inf)


@inverse_cholesky.defjvp
def _inverse_cholesky_jvp(primals: Any, tangents: Any) -> Any:
    # dW = −Φ(W·dA·Wᵀ)·W, where Φ keeps the lower triangle and halves the diagonal.
    whitening, inflation = inverse_cholesky(*primals)
    inner = matmul(matmul(whitening, tangents[0]), whitening.mT)
    width, dtype = whitening.shape[-1], whitening.dtype
    phi = jnp.tri(width, dtype=dtype) - 0.5 * jnp.eye(width, dtype=dtype)
    lower = (inner + inner.mT) * jnp.broadcast_to(0.5 * phi, inner.shape)
    return (whitening, inflation), (-matmul(lower, whitening), jnp.zeros_like(inflation))
