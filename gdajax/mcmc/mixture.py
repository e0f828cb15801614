"""The NumPyro model of a classifier whose classes are mixtures of Gaussians."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jaxtyping import Array, Float, Int

from gdajax._base.arrays import Data, on_host
from gdajax._base.checks import POSITIVE
from gdajax._base.programs import jit_with
from gdajax._base.pytree import pytree, static
from gdajax._base.rows import Chunk, Rows, class_numbers
from gdajax._kernels.arithmetic import divide, log, nan_if
from gdajax._kernels.blocks import block_rows, class_totals, in_blocks
from gdajax._kernels.components import Metric, component_distances
from gdajax.bayes.families import family_of
from gdajax.bayes.priors import MIXING_CONCENTRATION
from gdajax.bayes.read_outs import watched
from gdajax.em.fitting import component_places
from gdajax.em.grain import grain, steps_of
from gdajax.fitting.stats import summarize_rows
from gdajax.kinds import structure_of
from gdajax.mcmc import _blocks as blocks
from gdajax.mcmc import _sites as sites
from gdajax.mcmc import models
from gdajax.mcmc._blocks import Blocks
from gdajax.mcmc._composing import add_reference, at_once, record, refuse_moving_prior
from gdajax.mcmc._frame import Frame, as_blocks, frame_of
from gdajax.mcmc.priors import (
    AnyPrior,
    Distribution,
    Prior,
    check_prior,
    conjugate_part,
    is_distribution,
    sampled_part,
)
from gdajax.models import Mixture, Params, Sharing, check_model
from gdajax.scoring.evaluation import query_rows
from gdajax.scoring.scores import responsibilities


class Layout(NamedTuple):
    """Which of the K·M places of a `Mixture` are sampled."""

    sizes: tuple[int, ...]
    """The number of components of each class."""
    shared: Sharing

    @property
    def places(self) -> Any:
        return component_places(self.sizes, len(self.sizes))

    @property
    def sampled(self) -> Any:
        """The places that have a Gaussian. Where covariances are tied, spare means keep the runs
        equal; they follow their prior and touch nothing else."""
        return np.flatnonzero(self.places | bool(self.shared))

    @property
    def groups(self) -> int:
        """The number of covariances."""
        return {False: sum(self.sizes), "class": len(self.sizes), True: 1}[self.shared]

    def by_place(self, values: Array) -> Array:
        """Values of the sampled Gaussians, `(C, ...)`, as `(K·M, ...)`. Spare places repeat one."""
        if len(values) == self.places.size:
            return values
        return values[np.cumsum(self.places) - 1]

    def by_class(self, values: Array) -> Array:
        """Values of the covariances, `(G, ...)`, as `(K, M or 1, ...)`."""
        values = values if self.shared else self.by_place(values)
        groups = 1 if self.shared is True else len(self.sizes)
        values = values.reshape(groups, -1, *values.shape[1:])
        return jnp.broadcast_to(values, (len(self.sizes), *values.shape[1:]))


@pytree
class Observations:
    """The rows in standard units, in B blocks of one class each. Padding has weight 0."""

    x: Float[Array, "b d n"]
    """Measured from their class's centre."""
    weights: Float[Array, "b n"]
    classes: Int[Array, " b"]
    centres: Float[Array, "k d"]
    class_counts: Float[Array, " k"]
    counts: Float[Array, "k m"]
    """The start's division of each class's weight."""
    baseline: Float[Array, "b n"]
    """Each row's log-density at the start, so that the sum of the rest is smooth in float32."""

    def log_densities(
        self, layout: Layout, cells: int, means: Array, whitening: Blocks, mixing: Array
    ) -> Float[Array, "blocks n"]:
        """log Σ_m w_km·N(x; μ_km, Σ_km) for each row's own class, less the baseline."""
        means = layout.by_place(means).reshape(*mixing.shape, -1) - self.centres[:, None]
        whitening = layout.by_class(whitening)
        constants = log(mixing) + cells * jnp.log(blocks.diagonal(whitening)).sum((2, 3))
        whitening = whitening[..., 0, 0] if whitening.shape[-1] == 1 else whitening[:, :, 0]
        metric = Metric(*(part[self.classes] for part in Metric.of(means, whitening)))
        scores = constants[self.classes][..., None] - component_distances(self.x, metric) / 2
        return jax.nn.logsumexp(scores, 1) - self.baseline


@jit_with(2)
def _own_shares(shares: Float[Array, "n k m"], y: Array, layout: Layout) -> Float[Array, "n c"]:
    """Each row's responsibilities over all the sampled Gaussians; NaN if its label is bad."""
    labels = class_numbers(y, len(layout.sizes))[:, None]
    own = jnp.where((labels == jnp.arange(len(layout.sizes))[None])[..., None], shares, 0)
    return jnp.where(labels < 0, jnp.nan, own.reshape(len(y), -1)[:, layout.sampled])


@jit_with(2)
def _observations(chunk: Chunk, frame: Frame, layout: Layout) -> Observations:
    (labels, weights), places = chunk.labels_and_weights(), layout.places
    weights = weights.astype(frame.unit.dtype)
    counts = jnp.where(places, layout.by_place(frame.counts).reshape(places.shape), 0)
    means = layout.by_place(frame.means).reshape(*places.shape, -1)
    centres = (divide(counts, counts.sum(1, keepdims=True))[..., None] * means).sum(1)
    x = (chunk.features(frame.origin) - frame.centre[None]) / frame.unit[None] - centres[labels]
    x = jnp.where((weights != 0)[:, None] & frame.support.kept[None], x, 0)
    rows, classes, _ = block_rows(labels, None, len(places))
    weights = jnp.where(rows >= 0, in_blocks(weights, rows), 0)
    x = jnp.where(weights[:, None] != 0, in_blocks(x, rows), 0)
    totals = class_totals(weights.sum(1), classes, len(places))
    seen = Observations(x, weights, classes, centres, totals, counts, jnp.zeros_like(weights))
    mixing = jnp.where(places, (counts + 1) / (totals[:, None] + 1), 0)
    baseline = seen.log_densities(layout, frame.cells, frame.means, frame.whitening, mixing)
    return replace(seen, baseline=baseline)


@jit_with(3)
def _grain(chunk: Chunk, start: Mixture, frame: Frame, layout: Layout) -> Blocks:
    """`MixtureClassifier.grain`."""
    steps, spreads = steps_of(chunk, frame.origin), watched(start)["class_scales"] ** 2
    variances = grain(steps, spreads, layout.places, layout.shared is True).astype(frame.unit.dtype)
    if not layout.shared:
        variances = jnp.repeat(variances, np.array(layout.sizes), 0)
    rounding = structure_of(frame.kind).from_variances(variances)
    return blocks.restricted(as_blocks(rounding, frame.unit), frame.live, 0)


def _widened(whitening: Blocks, grain: Blocks) -> Blocks:
    """The W of Σ + grain, from that of Σ."""
    added = blocks.product(blocks.product(whitening, grain), whitening.mT)
    identity = blocks.from_diagonal(jnp.ones_like(added[..., 0]))
    return blocks.product(blocks.whitening(identity + added), whitening)


def check_mixture_priors(
    prior: Prior | None, class_prior: Any, mixing_prior: Any, layout: Layout
) -> AnyPrior:
    """The prior, or the default, once all three are known to suit these mixtures."""
    if not isinstance(prior, Prior | None):
        raise TypeError(
            f"The prior of a mixture must be an mcmc.Prior, not {prior!r}. It takes "
            "covariances=mcmc.InverseWishart(...)."
        )
    if is_distribution(mixing_prior):
        if len(set(layout.sizes)) > 1:
            raise ValueError(
                "With a different number of components in each class, mixing_prior must be a "
                "number: the Dirichlet's concentration."
            )
    else:
        POSITIVE.check(mixing_prior, "mixing_prior, unless it is a distribution,")
    return check_prior(prior, layout.shared is True, class_prior=class_prior, mixing=mixing_prior)


def labelled_rows(
    x: Data, y: Data, weights: Data | None, num_classes: int | None, num_components: Any
) -> tuple[Rows, tuple[int, ...]]:
    """The rows with their shapes checked, and the number of components of each class."""
    rows = Rows.of(x, y, weights, num_classes).labelled()
    return rows, tuple(component_places(num_components, rows.num_classes).sum(1).tolist())


@pytree
class MixtureClassifier:
    """`mixture_model` with its rows prepared, as the sampler runs it."""

    frame: Frame
    seen: Observations
    grain: Blocks | None
    """The variances that rounding gives the rows. Each covariance is a sampled one plus these."""
    prior: AnyPrior
    class_prior: Any
    mixing_prior: Any
    layout: Layout = static()
    whiten: bool = static()

    @classmethod
    def of(
        cls,
        rows: Rows,
        start: Mixture,
        sizes: tuple[int, ...],
        prior: Prior | None,
        class_prior: Data | Distribution | None,
        mixing_prior: Data | Distribution,
        whiten: bool | None,
    ) -> Self:
        layout = Layout(sizes, start.shared)
        family_of(start.kind)
        checked = check_mixture_priors(prior, class_prior, mixing_prior, layout)
        if start.mixing.shape != layout.places.shape or (
            on_host(start.mixing) and np.asarray(start.mixing)[~layout.places].any()
        ):
            raise ValueError(f"The start {start} does not have num_components={sizes}.")
        chunk = rows.whole()
        shares = _own_shares(responsibilities(start, rows.x), chunk.y, layout)
        divided = replace(rows, y=shares, num_classes=shares.shape[1])
        stats = summarize_rows(divided, start.kind, start.shared is True)
        frame = frame_of(stats, checked, rows.check_values, divided, layout.groups)
        frame, whiten = models.choose_coordinates(frame, checked, whiten)
        seen, known = (
            _observations(chunk, frame, layout),
            models.check_shares(class_prior, len(sizes)),
        )
        rounding: Any = _grain(chunk, start, frame, layout)
        rounding = None if on_host(rounding) and not np.any(rounding) else rounding
        return cls(
            frame, seen, rounding, sampled_part(checked), known, mixing_prior, layout, whiten
        )

    def _mixing(self) -> Float[Array, "k m"]:
        """Sample the weights, at one site for all the classes of each size."""
        sizes, counts, given = np.array(self.layout.sizes), self.seen.counts, self.mixing_prior
        parts, distinct = [], np.unique(sizes).tolist()
        for size in distinct:
            name = "mixing" if len(distinct) == 1 else f"mixing_{size}"
            prior = given if is_distribution(given) else dist.Dirichlet(given * jnp.ones(size))
            value = sites.shares(name, prior, counts[sizes == size, :size], self.whiten)[0]
            parts.append(jnp.pad(value, ((0, 0), (0, sizes.max() - size))))
        mixing = jnp.concatenate(parts)[np.argsort(np.argsort(sizes, kind="stable"))]
        return mixing if is_distribution(given) else nan_if(~(jnp.asarray(given) > 0), mixing)

    def __call__(self) -> Mixture:
        frame, seen, layout, counts = self.frame, self.seen, self.layout, self.seen.class_counts
        drawn, mixing = models.gaussians(frame, self.prior, self.whiten), self._mixing()
        if self.grain is not None:
            drawn = drawn._replace(whitening=_widened(drawn.whitening, self.grain))
        shares, labels = models.class_shares(
            self.class_prior, jnp.ones_like(counts), counts, self.whiten
        )
        logs = seen.log_densities(layout, frame.cells, drawn.means, drawn.whitening, mixing)
        numpyro.factor("likelihood", (seen.weights * logs).sum() + labels)
        if not layout.shared:
            means, whitening = layout.by_place(drawn.means), layout.by_place(drawn.whitening)
            drawn = drawn._replace(means=means, whitening=whitening)
        joint = (shares[:, None] * mixing).ravel()
        rows = frame.rows if layout.shared else layout.by_place(frame.rows)
        components = models.as_params(frame, drawn, joint, rows, layout.shared is True)
        bad = jnp.isnan(components.class_prior).any()
        return Mixture(components, *nan_if(bad, (mixing, shares)), layout.shared)

    def reference_likelihood(self) -> Array:
        """What the model leaves out of the likelihood."""
        seen = self.seen
        rows = (
            seen.weights * seen.baseline
        ).sum() + seen.class_counts.sum() * self.frame.log_unit()
        return rows + models.reference_of_labels(self.class_prior, seen.class_counts)

    def without_rows(self) -> Self:
        """The same prior, with one block of the rows."""
        names = "x", "weights", "classes", "baseline"
        return replace(
            self, seen=replace(self.seen, **{n: getattr(self.seen, n)[:1] for n in names})
        )

    def probes(self) -> Array:
        return self.frame.offsets(self.layout.by_place(self.frame.means))


def mixture_model(
    x: Data,
    y: Data,
    start: Mixture,
    *,
    num_components: int | Sequence[int],
    prior: Prior | None = None,
    class_prior: Data | Distribution | None = None,
    mixing_prior: Data | Distribution = MIXING_CONCENTRATION,
    weights: Data | None = None,
    whiten: bool = False,
) -> Mixture:
    """The NumPyro model p(x | k) = Σ_m w_km·N(μ_km, Σ_km). It returns the draw.

    The assignments are summed out, and a row meets only its own class's components, so a gradient
    costs n·M·d². It records the sites of `gaussian_model` with an axis of components, `mixing`,
    and three that label switching leaves alone: `class_means`, `class_scales` and `sorted_mixing`.

    Args:
        x: rows `(n, d)`. They may be latent, if the prior leaves no default to scale from them.
        y: labels `(n,)` in 0..K−1.
        start: from `fit_mixture`. It sets the kind and the sharing, and its components' pooled
            standard deviations are the units of the default priors.
        num_components: M, or a count for each class, as `start` was fitted with.
        prior: on every component alike.
        class_prior: known probabilities `(K,)`, or a distribution; by default a flat Dirichlet.
        mixing_prior: the concentration of a symmetric Dirichlet, or a distribution over `(K, M)`.
        weights: `(n,)` counts, so their scale matters. 0 deletes a row whatever it holds.
        whiten: sample in coordinates that are centred on `start` and scaled to the posterior.

    Example:
        >>> import gdajax as gda
        >>> parts = gda.from_moments([[-4.0], [4.0]], [[1.0]], shared=True)
        >>> x, start = [[-5.0], [-3.0], [3.0], [5.0]], Mixture.of(parts, [[1, 1]])
        >>> model = lambda: mixture_model(x, [0, 0, 0, 0], start, num_components=2)
        >>> jax.eval_shape(lambda: numpyro.handlers.seed(model, 0)().means).shape
        (1, 2, 1)
    """
    check_model(start, Mixture)
    check_model(start.components, Params)
    refuse_moving_prior(prior, x, start, weights)
    with at_once(x, y, start, weights, conjugate_part(prior)):
        ordered = query_rows(start, x)
        rows, sizes = labelled_rows(ordered, y, weights, start.num_classes, num_components)
        rows = replace(rows, names=start.origin.names)
        problem = MixtureClassifier.of(rows, start, sizes, prior, class_prior, mixing_prior, whiten)
        reference = problem.reference_likelihood()
    add_reference(reference)
    model = problem()
    record(model)
    return model
