"""Sparse discriminant directions: the group lasso on Σ⁻¹(μ_k − μ̄), and LDA along them."""

from gdajax.lasso.fitting import LassoInfo, fit_lasso

__all__ = ["fit_lasso", "LassoInfo"]
