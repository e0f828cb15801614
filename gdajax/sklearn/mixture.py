"""A Gaussian mixture for each class, as an estimator."""

from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray
from sklearn.utils import check_random_state

from gdajax.em import fit_mixture
from gdajax.em.fitting import RESTARTS
from gdajax.em.problem import MAX_STEPS, TOLERANCE
from gdajax.fitting.regularizers import Regularizer
from gdajax.kinds import KindLike
from gdajax.models import Mixture, Sharing
from gdajax.sklearn._base import Classifier, marginalizes
from gdajax.sklearn._batches import Batch
from gdajax.sklearn._labels import by_label


def _sorted_order(x: NDArray[Any]) -> NDArray[np.intp]:
    """The order of the rows by their first column, then their second, and so on."""
    order = np.argsort(x[:, 0])
    return order if np.diff(x[order, 0]).all() else np.lexsort(x.T[::-1])


class MixtureClassifier(Classifier):
    """Each class is a mixture of Gaussians, fitted by `fit_mixture`. `model_` is the `Mixture`.

    The rows are sorted before the random starts are drawn, so their order does not matter.

    Args:
        n_components: the count for every class, or a mapping from labels to counts.
        covariance: `"full"`, `"diagonal"` or `"spherical"`.
        shared: False for a covariance for each component, `"class"` for one for each class, and
            True for one in all, which is mixture discriminant analysis.
        class_prior: as in `GaussianClassifier`.
        regularizer: as in `GaussianClassifier`.
        n_init: the number of k-means++ starts, of which the best is kept.
        max_iter: the most EM steps of a run.
        tol: stop when two steps in a row each change the mean log-likelihood by less.
        nan_policy: `"marginalize"` scores a query by its other cells, and `"raise"` refuses it.
            Training rows must be complete.
        random_state: an integer n stands for `jax.random.key(n)`; also a `RandomState`, or None.
        dtype: float32 or float64 to work in; by default that of X, with integers as float64.

    Example:
        >>> x, y = [[-5.0], [-3.0], [3.0], [5.0], [-1.0], [1.0]], ["out"] * 4 + ["in"] * 2
        >>> model = MixtureClassifier(n_components={"out": 2, "in": 1}, shared=True).fit(x, y)
        >>> model.predict([[-4.0], [0.0], [4.0]]).tolist()
        ['out', 'in', 'out']
    """

    def __init__(
        self,
        *,
        n_components: Any = 2,
        covariance: KindLike = "full",
        shared: Sharing = False,
        class_prior: Any = None,
        regularizer: Regularizer | None = None,
        n_init: int = RESTARTS,
        max_iter: int = MAX_STEPS,
        tol: float = TOLERANCE,
        nan_policy: str = "raise",
        random_state: Any = 0,
        dtype: Any = None,
    ) -> None:
        self.n_components = n_components
        self.covariance = covariance
        self.shared = shared
        self.class_prior = class_prior
        self.regularizer = regularizer
        self.n_init = n_init
        self.max_iter = max_iter
        self.tol = tol
        self.nan_policy = nan_policy
        self.random_state = random_state
        self.dtype = dtype

    def _scores_nan(self) -> bool:
        return marginalizes(self.nan_policy)

    def _fit(self, batch: Batch) -> Mixture:
        marginalizes(self.nan_policy)
        batch.check_values()  # Before the sort, so that an error names the user's row.
        x, y, weights, classes = batch.take(_sorted_order(batch.x)).padded()
        seed = self.random_state
        if not isinstance(seed, int | np.integer):
            seed = check_random_state(seed).randint(2**31)
        model, info = fit_mixture(
            jax.random.key(seed),
            x,
            y,
            num_components=by_label(self.n_components, classes, "n_components"),
            num_classes=len(classes),
            covariance=self.covariance,
            shared=self.shared,
            class_prior=self._prior(classes),
            weights=weights,
            regularizer=self.regularizer,
            num_restarts=self.n_init,
            max_steps=self.max_iter,
            tolerance=self.tol,
        )
        self.n_iter_, self.converged_ = int(info.num_steps), bool(info.converged)
        self.log_likelihood_ = float(info.log_likelihood)
        self.bic_, self.aic_ = float(info.bic), float(info.aic)
        return model

    @property
    def mixing_(self) -> Any:
        """The components' weights within each class, `(K, M)`."""
        return self._read(lambda model: model.mixing)

    @property
    def covariances_(self) -> Any:
        """The components' covariances as dense matrices `(K, M, d, d)`, built on request."""
        return self._dense_covariances()
