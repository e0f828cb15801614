"""From rows to posterior draws in one call."""

import warnings
from collections.abc import Sequence

import jax
from jax import Array

from gdajax._base.arrays import Data
from gdajax._base.checks import check_flag
from gdajax._base.rows import Rows
from gdajax.bayes.chains import Schedule
from gdajax.bayes.families import family_of
from gdajax.bayes.priors import MIXING_CONCENTRATION
from gdajax.em import CollapseWarning, ConvergenceWarning, fit_mixture
from gdajax.fitting.diagnosis import FallbackWarning, FewRowsWarning
from gdajax.fitting.stats import Stats, summarize_rows
from gdajax.kinds import KindLike, kind_and_sharing
from gdajax.mcmc import mixture
from gdajax.mcmc._chains import Settings, run
from gdajax.mcmc.diagnostics import Info
from gdajax.mcmc.models import Classifier
from gdajax.mcmc.priors import AnyPrior, Distribution, Prior
from gdajax.models import Mixture, Params, Sharing


def sample(
    key: Array,
    x: Data | Stats,
    y: Data | None = None,
    *,
    prior: AnyPrior | None = None,
    num_classes: int | None = None,
    covariance: KindLike | None = None,
    shared: bool | None = None,
    class_prior: Data | Distribution | None = None,
    weights: Data | None = None,
    num_warmup: int = 500,
    num_draws: int = 1000,
    num_chains: int = 4,
    target_accept_prob: Data = 0.8,
    max_tree_depth: int = 10,
    whiten: bool | None = None,
    progress_bar: bool = True,
) -> tuple[Params, Info]:
    """Posterior draws of a Gaussian classifier by NUTS, from raw data and with no tuning.

    Under `jit` and `vmap` it is a pure function: there is no bar and no warning, so read
    `info.converged`, and a bad value makes that data set's draws NaN.

    Args:
        key: a random key.
        x: rows `(n, d)`; or `Stats`, which then set the kind, and `y` is left out.
        y: labels `(n,)` in 0..K−1, or responsibilities `(n, K)`.
        prior: an `mcmc.Prior`, or a conjugate `bayes.Prior`. The default is free of units.
        num_classes: K. It is needed when the labels are traced.
        covariance: `"full"`, the default for rows, `"diagonal"` or `"spherical"`.
        shared: whether all classes have one covariance; for rows, False by default.
        class_prior: known probabilities `(K,)`, or a distribution; by default a flat Dirichlet.
        weights: `(n,)` counts, so their scale matters. 0 deletes a row whatever it holds.
        num_warmup: the steps in which each chain adapts.
        num_draws: the draws that each chain keeps.
        num_chains: the chains, which run side by side.
        target_accept_prob: raise it to take smaller steps.
        max_tree_depth: a draw takes at most 2^depth − 1 gradients.
        whiten: see `gaussian_model`. By default, True unless a prior has a bounded support.
        progress_bar: whether an eager call shows one.

    Returns:
        `Params` with leading axes (chain, draw), and the diagnostics.

    Warns:
        ConvergenceWarning: if `info.converged` is False.

    Example:
        >>> x, y = [[-2.0], [0.0], [0.0], [2.0]], [0, 0, 1, 1]
        >>> draws, info = jax.eval_shape(lambda key: sample(key, x, y), jax.random.key(0))
        >>> draws
        Params(2 classes, 1 features, covariance='full', shared=False, float32, batch=(4, 1000))
    """
    schedule = Schedule.of(num_warmup, num_draws, num_chains, progress_bar)
    settings = Settings.of(schedule, max_tree_depth, target_accept_prob)
    shared = None if shared is None else check_flag(shared, "shared")
    if (named := kind_and_sharing(covariance, bool(shared)))[0] != covariance:
        covariance, shared = named
    if isinstance(x, Stats):
        options = (num_classes, x.counts.shape[-1]), (covariance, x.kind), (shared, x.shared)
        agrees = all(given in (None, fixed) for given, fixed in options)
        if y is not None or weights is not None or not agrees:
            raise ValueError(f"{x} fixes the labels, the weights and the kind; leave those out.")
        stats, problem = x, Classifier.of(x, prior, class_prior, whiten)
    else:
        if y is None:
            raise TypeError("sample needs the labels y, unless x is the Stats from summarize.")
        covariance = "full" if covariance is None else covariance
        family_of(covariance)
        rows = Rows.of(x, y, weights, num_classes)
        stats = summarize_rows(rows, covariance, bool(shared))
        problem = Classifier.of(stats, prior, class_prior, whiten, rows)
    return run(key, problem, prior, settings, target_accept_prob, progress_bar, stats.offsets.dtype)


def sample_mixture(
    key: Array,
    x: Data,
    y: Data,
    *,
    num_components: int | Sequence[int],
    prior: Prior | None = None,
    num_classes: int | None = None,
    covariance: KindLike = "full",
    shared: Sharing = False,
    class_prior: Data | Distribution | None = None,
    mixing_prior: Data | Distribution = MIXING_CONCENTRATION,
    weights: Data | None = None,
    init: Mixture | Data | None = None,
    num_warmup: int = 500,
    num_draws: int = 1000,
    num_chains: int = 4,
    target_accept_prob: Data = 0.9,
    max_tree_depth: int = 10,
    whiten: bool | None = None,
    progress_bar: bool = True,
) -> tuple[Mixture, Info]:
    """Posterior draws of `mixture_model` by NUTS, with every chain started near an EM fit.

    `info` checks only what label switching leaves alone: each class's mean, standard deviations
    and sorted weights, its log-density at the centres of the EM components, and the
    log-likelihood. It cannot tell of a mode that EM and the chains never reached. The options
    that are not listed here are those of `sample`.

    Args:
        num_components: M, or a count for each class.
        prior: on every component alike.
        shared: False, `"class"` or True, as in `fit_mixture`.
        mixing_prior: the concentration of a symmetric Dirichlet, or a distribution over `(K, M)`.
        init: where EM starts, as in `fit_mixture`; by default, from k-means++.

    Returns:
        A `Mixture` with leading axes (chain, draw), and the diagnostics.
    """
    schedule = Schedule.of(num_warmup, num_draws, num_chains, progress_bar)
    settings = Settings.of(schedule, max_tree_depth, target_accept_prob)
    family_of(covariance)
    rows, sizes = mixture.labelled_rows(x, y, weights, num_classes, num_components)
    mixture.check_mixture_priors(prior, class_prior, mixing_prior, mixture.Layout(sizes, shared))
    start_key, chain_key = jax.random.split(key)
    with warnings.catch_warnings():
        # The fit is only a start, and the priors rule out what these warn of.
        for category in (CollapseWarning, ConvergenceWarning, FallbackWarning, FewRowsWarning):
            warnings.simplefilter("ignore", category)
        start, _ = fit_mixture(
            start_key,
            x,
            y,
            num_components=sizes,
            num_classes=rows.num_classes,
            covariance=covariance,
            shared=shared,
            weights=weights,
            init=init,
        )
    problem = mixture.MixtureClassifier.of(
        rows, start, sizes, prior, class_prior, mixing_prior, whiten
    )
    return run(chain_key, problem, prior, settings, target_accept_prob, progress_bar, rows.dtype)
