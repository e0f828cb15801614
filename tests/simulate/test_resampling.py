import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import gdajax as gda
from experiments.data import base_data
from gdajax.simulate import batched, bootstrap, bootstrap_weights, permutation_test
from gdajax.simulate.resampling import _p_value
from tests.support import close

KEY = jax.random.key(0)
X, Y = base_data()


def test_batched_equals_vmap_over_several_batches():
    def function(row, scale):
        return {"total": (jnp.outer(row, row) * scale).sum()}

    rows, scales = np.random.default_rng(0).random((37, 300), np.float32), np.arange(37.0)
    expected = rows.sum(1) ** 2 * scales
    close(batched(function)(rows, scales)["total"], expected, 0, rtol=1e-4)

    def total(factor):
        return batched(lambda row: function(row, factor)["total"])(rows).sum()

    close(jax.grad(total)(2.0), (rows.sum(1) ** 2).sum(), 0, rtol=1e-4)
    with pytest.raises(ValueError, match="share a leading axis"):
        batched(function)(rows, scales[1:])


@pytest.mark.parametrize("stratified", [False, True])
def test_bootstrap_weights_are_multinomial(stratified):
    y = np.array([0, 2, 0, 2, 2, 2, 1, 2])
    draw = partial(bootstrap_weights, y=y, stratified=stratified)
    weights = np.asarray(jax.jit(jax.vmap(draw))(jax.random.split(KEY, 4000)))
    assert (weights.sum(1) == 8).all()
    assert (weights @ np.eye(3)[y] == [2, 1, 5]).all() == stratified
    close(weights.mean(0), 1, 0.06)
    close(weights.var(0), 1 - 1 / (np.bincount(y)[y] if stratified else 8), 0.1)


def test_a_bootstrap_of_fits_gives_the_standard_errors_of_the_means():
    fit = partial(gda.fit, covariance="diagonal", shared=True)
    result = bootstrap(KEY, fit, X, Y, replications=800, stratified=True)
    classes = X.reshape(3, 40, 3)
    close(result.estimate.means, classes.mean(1), 1e-5)
    with pytest.raises(TypeError, match="read-outs"):
        result.standard_error()
    means = result._replace(draws=result.draws.means)
    errors = classes.std(1) / 40**0.5
    close(means.standard_error(), errors, 0, rtol=0.1)
    close(
        (np.array(means.interval(0.9)) - classes.mean(1)).T / errors.T[..., None],
        [[[-1.645, 1.645]] * 3] * 3,
        0.3,
    )


def test_permutation_p_values_equal_an_exact_enumeration():
    x, y = np.array([[0.1, 0.7, 0.3, 0.9, 0.4, 1.3, 1.1]]).T, np.array([0, 0, 0, 1, 1, 1, 1])

    def statistic(x, y):
        total = (x[:, 0] * y).sum()
        return jnp.stack([total, -total, x.sum(), jnp.where(y[0] == 1, jnp.nan, 0)])

    exact = stats.permutation_test(
        (x[3:, 0], x[:3, 0]), lambda a, b: a.sum(), alternative="greater"
    )
    test = partial(permutation_test, KEY, statistic, x, y, replications=9999)
    greater, both = test().p_value, test(alternative="two-sided").p_value
    close(greater[0], exact.pvalue, 0.008)
    close(test(alternative="less").p_value[1], greater[0], 0)
    close(both[:2], 2 * greater[0], 1e-7)
    assert greater[2] == 1 and np.isnan(greater[3])


def test_blocks_and_the_maximum_equal_an_exact_enumeration():
    y, blocks = np.array([0, 1, 1, 0, 0, 1, 1, 0, 1]), np.array(list("abababcbc"))
    x = np.random.default_rng(0).normal(size=(9, 2, 3)) + y[:, None, None] * np.eye(2, 3)
    x[:, 1, 2] = np.nan
    members = blocks[:, None] == np.unique(blocks)
    every = np.array(list(itertools.product([0, 1], repeat=9)))
    null = np.tensordot(every[(every @ members == y @ members).all(1)], x, 1).reshape(-1, 6)[:, :5]
    observed = np.tensordot(y, x, 1).ravel()[:5]

    def totals(x, y):
        return (y[:, None, None] * x).sum(0)

    test = partial(permutation_test, KEY, totals, x, y, replications=9999)
    plain = test(blocks=blocks)
    close(plain.p_value.ravel()[:5], (null >= observed - 1e-9).mean(0), 0.015)
    assert len(np.unique(plain.null[:, 0, 0].round(4))) == len(null) == 18
    greater = (null.max(1)[:, None] >= observed - 1e-9).mean(0)
    less = (null.min(1)[:, None] <= observed + 1e-9).mean(0)
    both = np.minimum(1, 2 * np.minimum(greater, less))
    for alternative, exact in ("greater", greater), ("less", less), ("two-sided", both):
        found = test(blocks=blocks, correction="max", alternative=alternative).p_value.ravel()
        close(found[:5], exact, 0.02)
        assert np.isnan(found[5])
    traced = jax.jit(lambda blocks: test(blocks=blocks))(7 * members.argmax(1))
    close(traced.null[:, 0], plain.null[:, 0], 1e-5)


def test_plain_shuffles_follow_from_the_key_alone():
    keys = jax.random.split(jax.random.split(KEY)[0], 3)
    expected = [jax.random.permutation(jax.random.split(key)[0], Y) for key in keys]
    close(permutation_test(KEY, lambda x, y: y, X[:, 0], Y, replications=3).null, expected, 0)


def test_the_bootstrap_takes_rows_of_any_shape():
    def totals(x, y, weights):
        return jnp.tensordot(weights.astype(float), x, 1).ravel()

    draws = [bootstrap(KEY, totals, x, Y, replications=4).draws for x in (X, X[:, None])]
    close(*draws, 1e-4)


def test_a_statistic_that_varies_in_its_last_digits_keeps_its_p_value():
    # This is Wilks' lambda for one column, which lies within 2e-5 of 1.
    count, y = 400_000, np.arange(400_000) % 2
    x = np.random.default_rng(0).normal(size=(count, 1))
    x[:, 0] += (0.0078 - (x[y == 1].mean() - x[y == 0].mean())) * y
    # Shuffling so many labels is slow, so the null values come from their known distribution.
    observed = 1 - np.corrcoef(x[:, 0], y)[0, 1] ** 2
    null = stats.beta(count / 2 - 1, 0.5).ppf((np.arange(9999) + 0.5) / 9999)
    exact = stats.ttest_ind(x[y == 0, 0], x[y == 1, 0]).pvalue
    close(_p_value(np.float32(np.r_[observed, null]), "less", None), exact, 0.001)


def test_the_bootstrap_keeps_bound_weights_and_refuses_to_have_its_own_ignored():
    def total(x, y, weights):
        return (weights * x[:, 0]).sum()

    given = np.linspace(0, 1, len(Y))
    bound = bootstrap(KEY, partial(total, weights=given), X, Y, replications=8)
    scaled = bootstrap(KEY, total, X * given[:, None], Y, replications=8)
    close(np.r_[bound.estimate, bound.draws], np.r_[scaled.estimate, scaled.draws], 1e-4)
    with pytest.raises(TypeError, match="ignores the keyword weights"):
        bootstrap(KEY, lambda x, y, **_: x.mean(), X, Y)


def test_bad_input_is_named():
    with pytest.raises(TypeError, match="must take the keyword weights"):
        bootstrap(KEY, lambda x, y: x.mean(), X, Y)
    with pytest.raises(ValueError, match="nan in row 3, column 1"):
        bootstrap(
            KEY,
            partial(gda.fit, covariance="diagonal", shared=True),
            np.where(X[3, 1] == X, np.nan, X),
            Y,
        )
    with pytest.raises(ValueError, match="alternative is"):
        permutation_test(KEY, gda.fit, X, Y, alternative="larger")
    for options, message in [
        ({"correction": "holm"}, "correction is"),
        ({"blocks": Y}, "No block holds more than one class"),
        ({"blocks": Y[1:]}, "blocks must hold one label for each row"),
    ]:
        with pytest.raises(ValueError, match=message):
            permutation_test(KEY, gda.fit, X, Y, **options)
    with pytest.raises(ValueError, match=r"not \(119, 1, 3\) and \(120,\)"):
        permutation_test(KEY, gda.fit, X[1:, None], Y)
