"""Ready-made true models."""

from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from gdajax._base.arrays import Data
from gdajax._base.checks import AMOUNT, Range, check_count
from gdajax._base.programs import jit_with
from gdajax._kernels.arithmetic import matmul
from gdajax.kinds import KindLike, kind_and_sharing, structure_of
from gdajax.models import Params
from gdajax.models.construction import from_moments

Setting = Literal[
    "equal-spherical",
    "unequal-spherical",
    "equal-ellipsoidal-low",
    "equal-ellipsoidal-high",
    "unequal-ellipsoidal",
    "unequal-ellipsoidal-shifted",
]
FRIEDMAN_SETTINGS: tuple[Setting, ...] = get_args(Setting)
RATIO = Range("finite and at least 1", lambda v: (v >= 1) & (v < np.inf))


def random_model(
    key: Array,
    *,
    num_classes: int,
    num_features: int,
    covariance: KindLike = "full",
    shared: bool = False,
    separation: ArrayLike = 3.0,
    condition: ArrayLike = 10.0,
    class_prior: Data | None = None,
) -> Params:
    """A random Gaussian model of any of the six kinds.

    Args:
        key: a random key. One key gives the same covariances and directions at any separation.
        num_classes: K, at least 2.
        num_features: d.
        covariance: `"full"`, `"diagonal"` or `"spherical"`.
        shared: whether all classes have one covariance.
        separation: the Mahalanobis distance between the two nearest means, under the mean of the
            covariances. Two equally likely classes that share one have the Bayes error
            Φ(−separation/2).
        condition: eigenvalues are log-uniform between 1/√condition and √condition. The axes of a
            full covariance are uniform.
        class_prior: `(K,)`; equal by default.

    Example:
        >>> import gdajax as gda
        >>> truth = random_model(jax.random.key(0), num_classes=2, num_features=3, shared=True)
        >>> print(f"{gda.mahalanobis_sq(truth, truth.means[0])[1] ** 0.5:.2f}")
        3.00
    """
    shape = check_count(num_classes, "num_classes", 2), check_count(num_features, "num_features")
    numbers = AMOUNT.check(separation, "separation"), RATIO.check(condition, "condition")
    settings = (jnp.asarray(number, float) for number in numbers)
    covariance, shared = kind_and_sharing(covariance, shared)
    axes = structure_of(covariance).axes
    means, entries = _random_moments(key, *settings, shape, axes, shared)
    return from_moments(
        means, entries, class_prior=class_prior, covariance=covariance, shared=shared
    )


@jit_with(3, 4, 5)
def _random_moments(
    key: Array, separation: Array, condition: Array, shape: tuple[int, int], axes: int, shared: bool
) -> tuple[Array, Array]:
    mean_key, value_key, axis_key = jax.random.split(key, 3)
    groups, width = 1 if shared else shape[0], shape[1]
    points = jax.random.normal(mean_key, shape)
    gaps = jax.lax.map(lambda point: jnp.linalg.norm(points - point[None], axis=-1), points)
    nearest = jnp.where(jnp.eye(shape[0], dtype=bool), jnp.inf, gaps).min()
    points = (points - points.mean(0, keepdims=True)) * (separation / nearest)
    values = condition ** (jax.random.uniform(value_key, (groups, width)[: 1 + bool(axes)]) - 0.5)
    if axes == 2:
        rotations = jax.random.orthogonal(axis_key, width, (groups,))
        values = matmul(rotations * values[:, None], rotations.mT)
        means = matmul(points, jnp.linalg.cholesky(values.mean(0)).T)
    else:
        means = points * jnp.sqrt(values.mean(0)).reshape(1, -1)
    return means, values[0] if shared else values


def friedman_setting(name: Setting, num_features: int) -> Params:
    """One of the six three-class problems of Friedman (1989), with equal priors.

    The first class is centred on 0. The covariances are diagonal; for feature i = 1..d, let
    e(t) = (9t/(d − 1) + 1)². In the ellipsoidal settings, μ₃ᵢ = (−1)ⁱ·μ₂ᵢ.

    | `name` | variances | μ₂ |
    | --- | --- | --- |
    | `"equal-spherical"` | 1 | 3 along feature 1, and μ₃ 3 along feature 2 |
    | `"unequal-spherical"` | 1, 4 and 9 | 3 along feature 1, and μ₃ 4 along feature 2 |
    | `"equal-ellipsoidal-low"` | e(i − 1) | 2.5·√(e(i − 1)/d)·(d − i)/(d/2 − 1) |
    | `"equal-ellipsoidal-high"` | e(i − 1) | 2.5·√(e(i − 1)/d)·(i − 1)/(d/2 − 1) |
    | `"unequal-ellipsoidal"` | e(i − 1), e(d − i) and e(i − (d − 1)/2) | 0 |
    | `"unequal-ellipsoidal-shifted"` | the same | 14/√d |

    Published versions differ in the unequal variances. These are those of R's klaR.

    Example:
        >>> friedman_setting("unequal-spherical", 2).means.tolist()
        [[0.0, 0.0], [3.0, 0.0], [0.0, 4.0]]
    """
    if name not in FRIEDMAN_SETTINGS:
        raise ValueError(f"name must be one of {', '.join(FRIEDMAN_SETTINGS)}, not {name!r}.")
    spherical, shared = name.endswith("spherical"), name.startswith("equal")
    d = check_count(num_features, "num_features", 2 if spherical else 3)
    if spherical:
        means = np.eye(3, d, -1) * np.array([0, 3, 3 if shared else 4])[:, None]
        variances: Any = 1.0 if shared else np.array([1.0, 4.0, 9.0])
        return from_moments(means, variances, covariance="spherical", shared=shared)

    i = np.arange(1, d + 1)
    variances = (9 * np.array([i - 1, d - i, i - (d - 1) / 2]) / (d - 1) + 1) ** 2
    if shared:
        variances = variances[0]
        second = 2.5 * np.sqrt(variances / d) * (d - i if name.endswith("low") else i - 1)
        second /= d / 2 - 1
    elif variances.min() < 1e-12:
        raise ValueError(
            f"With {d} features, {name!r} has a variance of 0. Take one more or fewer."
        )
    else:
        second = np.full(d, 14 / np.sqrt(d) if name.endswith("shifted") else 0.0)
    means = np.array([0 * second, second, (-1) ** i * second])
    return from_moments(means, variances, covariance="diagonal", shared=shared)
