"""The probability that a quadratic function of normal variables is positive.

For Q = c + Σ_j (λ_j·x_j² + b_j·x_j) with x_j ~ N(m_j, 1), and g_j = 1 − 2sλ_j,

    K(s) = log E exp(sQ) = s·c + Σ_j [s·(λ_j·m_j² + b_j·m_j + s·b_j²/2)/g_j − ½·log g_j],
    P(Q > 0) = (1/π)·Im ∫ exp(K(s))/s ds,

along any path that leaves the real axis between 0 and the first pole, and rises without end.
Imhof's path is the imaginary axis, on which the integrand may oscillate and barely decay. This one
starts at the saddle point and heads downhill, so nothing cancels and a tiny result keeps its
digits. It is a polygon, with a Gauss-Legendre rule on each side. Forms lie along the last axis.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap

from gdajax._kernels.arithmetic import SHORT_AXIS, computed_once, divide, einsum, entry
from gdajax._kernels.jacobi import diagonalise
from gdajax._kernels.loops import in_small_batches, map_stacked
from gdajax._kernels.platforms import Tuning, tuned

# From here on, LAPACK is quicker than rotations.
ROTATED_WIDTH = 16
# A side is at most so many times its height over the poles, the inverse slope of the integrand's
# logarithm, and its inverse root curvature. Eight nodes then give 8 digits, and sixteen give 14.
BY_HEIGHT, BY_SLOPE, BY_CURVATURE = 2.5, 8.0, 3.0
# The first side starts on the real axis, where a pole can be as near as 0.7 of those last units.
FIRST_SIDE = 1.2
# The tangent of the most that a side may lean. Past 1, a normal term would grow along it.
MOST_LEAN = 0.6
MOST_SIDES, HALVINGS = 100, 14
# This many standard deviations from its mean, any form's tail underflows.
FARTHEST = 2000.0


class Form(NamedTuple):
    """c + xᵀ·quadratic·x + linearᵀ·x, for x ~ N(means, I). `quadratic` may be a diagonal."""

    quadratic: Array
    linear: Array
    constant: Array
    means: Array


class _Terms(NamedTuple):
    """K(s) = s·constant + Σ [s·(levels + s·squares)/g − ½·log g], with g = 1 − s·rates."""

    rates: Array
    levels: Array
    squares: Array
    constant: Array

    def resolves(self, size: Array) -> Array:
        """Whether K is more than rounding at this distance from 0."""
        eps = float(jnp.finfo(size.dtype).eps)
        return size * eps * jnp.maximum(jnp.abs(self.constant), eps) < 1

    def slopes(self, s: Array) -> tuple[Array, Array]:
        """The first two derivatives of K(s) − log s."""
        rates, levels, squares, constant = (part.astype(s.dtype) for part in self)
        inverse = computed_once(1 / (1 - s[None] * rates))
        first = levels * inverse + s[None] * squares * (1 + inverse) + rates / 2
        second = 2 * (squares + rates * levels) * inverse + rates**2 / 2
        totals = (first * inverse).sum(0), (second * inverse**2).sum(0)
        return constant + totals[0] - 1 / s, totals[1] + 1 / s**2

    def cumulants(self, x: Array, y: Array) -> tuple[Array, Array]:
        """The real and imaginary parts of K(x + iy), at points `(nodes, b)`."""

        def term(rates: Array, levels: Array, squares: Array) -> tuple[Array, Array]:
            x_, y_ = x[None], y[None]
            real, imaginary = 1 - x_ * rates, -y_ * rates
            size = real**2 + imaginary**2
            u, v = (x_ * real + y_ * imaginary) / size, y_ / size  # s/g
            p, q = levels + x_ * squares, y_ * squares
            angle = _angle(imaginary, real)
            return u * p - v * q - jnp.log(size) / 4, u * q + v * p - angle / 2

        def add(j: Array, totals: tuple[Array, Array]) -> tuple[Array, Array]:
            real, imaginary = term(*(entry(part, j)[None, None] for part in self[:3]))
            return totals[0] + real[0], totals[1] + imaginary[0]

        start = x * self.constant[None], y * self.constant[None]
        if len(self.rates) <= SHORT_AXIS:
            totals: tuple[Array, Array] = lax.fori_loop(0, len(self.rates), add, start)
            return totals
        real, imaginary = term(*(part[:, None] for part in self[:3]))
        return start[0] + real.sum(0), start[1] + imaginary.sum(0)


def _angle(y: Array, x: Array) -> Array:
    """`arctan2` by its series. A CPU calls a library for each element, at ten times the cost."""
    low, high = jnp.minimum(jnp.abs(x), jnp.abs(y)), jnp.maximum(jnp.abs(x), jnp.abs(y))
    turned = low > math.tan(math.pi / 8) * high
    ratio = jnp.where(turned, low - high, low) / jnp.where(turned, low + high, high)
    series = jnp.zeros_like(ratio)
    for k in reversed(range(8 if x.dtype.itemsize == 4 else 19)):
        series = 1 / (2 * k + 1) - ratio**2 * series
    angle = jnp.where(turned, ratio * series + math.pi / 4, ratio * series)
    angle = jnp.where(jnp.abs(y) > jnp.abs(x), math.pi / 2 - angle, angle)
    return jnp.copysign(jnp.where(x < 0, math.pi - angle, angle), y)


def _saddle(terms: _Terms) -> Array:
    """Where K(s) − log s is least, for a form of variance 1 whose mean is not positive."""
    nearest = jnp.maximum(terms.rates.max(0), 0)

    def point(level: Array) -> Array:
        return 1 / (nearest + jnp.exp(-level))

    def halve(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        low, step = state
        s = point(low + step)
        falls = (terms.slopes(s)[0] < 0) & (s * nearest < 1) & terms.resolves(s)
        return jnp.where(falls, low + step, low), step / 2

    # A form that cannot be positive has no saddle, and its integrand vanishes at the far end.
    half = jnp.asarray(-math.log(jnp.finfo(nearest.dtype).eps), nearest.dtype)
    return point(lax.fori_loop(0, HALVINGS, halve, (0 * nearest - 1.5, half))[0])


def _integrate(terms: _Terms, weigh: Callable[[Array, Array], Any] | None) -> tuple[Array, Any]:
    """P(Q > 0), and the sum over the sides of `weigh(s, exp(K(s))·ds/π)`."""
    limits = jnp.finfo(terms.rates.dtype)
    rule = np.polynomial.legendre.leggauss(8 if limits.bits == 32 else 16)
    nodes, weights = (part.astype(limits.dtype)[:, None] / 2 for part in (rule[0] + 1, rule[1]))

    def side(state: Any) -> Any:
        number, going, corner, total, others = state
        slope, curvature = terms.slopes(corner)
        reach = lax.rsqrt(jnp.abs(curvature))
        length = jnp.minimum(BY_HEIGHT * corner.imag, BY_CURVATURE * reach)
        length = jnp.minimum(length, BY_SLOPE / jnp.abs(slope))
        length = jnp.where(number == 0, FIRST_SIDE * reach, length)
        lean = -slope.real / jnp.maximum(slope.imag, jnp.abs(slope.real) / MOST_LEAN)
        lean = jnp.where((number == 0) | jnp.isnan(lean), 0, lean)
        rise = jnp.where(going, length * lax.rsqrt(1 + lean**2), 0)
        run, rise = computed_once((lean * rise, rise))
        x, y = corner.real[None] + nodes * run[None], corner.imag[None] + nodes * rise[None]
        heights, phases = terms.cumulants(x, y)
        sizes, s = jnp.exp(heights), lax.complex(x, y)
        values = sizes * (weights / math.pi)
        values = lax.complex(values * jnp.cos(phases), values * jnp.sin(phases))
        step = lax.complex(run, rise)
        values = jnp.where(going[None], values * step[None], 0)
        total += (values / s).imag.sum(0)
        others = None if weigh is None else jax.tree.map(jnp.add, others, weigh(s, values))
        # What is left is about as large as exp(K).
        going &= (sizes[-1] > limits.eps * jnp.abs(total)) & terms.resolves(y[-1])
        return number + 1, going, corner + step, total, others

    saddle = _saddle(terms)
    corner = lax.complex(saddle, 0 * saddle)
    others = None if weigh is None else weigh(corner[None], 0 * corner[None])
    start = jnp.int32(0), saddle > 0, corner, 0 * saddle, others
    end = lax.while_loop(lambda state: (state[0] < MOST_SIDES) & state[1].any(), side, start)
    return end[3], end[4]


def _of_diagonal(form: Form, slopes: str | None) -> tuple[Array, Any]:
    """The probability, and with `slopes` its gradient in a "diagonal" or a "full" form."""
    values, linear, constant, means = form
    spreads = jnp.concatenate([2**0.5 * values, linear + 2 * values * means])
    largest = jnp.abs(spreads).max(0)
    sd = largest * jnp.sqrt((divide(spreads, largest[None]) ** 2).sum(0))
    levels = (values * means + linear) * means
    mean = constant + (values + levels).sum(0)
    # The smaller tail is the one to integrate.
    flipped, certain = mean > 0, jnp.abs(mean) >= FARTHEST * sd
    scale = jnp.where(certain, 0, jnp.where(flipped, -1, 1) / sd)
    values, linear, levels = (part * scale[None] for part in (values, linear, levels))
    constant = jnp.where(certain, -FARTHEST, constant * scale)
    terms = computed_once(_Terms(2 * values, levels, linear**2 / 2, constant))

    def weigh(s: Array, weights: Array) -> tuple[Array, Array, Array]:
        # K's derivatives are s times the moments of x under the tilted distribution.
        rates, own, centres = (a.astype(s.dtype)[:, None] for a in (terms.rates, linear, means))
        variances = 1 / (1 - s[None] * rates)
        tilted = (centres + s[None] * own) * variances
        weighted, spread = weights[None] * tilted, (weights[None] * variances).imag.sum(1)
        if slopes == "diagonal":
            second = spread + (weighted * tilted).imag.sum(1)
        else:
            second = einsum("inb,jnb->ijb", weighted, tilted).imag
            second += jnp.eye(len(spread), dtype=spread.dtype)[..., None] * spread[None]
        return second, weighted.imag.sum(1), weights.imag.sum(0)

    tail, gradient = _integrate(terms, weigh if slopes else None)
    tail = jnp.where(jnp.isnan(mean + sd), jnp.nan, jnp.clip(tail, 0, 1))
    gradient = jax.tree.map(lambda a: a * jnp.broadcast_to(jnp.abs(scale), a.shape), gradient)
    return jnp.where(flipped, 1 - tail, tail), gradient


def eigenvectors(matrices: Array) -> tuple[Array, Array]:
    """The eigenvalues `(b, d)` of matrices `(b, d, d)`, and their axes as rows. No derivative."""

    def packed(matrices: Array) -> Array:
        values, axes = jnp.linalg.eigh(matrices)
        return jnp.concatenate([values[..., None], axes.mT], -1)

    both = in_small_batches(packed, matrices)
    return both[..., 0], both[..., 1:]


def _solve(slopes: bool, form: Form) -> tuple[Array, Any]:
    """For forms along the first axis, the probabilities and perhaps their gradients."""
    quadratic, linear, constant, means = form
    if quadratic.ndim == 2:
        wanted = "diagonal" if slopes else None
        chance, gradient = _of_diagonal(Form(quadratic.T, linear.T, constant, means.T), wanted)
        return chance, jax.tree.map(jnp.transpose, gradient)
    vectors = jnp.stack([linear, means], 1)
    if not slopes and linear.shape[1] <= ROTATED_WIDTH:
        values, turned = diagonalise(quadratic.T, vectors.T)
        return _of_diagonal(Form(values, turned[:, 0], constant, turned[:, 1]), None)
    values, axes = eigenvectors(quadratic)
    turned = einsum("bij,bmj->imb", axes, vectors)
    form = Form(values.T, turned[:, 0], constant, turned[:, 1])
    chance, gradient = _of_diagonal(form, "full" if slopes else None)
    if slopes:
        second = einsum("bik,ijb,bjl->bkl", axes, gradient[0], axes)
        gradient = second, einsum("bij,ib->bj", axes, gradient[1]), gradient[2]
    return chance, gradient


def _side_by_side(slopes: bool) -> Callable[[Form], tuple[Array, Any]]:
    """`_solve`, with the axes of every `vmap` joined to its own, a cache's worth at a time."""

    def kernel(tuning: Tuning, form: Form) -> tuple[Array, Any]:
        cost = 4 * form.quadratic[0].size + 128 * form.linear.shape[1]
        return map_stacked(functools.partial(_solve, slopes), form, tuning.chunk // cost)

    @custom_vmap
    def solve(form: Form) -> tuple[Array, Any]:
        few = len(form.constant) <= SHORT_AXIS
        return _solve(slopes, form) if few else tuned(kernel, form)

    @solve.def_vmap
    def batched(size: int, flags: list[Form], form: Form) -> tuple[Any, Any]:
        def joined(part: Array, mapped: bool) -> Array:
            part = part if mapped else jnp.broadcast_to(part, (size, *part.shape))
            return part.reshape(size * part.shape[1], *part.shape[2:])

        count = form.constant.shape[-1]
        results = solve(jax.tree.map(joined, form, flags[0]))
        results = jax.tree.map(lambda a: a.reshape(size, count, *a.shape[1:]), results)
        return results, jax.tree.map(lambda _: True, results)

    return solve


_with_gradient = jax.custom_jvp(lambda form: _side_by_side(True)(form))


@_with_gradient.defjvp
def _second_derivative(*_: Any) -> Any:
    raise NotImplementedError("The exact error of a quadratic rule has no second derivative here.")


@jax.custom_jvp
def chance_positive(form: Form) -> Array:
    """P(Q > 0) for each of the forms along the first axis. Their `means` are taken as constant."""
    return _side_by_side(False)(form)[0]


@chance_positive.defjvp
def _chance_positive_jvp(primals: tuple[Form], tangents: tuple[Form]) -> tuple[Array, Array]:
    chance, gradient = _with_gradient(*primals)
    pairs = zip(gradient, tangents[0][:3], strict=True)
    return chance, functools.reduce(jnp.add, (einsum("b...,b...->b", *pair) for pair in pairs))
