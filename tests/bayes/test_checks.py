"""Simulation-based calibration, predictive draws, and their passage to ArviZ."""

import functools

import arviz
import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

from gdajax import bayes
from tests.support import close, gaussian_log_joint, random_data

pytestmark = pytest.mark.filterwarnings("ignore::gdajax.ConvergenceWarning")

KEY = jax.random.key(0)
X, Y = random_data(n=16, d=2, k=2)
HOLES = np.where(np.arange(32).reshape(16, 2) % 5 == 0, np.nan, X)
KNOWN = np.arange(16) % 4 != 1
PRIOR = bayes.Prior(mean=0.0, scale=1.0, strength=3.0, mean_strength=1.0, concentration=3.0)
sbc = functools.partial(bayes.sbc, KEY, prior=PRIOR, num_warmup=40, num_draws=133)
TOGETHER = {"labeled": KNOWN, "num_components": (2, 1)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("x", "options"),
    [
        (X, {"num_components": 2, "covariance": "diagonal", "shared": "class"}),
        (X, {"df": None, "covariance": "spherical"}),
        (HOLES, {"shared": True}),
        (X, {"labeled": KNOWN, "covariance": "spherical", "shared": True}),
        (HOLES, TOGETHER | {"df": 3.0}),
    ],
    ids=["mixture", "heavy tails", "missing cells", "unlabelled rows", "together"],
)
def test_gibbs_is_calibrated(x, options):
    result = sbc(x, Y, **options)
    assert result.passed and result.ranks["log_likelihood"].shape == (200,), result


@pytest.mark.slow
def test_a_sampler_that_ignores_its_rows_fails_by_the_likelihood():
    def deaf(key, x, y, **options):
        return bayes.gibbs(key, x, y, weights=np.zeros(len(y)), missing=False, **options)

    result = sbc(X, Y, sampler=deaf, covariance="diagonal")
    assert not result.passed and "log_likelihood" in repr(result)
    assert min(result.p_values[name].min() for name in ("means", "scales", "class_prior")) > 1e-3


def test_calibration_refuses_a_prior_that_the_rows_scale():
    with pytest.raises(ValueError, match="stated in full"):
        sbc(X, Y, prior=bayes.Prior(mean=0.0), covariance="diagonal")


@pytest.mark.slow
def test_replicates_follow_the_prior_and_the_posterior_on_both_routes():
    options = {"prior": PRIOR, "covariance": "diagonal"}
    exact = bayes.fit(X, Y, **options)
    # With missing=True the sweeps run, though they find nothing missing.
    run = {"num_chains": 1, "num_warmup": 0, "num_draws": 2000, "progress_bar": False}
    routes = (
        (bayes.sample(KEY, exact, 2000), exact),
        bayes.gibbs(KEY, X, Y, missing=True, **run, **options),
    )
    before = stats.t(5, 0, np.sqrt(3 / 5 * 2))
    after = stats.t(exact.df[Y[0]], exact.means[Y[0], 1], np.sqrt(exact.scales[Y[0], 1, 1]))
    for draws, info in routes:
        made = bayes.replicate(KEY, draws, info, y=Y, num_replicates=2000)
        assert stats.kstest(made.prior[0, :, 0, 1], before.cdf).pvalue > 0.005
        assert stats.kstest(made.posterior[0, :, 0, 1], after.cdf).pvalue > 0.005


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_arviz_plots_and_compares_incomplete_data_by_name():
    frame, trees = pd.DataFrame(HOLES * [1, 9], columns=["length", "mass"]), {}
    for kind in "diagonal", "spherical":
        posterior = bayes.fit(frame.dropna(), Y[frame.notna().all(axis=1)], covariance=kind)
        draws, names = bayes.sample(KEY, posterior, 400), ["ill", "well"]
        data = {"x": frame[["mass", "length"]], "y": np.where(KNOWN, Y, -1), "labeled": KNOWN}
        trees[kind] = bayes.to_arviz(draws, posterior, key=KEY, class_names=names, **data)
    assert arviz.compare(trees).index[0] == "diagonal"

    tree = trees["spherical"]
    close(
        tree.posterior["means"].sel({"class": "well", "feature": "mass"})[0],
        draws.means[:, 1, 1],
        0,
    )
    assert tree.observed_data["label"][:2].values.tolist() == [names[Y[0]], "unlabelled"]
    assert tree.posterior_predictive["draw"][:2].values.tolist() == [0, 4]
    # Row 0 lacks its length, and row 1 its label.
    shares, means, matrices = (a[0] for a in (draws.class_prior, draws.means, draws.covariances))
    first = gaussian_log_joint(shares, means[:, 1:], matrices[:, 1:, 1:], frame.values[:1, 1:])
    second = special.logsumexp(gaussian_log_joint(shares, means, matrices, frame.values[1:2]))
    close(tree.log_likelihood["rows"][0, 0, :2], [first[0, Y[0]], second], 1e-4)
    plt.switch_backend("agg")
    for group in "prior_predictive", "posterior_predictive":
        figure = arviz.plot_ppc_dist(tree, group=group, cols=["feature"], num_samples=3)
        assert len(figure.viz["figure"].item().axes) == 2
    plt.close("all")
