"""The conjugate posterior as an estimator."""

from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from gdajax import bayes
from gdajax._base.frames import row_labels
from gdajax._base.origin import with_names
from gdajax._base.rows import Rows
from gdajax.bayes.updating import posterior_of
from gdajax.fitting.stats import Stats
from gdajax.sklearn._base import StreamingClassifier, marginalizes


def _by_number(prior: Any, classes: NDArray[Any], stats: Stats) -> Any:
    """The prior, with class numbers in place of the labels that index its Series and frames."""
    if not isinstance(prior, bayes.Prior):
        return prior
    numbers = {label: number for number, label in enumerate(classes.tolist())}
    feature_axes = {"mean": 1, "scale": stats.covariance.axes}
    renamed = {
        name: value.rename(index=numbers)
        for name, value in vars(prior).items()
        if set(row_labels(value) or ()) == set(numbers) and value.ndim > feature_axes.get(name, 0)
    }
    return replace(prior, **renamed)


class BayesianClassifier(StreamingClassifier):
    """Classifies by the exact posterior predictive, which is cautious where rows are few.

    `model_` is the `bayes.Posterior`. Sample weights are counts, so their scale matters. A prior
    that is scaled from the data is scaled from all the rows so far, so `partial_fit` matches `fit`.

    Args:
        covariance: `"full"`, `"diagonal"` or `"spherical"`.
        shared: whether all classes have one covariance.
        prior: a `bayes.Prior` or `bayes.Jeffreys()`. The default is proper and free of units.
        class_prior: as in `GaussianClassifier`. By default the class probabilities are inferred.
        retention: the share of the earlier rows' weight that each `partial_fit` keeps.
        nan_policy: `"marginalize"` scores a query by its other cells, and `"raise"` refuses it.
            Training rows must be complete.
        dtype: float32 or float64 to work in; by default that of X, with integers as float64.

    Example:
        >>> model = BayesianClassifier().fit([[-2.0], [0.0], [0.0], [2.0]], ["a", "a", "b", "b"])
        >>> model.predict([[1.5]]).tolist()
        ['b']
    """

    def __init__(
        self,
        *,
        covariance: str = "full",
        shared: bool = False,
        prior: bayes.Prior | bayes.Jeffreys | None = None,
        class_prior: Any = None,
        retention: float = 1.0,
        nan_policy: str = "raise",
        dtype: Any = None,
    ) -> None:
        self.covariance = covariance
        self.shared = shared
        self.prior = prior
        self.class_prior = class_prior
        self.retention = retention
        self.nan_policy = nan_policy
        self.dtype = dtype

    def _scores_nan(self) -> bool:
        return marginalizes(self.nan_policy)

    def _from_stats(
        self, stats: Stats, classes: NDArray[Any], class_prior: Any, rows: Rows | None
    ) -> bayes.Posterior:
        marginalizes(self.nan_policy)
        # The names put a prior that is given as pandas objects in the order of the columns.
        named = stats if self.prior is None else with_names(stats, self._columns)
        prior = _by_number(self.prior, classes, stats)
        return posterior_of(named, prior, class_prior, lambda: None, rows)

    @property
    def log_evidence_(self) -> float:
        """The log marginal likelihood of the rows and labels, to compare models by."""
        return float(self._read(bayes.log_evidence))
