"""What keeps the model functions right inside a larger model, where the rows may be latent."""

import contextlib
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax import Array

from gdajax._base.programs import is_traced
from gdajax.bayes.read_outs import read_outs
from gdajax.mcmc import priors

# A sampler compares log-densities, and needs them to about this.
COARSEST_DENSITY = 0.02


def at_once(*arguments: Any) -> Any:
    """A context that keeps work on concrete arguments out of the sampler's compiled loop."""
    return contextlib.nullcontext() if is_traced(arguments) else jax.ensure_compile_time_eval()


@jax.custom_jvp
def _as_data(value: Array) -> Array:
    return value


@_as_data.defjvp
def _refuse_derivative(*_: Any) -> NoReturn:
    raise ValueError(
        "These rows depend on a latent quantity, and a default prior is scaled from the rows, so "
        "it would move with that quantity. State the prior in full, as in "
        "mcmc.Prior(means=Normal(...), covariances=mcmc.LKJ(scales=HalfNormal(...))) or "
        "bayes.Prior(mean=..., scale=..., mean_strength=...)."
    )


def refuse_moving_prior(prior: priors.AnyPrior | None, *data: Any) -> None:
    """If the data scale the prior, raise as soon as a sampler differentiates through them.

    Tracing alone shows nothing, since rows that are fixed are traced under `jit` too.
    """
    if priors.scales_from_rows(prior):
        for leaf in jax.tree.leaves(data):
            if is_traced(leaf) and jnp.issubdtype(leaf.dtype, jnp.floating):
                _as_data(leaf)


def _is_seeded() -> bool:
    """Whether a `seed` handler is in force. In a sampler, `prng_key` alone gives a stand-in."""
    requests: list[dict[str, Any]] = []
    with numpyro.handlers.block(hide_fn=requests.append):
        numpyro.prng_key()
    return requests[0]["kwargs"]["rng_key"] is not None


def add_reference(log_likelihood: Array) -> None:
    """The rest of the likelihood: its value at the reference, from which the model measures it.

    If that is a constant so large that its rounding would hide the rest, it is left out of runs
    that are not seeded. Those are a sampler's; an ELBO's run is seeded.
    """
    if not is_traced(log_likelihood):
        size = abs(np.asarray(log_likelihood)) * jnp.finfo(log_likelihood.dtype).eps
        if size > COARSEST_DENSITY and not _is_seeded():
            log_likelihood = jnp.zeros_like(log_likelihood)
    numpyro.factor("reference_likelihood", log_likelihood)


def record(model: Any) -> None:
    """Make a model's read-outs deterministic sites."""
    for name, value in read_outs(model).items():
        numpyro.deterministic(name, value)
