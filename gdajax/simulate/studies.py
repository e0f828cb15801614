"""Replicated experiments: every method on the same simulated data sets."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Array
from numpy.typing import NDArray

from gdajax._base.archives import check_writable
from gdajax._base.checks import POSITIVE, check_count, check_flag, check_memory
from gdajax._base.faults import warn
from gdajax._base.programs import is_traced, jit
from gdajax._kernels.platforms import devices_for
from gdajax.simulate._host import Journal
from gdajax.simulate._rounds import check_same, in_rounds, shortfalls
from gdajax.simulate._schedule import Design, Group, groups_of
from gdajax.simulate.designs import Truths, settings_of
from gdajax.simulate.measures import ESTIMATE_PARTS, Metric, default_metrics, reads_scores
from gdajax.simulate.methods import Procedure
from gdajax.simulate.replications import as_key
from gdajax.simulate.results import LABEL_COLUMNS, Columns, Study
from gdajax.simulate.saving import load_study
from gdajax.simulate.scenarios import Scenario, Source, sides_of
from gdajax.simulate.sources import draw, split_truth

LARGEST_SIZE = 2**31 - 1
# A study that may stop early has batches for at most so many replications, as its rounds are short.
PLANNED_WITH_TARGET = 1024


class FailedFitWarning(UserWarning):
    """Some fits of a study gave no usable model."""


class MonteCarloWarning(UserWarning):
    """A study used all its replications before it reached its target standard error."""


def study(
    key: Array,
    truth: Truths,
    methods: Mapping[str, Any],
    *,
    sizes: int | Sequence[int],
    replications: int,
    test_size: int = 1000,
    metrics: Mapping[str, Metric] | None = None,
    num_classes: int | None = None,
    standard_error: float | Mapping[str, float] | None = None,
    resume: Study | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    batch_size: int | None = None,
    devices: Sequence[Any] | None = None,
    progress: bool = True,
) -> Study:
    """Fit every method to the same simulated data sets, and measure each fit on fresh rows.

    The data of a replication depend on the truth, `key`, its number and the training size alone.

    Args:
        key: a random key.
        truth: any model, a function `(key, n) -> (x, y)` or a `Scenario`; or several of those, in
            a mapping by name or from `grid`.
        methods: by name. A function `(x, y)` or `(stats)` that gives a model or `(model, info)`; a
            function `(x, y, x_test)` that gives log-posteriors; or a scikit-learn classifier. A
            function is given a first parameter named `key`, and an unset `num_classes`. One that
            cannot run under `jit` runs on the host.
        sizes: the numbers of training rows.
        replications: the number of data sets of each size; with `standard_error`, the most.
        test_size: the rows on which each fit is measured. Each replication draws its own. With 0,
            the error must be exact, and there is no `"brier"` or `"log_loss"`.
        metrics: by name, more functions, either of `(log_p, y)` or of one `Replication`, that give
            a scalar or an `Estimate`. `"error"`, `"brier"` and `"log_loss"` are always there,
            unless replaced. The error is exact where `exact_error` applies.
        num_classes: K, for a sampling function. By default it is read from a pilot sample.
        standard_error: stop once no mean error rate has a larger Monte Carlo standard error; or a
            mapping that gives such a target for any metrics.
        resume: an earlier result of the same call, whose replications are kept and not run again.
        checkpoint: a file in which the results are saved as they come. If it exists, the study
            resumes from it.
        batch_size: the replications that a device works on at once; by default, as many as stay
            in cache. It changes no data, and the metrics by rounding at most.
        devices: where to run; by default, all of the default platform. They change no data.
        progress: whether to show a bar, once the study has run for a second.

    Returns:
        A `Study`, with every measure of every fit.

    Warns:
        FailedFitWarning: if a fit failed. The means leave it out, and `failed` counts it.
        MonteCarloWarning: if `standard_error` was not reached.
        SlowMethodWarning: if a function could not be traced, and so runs on the host.

    Example:
        >>> import gdajax as gda
        >>> truth = gda.simulate.friedman_setting("equal-spherical", 6)
        >>> result = study(jax.random.key(0), truth, {"qda": gda.fit}, sizes=90, replications=16)
        >>> print(result.values["error"].shape, f"{result.mean()[0, 0]:.1f}")
        (1, 1, 16) 0.1
    """
    if is_traced(key, truth):
        raise TypeError("study runs its own loop on the host, so call it outside jit and vmap.")
    truths, factors = settings_of(truth)
    test_size = check_count(test_size, "test_size", least=0)
    chosen = default_metrics(test_size) | dict(metrics or {})
    procedures = _procedures(methods, chosen, test_size)
    _check_names(chosen, factors or {})
    lengths, count = _checked_sizes(sizes), check_count(replications, "replications")
    given = None if batch_size is None else min(check_count(batch_size, "batch_size"), count)
    devices = devices_for([key]) if devices is None else list(devices)
    if not devices:
        raise ValueError("devices must hold at least one device.")
    cells, what = len(truths) * len(lengths), f"The results of {count:,} replications"
    check_memory(
        what, cells * len(methods) * count * len(chosen), np.float32, "Run several studies."
    )
    targets, done = _targets(standard_error, chosen), _earlier(resume, checkpoint)

    planned = min(count, PLANNED_WITH_TARGET) if targets else count
    key, journal, settings = _own_key(key), Journal(), []
    for sides in map(sides_of, truths):
        classes = _class_count(key, sides, num_classes)
        sources = Source.of(sides[0], classes), Source.of(sides[1], classes)
        work = tuple(chosen.items()), lengths, planned, test_size, classes, given, devices
        settings.append(groups_of(Design(key, sources, procedures, *work), journal))
    recipe = {"key": np.asarray(jax.random.key_data(key)).tolist(), "test size": test_size}
    recipe["metrics"] = list(chosen)

    def run(numbers: NDArray[Any], advance: Callable[[int], Any] = lambda _: None) -> Study:
        return _gathered(settings, numbers, advance, factors, recipe)

    if done is not None:
        check_same(done, run)
    left = max(count - (0 if done is None else done.replications), 0)
    with _progress_bar(cells * left, check_flag(progress, "progress")) as bar:
        result = in_rounds(
            lambda numbers: run(numbers, bar.update), done, count, targets, checkpoint
        )
    _warn_of_failures(result, journal)
    for name, error in shortfalls(result, targets).items():
        warn(
            f"After {count:,} replications, {name!r} has a standard error of up to {error:.2g}. "
            f"About {count * (error / targets[name]) ** 2:,.0f} would reach {targets[name]:.2g}; "
            "pass this result as resume to go on.",
            MonteCarloWarning,
        )
    return result


@jit
def _own_key(key: Array) -> Array:
    own: Array = as_key(jax.random.bits(key, (2,), np.uint32))
    return own


def _procedures(
    methods: Any, metrics: Mapping[str, Metric], test_size: int
) -> dict[str, Procedure]:
    if not isinstance(methods, Mapping) or not methods:
        raise TypeError('methods must map names to fitting functions, as {"qda": gdajax.fit} does.')
    for name, metric in metrics.items():
        if not callable(metric):
            raise TypeError(f"{name!r} must be a function, not {metric!r}.")
    procedures = {name: Procedure.of(method, name) for name, method in methods.items()}
    testing = [name for name, one in procedures.items() if one.reads in ("test rows", "estimator")]
    testing += [name for name, metric in metrics.items() if reads_scores(metric)]
    if testing and not test_size:
        raise ValueError(f"{testing[0]!r} needs test rows, so test_size cannot be 0.")
    return procedures


def _measures_of(metrics: Mapping[str, Metric]) -> set[str]:
    """Every name that the results of these metrics could have."""
    return {name + ending for name in metrics for ending in (*ESTIMATE_PARTS, "_rmse")}


def _check_names(metrics: Mapping[str, Metric], factors: Columns) -> None:
    taken = {*LABEL_COLUMNS, *(f"{name}_se" for name in metrics)}
    for word, names in ("metric", metrics), ("factor", factors):
        if clashes := [name for name in names if name in taken]:
            raise ValueError(
                f"A {word} cannot be named {clashes[0]!r}, which is a column of the table."
            )
        taken |= {"pairs", *_measures_of(metrics)}


def _checked_sizes(sizes: Any) -> tuple[int, ...]:
    if np.ndim(sizes) > 1:
        raise ValueError(
            "sizes are totals. To fix the classes' sizes, use Scenario(class_shares=)."
        )
    lengths = tuple(check_count(size, "Each size") for size in np.atleast_1d(np.array(sizes)))
    if not lengths or len(set(lengths)) < len(lengths) or max(lengths) > LARGEST_SIZE:
        raise ValueError(
            f"sizes must be one or more different numbers up to {LARGEST_SIZE:,}, not {sizes!r}."
        )
    return lengths


def _targets(given: Any, metrics: Mapping[str, Metric]) -> dict[str, float]:
    wanted = {} if given is None else given if isinstance(given, Mapping) else {"error": given}
    if unknown := [name for name in wanted if name not in _measures_of(metrics)]:
        raise ValueError(
            f"standard_error names {unknown[0]!r}, which is not among {list(metrics)}."
        )
    return {name: float(POSITIVE.check(value, "standard_error")) for name, value in wanted.items()}


def _earlier(resume: Study | None, checkpoint: Any) -> Study | None:
    """The results to go on from. A checkpoint that exists is never written over unread."""
    if resume is not None and not isinstance(resume, Study):
        raise TypeError(f"resume takes a Study, not {resume!r}. For a file, pass checkpoint.")
    if checkpoint is None:
        return resume
    check_writable(checkpoint)
    if not Path(checkpoint).exists():
        return resume
    if resume is not None:
        raise ValueError(f"{checkpoint} exists, and the study resumes from it. Leave out resume.")
    return load_study(checkpoint)


def _class_count(key: Array, sides: Sequence[Scenario], given: int | None) -> int:
    if given is not None:
        return check_count(given, "num_classes")

    def of(truth: Any) -> int:
        model, sampler = split_truth(truth)
        if model is not None:
            return model.num_classes
        # A label beyond the pilot's makes a fit fail or a metric NaN, so it does not pass unseen.
        return int(draw(key, None, sampler, 4096)[1].max()) + 1

    return max(map(of, {id(side.truth): side.truth for side in sides}.values()))


def _gathered(
    settings: Sequence[Sequence[Group]],
    numbers: NDArray[Any],
    advance: Callable[[int], Any],
    factors: Columns | None,
    recipe: dict[str, Any],
) -> Study:
    """Run these replications of every setting."""
    design, outcomes = settings[0][0].design, []
    for groups in settings:
        found = {c: one for group in groups for c, one in group.outcomes(numbers, advance).items()}
        outcomes += [found[size, name] for name in design.methods for size in design.sizes]
    shape = *[len(settings)] * bool(factors), len(design.methods), len(design.sizes), len(numbers)
    given = {name for one in outcomes for name in one.values}
    metrics, unknown = dict(design.metrics), np.full(len(numbers), np.nan, np.float32)
    parts = (name + ending for name in metrics for ending in ESTIMATE_PARTS)
    values = {
        name: np.reshape([one.values.get(name, unknown) for one in outcomes], shape)
        for name in parts
        if name in given or name in metrics
    }
    failed, shrunk = (np.reshape([one[field] for one in outcomes], shape) for field in (1, 2))
    estimates = tuple(n for n in metrics if f"{n}_bias" in given and f"{n}_bias" not in metrics)
    return Study(
        tuple(design.methods), design.sizes, values, failed, shrunk, factors, estimates, recipe
    )


def _progress_bar(total: int, wanted: bool) -> Any:
    from tqdm import tqdm  # Imported here, so that `import gdajax` does not pay for it.

    return tqdm(total=total, unit=" data sets", delay=1, leave=False, disable=not wanted)


def _warn_of_failures(result: Study, journal: Journal) -> None:
    failed = np.moveaxis(result.failed, -3, 0).reshape(len(result.methods), -1)
    counts = dict(zip(result.methods, failed.sum(1).tolist(), strict=True))
    if listed := ", ".join(f"{n:,} for {name!r}" for name, n in counts.items() if n):
        causes = [f"{name!r} first raised {error!r}." for name, error in journal.errors.items()]
        if any(n and name not in journal.errors for name, n in counts.items()):
            causes.append(
                "To see why a model is NaN, call its method on one data set, outside jit."
            )
        warn(
            f"Of {failed.shape[1]:,} fits a method, some failed: {listed}. The means leave them "
            f"out. {' '.join(causes)}",
            FailedFitWarning,
        )
