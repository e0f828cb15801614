"""What `covariance=` means: one kind to a file, and the only place that picks one by name."""

from typing import Any

from gdajax._base.checks import check_flag
from gdajax.covariance import StoredCovariance
from gdajax.kinds.base import FEATURES, Kind
from gdajax.kinds.eigen import CODES, PLAIN_CODES, Eigen, not_shared
from gdajax.kinds.low_rank import USAGE
from gdajax.kinds.plain import Plain, Spherical

type KindLike = str | tuple[str, ...] | Kind

_PLAIN = {"full": Plain("full"), "diagonal": Plain("diagonal"), "spherical": Spherical("spherical")}
_NAMED: dict[str, Kind] = _PLAIN | {code: Eigen((code,)) for code in CODES}


def _are_codes(covariance: Any) -> bool:
    listed = isinstance(covariance, tuple | list) and len(covariance) > 0
    return listed and all(isinstance(code, str) and code in CODES for code in covariance)


def kind_and_sharing(covariance: Any, shared: Any) -> tuple[KindLike, bool]:
    """`covariance=` and `shared=` as a model holds them: a plain kind's code becomes its name."""
    shared, by_class = check_flag(shared, "shared"), _are_codes(covariance)
    if not by_class and not _are_codes([covariance]):
        return covariance, shared
    if shared:
        raise ValueError(not_shared(covariance))
    if by_class:
        return tuple(map(str, covariance)), False
    return PLAIN_CODES.get(covariance, (str(covariance), False))


def kind_of(covariance: KindLike, feature: str | None = None) -> Kind:
    """The kind that a value of `covariance=` stands for. It must support any `feature`."""
    kind: Any = _NAMED.get(covariance) if isinstance(covariance, str) else covariance
    if _are_codes(kind):
        kind = Eigen(tuple(kind), by_class=True)
    if not isinstance(kind, Kind):
        raise ValueError(
            f"covariance must be one of {', '.join(map(repr, _PLAIN))}, a Kind such as {USAGE}, or "
            f"one of mclust's codes ({', '.join(CODES)}), not {covariance!r}. For one covariance "
            "common to all classes, pass shared=True."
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
