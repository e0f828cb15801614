"""What a value of `covariance=` has to say about itself."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from typing import ClassVar, Literal

from jax import Array

from gdajax._base.origin import Origin
from gdajax._base.rows import Chunk, Rows
from gdajax.covariance import Covariance, FullCovariance, Moments, StoredCovariance
from gdajax.covariance.diagonal import DiagonalCovariance
from gdajax.covariance.spherical import SphericalCovariance
from gdajax.kinds.ties import Ties

type Route = Callable[[Origin, Moments], Covariance]
"""A pytree that builds covariances from the rows that it holds, given their diagonal `Moments`."""

type Statistics = Literal["full", "diagonal", "spherical"]

# What a kind may declare, each with the subject of the sentence that refuses one which does not.
FEATURES = {"em": "EM fits", "bayes": "Bayesian fits", "train": "Training runs"}
FEATURES |= {"p_values": "P-values", "from_moments": "Given moments", "rescaling": "Rescalings"}
STRUCTURES: dict[str, type[StoredCovariance]] = {
    "full": FullCovariance,
    "diagonal": DiagonalCovariance,
    "spherical": SphericalCovariance,
}


class Kind(ABC):
    """A family of covariance matrices, as a value for `covariance=`. A subclass must be hashable.

    Every kind works in `fit`, `summarize`, `estimate`, scoring, leave-one-out and the criteria.
    """

    statistics: Statistics
    """What it keeps of the rows: `"full"` matrices, the `"diagonal"`, or a `"spherical"` mean."""
    supports: ClassVar[Collection[str]] = ()
    """Which of these hold for it: `"em"`, `"bayes"`, `"train"`, `"p_values"`, `"from_moments"`
    and `"rescaling"`. The calls that need another refuse it."""
    plain: ClassVar[bool] = False
    """Whether the estimate is the statistics as they are, so that closed forms apply."""
    compact: ClassVar[bool] = False
    """Whether the estimate has a smaller structure than the statistics."""

    @abstractmethod
    def constrain(self, moments: Moments) -> Covariance:
        """The most likely covariances of this kind, given the unconstrained ones in `moments`.

        Unless the kind is `compact`, they have the structure of `moments.covariance`.
        """

    @abstractmethod
    def num_parameters(self, width: Array, count: Array) -> Array:
        """The free parameters of `count` covariances over `width` columns, elementwise."""

    def total_parameters(self, width: Array, counts: Array) -> Array:
        """The same for the numbers of covariances `(..., K)` that the classes have."""
        return self.num_parameters(width, counts.sum(-1))

    def ties(self) -> Ties | None:
        """A constraint to apply last: after any regularizer or fallback, over the kept columns."""
        return None

    def check(self, num_classes: int, shared: bool) -> None:  # noqa: B027
        """Raise if the kind has no meaning for so many classes, or with this value of `shared`."""

    @property
    def affine(self) -> bool:
        """Whether the estimate is the same in any basis."""
        return self.plain

    @property
    def separable(self) -> bool:
        """Whether the estimate of a class rests on its own rows alone."""
        return self.plain

    def route(self, rows: Rows, shared: bool) -> Route | None:
        """A way to the estimate from these rows, if that is better than by the statistics."""
        return None

    @property
    def structure(self) -> type[StoredCovariance]:
        """The class that holds the statistics."""
        return STRUCTURES[self.statistics]

    def stats_size(self, rows: Rows | Chunk, shared: bool) -> int:
        """The number of elements in the statistics of these rows."""
        entries: int = rows.x.shape[1] ** self.structure.axes
        return rows.num_classes * rows.x.shape[1] + (1 if shared else rows.num_classes) * entries
