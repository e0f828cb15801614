"""The two forms of a truth: a model, which is traced, and a sampling function, which is static."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from gdajax.models import Model, check_model, uncalibrated
from gdajax.scoring.sampling import sample

type Sampler = Callable[[Array, int], tuple[Any, Any]]
type Truth = Model | Sampler


def split_truth(truth: Truth) -> tuple[Model | None, Sampler | None]:
    """The model that draws the rows, or the sampling function, with None for the other."""
    if isinstance(truth, Model):
        check_model(truth)
        return uncalibrated(truth), None
    if not callable(truth):
        raise TypeError(
            f"truth must be a model or a function (key, n) -> (x, y), not {type(truth).__name__}."
        )
    return None, truth


def draw(key: Array, model: Model | None, sampler: Sampler | None, n: int) -> tuple[Array, Array]:
    """`n` labelled rows from whichever of the two is given."""
    if model is not None:
        return sample(key, model, n)
    assert sampler is not None
    x, y = map(jnp.asarray, sampler(key, n))
    if x.ndim != 2 or len(x) != n or y.shape != (n,):
        raise ValueError(
            f"A sampling function must return x of shape ({n}, d) and y of shape ({n},) when asked "
            f"for {n} rows, not {x.shape} and {y.shape}."
        )
    return x, y
