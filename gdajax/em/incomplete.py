"""Fitting Gaussian classes to rows with missing cells."""

import functools
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from gdajax._arrays import Data, check_flag, float_type, on_host
from gdajax._kernels.arithmetic import divide, einsum, matmul, take
from gdajax._kernels.blocks import Axes, Blocks, total
from gdajax._kernels.components import component_distances
from gdajax._kernels.missing import condition
from gdajax._pytree import is_traced, pytree, static
from gdajax._rows import Chunk, Rows
from gdajax.covariance import Kind
from gdajax.em.engine import on_devices, report, single_component, solve
from gdajax.em.expectation import Components, Design, Gaussian, Terms
from gdajax.em.loop import Info
from gdajax.em.maximization import FLOOR
from gdajax.em.problem import Problem, centred_chunk, training_rows
from gdajax.em.starts import FromPlainFit
from gdajax.params import Params
from gdajax.regularizers import Regularizer
from gdajax.stats import Stats, summarize_rows


@pytree
class MissingCells(Gaussian):
    """Each missing cell is replaced by its conditional mean, and adds its conditional variance."""

    most: int = static()
    """A bound on the missing cells of one row, for full covariances; otherwise 1."""

    @property
    def cost(self) -> int:
        return self.most

    def attach(self, components: Components, design: Design) -> Components:
        if components.metric.whitening.ndim == 3:
            return components
        standardised = components.metric.whitening[:, 0] * design.sds[None, None]
        return components._replace(extra=matmul(standardised.mT, standardised))

    def terms(self, own: Components, sds: Array, block: Blocks) -> Terms:
        assert block.observed is not None
        missing, means = ~block.observed & (sds > 0)[:, None], own.means.mT
        x = jnp.where(block.observed[None], own.rows_of(block), means)
        if own.extra is None:
            ratios = jnp.where(
                missing[None], divide(1, own.metric.whitening.mT * sds[None, :, None]), 1
            )
            log_det = 2 * jnp.log(ratios).sum(1)
            variances = jnp.where(missing[None], (ratios * sds[None, :, None]) ** 2, 0)

            def unseen(weights: Array) -> Array:
                return (weights * variances).sum(-1)[:, None]

        else:
            residuals = (x - means) * divide(1, sds)[None, :, None]
            shifts, roots, log_det = condition(own.extra, residuals, missing, self.most)
            x = x + shifts * sds[None, :, None]

            def unseen(weights: Array) -> Array:
                weighted = weights[:, 0, :, None, None] * roots
                sums = einsum("cnqi,cnqj->cij", weighted, jnp.broadcast_to(roots, weighted.shape))
                return (sums * jnp.outer(sds, sds)[None])[:, None]

        # At the conditional mean, a row's distance is that of its observed cells alone.
        distances = component_distances(x, own.metric)
        seen = (block.observed & (sds > 0)[:, None]).sum(0, dtype=sds.dtype)
        return Terms(x, -0.5 * (distances - (log_det + seen[None])[:, None]), None, unseen)


@functools.partial(jax.jit, static_argnums=1)
def _filled(chunk: Chunk, axis_name: Hashable | None) -> Array:
    """The rows with their class's mean in each NaN cell, or else the mean of all classes."""

    def local(unused: None, rows: Any, axes: Axes) -> Array:
        labels, weights, _ = replace(chunk, x=rows[0], y=rows[1], weights=rows[2]).memberships()
        assert labels is not None
        x, count = rows[0].astype(float_type(rows[0])), chunk.num_classes
        weights = jnp.ones_like(x[:, 0]) if weights is None else weights
        seen = jnp.where(jnp.isnan(x), 0, weights[:, None])

        def means(groups: Array, count: int) -> tuple[Array, Array]:
            # About one of the group's own values, the mean of a constant is exact.
            values = lax.stop_gradient(jnp.where(seen > 0, x, -jnp.inf))
            pivots = jax.ops.segment_max(values, groups, count)
            pivots = jnp.nan_to_num(lax.pmax(pivots, axes) if axes else pivots, neginf=0)
            parts = seen * jnp.where(seen > 0, x - take(pivots, groups), 0), seen
            sums, counts = total([jax.ops.segment_sum(p, groups, count) for p in parts], axes)
            return pivots + divide(sums, counts), counts

        (own, counts), (overall, _) = means(labels, count), means(jnp.zeros_like(labels), 1)
        return jnp.where(jnp.isnan(x), take(jnp.where(counts > 0, own, overall), labels), x)

    return on_devices(local, None, (chunk.x, chunk.y, chunk.weights), axis_name, reduces=False)


def _summarize_filled(rows: Rows, kind: Kind, shared: bool, axis_name: Hashable | None) -> Stats:
    chunk = centred_chunk(rows)
    stats = summarize_rows(replace(rows, x=_filled(chunk, axis_name)), kind, shared, axis_name)
    if chunk.origin is None:
        return stats
    offsets = jnp.where(stats.counts[:, None] == 0, 0, stats.means)
    return replace(stats, origin=jax.tree.map(jnp.asarray, chunk.origin), offsets=offsets)


def _most_missing(rows: Rows) -> int:
    """A bound on the NaN cells in one row: a power of two, so that data sets share a trace."""
    width = rows.x.shape[1]
    if is_traced(rows.x):
        return width
    with jax.ensure_compile_time_eval():
        counts = (rows.x != rows.x).sum(1)
    if not on_host(counts):
        return width
    live = rows.weights is None or not on_host(rows.weights) or np.asarray(rows.weights) != 0
    most = int(np.where(live, np.asarray(counts), 0).max())
    return min(width, 1 << max(most - 1, 0).bit_length())


@jax.jit
def _in_subspace(params: Params, reference: Params) -> Params:
    """The means of the dropped columns as the combinations of the kept ones that they are."""
    moves = params.factor.support.extend(params.offsets - reference.offsets)
    return replace(
        params,
        offsets=jnp.where(params.kept_features[None], params.offsets, reference.offsets + moves),
    )


def fit_incomplete(
    x: Data,
    y: Data,
    *,
    num_classes: int | None = None,
    covariance: Kind = "full",
    shared: bool = False,
    class_prior: Data | None = None,
    weights: Data | None = None,
    regularizer: Regularizer | None = None,
    labeled: Data | None = None,
    max_steps: int = 500,
    tolerance: ArrayLike = 1e-8,
    floor: ArrayLike = FLOOR,
    axis_name: Hashable | None = None,
) -> tuple[Params, Info]:
    """Fit a Gaussian to each class by maximising the likelihood of the cells that are not NaN.

    That is the right estimate when cells are missing at random: when whether one is missing does
    not depend on its own value, given the rest of its row. The options are those of
    `fit_mixture`. Score incomplete rows with `observed=`, and fill them in with `impute`.

    Example:
        >>> x = [[0.0, 0.0], [1.0, 2.0], [2.0, 1.0], [3.0, 3.0], [9.0, float("nan")]]
        >>> params, info = fit_incomplete(x, [0] * 5)
        >>> print(f"{params.means[0, 0]:.1f} {params.means[0, 1]:.1f}")
        3.0 2.7
    """
    rows, mask = training_rows(x, y, weights, labeled, num_classes)
    problem = Problem.of(
        rows,
        mask,
        covariance=covariance,
        shared=check_flag(shared, "shared"),
        class_prior=class_prior,
        regularizer=regularizer,
        floor=floor,
        tolerance=tolerance,
        max_steps=max_steps,
        axis_name=axis_name,
        summarize=_summarize_filled,
        incomplete=True,
    )
    family = MissingCells(_most_missing(rows) if problem.stats.covariance.correlated else 1)
    params, info = single_component(solve(problem, family, FromPlainFit()))
    return _in_subspace(params, problem.reference), report(info, problem)
