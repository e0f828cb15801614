"""The held-out scores of the default search, against refits."""

import jax
import numpy as np
import pytest
from scipy import linalg, special, stats

import gdajax as gda
from gdajax._base.rows import Rows
from gdajax.models.calibrated import with_tails
from gdajax.select.automatic.contest import Contest
from gdajax.select.automatic.design import Design
from gdajax.select.automatic.search import Search
from tests.support import close, gaussian_log_joint, random_data, textbook

pytestmark = pytest.mark.usefixtures("x64")
RAW = "standardize=False"


def searched(x, y, weights=None, groups=None):
    """Each candidate by name, with its held-out posteriors under equal priors."""
    design, found = Design.of(Rows.of(x, y, weights, None), x, groups), {}

    class Recorder(Contest):
        def enter(self, candidates, scores, prior=None):
            super().enter(candidates, scores)
            for candidate, own in zip(candidates, scores, strict=False):
                if candidate:
                    found[candidate.name] = candidate, special.softmax(own.T[design.places], 1)

    Search(
        Recorder(design, np.ones(y.max() + 1) / (y.max() + 1), gda.metrics.brier_score), True
    ).run()
    return found


def with_constant(x):
    return np.c_[x * np.geomspace(1, 5, x.shape[1]), np.full(len(x), 0.1)]


@pytest.mark.slow
@pytest.mark.parametrize(("n", "d"), [(150, 4), (48, 90)], ids=["narrow", "wide"])
def test_scores_in_folds_are_those_of_the_models_that_would_be_returned(n, d):
    x, y = random_data(n=n, d=d)
    x, groups, weights = with_constant(x), np.arange(n) % 2, 1.0 + np.arange(n) % 3
    found = searched(x, y, weights, groups)
    names = [f"Friedman(1, 0.3, {RAW}), t", "TowardPooled(0.15, 0.05), t"]
    if n > d:
        names += ["LDA", "QDA, t", f"TowardPooled(0.4, 1, {RAW})", "ShrunkenCentroids(0.6), t"]
        names += ["naive Bayes, TowardPooled(0.1, 0)", "spherical QDA, t", "nearest centroid"]
        names += [name for name in found if name.endswith("rank 1, t")]
        names += [name for name in found if name.endswith("2 components")][1::12]
        assert len(names) == 12
    for name in names:
        candidate, p = found[name]
        for group in 0, 1:
            common = {"num_classes": 3, "class_prior": np.bincount(y, weights)}
            common["weights"] = weights * (groups != group)
            if candidate.rank:
                common["class_prior"] = np.ones(3)
            model = with_tails(candidate.fit(x, y, common, False), candidate.df)
            expected = gda.predict_proba(model, x[groups == group], class_prior=np.ones(3))
            np.testing.assert_allclose(p[groups == group], expected, atol=2e-5, err_msg=name)


def without_each_row(x, y, share, shrinkage, standardize):
    """Means and covariances with all rows, and without each. The divisors and target stay."""
    pooled, divisors = textbook(x, y, shared=True)[2][0], np.bincount(y) - 1
    target = np.diag(pooled.diagonal()) if standardize else np.eye(len(pooled)) * pooled.trace()
    target = target if standardize else target / len(pooled)
    for i in [], *range(len(y)):
        rest = np.delete(y, i)
        _, means, own = textbook(np.delete(x, i, 0), rest, unbiased=False)
        scatters = own * np.bincount(rest)[:, None, None]
        shrunk = (1 - shrinkage) * scatters.sum(0) / divisors.sum() + shrinkage * target
        yield x[i], means, (1 - share) * scatters / divisors[:, None, None] + share * shrunk


def gaussian(x, means, covariances):
    return gaussian_log_joint(np.ones(3), means, covariances, x)[0]


def student(x, means, covariances):
    pairs = zip(means, covariances, strict=True)
    return [stats.multivariate_t(mean, scale, df=5).logpdf(x) for mean, scale in pairs]


def rank_one(x, means, covariances):

    axis = linalg.eigh(np.cov(means.T), covariances[0])[1][:, -1]
    return -0.5 * ((x - means) @ axis) ** 2


@pytest.mark.slow
@pytest.mark.parametrize(("n", "d"), [(36, 4), (54, 70)], ids=["narrow", "wide"])
def test_a_row_leaves_its_mean_and_the_scatters(n, d):
    x, y = random_data(n=n, d=d)
    x *= np.geomspace(1, 5, d)
    found = searched(x, y)
    (reduced,) = (c for c, _ in found.values() if c.name.endswith("rank 1"))
    rule = reduced.options["regularizer"]
    cases = {
        "Friedman(1, 0.01)": ((1, 0.01, True), gaussian),
        f"TowardPooled(0.04, 0.4, {RAW}), t": ((0.04, 0.4, False), student),
        reduced.name: ((1, rule.shrinkage, rule.standardize) if rule else (1, 0, True), rank_one),
    }
    cases |= {"QDA": ((0, 0, True), gaussian)} if n > d else {}
    for name, (settings, density) in cases.items():
        whole, *fits = without_each_row(x, y, *settings)
        # The determinants are those of all the rows.
        falls = [np.linalg.slogdet(whole[2])[1] - np.linalg.slogdet(fit[2])[1] for fit in fits]
        expected = np.array([density(*fit) for fit in fits]) - np.array(falls) / 2
        close(found[name][1], special.softmax(expected, 1), 2e-5)


def test_a_row_leaves_its_variances():
    x, y = random_data(n=36, d=4)
    found = searched(x, y)
    for name, kind in ("naive Bayes", "diagonal"), ("spherical QDA", "spherical"):
        fits = (textbook(np.delete(x, i, 0), np.delete(y, i), kind)[1:] for i in range(36))
        expected = [gaussian(row, *fit) for row, fit in zip(x, fits, strict=True)]
        close(found[name][1], special.softmax(expected, 1), 2e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("n", "d"), [(24, 2000), (54, 70), (36, 4)])
def test_no_candidate_is_flattered_on_noise(n, d):
    """A row that had helped to standardise the columns, or to choose them, would be recognised."""
    y, right = np.arange(n) % 3, {}
    for seed in range(6):
        x = np.random.default_rng(seed).standard_t(4, size=(n, d))
        for name, (_, p) in searched(x, y).items():
            if "rank" not in name:
                right.setdefault(name, []).append(np.mean(p.argmax(1) == y))
    # Chance is 1/3, and the standard error of one candidate's mean is 0.04 or less.
    assert len(right) > 100 and max(map(np.mean, right.values())) < 0.45


@pytest.mark.slow
def test_the_search_also_runs_without_float64(monkeypatch):
    x, y = random_data(n=36, d=4)
    exact = gda.select.best(x, y)[1]
    monkeypatch.setattr("gdajax.select.automatic.choice.has_float64", lambda: False)
    with jax.enable_x64(False):
        rough = gda.select.best(x + 1e6, y)[1]
    assert rough.name == exact.name
    close(rough.log_p, exact.log_p, 0.02)
