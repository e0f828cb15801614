"""Values for `regularizer=`. They are pytrees, so their numbers can be traced and mapped over."""

from collections.abc import Callable
from dataclasses import field, replace
from typing import ClassVar, Protocol

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from gdajax._base.closures import Closure
from gdajax._base.pytree import is_traced, pytree, static
from gdajax._kernels.arithmetic import divide, sqrt
from gdajax.covariance import Kind, LowRank
from gdajax.covariance.moments import Moments, identity_intensity
from gdajax.covariance.woodbury import LowRankCovariance


class Regularizer(Protocol):
    """A function, or a callable pytree, from the textbook `Moments` to better ones.

    It reports a bad setting by returning NaN in `shrinkage`. Two optional attributes are read:
    `requirement`, a sentence for the error that then follows, and `needs_rows`, which asks `fit`
    for `Moments.fourth`.
    """

    def __call__(self, moments: Moments, /) -> Moments: ...


def as_pytree(regularizer: Regularizer | None, kind: Kind) -> Regularizer | None:
    """The regularizer as an argument that `jit` accepts, for a fit of that kind."""
    if regularizer is None:
        return None
    if isinstance(regularizer, type) or not callable(regularizer):
        raise TypeError(
            f"regularizer must be None or an instance, such as Ridge(0.1), not {regularizer!r}."
        )
    if type(regularizer) is Friedman and isinstance(kind, LowRank):
        pooling = regularizer.pooling
        idle = not is_traced(pooling) and not np.any(np.asarray(pooling))
        return replace(regularizer, _pools=False) if idle else regularizer
    if type(regularizer).__module__.startswith("gdajax."):
        return regularizer
    return _Custom(
        Closure.of(regularizer),
        getattr(regularizer, "needs_rows", False),
        getattr(regularizer, "requirement", "it must return finite Moments."),
    )


@pytree
class _Custom:
    """A user's regularizer, with whatever it reads from outside itself."""

    closure: Closure
    needs_rows: bool = static()
    requirement: str = static()

    def __call__(self, moments: Moments) -> Moments:
        return _pooling_exactly(self.closure, moments)

    def __repr__(self) -> str:
        return repr(self.closure)


def _pooling_exactly(step: Callable[[Moments], Moments], moments: Moments) -> Moments:
    """`step(moments)`, in which classes with axes of their own may take on each other's."""

    def keeping_shape(moments: Moments, keeps: bool) -> Moments:
        if not isinstance(moments.covariance, LowRankCovariance):
            return moments
        return moments.replace(covariance=replace(moments.covariance, keeps_shape=keeps))

    return keeping_shape(step(keeping_shape(moments, False)), True)


def _setting(value: ArrayLike, moments: Moments, most: float = jnp.inf) -> Array:
    """A scalar setting, once for each covariance; NaN if it is outside 0..most."""
    number = jnp.asarray(value, moments.shrinkage.dtype)
    if number.ndim:
        raise ValueError(
            f"A regularizer takes scalars, not shape {number.shape}. Use jax.vmap for a grid."
        )
    valid = (number >= 0) & (number <= most) & jnp.isfinite(number)
    return jnp.broadcast_to(jnp.where(valid, number, jnp.nan), moments.shrinkage.shape)


@pytree
class Friedman:
    """Regularised discriminant analysis (Friedman 1989).

    With scatters W_k and W, divisors ν_k and ν, λ = `pooling` and γ = `shrinkage`:

        C_k = ((1−λ)·W_k + λ·W) / ((1−λ)·ν_k + λ·ν),   Σ_k = (1−γ)·C_k + γ·tr(C_k)/d·I.

    With `standardize`, the second step works on features divided by their pooled within-class
    standard deviations, so units do not matter. Without it, this is the paper's rule.
    """

    pooling: ArrayLike
    shrinkage: ArrayLike
    standardize: bool = static(default=True)
    # Cleared where `pooling` is known to be 0, since pooling makes a `LowRank` model larger.
    _pools: bool = field(default=True, repr=False, kw_only=True, metadata={"static": True})

    requirement: ClassVar[str] = "pooling and shrinkage must lie between 0 and 1."

    def __call__(self, moments: Moments) -> Moments:
        pooling, shrinkage = (
            _setting(value, moments, 1) for value in (self.pooling, self.shrinkage)
        )
        borrowed = pooling * moments.divisors.sum()
        shares = divide(borrowed, (1 - pooling) * moments.by_group(moments.divisors) + borrowed)
        unit = moments.scale if self.standardize else jnp.ones_like(moments.scale)
        if self._pools:
            moments = _pooling_exactly(lambda own: own.pool(shares), moments)
        return moments.shrink(jnp.where(jnp.isnan(pooling), pooling, shrinkage), unit)


@pytree
class Ridge:
    """Add `amount` times the pooled within-class variances to each covariance's diagonal."""

    amount: ArrayLike

    requirement: ClassVar[str] = "amount must be finite and not negative."

    def __call__(self, moments: Moments) -> Moments:
        amounts = _setting(self.amount, moments)
        covariance = moments.covariance.add_diagonal(amounts, moments.scale)
        return moments.replace(covariance=covariance, shrinkage=amounts)


@pytree
class LedoitWolf:
    """Shrink toward a multiple of the identity by the intensity of Ledoit and Wolf (2004).

    It works on standardised residuals: each class's, or the pooled ones if `shared`. It reads their
    fourth moments, so it needs `fit`; `estimate` takes `OAS`.
    """

    needs_rows: ClassVar[bool] = True

    def __call__(self, moments: Moments) -> Moments:
        to_likelihood = divide(moments.by_group(moments.divisors), moments.by_group(moments.counts))
        sample, rows = moments.covariance.scaled(to_likelihood), moments.by_group(moments.rows)
        return moments.shrink(identity_intensity(sample, moments.scale, rows, moments.fourth))


@pytree
class OAS:
    """Shrink toward a multiple of the identity by the oracle-approximating intensity.

    The rule is that of Chen, Wiesel, Eldar and Hero (2010) in scikit-learn's form, on standardised
    residuals: each class's, or the pooled ones if `shared`.
    """

    def __call__(self, moments: Moments) -> Moments:
        rows = moments.by_group(moments.rows)
        return moments.shrink(identity_intensity(moments.covariance, moments.scale, rows))


@pytree
class ShrunkenCentroids:
    """Nearest shrunken centroids (Tibshirani, Hastie, Narasimhan and Chu 2002).

    With s_j the pooled within-class standard deviations and s₀ their median, each class mean moves
    toward the overall mean by `threshold`·√(1/n_k − 1/n)·(s_j + s₀), and stops there. Each variance
    grows by (s_j + s₀)² − s_j². With `covariance="diagonal", shared=True`, this is R's pamr.
    `params.surviving_features` marks the columns whose means still differ.
    """

    threshold: ArrayLike

    requirement: ClassVar[str] = "threshold must be finite and not negative."

    def __call__(self, moments: Moments) -> Moments:
        threshold = _setting(self.threshold, moments)
        errors, growth = centroid_errors(moments)
        steps = threshold[0] * errors
        centre = moments.centre()[None]
        gaps = moments.offsets - centre
        return moments.replace(
            offsets=centre + jnp.sign(gaps) * jnp.maximum(jnp.abs(gaps) - steps, 0),
            covariance=moments.covariance.add_diagonal(jnp.ones_like(threshold), growth),
            shrinkage=threshold,
        )


def centroid_errors(moments: Moments) -> tuple[Array, Array]:
    """What a threshold of 1 takes off each centroid `(K, d)`, and each variance's growth `(d,)`."""
    sds = sqrt(moments.pooled().variances()[0])
    typical = jnp.nan_to_num(jnp.nanmedian(jnp.where(moments.varying, sds, jnp.nan)))
    errors = sqrt(divide(1, moments.rows) - 1 / moments.rows.sum())
    growth = jnp.where(moments.varying, typical * (2 * sds + typical), 0)
    return jnp.outer(errors, sds + typical), growth
