"""From a model and its held-out scores to a calibrated model."""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from gdajax._base.arrays import Data
from gdajax._kernels.arithmetic import log
from gdajax.calibration.margins import Margins, prior_shares
from gdajax.calibration.temperature import HALVINGS, falling_root
from gdajax.metrics import Scored, check_scores, measure
from gdajax.models import Calibrated, Linear, Model, check_model, normalise_prior


def calibrate(model: Model, log_p: Data, y: Data, *, weights: Data | None = None) -> Calibrated:
    """The model, with probabilities that are fitted to rows that it has not seen.

    The new posterior is (1 − ε)·p_T(k | x) + ε·π_k, where p_T(k | x) ∝ π_k·p(x | k)^(1/T). The
    floor is ε = 1/(2n) for n rows, and the temperature T gives them the least log-loss. The prior
    is not tempered, so `class_prior=` still acts by Bayes' rule.

    Args:
        model: any model.
        log_p: its log-posteriors `(n, K)` for held-out rows, or leave-one-out or k-fold ones.
        y: their labels `(n,)`. Each class is weighted to the model's prior. A model from
            `from_linear` that has none takes the shares of these labels.
        weights: `(n,)`. Only their ratios matter, and 0 deletes a row whatever it holds.

    Example:
        >>> import gdajax as gda
        >>> model = gda.from_moments([[-2.0], [2.0]], [[1.0]], shared=True)
        >>> x, y = [[-1.0]] * 400 + [[1.0]] * 400, [0] * 300 + [1] * 100 + [0] * 100 + [1] * 300
        >>> better = calibrate(model, gda.log_posterior(model, x), y)
        >>> print(*(f"{gda.predict_proba(m, [1.0])[1]:.2f}" for m in (model, better)))
        0.98 0.75
    """
    check_model(model)
    if (columns := check_scores(log_p).shape[1]) != model.num_classes:
        raise ValueError(
            f"log_p has {columns} columns for {model.num_classes} classes. Pass "
            "log_posterior(model, x) of held-out rows, or select.loo_log_posterior(x, y, ...)."
        )
    if isinstance(model, Linear) and not model.stated:
        prior = measure(_label_shares, log_p, y, weights, extra=(model.present,), allow_nan=False)
        model = replace(model, class_prior=prior.astype(model.class_prior.dtype), stated=True)
    fields = measure(_calibration, log_p, y, weights, extra=(model.class_prior,), allow_nan=False)
    temperatures, shares, floor = fields
    return Calibrated((model,), temperatures, shares, floor, (None,))


def _label_shares(scored: Scored, present: Array) -> Array:
    shares = jnp.zeros_like(present, scored.shares.dtype).at[scored.labels].add(scored.shares)
    # A class that these rows happen to lack counts as half a row, since it must stay possible.
    least = jnp.min(scored.shares, where=scored.shares > 0, initial=1) / 2
    return normalise_prior(jnp.maximum(shares, least), present, shares.dtype)


def _calibration(scored: Scored, model_prior: Array) -> list[Array]:
    prior = model_prior.astype(scored.log_p.dtype)
    shares = prior_shares(scored.labels, scored.shares, prior)
    scores = scored.log_p - log(jnp.where(prior == 0, 1, prior))[None]
    margins = Margins.of(scores.T, scored.labels, shares, prior)
    root, _ = falling_root(margins.slope, *margins.bounds(), HALVINGS)
    fields = jnp.exp(root)[None], jnp.ones(1), margins.floor
    return [field.astype(model_prior.dtype) for field in fields]
