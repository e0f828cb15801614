"""From rows to draws by Gibbs sampling, in one call."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from gdajax._base.arrays import Data, on_host
from gdajax._base.checks import POSITIVE, check_flag
from gdajax._base.faults import shows_nan
from gdajax._base.rows import Rows
from gdajax.bayes.augmentation import sweeps
from gdajax.bayes.augmentation.problem import Options, Problem
from gdajax.bayes.chains import Schedule
from gdajax.bayes.diagnostics import Info
from gdajax.bayes.families import family_of
from gdajax.bayes.priors import MIXING_CONCENTRATION, Jeffreys, Prior
from gdajax.bayes.read_outs import Draw
from gdajax.bayes.updating import posterior_of_rows
from gdajax.em.fitting import component_places
from gdajax.em.problem import kind_and_tying, training_rows
from gdajax.em.student import checked_df
from gdajax.fitting.precision import with_enough_digits
from gdajax.kinds import KindLike, structure_of
from gdajax.models import Sharing


def gibbs(
    key: Array,
    x: Data,
    y: Data,
    *,
    num_components: int | Sequence[int] = 1,
    df: Data | None = math.inf,
    labeled: Data | None = None,
    missing: bool | None = None,
    prior: Prior | Jeffreys | None = None,
    num_classes: int | None = None,
    covariance: KindLike = "full",
    shared: Sharing = False,
    class_prior: Data | None = None,
    mixing_prior: Data = MIXING_CONCENTRATION,
    weights: Data | None = None,
    num_warmup: int = 500,
    num_draws: int = 1000,
    num_chains: int = 4,
    progress_bar: bool = True,
) -> tuple[Any, Info]:
    """Posterior draws for mixtures, heavy tails, NaN cells and unlabelled rows, alone or together.

    Each sweep draws what is unknown about the rows, and then the parameters from their conjugate
    posterior. If nothing is unknown, the draws are exact and independent, as `bayes.sample`'s are.
    Under `jit` and `vmap` it is a pure function: there is no bar and no warning, so read
    `info.converged`, and a bad value makes that data set's draws NaN.

    Args:
        key: a random key.
        x: rows `(n, d)`. A NaN cell is taken as missing at random.
        y: labels `(n,)` in 0..K−1.
        num_components: M, or a count for each class.
        df: the degrees of freedom of Student-t classes, one number or `(K,)`. Infinity gives
            Gaussians. With None they are learned: for each class, or once if `shared` is True.
        labeled: `(n,)`, True where the label is known. The other labels may hold anything.
        missing: whether a cell may be NaN. By default `x` is searched, or if it is traced, any cell
            may be. False spares a traced call the work and compilation for that.
        prior: a `bayes.Prior`, which holds for each component of a class. What it leaves out is
            scaled from the completed rows, in the first half of the warm-up.
        num_classes: K. It is needed when the labels are traced.
        covariance: `"full"`, `"diagonal"` or `"spherical"`.
        shared: False, `"class"` or True, as in `fit_mixture`.
        class_prior: `(K,)` known class probabilities, in place of the Dirichlet.
        mixing_prior: the concentration of the Dirichlet on the weights of each class's components.
        weights: `(n,)` whole numbers of copies; if traced, 0 or 1. 0 deletes a row.
        num_warmup: the sweeps that each chain discards.
        num_draws: the draws that each chain keeps.
        num_chains: the chains, which run side by side from different starts.
        progress_bar: whether an eager call shows one.

    Returns:
        A model with leading axes (chain, draw), and the diagnostics. The model is a `Mixture` if
        any class has several components, else a `Student` if `df` is finite, else a `Params`.

    Warns:
        ConvergenceWarning: if `info.converged` is False.

    Example:
        >>> import jax
        >>> x, y = [[-2.0, 0.0], [0.0, 1.0], [0.0, float("nan")], [2.0, 3.0]], [0, 0, 1, 1]
        >>> draws, info = jax.eval_shape(lambda key: gibbs(key, x, y, df=4), jax.random.key(0))
        >>> draws
        Student(2 classes, 2 features, covariance='full', shared=False, float32, batch=(4, 1000))
    """
    schedule = Schedule.of(num_warmup, num_draws, num_chains, progress_bar)
    kind, shared = kind_and_tying(covariance, shared)
    family_of(kind)
    rows, mask = training_rows(x, y, weights, labeled, num_classes)
    sizes = tuple(component_places(num_components, rows.num_classes).sum(1).tolist())
    mixing = POSITIVE.check(mixing_prior, "mixing_prior")
    given = None if df is None else checked_df(df, rows)
    if given is not None and on_host(given) and np.isinf(np.asarray(given)).all():
        given = None
    if mask is not None and on_host(mask) and np.asarray(mask).all():
        mask = None
    holes = _has_holes(rows) if missing is None else check_flag(missing, "missing")
    width = rows.x.shape[1]
    size = rows.num_classes * max(sizes) * (width + width ** structure_of(kind).axes)
    schedule.check_room(size, rows.dtype)

    def independent(rows: Rows) -> tuple[Draw, Info]:
        posterior = posterior_of_rows(rows, prior, kind, shared is True, class_prior)
        return sweeps.independent(key, posterior, schedule)

    def augmented(rows: Rows) -> tuple[Draw, Info]:
        if isinstance(prior, Jeffreys):
            raise ValueError(
                "With anything unknown about the rows, Jeffreys() can give an improper posterior. "
                "Use a bayes.Prior; the default one is proper."
            )
        options = Options(prior, kind, shared, sizes, class_prior, mixing, given, df is None)
        problem = Problem.of(rows.labelled(), mask, holes, options)

        def advance(chains: sweeps.Chains, start: int, stop: int) -> sweeps.Chains:
            return sweeps.advance(chains, problem.table, start, stop, schedule)

        chains = schedule.run(advance, sweeps.begin(key, problem, schedule), progress_bar)
        return sweeps.finish(chains, problem.bad, schedule)

    latent = holes or mask is not None or max(sizes) > 1 or df is None or given is not None
    draws, info = with_enough_digits(augmented if latent else independent, rows)
    if shows_nan(draws.class_prior):
        raise ValueError(
            f"The chains left the range of {rows.dtype}: a cell is too far from the others, or the "
            "prior too vague. Mark such cells as NaN, or raise the prior's strength."
        )
    info.warn_if_poor()
    return draws, info


def _has_holes(rows: Rows) -> bool:
    if not jnp.issubdtype(rows.x.dtype, jnp.floating):
        return False
    return not on_host(rows.x) or bool(np.isnan(np.asarray(rows.x)).any())
