"""The truths of a study: one, several by name, or a grid of factors."""

import itertools
import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from gdajax.simulate.results import Columns
from gdajax.simulate.scenarios import Scenario
from gdajax.simulate.sources import Truth


class Grid(NamedTuple):
    """What `grid` gives: a truth for each setting, and the factors' levels there."""

    truths: tuple[Truth | Scenario, ...]
    factors: Columns

    def __repr__(self) -> str:
        return f"Grid({len(self.truths)} settings of {', '.join(self.factors)})"


type Truths = Truth | Scenario | Grid | Mapping[Any, Truth | Scenario]


def grid(build: Callable[..., Truth | Scenario], /, **factors: Iterable[Any]) -> Grid:
    """A design for `study`: the truth `build(**levels)` at every combination of the factors.

    The first factor varies slowest. The truths may differ in their features and classes.

    Args:
        build: a function that takes each factor by its name, and gives a truth or a `Scenario`.
        factors: each one's levels. With a mapping, `build` gets the values and the results show
            the keys.

    Example:
        >>> from gdajax.simulate import friedman_setting
        >>> grid(friedman_setting, name=["equal-spherical"], num_features=[6, 10])
        Grid(2 settings of name, num_features)
    """
    if not callable(build) or not factors:
        raise TypeError("grid takes a function, and the levels of its parameters by keyword.")
    levels = {name: _levels(name, given) for name, given in factors.items()}
    places = np.array([*itertools.product(*(range(len(values)) for _, values in levels.values()))])
    columns = {name: levels[name][0][at] for name, at in zip(levels, places.T, strict=True)}
    settings = ({n: levels[n][1][at] for n, at in zip(levels, row, strict=True)} for row in places)
    return Grid(tuple(build(**setting) for setting in settings), columns)


def _levels(name: str, given: Any) -> tuple[NDArray[Any], list[Any]]:
    """The labels and the values of a factor's levels."""
    if isinstance(given, np.ndarray | jax.Array):
        given = given.tolist()
    if isinstance(given, str) or not isinstance(given, Iterable):
        given = [given]
    keys = list(given)
    values = list(given.values()) if isinstance(given, Mapping) else keys
    numeric = all(isinstance(key, numbers.Real | np.bool_) for key in keys)
    labels = np.array(keys if numeric else [str(key) for key in keys])
    if not keys or len(np.unique(labels)) < len(labels):
        raise ValueError(f"{name} must have one or more different levels, not {labels.tolist()}.")
    return labels, values


def settings_of(truths: Truths) -> tuple[tuple[Any, ...], Columns | None]:
    """Every truth, and the columns that tell them apart; None for a single truth."""
    if isinstance(truths, Mapping):
        truths = grid(lambda truth: truth, truth=truths)
    return (truths.truths, truths.factors) if isinstance(truths, Grid) else ((truths,), None)
