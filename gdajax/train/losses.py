"""Losses of a model on labelled rows, in nats for each row.

They take any model, rows `(n, d)` and labels `(n,)`, and have gradients in the model and the rows.
An integer weight repeats a row, and 0 deletes it whatever it holds. A bad value raises a
ValueError, or gives NaN under a transformation.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from gdajax._base.arrays import Data
from gdajax._base.checks import SHARE
from gdajax._base.faults import shows_nan
from gdajax._base.origin import Origin
from gdajax._base.programs import jit_with
from gdajax._base.pytree import map_nodes
from gdajax._base.rows import Chunk, Rows
from gdajax._kernels.arithmetic import divide, nan_if
from gdajax._kernels.distances import Scorer
from gdajax.models import Model, check_model
from gdajax.models.discriminant import discriminants
from gdajax.scoring.evaluation import Prepare, borrowed_rows, evaluate


def labelled_rows(model: Model, x: Data, y: Data, weights: Data | None) -> Rows:
    """Checked rows with labels, their columns in the model's order."""
    check_model(model)
    rows = Rows.of(borrowed_rows(model, x), y, weights, model.num_classes).labelled()
    return replace(rows, names=model.origin.names)


def centred(model: Model, chunk: Chunk) -> tuple[Array, Array, Array]:
    """Rows measured from the model's origin, safe labels, and weights, which are NaN if bad.

    Deleted rows become zeros, since what they hold must not reach a gradient.
    """
    labels, weights, bad = chunk.memberships()
    assert labels is not None
    x = chunk.features(model.origin)
    weights = jnp.ones_like(x[:, 0]) if weights is None else weights.astype(x.dtype)
    x = jnp.where(weights[:, None] != 0, x, 0)
    return x, labels, nan_if(bad | ~jnp.isfinite(x).all() | (weights == 0).all(), weights)


def at_zero[AnyModel: Model](model: AnyModel) -> AnyModel:
    """The model of rows that are already measured from its origin."""
    return map_nodes(Origin, lambda origin: jax.tree.map(jnp.zeros_like, origin), model)


def _log_posterior(model: Model, _: None) -> Scorer:
    joint = discriminants(model, None)
    return lambda x: jax.nn.log_softmax(joint(x))


def _log_joint(model: Model, _: None) -> Scorer:
    return discriminants(model, None, relative=False)


def _blended(model: Model, blend: Array) -> Scorer:
    joint = discriminants(model, None, relative=False)

    def scores(x: Array) -> Array:
        # log p(y | x) + blend·log p(x)
        own = joint(x)
        return jax.nn.log_softmax(own) + blend * jax.nn.logsumexp(own, -1, keepdims=True)

    return scores


@jit_with(0)
def _mean_loss(prepare: Prepare, model: Model, chunk: Chunk, blend: Array | None) -> Array:
    x, labels, weights = centred(model, chunk)
    blend = None if blend is None else blend.astype(x.dtype)
    scores = evaluate(prepare, at_zero(model), x, extra=blend)
    own = jnp.take_along_axis(scores, labels[:, None], -1)[:, 0]
    return -(divide(weights, weights.sum()) * jnp.where(weights == 0, 0, own)).sum()


def _loss(
    prepare: Prepare,
    model: Model,
    x: Data,
    y: Data,
    weights: Data | None,
    blend: Data | None = None,
) -> Array:
    rows = labelled_rows(model, x, y, weights)
    value: Array = _mean_loss(prepare, model, rows.whole(), blend)
    if shows_nan(value):
        rows.check_not_empty()
    return value


def generative_loss(
    model: Model, x: Data, y: Data, *, weights: Data | None = None
) -> Float[Array, ""]:
    """The mean of −log p(x, y). `fit(x, y, unbiased=False)` is its minimum.

    Example:
        >>> import gdajax as gda
        >>> params = gda.from_moments([[-1.0], [1.0]], [[1.0]], shared=True)
        >>> print(f"{generative_loss(params, [[1.0]], [1]):.4f}")
        1.6121
    """
    return _loss(_log_joint, model, x, y, weights)


def discriminative_loss(
    model: Model, x: Data, y: Data, *, weights: Data | None = None
) -> Float[Array, ""]:
    """The mean of −log p(y | x): the cross-entropy. For LDA, its minimum is logistic regression.

    Example:
        >>> import gdajax as gda
        >>> params = gda.from_moments([[-1.0], [1.0]], [[1.0]], shared=True)
        >>> print(f"{discriminative_loss(params, [[1.0]], [1]):.4f}")
        0.1269
    """
    return _loss(_log_posterior, model, x, y, weights)


def blended_loss(
    model: Model, x: Data, y: Data, *, blend: Data, weights: Data | None = None
) -> Float[Array, ""]:
    """(1 − blend)·discriminative + blend·generative: the mean of −log p(y | x) − blend·log p(x).

    `blend` lies in 0..1. log p(x) is a sum over d columns, so about 1/d balances the two terms.
    Any positive value keeps the densities meaningful, for outlier scores and missing cells.

    Example:
        >>> import gdajax as gda
        >>> params = gda.from_moments([[-1.0], [1.0]], [[1.0]], shared=True)
        >>> print(f"{blended_loss(params, [[1.0]], [1], blend=0.5):.4f}")
        0.8695
    """
    return _loss(_blended, model, x, y, weights, SHARE.check(blend, "blend"))
