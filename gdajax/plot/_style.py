"""What all the pictures share: colours, markers, names and the axes."""

from collections.abc import Iterable
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.axes import Axes

# The palette of Okabe and Ito, with the colours that differ most in front.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000", "#F0E442")
# One more than the colours, so that 72 classes get distinct pairs.
MARKERS = ("o", "s", "^", "D", "v", "P", "X", "<", ">")
INK, GREY = "#333333", "#999999"


def colour(k: int) -> str:
    """The colour of class or method number k, for adding your own marks to a picture.

    Example:
        >>> colour(0)
        '#0072B2'
    """
    return COLOURS[k % len(COLOURS)]


def marker(k: int) -> str:
    """The marker of class or method number k.

    Example:
        >>> marker(1)
        's'
    """
    return MARKERS[k % len(MARKERS)]


def axes_or_new(ax: Axes | None) -> Axes:
    """The given axes, or those of a new figure."""
    if ax is None:
        return plt.figure(layout="constrained").add_subplot()
    if not isinstance(ax, Axes):
        raise TypeError(f"ax must be one Matplotlib Axes, not {type(ax).__name__}.")
    return ax


def check_names(names: Iterable[Any] | None, count: int, word: str) -> list[str]:
    """The option `{word}_names` as strings; by default "{word} 0", "{word} 1" and so on."""
    if names is None:
        return [f"{word} {i}" for i in range(count)]
    listed = [names] if isinstance(names, str) else [str(name) for name in names]
    if len(listed) != count:
        raise ValueError(f"{word}_names must hold {count} names, not {len(listed)}.")
    return listed


def add_legend(ax: Axes, wanted: bool) -> None:
    """A legend of everything that is labelled, in columns of at most 12."""
    if wanted and (labels := ax.get_legend_handles_labels()[1]):
        ax.legend(fontsize="small", ncols=-(-len(labels) // 12))
