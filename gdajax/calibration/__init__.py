"""Corrections to a classifier's probabilities: a temperature, and the prior of a new population.

All work on log-posteriors, so they serve every model, and one's output is another's input.
"""

from gdajax.calibration._results import CalibrationInfo, CalibrationWarning
from gdajax.calibration.models import calibrate
from gdajax.calibration.priors import estimate_class_prior, shift_class_prior
from gdajax.calibration.temperature import apply_temperature, fit_temperature

__all__ = ["calibrate", "fit_temperature", "apply_temperature"]
__all__ += ["estimate_class_prior", "shift_class_prior", "CalibrationInfo", "CalibrationWarning"]
