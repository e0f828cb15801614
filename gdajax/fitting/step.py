"""The step that `fit` and EM share: constrain the estimate, regularise it and factorise it."""

from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from gdajax._base.faults import if_needed
from gdajax._base.pytree import pytree, static
from gdajax._kernels.arithmetic import repeated
from gdajax._kernels.devices import gathered
from gdajax.covariance import Covariance, Factor, Moments, Support
from gdajax.fitting.record import sample_behind
from gdajax.fitting.regularizers import Regularizer
from gdajax.fitting.repair import Shares, shrunk, without_constants
from gdajax.fitting.stats import Stats
from gdajax.kinds import KindLike, kind_of
from gdajax.kinds.base import Route
from gdajax.kinds.ties import Ties
from gdajax.models import Params


@pytree
class Evidence:
    """What an estimate of some kind is made from."""

    stats: Stats
    """The kind's own statistics or, with a `route`, diagonal ones."""
    kind: KindLike = static()
    fourth: Array | None = None
    """`Moments.fourth`, if the regularizer reads it."""
    route: Route | None = None
    """What builds the covariances from the rows, if the kind has chosen that."""
    consistency: Array | None = None
    """`(G,)`: what the covariances are multiplied by, if the rows were trimmed."""
    ties: Ties | None = None
    """In place of the kind's own."""

    def tied(
        self, moments: Moments, covariance: Covariance, support: Support
    ) -> tuple[Covariance, Ties | None]:
        """The covariances under any constraint that comes last, and that constraint afterwards."""
        ties = self.ties or kind_of(self.kind).ties()
        if ties is None:
            return covariance, None
        return ties(covariance, moments.divisor_shares(), support)

    def estimates(self, regularizer: Regularizer | None, unbiased: bool) -> tuple[Moments, Moments]:
        """The kind's textbook estimate, and what the regularizer makes of it."""
        moments = self.stats.moments(unbiased=unbiased).replace(fourth=self.fourth)
        if self.route is None:
            kind, moments = kind_of(self.kind), self._consistent(moments)
            covariance = kind.constrain(moments.filled())
            if not kind.compact and not isinstance(covariance, kind.structure):
                raise TypeError(f"{kind}.constrain must keep the structure of moments.covariance.")
            textbook = moments.replace(covariance=covariance)
        else:
            covariance = gathered(self.route)(self.stats.origin, moments)
            textbook = self._consistent(moments.replace(covariance=covariance)).filled()
        return textbook, textbook if regularizer is None else regularizer(textbook)

    def _consistent(self, moments: Moments) -> Moments:
        if self.consistency is None:
            return moments
        # The units in `scale` stay as they are, since the fourth moments were measured in them.
        fourth = None if moments.fourth is None else moments.fourth * self.consistency**2
        return moments.replace(
            covariance=moments.covariance.scaled(self.consistency), fourth=fourth
        )


class Step(NamedTuple):
    """An estimate at each of its stages."""

    textbook: Moments
    regularized: Moments
    fallback: Shares | None
    covariance: Covariance
    """The matrices that were factorised."""
    factor: Factor
    inflation: Array
    ties: Ties | None

    @classmethod
    def of(
        cls,
        evidence: Evidence,
        regularizer: Regularizer | None,
        unbiased: bool,
        support: Support | None = None,
        shrinks: Array | bool = False,
    ) -> Self:
        """Over the `support`, or else the columns that vary. If it `shrinks`, with the fallback."""
        textbook, moments = evidence.estimates(regularizer, unbiased)
        covariance, fallback = moments.covariance, None
        if shrinks is not False:
            covariance, fallback = if_needed(
                shrinks,
                lambda: shrunk(moments, jnp.asarray(shrinks)),
                lambda: (moments.covariance, Shares.none(moments)),
            )
        support = support or without_constants(moments, evidence.stats.origin)
        covariance, ties = evidence.tied(moments, covariance, support)
        return cls(textbook, moments, fallback, covariance, *covariance.factor(support), ties)

    def params(self, evidence: Evidence, regularizer: Regularizer | None, **fields: Any) -> Params:
        """The model and the record of its fit. `fields` add to, or replace, the step's own."""
        stats, moments = evidence.stats, self.regularized
        fallback = (self.fallback or Shares.none(moments)).reported(moments.shared)
        sample = sample_behind(self.textbook, moments, regularizer, self.fallback)
        record = {"shrinkage": moments.shrinkage, "fallback": fallback, "sample": sample}
        own: Any = {"offsets": moments.offsets, "factor": self.factor, "counts": stats.counts}
        fields = own | repeated(record, len(stats.offsets)) | fields
        return Params(stats.origin, kind=evidence.kind, shared=stats.shared, **fields)
