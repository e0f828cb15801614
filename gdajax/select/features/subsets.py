"""Fits that read only some of the columns, and score whole rows."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from gdajax._base.arrays import AnyArray, Data, as_array, on_host
from gdajax._base.checks import check_flag, first_index
from gdajax._base.faults import Faults
from gdajax._base.origin import Origin
from gdajax._base.programs import is_traced, jit
from gdajax._base.rows import Rows
from gdajax.fitting import methods
from gdajax.fitting.fit import fit_rows
from gdajax.fitting.precision import with_enough_digits
from gdajax.fitting.regularizers import Regularizer, standardizes
from gdajax.kinds import KindLike, kind_and_sharing, kind_of
from gdajax.kinds.eigen import CODES
from gdajax.models import Params
from gdajax.select.features.ranking import Ranking
from gdajax.select.features.steps import Stepwise


def fit_selected(
    x: Data,
    y: Data,
    *,
    features: Callable[..., Any] | Data,
    num_classes: int | None = None,
    covariance: KindLike = "full",
    shared: bool | None = None,
    class_prior: Data | None = None,
    weights: Data | None = None,
    regularizer: Regularizer | None = None,
    unbiased: bool = True,
) -> Params:
    """Choose columns, and `fit` to them alone. The model scores rows that have all d columns.

    With a function as `features`, this is a method for `kfold_log_posterior`, `simulate.bootstrap`
    and `simulate.study` that chooses from each training set's own rows. The chosen columns are the
    model's `kept_features`, less any that are redundant. With none, the model gives the prior.

    Args:
        x: rows `(n, d)`.
        y: labels `(n,)` in 0..K−1, or responsibilities `(n, K)`.
        features: a mask `(d,)`; column numbers, among which −1 stands for none; a result that has
            the field `selected`; or a function `(x, y, weights=, num_classes=)` that returns any
            of those, as `stepwise` and `rank_features` do.
        shared: by default the model is LDA, for which those two functions choose, unless
            `covariance` is a code.
        covariance: as in `fit`, but for `"spherical"`. The other options are those of `fit` too.

    Example:
        >>> import gdajax as gda
        >>> x = [[1, 0], [2, 1], [0, 2], [1, 3], [0, 4], [2, 5]]
        >>> model = fit_selected(x, [0, 0, 0, 1, 1, 1], features=gda.select.stepwise)
        >>> print(model.kept_features, gda.predict(model, [[99, 0], [99, 5]]))
        [False  True] [0 1]
    """
    rows = Rows.of(x, y, weights, num_classes)
    shared = covariance not in CODES if shared is None else shared
    covariance, shared = kind_and_sharing(covariance, shared)
    flags = shared, class_prior, regularizer, check_flag(unbiased, "unbiased")
    if kind_of(covariance).statistics == "spherical" or not standardizes(regularizer):
        raise ValueError(
            "fit_selected takes neither a spherical covariance nor standardize=False, which would "
            "average over the columns that are left out too. Call fit on x[:, features]."
        )
    chosen = _choose(features, x, y, rows, weights) if callable(features) else features
    mask, invalid = _mask_of(chosen, rows.x.shape[1])

    def of_rows(rows: Rows) -> Params:
        # A column of zeros is constant, so the fit drops it.
        if isinstance(rows.x, np.ndarray) and not is_traced(mask):
            rows, origin = replace(rows, x=np.where(np.asarray(mask), rows.x, 0)), None
        else:
            chunk = rows.whole()
            rows, origin = replace(rows, x=_zeroed(chunk.x, mask)), chunk.origin
        return _ignoring(fit_rows(rows, covariance, *flags), mask, origin, invalid)

    return with_enough_digits(of_rows, rows)


def _choose(choose: Callable[..., Any], x: Data, y: Data, rows: Rows, weights: Data | None) -> Any:
    if weights is not None and "weights" not in methods.parameters_of(choose):
        raise TypeError(
            "The function that chooses the features needs a parameter weights, since rows are left "
            "out or repeated by their weights here."
        )
    options: dict[str, Any] = {}
    if weights is not None:
        bound = methods.bound_weights(choose, rows.count)
        options["weights"] = weights if bound is None else bound * as_array(weights, "weights")
    if "num_classes" in methods.parameters_of(choose):
        options["num_classes"] = rows.num_classes
    return choose(x, y, **options)


def _mask_of(chosen: Any, width: int) -> tuple[AnyArray, Any]:
    """The chosen columns as a mask, and whether a traced choice is bad or has failed."""
    if isinstance(chosen, Ranking | Stepwise):
        # A failed choice selects nothing, which must not pass for a model of the prior.
        return _mask_of(chosen.selected, width)[0], chosen.failed
    given = as_array(getattr(chosen, "selected", chosen), "features")
    if given.dtype == bool and given.shape == (width,):
        return given, False
    if given.ndim != 1 or (given.size and given.dtype.kind not in "iu"):
        raise ValueError(
            f"features must be a mask of shape ({width},) or a list of column numbers, not "
            f"{given.dtype} of shape {given.shape}."
        )
    if not on_host(given):
        mask = jnp.zeros(width, bool).at[given].set(True, mode="drop", wrap_negative_indices=False)
        return mask, ((given < -1) | (given >= width)).any()
    given = np.asarray(given)
    if at := first_index((given < -1) | (given >= width)):
        raise ValueError(f"features has {given[at]}, which is no column number in 0..{width - 1}.")
    return np.isin(np.arange(width), given), False


@jit
def _zeroed(x: Array, mask: Bool[Array, " d"]) -> Array:
    return jnp.where(mask[None], x, jnp.zeros_like(x))


@jit
def _ignoring(params: Params, mask: Array, origin: Origin | None, invalid: Array) -> Params:
    """The model, with no check that the other columns are 0, and for rows not less any `origin`."""
    factor: Any = params.factor
    params = replace(params, factor=replace(factor, support=factor.support.without(~mask)))
    if origin is not None:
        offsets = jnp.where(mask[None], params.means, 0)
        params = replace(params, origin=origin, offsets=offsets)
    faults = Faults.of({"features": invalid})
    return replace(
        params, **faults.spoil({n: getattr(params, n) for n in ("offsets", "class_prior")})
    )
