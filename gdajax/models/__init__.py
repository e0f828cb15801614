"""The classifiers: Gaussian, Student t, mixture, linear and calibrated."""

from gdajax.models.base import Model, check_model, normalise_prior
from gdajax.models.calibrated import Calibrated, gaussian_fit, location_and_scale, uncalibrated
from gdajax.models.gaussian import Params
from gdajax.models.linear import Linear
from gdajax.models.mixture import Mixture, Sharing

__all__ = ["Calibrated", "Linear", "Mixture", "Model", "Params", "Sharing"]
__all__ += ["check_model", "gaussian_fit", "location_and_scale", "normalise_prior", "uncalibrated"]
