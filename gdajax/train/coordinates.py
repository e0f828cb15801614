"""Models as unconstrained arrays, for any optimiser.

The coordinates measure a move away from a starting model, in that model's own standard deviations.
So one learning rate suits any units, and weight decay pulls toward the start.
"""

from dataclasses import replace
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import Array

from gdajax._base.programs import jit
from gdajax._base.pytree import pytree
from gdajax._kernels.arithmetic import log, matmul, sqrt
from gdajax.covariance import FullFactor
from gdajax.kinds import kind_of
from gdajax.models import Mixture, Params, check_model, uncalibrated

type Free = dict[str, Any]
"""Real arrays under the keys `means`, `covariances`, `class_prior` and, for a mixture, `mixing`."""


def gaussians_of(model: Params | Mixture) -> Params:
    """The model itself, or a mixture's components."""
    return model.component_params if isinstance(model, Mixture) else model


def with_gaussians[M: (Params, Mixture)](model: M, **changes: Any) -> M:
    """The model with some fields of `gaussians_of(model)` changed."""
    if isinstance(model, Mixture):
        return model.with_component_params(replace(model.component_params, **changes))
    return replace(model, **changes)


def _zeros(model: Params | Mixture) -> Free:
    gaussians = gaussians_of(model)
    tied = model.mixing.shape[1] if isinstance(model, Mixture) and model.shared == "class" else 1
    like = gaussians.factor.free()
    free = {
        "means": jnp.zeros_like(gaussians.offsets),
        "covariances": jax.tree.map(lambda leaf: jnp.zeros_like(leaf[::tied]), like),
        "class_prior": jnp.zeros_like(model.class_prior),
    }
    if isinstance(model, Mixture):
        free["mixing"] = jnp.zeros_like(model.mixing)
        free["means"] = free["means"].reshape(*model.mixing.shape, -1)
    return free


def _reweighted(probabilities: Array, logits: Array) -> Array:
    """Probabilities times exp(logits), normalised on the last axis. Zeros stay zero."""
    some = (probabilities != 0).any(-1, keepdims=True)
    return jnp.where(some, jax.nn.softmax(log(jnp.where(some, probabilities, 1)) + logits), 0)


@pytree
class Constrain[M: (Params, Mixture)]:
    """A function from free coordinates to a valid model. It is a pytree, so `jit` can take it.

    Keep it out of the parameters that an optimiser updates.
    """

    start: M
    """The model at zero."""
    roots: Array
    """The means' units: Cholesky factors `(G, d, d)`, or standard deviations `(G, d)`."""

    def __call__(self, free: Free) -> M:
        return cast(M, _constrain(self, free))


@jit
def _constrain(constrain: "Constrain[Any]", free: Free) -> Any:
    start, roots = constrain.start, constrain.roots
    check_model(start)
    given, expected = (jax.tree.map(jnp.shape, tree) for tree in (dict(free), _zeros(start)))
    if given != expected:
        raise ValueError(f"The coordinates of {start} have the shapes {expected}, not {given}.")
    gaussians = gaussians_of(start)
    factor, offsets = gaussians.factor, gaussians.offsets
    free = jax.tree.map(lambda leaf: leaf.astype(offsets.dtype), dict(free))

    moves = jax.tree.map(
        lambda own, like: jnp.repeat(own, len(like) // len(own), 0),
        free["covariances"],
        factor.free(),
    )
    steps = free["means"].reshape(len(roots), -1, start.num_features)
    if isinstance(factor, FullFactor):
        steps = matmul(steps, roots.mT)
    else:
        steps = factor.support.extend(steps * roots[:, None])
    model = with_gaussians(
        start, offsets=offsets + steps.reshape(offsets.shape), factor=factor.moved(moves)
    )
    if isinstance(model, Mixture):
        model = replace(model, mixing=_reweighted(model.mixing, free["mixing"]))
    return replace(model, class_prior=_reweighted(model.class_prior, free["class_prior"]))


def trainable(model: Any) -> Any:
    """One Gaussian or mixture model. A calibration would not survive training, so it is dropped."""
    model = uncalibrated(model)
    check_model(model)
    if not isinstance(model, Params | Mixture):
        raise TypeError(f"Only a Params or a Mixture can be trained, not a {type(model).__name__}.")
    if isinstance(model, Mixture):
        check_model(model.components, Params)
    kind_of(model.kind, "train")
    return model


def unconstrain[M: (Params, Mixture)](model: M) -> tuple[Free, Constrain[M]]:
    """Coordinates for a `Params` or a `Mixture`, and the function that turns them back into one.

    The coordinates are zeros, which stand for `model`. Any real values give a valid model of the
    same kind: ties between covariances, dropped columns and empty classes all stay. With L the
    starting Cholesky factor, the mean is μ + L·free["means"], and the probabilities are in
    proportion to π·exp(free["class_prior"]).

    Example:
        >>> import gdajax as gda
        >>> free, constrain = unconstrain(gda.from_moments([[0.0], [10.0]], [[4.0]], shared=True))
        >>> free["means"] += 1
        >>> constrain(free).means.tolist()
        [[2.0], [12.0]]
    """
    return _unconstrain(trainable(model))


@jit
def _unconstrain(model: Any) -> tuple[Free, Constrain[Any]]:
    factor = gaussians_of(model).factor
    if isinstance(factor, FullFactor):
        return _zeros(model), Constrain(model, factor.cholesky())
    return _zeros(model), Constrain(model, sqrt(factor.covariance().variances()))
