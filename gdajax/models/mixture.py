"""A classifier whose classes are mixtures of Gaussians."""

from dataclasses import replace
from typing import Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from gdajax._base.arrays import Data, aligned, on_host
from gdajax._base.checks import check_class_prior, rescaled
from gdajax._base.frames import column_names, numbering, row_labels
from gdajax._base.origin import Origin
from gdajax._base.pytree import pytree, static
from gdajax._kernels.arithmetic import divide, log
from gdajax._kernels.distances import Scorer
from gdajax.kinds import KindLike
from gdajax.models.base import Model, check_model, describe, normalise_prior
from gdajax.models.gaussian import Params
from gdajax.models.student import Student

type Sharing = bool | Literal["class"]
"""A covariance for each component (False), for each class (`"class"`), or one for all (True)."""


@pytree
class Mixture(Model):
    """Class k has prior π_k and density Σ_m w_km·N(μ_km, Σ_km).

    Build it with `fit_mixture` or `Mixture.of`. Every class has M places for components, and the
    unused ones have weight 0. The read-outs also work with leading batch axes.
    """

    components: Params | Student
    """The K·M Gaussians; component m of class k is number k·M + m. Their own prior is not read.
    From `bayes.gibbs` with `df=`, they are t densities."""
    mixing: Float[Array, "*batch k m"]
    """The weights w_km. They sum to 1 in each class, or to 0 in a class that had no rows."""
    class_prior: Float[Array, "*batch k"]
    shared: Sharing = static(default=False)
    """How the fit tied the covariances. With `"class"`, `components` holds repeats."""

    @classmethod
    def of(cls, components: Params, mixing: Data, *, class_prior: Data | None = None) -> Self:
        """The mixture of known components, such as `from_moments` gives.

        Args:
            components: K·M Gaussians, class by class.
            mixing: `(K, M)`, normalised here within each class.
            class_prior: `(K,)`, normalised here; equal by default.

        Example:
            >>> import gdajax as gda
            >>> parts = gda.from_moments([[-4.0], [4.0], [0.0], [0.0]], [[1.0]], shared=True)
            >>> model = Mixture.of(parts, [[1, 1], [1, 0]])
            >>> gda.predict(model, [[-3.0], [0.0], [3.0]]).tolist()
            [0, 1, 0]
        """
        check_model(components, Params)
        orders = numbering(row_labels(mixing)), numbering(column_names(mixing))
        given, dtype = rescaled(aligned(mixing, "mixing", *orders)), components.offsets.dtype
        if given.ndim != 2 or given.size != components.num_classes:
            raise ValueError(
                f"mixing must have shape (K, M) with K·M = {components.num_classes}, the number of "
                f"components, not {given.shape}."
            )
        if on_host(given) and not (np.all((given >= 0) & (given < np.inf)) and np.any(given)):
            raise ValueError("mixing must be finite and not negative, and not all zero.")
        weights = jnp.asarray(given, dtype)
        weights = jnp.where(components.present.reshape(given.shape), weights, 0)
        weights = jnp.where((weights >= 0).all(), weights, jnp.nan)
        totals, prior = weights.sum(1), check_class_prior(class_prior, len(given))
        shares = jnp.ones_like(totals) if prior is None else jnp.asarray(prior)
        shares = normalise_prior(shares, totals != 0, dtype)
        return cls(components, divide(weights, totals[:, None]), shares, components.shared)

    @property
    def origin(self) -> Origin:  # type: ignore[override]
        return self.components.origin

    @property
    def kind(self) -> KindLike:
        """The structure of the covariances."""
        return self.components.kind

    @property
    def component_params(self) -> Params:
        """The components as Gaussians: for t densities, their centres and scale matrices."""
        return self.components.params if isinstance(self.components, Student) else self.components

    def with_component_params(self, params: Params) -> Self:
        """The same mixture, with these as its `component_params`."""
        own = self.components
        parts = replace(own, params=params) if isinstance(own, Student) else params
        return replace(self, components=parts)

    def by_class(self, values: Array) -> Array:
        """Values of the components, `(*batch, K·M, ...)`, as `(*batch, K, M, ...)`."""
        return values.reshape(*self.mixing.shape, *values.shape[self.mixing.ndim - 1 :])

    @property
    def means(self) -> Float[Array, "*batch k m d"]:
        """The components' means in the user's units."""
        return self.by_class(self.components.means)

    @property
    def covariances(self) -> Float[Array, "*batch k m d d"]:
        """The components' covariances as dense matrices, built on request."""
        return self.by_class(self.components.covariances)

    @property
    def variances(self) -> Float[Array, "*batch k m d"]:
        """The diagonals of the covariances."""
        return self.by_class(self.components.variances)

    @property
    def shrinkage(self) -> Float[Array, "*batch k m"]:
        """The regularizer's intensity; 0 without one."""
        return self.by_class(self.component_params.shrinkage)

    @property
    def fallback(self) -> Float[Array, "*batch k m"]:
        """The share of each covariance that was replaced because a whole class was singular."""
        return self.by_class(self.component_params.fallback)

    @property
    def num_components(self) -> Int[Array, "*batch k"]:
        """How many components of each class have weight."""
        return (self.mixing > 0).sum(-1)

    @property
    def present(self) -> Array:
        return (self.mixing != 0).any(-1)

    def component_scorer(self, *, relative: bool) -> Scorer:
        """A function from centred rows to log w_km + log N(x; μ_km, Σ_km), `(n, K, M)`."""
        scorer = self.components.scorer(relative=relative)
        # Any finite weights will do for a class without rows, and they keep gradients finite.
        weights = log(jnp.where(self.present[:, None], self.mixing, 1))[None]
        return lambda x: scorer(x).reshape(len(x), *self.mixing.shape) + weights

    def scorer(self, *, relative: bool) -> Scorer:
        scorer = self.component_scorer(relative=relative)
        return lambda x: jax.nn.logsumexp(scorer(x), -1)

    def scoring_cost(self) -> int:
        return self.components.scoring_cost()

    def marginal(self, observed: Array) -> Self:
        return replace(self, components=self.components.marginal(observed))

    def draw(self, key: Array, y: Array) -> Array:
        component_key, row_key = jax.random.split(key)
        chosen = jax.random.categorical(component_key, log(self.mixing)[y]).astype(y.dtype)
        return self.components.draw(row_key, y * self.mixing.shape[1] + chosen)

    def __repr__(self) -> str:
        shape: tuple[int, ...] = getattr(self.mixing, "shape", ())
        if len(shape) < 2:
            return "Mixture()"
        means = jax.ShapeDtypeStruct((*shape[:-1], self.num_features), self.mixing.dtype)
        details = [f"{shape[-1]} components", f"covariance={self.kind!r}"]
        details.append(f"shared={self.shared!r}")
        details += ["Student t"] * isinstance(self.components, Student)
        return describe("Mixture", means, *details)
