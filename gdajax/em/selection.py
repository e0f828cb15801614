"""The choice of component counts, and of covariance kinds, by BIC."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from numpy.typing import NDArray

from gdajax._base.arrays import Data
from gdajax._base.checks import check_count
from gdajax._base.programs import is_traced
from gdajax.em.engine import Solution, report, solve
from gdajax.em.expectation import Gaussian
from gdajax.em.fitting import RESTARTS, choose_start
from gdajax.em.grain import with_grain
from gdajax.em.loop import Info
from gdajax.em.problem import Options, Problem, training_rows
from gdajax.kinds import KindLike
from gdajax.kinds.eigen import check_codes, freest_code
from gdajax.kinds.ties import Ties
from gdajax.models import Mixture
from gdajax.models.counts import class_parameters


class Selection(NamedTuple):
    """How the component counts were chosen."""

    num_components: tuple[int, ...]
    """The count of each class."""
    candidates: tuple[int, ...]
    bic: NDArray[np.float64]
    """`(candidates, K)`: each class's part of the BIC, or one column if they choose together.
    With `kinds`, a first axis has those, in the order of the manual's table of codes."""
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
    kinds: str | Sequence[str] | None = None,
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
        kinds: mclust's codes to try, or `"all"` fourteen. As in MclustDA, each class then chooses
            a code as well, which ties its own components. `model.kind` has the codes.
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
    codes = None if kinds is None else _codes_to_try(kinds, options)
    given = Options(**options)

    def problem_for(kind: KindLike) -> Problem:
        return Problem.of(rows, mask, given._replace(covariance=kind), None, models=most * restarts)

    problem = problem_for((freest_code(codes),) * rows.num_classes if codes else given.covariance)

    def fit_with(problem: Problem, chosen: Any, width: int) -> Solution:
        places = np.arange(width)[None] < np.broadcast_to(chosen, rows.num_classes)[:, None]
        start = choose_start(key, None, places, restarts, rows)[0]
        return solve(with_grain(problem, places), Gaussian(), start)

    @functools.cache
    def score(code: str | None, count: int) -> tuple[Any, Any]:
        tried, kind = problem, problem.stats.kind
        if code is not None and codes is not None:
            kind = (code,) * rows.num_classes
            ties = Ties.of(kind, [*codes, *map(_alone, codes)])
            tried = replace(problem, ties=ties, whitens=False)
        # Unused places let all candidates share one program.
        return _criterion(fit_with(tried, count, most), problem, kind)

    # With one component a code ties nothing, so those that differ only in that are fitted once.
    grid = [(code, count) for code in codes or [None] for count in counts.tolist()]
    scored = [score(code and (code if count > 1 else _alone(code)), count) for code, count in grid]
    bic, passed_over = map(np.array, zip(*scored, strict=True))
    # Where every fit is degenerate, the first and simplest is taken.
    best = np.where(passed_over | np.isnan(bic), np.inf, bic).argmin(0)
    chosen_codes, chosen = zip(*(grid[at] for at in np.resize(best, rows.num_classes)), strict=True)
    if codes is not None:
        problem = problem_for(chosen_codes)
        bic, passed_over = (a.reshape(len(codes), len(counts), -1) for a in (bic, passed_over))
    final = fit_with(problem, chosen, max(chosen))
    tried = tuple(counts.tolist()), bic, passed_over
    return final.mixture, Selection(chosen, *tried, report(final, problem))


def _codes_to_try(kinds: Any, options: dict[str, Any]) -> tuple[str, ...]:
    if "covariance" in options or options.get("shared", False):
        raise ValueError("kinds lists the covariances to try, so it takes no covariance or shared.")
    return check_codes(kinds)


def _alone(code: str) -> str:
    """What the code means for one component."""
    return code.replace("E", "V")


def _criterion(fitted: Solution, problem: Problem, kind: KindLike) -> tuple[Any, Any]:
    """The BIC and whether the fit is degenerate: for each class if they are fitted apart."""
    mixture, degenerate = fitted.mixture, np.asarray(fitted.degenerate).any(1)
    penalty = np.log(np.asarray(problem.reference.counts, float).sum())
    if not problem.independent and kind == mixture.kind:
        return [float(fitted.info.bic)], [degenerate.any()]
    sizes = class_parameters(mixture, kind)
    own = -2 * np.asarray(fitted.by_class, float) + (sizes - 1 / len(sizes)) * penalty
    return (own, degenerate) if problem.independent else ([own.sum()], [degenerate.any()])
