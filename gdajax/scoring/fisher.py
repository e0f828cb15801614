"""Fisher's discriminant coordinates, for models with a shared covariance."""

from dataclasses import replace
from typing import Any, NamedTuple, overload

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from gdajax._base.arrays import Data
from gdajax._base.checks import check_count
from gdajax._base.programs import jit, jit_with
from gdajax._kernels.arithmetic import divide, matmul, sqrt
from gdajax._kernels.distances import Scorer
from gdajax._kernels.spectral import principal_axes
from gdajax.models import Calibrated, Mixture, Params, check_model, location_and_scale
from gdajax.models.calibrated import linear_member
from gdajax.models.student import Student
from gdajax.scoring.evaluation import evaluate
from gdajax.scoring.sparse import by_projection

type Shared = Params | Student | Mixture | Calibrated


class FisherBasis(NamedTuple):
    """The coordinates of x are (x − centre) @ scaling."""

    centre: Float[Array, " d"]
    """Σ_k π_k·μ_k."""
    scaling: Float[Array, "d r"]
    """A, with AᵀΣA = I. A direction in which the class means do not differ is zero."""
    eigenvalues: Float[Array, " r"]
    """The variance between classes along each coordinate, under the class prior."""
    explained_ratio: Float[Array, " r"]
    """Each coordinate's share of all the variance between classes."""


def _centres(model: Shared) -> Params:
    """The Gaussians whose means are to be separated: for a mixture, all its components."""
    member = linear_member(model)
    if not isinstance(member, Mixture):
        return location_and_scale(member)[0]
    check_model(member)
    return _weighted_components(member)


@jit
def _weighted_components(model: Mixture) -> Params:
    shares = model.class_prior[:, None] * model.mixing
    return replace(model.component_params, class_prior=shares.ravel())


def _rank(params: Params, rank: int | None) -> int:
    if not params.shared:
        raise ValueError(
            "Fisher's coordinates need one covariance for all classes: fit with shared=True."
        )
    most = min(params.num_classes - 1, params.num_features)
    rank = most if rank is None else check_count(rank, "rank")
    if not 0 < rank <= most:
        raise ValueError(
            f"This model has min(K − 1, d) = {most} of Fisher's coordinates, not {rank}."
        )
    return rank


@jit_with(1)
def _centred_basis(params: Params, rank: int) -> FisherBasis:
    """The basis, with its centre measured from the origin."""
    centre = matmul(params.class_prior, params.offsets)

    def whiten(rows: Array) -> Array:
        return params.factor.whiten(rows[None])[0]

    whitened = whiten(params.offsets - centre[None])
    weighted = sqrt(params.class_prior)[:, None] * whitened
    values, axes = principal_axes(weighted, rank, precise=True)
    # The first class that is clearly off centre gets the negative side, whatever the units.
    scores = matmul(whitened, axes.T)
    clear = jnp.abs(scores) > 0.01 * jnp.abs(scores).max(0, keepdims=True)
    axes *= -jnp.sign(jnp.take_along_axis(scores, clear.argmax(0, keepdims=True), 0)).T
    (scaling,) = jax.vjp(whiten, jnp.zeros_like(axes))[1](axes)
    return FisherBasis(centre, scaling.T, values, divide(values, (weighted**2).sum()))


def fisher_basis(params: Shared, *, rank: int | None = None) -> FisherBasis:
    """The directions that separate the class means best, for their within-class variance.

    There are `rank` of them, by default min(K − 1, d), whatever the data. On each, the first class
    that is off centre lies on the negative side.

    A `Student` has its scale matrix as Σ. A mixture's directions separate its K·M components, each
    with the weight π_k·w_km (Hastie and Tibshirani 1996), so it has min(K·M − 1, d) of them.
    """
    params = _centres(params)
    basis: FisherBasis = _centred_basis(params, _rank(params, rank))
    return basis._replace(centre=params.origin.place(basis.centre[None])[0])


def project(params: Shared, x: Data, *, rank: int | None = None) -> Float[Array, "... r"]:
    """Fisher's coordinates of the rows. Within each class they have the identity covariance.

    Example:
        >>> import gdajax as gda
        >>> params = gda.from_moments([[0, 0], [4, 0]], 4.0, covariance="spherical", shared=True)
        >>> print(project(params, params.means).round(3))
        [[-1.]
         [ 1.]]
    """
    params = _centres(params)
    basis = _centred_basis(params, _rank(params, rank))
    return evaluate(_projector, params, x, extra=basis, shortcut=by_projection)


def _projector(params: Params, basis: FisherBasis) -> Scorer:
    return lambda x: matmul(x - basis.centre[None], basis.scaling)


@overload
def reduce_rank(params: Params | Calibrated, rank: int) -> Params: ...
@overload
def reduce_rank(params: Student, rank: int) -> Student: ...
@overload
def reduce_rank(params: Mixture, rank: int) -> Mixture: ...
def reduce_rank(params: Shared, rank: int) -> Any:
    """The model that classifies by the first `rank` of Fisher's coordinates alone.

    Its means are moved into the span of those directions. Its covariance is unchanged. A `Student`
    and a mixture keep their types.
    """
    centres, member = _centres(params), linear_member(params)
    reduced = _reduce_rank(centres, _rank(centres, rank))
    if isinstance(member, Student):
        return replace(member, params=reduced)
    return member.with_component_params(reduced) if isinstance(member, Mixture) else reduced


@jit_with(1)
def _reduce_rank(params: Params, rank: int) -> Params:
    basis = _centred_basis(params, rank)
    directions = params.factor.covariance().apply(basis.scaling.T)[0]
    moved = matmul(_projector(params, basis)(params.offsets), directions)
    return replace(params, offsets=basis.centre[None] + moved)
