"""Simulation studies: replicated experiments, true error rates, ready truths and resampling."""

from gdajax.simulate.divergences import bhattacharyya, kl_divergence
from gdajax.simulate.errors import ErrorRate, bayes_error, linear_error, true_error
from gdajax.simulate.resampling import (
    Bootstrap,
    PermutationTest,
    batched,
    bootstrap,
    bootstrap_weights,
    permutation_test,
)
from gdajax.simulate.results import Study
from gdajax.simulate.studies import FailedFitWarning, Replication, study
from gdajax.simulate.truths import FRIEDMAN_SETTINGS, friedman_setting, random_model

__all__ = [
    "FRIEDMAN_SETTINGS",
    "Bootstrap",
    "ErrorRate",
    "FailedFitWarning",
    "PermutationTest",
    "Replication",
    "Study",
    "batched",
    "bayes_error",
    "bhattacharyya",
    "bootstrap",
    "bootstrap_weights",
    "friedman_setting",
    "kl_divergence",
    "linear_error",
    "permutation_test",
    "random_model",
    "study",
    "true_error",
]
