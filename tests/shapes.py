"""Checks of the shapes and dtypes in jaxtyping's annotations, and of nothing else, at each call.

mypy checks the other types. NumPy arrays stand in for JAX's throughout, so any array will do.
jaxtyping's own import hook does not run on Python 3.15, so this module has one.
"""

import ast
import functools
import inspect
import sys
import types
import typing
from importlib.machinery import PathFinder, SourceFileLoader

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


checked = jaxtyping.jaxtyped(typechecker=check)


def _has_shapes(annotations):
    nodes = (node for annotation in annotations if annotation for node in ast.walk(annotation))
    kinds = (node.value for node in nodes if isinstance(node, ast.Subscript))
    return any(getattr(kind, "id", None) in ("Float", "Int", "Bool", "Shaped") for kind in kinds)


class _Loader(SourceFileLoader):
    def get_code(self, name):
        """The module with `checked` on whatever has a shape. It bypasses the bytecode cache."""
        tree = ast.parse(self.get_source(name), self.path)
        for node in list(ast.walk(tree)):
            if isinstance(node, ast.FunctionDef):
                given = [*node.args.posonlyargs, *node.args.args, *node.args.kwonlyargs]
                annotations, place = (
                    [node.returns, *(one.annotation for one in given)],
                    len(node.decorator_list),
                )
            elif isinstance(node, ast.ClassDef):
                # A dataclass is checked once it has been made, and a function before it is jitted.
                annotations, place = [getattr(line, "annotation", None) for line in node.body], 0
            else:
                continue
            if _has_shapes(annotations):
                decorator = ast.copy_location(ast.Name("__checked__", ast.Load()), node)
                node.decorator_list.insert(place, decorator)
        return compile(tree, self.path, "exec", dont_inherit=True)

    def exec_module(self, module):
        module.__checked__ = checked
        super().exec_module(module)


def check_imports_of(package):
    """From now on, the package's modules are loaded with their shapes checked."""

    def find_spec(name, path=None, target=None):
        spec = PathFinder.find_spec(name, path) if name.partition(".")[0] == package else None
        if spec is not None and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path)
        return spec

    sys.meta_path.insert(0, types.SimpleNamespace(find_spec=find_spec))
