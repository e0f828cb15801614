"""Optional packages."""

import importlib
from types import ModuleType


def require(module: str, extra: str) -> ModuleType:
    """Import an optional package, or raise an ImportError that names the extra that installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"This part of gdajax needs {module}, from the '{extra}' extra. In a clone of gdajax, "
            f'run: pip install ".[{extra}]"'
        ) from error
