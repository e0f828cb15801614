"""Whitening matrices for covariances whose eigenvalues are held above a floor."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gdajax._kernels.arithmetic import diagonals, matmul


@jax.custom_jvp
def _from_eigenpairs(matrix: Array, floor: Array, values: Array, vectors: Array) -> Array:
    # A QL decomposition of the inverse root never forms the ill-conditioned matrix itself.
    root = vectors.T * jax.lax.rsqrt(jnp.maximum(values, floor))[:, None]
    lower: Array = jnp.linalg.qr(root[::-1, ::-1], mode="r")[::-1, ::-1]
    return lower * jnp.sign(diagonals(lower))[:, None]


@_from_eigenpairs.defjvp
def _from_eigenpairs_jvp(primals: Any, tangents: Any) -> Any:
    # The divided differences of Daleckii and Krein stay finite where eigenvalues repeat.
    _, floor, values, vectors = primals
    whitening, raised, free = _from_eigenpairs(*primals), jnp.maximum(values, floor), values > floor
    alike = free[:, None] == free[None]
    gaps = jnp.where(alike, 1, values[:, None] - values[None])
    slopes = jnp.where(alike, free[None], (raised[:, None] - raised[None]) / gaps)
    turned = matmul(vectors.T, matmul(0.5 * (tangents[0] + tangents[0].T), vectors))
    change = slopes * turned + jnp.diag(jnp.where(free, 0, tangents[1]))
    basis = matmul(whitening, vectors)
    inner = matmul(basis, matmul(change, basis.T))
    return whitening, -matmul(jnp.tril(inner) - 0.5 * jnp.diag(jnp.diagonal(inner)), whitening)


def floored_whitening(matrix: Array, floor: Array) -> tuple[Array, Array]:
    """Lower-triangular W with WᵀW = max(A, floor)⁻¹ for symmetric A, and A's rising eigenvalues.

    The maximum is taken eigenvalue by eigenvalue. The eigenvalues have no gradient.
    """
    values, vectors = jnp.linalg.eigh(jax.lax.stop_gradient(matrix))
    return _from_eigenpairs(matrix, floor, values, vectors), values
