"""Scores of sparse rows in time that follows their entries, for the models that allow it.

The host works out each row's log-densities, in float64, as a table. A `Tabulated` model reads them
back, so that posteriors, labels and decisions follow as they do for any model.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from numpy.typing import NDArray

from gdajax._base.origin import Origin
from gdajax._base.programs import jit, jit_with
from gdajax._base.pytree import pytree, static
from gdajax._base.sparse import Sparse, flagged_rows, not_finite
from gdajax._kernels.distances import Scorer, about_their_centre, linear_polynomial
from gdajax._kernels.sparse import (
    Floats,
    Matrix,
    sparse_distances,
    sparse_products,
    standardised_squares,
    sum_terms,
)
from gdajax.covariance import DiagonalFactor
from gdajax.models import Calibrated, Linear, Mixture, Model, Params
from gdajax.models.discriminant import UNRECORDED_ROWS
from gdajax.models.sample import Sample
from gdajax.models.student import Student

type Shortcut = Callable[[Any, Sparse, Any, Callable[..., Array]], Array | None]
"""From a model, sparse rows, other arrays and `evaluate_dense(model, rows)` to the results
`(n, ...)` of a `Prepare`; or to None, if the model needs its rows dense."""

# With more degrees of freedom, a t density is a Gaussian to the last digit.
MOST_FREEDOM = 1e30


def _doubles(values: Any) -> Floats:
    return np.asarray(values, np.float64)


class Independent(NamedTuple):
    """The host's copy of Gaussians with independent columns. Its formulas are `Gaussians`'s."""

    origin: Floats
    means: Floats
    """`(d, K)`."""
    inverse_sds: Floats
    """`(d, G)`; 0 in a dropped column."""
    log_dets: Floats
    kept: NDArray[np.bool_]
    tolerance: Floats
    rows: float

    @classmethod
    def of(cls, params: Params, counts: Array | None = None) -> "Independent | None":
        """None if the columns are correlated. `counts` replace the recorded numbers of rows."""
        factor = params.factor
        if not isinstance(factor, DiagonalFactor):
            return None
        kept = np.asarray(factor.support.mask) > 0.5
        scales = np.ascontiguousarray(np.where(kept, _doubles(factor.inverse_sds), 0).T)
        log_dets = -2 * np.log(np.where(scales == 0, 1, scales)).sum(0)
        rows = Sample(*_doubles(params.sample).T).rows if counts is None else _doubles(counts)
        means = np.ascontiguousarray(_doubles(params.offsets).T)
        support = kept, _doubles(factor.support.tolerance)
        return cls(params.origin.on_host(), means, scales, log_dets, *support, float(rows.sum()))

    def distances(self, x: Matrix) -> Floats:
        return sparse_distances(x, self.origin, self.means, self.inverse_sds)

    def penalty(self, x: Matrix) -> Floats:
        unit = np.exp(self.log_dets.mean() / (2 * max(int(self.kept.sum()), 1)))

        def term(values: Floats, columns: NDArray[Any]) -> Floats:
            errors = (values - self.origin[columns]) - self.means[columns, 0]
            squares = np.maximum((errors / unit) ** 2, np.finfo(np.float64).tiny)
            counted: Floats = np.where(np.abs(errors) > self.tolerance[columns], squares, 0)
            return counted[:, None]

        squares = sum_terms(x, np.flatnonzero(~self.kept & (self.tolerance >= 0)), term)
        return np.where(squares > 0, 2 * np.log1p(self.rows or UNRECORDED_ROWS) * (1 + squares), 0)

    def student(self, x: Matrix, df: Floats, spread: Floats, *, jointly: bool) -> Floats:
        """Log-densities of t classes: in all columns `jointly`, or else in each on its own."""
        from scipy.special import betaln, gammaln

        df, width = np.minimum(df, MOST_FREEDOM), int(self.kept.sum())
        size = max(width, 1) if jointly else 1
        height = (
            gammaln(size / 2) - betaln(df / 2, size / 2) - size / 2 * np.log(np.pi * df * spread)
        )
        scales = self.inverse_sds / np.sqrt(df * spread)
        if jointly:
            logs = np.log1p(sparse_distances(x, self.origin, self.means, scales))
        else:
            squares = standardised_squares(self.origin, self.means, scales)
            logs = sum_terms(x, np.flatnonzero(self.kept), lambda *at: np.log1p(squares(*at)))
        return _doubles(width / size * height - self.log_dets / 2 - (df + size) / 2 * logs)


@jit_with(1)
def _slopes(params: Params, dtype: np.dtype[Any]) -> tuple[Array, Array, Array]:
    """Σ⁻¹(μ_k − c) as `(d, K)`, for a centre c of the means; c; and whether their terms cancel."""
    params = jax.tree.map(lambda leaf: leaf.astype(dtype), params)
    centred, centre = about_their_centre(params.offsets)
    form = linear_polynomial(lambda v: params.factor.solve(v[None])[0], centred, 0 * centre)
    return -0.5 * form.slopes, centre[0], form.cancels


def _linear(params: Params, x: Sparse) -> Floats:
    """The relative log-densities of a shared kind, in the way of `linear_distances`."""
    origin, means = params.origin.on_host(), _doubles(params.offsets)

    def about(centre: Floats, slopes: Floats, rows: Matrix) -> Floats:
        lengths = np.einsum("jk,kj->k", slopes, means - centre)
        return _doubles(sparse_products(rows, origin, centre, slopes) - lengths / 2)

    slopes, centre, cancels = map(_doubles, _slopes(params, params.origin.working_type(x)))
    scores = about(centre, slopes, x.matrix)
    if cancels:
        nearest = scores.argmax(1)
        for k in np.unique(nearest):
            own = np.flatnonzero(nearest == k)
            scores[own] = about(means[k], slopes - slopes[:, [k]], x.matrix[own])
    return scores


def _gaussian(params: Params, x: Sparse, relative: bool) -> Floats | None:
    if relative and params.shared:
        return _linear(params, x)
    if (own := Independent.of(params)) is None:
        return None
    scores = -0.5 * (own.distances(x.matrix) + own.log_dets)
    if relative:
        return scores
    return _doubles(scores - 0.5 * (own.kept.sum() * math.log(2 * math.pi) + own.penalty(x.matrix)))


def student_table(
    own: Independent | None, x: Sparse, relative: bool, df: Any, spread: Any, *, jointly: bool
) -> Floats | None:
    """An entry of `TABLES` for t classes, whose scale matrices are `spread` times `own`'s."""
    if own is None:
        return None
    scores = own.student(x.matrix, _doubles(df), _doubles(spread), jointly=jointly)
    return scores if relative else scores - 0.5 * own.penalty(x.matrix)


def _student(model: Student, x: Sparse, relative: bool) -> Floats | None:
    return student_table(Independent.of(model.params), x, relative, model.df, 1.0, jointly=True)


def _given_linear(model: Linear, x: Sparse, relative: bool) -> Floats | None:
    if not relative:
        return None  # The dense route refuses it.
    origin, slopes = model.origin.on_host(), np.ascontiguousarray(_doubles(model.weights).T)
    prior = _doubles(model.class_prior)
    levels = _doubles(model.intercepts) - np.log(np.where(prior == 0, 1, prior))
    return _doubles(sparse_products(x.matrix, origin, 0 * origin, slopes) + levels)


TABLES: dict[type, Callable[[Any, Sparse, bool], Floats | None]] = {
    Params: _gaussian,
    Student: _student,
    Linear: _given_linear,
}
"""By a model's exact type, its log-densities `(n, K)`, relative or not, if it has a quick way."""


@pytree
class Tabulated(Model):
    """Stands in for a model on rows that hold its log-densities."""

    origin: Origin
    class_prior: Array
    presence: Array
    starts: tuple[int, int] = static()
    """The first column of the whole log-densities, and that of the relative ones."""

    @property
    def present(self) -> Array:
        return self.presence != 0

    def scorer(self, *, relative: bool) -> Scorer:
        start = self.starts[relative]
        return lambda table: table[:, start : start + self.num_classes]

    def scoring_cost(self) -> int:
        return self.num_features


def _wanted(model: Any, relative: bool) -> list[tuple[Any, bool]]:
    """The innermost models that scoring reads, each with whether it reads their relative scores."""
    if type(model) is Mixture:
        return _wanted(model.components, relative)
    if type(model) is Calibrated and not any(model.df):
        members = [own for member in model.members for own in _wanted(member, True)]
        return members if relative else members + _wanted(model.base, False)
    return [(model, relative)]


def _narrowed(table: Floats, x: Sparse, dtype: np.dtype[Any]) -> NDArray[Any]:
    """In the working type, with NaN for a row that is not finite."""
    table[flagged_rows(x, not_finite)] = np.nan
    with np.errstate(over="ignore"):
        return table.astype(dtype)


def by_table(*, relative: bool) -> Shortcut:
    """The shortcut for a `Prepare` that reads the rows through `model.scorer` alone."""

    def shortcut(model: Model, x: Sparse, _: Any, evaluate: Callable[..., Array]) -> Array | None:
        tables: list[Floats] = []
        starts, width, dtype = {}, 0, model.origin.working_type(x)
        for inner, is_relative in _wanted(model, relative):
            with np.errstate(all="ignore"):
                table = (
                    TABLES[type(inner)](inner, x, is_relative) if type(inner) in TABLES else None
                )
                if table is None:
                    return None
                # What is common to the classes goes now, while there are digits to spare.
                tables.append(table - table.max(1, keepdims=True) if is_relative else table)
            starts[id(inner), is_relative], width = width, width + table.shape[1]
        origin = Origin(*np.zeros((2, width), dtype))

        def stand_in(own: Any) -> Any:
            if type(own) is Mixture:
                return replace(own, components=stand_in(own.components))
            if type(own) is Calibrated:
                return replace(own, members=tuple(map(stand_in, own.members)))
            places = starts.get((id(own), False), 0), starts.get((id(own), True), 0)
            return Tabulated(origin, own.class_prior, _presence(own), places)

        # An infinite cell would mark its row as one that cannot be scored.
        cells = np.maximum(np.hstack(tables), np.finfo(dtype).min)
        return evaluate(stand_in(model), _narrowed(cells, x, dtype))

    return shortcut


@jit
def _presence(model: Model) -> Array:
    return model.present.astype(model.class_prior.dtype)


def by_distances(params: Params, x: Sparse, *_: Any) -> Array | None:
    """The shortcut for `mahalanobis_sq`."""
    with np.errstate(all="ignore"):
        if (own := Independent.of(params)) is None:
            return None
        squares = own.distances(x.matrix) + own.penalty(x.matrix)
    squares[:, np.asarray(params.counts) == 0] = np.inf
    placed: Array = jax.device_put(_narrowed(squares, x, params.origin.working_type(x)))
    return placed


def by_projection(model: Model, x: Sparse, basis: Any, _: Any) -> Array:
    """The shortcut for (x − basis.centre) @ basis.scaling, with x measured from the origin."""
    arrays = model.origin.on_host(), _doubles(basis.centre), _doubles(basis.scaling)
    with np.errstate(all="ignore"):
        products = sparse_products(x.matrix, *arrays)
    placed: Array = jax.device_put(_narrowed(products, x, model.origin.working_type(x)))
    return placed
