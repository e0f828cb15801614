"""The E step: the `Stats` of the rows, under the weights that a model gives them, in one pass."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from gdajax._base.origin import Origin
from gdajax._base.pytree import pytree, static
from gdajax._kernels import arithmetic
from gdajax._kernels.arithmetic import divide, inverse_sqrt, log, repeated, take
from gdajax._kernels.blocks import Blocks, Tier, class_totals, sum_blocks
from gdajax._kernels.components import (
    Metric,
    component_distances,
    component_products,
    component_sums,
)
from gdajax._kernels.devices import Axes, total
from gdajax.covariance import DiagonalFactor, Factor, FullFactor
from gdajax.em.maximization import Expected
from gdajax.fitting.stats import Stats, no_rounding
from gdajax.kinds import KindLike, structure_of
from gdajax.models import Params, Sharing

# The log-weight of an unused component. It is finite so that padding never meets 0·∞.
NEVER = -1e30


@pytree
class Design:
    """The training rows in blocks, and all else that the steps of one fit have in common."""

    blocks: Blocks
    """Each row is measured from its class's centre, and its weight is in units of `unit`."""
    centres: Float[Array, "k d"]
    origin: Origin
    unit: Float[Array, ""]
    mean_weight: Float[Array, " k"]
    sds: Float[Array, " d"]
    """The unit of each column in the objective, so that its rounding is free of units too."""
    kind: KindLike = static()
    shared: Sharing = static()
    needs_fourth: bool = static()
    axes: Axes = static()
    tiers: tuple[Tier, ...] = ()
    """The same rows by their cost, if the family has divided them."""

    def class_sums(self, values: Array) -> Array:
        """Sums by class, over all devices, of one value for each block."""
        return total(class_totals(values, self.blocks.classes, len(self.centres)), self.axes)


def whitening_of(factor: Factor) -> Array:
    """The matrices W as a `Metric` takes them: whole, or their diagonals."""
    if isinstance(factor, FullFactor):
        return jnp.tril(factor.whitening)
    assert isinstance(factor, DiagonalFactor)
    return factor.whiten(jnp.ones_like(factor.support.mask)[None, None])[:, 0]


class Components(NamedTuple):
    """A model as the blocks meet it. An axis of length 1 is shared."""

    centres: Float[Array, "k d"]
    means: Float[Array, "k m d"]
    """Measured from their class's centre."""
    metric: Metric
    constants: Float[Array, "k m"]
    """The log-weights, less half the log-determinants."""
    extra: Any = None
    """Arrays by class that a family adds."""

    @classmethod
    def of(cls, params: Params, design: Design, shared: Sharing) -> Self:
        """From K·M components whose prior is their share of all rows."""
        num_classes, whitening = len(design.centres), whitening_of(params.factor)
        diagonals = arithmetic.diagonals(whitening) if whitening.ndim == 3 else whitening
        ratios = diagonals * design.sds[None]
        constants = jnp.maximum(log(params.class_prior), NEVER)
        constants += jnp.log(jnp.where(ratios == 0, 1, ratios)).sum(-1)
        groups = 1 if params.shared else num_classes
        whitening = whitening.reshape(groups, -1, *whitening.shape[1:])
        whitening = whitening[:, :1] if shared else whitening
        means = params.offsets.reshape(num_classes, -1, len(design.sds)) - design.centres[:, None]
        constants = constants.reshape(num_classes, -1)
        return cls(design.centres, means, Metric.of(means, whitening), constants)

    def rows_of(self, block: Blocks) -> Float[Array, "c d n"]:
        """A block's rows, measured from the centre of each class that they meet."""
        if block.open is None:
            return block.x[None]
        return block.x[None] + (take(self.centres, block.classes)[None] - self.centres)[..., None]


class Terms(NamedTuple):
    """What a family makes of one block, for the C classes that it meets."""

    x: Float[Array, "#c d n"]
    log_density: Float[Array, "c m n"]
    """Without `Components.constants`, and less −½·log(2πe·sd²) for each cell."""
    influence: Float[Array, "c m n"] | None = None
    """A factor on each row's part in the means and scatters."""
    unseen: Callable[[Array], Array] | None = None
    """From the rows' weights `(C, M, n)` to the scatter that `x` does not show."""


@pytree
class Gaussian:
    """The family of the components' densities. Subclasses add their own parameters."""

    @property
    def cost(self) -> int:
        """The array elements that `terms` holds for each cell and component."""
        return 1

    def begin(self, design: Design) -> tuple[Self, Design]:
        """The family before the first step, and the rows as it needs them."""
        return self, design

    def passes(self, design: Design) -> list[tuple[Self, Tier]]:
        """The parts of the rows, each with the family that works on it."""
        return [(self, Tier(design.blocks, None))]

    def complete(self, stats: Stats, design: Design) -> Stats:
        """The expected statistics, with a value for whatever the rows leave open."""
        return stats

    def after(self, objective: Array) -> Self:
        """The family after a step that reached this mean log-likelihood."""
        return self

    def attach(self, components: Components, design: Design) -> Components:
        """Add the arrays that `terms` reads."""
        return components

    def terms(self, own: Components, sds: Array, block: Blocks) -> Terms:
        x, width = own.rows_of(block), (sds > 0).sum(dtype=sds.dtype)
        return Terms(x, -0.5 * (component_distances(x, own.metric) - width))

    def improve(self, components: Components, design: Design) -> Self:
        """Raise the likelihood over the family's own parameters."""
        return self

    def expansion(self, counts: Array, influential: Array, design: Design) -> Array:
        """`Expected.expansion`, from the weights `(K, M)` without and with `influence`."""
        return jnp.ones_like(by_covariance(counts, design.shared))

    def num_parameters(self, present: Array, shared: Sharing) -> Array | int:
        """The number of its own free parameters."""
        return 0


def by_covariance(values: Float[Array, "k m ..."], shared: Sharing) -> Float[Array, "g ..."]:
    """Sums over the components that have one covariance."""
    if not shared:
        return values.reshape(-1, *values.shape[2:])
    return values.sum(1) if shared == "class" else values.sum((0, 1))[None]


def joint_scores(own: Components, log_density: Array, block: Blocks) -> Float[Array, "c m n"]:
    """The log-densities with their constants, for the classes that the block's rows may be of."""
    scores = log_density + own.constants[..., None]
    if block.open is None:
        return scores
    allowed = block.open | (jnp.arange(len(scores)) == block.classes)
    return jnp.where(allowed[:, None, None], scores, 2 * NEVER)


def divide_rows(own: Components, log_density: Array, block: Blocks) -> tuple[Array, Array]:
    """The rows' weights in each component `(C, M, n)`, and the block's log-likelihood."""
    scores = joint_scores(own, log_density, block)
    best = lax.stop_gradient(scores.max((0, 1), keepdims=True))
    odds = jnp.exp(scores - best)
    sums, weights = odds.sum((0, 1), keepdims=True), block.weights[None, None]
    # A deleted row may be labelled with a class that has no rows.
    terms = jnp.where(best > NEVER / 2, best + jnp.log(sums), 0)
    return odds * (weights / sums), (weights * terms).sum()


class Sums(NamedTuple):
    counts: Float[Array, "k m"]
    influential: Float[Array, "k m"] | None
    products: tuple[Array, Array]
    unseen: Float[Array, "#k 1 d *d"] | None
    fourth: Float[Array, "k m"] | None


def _block_sums(
    outer: bool, shared: Sharing, own: Components, common: Any, block: tuple[Blocks, Any]
) -> tuple[Sums, Array]:
    (family, sds, scales), (rows, shares) = common, block
    if shares is None:
        terms = family.terms(own, sds, rows)
        weights, log_likelihood = divide_rows(own, terms.log_density, rows)
    else:
        weights = jnp.broadcast_to(shares * rows.weights[None], (len(own.means), *shares.shape))
        terms, log_likelihood = Terms(rows.x[None], weights), jnp.zeros((), sds.dtype)
    influential = weights if terms.influence is None else weights * terms.influence
    products = component_products(terms.x, own.means, influential, outer=outer, shared=shared)
    unseen = fourth = None
    if terms.unseen is not None:
        unseen = terms.unseen(weights)
        unseen = unseen.sum(0, keepdims=True) if shared is True else unseen
    if scales is not None:
        squares = ((terms.x[:, None] - own.means[..., None]) * scales[None, None, :, None]) ** 2
        squares = squares if terms.influence is None else squares * terms.influence[:, :, None]
        fourth = (weights * (squares.sum(2) ** 2 if outer else (squares**2).sum(2))).sum(-1)
    influence = None if terms.influence is None else influential.sum(-1)
    return Sums(weights.sum(-1), influence, products, unseen, fourth), log_likelihood


def _cancellation(shifts: Array, pivots: Array) -> Array:
    """A bound on what a variance loses when its mean has moved this far from its pivot.

    It is added, so that the step in which a component settles on a far mode errs on the wide side.
    """
    shifts, pivots = (jnp.abs(lax.stop_gradient(a)) for a in (shifts, pivots))
    rounding = 16 * jnp.finfo(shifts.dtype).eps * (shifts + pivots)
    return jnp.where(shifts > rounding, shifts * rounding, 0)


def _expected(sums: Sums, pivots: Components, family: Gaussian, design: Design) -> Expected:
    structure, shared = structure_of(design.kind), design.shared
    # Sums over a vanishing share are lost to underflow, so such a component is empty.
    least = float(jnp.finfo(sums.counts.dtype).eps) ** 1.5 * sums.counts.sum(1, keepdims=True)
    empty = sums.counts <= least
    counts = jnp.where(empty, 0, sums.counts)
    influential = counts if sums.influential is None else jnp.where(empty, 0, sums.influential)
    expansion = family.expansion(counts, influential, design)
    first, second = component_sums(sums.products, pivots.means, len(expansion))
    if sums.unseen is not None:
        second += sums.unseen[:, 0]
    shifts = divide(first, influential[..., None])
    doubt = by_covariance(influential[..., None] * _cancellation(shifts, pivots.means), shared)
    second += jax.vmap(jnp.diag)(doubt) if structure.correlated else doubt
    removed = structure.from_rows(
        shifts.reshape(len(expansion), -1, first.shape[-1]),
        -influential.reshape(len(expansion), -1),
    )
    offsets = design.centres[:, None] + (pivots.means + shifts)
    inverse = divide(1, by_covariance(counts, shared) * expansion)
    offsets = jnp.where(empty[..., None], 0, offsets).reshape(counts.size, -1)
    stats = Stats(
        design.origin,
        jnp.pad(design.unit * counts.reshape(1, -1), ((0, 1), (0, 0))),
        repeated(design.mean_weight, counts.size),
        offsets,
        structure.from_products(second).plus(removed).scaled(inverse),
        no_rounding(offsets),
        design.kind,
        shared is True,
    )
    fourth = sums.fourth
    fourth = None if fourth is None else by_covariance(fourth, shared) * inverse / expansion
    return Expected(stats, fourth, expansion)


def expect(
    components: Components,
    family: Gaussian,
    design: Design,
    scale: Float[Array, " d"] | None = None,
    shares: Float[Array, "b m n"] | None = None,
) -> tuple[Expected, Float[Array, " k"]]:
    """The expected statistics, and the log-likelihood of each class's blocks up to a constant.

    Fourth moments are measured if `scale`, their unit, is given. With `shares`, each row is
    divided so among its own class's components, of which only the means are read, as pivots.
    """
    scales = inverse_sqrt(scale) if design.needs_fourth and scale is not None else None
    attached = components if shares is not None else family.attach(components, design)

    def sums_of(family: Gaussian, tier: Tier) -> tuple[Sums, Array]:
        blocks = tier.blocks if shares is None else tier.blocks._replace(open=None)
        sums, terms = sum_blocks(
            functools.partial(_block_sums, structure_of(design.kind).correlated, design.shared),
            attached,
            (family, design.sds, scales),
            (blocks, shares),
            components.means[0].size * family.cost,
            tier.needed,
        )
        return sums, class_totals(terms, blocks.classes, len(design.centres))

    parts = [sums_of(*part) for part in family.passes(design)]
    sums, terms = total(jax.tree.map(lambda *a: functools.reduce(jnp.add, a), *parts), design.axes)
    expected = _expected(sums, components, family, design)
    if design.needs_fourth and scales is None:
        expected = expected._replace(fourth=-jnp.ones_like(expected.expansion))
    return expected, terms
