"""Models and statistics in files: one versioned `.npz`, with no pickle."""

from gdajax.storage.files import load, save
from gdajax.storage.schema import VERSION, FormatError

__all__ = ["VERSION", "FormatError", "load", "save"]
