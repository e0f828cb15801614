"""Stratified k-fold cross-validation, for any fitting function."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from gdajax._base.arrays import Data, as_array, on_host
from gdajax._base.checks import check_count
from gdajax._base.frames import column_names
from gdajax._base.padding import for_padding, lengthened, may_pad, shortened, standard_size
from gdajax._base.programs import is_traced, jit_with
from gdajax._base.rows import Rows, class_numbers
from gdajax.fitting import methods
from gdajax.scoring.sampling import keeps_first_draws
from gdajax.scoring.scores import log_posterior


def stratified_folds(
    key: Array, y: Data, *, num_folds: int = 5, weights: Data | None = None
) -> Int[Array, " n"]:
    """A random fold in 0..num_folds−1 for each row.

    The folds' sizes differ by at most one, and so do their counts of each class. Rows of weight 0
    do not count.

    Example:
        >>> folds = stratified_folds(jax.random.key(0), [0, 0, 0, 0, 1, 1], num_folds=2)
        >>> sorted(folds[:4].tolist()), sorted(folds[4:].tolist())
        ([0, 0, 1, 1], [0, 1])
    """
    labels, count = as_array(y, "y"), check_count(num_folds, "num_folds", least=2)
    if labels.ndim != 1 or len(labels) < count:
        raise ValueError(
            f"{count} folds need labels y of shape (n ≥ {count},), not {labels.shape}."
        )
    given = np.ones(len(labels)) if weights is None else as_array(weights, "weights")
    live = for_padding(given) != 0
    if live.shape != labels.shape:
        raise ValueError(f"weights must have shape {labels.shape}, not {live.shape}.")
    # The rows that count are dealt first, and any fillers last.
    turn: Any = (~live).astype(np.int8)
    if may_pad(labels, live) and keeps_first_draws(key):
        size = standard_size(len(labels), 1)
        labels, turn = lengthened(labels, size), lengthened(turn, size, 2)
    return shortened(_deal(key, labels, turn, count), live.shape)


@jit_with(3)
def _deal(key: Array, y: Array, turn: Array, num_folds: int) -> Array:
    """Shuffle within the classes, and deal the rows out in turn."""
    order = jnp.lexsort((jax.random.bits(key, y.shape, jnp.uint32), y, turn))
    turns = jnp.arange(len(y), dtype=jnp.int32) % num_folds
    return jnp.zeros_like(turns).at[order].set(turns)


def kfold_log_posterior(
    key: Array,
    method: methods.Method,
    x: Data,
    y: Data,
    *,
    num_folds: int = 5,
    num_classes: int | None = None,
    weights: Data | None = None,
) -> Float[Array, "n k"]:
    """Each row's log-posterior under the model that was fitted without its fold.

    Args:
        key: a random key. The folds are `stratified_folds(key, y, ...)`.
        method: a function `(x, y)` or `(key, x, y)` that returns a model or `(model, info)`. One
            with an unset parameter `num_classes` is given it. If it has a parameter `weights`, a
            fold is left out by zero weights. Otherwise it gets the other rows, which cannot be
            traced. Weights that are bound to it count as if they were given here.
        x: rows `(n, d)`.
        y: labels `(n,)`.
        num_folds: k.
        num_classes: K. It is needed when the labels are traced.
        weights: `(n,)`. A row goes into one fold with all its weight.

    Example:
        >>> import gdajax as gda
        >>> x, y = np.r_[0:6, 9:15][:, None], [0] * 6 + [1] * 6
        >>> log_p = kfold_log_posterior(jax.random.key(0), gda.fit, x, y, num_folds=2)
        >>> float(gda.metrics.error_rate(log_p, y))
        0.0
    """
    rows = Rows.of(x, y, weights, num_classes)
    bound, given = methods.bound_weights(method, len(rows.y)), rows.weights
    if bound is not None:
        given = bound * (np.ones(len(rows.y), np.float32) if given is None else given)
    folds = stratified_folds(key, rows.y, num_folds=num_folds, weights=given)
    traced = is_traced(folds, rows.x, given)
    if not methods.takes_weights(method) and (traced or given is not None):
        raise TypeError("With weights, or under jit or vmap, the method must take weights=.")
    whole = np.ones(len(rows.y), np.float32) if given is None else given
    if traced:
        methods.check_weights_count(method, key, x, rows.y, rows.num_classes, whole)
    # A method with only **options may well drop them, so it gets the other rows where it can.
    by_weight = traced or "weights" in methods.parameters_of(method)

    xp: Any = jnp if traced else np

    def add_fold(log_p: Array | None, fold: Array | int) -> Array:
        kept, index = _stand_ins(xp, xp.asarray(folds), fold, (fold + 1) % num_folds)
        options = {"weights": whole * kept}
        if not by_weight:
            index = np.flatnonzero(kept)
            options = {} if given is None else {"weights": given[index]}
        labels = class_numbers(rows.y, rows.num_classes) if traced else rows.y
        training = _rows_at(x, rows, index), labels[index]
        result = methods.call(
            method, jax.random.fold_in(key, fold), *training, rows.num_classes, **options
        )
        scores = log_posterior(methods.model_and_info(result)[0], x)
        # A method that counts the classes itself misses a last one that this fold took away.
        absent = max(rows.num_classes - scores.shape[1], 0)
        host = on_host(scores) and not is_traced(log_p)  # There a new row count compiles nothing.
        own: Any = np if host else jnp
        scores = own.pad(own.asarray(scores), ((0, 0), (0, absent)), constant_values=-np.inf)
        joined: Array = scores if log_p is None else own.where(kept[:, None], log_p, scores)
        return joined

    if traced:
        each = lax.map(lambda fold: add_fold(None, fold), jnp.arange(num_folds, dtype=jnp.int32))
        return jnp.take_along_axis(each, folds[None, :, None], 0)[0]
    # A plain loop lets the method raise, warn and choose its kind, as it does on its own.
    log_p = add_fold(None, 0)
    for fold in range(1, num_folds):
        log_p = add_fold(log_p, fold)
    placed: Array = jax.device_put(log_p)
    return placed


def _stand_ins(xp: Any, folds: Array, fold: Array | int, spare: Array | int) -> tuple[Any, Any]:
    """Which rows are kept, and row numbers in which those of `spare` take the places of the rest.

    So even a method that does something with rows of weight 0 never sees the test fold.
    """
    kept, spares = folds != fold, xp.argsort(folds != spare, stable=True)
    turns = xp.cumsum(~kept) % (folds == spare).sum()
    return kept, xp.where(kept, xp.arange(len(folds)), spares[turns])


def _rows_at(x: Data, rows: Rows, index: Data) -> Data:
    """The rows with these numbers; of a dataframe, as a dataframe."""
    if is_traced(index):
        # On the device, a host array would lose its digits and a dataframe its names.
        return x[index] if isinstance(x, Array) else x
    if column_names(x) is None:
        chosen = for_padding(rows.x)[index]
        return jax.device_put(chosen) if isinstance(rows.x, Array) else chosen
    if hasattr(x, "iloc"):
        return x.iloc[index]
    return x.take(index) if hasattr(x, "take") else x[index]
