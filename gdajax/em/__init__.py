"""Fits by expectation–maximisation: mixtures, heavy tails, unlabelled rows and missing cells."""

from gdajax.em.fitting import fit_mixture
from gdajax.em.incomplete import fit_incomplete
from gdajax.em.loop import CollapseWarning, Info
from gdajax.em.selection import Selection, select_mixture
from gdajax.em.student import fit_student
from gdajax.fitting.diagnosis import ConvergenceWarning

__all__ = ["fit_mixture", "fit_student", "fit_incomplete", "select_mixture"]
__all__ += ["Info", "Selection", "CollapseWarning", "ConvergenceWarning"]
