"""mclust's fourteen kinds, which tie the volumes, shapes or orientations of the covariances."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax import Array

from gdajax.covariance import Covariance, Moments
from gdajax.kinds.base import Kind, Statistics
from gdajax.kinds.ties import EQUAL, VARIABLE, Ties, letters_of

CODES: tuple[str, ...] = ("EII", "VII", "EEI", "VEI", "EVI", "VVI")
CODES += ("EEE", "VEE", "EVE", "VVE", "EEV", "VEV", "EVV", "VVV")

PLAIN_CODES: dict[str, tuple[Statistics, bool]] = {
    "EII": ("spherical", True),
    "VII": ("spherical", False),
    "EEI": ("diagonal", True),
    "VVI": ("diagonal", False),
    "EEE": ("full", True),
    "VVV": ("full", False),
}
"""The six that are a structure's name and a value of `shared`."""


@dataclass(frozen=True)
class Eigen(Kind):
    """The kind that a code stands for, or a code for each class."""

    codes: tuple[str, ...]
    by_class: bool = False
    """Whether each code ties only the components of its own class."""

    @property
    def statistics(self) -> Statistics:  # type: ignore[override]
        return "diagonal" if all(code[2] == "I" for code in self.codes) else "full"

    @property
    def supports(self) -> tuple[str, ...]:  # type: ignore[override]
        free = all(code[1] != "I" and code[2] in (code[1], "I") for code in self.codes)
        return "em", *["p_values"] * (not self.by_class), *["rescaling"] * free

    @property
    def affine(self) -> bool:
        return all(code[1:] in ("EE", "VV") for code in self.codes)

    @property
    def separable(self) -> bool:
        return self.by_class

    def constrain(self, moments: Moments) -> Covariance:
        return moments.covariance

    def ties(self) -> Ties:
        return Ties.of(self.codes)

    def check(self, num_classes: int, shared: bool) -> None:
        if shared:
            raise ValueError(not_shared(self.codes if self.by_class else self.codes[0]))
        if self.by_class and len(self.codes) != num_classes:
            raise ValueError(
                f"covariance must be one code, or one for each of the {num_classes} classes, not "
                f"{len(self.codes)}."
            )

    def num_parameters(self, width: Any, count: Any) -> Any:
        letters = letters_of(self.codes).T if self.by_class else letters_of(self.codes)[0]
        sizes = width > 0, width - (width > 0), width * (width - 1) // 2
        total: Any = 0
        for letter, size in zip(letters, sizes, strict=True):
            own, common = (np.broadcast_to(letter == one, count.shape) for one in (VARIABLE, EQUAL))
            total = total + size * (count * own + ((count > 0) & common))
        return total

    def total_parameters(self, width: Array, counts: Array) -> Array:
        if not self.by_class:
            return super().total_parameters(width, counts)
        counts = counts.reshape(*counts.shape[:-1], len(self.codes), -1).sum(-1)
        total: Array = self.num_parameters(width[..., None], counts).sum(-1)
        return total


def check_codes(kinds: Any) -> tuple[str, ...]:
    """The codes that a search is asked to try, the simplest first."""
    given = list(CODES) if isinstance(kinds, str) and kinds == "all" else np.ravel(kinds).tolist()
    if not given or any(code not in CODES for code in given):
        raise ValueError(f"kinds must be 'all' or some of {', '.join(CODES)}, not {kinds!r}.")
    return tuple(code for code in CODES if code in given)


def freest_code(codes: Sequence[str]) -> str:
    """The code that ties nothing, and has the statistics that all of these need."""
    return "VVV" if Eigen(tuple(codes)).statistics == "full" else "VVI"


def not_shared(code: object) -> str:
    """The error for a code that comes with `shared`."""
    return f"covariance={code!r} says itself what the classes share, so it takes no shared=."
