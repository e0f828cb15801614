"""Refusals of requests that would exhaust memory."""

from typing import Any

import numpy as np

from gdajax._kernels.platforms import memory_bytes

# A fit holds its covariances about this many times over while it factorises them.
WORKING_COPIES = 6


def fits_in_memory(elements: int, dtype: Any, copies: int = WORKING_COPIES) -> bool:
    """Whether that many copies of an array fit in the device's memory."""
    return bool(copies * elements * np.dtype(dtype).itemsize <= memory_bytes())


def check_memory(what: str, elements: int, dtype: Any, way_out: str) -> None:
    """Raise a ValueError unless there is room to work on an array of that many elements."""
    if not fits_in_memory(elements, dtype):
        needed = WORKING_COPIES * elements * np.dtype(dtype).itemsize
        raise ValueError(
            f"{what} would need about {needed / 1e9:,.0f} GB of memory, and the device has "
            f"{memory_bytes() / 1e9:,.0f} GB. {way_out}"
        )
