"""Exact errors of quadratic rules, against SciPy's distributions, quadrature and Monte Carlo."""

import warnings
from dataclasses import replace

import jax
import numpy as np
import pytest
from scipy import integrate, stats

import gdajax as gda
from gdajax.simulate import bayes_error, exact_error, linear_error, true_error
from gdajax.simulate.errors import has_exact_error
from tests.support import central_difference, close, random_data

KEY = jax.random.key(0)


def accuracy(dtype):
    return 1e-6 if dtype == np.float32 else 1e-10


def widened(model):
    return jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), model)


def chance_positive(a, b, c):
    """P(a·z² + b·z + c > 0) for a standard normal z, from the roots."""
    if a == 0:
        return stats.norm.cdf(c / abs(b)) if b else float(c > 0)
    if b * b <= 4 * a * c:
        return float(a > 0)
    far = -(b + np.copysign(np.sqrt(b * b - 4 * a * c), b)) / 2
    low, high = sorted([far / a, c / far])
    if a > 0:
        return stats.norm.cdf(low) + stats.norm.sf(high)
    return -np.diff(stats.norm.sf([low, high] if low > 0 else [-high, -low]))[0]


def by_roots(model, truth):
    """The error in one dimension, or by quadrature over the first of two."""
    with jax.enable_x64(True):
        model, truth = widened(model), widened(truth)
        quadratic, linear, constant = map(np.asarray, gda.boundary(model, 1, 0))
        classes = zip([1, -1], np.asarray(truth.means), np.asarray(truth.covariances), strict=True)
    errors = []
    for sign, mean, covariance in classes:
        root = np.linalg.cholesky(covariance)
        values, axes = np.linalg.eigh(sign * root.T @ quadratic @ root)
        slopes = sign * axes.T @ root.T @ (linear + 2 * quadratic @ mean)
        level = sign * (constant + mean @ (linear + quadratic @ mean))
        order = np.argsort(np.abs(values) + np.abs(slopes))
        errors.append(of_terms(values[order], slopes[order], level))
    return truth.class_prior @ errors


def of_terms(a, b, c):
    if len(a) == 1:
        return chance_positive(a[0], b[0], c)
    kinks = np.roots(4 * a[1] * np.array([a[0], b[0], c]) - [0, 0, b[1] ** 2])
    kinks = [z.real for z in kinks if abs(z) < 9]

    def given(z):
        return np.exp(-z * z / 2) * chance_positive(a[1], b[1], c + z * (b[0] + z * a[0]))

    area = integrate.quad(given, -9, 9, points=kinks or None, epsabs=1e-12, epsrel=0, limit=200)[0]
    return area / (2 * np.pi) ** 0.5


@pytest.mark.slow
@pytest.mark.parametrize("covariance", ["full", "diagonal"])
def test_one_dimension_in_every_regime(dtype, covariance):
    def pair(gap, ratio, odds):
        variances = np.array([1, ratio], dtype).reshape(2, 1, *[1] * (covariance == "full"))
        means = np.array([[0], [gap]], dtype)
        return gda.from_moments(means, variances, class_prior=[1, odds], covariance=covariance)

    for gap in 0, 1e-3, 1, 5, 20:
        for ratio in 1e-8, 1e-3, 0.5, 1 + 1e-6, 1.01, 30:
            for odds in 1, 0.2, 4:
                model = pair(gap, ratio, odds)
                for truth in model, pair(0.7, 2, 1):
                    expected, actual = by_roots(model, truth), exact_error(model, truth)
                    close(actual, expected, accuracy(dtype))
                    close(actual, expected, 1e-36, 200 * accuracy(dtype))


@pytest.mark.slow
def test_two_dimensions_with_nearly_singular_classes(dtype):
    rng = np.random.default_rng(0)

    def pair(thinness):
        axes = np.linalg.qr(rng.normal(size=(2, 2, 2)))[0]
        matrices = axes * np.c_[rng.uniform(0.5, 2, 2), thinness][:, None] @ axes.mT
        return gda.from_moments(rng.normal(size=(2, 2)).astype(dtype), matrices.astype(dtype))

    for thinness in [[1, 1], [0.3, 3], [1e-2, 1], [1e-4, 1], [1e-4, 1e-4], [1, 1e-3]] * 2:
        model, truth = pair(thinness), pair([0.5, 2])
        close(exact_error(model, truth), by_roots(model, truth), accuracy(dtype))


@pytest.mark.slow
@pytest.mark.parametrize("width", [10, 5000])
def test_spherical_classes_give_noncentral_chi_squared_tails(dtype, width):
    for gap, ratio in (0, 1.0625), (1, 1.125), (3, 0.875), (12, 1.5):
        means, variances = np.zeros((2, width), dtype), np.array([1, ratio], dtype)
        means[1, 0] = gap
        truth = gda.from_moments(means, variances, covariance="spherical")
        # The classes are told apart by the distance from this point on the first axis.
        centre = gap / (1 - ratio)
        radius = (gap**2 / (ratio - 1) + width * np.log(ratio)) * ratio / (ratio - 1)
        first = stats.ncx2(width, centre**2)
        second = stats.ncx2(width, (centre - gap) ** 2 / ratio, scale=ratio)
        inner, outer = (first, second) if ratio > 1 else (second, first)
        expected = (inner.sf(radius) + outer.cdf(radius)) / 2
        close(exact_error(truth, truth), expected, 1e-36, 500 * accuracy(dtype))
        if width == 10:
            full = gda.from_moments(means, np.asarray(truth.covariances))
            close(bayes_error(KEY, full), [expected, 0], accuracy(dtype))


def counted(model, truth, num_draws):
    return true_error(KEY, model, lambda key, n: gda.sample(key, truth, n), num_draws=num_draws)


@pytest.mark.slow
def test_ten_million_rows():
    truth = gda.fit(*random_data(n=400, d=10, k=2))
    for n in 11, 200:
        y = np.repeat([0, 1], n)
        with warnings.catch_warnings(action="ignore"):
            model = gda.fit(gda.sample_features(KEY, truth, y), y)
        estimate = counted(model, truth, 10**7)
        close(exact_error(model, truth), estimate.value, 3 * estimate.standard_error)


@pytest.mark.slow
def test_mixed_structures_dropped_columns_and_a_large_origin():
    x, y = random_data(d=4, k=2)
    copied = np.c_[x[:, :2], x[:, 0] - x[:, 1], np.zeros(len(x))]
    low_rank, dropped = gda.fit(x + 1e9, y, covariance=gda.LowRank(1)), gda.fit(copied + 1e9, y)
    for model, truth in (low_rank, dropped), (dropped, low_rank):
        near = [
            replace(own, origin=replace(own.origin, high=own.origin.high - 1e9))
            for own in (model, truth)
        ]
        estimate = counted(*near, 400_000)
        close(exact_error(model, truth), estimate.value, 4 * estimate.standard_error)


def test_degenerate_rules_under_vmap():
    means, covariances = np.array([[0.0, 0.0], [1.0, 0.5]]), np.array([np.eye(2), 2 * np.eye(2)])
    truth = gda.from_moments(means, covariances, class_prior=[0.3, 0.7])
    models = [gda.from_moments(means, covariances, class_prior=p) for p in ([1, 0], [0, 1])]
    models += [gda.from_moments(own, covariances[[0, 0]]) for own in (0 * means, means)]
    models += [jax.tree.map(lambda leaf: np.nan * leaf, truth)]
    linear = linear_error(gda.from_moments(means, covariances[0], shared=True), truth)
    batch = jax.tree.map(lambda *leaves: np.stack(leaves * 4), *models)
    errors = jax.vmap(exact_error, (0, None))(batch, truth)
    np.testing.assert_allclose(errors, [0.7, 0.3, 0.7, linear, np.nan] * 4, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("covariance", ["full", "diagonal"])
def test_gradients_equal_finite_differences(x64, covariance):
    @jax.jit
    def error(point):
        roots = np.eye(2)[None, None] + 0.3 * point[:, :, 1:]
        matrices = roots @ roots.mT if covariance == "full" else (roots**2).sum(-1)
        scales = np.array([[1, 1e-3], [1, 1]]).reshape(2, 2, *[1] * (matrices.ndim - 2))
        pairs = zip(point[:, :, 0], scales * matrices, strict=True)
        return exact_error(*(gda.from_moments(*pair, covariance=covariance) for pair in pairs))

    point, direction = np.random.default_rng(0).normal(size=(2, 2, 2, 3, 2))
    gradient = jax.jit(jax.grad(error))
    for at in point, 0 * point + point[..., :1] * np.array([1, 0, 0])[:, None]:
        close((gradient(at) * direction).sum(), central_difference(error, at, direction), 1e-7)


def test_what_has_no_exact_error_is_refused():
    x, y = random_data(n=20, d=1001, k=2)
    wide = jax.eval_shape(lambda: gda.fit(x, y, covariance=gda.LowRank(1)))
    assert not has_exact_error(wide, wide)
    with pytest.raises(ValueError, match="at most 1,000 features"):
        exact_error(wide, wide)
    three = gda.from_moments(np.eye(3), np.ones(3), covariance="spherical")
    with pytest.raises(ValueError, match="needs two classes"):
        exact_error(three, three)


def test_the_units_of_the_columns_do_not_matter():
    x, y = random_data(d=4, k=2)
    errors = [
        exact_error(gda.fit(own[:30], y[:30]), gda.fit(own, y))
        for own in (x, x * [1e-6, 1, 1e9, 3])
    ]
    close(*errors, 1e-6)
