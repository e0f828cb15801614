"""The log-odds of a two-class Gaussian model, as a quadratic form in each true class.

With u_k = W_k·(x − μ_k), the log-odds are ½·(u_0 − u_1)·(u_0 + u_1) plus a constant. Both factors
are linear in the normals behind x. The product keeps its digits when the classes are nearly alike.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from gdajax._kernels.arithmetic import diagonals, divide, log, matmul
from gdajax._kernels.control import branch
from gdajax._kernels.quadratic_forms import Form, chance_positive, eigenvectors
from gdajax.covariance import DiagonalFactor, Factor, FullFactor
from gdajax.models import Params
from gdajax.simulate._latent import Latent

# Along an axis with more curvature than this, the form is expanded about its vertex, since its
# terms would otherwise be far larger than their sum wherever the sign changes.
STEEP = 32.0
# A vertex is of no account if it is more standard deviations than this from the true mean.
NEAR = 12.0


class _Factors(NamedTuple):
    """Rows `(2, r + 1, d)` of u_0 − u_1 and u_0 + u_1: a slope for each normal, then the value."""

    difference: Array
    total: Array

    def products(self) -> Array:
        """The symmetric G with ½·(u_0 − u_1)·(u_0 + u_1) = (z, 1)ᵀ·G·(z, 1)."""
        products = matmul(self.difference, self.total.mT)
        return (products + products.mT) / 4


def is_independent(model: Params, truth: Params) -> bool:
    """Whether the form is a sum over the columns, so that it needs no matrix."""
    return isinstance(model.factor, DiagonalFactor) and isinstance(truth.factor, DiagonalFactor)


def _vertices(values: Array, linear: Array) -> Array:
    steep = (jnp.abs(values) > STEEP) & (jnp.abs(linear) < 2 * NEAR * jnp.abs(values))
    return lax.stop_gradient(jnp.where(steep, divide(-linear, 2 * values), 0))


def _log_volume_ratio(factor: Factor) -> Array:
    """½·log(|Σ_0|/|Σ_1|), by ratios where it can be, so that the columns' units cost no digits."""
    if isinstance(factor, FullFactor):
        scales = diagonals(factor.whitening)
    elif isinstance(factor, DiagonalFactor):
        scales = factor.inverse_sds
    else:
        log_dets = factor.log_det()
        return (log_dets[0] - log_dets[-1]) / 2
    scales = jnp.where(factor.support.kept[None], scales, 1)
    first, second = scales[0], scales[-1]
    near = jnp.abs(second - first) < first / 2
    close = jnp.log1p(jnp.where(near, second - first, 0) / first)
    return jnp.where(near, close, jnp.log(second / first)).sum()


def _by_columns(model: Params, latent: Latent, centres: Array, half: Array) -> Form:
    assert latent.sds is not None
    scales = model.factor.whiten(jnp.ones_like(half)[None])
    minus, plus = scales[0] - scales[-1], scales[0] + scales[-1]
    slopes = minus * latent.sds, plus * latent.sds
    values = jnp.broadcast_to(slopes[0] * slopes[1] / 2, centres.shape)

    def about(points: Array) -> tuple[Array, Array]:
        difference, total = minus * points + plus * half, plus * points + minus * half
        return (slopes[0] * total + slopes[1] * difference) / 2, (difference * total).sum(-1) / 2

    vertices = _vertices(values, about(centres)[0])
    return Form(values, *about(centres + vertices * latent.sds), -vertices)


def _by_matrices(model: Params, latent: Latent, centres: Array, half: Array) -> Form:
    root, identity = latent.root(), jnp.eye(model.num_features, dtype=half.dtype)
    rows = jnp.concatenate([jnp.broadcast_to(root, (2, *root.shape[1:])), centres[:, None]], 1)
    factor, last = model.factor, (jnp.arange(rows.shape[1]) == root.shape[1])[None, :, None]
    own = jnp.tril(factor.whitening).mT if isinstance(factor, FullFactor) else None
    own = factor.whiten(identity[None]) if own is None else own
    minus, plus = own[0] - own[-1], own[0] + own[-1]

    def factor_of(slopes: Array, other: Array) -> Array:
        return matmul(rows, slopes[None]) + jnp.where(last, (half.T * other).sum(0)[None, None], 0)

    factors = _Factors(factor_of(minus, plus), factor_of(plus, minus))
    products = factors.products()
    steep = (jnp.abs(diagonals(products)[:, :-1]) > STEEP).any()

    def on_own_axes() -> tuple[Array, Array]:
        # A nearly singular class then has large entries in rows of their own, and no others.
        values, axes = eigenvectors(products[:, :-1, :-1])
        order = jnp.argsort(-jnp.abs(values))
        values = jnp.take_along_axis(values, order, 1)
        axes = jnp.take_along_axis(axes, order[..., None], 1)
        vertices = _vertices(values, 2 * matmul(axes, products[:, :-1, -1:])[..., 0])

        def moved(rows: Array) -> Array:
            slopes = matmul(axes, rows[:, :-1])
            return jnp.concatenate([slopes, rows[:, -1:] + matmul(vertices[:, None], slopes)], 1)

        turned = _Factors(*map(moved, factors)).products()
        return jnp.where(steep, turned, products), jnp.where(steep, -vertices, 0)

    products, means = branch(steep, on_own_axes, lambda: (products, 0 * products[:, -1, :-1]))
    return Form(products[:, :-1, :-1], 2 * products[:, -1, :-1], products[:, -1, -1], means)


def quadratic_errors(model: Params, truth: Params) -> Float[Array, " 2"]:
    """The chance that the rule mislabels a row of each true class. A tie goes to class 0."""
    half = (model.offsets[1:] - model.offsets[:1]) / 2
    centres = truth.offsets + (truth.origin.minus(model.origin) - model.offsets.mean(0))[None]
    build = _by_columns if is_independent(model, truth) else _by_matrices
    form = build(model, Latent.of(truth.factor), centres, half)
    constant = form.constant + (_log_volume_ratio(model.factor) + jnp.diff(log(model.class_prior)))

    def against_own_class(part: Array) -> Array:
        return jnp.stack([part[0], -part[1]])

    quadratic, linear, own = map(against_own_class, (form.quadratic, form.linear, constant))
    errors = chance_positive(Form(quadratic, linear, own, lax.stop_gradient(form.means)))
    tied = ~form.quadratic[1].any() & ~form.linear[1].any() & (constant[1] == 0)
    return errors + (tied & jnp.array([False, True])).astype(errors.dtype)
