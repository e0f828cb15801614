"""What a set of draws says about new rows: averages, intervals and the sources of uncertainty.

`draws` is any model with leading axes, as `bayes.sample`, `mcmc.sample` or a `vmap` over bootstrap
samples gives it. Rows go through in chunks, so memory does not grow with rows × draws. `observed`
and `class_prior` are as in the scoring functions.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from gdajax._base.arrays import Data
from gdajax._base.checks import PROPER_SHARE, check_class_prior
from gdajax._base.origin import Origin
from gdajax._base.programs import jit
from gdajax._base.pytree import pytree
from gdajax._kernels.arithmetic import nan_if
from gdajax._kernels.distances import Scorer
from gdajax.models import Model
from gdajax.models.discriminant import discriminants
from gdajax.scoring.evaluation import Prepare, evaluate


class Predictive(NamedTuple):
    """Class probabilities averaged over draws."""

    probabilities: Float[Array, "... k"]
    log_probabilities: Float[Array, "... k"]
    effective_draws: Float[Array, "..."]
    """(Σw)²/Σw² for the weights w that each row gives the draws. It ignores autocorrelation."""


class Interval(NamedTuple):
    """Bounds on each class probability."""

    lower: Float[Array, "... k"]
    upper: Float[Array, "... k"]


class Uncertainty(NamedTuple):
    """Entropies of the label, in nats."""

    total: Float[Array, "..."]
    """The entropy of the averaged probabilities."""
    noise: Float[Array, "..."]
    """The mean entropy of a draw: the overlap of the classes, which more data will not remove."""
    lack_of_data: Float[Array, "..."]
    """The rest: the mutual information between the label and the parameters."""


@pytree
class Ensemble(Model):
    """The equal mixture of the draws, which takes them through the chunked scoring loop."""

    origin: Origin
    members: Model

    @property
    def class_prior(self) -> Array:  # type: ignore[override]
        return self.members.class_prior.mean(0)

    @property
    def present(self) -> Array:
        return self.members.present.any(0)

    def each(self, x: Array, class_prior: Array | None, relative: bool) -> Float[Array, "s n k"]:
        def scores(member: Model) -> Array:
            rows = member.origin.rebase(x, self.origin)
            return discriminants(member, class_prior, relative)(rows)

        return jax.vmap(scores)(self.members)

    def scorer(self, *, relative: bool) -> Scorer:
        raise TypeError("Draws are scored one by one.")

    def scoring_cost(self) -> int:
        one: Model = jax.tree.map(lambda leaf: leaf[0], self.members)
        return len(self.members.class_prior) * (one.scoring_cost() + self.num_features)

    def marginal(self, observed: Array) -> Self:
        return replace(self, members=jax.vmap(lambda one: one.marginal(observed))(self.members))


@jit
def _ensemble(draws: Model) -> Ensemble:
    axes = draws.origin.high.ndim - 1
    count = int(np.prod(draws.origin.high.shape[:axes]))
    members = jax.tree.map(lambda leaf: leaf.reshape(count, *leaf.shape[axes:]), draws)
    return Ensemble(jax.tree.map(lambda leaf: leaf[0], members.origin), members)


def ensemble_of(draws: Model) -> Ensemble:
    """Checked draws with their leading axes flattened into one."""
    if not isinstance(draws, Model):
        hint = " mcmc.sample returns (draws, info)." if isinstance(draws, tuple) else ""
        raise TypeError(f"Expected draws of a model, not {type(draws).__name__}.{hint}")
    if draws.origin.high.ndim < 2:
        raise ValueError(f"{draws} has no axis of draws. Take some with bayes.sample.")
    return _ensemble(draws)


def _over_draws(
    prepare: Prepare,
    draws: Model,
    x: Data,
    observed: Data | None,
    class_prior: Data | None,
    number: Any = None,
) -> Array:
    ensemble = ensemble_of(draws)
    prior = check_class_prior(class_prior, draws.num_classes)
    return evaluate(prepare, ensemble, x, observed, (prior, number))


def _summary(finish: Callable[[Array, Any], Array], relative: bool = True) -> Prepare:
    def prepare(ensemble: Ensemble, extra: Any) -> Scorer:
        return lambda x: finish(ensemble.each(x, extra[0], relative), extra[1])

    return prepare


def _average(scores: Array, _: None) -> Array:
    """Normalised sums over the draws, with the effective number of draws as one more column."""
    weights = jax.nn.softmax(jax.nn.logsumexp(scores, -1), 0)
    effective = 1 / (weights**2).sum(0)
    logs = jax.nn.log_softmax(jax.nn.logsumexp(scores, 0))
    return jnp.concatenate([logs, effective[:, None]], -1)


def _quantiles(scores: Array, mass: Array) -> Array:
    levels = jnp.stack([1 - mass, 1 + mass]).astype(scores.dtype) / 2
    bounds = jnp.quantile(jax.nn.softmax(scores), levels, axis=0)
    return jnp.moveaxis(nan_if(jnp.isnan(mass), bounds), 0, -1)


def _entropy(logs: Array) -> Array:
    return -(jnp.exp(logs) * jnp.where(jnp.isneginf(logs), 0, logs)).sum(-1)


def _entropies(scores: Array, _: None) -> Array:
    logs = jax.nn.log_softmax(scores)
    total, noise = _entropy(jax.nn.log_softmax(jax.nn.logsumexp(logs, 0))), _entropy(logs).mean(0)
    noise = jnp.minimum(noise, total)  # Jensen's inequality, which rounding could break.
    return jnp.stack([total, noise, total - noise], -1)


_AVERAGES = {
    "probabilities": _summary(lambda scores, _: _average(jax.nn.log_softmax(scores), None)),
    "densities": _summary(_average, relative=False),
}
_interval, _uncertainty = _summary(_quantiles), _summary(_entropies)


def predictive(
    draws: Model,
    x: Data,
    *,
    average: Literal["probabilities", "densities"] = "probabilities",
    observed: Data | None = None,
    class_prior: Data | None = None,
) -> Predictive:
    """The class probabilities of rows `(..., d)`, averaged over the draws.

    `"probabilities"` is the mean of p(k | x, θ). `"densities"` normalises the mean of p(x, k | θ),
    which tends to the exact predictive but weights each draw by p(x | θ). On small data a few
    draws can take all that weight, so read `effective_draws`.

    Example:
        >>> import gdajax as gda
        >>> posterior = gda.bayes.fit([[-2.0], [0.0], [0.0], [2.0]], [0, 0, 1, 1])
        >>> draws = gda.bayes.sample(jax.random.key(0), posterior, 100)
        >>> predictive(draws, [[0.5], [3.0]]).probabilities.shape
        (2, 2)
    """
    if average not in _AVERAGES:
        raise ValueError(f"average must be 'probabilities' or 'densities', not {average!r}.")
    result = _over_draws(_AVERAGES[average], draws, x, observed, class_prior)
    return Predictive(jnp.exp(result[..., :-1]), result[..., :-1], result[..., -1])


def credible_interval(
    draws: Model,
    x: Data,
    *,
    mass: Data = 0.9,
    observed: Data | None = None,
    class_prior: Data | None = None,
) -> Interval:
    """Equal-tailed intervals that hold this share of the draws of each class probability."""
    mass = PROPER_SHARE.check(mass, "mass")
    bounds = _over_draws(_interval, draws, x, observed, class_prior, mass)
    return Interval(bounds[..., 0], bounds[..., 1])


def uncertainty(
    draws: Model, x: Data, *, observed: Data | None = None, class_prior: Data | None = None
) -> Uncertainty:
    """The entropy of each row's label, split as H[E p] = E H[p] + I(label; θ)."""
    parts = _over_draws(_uncertainty, draws, x, observed, class_prior)
    return Uncertainty(parts[..., 0], parts[..., 1], parts[..., 2])
