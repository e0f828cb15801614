"""Prediction sets against a direct count, and their coverage by simulation."""

import math
from fractions import Fraction

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import special

from gdajax.conformal import prediction_sets, set_thresholds
from tests.support import close, compilations


def draw(rng, shape, prior=(0.6, 0.3, 0.1), sharpness=1.0):
    """Miscalibrated log-posteriors, and labels."""
    y = rng.choice(len(prior), shape, p=prior)
    logits = rng.normal(size=(*shape, len(prior))) + 2 * np.eye(len(prior))[y] + np.log(prior)
    return special.log_softmax(sharpness * logits, -1), y


def log_odds(log_p):
    others = [special.logsumexp(np.delete(log_p, k, 1), 1) for k in range(log_p.shape[1])]
    return log_p - np.stack(others, 1)


def by_counting(held_out, y, log_p, level, by_class):
    """A class is in the set if the p-value of the row, given that label, is over 1 − level."""
    own, sets = log_odds(held_out)[np.arange(len(y)), y], []
    for k, new in enumerate(log_odds(log_p).T):
        peers = own[y == k] if by_class else own
        counts = [1 + int((peers <= value).sum()) for value in new]
        sets.append([Fraction(c, len(peers) + 1) > 1 - Fraction(str(level)) for c in counts])
    return np.transpose(sets)


@pytest.mark.parametrize("by_class", [False, True])
def test_sets_are_those_of_a_direct_count(by_class, dtype):
    rng = np.random.default_rng(0)
    # At a sharpness of 100, most best classes have a log-posterior of exactly 0.
    for sharpness in 1, 100:
        (held_out, y), (log_p, _) = (draw(rng, (n,), sharpness=sharpness) for n in (99, 200))
        held_out, log_p = held_out.astype(dtype), log_p.astype(dtype)
        for level in 0.3, 0.5, 0.9, 0.99, 0.995:
            thresholds = set_thresholds(held_out, y, level=level, by_class=by_class)
            expected = by_counting(np.float64(held_out), y, np.float64(log_p), level, by_class)
            np.testing.assert_array_equal(prediction_sets(log_p, thresholds), expected)
    assert thresholds.dtype == dtype and (log_p.max(1) == 0).mean() > 0.7


@pytest.mark.parametrize("by_class", [False, True])
def test_coverage_is_within_monte_carlo_error_of_the_level(by_class):
    replications, levels = 4000, np.array([0.5, 0.8, 0.9], np.float32)
    rng = np.random.default_rng(1)
    # 39 rows in all, or 9, 19 and 29 of the classes: whole ranks, for which coverage is exact.
    counts = (9, 19, 29) if by_class else (39,)
    log_p, y = draw(rng, (replications, 600 if by_class else 42), sharpness=30)
    if by_class:
        rows = [np.argsort(y != k, 1, kind="stable")[:, : n + 1] for k, n in enumerate(counts)]
        rows = np.concatenate([r[:, 1:] for r in rows] + [r[:, :1] for r in rows], 1)
        log_p, y = np.take_along_axis(log_p, rows[..., None], 1), np.take_along_axis(y, rows, 1)

    def covered(log_p, y, level):
        thresholds = set_thresholds(log_p[:-3], y[:-3], level=level, by_class=by_class)
        return prediction_sets(log_p[-3:], thresholds)[np.arange(3), y[-3:]]

    each = jax.vmap(jax.vmap(covered, (0, 0, None)), (None, None, 0))
    coverage = np.asarray(jax.jit(each)(log_p, y, levels)).mean(1)
    errors = np.sqrt(levels * (1 - levels) / replications)
    close((coverage - levels[:, None]) / errors[:, None], 0, 3.5)


def test_the_rank_is_exact_in_float32():
    # Row i has the log-odds −i, so a threshold shows its rank. The last row stands for many.
    size = 256
    log_p = special.log_softmax(np.c_[-np.arange(1.0, size + 1), np.zeros(size)], 1)
    y = np.zeros(size, int)
    traced = jax.jit(lambda w, level: set_thresholds(log_p, y, weights=w, level=level))
    for level in "0.5", "0.7", "0.8", "0.9", "0.95", "0.99", "0.999", "2/3":
        for n in 1, 2, 8, 9, 18, 19, 98, 99, 100, 999, 49_998, 49_999, 50_000, 999_998, 999_999:
            rank = math.ceil((n + 1) * Fraction(level))
            first = max(min(rank, n) - 10, 1)
            weights = np.r_[first, np.ones(size - 1)] * (np.arange(size) <= n - first)
            weights[-1] += n - weights.sum()
            expected = -np.inf if rank > n else first - rank - 1
            found = set_thresholds(log_p, y, weights=weights, level=float(Fraction(level)))
            close(found, expected, 1e-3)
            if n <= 50_000:
                close(traced(weights, np.float32(Fraction(level))), expected, 1e-3)


def test_tied_rows_are_covered():
    kinds, _ = draw(np.random.default_rng(2), (8,), prior=np.full(20, 0.05))
    for row in kinds.astype(np.float32):
        for label in row.argmax(), row.argmin():
            thresholds = set_thresholds(np.tile(row, (30, 1)), np.full(30, label))
            assert prediction_sets(row, thresholds)[label]


def test_weights_repeat_and_delete_rows():
    rng = np.random.default_rng(3)
    (log_p, y), weights = draw(rng, (60,)), rng.integers(0, 4, 60)
    repeated = np.repeat(log_p, weights, 0), np.repeat(y, weights)
    log_p[weights == 0], y[weights == 0] = np.nan, -5
    for by_class in False, True:
        found = set_thresholds(log_p, y, weights=weights, by_class=by_class, level=0.8)
        close(found, set_thresholds(*repeated, by_class=by_class, level=0.8), 1e-6)


def test_absent_and_impossible_classes_and_unscored_rows():
    log_p, y = draw(np.random.default_rng(4), (60,), prior=(0.5, 0.5))
    log_p = np.c_[log_p, np.full(60, -np.inf)]
    queries = [[0, -np.inf, -np.inf], [np.nan, 0, -50], [-np.inf] * 3, [-50, 0, -np.inf]]
    marginal, separate = (set_thresholds(log_p, y, by_class=flag) for flag in (False, True))
    expected = np.array([[1, 0, 0], [1, 1, 1], [1, 1, 1], [0, 1, 0]], bool)
    np.testing.assert_array_equal(prediction_sets(queries, marginal), expected)
    np.testing.assert_array_equal(prediction_sets(queries, separate), expected | [0, 0, 1])
    # If the model rules out the true class too often, only the full set covers it.
    assert prediction_sets(queries, set_thresholds(log_p, np.r_[y[:50], [2] * 10])).all()
    certain = set_thresholds(np.tile(queries[0], (20, 1)), np.zeros(20, int))
    assert np.asarray(prediction_sets(queries, certain)).sum(1).tolist() == [1, 3, 3, 0]
    slopes = jax.grad(lambda log_p: set_thresholds(log_p, y)[0])(np.r_[[queries[0]], log_p[1:]])
    assert np.isfinite(slopes).all() and np.any(slopes)


def test_bad_input_raises_or_gives_full_sets_under_a_trace():
    log_p, y = draw(np.random.default_rng(5), (60,))
    thresholds, holed = set_thresholds(log_p, y), np.where(y[:, None] == 2, np.nan, log_p)
    for call, message in (
        (lambda: set_thresholds(log_p, y, level=90), "level"),
        (lambda: set_thresholds(np.exp(log_p), y), "log-probabilities"),
        (lambda: set_thresholds(holed, y), "holds no probabilities"),
        (lambda: set_thresholds(log_p, y + 1), "label"),
        (lambda: set_thresholds(log_p, y, weights=-np.ones(60)), "not negative"),
        (lambda: prediction_sets(np.exp(log_p), thresholds), "log-probabilities"),
        (lambda: prediction_sets(log_p, 0.9), "set_thresholds"),
    ):
        with pytest.raises(ValueError, match=message):
            call()
    each = jax.jit(jax.vmap(lambda log_p, level: set_thresholds(log_p, y, level=level)))
    found = np.asarray(each(np.stack([log_p, holed, log_p]), np.array([0.9, 0.9, 1.5])))
    close(found[0], thresholds, 1e-6)
    assert np.isnan(found[1:]).all() and prediction_sets(log_p, found[1]).all()


def test_labelled_classes_are_matched():
    log_p, y = draw(np.random.default_rng(6), (200,))
    thresholds = np.asarray(set_thresholds(log_p, y, by_class=True))
    found = prediction_sets(pd.DataFrame(log_p)[[2, 0, 1]], pd.Series(thresholds)[[1, 2, 0]])
    np.testing.assert_array_equal(found, prediction_sets(log_p, thresholds))


def test_a_new_row_count_or_level_compiles_nothing():
    def run(n):
        log_p, y = jax.device_put(draw(np.random.default_rng(n), (n,)))
        return prediction_sets(log_p, set_thresholds(log_p, y, level=n / 100))

    run(70)
    with compilations() as names:
        assert run(83).shape == (83, 3)
    assert names == []
