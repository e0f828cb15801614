"""Ready truths, true error rates and divergences, against SciPy."""

import jax
import numpy as np
import pytest
from scipy import integrate, stats

import gdajax as gda
from gdajax.simulate import (
    FRIEDMAN_SETTINGS,
    bayes_error,
    bhattacharyya,
    friedman_setting,
    kl_divergence,
    linear_error,
    random_model,
    true_error,
)
from tests.support import KINDS, LDA, NAIVE_BAYES, QDA, close, over_kinds

KEY = jax.random.key(0)
pytestmark = pytest.mark.usefixtures("x64")

MEANS, PRIOR = np.array([[0.0, 0.5], [1.5, -0.5]]), np.array([0.3, 0.7])
COVARIANCES = np.array([[[1.0, 0.3], [0.3, 2.0]], [[0.5, -0.2], [-0.2, 1.0]]])


@pytest.fixture
def truth():
    return gda.from_moments(MEANS, COVARIANCES, class_prior=PRIOR)


def linear_rule(prior=(0.4, 0.6), means=MEANS + 0.2):
    return gda.from_moments(means, COVARIANCES[0], class_prior=np.array(prior), shared=True)


def integral(function):
    """Of a function of the points and each class's joint density, on a fine grid."""
    axis = np.linspace(-9, 9, 1201)
    points = np.stack(np.meshgrid(axis, axis), -1)
    parts = zip(PRIOR, MEANS, COVARIANCES, strict=True)
    joint = np.array([p * stats.multivariate_normal(m, c).pdf(points) for p, m, c in parts])
    return integrate.trapezoid(integrate.trapezoid(function(points, joint), axis), axis)


def rule_error(points, joint):
    first, second = (stats.multivariate_normal(m, COVARIANCES[0]).pdf(points) for m in MEANS + 0.2)
    return np.where(0.6 * second > 0.4 * first, joint[0], joint[1])


def test_linear_error_is_exact_under_unequal_covariances(truth):
    exact = true_error(KEY, linear_rule(), truth)
    close(exact, [integral(rule_error), 0], 2e-5)
    close(linear_error(linear_rule(prior=(1.0, 0.0)), truth), 0.7, 1e-12)
    close(linear_error(linear_rule(means=0 * MEANS), truth), 0.3, 1e-12)
    with pytest.raises(ValueError, match="shared=True"):
        linear_error(truth, truth)


def test_monte_carlo_errors_lie_within_their_standard_errors(truth):
    close(bayes_error(KEY, truth), [integral(lambda _, joint: joint.min(0)), 0], 1e-6)
    # The same classes, as a model that has no exact error.
    least = bayes_error(
        KEY, gda.Mixture.of(truth, [[1], [1]], class_prior=PRIOR), num_draws=600_000
    )
    close(least.value, integral(lambda _, joint: joint.min(0)), 4 * least.standard_error)
    assert 0 < least.standard_error < np.sqrt(least.value * (1 - least.value) / 600_000)
    counted = true_error(KEY, linear_rule(), lambda key, n: gda.sample(key, truth, n))
    close(counted.value, integral(rule_error), 4 * counted.standard_error)
    close(counted.standard_error, np.sqrt(counted.value * (1 - counted.value) / 1e5), 1e-5)


def test_divergences_equal_their_integrals(truth):
    overlap = integral(lambda _, joint: np.sqrt(joint.prod(0) / PRIOR.prod()))
    close(bhattacharyya(truth), -np.log(overlap) * (1 - np.eye(2)), 1e-7)

    def kl(a, b):
        return integral(lambda _, p: p[a] / PRIOR[a] * np.log(p[a] * PRIOR[b] / p[b] / PRIOR[a]))

    close(kl_divergence(truth), [[0, kl(0, 1)], [kl(1, 0), 0]], 1e-6)


@over_kinds([LDA, NAIVE_BAYES, KINDS[4]])
def test_divergences_of_the_other_kinds_equal_those_of_dense_matrices(kind):
    model = random_model(KEY, num_classes=2, num_features=2, **kind)
    dense = gda.from_moments(np.asarray(model.means), np.asarray(model.covariances))
    for divergence in (bhattacharyya, kl_divergence):
        close(divergence(model), divergence(dense), 1e-10)


@over_kinds([QDA, LDA, NAIVE_BAYES, KINDS[4]])
def test_random_models_have_the_separation_and_condition_asked_for(kind):
    classes = 4 if kind is QDA else 2
    model = random_model(KEY, num_classes=classes, num_features=2, separation=2.5, **kind)
    means, covariances = np.asarray(model.means), np.asarray(model.covariances)
    gaps = np.array([means[a] - means[b] for a in range(classes) for b in range(a)])
    squares = (gaps @ np.linalg.inv(covariances.mean(0)) * gaps).sum(-1)
    close(np.sqrt(squares.min()), 2.5, 1e-10)
    assert np.abs(np.log10(np.linalg.eigvalsh(covariances))).max() <= 0.5
    assert (model.kind, model.shared) == (kind["covariance"], kind["shared"])
    assert np.allclose(covariances[0], covariances[1]) == kind["shared"]


def test_friedmans_settings():
    models = {name: friedman_setting(name, 6) for name in FRIEDMAN_SETTINGS}
    close(models["equal-spherical"].means, 3 * np.eye(3, 6, -1), 0)
    close(models["unequal-spherical"].variances, [[1] * 6, [4] * 6, [9] * 6], 1e-12)
    low, high = models["equal-ellipsoidal-low"], models["equal-ellipsoidal-high"]
    close(low.variances[0], np.linspace(1, 10, 6) ** 2, 1e-10)
    # Each mirrors the other in standard deviations, so the two are equally hard.
    sds = np.linspace(1, 10, 6)
    close(low.means[1] / sds, (high.means[1] / sds)[::-1], 1e-12)
    assert low.means[1, -1] == 0 and low.means[2, 0] == -low.means[1, 0]
    close(models["unequal-ellipsoidal"].means, 0, 0)
    close(np.linalg.norm(models["unequal-ellipsoidal-shifted"].means, axis=1), [0, 14, 14], 1e-12)


def test_bad_settings_are_named():
    with pytest.raises(ValueError, match="name must be one of"):
        friedman_setting("spherical", 6)
    with pytest.raises(ValueError, match="has a variance of 0"):
        friedman_setting("unequal-ellipsoidal", 19)
    with pytest.raises(ValueError, match="separation must be one number, finite and not negative"):
        random_model(KEY, num_classes=2, num_features=2, separation=-1)
