"""A type checker for jaxtyping's import hook that checks shapes and dtypes, and nothing else.

mypy checks the other types. NumPy arrays stand in for JAX's throughout, so any array will do.
"""

import functools
import inspect
import types
import typing

import jaxtyping


def _of_any_array(annotation):
    """The jaxtyping annotation that is this one or is in this union, for any type of array."""
    union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    for option in (annotation, *(typing.get_args(annotation) if union else ())):
        if inspect.isclass(option) and issubclass(option, jaxtyping.AbstractArray):
            return option.dtype[typing.Any, option.dim_str]
    return None


def check(function):
    """The function, which raises a TypeError for an array that does not match its annotation."""
    signature = inspect.signature(function)
    given = {name: parameter.annotation for name, parameter in signature.parameters.items()}
    given["return"] = signature.return_annotation
    wanted = {name: found for name, own in given.items() if (found := _of_any_array(own))}

    def match(name, value):
        if name in wanted and hasattr(value, "shape") and not isinstance(value, wanted[name]):
            raise TypeError(f"{name} is {value.dtype}{list(value.shape)}, not {given[name]}.")

    @functools.wraps(function)
    def checked(*arguments, **options):
        for name, value in signature.bind(*arguments, **options).arguments.items():
            match(name, value)
        result = function(*arguments, **options)
        match("return", result)
        return result

    return checked if wanted else function
