"""Ordinary inputs that break other tools. Each runs eagerly, and jitted under `vmap`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import gdajax as gda
from experiments.data import base_data, fit_quietly
from tests.support import (
    KINDS,
    LDA,
    NAIVE_BAYES,
    QDA,
    UNIT_FREE_KINDS,
    close,
    gaussian_log_joint,
    gaussian_posterior,
    in_subspace,
    over_kinds,
    textbook,
    tolerance,
)

B, Y = base_data()
ONES = np.ones(len(B))


def padded(*columns):
    """B with more columns. All cases have one width, so that they share compiled programs."""
    return np.column_stack([B, *columns, *[0 * ONES] * (3 - len(columns))])


@functools.cache
def mapped_fit(covariance, shared):
    def run(x, y, weights):
        params = gda.fit(x, y, num_classes=3, weights=weights, covariance=covariance, shared=shared)
        return params, gda.predict_proba(params, x)

    return jax.jit(jax.vmap(run))


def both_ways(kind, dtype, x, y=Y, weights=ONES):
    """The fit and its posteriors on `x`: eager, then beside an ordinary data set under vmap."""
    x, weights = x.astype(dtype), weights.astype(dtype)
    params = fit_quietly(x, y, num_classes=3, weights=weights, **kind)
    yield params, np.asarray(gda.predict_proba(params, x))
    plain = base_data(1, width=x.shape[1])[0].astype(dtype)
    results = mapped_fit(**kind)(
        np.stack([x, plain]), np.stack([y, Y]), np.stack([weights, ONES]).astype(dtype)
    )
    results = jax.tree.map(np.asarray, results)
    close(results[1][1], expected(kind, plain), tolerance(dtype))
    yield jax.tree.map(lambda a: a[0], results)


def expected(kind, x=B, y=Y):
    return gaussian_posterior(*textbook(x, y, **kind), x)


def accuracy(posterior, y=Y):
    return (posterior.argmax(-1) == y).mean()


@pytest.mark.slow
@over_kinds()
def test_units_do_not_matter(kind, dtype):
    wide = base_data(width=6)[0]
    scales = [0.01, 1e-6, 1e10, 1e-13] + [np.array([1e-6, 1, 1e9] * 2)] * (kind in UNIT_FREE_KINDS)
    for scale in scales:
        for params, posterior in both_ways(kind, dtype, wide * scale):
            close(posterior, expected(kind, wide), tolerance(dtype))
            assert not params.fallback.any()


@pytest.mark.parametrize("regularizer", [gda.OAS(), gda.LedoitWolf()], ids=str)
def test_shrinkage_intensity_is_free_of_units(regularizer):
    x = (B @ np.triu(np.ones((3, 3)))).astype(np.float32)
    plain = gda.fit(x, Y, regularizer=regularizer).shrinkage
    assert ((plain > 0) & (plain < 1)).all()
    for scale in 1e10, 1e-13:
        close(gda.fit(x * np.float32(scale), Y, regularizer=regularizer).shrinkage, plain, 1e-5)


@pytest.mark.slow
@over_kinds()
def test_timestamps_keep_their_digits_without_x64(kind):
    for offset in 1.7e9, 1.7e12:
        x = B + [offset, 0, 0]
        params, wanted = gda.fit(x, Y, **kind), expected(kind, x - [offset, 0, 0])
        halves = [
            gda.summarize(x[part], Y[part], num_classes=3, **kind)
            for part in (slice(60), slice(60, 120))
        ]
        for model in params, gda.estimate(gda.merge(*halves)):
            close(gda.predict_proba(model, x), wanted, 5e-4)


def test_timestamps_keep_their_digits_beside_traced_values():
    x = B + [1.7e9, 0, 0]
    posterior = jax.jit(lambda w: gda.predict_proba(gda.fit(x, Y, weights=w), x))(ONES)
    close(posterior, expected(QDA), 5e-4)
    seconds = np.round(20 * B).astype(np.int32)
    stamps = jnp.asarray(seconds + 1_700_000_000)
    close(gda.predict_proba(gda.fit(stamps, Y), stamps), expected(QDA, seconds), 5e-4)


@pytest.mark.slow
@over_kinds()
def test_offset_float32_equals_float64_on_the_same_numbers(kind):
    x = (base_data(width=6)[0] + 1e4).astype(np.float32)
    for _, posterior in both_ways(kind, np.float32, x):
        close(posterior, expected(kind, x), 1e-5)


@pytest.mark.slow
@over_kinds()
@pytest.mark.parametrize("rows", [40, 4000])
def test_a_distant_class_does_not_blur_the_others(kind, rows):
    x, y = base_data(rows=rows)
    x = (x + 2000 * (y == 0)[:, None]).astype(np.float32)
    close(gda.predict_proba(gda.fit(x, y, **kind), x), expected(kind, x, y), 5e-4)


@pytest.mark.slow
@over_kinds(UNIT_FREE_KINDS)
def test_constant_columns_are_dropped(kind, dtype):
    x = padded(0.1 * ONES).astype(dtype)
    for params, posterior in both_ways(kind, dtype, x):
        close(posterior, expected(kind), tolerance(dtype))
        assert (
            params.kept_features.tolist() == [True] * 3 + [False] * 3 and not params.fallback.any()
        )
    close(gda.log_joint(params, x), gaussian_log_joint(*textbook(B, Y, **kind), B), 1e-4)
    # Every such row lies further off than every ordinary row, and a large value far further.
    nearest, usual = np.min(gda.mahalanobis_sq(params, x), 1), gda.log_density(params, x)
    for value, least, most in (1, nearest.max(), usual.min()), (1e4, 1e8, -1e8):
        query = (x + value * np.eye(6)[4]).astype(dtype)
        close(gda.predict_proba(params, query), expected(kind), tolerance(dtype))
        distances = gda.mahalanobis_sq(params, query)
        assert np.isfinite(distances).all() and distances.min() > least
        assert gda.log_density(params, query).max() < most


@pytest.mark.slow
@over_kinds([QDA, LDA])
def test_redundant_columns_are_dropped(kind, dtype):
    one_hot = np.eye(3)[np.random.default_rng(1).integers(0, 3, len(B))]
    for x, kept in (
        (padded(B[:, 1]), 3),
        (padded(B[:, 0] + B[:, 1], 3 - 1e3 * B[:, 2]), 3),
        (padded(*one_hot.T), 5),
    ):
        for params, posterior in both_ways(kind, dtype, x):
            close(posterior, expected(kind, x[:, :kept]), tolerance(dtype))
            assert params.kept_features.sum() == kept and not params.fallback.any()
        close(params.covariances, textbook(x, Y, **kind)[2], 1e-3, rtol=1e-4)
        x = x.astype(dtype)
        assert gda.mahalanobis_sq(params, x).max() < 1e3
        assert in_subspace(params, x)
        assert gda.mahalanobis_sq(params, x + np.eye(6, dtype=dtype)[kept]).min() > 1e5
        assert gda.mahalanobis_sq(params, gda.sample(jax.random.key(0), params, 120)[0]).max() < 1e3
        assert in_subspace(params, gda.sample(jax.random.key(0), params, 120)[0])


@pytest.mark.slow
@over_kinds([QDA, LDA])
def test_redundant_columns_are_found_in_many_rows_and_columns(kind):
    rng = np.random.default_rng(0)
    x, y = base_data(rows=100_000)
    dummies = np.c_[x, np.eye(4)[rng.choice(4, len(x), p=[0.6, 0.3, 0.07, 0.03])]]
    wide, labels = base_data(rows=1500, width=300)
    for x, y in (dummies, y), (wide - wide.mean(1, keepdims=True), labels):  # noqa: B020
        params = gda.fit(jnp.asarray(x), y, **kind)
        assert np.flatnonzero(~params.kept_features).tolist() == [x.shape[1] - 1]
        assert gda.mahalanobis_sq(params, x[::97]).max() < 1e4
        assert in_subspace(params, x[::97])


@pytest.mark.slow
@over_kinds([QDA, LDA])
@pytest.mark.parametrize(("n", "levels"), [(4000, 3), (100_000, 2), (100_000, 6)])
def test_scaled_dummy_columns_lose_exactly_one(kind, n, levels):
    """A column of two values rounds a running sum the same way at every step."""
    rng = np.random.default_rng(0)
    for _ in range(20):
        shares = 0.9 * rng.dirichlet(np.ones(levels)) + 0.1 / levels
        x = np.diag(rng.uniform(1, 3, levels))[rng.choice(levels, n, p=shares)]
        params = gda.fit(jnp.asarray(x), rng.random(n) < 0.2, **kind)
        assert params.kept_features.tolist() == [True] * (levels - 1) + [False]


@pytest.mark.slow
@over_kinds(UNIT_FREE_KINDS)
@pytest.mark.parametrize(("d", "soft"), [(1, False), (3, False), (2, True)])
def test_discrete_columns_do_not_drift(kind, d, soft):
    rng = np.random.default_rng(0)
    y = rng.integers(0, 2, 300_000)
    x = ((rng.random((len(y), d)) < 0.3) * rng.uniform(1, 3, d)).astype(np.float32)
    params = gda.fit(jnp.asarray(x), np.eye(2)[y] if soft else y, **kind)
    close(params.variances, np.einsum("kii->ki", textbook(x, y, **kind)[2]), 0, rtol=1e-5)


@pytest.mark.slow
@over_kinds(UNIT_FREE_KINDS)
def test_a_column_equal_to_the_label_is_used(kind, dtype):
    noise = np.random.default_rng(0).normal(size=(len(Y), 5))
    for scale in 1e-6, 0.1, 1e6:
        for params, posterior in both_ways(kind, dtype, np.c_[noise, scale * Y]):
            assert accuracy(posterior) == 1 and (params.fallback > 0).all()


@pytest.mark.slow
@over_kinds([QDA, NAIVE_BAYES])
def test_a_column_constant_within_one_class(kind, dtype):
    x = padded(np.where(Y == 1, 0.3, np.random.default_rng(1).normal(size=len(Y))))
    for params, posterior in both_ways(kind, dtype, x):
        assert (params.fallback > 0).all() and accuracy(posterior) >= 0.9
    with pytest.warns(
        gda.FallbackWarning, match="class 1 is singular: a column is constant"
    ) as caught:
        gda.fit(x, Y, weights=ONES, **kind)
    assert len(caught) == 1 and caught[0].filename == __file__


@pytest.mark.slow
@over_kinds()
def test_tiny_classes(kind, dtype):
    x, place = base_data(width=6)[0], np.arange(len(Y)) % 40
    for sizes in [1, 40, 40], [2, 40, 40], [4, 4, 4], [1, 1, 1]:
        for params, posterior in both_ways(kind, dtype, x, weights=place < np.array(sizes)[Y]):
            assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(params))
            assert accuracy(posterior) > 0.55


@pytest.mark.slow
@over_kinds([QDA, LDA])
def test_wide_data_matches_shrinkage_lda(kind):
    ours, theirs = [], []
    for seed in range(20):
        (x, y), (queries, truth) = base_data(seed, 10, 200), base_data(100 + seed, 100, 200)
        ours.append((gda.predict(fit_quietly(x, y, **kind), queries) == truth).mean())
        theirs.append(
            LinearDiscriminantAnalysis(solver="lsqr", shrinkage="auto")
            .fit(x, y)
            .score(queries, truth)
        )
    assert np.mean(ours) > np.mean(theirs) - 0.02


@pytest.mark.slow
@over_kinds()
def test_a_class_with_no_rows_gets_probability_zero(kind, dtype):
    x = base_data(width=6)[0]
    wanted = gaussian_posterior(*textbook(x[40:], Y[40:] - 1, **kind), x)
    for params, posterior in both_ways(kind, dtype, x, weights=Y > 0):
        close(posterior, np.c_[0 * ONES, wanted], tolerance(dtype))
        assert not posterior[:, 0].any() and not params.fallback.any()
    assert not gda.predict_proba(params, x, class_prior=[0.9, 0.05, 0.05])[:, 0].any()


def test_labels_from_one_leave_class_zero_empty():
    close(gda.predict_proba(gda.fit(B, Y + 1), B), np.c_[0 * ONES, expected(QDA)], 5e-4)


@over_kinds()
def test_without_information_the_posterior_is_the_prior(kind, dtype):
    weights = 1.0 + Y
    for _, posterior in both_ways(kind, dtype, np.full((120, 6), 0.1), weights=weights):
        close(posterior, np.tile([1 / 6, 2 / 6, 3 / 6], (120, 1)), 1e-6)
    if kind["shared"]:
        for _, posterior in both_ways(
            kind, dtype, np.tile(base_data(width=6)[0][:40], (3, 1)), weights=weights
        ):
            close(posterior, np.tile([1 / 6, 2 / 6, 3 / 6], (120, 1)), 1e-5)


@over_kinds()
def test_weights_delete_rows_and_have_no_scale(kind, dtype):
    x, live = base_data(width=6)[0], ~np.isin(np.arange(120), [0, 60, 119])
    for junk in 1e7, 1e30, np.nan:
        dirty = np.where(live[:, None], x, junk)
        for _, posterior in both_ways(kind, dtype, dirty, np.where(live, Y, -1), live):
            close(posterior[live], expected(kind, x[live], Y[live]), tolerance(dtype))
    for weight in 1e-10, 1e-30, 1 / 120:
        for _, posterior in both_ways(kind, dtype, x, weights=weight * ONES):
            close(posterior, expected(kind, x), tolerance(dtype))


@pytest.mark.slow
@over_kinds([QDA, LDA])
def test_a_class_prior_only_reweights(kind, dtype):
    for prior in [0.9, 0.05, 0.05], [0.0, 0.5, 0.5]:
        wanted = expected(kind) * prior
        wanted /= wanted.sum(1, keepdims=True)
        close(
            gda.predict_proba(gda.fit(B, Y, class_prior=prior, **kind), B), wanted, tolerance(dtype)
        )
        close(
            gda.predict_proba(gda.fit(B, Y, **kind), B, class_prior=prior), wanted, tolerance(dtype)
        )


def test_the_four_point_example():
    x, y = [[-2], [0], [0], [2]], [0, 0, 1, 1]
    close(gda.predict_proba(gda.fit(x, y, shared=True), [0.5])[1], 0.6224593, 1e-6)
    params = gda.fit(x, y, shared=True, unbiased=False)
    close(gda.predict_proba(params, [0.5])[1], 0.7310586, 1e-6)
    close(gda.log_posterior(params, [1000])[0], -2000, 1e-3)


@pytest.mark.slow
@over_kinds()
@pytest.mark.parametrize("copies", [1, 50_000])
def test_rows_that_cannot_be_scored_are_never_class_zero(kind, copies):
    params = gda.fit(B, Y, **kind)
    queries = np.tile(
        np.array([[0, 1e20, 0], [0, np.nan, 0], [np.inf, 0, 0], [0, 3, 0]], np.float32), (copies, 1)
    )
    far = gaussian_log_joint(*textbook(B, Y, **kind), [[0, 1e6, 0]]).argmax()
    labels = np.asarray(gda.predict(params, queries)).reshape(-1, 4)
    assert np.isin(labels[:, 0], [far, -1]).all() and (labels[:, 1:] == [-1, -1, 1]).all()
    for function in gda.log_posterior, gda.predict_proba, gda.log_density:
        scores = np.asarray(function(params, queries)).reshape(copies, 4, -1)
        assert np.isnan(scores[:, 1:3]).all() and np.isfinite(scores[:, 3]).all()


@pytest.mark.slow
@over_kinds(KINDS[:3])
def test_rows_streamed_one_at_a_time(kind, dtype):
    x = padded(np.where(Y == 1, 0.3, 7.1 * B[::-1, 0] ** 2)).astype(dtype)
    summarize = functools.partial(gda.summarize, num_classes=3, **kind)

    def step(stats, row):
        return gda.merge(stats, summarize(row[0][None], row[1][None])), None

    stream = jax.jit(lambda x: gda.estimate(jax.lax.scan(step, summarize(x[:0], Y[:0]), (x, Y))[0]))
    batch = fit_quietly(x, Y, weights=ONES.astype(dtype), **kind)
    close(gda.predict_proba(stream(x), x), gda.predict_proba(batch, x), tolerance(dtype))


def test_counts_stay_exact_past_float32_integers():
    n = 2**24 + 3
    stats = gda.summarize(jnp.ones((n, 1)).at[::2].set(3), jnp.zeros(n, jnp.int8), num_classes=1)
    one = gda.summarize([[2.0]], [0])
    for extra in range(4):
        assert np.asarray(stats.count_parts, np.float64).sum() == n + extra
        stats = gda.merge(stats, one)
    close(gda.estimate(stats).covariances, [[[1]]], 1e-5)


def test_dataframe_columns_are_realigned_or_refused():
    for names in ["a", "b", "c"], [0, 1, 2]:
        frame = pd.DataFrame(B, columns=names)
        params = gda.fit(frame, pd.Series(Y))
        close(gda.predict_proba(params, frame[names[::-1]]), expected(QDA), 5e-4)
        with pytest.raises(ValueError, match="not those of the fit"):
            gda.predict(params, frame.rename(columns={names[0]: "z"}))
        with pytest.raises(ValueError, match="Cannot merge the columns"):
            gda.merge(gda.summarize(frame, Y), gda.summarize(frame[names[::-1]], Y))


def test_one_row_of_a_dataframe_is_realigned():
    frame = pd.DataFrame(B, columns=["a", "b", "c"])
    params, row = gda.fit(frame, Y), frame[["c", "a", "b"]].iloc[0]
    close(gda.predict_proba(params, row), expected(QDA)[0], 5e-4)
    filled = gda.impute(params, row.mask(row.index == "a"))
    close(filled, np.asarray(gda.impute(params, [np.nan, *B[0, 1:]]))[[2, 0, 1]], 1e-6)


def test_a_prior_by_label_is_read_by_label():
    counts = pd.Series([2, 2, 2, 0, 0, 1]).value_counts()
    for prior in counts, counts.to_dict():
        close(gda.fit(B, Y, class_prior=prior).class_prior, [2 / 6, 1 / 6, 3 / 6], 1e-6)
    with pytest.raises(ValueError, match="no entry for the labels"):
        gda.fit(B, Y, class_prior=counts.rename({0: "a"}))
    with pytest.raises(ValueError, match="4 entries for 3 classes"):
        gda.fit(B, Y, class_prior={0: 1, 1: 1, 2: 1, 3: 1})


@pytest.mark.slow
def test_a_null_in_a_nullable_column_is_a_missing_cell():
    frame = pd.DataFrame(B).convert_dtypes()
    frame.iloc[5, 1] = pd.NA
    with pytest.raises(ValueError, match="nan in row 5, column 1"):
        gda.fit(frame, Y)
    params = gda.fit(B, Y)
    found = gda.predict_proba(params, frame, observed=frame.notna())[5]
    close(found, gda.predict_proba(params, B[5], observed=[True, False, True]), 1e-5)
