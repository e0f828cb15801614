import jax
import numpy as np
import pytest
from scipy import optimize, special

import gdajax as gda
from gdajax import calibration, metrics
from gdajax.calibration import CalibrationWarning
from tests.support import close

N, SOURCE, TARGET = 3000, np.array([0.5, 0.3, 0.2]), np.array([0.1, 0.2, 0.7])
ONES = np.ones(N)


def draw(prior, seed=0):
    """Rows of classes N(2·e_k, I) in these shares, and their true log-posteriors under SOURCE."""
    rng = np.random.default_rng(seed)
    y = rng.permutation(np.repeat(np.arange(3), np.round(N * np.asarray(prior)).astype(int)))
    x = rng.normal(size=(N, 3)) + 2 * np.eye(3)[y]
    return x, y, special.log_softmax(2 * x + np.log(SOURCE), -1)


@pytest.mark.parametrize("factor", [0.02, 3.0, 500.0])
def test_temperature_is_the_minimum_that_scipy_finds(dtype, factor):
    _, y, log_p = draw(SOURCE)
    log_p, w = special.log_softmax(factor * log_p, -1), np.arange(N) % 3.0

    def loss(t):
        return -np.average(special.log_softmax(log_p / np.exp(t), -1)[np.arange(N), y], weights=w)

    best = np.exp(optimize.minimize_scalar(loss, (np.log(factor), np.log(factor) + 0.1)).x)
    temperature, info = calibration.fit_temperature(log_p.astype(dtype), y, weights=w)
    assert info.converged and temperature.dtype == dtype
    close(temperature, best, 0, rtol=1e-6 if dtype == np.float64 else 1e-4)
    close(temperature, factor, 0, rtol=0.1)


def test_temperature_repairs_naive_bayes_on_repeated_columns():
    (x, y, _), (held, held_y, _), (test, test_y, truth) = (draw(SOURCE, s) for s in range(3))
    params = gda.fit(np.tile(x, 5), y, covariance="diagonal")
    held, test = (gda.log_posterior(params, np.tile(rows, 5)) for rows in (held, test))
    temperature, _ = calibration.fit_temperature(held, held_y, weights=ONES)
    cooled = calibration.apply_temperature(test, temperature)
    assert metrics.calibration_error(test, test_y) > 0.08
    assert metrics.calibration_error(cooled, test_y) < 0.03
    assert metrics.log_loss(cooled, test_y) < metrics.log_loss(truth, test_y) + 0.03
    assert (np.argmax(cooled, 1) == np.argmax(test, 1)).all()


def test_rows_that_fix_no_temperature_warn():
    _, y, log_p = draw(SOURCE)
    for labels, expected in (log_p.argmax(1), 1), (log_p.argmin(1), 1e9):
        with pytest.warns(CalibrationWarning, match="No temperature"):
            temperature, info = calibration.fit_temperature(log_p, labels, weights=ONES)
        assert not info.converged
        close(temperature, expected, 0, rtol=1e-4)


def test_rows_of_an_impossible_class_are_left_out():
    _, y, log_p = draw(SOURCE)
    log_p = special.log_softmax(log_p + [0, 0, -np.inf], -1)
    found, _ = calibration.fit_temperature(log_p, y, weights=ONES)
    log_p[y == 2] = np.nan
    close(found, calibration.fit_temperature(log_p, y, weights=1.0 * (y != 2))[0], 1e-5)
    with pytest.raises(ValueError, match=f"Row {np.argmax(y == 2)} of log_p"):
        calibration.fit_temperature(log_p, y, weights=ONES)


def test_label_shift_recovers_a_known_prior_from_a_fitted_model():
    (x, y, _), (target, target_y, _) = draw(SOURCE), draw(TARGET, 1)
    params = gda.fit(x, y, shared=True)
    log_p = gda.log_posterior(params, target)
    prior, info = calibration.estimate_class_prior(log_p, params.class_prior, weights=ONES)
    assert info.converged
    close(prior, TARGET, 0.02)
    assert np.abs(np.exp(log_p).mean(0) - TARGET).max() > 0.1
    shifted = calibration.shift_class_prior(log_p, params.class_prior, prior)
    close(shifted, gda.log_posterior(params, target, class_prior=prior), 1e-4)
    assert metrics.log_loss(shifted, target_y) < metrics.log_loss(log_p, target_y) - 0.1


@pytest.mark.parametrize("target", [TARGET, [0, 0.4, 0.6]], ids=["inside", "edge"])
def test_label_shift_is_the_maximum_that_scipy_finds(dtype, target):
    log_p, w = draw(target, 2)[2], np.arange(N) % 3.0
    ratios = np.exp(log_p) / SOURCE
    best = optimize.minimize(
        lambda prior: -np.average(np.log(ratios @ prior), weights=w),
        SOURCE,
        bounds=[(0, 1)] * 3,
        constraints=optimize.LinearConstraint(np.ones(3), 1, 1),
        tol=1e-14,
    )
    prior, _ = calibration.estimate_class_prior(log_p.astype(dtype), SOURCE, weights=w)
    close(prior, best.x, 1e-6 if dtype == np.float64 else 1e-4)


def test_label_shift_keeps_an_impossible_class_out_and_reports_trouble():
    log_p = special.log_softmax(draw([0.8, 0.2, 0])[2] + [0, 0, -np.inf], -1)
    estimate = calibration.estimate_class_prior
    prior, _ = estimate(log_p, np.array([0.5, 0.3, 0]), weights=ONES)
    close(prior, [0.8, 0.2, 0], 0.02)
    assert prior[2] == 0
    with pytest.warns(CalibrationWarning, match="after 2 steps"):
        assert not estimate(log_p, SOURCE, weights=ONES, max_steps=2)[1].converged
    with pytest.raises(ValueError, match="source_prior 0"):
        estimate(log_p, np.array([0.0, 0, 1]), weights=ONES)
    with pytest.raises(ValueError, match="shape"):
        estimate(log_p, [0.5, 0.5])
    with pytest.raises(ValueError, match="positive"):
        calibration.apply_temperature(log_p, 0.0)


def test_both_searches_map_and_differentiate(x64):
    _, y, log_p = (a[:100] for a in draw(TARGET))
    direction = np.random.default_rng(0).normal(size=log_p.shape)

    def found(step):
        moved = jax.nn.log_softmax(log_p + step * direction)
        prior = calibration.estimate_class_prior(moved, SOURCE, tolerance=1e-13)[0]
        return calibration.fit_temperature(moved, y)[0] + prior[0]

    steps = np.array([-1e-5, 0, 1e-5, np.nan])
    values, slopes = jax.device_get(jax.jit(jax.vmap(jax.value_and_grad(found)))(steps))
    close(slopes[1], (values[2] - values[0]) / 2e-5, 1e-6)
    assert abs(slopes[1]) > 1e-3 and np.isnan(values[3])
