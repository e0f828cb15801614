"""The NumPyro model of a Gaussian classifier."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro import handlers

from gdajax._base.arrays import Data
from gdajax._base.checks import check_class_prior, check_flag
from gdajax._base.pytree import pytree, static
from gdajax._base.rows import Rows
from gdajax._kernels.arithmetic import divide, nan_if
from gdajax.fitting.stats import Stats
from gdajax.kinds import kind_and_sharing
from gdajax.mcmc import _sites as sites
from gdajax.mcmc import priors
from gdajax.mcmc._composing import add_reference, at_once, record, refuse_moving_prior
from gdajax.mcmc._frame import Frame, frame_of, frame_without_rows, without_dropped_columns
from gdajax.models import Params, normalise_prior


def choose_coordinates(
    frame: Frame, prior: priors.AnyPrior, whiten: bool | None
) -> tuple[Frame, bool]:
    """Whether to whiten; with None, wherever the prior allows. Plain ones cannot drop columns."""
    whiten = priors.is_unbounded(prior) if whiten is None else check_flag(whiten, "whiten")
    if whiten and not priors.is_unbounded(prior):
        raise ValueError("A prior with a bounded support needs whiten=False.")
    return frame if whiten else without_dropped_columns(frame), whiten


def check_shares(class_prior: Data | priors.Distribution | None, num_classes: int) -> Any:
    """A distribution as it is, or known class probabilities as a checked array."""
    if priors.is_distribution(class_prior):
        return class_prior
    return check_class_prior(class_prior, num_classes)


def class_shares(given: Any, default: Array, counts: Array, whiten: bool) -> tuple[Array, Array]:
    """The class probabilities, known or sampled, and the log-likelihood of the labels."""
    if given is None or priors.is_distribution(given):
        prior = dist.Dirichlet(default) if given is None else given
        return sites.shares("class_prior", prior, counts, whiten)
    return normalise_prior(given, jnp.ones_like(counts, bool), counts.dtype), jnp.zeros(())


def reference_of_labels(given: Any, counts: Array) -> Array:
    """What `class_shares` leaves out. A class that is known to have probability 0 adds nothing."""
    shares = sites.reference_shares(counts)
    if given is not None and not priors.is_distribution(given):
        shares = class_shares(given, counts, counts, False)[0]
    return (counts * jnp.log(jnp.where(shares == 0, 1, shares))).sum()


def gaussians(frame: Frame, prior: priors.AnyPrior, whiten: bool) -> sites.Gaussians:
    """Sample the means and covariances."""
    return (sites.whitened_gaussians if whiten else sites.plain_gaussians)(frame, prior)


def as_params(
    frame: Frame, drawn: sites.Gaussians, prior: Array, rows: Array, shared: bool
) -> Params:
    """A draw in the units of the data. `rows` is the weight behind each of its covariances."""
    whitening, count = drawn.whitening, len(drawn.means)
    whitening = whitening if shared else jnp.repeat(whitening, count // len(whitening), 0)
    parts = frame.offsets(drawn.means), frame.factor(whitening), prior
    parts = nan_if(jnp.isnan(frame.unit).any(), parts)
    params = Params.assemble(frame.origin, *parts, frame.kind, shared)
    if drawn.strength is None:
        return params
    pooling = divide(drawn.strength, drawn.strength + rows)
    return replace(params, shrinkage=jnp.repeat(pooling, count // len(pooling)))


@pytree
class Classifier:
    """`gaussian_model` with its statistics prepared, as the sampler runs it."""

    frame: Frame
    prior: priors.AnyPrior
    class_prior: Any
    shared: bool = static()
    whiten: bool = static()

    @classmethod
    def of(
        cls,
        stats: Stats,
        prior: priors.AnyPrior | None,
        class_prior: Data | priors.Distribution | None,
        whiten: bool | None,
        rows: Rows | None = None,
    ) -> Self:
        if not isinstance(stats, Stats) or stats.offsets.ndim != 2:
            raise TypeError(f"The model reads one Stats from summarize(x, y), not {stats!r}.")
        prior = priors.check_prior(prior, stats.shared, class_prior=class_prior)
        frame = frame_of(stats, prior, rows.check_values if rows else lambda: None, rows)
        frame, whiten = choose_coordinates(frame, prior, whiten)
        shares = check_shares(class_prior, len(frame.counts))
        return cls(frame, priors.sampled_part(prior), shares, stats.shared, whiten)

    @classmethod
    def of_prior(
        cls, prior: priors.AnyPrior | None, class_prior: Any, whiten: bool, **shape: Any
    ) -> Self:
        """With no rows. `shape` is as `bayes.from_prior` has it."""
        if priors.scales_from_rows(prior) or whiten:
            raise ValueError(
                "Without the Stats `like`, nothing can scale a default prior or whiten. Pass them, "
                "or give the prior its own means and scales and leave whiten=False."
            )
        shared = kind_and_sharing(shape.get("covariance", "full"), shape.get("shared", False))[1]
        prior = priors.check_prior(prior, shared, class_prior=class_prior)
        frame = frame_without_rows(prior, **shape)
        shares = check_shares(class_prior, len(frame.counts))
        return cls(frame, priors.sampled_part(prior), shares, shared, False)

    def draw(self) -> tuple[Params, Array]:
        """Sample the parameters, and give their log-likelihood less the reference's."""
        frame = self.frame
        drawn = gaussians(frame, self.prior, self.whiten)
        shares, labels = class_shares(
            self.class_prior, frame.concentration, frame.counts, self.whiten
        )
        params = as_params(frame, drawn, shares, frame.rows, self.shared)
        return params, sites.log_likelihood(frame, drawn) + labels

    def __call__(self) -> Params:
        params, log_likelihood = self.draw()
        numpyro.factor("likelihood", log_likelihood)
        return params

    def reference_likelihood(self) -> Array:
        """What `draw` leaves out of the likelihood."""
        labels = reference_of_labels(self.class_prior, self.frame.counts)
        return sites.reference_likelihood(self.frame) + labels

    def without_rows(self) -> Self:
        return self

    def probes(self) -> None:
        return None


def gaussian_model(
    stats: Stats,
    *,
    prior: priors.AnyPrior | None = None,
    class_prior: Data | priors.Distribution | None = None,
    whiten: bool = False,
) -> Params:
    """The NumPyro model of a Gaussian classifier of the kind of `stats`. It returns the draw.

    Use it with `MCMC`, `SVI` or `Predictive`, or call it in a larger model. It records `means`,
    `scales`, `class_prior`, and for the full kinds `correlations`, in the units of the data. The
    likelihood reads `stats` alone, so a gradient costs the same for any number of rows. They may
    depend on latent quantities, if the prior leaves no default to be scaled from them.

    Args:
        stats: from `summarize`. Weights are counts.
        prior: an `mcmc.Prior`, or a conjugate `bayes.Prior`.
        class_prior: known probabilities `(K,)`, or a distribution; by default a flat Dirichlet.
        whiten: sample in coordinates in which the posterior is nearly standard normal. It is the
            same posterior, and NUTS and SVI do far better there.

    Example:
        >>> import gdajax as gda
        >>> stats = gda.summarize([[-2.0], [0.0], [0.0], [2.0]], [0, 0, 1, 1])
        >>> jax.eval_shape(lambda: handlers.seed(gaussian_model, 0)(stats))
        Params(2 classes, 1 features, covariance='full', shared=False, float32)
    """
    refuse_moving_prior(prior, stats)
    with at_once(stats, priors.conjugate_part(prior)):
        classifier = Classifier.of(stats, prior, class_prior, whiten)
        reference = classifier.reference_likelihood()
    add_reference(reference)
    params = classifier()
    record(params)
    return params


def prior_model(
    like: Stats | None = None,
    *,
    prior: priors.AnyPrior | None = None,
    class_prior: Data | priors.Distribution | None = None,
    whiten: bool = False,
    **shape: Any,
) -> Params:
    """`gaussian_model` without its likelihood, for a model in which you write your own.

    Args:
        like: statistics of fixed rows that resemble yours. They set the kind, scale the default
            prior and, with `whiten`, the coordinates. They add no evidence.
        prior: an `mcmc.Prior`, or a conjugate `bayes.Prior`. Without `like`, state it in full.
        class_prior: known probabilities `(K,)`, or a distribution; by default a flat Dirichlet.
        whiten: sample in coordinates in which the posterior of `like` would be standard normal.
        **shape: in place of `like`, `num_classes` and `num_features`, and perhaps `covariance`
            and `shared`.

    Returns:
        The draw. `gdajax.log_joint` and the other scoring functions take it.

    Example:
        >>> import gdajax as gda
        >>> def model(x):
        ...     prior = gda.mcmc.Prior(dist.Normal(0.0, 5.0), gda.mcmc.LKJ(dist.HalfNormal(2.0)))
        ...     params = prior_model(prior=prior, num_classes=2, num_features=1)
        ...     numpyro.factor("unlabelled", gda.log_density(params, x).sum())
        ...     return params
        >>> jax.eval_shape(lambda: handlers.seed(model, 0)([[-2.0], [2.0]]))
        Params(2 classes, 1 features, covariance='full', shared=False, float32)
    """
    if (like is None) != bool(shape):
        raise TypeError("Pass either the Stats `like`, or num_classes and num_features.")
    refuse_moving_prior(prior, like)
    with at_once(like, priors.conjugate_part(prior)):
        if like is None:
            classifier = Classifier.of_prior(prior, class_prior, whiten, **shape)
        else:
            classifier = Classifier.of(like, prior, class_prior, whiten)
    params = classifier.draw()[0]
    record(params)
    return params


def replay[T](model: Callable[[], T], samples: Mapping[str, Array], *, batch_ndims: int = 1) -> T:
    """What a NumPyro model returns for each of your own sampler's draws: here, `Params`.

    Args:
        model: the model with its arguments bound, as by `functools.partial`.
        samples: the values of its sample sites, as from `MCMC.get_samples`.
        batch_ndims: their number of leading axes; 2 if they are grouped by chain.
    """

    def run(values: Mapping[str, Array]) -> T:
        def value_of(site: dict[str, Any]) -> Array | None:
            if site["type"] != "sample" or site["is_observed"]:
                return None
            if site["name"] not in values:
                raise ValueError(f"samples has no {site['name']!r}; it has {sorted(values)}.")
            return values[site["name"]]

        result: T = handlers.substitute(model, substitute_fn=value_of)()
        return result

    for _ in range(batch_ndims):
        run = jax.vmap(run)
    drawn: T = jax.jit(run)(dict(samples))
    return drawn
