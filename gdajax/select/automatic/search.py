"""The default search: which candidates are scored, and in what order."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gdajax._base.checks import fits_in_memory
from gdajax._base.padding import lengthened, standard_size
from gdajax._base.rows import PASSES
from gdajax.select.automatic import candidates as grid
from gdajax.select.automatic import correlated
from gdajax.select.automatic.candidates import Candidate, Family
from gdajax.select.automatic.contest import Contest
from gdajax.select.automatic.design import Design, Numbers
from gdajax.select.automatic.held_out import Distances, HeldOut, class_scores, hold_out, statistics
from gdajax.select.automatic.uncorrelated import Settings, uncorrelated_distances

ROWS_PER_COMPONENT = 20
# Clusters are found from at most this many rows of a class.
MOST_CLUSTERED = 2**11
# Up to this many scores, room for the most components costs less than a compilation for each count.
FREE_SCORES = 2**16
# Reduced rank takes an eigendecomposition of K×K for each row.
MOST_REDUCED_CLASSES = 32
# Up to this many columns, class covariances are cheap however few rows they have.
NARROW = 64
# A singular pooled covariance needs at least this shrinkage to say more than its null space does.
LEAST_IF_SINGULAR = 1e-3

_VARIANCES = ((1, True), (1, False), (0, True), (0.5, False), (0.1, False), (0, False))


class Batch(NamedTuple):
    """Up to `BATCH` candidates, None for a filler, and the way to their distances."""

    candidates: Sequence[Candidate | None]
    distances: Callable[[HeldOut, correlated.Frame], Distances]


def _linear(shrinkages: Sequence[float], standardize: bool, least: float = 0) -> Batch:
    tried = [grid.linear(g, standardize) if g >= least else None for g in shrinkages]
    values = np.array(shrinkages, float)
    return Batch(tried, lambda *rows: correlated.linear_distances(*rows, values))


def _quadratic(shrinkage: float, standardize: bool, least: float = 0) -> Batch:
    shares = grid.SHARES if shrinkage else (*grid.SHARES[:-1], 0)
    tried = [grid.quadratic(share, shrinkage, standardize) for share in shares]
    tried = tried[: sum(share * shrinkage >= least for share in shares)]
    settings = np.float64(shrinkage), np.array(shares, float)
    return Batch(tried, lambda *rows: correlated.quadratic_distances(*rows, *settings))


def _uncorrelated() -> Iterator[Batch]:
    def batch(tried: list[Candidate], *columns: Any) -> Batch:
        arrays: Any = map(np.array, np.broadcast_arrays(*columns))
        settings = Settings(*arrays)
        return Batch(tried, lambda held, _: uncorrelated_distances(held, settings))

    for thresholds in grid.THRESHOLDS:
        yield batch([*map(grid.centroids, thresholds)], 1.0, False, np.array(thresholds, float))
    shares, spherical = zip(*_VARIANCES, strict=True)
    yield batch([grid.uncorrelated(*pair) for pair in _VARIANCES], shares, spherical, -1.0)


def _pooled_rule(candidate: Candidate) -> tuple[float, bool]:
    """Its shrinkage of the pooled covariance, and whether it standardises."""
    rule, kind = candidate.options["regularizer"], candidate.options["covariance"]
    return getattr(rule, "shrinkage", 0.0), getattr(rule, "standardize", kind != "spherical")


class Search:
    """It enters the default candidates in a contest."""

    def __init__(self, contest: Contest, unbiased: bool) -> None:
        self.contest, self.design, self.unbiased = contest, contest.design, unbiased
        sizes = self.design.sizes[self.design.sizes > 0]
        self.singular = self.design.x.shape[1] > (sizes - 1).sum()
        # A blend may hold two sets of class covariances.
        entries = 2 * self.design.num_classes * min(self.design.x.shape) ** 2
        self.separate = fits_in_memory(entries, np.float64)
        most = self.separate * np.median(sizes) / ROWS_PER_COMPONENT
        self.counts = [count for count in grid.COMPONENTS if count <= most]

    def run(self) -> None:
        for standardize in True, False:
            self._score(list(self._plain(standardize)), standardize)
        self._reduce_rank()
        self._mix()

    def _plain(self, standardize: bool) -> Iterator[Batch]:
        if standardize:
            yield from _uncorrelated()
        # Without shrinkage, raw columns give the same model again.
        least = LEAST_IF_SINGULAR if self.singular else 0.0 if standardize else math.ulp(0)
        yield from (_linear(gs, standardize, least) for gs in grid.SHRINKAGES if gs[0] >= least)
        targets = grid.TARGET_SHRINKAGES if self.separate else ()
        yield from (_quadratic(g, standardize, least) for g in targets if g >= least)

    def _reduce_rank(self) -> None:
        most = min(np.count_nonzero(self.design.sizes) - 1, self.design.x.shape[1])
        if most < 2 or self.design.num_classes > MOST_REDUCED_CLASSES:
            return
        shrinkage, standardize = _pooled_rule(self.contest.leaders[Family.LINEAR].candidate)
        full = grid.linear(shrinkage, standardize)
        tried = [full.reduced(rank) if rank < most else None for rank in grid.RANKS]
        settings = np.float64(shrinkage), np.array(grid.RANKS), self.contest.prior.astype(float)
        batch = Batch(tried, lambda *rows: correlated.reduced_distances(*rows, *settings))
        self._score([batch], standardize)

    def _mix(self) -> None:
        """Double the components for as long as that gains. Only a clear winner is kept."""
        contest, leader = self.contest, None
        rival, first = contest.winner(), len(contest.names)
        standardize = _pooled_rule(rival.candidate)[1]
        batches = [_linear(grid.MIXTURE_SHRINKAGES, standardize)]
        batches += [_quadratic(g, standardize) for g in grid.MIXTURE_TARGET_SHRINKAGES]
        for count in self.counts:
            self._score(batches, standardize, _clusters(self.design, count, standardize), count)
            leader, before = contest.leaders[Family.MIXTURE], leader
            if leader is before:
                break
        if leader is not None and not contest.clearly_beats(leader, rival):
            contest.withdraw(Family.MIXTURE, first)

    def _score(
        self, batches: list[Batch], standardize: bool, clusters: Any = 0, count: int = 1
    ) -> None:
        design, contest = self.design, self.contest
        room = max(self.counts, default=1)
        room = room if room * design.num_classes * contest.size <= FREE_SCORES else count
        labels = (design.y * room + clusters).astype(np.int32)
        scores = np.zeros((len(batches), 2, grid.BATCH, design.num_classes, contest.size), "f4")
        for weights, places, size in _folds(design, contest.size):
            rows = design.scored[places]
            held, frame = self._prepare(labels, room, weights, lengthened(rows, size), standardize)
            for batch, both in zip(batches, scores, strict=True):
                found = class_scores(batch.distances(held, frame), held.log_mixing, grid.DF)
                both[..., places] = np.asarray(found)[..., : len(rows)]
        components = None if count == 1 else design.for_user(clusters)
        for (tried, _), (gaussian, student) in zip(batches, scores, strict=True):
            if components is None:
                contest.enter(tried, gaussian)
                contest.enter([one and one.heavy_tailed() for one in tried], student)
            else:
                contest.enter([one and one.mixed(components, count) for one in tried], gaussian)

    def _prepare(
        self, labels: Any, room: int, weights: NDArray[Any], rows: Numbers, standardize: bool
    ) -> tuple[HeldOut, correlated.Frame]:
        x, classes = self.design.x, self.design.num_classes
        members: Numbers | None = np.zeros((classes, 0), int)
        if self.separate:
            members = _members(labels, classes * room, x.shape[1])
        stats = statistics(x, labels, weights, classes * room, correlated=members is None)
        held = hold_out(stats, x[rows], labels[rows], weights[rows], classes, self.unbiased)
        thin = None
        if members is not None:
            size = standard_size(len(x) + 1, PASSES * x.shape[1])
            padded = lengthened(x, size), lengthened(labels, size), lengthened(weights, size, 0)
            thin = correlated.Thin._make((*padded, members, rows))
        return held, correlated.frame_of(held, np.bool_(standardize), thin)


def _folds(design: Design, size: int) -> Iterator[tuple[NDArray[Any], Numbers | slice, int]]:
    """For each fit: the rows' weights, which scored rows it is for, and their padded count."""
    if design.folds is None:
        yield design.weights, slice(len(design.scored)), size
        return
    folds = design.folds[design.scored]
    size = standard_size(int(np.bincount(folds).max()), PASSES * design.x.shape[1])
    for fold in np.unique(folds):
        if (weights := design.weights * (design.folds != fold)).any():
            yield weights, np.flatnonzero(folds == fold), size


def _members(labels: NDArray[Any], count: int, width: int) -> Numbers | None:
    """`Thin.members`, if the components' rows are fewer to hold than their covariances."""
    sizes = np.bincount(labels, minlength=count)
    most = -(-sizes.max() // 8) * 8
    if width <= NARROW or most >= width:
        return None
    members = np.full((count, most), len(labels))
    members[np.arange(most) < sizes[:, None]] = np.argsort(labels, kind="stable")
    return members


def _clusters(design: Design, count: int, standardize: bool) -> NDArray[np.int32]:
    """Each row's cluster within its class, by k-means. Small classes get fewer."""
    from scipy.cluster import vq  # It is slow to import, and small data never needs it.

    parts: list[NDArray[Any]] = np.split(design.x, np.cumsum(design.sizes))
    classes = [rows - rows.mean(0) for rows in parts if len(rows)]
    spread = np.sqrt(sum((rows**2).sum(0) for rows in classes))
    scales = 1 / np.where(spread > 0, spread, np.inf) if standardize else 1 / (spread.max() or 1)

    def of_class(rows: NDArray[Any]) -> Any:
        sample = rows[:: -(-len(rows) // MOST_CLUSTERED)]
        wanted = min(count, len(rows) // ROWS_PER_COMPONENT, len(np.unique(sample.sum(1))))
        if wanted < 2:
            return np.zeros(len(rows), np.int32)
        with warnings.catch_warnings(action="ignore"):  # An empty cluster does no harm.
            centres, _ = vq.kmeans2(sample, wanted, minit="++", seed=0)
        return vq.vq(rows, centres)[0]

    return np.concatenate([of_class(rows * scales) for rows in classes]).astype(np.int32)
