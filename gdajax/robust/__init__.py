"""Fits that outliers cannot drag: the reweighted minimum covariance determinant."""

from gdajax.robust.fitting import fit_robust
from gdajax.robust.screening import RobustInfo

__all__ = ["fit_robust", "RobustInfo"]
