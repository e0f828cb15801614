"""Filling in missing cells with their conditional means."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gdajax._base.arrays import AnyArray, Data, as_array, on_host
from gdajax._base.checks import check_class_prior, first_index
from gdajax._base.frames import column_names
from gdajax._base.origin import loses_digits
from gdajax._base.padding import for_padding, map_padded
from gdajax._base.programs import is_traced, jit_with
from gdajax._base.rows import class_numbers
from gdajax._kernels.arithmetic import log, matmul
from gdajax._kernels.devices import on_devices
from gdajax._kernels.loops import map_rows
from gdajax.models import Mixture, Model, Params, check_model, uncalibrated
from gdajax.models.discriminant import class_probabilities
from gdajax.scoring.evaluation import query_rows


def _gaussians(model: Any) -> Params:
    """The locations and scale matrices. A t density has the conditional mean of their Gaussian."""
    model = model.components if isinstance(model, Mixture) else model
    params = getattr(model, "params", model)
    check_model(params, Params)
    assert isinstance(params, Params)
    return params


def _conditional_mean(
    model: Model, prior: Array | None, row: Array, seen: Array, label: Array | None
) -> Array:
    """E[x | the seen cells, and the class if it is given], measured from the origin."""
    marginal, row = model.marginal(seen), jnp.where(seen, row, 0)
    whole, part = _gaussians(model), _gaussians(marginal)
    if label is None:
        scores = marginal.scorer(relative=True)(row[None])[0]
        classes = jax.nn.softmax(scores + log(class_probabilities(model, prior)))
    else:
        known = (label >= 0) & model.present[label]
        classes = jnp.where(
            known, jax.nn.one_hot(label, model.num_classes, dtype=row.dtype), jnp.nan
        )
    if isinstance(marginal, Mixture):
        within = jax.nn.softmax(marginal.component_scorer(relative=True)(row[None])[0], -1)
        classes = (classes[:, None] * within).ravel()

    def regress(group: Array, pull: Array) -> Array:
        return whole.factor.of_group(group).covariance().apply(pull[None])[0, 0]

    gaps = row[None] - part.offsets
    if whole.shared:
        pull = part.factor.solve(matmul(classes[None], gaps)[None])[0, 0]
        return matmul(classes, whole.offsets) + regress(jnp.int32(0), pull)
    moves = jax.vmap(regress)(jnp.arange(len(gaps)), part.factor.solve(gaps[:, None])[:, 0])
    return matmul(classes, whole.offsets + moves)


@jit_with(4)
def _impute(model: Model, x: Array, y: Array | None, prior: Array | None, centred: bool) -> Array:
    dtype = model.origin.working_type(x)
    model = jax.tree.map(lambda leaf: leaf.astype(dtype), model)
    cost = model.scoring_cost() + sum(leaf.size for leaf in jax.tree.leaves(model))

    def prepare(fixed: Any) -> Callable[[Any], Array]:
        model, prior = fixed

        def chunk(rows: Any) -> Array:
            seen = ~jnp.isnan(rows[0])
            known = jnp.where(seen, rows[0], 0)
            known = known if centred else model.origin.centre(known)
            each = jax.vmap(_conditional_mean, (None, None, 0, 0, 0))
            return each(model, prior, known, seen, rows[1])

        return chunk

    def local(fixed: Any, rows: Any, _: Any) -> Array:
        means = map_rows(prepare, fixed, rows, cost)
        if centred:
            return means
        return jnp.where(jnp.isnan(rows[0]), fixed[0].origin.place(means), rows[0].astype(dtype))

    rows = x.reshape(-1, x.shape[-1]), None if y is None else y.reshape(-1)
    return on_devices(local, (model, prior), rows, reduces=False).reshape(x.shape)


def impute(
    model: Model, x: Data, *, y: Data | None = None, class_prior: Data | None = None
) -> AnyArray:
    """Rows `(..., d)` with each NaN cell replaced by its mean given the rest of its row.

    For a Gaussian class that is μ_m + Σ_mo·Σ_oo⁻¹·(x_o − μ_o). It is averaged over the classes, and
    a mixture's components, by their probabilities given the observed cells. The result is a NumPy
    array if `x` has more digits than JAX is set to hold, so that none is lost.

    Args:
        model: any model of this library.
        x: rows with NaN where a cell is missing. The other cells come back as they are.
        y: the rows' classes `(...)`, if they are known.
        class_prior: replaces the model's prior.

    Example:
        >>> import gdajax as gda
        >>> params = gda.from_moments([[0.0, 10.0]], [[[1.0, 0.5], [0.5, 1.0]]])
        >>> impute(params, [2.0, float("nan")]).round(3).tolist()
        [2.0, 11.0]
    """
    check_model(model)
    model = uncalibrated(model)
    rows, prior = query_rows(model, x), check_class_prior(class_prior, model.num_classes)
    labels = None if y is None else class_numbers(for_padding(as_array(y, "y")), model.num_classes)
    if labels is not None:
        if labels.shape != rows.shape[:-1]:
            raise ValueError(f"y must have shape {rows.shape[:-1]}, not {labels.shape}.")
        if on_host(labels) and on_host(model.class_prior):
            usable = np.append(np.asarray(model.present), False)[np.asarray(labels)]
            if first_index(~usable) is not None:
                raise ValueError(
                    f"y must hold class numbers in 0..{model.num_classes - 1}, of classes that "
                    "had rows."
                )
    dtype = model.origin.working_type(rows)

    def imputed(rows: AnyArray, centred: bool) -> Array:
        def function(rows: Array, labels: Array | None) -> Array:
            return _impute(model, rows, labels, prior, centred)

        return map_padded(function, rows, labels, cost=model.num_features**2, send=lambda own: own)

    filled: AnyArray
    if isinstance(rows, np.ndarray) and loses_digits(rows, dtype):
        means = imputed(model.origin.centre(rows), True)
        if is_traced(means):
            placed = model.origin.place(means.reshape(-1, rows.shape[-1])).reshape(rows.shape)
            filled = jnp.where(np.isnan(rows), placed, rows.astype(dtype))
        else:
            filled = np.where(np.isnan(rows), model.origin.on_host() + np.asarray(means), rows)
    else:
        filled = imputed(rows, False)
    order = model.origin.column_order(column_names(x))
    return filled if order is None else filled[..., np.argsort(order)]
