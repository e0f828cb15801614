"""Scores for rows that belong to no class. `x` and `observed` are as in the scoring functions."""

from gdajax.outliers.scores import p_values, relative_mahalanobis

__all__ = ["p_values", "relative_mahalanobis"]
