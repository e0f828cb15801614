"""Whitened coordinates for the EM fits of ill-conditioned data.

EM's sums are of products, which resolve half the digits of the rows. But with full covariances its
steps are the same in any basis, so it takes them where the pooled covariance is the identity.
"""

from dataclasses import replace
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from gdajax._base.programs import is_traced
from gdajax._base.pytree import pytree
from gdajax._base.rows import Chunk
from gdajax._kernels.arithmetic import matmul, select
from gdajax._kernels.control import branch
from gdajax.covariance import FullFactor, Support, by_group
from gdajax.covariance.full import FullCovariance
from gdajax.fitting.stats import Stats
from gdajax.models import Params

# The variance inflation from which products in float32 lose too much. It is the same in float64,
# so that both types start EM alike.
MOST_INFLATION = 1e4


def may_need_basis(reference: Params, stats: Stats) -> bool:
    """A cheap test of the plain fit, which spares most eager fits the compilation of a `Basis`."""
    if not isinstance(reference.factor, FullFactor):
        return False
    if is_traced(reference):
        return True
    variances = np.asarray(stats.covariance.entries, float).diagonal(0, 1, 2)
    precisions = (np.asarray(reference.factor.whitening, float) ** 2).sum(1)
    return bool((precisions * variances.max(0)).max() > MOST_INFLATION)


@pytree
class Basis:
    """The coordinates forward·(x − centre). Unless it is `needed`, they are those of x."""

    needed: Array
    centre: Float[Array, " d"]
    forward: Float[Array, "d d"]
    backward: Float[Array, "d d"]
    support: Support
    """That of x. In the new coordinates, a dropped column is 0."""
    log_det: Array
    """log|forward| over the kept columns."""

    @classmethod
    def of(cls, reference: Params) -> Self:
        """The basis of a plain fit. Any basis gives the same result, so it has no gradient."""
        reference = lax.stop_gradient(reference)
        shares, support = reference.counts / reference.counts.sum(), reference.factor.support
        covariance = reference.factor.covariance()
        pooled: Any
        pooled, inflation = covariance.pooled(by_group(shares, reference.shared)).factor(support)
        needed, centre = inflation[0] > MOST_INFLATION, matmul(shares, reference.offsets)
        forward, backward = jnp.tril(pooled.whitening[0]), pooled.cholesky()[0]
        identity, log_det = jnp.eye(len(centre), dtype=centre.dtype), -pooled.log_det()[0] / 2
        forward, backward = select(needed, (forward, backward), (identity, identity))
        centre, log_det = jnp.where(needed, centre, 0), jnp.where(needed, log_det, 0)
        return cls(needed, centre, forward, backward, support, log_det)

    def _points(self, offsets: Array) -> Array:
        return matmul(offsets - self.centre[None], self.forward.T)

    def rows(self, chunk: Chunk, reference: Params) -> Chunk:
        """The rows in this basis. They keep the origin of the plain fit."""
        x = chunk.features(reference.origin)
        x = branch(self.needed, lambda: self._points(x), lambda: x)
        return replace(chunk, x=x, origin=reference.origin)

    def entered(self, params: Params) -> Params:
        """A model with the origin of the plain fit, in this basis."""
        flat = replace(self.support, combinations=jnp.zeros_like(self.forward))
        # A product of lower triangles is one too.
        whitening = params.factor.whiten(self.backward.T[None]).mT
        factor = FullFactor(whitening, select(self.needed, flat, self.support))
        return replace(params, offsets=self._points(params.offsets), factor=factor)

    def statistics(self, stats: Stats, reference: Params) -> Stats:
        """The statistics behind a plain fit that has `entered` this basis."""
        entries = reference.factor.covariance().dense()
        entries = jnp.where(self.needed, entries, stats.covariance.entries)
        offsets = jnp.where(stats.counts[:, None] == 0, 0, self._points(stats.offsets))
        return replace(stats, offsets=offsets, covariance=FullCovariance(entries))

    def left(self, params: Params) -> Params:
        """A model in this basis, as one of x."""
        own: Any = params.factor
        factor = FullFactor(matmul(jnp.tril(own.whitening), self.forward[None]), self.support)
        offsets = self.centre[None] + matmul(params.offsets, self.backward.T)
        return replace(params, offsets=offsets, factor=factor)
