"""How often a rule errs on new data, when the truth is known."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from gdajax._base.checks import check_count
from gdajax._base.programs import jit, jit_with
from gdajax._kernels.arithmetic import divide, log, matmul, sqrt
from gdajax._kernels.loops import cached_chunks
from gdajax.models import Calibrated, Model, Params, check_model, gaussian_fit, uncalibrated
from gdajax.scoring.scores import predict, predict_proba
from gdajax.simulate.sources import Sampler, Truth, draw, split_truth


class ErrorRate(NamedTuple):
    """A probability of error."""

    value: Float[Array, ""]
    standard_error: Float[Array, ""]
    """The Monte Carlo error of `value`; 0 if that is exact."""


def has_exact_error(model: Model, truth: Model | None) -> bool:
    """Whether this is a two-class linear rule under a two-class Gaussian truth."""
    if not isinstance(model, Params) or not isinstance(truth, Params):
        return False
    return model.shared and model.num_classes == truth.num_classes == 2


def linear_error(model: Params, truth: Params | Calibrated) -> Float[Array, ""]:
    """The exact error rate of a two-class model with a shared covariance, under Gaussian classes.

    The rule's log-odds wᵀx + c are Gaussian within each true class, so the error is
    Σ_k π_k·Φ(∓(wᵀμ_k + c)/√(wᵀΣ_k·w)). The true covariances may differ. It is differentiable.

    Example:
        >>> import gdajax as gda
        >>> truth = gda.from_moments([[-1.0], [1.0]], [[1.0]], shared=True)
        >>> print(f"{linear_error(truth, truth):.4f}")
        0.1587
    """
    check_model(model, Params)
    truth = gaussian_fit(truth)
    if not has_exact_error(model, truth):
        raise ValueError(
            f"An exact error needs two classes and a model with shared=True, not {model} under "
            f"{truth}. true_error takes any model."
        )
    if model.num_features != truth.num_features:
        raise ValueError(f"{model} and {truth} differ in their number of features.")
    if model.origin.column_order(truth.origin.names) is not None:
        raise ValueError("The model and the truth have their columns in different orders.")
    return _linear_error(model, truth)


@jit
def _linear_error(model: Params, truth: Params) -> Array:
    dtype = jnp.promote_types(model.offsets.dtype, truth.offsets.dtype)
    model, truth = jax.tree.map(lambda leaf: leaf.astype(dtype), (model, truth))
    slope = model.factor.solve((model.offsets[1] - model.offsets[0])[None, None])[0, 0]
    centres = truth.offsets + (truth.origin.minus(model.origin) - model.offsets.mean(0))[None]
    means = matmul(centres, slope) + jnp.diff(log(model.class_prior))
    sds = sqrt(matmul(truth.factor.covariance().apply(slope[None])[:, 0], slope))
    # A rule that ignores x picks one class throughout, and class 0 on a tie.
    fixed = (sds == 0) | jnp.isinf(means)
    margins = jnp.array([-1, 1], dtype) * divide(jnp.where(fixed, 0, means), sds)
    wrong = (means > 0) == jnp.array([True, False])
    errors = jnp.where(fixed, wrong, 0.5 * lax.erfc(margins * 0.5**0.5))
    return matmul(truth.class_prior, jnp.where(jnp.isnan(means), jnp.nan, errors))


def true_error(key: Array, model: Model, truth: Truth, *, num_draws: int = 100_000) -> ErrorRate:
    """The probability that `model` mislabels a new row from `truth`.

    It is exact for a two-class linear rule under a Gaussian truth. Otherwise it is a mean over at
    least `num_draws` rows. If the truth is a model, each row adds its true probability of being
    mislabelled, which varies less than a count of errors. A row that cannot be scored gives NaN.

    Args:
        key: a random key.
        model: any model.
        truth: any model, or a function `(key, n) -> (x, y)`.
        num_draws: the Monte Carlo sample size. Memory does not grow with it.
    """
    check_model(model)
    known, sampler = split_truth(truth)
    num_draws = check_count(num_draws, "num_draws", least=2)
    if has_exact_error(model, known):
        error = linear_error(model, known)  # type: ignore[arg-type]
        return ErrorRate(error, 0 * error)
    return _simulated_error(key, model, known, sampler, num_draws)


def bayes_error(key: Array, truth: Model, *, num_draws: int = 100_000) -> ErrorRate:
    """The least error rate that any rule has under `truth`: that of `truth` itself.

    Example:
        >>> import gdajax as gda
        >>> truth = gda.from_moments([[-1.0], [1.0]], [[1.0]], shared=True)
        >>> print(f"{bayes_error(jax.random.key(0), truth).value:.4f}")
        0.1587
    """
    return true_error(key, uncalibrated(truth), truth, num_draws=num_draws)


@jit_with(3, 4)
def _simulated_error(
    key: Array, model: Model, truth: Model | None, sampler: Sampler | None, num_draws: int
) -> ErrorRate:
    count, size = cached_chunks(num_draws, model.num_features + model.num_classes)

    def moments(key: Array) -> tuple[Array, Array]:
        x, y = draw(key, truth, sampler, size)
        labels = predict(model, x)
        if truth is None:
            losses = (labels != y).astype(model.class_prior.dtype)
        else:
            # Summing the other classes keeps the digits of a small error, which 1 − p would lose.
            others = labels[:, None] != jnp.arange(truth.num_classes, dtype=labels.dtype)[None]
            losses = jnp.where(others, predict_proba(truth, x), 0).sum(-1)
        losses = jnp.where(labels < 0, jnp.nan, losses)
        return losses.mean(), losses.var()

    means, variances = lax.map(moments, jax.random.split(key, count))
    variance = variances.mean() + means.var()
    return ErrorRate(means.mean(), jnp.sqrt(variance / float(count * size - 1)))
