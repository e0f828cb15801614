"""Eigenvectors with gradients that stay finite where eigenvalues repeat."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from gdajax._kernels.arithmetic import divide, inverse_sqrt, matmul, sqrt

# A plain SVD is trusted for singular values down to this share of the largest.
RESOLVED = 2**-6


@jax.custom_jvp
def _known_eigenpairs(matrix: Array, values: Array, vectors: Array) -> tuple[Array, Array]:
    """Pass on eigenpairs found elsewhere, as a differentiable function of their matrix."""
    return values, vectors


@_known_eigenpairs.defjvp
def _known_eigenpairs_jvp(primals: Any, tangents: Any) -> Any:
    values, vectors = _known_eigenpairs(*primals)
    change = matmul(vectors, matmul(0.5 * (tangents[0] + tangents[0].T), vectors.T))
    gaps = values[:, None] - values[None, :]
    # Any basis of a repeated eigenvalue's space is as good as another, so it is held still.
    eps = jnp.finfo(values.dtype).eps
    sizes = jnp.abs(values[:, None]) + jnp.abs(values[None, :])
    tied = jnp.abs(gaps) <= 16 * eps * (sizes + eps * values.max())
    turn = change * divide(1, jnp.where(tied, 0, gaps))
    return (values, vectors), (jnp.diagonal(change), matmul(turn, vectors))


def eigenpairs(matrix: Array) -> tuple[Array, Array]:
    """The eigenvalues of a symmetric matrix, largest first, and its eigenvectors as rows."""
    values, vectors = jnp.linalg.eigh(lax.stop_gradient(matrix))
    return _known_eigenpairs(matrix, values[::-1], vectors.T[::-1])


def graded_eigenpairs(matrix: Array, rank: Array) -> tuple[Array, Array]:
    """`eigenpairs` of a covariance of that rank, with small ones exact however it is scaled.

    `eigh` loses an eigenvalue below eps times the largest. So it gets the correlations alone, and
    the scales go into a root of the matrix. LAPACK's QR iteration would do, but cannot be exported.
    """
    fixed = lax.stop_gradient(matrix)
    order = jnp.argsort(-jnp.diagonal(fixed))
    fixed = fixed[order][:, order]
    scales = inverse_sqrt(jnp.diagonal(fixed))
    values, vectors = eigenpairs(fixed * scales[None] * scales[:, None])
    roots = jnp.where(jnp.arange(len(values)) < rank, sqrt(values), 0)
    values, axes = _graded_svd(roots[:, None] * vectors * divide(1, scales)[None], rank)
    return _known_eigenpairs(matrix, values, axes[:, jnp.argsort(order)])


def graded_axes(root: Array, rank: Array) -> Array:
    """The eigenvectors of rootᵀ·root as rows, as `graded_eigenpairs` has them."""
    fixed = lax.stop_gradient(root)
    order = jnp.argsort(-(fixed**2).sum(0))
    values, axes = _graded_svd(fixed[:, order], rank)
    return _known_eigenpairs(matmul(root.T, root), values, axes[:, jnp.argsort(order)])[1]


def _graded_svd(root: Array, rank: Array) -> tuple[Array, Array]:
    """The squared singular values of a square matrix, and its right singular vectors as rows.

    Each pass turns the rows by a plain SVD, sets aside those that it resolved, and clears their
    directions from the rest. Rows are only mixed with rows, so every column keeps its own digits.
    """
    places = jnp.arange(len(root))

    def resolve(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        rest, found, count = state
        turn, sizes, _ = jnp.linalg.svd(rest)
        rest = matmul(turn.T, rest)
        resolved = ~(sizes < RESOLVED * sizes[0]) & (places < rank - count)
        found += jnp.roll(jnp.where(resolved[:, None], rest, 0), count, 0)
        rest, units = jnp.where(resolved[:, None], 0, rest), _unit_rows(found)
        for _ in range(2):  # The second time removes what the first rounded.
            rest -= matmul(matmul(rest, units.T), units)
        return rest, found, count + resolved.sum(dtype=count.dtype)

    start = root, jnp.zeros_like(root), jnp.zeros_like(root[0, 0], jnp.int32)
    _, rows, _ = lax.while_loop(lambda state: state[2] < rank, resolve, start)
    squares = (rows**2).sum(1)
    ranking = jnp.argsort(-squares)
    # QR supplies the axes of the zero singular values.
    return squares[ranking], jnp.linalg.qr(_unit_rows(rows)[ranking].T)[0].T


def _unit_rows(rows: Array) -> Array:
    return rows * inverse_sqrt((rows**2).sum(1))[:, None]


def principal_axes(rows: Array, rank: int, *, precise: bool) -> tuple[Array, Array]:
    """The `rank` largest eigenvalues of rowsᵀ·rows, and their eigenvectors `(rank, d)`.

    It works on the shorter side of `rows`. An axis whose eigenvalue is lost in rounding is zero.
    `precise` uses a singular value decomposition, which is slower and resolves smaller ones.
    """
    wide = len(rows) < rows.shape[1]
    tall = rows.T if wide else rows
    gram = matmul(tall.T, tall)
    resolution = 16 * jnp.finfo(rows.dtype).eps
    if precise:
        _, singular, vectors = jnp.linalg.svd(lax.stop_gradient(tall), full_matrices=False)
        values, vectors = _known_eigenpairs(gram, singular**2, vectors)
        resolution = resolution**2
    else:
        values, vectors = eigenpairs(gram)
    values, vectors = values[:rank], vectors[:rank]
    lost = values <= resolution * values[0]
    values = jnp.where(lost, 0, values)
    if wide:
        vectors = matmul(vectors, rows) * inverse_sqrt(values)[:, None]
    missing = rank - len(values)
    vectors = jnp.where(lost[:, None], 0, vectors)
    return jnp.pad(values, (0, missing)), jnp.pad(vectors, ((0, missing), (0, 0)))
