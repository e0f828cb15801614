"""What NUTS adds to the diagnostics of any sampler."""

from jax import Array
from jaxtyping import Bool, Float, Int

from gdajax import bayes
from gdajax._base.pytree import pytree

MOST_SATURATED = 0.01


@pytree
class Info(bayes.Info):
    """How a run of NUTS went. To pass, no draw may diverge, and at most 1% of trees saturate."""

    diverging: Bool[Array, "*batch chain draw"]
    saturated: Bool[Array, "*batch chain draw"]
    """Whether the trajectory reached `max_tree_depth`."""
    num_steps: Int[Array, "*batch chain draw"]
    """The gradients that each draw took."""
    accept_prob: Float[Array, "*batch chain draw"]
    energy: Float[Array, "*batch chain draw"]
    step_size: Float[Array, "*batch chain"]
    strength: Float[Array, "*batch chain draw"] | None
    """The draws of s, under a `Hierarchical` prior."""

    @property
    def num_divergent(self) -> Int[Array, "*batch"]:
        return self.diverging.sum((-2, -1))

    @property
    def num_saturated(self) -> Int[Array, "*batch"]:
        return self.saturated.sum((-2, -1))

    def _passes(self) -> list[Array]:
        most = MOST_SATURATED * self.schedule.num_chains * self.schedule.num_draws
        return [*super()._passes(), self.num_divergent == 0, self.num_saturated <= most]

    def _complaints(self) -> list[str]:
        return [
            *super()._complaints(),
            f"{self.num_divergent} draws diverged: raise target_accept_prob, or use a firmer prior",
            f"{self.num_saturated} trees reached max_tree_depth: raise it",
        ]

    def _figures(self) -> str:
        counts = f"num_divergent={self.num_divergent}, num_saturated={self.num_saturated}"
        return f"{super()._figures()}, {counts}"

    def by_draw(self) -> tuple[dict[str, Array], dict[str, Array]]:
        return {} if self.strength is None else {"strength": self.strength}, {
            "diverging": self.diverging,
            "reached_max_treedepth": self.saturated,
            "n_steps": self.num_steps,
            "acceptance_rate": self.accept_prob,
            "energy": self.energy,
        }
