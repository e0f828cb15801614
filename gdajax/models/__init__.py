"""The classifiers: Gaussian, Student t and mixture."""

from gdajax.models.base import Model, check_model, normalise_prior
from gdajax.models.gaussian import Params
from gdajax.models.mixture import Mixture, Sharing

__all__ = ["Mixture", "Model", "Params", "Sharing", "check_model", "normalise_prior"]
