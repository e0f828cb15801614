"""Simulation studies: replicated experiments, true error rates, ready truths and resampling."""

from gdajax.simulate._host import SlowMethodWarning
from gdajax.simulate.designs import Grid, grid
from gdajax.simulate.divergences import bhattacharyya, kl_divergence
from gdajax.simulate.errors import ErrorRate, bayes_error, exact_error, linear_error, true_error
from gdajax.simulate.measures import Estimate, Replication
from gdajax.simulate.methods import of_stats, on_host
from gdajax.simulate.resampling import (
    Bootstrap,
    PermutationTest,
    batched,
    bootstrap,
    bootstrap_weights,
    permutation_test,
)
from gdajax.simulate.results import Study
from gdajax.simulate.scenarios import Scenario
from gdajax.simulate.statistics import sample_stats
from gdajax.simulate.studies import FailedFitWarning, MonteCarloWarning, study
from gdajax.simulate.truths import FRIEDMAN_SETTINGS, friedman_setting, random_model

__all__ = ["study", "Study", "Replication", "FailedFitWarning", "batched"]
__all__ += ["grid", "Grid", "Scenario", "of_stats", "on_host", "Estimate"]
__all__ += ["MonteCarloWarning", "SlowMethodWarning"]
__all__ += [
    "random_model",
    "friedman_setting",
    "FRIEDMAN_SETTINGS",
    "bhattacharyya",
    "kl_divergence",
]
__all__ += ["sample_stats"]
__all__ += ["true_error", "bayes_error", "exact_error", "linear_error", "ErrorRate"]
__all__ += ["bootstrap", "Bootstrap", "bootstrap_weights", "permutation_test", "PermutationTest"]
