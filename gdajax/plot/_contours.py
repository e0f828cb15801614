"""From scores on a grid to the regions in which each is the greatest, and their borders.

A region is where its score's lead over the best of the others is positive. Interpolating that lead
gives smooth borders on a coarse grid, and exact ones for a linear rule.
"""

from collections.abc import Iterator
from typing import Any

import contourpy
import numpy as np
from matplotlib.path import Path

from gdajax.plot._outlines import Floats
from gdajax.plot._plane import Grid

# Leads are held between these sizes: interpolation needs them finite, and a tie needs a winner.
LEAST_LEAD, MOST_LEAD = 1e-30, 1e30


def _leads(grid: Grid, scores: Floats) -> Iterator[tuple[int, Any]]:
    """Each number that wins somewhere, with the contours of its lead. A NaN point has no winner."""
    padded = np.concatenate([scores, np.full_like(scores[..., :1], -np.inf)], -1)
    second, best = np.moveaxis(np.sort(padded, -1)[..., -2:], -1, 0)
    winners = scores.argmax(-1)
    for k in np.unique(winners[~np.isnan(best)]):
        wins = winners == k
        with np.errstate(invalid="ignore"):
            gaps = np.where(wins, best - second, best - scores[..., k])
        gaps = np.where(np.isnan(gaps) & ~np.isnan(best), 0, gaps)
        lead = np.where(wins, 1, -1) * np.clip(gaps, LEAST_LEAD, MOST_LEAD)
        yield (
            int(k),
            contourpy.contour_generator(grid.across, grid.up, lead, fill_type="ChunkCombinedCode"),
        )


def regions(grid: Grid, scores: Floats) -> dict[int, Path]:
    """The region of each number that wins somewhere, for scores `(up, across, numbers)`."""
    filled = {k: lead.filled(0, 2 * MOST_LEAD) for k, lead in _leads(grid, scores)}
    return {
        k: Path(*points, *codes) for k, (points, codes) in filled.items() if points[0] is not None
    }


def borders(grid: Grid, scores: Floats) -> list[Floats]:
    """The lines `(points, 2)` between regions. Each comes twice, once from either side."""
    return [line for _, lead in _leads(grid, scores) for line in lead.lines(0)]
