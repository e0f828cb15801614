"""A model that is written from public names alone."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import gdajax as gda
from tests.own_model import Laplace
from tests.support import close, random_data

X, Y = random_data()


def expected_joint(x, columns=slice(None)):
    classes = [X[k == Y][:, columns] for k in range(3)]
    medians = [np.median(rows, 0) for rows in classes]
    laws = [stats.laplace(m, np.abs(c - m).mean(0)) for c, m in zip(classes, medians, strict=True)]
    densities = np.stack([law.logpdf(x[:, columns]).sum(1) for law in laws], 1)
    return densities + np.log(np.bincount(Y) / len(Y))


@pytest.mark.parametrize("offset", [0, 1e9])
def test_it_scores_and_decides_as_scipy_says_at_any_offset(offset):
    model, joint = Laplace.fit(X + offset, Y), expected_joint(X)
    close(gda.log_joint(model, X + offset), joint, 1e-4)
    close(gda.predict_proba(model, X + offset), special.softmax(joint, 1), 1e-5)
    assert (gda.decide(model, X + offset, 1 - np.eye(3)) == joint.argmax(1)).all()
    observed = np.array([True, False, True, True])
    close(gda.log_joint(model, X + offset, observed=observed), expected_joint(X, observed), 1e-4)


def test_it_is_sampled_and_cross_validated():
    model = Laplace.fit(X, Y)
    rows = gda.sample_features(jax.random.key(0), model, np.zeros(20_000, int))
    close(np.abs(rows - np.median(X[Y == 0], 0)).mean(0), model.scales[0], 0, rtol=0.03)
    key = jax.random.key(1)
    fold = np.asarray(gda.select.stratified_folds(key, Y, num_folds=2)) == 0
    found = gda.select.kfold_log_posterior(key, Laplace.fit, X, Y, num_folds=2)
    close(found[fold], gda.log_posterior(Laplace.fit(X[~fold], Y[~fold]), X[fold]), 1e-5)


def test_what_it_lacks_is_refused_by_name():
    @gda.pytree
    class Flat(gda.Model):
        origin: gda.Origin
        class_prior: jax.Array

        def scorer(self, *, relative):
            return lambda x: jnp.zeros((len(x), 2))

    model = Flat(gda.Origin.near(X), jnp.array([0.25, 0.75]))
    close(gda.predict_proba(model, X[0]), [0.25, 0.75], 1e-6)
    with pytest.raises(TypeError, match="Flat has no method marginal"):
        gda.predict(model, X, observed=np.arange(4) > 0)
    with pytest.raises(TypeError, match="Flat has no method draw"):
        gda.sample(jax.random.key(0), model, 3)
    with pytest.raises(TypeError, match="Flat"):
        gda.impute(model, X)
