"""How covariance matrices are stored, and their algebra: one structure to a file."""

from gdajax.covariance.base import Covariance, Factor, StoredCovariance
from gdajax.covariance.diagonal import DiagonalFactor
from gdajax.covariance.full import FullCovariance, FullFactor
from gdajax.covariance.moments import Moments, by_group
from gdajax.covariance.support import Support

__all__ = ["Covariance", "StoredCovariance", "FullCovariance", "Moments", "by_group"]
__all__ += ["Factor", "FullFactor", "DiagonalFactor", "Support"]
