"""Exact Bayesian inference under conjugate priors, and summaries of any set of draws."""

from gdajax.bayes.averaging import (
    Interval,
    Predictive,
    Uncertainty,
    credible_interval,
    predictive,
    uncertainty,
)
from gdajax.bayes.draws import mean, mode, sample, sample_predictive
from gdajax.bayes.evidence import compare, log_evidence
from gdajax.bayes.posterior import Posterior
from gdajax.bayes.priors import Jeffreys, Prior
from gdajax.bayes.updating import fit, from_prior, from_stats, prior_of, update

__all__ = [
    "Prior",
    "Jeffreys",
    "Posterior",
    "fit",
    "from_prior",
    "from_stats",
    "update",
    "prior_of",
]
__all__ += ["log_evidence", "compare", "mean", "mode", "sample", "sample_predictive"]
__all__ += [
    "predictive",
    "Predictive",
    "credible_interval",
    "Interval",
    "uncertainty",
    "Uncertainty",
]
