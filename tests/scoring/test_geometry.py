"""Boundaries, whitening, ellipsoids, affine maps and Fisher's coordinates."""

import jax
import numpy as np
import pytest
from scipy import linalg, stats

import gdajax as gda
from tests.support import (
    CENTROIDS,
    DIAGONAL_LDA,
    LDA,
    close,
    gaussian_log_joint,
    gaussian_posterior,
    in_subspace,
    over_kinds,
    random_data,
    textbook,
)

X, Y = random_data()
X = X + 5

pytestmark = pytest.mark.usefixtures("x64")


@pytest.mark.slow
@over_kinds()
def test_boundary_is_the_log_odds(kind):
    quadratic, linear, constant = gda.boundary(gda.fit(X, Y, **kind), 2, 0)
    joint = gaussian_log_joint(*textbook(X, Y, **kind), X)
    close(
        np.einsum("ni,ij,nj->n", X, quadratic, X) + X @ linear + constant,
        joint[:, 2] - joint[:, 0],
        1e-9,
    )
    assert bool(quadratic.any()) != kind["shared"]


@over_kinds()
def test_whitening_solves_with_the_cholesky_factor(kind):
    params, (prior, means, covariances) = gda.fit(X, Y, **kind), textbook(X, Y, **kind)
    lower = np.linalg.cholesky(covariances[1])
    close(gda.whiten(params, X, 1), np.linalg.solve(lower, (X - means[1]).T).T, 1e-10)
    if kind["shared"]:
        close(gda.whiten(params, X), np.linalg.solve(lower, (X - prior @ means).T).T, 1e-10)


@pytest.mark.slow
@over_kinds()
def test_ellipsoids_rebuild_the_covariances(kind):
    params, (_, means, covariances) = gda.fit(X, Y, **kind), textbook(X, Y, **kind)
    for mass in 1e-6, 0.5, 0.95, 1 - 1e-9:
        centres, axes, radii = map(np.asarray, gda.ellipsoids(params, mass))
        close(centres, means, 1e-12)
        close(axes @ axes.mT, [np.eye(4)] * 3, 1e-12)
        close((axes.mT * radii[:, None] ** 2) @ axes / stats.chi2.ppf(mass, 4), covariances, 1e-9)
        assert (np.diff(radii) <= 1e-12).all()


def test_ellipsoids_of_ill_scaled_and_dropped_columns():
    x = np.c_[X[:, :3] * [1e-4, 1e4, 1], np.ones(90)].astype(np.float32)
    radii = np.asarray(gda.ellipsoids(gda.fit(x, Y), 0.9).radii, float)
    volumes = np.sqrt(np.linalg.det(textbook(X[:, :3], Y)[2]) * stats.chi2.ppf(0.9, 3) ** 3)
    close(radii[:, :3].prod(1), volumes, 0, rtol=1e-4)
    assert not radii[:, 3].any()


def test_ellipsoids_export_for_several_platforms_at_once():
    params = gda.fit(X.astype(np.float32), Y)
    with jax.enable_x64(False):
        radii = jax.jit(lambda mass: gda.ellipsoids(params, mass).radii)
        program = jax.export.export(radii, platforms=["cpu", "tpu", "cuda"])(np.float32(0.9))
        found = program.call(np.float32(0.9))
    variances = np.linalg.eigvalsh(textbook(X, Y)[2])[:, ::-1]
    close(found, np.sqrt(variances * stats.chi2.ppf(0.9, 4)), 1e-4)


@pytest.mark.slow
def test_ellipsoids_of_many_ill_scaled_columns():
    (x, y), scales = random_data(n=400, d=40), 10 ** np.random.default_rng(0).uniform(-4, 4, 40)
    radii = np.asarray(gda.ellipsoids(gda.fit(x * scales, y), 0.9).radii, float)
    log_dets = np.linalg.slogdet(textbook(x, y)[2])[1] + 2 * np.log(scales).sum()
    close(2 * np.log(radii).sum(1), log_dets + 40 * np.log(stats.chi2.ppf(0.9, 40)), 1e-3)


@pytest.mark.slow
@over_kinds()
def test_transform_maps_the_moments(kind):
    params, (_, means, covariances) = gda.fit(X, Y, **kind), textbook(X, Y, **kind)
    rng = np.random.default_rng(0)
    for matrix in rng.normal(size=(2, 4)), rng.normal(size=4), np.float64(-3):
        dense = matrix if matrix.ndim == 2 else matrix * np.eye(4)
        shift = rng.normal(size=len(dense))
        moved = gda.transform(params, matrix, shift)
        close(moved.means, means @ dense.T + shift, 1e-10)
        close(moved.covariances, dense @ covariances @ dense.T, 1e-10)
    assert moved.kind == kind["covariance"]


def test_an_embedding_in_more_dimensions_keeps_the_posterior():
    matrix = np.r_[np.random.default_rng(0).normal(size=(6, 4)), np.zeros((1, 4))]
    moved = gda.transform(gda.fit(X, Y), matrix, 2.0)
    close(gda.predict_proba(moved, X @ matrix.T + 2), gaussian_posterior(*textbook(X, Y), X), 1e-8)
    assert gda.mahalanobis_sq(moved, X @ matrix.T + 2).max() < 1e3
    assert in_subspace(moved, X @ matrix.T + 2)


@pytest.mark.slow
@over_kinds([LDA, DIAGONAL_LDA, CENTROIDS])
@pytest.mark.parametrize("k", [3, 6])
def test_fisher_basis_solves_the_generalised_eigenproblem(kind, k):
    x, y = random_data(k=k)
    params, (prior, means, covariances) = gda.fit(x, y, **kind), textbook(x, y, **kind)
    values, vectors = linalg.eigh(np.cov(means.T, aweights=prior, bias=True), covariances[0])
    rank = min(k - 1, 4)
    values, vectors = values[::-1][:rank], vectors[:, ::-1][:, :rank]
    basis = gda.fisher_basis(params)
    close(basis.eigenvalues, values, 1e-10)
    close(basis.explained_ratio, values / values.sum(), 1e-10)
    close(np.abs(basis.scaling), np.abs(vectors), 1e-9)
    close(gda.project(params, x), (x - basis.centre) @ basis.scaling, 1e-10)
    close(gda.log_posterior(gda.reduce_rank(params, rank), x), gda.log_posterior(params, x), 1e-9)


def test_fisher_coordinates_keep_their_signs_under_an_affine_map():
    moved = X @ np.random.default_rng(0).normal(size=(4, 4)) - 7
    before, after = (gda.project(gda.fit(x, Y, shared=True), x) for x in (X, moved))
    close(after, before, 1e-9)


def test_fisher_coordinates_keep_their_shape_when_means_coincide():
    def coordinates(means):
        return gda.project(gda.from_moments(means, np.eye(4), shared=True), X)

    collinear = np.outer([0.0, 1, 2], np.eye(4)[0])
    close(coordinates(collinear), np.c_[X[:, 0] - 1, np.zeros(90)], 1e-12)
    assert not coordinates(0 * collinear).any()
    assert np.isfinite(jax.grad(lambda means: coordinates(means).sum())(collinear)).all()
