"""Fitting a Gaussian mixture to each class."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from gdajax._base.arrays import AnyArray, Data, as_array, on_host
from gdajax._base.checks import check_count, first_index
from gdajax._base.frames import by_class
from gdajax._base.padding import for_padding, lengthened
from gdajax._base.rows import Rows, class_numbers
from gdajax.covariance import DiagonalFactor, FullFactor
from gdajax.em.engine import Start, report, solve
from gdajax.em.expectation import Gaussian
from gdajax.em.grain import with_grain
from gdajax.em.loop import Info
from gdajax.em.problem import MAX_STEPS, TOLERANCE, Options, Problem, for_each_class, training_rows
from gdajax.em.starts import FromClusters, FromModel, FromPlainFit, FromResponsibilities
from gdajax.fitting.regularizers import Regularizer
from gdajax.kinds import KindLike
from gdajax.models import Mixture, Model, Params, Sharing, check_model, uncalibrated

RESTARTS = 3


def fit_mixture(
    key: Array | None,
    x: Data,
    y: Data,
    *,
    num_components: int | Sequence[int],
    num_classes: int | None = None,
    covariance: KindLike = "full",
    shared: Sharing = False,
    class_prior: Data | None = None,
    weights: Data | None = None,
    regularizer: Regularizer | None = None,
    labeled: Data | None = None,
    init: Mixture | Params | Data | None = None,
    num_restarts: int = RESTARTS,
    max_steps: int = MAX_STEPS,
    tolerance: ArrayLike = TOLERANCE,
    floor: ArrayLike | None = None,
    axis_name: Hashable | None = None,
) -> tuple[Mixture, Info]:
    """Fit p(x | k) = Σ_m w_km·N(μ_km, Σ_km) to each class by maximum likelihood.

    A labelled row meets only its own class's components, so a step costs n·M·d². The options
    that are not listed here are those of `fit`.

    Args:
        key: for the k-means++ starts. It may be None with `init` or with one component.
        x: rows `(n, d)`.
        y: labels `(n,)` in 0..K−1, or responsibilities `(n, K)`.
        num_components: M, or a count for each class. It is static under `jit`.
        covariance: `"full"`, `"diagonal"`, `"spherical"`, or a `Kind` that supports `"em"`. One
            of mclust's codes ties the components of all classes; with a code for each class, each
            ties those of its own class.
        shared: False for a covariance for each component, `"class"` for one for each class, and
            True for one in all, which is Hastie and Tibshirani's mixture discriminant analysis.
        labeled: `(n,)`, True where the label is known. The other labels may hold anything.
        init: a model to start from, or each row's responsibilities `(n, M)` or component `(n,)`
            within its class. There is then one run.
        num_restarts: the number of k-means++ starts. A run with a collapsed component loses to
            any run without; otherwise the greatest likelihood wins.
        max_steps: the most M steps of a run.
        tolerance: stop when two steps in a row each change the mean log-likelihood by less. With
            0, take exactly `max_steps`.
        floor: in no direction does a component's variance fall under this part of the pooled
            within-class variance. None is 1e-5 for a component that collapses, and no floor for one
            that is merely narrow, as those of far modes are; and a component is never narrower
            than the rounding of a column's recorded values.

    Raises:
        ValueError: for a bad shape or option, or a bad value in concrete input. Under a
            transformation, a bad value makes the model NaN.

    Example:
        >>> import gdajax as gda
        >>> x = [[-5.0], [-3.0], [3.0], [5.0], [-1.0], [1.0]]
        >>> model, info = fit_mixture(
        ...     jax.random.key(0), x, [0, 0, 0, 0, 1, 1], num_components=(2, 1), shared=True
        ... )
        >>> gda.predict(model, [[-4.0], [0.0], [4.0]]).tolist(), bool(info.converged)
        ([0, 1, 0], True)
    """
    rows, mask = training_rows(x, y, weights, labeled, num_classes)
    places = component_places(num_components, rows.num_classes)
    restarts = check_count(num_restarts, "num_restarts")
    start, shares = choose_start(key, init, places, restarts, rows)
    options = Options(covariance, shared, class_prior, regularizer, floor, tolerance, max_steps)
    models = places.shape[1] * (1 if start.restarts is None else restarts)
    problem = Problem.of(rows, mask, options, axis_name, models=models)
    problem = with_grain(problem, places)
    if shares is not None and len(shares) < len(problem.rows.x):
        shares = lengthened(shares, len(problem.rows.x))
    solution = solve(problem, Gaussian(), start, shares)
    return solution.mixture, report(solution, problem)


def component_places(num_components: Any, num_classes: int) -> np.ndarray[Any, Any]:
    """Which of the M places of each class hold a component, `(K, M)`."""
    num_components = by_class(num_components, range(num_classes), "num_components")
    listed = isinstance(num_components, Sequence) or np.ndim(num_components)
    given = num_components if listed else [num_components] * num_classes
    counts = np.array([check_count(count, "num_components") for count in given])
    if len(counts) != num_classes:
        raise ValueError(
            f"num_components must be one count, or one for each of the {num_classes} classes, "
            f"not {len(counts)}."
        )
    places: np.ndarray[Any, Any] = np.arange(counts.max())[None] < counts[:, None]
    return places


def choose_start(
    key: Array | None, init: Any, places: Any, restarts: int, rows: Rows
) -> tuple[Start, AnyArray | None]:
    """The start that the arguments ask for, and the responsibilities that go with it."""
    if isinstance(init, Model) or (isinstance(init, tuple) and isinstance(init[0], Model)):
        return FromModel(_checked_model(init, places, rows), places), None
    if init is not None:
        return FromResponsibilities(places), _checked_shares(init, places, rows)
    if places.shape[1] == 1:
        return FromPlainFit(), None
    if key is None:
        raise TypeError("k-means++ starts need a key, such as jax.random.key(0); or pass init.")
    return FromClusters(key, np.arange(restarts, dtype=np.uint32), places), None


def _checked_model(init: Any, places: Any, rows: Rows) -> Mixture:
    init = uncalibrated(init)
    if isinstance(init, Params):
        init = Mixture(init, init.present[..., None].astype(rows.dtype), init.class_prior)
    check_model(init, Mixture)
    shape, needed = (*init.mixing.shape, init.num_features), (*places.shape, rows.x.shape[1])
    if shape != needed:
        raise ValueError(f"init has (classes, components, features) = {shape}, not {needed}.")
    if not isinstance(init.component_params.factor, FullFactor | DiagonalFactor):
        raise ValueError("init must have full, diagonal or spherical covariances.")
    if init.origin.column_order(rows.names) is not None:
        raise ValueError(f"init has the columns {init.origin.names}; put those of x in that order.")
    if on_host(init.mixing) and np.isnan(init.mixing).any():
        raise ValueError("init is NaN, as a fit to bad values is.")
    model: Mixture = jax.tree.map(lambda leaf: leaf.astype(rows.dtype), init)
    return replace(model, components=model.component_params, shared=False)


def _checked_shares(init: Data, places: Any, rows: Rows) -> AnyArray:
    shares, shape = for_padding(as_array(init, "init")), (len(rows.x), places.shape[1])
    if shares.shape == shape[:1]:
        shares = class_numbers(shares, shape[1])[:, None] == np.arange(shape[1])[None]
    if shares.shape != shape:
        raise ValueError(
            f"init must be a model, responsibilities {shape} or component numbers {shape[:1]}, "
            f"not of shape {shares.shape}."
        )
    if all(on_host(array) for array in (shares, rows.y, rows.weights) if array is not None):
        values = used = np.asarray(shares)
        if rows.y.ndim == 1:
            used = values * places[class_numbers(np.asarray(rows.y), len(places))]
        wrong = ~((values >= 0) & np.isfinite(values)).all(1) | ~used.any(1)
        live = True if rows.weights is None else np.asarray(rows.weights) != 0
        if at := first_index(wrong & live):
            raise ValueError(
                f"init gives row {at[0]} no share in a component of its class, or one that is "
                "negative or not finite."
            )
    return shares if rows.y.ndim == 1 else for_each_class(shares, rows.num_classes)
