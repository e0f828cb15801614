"""What a study returns."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from gdajax._base.frames import format_table

Columns = dict[str, NDArray[Any]]
LABEL_COLUMNS = ("method", "size", "replication", "replications", "failed", "shrunk")


def _mean_and_error(values: NDArray[Any], counted: NDArray[np.bool_]) -> tuple[Any, Any]:
    """The mean over the last axis of the counted values, and its Monte Carlo standard error."""
    count = counted.sum(-1)
    with np.errstate(invalid="ignore", divide="ignore"):
        mean = values.sum(-1, dtype=np.float64, where=counted) / count
        squares = ((values - mean[..., None]) ** 2).sum(-1, where=counted)
        return mean, np.sqrt(squares / (count - 1) / count)


def _linearised_root(errors: NDArray[Any], counted: NDArray[np.bool_]) -> NDArray[Any]:
    """The delta method: values with the root mean square's value as their mean, and its error."""
    squares = errors.astype(np.float64) ** 2
    root = np.sqrt(_mean_and_error(squares, counted)[0])[..., None]
    linear: NDArray[Any] = (squares / np.where(root > 0, root, 1) + root) / 2
    return linear


@dataclass(frozen=True, eq=False, repr=False)
class Study:
    """Results on the host. Every array has the axes (method, size, replication).

    A study of several truths has an axis of settings before those.
    """

    methods: tuple[str, ...]
    sizes: tuple[int, ...]
    values: dict[str, NDArray[np.floating[Any]]]
    """Each metric by name; NaN where the fit failed."""
    failed: NDArray[np.bool_]
    """Where the method raised an error, or its model was NaN or could not score a test row."""
    shrunk: NDArray[np.bool_]
    """Where a covariance was singular, so that the fit fell back on shrinkage."""
    factors: Columns | None = None
    """Each factor's level in each setting; None for a single truth."""
    estimates: tuple[str, ...] = ()
    """The metrics that gave an `Estimate`."""
    recipe: dict[str, Any] | None = None
    """The key, the test size and the metrics' names, which a study that resumes must repeat."""

    @property
    def replications(self) -> int:
        """The number of data sets of each size."""
        return int(self.failed.shape[-1])

    @property
    def metrics(self) -> list[str]:
        """The names in `values`, and each estimate's root mean squared error."""
        roots = {f"{name}_bias": [f"{name}_rmse"] for name in self.estimates}
        return [each for name in self.values for each in [name, *roots.get(name, [])]]

    def mean(self, metric: str = "error") -> NDArray[np.float64]:
        """The means `(method, size)` over the fits that did not fail."""
        means: NDArray[np.float64] = self._summarised(metric)[0]
        return means

    def standard_error(self, metric: str = "error") -> NDArray[np.float64]:
        """The Monte Carlo standard errors `(method, size)` of those means."""
        errors: NDArray[np.float64] = self._summarised(metric)[1]
        return errors

    def summary(self) -> Columns:
        """A row for each setting, method and size, as columns that `pandas.DataFrame` takes.

        Each metric has its mean and, with `_se` appended, the standard error. `failed` and `shrunk`
        count the fits of each sort among the `replications`.
        """
        columns = self._labels(method=self.methods, size=self.sizes)
        for name in self.metrics:
            mean, error = self._summarised(name)
            columns |= {name: mean.ravel(), f"{name}_se": error.ravel()}
        return columns | {
            "replications": np.full(len(columns["size"]), self.replications),
            "failed": self.failed.sum(-1).ravel(),
            "shrunk": self.shrunk.sum(-1).ravel(),
        }

    def records(self) -> Columns:
        """A row for each of those and each replication, as columns for `pandas.DataFrame`."""
        numbers = np.arange(self.replications)
        labels = self._labels(method=self.methods, size=self.sizes, replication=numbers)
        arrays = {**self.values, "failed": self.failed, "shrunk": self.shrunk}
        return labels | {name: array.ravel() for name, array in arrays.items()}

    def difference(self, first: str, second: str, metric: str = "error") -> Columns:
        """The first method's mean less the second's, for each setting and size.

        Its standard error is that of the pairs on common data, which is usually far below either
        method's own. `pairs` counts the replications in which neither failed.
        """
        if unknown := [name for name in (first, second) if name not in self.methods]:
            raise ValueError(f"The study has the methods {list(self.methods)}, not {unknown[0]!r}.")
        both = [self.methods.index(first), self.methods.index(second)]
        counted: Any = ~self.failed[..., both, :, :].any(-3, keepdims=True)
        values = self._metric(metric, np.broadcast_to(counted, self.failed.shape))[..., both, :, :]
        with np.errstate(invalid="ignore"):
            mean, error = _mean_and_error(-np.diff(values, axis=-3), counted)
        columns = {metric: mean, f"{metric}_se": error, "pairs": counted.sum(-1)}
        return self._labels(size=self.sizes) | {name: a.ravel() for name, a in columns.items()}

    def where(self, **levels: Any) -> Self:
        """The settings in which these factors have these levels, without those factors.

        If no factor is left, the result is a study of a single truth.
        """
        factors = self.factors or {}
        if unknown := [name for name in levels if name not in factors]:
            raise ValueError(f"The study has the factors {list(factors)}, not {unknown[0]!r}.")
        if not levels:
            return self
        chosen = np.flatnonzero(np.all([factors[n] == level for n, level in levels.items()], 0))
        if not len(chosen):
            raise ValueError(f"No setting of the study has {levels}.")
        left = {name: column[chosen] for name, column in factors.items() if name not in levels}
        return replace(self._taken(chosen if left else chosen[0]), factors=left or None)

    def first(self, count: int) -> Self:
        """The first `count` replications."""
        return self._taken((..., slice(count)))

    def _taken(self, index: Any) -> Self:
        values = {name: array[index] for name, array in self.values.items()}
        return replace(self, values=values, failed=self.failed[index], shrunk=self.shrunk[index])

    def _summarised(self, name: str) -> tuple[Any, Any]:
        return _mean_and_error(self._metric(name, ~self.failed), ~self.failed)

    def _metric(self, name: str, counted: NDArray[np.bool_]) -> NDArray[Any]:
        if name not in self.metrics:
            raise ValueError(f"The study has the metrics {self.metrics}, not {name!r}.")
        if name in self.values:
            return self.values[name]
        return _linearised_root(self.values[name.removesuffix("rmse") + "bias"], counted)

    def _labels(self, **axes: Any) -> Columns:
        """The columns for every setting and every combination of these axes."""
        settings = len(self.failed) if self.factors else 1
        setting, *places = np.indices((settings, *map(len, axes.values()))).reshape(
            len(axes) + 1, -1
        )
        columns = {name: levels[setting] for name, levels in (self.factors or {}).items()}
        return columns | {n: np.array(axes[n])[at] for n, at in zip(axes, places, strict=True)}

    def __repr__(self) -> str:
        return format_table(self.summary())
