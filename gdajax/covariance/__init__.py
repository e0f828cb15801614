"""How covariance matrices are stored, and their algebra: one structure to a file."""

from gdajax.covariance.base import Covariance, Factor, StoredCovariance
from gdajax.covariance.support import Support

__all__ = ["Covariance", "Factor", "StoredCovariance", "Support"]
