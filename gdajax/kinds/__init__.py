"""What `covariance=` means: one kind to a file, and the only place that picks one by name."""

from typing import TypeAlias

from gdajax.covariance import StoredCovariance
from gdajax.kinds.base import FEATURES, Kind, Statistics
from gdajax.kinds.low_rank import USAGE
from gdajax.kinds.plain import Plain, Spherical

KindLike: TypeAlias = Statistics | Kind

_NAMED = {"full": Plain("full"), "diagonal": Plain("diagonal"), "spherical": Spherical("spherical")}


def kind_of(covariance: KindLike, feature: str | None = None) -> Kind:
    """The kind that a value of `covariance=` stands for. It must support any `feature`."""
    kind = _NAMED.get(covariance) if isinstance(covariance, str) else covariance
    if not isinstance(kind, Kind):
        raise ValueError(
            f"covariance must be one of {', '.join(map(repr, _NAMED))} or a Kind such as {USAGE}, "
            f"not {covariance!r}. For one covariance common to all classes, pass shared=True."
        )
    if feature is not None and feature not in kind.supports:
        raise ValueError(
            f"{FEATURES[feature]} take covariance='full', 'diagonal' or 'spherical', or a Kind "
            f"that supports {feature!r}, which {covariance!r} does not."
        )
    return kind


def structure_of(covariance: KindLike) -> type[StoredCovariance]:
    """The structure in which a kind's statistics are kept."""
    return kind_of(covariance).structure
