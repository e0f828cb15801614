"""Scores that only a mixture has."""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from gdajax._base.arrays import Data
from gdajax._kernels.distances import Scorer
from gdajax.models.base import check_model
from gdajax.models.mixture import Mixture
from gdajax.scoring.evaluation import evaluate


def _within_classes(model: Mixture, _: None) -> Scorer:
    scorer, present = model.component_scorer(relative=True), model.present[None, :, None]
    return lambda x: jnp.where(present, jax.nn.softmax(scorer(x), -1), 0)


def responsibilities(
    model: Mixture, x: Data, *, observed: Data | None = None
) -> Float[Array, "... k m"]:
    """p(m | x, k): how each class would divide a row `(..., d)` among its components.

    Example:
        >>> import gdajax as gda
        >>> parts = gda.from_moments([[-4.0], [4.0]], [[1.0]], shared=True)
        >>> responsibilities(Mixture.of(parts, [[1, 1]]), [0.0]).tolist()
        [[0.5, 0.5]]
    """
    check_model(model, Mixture)
    return evaluate(_within_classes, model, x, observed)
