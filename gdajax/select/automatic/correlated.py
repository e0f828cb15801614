"""Held-out distances under full covariances, for whole grids at a time.

With the pooled covariance S, the target T = (1−γ)·S + γ·(tr S/d)·I is diagonal in S's eigenvectors,
whatever γ is. Where T is the identity, Σ_k = (1−s)·S_k + s·T is diagonal in S_k's, whatever s is.
A row with residual r then takes β·r·rᵀ off Σ, and Sherman and Morrison's formula gives the distance
of its gap g from a mean:

    D² = gᵀΣ⁻¹g + β·(gᵀΣ⁻¹r)²/(1 − β·rᵀΣ⁻¹r).

The determinants stay those of all the rows. A class with fewer rows than columns loses a dimension
with each row, and the fall of its determinant would betray the row's class, even on pure noise.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from gdajax._base.programs import jit
from gdajax._base.pytree import pytree
from gdajax._kernels.arithmetic import divide, einsum, inverse_sqrt, matmul, sqrt, take
from gdajax._kernels.cholesky import singular_below
from gdajax.covariance.moments import mean_variance
from gdajax.select.automatic.held_out import Distances, HeldOut


class Thin(NamedTuple):
    """The training rows, where every component has fewer of them than there are columns."""

    x: Float[Array, "rows d"]
    labels: Int[Array, " rows"]
    weights: Float[Array, " rows"]
    members: Int[Array, "c m"]
    """The rows of each component, and then some row of weight 0."""
    scored: Int[Array, " n"]
    """Where the held-out rows are among these."""


@pytree
class Frame:
    """Everything in the eigenvectors of the pooled covariance."""

    values: Float[Array, " p"]
    level: Float[Array, ""]
    """tr S/d."""
    width: Int[Array, ""]
    """d, without the columns that drop."""
    residuals: Float[Array, "n p"]
    means: Float[Array, "c p"]
    covariances: Float[Array, "c p p"] | None
    roots: Float[Array, "c m p"] | None
    """Of the covariances, in their place."""


@jit
def frame_of(held: HeldOut, standardize: Array, thin: Thin | None) -> Frame:
    """Without `thin` rows, the moments must hold full covariances."""
    moments = held.moments
    unit = jnp.where(standardize, moments.unit(True), moments.unit(False))
    scales, target = (
        inverse_sqrt(unit),
        (mean_variance(moments.pooled(), unit)[0], (unit > 0).sum()),
    )
    means = moments.offsets * scales[None]
    if thin is None:
        values, vectors = jnp.linalg.eigh(moments.pooled().rescaled(scales).dense()[0])
        turn = scales[:, None] * vectors
        own = matmul(turn.T[None], matmul(moments.covariance.dense(), turn[None]))
        turned = matmul(held.residuals, turn), matmul(means, vectors)
        return Frame(jnp.maximum(values, 0), *target, *turned, own, None)

    rows = thin.x * scales[None] - take(means, thin.labels)
    if rows.shape[1] > len(rows) + len(means):
        # A rotation takes these vectors to as many columns as there are of them.
        both = jnp.linalg.qr(jnp.concatenate([rows, means]).T, mode="r").T
        rows, means = both[: len(rows)], both[len(rows) :]
    pooled = matmul(rows.T * thin.weights[None], rows) * divide(1, moments.divisors.sum())
    values, vectors = jnp.linalg.eigh(pooled)
    rows, factors = matmul(rows, vectors), sqrt(divide(thin.weights, moments.divisors[thin.labels]))
    turned = take(rows, thin.scored), matmul(means, vectors)
    roots = take(rows * factors[:, None], thin.members)
    return Frame(jnp.maximum(values, 0), *target, *turned, None, roots)


class _Whitened(NamedTuple):
    """Products where T is the identity. The row has left its mean, but not the scatter."""

    precisions: Float[Array, " p"]
    gg: Float[Array, "c n"]
    gr: Float[Array, "c n"]
    rr: Float[Array, " n"]
    between: Float[Array, "c c"]
    """The squared distances between the means."""
    width: Array
    singular: Bool[Array, ""]

    @classmethod
    def of(cls, held: HeldOut, frame: Frame, shrinkage: Array) -> "_Whitened":
        # Without shrinkage, a direction that has no variance is dropped, unless the means differ.
        cut = singular_below(frame.values.dtype) * frame.level
        null = (shrinkage == 0) & (frame.values <= cut)
        variances = (1 - shrinkage) * frame.values + shrinkage * frame.level
        precisions = jnp.where(null, 0, 1 / variances)
        singular = (null[None] & ((frame.means - frame.means[:1]) ** 2 > 1e3 * cut)).any()
        width = jnp.where(shrinkage == 0, (~null).sum(), frame.width)
        # A gap is the residual plus a difference of means, so nothing cancels for distant classes.
        between = ((frame.means[:, None] - frame.means[None]) ** 2 * precisions[None, None]).sum(-1)
        along = matmul(frame.means * precisions[None], frame.residuals.T)
        toward = jnp.where(held.own, along, 0).sum(0)[None] - along
        rr = matmul(frame.residuals**2, precisions)
        grown = jnp.where(held.own, held.magnification[None], 1)
        gg = grown**2 * rr[None] + 2 * toward + take(between, held.labels).T
        gr = grown * rr[None] + toward
        return cls(precisions, gg, gr, rr, between, width.astype(gg.dtype), singular)


def _gain(rr: Array, loss: Array) -> Array:
    """β/(1 − β·rᵀΣ⁻¹r); NaN if Σ is singular without the row."""
    left = 1 - loss * rr
    return jnp.where(left > 10 * singular_below(left.dtype), loss / left, jnp.nan)


def _pooled_loss(held: HeldOut, shrinkage: Array) -> Float[Array, " n"]:
    return (1 - shrinkage) * divide(held.loss, held.moments.divisors.sum())


@jit
def linear_distances(held: HeldOut, frame: Frame, shrinkages: Array) -> Distances:
    """Under T itself, for each γ."""

    def one(shrinkage: Array) -> Distances:
        own = _Whitened.of(held, frame, shrinkage)
        squares = own.gg + own.gr**2 * _gain(own.rr, _pooled_loss(held, shrinkage))[None]
        squares = jnp.where(own.singular, jnp.nan, squares)
        return Distances(squares, jnp.zeros_like(squares), own.width)

    distances: Distances = lax.map(one, shrinkages)
    return distances


def _spectrum(frame: Frame, component: Array, precisions: Array) -> tuple[Array, Array]:
    """The eigenvalues of a whitened S_k, and the map from the frame to its eigenvectors."""
    scales = jnp.sqrt(precisions)
    if frame.roots is None:
        assert frame.covariances is not None
        whitened = frame.covariances[component] * jnp.outer(scales, scales)
        values, vectors = jnp.linalg.eigh(whitened + jnp.diag(precisions == 0))
        return jnp.maximum(values, 0), scales[:, None] * vectors
    root = frame.roots[component] * scales[None]
    values, vectors = jnp.linalg.eigh(matmul(root, root.T))
    values = jnp.where(values > singular_below(values.dtype) * values.max(), values, 0)
    return values, matmul((root * scales[None]).T, vectors * inverse_sqrt(values)[None])


@jit
def quadratic_distances(held: HeldOut, frame: Frame, shrinkage: Array, shares: Array) -> Distances:
    """Under (1−s)·S_k + s·T, for one γ and each s."""
    whitened, shares = _Whitened.of(held, frame, shrinkage), shares[:, None]
    pooled_loss = shares * _pooled_loss(held, shrinkage)[None]

    def one(component: Array) -> tuple[Array, Array]:
        values, turn = _spectrum(frame, component, whitened.precisions)
        own, means = held.labels == component, matmul(frame.means, turn)
        residuals = matmul(frame.residuals, turn)
        gaps = residuals * jnp.where(own, held.magnification, 1)[:, None]
        gaps += take(means - means[component][None], held.labels)
        variances = (1 - shares) * values[None] + shares
        variances = jnp.where(variances > singular_below(values.dtype), variances, jnp.nan)
        # Beside the axes of a root, the variance is s.
        rest = 0 * shares if frame.roots is None else 1 / shares
        pairs = (gaps, gaps), (gaps, residuals), (residuals, residuals)
        wholes = whitened.gg[component], whitened.gr[component], whitened.rr
        gg, gr, rr = (
            einsum("sm,nm->sn", 1 / variances - rest, a * b) + rest * whole[None]
            for (a, b), whole in zip(pairs, wholes, strict=True)
        )
        own_loss = jnp.where(own, divide(held.loss, held.moments.divisors[component]), 0)
        squares = gg + gr**2 * _gain(rr, (1 - shares) * own_loss[None] + pooled_loss)
        return jnp.where(whitened.singular, jnp.nan, squares), jnp.log(variances).sum(1)[:, None]

    def if_used(component: Array) -> tuple[Array, Array]:
        unused = jnp.zeros_like(pooled_loss), jnp.zeros_like(shares)
        used = held.moments.counts[component] != 0
        both: tuple[Array, Array] = lax.cond(used, one, lambda _: unused, component)
        return both

    squares, log_dets = lax.map(if_used, jnp.arange(len(frame.means), dtype=held.labels.dtype))
    width = jnp.broadcast_to(whitened.width, len(shares))
    squares, log_dets = (a.swapaxes(0, 1) for a in jnp.broadcast_arrays(squares, log_dets))
    return Distances(squares, log_dets, width)


@jit
def reduced_distances(
    held: HeldOut, frame: Frame, shrinkage: Array, ranks: Array, prior: Array
) -> Distances:
    """Under T, once `reduce_rank` has moved the means. Fisher's axes are found without each row."""
    whitened, step = _Whitened.of(held, frame, shrinkage), held.log_mixing.shape[1]
    between, roots = whitened.between[::step, ::step], jnp.sqrt(prior)

    def one(
        gg: Array, gr: Array, own: Array, magnification: Array, rr: Array, loss: Array
    ) -> Array:
        # The inner products of the row's gaps from all the means. Its own gap lies along r.
        products = (gg[:, None] + gg[None] - between) / 2
        products = jnp.where(own[:, None], magnification * gr[None], products)
        products = jnp.where(own[None], magnification * gr[:, None], products)
        products += jnp.outer(gr, gr) * _gain(rr, loss)
        with_centre = matmul(products, prior)
        centre = matmul(prior, with_centre)
        crossed = (products - with_centre[:, None]) * roots[None]
        centred = roots[:, None] * (crossed - matmul(prior, crossed)[None])
        values, vectors = jnp.linalg.eigh(centred)
        values = jnp.where(values > singular_below(values.dtype) * values.max(), values, 0)
        along = matmul(crossed, vectors * inverse_sqrt(values)[None])[:, ::-1]
        kept = jnp.arange(len(prior))[None] < ranks[:, None]
        changes = along**2 - matmul(prior, along)[None] ** 2
        return centre + jnp.where(kept[:, None], changes[None], 0).sum(-1)

    gg, gr, own = (array[::step].T for array in (whitened.gg, whitened.gr, held.own))
    by_row = gg, gr, own, held.magnification, whitened.rr, _pooled_loss(held, shrinkage)
    squares = jax.vmap(one, out_axes=2)(*by_row).repeat(step, 1)
    width = jnp.broadcast_to(whitened.width, len(ranks))
    return Distances(squares, jnp.zeros_like(squares), width)
