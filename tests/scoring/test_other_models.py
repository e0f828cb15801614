"""Distances, p-values and Fisher's coordinates of Student and mixture models."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import linalg, stats

import gdajax as gda
from tests.support import close, random_data

X, Y = random_data(n=90, d=4)


@pytest.mark.slow
def test_known_t_classes_have_f_distances(x64):
    fitted, df = gda.fit(X, Y), np.array([1.0, 4.0, np.inf])
    model = gda.Student(gda.from_moments(fitted.means, fitted.covariances), jnp.asarray(df))
    gaps = X[:, None] - np.asarray(model.means)[None]
    squares = np.einsum("nki,kij,nkj->nk", gaps, np.linalg.inv(model.scales), gaps)
    close(gda.mahalanobis_sq(model, X), squares, 1e-9)
    expected = np.c_[stats.f.sf(squares[:, :2] / 4, 4, df[:2]), stats.chi2.sf(squares[:, 2], 4)]
    close(gda.outliers.p_values(model, X), expected, 1e-9)
    observed = np.array([True, False, True, False])
    squares = np.asarray(gda.mahalanobis_sq(model, X, observed=observed))[:, 1]
    close(
        gda.outliers.p_values(model, X, observed=observed)[:, 1],
        stats.f.sf(squares / 2, 2, 4),
        1e-9,
    )


@pytest.mark.slow
def test_p_values_of_fitted_t_classes_are_near_uniform():
    y = np.arange(80) % 2
    truth = gda.Student(gda.fit(*random_data(d=8, k=2)), jnp.full(2, 5.0))

    def rates(key):
        x, fresh = (gda.sample_features(part, truth, y) for part in jax.random.split(key))
        model, _ = gda.fit_student(x, y, df=5, num_classes=2)
        p = gda.outliers.p_values(model, fresh)[np.arange(80), y]
        return jnp.stack([(p < 0.05).mean(), (p < 0.5).mean()])

    found = jax.jit(jax.vmap(rates))(jax.random.split(jax.random.key(1), 200)).mean(0)
    close(found, [0.05, 0.5], 0, 0.2)


def test_a_student_is_projected_and_reduced_by_its_scale(x64):
    params = gda.fit(X, Y, shared=True)
    model = gda.Student(params, jnp.full(3, 4.0))
    close(gda.project(model, X), gda.project(params, X), 1e-12)
    reduced = gda.reduce_rank(model, 1)
    assert isinstance(reduced, gda.Student) and np.array_equal(reduced.df, model.df)
    centres = np.asarray(gda.project(model, model.means, rank=1))
    nearest = np.abs(np.asarray(gda.project(model, X, rank=1)) - centres.T).argmin(1)
    assert np.array_equal(gda.predict(reduced, X, class_prior=[1, 1, 1]), nearest)


def test_a_mixture_has_the_coordinates_of_its_weighted_components(x64):
    parts = gda.fit(
        X + (np.arange(90) % 6)[:, None] ** [1, 2, 0, 0.5], np.arange(90) % 6, shared=True
    )
    model = gda.Mixture.of(parts, [[1, 2, 1], [3, 1, 0]], class_prior=[1, 3])
    shares = np.asarray(model.class_prior[:, None] * model.mixing).ravel()
    between = np.cov(np.asarray(parts.means).T, aweights=shares, ddof=0)
    values, vectors = linalg.eigh(between, parts.covariances[0])
    basis = gda.fisher_basis(model)
    close(basis.eigenvalues, values[::-1], 1e-9)
    close(
        np.abs(gda.project(model, X)), np.abs((X - shares @ parts.means) @ vectors[:, ::-1]), 1e-7
    )

    reduced, rows = gda.reduce_rank(model, 2), np.asarray(gda.project(model, X, rank=2))
    centres = np.asarray(gda.project(model, parts.means, rank=2))
    joint = (
        (shares * np.exp(-((rows[:, None] - centres) ** 2).sum(-1) / 2)).reshape(90, 2, 3).sum(-1)
    )
    close(gda.predict_proba(reduced, X), joint / joint.sum(1, keepdims=True), 1e-9)


def test_separate_covariances_are_refused():
    with pytest.raises(ValueError, match="shared=True"):
        gda.project(gda.Mixture.of(gda.fit(X, Y), [[1, 1, 1]]), X)
