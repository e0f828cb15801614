"""The M step: the `Step` of `fit`, with the dropped columns and the fallback fixed beforehand."""

from dataclasses import replace
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from gdajax._base.pytree import pytree
from gdajax._kernels.arithmetic import divide, matmul, repeated, sqrt
from gdajax._kernels.control import branch
from gdajax._kernels.floors import floored_whitening
from gdajax.covariance import (
    Covariance,
    DiagonalFactor,
    Factor,
    FullFactor,
    StoredCovariance,
    Support,
)
from gdajax.covariance.base import map_matrices
from gdajax.fitting.regularizers import Regularizer, standardizes
from gdajax.fitting.stats import Stats, no_rounding
from gdajax.fitting.step import Evidence, Step
from gdajax.kinds.ties import Ties
from gdajax.models import Params, Sharing

# A class whose variances are under 1/this of the pooled ones has a lower floor, in proportion.
TIGHT_CLASS = 100
FLOOR = 1e-5
# A spread within this many roundings of a component's mean may be no spread at all.
ROUNDINGS = 6
# With this many rows more than a covariance needs, chance does not bring it under the floor.
SPARE_ROWS = 6


class Expected(NamedTuple):
    """What an E step hands to the M step. G is the number of distinct covariances."""

    stats: Stats
    """Of the K·M components, with G covariances."""
    fourth: Float[Array, " g"] | None
    """`Moments.fourth`, if the regularizer reads it; negative until it has been measured."""
    expansion: Float[Array, " g"]
    """The factor by which parameter expansion has divided each covariance; 1 without it."""


class Floored(NamedTuple):
    """How each covariance stood to the floor after an M step."""

    under: Bool[Array, " g"]
    """Its estimate was under the floor."""
    collapsed: Bool[Array, " g"]
    """Its estimate was not accepted."""
    exempt: Bool[Array, " g"]
    """It has been let under the floor."""
    blur: Float[Array, " g"]
    """If it is sound, the rounding of its rows in its own standard deviations."""
    factor: Factor | None
    """The factors that were used, if any can be exempt."""


def rows_needed(correlated: bool, support: Support) -> Array | int:
    """The fewest rows that give a covariance which is not singular."""
    return support.size + 1 if correlated else 2


def _choose(flags: Bool[Array, " g"], if_true: Factor, if_false: Factor) -> Factor:
    return map_matrices(lambda a, b: jax.vmap(jnp.where)(flags, a, b), if_true, if_false)


@pytree
class Safeguard:
    """The constraint Σ ⪰ amount·P, with P the pooled covariance of one Gaussian for each class.

    Raising the eigenvalues of P⁻¹Σ to the amount maximises the likelihood under the constraint
    (Ingrassia 2004), so EM still climbs. It is idle above the floor, and free of units.

    Far modes make P itself large, so a mixture's default floor yields. An estimate that stays under
    it, though it rests on ample rows and is more than rounding, is accepted. If it collapses later,
    it keeps its last value, since going back to the floor would lower the likelihood.
    """

    pooled: Factor
    amounts: Float[Array, " #k"]
    shrinks: Bool[Array, ""]
    """Whether whole classes are singular, so that `fit`'s fallback applies at every step."""
    centres: Float[Array, "k d"] | None
    """The class means, if the floor yields."""
    grain: Float[Array, "#k m d"] | None
    """Rows whose products are the covariance that the rounding of each class's values gives. A
    component on one tied value is narrower, and no default floor lets it be."""

    @classmethod
    def of(cls, reference: Params, floor: Array, yields: bool, grain: Array | None) -> Self:
        shares = reference.counts / reference.counts.sum()
        covariance, support = reference.factor.covariance(), reference.factor.support
        pooled = covariance if reference.shared else covariance.pooled(shares)
        centres = lax.stop_gradient(reference.offsets) if yields else None
        shrinks = reference.fallback.max() > 0
        unit = cls(pooled.factor(support)[0], floor[None], shrinks, centres, grain)
        tightness = divide(support.size, unit._traces(reference.factor))
        return replace(unit, amounts=floor * jnp.minimum(1, TIGHT_CLASS * tightness))

    @property
    def sds(self) -> Float[Array, " d"]:
        """The pooled standard deviations of the kept columns, and 0 for the others."""
        return jnp.where(self.pooled.support.kept, sqrt(self.pooled.covariance().variances()[0]), 0)

    def _traces(self, factor: Factor) -> Float[Array, " g"]:
        """tr(Σ⁻¹P), which is at least 1 over the least eigenvalue of P⁻¹Σ."""
        pooled = self.pooled
        root = pooled.cholesky().mT if isinstance(pooled, FullFactor) else self.sds[None, None]
        return (factor.whiten(root) ** 2).sum((1, 2))

    def start(self, expected: Expected) -> Floored:
        """The state before the first M step."""
        never, factor = jnp.zeros_like(expected.expansion, bool), None
        if self.centres is not None:
            covariance, support = expected.stats.covariance, self.pooled.support
            shapes = jax.eval_shape(lambda: covariance.factor(support)[0])
            factor = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)
        return Floored(never, never, never, jnp.zeros_like(expected.expansion), factor)

    def factor(self, step: Step, expected: Expected, before: Floored) -> tuple[Factor, Floored]:
        """The factors to use in place of the step's own."""
        plain, inflation = step.factor, step.inflation
        raised, under = self._raised(step.covariance, expected.expansion, plain, inflation)
        if before.factor is None:
            return raised, before._replace(under=under, collapsed=under)
        # On the way to a collapse, an estimate passes through values that look sound. A step at the
        # floor sheds the rows that it was leaving, and so tells the two cases apart.
        sound, blur = self._is_sound(step, expected.stats.offsets)
        accepted = under & before.under & sound
        exempt = accepted | (under & before.exempt)
        factor = _choose(accepted, plain, _choose(exempt, before.factor, raised))
        factor, tied = self._widened(factor, len(under))
        collapsed = (under & ~accepted) | tied
        return factor, Floored(under, collapsed, exempt, jnp.where(sound, blur, 0), factor)

    def _widened(self, factor: Factor, groups: int) -> tuple[Factor, Bool[Array, " g"]]:
        """The most likely factors that are nowhere narrower than the grain, and which it binds."""
        never = jnp.zeros(groups, bool)
        if self.grain is None:
            return factor, never
        grain = factor.whiten(repeated(self.grain, groups))
        if isinstance(factor, DiagonalFactor):
            ratios = (grain**2).sum(1).reshape(*factor.inverse_sds.shape, -1).mean(-1)
            inverse_sds = factor.inverse_sds * lax.rsqrt(jnp.maximum(ratios, 1))
            return replace(factor, inverse_sds=inverse_sds), (ratios > 1).any(1)
        assert isinstance(factor, FullFactor)
        plain = factor.whitening

        def widen() -> tuple[Array, Array]:
            ones = jnp.ones(groups, plain.dtype)
            inner, values = jax.vmap(floored_whitening)(matmul(grain.mT, grain), ones)
            tied = values[:, -1] > 1
            return jnp.where(tied[:, None, None], matmul(inner, jnp.tril(plain)), plain), tied

        whitening, tied = branch((grain**2).sum((1, 2)) > 1, widen, lambda: (plain, never))
        return replace(factor, whitening=whitening), tied

    def _is_sound(self, step: Step, offsets: Array) -> tuple[Array, Array]:
        """Whether each covariance rests on ample rows and is more than rounding, and its blur."""
        assert self.centres is not None and step.fallback is not None
        shrinkage = step.regularized.shrinkage + step.fallback.reported(step.textbook.shared)
        factor, offsets, textbook = lax.stop_gradient((step.factor, offsets, step.textbook))
        inflation = step.inflation
        sizes = jnp.maximum(abs(offsets) / 2, abs(offsets - repeated(self.centres, len(offsets))))
        sizes = sizes.reshape(len(inflation), -1, sizes.shape[1]).max(1)
        rounding = ROUNDINGS * jnp.finfo(sizes.dtype).eps * sizes[:, None]
        if isinstance(factor, FullFactor):
            errors = factor.whitening * rounding
        else:
            errors = factor.whiten(rounding)
        blur = jnp.sqrt((errors**2).sum(1).max(1)) / ROUNDINGS
        resolved = (ROUNDINGS * blur < 1) & (inflation * FLOOR < 1)
        # A regularizer can lend a spread to a column that has none in any component.
        spread = sqrt(textbook.pooled().variances()) > rounding[:, 0]
        resolved &= (spread | ~factor.support.kept[None]).all(1)
        needed = rows_needed(textbook.covariance.correlated, factor.support) + SPARE_ROWS
        ample = (textbook.by_group(textbook.rows) >= needed) | (shrinkage > 0)
        return resolved & ample, blur

    def _raised(
        self, covariance: Covariance, expansion: Array, plain: Factor, inflation: Array
    ) -> tuple[Factor, Bool[Array, " g"]]:
        """The factors under the constraint, and which of them it binds.

        Parameter expansion is undone for those, since it does not climb under the constraint.
        """
        pooled, support = self.pooled, self.pooled.support
        amounts = repeated(self.amounts, len(expansion))
        if not isinstance(pooled, FullFactor):
            assert isinstance(covariance, StoredCovariance)
            variances, least = covariance.variances(), amounts[:, None] * self.sds[None] ** 2
            low = ((variances < least) & support.kept[None]).any(-1)
            raised = jnp.maximum(variances * jnp.where(low, expansion, 1)[:, None], least)
            return covariance.from_products(raised).factor(support)[0], low

        assert isinstance(plain, FullFactor)

        def raise_eigenvalues() -> tuple[Array, Array]:
            whitening = jnp.tril(pooled.whitening)
            relative = matmul(whitening, matmul(covariance.dense(), whitening.mT))
            stand_ins = jnp.diag(1 - support.mask)[None]
            inner, values = jax.vmap(floored_whitening)(
                relative * expansion[:, None, None] + stand_ins, amounts
            )
            low = suspect & ((values[:, 0] < amounts * expansion) | jnp.isinf(inflation))
            raised = matmul(inner, whitening) * support.mask[None, :, None]
            return jnp.where(low[:, None, None], raised, plain.whitening), low

        suspect = covariance.is_singular(inflation) | (amounts * self._traces(plain) > 1)
        whitening, low = branch(suspect, raise_eigenvalues, lambda: (plain.whitening, suspect))
        return replace(plain, whitening=whitening), low


def _by_class(stats: Stats, num_classes: int) -> Stats:
    """The statistics of whole classes, for components that share a covariance within each."""
    counts = stats.counts.reshape(num_classes, -1)
    offsets = stats.offsets.reshape(*counts.shape, -1)
    shares = divide(counts, counts.sum(1, keepdims=True))[..., None]
    anchors = jnp.take_along_axis(offsets, shares.argmax(1, keepdims=True), 1)
    return replace(
        stats,
        count_parts=stats.count_parts.reshape(2, num_classes, -1).sum(-1),
        mean_weight=stats.mean_weight.reshape(num_classes, -1).max(-1),
        offsets=anchors[:, 0] + (shares * (offsets - anchors)).sum(1),
        rounding=no_rounding(anchors[:, 0]),
    )


def maximize(
    expected: Expected,
    safeguard: Safeguard,
    regularizer: Regularizer | None,
    shared: Sharing,
    before: Floored,
    ties: Ties | None,
) -> tuple[Params, Floored, Ties | None, Float[Array, " d"]]:
    """The components, their `Floored`, the next ties and the unit of `Moments.fourth`.

    The prior of the components is their share of all rows.
    """
    stats, count = expected.stats, len(expected.stats.offsets)
    grouped = evidence = Evidence(stats, stats.kind, expected.fourth, ties=ties)
    if shared == "class":
        grouped = replace(evidence, stats=_by_class(stats, len(expected.expansion)))
    step = Step.of(grouped, regularizer, False, safeguard.pooled.support, safeguard.shrinks)
    factor, floored = safeguard.factor(step, expected, before)
    offsets, prior = step.regularized.offsets, stats.counts / stats.counts.sum()
    if shared == "class":
        # A covariance is regularized by the rows of its whole class, and a mean by its own.
        covariance, fourth = repeated((stats.covariance, expected.fourth), count)
        each = Evidence(replace(stats, covariance=covariance), stats.kind, fourth)
        factor = map_matrices(lambda array: repeated(array, count), factor)
        offsets = each.estimates(regularizer, False)[1].offsets
    fields = {"offsets": offsets, "factor": factor, "cause": jnp.zeros_like(prior)}
    params = step.params(evidence, regularizer, class_prior=prior, **fields)
    return params, floored, step.ties, step.regularized.unit(standardizes(regularizer))
