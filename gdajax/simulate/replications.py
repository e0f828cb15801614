"""One replication of a study: its data, one method's fit, and the measures of that."""

import contextlib
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from gdajax._base.arrays import float_type
from gdajax._base.faults import any_set, postponing
from gdajax._base.padding import Offer, lengthened, offering
from gdajax._kernels.arithmetic import nan_if
from gdajax.fitting.methods import call_on, model_and_info
from gdajax.fitting.stats import Stats, summarize
from gdajax.kinds import KindLike
from gdajax.models import Model, Params
from gdajax.scoring.scores import log_posterior
from gdajax.simulate.measures import Metric, Replication, measured
from gdajax.simulate.methods import Procedure
from gdajax.simulate.scenarios import Source
from gdajax.simulate.statistics import as_kind, sample_counts, sample_stats

# Not every kind of key gives the same draws under vmap as alone. This kind does.
as_key = functools.partial(jax.random.wrap_key_data, impl="threefry2x32")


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


@functools.partial(jax.jit, static_argnums=(2, 3))
def draw_rows(fixed: tuple[Source, Any], key: Array, count: int, length: int) -> tuple[Array, ...]:
    """`count` rows and their labels, padded to `length`. `fixed` has any fixed labels too."""
    rows = fixed[0].rows(as_key(key), count, fixed[1])
    return rows if count == length else tuple(lengthened(array, length) for array in rows)


@functools.partial(jax.jit, static_argnums=2)
def draw_stats(fixed: tuple[Params, Array], key: Array, kind: KindLike) -> Stats:
    """Each class's statistics. `fixed` has the truth, and its class sizes or their total."""
    (truth, counts), keys = fixed, jax.random.split(as_key(key))
    counts = counts if counts.ndim else sample_counts(keys[0], truth.class_prior, counts)
    return sample_stats(keys[1], truth, counts, covariance=kind)


class Trial(NamedTuple):
    """A method, and how it is to be run."""

    name: str
    method: Procedure
    metrics: tuple[tuple[str, Metric], ...]
    num_classes: int
    postpones: bool
    """Whether rare paths are left out."""


class Outcome(NamedTuple):
    values: Any
    """The measures, by name."""
    failed: Any
    shrunk: Any
    lacking: Any
    """Whether a rare path that was left out is needed, so that the other fields mean nothing."""
    unlogged: Any
    """Whether the method gave probabilities in place of their logarithms."""


class Fitted(NamedTuple):
    """What a method made of a data set."""

    model: Any
    info: Any = None
    log_p: Any = None
    predicted: Any = None


def apply_method(trial: Trial, key: Array, training: Any, x_test: Any) -> tuple[Any, Stats | None]:
    """What a function returns for rows `(x, y)` or their `Stats`, and any `Stats` that it got."""
    method, stats = trial.method, None
    if method.reads == "stats":
        kind: dict[str, Any] = {"covariance": method.covariance, "shared": method.shared}
        if isinstance(training, Stats):
            stats = as_kind(training, method.covariance, method.shared)
        else:
            stats = summarize(*training, num_classes=trial.num_classes, **kind)
        training = (stats,)
    data = (*training, x_test) if method.reads == "test rows" else training
    return call_on(method.function, key, data, trial.num_classes), stats


def read_result(trial: Trial, result: Any, test: Any, masked: bool) -> tuple[Fitted, Any]:
    """The model and its scores for the test rows, and whether those were mere probabilities."""
    first = result[0] if isinstance(result, tuple) and len(result) == 2 else result
    if trial.method.reads != "test rows" or isinstance(first, Model):
        model, info = model_and_info(result)
        if test is None:
            return Fitted(model, info), False
        observed = test[0] == test[0] if masked else None
        log_p = log_posterior(model, test[0], observed=observed)
        # On the host, a fit counts the classes that it sees.
        if (unseen := trial.num_classes - model.num_classes) > 0:
            log_p = jnp.pad(log_p, ((0, 0), (0, unseen)), constant_values=-jnp.inf)
        return Fitted(model, info, log_p), False
    shape = len(test[0]), trial.num_classes
    if getattr(first, "shape", None) != shape:
        raise ValueError(
            f"{trial.name!r} takes (x, y, x_test), so it must give log-posteriors of shape "
            f"{shape}, not {getattr(first, 'shape', type(first).__name__)}."
        )
    log_p, unlogged = _normalised(jnp.asarray(getattr(first, "values", first)))
    return Fitted(None, None if first is result else result[1], log_p), unlogged


@jax.jit
def _normalised(scores: Array) -> tuple[Array, Array]:
    scores = scores.astype(float_type(scores))
    unlogged = (scores >= 0).all() & (jnp.abs(scores.sum(1) - 1) < 1e-4).all()
    return jax.nn.log_softmax(scores), unlogged


@jax.jit
def troubles(parts: Any, log_p: Array | None) -> tuple[Array, Array]:
    """Whether a fit failed, and whether it was shrunk, from the models in it."""
    models = jax.tree.leaves(parts, is_leaf=lambda part: isinstance(part, Params))
    shrunk = any_set([part.fallback > 0 for part in models if isinstance(part, Params)])
    failed = any_set([jnp.isnan(a) for a in jax.tree.leaves(parts if log_p is None else log_p)])
    return failed, shrunk & ~failed


def replication(
    trial: Trial, sources: Any, fitted: Fitted, data: tuple[Any, Any, Any], key: Array
) -> Replication:
    """What the metrics get. `data` is the training rows, their statistics and the test rows."""
    training, stats, test = data
    x, y = (None, None) if isinstance(training, Stats) else training
    x_test, y_test = test or (None, None)
    known = sources[0].model, x, y, x_test, y_test, fitted.log_p, key
    exact = sources[1].gaussian if sources[1].shares is None else None
    return Replication(
        fitted.model, fitted.info, *known, trial.name, stats, exact, fitted.predicted
    )


@functools.partial(jax.jit, static_argnums=2)
def try_method(fixed: Any, item: Any, trial: Trial) -> Outcome:
    """Fit and measure.

    `fixed` is the two sources, and the mask of the real rows among the padded ones. `item` is the
    training rows or `Stats`, any padded rows, the test rows, and the keys of the fit and metrics.
    """
    (sources, real), (training, padded, test, keys) = fixed, item
    with contextlib.ExitStack() as stack:
        flags = stack.enter_context(postponing()) if trial.postpones else []
        if real is not None:
            stack.enter_context(offering(Offer(training[0], training[1], (*padded, real))))
        result, stats = apply_method(trial, as_key(keys[0]), training, test and test[0])
    fitted, unlogged = read_result(trial, result, test, sources[1].missing is not None)
    run = replication(trial, sources, fitted, (training, stats, test), as_key(keys[1]))
    values = {name: a.astype(float_type(a)) for name, a in measured(trial.metrics, run).items()}
    failed, shrunk = troubles(fitted.model, fitted.log_p)
    return Outcome(nan_if(failed, values), failed, shrunk, any_set(flags), jnp.asarray(unlogged))
