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
    "Interval",
    "Jeffreys",
    "Posterior",
    "Predictive",
    "Prior",
    "Uncertainty",
    "compare",
    "credible_interval",
    "fit",
    "from_prior",
    "from_stats",
    "log_evidence",
    "mean",
    "mode",
    "predictive",
    "prior_of",
    "sample",
    "sample_predictive",
    "uncertainty",
    "update",
]
