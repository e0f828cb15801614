"""The most likely covariances λ·D·A·Dᵀ whose volumes λ, shapes A or orientations D are tied.

The estimates are those of Celeux and Govaert (1995). Where a singular class leaves none, the
matrices are passed on as they came, and so meet the repair of a fit or the floor of EM.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float

from gdajax._base.loop import iterate
from gdajax._base.pytree import pytree, static
from gdajax._kernels.arithmetic import divide, entry, matmul, select, weighted_sum, with_gradient_of
from gdajax._kernels.cholesky import inverse_cholesky, least_variance
from gdajax._kernels.common_axes import Goal, following_minimum, nearest_minimum, settled_within
from gdajax._kernels.control import branch, waiting_for
from gdajax._kernels.devices import varying_like
from gdajax._kernels.roots import triangular_root
from gdajax._kernels.spectral import graded_axes
from gdajax.covariance import Support
from gdajax.covariance.full import RootCovariance

# The letters of a code, as numbers: the identity, equal in all groups, and variable.
LETTERS = "IEV"
IDENTITY, EQUAL, VARIABLE = range(3)
MOST_STEPS = 1000
# Common axes are sought from the columns, the pooled axes, and those of so many classes.
CLASS_STARTS = 8
# Up to this many columns, where a search is cheap, so many scattered starts are added.
MOST_SCATTERED_WIDTH, SCATTERED_STARTS = 48, 22
# A later start must lower the loss by this much, so that rounding does not pick among equals.
TIED_LOSSES = 1e-6
# Past this condition, a common shape has run off toward a singular class, and has no maximum.
MOST_STRETCH = 1e3


class _Group(NamedTuple):
    """Covariances that one code ties together."""

    covariance: Any
    shares: Float[Array, " g"]
    support: Support
    letters: Array
    factor: Any
    singular: Bool[Array, " g"]
    axes: Float[Array, "d d"] | None
    """The common axes of a step before, or zeros."""

    @property
    def equal_volumes(self) -> Array:
        return self.letters[0] == EQUAL

    @property
    def live(self) -> Bool[Array, " d"]:
        """The axes that lie among the kept columns. They come first."""
        return jnp.arange(len(self.support.mask)) < self.support.size

    def regular_shares(self) -> Array:
        shares = jnp.where(self.singular, 0, self.shares)
        return divide(shares, shares.sum())

    def columns(self) -> Array:
        """The kept columns as axes."""
        identity = jnp.diag(self.support.mask)
        return lax.stop_gradient(identity[jnp.argsort(~self.support.kept, stable=True)])

    def principal_axes(self, whitening: Array) -> Array:
        """Those of the matrices that have these inverse factors, the shortest first."""
        axes = jax.vmap(graded_axes, (0, None))(jnp.tril(whitening), self.support.size)
        return jnp.where(self.live[None, :, None] & self.support.kept[None, None], axes, 0)


def _variances_along(covariance: Any, axes: Array) -> Array:
    """`(G, d)` for axes `(G, d, d)`, which are rows."""
    variances = (matmul(axes, covariance.entries) * axes).sum(-1)
    if not isinstance(covariance, RootCovariance):
        return variances
    return with_gradient_of(variances, (matmul(axes, covariance.rows.mT) ** 2).sum(-1))


def _in_basis(covariance: Any, basis: Array) -> Array:
    return matmul(covariance.apply(basis), basis.T[None])


def _proportions(traces: Callable[[Any, Array], Array], fixed: Any, group: _Group) -> Any:
    """The λ_g for which λ_g·T is most likely, with T = Σ w_g·S_g/λ_g, and whether none is.

    `traces(fixed, weights)` gives tr(S_g·T⁻¹)/d for T = Σ weights_g·S_g.
    """

    def step(constants: Any, state: Any) -> Any:
        sizes = traces(constants[0], divide(constants[1], state[0]))
        return sizes, lax.stop_gradient(jnp.abs(divide(sizes - state[0], sizes)).max())

    def unsettled(state: Any) -> Array:
        moving: Array = state[1] > settled_within(state[1])
        return moving

    wanted = ~group.equal_volumes & (group.letters[1] == EQUAL)
    start = jnp.ones_like(group.shares), wanted.astype(group.shares.dtype)
    state, _ = iterate(
        step, unsettled, (fixed, group.shares), varying_like(start, fixed), MOST_STEPS
    )
    return state[0], group.singular.any() & (unsettled(state) | (state[0] == 0).any())


def _to_equal_volume(log_volumes: Array, group: _Group) -> Array:
    """The factors that give matrices of free shapes their mean volume, if the code asks."""
    least = jnp.where(group.singular, jnp.inf, log_volumes).min()
    volumes = jnp.exp(jnp.where(group.singular, 0, log_volumes - lax.stop_gradient(least)))
    return jnp.where(group.equal_volumes, (group.regular_shares() * volumes).sum() / volumes, 1)


def _tied_variances(variances: Array, live: Array, group: _Group) -> tuple[Array, Array]:
    """The most likely variances `(G, d)` along given axes, and the matrices that have none."""
    variances = jnp.where(live[None] & (variances >= least_variance(variances.dtype)), variances, 0)
    width, shares = live.sum(dtype=variances.dtype), group.shares
    group = group._replace(singular=((variances == 0) & live[None]).any(-1))

    def traces(own: Array, weights: Array) -> Array:
        shape = weighted_sum(weights, own)
        return divide(divide(own, shape[None]).sum(-1), (shape > 0).sum(dtype=shape.dtype))

    means = divide(variances.sum(-1), width)
    spheres = jnp.where(group.equal_volumes, (shares * means).sum(), means)[:, None] * live[None]
    sizes, failed = _proportions(traces, variances, group)
    similar = jnp.outer(sizes, weighted_sum(divide(shares, sizes), variances))
    log_volumes = divide(jnp.log(jnp.where(variances == 0, 1, variances)).sum(-1), width)
    free = variances * _to_equal_volume(log_volumes, group)[:, None]
    shape = group.letters[1]
    tied = jnp.where(shape == IDENTITY, spheres, jnp.where(shape == EQUAL, similar, free))
    return tied, jnp.where(shape == VARIABLE, group.singular, failed & (shape == EQUAL))


def _along(axes: Array, variances: Array, group: _Group) -> tuple[Any, Array]:
    """The tied matrices that have these axes `(G or 1, d, d)`."""
    tied, failed = _tied_variances(variances, group.live, group)
    axes = jnp.broadcast_to(axes, group.covariance.entries.shape)
    built = group.covariance.from_rows(axes, tied)
    if isinstance(built, RootCovariance):
        built = replace(built, rounding=group.covariance.rounding)
    return built, failed


def _on_columns(group: _Group) -> Any:
    variances = group.covariance.variances()
    if not group.covariance.correlated:
        tied, failed = _tied_variances(variances, group.support.kept, group)
        return group.covariance.from_products(tied), failed, group.axes
    axes = group.columns()
    return *_along(axes[None], matmul(variances, axes.T), group), group.axes


def _on_own_axes(group: _Group) -> Any:
    # Where a singular class has no spread, any axes are as likely. It takes the pooled ones there.
    lift = jnp.where(group.singular, jnp.finfo(group.shares.dtype).eps ** 0.5, 0)
    added = group.covariance.pooled(group.shares).scaled(lift.astype(group.shares.dtype))
    factor, inflation = group.covariance.plus(added).factor(group.support)
    axes = group.principal_axes(factor.whitening)
    variances = _variances_along(group.covariance, axes)
    variances = jnp.where(variances > _variances_along(added, axes), variances, 0)
    built, failed = _along(axes, variances, group)
    empty = (group.covariance.variances() == 0).all(-1)  # A lone row has no axes of its own.
    return built, failed | (jnp.isinf(inflation) | empty).any(), group.axes


def _on_common_axes(group: _Group) -> Any:
    goal = Goal(group.regular_shares(), group.equal_volumes, group.support.size)
    counted = ~group.singular[:, None, None] & (group.live[:, None] & group.live[None])[None]
    identity = jnp.eye(len(group.live), dtype=group.shares.dtype)[None]

    def seen_from(axes: Array, covariance: Any) -> Array:
        return jnp.where(counted, _in_basis(covariance, axes), identity)

    fixed: _Group = lax.stop_gradient(group)
    axes = _best_axes(fixed, lax.stop_gradient(goal), lambda a: seen_from(a, fixed.covariance))
    moving = matmul(following_minimum(seen_from(axes, group.covariance), goal), axes)
    variances = _variances_along(group.covariance, moving[None])
    built, failed = _along(moving[None], jnp.where(group.singular[:, None], 0, variances), group)
    return built, failed, None if group.axes is None else axes


def _best_axes(group: _Group, goal: Goal, seen_from: Callable[[Array], Array]) -> Array:
    """The best minimum from several starts, polished. Earlier axes are only polished."""
    largest = jnp.argsort(-goal.shares)[:CLASS_STARTS]
    columns, width = group.columns(), len(group.live)
    shape = SCATTERED_STARTS * (width <= MOST_SCATTERED_WIDTH), width, width
    scatter = np.eye(width) + np.tril(np.random.default_rng(0).normal(size=shape), -1) / width**0.5
    count = len(largest) + len(scatter) + 2

    def fresh_starts() -> Array:
        pooled = group.covariance.pooled(group.shares).factor(group.support)[0]
        scattered = matmul(jnp.asarray(scatter, columns.dtype), jnp.tril(pooled.whitening))
        factors = jnp.concatenate([pooled.whitening, group.factor.whitening[largest], scattered])
        return jnp.concatenate([group.principal_axes(factors), columns[None]])

    first: Any = 0
    if group.axes is None:
        best, starts = columns, fresh_starts()
    else:
        fresh = ~group.axes.any()
        starts = branch(fresh, fresh_starts, lambda: jnp.repeat(columns[None], count, 0))
        best, first = jnp.where(fresh, columns, group.axes), jnp.where(fresh, 0, count)

    def attempt(number: Array, best: Array) -> Array:
        start = jnp.where(number == count, best, entry(starts, jnp.minimum(number, count - 1)))
        found = matmul(nearest_minimum(seen_from(start), goal, number < count), start)
        margin = jnp.where(number == count, jnp.inf, -TIED_LOSSES).astype(best.dtype)
        return jnp.where(goal.rise(seen_from(best), seen_from(found)) < margin, found, best)

    axes: Array = lax.fori_loop(first, count + 1, attempt, varying_like(best, group.shares))
    return axes


def _proportional(group: _Group) -> Any:
    pooled, inflation = group.covariance.pooled(group.shares).factor(group.support)
    whitened = _in_basis(group.covariance, jnp.tril(pooled.whitening[0]))
    limit = jnp.where(group.singular.any(), MOST_STRETCH, jnp.inf).astype(whitened.dtype)

    def traces(fixed: tuple[Array, ...], weights: Array) -> Array:
        own, mask, limit = fixed
        shape = weighted_sum(weights, own)
        whitening, precision = inverse_cholesky((shape + jnp.diag(1 - mask))[None])
        inverse, width = matmul(whitening.mT, whitening), mask.sum()
        sound = precision[0] * divide(jnp.trace(shape), width) < limit
        return jnp.where(sound, divide((own * inverse).sum((1, 2)), width), 0)

    mask = lax.stop_gradient(group.support.mask)
    sizes, failed = _proportions(traces, (whitened, mask, limit), group)
    built = group.covariance.pooled(divide(group.shares, sizes)).scaled(sizes)
    failed |= group.covariance.is_singular(inflation[0])
    return built, jnp.broadcast_to(failed, sizes.shape), group.axes


def _rescaled(group: _Group) -> Any:
    log_volumes = divide(group.factor.log_det(), group.support.size)
    return group.covariance.scaled(_to_equal_volume(log_volumes, group)), group.singular, group.axes


def _method_of(code: str) -> Callable[[_Group], Any]:
    if code[2] == "I":
        return _on_columns
    methods = {"EV": _on_own_axes, "VE": _on_common_axes, "EE": _proportional, "VV": _rescaled}
    return methods[code[1:]]


def letters_of(codes: Sequence[str]) -> np.ndarray[Any, Any]:
    """The volume, shape and orientation of each code as numbers, `(C, 3)`."""
    return np.array([[LETTERS.index(letter) for letter in code] for code in codes], np.int32)


@pytree
class Ties:
    """The constraint of one code on all matrices, or of C codes on as many equal runs of them.

    The codes are data, so a search among them has one program.
    """

    letters: Any
    choices: Any
    """For each code, its place among the `methods`."""
    axes: Any
    """`(C, d, d)`: the common axes that the last call found, if they are remembered."""
    methods: tuple[Callable[[_Group], Any], ...] = static()

    @classmethod
    def of(cls, codes: Sequence[str], among: Sequence[str] = ()) -> Self:
        """With room for the codes `among`, which then share its program."""
        methods = tuple(dict.fromkeys(map(_method_of, sorted({*codes, *among}))))
        choices = np.array([methods.index(_method_of(code)) for code in codes], np.int32)
        return cls(letters_of(codes), choices, None, methods)

    def remembering(self, like: Float[Array, " d"]) -> Self:
        """The same, where each call goes on from the last, so that EM's likelihood cannot fall."""
        if _on_common_axes not in self.methods:
            return self
        shape = len(self.choices), len(like), len(like)
        return replace(self, axes=jnp.zeros_like(like, shape=shape))

    def rows_needed(self, width: Array) -> Array:
        """For each code, the fewest rows from which a matrix's own parts can be estimated."""
        own_axes = (self.letters[:, 2] != IDENTITY) & (self.letters[:, 1:] == VARIABLE).any(1)
        return jnp.where(own_axes, width + 1, jnp.where((self.letters == VARIABLE).any(1), 2, 0))

    def __call__(self, covariance: Any, shares: Array, support: Support) -> tuple[Any, Self]:
        """The tied matrices over the kept columns, for each one's share of the rows."""
        rounding = getattr(covariance, "rounding", None)
        if rounding is not None:
            covariance = replace(covariance, rows=triangular_root(covariance.rows), rounding=None)

        def with_rounding(part: Any, rounding: Any) -> Any:
            return replace(part, rounding=rounding) if isinstance(part, RootCovariance) else part

        def tied(run: Any) -> Any:
            given, shares, letters, choice, axes = run
            own = with_rounding(given, rounding)
            shares = jnp.where(shares.sum() > 0, divide(shares, shares.sum()), 1 / len(shares))
            factor, inflation = own.factor(support)
            shares = waiting_for(
                inflation, shares
            )  # The pooled factor must not be taken meanwhile.
            group = _Group(own, shares, support, letters, factor, own.is_singular(inflation), axes)
            built, failed, axes = lax.switch(choice, self.methods, varying_like(group, shares))
            return jax.vmap(select)(failed, given, with_rounding(built, None)), axes

        count = len(self.choices)
        runs = jax.tree.map(lambda a: a.reshape(count, -1, *a.shape[1:]), (covariance, shares))
        runs = *runs, self.letters, self.choices, self.axes
        if count == 1:
            built, axes = tied(jax.tree.map(lambda a: a[0], runs))
            axes = None if axes is None else axes[None]
        else:
            built, axes = lax.map(tied, runs)
            built = jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:]), built)
        return with_rounding(built, rounding), replace(self, axes=axes)
