"""`select.best` as an estimator."""

from typing import Any, Self

from gdajax._base.arrays import Data
from gdajax.select import best
from gdajax.sklearn._base import Classifier


class AutoClassifier(Classifier):
    """The classifier that `select.best` chooses and calibrates. It needs no scaling and no tuning.

    X may hold NaN cells. `selection_` is the `Selection`, and `model_` a `Calibrated`, whose base
    gives `means_` and `covariances_`.

    Args:
        scoring: what `best` takes as `score`.
        candidates: by name, options for `gdajax.fit` to try in place of the default ones.
        class_prior: as in `GaussianClassifier`.
        dtype: float32 or float64 for the model; by default that of X, with integers as float64.

    Example:
        >>> model = AutoClassifier().fit([[0], [1], [2], [7], [8], [9]], [*"aaabbb"])
        >>> model.predict([[3]]).tolist()
        ['a']
    """

    def __init__(
        self,
        *,
        scoring: Any = "log_loss",
        candidates: Any = None,
        class_prior: Any = None,
        dtype: Any = None,
    ) -> None:
        self.scoring = scoring
        self.candidates = candidates
        self.class_prior = class_prior
        self.dtype = dtype

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def fit(
        self, X: Data, y: Data, sample_weight: Data | None = None, groups: Data | None = None
    ) -> Self:
        """Choose and fit a model. Rows with one label in `groups` are left out together."""
        x, labels, weights, classes = self._first_batch(X, y, sample_weight)
        with self._precision():
            self._model, self.selection_ = best(
                x,
                labels,
                score=self.scoring,
                candidates=self.candidates,
                num_classes=len(classes),
                class_prior=self._prior(classes),
                weights=weights,
                groups=groups,
            )
        self.classes_ = classes
        return self

    @property
    def covariances_(self) -> Any:
        """The base's covariances as dense matrices `(K, d, d)`, built on request."""
        return self._dense_covariances()
