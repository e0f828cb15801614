"""What the estimators share: validation, precision, scoring and pickling."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils import assert_all_finite, check_array
from sklearn.utils.validation import check_is_fitted, check_non_negative, validate_data

from gdajax import streaming
from gdajax._base.arrays import Data, borrow, check_numeric_columns
from gdajax._base.frames import Names, column_names, lists_labelled
from gdajax._base.origin import with_names
from gdajax._base.rows import Rows
from gdajax._base.sparse import Sparse, flagged_rows, is_sparse, refuse_sparse
from gdajax._kernels.platforms import has_float64
from gdajax.fitting.precision import to_float32
from gdajax.fitting.stats import Stats, checked_summary, merge
from gdajax.kinds import kind_and_sharing
from gdajax.scoring.scores import log_density, log_posterior, predict, predict_proba
from gdajax.sklearn import _labels
from gdajax.sklearn._batches import Batch, map_batches
from gdajax.storage.schema import pack, unpack

# The functions find bad cells in the course of their work, which saves a pass over the rows.
_ARRAY_CHECKS = {
    "dtype": [np.float64, np.float32],
    "ensure_all_finite": False,
    "accept_sparse": "csr",
}
_ON_DEVICE = ("_model", "_stats")
# A notebook evaluates every attribute that `dir` lists. Past this many columns, these are left out.
_COSTLY, _MOST_LISTED_COLUMNS = {"covariances_", "scalings_", "explained_variance_ratio_"}, 128
_MOST_DENSE_BYTES = 2**29

RULED_OUT = 700.0
"""How far a class of probability 0 scores below the others. exp(−700) is still a float64."""


class UnavailableError(ValueError, AttributeError):
    """This fit cannot give the attribute, so `hasattr` is False."""


@contextlib.contextmanager
def as_attribute() -> Iterator[None]:
    """A context for a property, in which a ValueError means that there is no such attribute."""
    try:
        yield
    except ValueError as error:
        raise UnavailableError(str(error)) from None


def _readable(X: Data, name: str = "X") -> Data:
    """The input for scikit-learn's validation, which ignores masks, categories and rows' labels."""
    try:
        if is_sparse(X):  # Its conversions would put the user's own matrix in order.
            return Sparse.of(X, name).matrix if X.ndim == 2 else X
        if isinstance(X, np.ma.MaskedArray) or lists_labelled(X):
            return borrow(X, name)
        check_numeric_columns(X, name)
    except TypeError as error:
        raise ValueError(str(error)) from None
    return X


def _rows(x: Data) -> Any:
    """What that validation gives, as the functions take it."""
    return Sparse.of(x, "X") if is_sparse(x) else x


def _sample_weights(sample_weight: Data | None, count: int) -> NDArray[np.float64] | None:
    if sample_weight is None:
        return None
    if np.isscalar(sample_weight):
        sample_weight = np.full(count, sample_weight)
    weights: NDArray[np.float64] = check_array(
        _readable(sample_weight, "sample_weight"),
        ensure_2d=False,
        dtype=np.float64,
        input_name="sample_weight",
    )
    if weights.shape != (count,):
        raise ValueError(f"sample_weight must have shape ({count},), not {weights.shape}.")
    check_non_negative(weights, "sample_weight")
    return weights


def marginalizes(nan_policy: str) -> bool:
    """Whether this value of `nan_policy=` lets queries hold NaN."""
    if nan_policy not in ("raise", "marginalize"):
        raise ValueError(f"nan_policy must be 'raise' or 'marginalize', not {nan_policy!r}.")
    return nan_policy == "marginalize"


def _unscored(result: NDArray[Any]) -> NDArray[np.intp]:
    """The rows that came out as NaN, or as the label −1."""
    first = result.reshape(len(result), -1)[:, :1]
    return np.flatnonzero(first < 0 if result.dtype.kind == "i" else np.isnan(first))


class Classifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """A fitted model behind scikit-learn's interface. A subclass supplies `_fit`."""

    class_prior: Any
    dtype: Any
    classes_: NDArray[Any]
    _model: Any
    _columns: Names
    _double: bool

    def _fit(self, batch: Batch) -> Any:
        raise NotImplementedError

    def _scores_nan(self) -> bool:
        """Whether a NaN cell in a query stands for a missing value."""
        return True

    def fit(self, X: Data, y: Data, sample_weight: Data | None = None) -> Self:
        """Fit to rows `(n, d)` and labels `(n,)`. An integer weight repeats a row; 0 deletes it."""
        batch = self._first_batch(X, y, sample_weight)
        with self._precision():
            self._model = self._fit(batch)
        self.classes_ = batch.classes
        return self

    def _first_batch(self, X: Data, y: Data, sample_weight: Data | None) -> Batch:
        """Forget any earlier fit, and take the columns and the float type from these rows."""
        for name in _ON_DEVICE:
            self.__dict__.pop(name, None)
        batch = self._batch(X, y, sample_weight, reset=True)
        if batch.weights is not None and not batch.weights.any():
            raise ValueError("Every sample_weight is zero, so there is nothing to fit.")
        return batch

    def _batch(self, X: Data, y: Data, sample_weight: Data | None, *, reset: bool) -> Batch:
        if not reset:
            self._check_columns(X)
        x, labels = validate_data(
            self, _readable(X), _labels.as_labels(y), reset=reset, **_ARRAY_CHECKS
        )
        if is_sparse(x) and not self.__sklearn_tags__().input_tags.sparse:
            refuse_sparse(x, "X")
        x = _rows(x)
        if reset:
            self._columns, self._double = column_names(X), self._works_in_double(x)
        classes, codes = _labels.encode(labels)
        # float64 rows stay so for a float32 fit, which centres them before it rounds them.
        x = x.astype(np.float64, copy=False) if self._double else x
        return Batch(x, codes, _sample_weights(sample_weight, len(x)), classes)

    def _works_in_double(self, x: NDArray[Any]) -> bool:
        if self.dtype is None:
            return bool(x.dtype == np.float64) and has_float64()
        with contextlib.suppress(TypeError):
            if np.dtype(self.dtype) in (np.float32, np.float64):
                return bool(np.dtype(self.dtype) == np.float64)
        raise ValueError(f"dtype must be None, float32 or float64, not {self.dtype!r}.")

    def _precision(self) -> contextlib.AbstractContextManager[Any]:
        """The fit's float type, for this thread and for the length of one call."""
        context: contextlib.AbstractContextManager[Any] = jax.enable_x64(self._double)
        return context

    def _check_columns(self, X: Data) -> None:
        """scikit-learn compares column names only if they are strings, and in a dataframe."""
        names, fitted = column_names(X), self._columns
        compared = hasattr(self, "feature_names_in_") and not lists_labelled(X)
        if names and fitted and names != fitted and not compared:
            raise ValueError(
                f"The columns of X must be those of the fit, in the same order: {fitted[:10]}, not "
                f"{names[:10]}."
            )

    def _prior(self, classes: NDArray[Any], growing: bool = False) -> NDArray[np.float64] | None:
        return _labels.prior_by_class(self.class_prior, classes, growing=growing)

    def _apply(
        self, function: Callable[..., Array], X: Data, if_empty: float | None = None
    ) -> NDArray[Any]:
        """`function(model, x)`, with `observed=` for the rows that have NaN cells.

        A row with no other cell gets `if_empty`, if that is given.
        """
        check_is_fitted(self)
        self._check_columns(X)
        x = _rows(validate_data(self, _readable(X), reset=False, **_ARRAY_CHECKS))
        with self._precision():
            if is_sparse(x):
                result = np.array(function(self._model, x))
            else:
                result = map_batches(lambda rows: function(self._model, rows), x)
            if not len(failed := _unscored(result)):
                return result
            rows = x[failed]
            cells = rows.matrix if is_sparse(rows) else rows
            assert_all_finite(cells, allow_nan=True, input_name="X")
            if (missing := flagged_rows(rows, np.isnan)).any():
                if not self._scores_nan():
                    raise ValueError(
                        f"Row {failed[missing][0]} of X contains NaN. To score rows by their other "
                        "cells, set nan_policy='marginalize'."
                    )
                result[failed] = map_batches(
                    lambda rows: function(self._model, rows, observed=~np.isnan(rows)), rows
                )
        if len(far := _unscored(result)):
            raise ValueError(
                f"Row {far[0]} of X is too far from the training rows to score in "
                f"{self._model.origin.high.dtype}."
            )
        if if_empty is not None:
            result[failed[map_batches(lambda own: np.isnan(own).all(1), rows)]] = if_empty
        return result

    def predict(self, X: Data) -> NDArray[Any]:
        """The most probable label of each row, `(n,)`."""
        numbers = self._apply(predict, X)
        return np.asarray(self.classes_.take(numbers))

    def predict_proba(self, X: Data) -> NDArray[Any]:
        """The probability of each class, `(n, K)`, in the order of `classes_`."""
        return self._apply(predict_proba, X)

    def predict_log_proba(self, X: Data) -> NDArray[Any]:
        """The log-probability of each class, `(n, K)`. It is never clipped."""
        return self._apply(log_posterior, X)

    def decision_function(self, X: Data) -> NDArray[Any]:
        """With two classes, the log-odds of the second, `(n,)`. Otherwise scores `(n, K)`.

        Those are `predict_log_proba`, or `X @ coef_.T + intercept_` for a fit that has them. All
        are finite: a class of probability 0 scores at least 700 below the best.
        """
        scores = self._class_scores(self.predict_log_proba(X))
        return scores[:, 1] - scores[:, 0] if scores.shape[1] == 2 else scores

    def _class_scores(self, log_p: NDArray[Any]) -> NDArray[Any]:
        if (possible := log_p > -np.inf).all():
            return log_p
        lowest = log_p.min(1, keepdims=True, where=possible, initial=0)
        return np.where(possible, log_p, lowest - RULED_OUT)

    def score_samples(self, X: Data) -> NDArray[Any]:
        """log p(x) for each row, `(n,)`. It is low for outliers, and NaN for an empty row."""
        return self._apply(log_density, X, if_empty=np.nan)

    def score(self, X: Data, y: Data, sample_weight: Data | None = None) -> float:
        """The share of the rows whose label is predicted."""
        found, truth = self.predict(X), np.asarray(_labels.as_labels(y))
        weights = _sample_weights(sample_weight, len(found))
        if object in (found.dtype, truth.dtype):
            found, truth = _labels.matches(found, truth), np.ones(len(truth), bool)
        return float(accuracy_score(truth, found, sample_weight=weights))

    def _read(self, read_out: Callable[[Any], Any]) -> Any:
        check_is_fitted(self)
        with self._precision(), as_attribute():
            return jax.tree.map(np.array, read_out(self._model))

    def _dense_covariances(self) -> Any:
        """Refused if they dwarf the model, since even `hasattr` builds them."""
        means = self.means_
        size = means.nbytes * means.shape[-1]
        stored = sum(leaf.nbytes for leaf in jax.tree.leaves(self._model))
        # A shared matrix is stored once, and repeating it for each class is no surprise.
        if size > max(_MOST_DENSE_BYTES, stored * means.size // means.shape[-1]):
            raise UnavailableError(
                f"covariances_ would take {size / 1e9:,.1f} GB. Read model_.variances, or "
                "model_.covariances if you need the dense matrices."
            )
        return self._read(lambda model: model.covariances)

    def __dir__(self) -> list[str]:
        wide = getattr(self, "n_features_in_", 0) > _MOST_LISTED_COLUMNS
        names = set(object.__dir__(self)) - (_COSTLY if wide else set())
        return [name for name in names if hasattr(self, name)]

    @property
    def model_(self) -> Any:
        """The model, for gdajax's functions. Its class k is `classes_[k]`.

        A float64 model is rounded to float32 unless JAX's float64 is on when this is read.
        """
        check_is_fitted(self)
        model = with_names(self._model, self._columns)
        if self._double and jax.dtypes.canonicalize_dtype(np.float64) != np.float64:
            with as_attribute():
                return jax.tree.map(jnp.asarray, to_float32(model))
        return model

    @property
    def means_(self) -> Any:
        """The means: `(K, d)`, or `(K, M, d)` for a mixture."""
        return self._read(lambda model: model.means)

    @property
    def class_prior_(self) -> Any:
        """The class probabilities `(K,)`."""
        return self._read(lambda model: model.class_prior)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_model")

    def __getstate__(self) -> dict[str, Any]:
        # The saved format names no class of this package, so those can move.
        state = dict(super().__getstate__())
        return state | {name: pack(state[name]) for name in _ON_DEVICE if name in state}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "feature_names_in_" in state:  # Older pickles hold an Arrow table's data as its names.
            self._columns = tuple(state["feature_names_in_"])
        for name in set(_ON_DEVICE) & set(state):
            # The first release pickled the objects themselves.
            content = unpack(*state[name]) if isinstance(state[name], tuple) else state[name]
            with self._precision():
                setattr(self, name, jax.tree.map(jnp.array, content))


class StreamingClassifier(Classifier):
    """A classifier whose model is a function of `Stats`, so that it can learn batch by batch."""

    covariance: Any
    shared: bool
    retention: float
    _stats: Stats
    _declared: bool

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _from_stats(
        self, stats: Stats, classes: NDArray[Any], class_prior: Any, rows: Rows | None
    ) -> Any:
        """The model of these statistics. `rows` are all those behind them, if they are at hand."""
        raise NotImplementedError

    def _fit(self, batch: Batch) -> Any:
        stats, rows = self._summarize(batch)
        model = self._from_stats(stats, batch.classes, self._prior(batch.classes), rows)
        self._stats, self._declared = stats, False
        return model

    def _summarize(self, batch: Batch) -> tuple[Stats, Rows]:
        kind, shared = kind_and_sharing(self.covariance, self.shared)
        rows = batch.for_summary(kind, shared).rows()
        try:
            return checked_summary(rows, kind, shared), rows
        except ValueError:
            batch.check_values()  # Its advice suits an estimator.
            raise

    def partial_fit(
        self, X: Data, y: Data, classes: Data | None = None, sample_weight: Data | None = None
    ) -> Self:
        """Take in one more batch, after `fit` or earlier batches. One that raises changes nothing.

        The model is that of `fit` on all the rows, with earlier ones discounted by `retention`. If
        `classes` is ever given, other labels are refused; until then, a new label adds a class.
        """
        first = not self.__sklearn_is_fitted__()
        if first:
            batch = self._first_batch(X, y, sample_weight)
        else:
            self._check_continues()
            batch = self._batch(X, y, sample_weight, reset=False)
        known = self._all_classes(batch.classes, classes, first)
        numbers = _labels.positions(batch.classes, known)[batch.y]
        with self._precision():
            stats, rows = self._summarize(batch._replace(y=numbers, classes=known))
            if not first:
                earlier = streaming.forget(self._stats, self.retention)
                if len(known) > len(self.classes_):
                    places = _labels.positions(self.classes_, known)
                    earlier = streaming.grow(earlier, len(known), positions=places)
                stats = merge(earlier, stats)
            prior = self._prior(known, growing=True)
            self._model = self._from_stats(stats, known, prior, rows if first else None)
        self._declared = classes is not None or (not first and self._declared)
        self._stats, self.classes_ = stats, known
        return self

    def _check_continues(self) -> None:
        if not hasattr(self, "_stats"):
            raise ValueError(
                "partial_fit cannot continue this fit, which kept no statistics: that is so for "
                "NaN cells, LedoitWolf, low-rank kinds and full covariances of wide data."
            )
        if (self._stats.kind, self._stats.shared) != kind_and_sharing(self.covariance, self.shared):
            raise ValueError("covariance or shared has changed since the first batch. Call fit.")

    def _all_classes(self, seen: NDArray[Any], given: Data | None, first: bool) -> NDArray[Any]:
        if given is None:
            if first:
                return seen
            return self.classes_ if self._declared else _labels.union(self.classes_, seen)
        classes, _ = _labels.encode(np.asarray(given).ravel())
        if not first and not set(self.classes_.tolist()) <= set(classes.tolist()):
            raise ValueError(f"classes={classes} must include the earlier ones, {self.classes_}.")
        return classes
