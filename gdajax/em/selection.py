"""The choice of component counts by BIC."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from numpy.typing import NDArray

from gdajax._base.arrays import Data
from gdajax._base.checks import check_count
from gdajax._base.programs import is_traced
from gdajax.em.engine import report, solve
from gdajax.em.expectation import Gaussian
from gdajax.em.fitting import RESTARTS, choose_start
from gdajax.em.loop import Info
from gdajax.em.problem import Options, Problem, training_rows
from gdajax.models import Mixture
from gdajax.models.counts import class_parameters


class Selection(NamedTuple):
    """How the component counts were chosen."""

    num_components: tuple[int, ...]
    """The count of each class."""
    candidates: tuple[int, ...]
    bic: NDArray[np.float64]
    """`(candidates, K)`: each class's part of the BIC, or one column if they choose together."""
    degenerate: NDArray[np.bool_]
    """In the same shape: the fits with a collapsed component, which are passed over."""
    fit: Info
    """The chosen model's own `Info`."""


def select_mixture(
    key: Array,
    x: Data,
    y: Data,
    *,
    candidates: Sequence[int] = (1, 2, 3, 4, 5),
    num_classes: int | None = None,
    weights: Data | None = None,
    labeled: Data | None = None,
    num_restarts: int = RESTARTS,
    **options: Any,
) -> tuple[Mixture, Selection]:
    """`fit_mixture` with the component counts that have the least BIC. It cannot be traced.

    Each class chooses its own count. With `shared=True`, `labeled` or a constrained kind, the
    classes are fitted together, and choose one count for all. Weights are counts here, so their
    scale matters.

    Args:
        key: for the k-means++ starts.
        x: rows `(n, d)`.
        y: labels `(n,)` in 0..K−1, or responsibilities `(n, K)`.
        candidates: the counts to try.
        options: those of `fit_mixture`, but for `num_components` and `init`.

    Example:
        >>> import jax
        >>> noise = np.random.default_rng(0).normal(size=(90, 1))
        >>> x, y = noise + np.repeat([[-8.0], [8.0], [0.0]], 30, 0), np.repeat([0, 0, 1], 30)
        >>> model, info = select_mixture(jax.random.key(0), x, y, candidates=(1, 2))
        >>> info.num_components
        (2, 1)
    """
    if unknown := sorted(options.keys() - Options._fields):
        raise TypeError(f"select_mixture has no option {unknown[0]!r}.")
    if is_traced(key, x, y, weights, labeled, options):
        raise TypeError(
            "select_mixture chooses a shape, so it cannot run under jit, vmap or grad. There, "
            "compare info.bic from fit_mixture."
        )
    if np.ndim(candidates) != 1 or not len(candidates):
        raise ValueError(f"candidates must list the counts to try, not {candidates!r}.")
    counts = np.unique([check_count(count, "Each candidate") for count in candidates])
    restarts, most = check_count(num_restarts, "num_restarts"), int(counts.max())
    rows, mask = training_rows(x, y, weights, labeled, num_classes)
    problem = Problem.of(rows, mask, Options(**options), None, models=most * restarts)

    def fit_with(chosen: Any, width: int) -> Any:
        places = np.arange(width)[None] < np.broadcast_to(chosen, rows.num_classes)[:, None]
        return solve(problem, Gaussian(), choose_start(key, None, places, restarts, rows)[0])

    penalty = np.log(np.asarray(problem.reference.counts, float).sum())
    scores, faults = [], []
    for count in counts:
        fitted = fit_with(count, most)  # Unused places let all candidates share one program.
        degenerate = np.asarray(fitted.degenerate).any(1)
        sizes = np.asarray(class_parameters(fitted.mixture))
        own = -2 * np.asarray(fitted.by_class, float) + (sizes - 1 / len(sizes)) * penalty
        scores.append(own if problem.independent else [float(fitted.info.bic)])
        faults.append(degenerate if problem.independent else [degenerate.any()])
    bic, passed_over = np.array(scores), np.array(faults)
    # Where every fit is degenerate, the first and simplest is taken.
    chosen = counts[np.where(passed_over | np.isnan(bic), np.inf, bic).argmin(0)]
    final = fit_with(chosen, int(chosen.max()))
    choice = tuple(np.broadcast_to(chosen, rows.num_classes).tolist())
    info = report(final, problem)
    return final.mixture, Selection(choice, tuple(counts.tolist()), bic, passed_over, info)
