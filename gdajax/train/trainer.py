"""A training loop as one `scan`, for any Optax optimiser."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from gdajax._base.arrays import Data
from gdajax._base.checks import check_count, first_index, require
from gdajax._base.faults import Faults
from gdajax._base.programs import jit_with
from gdajax._base.rows import Chunk, Rows
from gdajax._kernels.arithmetic import all_finite, divide
from gdajax.models import Mixture, Params
from gdajax.train import coordinates
from gdajax.train.losses import at_zero, centred, discriminative_loss, labelled_rows

LEARNING_RATE = 0.03
"""Where the default optimiser starts, in standard deviations a step."""


class TrainInfo(NamedTuple):
    """The course of a training run."""

    losses: Float[Array, " steps"]
    """The loss before each step, on that step's rows."""


def fit[M: (Params, Mixture)](
    model: M,
    x: Data,
    y: Data,
    *,
    loss: Callable[..., Array] = discriminative_loss,
    optimizer: Any = None,
    num_steps: int = 200,
    freeze: str | Collection[str] = (),
    weights: Data | None = None,
    batch_size: int | None = None,
    key: Array | None = None,
) -> tuple[M, TrainInfo]:
    """Improve a `Params` or a `Mixture` by gradient steps in the coordinates of `unconstrain`.

    `loss` and `optimizer` are part of the compiled program, so reuse the same objects to reuse it.
    The numbers in a `jax.tree_util.Partial` are traced instead.

    Args:
        model: the start, usually a closed-form fit.
        x: rows `(n, d)`.
        y: labels `(n,)`.
        loss: called as `loss(model, x, y, weights=weights)`, with the model and the rows moved
            together so that the model's origin is at zero.
        optimizer: any Optax optimiser, those with a line search included. By default, Adam with a
            learning rate that falls from 0.03 to 0 on a cosine.
        num_steps: the number of updates.
        freeze: parts to hold: `"means"`, `"covariances"`, `"class_prior"`, a mixture's `"mixing"`.
        weights: `(n,)`. An integer repeats a row, and 0 deletes it whatever it holds.
        batch_size: the rows drawn for each step, with replacement. By default, all are used.
        key: the random key for the batches.

    Raises:
        ValueError: for a bad value, or if training diverges. Under a transformation, the model is
            NaN instead.

    Example:
        >>> import gdajax as gda
        >>> x, y = [[-3.0], [-1.0], [0.5], [-0.5], [1.0], [9.0]], [0, 0, 0, 1, 1, 1]
        >>> params, info = fit(gda.fit(x, y, shared=True), x, y)
        >>> print(f"{info.losses[0]:.2f} to {info.losses[-1]:.2f}")
        0.51 to 0.44
    """
    model = coordinates.trainable(model)
    rows = labelled_rows(model, x, y, weights)
    if batch_size is not None:
        batch_size = check_count(batch_size, "batch_size")
        if key is None:
            raise ValueError("batch_size draws rows at random, so it needs a key.")
    if not callable(loss):
        raise TypeError(f"loss must be a function such as discriminative_loss, not {loss!r}.")
    if optimizer is not None and not hasattr(optimizer, "update"):
        raise TypeError(f"optimizer must be such as optax.adam(0.01) gives, not {optimizer!r}.")
    trained: M
    trained, losses, faults = _fit(
        model,
        rows.whole(),
        key,
        jax.tree_util.Partial(loss) if jax.tree_util.all_leaves([loss]) else loss,
        optimizer,
        check_count(num_steps, "num_steps"),
        frozenset([freeze] if isinstance(freeze, str) else freeze),
        batch_size,
    )
    faults.report(lambda: _check_labels(model, rows))
    return trained, TrainInfo(losses)


def _check_labels(model: Any, rows: Rows) -> None:
    rows.check_not_empty()
    labels = np.asarray(rows.y)
    live = np.ones(len(labels), bool) if rows.weights is None else np.asarray(rows.weights) != 0
    if at := first_index(np.isin(labels, np.flatnonzero(model.class_prior == 0)) & live):
        raise ValueError(
            f"Row {at[0]} is of class {labels[at]}, to which the model gives probability 0. Start "
            "from a model that was fitted to every class."
        )


def _batches(rows: tuple[Array, Array, Array], size: int) -> Callable[[Array], Any]:
    """A function from a key to a batch of live rows, and the factor that unbiases its loss."""
    live = rows[2] != 0
    order, count = jnp.nonzero(live, size=len(live))[0], live.sum()
    typical = divide(rows[2].sum(), count.astype(rows[2].dtype))

    def draw(key: Array) -> Any:
        chosen = order[jax.random.randint(key, (size,), 0, count)]
        batch = [array[chosen] for array in rows]
        return batch, batch[2].mean() / typical

    return draw


@jit_with(4, 5, 6, 7)
def _fit(
    model: Any,
    chunk: Chunk,
    key: Array | None,
    loss: Callable[..., Array],
    optimizer: Any,
    num_steps: int,
    frozen: frozenset[str],
    batch_size: int | None,
) -> tuple[Any, Array, Faults]:
    optax = require("optax", "optax")
    if optimizer is None:
        optimizer = optax.adam(optax.cosine_decay_schedule(LEARNING_RATE, num_steps))
    optimizer = optax.with_extra_args_support(optimizer)
    zeros, constrain = coordinates.unconstrain(at_zero(model))
    if not frozen < zeros.keys():
        raise ValueError(f"freeze takes some but not all of {list(zeros)}, not {sorted(frozen)}.")
    rows = centred(model, chunk)
    draw = None if batch_size is None else _batches(rows, batch_size)

    def step(
        carry: tuple[coordinates.Free, Any], index: Array
    ) -> tuple[tuple[coordinates.Free, Any], Array]:
        free, state = carry
        batch, scale = rows, 1
        if draw is not None and key is not None:
            batch, scale = draw(jax.random.fold_in(key, index))

        def objective(free: coordinates.Free) -> Array:
            return scale * loss(constrain(zeros | free), *batch[:2], weights=batch[2])

        value, grad = jax.value_and_grad(objective)(free)
        updates, state = optimizer.update(
            grad, state, free, value=value, grad=grad, value_fn=objective
        )
        return (optax.apply_updates(free, updates), state), value

    free = {name: part for name, part in zeros.items() if name not in frozen}
    (free, _), losses = lax.scan(step, (free, optimizer.init(free)), jnp.arange(num_steps))
    trained = constrain(zeros | free)
    gaussians = coordinates.gaussians_of(trained)
    sound = all_finite(rows[2], gaussians.offsets, gaussians.factor.log_det())
    diverged = "Training diverged: the loss is not finite after {at} steps. "
    faults = Faults.of(
        {
            diverged + "Check the model and the loss.": ~jnp.isfinite(losses[0]),
            diverged + "Lower the learning rate.": ~jnp.append(jnp.isfinite(losses), sound),
        }
    )
    parts = gaussians.offsets, gaussians.factor, trained.class_prior
    offsets, factor, prior = faults.spoil(parts)
    trained = coordinates.with_gaussians(
        trained, origin=model.origin, offsets=offsets, factor=factor
    )
    return replace(trained, class_prior=prior), losses, faults
