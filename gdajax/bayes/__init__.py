"""Bayesian inference under conjugate priors, and summaries and checks of any set of draws."""

from gdajax.bayes.augmentation.sampling import gibbs
from gdajax.bayes.averaging import (
    Interval,
    Predictive,
    Uncertainty,
    credible_interval,
    predictive,
    uncertainty,
)
from gdajax.bayes.diagnostics import Info
from gdajax.bayes.draws import mean, mode, sample, sample_predictive
from gdajax.bayes.evidence import compare, log_evidence
from gdajax.bayes.export import pointwise_log_likelihood, to_arviz
from gdajax.bayes.posterior import Posterior
from gdajax.bayes.priors import Jeffreys, Prior
from gdajax.bayes.ranks import Ranks, sbc
from gdajax.bayes.replicates import Replicates, replicate
from gdajax.bayes.updating import fit, from_prior, from_stats, prior_of, update

__all__ = ["Prior", "Jeffreys", "Posterior"]
__all__ += ["fit", "from_prior", "from_stats", "update", "prior_of"]
__all__ += ["log_evidence", "compare", "mean", "mode", "sample", "sample_predictive"]
__all__ += ["gibbs", "Info"]
__all__ += ["predictive", "Predictive", "credible_interval", "Interval"]
__all__ += ["uncertainty", "Uncertainty"]
__all__ += ["replicate", "Replicates", "sbc", "Ranks", "pointwise_log_likelihood", "to_arviz"]
