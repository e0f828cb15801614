"""How well classifiers do: calibration and tuning scores."""

from collections.abc import Mapping
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

from gdajax import metrics
from gdajax._base.arrays import Data
from gdajax.plot._style import GREY, INK, add_legend, axes_or_new, colour, marker
from gdajax.select import CentroidTuning, FriedmanTuning

# Beyond this many values on an axis, a heat map has no room for its numbers or for every tick.
MOST_TICKS = 8
METRIC_TITLES = {"error": "error rate", "brier": "Brier score", "log_loss": "log-loss"}


def reliability(
    log_p: Data | Mapping[str, Data],
    y: Data,
    *,
    ax: Axes | None = None,
    weights: Data | None = None,
    num_bins: int = 15,
    legend: bool = True,
) -> Axes:
    """A reliability diagram: how often the most probable class is right, against its probability.

    Points under the diagonal are overconfident. A marker's area grows with its bin's share of the
    rows, and the legend gives the expected calibration error (ECE).

    Args:
        log_p: log-posteriors `(n, K)` of held-out rows, or several of them by name.
        y: the true labels `(n,)`.
        ax: the axes to draw on; by default those of a new figure.
        weights: `(n,)`. An integer repeats a row, and 0 deletes it whatever it holds.
        num_bins: the bins of equal width. Empty ones are left out.
        legend: whether to add one.

    Example:
        >>> ax = reliability({"LDA": np.log([[0.9, 0.1], [0.9, 0.1]])}, [0, 1])
        >>> ax.get_legend().get_texts()[0].get_text()
        'LDA (ECE 0.400)'
    """
    named = log_p if isinstance(log_p, Mapping) else {None: log_p}
    if not named:
        raise ValueError("log_p is an empty mapping, so there is nothing to draw.")
    curves: list[tuple[Any, ...]] = []
    for name, scores in named.items():
        bins = metrics.reliability(scores, y, weights=weights, num_bins=num_bins)
        error = float(metrics.calibration_error(scores, y, weights=weights, num_bins=num_bins))
        if np.isnan(error):
            raise ValueError(
                f"Some row of {name or 'log_p'} holds no probabilities. Give it weight 0 to leave "
                "it out."
            )
        points = np.array([bins.confidence, bins.accuracy, bins.share])
        label = f"ECE {error:.3f}" if name is None else f"{name} (ECE {error:.3f})"
        curves.append((label, *points[:, points[2] > 0]))

    ax = axes_or_new(ax)
    ax.axline((0, 0), (1, 1), color=GREY, linestyle="--", linewidth=1)
    for i, (label, confidence, accuracy, share) in enumerate(curves):
        style: dict[str, Any] = {"color": colour(i), "marker": marker(i)}
        ax.plot(confidence, accuracy, linewidth=1.2, markersize=3, label=label, **style)
        ax.scatter(confidence, accuracy, 9 + 300 * share, alpha=0.8, linewidths=0, **style)
    ax.set(xlim=(-0.04, 1.04), ylim=(-0.04, 1.04), aspect="equal")
    ax.set(xlabel="probability of the chosen class", ylabel="share that is right")
    add_legend(ax, legend)
    return ax


def _heat_map(ax: Axes, info: FriedmanTuning, title: str, colorbar: bool) -> None:
    pooling, shrinkage = np.asarray(info.pooling_grid), np.asarray(info.shrinkage_grid)
    scores = np.asarray(info.scores)[np.ix_(pooling.argsort(), shrinkage.argsort())]
    pooling, shrinkage = np.sort(pooling), np.sort(shrinkage)
    shades = matplotlib.colormaps["cividis_r"].with_extremes(bad="white")
    image = ax.imshow(np.ma.masked_invalid(scores), shades, origin="lower", aspect="auto")
    for axis, values in ((ax.xaxis, shrinkage), (ax.yaxis, pooling)):
        ticks = np.arange(0, len(values), -(-len(values) // MOST_TICKS))
        axis.set_ticks(ticks, [f"{value:.3g}" for value in values[ticks]])
    if max(scores.shape) <= MOST_TICKS:
        brightness = np.asarray(image.to_rgba(np.ma.masked_invalid(scores)))[..., :3].mean(-1)
        for row, column in np.ndindex(scores.shape):
            score = float(scores[row, column])
            ink = "white" if brightness[row, column] < 0.45 else "black"
            text = "singular" if np.isnan(score) else f"{score:#.3g}"
            ax.text(column, row, text, color=ink, fontsize="small", ha="center", va="center")
    column = np.abs(shrinkage - float(info.shrinkage)).argmin()
    row = np.abs(pooling - float(info.pooling)).argmin()
    box: dict[str, Any] = {"fill": False, "linewidth": 2.5, "clip_on": False, "zorder": 3}
    ax.add_artist(
        Rectangle((column - 0.5, row - 0.5), 1, 1, edgecolor="black", gid="chosen", **box)
    )
    ax.set(xlabel="shrinkage γ", ylabel="pooling λ")
    ax.grid(False)
    if colorbar:
        ax.figure.colorbar(image, ax=ax, label=title)


def _threshold_curve(ax: Axes, info: CentroidTuning, title: str) -> None:
    thresholds = np.asarray(info.thresholds)
    order = thresholds.argsort()
    ax.plot(thresholds[order], np.asarray(info.scores)[order], color=colour(0), marker=".")
    ax.axvline(float(info.threshold), color=INK, linestyle="--", linewidth=1, gid="chosen")
    ax.set(xlabel="threshold", ylabel=title)


def tuning(
    info: FriedmanTuning | CentroidTuning,
    *,
    ax: Axes | None = None,
    score_name: str = "leave-one-out score",
    colorbar: bool = True,
) -> Axes:
    """The scores that a tuning compared, with its choice marked.

    `select.tune_friedman` gives a heat map over (γ, λ), in which lighter is better and a pair that
    could not be scored is white. `select.tune_centroids` gives a curve over the threshold.

    Args:
        info: the second part of either function's result.
        ax: the axes to draw on; by default those of a new figure.
        score_name: what to call the score.
        colorbar: whether a heat map gets one.

    Example:
        >>> grid = np.array([0.0, 1.0])
        >>> info = FriedmanTuning(1.0, 0.0, 0.1, np.array([[0.4, 0.3], [0.1, 0.2]]), grid, grid)
        >>> [text.get_text() for text in tuning(info).texts]
        ['0.400', '0.300', '0.100', '0.200']
    """
    if not isinstance(info, FriedmanTuning | CentroidTuning):
        raise TypeError(
            "Expected the info in `model, info = select.tune_friedman(...)` or tune_centroids, "
            f"not {type(info).__name__}."
        )
    if np.ndim(info.score):
        raise ValueError(f"The tuning has batch axes {np.shape(info.score)}. Draw one at a time.")
    ax = axes_or_new(ax)
    if isinstance(info, FriedmanTuning):
        _heat_map(ax, info, score_name, colorbar)
    else:
        _threshold_curve(ax, info, score_name)
    return ax
