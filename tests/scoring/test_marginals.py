"""`observed=` against the Gaussian of the observed columns."""

import jax
import numpy as np
import pandas as pd
import pytest

import gdajax as gda
from tests.support import LDA, QDA, close, gaussian_log_joint, over_kinds, random_data, textbook

X, Y = random_data()


def marginal_log_joint(moments, row, seen):
    prior, means, covariances = moments
    if not seen.any():
        return np.log(prior)
    return gaussian_log_joint(
        prior, means[:, seen], covariances[:, seen][:, :, seen], row[None, seen]
    )[0]


@pytest.mark.slow
@over_kinds()
def test_marginals_are_exact(kind, dtype):
    params, moments = gda.fit(X, Y, **kind), textbook(X, Y, **kind)
    every_pattern = (np.arange(16)[:, None] >> np.arange(4)) % 2 == 1
    for observed in every_pattern, every_pattern[5], every_pattern[0]:
        masks = np.broadcast_to(observed, (16, 4))
        expected = [marginal_log_joint(moments, *pair) for pair in zip(X[:16], masks, strict=True)]
        found = gda.log_joint(params, np.where(masks, X[:16], np.nan), observed=observed)
        close(found, expected, 1e-10 if dtype == np.float64 else 1e-4)


@over_kinds([QDA, LDA])
def test_a_dropped_copy_stands_in_for_a_missing_column(kind, x64):
    x = np.c_[X[:, :3], 2 * X[:, 0] + 1]
    params, observed = gda.fit(x, Y, **kind), np.array([False, True, True, True])
    expected = gaussian_log_joint(*textbook(x[:, 1:], Y, **kind), x[:, 1:])
    close(gda.log_joint(params, np.where(observed, x, np.nan), observed=observed), expected, 1e-9)


def test_a_common_mask_costs_one_factorisation():
    params = gda.fit(X, Y)
    program = jax.make_jaxpr(lambda x, seen: gda.predict(params, x, observed=seen))(
        X, np.ones(4, bool)
    )
    assert "[3,4,4]" in str(program) and "[90,3,4,4]" not in str(program)


def test_masked_cells_leave_gradients_finite():
    observed = np.random.default_rng(0).random(X.shape) < 0.7
    total = jax.jit(jax.grad(lambda p, x: gda.log_density(p, x, observed=observed).sum(), (0, 1)))
    gradients = total(gda.fit(X, Y), np.where(observed, X, np.nan))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradients))
    assert not gradients[1][~observed].any() and gradients[1][observed].all()


def test_a_mask_follows_the_columns_of_a_dataframe():
    frame, observed = pd.DataFrame(X, columns=list("abcd")), np.array([True, False, True, True])
    params = gda.fit(frame, Y)
    expected = gda.predict_proba(params, X, observed=observed)
    close(gda.predict_proba(params, frame[list("dcba")], observed=observed[::-1]), expected, 1e-6)
    holes = frame.assign(b=np.nan)[list("dcba")]
    close(gda.predict_proba(params, holes, observed=holes.notna()), expected, 1e-6)
