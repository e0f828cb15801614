"""The comparison of candidates, each after its own calibration, and the blend of the winners."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import NDArray

from gdajax._base.padding import lengthened, standard_size
from gdajax._base.programs import jit
from gdajax._base.rows import PASSES
from gdajax._kernels.arithmetic import weighted_sum
from gdajax._kernels.quantiles import bisect
from gdajax.calibration.margins import Margins, prior_shares
from gdajax.select._scores import SCORES, Metric, choose
from gdajax.select.automatic.candidates import Candidate, Family
from gdajax.select.automatic.design import Design

HALVINGS = 13
"""They leave a temperature within 0.2%."""
INSURANCE = 0.1
"""The part of a blend that is divided equally. Held-out rows can resemble the training rows more
than new ones will, and then they flatter a flexible model."""
BLEND_STEPS = 100


class Entry(NamedTuple):
    """A calibrated candidate."""

    candidate: Candidate
    number: int
    """In the order of entry."""
    score: Any
    temperature: float
    p: NDArray[Any]
    """The held-out posteriors `(n, K)`."""


@jit
def _judge(scores: Array, prior: Array, labels: Array, shares: Array) -> Any:
    """For each of the scores `(c, K, n)`: the temperature, the posteriors, and their `SCORES`."""

    def one(scores: Array) -> tuple[Array, Array, Array, Array]:
        margins = Margins.of(scores, labels, shares, prior)
        _, high = bisect(lambda at: ~(margins.slope(at) > 0), margins.bounds(), HALVINGS)
        p = margins.probabilities(jnp.exp(high))
        # The metrics' own functions take (n, K) and check it, at several times the cost.
        right, ones = p[labels, jnp.arange(len(labels))], jnp.ones_like(prior)
        wrong = jnp.where(margins.own, 0, p)
        brier = weighted_sum(ones, wrong**2) + weighted_sum(ones, wrong) ** 2
        values = jnp.stack([brier, -jnp.log(right), (wrong.max(0) >= right) + 0 * brier])
        values = jnp.where(shares[None] == 0, 0, values * shares[None]).sum(1)
        return jnp.exp(high), p, values, margins.floor

    return lax.map(one, scores)


class Contest:
    """It takes candidates a few at a time, and keeps the posteriors of each family's leader."""

    def __init__(self, design: Design, prior: NDArray[Any], metric: Metric) -> None:
        self.design, self.prior, self.metric = design, prior.astype(np.float32), metric
        self.size = standard_size(len(design.scored), PASSES * design.num_classes)
        """The number of scored rows, with fillers."""
        # The only row of a class says nothing about the choice.
        self.labels = design.y[design.scored]
        weights = (design.weights * design.accompanied())[design.scored]
        self.shares = prior_shares(self.labels, weights, prior).astype(np.float32)
        labels = lengthened(self.labels.astype(np.int32), self.size)
        self._rows = labels, lengthened(self.shares, self.size, 0)
        self.names: list[str] = []
        self.values: list[NDArray[Any]] = []
        self.leaders: dict[Family, Entry] = {}
        self.columns = [*SCORES, *([] if metric in SCORES.values() else ["score"])]
        self.deciding = [*SCORES.values(), metric].index(metric)
        self._chance: Any = None

    def again(self) -> "Contest":
        """The same contest, without its entries."""
        return Contest(self.design, self.prior, self.metric)

    def enter(
        self, candidates: Sequence[Candidate | None], scores: NDArray[Any], prior: Any = None
    ) -> list[Entry]:
        """Judge held-out log-densities `(c, K, size)`. Ties go to the earlier entry."""
        if self._chance is None:
            self._chance = self._judged(np.zeros_like(scores), self.prior)[2][0, self.deciding]
        temperatures, p, values = self._judged(scores, self.prior if prior is None else prior)
        entries = []
        for at, candidate in enumerate(candidates):
            if candidate is None:
                continue
            score = values[at, self.deciding]
            entry = Entry(candidate, len(self.names), score, temperatures[at], p[at])
            leader = self.leaders.get(candidate.family, entry)
            self.leaders[candidate.family] = self.better(leader, entry)
            self.names.append(candidate.name)
            self.values.append(values[at])
            entries.append(entry)
        return entries

    def _judged(self, scores: NDArray[Any], prior: Any) -> tuple[Any, Any, Any]:
        with jax.enable_x64(False):
            results = _judge(scores, prior, *self._rows)
        temperatures, p, values, floors = map(np.asarray, results)
        p, self.floor = p[..., : len(self.labels)].swapaxes(1, 2), floors[0]
        if self.deciding == len(SCORES):
            values = np.c_[values, [self._own_score(one) for one in p]]
        return temperatures, p, values

    def _own_score(self, p: NDArray[Any]) -> float:
        """A user's score. It sees the user's rows in their order, unless only some are scored."""
        labels, shares, places = self.labels, self.shares, self.design.places
        if np.isnan(p).any():
            return np.nan
        if self.design.scores_all:
            shares = self.design.for_user(shares / np.bincount(places[places >= 0]))
            p, labels = p[places], labels[places]
        with np.errstate(divide="ignore"):
            log_p, labels, shares = jax.device_put((np.log(p), labels, shares))
        return float(self.metric(log_p, labels, weights=shares))

    def better(self, first: Entry, second: Entry) -> Entry:
        """The first, unless the second wins by more than a tie."""
        with np.errstate(invalid="ignore"):
            scores = np.array([first.score, second.score])
            return second if choose(scores, np.array([1, 0]), self._chance) else first

    def winner(self) -> Entry:
        return functools.reduce(self.better, (entry for _, entry in sorted(self.leaders.items())))

    def finalists(self) -> list[Entry]:
        """The leaders that are worth blending, the winner first.

        The linear one always is. Where rows are few, the best is hard to tell, so a quadratic one
        stays unless that clearly beats it. The others must beat it.
        """
        winner, linear = self.winner(), self.leaders[Family.LINEAR]

        def is_worth(entry: Entry) -> bool:
            if entry.candidate.family in (Family.QUADRATIC, Family.HEAVY_TAILED_QUADRATIC):
                return not self.clearly_beats(linear, entry)
            return entry is linear or self.better(linear, entry) is entry

        usable = (e for e in self.leaders.values() if e is not winner and not np.isnan(e.score))
        return [winner, *sorted(filter(is_worth, usable), key=lambda entry: entry.score)]

    def clearly_beats(self, entry: Entry, other: Entry) -> bool:
        """Whether its score is better, and its log-loss too, by over two standard errors."""
        shares, (right, others) = self.shares[self.shares > 0], self._right([entry, other])
        gains = np.log(right / others)
        gain = shares @ gains
        error = np.linalg.norm(shares * (gains - gain))
        return self.better(other, entry) is entry and not gain <= 2 * error

    def withdraw(self, family: Family, first: int) -> None:
        """Take out a family, whose entries are those from this number on."""
        del self.leaders[family], self.names[first:], self.values[first:]

    def _right(self, entries: list[Entry]) -> NDArray[np.float64]:
        """The probabilities of the true classes, for the rows that count."""
        counted = np.flatnonzero(self.shares)
        return np.array([entry.p[counted, self.labels[counted]] for entry in entries], np.float64)

    def table(self) -> dict[str, NDArray[Any]]:
        """Columns of every candidate's name and scores, best first."""
        values, winner = np.array(self.values, np.float64), self.winner()
        order = np.argsort(values[:, self.deciding], kind="stable")
        order = np.r_[winner.number, order[order != winner.number]]
        scores = dict(zip(self.columns, values[order].T, strict=True))
        return {"model": np.array(self.names)[order], **scores}

    def blend(self, entries: list[Entry]) -> NDArray[np.float64]:
        """The shares that give the mean of their posteriors the least log-loss, with insurance."""
        rows, right = self.shares[self.shares > 0], self._right(entries)
        shares = np.full(len(entries), 1 / len(entries))
        for _ in range(BLEND_STEPS if len(entries) > 1 else 0):  # EM for a mixture's weights.
            shares *= (1 - INSURANCE) * (right @ (rows / (shares @ right)))
            shares += INSURANCE / len(entries)
        return np.asarray(shares / shares.sum())
