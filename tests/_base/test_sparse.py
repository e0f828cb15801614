"""SciPy's sparse matrices give what their dense arrays give, or a clear refusal."""

import pickle
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import sparse, special, stats

import gdajax as gda
from gdajax._base import chunks
from gdajax._kernels import sparse as kernels
from gdajax.kinds import low_rank
from tests.support import KINDS, close, over_kinds, textbook

pytestmark = pytest.mark.filterwarnings("ignore::gdajax.FallbackWarning")

KEY, NAIVE = jax.random.key(0), {"covariance": "diagonal"}
RNG = np.random.default_rng(0)
Y = np.arange(120) % 3
X = RNG.gamma(2, 1 + Y[:, None], (120, 6)) * (RNG.random((120, 6)) < 0.4)
WEIGHTS = RNG.gamma(1, size=120)
# A full column far from zero, one that is so in a single class, and one that is never lit.
HARD = np.c_[1.7e9 + RNG.normal(Y), (Y == 1) * RNG.normal(1e4, size=120), 0 * Y, X[:, 3:]]
QUERIES = HARD.copy()
QUERIES[0, 2], QUERIES[2, 1], QUERIES[3, 0] = 3.0, 0.5, 0.0


@pytest.fixture(autouse=True)
def _several_blocks(monkeypatch):
    monkeypatch.setattr(kernels, "BLOCK", 50)


def same(function, model, x, tolerance=1e-9, **options):
    expected = function(model, x, **options)
    found = function(model, sparse.csr_array(x), **options)
    assert isinstance(found, jax.Array) and found.dtype == expected.dtype
    close(found, expected, tolerance, tolerance)


def same_stats(x, y=Y, dense=None, **options):
    found = gda.summarize(x, y, **NAIVE | options)
    expected = gda.summarize(x.toarray() if dense is None else dense, y, **NAIVE | options)
    for a, b in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        assert a.dtype == b.dtype
    for name in "counts", "mean_weight", "means":
        close(getattr(found, name), getattr(expected, name), 1e-12, 1e-12)
    close(found.covariance.entries, expected.covariance.entries, 0, 1e-9)


@over_kinds()
def test_every_kind_gives_the_textbook_fit(kind, x64):
    params = gda.fit(sparse.csr_array(X), Y, **kind)
    for found, expected in zip(
        (params.class_prior, params.means, params.covariances), textbook(X, Y, **kind), strict=True
    ):
        close(found, expected, 1e-12)
    same(gda.log_posterior, params, X)


@pytest.mark.parametrize("shared", [False, True])
def test_offsets_and_empty_columns_cost_no_digits(shared, x64):
    same_stats(sparse.csr_array(HARD), shared=shared, weights=WEIGHTS)
    params = gda.fit(sparse.csr_array(HARD), Y, shared=shared, **NAIVE)
    assert params.kept_features.tolist() == [True, True, False, True, True, True]
    # Row 3 is so far from every class that its dense posterior is rounding.
    same(gda.predict_proba, params, np.delete(QUERIES, 3, 0))
    same(gda.log_density, params, QUERIES)
    same(gda.mahalanobis_sq, params, QUERIES)


def test_zeros_of_tiny_weight_in_a_column_far_from_zero(x64):
    x, weights = HARD.copy(), WEIGHTS.copy()
    x[:3, 0], weights[:3] = 0, 1e-18
    found = gda.summarize(sparse.csr_array(x), Y, weights=weights, **NAIVE).covariance.entries
    expected = np.cov(x[::3, 0] - 1.7e9, aweights=weights[::3], ddof=0)
    close(found[0, 0], expected, 0, 1e-12)


def test_float64_rows_keep_their_digits_while_jax_has_float32():
    # The classes are too far apart for float32 to hold the spread within them.
    x = np.c_[(Y > 0) * (1.7e9 + RNG.normal(2.0 * Y)) + (Y == 0) * X[:, 0], X[:, 1:]]
    for rows in HARD, x:
        params = gda.fit(sparse.csr_array(rows), Y, shared=True, **NAIVE)
        assert params.offsets.dtype == np.float32
        expected = gda.predict_proba(gda.fit(rows, Y, shared=True, **NAIVE), rows)
        close(gda.predict_proba(params, sparse.csr_array(rows)), expected, 1e-4)


def test_a_linear_model_scores_a_far_row_by_its_linear_form():
    params = gda.from_moments([[-1.0], [1.0]], [[1.0]], shared=True)
    rows = sparse.csr_array([[1000.0], [0.0], [1e20]])
    close(gda.log_posterior(params, rows)[0], [-2000, 0], 1e-3)
    assert gda.predict(params, rows).tolist() == [1, 0, 1]


def untidy(layout):
    """X with each entry in two halves, out of order, and an explicit zero in each row."""
    tidy = sparse.csr_array(X)
    pieces = np.split(tidy.indices, tidy.indptr[1:-1])
    indices = [np.r_[own[::-1], 0, own] for own in pieces]
    data = [
        X[i, own] * np.insert(np.full(len(own) - 1, 0.5), len(own) // 2, 0)
        for i, own in enumerate(indices)
    ]
    starts = np.cumsum([0, *map(len, indices)])
    return sparse.csr_matrix(
        (np.concatenate(data), np.concatenate(indices), starts), X.shape
    ).asformat(layout)


@pytest.mark.filterwarnings("ignore::scipy.sparse.SparseEfficiencyWarning")
def test_any_format_is_read_and_none_is_changed(x64):
    params = gda.fit(X, Y, **NAIVE)
    matrices = [untidy(layout) for layout in ("csr", "csc", "coo")]
    matrices += [sparse.coo_array(X).asformat(layout) for layout in ("lil", "dok", "dia", "bsr")]
    for matrix in matrices:
        before = pickle.dumps(matrix)
        same_stats(matrix, dense=X)
        close(gda.log_posterior(params, matrix), gda.log_posterior(params, X), 1e-9)
        gda.sklearn.GaussianClassifier(**NAIVE).fit(matrix, Y).predict(matrix)
        assert pickle.dumps(matrix) == before
    close(gda.log_posterior(params, sparse.coo_array(X[5])), gda.log_posterior(params, X)[5], 1e-9)
    assert gda.predict(params, sparse.csr_array((0, 6))).shape == (0,)


@pytest.mark.parametrize("cells", [bool, np.uint8, np.int64, np.float32])
def test_any_type(cells):
    x = np.minimum(20 * X, 255).astype(cells)
    params = gda.fit(sparse.csc_array(x), Y, **NAIVE)
    close(params.covariances, textbook(x, Y, "diagonal")[2], 0, 1e-5)
    expected = gda.predict_proba(params, x.astype(np.float32))
    close(gda.predict_proba(params, sparse.csc_array(x)), expected, 1e-5)


def test_weights_and_responsibilities(x64):
    x, weights = X.copy(), WEIGHTS * (np.arange(120) > 1)
    x[0], x[1, 2] = np.nan, np.inf
    shares = RNG.dirichlet(np.ones(3), 120) * (RNG.random((120, 3)) < 0.7)
    same_stats(sparse.csr_array(x), weights=weights)
    same_stats(sparse.csr_array(x), shares, weights=weights, covariance="spherical", shared=True)
    found = gda.summarize(sparse.csr_array(X), 2 * (Y > 0), **NAIVE)
    assert found.counts.tolist() == [40, 0, 80] and not found.offsets[1].any()


@pytest.mark.parametrize("kind", [KINDS[1], KINDS[2]], ids=["LDA", "naive Bayes"])
def test_ledoit_wolf_reads_the_rows_again(kind, x64, monkeypatch):
    options = kind | {"regularizer": gda.LedoitWolf(), "weights": WEIGHTS}
    expected = gda.fit(X, Y, **options)
    found = gda.fit(sparse.csr_array(X), Y, **options)
    close(found.shrinkage, expected.shrinkage, 1e-10)
    close(found.covariances, expected.covariances, 1e-9)


def test_other_kinds_go_a_chunk_at_a_time(x64, monkeypatch):
    monkeypatch.setattr(chunks, "transfer_bytes", lambda: 48 * 50)
    x, y = np.tile(X, (9, 1)), np.tile(Y, 9)
    params = gda.fit(sparse.csr_array(x), y, shared=True)
    close(params.covariances, textbook(x, y, shared=True)[2], 1e-11)
    classes = map(stats.multivariate_normal, *map(np.asarray, (params.means, params.covariances)))
    expected = np.transpose([own.logpdf(x) for own in classes])
    close(gda.log_likelihood(params, sparse.csr_array(x)), expected, 1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("shared", [False, True])
def test_low_rank_axes_come_from_sparse_products(shared, x64, monkeypatch):
    monkeypatch.setattr(low_rank, "FEW_CELLS", 0)
    x = np.c_[HARD, sparse.random_array((120, 124), density=0.2, rng=0).toarray()]
    options = {"covariance": gda.LowRank(2), "shared": shared, "weights": WEIGHTS}
    found, expected = (gda.fit(rows, Y, **options) for rows in (sparse.csr_array(x), x))
    close(found.covariances, expected.covariances, 1e-8, 1e-8)


@pytest.mark.slow
def test_scores_of_other_models(x64):
    params, pooled = gda.fit(HARD, Y, **NAIVE), gda.fit(HARD, Y, shared=True, **NAIVE)
    numbers = map(jnp.array, ([2.0, 0.5], [0.7, 0.3], 0.01))
    for model in (
        gda.Student(params, jnp.array([3.0, 30.0, np.inf])),
        gda.Mixture.of(params, [[1, 2, 3]]),
        gda.Calibrated((params, pooled), *numbers, df=(None, None)),
        gda.bayes.fit(sparse.csr_array(HARD), Y, **NAIVE),
    ):
        same(gda.log_joint, model, np.delete(QUERIES, 3, 0))
    same(gda.project, pooled, HARD)


def test_masks_priors_losses_and_bad_rows(x64):
    params, x = gda.fit(X, Y, **NAIVE), X.copy()
    x[4, 1], x[7, 1] = np.nan, np.inf
    assert np.flatnonzero(gda.predict(params, sparse.csr_array(x)) < 0).tolist() == [4, 7]
    same(gda.log_posterior, params, x, observed=np.arange(6) != 1)
    same(gda.log_posterior, params, x, observed=np.isfinite(x))
    options = {"loss": RNG.random((4, 3)), "class_prior": [0, 1, 2]}
    same(gda.conditional_risk, params, X, **options)


def test_bad_values_are_named():
    x = X.astype(np.float32)
    x[7, 2] = np.nan
    for arguments, message in (
        ((sparse.csr_array(x), Y), "nan in row 7, column 2"),
        ((sparse.csr_array(X), Y - 1), "Row 0 has the label -1"),
        ((sparse.csr_array(1e25 * X), Y), "leave the range of float32"),
        ((sparse.csr_array(1e-50 * X), Y), "leave the range of float32"),
        ((sparse.coo_array(Y), Y), r"shape \(n, d\)"),
    ):
        with pytest.raises(ValueError, match=message):
            gda.fit(*arguments, **NAIVE)
    with pytest.raises(TypeError, match="real numbers"):
        gda.fit(sparse.csr_array(1j * X), Y)


def test_calls_that_are_built_on_fits_and_scores(x64):
    rows, params = sparse.csr_matrix(X), gda.fit(X, Y, **NAIVE)

    def naive(x, y):
        return gda.fit(x, y, **NAIVE)

    for call in (
        lambda x: gda.select.bic(params, x, Y),
        lambda x: gda.select.kfold_log_posterior(KEY, naive, x, Y, folds=np.arange(120) // 60),
        lambda x: gda.streaming.update(gda.summarize(x, Y, **NAIVE), x, Y).counts,
        lambda x: jax.jit(lambda model: gda.log_posterior(model, x))(params),
    ):
        close(call(rows), call(X), 1e-9)


def test_the_rest_refuses_by_name():
    x, params = sparse.csr_array(X), gda.fit(X, Y, shared=True, **NAIVE)
    for call in (
        lambda: gda.fit_mixture(KEY, x, Y, num_components=2),
        lambda: gda.fit_student(x, Y),
        lambda: gda.fit_incomplete(x, Y),
        lambda: gda.select_mixture(KEY, x, Y),
        lambda: gda.impute(params, x),
        lambda: gda.whiten(params, x),
        lambda: gda.haufe_patterns(params, x),
        lambda: gda.select.best(x, Y),
        lambda: gda.select.loo_log_posterior(x, Y),
        lambda: gda.select.tune_centroids(x, Y),
        lambda: gda.simulate.bootstrap(KEY, lambda x, y: x.sum(), x, Y, replications=2),
        lambda: gda.train.generative_loss(params, x, Y),
        lambda: gda.sklearn.MixtureClassifier().fit(x, Y),
        lambda: gda.sklearn.AutoClassifier().fit(x, Y),
    ):
        with pytest.raises(TypeError, match=r"is sparse.*\.toarray\(\)"):
            call()


def test_nothing_of_the_dense_size_is_made(monkeypatch):
    monkeypatch.undo()
    n, d = 20_000, 50_000
    x, y = sparse.random_array((n, d), density=2e-4, rng=0, dtype=np.float32), np.arange(n) % 2
    tracemalloc.start()
    found = gda.summarize(x, y, **NAIVE)
    params = gda.estimate(found, regularizer=gda.Ridge(1.0))
    scores = gda.predict_proba(params, x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1e8  # The dense rows take 4e9 bytes.
    kept, first = np.asarray(params.kept_features), x.tocsr()[:3].toarray()[:, None]
    means, sds = (np.asarray(own, float)[:, kept] for own in (params.means, params.variances**0.5))
    close(
        scores[:3],
        special.softmax(stats.norm.logpdf(first[..., kept], means, sds).sum(-1), 1),
        1e-3,
    )
    with pytest.raises(ValueError, match="x is sparse.*covariance='diagonal'"):
        gda.fit(x.tocsr()[:1500], y[:1500], shared=True)
    with pytest.raises(TypeError, match="outside the transformation"):
        jax.jit(lambda model: gda.predict(model, x))(params)
