"""`fit_student` against SciPy's density, and under outliers."""

import numpy as np
import pytest
from scipy import stats

import gdajax as gda
from experiments.accuracy import with_wild_rows
from experiments.data import base_data
from tests.em.support import climbs
from tests.support import central_difference, close

Y = base_data()[1]
OWN = np.eye(3, dtype=bool)[Y]


def heavy_data(df=3.0):
    rng = np.random.default_rng(0)
    noise = rng.normal(size=(120, 3)) / np.sqrt(rng.chisquare(df, (120, 1)) / df)
    return noise + 4 * np.eye(3)[Y]


def log_likelihood(x, allowed, prior, means, scales, df):
    parts = zip(prior, means, scales, df, strict=True)
    joint = np.stack([p * stats.multivariate_t(m, s, df=v).pdf(x) for p, m, s, v in parts], -1)
    return np.log((joint * allowed).sum(1)).sum()


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"df": [2, 5, 30], "shared": True},
        {"covariance": "diagonal", "shared": True, "labeled": np.arange(120) % 2 == 0},
    ],
    ids=["estimated", "given-shared", "estimated-shared-unlabelled"],
)
def test_the_fit_is_a_maximum_of_scipys_likelihood(options, x64):
    x, rng = heavy_data(), np.random.default_rng(1)
    model, info = gda.fit_student(x, Y, tolerance=1e-14, **options)
    allowed = OWN | ~options.get("labeled", np.ones(120, bool))[:, None]
    fitted = [np.asarray(a) for a in (model.class_prior, model.means, model.scales, model.df)]
    close(info.log_likelihood, log_likelihood(x, allowed, *fitted), 1e-9)
    assert climbs(info) and info.converged

    groups = 1 if options.get("shared") else 3
    turn = rng.normal(size=(groups, 3, 3)) * (np.eye(3) if "covariance" in options else 1)
    moves = {1: rng.normal(size=(3, 3)), 2: turn + turn.transpose(0, 2, 1)}
    if "df" not in options:
        moves[3] = rng.normal(size=groups)
    for index, move in moves.items():

        def varied(part, index=index):
            return log_likelihood(x, allowed, *fitted[:index], part, *fitted[index + 1 :])

        close(central_difference(varied, fitted[index], move, 1e-5), 0, 1e-4)
        assert varied(fitted[index] + 0.01 * move) < info.log_likelihood


def test_infinite_df_is_the_gaussian_fit(x64):
    x, _ = base_data()
    model, info = gda.fit_student(x, Y, df=np.inf, shared=True)
    plain = gda.fit(x, Y, shared=True, unbiased=False)
    close(gda.log_joint(model, x), gda.log_joint(plain, x), 1e-10)
    close(info.bic, gda.select.bic(plain, x, Y), 1e-9)


def test_the_likelihood_climbs_for_any_tails(x64):
    for df in 0.7, 1.5, 3, 10, 1e6:
        model, info = gda.fit_student(heavy_data(df), Y)
        assert climbs(info) and info.converged
        assert np.all((model.df >= 1) & (model.df <= 1000))
    assert np.median(model.df) > 10


@pytest.mark.slow
def test_noise_in_a_twentieth_of_the_rows_costs_under_a_point():
    robust, dragged, clean = with_wild_rows()
    assert robust <= clean + 0.01 and dragged > clean + 0.05


@pytest.mark.parametrize("sentinel", [9999.0, -1e12])
def test_sentinel_rows_neither_drag_the_fit_nor_make_it_singular(sentinel):
    x, _ = base_data()
    x[[0, 50, 51]] = 1e3
    near, _ = gda.fit_student(x, Y, df=4)
    x[[0, 50, 51]] = sentinel
    far, info = gda.fit_student(x, Y, df=4)
    assert far.kept_features.all() and not info.collapsed.any()
    close(far.means, near.means, 0.01)
    close(far.scales, near.scales, 0.02)


def test_a_mostly_constant_column_is_held_at_the_floor(x64):
    x, _ = base_data()
    x[:, 2] = np.arange(120) % 20 == 0
    with pytest.warns(gda.CollapseWarning, match="class 0"):
        _, info = gda.fit_student(x, Y, df=2, shared=True)
    assert climbs(info) and info.converged


@pytest.mark.parametrize("df", [0, -1.0, np.nan, [3, 3]])
def test_bad_df_is_refused(df):
    with pytest.raises(ValueError, match="df must be"):
        gda.fit_student(*base_data(), df=df)
