"""The saved format: which types a file may hold, and their passage to JSON and named arrays.

A file that was once written must load for ever. So the names below are the format's own, and do not
follow the code. To change a saved type's fields or their meaning, raise `VERSION`, convert the
older nodes (`ADDED` does so for a new field), and add fixtures beside the old ones.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from gdajax._base.archives import VERSION, FormatError, check_version
from gdajax._base.origin import Origin
from gdajax.bayes.posterior import Posterior
from gdajax.bayes.priors import Conjugate, Jeffreys, Prior
from gdajax.covariance import FullCovariance, FullFactor, Support
from gdajax.covariance.diagonal import DiagonalCovariance, DiagonalFactor
from gdajax.covariance.spherical import SphericalCovariance
from gdajax.covariance.woodbury import WoodburyCovariance, WoodburyFactor, no_extra
from gdajax.fitting.regularizers import OAS, Friedman, LedoitWolf, Ridge, ShrunkenCentroids
from gdajax.fitting.stats import Stats, no_rounding
from gdajax.kinds.base import Kind
from gdajax.kinds.low_rank import LowRank
from gdajax.kinds.projected import Projected
from gdajax.models import Calibrated, Linear, Mixture, Model
from gdajax.models.gaussian import Digits, Params
from gdajax.models.sample import guessed_sample
from gdajax.models.student import Student

# For each name in a file: its type, the fields that hold arrays or other parts, and its settings.
TYPES: dict[str, tuple[type, str, str]] = {
    "Params": (
        Params,
        "origin offsets factor class_prior counts shrinkage fallback cause sample digits",
        "kind shared",
    ),
    "Stats": (Stats, "origin count_parts mean_weight offsets covariance rounding", "kind shared"),
    "Mixture": (Mixture, "components mixing class_prior", "shared"),
    "Student": (Student, "params df", ""),
    "Linear": (Linear, "origin weights intercepts class_prior digits", "stated"),
    "Calibrated": (Calibrated, "members temperatures shares floor", "df"),
    "Posterior": (Posterior, "params df mean_strength concentration stats prior stated", ""),
    "Conjugate": (Conjugate, "offsets mean_strength scatter df concentration support", ""),
    "Prior": (Prior, "mean scale strength mean_strength concentration df", ""),
    "Jeffreys": (Jeffreys, "", ""),
    "Digits": (Digits, "offsets whitening", ""),
    "Origin": (Origin, "high low", "names"),
    "Support": (Support, "mask tolerance combinations", ""),
    "FullCovariance": (FullCovariance, "entries", ""),
    "DiagonalCovariance": (DiagonalCovariance, "entries", ""),
    "SphericalCovariance": (SphericalCovariance, "entries", "num_features"),
    "LowRankCovariance": (
        WoodburyCovariance,
        "basis loadings noise unit extra",
        "own_axes keeps_shape",
    ),
    "FullFactor": (FullFactor, "whitening support", ""),
    "DiagonalFactor": (DiagonalFactor, "inverse_sds support", ""),
    "LowRankFactor": (WoodburyFactor, "source core support", ""),
    "LowRank": (LowRank, "", "rank"),
    "Projected": (Projected, "", "rank"),
}
WHOLE = (Params, Stats, Mixture, Student, Posterior, Calibrated, Linear)
"""The types that can be a file's content. The others are their parts."""

# The fields that version 1 lacks, by type, each with the way to make it from the other fields.
ADDED: dict[str, dict[str, Callable[[dict[str, Any]], Any]]] = {
    "Params": {"sample": guessed_sample, "digits": lambda _: None},
    "Stats": {"rounding": lambda fields: no_rounding(fields["offsets"])},
    "LowRankCovariance": {"extra": no_extra, "keeps_shape": lambda _: False},
}

# Where the first release kept classes that have moved since. Its pickles name them so.
MOVED: dict[str, dict[str, type]] = {
    "gdajax._origin": {"Origin": Origin},
    "gdajax.params": {"Params": Params, "Digits": Digits},
    "gdajax.stats": {"Stats": Stats},
    "gdajax.student": {"Student": Student},
    "gdajax.em.mixture": {"Mixture": Mixture},
    "gdajax.covariance.low_rank": {n: TYPES[n][0] for n in TYPES if n.startswith("LowRank")},
    "gdajax.regularizers": {
        rule.__name__: rule for rule in (Friedman, Ridge, LedoitWolf, OAS, ShrunkenCentroids)
    },
}

_NAMES = {entry[0]: name for name, entry in TYPES.items()}


def pack(model: Model | Stats) -> tuple[dict[str, Any], dict[str, Any]]:
    """The header and the named arrays of a model or `Stats`."""
    arrays: dict[str, Any] = {}

    def store(name: str, leaf: Any) -> NDArray[Any]:
        typed = getattr(getattr(leaf, "dtype", None), "kind", None) == "f"
        arrays[name] = array = np.asarray(leaf, None if typed else model.origin.high.dtype)
        if array.dtype not in (np.float32, np.float64):
            raise TypeError(f"Only float32 and float64 can be saved, and {name} is {array.dtype}.")
        return array

    return {"version": VERSION, "content": encode(model, store)}, arrays


def unpack(header: dict[str, Any], arrays: Mapping[str, NDArray[Any]]) -> Any:
    """The inverse of `pack`, with NumPy leaves."""
    check_version(header)
    return decode(header["content"], arrays.__getitem__)


def encode(node: Any, store: Callable[[str, Any], NDArray[Any]], path: str = "") -> Any:
    """A part of a model as JSON data. Each array goes to `store`, under its dotted path."""
    if node is None:
        return None
    if isinstance(node, tuple) and all(isinstance(item, Model) for item in node):
        return [encode(item, store, f"{path}.{at}") for at, item in enumerate(node)]
    if not dataclasses.is_dataclass(node):
        array = store(path, node)
        return {"array": path, "shape": list(array.shape), "dtype": array.dtype.name}
    if type(node) not in _NAMES:
        raise TypeError(f"A {type(node).__name__} is not part of the saved format.")
    name = _NAMES[type(node)]
    parts, settings = (names.split() for names in TYPES[name][1:])
    fields = {
        part: encode(getattr(node, part), store, f"{path}.{part}".lstrip(".")) for part in parts
    }
    fields |= {setting: _encode_setting(getattr(node, setting), store) for setting in settings}
    return {"type": name, "fields": fields}


def _encode_setting(value: Any, store: Any) -> Any:
    if isinstance(value, tuple):
        return [_encode_setting(item, store) for item in value]
    if isinstance(value, np.integer | np.floating | np.bool_):
        return value.item()
    return encode(value, store) if type(value) in _NAMES else value


def refuse_setting(value: Any) -> NoReturn:
    """Raise for a setting that JSON cannot hold."""
    if isinstance(value, Kind):
        raise TypeError(f"covariance={value!r} is not part of the saved format. Pickle the model.")
    raise TypeError(
        f"The column name {value!r} cannot be saved. Names must be strings, numbers or tuples of "
        "them; fit to frame.rename(columns=str)."
    )


def decode(node: Any, fetch: Callable[[str], NDArray[Any]]) -> Any:
    """The inverse of `encode`. Only the types in `TYPES` are ever built."""
    if isinstance(node, list):
        return tuple(decode(item, fetch) for item in node)
    if not isinstance(node, dict):
        return node
    if "array" in node:
        array = fetch(node["array"])
        if [list(array.shape), array.dtype.name] != [node["shape"], node["dtype"]]:
            raise FormatError(f"the array {node['array']!r} is not as the header describes it")
        return array.astype(array.dtype.newbyteorder("="), copy=False)
    if node["type"] not in TYPES:
        raise FormatError(f"it holds a {node['type']!r}, which may come from a newer gdajax")
    kind, *names = TYPES[node["type"]]
    added = ADDED.get(node["type"], {})
    if {*node["fields"], *added} != set(" ".join(names).split()):
        raise FormatError(f"its {node['type']} has the fields {sorted(node['fields'])}")
    fields = {name: decode(field, fetch) for name, field in node["fields"].items()}
    made = {name: make(fields) for name, make in added.items() if name not in fields}
    return kind(**fields, **made)
