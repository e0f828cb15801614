"""The marginal likelihood, for comparing kinds and priors."""

import jax.numpy as jnp
import numpy as np
from jax.scipy.special import xlogy
from jaxtyping import Array, Float

from gdajax._base.arrays import Data, borrow_rows
from gdajax._base.programs import jit
from gdajax._kernels.gamma import log_gamma_ratio
from gdajax.bayes.draws import group_df
from gdajax.bayes.families import family_of
from gdajax.bayes.posterior import Posterior
from gdajax.bayes.priors import Jeffreys, Prior
from gdajax.bayes.updating import fit
from gdajax.covariance import by_group
from gdajax.models import check_model


def log_evidence(posterior: Posterior) -> Float[Array, ""]:
    """log p(x, y): the density of every row so far, with the parameters integrated out.

    It is the sum of each row's log predictive density given the rows before it. It is a density
    over `posterior.kept_features`, so compare only posteriors that keep the same columns, as
    `compare` does. It is sensitive to the prior's strength, which `vmap` can sweep.

    Example:
        >>> import jax, gdajax as gda
        >>> def evidence(strength):
        ...     prior = gda.bayes.Prior(strength=strength)
        ...     return log_evidence(fit([[-2.0], [0.0], [0.0], [2.0]], [0, 0, 1, 1], prior=prior))
        >>> jax.vmap(evidence)(jnp.array([0.1, 1.0, 10.0])).shape
        (3,)
    """
    check_model(posterior, Posterior)
    if isinstance(posterior.stated, Jeffreys):
        raise ValueError("Jeffreys() is improper, so it has no evidence. Use a Prior.")
    return _log_evidence(posterior)


def _log_rising(a: Array, step: Array) -> Array:
    """log Γ(a + step) − log Γ(a)."""
    return log_gamma_ratio(a, step) + step * jnp.log(a)


@jit
def _log_evidence(posterior: Posterior) -> Array:
    prior, counts, family = posterior.prior, posterior.counts, family_of(posterior.kind)
    support, cells = prior.support, family.cells(posterior.num_features)
    width, rows, df = support.size, by_group(counts, posterior.shared), group_df(posterior)
    log_det = posterior.params.factor.log_det()
    prior_log_det = prior.scatter.scaled(cells / prior.df).factor(support)[0].log_det()

    # (ν₀/2)·log|Ψ₀| − (ν/2)·log|Ψ|, arranged so that a strong prior cancels as little as it can.
    growth = log_det - prior_log_det + width * jnp.log1p(cells * rows / prior.df)
    volumes = -(prior.df + family.excess(support)) / (2 * cells) * growth
    volumes -= rows / 2 * (log_det + width * jnp.log(float(np.pi) * df))
    shapes = (prior.df[:, None] + family.ranks(support)[None]) / 2
    rising = _log_rising(shapes, cells * rows[:, None] / 2)
    gammas = jnp.where(support.kept[None], rising, 0) / cells
    means = -width / 2 * jnp.log1p(counts / prior.mean_strength)
    if posterior.concentration is None:
        labels = xlogy(counts, posterior.class_prior).sum()
    else:
        labels = _log_rising(prior.concentration, counts).sum()
        labels -= _log_rising(prior.concentration.sum(), counts.sum())
    return volumes.sum() + gammas.sum() + means.sum() + labels


def compare(
    x: Data,
    y: Data,
    *,
    prior: Prior | None = None,
    num_classes: int | None = None,
    weights: Data | None = None,
) -> dict[tuple[str, bool], float]:
    """The log evidence of the six kinds, best first, keyed by `(covariance, shared)`.

    Columns that the full kinds drop are left out for all six, so that every density is of the same
    data. This call is eager only. A `prior` must suit every kind: its `scale` is a number or None.
    """
    options = {"prior": prior, "num_classes": num_classes, "weights": weights}
    kept = np.asarray(fit(x, y, shared=True, **options).kept_features)  # type: ignore[arg-type]
    if not kept.any():
        raise ValueError("Every column of x is constant, so there is nothing to compare.")
    if not kept.all():
        if np.ndim(getattr(prior, "mean", 0)):
            raise ValueError(f"Remove the redundant columns {np.flatnonzero(~kept)} from x first.")
        x = borrow_rows(x)[:, np.flatnonzero(kept)]
    evidence = {
        (kind, shared): float(log_evidence(fit(x, y, covariance=kind, shared=shared, **options)))  # type: ignore[arg-type]
        for kind in ("full", "diagonal", "spherical")
        for shared in (False, True)
    }
    return dict(sorted(evidence.items(), key=lambda item: -item[1]))
