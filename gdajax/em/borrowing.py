"""What a class borrows where its own cells say too little.

The likelihood is flat, or unbounded, in the distribution of a column that a class seldom records.
That column, given the others, takes the distribution that it has over all classes, which favours
none of them.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from gdajax._base.programs import jit
from gdajax._kernels.arithmetic import divide, einsum, matmul, repeated, select
from gdajax._kernels.control import branch
from gdajax.covariance import Factor, FullCovariance, Support
from gdajax.em.expectation import Design
from gdajax.fitting.stats import Stats
from gdajax.models import Params

# A mean and a variance from fewer cells than this mislead more than they tell.
FEW_CELLS = 5


def scarce_columns(
    cells: Float[Array, "k d"], present: Bool[Array, " k"], correlated: bool, shared: bool
) -> Bool[Array, "k d"]:
    """The columns that each class has too few cells of, and far fewer than of its others."""

    def under(least: int, cells: Array) -> Array:
        return (cells < least - 0.5) & (4 * cells <= cells.mean(-1, keepdims=True))

    # A regression on all other columns needs about twice as many rows as it has terms.
    least = max(2 * (cells.shape[1] + 1), FEW_CELLS) if correlated else FEW_CELLS
    scarce = under(FEW_CELLS if shared else least, cells)
    scarce |= under(least, jnp.where(scarce, 0, cells).sum(0, keepdims=True))
    return scarce & present[:, None]


def has_unseen_pairs(design: Design) -> Bool[Array, ""]:
    """Whether a class has two well-recorded columns that it hardly ever records together."""
    blocks = design.blocks
    assert blocks.observed is not None
    seen = blocks.observed & (blocks.weights != 0)[:, None] & (design.sds > 0)[None, :, None]
    ones = seen.astype(design.sds.dtype)
    together = design.class_sums(einsum("bin,bjn->bij", ones, ones))
    ample = jnp.diagonal(together, axis1=1, axis2=2) >= 2 * FEW_CELLS
    return jnp.any((together < FEW_CELLS) & ample[:, None] & ample[..., None])


@jit
def with_pooled_spread(stats: Stats, scarce: Bool[Array, "k d"]) -> Stats:
    """Give the scarce columns, which were filled with a constant, their pooled covariance."""
    if stats.shared:
        return stats
    pooled = stats.covariance.pooled(divide(stats.counts, stats.counts.sum()))
    if pooled.correlated:
        lent = jnp.where(scarce[:, None] & scarce[..., None], pooled.dense(), 0)
    else:
        lent = jnp.where(scarce, pooled.variances(), 0)
    return replace(stats, covariance=stats.covariance.plus(pooled.from_products(lent)))


def borrowed(stats: Stats, scarce: Array | None, everything: Array, kept: Array) -> Stats:
    """The statistics, with the scarce columns or `everything` from one Gaussian of all rows."""
    moments, own = stats.moments(unbiased=False), stats.covariance
    centre = jnp.broadcast_to(moments.centre()[None], stats.offsets.shape)
    between = own.from_rows(moments.deviations()[None], jnp.ones_like(stats.counts)[None])
    whole = own.pooled(moments.divisor_shares()).plus(between)
    as_one = replace(stats, offsets=centre, covariance=repeated(whole, len(own.entries)))
    if scarce is None:
        return select(everything, as_one, stats)
    if own.correlated:
        # Far classes would leave the matrix singular in rounding.
        slack = 100 * jnp.finfo(centre.dtype).eps * jnp.ones_like(centre[:1, 0])
        steady = FullCovariance(whole.entries).add_diagonal(slack, between.variances()[0])
        support = steady.whole_support().without(~kept)
        slopes, spread = jax.vmap(_regression, (None, None, 0))(steady, support, scarce)
        centre += matmul(slopes, (stats.offsets - centre)[..., None])[..., 0]
        products = matmul(slopes, matmul(own.entries, slopes.mT)) + spread
    else:
        products = jnp.where(scarce, whole.variances(), own.variances())
    # A variance that is common to classes, or to columns, is determined by the others.
    covariance = own if stats.shared or not own.axes else own.from_products(products)
    lent = replace(stats, offsets=jnp.where(scarce, centre, stats.offsets), covariance=covariance)
    return select(everything, as_one, lent)


@jit
def without_unseen_links(params: Params, apart: Bool[Array, "d d"]) -> Params:
    """Make columns that no row has together independent, given the columns that are not so.

    The likelihood does not depend on their covariances, and this choice assumes least.
    """
    old, apart = params.factor, apart & params.kept_features[None] & params.kept_features[:, None]

    def unlinked() -> Factor:
        def one(matrix: Array) -> Array:
            spread = _regression(FullCovariance(matrix[None]), old.support, apart.any(0))[1]
            return matrix - jnp.where(apart, spread, 0)

        new, inflation = FullCovariance(jax.vmap(one)(old.covariance().dense())).factor(old.support)
        # A tangled pattern may have no such matrix.
        wider = jnp.isfinite(inflation).all() & (new.log_det().sum() > old.log_det().sum())
        return select(apart.any() & wider, new, old)

    return replace(params, factor=branch(apart, unlinked, lambda: old))


def _regression(whole: FullCovariance, support: Support, unknown: Array) -> tuple[Array, Array]:
    """The map from a row's other columns to its expected value, and the covariance about that."""
    factor, matrix = whole.factor(support.without(unknown))[0], whole.entries[0]
    slopes = factor.solve(matrix[None])[0]
    spread = matrix - matmul(slopes, matrix)
    identity = jnp.eye(len(matrix), dtype=matrix.dtype)
    return (
        jnp.where(unknown[:, None], slopes, identity),
        jnp.where(unknown[:, None] & unknown[None], 0.5 * (spread + spread.T), 0),
    )
