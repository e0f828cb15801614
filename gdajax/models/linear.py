"""A classifier that is given by its linear discriminants, and has no density."""

from dataclasses import replace
from typing import Any, NoReturn, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from gdajax._base.arrays import AnyArray, Data, aligned, float_type
from gdajax._base.checks import check_class_prior, check_representable
from gdajax._base.faults import Faults
from gdajax._base.frames import column_names, numbering, row_labels
from gdajax._base.origin import Origin, with_names
from gdajax._base.programs import jit
from gdajax._base.pytree import pytree, static
from gdajax._kernels.arithmetic import matmul
from gdajax._kernels.distances import Scorer
from gdajax.models.base import Model, describe, normalise_prior

# Where products cancel an intercept this large, float32 moves a score by about 1e-5.
LARGE_INTERCEPT = 100.0


def _refuse(what: str) -> NoReturn:
    raise TypeError(
        f"A Linear model, from from_linear, has posteriors and no density, so it {what}. Use a "
        "model from fit or from_moments."
    )


@pytree
class Linear(Model):
    """log p(k | x) = log_softmax(x @ weights.T + intercepts). Build it with `from_linear`."""

    origin: Origin
    """Zero, with the column names."""
    weights: Float[Array, "*batch k d"]
    intercepts: Float[Array, "*batch k"]
    class_prior: Float[Array, "*batch k"]
    """The prior that the intercepts already hold; equal unless it was `stated`."""
    digits: Float[Array, "*batch k columns"] | None
    """What float32 took from float64 weights and intercepts, if that would change the scores."""
    stated: bool = static()

    @property
    def present(self) -> Array:
        return self.intercepts != -jnp.inf

    def scorer(self, *, relative: bool) -> Scorer:
        if not relative:
            _refuse("has no likelihood")
        levels = self.intercepts - jnp.log(jnp.where(self.present, self.class_prior, 1))
        return lambda x: matmul(x, self.weights.T) + levels[None]

    def marginal(self, observed: Array) -> NoReturn:
        _refuse("needs every column, and takes no observed=")

    def draw(self, key: Array, y: Array) -> NoReturn:
        _refuse("cannot be sampled, or serve as a truth")

    def check_reweighting(self) -> None:
        if not self.stated:
            raise ValueError(
                "class_prior= replaces the prior that the intercepts hold, which is not known. "
                "Give from_linear that one as its class_prior: usually the training rows' shares."
            )

    def scoring_cost(self) -> int:
        return min(self.num_features, 2**13) + self.num_classes

    def with_digits(self) -> Self:
        """A float64 copy of a float32 model, with what the rounding took put back."""
        if self.digits is None:
            return self
        weights, intercepts = self.digits[..., :-1], self.digits[..., -1]
        whole = {"weights": self.weights + weights, "intercepts": self.intercepts + intercepts}
        return replace(self, digits=None, **whole)  # type: ignore[arg-type]

    def __repr__(self) -> str:
        return describe("Linear", self.weights)


def _lost_digits(weights: Any, intercepts: Any) -> Any:
    """`Linear.digits` for host arrays."""
    table = np.concatenate([weights, intercepts[..., None]], -1, dtype=np.float64)
    table = np.where(np.isfinite(table), table, 0)
    large = np.abs(table[..., -1]).max() > LARGE_INTERCEPT
    return (table - table.astype(np.float32)).astype(np.float32) if large else None


def keeping_digits(model: Linear) -> Linear:
    """A float64 host model, ready to be rounded to float32."""
    return replace(model, digits=_lost_digits(model.weights, model.intercepts))


def from_linear(weights: Data, intercepts: Data, *, class_prior: Data | None = None) -> Linear:
    """The classifier with log-posteriors log_softmax(x @ weights.T + intercepts).

    It has no density, so whatever needs one refuses it. Series are matched to a dataframe of
    weights by their labels. Its rows are the classes in order, unless its index holds the class
    numbers in another order.

    Args:
        weights: `(K, d)`. For two classes, `(d,)` or `(1, d)` are those of the log-odds of class 1,
            as scikit-learn's `coef_`.
        intercepts: `(K,)`, in which −inf rules a class out; or one number for the log-odds.
        class_prior: `(K,)`, the prior under which the rule was made. It changes no posterior.
            Scoring needs it in order to take another `class_prior=` in its place.

    Example:
        >>> import gdajax as gda
        >>> model = from_linear([2.0, 0.0], -1.0)
        >>> gda.predict_proba(model, [0.5, 7.0]).tolist()
        [0.5, 0.5]
    """
    names, labels = column_names(weights), None
    if len(getattr(weights, "shape", ())) != 1:
        labels = numbering(row_labels(weights))
    slopes = aligned(weights, "weights", labels, None)
    if slopes.ndim not in (1, 2) or 0 in slopes.shape:
        raise ValueError(f"weights must have shape (K, d) or (d,), not {slopes.shape}.")
    slopes = slopes.reshape(-1, slopes.shape[-1])
    odds, num_classes = len(slopes) == 1, max(len(slopes), 2)
    classes = labels if labels and not odds else tuple(range(num_classes))
    levels = aligned(intercepts, "intercepts", classes)
    if levels.shape != (len(slopes),) and not (odds and levels.ndim == 0):
        raise ValueError(
            f"With weights of shape {slopes.shape}, intercepts must have shape ({len(slopes)},), "
            f"not {levels.shape}."
        )
    levels = levels.reshape(-1)
    if set(row_labels(class_prior) or ()) == set(classes):
        class_prior = aligned(class_prior, "class_prior", classes)
    prior = check_class_prior(class_prior, num_classes)
    dtype = float_type(slopes if slopes.dtype.kind == "f" else levels)
    digits = None
    if isinstance(slopes, np.ndarray) and isinstance(levels, np.ndarray):
        largest = [np.abs(np.where(np.isfinite(part), part, 0)).max() for part in (slopes, levels)]
        check_representable(largest[0], "A weight", dtype)
        check_representable(max(largest[1], 1), "An intercept", dtype)
        digits = _lost_digits(slopes, levels) if dtype == np.float32 else None
    model: Linear
    model, faults = _from_linear(_narrowed(slopes, dtype), _narrowed(levels, dtype), digits, prior)
    faults.report()
    return with_names(model, names)


def _narrowed(values: AnyArray, dtype: np.dtype[Any]) -> AnyArray:
    # JAX's own cast would wrap large whole numbers.
    return values if values.dtype == dtype else values.astype(dtype)


@jit
def _from_linear(
    weights: Array, intercepts: Array, digits: Array | None, class_prior: Array | None
) -> tuple[Linear, Faults]:
    if len(weights) == 1:
        weights, intercepts = jnp.pad(weights, [(1, 0), (0, 0)]), jnp.pad(intercepts, (1, 0))
        digits = None if digits is None else jnp.pad(digits, [(1, 0), (0, 0)])
    present = intercepts != -jnp.inf
    prior = normalise_prior(present if class_prior is None else class_prior, present, weights.dtype)
    faults = Faults.of(
        {
            "The weights of class {at} are not finite.": ~jnp.isfinite(weights).all(1),
            "The intercept of class {at} is NaN or +inf.": ~(intercepts < jnp.inf),
            "Every intercept is −inf.": ~present.any(),
            "class_prior must be positive for class {at}, whose intercept is finite.": (
                present & ~(prior > 0)
            ),
        }
    )
    zero = jnp.zeros_like(weights[0])
    parts = faults.spoil((weights, intercepts, prior))
    return Linear(Origin(zero, zero), *parts, digits, class_prior is not None), faults
