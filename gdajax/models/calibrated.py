"""A classifier whose posteriors are tempered, and perhaps averaged over several models."""

import functools
from dataclasses import replace
from typing import Any, Self

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from gdajax._base.origin import Origin
from gdajax._base.pytree import pytree, static
from gdajax._kernels.arithmetic import log
from gdajax._kernels.control import waiting_for
from gdajax._kernels.distances import Scorer
from gdajax._kernels.softmax import log_sum_exp
from gdajax.models.base import Model, check_model
from gdajax.models.discriminant import plus_log_prior
from gdajax.models.gaussian import Params
from gdajax.models.student import Student


def tempered_ratios(
    scores: Float[Array, "n k"], temperature: Array, prior: Float[Array, " k"]
) -> Float[Array, "n k"]:
    """log p(k | x)/π_k, where p(k | x) is in proportion to π_k·exp(scores_k/T)."""
    possible = scores != -jnp.inf
    gaps = jnp.where(possible, scores - lax.stop_gradient(scores.max(1, keepdims=True)), 0)
    tempered = jnp.where(possible, gaps / temperature, -jnp.inf)
    return tempered - log_sum_exp(tempered + log(prior)[None])[:, None]


def with_floor(ratios: Array, floor: Array) -> Array:
    """Those ratios, once the share `floor` of the posterior is replaced by the prior."""
    return jnp.logaddexp(ratios + jnp.log1p(-floor), log(floor))


def with_tails(member: Model, df: float | None) -> Model:
    """The member itself or, given `df`, Student-t classes with its means and matrices."""
    if df is None:
        return member
    assert isinstance(member, Params)
    return Student(member, jnp.full_like(member.class_prior, df))


@pytree
class Calibrated(Model):
    """What `select.best` and `calibration.calibrate` return. Its posterior is

        p(k | x) = (1 − ε)·Σ_j w_j·p_j(k | x) + ε·π_k,   p_j(k | x) ∝ π_k·f_j(x | k)^(1/T_j),

    for members j with class densities f_j. All else is the first member's, the `base`: read-outs
    such as `means`, geometry, draws and the density p(x). The likelihood p(x | k) follows from that
    density and this posterior.
    """

    members: tuple[Model, ...]
    temperatures: Float[Array, "*batch members"]
    shares: Float[Array, "*batch members"]
    """The weights w_j, which sum to 1."""
    floor: Float[Array, "*batch"]
    """ε."""
    df: tuple[float | None, ...] = static()
    """For each member, None, or the degrees of freedom of t classes in place of its Gaussians."""

    @property
    def base(self) -> Any:
        """The first member, uncalibrated."""
        return self.members[0]

    @property
    def origin(self) -> Origin:  # type: ignore[override]
        return self.members[0].origin

    @property
    def class_prior(self) -> Float[Array, "*batch k"]:  # type: ignore[override]
        return self.members[0].class_prior

    @property
    def present(self) -> Bool[Array, "*batch k"]:
        return self.members[0].present

    def check_reweighting(self) -> None:
        self.members[0].check_reweighting()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or "members" not in vars(self):
            raise AttributeError(f"A Calibrated has no attribute {name!r}.")
        return getattr(self.members[0], name)

    def scorer(self, *, relative: bool) -> Scorer:
        scorers = [member.scorer(relative=True) for member in self._scoring()]

        def ratios(x: Array) -> Array:
            parts: list[Array] = []
            for j, (member, scorer) in enumerate(zip(self.members, scorers, strict=True)):
                rows = member.origin.rebase(x, self.origin) if j else x
                rows = waiting_for(parts[-1] if j else self.members[1:][-1:], rows)
                own = tempered_ratios(scorer(rows), self.temperatures[j], self.class_prior)
                parts.append(own + log(self.shares[j]))
            return with_floor(functools.reduce(jnp.logaddexp, parts), self.floor)

        if relative:
            return ratios
        densities, add_prior = self.base.scorer(relative=False), plus_log_prior(self, None)
        return lambda x: ratios(x) + log_sum_exp(add_prior(densities(x)))[:, None]

    def _scoring(self) -> list[Model]:
        return [with_tails(*pair) for pair in zip(self.members, self.df, strict=True)]

    def scoring_cost(self) -> int:
        return max(member.scoring_cost() for member in self.members) + 2 * self.num_classes

    def marginal(self, observed: Array) -> Self:
        members: list[Model] = []
        for member in self.members:
            members.append(member.marginal(waiting_for(members[-1:], observed)))
        return replace(self, members=tuple(members))

    def draw(self, key: Array, y: Array) -> Array:
        return self.members[0].draw(key, y)

    def __repr__(self) -> str:
        return f"Calibrated({', '.join(map(repr, self.members))})"


def uncalibrated(model: Any) -> Any:
    """The `base` of a `Calibrated`, and anything else as it is."""
    return uncalibrated(model.base) if isinstance(model, Calibrated) else model


def linear_member(model: Any) -> Any:
    """A `Calibrated`'s first Gaussians that share a covariance, or else `uncalibrated(model)`."""
    members = model.members if isinstance(model, Calibrated) else ()
    return next((m for m in members if isinstance(m, Params) and m.shared), uncalibrated(model))


def location_and_scale(model: Any) -> tuple[Params, Array | None]:
    """`gaussian_fit` and None; or a `Student`'s centres and scales, and its degrees of freedom."""
    base = uncalibrated(model)
    if not isinstance(base, Student):
        return gaussian_fit(base), None
    check_model(base)
    return base.params, base.df


def gaussian_fit(model: Any, *, shared: bool = False) -> Params:
    """One `Params` without batch axes: the model itself, or the base of a `Calibrated`.

    With `shared`, a member that has one covariance for all classes is preferred.
    """
    params: Params = linear_member(model) if shared else uncalibrated(model)
    check_model(params, Params)
    return params
