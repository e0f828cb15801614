"""Fits by expectation–maximisation: mixtures, heavy tails, unlabelled rows and missing cells."""

from gdajax.em.fitting import fit_mixture
from gdajax.em.incomplete import fit_incomplete
from gdajax.em.loop import CollapseWarning, ConvergenceWarning, Info
from gdajax.em.selection import Selection, select_mixture
from gdajax.em.student import fit_student
from gdajax.models.mixture import Mixture, responsibilities
from gdajax.scoring.imputation import impute

__all__ = [
    "CollapseWarning",
    "ConvergenceWarning",
    "Info",
    "Mixture",
    "Selection",
    "fit_incomplete",
    "fit_mixture",
    "fit_student",
    "impute",
    "responsibilities",
    "select_mixture",
]
