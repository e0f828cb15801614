"""A score for each column: F, or t scores that allow for the correlations."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from gdajax._base.arrays import Data
from gdajax._base.checks import SHARE, check_count, check_flag
from gdajax._base.faults import Faults
from gdajax._base.programs import SMALL_WITHOUT_ROWS, jit_with
from gdajax._base.pytree import pytree
from gdajax._base.rows import Rows
from gdajax._kernels.arithmetic import divide, inverse_sqrt, matmul, sqrt, weighted_sum
from gdajax._kernels.spectral import eigenpairs
from gdajax._kernels.tails import ScaledF
from gdajax.covariance import Covariance
from gdajax.covariance.moments import identity_intensity
from gdajax.covariance.woodbury import WoodburyCovariance
from gdajax.fitting.pooled import Pooled, pooled_evidence, report
from gdajax.fitting.precision import with_enough_digits
from gdajax.fitting.step import Evidence

# An eigenvalue is lost in rounding under this many steps of the float type, beside the largest.
LOST_STEPS = 16


@pytree
class Ranking:
    """The columns by merit. A constant column has the score 0 and the p-value 1.

    NumPy reads it as its `scores`, so `rank_features` can be scikit-learn's `score_func`.
    """

    features: Int[Array, " m"]
    """Column numbers, the best first: all of them, or `max_features`."""
    selected: Bool[Array, " d"]
    """The same columns, as a mask."""
    scores: Float[Array, " d"]
    """Σ_k (1 − π_k)·t_k²/(K − 1). Without decorrelation, that is `f`."""
    t: Float[Array, "k d"]
    """Each class's mean less the mean of all rows, in standard errors, and perhaps decorrelated."""
    f: Float[Array, " d"]
    """The F statistic of each column's own analysis of variance."""
    p_values: Float[Array, " d"]
    """Those of `f`, with no correction for their number."""
    shrinkage: Float[Array, ""]
    """The γ of the decorrelation; 1 if there was none."""
    failed: Bool[Array, ""]
    """Whether the input was bad under a transformation. No column is then selected."""

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        return np.array(self.scores, dtype, copy=copy)


def rank_features(
    x: Data,
    y: Data,
    *,
    max_features: int | None = None,
    decorrelate: bool = True,
    shrinkage: Data | None = None,
    num_classes: int | None = None,
    weights: Data | None = None,
) -> Ranking:
    """Rank the columns by how well they separate the classes, whatever their units.

    With pooled standard deviations s, class k has the scores t_k = (μ_k − μ̄)/(s·√(1/n_k − 1/n)).
    Decorrelated, they are ((1 − γ)·R + γ·I)^(−1/2)·t_k for the correlations R within the classes:
    the CAT scores of R's sda. Those give credit to a column that cancels the noise in others, and
    share it among columns that say the same.

    Args:
        x: rows `(n, d)`. Wide data needs no d×d matrix.
        y: labels `(n,)` in 0..K−1, or responsibilities `(n, K)`.
        max_features: how many of the best columns to list; by default, all.
        decorrelate: if False, rank by F, which takes one pass over the rows.
        shrinkage: γ. By default it is estimated, as `OAS` does.
        num_classes: K. It is needed when the labels are traced.
        weights: `(n,)`. An integer repeats a row, and 0 deletes it whatever it holds.

    Example:
        >>> x = [[0, 0], [2, 1], [4, 2], [1, 3], [3, 4], [5, 5]]
        >>> ranking = rank_features(x, [0, 0, 0, 1, 1, 1], decorrelate=False)
        >>> print(ranking.features, f"{ranking.f[1]:.1f} {ranking.p_values[1]:.3f}")
        [1 0] 13.5 0.021
    """
    rows, decorrelate = Rows.of(x, y, weights, num_classes), check_flag(decorrelate, "decorrelate")
    count = rows.x.shape[1] if max_features is None else check_count(max_features, "max_features")
    if shrinkage is not None and not decorrelate:
        raise ValueError("shrinkage is that of the correlations, so it needs decorrelate=True.")
    share = None if shrinkage is None else SHARE.check(shrinkage, "shrinkage")

    def of_rows(rows: Rows) -> Ranking:
        evidence = pooled_evidence(rows, correlated=decorrelate)
        ranking, faults = _rank(evidence, share, count)
        report(faults, evidence.stats, rows)
        return ranking

    return with_enough_digits(of_rows, rows)


def comparable_classes(pooled: Pooled) -> tuple[Array, Array, dict[str, Array]]:
    """The degrees of freedom between and within the classes, and the flags for `Faults`."""
    moments = pooled.moments
    between = (moments.counts != 0).sum(dtype=moments.counts.dtype) - 1
    within = moments.freedom.sum()
    message = "Columns are judged by two or more classes with rows, one of which has two or more."
    return between, within, pooled.flags | {message: ~((between > 0) & (within > 0))}


def _decorrelated(t: Array, correlations: Covariance, share: Array) -> tuple[Array, Array]:
    """t·((1 − γ)·R + γ·I)^(−1/2), and whether that matrix is singular."""
    flat = correlations.variances()[0] < 0.5
    if isinstance(correlations, WoodburyCovariance):
        # With R = AᵀA, a function of R differs from a multiple of I only in the span of A's rows.
        root = correlations.root()[0]
        values, vectors = eigenpairs(matmul(root, root.T))
        least, shrunk = share, sqrt(share + (1 - share) * jnp.maximum(values, 0))
        losses = divide(1 - share, sqrt(share) * shrunk * (sqrt(share) + shrunk))
        along = matmul(matmul(t, root.T), vectors.T) * losses[None]
        result = t * inverse_sqrt(share) - matmul(matmul(along, vectors), root)
    else:
        values, vectors = eigenpairs(correlations.dense()[0] + jnp.diag(flat).astype(t.dtype))
        shrunk = share + (1 - share) * jnp.maximum(values, 0)
        own = jnp.where(flat[None], 0, t)
        least = shrunk[-1]
        result = matmul(matmul(own, vectors.T) * inverse_sqrt(shrunk)[None], vectors)
    singular = least <= LOST_STEPS * jnp.finfo(t.dtype).eps * values[0]
    return jnp.where(flat[None], t, result), singular


@jit_with(2, small=SMALL_WITHOUT_ROWS)
def _rank(evidence: Evidence, share: Array | None, count: int) -> tuple[Ranking, Faults]:
    pooled = Pooled.of(evidence).effective()
    moments, correlations = pooled.moments, pooled.correlations()
    between, within, flags = comparable_classes(pooled)
    others = 1 - moments.shares

    def combined(t: Array) -> Array:
        return divide(weighted_sum(others, t**2), between)

    t = pooled.gaps() * sqrt(divide(moments.counts, others))[:, None]
    scores = f = combined(t)
    if not correlations.correlated:
        share = jnp.ones_like(within)
    elif share is None:
        varying = (correlations.variances()[0] > 0.5).astype(f.dtype)
        share = identity_intensity(correlations, varying, within[None])[0]
        # However many rows there are, the estimate leaves a matrix that the float type can invert.
        largest = sqrt(correlations.square_trace(varying)[0])
        share = jnp.maximum(share, 2 * LOST_STEPS * jnp.finfo(f.dtype).eps * largest)
    if correlations.correlated:
        share = share.astype(f.dtype)
        t, singular = _decorrelated(t, correlations, share)
        flags["shrinkage is out of range."] = jnp.isnan(share)
        flags["The correlations are singular. Raise shrinkage, or leave it out."] = singular
        scores = combined(t)
    features = jnp.argsort(-scores, stable=True)[:count].astype(jnp.int32)
    selected = jnp.zeros(len(f), bool).at[features].set(True)
    p_values = ScaledF(*(jnp.full_like(f, value) for value in (1, between, within))).tail(f)
    faults = Faults.of(flags)
    ranking = faults.spoil(Ranking(features, selected, scores, t, f, p_values, share, faults.any()))
    features = jnp.where(faults.any(), -1, features)
    return replace(ranking, features=features, failed=faults.any()), faults
