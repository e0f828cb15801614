"""Every public array function and every model, under jit, vmap, grad and export."""

import inspect
import warnings

import chex
import jax
import numpy as np
import pytest

import gdajax as gda
from tests import public_calls
from tests.public_calls import CALLS, MODELS, OF_ANY_MODEL, WITHOUT_GRADIENT, X, Y, model
from tests.support import check_lowering, close, random_data, scalar

MODULES = gda, gda.mcmc, *filter(inspect.ismodule, (getattr(gda, name) for name in gda.__all__))
PUBLIC = {
    getattr(module, name): f"{module.__name__}.{name}".removeprefix("gdajax.")
    for module in MODULES[::-1]
    for name in module.__all__
    if inspect.isfunction(getattr(module, name))
}
STEP = 1e-6


@pytest.mark.slow
def test_the_table_has_every_public_function_and_model():
    excused = set().union(*public_calls.NOT_ARRAY_FUNCTIONS.values())
    assert {*CALLS, *OF_ANY_MODEL, *excused} == set(PUBLIC)
    names = (getattr(module, name) for module in MODULES for name in module.__all__)
    classes = {kind for kind in names if inspect.isclass(kind) and issubclass(kind, gda.Model)}
    # A Linear has no density, so it is swept in the row of from_linear.
    classes -= {gda.Model, gda.Linear}
    assert classes <= {type(model(name, np.float32(X))) for name in MODELS}


def check_transformations(function, differentiable=True, precise=True):
    """One mapped program holds two data sets, and steps to either side of the first."""
    direction = np.random.default_rng(0).normal(size=X.shape)
    other = random_data(1, *X.shape)
    xs = np.stack([X, other[0], X + STEP * direction, X - STEP * direction])

    def with_slope(x, y):
        def total(x):
            result = function(x, y)
            return scalar(result) + 0 * x.sum(), result

        return jax.value_and_grad(total, has_aux=True)(x) if differentiable else (total(x), None)

    with jax.enable_x64(True), warnings.catch_warnings(action="ignore", category=UserWarning):
        (totals, results), slopes = jax.jit(jax.vmap(with_slope))(xs, np.stack([Y, other[1], Y, Y]))
        for i, one in enumerate([(X, Y), other]):
            mapped = jax.tree.map(lambda leaf, i=i: np.asarray(leaf)[i], results)
            jax.tree.map(lambda a, b: close(a, b, 1e-8, rtol=1e-8), mapped, function(*one))
        if differentiable:
            expected = (totals[2] - totals[3]) / (2 * STEP)
            close(np.vdot(slopes[0], direction), expected, 1e-6, rtol=1e-5)
    check_lowering(function, np.float32(X), np.int32(Y), multiplies=False, precise=precise)


@pytest.mark.slow
@pytest.mark.parametrize("function", CALLS, ids=PUBLIC.get)
def test_function(function):
    # NumPyro's own products, in the steps of NUTS, have JAX's default precision.
    precise = function not in (gda.mcmc.sample, gda.mcmc.sample_mixture)
    check_transformations(CALLS[function], function not in WITHOUT_GRADIENT, precise)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_model(name):
    check_transformations(lambda x, y: [call(model(name, x), x) for call in OF_ANY_MODEL.values()])


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_models_that_were_fitted_apart_share_one_trace(name):
    chex.clear_trace_counter()
    predict = jax.jit(chex.assert_max_traces(lambda model: gda.predict(model, X), n=1))
    for _ in range(2):
        predict(MODELS[name]())
    with pytest.raises(AssertionError, match="traced"):
        predict(MODELS["LDA" if name == "QDA" else "QDA"]())
