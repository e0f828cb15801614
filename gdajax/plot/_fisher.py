"""Rows in Fisher's discriminant coordinates."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import NDArray

from gdajax._base.arrays import Data
from gdajax.models import Calibrated, Params, gaussian_fit
from gdajax.models.construction import from_moments
from gdajax.plot._outlines import Floats, exact_means
from gdajax.plot._plane import check_drawable, check_labels
from gdajax.plot._regions import MASS, decision_regions
from gdajax.plot._style import GREY, add_legend, axes_or_new, check_names, colour, marker
from gdajax.scoring.fisher import fisher_basis, project

# A curve is drawn this many standard deviations to either side of its mean.
REACH = 4.0


def _chosen(coordinates: int | Sequence[int] | None, available: list[int]) -> list[int]:
    if not available:
        raise ValueError("The class means are all equal, so no direction separates them.")
    chosen = available[:2] if coordinates is None else np.atleast_1d(np.array(coordinates)).tolist()
    if len(chosen) not in (1, 2) or len([i for i in available if i in chosen]) != len(chosen):
        raise ValueError(f"coordinates must be one or two of {available}, not {coordinates!r}.")
    return [int(i) for i in chosen]


def _histograms(
    ax: Axes,
    params: Params,
    centres: Floats,
    values: Floats,
    labels: NDArray[Any] | None,
    class_names: list[str],
) -> None:
    """Each class's rows and its density, both with the area π_k, so curves cross at a boundary."""
    finite, prior = np.isfinite(values), np.asarray(params.class_prior)
    edges = np.histogram_bin_edges(values[finite], np.clip(int(2 * len(values) ** 0.5), 5, 60))

    def bars(chosen: NDArray[np.bool_], area: float, shade: str) -> None:
        if chosen.any():
            heights = area * np.histogram(values[chosen], edges, density=True)[0]
            ax.stairs(heights, edges, fill=True, color=shade, alpha=0.35)

    if labels is None:
        bars(finite, 1, GREY)
    steps = np.linspace(-REACH, REACH, 161)
    for k in np.flatnonzero(np.asarray(params.present)).tolist():
        if labels is not None:
            bars(finite & (labels == k), prior[k], colour(k))
        density = prior[k] * np.exp(-(steps**2) / 2) / np.sqrt(2 * np.pi)
        style: dict[str, Any] = {"color": colour(k), "marker": marker(k), "label": class_names[k]}
        ax.plot(centres[k] + steps, density, markevery=[len(steps) // 2], **style)
    ax.set_ylim(bottom=0)


def projection(
    params: Params | Calibrated,
    x: Data,
    y: Data | None = None,
    *,
    ax: Axes | None = None,
    coordinates: int | Sequence[int] | None = None,
    mass: float | Sequence[float] | None = MASS,
    class_names: Iterable[Any] | None = None,
    legend: bool = True,
) -> Axes:
    """The rows in one or two of Fisher's coordinates, in which every class is a standard normal.

    Two coordinates give a scatter plot, over the regions of the rule that uses these two alone. One
    gives histograms under the curves π_k·N(m_k, 1). Each axis title has that coordinate's share of
    the variance between classes.

    Args:
        params: a model with a shared covariance.
        x: rows `(n, d)`.
        y: their labels `(n,)`. Without them the rows are grey.
        ax: the axes to draw on; by default those of a new figure.
        coordinates: one or two columns of `project(params, x)`, counted from 0. By default the
            first two, or the only one.
        mass: the share of a class inside its circle; None for no circles.
        class_names: K names for the legend.
        legend: whether to add one.

    Example:
        >>> import gdajax as gda
        >>> params = gda.from_moments([[0.0, 0.0], [3.0, 1.0]], np.eye(2), shared=True)
        >>> projection(params, [[0.0, 0.0], [3.0, 1.0]], [0, 1]).get_xlabel()
        'Fisher coordinate 0 (100%)'
    """
    check_drawable(params)
    params = gaussian_fit(params, shared=True)
    basis = fisher_basis(params)
    chosen = _chosen(coordinates, np.flatnonzero(np.asarray(basis.scaling).any(0)).tolist())
    shares = np.asarray(basis.explained_ratio)
    titles = [f"Fisher coordinate {i} ({shares[i]:.0%})" for i in chosen]
    classes = check_names(class_names, params.num_classes, "class")
    rows, centres = (np.asarray(project(params, v))[..., chosen] for v in (x, exact_means(params)))
    if rows.ndim != 2:
        raise ValueError(f"x must have shape (n, {params.num_features}), not {np.shape(x)}.")

    if len(chosen) == 1:
        labels = check_labels(y, len(rows), params.num_classes)
        ax = axes_or_new(ax)
        _histograms(ax, params, centres[:, 0], rows[:, 0], labels, classes)
        ax.set(xlabel=titles[0], ylabel="prior × density")
        add_legend(ax, legend)
        return ax

    flat = from_moments(
        centres, 1.0, class_prior=params.class_prior, covariance="spherical", shared=True
    )
    flat = replace(flat, counts=params.counts)  # A class that had no rows stays absent.
    ax = decision_regions(
        flat, rows, y, ax=ax, mass=mass, class_names=classes, feature_names=titles, legend=legend
    )
    ax.set_aspect("equal")
    return ax
