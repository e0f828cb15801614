"""Draws from any model."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from gdajax._base.arrays import Data, as_array, on_host
from gdajax._base.checks import check_class_prior, check_count, first_index
from gdajax._base.padding import (
    COPIED_CELLS,
    for_padding,
    lengthened,
    may_pad,
    shortened,
    standard_size,
)
from gdajax._base.programs import is_eager, jit, jit_with
from gdajax._base.rows import class_numbers
from gdajax.models import Model, check_model
from gdajax.models.discriminant import class_probabilities


def sample(
    key: Array, model: Model, n: int, *, class_prior: Data | None = None
) -> tuple[Float[Array, "n d"], Int[Array, " n"]]:
    """`n` labels from the class prior, and a row from each one's class.

    Example:
        >>> import gdajax as gda
        >>> params = gda.from_moments([[0.0, 0.0], [3.0, 0.0]], [1.0, 2.0], covariance="spherical")
        >>> x, y = sample(jax.random.key(0), params, 100)
        >>> x.shape, y.shape
        ((100, 2), (100,))
    """
    check_model(model)
    prior = check_class_prior(class_prior, model.num_classes)
    count = check_count(n, "n", least=0)
    x, y = _sample(key, model, prior, _standard_count(key, model, count))
    return shortened(x, (count,)), shortened(y, (count,))


def sample_features(key: Array, model: Model, y: Data) -> Float[Array, "... d"]:
    """A row from the class of each label in `y`, for a design with fixed class sizes."""
    check_model(model)
    labels = class_numbers(for_padding(as_array(y, "y")), model.num_classes)
    if on_host(labels) and first_index(np.asarray(labels) < 0) is not None:
        raise ValueError(f"y must hold class numbers in 0..{model.num_classes - 1}.")
    size = _standard_count(key, model, labels.size)
    if size == labels.size or not may_pad(labels):
        return _sample_features(key, model, labels)
    rows = _sample_features(key, model, lengthened(np.asarray(labels).ravel(), size))
    return shortened(rows, labels.shape)


def _standard_count(key: Array, model: Model, count: int) -> int:
    """How many rows to draw for the sake of the first `count`, so that counts share a program."""
    small = is_eager() and 1 < count <= COPIED_CELLS // model.num_features
    pads = small and keeps_first_draws(key, model)
    return standard_size(count, model.num_features) if pads else count


def keeps_first_draws(key: Array, model: Model | None = None) -> bool:
    """Whether a longer draw with this key, and from this model, begins with the shorter one."""
    own = model is None or type(model).__module__.startswith("gdajax.")
    return own and jax.threefry_partitionable.value and jax.random.key_impl(key) == "threefry2x32"


@jit_with(3)
def _sample(key: Array, model: Model, class_prior: Array | None, n: int) -> tuple[Array, Array]:
    label_key, row_key = jax.random.split(key)
    prior = class_probabilities(model, class_prior)
    ends = jnp.cumsum(prior)
    # A point in (0, total] never lands in a class of probability 0.
    points = ends[-1] * (1 - jax.random.uniform(label_key, (n,), prior.dtype))
    y = jnp.searchsorted(ends, points, method="compare_all" if len(ends) <= 32 else "scan")
    y = jnp.where(jnp.isnan(ends[-1]), -1, y).astype(jnp.int32)
    return _sample_features(row_key, model, y), y


@jit
def _sample_features(key: Array, model: Model, y: Array) -> Array:
    flat = jnp.maximum(y.ravel(), 0)
    rows = model.origin.place(model.draw(key, flat))
    rows = jnp.where(((y.ravel() >= 0) & model.present[flat])[:, None], rows, jnp.nan)
    return rows.reshape(*y.shape, model.num_features)
