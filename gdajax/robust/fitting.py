"""`fit_robust`: `fit` on the rows that the minimum covariance determinant accepts."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from gdajax._base.arrays import AnyArray, Data, on_host
from gdajax._base.checks import (
    Range,
    check_class_prior,
    check_count,
    check_flag,
    check_memory,
)
from gdajax._base.origin import Origin
from gdajax._base.padding import shortened
from gdajax._base.programs import is_traced
from gdajax._base.rows import Chunk, NeedsDouble, Rows, class_numbers
from gdajax._kernels.loops import power_of_two
from gdajax.fitting.fit import fit_rows
from gdajax.fitting.precision import with_enough_digits
from gdajax.fitting.regularizers import Regularizer
from gdajax.kinds import KindLike, kind_and_sharing, structure_of
from gdajax.models import Params
from gdajax.robust.screening import Plan, RobustInfo, screen
from gdajax.robust.search import HEATS

SUBSET_SHARE = Range("between 0.5 and 1", lambda v: (v >= 0.5) & (v <= 1))
LEVEL = Range("above 0 and at most 0.5", lambda v: (v > 0) & (v <= 0.5))
# The starts are tried on at least this many rows of each class, and so many for each column.
LEAST_SAMPLE, ROWS_A_COLUMN, MOST_SAMPLE = 256, 8, 2**15
# A kind without correlations is spared their cost past this many columns.
WIDEST_CORRELATED = 128
ORIGIN_ROWS = 1024


def fit_robust(
    key: Array,
    x: Data,
    y: Data,
    *,
    subset_share: ArrayLike = 0.5,
    level: ArrayLike = 0.025,
    num_classes: int | None = None,
    covariance: KindLike = "full",
    shared: bool = False,
    class_prior: Data | None = None,
    weights: Data | None = None,
    regularizer: Regularizer | None = None,
    unbiased: bool = True,
    strict: bool = False,
    num_starts: int | None = None,
    max_reweightings: int = 30,
) -> tuple[Params, RobustInfo]:
    """Fit Gaussians that up to half of each class cannot drag: the reweighted MCD.

    The raw subset is the h rows of each class whose covariance has the least determinant, or whose
    pooled covariance has if it is `shared`. Every other row that passes a test of its distance
    then joins them. The model is `fit` on the kept rows, with its covariances multiplied by
    a/P(χ²_{d+2} ≤ q), where P(χ²_d ≤ q) = a = 1 − level. That makes it consistent at the Gaussian.

    Gradients hold the kept rows fixed, and `info` has none. The options that are not listed here
    are those of `fit`.

    Args:
        key: a random key for the starts.
        x: rows `(n, d)`.
        y: labels `(n,)` in 0..K−1.
        subset_share: from 0.5, where h = ⌊(n_k + d + 1)/2⌋, to 1, where the result is `fit`.
        level: the chance that a row of a Gaussian class is flagged.
        class_prior: `(K,)`; by default, the classes' shares of all the rows, flagged or not.
        num_starts: of the search; by default from 16 to 2,048, by the size of the classes.
        max_reweightings: the test is repeated until the kept rows stay the same, up to this many
            times. 1 gives the one-step estimate, and 0 the raw one.

    Returns:
        The model, and a `RobustInfo` with the distances, the flagged rows and the raw subset.

    Example:
        >>> import jax
        >>> x = [[-1.0], [0.0], [1.0], [0.5], [-0.5], [999.0]]
        >>> model, info = fit_robust(jax.random.key(0), x, [0] * 6)
        >>> model.means.tolist(), info.flagged.tolist()
        ([[0.0]], [False, False, False, False, False, True])
    """
    if key is None:
        raise TypeError("The starts of the search need a key, such as jax.random.key(0).")
    covariance, shared = kind_and_sharing(covariance, shared)
    unbiased, strict = check_flag(unbiased, "unbiased"), check_flag(strict, "strict")
    numbers = SUBSET_SHARE.check(subset_share, "subset_share"), LEVEL.check(level, "level")
    rows = Rows.of(x, y, weights, num_classes).labelled()
    plan = _plan(rows, covariance, shared, num_starts, max_reweightings)
    prior = check_class_prior(class_prior, rows.num_classes)

    def fit(rows: Rows) -> tuple[Params, RobustInfo]:
        chunk = _whole(rows.padded())
        info, kept, flat = screen(key, *_without_gradient((chunk, *numbers)), plan)
        if rows.may_retry and not is_traced(flat) and np.asarray(flat):
            raise NeedsDouble
        *verdicts, kept = (shortened(values, rows.y.shape) for values in (*info[:3], kept))
        info = RobustInfo._make([*verdicts, *info[3:]])
        shares = _class_shares(rows) if prior is None else prior
        options = covariance, shared, shares, regularizer, unbiased
        trimmed = replace(rows, weights=_kept_weights(rows.weights, kept))
        return fit_rows(trimmed, *options, strict=strict, consistency=info.consistency), info

    return with_enough_digits(fit, rows)


def _without_gradient(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: lax.stop_gradient(leaf) if is_traced(leaf) else leaf, tree)


def _plan(
    rows: Rows, kind: KindLike, shared: bool, num_starts: int | None, max_reweightings: int
) -> Plan:
    """Labels that can be read spare work, and do not change the result."""
    width, largest, most_freedom = rows.x.shape[1], rows.count, rows.count - 1
    if on_host(rows.y):
        sizes = np.bincount(class_numbers(np.asarray(rows.y), rows.num_classes) + 1)[1:]
        largest = int(sizes.max(initial=1))
        most_freedom = int(np.maximum(sizes - 1, 0).sum()) if shared else largest - 1
    correlated = structure_of(kind).correlated or width <= WIDEST_CORRELATED
    size = max(LEAST_SAMPLE, ROWS_A_COLUMN * width if correlated else 0)
    correlated &= most_freedom > width
    num_starts = None if num_starts is None else check_count(num_starts, "num_starts")
    if correlated:
        entries = HEATS * (1 if shared else rows.num_classes) * width**2
        check_memory("The search", entries, rows.dtype, "Pass covariance='diagonal'.")
    size = min(size, MOST_SAMPLE, power_of_two(2 * largest - 1, 16))
    steps = check_count(max_reweightings, "max_reweightings", 0)
    return Plan(shared, bool(correlated), size, num_starts, steps)


def _whole(rows: Rows) -> Chunk:
    """All the rows. Any that must be rounded are measured from medians, which no outlier moves."""
    chunk = rows.whole()
    if chunk.origin is None or not isinstance(rows.x, np.ndarray):
        return chunk
    known = rows.weights is not None and on_host(rows.weights)
    live = np.flatnonzero(np.asarray(rows.weights)) if known else np.arange(len(rows.x))
    some = np.sort(rows.x[live[:: len(live) // ORIGIN_ROWS + 1]], 0)
    if not len(some):
        return chunk
    # NaN sorts last.
    medians = np.take_along_axis(some, (some == some).sum(0, keepdims=True) // 2, 0)
    origin = Origin.near(medians)
    with np.errstate(over="ignore"):
        # A cell too large for the working type is an outlier like any other.
        largest = np.finfo(rows.dtype).max
        x = origin.centre(rows.x)
        x = np.where(np.isfinite(rows.x), np.clip(x, -largest, largest), x)
    return replace(chunk, x=x, origin=origin)


def _kept_weights(weights: AnyArray | None, kept: Array) -> AnyArray:
    xp: Any = jnp if is_traced(weights, kept) else np
    kept = xp.asarray(kept)
    result: AnyArray = kept > 0.5 if weights is None else xp.asarray(weights) * kept
    return result


def _class_shares(rows: Rows) -> AnyArray | None:
    """The weight of each class. A wild measurement does not put its label in doubt."""
    if is_traced(rows.y, rows.weights):
        labels = class_numbers(jnp.asarray(rows.y), rows.num_classes)
        weights = jnp.ones(len(labels), rows.dtype) if rows.weights is None else rows.weights
        return jax.ops.segment_sum(jnp.asarray(weights, rows.dtype), labels, rows.num_classes)
    labels = class_numbers(np.asarray(rows.y), rows.num_classes)
    given = None if rows.weights is None else np.asarray(rows.weights, np.float64)
    totals = np.bincount(labels + 1, given, rows.num_classes + 1)[1:]
    # Bad weights are left for the fit to name.
    return totals / totals.sum() if (totals >= 0).all() and 0 < totals.sum() < np.inf else None
