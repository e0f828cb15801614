"""Outlier p-values and thresholds against a direct count, and their rates by simulation."""

import functools

import jax
import numpy as np
import pytest

from gdajax.conformal import outlier_p_values, outlier_threshold
from tests.support import close, compilations

HIGH = {"outliers_are": "high"}


@pytest.mark.parametrize(("direction", "sign"), [("high", 1), ("low", -1)])
def test_p_values_and_thresholds_are_those_of_a_direct_count(direction, sign, dtype):
    rng = np.random.default_rng(0)
    held_out = np.r_[rng.normal(size=76).round(1), np.inf, -np.inf, np.nan].astype(dtype)
    weights = np.r_[rng.integers(0, 3, 76), 1, 1, 0]
    weights[0] += 99 - weights.sum()
    scores = np.r_[held_out[:-1], rng.normal(size=22) * 2].astype(dtype).reshape(4, 25)
    counts = 1 + (sign * np.repeat(held_out, weights) >= sign * scores[..., None]).sum(-1)
    options = {"outliers_are": direction, "weights": weights}
    found = outlier_p_values(scores, held_out=held_out, **options)
    close(found, counts / 100, 1e-7)
    for percent in range(1, 100):
        threshold = outlier_threshold(held_out, false_alarm_rate=percent / 100, **options)
        np.testing.assert_array_equal(sign * scores > sign * float(threshold), counts <= percent)
        np.testing.assert_array_equal(np.asarray(found) <= percent / 100, counts <= percent)
    assert found.dtype == threshold.dtype == dtype


def test_false_alarms_are_within_monte_carlo_error_of_the_rate():
    scores = np.random.default_rng(1).standard_cauchy((20_000, 40))
    rates = np.array([0.025, 0.05, 0.2])

    def alarms(scores, rate):
        limit = outlier_threshold(scores[1:], false_alarm_rate=rate, **HIGH)
        return scores[0] > limit, outlier_p_values(scores[0], held_out=scores[1:], **HIGH) <= rate

    each = jax.jit(jax.vmap(jax.vmap(alarms, (0, None)), (None, 0)))
    flagged, by_p_value = np.asarray(each(scores, rates))
    close((flagged.mean(1) - rates) / np.sqrt(rates * (1 - rates) / len(scores)), 0, 3.5)
    np.testing.assert_array_equal(flagged, by_p_value)
    assert (np.asarray(each(scores.round(-1), rates)).mean(-1) < rates).all()


def test_too_few_rows_flag_nothing():
    assert outlier_threshold(np.arange(18), **HIGH) == np.inf
    assert outlier_threshold(np.arange(18), outliers_are="low") == -np.inf
    assert outlier_threshold(np.arange(19), **HIGH) == 18


def test_a_float64_tie_does_not_pass_a_float32_threshold():
    for value in 0.1, 0.7, 1e-60, 2.0**40 + 1:
        high, low = (outlier_threshold([value] * 30, outliers_are=end) for end in ("high", "low"))
        assert float(low) <= value <= float(high)
        close([low, high], value, 1e-30, rtol=2e-7)


def test_bad_input_raises_or_gives_nan_under_a_trace():
    good = np.arange(30.0)
    holed, threshold = (
        np.where(good == 7, np.nan, good),
        functools.partial(outlier_threshold, **HIGH),
    )
    for call, message in (
        (lambda: threshold(holed), "Row 7 of held_out is NaN"),
        (lambda: threshold(good.reshape(10, 3)), "one score for each row"),
        (lambda: threshold([]), "one score for each row"),
        (lambda: threshold(good, false_alarm_rate=5), "false_alarm_rate"),
        (lambda: threshold(good, weights=3 - good), "that of row 4"),
        (lambda: threshold(good, weights=0 * good), "every weight is 0"),
        (lambda: threshold(good, weights=[1, 2]), "weights must have shape"),
        (lambda: threshold(good, outliers_are="large"), "outliers_are"),
    ):
        with pytest.raises(ValueError, match=message):
            call()
    assert np.isnan(outlier_p_values(holed, held_out=good, **HIGH)).tolist() == list(good == 7)

    def both(held_out, rate):
        p = outlier_p_values(28.5, held_out=held_out, **HIGH)
        return threshold(held_out, false_alarm_rate=rate), p

    found = jax.jit(jax.vmap(both))(np.stack([good, holed, good]), np.array([0.1, 0.1, 2]))
    np.testing.assert_allclose(found, [[27, np.nan, np.nan], [2 / 31, np.nan, 2 / 31]], rtol=1e-6)


def test_a_new_row_count_compiles_nothing():
    def run(n):
        scores = jax.device_put(np.arange(n, dtype=np.float32))
        outlier_threshold(scores, false_alarm_rate=1 / n, **HIGH)
        return outlier_p_values(scores, held_out=scores, **HIGH)

    run(70)
    with compilations() as names:
        assert run(83).shape == (83,)
    assert names == []
