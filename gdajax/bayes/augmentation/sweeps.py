"""The chains: their starts, their sweeps side by side, and their draws."""

import functools
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from gdajax._base.programs import jit_with
from gdajax._kernels.arithmetic import all_finite, nan_if, repeated, select
from gdajax._kernels.kmeans import weighted_means
from gdajax._kernels.variates import as_normals, quick_key, uniforms
from gdajax.bayes.augmentation.latent import Table, complete
from gdajax.bayes.augmentation.parameters import Hierarchy, State, conjugate_draw
from gdajax.bayes.augmentation.problem import Problem
from gdajax.bayes.chains import Schedule, over_draws
from gdajax.bayes.diagnostics import Info, diagnose
from gdajax.bayes.draws import ExactPrior, group_df
from gdajax.bayes.families import family_of
from gdajax.bayes.posterior import Posterior
from gdajax.bayes.read_outs import Draw, watched
from gdajax.em.starts import clusters_of
from gdajax.models import Params

# Where the posterior may have several modes, a chain goes on from the best of this many starts,
TRIALS = 3
# each of which has had up to this many sweeps.
TRIAL_SWEEPS = 30
# A mixture starts this much narrower than its class, so that its rows go to the nearest centre.
NARROWING = 16.0


class Chains(NamedTuple):
    """Arrays lead with the chain, after any axis of trials or draws. States lack their support."""

    key: Array
    prior: Hierarchy
    state: State
    spacing: Array
    """Of the grid on which a learned ν moves."""
    starts: State
    best: State
    best_score: Array
    history: tuple[State, Float[Array, "draw chain"]]


def _bare(state: State) -> State:
    return state._replace(factor=replace(state.factor, support=None))  # type: ignore[type-var]


def _whole(state: State, prior: Hierarchy) -> State:
    support = prior.numbers.support
    return state._replace(factor=replace(state.factor, support=support))  # type: ignore[type-var]


def _num_trials(prior: Hierarchy, table: Table) -> int:
    return TRIALS if prior.is_mixture or table.has_unlabelled else 1


def _start(key: Array, problem: Problem, number: Array) -> State:
    """k-means++ centres of the labelled rows, or their means moved by a standard deviation."""
    prior, design, factor = problem.prior, problem.design, problem.factor
    places, shape = prior.places, prior.numbers.offsets.shape
    noise, points = uniforms(
        jax.random.fold_in(key, number), [shape, (prior.num_df,)], problem.dtype
    )
    if prior.is_mixture:
        shares, moves = clusters_of(key, number, design, jnp.asarray(places)), jnp.zeros_like(noise)
        factor = prior.family.scaled(factor, jnp.full_like(prior.strength, 1 / NARROWING))
    else:
        shares = jnp.ones_like(design.blocks.weights[:, None])
        moves = prior.family.coloured(factor, prior.by_covariance(as_normals(noise))).reshape(shape)
    means = design.centres[:, None] + weighted_means(design.blocks, shares, len(places), ())
    mixing = jnp.asarray(places / places.sum(1, keepdims=True), problem.dtype)
    df = 2 + 20 * points if prior.learns_df else prior.df
    class_prior = jnp.full(len(places), 1 / len(places), problem.dtype)
    return _bare(State(means.reshape(shape) + moves, factor, mixing, class_prior, df))


@jit_with(2)
def begin(key: Array, problem: Problem, schedule: Schedule) -> Chains:
    prior, count = problem.prior, schedule.num_chains
    trials, (start_key, key) = _num_trials(prior, problem.table), jax.random.split(quick_key(key))
    numbers = jnp.arange(trials * count, dtype=jnp.uint32)
    starts = lax.map(functools.partial(_start, start_key, problem), numbers)
    starts = jax.tree.map(lambda leaf: leaf.reshape(count, trials, *leaf.shape[1:]), starts)
    starts = jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), starts)
    state = jax.tree.map(lambda leaf: leaf[0], starts)
    scores = jnp.full_like(state.class_prior, -jnp.inf)
    history = jax.tree.map(
        lambda leaf: jnp.zeros((schedule.num_draws, *leaf.shape), leaf.dtype), (state, scores[:, 0])
    )
    spacing = jnp.ones((count, prior.num_df), problem.dtype)
    return Chains(key, prior, state, spacing, starts, state, scores, history)


def _after_trial(chains: Chains, scores: Array, index: Array, length: int, apart: bool) -> Chains:
    """Keep the best end of a trial, for each class if they are `apart`, and begin the next."""
    trial, ends = (index + 1) // length, ((index + 1) % length == 0) & (index < TRIALS * length)
    scores = scores if apart else jnp.broadcast_to(scores.sum(1, keepdims=True), scores.shape)
    better = ends & ~(scores <= chains.best_score)

    def keep(flags: Array, new: Array, old: Array) -> Array:
        flags = repeated(flags, len(new)) if len(new) >= len(flags) else flags[:1]
        return jax.vmap(jnp.where)(flags, new, old)

    best = jax.tree.map(functools.partial(jax.vmap(keep), better), chains.state, chains.best)
    fresh = jax.tree.map(lambda leaf: leaf[jnp.minimum(trial, TRIALS - 1)], chains.starts)
    state = select(ends, select(trial < TRIALS, fresh, best), chains.state)
    scores = jnp.where(better, scores, chains.best_score)
    return chains._replace(state=state, best=best, best_score=scores)


@jit_with(4, donate_argnums=0)
def advance(chains: Chains, table: Table, start: int, stop: int, schedule: Schedule) -> Chains:
    """Sweeps `start` to `stop`. The first half of the warm-up settles all that is adapted."""
    adapting = schedule.num_warmup // 2
    has_trials = _num_trials(chains.prior, table) > 1
    length = min(TRIAL_SWEEPS, adapting // (TRIALS + 1)) if has_trials else 0

    def step(index: Array, chains: Chains) -> Chains:
        prior = chains.prior
        # Unlabelled rows join once the labelled ones have shaped a start.
        guesses = (index > 0) & ~((index % max(length, 1) == 0) & (index < TRIALS * length))

        def sweep(key: Array, old: State, spacing: Array) -> tuple[State, Array, Array, Any]:
            keys, state = jax.random.split(key), _whole(old, prior)
            rows, scores, df, spacing = complete(keys[0], prior, table, state, spacing, guesses)
            state, psi = prior.update(keys[1], state._replace(df=df), rows)
            return _bare(state), scores, spacing, (prior.spreads(rows, psi), rows.counts)

        keys = jax.random.split(jax.random.fold_in(chains.key, index), schedule.num_chains)
        state, scores, spacing, seen = jax.vmap(sweep)(keys, chains.state, chains.spacing)
        history = schedule.record(chains.history, index, (chains.state, scores.sum(1)))
        # A chain that has missed a mode has too wide a spread, so the least counts.
        variances, shares = (values.min(0) for values in seen[0])
        scaled = prior.scaled_to(variances, shares, (seen[1], state.offsets), index == adapting - 1)
        # Wide steps at first carry ν across the many standard deviations that it may be off.
        spacing = jnp.maximum(spacing, 0.9 ** jnp.maximum(index - TRIALS * length, 0) / 2)
        adapts = (index < adapting) & table.has_unknowns
        prior, spacing = select(adapts, (scaled, spacing), (prior, chains.spacing))
        chains = chains._replace(prior=prior, state=state, spacing=spacing, history=history)
        if not length:
            return chains
        apart = prior.shared is not True and not table.has_unlabelled
        return _after_trial(chains, scores, index, length, apart)

    advanced: Chains = lax.fori_loop(start, stop, step, chains)
    return advanced


@jit_with(2)
def finish(chains: Chains, bad: Array, schedule: Schedule) -> tuple[Draw, Info]:
    prior = chains.prior
    states, scores = chains.history
    probes = states.offsets[0, 0] if prior.is_mixture else None
    bad |= ~all_finite(states._replace(df=None))

    def one(state: State) -> tuple[Draw, dict[str, Array]]:
        model = prior.model(_whole(nan_if(bad, state), prior))
        return model, watched(model, probes)

    draws, values = over_draws(one, states)
    return draws, Info(*diagnose(values | {"log_likelihood": scores.T}, bad), prior, schedule)


@jit_with(2)
def independent(key: Array, posterior: Posterior, schedule: Schedule) -> tuple[Params, Info]:
    """With nothing unknown about the rows, every sweep is a draw from this posterior."""
    params, family, df = posterior.params, family_of(posterior.kind), group_df(posterior)
    masses = [] if posterior.concentration is None else [posterior.concentration]
    bad = jnp.isnan(df).any()

    def one(key: Array) -> tuple[Params, dict[str, Array]]:
        draw = conjugate_draw(key, family, params.factor, df, posterior.mean_strength, masses)
        moves = family.coloured(draw.factor, draw.noise).reshape(params.offsets.shape)
        shares = nan_if(bad, draw.shares[0] if masses else params.class_prior)
        offsets = params.offsets + params.factor.support.extend(moves)
        model = replace(params, offsets=offsets, factor=draw.factor, class_prior=shares)
        return model, watched(model)

    keys = jax.random.split(quick_key(key), (schedule.num_chains, schedule.num_draws))
    draws, values = jax.vmap(jax.vmap(one))(keys)
    return draws, Info(*diagnose(values, bad), ExactPrior.of(posterior), schedule)
