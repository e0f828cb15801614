"""Classical tests: of equal covariances, and of equal means.

Both assume Gaussian classes. Columns that are constant, or combinations of others, are left out, as
are classes with no rows. Integer weights repeat rows.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from gdajax._base.arrays import Data
from gdajax._base.faults import shows_nan
from gdajax._base.programs import is_traced, jit_with
from gdajax._base.rows import Rows
from gdajax._kernels.arithmetic import divide, matmul, nan_if
from gdajax._kernels.gamma import log_gamma_height
from gdajax._kernels.tails import ScaledF
from gdajax.covariance import FullFactor, Moments
from gdajax.fitting.estimation import estimate_purely
from gdajax.fitting.precision import with_enough_digits
from gdajax.fitting.repair import CAUSES
from gdajax.fitting.sharpening import Source, with_roots_on_need
from gdajax.fitting.stats import Stats, checked_summary
from gdajax.fitting.step import Evidence
from gdajax.models import Params
from gdajax.models.sample import Sample


class BoxM(NamedTuple):
    """Box's test of equal covariances."""

    statistic: Float[Array, ""]
    """M = ν·log|S| − Σ_k ν_k·log|S_k|."""
    chi_squared: Float[Array, ""]
    """M times Box's correction for small samples."""
    df: Float[Array, ""]
    p_value: Float[Array, ""]
    """From the exact moments of M. It nears the χ² tail of `chi_squared` as the classes grow."""


class WilksLambda(NamedTuple):
    """Wilks' test of equal means."""

    statistic: Float[Array, ""]
    """Λ = |W| / |W + B|, for the scatters W within and B between the classes."""
    f: Float[Array, ""]
    """Rao's F statistic. Its distribution is exact if K ≤ 3 or d ≤ 2."""
    df1: Float[Array, ""]
    df2: Float[Array, ""]
    p_value: Float[Array, ""]


def box_m(x: Data, y: Data, *, num_classes: int | None = None, weights: Data | None = None) -> BoxM:
    """Box's M test that all classes have one covariance.

    Heavy tails also give small p-values, so choose between LDA and QDA by `best`, not by this.

    Raises:
        ValueError: if a class's covariance is singular. Under a transformation, the result is NaN.

    Example:
        >>> test = box_m([[0.0], [1.0], [2.0], [0.0], [5.0], [10.0]], [0, 0, 0, 1, 1, 1])
        >>> print(f"{test.statistic:.3f} {test.p_value:.3f}")
        3.822 0.075
    """
    test, params = _tested(_box_m, Rows.of(x, y, weights, num_classes, sparse=True), False)
    _check_defined("Box's M", test.statistic, params)
    return BoxM(*test)


def wilks_lambda(
    x: Data, y: Data, *, num_classes: int | None = None, weights: Data | None = None
) -> WilksLambda:
    """Wilks' test that all classes have one mean, given that they have one covariance.

    Raises:
        ValueError: if the pooled covariance is singular. Under a transformation, the result is NaN.

    Example:
        >>> test = wilks_lambda([[0.0], [1.0], [2.0], [3.0], [4.0], [5.0]], [0, 0, 0, 1, 1, 1])
        >>> print(f"{test.statistic:.3f} {test.f:.1f} {test.p_value:.3f}")
        0.229 13.5 0.021
    """
    test, params = _tested(_wilks_lambda, Rows.of(x, y, weights, num_classes, sparse=True), True)
    _check_defined("Wilks' lambda", test.statistic, params)
    return WilksLambda(*test)


def _tested[T](test: Callable[[Params, Moments], T], rows: Rows, shared: bool) -> tuple[T, Params]:
    def of_rows(rows: Rows) -> tuple[T, Params]:
        stats = checked_summary(rows, "full", shared)
        run = functools.partial(_run, test, stats)
        result: tuple[T, Params] = with_roots_on_need(run, stats, rows, traced=is_traced(stats))
        return result

    return with_enough_digits(of_rows, rows)


@jit_with(0)
def _run(test: Any, stats: Stats, source: Source | None) -> tuple[tuple[Any, Params], Array]:
    outcome, ill = estimate_purely(Evidence(stats, "full"), None, None, source, unbiased=True)
    return (test(outcome.params, stats.moments(unbiased=True)), outcome.params), ill


def _check_defined(name: str, statistic: Array, params: Params) -> None:
    if not shows_nan(statistic):
        return
    causes = np.asarray(params.cause).astype(int)
    if not causes.any():
        raise ValueError(f"{name} needs rows of two or more classes, and a column that varies.")
    k = int(causes.argmax())
    subject = "the pooled covariance" if params.shared else f"the covariance of class {k}"
    raise ValueError(f"{name} is undefined, since {subject} is singular: {CAUSES[causes[k]]}.")


def _sizes(params: Params) -> tuple[Array, Array, Array]:
    """The number of classes less one, the number of features, and whether a test is undefined."""
    others, width = params.present.sum(dtype=params.counts.dtype) - 1, params.factor.support.size
    return others, width, ~((params.fallback == 0).all() & (others > 0) & (width > 0))


def _box_null(freedom: Array, kept: Array) -> ScaledF:
    """The scaled F that has the exact first three cumulants of M.

    M is a sum of terms ν·log|S|, and each determinant is a product of independent χ² variables
    with ν, ν − 1, ... degrees of freedom. The parts that grow with ν cancel between the classes
    and their pool, and are left out.
    """
    freedom = jnp.minimum(lax.stop_gradient(freedom), 1 / jnp.finfo(freedom.dtype).eps)
    df = jnp.append(freedom, freedom.sum())[:, None]
    signs = jnp.append(jnp.ones_like(freedom), -1)[:, None] * (df > 0) * kept[None]
    df = jnp.where(df > 0, df, 1)
    # Fractional weights can leave fewer effective rows than columns.
    lost = jnp.clip((jnp.cumsum(kept) - 1)[None].astype(df.dtype), 0, jnp.maximum(df - 0.5, 0))
    # The derivatives of this function are the polygamma functions less their leading terms.
    height, slopes = log_gamma_height, []
    for _ in range(3):
        height = jax.grad(lambda a, of=height: of(a).sum())
        slopes.append(height((df - lost) / 2))
    growth = lost / (df - lost)
    terms = (
        df * (slopes[0] + jnp.log1p(growth)),
        df * (2 * growth - df * slopes[1]),
        df * (4 * growth * (2 + growth) + df**2 * slopes[2]),
    )
    return ScaledF.with_cumulants(*((signs * term).sum() for term in terms))


def _box_m(params: Params, moments: Moments) -> BoxM:
    others, width, undefined = _sizes(params)
    freedom = divide(moments.divisors, moments.row_weight)
    assert isinstance(params.factor, FullFactor)
    pooled = params.factor.covariance().pooled(freedom / freedom.sum())
    factor = pooled.factor(params.factor.support)[0]
    roots = factor.whiten(params.factor.cholesky().mT)
    excess = jnp.linalg.eigvalsh(matmul(roots.mT, roots) - jnp.diag(factor.support.mask)[None])
    # The excesses sum to 0. With them added, rounding errors are of second order, and do not grow
    # with the number of rows as those of the log-determinants would.
    excess = jnp.where(params.present[:, None], excess, 0)
    log_ratios = factor.log_det() - params.factor.log_det()
    small = jnp.abs(excess).max(-1) < 0.5
    series = (excess - jnp.log1p(jnp.where(small[:, None], excess, 0))).sum(-1)
    statistic = matmul(freedom, jnp.where(small, series, excess.sum(-1) + log_ratios))
    weight = (2 * width**2 + 3 * width - 1) / (6 * (width + 1) * others)
    corrected = statistic * (1 - weight * (divide(1, freedom).sum() - 1 / freedom.sum()))
    df = others * width * (width + 1) / 2
    p_value = _box_null(freedom, params.kept_features).tail(statistic)
    return nan_if(undefined, BoxM(statistic, corrected, df, p_value))


def _wilks_lambda(params: Params, moments: Moments) -> WilksLambda:
    q, p, undefined = _sizes(params)
    # A mean is as precise as its effective rows make it, whatever their weights sum to.
    rows, freedom = moments.rows, Sample.unpack(params.sample).freedom[0]
    whitened = params.factor.whiten(moments.replace(counts=rows).deviations()[None])[0]
    roots = jnp.linalg.svd(whitened, compute_uv=False) ** 2
    log_inverse = jnp.log1p(roots * (rows.sum() / freedom)).sum()
    effective = freedom - (p - q + 1) / 2
    df1, spread = p * q, p**2 + q**2 - 5
    power = jnp.sqrt(jnp.where(spread > 0, divide(df1**2 - 4, spread), 1))
    df2 = effective * power - df1 / 2 + 1
    f = jnp.expm1(log_inverse / power) * df2 / df1
    p_value = ScaledF(jnp.ones_like(f), df1, df2).tail(f)
    test = WilksLambda(jnp.exp(-log_inverse), f, df1, df2, p_value)
    return nan_if(undefined, test)
