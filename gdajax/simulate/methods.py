"""The forms that a study's methods can take."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from gdajax.fitting.estimation import estimate
from gdajax.fitting.methods import Method, parameters_of, required_positions
from gdajax.kinds import KindLike, kind_and_sharing, kind_of


@dataclass(frozen=True)
class Procedure:
    """A method, what it reads, and where it runs."""

    function: Any
    reads: Literal["rows", "test rows", "stats", "estimator"]
    covariance: KindLike = "full"
    shared: bool = False
    on_host: bool = False

    @classmethod
    def of(cls, method: Any, name: str = "method") -> "Procedure":
        """By what it is, or by the arguments that it requires."""
        if isinstance(method, Procedure):
            return method
        if hasattr(method, "fit") and hasattr(method, "predict"):
            if isinstance(method, type):
                raise TypeError(f"{name!r} must be an instance, such as {method.__name__}().")
            return cls(method, "estimator", on_host=True)
        if not callable(method):
            raise TypeError(f"{name!r} must be a function or a classifier, not {method!r}.")
        data = [n for n in required_positions(method) if n not in ("key", "num_classes")]
        if len(data) == 1 and "y" not in parameters_of(method):
            return cls(method, "stats")
        tests = len(data) == 3 or "x_test" in parameters_of(method)
        return cls(method, "test rows" if tests else "rows")


def of_stats(
    method: Method = estimate, *, covariance: KindLike = "full", shared: bool = False
) -> Procedure:
    """A method for `study` that is a function of the `Stats` of this kind, and needs no rows.

    If all of a study's methods are such, and its truth is Gaussian, it draws the statistics
    directly, and every size costs the same.

    Args:
        method: `(stats)` or `(key, stats)`, giving a model or `(model, info)`.
        covariance: as in `summarize`.
        shared: as in `summarize`.

    Example:
        >>> methods = {"QDA": of_stats(), "LDA": of_stats(shared=True)}
    """
    covariance, shared = kind_and_sharing(covariance, shared)
    kind_of(covariance)
    parameters_of(method)
    return Procedure(method, "stats", covariance, shared)


def on_host(method: Any) -> Procedure:
    """A method for `study` that is called once for each data set, with NumPy arrays.

    A study does so by itself for a function that cannot be traced. Ask for it where a function can
    be traced but should not be: one that draws from NumPy's generators, or has side effects.
    """
    return replace(Procedure.of(method), on_host=True)
