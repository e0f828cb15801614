"""A `Study` in the saved format."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gdajax._base.archives import (
    VERSION,
    File,
    FormatError,
    check_version,
    read_archive,
    write_archive,
)
from gdajax.simulate.results import Study


def save_study(path: File, study: Study) -> None:
    """Write it whole or not at all. Names go in the header, since an entry's cannot be just any."""
    factors = study.factors or {}
    fields = {name: getattr(study, name) for name in ("methods", "sizes", "estimates", "recipe")}
    fields |= {"values": list(study.values), "factors": list(factors)}
    arrays: dict[str, Any] = {"failed": study.failed, "shrunk": study.shrunk}
    for part, columns in ("values", study.values), ("factors", factors):
        arrays |= {f"{part}.{number}": array for number, array in enumerate(columns.values())}
    write_archive(path, {"version": VERSION, "study": fields}, arrays, _plain_number)


def _plain_number(value: Any) -> Any:
    if not isinstance(value, np.generic):
        raise TypeError(f"A saved study's names must be strings or numbers, unlike {value!r}.")
    return value.item()


def unpack_study(header: dict[str, Any], arrays: Mapping[str, NDArray[Any]]) -> Study:
    """The study in a file that `save_study` wrote."""
    check_version(header)
    if "study" not in header:
        raise FormatError("it holds no study")
    fields = header["study"]
    values, factors = (
        {name: arrays[f"{part}.{number}"] for number, name in enumerate(fields[part])}
        for part in ("values", "factors")
    )
    methods, sizes, estimates = (tuple(fields[n]) for n in ("methods", "sizes", "estimates"))
    flags = arrays["failed"], arrays["shrunk"]
    shapes = {array.shape for array in [*values.values(), *flags]}
    if len(shapes) > 1 or flags[0].shape[-3:-1] != (len(methods), len(sizes)):
        raise FormatError("its arrays are not as the header describes them")
    return Study(methods, sizes, values, *flags, factors or None, estimates, fields["recipe"])


def load_study(path: File) -> Study:
    """The study in that file."""
    return read_archive(path, unpack_study)
