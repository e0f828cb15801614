"""What a row is charged for leaving the subspace of the training rows."""

import jax.numpy as jnp
import numpy as np
import pytest

import gdajax as gda
from experiments.data import base_data
from tests.support import close, textbook

B, Y = base_data()
X = np.c_[B, np.zeros((len(B), 2))]
STEPS = np.array([[0, 0], [1e-3, 0], [0, -1], [3, 4], [1e4, 0]])
QUERIES = np.c_[np.ones((len(STEPS), 3)), STEPS]
DIAGONAL = {"covariance": "diagonal", "shared": True}
VARIANCES = textbook(B, Y, **DIAGONAL)[2][0].diagonal()


def charged(model, rows=QUERIES):
    densities = np.asarray(gda.log_likelihood(model, rows))
    return 2 * (densities[:1] - densities)


def expected(count, variances=VARIANCES):
    squares = (STEPS**2).sum(1, keepdims=True) / np.prod(variances) ** (1 / 3)
    return np.tile(2 * np.log(count + 1) * (1 + squares) * (squares > 0), 3)


def test_the_charge_grows_with_the_departure_and_with_the_training_rows():
    params = gda.fit(X, Y, **DIAGONAL)
    posterior = gda.bayes.fit(X, Y, prior=gda.bayes.Jeffreys(), **DIAGONAL)
    known = gda.bayes.mean(posterior)
    for model, wanted in (
        (params, expected(120)),
        (gda.Student(params, jnp.full(3, 4.0)), expected(120)),
        (gda.Mixture.of(params, [[1], [1], [1]]), expected(120)),
        (posterior, expected(120, np.asarray(posterior.params.variances)[0, :3])),
        (known, expected(1e6, np.asarray(known.variances)[0, :3])),
    ):
        close(charged(model), wanted, 1e-4, rtol=1e-4)
    distances = np.asarray(gda.mahalanobis_sq(params, QUERIES))
    close(distances - distances[:1], expected(120), 1e-4, rtol=1e-4)


def test_the_charge_is_free_of_a_common_unit_and_of_tiny_weights():
    for unit in 1e-6, 1e6:
        params = gda.fit(unit * X, Y, weights=np.full(len(Y), 1e-10), **DIAGONAL)
        close(charged(params, unit * QUERIES), expected(120), 1e-3, rtol=1e-4)


@pytest.mark.parametrize("rows", [3, 40])
def test_p_values_fall_as_the_departure_grows(rows):
    some = np.arange(len(Y)) % 40 < rows
    p = np.asarray(gda.outliers.p_values(gda.fit(X[some], Y[some], **DIAGONAL), QUERIES)).max(1)
    assert (np.diff(p) < 0).all() and p[1] > 1e-4 and p[-1] < 1e-12
