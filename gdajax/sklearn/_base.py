"""What the estimators share: validation, precision, scoring and pickling."""

import contextlib
from collections.abc import Callable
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

from gdajax import scoring, streaming
from gdajax._arrays import Data, Names, as_array, column_names
from gdajax._nodes import to_float32, with_names
from gdajax.sklearn import _labels
from gdajax.sklearn._batches import Batch, map_batches
from gdajax.stats import Stats, merge, summarize

# The functions find bad cells in the course of their work, which saves a pass over the rows.
_ARRAY_CHECKS = {"dtype": [np.float64, np.float32], "ensure_all_finite": False}
_ON_DEVICE = ("_model", "_stats")


def _unmasked(X: Data) -> Data:
    """Masked cells as NaN. scikit-learn's validation would read the values under the mask."""
    return as_array(X, "X") if isinstance(X, np.ma.MaskedArray) else X


def _sample_weights(sample_weight: Data | None, count: int) -> NDArray[np.float64] | None:
    if sample_weight is None:
        return None
    if np.isscalar(sample_weight):
        sample_weight = np.full(count, sample_weight)
    weights: NDArray[np.float64] = check_array(
        sample_weight, ensure_2d=False, dtype=np.float64, input_name="sample_weight"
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
            self, _unmasked(X), _labels.as_labels(y), reset=reset, **_ARRAY_CHECKS
        )
        if reset:
            self._columns, self._double = column_names(X), self._works_in_double(x)
        classes, codes = _labels.encode(labels)
        # float64 rows stay so for a float32 fit, which centres them before it rounds them.
        x = x.astype(np.float64, copy=False) if self._double else x
        return Batch(x, codes, _sample_weights(sample_weight, len(x)), classes)

    def _works_in_double(self, x: NDArray[Any]) -> bool:
        if self.dtype is None:
            return bool(x.dtype == np.float64) and jax.default_backend() != "tpu"
        with contextlib.suppress(TypeError):
            if np.dtype(self.dtype) in (np.float32, np.float64):
                return bool(np.dtype(self.dtype) == np.float64)
        raise ValueError(f"dtype must be None, float32 or float64, not {self.dtype!r}.")

    def _precision(self) -> contextlib.AbstractContextManager[Any]:
        """The fit's float type, for this thread and for the length of one call."""
        context: contextlib.AbstractContextManager[Any] = jax.enable_x64(self._double)
        return context

    def _check_columns(self, X: Data) -> None:
        """scikit-learn compares column names only if they are strings."""
        names, fitted = column_names(X), self._columns
        if names and fitted and names != fitted and not hasattr(self, "feature_names_in_"):
            raise ValueError(
                f"The columns of X must be those of the fit, in the same order: {fitted[:10]}, not "
                f"{names[:10]}."
            )

    def _prior(self, classes: NDArray[Any]) -> NDArray[np.float64] | None:
        return _labels.prior_by_class(self.class_prior, classes)

    def _apply(self, function: Callable[..., Array], X: Data) -> NDArray[Any]:
        """`function(model, x)`, with `observed=` for the rows that have NaN cells."""
        check_is_fitted(self)
        self._check_columns(X)
        x = validate_data(self, _unmasked(X), reset=False, **_ARRAY_CHECKS)
        with self._precision():
            result = map_batches(lambda rows: function(self._model, rows), x)
            if not len(failed := _unscored(result)):
                return result
            rows = x[failed]
            assert_all_finite(rows, allow_nan=True, input_name="X")
            if (missing := np.isnan(rows).any(1)).any():
                if not self._scores_nan():
                    raise ValueError(
                        f"Row {failed[missing][0]} of X contains NaN. To score rows by their other "
                        "cells, set nan_policy='marginalize'."
                    )
                result[failed] = map_batches(
                    lambda rows: function(self._model, rows, observed=~np.isnan(rows)), rows
                )
        if len(failed := _unscored(result)):
            raise ValueError(
                f"Row {failed[0]} of X is too far from the training rows to score in "
                f"{self._model.origin.high.dtype}."
            )
        return result

    def predict(self, X: Data) -> NDArray[Any]:
        """The most probable label of each row, `(n,)`."""
        numbers = self._apply(scoring.predict, X)
        return self.classes_.take(numbers)

    def predict_proba(self, X: Data) -> NDArray[Any]:
        """The probability of each class, `(n, K)`, in the order of `classes_`."""
        return self._apply(scoring.predict_proba, X)

    def predict_log_proba(self, X: Data) -> NDArray[Any]:
        """The log-probability of each class, `(n, K)`. It is never clipped."""
        return self._apply(scoring.log_posterior, X)

    def decision_function(self, X: Data) -> NDArray[Any]:
        """With two classes, the log-odds of the second, `(n,)`. Otherwise `predict_log_proba`."""
        log_p = self.predict_log_proba(X)
        return log_p[:, 1] - log_p[:, 0] if log_p.shape[1] == 2 else log_p

    def score_samples(self, X: Data) -> NDArray[Any]:
        """log p(x) for each row, `(n,)`. It is low for outliers."""
        return self._apply(scoring.log_density, X)

    def score(self, X: Data, y: Data, sample_weight: Data | None = None) -> float:
        """The share of the rows whose label is predicted."""
        found, truth = self.predict(X), np.asarray(_labels.as_labels(y))
        if found.dtype == object:  # scikit-learn's metrics refuse objects other than strings.
            found, truth = found.astype(str), truth.astype(str)
        return float(accuracy_score(truth, found, sample_weight=sample_weight))

    def _read(self, read_out: Callable[[Any], Any]) -> Any:
        check_is_fitted(self)
        with self._precision():
            return jax.tree.map(np.array, read_out(self._model))

    @property
    def model_(self) -> Any:
        """The model, for gdajax's functions. Its class k is `classes_[k]`.

        A float64 model is rounded to float32 unless JAX's float64 is on when this is read.
        """
        check_is_fitted(self)
        model = with_names(self._model, self._columns)
        if self._double and jax.dtypes.canonicalize_dtype(np.float64) != np.float64:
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
        # JAX rounds its own float64 arrays when it unpickles them with float64 off.
        state = dict(super().__getstate__())
        return state | {n: jax.tree.map(np.asarray, state[n]) for n in _ON_DEVICE if n in state}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for name in set(_ON_DEVICE) & set(state):
            with self._precision():
                setattr(self, name, jax.tree.map(jnp.array, state[name]))


class StreamingClassifier(Classifier):
    """A classifier whose model is a function of `Stats`, so that it can learn batch by batch."""

    covariance: Any
    shared: bool
    retention: float
    _stats: Stats
    _declared: bool

    def _from_stats(self, stats: Stats, classes: NDArray[Any]) -> Any:
        raise NotImplementedError

    def _fit(self, batch: Batch) -> Any:
        stats = self._summarize(batch)
        model = self._from_stats(stats, batch.classes)
        self._stats, self._declared = stats, False
        return model

    def _summarize(self, batch: Batch) -> Stats:
        x, y, weights, classes = batch.for_summary(self.covariance, self.shared)
        kind = {"covariance": self.covariance, "shared": self.shared}
        try:
            return summarize(x, y, num_classes=len(classes), weights=weights, **kind)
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
            stats = self._summarize(batch._replace(y=numbers, classes=known))
            if not first:
                earlier = streaming.forget(self._stats, self.retention)
                if len(known) > len(self.classes_):
                    places = _labels.positions(self.classes_, known)
                    earlier = streaming.grow(earlier, len(known), positions=places)
                stats = merge(earlier, stats)
            self._model = self._from_stats(stats, known)
        self._declared = classes is not None or (not first and self._declared)
        self._stats, self.classes_ = stats, known
        return self

    def _check_continues(self) -> None:
        if not hasattr(self, "_stats"):
            raise ValueError(
                "partial_fit cannot continue this fit, which kept no statistics: that is so for "
                "NaN cells, LedoitWolf, LowRank and full covariances of wide data."
            )
        if (self._stats.kind, self._stats.shared) != (self.covariance, self.shared):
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
