"""Values for `regularizer=`. They are pytrees, so their numbers can be traced and mapped over."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, Protocol, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from gdajax._base.checks import AMOUNT, SHARE, Range
from gdajax._base.closures import Closure
from gdajax._base.programs import is_traced
from gdajax._base.pytree import pytree, static
from gdajax._kernels.arithmetic import divide, nan_if, sqrt
from gdajax.covariance.moments import Moments, identity_intensity, mean_variance


class Regularizer(Protocol):
    """A function, or a callable pytree, from the textbook `Moments` to better ones.

    It reports a bad setting by returning NaN in `shrinkage`. Five optional attributes are read:
    `requirement`, a sentence for the error that then follows; `needs_rows`, which asks `fit` for
    `Moments.fourth`; `standardize`, which says in what `Moments.unit`; `needs_matrices`, which asks
    for d×d matrices on wide data too; and a method `leave_one_out(intensity)`.

    That method gives the regularizer to apply without each row. A `LinearShrinkage` is then scored
    in closed form. `intensity` is the `Moments.shrinkage` of the fit to all rows, or None when a
    tuner asks before any fit; a regularizer that needs it then returns None.
    """

    def __call__(self, moments: Moments, /) -> Moments: ...


def needs_rows(regularizer: Regularizer | None) -> bool:
    """Whether it reads `Moments.fourth`."""
    return getattr(regularizer, "needs_rows", False)


def needs_matrices(regularizer: Regularizer | None) -> bool:
    """Whether full covariances must be held as matrices, and not as the rows."""
    return getattr(regularizer, "needs_matrices", False)


def requirement(regularizer: Regularizer | None) -> str:
    """What it asks of its settings."""
    return getattr(regularizer, "requirement", "it must return finite Moments.")


def standardizes(regularizer: Regularizer | None) -> bool:
    """Whether it measures each column by its own spread."""
    return getattr(regularizer, "standardize", True)


def is_built_in(regularizer: Regularizer | None) -> bool:
    """Whether it is one of this package's pytrees, which read nothing outside themselves."""
    return type(regularizer).__module__.startswith("gdajax.")


def known_ridge(regularizer: Regularizer | None) -> float:
    """The multiple of the pooled variances that it is sure to add, as far as that can be read."""
    if type(regularizer) is not Ridge or not regularizer.standardize:
        return 0.0
    if is_traced(regularizer) or np.ndim(regularizer.amount):
        return 0.0
    return float(np.asarray(regularizer.amount))


def leave_one_out_form(regularizer: Any, intensity: Array | None) -> Regularizer | None:
    """What to apply without each row; None if that needs the rows, or the missing intensity."""
    # A subclass that changes the rule must not inherit the form of the old one.
    owners = regularizer, *type(regularizer).__mro__
    members = (getattr(owner, "__dict__", {}) for owner in owners)
    nearest = next(names for names in members if "leave_one_out" in names or "__call__" in names)
    form = regularizer.leave_one_out(intensity) if "leave_one_out" in nearest else regularizer
    return None if needs_rows(form) else form


def as_pytree(regularizer: Regularizer | None, compact: bool = False) -> Regularizer | None:
    """The regularizer as an argument that `jit` accepts, for a kind that may be `compact`."""
    if regularizer is None:
        return None
    if isinstance(regularizer, type) or not callable(regularizer):
        raise TypeError(
            f"regularizer must be None or an instance, such as Ridge(0.1), not {regularizer!r}."
        )
    if not is_built_in(regularizer):
        traits = needs_rows(regularizer), standardizes(regularizer), requirement(regularizer)
        return _Custom(Closure.of(regularizer), needs_matrices(regularizer), *traits)
    if not compact or not isinstance(regularizer, Friedman | LinearShrinkage):
        return regularizer
    # Pooling makes a compact model larger, so a share that is known to be 0 is left out.
    idle = not is_traced(regularizer.pooling) and not np.any(np.asarray(regularizer.pooling))
    return replace(regularizer.leave_one_out(None), pooling=None) if idle else regularizer


@pytree
class _Custom:
    """A user's regularizer, with whatever it reads from outside itself."""

    closure: Closure
    needs_matrices: bool = static()
    needs_rows: bool = static()
    standardize: bool = static()
    requirement: str = static()

    def __call__(self, moments: Moments) -> Moments:
        return _pooling_exactly(self.closure, moments)

    def __repr__(self) -> str:
        return repr(self.closure)


def _pooling_exactly(step: Callable[[Moments], Moments], moments: Moments) -> Moments:
    """`step(moments)`, in which classes with axes of their own may take on each other's."""
    moments = step(moments.replace(covariance=moments.covariance.pooling_exactly(True)))
    return moments.replace(covariance=moments.covariance.pooling_exactly(False))


def one_number(value: ArrayLike, *others: tuple[int]) -> ArrayLike:
    """The setting, if it is a scalar or has one of the other shapes."""
    if (shape := np.shape(value)) not in ((), *others):
        raise ValueError(f"A regularizer takes scalars, not shape {shape}. For a grid, use vmap.")
    return value


@pytree
class LinearShrinkage:
    """The rule of which `Friedman` and `Ridge` are cases. Leave-one-out has a closed form for it.

    With scatters W_k and W, divisors ν_k and ν, λ = `pooling`, γ = `shrinkage` and ρ = `ridge`:

        C_k = ((1−λ)·W_k + λ·W) / ((1−λ)·ν_k + λ·ν),   Σ_k = (1−γ)·C_k + (γ·tr(C_k)/d + ρ)·I.

    Each is None, one number, or one for each covariance. The unit of a feature is its pooled
    within-class standard deviation or, without `standardize`, the root of their mean square.
    """

    pooling: ArrayLike | None = None
    shrinkage: ArrayLike | None = None
    ridge: ArrayLike | None = None
    standardize: bool = static(default=True)

    limits: ClassVar[dict[str, Range]] = {"pooling": SHARE, "shrinkage": SHARE, "ridge": AMOUNT}
    requirement: ClassVar[str] = "its shares must lie between 0 and 1, and no ridge be negative."

    def settings(self, count: int, dtype: Any) -> list[Array]:
        """λ, γ and ρ for each of `count` covariances; NaN where they are out of range."""
        settings = []
        for name, limits in self.limits.items():
            value = 0 if getattr(self, name) is None else one_number(getattr(self, name), (count,))
            settings.append(limits.or_nan(jnp.full(count, jnp.asarray(value), dtype)))
        return settings

    def __call__(self, moments: Moments) -> Moments:
        pooling, shrinkage, ridge = self.settings(len(moments.shrinkage), moments.shrinkage.dtype)
        unit = moments.unit(self.standardize)
        if self.pooling is not None:
            borrowed = pooling * moments.divisors.sum()
            shares = divide(borrowed, (1 - pooling) * moments.by_group(moments.divisors) + borrowed)
            moments = _pooling_exactly(lambda own: own.pool(shares), moments)
        if self.shrinkage is not None:
            moments = moments.shrink(shrinkage, unit)
        if self.ridge is not None:
            moments = moments.replace(covariance=moments.covariance.add_diagonal(ridge, unit))
        return moments.replace(shrinkage=nan_if(jnp.isnan(pooling), shrinkage + ridge))

    def leave_one_out(self, intensity: Array | None) -> Self:
        return self


@pytree
class Friedman:
    """Regularised discriminant analysis (Friedman 1989).

    It is `LinearShrinkage` without a ridge: each covariance is blended with the pooled one, and
    shrunk toward a multiple of the identity. With `standardize`, the features' units do not matter.
    Without it, this is the paper's rule.
    """

    pooling: ArrayLike
    shrinkage: ArrayLike
    standardize: bool = static(default=True)

    requirement: ClassVar[str] = "pooling and shrinkage must lie between 0 and 1."

    def __call__(self, moments: Moments) -> Moments:
        return Friedman.leave_one_out(self, None)(moments)

    def leave_one_out(self, intensity: Array | None) -> LinearShrinkage:
        shares = one_number(self.pooling), one_number(self.shrinkage)
        return LinearShrinkage(*shares, standardize=self.standardize)


@pytree
class Ridge:
    """Add `amount` times the pooled within-class variances to each covariance's diagonal.

    Without `standardize`, every column gets `amount` times the mean of those variances.
    """

    amount: ArrayLike
    standardize: bool = static(default=True)

    requirement: ClassVar[str] = "amount must be finite and not negative."

    def __call__(self, moments: Moments) -> Moments:
        return Ridge.leave_one_out(self, None)(moments)

    def leave_one_out(self, intensity: Array | None) -> LinearShrinkage:
        return LinearShrinkage(ridge=one_number(self.amount), standardize=self.standardize)


@pytree
class TowardPooled:
    """Shrink each class's covariance S_k toward the pooled one S, which is itself shrunk:

        Σ_k = (1−s)·S_k + s·((1−γ)·S + γ·(tr S/d)·I),   for s = `share` and γ = `shrinkage`.

    Unlike `Friedman`'s, the target is the same for all classes, so the size of a class with few
    rows is not taken on trust. `standardize` is as there.
    """

    share: ArrayLike
    shrinkage: ArrayLike
    standardize: bool = static(default=True)

    requirement: ClassVar[str] = "share and shrinkage must lie between 0 and 1."

    def __call__(self, moments: Moments) -> Moments:
        share, shrinkage = (
            SHARE.or_nan(jnp.full_like(moments.shrinkage, one_number(value)))
            for value in (self.share, self.shrinkage)
        )
        unit, added = moments.unit(self.standardize), share * shrinkage
        level = mean_variance(moments.pooled(), unit)
        pooled = _pooling_exactly(lambda own: own.pool(divide(share - added, 1 - added)), moments)
        covariance = pooled.covariance.scaled(1 - added).add_diagonal(added * level, unit)
        return moments.replace(covariance=covariance, shrinkage=added)


def _held_intensity(rule: Any, intensity: Array | None) -> LinearShrinkage | None:
    """Without a row, the intensity stays that of all the rows."""
    if intensity is None:
        return None
    return LinearShrinkage(shrinkage=intensity, standardize=rule.standardize)


@pytree
class LedoitWolf:
    """Shrink toward a multiple of the identity by the intensity of Ledoit and Wolf (2004).

    It works on each class's residuals, or the pooled ones if `shared`. They are standardised unless
    `standardize` is False. It needs `fit` for their fourth moments; `estimate` takes `OAS`.
    """

    standardize: bool = static(default=True)

    needs_rows: ClassVar[bool] = True
    leave_one_out = _held_intensity

    def __call__(self, moments: Moments) -> Moments:
        to_likelihood = divide(moments.by_group(moments.divisors), moments.by_group(moments.counts))
        sample, rows = moments.covariance.scaled(to_likelihood), moments.by_group(moments.rows)
        unit = moments.unit(self.standardize)
        return moments.shrink(identity_intensity(sample, unit, rows, moments.fourth), unit)


@pytree
class OAS:
    """Shrink toward a multiple of the identity by the oracle-approximating intensity.

    The rule is that of Chen, Wiesel, Eldar and Hero (2010) in scikit-learn's form, on each class's
    residuals, or the pooled ones if `shared`. They are standardised unless `standardize` is False.
    """

    standardize: bool = static(default=True)

    leave_one_out = _held_intensity

    def __call__(self, moments: Moments) -> Moments:
        rows, unit = moments.by_group(moments.rows), moments.unit(self.standardize)
        return moments.shrink(identity_intensity(moments.covariance, unit, rows), unit)


@pytree
class ShrunkenCentroids:
    """Nearest shrunken centroids (Tibshirani, Hastie, Narasimhan and Chu 2002).

    With s_j the pooled within-class standard deviations and s₀ their median, each class mean moves
    toward the overall mean by `threshold`·√(1/n_k − 1/n)·(s_j + s₀), and stops there. Each variance
    grows by (s_j + s₀)² − s_j². With `covariance="diagonal", shared=True`, this is R's pamr.
    `params.surviving_features` marks the columns whose means still differ.
    """

    threshold: ArrayLike

    limits: ClassVar[dict[str, Range]] = {"threshold": AMOUNT}
    requirement: ClassVar[str] = "threshold must be finite and not negative."

    def __call__(self, moments: Moments) -> Moments:
        threshold = AMOUNT.or_nan(jnp.full_like(moments.shrinkage, one_number(self.threshold)))
        errors, growth = centroid_errors(moments)
        return moments.replace(
            offsets=shrunken(moments.offsets, moments.centre()[None], threshold[0] * errors),
            covariance=moments.covariance.add_diagonal(jnp.ones_like(threshold), growth),
            shrinkage=threshold,
        )


def shrunken(means: Array, centre: Array, steps: Array) -> Array:
    """The means, moved toward the centre by these steps, and no further than to it."""
    gaps = means - centre
    return centre + jnp.sign(gaps) * jnp.maximum(jnp.abs(gaps) - steps, 0)


def centroid_errors(moments: Moments) -> tuple[Array, Array]:
    """What a threshold of 1 takes off each centroid `(K, d)`, and each variance's growth `(d,)`."""
    sds = sqrt(moments.pooled().variances()[0])
    typical = jnp.nan_to_num(jnp.nanmedian(jnp.where(moments.varying, sds, jnp.nan)))
    errors = sqrt(divide(1, moments.rows) - 1 / moments.rows.sum())
    growth = jnp.where(moments.varying, typical * (2 * sds + typical), 0)
    return jnp.outer(errors, sds + typical), growth
