"""Compile time follows the size of a program, so the main ones may not grow unnoticed."""

from functools import partial

import jax
import numpy as np
import pytest

import gdajax as gda
from gdajax._base.faults import postponing
from tests.support import random_data

X, Y = random_data(n=210, d=7)


def equations(jaxpr):
    parts = jax.tree.leaves([step.params for step in jaxpr.eqns])
    return len(jaxpr.eqns) + sum(equations(part) for part in parts if hasattr(part, "eqns"))


def scores(x, y, **options):
    return gda.log_posterior(gda.fit(x, y, num_classes=3, **options), x)


def few_shot(x, y):
    def loss(x):
        return jax.vmap(partial(scores, regularizer=gda.Ridge(0.5)))(x[None], y[None]).sum()

    return jax.grad(loss)(x)


def as_in_a_study(method):
    def run(x, y):
        with postponing():
            return method(x, y, num_classes=3)

    return run


def mixture(x, y, num_classes):
    return gda.fit_mixture(jax.random.key(0), x, y, num_components=2, num_classes=num_classes)


# Each bound is about a tenth over the count with jax 0.10.
PROGRAMS = {
    "QDA": (scores, 3600),
    "strict QDA": (partial(scores, strict=True), 1170),
    "strict LDA": (partial(scores, shared=True, strict=True), 1200),
    "naive Bayes": (partial(scores, covariance="diagonal"), 1570),
    "few-shot gradient": (few_shot, 2100),
    "a study's QDA": (as_in_a_study(gda.fit), 980),
    "a study's tuner": (as_in_a_study(gda.select.tune_friedman), 3250),
    "a study's mixture": (as_in_a_study(mixture), 5600),
}


@pytest.mark.parametrize(("function", "most"), PROGRAMS.values(), ids=PROGRAMS)
def test_equation_counts(function, most):
    assert most / 2 < equations(jax.make_jaxpr(function)(np.float32(X), np.int32(Y))) <= most
