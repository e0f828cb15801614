"""Log-densities, posteriors and labels, for every kind of model.

All take rows `x` of shape `(..., d)`. `observed` is a boolean mask, `(d,)` or in the shape of `x`;
the other cells may hold anything and are marginalised exactly. `class_prior` replaces the model's
prior. A row that cannot be scored gets NaN, and the label −1.
"""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from gdajax._base.arrays import Data
from gdajax._kernels.arithmetic import log
from gdajax._kernels.distances import Scorer
from gdajax._kernels.softmax import best_index, log_softmax, log_sum_exp, softmax
from gdajax.models.base import Model, check_class_prior, check_model, normalise_prior
from gdajax.models.gaussian import Params
from gdajax.scoring.evaluation import OfDensities, Prepare, evaluate


def _finite_rows_only(function: Scorer) -> Scorer:
    return lambda x: jnp.where(jnp.isfinite(x).all(-1, keepdims=True), function(x), jnp.nan)


def class_probabilities(model: Model, class_prior: Array | None) -> Array:
    """The model's prior, or a given one, normalised over the classes that have a density."""
    if class_prior is None:
        return model.class_prior
    return normalise_prior(class_prior, model.present, model.class_prior.dtype)


def plus_log_prior(model: Model, class_prior: Array | None) -> Scorer:
    """A function from log-densities `(n, K)` to log-joint densities."""
    log_prior = log(class_probabilities(model, class_prior))
    return lambda densities: densities + log_prior[None]


def joint_scorer(model: Model, class_prior: Array | None, relative: bool = True) -> Scorer:
    """A function from centred rows to δ_k(x), by default up to a term common to all classes."""
    scorer, add_prior = model.scorer(relative=relative), plus_log_prior(model, class_prior)
    # Where a row is not finite, what follows a relative score is NaN without a test.
    scorer = scorer if relative else _finite_rows_only(scorer)
    return lambda x: add_prior(scorer(x))


def _of_joint(reduce: Scorer) -> Prepare:
    def finish(model: Model, class_prior: Array | None) -> Scorer:
        add_prior = plus_log_prior(model, class_prior)
        return lambda densities: reduce(add_prior(densities))

    return OfDensities(finish)


def _joint(model: Model, class_prior: Array | None) -> Scorer:
    return joint_scorer(model, class_prior, relative=False)


def _density(model: Model, class_prior: Array | None) -> Scorer:
    joint = _joint(model, class_prior)
    return lambda x: log_sum_exp(joint(x))


def _likelihood(model: Model, _: None) -> Scorer:
    scorer, present = model.scorer(relative=False), model.present[None]
    return _finite_rows_only(lambda x: jnp.where(present, scorer(x), -jnp.inf))


def mahalanobis_scorer(params: Params, _: None) -> Scorer:
    """A function from centred rows to what `mahalanobis_sq` gives."""
    distances, present = params.distances(), params.present[None]
    return _finite_rows_only(
        lambda x: jnp.where(present, distances(x) + params.penalty(x), jnp.inf)
    )


_posterior = _of_joint(log_softmax)
_probabilities = _of_joint(softmax)
_labels = _of_joint(best_index)


def _score(
    prepare: Prepare, model: Model, x: Data, observed: Data | None, class_prior: Data | None
) -> Array:
    check_model(model)
    prior = None if class_prior is None else check_class_prior(class_prior, model.num_classes)
    return evaluate(prepare, model, x, observed, prior)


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
    return _score(_posterior, model, x, observed, class_prior)


def predict_proba(
    model: Model, x: Data, *, observed: Data | None = None, class_prior: Data | None = None
) -> Float[Array, "... k"]:
    """p(k | x) for each class."""
    return _score(_probabilities, model, x, observed, class_prior)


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
    return _score(_labels, model, x, observed, class_prior)


def log_density(
    model: Model, x: Data, *, observed: Data | None = None, class_prior: Data | None = None
) -> Float[Array, "..."]:
    """log p(x) = log Σ_k π_k·p(x | k)."""
    return _score(_density, model, x, observed, class_prior)


def mahalanobis_sq(
    params: Params, x: Data, *, observed: Data | None = None
) -> Float[Array, "... k"]:
    """(x − μ_k)ᵀ Σ_k⁻¹ (x − μ_k) for each class; infinite for a class that had no rows.

    A row that leaves the subspace of the training rows, in a dropped column, gets 10⁶ more.
    """
    check_model(params, Params)
    return evaluate(mahalanobis_scorer, params, x, observed)
