"""A long study in rounds, between which it can be saved, and can stop once it is precise enough."""

import math
import os
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gdajax.simulate.results import Study
from gdajax.simulate.saving import save_study

# Standard errors are looked at after so many replications, and then whenever those have grown by
# the factor. The looks are fixed, so a study stops at the same one however it was interrupted.
FIRST_LOOK, LOOK_FACTOR = 100, 1.25
# Between saves, rounds start at this many replications, and grow until they take these seconds.
FIRST_ROUND, ROUND_SECONDS = 16, 8.0
# The replications that are run again, to see that a study which resumes is the same study.
REPEATED = 3

Runner = Callable[[NDArray[Any]], Study]
"""From the numbers of some replications to their results."""


def joined(before: Study | None, after: Study) -> Study:
    """The replications of both. A measure that one lacks, as all its fits failed, is NaN there."""
    if before is None:
        return after
    parts = before, after

    def both(arrays: Any) -> Any:
        return np.concatenate(list(arrays), -1)

    values = {
        name: both(p.values.get(name, np.full(p.failed.shape, np.nan, np.float32)) for p in parts)
        for name in {**before.values, **after.values}
    }
    flags = {name: both(getattr(p, name) for p in parts) for name in ("failed", "shrunk")}
    estimates = tuple(dict.fromkeys(before.estimates + after.estimates))
    return replace(after, values=values, estimates=estimates, **flags)


def check_same(earlier: Study, run: Runner) -> None:
    """Raise unless the first replications, run again, are those of the earlier study."""
    again = run(np.arange(min(REPEATED, earlier.replications)))
    old = earlier.first(again.replications)
    parts = {name: (getattr(old, name), getattr(again, name)) for name in ("methods", "sizes")}
    parts |= {n: ((old.recipe or {}).get(n), value) for n, value in (again.recipe or {}).items()}
    levels = [{n: a.tolist() for n, a in (s.factors or {}).items()} for s in (old, again)]
    for name, (was, now) in (parts | {"settings": (levels[0], levels[1])}).items():
        if was != now:
            shown = "" if name == "key" else f": it had {was}, and this one has {now}"
            raise ValueError(f"The study to resume differs in its {name}{shown}.")
    for metric in [name for name in ("error", "brier") if name in old.values]:
        same = np.isclose(old.values[metric], again.values[metric], 1e-3, 1e-6, equal_nan=True)
        # Rounding may move a test row across a boundary, but not in most replications.
        changed = (~same).mean(-1) > 0.5
        if changed.any():
            name = old.methods[np.argwhere(changed)[0][-2]]
            raise ValueError(
                f"The first replications of {name!r} no longer give the {metric} that the study to "
                "resume has. The truth or the method has changed, or draws without its key."
            )


def _looks(most: int) -> Iterator[int]:
    look = FIRST_LOOK
    while look < most:
        yield look
        look = math.ceil(look * LOOK_FACTOR)
    yield most


def shortfalls(study: Study, targets: Mapping[str, float]) -> dict[str, float]:
    """The largest standard error of each metric that misses its target. NaN errors do not count."""
    errors = {name: np.nan_to_num(study.standard_error(name)).max() for name in targets}
    return {name: error for name, error in errors.items() if error > targets[name]}


def in_rounds(
    run: Runner,
    done: Study | None,
    most: int,
    targets: Mapping[str, float],
    checkpoint: str | os.PathLike[str] | None,
) -> Study:
    """From what is `done` to `most` replications, or to the first look that meets the targets."""
    length = most if checkpoint is None else FIRST_ROUND
    for look in _looks(most) if targets else [most]:
        while (count := 0 if done is None else done.replications) < look:
            start, stop = time.monotonic(), min(look, count + length)
            done = joined(done, run(np.arange(count, stop)))
            if checkpoint is not None:
                save_study(checkpoint, done)
                speedup = ROUND_SECONDS / (time.monotonic() - start)
                length = max(length, int((stop - count) * min(speedup, 8)))
        assert done is not None
        if not shortfalls(result := done.first(look), targets):
            break
    return result
