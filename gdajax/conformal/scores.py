"""An outlier score for any model, of new rows or of the training rows out of fold."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from gdajax._base.arrays import Data
from gdajax._base.rows import Rows
from gdajax._kernels.distances import Scorer
from gdajax._kernels.softmax import log_sum_exp
from gdajax.fitting import methods
from gdajax.models import Mixture, Model, Params, check_model, uncalibrated
from gdajax.models.discriminant import discriminants
from gdajax.outliers.scores import relative_scorer
from gdajax.scoring.evaluation import evaluate
from gdajax.select.folds import out_of_fold

# Distances grow as a fit loses rows, more than posteriors change, so few rows are left out.
DEFAULT_FOLDS = 10


def outlier_scores(model: Model, x: Data, *, observed: Data | None = None) -> Float[Array, "..."]:
    """A score that is high for a row that is far from every class, or that lies between them:

        −log p(x) + ½·(d/r)·R(x).

    R is `outliers.relative_mahalanobis` under the pooled covariance, with the classes taken as
    equally common. It is a sum of squares along the r axes on which the means lie, and the density
    is one along all d, so the factor makes the two mean squares count alike.

    A mixture's components count as the classes of R, and a t class by its scale matrix. A model of
    your own gets the first term alone, unless it holds one of those models and has its `origin`.

    Example:
        >>> import gdajax as gda
        >>> params = gda.from_moments([[-3.0, 0.0], [3.0, 0.0]], jnp.eye(2), shared=True)
        >>> [f"{score:.1f}" for score in outlier_scores(params, [[3, 0], [0, 0], [3, 5]])]
        ['1.6', '15.3', '14.1']
    """
    check_model(model)
    return evaluate(_outlier_scorer, model, x, observed)


def _gaussians_in(model: Model) -> Params | None:
    """The Gaussians from which a model is made, each with its share of all rows as its prior."""
    nodes = jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, Params | Mixture))
    inner = [node for node in nodes if isinstance(node, Model) and node.origin is model.origin]
    if len(inner) != 1:
        return None
    (found,) = inner
    if isinstance(found, Params):
        return found
    assert isinstance(found, Mixture)
    shares = (found.class_prior[:, None] * found.mixing).ravel()
    return replace(found.component_params, class_prior=shares)


def _outlier_scorer(model: Model, _: None) -> Scorer:
    model = uncalibrated(model)
    joint, params = discriminants(model, None, relative=False), _gaussians_in(model)
    if params is None:
        return lambda x: -log_sum_exp(joint(x))
    used = (params.class_prior > 0).astype(params.class_prior.dtype)
    count, width = used.sum(), jnp.maximum(params.factor.support.size, 1)
    # Under its own prior, a rare class would be so far from the rest as to hide outliers near it.
    pooled = params.pooled(params.class_prior)
    relative = relative_scorer(replace(pooled, class_prior=used / count, counts=used), None)
    weight = 0.5 * width / jnp.clip(count - 1, 1, width)

    def scores(x: Array) -> Array:
        # R is never under −K, but far away it is the difference of two huge distances.
        return weight * jnp.fmax(relative(x), -count) - log_sum_exp(joint(x))

    return scores


def kfold_outlier_scores(
    key: Array,
    method: methods.Method,
    x: Data,
    y: Data,
    *,
    num_folds: int | None = None,
    num_classes: int | None = None,
    weights: Data | None = None,
    folds: Data | None = None,
    groups: Data | None = None,
) -> Float[Array, " n"]:
    """Each row's `outlier_scores` under the model that was fitted without its fold.

    They stand in for held-out scores, with the model that is fitted to all rows. The rate of false
    alarms is then approximate, and tends to be low, since each fold's model has fewer rows.
    The arguments are those of `select.kfold_log_posterior`, but with 10 folds by default.
    `num_folds=n` leaves one row out at a time, for n fits.

    Example:
        >>> import gdajax as gda
        >>> x = jnp.array([[0.0], [0.5], [1.0], [1.5], [2.0], [9.0]])
        >>> scores = kfold_outlier_scores(jax.random.key(0), gda.fit, x, [0] * 6, num_folds=6)
        >>> int(scores.argmax())
        5
    """
    if num_folds is None and folds is None:
        num_folds = DEFAULT_FOLDS
    rows = Rows.of(x, y, weights, num_classes, sparse=True).labelled()

    def scores_of(model: Model) -> Array:
        return outlier_scores(model, x)

    return out_of_fold(key, method, x, rows, scores_of, num_folds, folds, groups)
