"""Lets `pickle` find the classes in `storage.schema.MOVED`, whose modules no longer exist."""

import importlib
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, cast


def _moved() -> Any:
    return importlib.import_module("gdajax.storage.schema").MOVED


class MovedClasses:
    """An import hook. It stands last, so it is asked only for modules that no file provides."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        known = name.startswith("gdajax.") and name in _moved()
        return ModuleSpec(name, cast(Any, self)) if known else None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(_moved()[module.__name__])
