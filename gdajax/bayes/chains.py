"""What the samplers share in running their chains: the counts of steps, and the progress bar."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from gdajax._base.checks import check_count, check_flag, check_memory
from gdajax._base.programs import is_traced

# An eager run returns to Python this often, for the progress bar and for Ctrl-C.
STEPS_PER_CALL = 25


class Drawable(Protocol):
    """A prior that has all its numbers, as a pytree."""

    @property
    def from_rows(self) -> bool:
        """Whether the data set any of them."""

    def draw(self, key: Array, /) -> Any:
        """One model."""


def over_draws[T](function: Callable[[Any], T], history: Any) -> T:
    """A function of each draw of a history (draw, chain, ...), with leading axes (chain, draw).

    It takes a draw at a time, since it may hold all the rows, or call LAPACK twice at once.
    """
    results: T = jax.tree.map(lambda a: a.swapaxes(0, 1), lax.map(jax.vmap(function), history))
    return results


class Schedule(NamedTuple):
    num_warmup: int
    num_draws: int
    num_chains: int

    @classmethod
    def of(cls, num_warmup: int, num_draws: int, num_chains: int, progress_bar: bool) -> Self:
        check_flag(progress_bar, "progress_bar")
        return cls(
            check_count(num_warmup, "num_warmup", least=0),
            check_count(num_draws, "num_draws", least=4),
            check_count(num_chains, "num_chains"),
        )

    def check_room(self, size: int, dtype: Any) -> None:
        """Refuse more draws of that many numbers than memory holds."""
        count = self.num_chains * self.num_draws
        check_memory(
            f"{count:,} draws of {size:,} numbers",
            4 * count * size,
            dtype,
            "Take fewer draws, use a simpler covariance, or use bayes.fit, which is exact.",
        )

    def record[T](self, history: T, index: Array, draws: T) -> T:
        """The history, with what step `index` drew. Warm-up writes to the first draw's place."""
        place = jnp.maximum(index - self.num_warmup, 0)
        longer: T = jax.tree.map(lambda past, new: past.at[place].set(new), history, draws)
        return longer

    def run[T](self, advance: Callable[[T, int, int], T], chains: T, progress_bar: bool) -> T:
        """The chains after every step, of which `advance(chains, start, stop)` takes some."""
        total = self.num_warmup + self.num_draws
        if is_traced(chains):
            return advance(chains, 0, total)
        from tqdm.auto import tqdm

        with tqdm(total=total, desc="warm-up", disable=not progress_bar) as bar:
            for start in range(0, total, STEPS_PER_CALL):
                stop = min(start + STEPS_PER_CALL, total)
                chains = jax.block_until_ready(advance(chains, start, stop))
                bar.set_description("warm-up" if stop < self.num_warmup else "sampling", False)
                bar.update(stop - start)
        return chains
