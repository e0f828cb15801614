"""Log-densities, posteriors and labels, for every kind of model.

All take rows `x` of shape `(..., d)`, dense or sparse. `observed` is a boolean mask, `(d,)` or in
the shape of `x`; the other cells may hold anything and are marginalised exactly. `class_prior`
replaces the model's prior. A row that cannot be scored gets NaN, and the label −1.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from gdajax._base.arrays import Data
from gdajax._base.checks import check_class_prior
from gdajax._kernels.distances import Scorer
from gdajax._kernels.softmax import best_index, log_softmax, log_sum_exp, softmax
from gdajax.models import (
    Calibrated,
    Mixture,
    Model,
    Params,
    check_model,
    location_and_scale,
    uncalibrated,
)
from gdajax.models.discriminant import discriminants, finite_rows_only
from gdajax.models.student import Student
from gdajax.scoring.evaluation import OfDiscriminants, Prepare, evaluate
from gdajax.scoring.sparse import by_distances, by_table


def _joint(model: Model, extra: Any) -> Scorer:
    return discriminants(model, extra[0], relative=False)


def _density(model: Model, extra: Any) -> Scorer:
    joint = _joint(model, extra)
    return lambda x: log_sum_exp(joint(x))


def _likelihood(model: Model, _: Any) -> Scorer:
    scorer, present = model.scorer(relative=False), model.present[None]
    return finite_rows_only(lambda x: jnp.where(present, scorer(x), -jnp.inf))


def mahalanobis_scorer(params: Params, _: None) -> Scorer:
    """A function from centred rows to what `mahalanobis_sq` gives."""
    distances = kept_distances(params)
    return lambda x: distances(x) + params.gaussians.penalty(x)


def kept_distances(params: Params) -> Scorer:
    """The same over the kept columns alone, without the penalty for leaving their subspace."""
    distances, present = params.gaussians.distances(), params.present[None]
    return finite_rows_only(lambda x: jnp.where(present, distances(x), jnp.inf))


def _score(
    prepare: Prepare, model: Model, x: Data, observed: Data | None, class_prior: Data | None
) -> Array:
    check_model(model)
    prior = check_class_prior(class_prior, model.num_classes)
    return evaluate(prepare, model, x, observed, (prior,), shortcut=by_table(relative=False))


def log_likelihood(model: Model, x: Data, *, observed: Data | None = None) -> Float[Array, "... k"]:
    """log p(x | k) for each class; −inf for a class that had no rows."""
    return _score(_likelihood, model, x, observed, None)


def log_joint(
    model: Model, x: Data, *, observed: Data | None = None, class_prior: Data | None = None
) -> Float[Array, "... k"]:
    """log π_k + log p(x | k) for each class."""
    return _score(_joint, model, x, observed, class_prior)


def log_posterior(
    model: Model, x: Data, *, observed: Data | None = None, class_prior: Data | None = None
) -> Float[Array, "... k"]:
    """log p(k | x) for each class, never clipped.

    A class of prior 0 gets −inf, so a loss should gather by label, not multiply by a one-hot.

    Example:
        >>> import gdajax as gda
        >>> params = gda.from_moments([[-1.0], [1.0]], [[1.0]], shared=True)
        >>> log_posterior(params, [1000.0]).tolist()
        [-2000.0, 0.0]
    """
    return _score(OfDiscriminants(log_softmax), model, x, observed, class_prior)


def predict_proba(
    model: Model, x: Data, *, observed: Data | None = None, class_prior: Data | None = None
) -> Float[Array, "... k"]:
    """p(k | x) for each class."""
    return _score(OfDiscriminants(softmax), model, x, observed, class_prior)


def predict(
    model: Model, x: Data, *, observed: Data | None = None, class_prior: Data | None = None
) -> Int[Array, "..."]:
    """The most probable class of each row, or −1 for a row that cannot be scored.

    Example:
        >>> import gdajax as gda
        >>> params = gda.from_moments([[-1.0], [1.0]], [[1.0]], shared=True)
        >>> predict(params, [[-0.2], [3.0], [float("nan")]]).tolist()
        [0, 1, -1]
    """
    return _score(OfDiscriminants(best_index), model, x, observed, class_prior)


def log_density(
    model: Model, x: Data, *, observed: Data | None = None, class_prior: Data | None = None
) -> Float[Array, "..."]:
    """log p(x) = log Σ_k π_k·p(x | k)."""
    return _score(_density, model, x, observed, class_prior)


def mahalanobis_sq(
    params: Params | Student | Calibrated, x: Data, *, observed: Data | None = None
) -> Float[Array, "... k"]:
    """(x − μ_k)ᵀ Σ_k⁻¹ (x − μ_k) for each class; infinite for a class that had no rows.

    A row that leaves the subspace of the n training rows, by z units in the dropped columns, gets
    2·log(n + 1)·(1 + z²) more. A `Student` has its scale matrices as Σ_k, so the distances are
    robust: outliers among its training rows have not inflated them.
    """
    params, _ = location_and_scale(params)
    return evaluate(mahalanobis_scorer, params, x, observed, shortcut=by_distances)


def _within_classes(model: Mixture, _: None) -> Scorer:
    scorer, present = model.component_scorer(relative=True), model.present[None, :, None]
    return lambda x: jnp.where(present, jax.nn.softmax(scorer(x), -1), 0)


def responsibilities(
    model: Mixture, x: Data, *, observed: Data | None = None
) -> Float[Array, "... k m"]:
    """p(m | x, k): how each class would divide a row `(..., d)` among its components.

    Example:
        >>> import gdajax as gda
        >>> parts = gda.from_moments([[-4.0], [4.0]], [[1.0]], shared=True)
        >>> responsibilities(Mixture.of(parts, [[1, 1]]), [0.0]).tolist()
        [[0.5, 0.5]]
    """
    model = uncalibrated(model)
    check_model(model, Mixture)
    return evaluate(_within_classes, model, x, observed, shortcut=by_table(relative=True))
