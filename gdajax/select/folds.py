"""Cross-validation in stratified, grouped or given folds, for any fitting function."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from gdajax._base.arrays import AnyArray, Data, as_array, on_host
from gdajax._base.checks import check_count
from gdajax._base.frames import column_names
from gdajax._base.groups import Groups, number_groups
from gdajax._base.padding import for_padding, lengthened, may_pad, shortened, standard_size
from gdajax._base.programs import is_eager, is_traced, jit_with
from gdajax._base.rows import PASSES, Rows, class_numbers
from gdajax._base.sparse import Sparse
from gdajax._kernels.arithmetic import nan_if
from gdajax.fitting import methods
from gdajax.models import Model
from gdajax.scoring.sampling import keeps_first_draws
from gdajax.scoring.scores import log_posterior
from gdajax.select._balancing import balance
from gdajax.select._splits import own_folds

DEFAULT_FOLDS = 5


def stratified_folds(
    key: Array,
    y: Data,
    *,
    num_folds: int = DEFAULT_FOLDS,
    weights: Data | None = None,
    groups: Data | None = None,
    num_classes: int | None = None,
) -> Int[Array, " n"]:
    """A random fold in 0..num_folds−1 for each row.

    The folds' sizes differ by at most one, and so do their counts of each class. Rows of weight 0
    do not count.

    With `groups`, a label of any type for each row (an integer if it is traced), a group stays
    whole. A search then makes Σ_fk (fold f's share of class k)² small. It needs `num_classes` if
    `y` is traced. Fewer groups than folds are an error, or give −1 for all rows under a trace.

    Example:
        >>> folds = stratified_folds(jax.random.key(0), [0, 0, 0, 0, 1, 1], num_folds=2)
        >>> sorted(folds[:4].tolist()), sorted(folds[4:].tolist())
        ([0, 0, 1, 1], [0, 1])
        >>> folds = stratified_folds(jax.random.key(0), [0, 1, 0, 1], num_folds=2, groups=[*"aabb"])
        >>> np.bincount(folds[:2], minlength=2).max().item()
        2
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
    if groups is not None:
        grouped = number_groups(groups, len(labels), weights=live)
        return _by_group(key, labels, live, grouped, count, num_classes)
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


def _by_group(
    key: Array, y: AnyArray, live: AnyArray, groups: Groups, num_folds: int, num_classes: int | None
) -> Array:
    """Folds of whole groups, from a table of each group's count of each class."""
    rows = Rows.of(np.zeros((len(y), 1), bool), y, live, num_classes)
    rows.check_values()
    classes = class_numbers(rows.y if is_traced(y) else np.asarray(rows.y), rows.num_classes)
    shape = groups.num_groups or len(y), rows.num_classes
    if on_host(groups.numbers) and on_host(live):
        live = np.asarray(live)
        if (found := np.count_nonzero(np.bincount(groups.numbers[live]))) < num_folds:
            raise ValueError(
                f"{num_folds} folds need at least {num_folds} groups with rows that count, and "
                f"there are {found}. Lower num_folds."
            )
    if not is_eager():
        table = jnp.zeros(shape, np.int32).at[groups.numbers, classes].add(jnp.int32(live))
        folds = balance(key, table, num_folds)[groups.numbers]
        return jnp.where((live & (classes < 0)).any(), -1, folds)
    counts = np.zeros((standard_size(shape[0], PASSES * shape[1]), shape[1]), np.int32)
    np.add.at(counts, (groups.numbers[live], classes[live]), 1)
    placed: Array = jax.device_put(np.asarray(balance(key, counts, num_folds))[groups.numbers])
    return placed


def kfold_log_posterior(
    key: Array,
    method: methods.Method,
    x: Data,
    y: Data,
    *,
    num_folds: int | None = None,
    num_classes: int | None = None,
    weights: Data | None = None,
    folds: Data | None = None,
    groups: Data | None = None,
) -> Float[Array, "n k"]:
    """Each row's log-posterior under the model that was fitted without its fold.

    Args:
        key: a random key. Unless they are given, the folds are `stratified_folds(key, y, ...)`.
        method: a function `(x, y)` or `(key, x, y)` that returns a model or `(model, info)`. One
            with an unset parameter `num_classes` is given it. If it has a parameter `weights`, a
            fold is left out by zero weights. Otherwise it gets the other rows, which cannot be
            traced. Weights that are bound to it count as if they were given here. One with a
            parameter `groups` gets those of its rows: of any that are bound to it, else of these.
        x: rows `(n, d)`.
        y: labels `(n,)`.
        num_folds: k; by default 5, or the number in `folds`. It is needed if those are traced.
        num_classes: K. It is needed when the labels are traced.
        weights: `(n,)`. A row goes into one fold with all its weight.
        folds: a fold label of any type for each row, so that `folds=runs` leaves out one run at a
            time. Or a splitter's (train, test) pairs, if they test each row once and fit to all
            the other rows.
        groups: a label of any type for each row. No group is both fitted and tested.

    Example:
        >>> import gdajax as gda
        >>> x, y = np.r_[0:6, 9:15][:, None], [0] * 6 + [1] * 6
        >>> log_p = kfold_log_posterior(jax.random.key(0), gda.fit, x, y, num_folds=2)
        >>> float(gda.metrics.error_rate(log_p, y))
        0.0
    """
    rows = Rows.of(x, y, weights, num_classes, sparse=True).labelled()

    def scores_of(model: Model) -> Any:
        scores = log_posterior(model, x)
        # A method that counts the classes itself misses a last one that this fold took away.
        absent = max(rows.num_classes - scores.shape[1], 0)
        xp: Any = np if on_host(scores) else jnp
        return xp.pad(xp.asarray(scores), ((0, 0), (0, absent)), constant_values=-np.inf)

    return out_of_fold(key, method, x, rows, scores_of, num_folds, folds, groups)


def out_of_fold(
    key: Array,
    method: methods.Method,
    x: Data,
    rows: Rows,
    scores_of: Callable[[Model], Any],
    num_folds: int | None,
    folds: Data | None,
    groups: Data | None,
) -> Array:
    """Each row's entry in `scores_of(model)`, for the model that was fitted without its fold."""
    bound, given = methods.bound_weights(method, len(rows.y)), rows.weights
    if bound is not None:
        given = bound * (np.ones(len(rows.y), np.float32) if given is None else given)
    numbers, count, inner = _plan(key, method, rows, given, folds, num_folds, groups)
    traced = is_traced(numbers, rows.x, rows.y, given, inner and inner.numbers)
    if not methods.takes_weights(method) and (traced or given is not None):
        raise TypeError("With weights, or under jit or vmap, the method must take weights=.")
    whole = np.ones(len(rows.y), np.float32) if given is None else given
    if traced:
        extra = _groups_at(inner, jnp.arange(len(rows.y)))
        methods.check_weights_count(method, key, x, rows.y, rows.num_classes, whole, **extra)
    # A method with only **options may well drop them, so it gets the other rows where it can.
    by_weight = traced or "weights" in methods.parameters_of(method)

    xp: Any = jnp if traced else np

    def add_fold(earlier: Array | None, fold: Array | int) -> Array:
        kept, index = _stand_ins(xp, xp.asarray(numbers), fold, (fold + 1) % count)
        options = {"weights": whole * kept}
        if not by_weight:
            index = np.flatnonzero(kept)
            options = {} if given is None else {"weights": given[index]}
        options |= _groups_at(inner, index)
        labels = jnp.asarray(class_numbers(rows.y, rows.num_classes)) if traced else rows.y
        training = _rows_at(x, rows, index), labels[index]
        result = methods.call(
            method, jax.random.fold_in(key, fold), *training, rows.num_classes, **options
        )
        scores = scores_of(methods.model_and_info(result)[0])
        host = on_host(scores) and not is_traced(earlier)  # There a new row count compiles nothing.
        own: Any = np if host else jnp
        scores, kept = own.asarray(scores), kept.reshape(-1, *[1] * (scores.ndim - 1))
        joined: Array = scores if earlier is None else own.where(kept, earlier, scores)
        return joined

    if traced:
        each = lax.map(lambda fold: add_fold(None, fold), jnp.arange(count, dtype=jnp.int32))
        own: Array = each[numbers, jnp.arange(len(numbers))]
        return nan_if(jnp.min(numbers) < 0, own)
    # A plain loop lets the method raise, warn and choose its kind, as it does on its own.
    earlier = add_fold(None, 0)
    for fold in range(1, count):
        earlier = add_fold(earlier, fold)
    placed: Array = jax.device_put(earlier)
    return placed


def _plan(
    key: Array,
    method: methods.Method,
    rows: Rows,
    weights: AnyArray | None,
    folds: Data | None,
    num_folds: int | None,
    groups: Data | None,
) -> tuple[AnyArray, int, Groups | None]:
    """Each row's fold, the number of folds, and the groups that the method is to be given."""
    num_rows, weights = len(rows.y), for_padding(weights)
    outer = None if groups is None else number_groups(groups, num_rows, weights=weights)
    if folds is not None:
        numbers, count = own_folds(folds, num_folds, num_rows, outer, weights)
    else:
        count = DEFAULT_FOLDS if num_folds is None else num_folds
        options: Any = {"weights": weights, "groups": None if outer is None else outer.numbers}
        numbers = stratified_folds(
            key, rows.y, num_folds=count, num_classes=rows.num_classes, **options
        )
    bound = methods.bound_option(method, "groups")
    if bound is None:
        return numbers, count, outer if "groups" in methods.parameters_of(method) else None
    # Bound groups of another length, such as those of the columns, are the method's own affair.
    of_rows = hasattr(bound, "__len__") and len(bound) == num_rows
    return numbers, count, number_groups(bound, num_rows, weights=weights) if of_rows else None


def _groups_at(groups: Groups | None, index: AnyArray) -> dict[str, Any]:
    """The keyword for the groups of these rows. Host labels cannot be traced, but numbers can."""
    if groups is None:
        return {}
    host = isinstance(groups.labels, np.ndarray) and isinstance(index, Array)
    return {"groups": (jnp.asarray(groups.numbers) if host else groups.labels)[index]}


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
    if isinstance(rows.x, Sparse):
        return rows.x.matrix[index]
    if column_names(x) is None:
        chosen = for_padding(rows.x)[index]
        return jax.device_put(chosen) if isinstance(rows.x, Array) else chosen
    if hasattr(x, "iloc"):
        return x.iloc[index]
    return x.take(index) if hasattr(x, "take") else x[index]
