"""A `Mixture` under the ordinary scoring, decision and sampling functions."""

import jax
import numpy as np
import pytest
from scipy import special

import gdajax as gda
from tests.em.support import KEY
from tests.support import close, gaussian_log_joint

pytestmark = pytest.mark.usefixtures("x64")

RNG = np.random.default_rng(0)
MEANS, ROOTS, X = RNG.normal(size=(4, 3)) * 2, RNG.normal(size=(4, 3, 3)), RNG.normal(size=(7, 3))
COVARIANCES = ROOTS @ ROOTS.transpose(0, 2, 1) + np.eye(3)
MIXING, PRIOR = np.array([[0.3, 0.7], [0.9, 0.1]]), np.array([0.25, 0.75])


def known(mixing=MIXING):
    return gda.Mixture.of(gda.from_moments(MEANS, COVARIANCES), 5 * mixing, class_prior=PRIOR)


def component_scores(columns=(0, 1, 2)):
    at = np.array(columns)
    joint = (PRIOR[:, None] * MIXING).ravel()
    scores = gaussian_log_joint(joint, MEANS[:, at], COVARIANCES[:, at][:, :, at], X[:, at])
    return scores.reshape(-1, 2, 2)


def test_scores_match_scipy():
    joint = special.logsumexp(component_scores(), -1)
    close(gda.log_joint(known(), X), joint, 1e-12)
    close(gda.predict_proba(known(), X), special.softmax(joint, -1), 1e-12)
    close(gda.responsibilities(known(), X), special.softmax(component_scores(), -1), 1e-12)


def test_unobserved_columns_are_marginalised():
    joint = gda.log_joint(known(), X, observed=np.array([True, False, True]))
    close(joint, special.logsumexp(component_scores((0, 2)), -1), 1e-12)


def test_read_outs_take_batch_axes():
    models = jax.tree.map(lambda leaf: np.stack([leaf] * 5), known())
    close(models.means[4], MEANS.reshape(2, 2, 3), 1e-12)
    close(models.covariances[4], COVARIANCES.reshape(2, 2, 3, 3), 1e-12)
    assert "2 classes, 3 features, 2 components" in repr(models) and "batch=(5,)" in repr(models)
    assert gda.select.num_parameters(models).tolist() == [1 + 2 + 4 * (3 + 6)] * 5


def test_draws_have_the_moments_of_the_mixture():
    x, y = map(np.asarray, gda.sample(KEY, known(), 20_000))
    means, weights = MEANS[:2], MIXING[0]
    second = np.einsum("m,mij->ij", weights, COVARIANCES[:2] + means[:, :, None] * means[:, None])
    close(y.mean(), 0.75, 0.015)
    close(x[y == 0].mean(0), weights @ means, 0.15)
    close(x[y == 0].T @ x[y == 0] / (y == 0).sum(), second, 0.6)


def test_a_class_without_components_has_probability_zero_and_finite_gradients():
    model = known(np.array([[1.0, 0.0], [0.0, 0.0]]))
    close(gda.predict_proba(model, X), [[1, 0]] * 7, 0)
    slopes = jax.grad(lambda model: gda.log_density(model, X).sum())(model)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(slopes))


@pytest.mark.parametrize("mixing", [np.ones((2, 3)), -MIXING, 0 * MIXING])
def test_bad_mixing_weights_are_refused(mixing):
    with pytest.raises(ValueError, match="mixing must"):
        known(mixing)
