"""The parameters of a Gaussian classifier."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from gdajax._base.checks import check_memory
from gdajax._base.origin import Origin
from gdajax._base.programs import is_traced, jit
from gdajax._base.pytree import pytree, static
from gdajax._kernels.control import branch
from gdajax._kernels.distances import Polynomial, Scorer
from gdajax.covariance import Factor, FullFactor, Support
from gdajax.covariance.dependence import drop_dependent
from gdajax.kinds import KindLike
from gdajax.models.base import Model, describe
from gdajax.models.discriminant import Gaussians
from gdajax.models.sample import Sample, guessed_sample

NOT_FITTED = -1.0


@pytree
class Digits:
    """What a float64 model lost in being rounded to float32, where that would change its scores."""

    offsets: Float[Array, "*batch k d"]
    whitening: Float[Array, "*batch g d d"] | None

    def added_to(self, params: "Params") -> "Params":
        """The float64 model. If it has changed since, these are no more than rounding to it."""
        factor, offsets = params.factor, params.offsets
        lost: Any = self.whitening
        if isinstance(factor, FullFactor) and np.shape(lost) == factor.whitening.shape:
            factor = replace(factor, whitening=factor.whitening + lost)
        offsets = offsets + self.offsets if self.offsets.shape == offsets.shape else offsets
        return replace(params, offsets=offsets, factor=factor, digits=None)


@pytree
class Params(Model):
    """Class k has prior π_k and density N(μ_k, Σ_k). Build it with `fit` or `from_moments`.

    The read-outs also work with leading batch axes, as `vmap` gives them.
    """

    origin: Origin
    offsets: Float[Array, "*batch k d"]
    """The means, measured from `origin`. A class with no rows sits at the overall mean."""
    factor: Factor
    class_prior: Float[Array, "*batch k"]
    counts: Float[Array, "*batch k"]
    """The total weight of each class's training rows; −1 if the model was not fitted to rows."""
    shrinkage: Float[Array, "*batch k"]
    """The regularizer's intensity; 0 without one."""
    fallback: Float[Array, "*batch k"]
    """The share of each covariance that was replaced because the estimate was singular."""
    cause: Float[Array, "*batch k"]
    """Why each class was singular, as 1 to 3 (`diagnose` says it in words); 0 if it was not."""
    sample: Float[Array, "*batch k 6"]
    """How precise the estimates are, for `outliers.p_values`; 0 if they are taken as known."""
    kind: KindLike = static()
    shared: bool = static()
    digits: Digits | None = None
    """Set only for ill-conditioned data that came with more digits than float32 has."""

    @classmethod
    def assemble(
        cls,
        origin: Origin,
        offsets: Array,
        factor: Factor,
        class_prior: Array,
        kind: KindLike,
        shared: bool,
    ) -> Self:
        """A model that comes from no fit, out of parts that are known to be valid."""
        zeros = jnp.zeros_like(class_prior)
        counts = zeros + NOT_FITTED
        sample = jnp.stack([zeros] * len(Sample._fields), -1)
        record = counts, zeros, zeros, zeros, sample
        return cls(origin, offsets, factor, class_prior, *record, kind, shared)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "sample" not in state:  # It was pickled by a gdajax that did not have the field.
            vars(self)["sample"] = guessed_sample(state)

    @property
    def means(self) -> Float[Array, "*batch k d"]:
        """The class means in the user's units."""
        return self.origin.place(self.offsets)

    @property
    def covariances(self) -> Float[Array, "*batch k d d"]:
        """Dense covariance matrices, built on request. Dropped columns make them singular."""
        check_memory(
            f"Dense covariances of {self.num_features:,} features",
            self.offsets.size * self.num_features // 2,
            self.offsets.dtype,
            "Scoring does not need them, and params.variances gives their diagonals.",
        )
        return _covariances(self)

    @property
    def variances(self) -> Float[Array, "*batch k d"]:
        """The diagonals of the covariances."""
        return _variances(self)

    @property
    def kept_features(self) -> Bool[Array, "*batch d"]:
        """False for the columns that were dropped as constant or as combinations of others."""
        return self.factor.support.kept

    @property
    def surviving_features(self) -> Bool[Array, "*batch d"]:
        """The columns in which the class means differ: those that `ShrunkenCentroids` spared."""
        return (self.offsets != self.offsets[..., :1, :]).any(-2)

    @property
    def present(self) -> Array:
        return self.counts != 0

    @property
    def gaussians(self) -> Gaussians:
        """The class densities, for rows that are measured from `origin`."""
        return Gaussians(self.offsets, self.factor, self.shared, Sample.unpack(self.sample).rows)

    def scorer(self, *, relative: bool) -> Scorer:
        return self.gaussians.log_densities(relative=relative)

    def polynomial(self, zero: Array) -> Polynomial | None:
        return self.gaussians.polynomial(zero)

    def pooled(self, shares: Float[Array, " k"]) -> Self:
        """The same means, with Σ_k shares_k·Σ_k as the covariance of every class."""
        if self.shared:
            return self
        covariance = self.factor.covariance().pooled(shares).compacted()
        return replace(self, factor=covariance.factor(self.factor.support)[0], shared=True)

    def scoring_cost(self) -> int:
        if self.shared:
            return min(self.num_features, 2**13) + self.num_classes
        return self.factor.distance_cost()

    def marginal(self, observed: Array) -> Self:
        whole = self.factor.support
        support = whole.without(~observed)

        def regroup() -> Support:
            # A dropped copy of a column stands in for it when the column itself is missing.
            covariance = self.factor.covariance()
            groups = 1 if self.shared else self.num_classes
            pooled = covariance.pooled(jnp.full(groups, 1 / groups, self.offsets.dtype))
            mask = jnp.where(whole.dependent & observed, 1, support.mask)
            candidates = replace(support, mask=mask)
            none = jnp.zeros_like(self.offsets[:1])
            return drop_dependent(pooled, none, candidates, self.origin.rounding())

        if whole.combinations is not None:
            support = branch(whole.dependent, regroup, lambda: support)
        offsets = jnp.where(observed[None], self.offsets, 0)
        return replace(self, offsets=offsets, factor=self.factor.refactor(support))

    def draw(self, key: Array, y: Array) -> Array:
        return self.offsets[y] + self.factor.draw(key, y)

    def __repr__(self) -> str:
        details = [f"covariance={self.kind!r}", f"shared={self.shared}"]
        if isinstance(self.fallback, Array) and self.fallback.ndim == 1 and not is_traced(self):
            if dropped := int((np.asarray(self.factor.support.mask) < 0.5).sum()):
                details.append(f"{dropped} dropped")
            for name in ("shrinkage", "fallback"):
                if largest := float(np.max(np.asarray(getattr(self, name)))):
                    details.append(f"{name}≤{largest:.2g}")
        return describe("Params", self.offsets, *details)


def over_batch[T](function: Callable[[Any], T], model: Model) -> T:
    """Apply a function of one model over all of a model's batch axes."""
    for _ in model.origin.high.shape[:-1]:
        function = jax.vmap(function)
    return function(model)


@jit
def _covariances(params: Params) -> Array:
    dense = over_batch(lambda one: one.factor.covariance().dense(), params)
    return jnp.broadcast_to(dense, (*params.offsets.shape, params.num_features))


@jit
def _variances(params: Params) -> Array:
    variances = over_batch(lambda one: one.factor.covariance().variances(), params)
    return jnp.broadcast_to(variances, params.offsets.shape)
