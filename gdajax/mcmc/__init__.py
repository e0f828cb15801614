"""Posterior sampling with NumPyro, for priors that are not conjugate. Needs the `numpyro` extra."""

from gdajax._base.extras import require

require("numpyro", "numpyro")

from gdajax.em import ConvergenceWarning
from gdajax.mcmc.diagnostics import Info
from gdajax.mcmc.export import pointwise_log_likelihood, to_arviz
from gdajax.mcmc.mixture import mixture_model
from gdajax.mcmc.models import gaussian_model, replay
from gdajax.mcmc.priors import LKJ, Hierarchical, InverseWishart, Prior
from gdajax.mcmc.sampling import sample, sample_mixture

__all__ = [
    "LKJ",
    "ConvergenceWarning",
    "Hierarchical",
    "Info",
    "InverseWishart",
    "Prior",
    "gaussian_model",
    "mixture_model",
    "pointwise_log_likelihood",
    "replay",
    "sample",
    "sample_mixture",
    "to_arviz",
]
