"""What every classifier supplies, so that scoring, decisions and sampling are written once."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Self

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from gdajax._base.origin import Origin
from gdajax._kernels.distances import Polynomial


class Model(ABC):
    """Class densities and a class prior. Subclasses are pytrees with float leaves.

    A model has two attributes, as fields or properties: `origin`, from which its rows are measured,
    and `class_prior` `(K,)`. With `scorer` it can be scored, with `marginal` it takes `observed=`,
    and with `draw` it can be sampled. The methods see no batch axes.
    """

    origin: Origin
    class_prior: Array

    @abstractmethod
    def scorer(self, *, relative: bool) -> Callable[[Array], Array]:
        """A function from rows `(n, d)`, measured from `origin`, to log-densities `(n, K)`.

        With `relative`, it may leave out a term that is common to all classes, as posteriors do
        not need it. That gives the shared kinds their linear form. Work that depends on the model
        alone is done before the function is returned, since it is called for many chunks.
        """

    def marginal(self, observed: Bool[Array, " d"]) -> Self:
        """The model of the observed columns. Its rows keep all d, with 0 in the others."""
        raise TypeError(f"A {type(self).__name__} has no method marginal, so it needs whole rows.")

    def draw(self, key: Array, y: Int[Array, " n"]) -> Float[Array, "n d"]:
        """A row of each given class, measured from `origin`."""
        raise TypeError(f"A {type(self).__name__} has no method draw, so it cannot be sampled.")

    def check_reweighting(self) -> None:  # noqa: B027
        """Raise if `class_prior=` has no meaning for this model."""

    @property
    def present(self) -> Bool[Array, "*batch k"]:
        """Which classes have a density. The others get probability 0 under any prior."""
        return jnp.ones_like(self.class_prior, bool)

    def scoring_cost(self) -> int:
        """The array elements that scoring holds for each row; it sets the chunk size."""
        return self.num_classes * self.num_features

    def polynomial(self, zero: Float[Array, " d"]) -> Polynomial | None:
        """Relative log-densities as a polynomial in rows whose origin is at `zero`, if possible.

        Large inputs are then scored in one product, unless the polynomial reports cancellation.
        """
        return None

    @property
    def num_classes(self) -> int:
        return self.class_prior.shape[-1]

    @property
    def num_features(self) -> int:
        return self.origin.high.shape[-1]


def check_model(model: Any, expected: type[Model] = Model) -> None:
    """Raise unless this is one model of the expected type, without batch axes."""
    if not isinstance(model, expected):
        hint = " An iterative fit returns (model, info)." if isinstance(model, tuple) else ""
        hint = " Its uncalibrated fit is model.base." if hasattr(model, "temperatures") else hint
        raise TypeError(f"Expected a {expected.__name__}, not {type(model).__name__}.{hint}")
    if batch := model.origin.high.shape[:-1]:
        raise ValueError(
            f"The model has batch axes {batch}. Map over them with jax.vmap, for example "
            "jax.vmap(log_posterior, in_axes=(0, None))(models, x)."
        )


def normalise_prior(weights: Array, present: Bool[Array, " k"], dtype: Any) -> Float[Array, " k"]:
    """Probabilities in proportion to the weights over the present classes; NaN if they are bad."""
    weights = weights.astype(dtype)
    valid = ((weights >= 0) & jnp.isfinite(weights)).all()
    weights = jnp.where(present, weights, 0)
    return jnp.where(valid, weights / weights.sum(), jnp.nan)


def describe(name: str, offsets: Any, *details: str) -> str:
    """A one-line `repr` from an array `(*batch, K, d)`. Mapped pytrees may hold anything there."""
    shape: tuple[int, ...] = getattr(offsets, "shape", ())
    if len(shape) >= 2:
        batch = [f"batch={shape[:-2]}"] if shape[:-2] else []
        details = (
            f"{shape[-2]} classes",
            f"{shape[-1]} features",
            *details,
            str(offsets.dtype),
            *batch,
        )
    return f"{name}({', '.join(details)})"
