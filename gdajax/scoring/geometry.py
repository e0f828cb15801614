"""Boundaries, whitening, ellipsoids and affine maps of a Gaussian classifier."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from gdajax._base.arrays import Data, aligned
from gdajax._base.checks import PROPER_SHARE, check_class_number, check_memory
from gdajax._base.faults import Faults
from gdajax._base.frames import row_labels
from gdajax._base.origin import Origin
from gdajax._base.programs import jit
from gdajax._base.pytree import map_nodes
from gdajax._base.sparse import is_sparse, refuse_sparse
from gdajax._kernels.arithmetic import all_finite, log, matmul, nan_if, sqrt, two_sum
from gdajax._kernels.control import branch
from gdajax._kernels.distances import Scorer
from gdajax._kernels.quantiles import chi_squared_quantile
from gdajax._kernels.spectral import graded_eigenpairs
from gdajax.covariance import Covariance
from gdajax.covariance.dependence import drop_dependent
from gdajax.covariance.full import FullCovariance, RootCovariance
from gdajax.kinds import KindLike, kind_of
from gdajax.models import Calibrated, Linear, Params, check_model, gaussian_fit, uncalibrated
from gdajax.scoring.evaluation import evaluate


class Boundary(NamedTuple):
    """δ_a(x) − δ_b(x) = xᵀ·quadratic·x + linearᵀ·x + constant."""

    quadratic: Float[Array, "d d"]
    linear: Float[Array, " d"]
    constant: Float[Array, ""]


class Ellipsoids(NamedTuple):
    """Class k's ellipsoid is centres[k] + Σ_i t_i·radii[k, i]·axes[k, i], for ‖t‖ ≤ 1."""

    centres: Float[Array, "k d"]
    axes: Float[Array, "k d d"]
    """Unit vectors as rows, longest radius first."""
    radii: Float[Array, "k d"]


def _check_dense(params: Params | Linear, what: str) -> None:
    groups = 1 if isinstance(params, Linear) or params.shared else params.num_classes
    size, way_out = groups * params.num_features**2, "Reduce the features first, with transform."
    what = f"{what} in {params.num_features:,} dimensions"
    check_memory(what, size, params.class_prior.dtype, way_out)


def _row(table: Array, k: Array) -> Array:
    """The row of class k; NaN if a traced k is out of range."""
    return table.at[k].get(mode="fill", fill_value=jnp.nan, wrap_negative_indices=False)


def _of_class(params: Params, k: Array) -> Array:
    return _row(params.offsets, k)


def _group(params: Params, k: Array) -> Array | int:
    return 0 if params.shared else k


def boundary(params: Params | Linear | Calibrated, a: ArrayLike, b: ArrayLike) -> Boundary:
    """The log-odds of class a against class b, as a quadratic in x. It is 0 on their boundary.

    The quadratic part is zero for the shared kinds, and for a model from `from_linear`.

    Example:
        >>> import gdajax as gda
        >>> params = gda.from_moments([[0.0], [2.0]], [[1.0]], shared=True)
        >>> [part.tolist() for part in boundary(params, 1, 0)]
        [[[0.0]], [2.0], -2.0]
    """
    base = uncalibrated(params)
    check_model(base, Linear if isinstance(base, Linear) else Params)
    _check_dense(base, "A boundary")
    pair = (
        check_class_number(a, base.num_classes, "a"),
        check_class_number(b, base.num_classes, "b"),
    )
    return _linear_boundary(base, *pair) if isinstance(base, Linear) else _boundary(base, *pair)


@jit
def _linear_boundary(model: Linear, a: Array, b: Array) -> Boundary:
    table = jnp.column_stack([model.weights, model.intercepts])
    odds = _row(table, a) - _row(table, b)
    return Boundary(jnp.zeros((model.num_features,) * 2, odds.dtype), odds[:-1], odds[-1])


@jit
def _boundary(params: Params, a: Array, b: Array) -> Boundary:
    # About the midpoint m of the two means, x − μ_a = u − h and x − μ_b = u + h, with u = x − m.
    first, second = _of_class(params, a), _of_class(params, b)
    half, middle = (first - second) / 2, params.origin.place((first + second)[None] / 2)[0]
    identity = jnp.eye(params.num_features, dtype=half.dtype)
    solved = params.factor.solve(jnp.vstack([half, identity])[None])
    log_dets = params.factor.log_det()
    i, j = _group(params, a), _group(params, b)
    quadratic = (solved[j, 1:] - solved[i, 1:]) / 2
    linear, log_priors = solved[i, 0] + solved[j, 0], log(params.class_prior)
    constant = matmul(half, solved[j, 0] - solved[i, 0]) / 2 + (log_dets[j] - log_dets[i]) / 2
    bent = matmul(quadratic, middle)
    constant += log_priors[a] - log_priors[b] + matmul(middle, bent - linear)
    return Boundary(quadratic, linear - 2 * bent, constant)


def whiten(
    params: Params | Calibrated, x: Data, k: ArrayLike | None = None
) -> Float[Array, "... d"]:
    """Coordinates in which class k is a standard normal: L_k⁻¹(x − μ_k), with Σ_k = L_k·L_kᵀ.

    With a shared covariance, `k` may be left out; the centre is then Σ_k π_k·μ_k. Dropped columns
    give 0. A low-rank model uses another square root of Σ_k.
    """
    if is_sparse(x):  # The result would be as large as the dense rows.
        refuse_sparse(x, "x")
    params = gaussian_fit(params, shared=k is None)
    if k is None and not params.shared:
        raise ValueError("Each class has its own covariance, so whiten needs the class k.")
    number = None if k is None else check_class_number(k, params.num_classes, "k")
    return evaluate(_whitener, params, x, extra=number)


def _whitener(params: Params, k: Array | None) -> Scorer:
    centre = matmul(params.class_prior, params.offsets) if k is None else _of_class(params, k)
    factor = params.factor if k is None or params.shared else params.factor.of_group(k)
    return lambda x: factor.whiten((x - centre[None])[None])[0]


def ellipsoids(params: Params | Calibrated, mass: ArrayLike = 0.95) -> Ellipsoids:
    """For each class, the level set of its density that holds this much of its probability.

    Example:
        >>> import gdajax as gda
        >>> params = gda.from_moments([[0.0]], [[[4.0]]])
        >>> print(f"{ellipsoids(params, 0.95).radii[0, 0]:.2f}")
        3.92
    """
    params = gaussian_fit(params)
    _check_dense(params, "Ellipsoids")
    return _ellipsoids(params, PROPER_SHARE.check(mass, "mass"))


@jit
def _ellipsoids(params: Params, mass: Array) -> Ellipsoids:
    size, mass = params.factor.support.size, mass.astype(params.offsets.dtype)
    values, axes = jax.vmap(graded_eigenpairs, (0, None))(params.factor.covariance().dense(), size)
    level = nan_if(jnp.isnan(mass), chi_squared_quantile(mass, jnp.maximum(size, 1)))
    radii = jnp.where(jnp.arange(params.num_features)[None] < size, sqrt(level * values), 0)
    largest = jnp.take_along_axis(axes, jnp.abs(axes).argmax(-1, keepdims=True), -1)
    shape = params.offsets.shape
    axes = jnp.broadcast_to(axes * jnp.sign(largest), (*shape, shape[1]))
    return Ellipsoids(params.means, axes, jnp.broadcast_to(radii, shape))


def transform[Gaussian: (Params, Calibrated)](
    params: Gaussian, matrix: Data, shift: Data = 0.0
) -> Gaussian:
    """The model of A·x + shift: the means become A·μ_k + shift, and the covariances A·Σ_k·Aᵀ.

    `matrix` is `(m, d)`, which gives full covariances; or a scale for each column `(d,)`, which
    keeps them diagonal or low-rank; or one scale for all, which keeps any kind. Columns of the
    result that are constant, or combinations of others, are dropped as in `fit`.

    Example:
        >>> import gdajax as gda
        >>> celsius = gda.from_moments([[0.0], [100.0]], [1.0, 4.0], covariance="spherical")
        >>> print(transform(celsius, 1.8, 32.0).means.round(1).tolist())
        [[32.0], [212.0]]
    """
    gaussian_fit(params)
    return map_nodes(Params, lambda part: _transformed(part, matrix, shift), params)


def _transformed(params: Params, matrix: Data, shift: Data) -> Params:
    names = params.origin.names
    index, matrix = row_labels(matrix), aligned(matrix, "matrix", names)
    shift = aligned(shift, "shift", index if matrix.ndim == 2 else names or index)
    width = params.num_features
    if matrix.ndim > 2 or matrix.shape[-1:] not in ((), (width,)) or not matrix.size:
        raise ValueError(
            f"matrix must have shape (m, {width}), ({width},) or (), not {matrix.shape}."
        )
    new_width = len(matrix) if matrix.ndim == 2 else width
    if shift.shape not in ((), (new_width,)):
        raise ValueError(f"shift must have shape ({new_width},) or (), not {shift.shape}.")
    xp: Any = jnp if isinstance(shift, Array) else np
    point = Origin.near(xp.broadcast_to(shift, (1, new_width)))
    moved: Params
    moved, faults = _transform(params, matrix, point, shift if xp is jnp else None)
    faults.report()
    return moved


def _mapped(params: Params, matrix: Array) -> tuple[Covariance, KindLike]:
    covariance = params.factor.covariance()
    if matrix.ndim == 2 and isinstance(covariance, RootCovariance):
        return covariance.mapped(matrix), "full"
    if matrix.ndim == 2:
        return FullCovariance(matmul(covariance.apply(matrix), matrix.T[None])).with_root(), "full"
    rescaled = covariance.rescaled(jnp.broadcast_to(matrix, (params.num_features,)))
    kind = kind_of(params.kind)
    if matrix.ndim and "rescaling" not in kind.supports:
        return rescaled, "full" if rescaled.correlated else "diagonal"
    if kind.statistics == "spherical":
        return kind.structure.from_products(rescaled.variances()), params.kind
    return rescaled, params.kind


@jit
def _transform(
    params: Params, matrix: Array, point: Origin, shift: Array | None
) -> tuple[Params, Faults]:
    dtype = params.offsets.dtype
    matrix = matrix.astype(dtype)

    def move(rows: Array) -> Array:
        return (
            matmul(rows, matrix.T)
            if matrix.ndim == 2
            else rows * jnp.broadcast_to(matrix, rows.shape)
        )

    # A host shift comes in two parts, to keep its digits. A device shift keeps its gradient.
    high, low = (point.high, point.low) if shift is None else (shift, jnp.zeros_like(point.low))
    high, error = two_sum(move(params.origin.high), high.astype(dtype))
    low = move(params.origin.low) + low.astype(dtype) + error
    origin = Origin(high, low, None if matrix.ndim == 2 else params.origin.names).portable()

    covariance, kind = _mapped(params, matrix)
    offsets, groups = move(params.offsets), len(covariance.variances())
    pooled = jax.lax.stop_gradient(covariance.pooled(jnp.full(groups, 1 / groups, dtype)))
    deviations = jax.lax.stop_gradient(offsets - offsets[:1]) / params.num_classes**0.5
    constant = pooled.variances()[0] == 0
    support = varying = pooled.whole_support().without(constant, origin.rounding())
    if varying.combinations is not None:
        support = branch(
            jnp.asarray(pooled.may_have_dependence(varying, deviations)),
            lambda: drop_dependent(pooled, deviations, varying, origin.rounding()),
            lambda: varying,
        )
    factor, inflation = covariance.factor(support)
    bad = covariance.is_singular(inflation).any() | ~all_finite(origin, offsets)
    message = "The transformed model is not finite, or is singular at working precision."
    faults = Faults.of({message: bad})
    offsets, factor, prior = faults.spoil((offsets, factor, params.class_prior))
    moved = replace(params, origin=origin, offsets=offsets, factor=factor, class_prior=prior)
    return replace(moved, kind=kind, digits=None), faults
