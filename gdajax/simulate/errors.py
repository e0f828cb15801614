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
from gdajax.covariance import FullFactor
from gdajax.models import Calibrated, Linear, Model, Params, check_model, uncalibrated
from gdajax.scoring.scores import predict, predict_proba
from gdajax.simulate._latent import Latent, gaussian_truth
from gdajax.simulate._quadratic import is_independent, quadratic_errors
from gdajax.simulate.sources import Sampler, Truth, draw, split_truth

# Up to this many columns, the eigenvalues of a low-rank model cost less than its Monte Carlo rows.
WIDEST_EXPANDED = 1000


class ErrorRate(NamedTuple):
    """A probability of error."""

    value: Float[Array, ""]
    standard_error: Float[Array, ""]
    """The Monte Carlo error of `value`; 0 if that is exact."""


def _is_linear(model: Model) -> bool:
    return isinstance(model, Linear) or (isinstance(model, Params) and model.shared)


def _is_too_wide(model: Params, truth: Params) -> bool:
    """Whether a quadratic rule needs d×d matrices that are large, and that neither model holds."""
    holds = any(isinstance(own.factor, FullFactor) for own in (model, truth))
    return model.num_features > WIDEST_EXPANDED and not (holds or is_independent(model, truth))


def has_exact_error(model: Model, truth: Model | None) -> bool:
    """Whether `exact_error` takes these two."""
    if not isinstance(model, Params | Linear) or not isinstance(truth, Params):
        return False
    if not model.num_classes == truth.num_classes == 2:
        return False
    return isinstance(model, Linear) or model.shared or not _is_too_wide(model, truth)


def _checked_truth(model: Params | Linear, truth: Params | Calibrated, caller: str) -> Params:
    check_model(model, Linear if isinstance(model, Linear) else Params)
    truth = gaussian_truth(truth, caller)
    if not model.num_classes == truth.num_classes == 2:
        raise ValueError(
            f"An exact error needs two classes, not {model} under {truth}. true_error takes any "
            "model."
        )
    if model.num_features != truth.num_features:
        raise ValueError(f"{model} and {truth} differ in their number of features.")
    if model.origin.column_order(truth.origin.names) is not None:
        raise ValueError("The model and the truth have their columns in different orders.")
    return truth


def exact_error(model: Params | Linear, truth: Params | Calibrated) -> Float[Array, ""]:
    """The exact error rate of a linear or quadratic rule, under two Gaussian classes.

    Within each true class, the rule's log-odds are a quadratic form in normal variables, so the
    chance of the wrong sign is a generalised chi-squared probability. It is found by inverting the
    moment generating function, to about 1e-6 in float32 and 1e-10 in float64, and a tiny error
    keeps its leading digits. It has first derivatives.

    Args:
        model: a two-class `Params` of any kind, or a model from `from_linear`.
        truth: a two-class `Params` of any kind. Past 1,000 columns, a low-rank model or truth is
            refused unless the rule is linear, or the other one holds full matrices.

    Example:
        >>> import gdajax as gda
        >>> truth = gda.from_moments([[0.0], [0.0]], [[[1.0]], [[9.0]]])
        >>> print(f"{exact_error(truth, truth):.4f}")
        0.2578
    """
    truth = _checked_truth(model, truth, "exact_error")
    if not has_exact_error(model, truth):
        raise ValueError(
            f"The exact error of {model} under {truth} needs dense matrices, which are made for at "
            f"most {WIDEST_EXPANDED:,} features. true_error takes any model."
        )
    return _exact_error(model, truth)


def linear_error(model: Params | Linear, truth: Params | Calibrated) -> Float[Array, ""]:
    """The exact error rate of a two-class linear rule, under Gaussian classes.

    The model has `shared=True`, or is from `from_linear`. Its log-odds wᵀx + c are Gaussian within
    each true class, so the error is Σ_k π_k·Φ(∓(wᵀμ_k + c)/√(wᵀΣ_k·w)). The true covariances may
    differ. It is differentiable.

    Example:
        >>> import gdajax as gda
        >>> truth = gda.from_moments([[-1.0], [1.0]], [[1.0]], shared=True)
        >>> print(f"{linear_error(truth, truth):.4f}")
        0.1587
    """
    truth = _checked_truth(model, truth, "linear_error")
    if not _is_linear(model):
        raise ValueError(
            f"linear_error needs a model with shared=True, or one from from_linear, not {model}. "
            "exact_error takes quadratic rules too."
        )
    return _exact_error(model, truth)


@jit
def _exact_error(model: Params | Linear, truth: Params) -> Array:
    dtype = jnp.promote_types(model.class_prior.dtype, truth.offsets.dtype)
    model, truth = jax.tree.map(lambda leaf: leaf.astype(dtype), (model, truth))
    if isinstance(model, Params) and not model.shared:
        return matmul(truth.class_prior, quadratic_errors(model, truth))
    return matmul(truth.class_prior, _linear_errors(model, truth))


def _log_odds(model: Params | Linear, truth: Params) -> tuple[Array, Array]:
    """A linear rule's slope, and its log-odds at each true mean, times a positive number."""
    move = truth.origin.minus(model.origin)
    if isinstance(model, Linear):
        # Only the signs matter, and the square of a weight can overflow.
        unit = lax.stop_gradient(jnp.abs(model.weights).max())
        unit = jnp.where(unit == 0, 1, unit)
        slope = model.weights[1] / unit - model.weights[0] / unit
        return slope, matmul(truth.offsets + move[None], slope) + jnp.diff(model.intercepts / unit)
    slope = model.factor.solve((model.offsets[1] - model.offsets[0])[None, None])[0, 0]
    centres = truth.offsets + (move - model.offsets.mean(0))[None]
    return slope, matmul(centres, slope) + jnp.diff(log(model.class_prior))


def _linear_errors(model: Params | Linear, truth: Params) -> Array:
    slope, means = _log_odds(model, truth)
    sds = sqrt(Latent.of(truth.factor).variances_along(slope))
    # A rule that ignores x picks one class throughout, and class 0 on a tie.
    fixed = (sds == 0) | jnp.isinf(means)
    margins = jnp.array([-1, 1], means.dtype) * divide(jnp.where(fixed, 0, means), sds)
    wrong = (means > 0) == jnp.array([True, False])
    errors = jnp.where(fixed, wrong, 0.5 * lax.erfc(margins * 0.5**0.5))
    return jnp.where(jnp.isnan(means), jnp.nan, errors)


def true_error(key: Array, model: Model, truth: Truth, *, num_draws: int = 100_000) -> ErrorRate:
    """The probability that `model` mislabels a new row from `truth`.

    It is `exact_error` where that applies, as for two Gaussian classes. Otherwise it is a mean over
    at least `num_draws` rows. If the truth is a model, each row adds its true probability of being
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
        error = exact_error(model, known)  # type: ignore[arg-type]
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
