"""Replicated experiments: every method on the same simulated data sets."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from gdajax._base.checks import check_count, check_flag, check_memory
from gdajax._base.faults import warn
from gdajax._base.programs import is_traced, jit
from gdajax.fitting.methods import Method
from gdajax.models import Model
from gdajax.simulate._schedule import Design, run
from gdajax.simulate.replications import DEFAULT_METRICS, Metric, as_key
from gdajax.simulate.results import LABEL_COLUMNS, Study
from gdajax.simulate.sources import Sampler, Truth, draw, split_truth


class FailedFitWarning(UserWarning):
    """Some fits of a study gave no usable model."""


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
        devices: where to run; by default, every local device. They change no data.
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

    key = _own_key(key)
    num_classes = _class_count(key, model, sampler, num_classes)
    sources = key, model, sampler, methods, tuple(chosen.items())
    design = Design(*sources, lengths, count, test_size, num_classes, given, devices)
    with _progress_bar(count * len(lengths), check_flag(progress, "progress")) as bar:
        values, failed, shrunk, _ = run(design, bar.update)
    values = np.ascontiguousarray(np.moveaxis(values, -1, 0))
    result = Study(tuple(methods), lengths, dict(zip(chosen, values, strict=True)), failed, shrunk)
    _warn_of_failures(result)
    return result


@jit
def _own_key(key: Array) -> Array:
    own: Array = as_key(jax.random.bits(key, (2,), np.uint32))
    return own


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
