"""Methods that run one data set at a time: scikit-learn's, and any that `jit` refuses."""

import warnings
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gdajax._base.checks import require
from gdajax._base.faults import warn
from gdajax.fitting.stats import Stats
from gdajax.models import Model
from gdajax.simulate.measures import measured
from gdajax.simulate.replications import (
    Fitted,
    Outcome,
    Trial,
    apply_method,
    as_key,
    read_result,
    replication,
    troubles,
)


class SlowMethodWarning(UserWarning):
    """A study's method could not be traced, so it runs on the host, one data set at a time."""


@dataclass
class Journal:
    """What the methods on the host have raised, and warned of."""

    errors: dict[str, Exception] = field(default_factory=dict)
    """Each method's first."""
    warned: set[tuple[str, type[Warning]]] = field(default_factory=set)

    def moved_to_host(self, name: str, cause: Exception) -> None:
        """Say once that a method could not be traced."""
        if (name, SlowMethodWarning) not in self.warned:
            self.warned.add((name, SlowMethodWarning))
            warn(
                f"{name!r}, or a metric of it, cannot run under jit, so it runs on the host, which "
                "is far slower. If that is as meant, pass it through simulate.on_host. The cause: "
                f"{str(cause).partition(chr(10))[0]}",
                SlowMethodWarning,
            )

    def pass_on(self, name: str, caught: list[warnings.WarningMessage]) -> None:
        """Repeat each sort of warning once. The package's own are silent, as under jit."""
        for one in caught:
            if (name, one.category) not in self.warned:
                self.warned.add((name, one.category))
                if not one.category.__module__.startswith("gdajax."):
                    warn(f"In the method {name!r}: {one.message}", one.category)


def _by_estimator(trial: Trial, seed: int, x: Any, y: Any, x_test: Any) -> Fitted:
    model = require("sklearn.base", "sklearn").clone(trial.method.function, safe=False)
    settings = model.get_params() if hasattr(model, "get_params") else {}
    unseeded = [n for n, value in settings.items() if n.endswith("random_state") and value is None]
    if unseeded:
        model.set_params(**dict.fromkeys(unseeded, seed))
    model.fit(x, y)
    log_p = np.full((len(x_test), trial.num_classes), np.nan)
    if hasattr(model, "predict_proba"):
        # A class that had no training rows has no column.
        log_p[:], present = -np.inf, np.asarray(getattr(model, "classes_", np.unique(y)), int)
        with np.errstate(divide="ignore"):
            log_p[:, present] = np.log(model.predict_proba(x_test.copy()))
    return Fitted(model, None, log_p, np.asarray(model.predict(x_test)))


def _inner_model(estimator: Any) -> Model | None:
    model = getattr(estimator, "model_", None)
    return model if isinstance(model, Model) else None


def _own_copy(data: Any) -> Any:
    """The same values in arrays that a method may change, of the types that NumPy code expects."""
    if data is None or isinstance(data, Stats):
        return data
    return np.array(data[0], np.float64), np.array(data[1], np.int64)


def _one(trial: Trial, sources: Any, item: Any, journal: Journal) -> Outcome:
    training, test, keys = item
    own, x_test, stats, unlogged = _own_copy(training), test and _own_copy(test)[0], None, False
    try:
        if trial.method.reads == "estimator":
            fitted = _by_estimator(trial, int(keys[0][0]), own[0], own[1], x_test)
        else:
            result, stats = apply_method(trial, as_key(keys[0]), own, x_test)
    except Exception as error:
        journal.errors.setdefault(trial.name, error)
        return Outcome({}, True, False, False, False)
    if trial.method.reads == "estimator":
        scores = fitted.log_p if hasattr(fitted.model, "predict_proba") else np.zeros(0)
        failed, shrunk = troubles(_inner_model(fitted.model), scores)
    else:
        fitted, unlogged = read_result(trial, result, test, sources[1].missing is not None)
        failed, shrunk = troubles(fitted.model, fitted.log_p)
    if failed:
        return Outcome({}, True, False, False, False)
    run = replication(trial, sources, fitted, (training, stats, test), as_key(keys[1]))
    return Outcome(measured(trial.metrics, run), False, shrunk, False, unlogged)


def try_on_host(trial: Trial, sources: Any, item: Any, journal: Journal) -> Outcome:
    """Fit and measure. `item` is the training data, the test rows and the keys."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        outcome = _one(trial, sources, item, journal)
    journal.pass_on(trial.name, caught or [])
    return outcome
