"""Covariance structures, one to a file, and the only place that picks one by name."""

from typing import Literal

from gdajax.covariance.base import Covariance, Factor, StoredCovariance
from gdajax.covariance.diagonal import DiagonalCovariance
from gdajax.covariance.full import FullCovariance
from gdajax.covariance.spherical import SphericalCovariance
from gdajax.covariance.support import Support
from gdajax.covariance.woodbury import LowRank

__all__ = ["Covariance", "Factor", "Kind", "LowRank", "StoredCovariance", "Support", "structure_of"]

Kind = Literal["full", "diagonal", "spherical"] | LowRank

_STRUCTURES: dict[str, type[StoredCovariance]] = {
    structure.kind: structure
    for structure in (FullCovariance, DiagonalCovariance, SphericalCovariance)
}


def structure_of(kind: Kind) -> type[StoredCovariance]:
    """The structure in which a kind's statistics are kept."""
    if isinstance(kind, LowRank):
        return FullCovariance
    if not isinstance(kind, str) or kind not in _STRUCTURES:
        raise ValueError(
            f"covariance must be one of {', '.join(map(repr, _STRUCTURES))} or LowRank(rank), "
            f"not {kind!r}. For one covariance common to all classes, pass shared=True."
        )
    return _STRUCTURES[kind]
