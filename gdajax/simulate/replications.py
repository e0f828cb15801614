"""One replication of a study: its data, one method's fit, and the measures of that."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from gdajax._base.arrays import float_type
from gdajax._base.faults import any_set, postponing
from gdajax._base.padding import Offer, lengthened, offering
from gdajax._kernels.arithmetic import nan_if
from gdajax.fitting.methods import Method, call, model_and_info, parameters_of
from gdajax.metrics import brier_score, error_rate, log_loss
from gdajax.models import Model, Params
from gdajax.scoring.scores import log_posterior
from gdajax.simulate.errors import has_exact_error, linear_error
from gdajax.simulate.sources import Sampler, draw

Metric = Callable[..., Any]

# Not every kind of key gives the same draws under vmap as alone. This kind does.
as_key = functools.partial(jax.random.wrap_key_data, impl="threefry2x32")


class Replication(NamedTuple):
    """One method on one data set: what a metric of one argument receives."""

    model: Model
    info: Any
    """The second part of a fit that returns `(model, info)`; otherwise None."""
    truth: Model | None
    """None if the data came from a sampling function."""
    x: Float[Array, "n d"]
    y: Int[Array, " n"]
    x_test: Float[Array, "m d"]
    y_test: Int[Array, " m"]
    log_p: Float[Array, "m k"]
    """The model's log-posteriors for `x_test`."""
    key: Array
    """For a metric that draws at random. All methods get the same one."""


def _error(run: Replication) -> Array:
    if has_exact_error(run.model, run.truth):
        return linear_error(run.model, run.truth)  # type: ignore[arg-type]
    return error_rate(run.log_p, run.y_test)


DEFAULT_METRICS: dict[str, Metric] = {"error": _error, "brier": brier_score, "log_loss": log_loss}


def _measure(name: str, metric: Metric, run: Replication) -> Array:
    required = [
        p
        for p in parameters_of(metric).values()
        if p.default is p.empty and p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
    ]
    value = jnp.asarray(metric(run.log_p, run.y_test) if len(required) == 2 else metric(run))
    if value.ndim:
        raise ValueError(f"The metric {name!r} must give a scalar, not the shape {value.shape}.")
    return value.astype(jnp.promote_types(float_type(value), run.log_p.dtype))


def _was_shrunk(model: Model) -> Array:
    parts = jax.tree.leaves(model, is_leaf=lambda part: isinstance(part, Params))
    flags = [(part.fallback > 0).any() for part in parts if isinstance(part, Params)]
    return functools.reduce(jnp.logical_or, flags, jnp.asarray(False))


class Keys(NamedTuple):
    """The data of a replication's random keys."""

    training: list[Array]
    """One for each size."""
    test: Array
    fit: Array
    metric: Array


@jax.jit
def draw_keys(fixed: tuple[Array, Array], number: Array) -> Keys:
    """The keys of one replication. `fixed` holds the study's key and the sizes."""
    keys = jax.random.split(jax.random.fold_in(as_key(fixed[0]), number), 4)
    by_size = jax.vmap(jax.random.fold_in, (None, 0))(keys[0], fixed[1])
    return Keys(list(jax.random.key_data(by_size)), *jax.random.key_data(keys[1:]))


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def draw_rows(
    truth: Model | None, key: Array, sampler: Sampler | None, count: int, length: int
) -> tuple[Array, ...]:
    """`count` rows and their labels, padded to `length`."""
    rows = draw(as_key(key), truth, sampler, count)
    return rows if count == length else tuple(lengthened(array, length) for array in rows)


class Trial(NamedTuple):
    """A method, and how it is to be run."""

    name: str
    method: Method
    metrics: tuple[tuple[str, Metric], ...]
    num_classes: int
    postpones: bool
    """Whether rare paths are left out."""


class Outcome(NamedTuple):
    values: Any
    """The metrics."""
    failed: Any
    shrunk: Any
    lacking: Any
    """Whether a rare path that was left out is needed, so that the other fields mean nothing."""


@functools.partial(jax.jit, static_argnums=2)
def try_method(fixed: Any, item: Any, trial: Trial) -> Outcome:
    """Fit and measure.

    `fixed` is the truth, and the mask of the real rows among the padded ones. `item` is the
    training rows, the same padded, the test rows, and the keys of the fit and of the metrics.
    """
    (truth, real), ((x, y), padded, test, keys), name = fixed, item, trial.name
    with contextlib.ExitStack() as stack:
        flags = stack.enter_context(postponing()) if trial.postpones else []
        if real is not None:
            stack.enter_context(offering(Offer(x, y, (*padded, real))))
        try:
            result = call(trial.method, as_key(keys[0]), x, y, trial.num_classes)
            model, info = model_and_info(result)
        except Exception as error:
            error.add_note(f"This arose in the method {name!r}, which a study runs under jit.")
            raise
    log_p = log_posterior(model, test[0])
    run = Replication(model, info, truth, x, y, test[0], test[1], log_p, as_key(keys[1]))
    values = jnp.stack([_measure(*metric, run) for metric in trial.metrics])
    failed, lacking = jnp.isnan(log_p).any(), any_set(flags)
    return Outcome(nan_if(failed, values), failed, _was_shrunk(model) & ~failed, lacking)
