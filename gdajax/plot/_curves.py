"""Learning curves."""

from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import NullLocator

from gdajax.plot._performance import METRIC_TITLES, MOST_TICKS
from gdajax.plot._style import INK, add_legend, axes_or_new, colour, marker
from gdajax.simulate import ErrorRate, Study

type Floor = ErrorRate | float
MOST_PANELS = 64
PANEL_INCHES = 3.0, 2.3


def learning_curves(
    study: Study,
    *,
    ax: Axes | None = None,
    metric: str = "error",
    methods: Sequence[str] | None = None,
    bayes_error: Floor | Sequence[Floor] | None = None,
    legend: bool = True,
) -> Axes:
    """Each method's mean against the training size, with bars of two Monte Carlo standard errors.

    A hollow marker warns that some fits of that size failed, or fell back on shrinkage.

    A study of several truths gets a panel for each setting, and the first is returned. On a given
    `ax`, each setting gets a line style. `study.where` picks some of them.

    Args:
        study: from `simulate.study`.
        ax: the axes to draw on; by default those of a new figure.
        metric: the name of one of the study's metrics.
        methods: the names of those to draw. A method has the same colour in any selection.
        bayes_error: a number, or the result of `simulate.bayes_error`, for a dashed line; or a
            list with one for each setting.
        legend: whether to add one.

    Example:
        >>> errors, none = np.array([[[0.3, 0.4], [0.2, 0.2]]]), np.zeros((1, 2, 2), bool)
        >>> study = Study(("qda",), (10, 100), {"error": errors}, failed=none, shrunk=none)
        >>> learning_curves(study, bayes_error=0.15).get_ylabel()
        'error rate'
    """
    if not isinstance(study, Study):
        raise TypeError(f"Expected the Study from simulate.study, not {type(study).__name__}.")
    shown = study.methods if methods is None else [methods] if isinstance(methods, str) else methods
    if unknown := [name for name in shown if name not in study.methods]:
        raise ValueError(f"The study has the methods {list(study.methods)}, not {unknown[0]!r}.")
    study.mean(metric)  # It raises for an unknown metric, before there is a figure.
    settings = _settings(study)
    floors = _floors(bayes_error, len(settings))
    apart = ax is None and len(settings) > 1
    panels = _panels(study, len(settings)) if apart else [axes_or_new(ax)] * len(settings)
    for number, (title, one) in enumerate(settings):
        panel, overlaid = panels[number], len(settings) > 1 and not apart
        # Each further setting has one more dot between its dashes.
        dashes = (0, (5, 1.5, *[1, 1.5] * (number - 1))) if overlaid and number else "-"
        for name in shown:
            _curve(panel, one, name, metric, dashes, f"{name}, {title}" if overlaid else name)
        if floors[number] is not None:
            label = None if overlaid and number else "Bayes error"
            panel.axhline(floors[number], color=INK, linestyle="--", linewidth=1, label=label)
        panel.set(xscale="log", xlabel="training rows", ylabel=METRIC_TITLES.get(metric, metric))
        if apart:
            panel.set_title(title.replace(", ", "\n"), fontsize="small")
        if len(study.sizes) <= (MOST_TICKS // 2 if apart else MOST_TICKS):
            panel.set_xticks(sorted(study.sizes), [f"{size:,}" for size in sorted(study.sizes)])
            panel.xaxis.set_minor_locator(NullLocator())
    if (study.failed | study.shrunk)[
        ..., [study.methods.index(name) for name in shown], :, :
    ].any():
        style: Any = {"color": INK, "mfc": "white", "markersize": 5}
        panels[0].plot([], [], "o", label="some fits failed or shrunk", **style)
    if apart and legend:
        entries = panels[0].get_legend_handles_labels()
        panels[0].figure.legend(*entries, loc="outside lower center", ncols=4, fontsize="small")
    add_legend(panels[0], legend and not apart)
    return panels[0]


def _settings(study: Study) -> list[tuple[str, Study]]:
    """Each one's description, and its own results."""
    if not study.factors:
        return [("", study)]
    rows = zip(*(levels.tolist() for levels in study.factors.values()), strict=True)
    settings = [dict(zip(study.factors, row, strict=True)) for row in rows]
    return [(", ".join(map(_described, one.items())), study.where(**one)) for one in settings]


def _described(factor: tuple[str, Any]) -> str:
    name, level = factor
    return level if isinstance(level, str) else f"{name} = {level:g}"


def _floors(given: Any, count: int) -> list[Any]:
    single = given is None or isinstance(given, ErrorRate) or not hasattr(given, "__len__")
    floors = [given] * count if single or getattr(given, "ndim", 1) == 0 else list(given)
    if len(floors) != count:
        raise ValueError(f"bayes_error must be one number, or one for each of {count} settings.")
    values = (floor.value if isinstance(floor, ErrorRate) else floor for floor in floors)
    return [None if value is None else float(value) for value in values]


def _panels(study: Study, count: int) -> list[Axes]:
    """The last factor goes across, unless it has too many levels for that."""
    if count > MOST_PANELS:
        raise ValueError(
            f"The study has {count} settings. Pick up to {MOST_PANELS} by study.where."
        )
    across = len(np.unique([*(study.factors or {}).values()][-1]))
    across = across if 1 < across <= 5 else min(count, 4)
    down = -(-count // across)
    size = PANEL_INCHES[0] * across, PANEL_INCHES[1] * down + 0.5
    figure = plt.figure(figsize=size, layout="constrained")
    return [figure.add_subplot(down, across, number + 1) for number in range(count)]


def _curve(ax: Axes, study: Study, name: str, metric: str, dashes: Any, label: str) -> None:
    i, order, sizes = study.methods.index(name), np.argsort(study.sizes), np.sort(study.sizes)
    means, errors = study.mean(metric)[i, order], study.standard_error(metric)[i, order]
    style: dict[str, Any] = {"color": colour(i), "marker": marker(i), "markersize": 5}
    ax.errorbar(sizes, means, 2 * errors, linestyle="none", color=colour(i), linewidth=1)
    ax.plot(sizes, means, label=label, linestyle=dashes, **style)
    if (hollow := (study.failed | study.shrunk)[i, order].any(-1)).any():
        ax.plot(sizes[hollow], means[hollow], ls="none", mfc="white", gid="hollow", **style)
