"""Replicated experiments: every method on the same simulated data sets."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from gdajax._base.arrays import float_type
from gdajax._base.checks import check_count, check_flag, check_memory
from gdajax._base.faults import warn
from gdajax._base.pytree import is_traced, jit_with
from gdajax._kernels.arithmetic import nan_if
from gdajax._kernels.batches import batch_size_for, largest_array, numbered_batches
from gdajax.fitting.methods import Method, call, model_and_info, parameters_of
from gdajax.metrics import brier_score, error_rate, log_loss
from gdajax.models import Model, Params
from gdajax.scoring.scores import log_posterior
from gdajax.simulate.errors import has_exact_error, linear_error
from gdajax.simulate.results import LABEL_COLUMNS, Study
from gdajax.simulate.sources import Sampler, Truth, draw, split_truth

Metric = Callable[..., Any]


class FailedFitWarning(UserWarning):
    """Some fits of a study gave no usable model."""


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


@dataclass(frozen=True)
class _Design:
    """One training size of a study. Equal designs share a compilation."""

    sampler: Sampler | None
    methods: tuple[tuple[str, Method], ...]
    metrics: tuple[tuple[str, Metric], ...]
    size: int
    test_size: int
    num_classes: int

    def __call__(self, fixed: tuple[Array, Model | None], number: Array) -> Any:
        return _replicate(self, *fixed, number)


@jit_with(0)
def _replicate(design: _Design, key: Array, truth: Model | None, number: Array) -> Any:
    """The metrics `(methods, metrics)` of one replication, and which fits failed or were shrunk."""
    train_key, test_key, fit_key, metric_key = jax.random.split(jax.random.fold_in(key, number), 4)
    x, y = draw(jax.random.fold_in(train_key, design.size), truth, design.sampler, design.size)
    x_test, y_test = draw(test_key, truth, design.sampler, design.test_size)
    outcomes = []
    for name, method in design.methods:
        try:
            model, info = model_and_info(call(method, fit_key, x, y, design.num_classes))
        except Exception as error:
            error.add_note(f"This arose in the method {name!r}, which a study runs under jit.")
            raise
        log_p = log_posterior(model, x_test)
        run = Replication(model, info, truth, x, y, x_test, y_test, log_p, metric_key)
        values = jnp.stack([_measure(*metric, run) for metric in design.metrics])
        failed = jnp.isnan(log_p).any()
        outcomes.append((nan_if(failed, values), failed, _was_shrunk(model) & ~failed))
    return tuple(jnp.stack(parts) for parts in zip(*outcomes, strict=True))


def study(
    key: Array,
    truth: Truth,
    methods: Mapping[str, Method],
    *,
    sizes: int | Sequence[int],
    replications: int,
    test_size: int = 1000,
    metrics: Mapping[str, Metric] | None = None,
    num_classes: int | None = None,
    batch_size: int | None = None,
    devices: Sequence[Any] | None = None,
    progress: bool = True,
) -> Study:
    """Fit every method to the same simulated data sets, and measure each fit on fresh rows.

    The data of a replication depend on `key`, its number and the training size alone.

    Args:
        key: a random key.
        truth: any model, or a function `(key, n) -> (x, y)`.
        methods: by name, functions `(x, y)` or `(key, x, y)` that work under `jit` and return a
            model or `(model, info)`. One with an unset parameter `num_classes` is given it.
        sizes: the numbers of training rows.
        replications: the number of data sets of each size.
        test_size: the rows on which each fit is measured. Each replication draws its own.
        metrics: by name, more scalar functions, either of `(log_p, y)` or of one `Replication`.
            `"error"`, `"brier"` and `"log_loss"` are always there, unless replaced. The error of a
            two-class linear rule under a Gaussian truth is exact.
        num_classes: K, for a sampling function. By default it is read from a pilot sample.
        batch_size: the replications that a device works on at once; by default, as many as stay
            in cache. It changes no data, and the metrics by rounding at most.
        devices: where to run; by default, every local device. They change nothing in the result.
        progress: whether to show a bar, once the study has run for a second.

    Warns:
        FailedFitWarning: if a fit failed. The means leave it out, and `failed` counts it.

    Example:
        >>> import gdajax as gda
        >>> truth = gda.simulate.friedman_setting("equal-spherical", 6)
        >>> result = study(jax.random.key(0), truth, {"qda": gda.fit}, sizes=90, replications=16)
        >>> print(result.values["error"].shape, f"{result.mean()[0, 0]:.1f}")
        (1, 1, 16) 0.1
    """
    if is_traced(key, truth):
        raise TypeError("study runs its own loop on the host, so call it outside jit and vmap.")
    model, sampler = split_truth(truth)
    chosen = DEFAULT_METRICS | dict(metrics or {})
    _check_names(methods, chosen)
    lengths = tuple(check_count(size, "Each size") for size in np.atleast_1d(np.array(sizes)))
    if not lengths or len(set(lengths)) < len(lengths):
        raise ValueError(f"sizes must be one or more different numbers, not {sizes!r}.")
    count = check_count(replications, "replications")
    test_size = check_count(test_size, "test_size")
    given = None if batch_size is None else min(check_count(batch_size, "batch_size"), count)
    devices = jax.local_devices() if devices is None else list(devices)
    if not devices:
        raise ValueError("devices must hold at least one device.")
    shape = (len(methods), len(lengths), count)
    what = f"The results of {count:,} replications"
    check_memory(what, int(np.prod(shape)) * len(chosen), np.float32, "Run several studies.")

    # Not every kind of key gives the same draws under vmap as alone. This kind does.
    key = jax.random.wrap_key_data(jax.random.bits(key, (2,), np.uint32), impl="threefry2x32")
    num_classes = _class_count(key, model, sampler, num_classes)
    functions = tuple(methods.items()), tuple(chosen.items())
    by_size = []
    with _progress_bar(count * len(lengths), check_flag(progress, "progress")) as bar:
        for size in lengths:
            design, fixed = _Design(sampler, *functions, size, test_size, num_classes), (key, model)
            cost = largest_array(design, fixed, np.uint32(0))
            batch = given or batch_size_for(cost, count, devices[0])
            stretches = []
            for stretch in numbered_batches(design, fixed, count, batch, devices):
                stretches.append(stretch)
                bar.update(len(stretch[0]))
            by_size.append([np.concatenate(parts).T for parts in zip(*stretches, strict=True)])

    values, failed, shrunk = (np.stack(parts, -2) for parts in zip(*by_size, strict=True))
    result = Study(tuple(methods), lengths, dict(zip(chosen, values, strict=True)), failed, shrunk)
    _warn_of_failures(result)
    return result


def _check_names(methods: Mapping[str, Method], metrics: Mapping[str, Metric]) -> None:
    if not isinstance(methods, Mapping) or not methods:
        raise TypeError('methods must map names to fitting functions, as {"qda": gdajax.fit} does.')
    for name, function in [*methods.items(), *metrics.items()]:
        if not callable(function):
            raise TypeError(f"{name!r} must be a function, not {function!r}.")
    taken = {*LABEL_COLUMNS, *(f"{name}_se" for name in metrics)}
    if clashes := [name for name in metrics if name in taken]:
        raise ValueError(
            f"A metric cannot be named {clashes[0]!r}, which is a column of the table."
        )


def _class_count(
    key: Array, model: Model | None, sampler: Sampler | None, given: int | None
) -> int:
    if given is not None:
        return check_count(given, "num_classes")
    if model is not None:
        return model.num_classes
    # A label beyond the pilot's makes a fit fail or a metric NaN, so it does not pass unseen.
    return int(draw(key, None, sampler, 4096)[1].max()) + 1


def _progress_bar(total: int, wanted: bool) -> Any:
    from tqdm import tqdm  # Imported here, so that `import gdajax` does not pay for it.

    return tqdm(total=total, unit=" data sets", delay=1, leave=False, disable=not wanted)


def _warn_of_failures(result: Study) -> None:
    counts = dict(zip(result.methods, result.failed.sum((1, 2)).tolist(), strict=True))
    if listed := ", ".join(f"{n:,} for {name!r}" for name, n in counts.items() if n):
        warn(
            f"Of {result.failed[0].size:,} fits a method, some gave NaN: {listed}. The means leave "
            "them out. Call the method on one data set, outside jit, to see the cause.",
            FailedFitWarning,
        )
