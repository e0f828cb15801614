"""From any outlier score to a stated rate of false alarms.

`held_out` holds the scores `(n,)` of ordinary rows that the model was not fitted to. Scores differ
in their direction, so `outliers_are` has no default: it is `"high"` for `outlier_scores` and for
distances, and `"low"` for densities and p-values. `weights` `(n,)` are counts: an integer repeats a
held-out row, and 0 deletes it whatever it holds.
"""

from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from gdajax._base.arrays import AnyArray, Data, as_array, float_type
from gdajax._base.checks import PROPER_SHARE
from gdajax._base.faults import Faults
from gdajax._base.padding import lengthened, map_padded, may_pad, padded_weights, standard_size
from gdajax._base.programs import jit
from gdajax.conformal._ranks import Ranked, Rate

type Direction = Literal["high", "low"]


def _sign(outliers_are: Direction) -> int:
    if not isinstance(outliers_are, str) or outliers_are not in ("high", "low"):
        raise ValueError(
            'outliers_are must be "high", as for outlier_scores and distances, or "low", as for '
            f"densities, not {outliers_are!r}."
        )
    return 1 if outliers_are == "high" else -1


def _floats(values: AnyArray, towards: int = 0) -> AnyArray:
    """Host values in their working type: the nearest, or else the next above (1) or below (−1)."""
    if not isinstance(values, np.ndarray):
        return values
    with np.errstate(over="ignore"):
        narrow = values.astype(float_type(values))
    if not towards:
        return narrow
    short = towards * narrow < towards * values.astype(np.float64)
    narrow = np.where(short, np.nextafter(narrow, narrow.dtype.type(towards * np.inf)), narrow)
    # A device takes a subnormal number for 0.
    tiny = np.finfo(narrow.dtype).tiny
    return np.where((towards * narrow > 0) & (np.abs(narrow) < tiny), towards * tiny, narrow)


def _ranked(held_out: AnyArray, weights: Data | None, sign: int) -> Ranked:
    if held_out.ndim != 1 or len(held_out) == 0:
        raise ValueError(
            f"held_out must have one score for each row, shape (n ≥ 1,), not {held_out.shape}. "
            "Reduce a score for each class to its nearest, and use jax.vmap for many data sets."
        )
    counts = None if weights is None else _floats(as_array(weights, "weights"))
    if counts is not None and counts.shape != held_out.shape:
        raise ValueError(f"weights must have shape {held_out.shape}, not {counts.shape}.")
    arrays: Any = held_out, counts
    if may_pad(held_out, counts):
        size = standard_size(len(held_out), 1)
        arrays = lengthened(held_out, size), padded_weights(counts, len(held_out), size)
    ranked, faults = _rank(*arrays, np.int8(sign))
    faults.report()
    return ranked


@jit
def _rank(scores: Array, weights: Array | None, sign: Array) -> tuple[Ranked, Faults]:
    scores = scores.astype(float_type(scores))
    weights = jnp.ones_like(scores) if weights is None else weights.astype(float)
    wrong, unscored = ~((weights >= 0) & jnp.isfinite(weights)), jnp.isnan(scores) & (weights != 0)
    flags = {
        "weights must be finite and not negative, unlike that of row {at}.": wrong,
        "Row {at} of held_out is NaN. Give it weight 0 to leave it out.": unscored,
        "There are no held-out rows: every weight is 0.": (weights == 0).all(),
    }
    faults = Faults.of(flags)
    return faults.spoil(Ranked.of(sign.astype(scores.dtype) * scores, weights)[0]), faults


def outlier_threshold(
    held_out: Data,
    *,
    outliers_are: Direction,
    false_alarm_rate: Data = 0.05,
    weights: Data | None = None,
) -> Float[Array, ""]:
    """The score that a new ordinary row passes with a chance of at most α, `false_alarm_rate`.

    Flag a row whose score is strictly beyond it: above for `"high"`, and below for `"low"`. It is
    the held-out score of rank ⌈(n + 1)·(1 − α)⌉, counted from the ordinary end. Under 1/α − 1 rows
    are too few, and give an infinite threshold, which flags nothing. The rate may be traced.

    Example:
        >>> print(outlier_threshold(np.arange(1, 40), outliers_are="high"))
        38.0
        >>> print(outlier_threshold(np.arange(1, 10), outliers_are="low"))
        -inf
    """
    sign, rate = _sign(outliers_are), PROPER_SHARE.check(false_alarm_rate, "false_alarm_rate")
    # Rounded outwards, the threshold is not passed by a float64 score that ties with it.
    ranked = _ranked(_floats(as_array(held_out, "held_out"), sign), weights, sign)
    return _threshold(ranked, Rate(rate), np.int8(sign))


@jit
def _threshold(ranked: Ranked, rate: Rate, sign: Array) -> Array:
    return sign.astype(ranked.scores.dtype) * ranked.threshold(rate)


def outlier_p_values(
    scores: Data, *, held_out: Data, outliers_are: Direction, weights: Data | None = None
) -> Float[Array, "..."]:
    """(1 + the number of held-out scores at least as extreme)/(n + 1), for scores of any shape.

    A new ordinary row has p ≤ α with a chance of at most α, and those are the rows beyond
    `outlier_threshold`. No value is under 1/(n + 1). A score of NaN gives NaN.

    Example:
        >>> p = outlier_p_values([2.5, 9.0], held_out=[1.0, 2.0, 3.0], outliers_are="high")
        >>> p.tolist()
        [0.5, 0.25]
    """
    sign, new = _sign(outliers_are), _floats(as_array(scores, "scores"))
    ranked = _ranked(_floats(as_array(held_out, "held_out")), weights, sign)
    # On the host, a new axis compiles nothing.
    column = (np.asarray(new) if may_pad(new) else new)[..., None]
    return map_padded(lambda own: _p_values(ranked, own, np.int8(sign)), column, cost=1)


@jit
def _p_values(ranked: Ranked, column: Array, sign: Array) -> Array:
    scores = column[..., 0].astype(float_type(column))
    return ranked.p_values(sign.astype(scores.dtype) * scores).astype(scores.dtype)
