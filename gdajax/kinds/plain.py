"""The full, diagonal and spherical kinds, whose estimates are their statistics."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from gdajax._base.checks import check_memory
from gdajax._base.origin import Origin
from gdajax._base.pytree import pytree
from gdajax._base.rows import Chunk, Rows
from gdajax.covariance import Covariance, Moments
from gdajax.covariance.woodbury import WoodburyCovariance
from gdajax.kinds.base import FEATURES, Kind, Route, Statistics
from gdajax.kinds.low_rank import SMALLER_MODELS
from gdajax.kinds.residuals import group_weights, weighted_residuals

# Narrower data gains nothing from being held as residuals.
LEAST_WIDE = 128


def is_wide(rows: Rows) -> bool:
    """Whether full covariances are better held as the residuals, of which y has the number."""
    return bool(rows.x.shape[1] > LEAST_WIDE and rows.x.shape[1] >= 2 * rows.y.size)


@pytree
class Wide:
    """The `Route` that holds full covariances as the residuals themselves."""

    chunk: Chunk

    def __call__(self, origin: Origin, moments: Moments) -> WoodburyCovariance:
        residuals = weighted_residuals(self.chunk, origin, moments)
        basis, loadings = residuals.values[None], group_weights(residuals, moments)
        noise = jnp.zeros_like(moments.shrinkage)
        return WoodburyCovariance.of(basis, loadings, noise, moments.scale, own_axes=False)


@dataclass(frozen=True)
class Plain(Kind):
    """The kind that a structure's name stands for."""

    statistics: Statistics

    supports = frozenset(FEATURES)
    plain = True

    def constrain(self, moments: Moments) -> Covariance:
        return moments.covariance

    def num_parameters(self, width: Array, count: Array) -> Array:
        return count * (jnp.minimum(width, 1), width, width * (width + 1) // 2)[self.structure.axes]

    def route(self, rows: Rows, shared: bool) -> Route | None:
        if not self.structure.correlated or not is_wide(rows):
            return None
        width, count = rows.x.shape[1], rows.y.size
        check_memory(
            f"Full covariances for {rows.num_classes:,} classes in {count:,} × {width:,} data",
            count * (width + count * (1 if shared else rows.num_classes)),
            rows.dtype,
            SMALLER_MODELS,
        )
        return Wide(rows.whole())


class Spherical(Plain):
    """One variance for all columns, which a change of their units would undo."""

    supports = Plain.supports - {"rescaling"}
