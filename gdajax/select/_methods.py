"""Calls to users' fitting functions, which differ in what they take and return."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from jax import Array

from gdajax._arrays import Data
from gdajax.model import Model, check_model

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


def takes_weights(method: Method) -> bool:
    """Whether the function accepts the keyword `weights`."""
    parameters = parameters_of(method)
    return "weights" in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def call(method: Method, key: Array, x: Data, y: Data, num_classes: int, **options: Any) -> Any:
    """Call it with `key` if that is its first parameter, and with `num_classes` if it is unset."""
    parameters = parameters_of(method)
    wanted = parameters.get("num_classes")
    if wanted is not None and (wanted.default is None or wanted.default is wanted.empty):
        options["num_classes"] = num_classes
    keys = (key,) if next(iter(parameters), None) == "key" else ()
    return method(*keys, x, y, **options)


def model_and_info(result: Any) -> tuple[Model, Any]:
    """The two parts of a fit's result, whether it is a model or `(model, info)`."""
    model, info = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
    check_model(model)
    return model, info
