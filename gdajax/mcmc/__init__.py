"""Posterior sampling with NumPyro, for priors that are not conjugate. Needs the `numpyro` extra."""

from gdajax._base.checks import require

require("numpyro", "numpyro")

from gdajax.bayes import pointwise_log_likelihood, to_arviz  # noqa: E402
from gdajax.em import ConvergenceWarning  # noqa: E402
from gdajax.mcmc.diagnostics import Info  # noqa: E402
from gdajax.mcmc.mixture import mixture_model  # noqa: E402
from gdajax.mcmc.models import gaussian_model, prior_model, replay  # noqa: E402
from gdajax.mcmc.priors import LKJ, Hierarchical, InverseWishart, Prior  # noqa: E402
from gdajax.mcmc.sampling import sample, sample_mixture  # noqa: E402

__all__ = [
    "Prior",
    "LKJ",
    "InverseWishart",
    "Hierarchical",
    "gaussian_model",
    "mixture_model",
    "prior_model",
    "replay",
]
__all__ += ["sample", "sample_mixture", "Info", "ConvergenceWarning"]
__all__ += ["pointwise_log_likelihood", "to_arviz"]
