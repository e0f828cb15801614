"""Small tables as text."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np


def format_table(columns: Mapping[str, Sequence[Any] | np.ndarray[Any, Any]]) -> str:
    """Aligned lines: words to the left, numbers to the right."""
    padded = []
    for name, values in columns.items():
        cells = [f"{v:.4f}" if isinstance(v, float | np.floating) else str(v) for v in values]
        width = max(map(len, [name, *cells]))
        justify = str.ljust if all(isinstance(v, str) for v in values) else str.rjust
        padded.append([justify(cell, width) for cell in [name, *cells]])
    return "\n".join("  ".join(line).rstrip() for line in zip(*padded, strict=True))
