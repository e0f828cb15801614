"""`Params` from known values."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from gdajax._base.arrays import AnyArray, Data, aligned, float_type
from gdajax._base.checks import check_class_prior, check_representable
from gdajax._base.faults import Faults
from gdajax._base.frames import Names, column_names, numbering, row_labels
from gdajax._base.origin import Origin, with_names
from gdajax._base.programs import jit, jit_with
from gdajax.kinds import KindLike, kind_and_sharing, kind_of, structure_of
from gdajax.models.base import normalise_prior
from gdajax.models.gaussian import Params

_near = jit(Origin.near)


def from_moments(
    means: Data,
    covariances: Data,
    *,
    class_prior: Data | None = None,
    covariance: KindLike = "full",
    shared: bool = False,
) -> Params:
    """The classifier with these means and covariances.

    Dataframes and Series are matched to `means` by their labels. Its rows are the classes in
    order, unless its index holds the class numbers in another order.

    Args:
        means: `(K, d)`.
        covariances: `(K, d, d)` if full, variances `(K, d)` if diagonal and `(K,)` if spherical;
            without the K axis if `shared`. A singular one is a bad value.
        class_prior: `(K,)`, normalised here; equal by default.
        covariance: `"full"`, `"diagonal"` or `"spherical"`.
        shared: whether all classes have one covariance.

    Example:
        >>> params = from_moments([[0, 0], [3, 0]], 4.0, covariance="spherical", shared=True)
        >>> params.variances.tolist()
        [[4.0, 4.0], [4.0, 4.0]]
    """
    covariance, shared = kind_and_sharing(covariance, shared)
    axes = kind_of(covariance, "from_moments").structure.axes
    names, classes = column_names(means), numbering(row_labels(means))
    means = aligned(means, "means", classes, None)
    if means.ndim != 2 or 0 in means.shape:
        raise ValueError(f"means must have shape (K, d), not {means.shape}.")
    num_classes, width = means.shape
    classes = classes or tuple(range(num_classes))
    covariances = _in_order(covariances, None if shared else classes, names, axes)
    if set(row_labels(class_prior) or ()) == set(classes):
        class_prior = aligned(class_prior, "class_prior", classes)
    expected = (() if shared else (num_classes,)) + (width,) * axes
    if covariances.shape != expected:
        raise ValueError(
            f"With covariance={covariance!r}, shared={shared} and means of shape {means.shape}, "
            f"covariances must have shape {expected}, not {covariances.shape}."
        )
    if means.dtype.kind != "f" and float_type(covariances) == np.float64:
        means = means.astype(np.float64)
    origin = with_names((_near if isinstance(means, Array) else Origin.near)(means), names)
    prior = check_class_prior(class_prior, num_classes)
    if isinstance(covariances, np.ndarray):
        variances = covariances.diagonal(0, -2, -1) if axes == 2 else covariances
        check_representable(variances, "A variance", origin.high.dtype)
    params: Params
    offsets = origin.centre(means)
    params, faults = _from_moments(origin, offsets, covariances, prior, covariance, shared)
    faults.report()
    return params


def _in_order(covariances: Data, classes: Names, names: Names, axes: int) -> AnyArray:
    # If the means name no columns, a matrix's rows still follow its own columns.
    columns = (names or column_names(covariances),) * axes
    return aligned(covariances, "covariances", classes, *columns)


@jit_with(4, 5)
def _from_moments(
    origin: Origin,
    offsets: Array,
    entries: Array,
    class_prior: Array | None,
    kind: KindLike,
    shared: bool,
) -> tuple[Params, Faults]:
    (num_classes, width), dtype = offsets.shape, offsets.dtype
    entries = (entries[None] if shared else entries).astype(dtype)
    covariance, lopsided = structure_of(kind).of(entries, width).symmetrised()
    factor, inflation = covariance.factor(covariance.whole_support())
    everyone = jnp.ones(num_classes, bool)
    prior = normalise_prior(everyone if class_prior is None else class_prior, everyone, dtype)
    singular = covariance.is_singular(inflation)
    faults = Faults.of(
        {
            "The mean of class {at} is not finite.": ~jnp.isfinite(offsets).all(1),
            "Covariance {at} is not symmetric, or not finite.": lopsided,
            "Covariance {at} is singular or not positive definite at working precision.": singular,
            "class_prior is not finite.": jnp.isnan(prior),
        }
    )
    parts = faults.spoil((offsets, factor, prior))
    return Params.assemble(origin, *parts, kind, shared), faults
