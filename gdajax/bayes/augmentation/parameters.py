"""The parameters of a chain, their prior, and their draw given completed rows.

There are C = K·M Gaussians with G covariances. Sums over rows are of residuals that the last draw
has whitened. They are near the identity whatever the data's units, conditioning and far modes.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from gdajax._base.origin import Origin
from gdajax._base.pytree import pytree, static
from gdajax._kernels.arithmetic import divide, repeated
from gdajax._kernels.variates import as_normals, chi_squared, log_mean_squares, quick_key, uniforms
from gdajax.bayes.families import Family, family_of
from gdajax.bayes.priors import Conjugate, spanning
from gdajax.bayes.read_outs import Draw
from gdajax.bayes.updating import conjugate_update
from gdajax.covariance import Factor, StoredCovariance
from gdajax.covariance.base import map_matrices
from gdajax.covariance.dependence import tight_unit
from gdajax.em.fitting import component_places
from gdajax.em.grain import remainders_of
from gdajax.kinds import KindLike
from gdajax.models import Mixture, Params, Sharing
from gdajax.models.student import Student

# A learned ν is 1 + Gamma(2, rate): Juárez and Steel's prior, moved to where the mean exists.
DF_RATE = 0.1
# A default scale is at least this many roundings of the values in its column.
LEAST_ROUNDINGS = 256


class State(NamedTuple):
    offsets: Float[Array, "c d"]
    factor: Factor
    """Of the G covariances."""
    mixing: Float[Array, "k m"]
    class_prior: Float[Array, " k"]
    df: Float[Array, " #k"] | None


class Completed(NamedTuple):
    """Statistics of rows whose components, cells and scale factors u have been drawn."""

    counts: Float[Array, "k m"]
    influence: Float[Array, "k m"]
    """Σu; for Gaussians, the counts."""
    means: Float[Array, "c d"]
    scatter: StoredCovariance


class Defaults(NamedTuple):
    """Which of the prior's numbers come from the rows."""

    mean: bool
    scale: bool
    mean_strength: bool


class Drawn(NamedTuple):
    factor: Factor
    noise: Float[Array, "g m d"]
    """Each mean's distance from its centre, whitened by `factor`."""
    shares: list[Array]
    spare: Float[Array, "2 g"]
    """Uniforms."""


def conjugate_draw(
    key: Array, family: Family, scale: Factor, df: Array, strength: Array, masses: Sequence[Array]
) -> Drawn:
    """Covariances about the `scale` Ψ/τ, means of these strengths, and Dirichlet shares.

    All the χ² variables come from one loop, and all else from one array of uniforms.
    """
    freedom, keys = family.freedom(scale, df), jax.random.split(key)
    parts = [freedom, *(2 * jnp.where(mass == 0, 1, mass) for mass in masses)]
    wanted = jnp.concatenate([part.ravel() for part in parts])
    spreads = lax.rsqrt(strength).reshape(len(df), -1, 1)
    means = *spreads.shape[:2], len(scale.support.mask)
    shapes = [wanted.shape, scale.free().shape, means, (2, len(df))]
    boosts, triangles, noise, spare = uniforms(keys[0], shapes, df.dtype)
    logs = lax.split(log_mean_squares(keys[1], wanted, boosts), [part.size for part in parts])
    factor = family.drawn(scale, df, logs[0].reshape(freedom.shape), as_normals(triangles))
    pairs = zip(masses, logs[1:], strict=True)
    shares = [jax.nn.softmax(jnp.log(mass) + own.reshape(mass.shape)) for mass, own in pairs]
    return Drawn(factor, as_normals(noise) * spreads, shares, spare)


@pytree
class Hierarchy:
    """The prior of every parameter."""

    origin: Origin
    anchor: Float[Array, " d"]
    """A point of the subspace in which the rows lie."""
    numbers: Conjugate
    """For the C Gaussians and G covariances. Its `concentration` is that of the K classes."""
    strength: Float[Array, " g"]
    """The rows that the prior's scale is worth."""
    mixing: Float[Array, ""]
    class_prior: Float[Array, " k"] | None
    """The class probabilities, if they are known."""
    df: Float[Array, " k"] | None
    """The degrees of freedom, if they are known and the tails are heavy."""
    learns_df: bool = static()
    sizes: tuple[int, ...] = static()
    kind: KindLike = static()
    shared: Sharing = static()
    defaults: Defaults = static()

    @property
    def from_rows(self) -> bool:
        return any(self.defaults)

    @property
    def family(self) -> Family:
        return family_of(self.kind)

    @property
    def places(self) -> Any:
        return component_places(self.sizes, len(self.sizes))

    @property
    def is_mixture(self) -> bool:
        return max(self.sizes) > 1

    @property
    def num_df(self) -> int:
        """The number of distinct learned degrees of freedom."""
        return 1 if self.shared is True else len(self.sizes)

    def by_covariance(self, values: Array) -> Array:
        """Values `(C, ...)` as `(G, C/G, ...)`."""
        return values.reshape(len(self.strength), -1, *values.shape[1:])

    def model(self, state: State) -> Draw:
        """A state as a `Params`, a `Student` or a `Mixture`."""
        count, tied, factor = len(state.offsets), self.shared is True, state.factor
        factor = factor if tied else map_matrices(lambda array: repeated(array, count), factor)
        offsets = self.anchor[None] + factor.support.extend(state.offsets - self.anchor[None])
        offsets = jnp.where(factor.support.kept[None], state.offsets, offsets)
        shares = (state.class_prior[:, None] * state.mixing).ravel()
        params = Params.assemble(self.origin, offsets, factor, shares, self.kind, tied)
        parts = params if state.df is None else Student(params, repeated(state.df, count))
        if not self.is_mixture:
            return parts
        return Mixture(parts, state.mixing, state.class_prior, self.shared)

    def draw(self, key: Array) -> Draw:
        """One model from the prior."""
        df_key, key = jax.random.split(quick_key(key))
        numbers, df, zeros = self.numbers, self.df, jnp.zeros(self.places.shape, self.mixing.dtype)
        if self.learns_df:
            df = 1 + chi_squared(df_key, jnp.full(self.num_df, 4, zeros.dtype)) / (2 * DF_RATE)
        start = State(numbers.offsets, numbers.scatter.factor(numbers.support)[0], zeros, zeros, df)
        nothing = numbers.scatter.scaled(jnp.zeros_like(self.strength))
        no_rows = Completed(zeros, zeros, jnp.zeros_like(numbers.offsets), nothing)
        return self.model(self.update(key, start, no_rows)[0])

    def update(self, key: Array, state: State, rows: Completed) -> tuple[State, Factor]:
        """A draw given the completed rows, and the factor of the posterior's Ψ."""
        family, numbers, old = self.family, self.numbers, state.factor
        gaps = old.whiten(self.by_covariance(numbers.offsets - state.offsets))
        prior = replace(
            numbers,
            offsets=gaps.reshape(state.offsets.shape),
            scatter=family.whitened(old, numbers.scatter),
        )
        sizes = self.by_covariance(rows.counts.ravel()).sum(1)
        covariance = rows.scatter.scaled(divide(1, sizes))
        centres, strength, df, scale = conjugate_update(
            prior, rows.influence.ravel(), rows.means, covariance, sizes, self.kind
        )
        inner = scale.factor(numbers.support)[0]

        mixing, shares = self.mixing + rows.counts, numbers.concentration + rows.counts.sum(1)
        masses = jnp.where(self.places, mixing, 0), shares
        draw = conjugate_draw(key, family, inner, df, strength, masses)
        factor = family.chained(draw.factor, old)
        moves = family.coloured(
            factor, draw.factor.whiten(self.by_covariance(centres)) + draw.noise
        )
        shares = draw.shares[1] if self.class_prior is None else self.class_prior
        offsets = state.offsets + moves.reshape(state.offsets.shape)
        state = State(offsets, factor, draw.shares[0], shares, state.df)
        if state.df is not None:
            state = state._replace(factor=self._rescaled(state, rows, draw.spare))
        return state, family.scaled(family.chained(inner, old), df / family.cells(gaps.shape[-1]))

    def _rescaled(self, state: State, rows: Completed, points: Array) -> Factor:
        """The covariances after a move that multiplies each, and its rows' u, by the same e^s.

        The likelihood stays as it is. Without the move, Σ and u would hold each other in place for
        about d/ν sweeps. The density of s is exp(a·s − b·e^s − c·e^−s), and a Metropolis step
        proposes from the normal at its mode.
        """
        family, numbers, factor = self.family, self.numbers, state.factor
        width, df = numbers.support.size, finite_df(state.df)[:, None]
        gaps = factor.whiten(self.by_covariance(state.offsets - numbers.offsets))
        pulls = (self.by_covariance(numbers.mean_strength) * (gaps**2).sum(-1)).sum(1)
        c = (family.whitened(factor, numbers.scatter).variances().sum(-1) + pulls) / 2
        a, b = (self.by_covariance((df * v).ravel()).sum(1) / 2 for v in rows[:2])
        freedom = (numbers.df + family.excess(numbers.support)) / family.cells(gaps.shape[-1])
        a -= width * (freedom + gaps.shape[1]) / 2
        height = jnp.hypot(a, 2 * jnp.sqrt(b) * jnp.sqrt(c))
        mode = jnp.log(jnp.where(a > 0, divide(a + height, 2 * b), 2 * c / (height - a)))

        def excess(t: Array) -> Array:
            """The log-density at mode + t, less the proposal's."""
            tails = (height + a) * (jnp.expm1(t) - t) + (height - a) * (jnp.expm1(-t) + t)
            return (height * t**2 - tails) / 2

        step = as_normals(points[0]) * lax.rsqrt(height)
        accepted = (b > 0) & (jnp.log(points[1]) < excess(step) - excess(-mode))
        return family.scaled(factor, jnp.exp(jnp.where(accepted, mode + step, 0)))

    def spreads(self, rows: Completed, psi: Factor) -> tuple[Array, Array]:
        """The pooled variances within components, and what the other columns leave of them.

        They are those of the rows and the prior together, so repeated use forgets the prior.
        """
        alone, given = self.family.variances(psi), remainders_of(psi)
        sizes = self.by_covariance(rows.counts.ravel()).sum(1)
        totals = jnp.where(sizes > 0, sizes + self.strength, 0)
        variances = divide(jnp.where(totals[:, None] > 0, alone, 0).sum(0), totals.sum())
        # Only a regression with rows to spare can show that a column is tight.
        ample = sizes > 2 * self.numbers.support.size
        shares = divide(*(jnp.where(ample[:, None], v, 0).sum(0) for v in (given, alone)))
        return variances, jnp.where(ample.any(), shares, 1)

    def scaled_to(self, variances: Array, shares: Array, states: Any, final: Array) -> Self:
        """With defaults for these `spreads`, and the chains' counts `(K, M)` and means `(C, d)`.

        Until it is `final`, every column is taken as tight, or the prior would hide those that are.
        """
        numbers, counts = self.numbers, states[0][..., None]
        means = states[1].reshape(*counts.shape[:3], -1)
        centres = numbers.offsets.reshape(means.shape[1:])
        if self.defaults.mean and self.is_mixture:
            # About the mean of all rows, an emptied component would hardly ever meet a row again.
            own = divide(((means - centres[None]) * counts).sum((0, 2)), counts.sum((0, 2)))
            centres += own[:, None]
            numbers = replace(numbers, offsets=centres.reshape(numbers.offsets.shape))
        gaps = jnp.where(counts > 0, abs(means - centres[None]), 0).max(0)
        gaps = jnp.where(numbers.support.kept[None], gaps.reshape(numbers.offsets.shape), 0)
        if self.defaults.scale:
            reach = (gaps + abs(numbers.offsets)).max(0) + jnp.sqrt(variances)
            least = (LEAST_ROUNDINGS * jnp.finfo(reach.dtype).eps * reach) ** 2
            units = jnp.maximum(variances * jnp.where(final, tight_unit(shares), shares), least)
            scatter = numbers.scatter.from_variances(self.strength[:, None] * units[None])
            numbers = replace(numbers, scatter=scatter)
        if self.defaults.mean_strength:
            scale = repeated(numbers.scatter.scaled(1 / self.strength).variances(), len(gaps))
            strength = jnp.full_like(numbers.mean_strength, spanning(gaps, scale))
            numbers = replace(numbers, mean_strength=strength)
        return replace(self, numbers=numbers)


def finite_df(df: Any) -> Array:
    """Infinite degrees of freedom as a number at which a t density is as good as Gaussian."""
    return jnp.minimum(df, float(1 / np.finfo(np.float32).eps))
