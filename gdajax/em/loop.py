"""When an EM fit has settled, and what it reports."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from gdajax._base.faults import warn
from gdajax._base.loop import iterate
from gdajax._kernels.loops import zeros_of
from gdajax.fitting.diagnosis import ConvergenceWarning

# With a regularizer the likelihood can turn, and one small change at the turn means nothing.
QUIET_STEPS = 2
# Rounding can send a settled fit round a cycle. Cycles up to this length are noticed.
LONGEST_CYCLE = 8


class CollapseWarning(UserWarning):
    """A covariance is held at the floor, because the likelihood would shrink it to nothing."""


class Info(NamedTuple):
    """How an EM fit went. With restarts, it describes the run that was kept."""

    log_likelihood: Float[Array, ""]
    """Σ w·log p(x, y) over labelled rows and Σ w·log p(x) over others, at the fitted shares."""
    history: Float[Array, " max_steps"]
    """The log-likelihood after each step. The last value repeats from `num_steps` on."""
    num_steps: Int[Array, ""]
    converged: Bool[Array, ""]
    collapsed: Bool[Array, "k ..."]
    """The covariances that are held at the floor: `(K, M)` for a mixture, else `(K,)`."""
    bic: Float[Array, ""]
    """−2·log_likelihood + p·log Σw for p free parameters; lower is better."""
    aic: Float[Array, ""]
    """−2·log_likelihood + 2·p."""


class Run[S](NamedTuple):
    state: S
    history: Float[Array, "max_steps k"]
    """The objective's terms after each step."""
    num_steps: Array
    quiet: Array
    """How many steps in a row have changed the objective by less than the tolerance."""

    @property
    def converged(self) -> Array:
        return self.quiet >= QUIET_STEPS


def climb[S](
    step: Callable[[Any, S], tuple[S, Array]],
    fixed: Any,
    start: S,
    max_steps: int,
    tolerance: Array,
    rounding: Callable[[S], Array],
) -> Run[S]:
    """Repeat `state, terms = step(fixed, state)` until the sum of the terms settles or is NaN.

    `step` must close over no traced value, and None in `start` stands for a part of the state
    that `step` only writes. A change within `rounding(state)` counts as none, unless it reaches a
    new height. With a tolerance of 0, every step is taken. Derivatives go through those taken.
    """
    step = jax.jit(step)
    blank, terms = zeros_of(step, fixed, start, like=start)

    def where_unread(pick: Callable[[Any, Any], Any], state: S) -> Any:
        return jax.tree.map(pick, start, state, is_leaf=lambda part: part is None)

    def latest(run: Run[S]) -> Array:
        return run.history[jnp.maximum(run.num_steps - 1, 0)]

    def unsettled(run: Run[S]) -> Array:
        return ~run.converged & ~jnp.isnan(latest(run)).any()

    def advance(constants: tuple[Any, Array], run: Run[S]) -> Run[S]:
        fixed, tolerance = constants
        read = where_unread(lambda given, part: None if given is None else part, run.state)
        state, terms = step(fixed, read)
        change, eps = (terms - latest(run)).sum(), jnp.finfo(terms.dtype).eps
        recent = run.history[jnp.maximum(run.num_steps - 1 - jnp.arange(LONGEST_CYCLE), 0)]
        gain = (terms[None] - recent).sum(1).min()
        small = (jnp.abs(change) < tolerance) | ((jnp.abs(change) < rounding(state)) & (gain < eps))
        quiet = jnp.where(small & (tolerance > 0) & (run.num_steps > 0), run.quiet + 1, 0)
        return Run(state, run.history.at[run.num_steps].set(terms), run.num_steps + 1, quiet)

    state = where_unread(lambda given, zeros: zeros if given is None else given, blank)
    run = Run(state, jnp.broadcast_to(terms, (max_steps, len(terms))), jnp.int32(0), jnp.int32(0))
    run, _ = iterate(advance, unsettled, (fixed, tolerance), run, max_steps)
    taken = jnp.arange(max_steps)[:, None] < run.num_steps
    return run._replace(history=jnp.where(taken, run.history, latest(run)[None]))


def warn_of_trouble(info: Info, tolerance: float) -> None:
    """Say if a concrete fit ran out of steps, or if a covariance is held at the floor."""
    if tolerance > 0 and not info.converged:
        warn(
            f"EM did not converge in {int(info.num_steps)} steps. Raise max_steps or tolerance; "
            "info.history shows the progress, and tolerance=0 asks for a fixed number of steps.",
            ConvergenceWarning,
        )
    if len(places := np.argwhere(np.asarray(info.collapsed))):
        k, *m = places[0].tolist()
        which = f"component {m[0]} of class {k}" if m else f"class {k}"
        warn(
            f"The covariance of {which} collapsed and is held at the floor (info.collapsed): the "
            "rows that it fits lie in a subspace, as too few rows or a discrete column do. Use a "
            "regularizer such as Ridge(0.01), a shared covariance, or a simpler model.",
            CollapseWarning,
        )
