"""A classifier in the plane of two features: regions, ellipses and the boundaries of draws."""

from collections.abc import Hashable, Iterable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import to_rgba
from matplotlib.patches import PathPatch, Polygon

from gdajax._base.arrays import Data
from gdajax._base.checks import check_count
from gdajax.bayes.averaging import ensemble_of
from gdajax.models import Linear, Model, uncalibrated
from gdajax.plot._contours import borders, regions
from gdajax.plot._outlines import Floats, Outline, outlines
from gdajax.plot._plane import Grid, Plane, check_drawable, limits_around
from gdajax.plot._style import GREY, INK, add_legend, axes_or_new, check_names, colour
from gdajax.scoring.decisions import conditional_risk, loss_matrix
from gdajax.scoring.scores import log_posterior

MASS, RESOLUTION = 0.95, 200
TINT = 0.18
HATCHES = ("///", "\\\\\\", "...", "xxx", "---", "|||")


def _grid(
    model: Model, plane: Plane, drawn: list[Outline], limits: Data | None, resolution: int
) -> Grid:
    """A grid over the limits, or else over the rows and the ellipses."""
    if limits is None:
        framed = drawn if drawn or len(plane.points) else outlines(model, plane.columns, MASS)
        limits = limits_around(np.concatenate([plane.points, *(one.vertices for one in framed)]))
    return Grid.of(limits, resolution)


def _merits(
    model: Model, grid: Grid, plane: Plane, loss: Data | None, class_prior: Data | None
) -> Floats:
    """A score for each action, on a log scale, where it is close to linear across a border."""
    if loss is None:
        return grid.evaluate(partial(log_posterior, class_prior=class_prior), model, plane.columns)
    costs = np.asarray(loss_matrix(model, loss), float)
    costs = costs - costs.min(initial=0, where=np.isfinite(costs))
    risk = partial(conditional_risk, loss=costs, class_prior=class_prior)
    with np.errstate(divide="ignore"):
        return -np.log(grid.evaluate(risk, model, plane.columns))


def _action_names(given: Iterable[Any] | None, count: int, class_names: list[str]) -> list[str]:
    names = check_names(given, count, "action")
    if given is None and count >= len(class_names):
        names[: len(class_names)] = class_names
    return names


def _shade(
    ax: Axes, grid: Grid, scores: Floats, class_names: list[str], action_names: list[str]
) -> None:
    """Regions and their borders. Action k has the colour of class k, if every class has one."""
    coloured = len(class_names) if len(action_names) >= len(class_names) else 0
    for action, path in regions(grid, scores).items():
        name = action_names[action]
        style: dict[str, Any] = {"facecolor": to_rgba(colour(action), TINT)}
        if action >= coloured:
            hatch = HATCHES[(action - coloured) % len(HATCHES)]
            style = {"facecolor": to_rgba(GREY, TINT), "edgecolor": GREY, "hatch": hatch}
        label = None if action < coloured and name == class_names[action] else name
        ax.add_artist(PathPatch(path, linewidth=0, label=label, gid=f"region-{action}", **style))
    lines = LineCollection(borders(grid, scores), colors=INK, linewidths=1, gid="borders")
    ax.add_collection(lines, autolim=False)
    grid.frame(ax)


def _outline(ax: Axes, drawn: list[Outline], style: dict[str, Any]) -> None:
    for label, weight, vertices in drawn:
        ellipse = Polygon(vertices, edgecolor=colour(label), fill=False, gid=f"ellipse-{label}")
        ellipse.set(linewidth=0.6 + weight, zorder=4)
        ellipse.set(**style)
        ax.add_patch(ellipse)


def decision_regions(
    model: Model,
    x: Data | None = None,
    y: Data | None = None,
    *,
    ax: Axes | None = None,
    features: Sequence[Hashable] | None = None,
    loss: Data | None = None,
    class_prior: Data | None = None,
    mass: float | Sequence[float] | None = MASS,
    limits: Data | None = None,
    resolution: int = RESOLUTION,
    class_names: Iterable[Any] | None = None,
    feature_names: Iterable[Any] | None = None,
    action_names: Iterable[Any] | None = None,
    legend: bool = True,
) -> Axes:
    """Where each class is chosen, with the classes' ellipses and, if given, the rows.

    A model of more than two features is shown by its exact marginal: the rule that it would follow
    if only these two were observed.

    Args:
        model: any model.
        x: rows `(n, d)` to draw. One with NaN in either feature is left out.
        y: their labels `(n,)`. Without them the rows are grey.
        ax: the axes to draw on; by default those of a new figure.
        features: two columns, by name or else by number; by default the first two.
        loss: a matrix `(actions, K)`, to show the regions of `decide`. Actions beyond the K classes
            are hatched, as all are if there are fewer than K.
        class_prior: `(K,)`, in place of the model's.
        mass: the share of a class inside its ellipse, as in `ellipses`; None for no ellipses.
        limits: `((left, right), (bottom, top))`; by default around the rows and the ellipses.
        resolution: the grid points on each axis. A region that falls between them is missed.
        class_names: K names for the legend.
        feature_names: d names for the axes; by default those of the dataframe of the fit.
        action_names: a name for each row of `loss`.
        legend: whether to add one.

    Example:
        >>> import gdajax as gda
        >>> params = gda.from_moments([[0.0, 0.0], [3.0, 1.0]], [np.eye(2), 2 * np.eye(2)])
        >>> ax = decision_regions(params, class_names=["healthy", "ill"])
        >>> [text.get_text() for text in ax.get_legend().get_texts()]
        ['healthy', 'ill']
    """
    plane = Plane.of(model, x, y, features, feature_names)
    classes = check_names(class_names, model.num_classes, "class")
    linear = isinstance(uncalibrated(model), Linear)
    drawn = [] if mass is None or linear else outlines(model, plane.columns, mass)
    grid = _grid(model, plane, drawn, limits, resolution)
    scores = _merits(model, grid, plane, loss, class_prior)
    actions = _action_names(action_names, scores.shape[-1], classes)

    ax = axes_or_new(ax)
    plane.draw(ax, classes, model.present)
    _outline(ax, drawn, {})
    _shade(ax, grid, scores, classes, actions)
    add_legend(ax, legend)
    return ax


def ellipses(
    model: Model,
    *,
    ax: Axes | None = None,
    features: Sequence[Hashable] | None = None,
    mass: float | Sequence[float] = MASS,
    **style: Any,
) -> Axes:
    """The ellipse that holds `mass` of each class's probability in two features, and nothing else.

    It lies at the squared Mahalanobis distance −2·log(1 − mass) for a Gaussian, and at
    ν·((1 − mass)^(−2/ν) − 1) for a Student t or a conjugate posterior. (A diagonal posterior is a
    product of t densities, which holds only about that much.) A mixture gets an ellipse for each
    component, thicker for a greater weight.

    Args:
        model: a Gaussian, mixture or Student-t model, or a conjugate posterior.
        ax: the axes to draw on; by default those of a new figure.
        features: two columns, by name or else by number; by default the first two.
        mass: a share strictly between 0 and 1, or several.
        style: properties of a Matplotlib patch, such as `linestyle="--"`.

    Example:
        >>> import gdajax as gda
        >>> params = gda.from_moments([[0.0, 0.0], [3.0, 1.0]], [np.eye(2), 2 * np.eye(2)])
        >>> len(ellipses(params, mass=[0.5, 0.95], linestyle="--").patches)
        4
    """
    plane = Plane.of(model, None, None, features, None)
    drawn = outlines(model, plane.columns, mass)
    ax = axes_or_new(ax)
    _outline(ax, drawn, style)
    ax.set(xlabel=ax.get_xlabel() or plane.titles[0], ylabel=ax.get_ylabel() or plane.titles[1])
    ax.autoscale_view()
    return ax


def boundaries(
    draws: Model,
    x: Data | None = None,
    y: Data | None = None,
    *,
    ax: Axes | None = None,
    features: Sequence[Hashable] | None = None,
    num_draws: int = 40,
    loss: Data | None = None,
    class_prior: Data | None = None,
    limits: Data | None = None,
    resolution: int = RESOLUTION,
    class_names: Iterable[Any] | None = None,
    feature_names: Iterable[Any] | None = None,
    action_names: Iterable[Any] | None = None,
    legend: bool = True,
) -> Axes:
    """A faint line for each draw's boundary, over the regions of those draws' mean probabilities.

    The options that are not listed here are those of `decision_regions`.

    Args:
        draws: any model with leading axes, as `bayes.sample`, `mcmc.sample` or
            `simulate.bootstrap` gives it.
        num_draws: how many to show, evenly spaced over all chains.

    Example:
        >>> import gdajax as gda
        >>> shifts = np.array([2.5, 3.0, 3.5])[:, None, None] * np.array([[0, 0], [1, 0]])
        >>> draws = jax.vmap(gda.from_moments, (0, None))(shifts, np.array([np.eye(2)] * 2))
        >>> sum(lines.get_gid() == "draw" for lines in boundaries(draws).collections)
        3
    """
    members = jax.device_get(ensemble_of(draws).members)
    total = len(members.origin.high)
    numbers = np.linspace(0, total - 1, min(check_count(num_draws, "num_draws"), total))
    shown = [jax.tree.map(itemgetter(round(i)), members) for i in numbers]
    for model in shown:
        check_drawable(model)
    plane = Plane.of(shown[0], x, y, features, feature_names)
    classes = check_names(class_names, draws.num_classes, "class")
    grid = _grid(shown[0], plane, [], limits, resolution)

    # Without a loss, probabilities are averaged; with one, risks are, whose logs are −merits.
    sign, lines = 1 if loss is None else -1, []
    summed: Floats = np.array(-np.inf)
    for model in shown:
        merits = _merits(model, grid, plane, loss, class_prior)
        summed = np.logaddexp(summed, sign * merits)
        lines.append(borders(grid, merits))

    actions = _action_names(action_names, summed.shape[-1], classes)
    ax = axes_or_new(ax)
    plane.draw(ax, classes, members.present.any(0))
    opacity = np.clip(4 / len(shown), 0.02, 0.3)
    for own in lines:
        faint = LineCollection(own, colors=INK, linewidths=0.6, alpha=opacity, gid="draw")
        ax.add_collection(faint, autolim=False)
    _shade(ax, grid, sign * summed, classes, actions)
    add_legend(ax, legend)
    return ax
