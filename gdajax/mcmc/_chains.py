"""NUTS on a prepared model: chains side by side, compiled once for each shape."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from numpyro import handlers
from numpyro.distributions.transforms import biject_to
from numpyro.infer import NUTS
from numpyro.infer.util import potential_energy

from gdajax._base.checks import PROPER_SHARE, check_count
from gdajax._base.programs import SMALL_WITHOUT_ROWS, is_traced, jit, jit_with
from gdajax._base.pytree import pytree, static
from gdajax.bayes.chains import Schedule, over_draws
from gdajax.bayes.diagnostics import diagnose
from gdajax.bayes.read_outs import watched
from gdajax.mcmc._frame import without_dropped_columns
from gdajax.mcmc.diagnostics import Info
from gdajax.mcmc.priors import AnyPrior, scales_from_rows
from gdajax.models import Mixture

MOST_TREE_DEPTH = 20


class Problem(Protocol):
    """A NumPyro model without arguments that is also a pytree."""

    @property
    def whiten(self) -> bool: ...

    def __call__(self) -> Any: ...

    def probes(self) -> Array | None:
        """For a mixture, the points at which the diagnostics read its densities."""

    def without_rows(self) -> "Problem":
        """The same prior, holding as few of the rows as it can."""


class Settings(NamedTuple):
    schedule: Schedule
    max_tree_depth: int

    @classmethod
    def of(cls, schedule: Schedule, depth: int, target: Any) -> "Settings":
        PROPER_SHARE.check(target, "target_accept_prob")
        if check_count(depth, "max_tree_depth") > MOST_TREE_DEPTH:
            raise ValueError(f"max_tree_depth must be at most {MOST_TREE_DEPTH}, not {depth}.")
        return cls(schedule, int(depth))


@pytree
class SampledPrior:
    """The prior of a problem, as a `Drawable`."""

    problem: Any
    from_rows: bool = static()

    def draw(self, key: Array) -> Any:
        frame = without_dropped_columns(self.problem.frame)
        with handlers.block(), handlers.seed(rng_seed=key):
            return replace(self.problem, frame=frame, whiten=False)()


class Chains(NamedTuple):
    """NUTS moves v, where the model's unconstrained coordinates are v·scales."""

    state: Any
    scales: Array | None
    history: dict[str, Array]


def _is_latent(site: dict[str, Any]) -> bool:
    return site["type"] == "sample" and not site["is_observed"]


def _run_at(problem: Problem, free: dict[str, Array]) -> tuple[Any, dict[str, Any]]:
    """The model's result and its trace at unconstrained coordinates; 0 for any not given."""

    def value(site: dict[str, Any]) -> Any:
        if not _is_latent(site):
            return None
        transform = biject_to(site["fn"].support)
        zeros = jnp.zeros(transform.inverse_shape(site["fn"].shape()))
        return transform(free.get(site["name"], zeros))

    with handlers.trace() as trace:
        return handlers.substitute(problem, substitute_fn=value)(), trace


def _unconstrained(trace: dict[str, Any]) -> dict[str, Array]:
    latent = {name: site for name, site in trace.items() if _is_latent(site)}
    return {name: biject_to(site["fn"].support).inv(site["value"]) for name, site in latent.items()}


@jax.jit
def _coordinates(problem: Problem) -> dict[str, Array]:
    return _unconstrained(_run_at(problem, {})[1])


def _shapes(problem: Problem) -> dict[str, tuple[int, ...]]:
    return {name: free.shape for name, free in _coordinates.eval_shape(problem).items()}


def _size(problem: Problem) -> int:
    return sum(map(math.prod, _shapes(problem).values()))


def _unravel(problem: Problem, point: Array) -> dict[str, Array]:
    """The coordinates of each site, from one vector in the order of `ravel_pytree`."""
    shapes = _shapes(problem)
    parts = lax.split(point, [math.prod(shape) for shape in shapes.values()])
    return {name: part.reshape(shapes[name]) for name, part in zip(shapes, parts, strict=True)}


def _starts(key: Array, problem: Any, count: int) -> Array:
    """Points spread over two standard deviations either side of the reference posterior."""
    whitened = replace(problem, whiten=True)
    points = jax.random.uniform(key, (count, _size(whitened)), minval=-2, maxval=2)

    def plain(point: Array) -> Array:
        trace = _run_at(whitened, _unravel(whitened, point))[1]
        values = {name: site["value"] for name, site in trace.items() if name.startswith("raw_")}
        trace = handlers.trace(handlers.substitute(problem, values)).get_trace()
        free = ravel_pytree(_unconstrained(trace))[0]
        return jnp.where(jnp.abs(free) < jnp.inf, free, 0)  # The prior may rule a value out.

    return points if problem.whiten else jax.vmap(plain)(points)


@jit
def _energy(problem: Problem, scales: Array | None, point: Array) -> Array:
    free = _unravel(problem, point if scales is None else point * scales)
    energy: Array = potential_energy(problem, (), {}, free)
    return energy


def _potential(problem: Problem, scales: Array | None) -> Callable[[Array], Array]:
    return functools.partial(_energy, problem, scales)


def _kernel(problem: Problem, scales: Array | None, target: Array, settings: Settings) -> NUTS:
    potential, depth = _potential(problem, scales), settings.max_tree_depth
    return NUTS(
        potential_fn=potential, target_accept_prob=target, max_tree_depth=depth, step_size=0.3
    )


def _widths(potential: Callable[[Array], Array], point: Array) -> Array:
    """The posterior's width along each coordinate, which in plain ones may be of any size."""

    def curvature(index: Array) -> Array:
        direction = (jnp.arange(len(point)) == index).astype(point.dtype)
        value: Array = jax.jvp(jax.grad(potential), (point,), (direction,))[1][index]
        return value

    curvatures = lax.map(curvature, jnp.arange(len(point)))
    return jnp.where((curvatures > 0) & (curvatures < jnp.inf), lax.rsqrt(curvatures), 1)


def _record(state: Any) -> dict[str, Array]:
    names = "z", "diverging", "num_steps", "accept_prob", "energy"
    return {name: getattr(state, name) for name in names}


@jit_with(3)
def _begin(key: Array, problem: Problem, target: Array, settings: Settings) -> Chains:
    keys = jax.random.split(key, 1 + settings.schedule.num_chains)
    points, chain_keys = _starts(keys[0], problem, settings.schedule.num_chains), keys[1:]
    scales = None if problem.whiten else _widths(_potential(problem, None), points[0])
    points = points if scales is None else points / scales[None]
    kernel = _kernel(problem, scales, target, settings)
    state = jax.vmap(lambda key, z: kernel.init(key, settings.schedule.num_warmup, z))(
        chain_keys, points
    )
    history = {
        name: jnp.zeros((settings.schedule.num_draws, *value.shape), value.dtype)
        for name, value in _record(state).items()
    }
    return Chains(state, scales, history)


@jit_with(5, donate_argnums=0, small=SMALL_WITHOUT_ROWS)
def _advance(
    chains: Chains, problem: Problem, target: Array, start: int, stop: int, settings: Settings
) -> Chains:
    kernel = _kernel(problem, chains.scales, target, settings)
    # A kernel learns its warm-up schedule in `init`, whose result is not needed here.
    kernel.init(chains.state.rng_key[0], settings.schedule.num_warmup, chains.state.z[0])

    def step(index: Array, chains: Chains) -> Chains:
        state = jax.vmap(lambda state: kernel.sample(state, (), {}))(chains.state)
        history = settings.schedule.record(chains.history, index, _record(state))
        return Chains(state, chains.scales, history)

    advanced: Chains = lax.fori_loop(start, stop, step, chains)
    return advanced


@jit_with(2, 3, small=SMALL_WITHOUT_ROWS)
def _finish(chains: Chains, problem: Problem, settings: Settings, dtype: Any) -> tuple[Any, Info]:
    history = {name: value.swapaxes(0, 1) for name, value in chains.history.items()}

    def one(point: Array) -> tuple[Any, dict[str, Array], Array | None]:
        free = _unravel(problem, point if chains.scales is None else point * chains.scales)
        model, trace = _run_at(problem, free)
        strength = trace["raw_strength"]["value"] if "raw_strength" in trace else None
        values = watched(model, problem.probes())
        if isinstance(model, Mixture):
            values["log_likelihood"] = trace["likelihood"]["fn"].log_factor
        return model, values | ({} if strength is None else {"strength": strength}), strength

    draws, values, strength = over_draws(one, chains.history["z"])
    info = Info(
        *diagnose(values, jnp.isnan(draws.class_prior).any()),
        None,
        settings.schedule,
        history["diverging"],
        history["num_steps"] >= 2**settings.max_tree_depth - 1,
        history["num_steps"],
        history["accept_prob"],
        history["energy"],
        chains.state.adapt_state.step_size,
        strength,
    )
    return jax.tree.map(lambda leaf: leaf.astype(dtype), draws), info


def run(
    key: Array,
    problem: Problem,
    prior: AnyPrior | None,
    settings: Settings,
    target: Any,
    progress_bar: bool,
    dtype: Any,
) -> tuple[Any, Info]:
    """Draws with leading axes (chain, draw). An eager call shows progress and warns."""
    settings.schedule.check_room(_size(problem), dtype)
    chains = _begin(key, problem, target, settings)
    if not is_traced(chains) and not np.isfinite(chains.state.potential_energy).all():
        raise ValueError(
            "The log-density is not finite at the start: a prior has a bad parameter, or gives "
            "no probability to values like the data's. Priors are in the units of the data."
        )

    def advance(chains: Chains, start: int, stop: int) -> Chains:
        return _advance(chains, problem, target, start, stop, settings)

    chains = settings.schedule.run(advance, chains, progress_bar)
    draws, info = _finish(chains, problem, settings, np.dtype(dtype))
    info.warn_if_poor()
    return draws, replace(info, prior=SampledPrior(problem.without_rows(), scales_from_rows(prior)))
