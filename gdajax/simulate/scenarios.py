"""How a study's rows come from a truth: with fixed class sizes, or with faults put in."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from gdajax._base.arrays import Data, aligned
from gdajax._base.checks import SHARE, check_class_prior
from gdajax._base.frames import column_names, numbering, row_labels
from gdajax._base.pytree import pytree, static
from gdajax._kernels.arithmetic import log
from gdajax.models import Model, Params
from gdajax.scoring.sampling import keeps_first_draws, sample_features
from gdajax.simulate.sources import Sampler, Truth, draw, split_truth
from gdajax.simulate.truths import RATIO

# Folded into a data set's key, these give none of the keys that the clean draw splits from it.
OUTLIERS, LABELS, CELLS = range(2**30, 2**30 + 3)


@dataclass(frozen=True, eq=False)
class Scenario:
    """A truth for `study`, with what happens to its training rows.

    The faults are put in in the order of the fields. The rows that escape them are those of the
    clean truth, so the results of a scenario are paired with that truth's.

    Example:
        >>> import gdajax as gda
        >>> truth = gda.from_moments([[-1.0], [1.0]], [[1.0]], shared=True)
        >>> noisy = Scenario(truth, class_shares=[1, 3], label_noise=0.1)
    """

    truth: Truth
    """Any model, or a function `(key, n) -> (x, y)`."""
    _: KW_ONLY
    test: "Truth | Scenario | None" = None
    """Where the test rows come from. By default it is the clean `truth`."""
    class_shares: Data | None = None
    """`(K,)`, normalised here. Class sizes are then fixed, at the nearest whole numbers."""
    outliers: float | None = None
    """The chance that a row is an outlier. It keeps its label."""
    outlier_source: float | Model = 10.0
    """The factor by which an outlier's class is more widely spread, or a model to draw it from."""
    label_noise: Data | None = None
    """The chance that a label becomes one of the others; or `(K, K)`, from row to column."""
    missing: float | None = None
    """The chance that a cell is NaN."""


@pytree
class Source:
    """One side of a scenario, checked. Its numbers are traced, so a grid has one program."""

    model: Model | None
    outliers: Any
    outlier_source: Any
    transitions: Any
    """`(K, K)`: the chance of each recorded label, for each true one."""
    missing: Any
    sampler: Sampler | None = static()
    shares: tuple[float, ...] | None = static()

    @classmethod
    def of(cls, given: Scenario, num_classes: int) -> Self:
        model, sampler = split_truth(given.truth)
        if model is not None and model.num_classes > num_classes:
            raise ValueError(f"The study has {num_classes} classes, and {model} has more.")
        shares = check_class_prior(given.class_shares, num_classes, "class_shares")
        if shares is not None and model is None:
            raise ValueError(
                "class_shares needs a model: a sampling function picks its own labels."
            )
        if shares is not None and model is not None:
            absent = np.pad(
                ~np.asarray(model.present), (0, num_classes - model.num_classes), "edge"
            )
            if (np.asarray(shares) > 0)[absent].any():
                raise ValueError("class_shares asks for rows of a class that the truth lacks.")
        outliers, missing = (
            None if value is None else np.float32(SHARE.check(value, name))
            for name, value in (("outliers", given.outliers), ("missing", given.missing))
        )
        source = None if outliers is None else _outlier_source(given.outlier_source, model)
        transitions = _transitions(given.label_noise, num_classes)
        fixed = None if shares is None else tuple(np.asarray(shares, float).tolist())
        return cls(model, outliers, source, transitions, missing, sampler, fixed)

    @property
    def gaussian(self) -> Params | None:
        """The model, if the classes of the rows are its Gaussians."""
        clean = all(part is None for part in (self.outliers, self.transitions, self.missing))
        return self.model if clean and isinstance(self.model, Params) else None

    def keeps_first_draws(self, key: Array) -> bool:
        """Whether the first rows of a longer draw are the same rows."""
        models = [part for part in (self.model, self.outlier_source) if isinstance(part, Model)]
        return self.model is not None and all(keeps_first_draws(key, model) for model in models)

    def class_sizes(self, count: int) -> NDArray[np.int32] | None:
        """If they are fixed: by the largest remainders, so that they sum to `count`."""
        if self.shares is None:
            return None
        exact = count * np.array(self.shares) / sum(self.shares)
        sizes: NDArray[np.int32] = np.floor(exact).astype(np.int32)
        sizes[np.argsort(sizes - exact, kind="stable")[: count - sizes.sum()]] += 1
        return sizes

    def labels(self, count: int, length: int) -> NDArray[np.int32] | None:
        """If the class sizes are fixed: labels with the classes evenly spread, and then fillers."""
        if (sizes := self.class_sizes(count)) is None:
            return None
        places = np.concatenate([(np.arange(size) + 0.5) / max(size, 1) for size in sizes])
        labels = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)
        return np.pad(labels[np.argsort(places, kind="stable")], (0, length - count), "edge")

    def rows(self, key: Array, count: int, labels: Array | None) -> tuple[Array, Array]:
        """`count` rows and their labels, from the first of any fixed `labels`."""
        if labels is None or self.model is None:
            x, y = draw(key, self.model, self.sampler, count)
        else:
            x, y = sample_features(key, self.model, labels[:count]), labels[:count]
        if self.outliers is not None:
            x = self._with_outliers(jax.random.fold_in(key, OUTLIERS), x, y)
        if self.transitions is not None:
            recorded = jax.random.categorical(
                jax.random.fold_in(key, LABELS), log(self.transitions)[y]
            )
            y = recorded.astype(y.dtype)
        if self.missing is not None:
            lost = jax.random.uniform(jax.random.fold_in(key, CELLS), x.shape) < self.missing
            x = jnp.where(lost, jnp.nan, x)
        return x, y

    def _with_outliers(self, key: Array, x: Array, y: Array) -> Array:
        keys, source = jax.random.split(key, 3), self.outlier_source
        if isinstance(source, Model):
            others = sample_features(keys[1], source, y)
            if others.shape != x.shape:
                raise ValueError(f"outlier_source must have the truth's {x.shape[1]} features.")
        else:
            # The gap between two more rows of the class has no mean, and twice its covariance.
            assert self.model is not None
            gaps = self.model.draw(keys[1], y) - self.model.draw(keys[2], y)
            others = x + jnp.sqrt((source**2 - 1) / 2) * gaps
        return jnp.where(jax.random.uniform(keys[0], (len(x), 1)) < self.outliers, others, x)


def _outlier_source(given: float | Model, truth: Model | None) -> Any:
    if isinstance(given, Model):
        return split_truth(given)[0]
    if truth is None:
        raise ValueError("With a sampling function as the truth, outlier_source must be a model.")
    return np.float32(RATIO.check(given, "outlier_source"))


def _transitions(noise: Data | None, count: int) -> NDArray[np.float32] | None:
    if noise is None:
        return None
    if np.ndim(noise) == 0:
        share = float(np.asarray(SHARE.check(noise, "label_noise")))
        matrix = np.where(np.eye(count), 1 - share, share / max(count - 1, 1))
    else:
        orders = numbering(row_labels(noise)), numbering(column_names(noise))
        matrix = np.asarray(aligned(noise, "label_noise", *orders), float)
        square = matrix.shape == (count, count)
        if not (square and (matrix >= 0).all() and np.allclose(matrix.sum(1), 1, atol=1e-3)):
            raise ValueError(
                f"label_noise must be one chance, or a matrix {count, count} of chances in which "
                "each row sums to 1."
            )
    return matrix.astype(np.float32)


def sides_of(truth: Truth | Scenario) -> tuple[Scenario, Scenario]:
    """The scenarios of the training rows and of the test rows."""
    training = truth if isinstance(truth, Scenario) else Scenario(truth)
    test = training.truth if training.test is None else training.test
    if isinstance(test, Scenario) and test.test is not None:
        raise ValueError("The scenario of the test rows has no test of its own.")
    return training, test if isinstance(test, Scenario) else Scenario(test)
