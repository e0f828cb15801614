"""Models, statistics and studies in files: one versioned `.npz`, with no pickle."""

from gdajax._base.archives import VERSION, FormatError
from gdajax.storage.files import load, save

__all__ = ["VERSION", "FormatError", "load", "save"]
