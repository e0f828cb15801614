"""Bayes decisions under a loss matrix."""

from typing import Any

import numpy as np
from jaxtyping import Array, Float, Int

from gdajax._base.arrays import AnyArray, Data, aligned, on_host
from gdajax._base.checks import check_class_prior, check_representable, first_index
from gdajax._base.frames import numbering, row_labels
from gdajax._kernels.arithmetic import matmul
from gdajax._kernels.softmax import best_index, softmax
from gdajax.models import Model, check_model
from gdajax.scoring.evaluation import OfDiscriminants, evaluate


def _risks(scores: Array, loss: Array) -> Array:
    return matmul(softmax(scores), loss.T.astype(scores.dtype))


def _actions(scores: Array, loss: Array) -> Array:
    return best_index(-_risks(scores, loss))


def _under_loss(
    reduce: Any, model: Model, x: Data, loss: Data, observed: Data | None, prior: Data | None
) -> Array:
    check_model(model)
    extra = check_class_prior(prior, model.num_classes), loss_matrix(model, loss)
    return evaluate(OfDiscriminants(reduce), model, x, observed, extra)


def loss_matrix(model: Model, given: Data) -> AnyArray:
    """A checked loss. A dataframe's columns are class numbers, and its index may number actions."""
    loss = aligned(given, "loss", numbering(row_labels(given)), range(model.num_classes))
    if loss.ndim != 2 or loss.shape[1] != model.num_classes or not len(loss):
        raise ValueError(
            "loss must have a row for each action and a column for each of the "
            f"{model.num_classes} classes, not shape {loss.shape}."
        )
    if on_host(loss) and (at := first_index(~np.isfinite(np.asarray(loss)))):
        raise ValueError(f"loss must be finite; action {at[0]} has {loss[at]} for class {at[1]}.")
    if isinstance(loss, np.ndarray):
        check_representable(np.abs(loss).max(), "loss", model.class_prior.dtype)
    return loss


def conditional_risk(
    model: Model,
    x: Data,
    loss: Data,
    *,
    observed: Data | None = None,
    class_prior: Data | None = None,
) -> Float[Array, "... a"]:
    """The expected cost of each action, Σ_k loss[a, k]·p(k | x).

    `loss[a, k]` is the cost of action a when the class is k. There may be more actions than
    classes.
    """
    return _under_loss(_risks, model, x, loss, observed, class_prior)


def decide(
    model: Model,
    x: Data,
    loss: Data,
    *,
    observed: Data | None = None,
    class_prior: Data | None = None,
) -> Int[Array, "..."]:
    """The action of least risk: the first, in a tie, and −1 for a row that cannot be scored.

    Example:
        A third action, reject, costs 0.2 whatever the class.

        >>> import gdajax as gda
        >>> params = gda.from_moments([[-1.0], [1.0]], [[1.0]], shared=True)
        >>> decide(params, [[-2.0], [0.1], [2.0]], [[0, 1], [1, 0], [0.2, 0.2]]).tolist()
        [0, 2, 1]
    """
    return _under_loss(_actions, model, x, loss, observed, class_prior)
