"""Every covariance structure, under every operation and regularizer, against its dense matrices."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gdajax as gda
from experiments.data import fit_quietly
from gdajax._base.rows import Rows
from gdajax.fitting.regularizers import as_pytree
from gdajax.fitting.sharpening import Source
from gdajax.kinds import kind_of
from gdajax.kinds.plain import Wide
from tests.support import central_difference, close, random_data

RNG, WIDTH = np.random.default_rng(0), 16
Y = np.repeat(np.arange(3), [4, 5, 6])
SDS = np.geomspace(1, 100, WIDTH)
X = (RNG.normal(size=(15, WIDTH)) @ (np.eye(WIDTH) + 0.3) + Y[:, None]) * SDS
VECTORS, MEANS = RNG.normal(size=(2, 3, WIDTH)) * SDS
FIRST, SECOND = RNG.uniform(0.5, 2, (2, WIDTH)) * SDS**2
AMOUNTS, SHARES = np.array([0.2, 0.9, 0.5]), np.array([0.5, 0.2, 0.3])
SUPPORTS = {"all": np.ones(WIDTH, bool), "some": np.arange(WIDTH) % 3 > 0, "two": SDS > 60}


def as_stored(moments, stats):
    return moments.covariance


def as_roots(moments, stats):
    roots = Source(Rows.of(X, Y, None, 3).whole()).sharpen(stats)
    return roots.moments(unbiased=True).covariance


def as_subspaces(moments, stats):
    return gda.LowRank(2).constrain(moments)


def as_residuals(moments, stats):
    return Wide(Rows.of(X, Y, None, 3).whole())(stats.origin, moments)


# For each structure: the kind of its statistics, and how it is made from their moments.
STRUCTURES = {
    "full": ("full", as_stored),
    "root": ("full", as_roots),
    "diagonal": ("diagonal", as_stored),
    "spherical": ("spherical", as_stored),
    "low-rank": ("full", as_subspaces),
    "wide": ("diagonal", as_residuals),
}
over_structures = pytest.mark.parametrize(
    ("name", "shared"), [(name, shared) for name in STRUCTURES for shared in (False, True)]
)


def moments_of(name, shared):
    kind, make = STRUCTURES[name]
    stats = gda.summarize(X, Y, covariance=kind, shared=shared)
    moments = stats.moments(unbiased=True)
    fourth = jnp.full_like(moments.shrinkage, 4.0 * WIDTH**2)
    return moments.replace(covariance=make(moments, stats), fourth=fourth)


def each(values):
    return np.asarray(values)[:, None, None]


def diagonal(name, variances):
    """A spherical structure holds only the mean of a diagonal that is added to it."""
    return np.diag(np.full(WIDTH, np.mean(variances)) if name == "spherical" else variances)


def same(found, expected, label):
    bound = 1e-9 * np.abs(expected).max()
    np.testing.assert_allclose(found, expected, 0, bound, False, label, strict=True)


def uneven(covariance):
    """With diagonals that differ from class to class in more than their level."""
    amounts = AMOUNTS[: len(covariance.variances())]
    return covariance.add_diagonal(amounts, FIRST).add_diagonal(1 - amounts, SECOND)


@functools.cache
def results(name, shared):
    """Everything is computed in one program, which compiles faster than its parts."""

    def operations(source):
        groups, covariance = len(source.variances()), uneven(source)
        # The covariances of a model are those that its factor gives back.
        whole = covariance.factor(covariance.whole_support())[0].covariance()
        pooled = whole.pooled(SHARES[:groups])
        return {
            "source": source.dense(),
            "add_diagonal": covariance.dense(),
            "variances": covariance.variances(),
            "apply": covariance.apply(VECTORS),
            "scaled": covariance.scaled(AMOUNTS[:groups]).dense(),
            "plus": covariance.plus(source.add_diagonal(SHARES[:groups], SECOND)).dense(),
            "pooled": pooled.dense(),
            "pooled variances": covariance.pooled(SHARES[:groups]).variances(),
            "plus pooled": whole.plus(pooled.scaled(AMOUNTS[:groups])).dense(),
            "square_trace": covariance.square_trace(1 / SDS),
            "rescaled": covariance.rescaled(1 / SDS).dense(),
        }

    def factored(source, mixed, kept):
        groups = len(source.variances())
        covariance = source.add_diagonal(AMOUNTS[:groups], FIRST)
        covariance = covariance.add_diagonal(mixed * (1 - AMOUNTS[:groups]), SECOND)
        factor, _ = covariance.factor(covariance.whole_support())
        draws = factor.draw(jax.random.key(0), jnp.full(20_000, groups - 1))
        factor = factor.refactor(factor.support.without(~kept))
        vectors, means = jnp.asarray(VECTORS), jnp.asarray(MEANS[:groups])
        return {
            "dense": covariance.dense(),
            "log_det": factor.log_det(),
            "whiten": factor.whiten(vectors[None]),
            "solve": factor.solve(vectors[None]),
            "solve each": factor.solve(means[:, None]),
            "distances": factor.distances(means)(vectors),
            "of_group": factor.of_group(groups - 1).solve(vectors[None]),
            "draw": draws.T @ draws / len(draws),
        }

    def regularized(moments):
        outcomes = {label: rule(moments) for label, rule in rules.items()}
        return {label: new.covariance.dense() for label, new in outcomes.items()}

    kind = gda.LowRank(2) if name == "low-rank" else "full"
    rules = {
        label: as_pytree(rule, kind_of(kind).compact) for label, (rule, _) in REGULARIZERS.items()
    }

    @jax.jit
    def everything(mixed, kept):
        moments = moments_of(name, shared)
        source = moments.covariance
        found = operations(source), regularized(moments), factored(source, mixed, kept)
        return *found, moments.scale, source.correlated

    with jax.enable_x64(True):
        cases = [(mixed, kept) for mixed in (1.0, 0.0) for kept in SUPPORTS.values()]
        return [jax.device_get(everything(*case)) for case in cases]


@pytest.mark.slow
@over_structures
def test_operations_on_covariances(name, shared):
    found = results(name, shared)[0][0]
    source, groups = found["source"], 1 if shared else 3
    amounts, shares = each(AMOUNTS[:groups]), each(SHARES[:groups])
    dense = source + amounts * diagonal(name, FIRST) + (1 - amounts) * diagonal(name, SECOND)
    pooled, rescaled = (shares * dense).sum(0, keepdims=True), dense / np.outer(SDS, SDS)
    expected = {
        "source": source,
        "add_diagonal": dense,
        "variances": np.diagonal(dense, 0, 1, 2),
        "apply": VECTORS @ dense,
        "scaled": amounts * dense,
        "plus": dense + source + shares * diagonal(name, SECOND),
        "pooled": pooled,
        "pooled variances": np.diagonal(pooled, 0, 1, 2),
        "plus pooled": dense + amounts * pooled,
        "square_trace": (rescaled**2).sum((1, 2)),
        "rescaled": rescaled,
    }
    for label in found:
        same(found[label], expected[label], label)


@pytest.mark.slow
@over_structures
def test_operations_on_factors(name, shared):
    for outcome, kept in zip(results(name, shared), 2 * [*SUPPORTS.values()], strict=True):
        found, means = outcome[2], MEANS[: 1 if shared else 3, None]
        part, precisions = found["dense"][:, kept][:, :, kept], np.zeros_like(found["dense"])
        precisions[:, np.outer(kept, kept)] = np.linalg.inv(part).reshape(len(part), -1)
        gaps = VECTORS - means
        expected = {
            "log_det": np.linalg.slogdet(part)[1],
            "solve": VECTORS @ precisions,
            "solve each": means @ precisions,
            "distances": (gaps @ precisions * gaps).sum(-1).T,
            "of_group": VECTORS @ precisions[-1:],
        }
        for label in expected:
            same(found[label], expected[label], label)
        same(found["whiten"] @ found["whiten"].mT, VECTORS @ precisions @ VECTORS.T, "whiten")
        assert not found["whiten"][..., ~kept].any()
        sds = np.sqrt(np.diag(found["dense"][-1]))
        close((found["draw"] - found["dense"][-1]) / np.outer(sds, sds), 0, 0.04)


class Dense:
    """The regularizers' definitions, on dense matrices."""

    def __init__(self, name, matrices, scale, correlated, y=Y):
        self.name, self.matrices, self.scale, self.correlated = name, matrices, scale, correlated
        counts = np.bincount(y)
        self.rows = counts if len(matrices) > 1 else counts.sum(keepdims=True)
        self.divisors = self.rows - len(counts) / len(matrices)
        self.pooled = (each(self.divisors) * matrices).sum(0) / self.divisors.sum()

    def shrunk(self, matrices, shares, unit):
        levels = (np.diagonal(matrices, 0, 1, 2) / unit).mean(1)
        return each(1 - shares + 0 * levels) * matrices + each(shares * levels) * np.diag(unit)

    def friedman(self, pooling, shrinkage, standardize=True):
        own, borrowed = (1 - pooling) * each(self.divisors), pooling * self.divisors.sum()
        mixed = (own * self.matrices + borrowed * self.pooled) / (own + borrowed)
        return self.shrunk(mixed, shrinkage, self.scale if standardize else 1 + 0 * self.scale)

    def automatic(self, fourth=None):
        matrices = self.matrices / np.sqrt(np.outer(self.scale, self.scale))
        matrices = matrices if fourth is None else matrices * each(self.divisors / self.rows)
        trace, squares = np.trace(matrices, axis1=1, axis2=2), (matrices**2).sum((1, 2))
        error = (squares + (trace**2 if self.correlated else squares)) / (self.rows + 1)
        error = error if fourth is None else (fourth - squares) / self.rows
        spread = np.maximum(squares - trace**2 / WIDTH, error)
        return self.shrunk(self.matrices, error / spread, self.scale)

    def centroids(self):
        sds = np.sqrt(np.diag(self.pooled))
        return self.matrices + np.diag((sds + np.median(sds)) ** 2 - sds**2)

    def own(self):
        matrices = self.matrices + 0.1 * diagonal(self.name, FIRST)
        pooled = self.pooled + 0.1 * diagonal(self.name, FIRST)
        return 2 * self.shrunk(0.7 * matrices + 0.3 * pooled, 0.2, self.scale)


def own(moments):
    ones = jnp.ones_like(moments.shrinkage)
    moments = moments.replace(covariance=moments.covariance.add_diagonal(0.1 * ones, FIRST))
    moments = moments.pool(0.3 * ones).shrink(0.2 * ones)
    return moments.replace(covariance=moments.covariance.scaled(2 * ones))


def friedman(*settings):
    return gda.Friedman(*settings), lambda dense: dense.friedman(*settings)


REGULARIZERS = {
    "Friedman": friedman(0.3, 0.2),
    "Friedman, pooled": friedman(1.0, 0.0),
    "Friedman, slight and raw": friedman(0.0, 1e-9, False),
    "Friedman, raw": friedman(0.5, 0.3, False),
    "Ridge": (gda.Ridge(0.1), lambda dense: dense.matrices + 0.1 * np.diag(dense.scale)),
    "OAS": (gda.OAS(), Dense.automatic),
    "LedoitWolf": (gda.LedoitWolf(), lambda dense: dense.automatic(4.0 * WIDTH**2)),
    "ShrunkenCentroids": (gda.ShrunkenCentroids(0.5), Dense.centroids),
    "a user's own": (own, Dense.own),
}


@over_structures
def test_regularizers(name, shared):
    operations, found, _, scale, correlated = results(name, shared)[0]
    dense = Dense(name, operations["source"], scale, correlated)
    for label, (_, definition) in REGULARIZERS.items():
        same(found[label], definition(dense), label)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [(0, 1e-9), (1, 0), (0.4, 0.1)], ids=str)
def test_a_regularized_low_rank_fit_with_an_empty_class(settings):
    x, y = random_data(d=8)
    x = x * np.geomspace(1, 100, 8)
    fit = functools.partial(gda.fit, x, y, num_classes=4, covariance=gda.LowRank(2))
    scale = np.asarray(gda.fit(x, y, covariance="diagonal", shared=True).variances[0], float)
    dense = Dense("low-rank", np.asarray(fit().covariances[:3], float), scale, True, y)
    params, expected = (
        fit(regularizer=gda.Friedman(*settings, False)),
        dense.friedman(*settings, False),
    )
    sds = np.sqrt(expected.diagonal(0, 1, 2))
    close((params.covariances[:3] - expected) / (sds[:, None] * sds[..., None]), 0, 1e-6)
    gaps = x - np.asarray(params.means[:3, None])
    distances = (gaps @ np.linalg.inv(expected) * gaps).sum(-1).T
    close(gda.mahalanobis_sq(params, x)[:, :3], distances, 0, 1e-4)
    assert not gda.predict_proba(params, x)[:, 3].any()


def test_many_low_rank_classes_stay_small_or_are_refused():
    def leaves(regularizer):
        def fit(x, y):
            options = {"covariance": gda.LowRank(4), "regularizer": regularizer}
            return fit_quietly(x, y, num_classes=500, **options)

        x, y = jax.ShapeDtypeStruct((600, 768), np.float32), jax.ShapeDtypeStruct((600,), np.int32)
        return jax.tree.leaves(jax.eval_shape(fit, x, y))

    assert max(leaf.size for leaf in leaves(gda.Friedman(0, 0.1, False))) == 500 * 4 * 768
    with pytest.raises(ValueError, match=r"Subspaces of rank 4 cannot be pooled over 500 classes"):
        leaves(gda.Friedman(0.5, 0.1))


def test_the_gradient_sees_a_second_diagonal_of_amount_zero(x64):
    source = jax.jit(lambda: moments_of("wide", False).covariance.add_diagonal(AMOUNTS, FIRST))()

    def log_det(amount):
        covariance = source.add_diagonal(amount * SHARES, SECOND)
        return covariance.factor(covariance.whole_support())[0].log_det().sum()

    def dense(amount):
        matrices = np.asarray(source.dense()) + amount * each(SHARES) * np.diag(SECOND)
        return np.linalg.slogdet(matrices)[1].sum()

    close(jax.jit(jax.grad(log_det))(0.0), central_difference(dense, 0, 1), 0, 1e-6)
