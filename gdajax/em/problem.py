"""From a user's rows and options to the arguments of the EM engine."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any, NamedTuple, Self, cast

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from gdajax._base import checks
from gdajax._base.arrays import AnyArray, Data, as_array, on_host
from gdajax._base.origin import Origin, loses_digits
from gdajax._base.padding import for_padding, lengthened
from gdajax._base.pytree import pytree, static
from gdajax._base.rows import Chunk, Rows, class_numbers
from gdajax._kernels.arithmetic import inverse_sqrt
from gdajax.covariance import Moments
from gdajax.covariance.moments import standardised_trace
from gdajax.em.basis import may_need_basis
from gdajax.em.maximization import FLOOR
from gdajax.fitting.estimation import estimate_from
from gdajax.fitting.regularizers import (
    Regularizer,
    as_pytree,
    needs_rows,
    requirement,
    standardizes,
)
from gdajax.fitting.repair import shrunk
from gdajax.fitting.stats import Stats, summarize_rows
from gdajax.fitting.step import Evidence
from gdajax.kinds import KindLike, kind_and_sharing, kind_of
from gdajax.kinds.ties import Ties
from gdajax.models import Params, Sharing
from gdajax.scoring.scores import predict

MAX_STEPS, TOLERANCE = 500, 1e-5

Summarize = Callable[[Rows, KindLike, bool, Hashable | None], tuple[Stats, Rows | None]]
"""From rows to the statistics of one Gaussian for each class, and any rows that have just those."""


def summarize_plainly(
    rows: Rows, kind: KindLike, shared: bool, axis_name: Hashable | None
) -> tuple[Stats, Rows]:
    return summarize_rows(rows, kind, shared, axis_name), rows


def _where(mask: AnyArray, a: Any, b: Any) -> AnyArray:
    xp: Any = jnp if any(isinstance(part, Array) for part in (mask, a, b)) else np
    chosen: AnyArray = xp.where(mask, a, b)
    return chosen


def _without_unknown(y: Data, labeled: Data | None) -> tuple[Data, AnyArray | None]:
    """The labels with class 0 in place of the unknown ones, and the checked mask."""
    if labeled is None:
        return y, None
    y, mask = for_padding(as_array(y, "y")), for_padding(as_array(labeled, "labeled"))
    if mask.dtype != bool:
        raise TypeError(f"labeled must be a boolean mask, True where y is known, not {mask.dtype}.")
    if mask.shape != y.shape[:1] or y.ndim not in (1, 2):
        raise ValueError(f"labeled must have one entry for each of y {y.shape}, not {mask.shape}.")
    if on_host(mask) and not np.asarray(mask).any():
        raise ValueError("labeled is False for every row. For one class, pass y=0 for all rows.")
    if y.ndim == 1:
        return _where(mask, y, np.zeros((), y.dtype)), mask
    return _where(mask[:, None], y, np.eye(1, y.shape[1], dtype=y.dtype)), mask


def for_each_class(values: AnyArray, count: int) -> AnyArray:
    """Each row `count` times in a row, as responsibilities for that many classes need it."""
    xp: Any = jnp if isinstance(values, Array) else np
    copies = xp.broadcast_to(values[:, None], (len(values), count, *values.shape[1:]))
    longer: AnyArray = copies.reshape(len(values) * count, *values.shape[1:])
    return longer


def _with_hard_labels(rows: Rows) -> Rows:
    """Responsibilities as weights on one copy of the row for each class."""
    shares = rows.y
    if rows.weights is not None:
        weights = rows.weights[:, None]
        shares = _where(weights != 0, shares, 0) * weights
    labels = np.tile(np.arange(rows.num_classes, dtype=np.int32), len(shares))
    x = for_each_class(for_padding(rows.x), rows.num_classes)
    return replace(rows, x=x, y=labels, weights=shares.reshape(-1))


def _cautious(moments: Moments) -> Moments:
    """The fallback for singular estimates, whether needed or not: a few rows mislead without it."""
    return moments.replace(covariance=shrunk(moments, jnp.asarray(True))[0])


@pytree
class GaussianFourth:
    """A regularizer that is given a Gaussian's fourth moments where none have been measured."""

    regularizer: Regularizer

    def __call__(self, moments: Moments) -> Moments:
        unit = moments.unit(self.standardize)
        squares = moments.covariance.square_trace(inverse_sqrt(unit))
        trace = standardised_trace(moments.covariance, unit)
        fourth = 2 * squares + (trace**2 if moments.covariance.correlated else squares)
        if moments.fourth is not None:
            fourth = jnp.where(moments.fourth < 0, fourth, moments.fourth)
        return self.regularizer(moments.replace(fourth=fourth))

    @property
    def requirement(self) -> str:
        return requirement(self.regularizer)

    @property
    def standardize(self) -> bool:
        return standardizes(self.regularizer)

    def __repr__(self) -> str:
        return repr(self.regularizer)


def kind_and_tying(covariance: KindLike, shared: Sharing) -> tuple[KindLike, Sharing]:
    """`kind_and_sharing`, where `shared` may also be `"class"`."""
    within = shared == "class"
    tied = within or checks.check_flag(shared, "shared, unless 'class',")
    covariance, tied = kind_and_sharing(covariance, tied)
    return covariance, "class" if within else tied


class Options(NamedTuple):
    """What all the EM fits take from their caller."""

    covariance: KindLike = "full"
    shared: Sharing = False
    class_prior: Data | None = None
    regularizer: Regularizer | None = None
    floor: ArrayLike | None = None
    tolerance: ArrayLike = TOLERANCE
    max_steps: int = MAX_STEPS


@pytree
class Problem:
    """Checked rows and options, and the plain fit from which the safeguard is fixed."""

    rows: Chunk
    """With hard labels. An unlabelled row has the class that the labelled rows suggest."""
    labeled: AnyArray | None
    stats: Stats
    reference: Params
    class_prior: AnyArray | None
    regularizer: Regularizer | None
    ties: Ties | None
    floor: ArrayLike
    tolerance: ArrayLike
    yields: bool = static()
    """Whether the floor is a mixture's default, which a sound covariance may go under."""
    max_steps: int = static()
    shared: Sharing = static()
    incomplete: bool = static()
    whitens: bool = static()
    """Whether the data may be so ill-conditioned that EM needs a `Basis`."""
    axis_name: Hashable | None = static()
    grain: Array | None = None
    """`Safeguard.grain`."""

    @property
    def independent(self) -> bool:
        """Whether each class has a likelihood of its own. A constraint may tie them together."""
        separable = kind_of(self.stats.kind).separable
        return self.shared is not True and self.labeled is None and separable

    @classmethod
    def of(
        cls,
        rows: Rows,
        labeled: AnyArray | None,
        options: Options,
        axis_name: Hashable | None,
        *,
        summarize: Summarize = summarize_plainly,
        incomplete: bool = False,
        models: int = 1,
    ) -> Self:
        """Check everything. `models` is the number of Gaussians that the fit holds for a class."""
        covariance, shared, class_prior, regularizer, floor, tolerance, max_steps = options
        covariance, shared = kind_and_tying(covariance, shared)
        kind = kind_of(covariance, "em")
        max_steps, width = checks.check_count(max_steps, "max_steps"), rows.x.shape[1]
        yields, floor = floor is None, FLOOR if floor is None else floor
        floor = checks.PROPER_SHARE.check(floor, "floor")
        tolerance = checks.NOT_NEGATIVE.check(tolerance, "tolerance")
        prior = checks.check_class_prior(class_prior, rows.num_classes)
        entries = width**kind.structure.axes
        checks.check_memory(
            f"EM for {rows.num_classes * models:,} Gaussians of {width:,} features",
            models * (rows.num_classes * (width + max_steps + (shared is not True) * entries)),
            rows.dtype,
            "Use shared=True or covariance='diagonal', or fewer components, restarts or steps.",
        )
        regularized, given = as_pytree(regularizer), rows
        if regularized is not None and needs_rows(regularized):
            regularized = GaussianFourth(regularized)

        def plain_fit(rows: Rows, prior: Any, regularizer: Any) -> tuple[Stats, Params]:
            stats, behind = summarize(rows, covariance, shared is True, axis_name)
            check = functools.partial(given.check_values, allow_nan=incomplete)
            arguments = Evidence(stats, covariance), prior, regularizer, False
            return stats, estimate_from(*arguments, behind, axis_name, check)

        if rows.y.ndim == 2:
            labeled = None if labeled is None else for_each_class(labeled, rows.num_classes)
            rows = _with_hard_labels(rows)
        rows = rows.padded()
        if labeled is not None:
            labeled = lengthened(labeled, len(rows.x), True) if rows.fillers else labeled
            known = labeled if rows.weights is None else _where(labeled, rows.weights, 0)
            _, first = plain_fit(replace(rows, weights=known), None, _cautious)
            observed = rows.x == rows.x if incomplete else None
            guesses = predict(first, rows.x, observed=observed)
            labels = _where(labeled, class_numbers(rows.y, rows.num_classes), guesses)
            rows = replace(rows, y=labels)
        stats, reference = plain_fit(rows, prior, regularized)
        chunk = centred_chunk(rows) if incomplete else rows.whole()
        # Constraints, regularizers and missing cells are tied to the columns as they are.
        any_basis = kind.affine and regularizer is None and not incomplete
        whitens = any_basis and may_need_basis(reference, stats)
        settings = floor, tolerance, yields, max_steps, shared, incomplete, whitens, axis_name
        parts = chunk, labeled, stats, reference, prior, regularized, kind.ties()
        return cls(*parts, *cast(Any, settings))


def centred_chunk(rows: Rows) -> Chunk:
    """`rows.whole()` for rows with NaN cells, which must not hide a column's offset."""
    x = rows.x
    if not isinstance(x, np.ndarray) or x.dtype.kind != "f" or not loses_digits(x, rows.dtype):
        return rows.whole()
    seen = ~np.isnan(x)
    if rows.weights is not None and on_host(rows.weights):
        seen &= np.asarray(rows.weights)[:, None] != 0
    ranks = np.cumsum(seen, 0, dtype=np.int32)
    chosen = [(ranks > (ranks[-1] - 1) * part // 2).argmax(0) for part in range(3)]
    origin = Origin.near(np.take_along_axis(x, np.stack(chosen), 0), names=rows.names)
    return replace(replace(rows, x=origin.centre(x)).whole(), origin=origin)


def training_rows(
    x: Data, y: Data, weights: Data | None, labeled: Data | None, num_classes: int | None
) -> tuple[Rows, AnyArray | None]:
    """The rows with their shapes checked, and the mask of those whose label is known."""
    y, mask = _without_unknown(y, labeled)
    return Rows.of(x, y, weights, num_classes), mask
