"""The Gaussian classifiers as one estimator."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from gdajax._base.arrays import Data
from gdajax._base.checks import check_count
from gdajax._base.programs import jit
from gdajax._base.rows import Rows
from gdajax._base.sparse import flagged_rows, is_sparse
from gdajax.em import fit_incomplete
from gdajax.fitting.estimation import estimate_from
from gdajax.fitting.fit import fit
from gdajax.fitting.regularizers import Regularizer, needs_rows
from gdajax.fitting.stats import Stats
from gdajax.fitting.step import Evidence
from gdajax.kinds import KindLike, kind_and_sharing, kind_of
from gdajax.kinds.plain import is_wide
from gdajax.models import Params
from gdajax.scoring.fisher import fisher_basis, project
from gdajax.scoring.imputation import impute
from gdajax.scoring.linear import linear_form
from gdajax.sklearn._base import RULED_OUT, StreamingClassifier, as_attribute
from gdajax.sklearn._batches import Batch


@jit
def _pooled(params: Params) -> Params:
    return params.pooled(params.counts / params.counts.sum())


@jit
def _linear_form(params: Params) -> tuple[Array, Array, Array]:
    """`linear_form` as scikit-learn has it: finite, and with two classes, of the log-odds alone."""
    (slopes, intercepts), level = linear_form(params)
    # The best score is never under the mean, so a constant below that is never chosen.
    intercepts = jnp.where(params.class_prior > 0, intercepts, level - RULED_OUT)
    if len(slopes) == 2:
        return slopes[1:] - slopes[:1], intercepts[1:] - intercepts[:1], level
    return slopes, intercepts, level


class GaussianClassifier(
    ClassNamePrefixFeaturesOutMixin,  # type: ignore[misc]
    TransformerMixin,  # type: ignore[misc]
    StreamingClassifier,
):
    """QDA by default, LDA with `shared=True`, naive Bayes with `covariance="diagonal"`.

    A NaN cell is a missing value. Training rows with any are fitted by `fit_incomplete`, which
    maximises the likelihood and so ignores `unbiased`. A query is scored by its other cells.
    X may be a SciPy sparse matrix, which must have no NaN in `fit`.

    Args:
        covariance: `"full"`, `"diagonal"`, `"spherical"`, or a `Kind` such as the low-rank one.
        shared: whether all classes have one covariance, which makes the boundaries linear.
        class_prior: a mapping from labels to probabilities, an array in the order of `classes_`,
            or `"uniform"`. By default, the classes' shares of the weight.
        regularizer: `Friedman`, `Ridge`, `LedoitWolf`, `OAS`, `ShrunkenCentroids`, or your own.
        unbiased: divide scatters by n_k − 1, or n − K if shared. False matches scikit-learn.
        n_components: how many of Fisher's coordinates `transform` gives; by default min(K − 1, d).
        retention: the share of the earlier rows' weight that each `partial_fit` keeps.
        dtype: float32 or float64 to work in; by default that of X, with integers as float64.

    Example:
        >>> lda = GaussianClassifier(shared=True).fit([[-2], [0], [0], [2]], ["a", "a", "b", "b"])
        >>> lda.predict([[0.5]]).tolist(), lda.predict_proba([[0.5]]).round(4).tolist()
        (['b'], [[0.3775, 0.6225]])
    """

    def __init__(
        self,
        *,
        covariance: KindLike = "full",
        shared: bool = False,
        class_prior: Any = None,
        regularizer: Regularizer | None = None,
        unbiased: bool = True,
        n_components: int | None = None,
        retention: float = 1.0,
        dtype: Any = None,
    ) -> None:
        self.covariance = covariance
        self.shared = shared
        self.class_prior = class_prior
        self.regularizer = regularizer
        self.unbiased = unbiased
        self.n_components = n_components
        self.retention = retention
        self.dtype = dtype

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"] if self.dtype is None else []
        return tags

    def _fit(self, batch: Batch) -> Params:
        self._rank(len(batch.classes))
        try:
            return self._fit_complete(batch)
        except ValueError:
            # Looking for NaN first would cost complete data a pass over its rows.
            live = True if batch.weights is None else batch.weights != 0
            if not (flagged_rows(batch.x, np.isnan) & live).any():
                raise
        if is_sparse(batch.x):
            batch.check_values()
        x, y, weights, classes = batch.padded()
        return fit_incomplete(x, y, weights=weights, **self._options(classes))[0]

    def _fit_complete(self, batch: Batch) -> Params:
        kind, shared = kind_and_sharing(self.covariance, self.shared)
        wide = kind == "full" and is_wide(batch.rows())
        if wide or needs_rows(self.regularizer) or kind_of(kind).compact:
            x, y, weights, classes = batch.for_summary(kind, shared)
            return fit(x, y, weights=weights, unbiased=self.unbiased, **self._options(classes))
        params: Params = super()._fit(batch)
        return params

    def _options(self, classes: NDArray[Any]) -> dict[str, Any]:
        return {
            "num_classes": len(classes),
            "covariance": self.covariance,
            "shared": self.shared,
            "class_prior": self._prior(classes),
            "regularizer": self.regularizer,
        }

    def _from_stats(
        self, stats: Stats, classes: NDArray[Any], class_prior: Any, rows: Rows | None
    ) -> Params:
        return estimate_from(
            Evidence(stats, stats.kind), class_prior, self.regularizer, self.unbiased, rows
        )

    def _rank(self, num_classes: int) -> int:
        most: int = min(num_classes - 1, self.n_features_in_)
        if self.n_components is None:
            return most
        if (rank := check_count(self.n_components, "n_components")) > max(most, 1):
            raise ValueError(f"n_components must be at most min(K − 1, d) = {most}, not {rank}.")
        return rank

    @property
    def _n_features_out(self) -> int:
        check_is_fitted(self)
        with as_attribute():
            return self._rank(len(self.classes_))

    def _class_scores(self, log_p: NDArray[Any]) -> NDArray[Any]:
        if not self._model.shared or len(self.classes_) == 2:
            return super()._class_scores(log_p)
        # Unlike the product with coef_, this keeps its digits at large offsets and takes NaN cells.
        prior, level = self._read(lambda params: (params.class_prior, _linear_form(params)[2]))
        log_p = np.where(prior > 0, log_p, 0)
        scores: NDArray[Any] = log_p - (log_p @ prior)[:, None] + level
        return np.where(prior > 0, scores, level - RULED_OUT)

    def transform(self, X: Data) -> NDArray[Any]:
        """Fisher's coordinates `(n, n_components)`. A NaN cell takes its expected value.

        Without `shared`, they are those of the classes' mean covariance.
        """
        rank = self._n_features_out
        with self._precision():
            pooled = _pooled(self._model)

        def coordinates(model: Params, x: Data, observed: Data | None = None) -> Array:
            rows = x if observed is None else impute(model, x)
            return project(pooled, rows, rank=rank)

        return self._apply(coordinates, X)

    @property
    def covariances_(self) -> Any:
        """The covariances as dense matrices `(K, d, d)`, built on request."""
        return self._dense_covariances()

    @property
    def variances_(self) -> Any:
        """The diagonals of the covariances, `(K, d)`."""
        return self._read(lambda params: params.variances)

    @property
    def class_count_(self) -> Any:
        """The total weight of each class's rows, `(K,)`."""
        return self._read(lambda params: params.counts)

    @property
    def shrinkage_(self) -> Any:
        """The regularizer's intensity `(K,)`; 0 without one."""
        return self._read(lambda params: params.shrinkage)

    @property
    def fallback_(self) -> Any:
        """The share of each covariance that was replaced because the estimate was singular."""
        return self._read(lambda params: params.fallback)

    def _linear(self, params: Params) -> Any:
        if not params.shared:
            raise AttributeError(
                "Only a fit with shared=True is linear, with coef_ and intercept_."
            )
        return _linear_form(params)

    @property
    def coef_(self) -> Any:
        """With `shared`, the slopes `(K, d)`; for two classes, those of the log-odds `(1, d)`."""
        return self._read(self._linear)[0]

    @property
    def intercept_(self) -> Any:
        """The constants that go with `coef_`."""
        return self._read(self._linear)[1]

    def _basis(self, params: Params) -> Any:
        return fisher_basis(_pooled(params), rank=self._n_features_out)

    @property
    def scalings_(self) -> Any:
        """The directions of `transform`, `(d, n_components)`."""
        return self._read(self._basis).scaling

    @property
    def explained_variance_ratio_(self) -> Any:
        """Each of those directions' share of the variance between the classes."""
        return self._read(self._basis).explained_ratio
