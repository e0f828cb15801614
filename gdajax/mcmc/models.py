"""The NumPyro model of a Gaussian classifier."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro import handlers

from gdajax._base.arrays import Data, on_host
from gdajax._base.checks import check_class_prior, check_flag
from gdajax._base.programs import is_traced
from gdajax._base.pytree import pytree, static
from gdajax._base.rows import Rows
from gdajax._kernels.arithmetic import divide, nan_if
from gdajax.fitting.stats import Stats
from gdajax.mcmc import _sites as sites
from gdajax.mcmc import priors
from gdajax.mcmc._frame import Frame, frame_of
from gdajax.mcmc.read_outs import read_outs
from gdajax.models import Params, normalise_prior


def at_once(*arguments: Any) -> Any:
    """A context that keeps work on concrete arguments out of the sampler's compiled loop."""
    return contextlib.nullcontext() if is_traced(arguments) else jax.ensure_compile_time_eval()


def choose_coordinates(
    frame: Frame, prior: priors.AnyPrior, whiten: bool | None
) -> tuple[Frame, bool]:
    """Whether to whiten; with None, wherever the prior allows. Plain ones cannot drop columns."""
    whiten = priors.is_unbounded(prior) if whiten is None else check_flag(whiten, "whiten")
    if whiten and not priors.is_unbounded(prior):
        raise ValueError("A prior with a bounded support needs whiten=False.")
    if whiten:
        return frame, True
    if not on_host(frame.support.mask):
        return replace(frame, unit=nan_if(~frame.support.kept.all(), frame.unit)), False
    if (dropped := np.flatnonzero(np.asarray(frame.support.mask) < 0.5)).size:
        raise ValueError(
            f"Columns {dropped.tolist()} are constant or combinations of others, which only the "
            "whitened model can drop. Remove them, or use whiten=True with unbounded priors."
        )
    return frame, False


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

    def __call__(self) -> Params:
        frame = self.frame
        drawn = gaussians(frame, self.prior, self.whiten)
        shares, labels = class_shares(
            self.class_prior, frame.concentration, frame.counts, self.whiten
        )
        numpyro.factor("likelihood", sites.log_likelihood(frame, drawn) + labels)
        return as_params(frame, drawn, shares, frame.rows, self.shared)

    def watched(self, params: Params, _: Array) -> dict[str, Array]:
        """The quantities whose convergence is checked."""
        groups, size = len(self.frame.df), self.frame.live.shape[1]
        watched: dict[str, Array] = read_outs(params) | {"means": params.offsets}
        watched["scales"] = watched["scales"][:groups, : self.frame.live.size]
        correlations = watched.pop("correlations", None)
        if correlations is not None and size > 1:
            rows, columns = np.tril_indices(size, -1)
            kept = params.kept_features[rows] & params.kept_features[columns]
            watched["correlations"] = jnp.where(kept[None], correlations[:groups, rows, columns], 0)
        return watched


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
    likelihood reads `stats` alone, so a gradient costs the same for any number of rows. It leaves
    out a term that depends only on `stats`, which must therefore be data, not latent.

    Args:
        stats: from `summarize`. Weights are counts.
        prior: an `mcmc.Prior`, or a conjugate `bayes.Prior`.
        class_prior: known probabilities `(K,)`, or a distribution; by default a flat Dirichlet.
        whiten: sample in coordinates in which the posterior is nearly standard normal. It is the
            same posterior, and NUTS and SVI do far better there, but only the plain model's sites
            can be drawn from the prior.

    Example:
        >>> import gdajax as gda
        >>> stats = gda.summarize([[-2.0], [0.0], [0.0], [2.0]], [0, 0, 1, 1])
        >>> jax.eval_shape(lambda: handlers.seed(gaussian_model, 0)(stats))
        Params(2 classes, 1 features, covariance='full', shared=False, float32)
    """
    with at_once(stats, priors.conjugate_part(prior)):
        classifier = Classifier.of(stats, prior, class_prior, whiten)
    params = classifier()
    record(params)
    return params


def record(model: Any) -> None:
    """Make a model's read-outs deterministic sites."""
    for name, value in read_outs(model).items():
        numpyro.deterministic(name, value)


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
