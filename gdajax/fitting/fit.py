"""From rows to `Params` in one call."""

from collections.abc import Hashable

from jax import Array, lax

from gdajax._base.arrays import Data
from gdajax._base.checks import check_flag
from gdajax._base.rows import Rows
from gdajax.fitting.estimation import estimate_from
from gdajax.fitting.fourth_moments import all_fourth_moments
from gdajax.fitting.precision import with_enough_digits
from gdajax.fitting.regularizers import Regularizer, needs_matrices, needs_rows, standardizes
from gdajax.fitting.stats import summarize_rows
from gdajax.fitting.step import Evidence
from gdajax.kinds import KindLike, kind_and_sharing, kind_of, structure_of
from gdajax.models import Params


def fit(
    x: Data,
    y: Data,
    *,
    num_classes: int | None = None,
    covariance: KindLike = "full",
    shared: bool = False,
    class_prior: Data | None = None,
    weights: Data | None = None,
    regularizer: Regularizer | None = None,
    unbiased: bool = True,
    strict: bool = False,
    axis_name: Hashable | None = None,
) -> Params:
    """Fit a Gaussian to each class. The defaults give QDA, and `shared=True` gives LDA.

    The estimate is the textbook one, however ill-conditioned, without any redundant columns. If it
    is singular even so, every class is shrunk, by the amount in `params.fallback`.

    Args:
        x: rows `(n, d)`: an array, a dataframe or a SciPy sparse matrix.
        y: labels `(n,)` in 0..K−1, or responsibilities `(n, K)`.
        num_classes: K. It is needed when the labels are traced.
        covariance: `"full"`, `"diagonal"`, `"spherical"`, a `Kind` such as the low-rank one, or
            one of mclust's fourteen codes, such as `"VEV"`, which takes no `shared`.
        shared: whether all classes have one covariance, which makes the boundaries linear.
        class_prior: `(K,)`, normalised here; by default, the classes' shares of the weight.
        weights: `(n,)`. An integer repeats a row, and 0 deletes it whatever it holds.
        regularizer: such as `Friedman`, `Ridge`, `LedoitWolf`, `OAS` or `ShrunkenCentroids`.
        unbiased: divide scatters by n_k − 1, or n − K if shared; otherwise by n_k, or n.
        strict: treat a singular estimate as a bad value. Only constant columns are dropped, and no
            repair is compiled, which saves most of the compile time under a transformation.
        axis_name: inside `shard_map` or `vmap`, the axis over which the rows are divided.

    Raises:
        ValueError: for a bad shape or option, or a bad value in concrete input. Under a
            transformation, a bad value makes the model NaN.

    Example:
        >>> import gdajax as gda
        >>> params = fit([[-2.0], [0.0], [0.0], [2.0]], [0, 0, 1, 1], shared=True)
        >>> print(f"{gda.predict_proba(params, [0.5])[1]:.4f}")
        0.6225
    """
    unbiased = check_flag(unbiased, "unbiased")
    options = *kind_and_sharing(covariance, shared), class_prior, regularizer, unbiased, axis_name
    strict = check_flag(strict, "strict")
    rows = Rows.of(x, y, weights, num_classes, sparse=True)
    return with_enough_digits(lambda rows: fit_rows(rows, *options, strict=strict), rows)


def fit_rows(
    rows: Rows,
    kind: KindLike,
    shared: bool,
    class_prior: Data | None,
    regularizer: Regularizer | None,
    unbiased: bool,
    axis_name: Hashable | None = None,
    *,
    strict: bool = False,
    consistency: Array | None = None,
) -> Params:
    """`fit` for checked rows and flags, in the rows' own working type."""
    by_statistics = axis_name is not None or needs_matrices(regularizer)
    route = None if by_statistics else kind_of(kind).route(rows, shared)
    stats, fourth = summarize_rows(rows, "diagonal" if route else kind, shared, axis_name), None
    if needs_rows(regularizer):
        options = structure_of(kind).correlated, unbiased, standardizes(regularizer)
        fourth = all_fourth_moments(stats, rows, *options)
        fourth = fourth if axis_name is None else lax.psum(fourth, axis_name)
    evidence = Evidence(stats, kind, fourth, route, consistency)
    return estimate_from(
        evidence, class_prior, regularizer, unbiased, rows, axis_name, strict=strict
    )
