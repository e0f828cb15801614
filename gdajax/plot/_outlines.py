"""The ellipses of each kind of model in the plane of two features, in float64 on the host."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from numpy.typing import NDArray

from gdajax._base.checks import PROPER_SHARE
from gdajax._base.programs import jit
from gdajax._kernels.arithmetic import matmul
from gdajax.bayes import Posterior
from gdajax.models import Mixture, Model, Params, uncalibrated
from gdajax.models.student import Student

type Floats = NDArray[np.float64]

NUM_VERTICES = 128


class Outline(NamedTuple):
    """One ellipse."""

    label: int
    weight: float
    """The share of its class that it stands for."""
    vertices: Floats


def exact_means(params: Params) -> Floats:
    """The means `(K, d)` with every digit of the origin, which float32 would round away."""
    return params.origin.on_host() + np.asarray(params.offsets, np.float64)


@jit
def _covariances_of(params: Params, selector: Array) -> Array:
    """The selected block of each covariance, without building the whole of a wide one."""
    selector = selector.astype(params.offsets.dtype)
    return matmul(params.factor.covariance().apply(selector), selector.T[None])


def _parts(model: Model) -> tuple[Params, Any, Any, Any]:
    """The model's Gaussians, their weights `(K, M)`, degrees of freedom and variance factors."""
    whole = np.asarray(model.present)[:, None]
    if isinstance(model, Params):
        return model, whole, np.inf, 1.0
    if isinstance(model, Mixture):
        return model.component_params, model.mixing, getattr(model.components, "df", np.inf), 1.0
    if isinstance(model, Student):
        return model.params, whole, model.df, 1.0
    if isinstance(model, Posterior):
        return model.params, whole, model.df, 1 + 1 / np.asarray(model.mean_strength)
    raise TypeError(f"A {type(model).__name__} has no ellipses. Pass mass=None, and x or limits.")


def _squared_radius(mass: float, df: float) -> float:
    """The quantile of the squared Mahalanobis distance in two dimensions: χ²₂, or 2·F(2, df)."""
    gaussian = -2 * np.log1p(-mass)
    return float(gaussian if np.isinf(df) else df * np.expm1(gaussian / df))


def _unit_ellipse(covariance: Floats) -> Floats:
    """Points at Mahalanobis distance 1. Going by the correlation suits any units, and rank 1."""
    sds = np.sqrt(np.maximum(covariance.diagonal(), 0))
    correlation = np.clip(covariance[0, 1] / sds.prod(), -1, 1) if sds.all() else 0
    angles = np.linspace(0, 2 * np.pi, NUM_VERTICES, endpoint=False)
    half = np.arccos(correlation) / 2
    points: Floats = sds * np.cos(angles[:, None] + np.array([half, -half]))
    return points


def outlines(model: Model, columns: Sequence[int], mass: float | Sequence[float]) -> list[Outline]:
    """For each class or component, the level sets that hold these shares of its marginal."""
    masses = np.atleast_1d(np.asarray(mass, float))
    if masses.ndim > 1:
        raise ValueError(f"mass must be one or more numbers in a flat list, not {mass}.")
    PROPER_SHARE.check_each(masses, "mass")
    params, weights, df, spread = _parts(uncalibrated(model))
    centres, weights = exact_means(params)[:, list(columns)], np.asarray(weights, float)
    selector = np.array(columns)[:, None] == np.arange(model.num_features)
    matrices = np.broadcast_to(np.asarray(_covariances_of(params, selector)), (len(centres), 2, 2))
    df, spread = (np.broadcast_to(np.asarray(part, float), len(centres)) for part in (df, spread))
    found = []
    for i in np.flatnonzero(weights):
        unit = _unit_ellipse(spread[i] * matrices[i].astype(float))
        for share in masses:
            vertices = centres[i] + _squared_radius(share, df[i]) ** 0.5 * unit
            found.append(Outline(int(i) // weights.shape[1], weights.flat[i], vertices))
    return found
