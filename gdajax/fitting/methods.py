"""Calls to users' fitting functions, which differ in what they take and return."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax import Array

from gdajax._base.arrays import AnyArray, Data, as_array
from gdajax._base.faults import postponing
from gdajax.models import Model, check_model

Method = Callable[..., Any]
"""`method(x, y)` or `method(key, x, y)`. It may take `num_classes` and `weights` by keyword."""


def parameters_of(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    """A function's parameters, or none if it does not tell them."""
    if not callable(function):
        raise TypeError(f"Expected a function, not {function!r}.")
    try:
        return inspect.signature(function).parameters
    except ValueError:
        return {}


def required_positions(function: Callable[..., Any]) -> list[str]:
    """The names of the parameters that a call must give, and can give by position."""
    return [
        p.name
        for p in parameters_of(function).values()
        if p.default is p.empty and p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
    ]


def takes_weights(method: Method) -> bool:
    """Whether the function accepts the keyword `weights`."""
    parameters = parameters_of(method)
    return "weights" in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def bound_option(method: Method, name: str) -> Any:
    """The value that `partial` or a default gives a keyword, which a call replaces; or None."""
    parameter = parameters_of(method).get(name)
    if parameter is not None and parameter.default is not parameter.empty:
        return parameter.default
    return method.keywords.get(name) if isinstance(method, functools.partial) else None


def bound_weights(method: Method, num_rows: int) -> AnyArray | None:
    """The `bound_option` weights, checked."""
    if (bound := bound_option(method, "weights")) is None:
        return None
    weights = as_array(bound, "weights")
    if weights.shape not in ((), (num_rows,)):
        raise ValueError(
            f"The weights that are bound to the function must have shape ({num_rows},), not "
            f"{weights.shape}."
        )
    return weights


def check_weights_count(
    method: Method, key: Array, x: Data, y: Data, num_classes: int, weights: Data, **options: Any
) -> None:
    """Raise if a function that works under `jit` accepts `weights` and then ignores them."""

    def weighted(weights: Array) -> Any:
        with postponing():
            return call(method, key, x, y, num_classes, weights=weights, **options)

    if not _reads(jax.make_jaxpr(weighted)(weights).jaxpr, 0):
        raise TypeError(
            "The function ignores the keyword weights, by which rows are left out or repeated "
            "here. Pass it on, as lambda x, y, weights: fit(x, y, weights=weights) does."
        )


def _reads(program: Any, position: int) -> bool:
    """Whether a traced function does anything with that argument."""
    argument = program.invars[position]
    return any(result is argument for result in program.outvars) or any(
        step.primitive.name != "jit" or _reads(step.params["jaxpr"].jaxpr, at)
        for step in program.eqns
        for at, operand in enumerate(step.invars)
        if operand is argument
    )


def call(method: Method, key: Array, x: Data, y: Data, num_classes: int, **options: Any) -> Any:
    """`call_on` rows and labels."""
    return call_on(method, key, (x, y), num_classes, **options)


def call_on(method: Method, key: Array, data: Any, num_classes: int, **options: Any) -> Any:
    """Call it with `key` if that is its first parameter, and with `num_classes` if it is unset."""
    parameters = parameters_of(method)
    wanted = parameters.get("num_classes")
    if wanted is not None and (wanted.default is None or wanted.default is wanted.empty):
        options["num_classes"] = num_classes
    keys = (key,) if next(iter(parameters), None) == "key" else ()
    return method(*keys, *data, **options)


def model_and_info(result: Any) -> tuple[Model, Any]:
    """The two parts of a fit's result, whether it is a model or `(model, info)`."""
    model, info = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
    check_model(model)
    return model, info
