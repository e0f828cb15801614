"""Leave-one-out posteriors over a grid of a regularizer's settings."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float
from numpy.typing import NDArray

from gdajax._base.arrays import AnyArray, Data, as_array, on_host
from gdajax._base.checks import SHARE, Range, check_class_prior, check_flag, check_memory
from gdajax._base.padding import shortened
from gdajax._base.programs import is_traced, jit_with
from gdajax._base.rows import Rows
from gdajax._kernels.loops import even_chunks
from gdajax.fitting.fit import fit_rows
from gdajax.fitting.regularizers import (
    LinearShrinkage,
    Regularizer,
    as_pytree,
    is_built_in,
    leave_one_out_form,
)
from gdajax.kinds import kind_of
from gdajax.select._downdates import Rule, Sample
from gdajax.select._independent import loo_independent_grid
from gdajax.select._spectral import Blend, Target, by_whitened_spectra, settings_of
from gdajax.select.leave_one_out import leave_each_out

type Grid = dict[str, AnyArray]
"""The values to try for each setting. Its points are numbered with the first varying slowest."""

POOLING = (0.0, 0.125, 0.354, 0.65, 1.0)
SHRINKAGE = (0.0, 0.25, 0.5, 0.75, 1.0)
# The most log-posteriors that are held at once.
MOST_HELD = 2**23


def check_grid(given: Mapping[str, Data], limits: Range | None = None) -> Grid:
    """The values as flat arrays, within any `limits` if they can be read."""
    if not isinstance(given, Mapping) or not given:
        raise TypeError('grid must map settings to values, as {"amount": [0.01, 0.1]} does.')
    grid = {}
    for name, listed in given.items():
        values = as_array(listed, name)
        if values.ndim > 1 or values.size == 0:
            raise ValueError(f"{name} must be one or more numbers in a flat list, not {listed!r}.")
        grid[name] = (np.asarray(values) if on_host(values) else values).reshape(-1)
        if limits is not None:
            limits.check_each(values, name)
    return grid


def points(grid: Grid) -> Grid:
    """Each setting's value at every point."""
    xp: Any = np if all(isinstance(values, np.ndarray) for values in grid.values()) else jnp
    columns = xp.meshgrid(*grid.values(), indexing="ij")
    return {name: column.ravel() for name, column in zip(grid, columns, strict=True)}


def _in_parts(numbers: NDArray[Any], entries: int) -> list[NDArray[Any]]:
    """Runs of the first axis whose posteriors, at `entries` for each place, take little memory."""
    size = even_chunks(len(numbers), MOST_HELD // entries)[1]
    return [numbers[start : start + size] for start in range(0, len(numbers), size)]


def loo_over_grid(
    rows: Rows, sample: Sample, rule: Rule, make: Callable[..., Regularizer], grid: Grid
) -> tuple[Iterator[Array], NDArray[Any]]:
    """Log-posteriors `(..., n, K)` for `make(**point)` a part at a time, and the points' order."""
    first = {name: values[0] for name, values in grid.items()}
    example, kind, settings = make(**first), kind_of(rule.kind), points(grid)
    as_pytree(example)  # It raises for what is no regularizer.
    form, entries = leave_one_out_form(example, None), len(rows.y) * rows.num_classes
    numbers = np.arange(math.prod(map(len, grid.values()))).reshape([*map(len, grid.values())])

    stackable = is_built_in(form) and (isinstance(form, LinearShrinkage) or not rule.correlated)
    if not kind.plain or not stackable:

        def at(point: Grid) -> Array:
            return leave_each_out(replace(rule, regularizer=make(**point)), rows)

        # A plain function would be compiled again for each point, unless the point is traced.
        looped = not is_traced(sample, settings) and not jax.tree_util.all_leaves([example])
        chosen = numbers.ravel() if looped else _in_parts(numbers.ravel(), entries)
        parts = ({name: values[part] for name, values in settings.items()} for part in chosen)
        return (at(part) if looped else lax.map(at, part) for part in parts), numbers.ravel()

    forms = jax.vmap(lambda point: leave_one_out_form(make(**point), None))(settings)
    for name, limits in getattr(forms, "limits", {}).items():
        if (values := getattr(forms, name)) is not None:
            limits.check_each(values, name)
    rule = replace(rule, regularizer=forms)
    if not rule.correlated:
        runs = _in_parts(numbers.ravel(), entries)
        return (loo_independent_grid(sample, rule, run) for run in runs), numbers.ravel()

    # The points that have one pooling make a row, which costs one eigendecomposition.
    pooling = getattr(form, "pooling", None)
    axes = [axis for axis, value in enumerate(first.values()) if value is pooling]
    count = 1 if pooling is None else numbers.shape[axes[0]] if axes else numbers.size
    numbers = np.moveaxis(numbers, axes[0] if axes else 0, 0).reshape(count, -1)
    blocks = _in_parts(numbers, numbers.shape[1] * entries)
    blocks = [part.T for block in blocks for part in _in_parts(block.T, entries)]
    return (_by_forms(rows, sample, rule, block) for block in blocks), numbers.ravel()


def _by_forms(rows: Rows, sample: Sample, rule: Rule, numbers: NDArray[Any]) -> Array:
    """The scores of these stacked `LinearShrinkage` rules. Each row of them has one pooling."""
    (num_rows, width), classes, forms = rows.x.shape, rows.num_classes, cast(Any, rule.regularizer)
    side = min(num_rows, width)
    check_memory(
        f"A grid of {numbers.size} settings for {num_rows:,} rows of {width:,} features",
        classes * (numbers.size * num_rows // 2 + side * (side + classes)),
        rows.dtype,
        "Use a smaller grid, or kfold_log_posterior.",
    )
    grids = _settings(forms, numbers, 1 if rule.shared else classes, rows.dtype)
    options = rule.spectral(forms.standardize)
    log_p = by_whitened_spectra(sample, rule.class_prior, *grids, **options)
    if not is_traced(log_p) and np.isnan(np.asarray(log_p)[..., 0]).all():
        # If the input is at fault, a fit that cannot be singular raises for it.
        fit_rows(rows, "diagonal", True, rule.class_prior, LinearShrinkage(ridge=1.0), True)
    return log_p


@jit_with(2, 3)
def _settings(forms: LinearShrinkage, numbers: Array, count: int, dtype: Any) -> Any:
    def at(number: Array) -> tuple[Blend, Target]:
        return settings_of(jax.tree.map(lambda leaf: leaf[number], forms), count, dtype)

    return jax.vmap(at)(numbers[:, 0])[0], jax.vmap(jax.vmap(at))(numbers)[1]


def loo_friedman_grid(
    x: Data,
    y: Data,
    *,
    pooling: Data = POOLING,
    shrinkage: Data = SHRINKAGE,
    standardize: bool = True,
    num_classes: int | None = None,
    class_prior: Data | None = None,
    weights: Data | None = None,
    unbiased: bool = True,
) -> Float[Array, "pooling shrinkage n k"]:
    """`loo_log_posterior` for `Friedman(λ, γ)` at every pair of a `pooling` and a `shrinkage`.

    It takes one eigendecomposition for each λ and class. The default grid is the paper's. A row
    gets NaN wherever a covariance without it is singular, as at γ = 0 with too few rows.

    Example:
        >>> x, y = [[-2.0], [0.0], [0.5], [0.0], [2.0], [3.0]], [0, 0, 0, 1, 1, 1]
        >>> loo_friedman_grid(x, y, pooling=[0, 0.5, 1], shrinkage=[0, 1]).shape
        (3, 2, 6, 2)
    """
    rows = Rows.of(x, y, weights, num_classes).labelled().padded()
    grid = check_grid({"pooling": pooling, "shrinkage": shrinkage}, SHARE)
    flat, prior = points(grid), check_class_prior(class_prior, rows.num_classes)
    standardize = check_flag(standardize, "standardize")
    forms = LinearShrinkage(flat["pooling"], flat["shrinkage"], None, standardize)
    rule = Rule(prior, forms, "full", False, check_flag(unbiased, "unbiased"))
    numbers = np.arange(len(flat["pooling"])).reshape(len(grid["pooling"]), -1)
    return shortened(_by_forms(rows, Sample.of(rows), rule, numbers), (rows.count,), 2)
