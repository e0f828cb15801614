"""A calibrated model, against its formula and SciPy's optimiser."""

import numpy as np
import pytest
from scipy import optimize, special

import gdajax as gda
from gdajax.calibration import calibrate
from tests.public_calls import MODELS, X
from tests.support import close


def repeated_columns(seed, n=3000):
    """Naive Bayes counts each column five times here, so its right temperature is 5."""
    rng = np.random.default_rng(seed)
    y = rng.choice(3, n, p=[0.7, 0.2, 0.1])
    return np.tile(rng.normal(size=(n, 3)) + 2 * np.eye(3)[y], 5), y


@pytest.mark.slow
def test_the_temperature_is_the_least_of_the_loss_and_spares_the_prior(dtype):
    (x, y), (x_held, y_held) = repeated_columns(0), repeated_columns(1)
    model = gda.fit(dtype(x), y, covariance="diagonal")
    scores, prior = np.float64(gda.log_likelihood(model, x_held)), np.float64(model.class_prior)
    better = calibrate(model, gda.log_posterior(model, dtype(x_held)), y_held)
    shares, truth = (prior / np.bincount(y_held))[y_held], y_held[:, None] == np.arange(3)
    floor, gaps = shares @ shares / 2, scores[truth] - np.where(truth, -np.inf, scores).max(1)

    def posterior(temperature, prior=prior):
        tempered = special.softmax(scores / temperature + np.log(prior), 1)
        return (1 - floor) * tempered + floor * prior

    def loss(temperature):
        penalty = floor * np.exp(shares @ np.log(np.abs(gaps))) / temperature
        return penalty - shares @ np.log(posterior(temperature)[truth])

    expected = optimize.minimize_scalar(loss, bracket=(3, 7), tol=1e-10).x
    close(better.temperatures, [expected], 0, rtol=1e-4)
    close(expected, 5, 0.6)  # Three standard errors.
    close(gda.predict_proba(better, x_held), posterior(expected), 1e-4)
    shifted = posterior(expected) / prior
    equal = gda.predict_proba(better, x_held, class_prior=[1, 1, 1])
    close(equal, shifted / shifted.sum(1, keepdims=True), 1e-4)


def test_rows_without_a_mistake_do_not_ask_for_certainty():
    model, y = gda.from_moments([[-9.0], [9.0]], [[1.0]], shared=True), np.arange(20) % 2
    x = 18.0 * y[:, None] - 9
    better = calibrate(model, gda.log_posterior(model, x), y)
    assert 1 / 80 < gda.predict_proba(better, [9.0])[0] < 1 / 20


def test_scores_that_say_nothing_give_the_prior():
    rng = np.random.default_rng(0)
    model = gda.from_moments([[-9.0], [9.0]], [[1.0]], shared=True, class_prior=[3, 1])
    x, y = rng.normal(size=(4000, 1)), rng.integers(2, size=4000)
    better = calibrate(model, gda.log_posterior(model, x), y)
    close(gda.predict_proba(better, [1.0]), [0.75, 0.25], 0.02)


@pytest.mark.parametrize("name", ["Mixture", "Posterior", "own model"])
def test_any_model_keeps_its_density_and_its_read_outs(name):
    model = MODELS[name]()
    better = calibrate(model, gda.log_posterior(model, X), np.arange(len(X)) % 3)
    close(gda.log_density(better, X), gda.log_density(model, X), 1e-4)
    assert better.base is model and better.temperatures[0] > 2


def test_a_class_of_prior_zero_stays_at_zero():
    model = gda.from_moments([[-1.0], [1.0], [0.0]], [[1.0]], shared=True, class_prior=[1, 1, 0])
    x, y = [[-1.0], [1.0], [0.5], [-0.2], [0.0]], [0, 1, 0, 0, 2]
    p = gda.predict_proba(calibrate(model, gda.log_posterior(model, x), y), x)
    close(p[:, 2], 0, 0)
    close(p.sum(1), 1, 1e-6)


def test_rows_in_place_of_scores_are_refused():
    with pytest.raises(ValueError, match="4 columns for 3 classes"):
        calibrate(MODELS["LDA"](), np.zeros((5, 4)), np.zeros(5, int))
