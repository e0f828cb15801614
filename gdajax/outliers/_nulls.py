"""The distribution of a new row's squared distance from its own class, as that class was estimated.

The row and the class mean are independent, so their difference has the covariance (1 + 1/n)·Σ. What
remains is the error of the estimate Σ̂, and each structure has its own. The functions here give the
distribution of zᵀΣ̂⁻¹z for z ~ N(0, Σ), with the known bias of Σ̂ taken out.
"""

from typing import NamedTuple, cast

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import polygamma

from gdajax._kernels.arithmetic import divide, inverse_sqrt, matmul, select, sqrt
from gdajax._kernels.control import branch
from gdajax._kernels.tails import ENDLESS, ScaledF
from gdajax.covariance.moments import standardised_trace
from gdajax.covariance.woodbury import WoodburyFactor
from gdajax.kinds import kind_of
from gdajax.models import Params
from gdajax.models.sample import Sample

# With fewer degrees of freedom, a sum of squared t variables is too skewed for any F to fit it.
FEW = 10.0


class Estimate(NamedTuple):
    """What is known of each class's covariance, `(K,)`, or of the shared one, `(1,)`."""

    width: Array
    """The number of columns in the distance."""
    own: Array
    """The degrees of freedom from its own rows."""
    total: Array
    """Those from all rows."""
    pooling: Array
    target: Array
    tied: Array | float
    """The share of a covariance's parameters that its kind makes common to all classes."""

    @classmethod
    def of(cls, params: Params) -> "Estimate":
        sample = Sample.unpack(params.sample[:1] if params.shared else params.sample)
        width = lax.stop_gradient(jnp.maximum(params.factor.support.size, 1))
        total = jnp.maximum(sample.freedom.sum(), 1)
        # A class with one row has nothing but what it borrows.
        pooling = jnp.where(sample.freedom > 0, sample.pooling, 1)
        kind, tied = kind_of(params.kind), cast("Array | float", 0.0)
        if kind.ties() is not None:
            one, two = (kind.num_parameters(width, jnp.full_like(width, n)) for n in (1, 2))
            tied = 2 - two / one
        return cls(width, sample.freedom, total, pooling, sample.target, tied)

    @property
    def freedom(self) -> Array:
        """Satterthwaite's degrees of freedom for the blend of own and other rows."""
        others = self.total - self.own
        sums = self.own + self.pooling * others
        freedom = sums * (sums / (self.own + self.pooling**2 * others))
        # Each parameter adds to a new row's distance in inverse proportion to its rows.
        return freedom / (1 - self.tied * (1 - freedom / self.total))

    @property
    def variance_freedom(self) -> Array:
        """The same for one variance, whose target is the pooled variance."""
        kept = (1 - self.target) ** 2
        return 1 / (kept / self.freedom + (1 - kept) / self.total)


def distance_null(params: Params) -> ScaledF:
    """The distribution of D_k² for a new row of class k. It is χ² for known parameters."""
    params = lax.stop_gradient(params)
    estimate = Estimate.of(params)
    width, statistics = estimate.width, kind_of(params.kind).statistics
    if statistics == "spherical":
        null = ScaledF(width, width, estimate.freedom * params.num_features)
    elif statistics == "diagonal":
        evenness = jnp.maximum(Sample.unpack(params.sample).evenness, 1 / width)
        null = _sum_of_squared_t(width * evenness, jnp.maximum(estimate.variance_freedom, FEW))
        null = null._replace(scale=null.scale / evenness)
    else:
        null = _correlated(params, estimate)
    null = null._replace(scale=null.scale * _inflation(params))
    return select(_is_estimated(params), null, ScaledF(width, width, ENDLESS + 0 * width))


def student_null(params: Params, df: Array) -> ScaledF:
    """The same for t classes with these scale matrices. It is d·F(d, df) for known parameters.

    The distance is a Gaussian's over an independent χ²_df/df. To the first order, that and the χ²
    in the denominator of the Gaussian's F make one, whose reciprocal degrees of freedom add.
    """
    null = distance_null(params)
    return null._replace(df2=1 / (1 / null.df2 + 1 / df.astype(null.df2.dtype)))


def _is_estimated(params: Params) -> Array:
    """For each class, whether the sample behind it is on record."""
    return Sample.unpack(params.sample).rows > 0


def _inflation(params: Params) -> Array:
    """The factor by which the error of its mean and the bias of its covariance stretch D_k²."""
    sample = Sample.unpack(params.sample)
    return jnp.where(sample.rows > 0, divide(1 + divide(1, sample.rows), sample.bias), 1)


def _sum_of_squared_t(count: Array, df: Array) -> ScaledF:
    first, second, third = (1 / (1 - 2 * order / df) for order in (1, 2, 3))
    square, cube = 3 * first * second, 15 * first * second * third
    cumulants = first, square - first**2, cube - 3 * square * first + 2 * first**3
    return ScaledF.with_cumulants(*(count * cumulant for cumulant in cumulants))


def _sum_of_log_t(count: Array, df: Array) -> ScaledF:
    """The distribution of Σ log(1 + t²/df), each of whose terms is −log of a beta variable."""
    first, second, third = (
        count * (-1) ** order * (polygamma(order, (df + 1) / 2) - polygamma(order, df / 2))
        for order in range(3)
    )
    return ScaledF.with_cumulants(first, second, third)


def _correlated(params: Params, estimate: Estimate) -> ScaledF:
    width, factor = estimate.width, params.factor
    spare = jnp.maximum(estimate.freedom - width + 1, 1)
    hotelling = ScaledF(width * (width + spare - 1) / spare, width + 0 * spare, spare)
    changed = (estimate.target > 0) | (estimate.pooling > 0) & (estimate.own > 0)
    if isinstance(factor, WoodburyFactor):
        # Where no more columns are kept than the factor has axes, it is an ordinary dense one.
        changed = width > factor.core.shape[-1]

    def approximate() -> ScaledF:
        if not isinstance(factor, WoodburyFactor):
            null = _shrunk(params, estimate, *_dense_shares(params, estimate))
        elif factor.source.own_axes:
            null = _spiked(factor, estimate)
        else:
            null = _shrunk(params, estimate, *_wide_shares(factor))
        return select(changed, null, hotelling)

    return branch(changed, approximate, lambda: hotelling)


def _dense_shares(params: Params, estimate: Estimate) -> tuple[Array, Array, Array]:
    """The target's share, and the traces of Σ̂⁻¹C and its square, for C = Σ̂ less its target."""
    kept = params.factor.support.kept[None]
    variances = jnp.where(kept, params.factor.covariance().variances(), 0)
    bias = Sample.unpack(params.sample[: len(variances)]).bias
    unit = matmul(divide(estimate.own, bias * estimate.total), variances)
    # At 1, nothing would be left of the sample.
    target = jnp.minimum(estimate.target, 0.99)
    level = target * divide(variances, unit[None]).sum(-1) / estimate.width
    roots = params.factor.whiten(jnp.diag(sqrt(unit))[None])
    identity = jnp.diag(params.factor.support.mask)[None]
    shares = identity - level[:, None, None] * matmul(roots, roots.mT)
    return target, jnp.trace(shares, axis1=1, axis2=2), (shares**2).sum((1, 2))


def _wide_shares(factor: WoodburyFactor) -> tuple[Array, Array, Array]:
    """The same for a covariance that is held as residuals, by Woodbury's identity."""
    source, kept = factor.source, factor.support.kept
    unit = jnp.where(kept, source.variances().mean(0), 0)
    target = divide(divide(source.diagonal(), unit[None]).sum(-1), standardised_trace(source, unit))
    identity = jnp.eye(factor.core.shape[-1], dtype=target.dtype)[None]
    shares = identity - matmul(factor.core.mT, factor.core)
    return target, jnp.trace(shares, axis1=1, axis2=2), (shares**2).sum((1, 2))


def _shrunk(
    params: Params, estimate: Estimate, target: Array, trace: Array, squares: Array
) -> ScaledF:
    """By generalised cross-validation: leverages show how much further off a new row lies.

    A row of weight w in Σ̂ has the leverage h = w·m/(1 + w·m), for m = tr(Σ̂⁻¹Σ), the mean distance
    of a new row. The leverages sum to `trace`, which gives m. In the same way `squares` gives
    tr((Σ̂⁻¹Σ)²), half the variance. With no pooling and no target, the result is Hotelling's F.
    """
    width, own, total, pooling = estimate[:4]
    others = jnp.where(pooling > 0, total - own, 0)
    trace = jnp.clip(trace, 1e-6, (1 - 1e-6) * (own + others))
    # The positive root of own·u/(1 + u) + others·pooling·u/(1 + pooling·u) = trace.
    curve, slope = pooling * (own + others - trace), own + pooling * others - (1 + pooling) * trace
    root = sqrt(slope**2 + 4 * curve * trace)
    odds = jnp.where(slope > 0, divide(2 * trace, root + slope), divide(root - slope, 2 * curve))
    near, far = odds / (1 + odds), pooling * odds / (1 + pooling * odds)
    mean = jnp.where(target < 0.999, divide(odds * (own + pooling * others), 1 - target), width)
    explained = own * near**2 + others * far**2
    response = own * near / (1 + odds) + others * far / (1 + pooling * odds)
    spread = jnp.clip((squares - explained) / response**2, 1 / width, 1)

    # The target's variances are estimates too.
    from_target = jnp.clip(1 - trace / width, 0, 1) / jnp.maximum(total - 2, 1)
    mean *= 1 + 2 * from_target
    spread *= 1 + 3 * from_target + jnp.where(target + pooling > 0, 1 / jnp.maximum(own, 1), 0)
    # So is the size of a class against those that it borrows from.
    covariance = params.factor.covariance()
    variances = jnp.where(params.kept_features, covariance.variances().mean(0), 0)
    sizes = standardised_trace(covariance, variances)
    size_spread = divide(covariance.square_trace(inverse_sqrt(variances)), own * sizes**2)
    spread += size_spread * (pooling * others / (own + pooling * others)) ** 2
    # This part of the variance comes from dividing by an estimate, as in the denominator of an F.
    part = explained / trace * jnp.minimum(1, (own + others) / width) ** 2
    part = jnp.clip(part, 1e-6, 1 - 1e-3)
    df2 = 1 + 1 / (part * spread)
    return ScaledF(mean * (df2 - 1) / df2, 1 / ((1 - part) * spread), df2)


def _spiked(factor: WoodburyFactor, estimate: Estimate) -> ScaledF:
    """By the bias of a sample's leading eigenvalues and axes when the rest is noise (Paul 2007)."""
    width, freedom = estimate.width, estimate.freedom[:, None]
    # All variances are in units of the fitted noise.
    fitted = jnp.linalg.svd(factor.core, compute_uv=False) ** -2
    rest = jnp.maximum(width - fitted.shape[-1], 1)
    trace = fitted.sum(-1, keepdims=True) + rest
    target = jnp.minimum(estimate.target, 0.99)[:, None]
    values = (fitted - target * trace / width) / (1 - target)
    ratio = rest / freedom

    def strengths_at(noise: Array) -> Array:
        """The true excess variances over the noise; 0 for an axis that noise alone explains."""
        excess = values / noise - 1 - ratio
        visible = excess > 2 * jnp.sqrt(ratio)
        return jnp.where(visible, (excess + sqrt(excess**2 - 4 * ratio)) / 2, 0)

    def improve(_: Array, noise: Array) -> Array:
        spanned = noise * (1 + strengths_at(noise))
        return jnp.maximum((trace - spanned.sum(-1, keepdims=True)) / rest, 1e-3)

    noise = lax.fori_loop(0, 20, improve, jnp.ones_like(trace))
    strengths = strengths_at(noise)
    missed = divide(ratio * strengths + ratio, strengths + ratio) * (strengths > 0)
    along = noise * (1 + strengths - missed) / fitted
    across = noise * (1 + missed)
    plain = (rest - fitted.shape[-1]) * noise
    mean = (along + across).sum(-1) + plain[:, 0]
    squares = (along**2 + across**2).sum(-1) + (plain * noise)[:, 0]

    error = 1 / jnp.maximum(estimate.total - 2, 1)
    spread = jnp.maximum(squares / mean**2, 1 / width) * (1 + 3 * error + 1 / freedom[:, 0])
    return ScaledF(mean * (1 + 2 * error), 1 / spread, ENDLESS + 0 * mean)


def tempered(params: Params, x: Array, squares: Array, null: ScaledF) -> tuple[Array, ScaledF]:
    """For variances from few rows, Σ log(1 + t²/ν) and its distribution in place of D² = Σ t².

    The worst variance would decide D². This sum orders rows by their predictive density.
    """
    estimate = Estimate.of(params)
    few = _is_estimated(params) & (estimate.variance_freedom < FEW)
    df = jnp.where(few, estimate.variance_freedom, FEW)

    def by_logs() -> tuple[Array, ScaledF]:
        def of_class(group: Array, mean: Array, scale: Array) -> Array:
            t = params.factor.of_group(group).whiten((x - mean[None])[None])[0]
            return jnp.log1p(t**2 / scale).sum(-1)

        groups = jnp.arange(params.num_classes) * (not params.shared)
        classes = groups, params.offsets, df * _inflation(params)
        sums = lax.map(lambda one: of_class(*one), classes).T
        # The predictive's log-density is −(ν + 1)/2 times this sum, less half the penalty.
        sums += params.gaussians.penalty(x) / (df[None] + 1)
        statistics = jnp.where(few[None] & jnp.isfinite(squares), sums, squares)
        return statistics, select(few, _sum_of_log_t(estimate.width, df), null)

    return branch(few, by_logs, lambda: (squares, null))
