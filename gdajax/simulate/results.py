"""What a study returns."""

from dataclasses import dataclass
from typing import Any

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


@dataclass(frozen=True, eq=False, repr=False)
class Study:
    """Results on the host. Every array has the axes (method, size, replication)."""

    methods: tuple[str, ...]
    sizes: tuple[int, ...]
    values: dict[str, NDArray[np.floating[Any]]]
    """Each metric by name; NaN where the fit failed."""
    failed: NDArray[np.bool_]
    """Where the model was NaN, or could not score a test row."""
    shrunk: NDArray[np.bool_]
    """Where a covariance was singular, so that the fit fell back on shrinkage."""

    def mean(self, metric: str = "error") -> NDArray[np.float64]:
        """The means `(method, size)` over the fits that did not fail."""
        means: NDArray[np.float64] = _mean_and_error(self._metric(metric), ~self.failed)[0]
        return means

    def standard_error(self, metric: str = "error") -> NDArray[np.float64]:
        """The Monte Carlo standard errors `(method, size)` of those means."""
        errors: NDArray[np.float64] = _mean_and_error(self._metric(metric), ~self.failed)[1]
        return errors

    def summary(self) -> Columns:
        """A row for each method and size, as columns that `pandas.DataFrame` takes.

        Each metric has its mean and, with `_se` appended, the standard error. `failed` and `shrunk`
        count the fits of each sort among the `replications`.
        """
        columns = self._labels(1)
        for name, values in self.values.items():
            mean, error = _mean_and_error(values, ~self.failed)
            columns |= {name: mean.ravel(), f"{name}_se": error.ravel()}
        return columns | {
            "replications": np.full(len(columns["size"]), self.failed.shape[-1]),
            "failed": self.failed.sum(-1).ravel(),
            "shrunk": self.shrunk.sum(-1).ravel(),
        }

    def records(self) -> Columns:
        """A row for each method, size and replication, as columns that `pandas.DataFrame` takes."""
        numbers = np.indices(self.failed.shape)[-1]
        arrays = {
            "replication": numbers,
            **self.values,
            "failed": self.failed,
            "shrunk": self.shrunk,
        }
        return self._labels(numbers.shape[-1]) | {name: a.ravel() for name, a in arrays.items()}

    def difference(self, first: str, second: str, metric: str = "error") -> Columns:
        """The first method's mean less the second's, for each size.

        Its standard error is that of the pairs on common data, which is usually far below either
        method's own. `pairs` counts the replications in which neither failed.
        """
        if unknown := [name for name in (first, second) if name not in self.methods]:
            raise ValueError(f"The study has the methods {list(self.methods)}, not {unknown[0]!r}.")
        a, b, values = self.methods.index(first), self.methods.index(second), self._metric(metric)
        counted = ~self.failed[a] & ~self.failed[b]
        with np.errstate(invalid="ignore"):
            mean, error = _mean_and_error(values[a] - values[b], counted)
        sizes = np.array(self.sizes)
        return {"size": sizes, metric: mean, f"{metric}_se": error, "pairs": counted.sum(-1)}

    def _metric(self, name: str) -> NDArray[Any]:
        if name not in self.values:
            raise ValueError(f"The study has the metrics {list(self.values)}, not {name!r}.")
        return self.values[name]

    def _labels(self, repeats: int) -> Columns:
        return {
            "method": np.repeat(self.methods, len(self.sizes) * repeats),
            "size": np.tile(np.repeat(self.sizes, repeats), len(self.methods)),
        }

    def __repr__(self) -> str:
        return format_table(self.summary())
