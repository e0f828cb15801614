"""The sufficient statistics of Gaussian data sets, drawn without their rows."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from gdajax._base.arrays import Data, as_array, on_host
from gdajax._base.checks import Range, check_memory
from gdajax._base.faults import Faults
from gdajax._base.frames import by_class
from gdajax._base.origin import split_digits
from gdajax._base.programs import SMALL_WITHOUT_ROWS, jit, jit_with
from gdajax._kernels.arithmetic import all_finite, divide, inverse_sqrt, matmul
from gdajax._kernels.variates import binomial, chi_squared, normals
from gdajax.covariance import FullFactor
from gdajax.fitting.stats import Stats, no_rounding
from gdajax.kinds import KindLike, kind_and_sharing, kind_of, structure_of
from gdajax.models import Calibrated, Params
from gdajax.simulate._latent import Latent, gaussian_truth

CLASS_SIZE = Range(
    "a whole number that is not negative", lambda v: (v >= 0) & (v < np.inf) & (v == v.round())
)


def sample_stats(
    key: Array,
    truth: Params | Calibrated,
    counts: Data,
    *,
    covariance: KindLike = "full",
    shared: bool = False,
) -> Stats:
    """What `summarize` would give for a Gaussian data set, at a cost that is free of its size.

    The mean of class k is N(μ_k, Σ_k/n_k), and its scatter is an independent Wishart(n_k − 1, Σ_k)
    matrix, drawn by Bartlett's decomposition. With one key, truth and counts, the statistics of
    every kind, shared or not, are those of the same data set.

    Args:
        key: a random key.
        truth: a Gaussian model of any kind. Its prior plays no part.
        counts: the class sizes `(K,)`, which may be traced. They may be 0, 1 or under d.
        covariance: the kind of the statistics, as in `summarize`.
        shared: whether to keep one pooled covariance in place of one for each class.

    Example:
        >>> import gdajax as gda
        >>> truth = gda.from_moments([[-1.0], [1.0]], [[[1.0]], [[4.0]]])
        >>> stats = sample_stats(jax.random.key(0), truth, [10**9, 10**9])
        >>> print(gda.estimate(stats).variances.round(2).tolist())
        [[1.0], [4.0]]
    """
    truth = gaussian_truth(truth, "sample_stats")
    kind, shared = kind_and_sharing(covariance, shared)
    (num_classes, width), dtype = truth.offsets.shape, truth.offsets.dtype
    kind_of(kind).check(num_classes, shared)
    sizes = as_array(by_class(counts, range(num_classes), "counts"), "counts")
    if sizes.shape != (num_classes,):
        raise ValueError(f"counts must have shape ({num_classes},), not {sizes.shape}.")
    if on_host(sizes):
        sizes = np.asarray(sizes, np.float64)
        CLASS_SIZE.check_each(sizes, "counts")
    if structure_of(kind).correlated or isinstance(truth.factor, FullFactor):
        what = f"Statistics for {num_classes:,} classes of {width:,} features"
        way_out = "Draw diagonal statistics, from a diagonal or low-rank truth."
        check_memory(what, num_classes * width**2, dtype, way_out)
    parts = split_digits(sizes, jax.dtypes.canonicalize_dtype(dtype))
    stats: Stats
    stats, faults = _sample_stats(key, truth, parts, kind, shared)
    faults.report()
    return stats


def _bartlett(noise: Array, squares: Array, freedom: Array) -> Float[Array, "k r r"]:
    """Triangles T such that TᵀT is Wishart(freedom, I). Rows past the freedom are exactly 0."""
    index = jnp.arange(noise.shape[-1], dtype=freedom.dtype)
    rows, columns = index[None, :, None], index[None, None, :]
    above = jnp.where((rows < columns) & (rows < freedom[:, None, None]), noise, 0)
    return jnp.where(rows == columns, jnp.sqrt(squares)[:, :, None], above)


def _draw(key: Array, truth: Params, counts: Array, correlated: bool) -> tuple[Array, Array]:
    """For each class, the error of its mean, and its covariance or else the diagonal of that.

    The sample of the r latent variables spans r directions among the rows. Along those, the
    columns' own noise is r normal rows. Across them, it is a Wishart with r fewer degrees of
    freedom, whose variances are independent of its correlations and are drawn without them.
    """
    (num_classes, width), dtype = truth.offsets.shape, counts.dtype
    freedom, scale = jnp.maximum(counts - 1, 0), inverse_sqrt(counts)[:, None]
    loadings, sds = Latent.of(truth.factor)
    rank, own = 0 if loadings is None else loadings.shape[1], 0 if sds is None else width
    normal_key, square_key, *correlation_keys = jax.random.split(key, 4)
    steps = np.minimum(np.arange(rank + own), rank).astype(dtype)
    squares = chi_squared(square_key, freedom[:, None] - steps[None])
    # The last row makes the mean.
    noise = normals(normal_key, (num_classes, rank + 1, rank + own), dtype)
    rows = jnp.zeros((num_classes, 1, width), dtype)
    if loadings is not None:
        triangle = _bartlett(noise[:, :rank, :rank], squares[:, :rank], freedom)
        rows = matmul(jnp.concatenate([triangle, noise[:, rank:, :rank]], 1), loadings)
    if sds is not None:
        live = np.r_[np.arange(rank), -1].astype(dtype)[None] < freedom[:, None]
        rows += jnp.where(live[..., None], noise[..., rank:] * sds[:, None], 0)
    # Dividing before the products keeps them in range, however many rows there are.
    rows, mean = rows[:, :rank] * scale[:, None], rows[:, rank] * scale
    if sds is None:
        return mean, matmul(rows.mT, rows) if correlated else (rows**2).sum(1)
    if not correlated:
        return mean, (rows**2).sum(1) + (sds * (scale * jnp.sqrt(squares[:, rank:]))) ** 2
    rest = freedom - rank
    pivots = chi_squared(correlation_keys[0], rest[:, None] - jnp.arange(width, dtype=dtype)[None])
    noise = normals(correlation_keys[1], (num_classes, width, width), dtype)
    triangle = _bartlett(noise, pivots, rest)
    scales = sds * scale * jnp.sqrt(divide(squares[:, rank:], (triangle**2).sum(1)))
    rows = jnp.concatenate([rows, triangle * scales[:, None]], 1)
    return mean, matmul(rows.mT, rows)


@jit_with(3, 4, small=SMALL_WITHOUT_ROWS)
def _sample_stats(
    key: Array, truth: Params, parts: tuple[Array, Array], kind: KindLike, shared: bool
) -> tuple[Stats, Faults]:
    count_parts = lax.stop_gradient(jnp.stack(parts))
    counts, finest = count_parts[0], "full" if structure_of(kind).correlated else "diagonal"
    errors, products = _draw(key, truth, counts, finest == "full")
    filled = counts > 0
    offsets = jnp.where(filled[:, None], truth.offsets + errors, 0)
    covariance = structure_of(finest).from_products(products)
    faults = Faults.of(
        {
            f"Every value of counts must be {CLASS_SIZE.words}.": ~CLASS_SIZE.holds(counts),
            "The truth has no density for class {at}, so its count must be 0.": (
                filled & ~truth.present
            ),
            "The truth is not finite, or its statistics overflow.": ~all_finite(
                truth.offsets, offsets, covariance.variances()
            ),
        }
    )
    count_parts, offsets = faults.spoil((count_parts, offsets))
    fields = count_parts, filled.astype(counts.dtype), offsets, covariance, no_rounding(offsets)
    return as_kind(Stats(truth.origin, *fields, finest, False), kind, shared), faults


def as_kind(stats: Stats, covariance: KindLike, shared: bool) -> Stats:
    """The statistics that the same rows have in a kind that keeps no more than these do.

    They are those of one data set, from which no rows were removed.
    """
    kind, shared = kind_and_sharing(covariance, shared)
    kind_of(kind).check(len(stats.offsets), shared)
    structure, matrices = structure_of(kind), stats.covariance
    if structure.axes > matrices.axes or (stats.shared and not shared):
        raise ValueError(f"{stats} do not determine those of covariance={kind!r}, shared={shared}.")
    if structure.axes < matrices.axes:
        matrices = structure.from_products(matrices.variances())
    if shared and not stats.shared:
        matrices = matrices.pooled(divide(stats.counts, stats.counts.sum()))
    return replace(stats, covariance=matrices, kind=kind, shared=shared)


@jit
def sample_counts(key: Array, class_prior: Float[Array, " k"], n: Any) -> Int[Array, " k"]:
    """Multinomial class sizes that sum to `n`, which may be traced; −1 if the prior or n is bad.

    `n` must fit JAX's default integer type. The cost grows as log log n.
    """

    def take(left: Array, one: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        count = binomial(one[0], left, *one[1:])
        return left - count, count

    n, later = jnp.asarray(n).astype(int), lax.cumsum(class_prior, reverse=True)
    classes = jax.random.split(key, len(later) - 1), class_prior[:-1], later[1:]
    last, counts = lax.scan(take, n, classes)
    valid = (class_prior >= 0).all() & (later[0] > 0) & jnp.isfinite(later[0]) & (n >= 0)
    return jnp.where(valid, jnp.append(counts, last), -1)
