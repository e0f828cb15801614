"""The rotation that makes several covariance matrices as nearly diagonal as the likelihood asks.

These are Flury's common principal components. For matrices B_g with shares w_g, and m_g the
geometric mean of B_g's diagonal, the loss is Σ w_g·log m_g; with equal volumes, log Σ w_g·m_g.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.sparse.linalg import cg

from gdajax._kernels.arithmetic import diagonals, divide, einsum, matmul, select
from gdajax._kernels.cholesky import inverse_cholesky
from gdajax._kernels.control import with_derivative
from gdajax._kernels.devices import varying_like

MOST_STEPS = 2000
# The number of past steps from which L-BFGS estimates the curvature.
MEMORY = 8
# Two axes whose variances agree in every matrix have no curvature, and are given this much.
LEAST_CURVATURE = 1e-4
LARGEST_ANGLE = 0.5
ROUGH_SLOPE = 3e-4
SHORTEST_STEP = 2.0**-20


class Goal(NamedTuple):
    """What the loss depends on, besides the matrices."""

    shares: Array
    """`(G,)`, with a sum of 1 or 0."""
    equal_volumes: Array
    width: Array
    """The number of axes that count. The matrices hold the identity on the others."""

    def log_volumes(self, variances: Array) -> Array:
        """The logarithms of the geometric means of variances `(G, d)`."""
        return divide(jnp.log(variances).sum(-1), self.width)

    def pulls(self, matrices: Array) -> Array:
        """The loss's derivative with respect to each log-volume."""
        logs = jnp.where(self.equal_volumes, self.log_volumes(diagonals(matrices)), 0)
        pulls = self.shares * jnp.exp(logs - lax.stop_gradient(logs.max()))
        return divide(pulls, pulls.sum())

    def rise(self, before: Array, after: Array) -> Array:
        """The change of the loss, taken from ratios so that a small one keeps its digits."""
        changes = self.log_volumes(diagonals(after) / diagonals(before))
        pulls = self.pulls(before)
        of_mean = jnp.log1p((pulls * jnp.expm1(changes)).sum())
        return jnp.where(self.equal_volumes, of_mean, (pulls * changes).sum())

    def slopes(self, matrices: Array) -> tuple[Array, Array]:
        """For each pair of axes, the loss's slope and rough curvature in their angle."""
        variances = diagonals(matrices)
        weights = self.pulls(matrices)[:, None] / variances
        slopes, ratios = (weights[..., None] * matrices).sum(0), matmul(weights.T, variances)
        return slopes - slopes.T, jnp.maximum(ratios + ratios.T - 2, LEAST_CURVATURE)


def settled_within(like: Array) -> float:
    """The relative change at which an iteration on such floats may stop."""
    return float(float(jnp.finfo(like.dtype).eps) ** (2 / 3))


def _rotation(angles: Array) -> Array:
    """An orthogonal matrix that is I + angles to the first order, for antisymmetric angles."""
    near = jnp.eye(len(angles), dtype=angles.dtype) + angles
    return matmul(inverse_cholesky(matmul(near, near.T)[None])[0][0], near)


def _turned(matrices: Array, rotation: Array) -> Array:
    return matmul(rotation[None], matmul(matrices, rotation.T[None]))


def _direction(slopes: Array, curvatures: Array, steps: Array, changes: Array) -> Array:
    """L-BFGS's two loops, over past steps and their changes of slope, newest first."""
    inverses = divide(1, einsum("mij,mij->m", steps, changes))

    def back(rest: Array, past: tuple[Array, ...]) -> tuple[Array, Array]:
        amount = past[2] * (past[0] * rest).sum()
        return rest - amount * past[1], amount

    def forth(move: Array, past: tuple[Array, ...]) -> tuple[Array, None]:
        return move + past[0] * (past[3] - past[2] * (past[1] * move).sum()), None

    rest, amounts = lax.scan(back, slopes, (steps, changes, inverses))
    move, _ = lax.scan(forth, rest / curvatures, (steps, changes, inverses, amounts), reverse=True)
    return -move / jnp.maximum(1, jnp.abs(move).max() / LARGEST_ANGLE)


class _Search(NamedTuple):
    rotation: Array
    matrices: Array
    slopes: Array
    curvatures: Array
    memory: Array
    """`(2, MEMORY, d, d)`: the past steps, and the changes of slope that they made."""


def nearest_minimum(matrices: Array, goal: Goal, roughly: Array) -> Array:
    """The rotation of matrices `(G, d, d)` to a minimum of the loss. It has no gradient.

    This is L-BFGS, with each angle scaled by its curvature, so that units do not slow it. It stops
    sooner if the minimum is wanted only `roughly`, to be compared with others.
    """
    matrices, goal = lax.stop_gradient((matrices, goal))
    width, dtype = matrices.shape[-1], matrices.dtype
    tolerance = jnp.where(roughly, ROUGH_SLOPE, settled_within(matrices) / 8).astype(dtype)

    def unsettled(state: tuple[_Search, Array, Array]) -> Array:
        search, length, count = state
        steep = search.slopes**2 > tolerance**2 * search.curvatures
        return steep.any() & (length > SHORTEST_STEP) & (count < MOST_STEPS)

    def step(state: tuple[_Search, Array, Array]) -> tuple[_Search, Array, Array]:
        old, length, count = state
        angles = length * _direction(old.slopes, old.curvatures, *jnp.unstack(old.memory))
        rotation = _rotation(angles)
        turned = _turned(old.matrices, rotation)
        slopes, curvatures = goal.slopes(turned)
        lesson = jnp.stack([angles, slopes - old.slopes])
        learnt = jnp.concatenate([lesson[:, None], old.memory[:, :-1]], 1)
        memory = jnp.where(lesson.prod(0).sum() > 0, learnt, old.memory)
        new = _Search(matmul(rotation, old.rotation), turned, slopes, curvatures, memory)
        better = goal.rise(old.matrices, turned) < 8 * jnp.finfo(dtype).eps
        return select(better, new, old), jnp.where(better, 1, length / 2), count + 1

    memory = jnp.zeros((2, MEMORY, width, width), dtype)
    search = _Search(jnp.eye(width, dtype=dtype), matrices, *goal.slopes(matrices), memory)
    start = varying_like((search, jnp.ones((), dtype), jnp.int32(0)), matrices)
    rotation: Array = lax.while_loop(unsettled, step, start)[0].rotation
    # Rounding in a long product shortens the axes, which would pass for a lower loss.
    return 1.5 * rotation - 0.5 * matmul(matmul(rotation, rotation.T), rotation)


def _identity(matrices: Array, goal: Goal) -> Array:
    return varying_like(jnp.eye(matrices.shape[-1], dtype=matrices.dtype), matrices)


def _by_implicit_rule(matrices: Array, goal: Goal) -> Array:
    def antisymmetric(angles: Array) -> Array:
        return (angles - angles.T) / 2

    def exponential(angles: Array) -> Array:
        # The angles are 0, so a few terms of the series give as many derivatives exactly.
        total = identity = jnp.eye(len(angles), dtype=angles.dtype)
        for order in 4, 3, 2, 1:
            total = identity + matmul(angles, total) / order
        return total

    def slopes(angles: Array) -> Array:
        return goal.slopes(_turned(matrices, exponential(antisymmetric(angles))))[0]

    scales, least = lax.stop_gradient(goal.slopes(matrices)[1]), settled_within(matrices)

    def by_gradients(matrix: Callable[[Array], Array], wanted: Array) -> Array:
        found: Array = cg(matrix, wanted, tol=least, maxiter=MOST_STEPS, M=lambda a: a / scales)[0]
        return found

    def solve(hessian: Callable[[Array], Array], changes: Array) -> Array:
        # The damping holds still the axes that any turn would serve as well. The matrix is not
        # declared symmetric, since its own derivative is not.
        found = lax.custom_linear_solve(
            lambda angles: hessian(angles) + least * angles, changes, by_gradients, by_gradients
        )
        return antisymmetric(found)

    angles = lax.custom_root(slopes, jnp.zeros_like(matrices[0]), lambda _, zeros: zeros, solve)
    return exponential(angles)


following_minimum = with_derivative(_identity, _by_implicit_rule)
"""For matrices at a minimum: the identity, with the derivative of the rotation that stays there."""
