"""The step to which each column's values were rounded when they were recorded."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float

from gdajax._kernels.arithmetic import take

SAMPLE = 256
# Values are on a grid if every gap between neighbours is this near a whole number of steps.
SLACK = 0.02
# Chance must be unlikely to pass that test, so it takes this many gaps, counting those of ties.
LEAST_GAPS = 6


def recording_steps(x: Float[Array, "n d"], live: Bool[Array, " n"]) -> Float[Array, " d"]:
    """The least gap between a column's values if they lie on a grid of that step, and else 0.

    It reads an even sample of the `live` rows, and passes over NaN cells.
    """
    count = min(len(x), SAMPLE)
    ranks = jnp.cumsum(live, dtype=jnp.int32)
    spacing = jnp.maximum(ranks[-1] / np.float32(count), 1)
    wanted = 1 + (jnp.arange(count, dtype=np.float32) * spacing).astype(jnp.int32)
    rows = jnp.minimum(jnp.searchsorted(ranks, wanted), len(x) - 1)
    values = jnp.where((wanted <= ranks[-1])[:, None], take(lax.stop_gradient(x), rows), jnp.nan)
    gaps = jnp.diff(jnp.sort(values, 0), axis=0)
    # Equal readings differ by this much if arithmetic, such as a change of unit, came between.
    noise = 8 * jnp.finfo(jnp.float32).eps * jnp.nanmedian(jnp.abs(values), 0, keepdims=True)
    steps = jnp.min(gaps, 0, where=gaps > noise, initial=jnp.inf)
    multiples = gaps / steps[None]
    off = jnp.abs(multiples - jnp.round(multiples)) > SLACK
    on_grid = ~off.any(0) & ((gaps >= 0).sum(0) >= LEAST_GAPS) & (steps < jnp.inf)
    return jnp.where(on_grid, steps, 0)
