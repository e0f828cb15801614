"""The plane of two features: which they are, the rows in it, and scores on a grid over it."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from jax import Array
from matplotlib.axes import Axes
from numpy.typing import NDArray

from gdajax._base.arrays import Data, as_array
from gdajax._base.checks import check_count
from gdajax._base.chunks import map_to_host
from gdajax._base.rows import Rows, class_numbers
from gdajax.models import Model, check_model
from gdajax.plot._outlines import Floats
from gdajax.plot._style import GREY, check_names, colour, marker
from gdajax.scoring.evaluation import query_rows

MARGIN = 0.05
MOST_RESOLUTION = 2000
# The grid has all of a model's columns, so for a wide one it is built this many cells at a time.
CHUNK = 2**23
# Beyond this many rows, a vector file gets the points as one image.
RASTER_FROM = 5000


def check_drawable(model: Model) -> None:
    """Raise unless this is one model, and not the NaN that a bad value leaves under `jit`."""
    check_model(model)
    if np.isnan(np.asarray(model.class_prior)).any():
        raise ValueError("The model is NaN, as a fit to bad values is under a transformation.")


def check_labels(y: Data | None, count: int, num_classes: int) -> NDArray[Any] | None:
    """A class number for each of that many rows, or None."""
    if y is None:
        return None
    rows = Rows.of(np.zeros((count, 1), bool), y, None, num_classes).labelled()
    rows.check_values()
    return np.asarray(class_numbers(np.asarray(rows.y), num_classes))[:count]


def _column(model: Model, feature: Hashable) -> int:
    names = model.origin.names or ()
    if feature in names:
        return names.index(feature)
    if isinstance(feature, int | np.integer) and 0 <= feature < model.num_features:
        return int(feature)
    known = f" or one of the names {list(names[:8])}" if names else ""
    raise ValueError(
        f"A feature must be a number in 0..{model.num_features - 1}{known}, not {feature!r}."
    )


def _columns(model: Model, features: Sequence[Hashable] | None) -> list[int]:
    if model.num_features < 2:
        raise ValueError(f"This picture needs two features, and {model} has one.")
    if features is None:
        return [0, 1]
    columns = [_column(model, feature) for feature in features] if np.iterable(features) else []
    if len(columns) != 2 or columns[0] == columns[1]:
        raise ValueError(f"features must be two different columns, not {features!r}.")
    return columns


@dataclass(frozen=True)
class Plane:
    """Two of a model's columns, with the user's rows in them."""

    columns: list[int]
    titles: list[str]
    points: Floats
    """`(n, 2)`; n is 0 if there are no rows."""
    labels: NDArray[Any] | None

    @classmethod
    def of(
        cls,
        model: Model,
        x: Data | None,
        y: Data | None,
        features: Sequence[Hashable] | None,
        feature_names: Iterable[Any] | None,
    ) -> Self:
        check_drawable(model)
        columns = _columns(model, features)
        given = model.origin.names if feature_names is None else feature_names
        names = check_names(given, model.num_features, "feature")
        if x is None and y is not None:
            raise ValueError("Labels y need their rows x.")
        rows = np.empty((0, model.num_features)) if x is None else np.asarray(query_rows(model, x))
        if rows.ndim != 2:
            raise ValueError(f"x must have shape (n, {model.num_features}), not {rows.shape}.")
        labels = check_labels(y, len(rows), model.num_classes)
        return cls(columns, [names[i] for i in columns], rows[:, columns].astype(float), labels)

    def draw(self, ax: Axes, class_names: Sequence[str], present: Array) -> None:
        """The axis titles and the rows, with a labelled collection for each class."""
        ax.set(xlabel=self.titles[0], ylabel=self.titles[1])
        count = len(self.points)
        style: dict[str, Any] = {
            "s": np.clip(6000 / max(count, 1), 6, 20),
            "alpha": 0.85,
            "linewidths": 0,
            "rasterized": count > RASTER_FROM,
            "zorder": 3,
        }
        if self.labels is None and count:
            ax.scatter(*self.points.T, color=GREY, **style)
        for k, shown in enumerate(np.asarray(present)):
            own = self.points[:0] if self.labels is None else self.points[self.labels == k]
            if shown or len(own):
                ax.scatter(*own.T, color=colour(k), marker=marker(k), label=class_names[k], **style)


def limits_around(points: Floats) -> Floats:
    """`((left, right), (bottom, top))` with a margin about the points that are finite."""
    points = points[np.isfinite(points).all(1)]
    if not len(points):
        raise ValueError("No row of x is finite in both features. Pass limits.")
    low, high = points.min(0), points.max(0)
    margin = MARGIN * np.where(high > low, high - low, np.where(low == 0, 1, np.abs(low)))
    return np.stack([low - margin, high + margin], 1)


@dataclass(frozen=True)
class Grid:
    """Evenly spaced values of the two features."""

    across: Floats
    up: Floats

    @classmethod
    def of(cls, limits: Data, resolution: int) -> Self:
        ends = np.asarray(as_array(limits, "limits"), float)
        if ends.shape != (2, 2) or not (np.isfinite(ends).all() and (np.diff(ends) > 0).all()):
            raise ValueError(
                "limits must be ((left, right), (bottom, top)), finite and increasing, not "
                f"{ends.tolist()}."
            )
        if (count := check_count(resolution, "resolution", least=2)) > MOST_RESOLUTION:
            raise ValueError(f"resolution must be at most {MOST_RESOLUTION}, not {count}.")
        across, up = (np.linspace(low, high, count) for low, high in ends)
        return cls(across, up)

    def evaluate(self, score: Callable[..., Array], model: Model, columns: list[int]) -> Floats:
        """`score(model, x, observed=)` as `(up, across, ...)`, the other columns marginalised."""
        width = model.num_features
        observed = np.isin(np.arange(width), columns)

        def of_points(points: Floats) -> Array:
            rows = np.zeros((len(points), width))
            rows[:, columns] = points
            return score(model, rows, observed=observed)

        points = np.stack(np.meshgrid(self.across, self.up), -1).reshape(-1, 2)
        scores = map_to_host(of_points, points, max(1, CHUNK // width))
        return scores.astype(float).reshape(len(self.up), len(self.across), -1)

    def frame(self, ax: Axes) -> None:
        """Show exactly the grid."""
        ax.set(xlim=self.across[[0, -1]], ylim=self.up[[0, -1]])
