"""Each regularizer against its formula or a peer, and the default rule against a tuned peer."""

import jax
import numpy as np
import pytest
from sklearn import covariance as peers
from sklearn import covariance as sk
from sklearn import datasets

import gdajax as gda
from experiments.accuracy import few_rows
from experiments.data import fit_quietly
from gdajax.fitting.regularizers import as_pytree
from tests.support import LDA, QDA, UNIT_FREE_KINDS, close, over_kinds, random_data, textbook

X, Y = random_data()
X = X * [1, 10, 0.1, 3]
ALL = [
    gda.Friedman(0.3, 0.2),
    gda.Ridge(0.1),
    gda.LedoitWolf(),
    gda.OAS(),
    gda.ShrunkenCentroids(1.0),
]


def pooled_variances(covariance="full"):
    return np.diag(textbook(X, Y, covariance, shared=True)[2][0])


@pytest.mark.slow
@over_kinds()
@pytest.mark.parametrize("standardize", [True, False])
def test_friedman(kind, standardize, x64):
    own, pooled = textbook(X, Y, **kind)[2], textbook(X, Y, kind["covariance"], shared=True)[2]
    divisors = (np.bincount(Y) - 1)[:, None, None]
    mixed = (0.7 * divisors * own + 0.3 * 87 * pooled) / (0.7 * divisors + 0.3 * 87)
    unit = np.diag(pooled[0]) if standardize else np.ones(4)
    expected = [0.8 * c + 0.2 * np.mean(np.diag(c) / unit) * np.diag(unit) for c in mixed]
    params = gda.fit(X, Y, regularizer=gda.Friedman(0.3, 0.2, standardize), **kind)
    close(params.covariances, expected, 1e-10)
    close(params.shrinkage, [0.2] * 3, 0)


@over_kinds()
def test_ridge(kind, x64):
    expected = textbook(X, Y, **kind)[2] + 0.1 * np.diag(pooled_variances(kind["covariance"]))
    close(gda.fit(X, Y, regularizer=gda.Ridge(0.1), **kind).covariances, expected, 1e-10)


@over_kinds([QDA, LDA])
@pytest.mark.parametrize(
    ("ours", "theirs"), [(gda.LedoitWolf(), sk.ledoit_wolf), (gda.OAS(), sk.oas)]
)
def test_intensities_match_scikit_learn(kind, ours, theirs, x64):
    sds = np.sqrt(pooled_variances())
    residuals = (X - textbook(X, Y)[1][Y]) / sds
    peers = [
        theirs(residuals if kind["shared"] else residuals[k == Y], assume_centered=True)
        for k in range(3)
    ]
    params = gda.fit(X, Y, regularizer=ours, unbiased=False, **kind)
    assert 0 < params.shrinkage.min() < 1
    close(params.shrinkage, [intensity for _, intensity in peers], 1e-10)
    close(params.covariances, [matrix * np.outer(sds, sds) for matrix, _ in peers], 1e-10)


def test_diagonal_ledoit_wolf_counts_only_the_variances(x64):
    x = X * np.exp(np.random.default_rng(0).normal(size=(3, 4)))[Y]
    _, means, pooled = textbook(x, Y, shared=True)
    squares = [(x[k == Y] - means[k]) ** 2 / np.diag(pooled[0]) for k in range(3)]
    expected = [s.var(0).sum() / len(s) / (4 * s.mean(0).var()) for s in squares]
    close(
        gda.fit(x, Y, covariance="diagonal", regularizer=gda.LedoitWolf()).shrinkage,
        expected,
        1e-10,
    )


@pytest.mark.slow
@over_kinds()
@pytest.mark.parametrize("regularizer", ALL[2:], ids=lambda r: type(r).__name__)
def test_integer_weights_repeat_rows(kind, regularizer, x64):
    counts = np.r_[np.zeros(30, int), np.ones(30, int), np.full(30, 2)]
    options = kind | {"regularizer": regularizer}
    weighted = gda.fit(X, Y, weights=counts, **options)
    repeated = gda.fit(X.repeat(counts, 0), Y.repeat(counts), weights=np.ones(90, int), **options)
    close(gda.log_joint(weighted, X), gda.log_joint(repeated, X), 1e-9)


@pytest.mark.slow
@over_kinds(UNIT_FREE_KINDS[:2])
@pytest.mark.parametrize("regularizer", ALL[:4], ids=lambda r: type(r).__name__)
def test_units_and_constant_columns_do_not_matter(kind, regularizer, x64):
    other = np.c_[X * [1e-6, 1, 1e9, 5], np.full(90, 0.1)]
    before, after = (
        gda.predict_proba(gda.fit(x, Y, regularizer=regularizer, **kind), x) for x in (X, other)
    )
    close(after, before, 1e-9)


def test_jit_cannot_mistake_one_regularizer_for_another():
    rules = gda.Ridge(0.5), gda.ShrunkenCentroids(0.5), gda.OAS(), gda.LedoitWolf()
    structures = [jax.tree.structure(rule) for rule in rules]
    assert [structures.count(structure) for structure in structures] == [1] * 4


@pytest.mark.slow
def test_settings_can_be_mapped_over():
    def fit(pooling, shrinkage):
        return gda.fit(X, Y, regularizer=gda.Friedman(pooling, shrinkage)).covariances

    grid = jax.vmap(fit)(np.array([0.0, 1.0, 2.0]), np.zeros(3))
    close(grid[0], textbook(X, Y)[2], 1e-4)
    close(grid[1], textbook(X, Y, shared=True)[2], 1e-4)
    assert np.isnan(grid[2]).all()


def test_a_users_own_regularizer():
    def halfway(moments):
        return moments.pool(0.5 + 0 * moments.shrinkage)

    expected = (textbook(X, Y)[2] + textbook(X, Y, shared=True)[2]) / 2
    close(gda.fit(X, Y, regularizer=halfway).covariances, expected, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "least"), [("digits", 0.93), ("breast_cancer", 0.935), ("wine", 0.94)]
)
def test_default_fallback_classifies_well(name, least):
    (accuracy, loss), (_, peer_loss) = few_rows(name)
    assert accuracy >= least and loss <= peer_loss / 2


@pytest.mark.parametrize(
    ("load", "shrunk"), [(datasets.load_digits, True), (datasets.load_breast_cancer, False)]
)
def test_default_fit_on_whole_raw_data_sets(load, shrunk):
    x, y = load(return_X_y=True)
    params = fit_quietly(x, y)
    assert bool(params.fallback.any()) == shrunk
    assert (
        np.isfinite(gda.log_posterior(params, x)).all()
        and (gda.predict(params, x) == y).mean() > 0.97
    )


def ridge_by(amount):
    def ridge(moments):
        amounts = amount * jax.numpy.ones_like(moments.shrinkage)
        return moments.replace(covariance=moments.covariance.add_diagonal(amounts, moments.scale))

    return ridge


ROUTES = {
    "fit": lambda rule: gda.fit(X, Y, covariance="diagonal", regularizer=rule).variances,
    "EM": lambda rule: (
        gda.fit_mixture(
            None, X, Y, num_components=1, covariance="diagonal", regularizer=rule, max_steps=3
        )[0].variances
    ),
    "leave-one-out": lambda rule: gda.select.loo_log_posterior(
        X, Y, covariance="diagonal", regularizer=rule
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("route", ROUTES)
def test_a_regularizer_can_close_over_a_traced_value(route, x64):
    def score(amount, make=ridge_by):
        return ROUTES[route](make(amount)).sum()

    # The jit is inside, so that the derivative is taken after the closure's tracer has expired.
    values, slopes = jax.vmap(jax.value_and_grad(jax.jit(score)))(np.array([0.1, 0.5]))
    expected = [score(0.5 + step, gda.Ridge) for step in (-1e-5, 0.0, 1e-5)]
    close(values[1], expected[1], 1e-9)
    close(slopes[1], (expected[2] - expected[0]) / 2e-5, 0, 1e-6)


SETTINGS = {"amount": 0.0}


def test_a_changed_value_outside_a_regularizer_is_seen_and_an_unchanged_one_is_not_retraced():
    class Holder:
        amount = 0.0

    number, array, holder = 0.0, np.zeros(1), Holder()

    def rule(moments):
        return ridge_by(number + array[0] + holder.amount + SETTINGS["amount"])(moments)

    def check(amount):
        plain, pooled = (np.diagonal(textbook(X, Y, shared=s)[2], 0, 1, 2) for s in (False, True))
        params = gda.fit(X, Y, covariance="diagonal", regularizer=rule)
        close(params.variances, plain + amount * pooled, 0, 1e-5)

    def key():
        return jax.tree.structure(as_pytree(rule))

    first = key()
    check(0)
    assert key() == first
    number = 1.0
    check(1)
    for change in (
        lambda: array.fill(1),
        lambda: setattr(holder, "amount", 1.0),
        lambda: SETTINGS.update(amount=1.0),
    ):
        before = key()
        change()
        assert key() != before
    check(4)


@pytest.mark.slow
@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("shared", [True, False])
def test_raw_rules_are_scikit_learns_on_the_residuals(shared):
    x, y = random_data(n=60, d=5)
    x = np.c_[x * np.geomspace(1, 30, 5), np.ones(60)]
    residuals = x - textbook(x, y)[1][y]
    parts = [residuals if shared else residuals[y == k] for k in range(3)]
    for rule, peer in (gda.LedoitWolf, peers.ledoit_wolf), (gda.OAS, peers.oas):
        params = gda.fit(x, y, shared=shared, unbiased=False, regularizer=rule(standardize=False))
        close(params.covariances, [peer(part, assume_centered=True)[0] for part in parts], 1e-9)
    plain, level = textbook(x, y, shared=shared)[2], (residuals**2).sum() / 57 / 6
    params = gda.fit(x, y, shared=shared, regularizer=gda.Ridge(0.2, standardize=False))
    close(params.covariances, plain + 0.2 * level * np.eye(6), 1e-9)


@pytest.mark.slow
@pytest.mark.usefixtures("x64")
def test_a_raw_rule_is_raw_in_em_and_in_leave_one_out():
    x, y = random_data(n=60, d=5)
    x, rule = x * np.geomspace(1, 30, 5), gda.LedoitWolf(standardize=False)
    params = gda.fit(x, y, regularizer=rule, unbiased=False)
    mixture, _ = gda.fit_mixture(None, x, y, num_components=1, regularizer=rule)
    close(mixture.shrinkage[:, 0], params.shrinkage, 1e-6)
    held = gda.LinearShrinkage(shrinkage=params.shrinkage, standardize=False)
    ours, same = (
        gda.select.loo_log_posterior(x, y, regularizer=one, unbiased=False) for one in (rule, held)
    )
    close(ours, same, 1e-9)


@pytest.mark.slow
@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(("n", "d"), [(60, 5), (18, 130)], ids=["narrow", "wide"])
@pytest.mark.parametrize("standardize", [True, False])
def test_toward_pooled_follows_its_formula(n, d, standardize):
    x, y = random_data(n=n, d=d)
    x *= np.geomspace(1, 30, d)
    own, pooled = textbook(x, y)[2], textbook(x, y, shared=True)[2][0]
    target = np.diag(pooled.diagonal()) if standardize else np.eye(d) * pooled.trace() / d
    params = gda.fit(x, y, regularizer=gda.TowardPooled(0.3, 0.2, standardize))
    close(params.covariances, 0.7 * own + 0.3 * (0.8 * pooled + 0.2 * target), 1e-9)
    with pytest.raises(ValueError, match="share and shrinkage must lie"):
        gda.fit(x, y, regularizer=gda.TowardPooled(1.5, 0.2, standardize))
