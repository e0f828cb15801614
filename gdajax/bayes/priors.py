"""Conjugate priors: as a user states them, and as numbers for one data set."""

from dataclasses import fields, replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from gdajax._base.arrays import Data, aligned, on_host
from gdajax._base.checks import check_representable
from gdajax._base.frames import column_names
from gdajax._base.pytree import pytree
from gdajax._kernels.arithmetic import all_finite, divide
from gdajax.bayes.families import family_of
from gdajax.covariance import Moments, StoredCovariance, Support, by_group
from gdajax.covariance.base import TIGHT
from gdajax.covariance.dependence import SEPARATING_SCALE, Columns
from gdajax.fitting.repair import judged_columns
from gdajax.fitting.stats import Stats
from gdajax.kinds import KindLike

# On the weights of a class's components. A flatter Dirichlet lets them empty, and mixes slowly.
MIXING_CONCENTRATION = 4.0


@pytree
class Prior:
    """Σ ~ inverse-Wishart, μ_k | Σ ~ N(mean, Σ/mean_strength), π ~ Dirichlet(concentration).

    The diagonal and spherical kinds have an inverse-gamma for each variance. What is left as None
    is scaled from the data, free of units. Every number can be traced, so `vmap` can sweep it.

    Example:
        >>> import gdajax as gda
        >>> prior = Prior(mean=0.0, scale=1.0, strength=2.0, mean_strength=1.0)
        >>> gda.bayes.fit([[3.0], [3.0]], [0, 0], prior=prior).means.tolist()
        [[2.0]]
    """

    mean: Data | None = None
    """A number, `(d,)` or `(K, d)`. By default, the mean of all rows."""
    scale: Data | None = None
    """E[Σ]; by default, the pooled within-class variances, lowered for columns that others nearly
    explain. A number, or: variances `(d,)`, `(d, d)` or `(K, d, d)` if full; `(d,)` or `(K, d)` if
    diagonal; `(K,)` if spherical."""
    strength: Data | None = None
    """The number of rows that `scale` is worth, or one for each class. By default d, or 1 if
    spherical, which is d values for each variance."""
    mean_strength: Data | None = None
    """The number of rows that `mean` is worth, or one for each class. By default, so few that the
    farthest class mean lies within one prior standard deviation in every column."""
    concentration: Data = 1.0
    """The Dirichlet's pseudo-count, or one for each class."""
    df: Data | None = None
    """ν, for a textbook prior with Ψ = strength·scale (times d if spherical). By default it is the
    value at which E[Σ] = scale: strength + d + 1, strength + 2, or strength·d + 2."""


@pytree
class Jeffreys:
    """Flat on the means, with |Σ|^−(d+1)/2, or 1/σ² for each variance, and class shares n_k/n.

    It is improper, so it has no evidence, and each class needs enough rows to fix its parameters.
    """


@pytree
class Conjugate:
    """The numbers of a prior. G is the number of covariances: K, or 1 if they are shared."""

    offsets: Float[Array, "k d"]
    """The centres of the means, measured from the origin of the statistics."""
    mean_strength: Float[Array, " k"]
    scatter: StoredCovariance
    """Ψ, as the scatter of pseudo-rows."""
    df: Float[Array, " g"]
    """The degrees of freedom of the prior predictive."""
    concentration: Float[Array, " classes"]
    support: Support


def _shapes(stats: Stats) -> dict[str, list[tuple[int, ...]]]:
    num_classes, width = stats.offsets.shape
    axes, own = stats.covariance.axes, [] if stats.shared else [(num_classes,)]
    scales = [(width,) * count for count in range(axes + 1)]
    return {
        "mean": [(), (width,), (num_classes, width)],
        "scale": scales + [(*each, *scales[-1]) for each in own],
        "strength": [(), *own],
        "mean_strength": [(), (num_classes,)],
        "concentration": [(), (num_classes,)],
        "df": [(), *own],
    }


def _in_order(value: Data, name: str, stats: Stats) -> Any:
    """A field as an array, with labelled classes and columns in the order of the fit."""
    classes, names = range(len(stats.offsets)), stats.origin.names
    axes: tuple[Any, ...] = (classes,)
    if name == "scale" and stats.covariance.correlated:
        # Without names from the fit, a matrix's rows still follow its own columns.
        axes = classes, names or column_names(value), names
    elif name == "mean" or (name == "scale" and stats.covariance.axes):
        axes = classes, names
    return aligned(value, f"The prior's {name}", *axes)


def check_prior(prior: Prior | Jeffreys | None, stats: Stats) -> Prior | Jeffreys:
    """The prior with arrays of checked shapes for fields, and its mean measured from the origin."""
    if isinstance(prior, Jeffreys):
        return prior
    if not isinstance(prior, Prior | None):
        raise TypeError(f"prior must be a bayes.Prior(...) or bayes.Jeffreys(), not {prior!r}.")
    prior, arrays, shapes = Prior() if prior is None else prior, {}, _shapes(stats)
    for name in (field.name for field in fields(Prior)):
        if getattr(prior, name) is None and name != "concentration":
            continue
        array = _in_order(getattr(prior, name), name, stats)
        if array.shape not in shapes[name]:
            raise ValueError(
                f"For {stats}, the prior's {name} must have one of the shapes {shapes[name]}, not "
                f"{array.shape}."
            )
        if on_host(array):
            values = np.asarray(array)
            signed = name == "mean" or (name == "scale" and values.ndim > 1)
            if not (np.isfinite(values) & (signed | (values > 0))).all():
                wanted = "finite" if signed else "finite and positive"
                raise ValueError(f"The prior's {name} must be {wanted}, not {values}.")
            sizes = np.abs(values).max() if signed else values
            if name != "mean":
                check_representable(sizes, f"The prior's {name}", stats.offsets.dtype)
        if name == "mean":
            xp: Any = np if isinstance(array, np.ndarray) else jnp
            array = stats.origin.centre(xp.broadcast_to(array, stats.offsets.shape))
        arrays[name] = array.astype(stats.offsets.dtype)
    return replace(prior, **arrays)


def scales_from_rows(prior: Prior | Jeffreys) -> bool:
    """Whether the prior makes no sense without data."""
    if isinstance(prior, Jeffreys):
        return True
    return prior.mean is None or prior.scale is None or prior.mean_strength is None


def drops_columns(prior: Prior | Jeffreys) -> bool:
    """Whether the data alone set the scale, so that a redundant column would have none."""
    return isinstance(prior, Jeffreys) or prior.scale is None


def pooled_variances(moments: Moments) -> Float[Array, " d"]:
    """The unit of the default priors. With one row a class, it is the variance between them."""
    return jnp.where(moments.divisors.sum() > 0, moments.scale, moments.scale / SEPARATING_SCALE)


def strength_of(prior: Prior, support: Support, kind: KindLike, groups: int) -> Float[Array, " g"]:
    """The rows that the prior's scale is worth, with the default filled in."""
    default = jnp.maximum(support.size, 1) / family_of(kind).cells(len(support.mask))
    return jnp.broadcast_to(default if prior.strength is None else prior.strength, (groups,))


def spanning(gaps: Float[Array, "k d"], variances: Float[Array, "#k d"]) -> Float[Array, ""]:
    """The default `mean_strength`, at which each gap is within one prior standard deviation."""
    return 1 / (1 + divide(gaps**2, variances).max())


def _columns(stats: Stats, search: bool) -> tuple[Columns, Array]:
    """The verdict on the columns, and whether a search that was skipped is needed."""
    moments, nothing = lax.stop_gradient(stats).moments(unbiased=True), jnp.asarray(False)
    if search or not stats.covariance.correlated:
        return judged_columns(moments, stats.origin), nothing
    pooled = moments.pooled()
    varying = pooled.whole_support().without(~moments.varying, stats.origin.rounding())
    return Columns.plain(varying), pooled.factor(varying)[1][0] * TIGHT >= 1


def _given_scale(scale: Array, like: StoredCovariance) -> tuple[StoredCovariance, Array]:
    """The user's scale as G matrices, and whether it is a bad value."""
    entries, width = like.entries, like.variances().shape[-1]
    if like.correlated and scale.ndim < 2:
        scale = jnp.diag(jnp.broadcast_to(scale, (width,)))
    given, lopsided = like.of(jnp.broadcast_to(scale, entries.shape), width).symmetrised()
    return given, (lopsided | given.is_singular(given.factor(given.whole_support())[1])).any()


class Resolved(NamedTuple):
    """A prior's numbers for one data set."""

    numbers: Conjugate
    bad: Array
    unsure: Array
    """Whether columns may be dependent, so that it must be done again with a search."""
    lost: Array
    """The columns of which more than rounding was lost."""


def resolve(prior: Prior | Jeffreys, stats: Stats, search: bool) -> Resolved:
    """The numbers of a checked prior. A `search` for dependent columns needs roots in `stats`."""
    family, (num_classes, width) = family_of(stats.kind), stats.offsets.shape
    cells, dtype, nothing = family.cells(width), stats.offsets.dtype, jnp.asarray(False)
    ones, groups = jnp.ones(num_classes, dtype), len(stats.covariance.entries)
    zero = stats.covariance.of(jnp.zeros_like(stats.covariance.entries), width)
    columns, unsure = Columns.plain(zero.whole_support()), nothing
    if drops_columns(prior):
        columns, unsure = _columns(stats, search)
    support = columns.support
    if isinstance(prior, Jeffreys):
        df = -cells * by_group(ones, stats.shared) - family.excess(support)
        flat = Conjugate(jnp.zeros_like(stats.offsets), 0 * ones, zero, df, 0 * ones, support)
        return Resolved(flat, nothing, unsure, columns.lost)

    moments = stats.moments(unbiased=True)
    strength = strength_of(prior, support, stats.kind, groups)
    centre = moments.centre()[None]
    offsets = jnp.broadcast_to(centre if prior.mean is None else prior.mean, stats.offsets.shape)
    if prior.scale is None:
        units = pooled_variances(moments) * columns.unit
        scale, bad = zero.add_diagonal(jnp.ones_like(strength), units), nothing
        offsets = offsets if prior.mean is None else centre + support.extend(offsets - centre)
    else:
        scale, bad = _given_scale(prior.scale, zero)
    mean_strength = prior.mean_strength
    if mean_strength is None:
        counted = support.kept[None] & (stats.counts[:, None] > 0)
        mean_strength = spanning(jnp.where(counted, stats.offsets - offsets, 0), scale.variances())
    df = cells * strength + 2 if prior.df is None else prior.df - family.excess(support)
    numbers = Conjugate(
        offsets,
        ones * mean_strength,
        scale.scaled(strength),
        jnp.broadcast_to(df, (groups,)),
        ones * prior.concentration,
        support,
    )
    positive = jnp.concatenate([strength, numbers.mean_strength, numbers.df, numbers.concentration])
    bad |= ~(positive > 0).all() | ~all_finite(positive, offsets)
    return Resolved(numbers, bad, unsure, columns.lost)
