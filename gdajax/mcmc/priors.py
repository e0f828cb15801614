"""The priors of the NumPyro models.

A distribution that you give is in the units of the data, and is broadcast over classes and
columns. A default is stated in pooled within-class standard deviations, so it is free of units.
"""

from typing import Any

import numpyro.distributions as dist
from numpyro.distributions import constraints

from gdajax import bayes
from gdajax._base.arrays import Data
from gdajax._base.pytree import pytree

Distribution = Any
"""A `numpyro.distributions.Distribution`."""

LKJ_CONCENTRATION = 2.0


@pytree
class LKJ:
    """Σ = diag(σ)·R·diag(σ), with independent priors on the scales σ and the correlations R."""

    scales: Distribution | None = None
    """Over `(G, d)`, or `(G,)` if spherical, where G is K, or 1 if shared. By default
    InverseGamma(2, 1), which keeps a column that is constant within a class from collapsing."""
    correlations: Distribution | None = None
    """Over Cholesky factors `(G, d, d)`; by default LKJCholesky(d, 2). For full kinds, d ≥ 2."""


@pytree
class InverseWishart:
    """Σ ~ inverse-Wishart, or inverse-gammas for the other kinds, with fields as in `bayes`."""

    scale: Data | None = None
    strength: Data | None = None
    df: Data | None = None


@pytree
class Hierarchical:
    """Σ_k ~ inverse-Wishart about a shared Σ₀, which is worth s rows: Bayesian RDA.

    Given s and Σ₀, E[Σ_k] is about (s·Σ₀ + W_k)/(s + n_k). Both are learned, and each draw's
    `shrinkage` holds s/(s + n_k): near 0 the model is QDA, and near 1 it is LDA.
    """

    strength: Distribution | None = None
    """Over s; by default LogNormal(log d, 1.5), or LogNormal(0, 1.5) if spherical."""
    centre: LKJ = LKJ()
    """The prior of Σ₀."""


@pytree
class Prior:
    """Independent priors on the class means and the covariances.

    Example:
        >>> import numpyro.distributions as dist
        >>> prior = Prior(dist.Normal(0.0, 10.0), LKJ(scales=dist.HalfNormal(2.0)))
    """

    means: Distribution | None = None
    """Over `(K, d)`. By default normal about the mean of all rows, with twice the standard
    deviation that spans the farthest class."""
    covariances: LKJ | InverseWishart | Hierarchical = LKJ()


AnyPrior = Prior | bayes.Prior


def conjugate_part(prior: AnyPrior | None) -> bayes.Prior:
    """The numbers that `bayes` resolves: all of a conjugate prior, or an inverse-Wishart's."""
    if isinstance(prior, bayes.Prior):
        return prior
    if isinstance(own := getattr(prior, "covariances", None), InverseWishart):
        return bayes.Prior(scale=own.scale, strength=own.strength, df=own.df)
    return bayes.Prior()


def scales_from_rows(prior: AnyPrior | None) -> bool:
    """Whether any default that depends on the data is left in the prior."""
    if not isinstance(prior, Prior):
        return bayes.priors.scales_from_rows(conjugate_part(prior))
    own = getattr(prior.covariances, "centre", prior.covariances)
    return prior.means is None or getattr(own, "scales", getattr(own, "scale", None)) is None


def sampled_part(prior: AnyPrior) -> AnyPrior:
    """The prior without those numbers, which may be lists or dataframes that `jit` refuses."""
    if isinstance(prior, bayes.Prior):
        return bayes.Prior()
    if isinstance(prior.covariances, InverseWishart):
        return Prior(prior.means, InverseWishart())
    return prior


def is_distribution(value: Any) -> bool:
    return isinstance(value, dist.Distribution)


def _support(distribution: Distribution) -> Any:
    support = distribution.support
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    return support


def _is_one_of(support: Any, allowed: tuple[Any, ...]) -> bool:
    return type(support) in map(type, allowed)


_POSITIVE = constraints.positive, constraints.nonnegative, constraints.softplus_positive
_WHOLE_RANGES = {
    "means": (constraints.real,),
    "scales": _POSITIVE,
    "strength": _POSITIVE,
    "correlations": (constraints.corr_cholesky,),
    "class_prior": (constraints.simplex,),
    "mixing": (constraints.simplex,),
}


def _given(prior: AnyPrior, **others: Any) -> dict[str, Distribution]:
    given = {name: value for name, value in others.items() if is_distribution(value)}
    if isinstance(prior, Prior):
        covariances = prior.covariances
        given["means"] = prior.means
        if isinstance(covariances, Hierarchical):
            given["strength"], covariances = covariances.strength, covariances.centre
        if isinstance(covariances, LKJ):
            given |= {"scales": covariances.scales, "correlations": covariances.correlations}
    return {name: value for name, value in given.items() if value is not None}


def check_prior(prior: AnyPrior | None, shared: bool, **others: Any) -> AnyPrior:
    """The prior, or the default, with the types and supports of its distributions checked."""
    prior = Prior() if prior is None else prior
    if not isinstance(prior, Prior | bayes.Prior):
        raise TypeError(
            f"prior must be an mcmc.Prior or a bayes.Prior, not {prior!r}. A prior on covariances "
            "goes in mcmc.Prior(covariances=...), and Jeffreys() is for bayes.fit."
        )
    if isinstance(prior, Prior):
        covariances = prior.covariances
        inner = covariances.centre if isinstance(covariances, Hierarchical) else LKJ()
        if not (
            isinstance(covariances, LKJ | InverseWishart | Hierarchical) and isinstance(inner, LKJ)
        ):
            raise TypeError(
                "covariances must be mcmc.LKJ(...), mcmc.InverseWishart(...) or "
                f"mcmc.Hierarchical(centre=mcmc.LKJ(...)), not {covariances!r}."
            )
        if shared and isinstance(covariances, Hierarchical):
            raise ValueError("Hierarchical learns how far to pool covariances; use shared=False.")
    for name, value in _given(prior, **others).items():
        if not is_distribution(value):
            raise TypeError(f"The prior on {name} must be a NumPyro distribution, not {value!r}.")
        support, whole = _support(value), _WHOLE_RANGES[name]
        if whole is _POSITIVE:
            fits = hasattr(support, "lower_bound") or _is_one_of(support, whole)
        else:
            fits = name == "means" or _is_one_of(support, whole)
        if not fits or support.is_discrete:
            raise ValueError(
                f"The prior on {name} must be continuous and within {whole[0]}, but "
                f"{type(value).__name__} has the support {support}."
            )
    return prior


def is_unbounded(prior: AnyPrior) -> bool:
    """Whether each distribution covers its parameter's whole range, as whitening needs."""
    return all(_is_one_of(_support(v), _WHOLE_RANGES[name]) for name, v in _given(prior).items())


def spread_over(distribution: Distribution, shape: tuple[int, ...], name: str) -> Distribution:
    """The distribution repeated to one event of this shape."""
    batch = shape[: max(len(shape) - distribution.event_dim, 0)]
    own = distribution.batch_shape
    broadcasts = all(a in (1, b) for a, b in zip(own[::-1], batch[::-1], strict=False))
    if shape[len(batch) :] != distribution.event_shape or len(own) > len(batch) or not broadcasts:
        raise ValueError(
            f"The prior on {name} must broadcast to shape {shape}, not {distribution.shape()}."
        )
    return distribution.expand(batch).to_event(len(batch))
