"""Fitting Student-t classes, in which each row's weight falls with its distance."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Float

from gdajax._base.arrays import AnyArray, Data, aligned, float_type, on_host
from gdajax._base.programs import jit_with
from gdajax._base.pytree import pytree, static
from gdajax._base.rows import Chunk, Rows
from gdajax._kernels.arithmetic import divide
from gdajax._kernels.blocks import Blocks, sum_blocks
from gdajax._kernels.components import component_distances
from gdajax._kernels.devices import Axes, on_devices, total
from gdajax._kernels.medians import column_medians
from gdajax.em.engine import report, single_component, solve
from gdajax.em.expectation import Components, Design, Gaussian, Terms, by_covariance, divide_rows
from gdajax.em.loop import Info
from gdajax.em.maximization import FLOOR
from gdajax.em.problem import Options, Problem, summarize_plainly, training_rows
from gdajax.em.starts import FromPlainFit
from gdajax.fitting.regularizers import Regularizer
from gdajax.fitting.stats import Stats
from gdajax.kinds import KindLike, kind_and_sharing, kind_of
from gdajax.models import Sharing
from gdajax.models.student import Student, log_constant, log_kernel

FIRST_DF, LEAST_DF, MOST_DF = 8.0, 1.0, 1000.0
# In the start, a cell this many typical deviations from its column's median loses influence.
WILD = 30.0


def _log_density(distances: Array, df: Array, width: Array) -> Array:
    """`Terms.log_density` for squared distances `(C, M, n)` and `df` `(C,)`."""
    constants = log_constant(jnp.zeros_like(df), df, width)
    constants += 0.5 * float(np.log(2 * np.pi * np.e)) * width
    return constants[:, None, None] + log_kernel(distances, df[:, None, None], width)


def _df_slopes(own: Components, width: Array, block: tuple[Blocks, None]) -> tuple[Array, Array]:
    """Two derivatives of each class's expected log-likelihood with respect to log ν."""
    rows, df = block[0], own.extra
    distances = component_distances(own.rows_of(rows), own.metric)
    weights, number = divide_rows(own, _log_density(distances, df, width), rows)

    def objective(df: Array) -> Array:
        return (weights * _log_density(distances, df, width)).sum((1, 2))

    def slope(df: Array) -> Any:
        return jax.jvp(objective, (df,), (df,))[1]

    return jnp.stack(jax.jvp(slope, (df,), (df,)), -1), number


@pytree
class HeavyTails(Gaussian):
    """A t density is a Gaussian whose precision has a gamma-distributed factor for each row."""

    df: Float[Array, " k"]
    estimated: bool = static()

    def attach(self, components: Components, design: Design) -> Components:
        return components._replace(extra=self.df)

    def terms(self, own: Components, sds: Array, block: Blocks) -> Terms:
        x = own.rows_of(block)
        distances = component_distances(x, own.metric)
        width, inverse = (sds > 0).sum(dtype=sds.dtype), 1 / own.extra[:, None, None]
        influence = (1 + width * inverse) / (1 + distances * inverse)
        return Terms(x, _log_density(distances, own.extra, width), influence)

    def improve(self, components: Components, design: Design) -> Self:
        # A step on the likelihood itself (ECME, Liu and Rubin 1994) is far quicker than EM's.
        if not self.estimated:
            return self
        width = (design.sds > 0).sum(dtype=self.df.dtype)
        own, blocks = self.attach(components, design), (design.blocks, None)
        slopes, _ = sum_blocks(_df_slopes, own, width, blocks, len(design.sds))
        slope, curvature = by_covariance(total(slopes, design.axes)[:, None], design.shared).T
        # Newton's step, damped so that it cannot overshoot where the likelihood is flat.
        step = divide(slope, jnp.abs(curvature) + 2 * jnp.abs(slope))
        return replace(self, df=jnp.clip(self.df * jnp.exp(step), LEAST_DF, MOST_DF))

    def expansion(self, counts: Array, influential: Array, design: Design) -> Array:
        if not kind_of(design.kind).plain:  # A constraint may leave the scale no freedom.
            return super().expansion(counts, influential, design)
        # The mean influence is 1 at the maximum. Dividing by it gets there in a few steps, not in
        # about d/ν of them (Kent, Tyler and Vardi 1994; Liu, Rubin and Wu 1998).
        df = jnp.minimum(self.df, 1 / jnp.finfo(counts.dtype).eps)[:, None]
        counts = by_covariance(df * counts, design.shared)
        influential = by_covariance(df * influential, design.shared)
        return jnp.where(counts == 0, 1, divide(influential, counts))

    def num_parameters(self, present: Array, shared: Sharing) -> Array | int:
        return (1 if shared else present.sum()) if self.estimated else 0


@jit_with(1)
def tamed_weights(chunk: Chunk, axis_name: Hashable | None) -> Array:
    """The weights, lowered so that no row's square counts for more than WILD² typical ones."""

    def local(_: None, rows: Any, axes: Axes) -> Array:
        x = rows[0].astype(float_type(rows[0]))
        weights = jnp.ones_like(x[:, 0]) if rows[1] is None else rows[1].astype(x.dtype)
        gaps = jnp.abs(x - column_medians(x, weights, axes)[None])
        gaps = lax.stop_gradient(jnp.where(weights[:, None] != 0, gaps, 0))
        counted = jnp.where(gaps > 0, lax.stop_gradient(weights)[:, None], 0)
        logs = counted * jnp.log(jnp.where(gaps > 0, gaps, 1))
        typical = jnp.exp(divide(*total((logs.sum(0), counted.sum(0)), axes)))
        return weights * jnp.minimum(1, WILD / (gaps / typical[None]).max(1)) ** 2

    return on_devices(local, None, (chunk.x, chunk.weights), axis_name, reduces=False)


def _summarize_tamed(
    rows: Rows, kind: KindLike, shared: bool, axis_name: Hashable | None
) -> tuple[Stats, Rows]:
    """One gross outlier would make a plain fit singular, and its floor higher than the rest."""
    weights = tamed_weights(rows.whole(), axis_name)
    return summarize_plainly(replace(rows, weights=weights), kind, shared, axis_name)


def checked_df(df: Data | None, rows: Rows) -> AnyArray:
    given = aligned(FIRST_DF if df is None else df, "df", range(rows.num_classes))
    if given.shape not in ((), (rows.num_classes,)):
        raise ValueError(
            f"df must be None, one number, or one for each of the {rows.num_classes} classes, not "
            f"of shape {given.shape}."
        )
    if not on_host(given):
        valid = jnp.where(given > 0, given, jnp.nan).astype(rows.dtype)
        return jnp.broadcast_to(valid, (rows.num_classes,))
    if not np.all(np.asarray(given) > 0):
        raise ValueError(f"df must be positive, not {df!r}.")
    return np.broadcast_to(np.asarray(given, rows.dtype), rows.num_classes)


def fit_student(
    x: Data,
    y: Data,
    *,
    df: Data | None = None,
    num_classes: int | None = None,
    covariance: KindLike = "full",
    shared: bool = False,
    class_prior: Data | None = None,
    weights: Data | None = None,
    regularizer: Regularizer | None = None,
    labeled: Data | None = None,
    max_steps: int = 200,
    tolerance: ArrayLike = 1e-8,
    floor: ArrayLike = FLOOR,
    axis_name: Hashable | None = None,
) -> tuple[Student, Info]:
    """Fit a multivariate t to each class by maximum likelihood, so that outliers do not drag it.

    A row at squared distance m has the weight (ν + d)/(ν + m) in its class's location and scale
    matrix. The options that are not listed here are those of `fit_mixture`.

    Args:
        x: rows `(n, d)`.
        y: labels `(n,)` in 0..K−1, or responsibilities `(n, K)`.
        df: the degrees of freedom ν, one number or `(K,)`; infinity gives Gaussians. With None,
            they are estimated between 1 and 1,000: for each class, or once if `shared`.
        shared: whether all classes have one scale matrix.

    Example:
        >>> model, info = fit_student([[-1.0], [0.0], [1.0], [0.5], [-0.5], [999.0]], [0] * 6, df=2)
        >>> print(f"{model.means[0, 0]:.2f}")
        0.00
    """
    rows, mask = training_rows(x, y, weights, labeled, num_classes)
    family = HeavyTails(jnp.asarray(checked_df(df, rows)), df is None)
    covariance, shared = kind_and_sharing(covariance, shared)
    options = Options(covariance, shared, class_prior, regularizer, floor, tolerance, max_steps)
    problem = Problem.of(rows, mask, options, axis_name, summarize=_summarize_tamed)
    solution = single_component(solve(problem, family, FromPlainFit()))
    model = Student(solution.mixture.component_params, solution.family.df)
    return model, report(solution, problem)
