"""What happened in a fit."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from gdajax._base.faults import warn
from gdajax._base.frames import Names
from gdajax._base.programs import is_traced, jit
from gdajax._base.pytree import pytree, static
from gdajax.fitting.repair import CAUSES
from gdajax.models import Calibrated, uncalibrated
from gdajax.models.gaussian import Params, over_batch

MOST_LISTED = 20
# With fewer degrees of freedom for each column, a full covariance's inverse is mostly noise.
ROWS_A_COLUMN = 2


class ConvergenceWarning(UserWarning):
    """An iterative fit ran out of steps."""


class FallbackWarning(UserWarning):
    """A covariance estimate was singular, so every class was shrunk."""


class PrecisionWarning(UserWarning):
    """Part of a column's variation was too small to use, or to measure."""


class FewRowsWarning(UserWarning):
    """A full covariance rests on so few rows that the textbook estimate predicts poorly."""


@pytree
class Diagnosis:
    """A fit's health as arrays. Printed outside a transformation, it is a readable summary."""

    counts: Float[Array, "*batch k"]
    """The total weight of each class's rows; −1 if the model was not fitted to rows."""
    constant: Bool[Array, "*batch d"]
    """The columns dropped for being constant."""
    dependent: Bool[Array, "*batch d"]
    """The columns dropped as linear combinations of others."""
    condition: Float[Array, "*batch k"]
    """The condition number of each class's covariance, with the columns standardised."""
    shrinkage: Float[Array, "*batch k"]
    fallback: Float[Array, "*batch k"]
    cause: Int[Array, "*batch k"]
    """Why each class was singular, as an index into `CAUSES`; 0 if it was not."""
    names: Names = static()

    def __str__(self) -> str:
        if is_traced(self) or self.counts.ndim != 1:
            return repr(self)
        own = jax.tree.map(np.asarray, self)
        lines = [f"{'class':>5} {'rows':>10} {'condition':>10} {'shrinkage':>10} {'fallback':>9}"]
        # Troubled classes come first, in case the list is cut.
        for k in np.sort(np.argsort(own.cause == 0, kind="stable")[:MOST_LISTED]):
            rows = "-" if own.counts[k] < 0 else f"{own.counts[k]:.8g}"
            note = "no rows" if own.counts[k] == 0 else ""
            note = f"singular: {CAUSES[own.cause[k]]}" if own.cause[k] else note
            lines.append(
                f"{k:>5} {rows:>10} {own.condition[k]:>10.3g} {own.shrinkage[k]:>10.3g} "
                f"{own.fallback[k]:>9.3g}  {note}".rstrip()
            )
        if len(own.counts) > MOST_LISTED:
            lines.append(f"and {len(own.counts) - MOST_LISTED} more classes")
        for label, mask in ("constant", own.constant), ("dependent", own.dependent):
            lines.append(f"{label} columns dropped: {_listed(_named(mask, self.names)) or 'none'}")
        return "\n".join(lines)


def _named(mask: Any, names: Names) -> list[Any]:
    return [j if names is None else names[j] for j in np.flatnonzero(mask).tolist()]


def _listed(items: list[Any], most: int = MOST_LISTED) -> str:
    rest = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(map(str, items[:most])) + rest


def diagnose(params: Params | Calibrated) -> Diagnosis:
    """Rows per class, dropped columns, conditioning and shrinkage. Batch axes carry through.

    Example:
        >>> import gdajax as gda
        >>> x = [[0.0, 5.0], [1.0, 5.0], [3.0, 5.0], [5.0, 5.0]]
        >>> print(diagnose(gda.fit(x, [0, 0, 1, 1])))
        class       rows  condition  shrinkage  fallback
            0          2          1          0         0
            1          2          1          0         0
        constant columns dropped: 1
        dependent columns dropped: none
    """
    params = uncalibrated(params)
    if not isinstance(params, Params):
        raise TypeError(f"diagnose takes a Params, not {type(params).__name__}.")
    return _diagnose(params)


@jit
def _diagnose(params: Params) -> Diagnosis:
    support, condition = params.factor.support, over_batch(lambda p: p.factor.condition(), params)
    return Diagnosis(
        counts=params.counts,
        constant=(support.mask == 0) & ~support.dependent,
        dependent=support.dependent,
        condition=jnp.broadcast_to(condition, params.counts.shape),
        shrinkage=params.shrinkage,
        fallback=params.fallback,
        cause=params.cause.astype(jnp.int32),
        names=params.origin.names,
    )


def warn_of_lost_columns(lost: Any, params: Params) -> None:
    """Name any columns of which more than rounding was lost."""
    kept, names = np.asarray(params.factor.support.mask) > 0.5, params.origin.names
    if dropped := _named(lost & ~kept, names):
        warn(
            f"Dropped the columns {_listed(dropped, 10)} (params.kept_features). Other columns "
            "explain all but about 1e-8 of their variance and the rest does not tell the classes "
            "apart, or their values are too small for the float type to tell from 0.",
            PrecisionWarning,
        )
    if faint := _named(lost & kept, names):
        warn(
            f"The columns {_listed(faint, 10)} tell the classes apart by a part of their variance "
            "that is lost in rounding, so they get too little weight. Work in float64; or, in "
            "place of Stats, use fit on the rows.",
            PrecisionWarning,
        )


def warn_of_few_rows(params: Params) -> None:
    """Say that the textbook estimate is close to singular."""
    width, counts = np.asarray(params.factor.support.mask).sum(), np.asarray(params.counts)
    smallest = np.where(counts > 0, counts, np.inf).argmin()
    whose = "pooled covariance" if params.shared else f"covariance of class {smallest}"
    warn(
        f"The {whose} has under {ROWS_A_COLUMN} degrees of freedom for each of its {width:.0f} "
        "features, so this textbook estimate will predict poorly. gdajax.select.best chooses a "
        "better model; or pass a regularizer, such as OAS().",
        FewRowsWarning,
    )


def why_singular(params: Params) -> str:
    """A sentence on which class was singular, and why."""
    causes = np.asarray(params.cause).astype(int)
    classes = np.flatnonzero(causes).tolist() or [0]
    reason = CAUSES[causes[classes[0]]]
    if params.shared:
        reason = reason.replace("it has", "the data has").replace("within it", "within the classes")
        return f"The pooled covariance is singular: {reason}."
    others = f" So is that of class {_listed(classes[1:], 5)}." if classes[1:] else ""
    return f"The covariance of class {classes[0]} is singular: {reason}.{others}"


def warn_of_fallback(params: Params) -> None:
    """Say that every class was shrunk, and why."""
    amount = np.max(np.asarray(params.fallback))
    warn(
        f"{why_singular(params)} Every class was shrunk, by up to {amount:.2g} (params.fallback). "
        "Pass a regularizer to choose the amount; gdajax.diagnose says more.",
        FallbackWarning,
    )
