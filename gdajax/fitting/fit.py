"""From rows to `Params` in one call."""

import functools
from collections.abc import Hashable

import jax.numpy as jnp
from jax import lax

from gdajax._base.arrays import Data, check_flag
from gdajax._base.checks import check_memory, fits_in_memory
from gdajax._base.rows import Rows
from gdajax.covariance import Kind, LowRank, structure_of
from gdajax.fitting.estimation import FromRows, estimate_checked
from gdajax.fitting.fourth_moments import fourth_moments
from gdajax.fitting.precision import with_enough_digits
from gdajax.fitting.regularizers import Regularizer
from gdajax.fitting.stats import stats_size, summarize_rows
from gdajax.kinds.low_rank import class_members, is_wide, residual_count
from gdajax.models.gaussian import Params


def fit(
    x: Data,
    y: Data,
    *,
    num_classes: int | None = None,
    covariance: Kind = "full",
    shared: bool = False,
    class_prior: Data | None = None,
    weights: Data | None = None,
    regularizer: Regularizer | None = None,
    unbiased: bool = True,
    axis_name: Hashable | None = None,
) -> Params:
    """Fit a Gaussian to each class. The defaults give QDA, and `shared=True` gives LDA.

    The estimate is the textbook one, however ill-conditioned, without any redundant columns. If it
    is singular even so, every class is shrunk, by the amount in `params.fallback`.

    Args:
        x: rows `(n, d)`.
        y: labels `(n,)` in 0..K−1, or responsibilities `(n, K)`.
        num_classes: K. It is needed when the labels are traced.
        covariance: `"full"`, `"diagonal"`, `"spherical"` or `LowRank(rank)`.
        shared: whether all classes have one covariance, which makes the boundaries linear.
        class_prior: `(K,)`, normalised here; by default, the classes' shares of the weight.
        weights: `(n,)`. An integer repeats a row, and 0 deletes it whatever it holds.
        regularizer: `Friedman`, `Ridge`, `LedoitWolf`, `OAS`, `ShrunkenCentroids`, or your own.
        unbiased: divide scatters by n_k − 1, or n − K if shared; otherwise by n_k, or n.
        axis_name: inside `shard_map` or `vmap`, the axis over which the rows are divided.

    Raises:
        ValueError: for a bad shape or option, or a bad value in concrete input. Under a
            transformation, a bad value makes the model NaN.

    Example:
        >>> import gdajax as gda
        >>> params = fit([[-2.0], [0.0], [0.0], [2.0]], [0, 0, 1, 1], shared=True)
        >>> print(f"{gda.predict_proba(params, [0.5])[1]:.4f}")
        0.6225
    """
    shared, unbiased = check_flag(shared, "shared"), check_flag(unbiased, "unbiased")
    options = covariance, shared, class_prior, regularizer, unbiased, axis_name
    rows = Rows.of(x, y, weights, num_classes)
    return with_enough_digits(lambda rows: fit_rows(rows, *options), rows)


def fit_rows(
    rows: Rows,
    kind: Kind,
    shared: bool,
    class_prior: Data | None,
    regularizer: Regularizer | None,
    unbiased: bool,
    axis_name: Hashable | None = None,
) -> Params:
    """`fit` for checked rows and flags, in the rows' own working type."""
    extra = FromRows() if axis_name is not None else _low_rank_route(rows, kind, shared)
    stats = summarize_rows(rows, kind if extra.chunk is None else "diagonal", shared, axis_name)
    if getattr(regularizer, "needs_rows", False):
        options = structure_of(kind).correlated, unbiased
        parts = (fourth_moments(stats, chunk, *options) for chunk in rows.chunks())
        fourth = functools.reduce(jnp.add, parts)
        extra = extra._replace(fourth=fourth if axis_name is None else lax.psum(fourth, axis_name))
    return estimate_checked(stats, kind, class_prior, regularizer, unbiased, extra, rows, axis_name)


def _low_rank_route(rows: Rows, kind: Kind, shared: bool) -> FromRows:
    """The rows, if covariances are better built from them than from d×d statistics."""
    width, count = rows.x.shape[1], residual_count(rows)
    if isinstance(kind, LowRank):
        members = class_members(rows, shared)
        longest = count if members is None else members.shape[1]
        too_large = not fits_in_memory(stats_size(rows, kind, shared), rows.dtype)
        if longest < width or (members is not None and too_large):
            return FromRows(rows.whole(), members)
    elif structure_of(kind).correlated and is_wide(rows):
        check_memory(
            f"Full covariances for {rows.num_classes:,} classes in {count:,} × {width:,} data",
            count * (width + count * (1 if shared else rows.num_classes)),
            rows.dtype,
            "Use shared=True, covariance=LowRank(rank) or covariance='diagonal'.",
        )
        return FromRows(rows.whole())
    return FromRows()
