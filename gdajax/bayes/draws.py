"""Parameters from a conjugate posterior: exact draws, the mean and the mode."""

from dataclasses import replace
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from gdajax._base.checks import check_count, check_memory
from gdajax._base.programs import is_traced, jit, jit_with
from gdajax._base.pytree import pytree
from gdajax._kernels.arithmetic import nan_if
from gdajax.bayes.families import family_of
from gdajax.bayes.posterior import Posterior
from gdajax.bayes.priors import Jeffreys, scales_from_rows
from gdajax.bayes.updating import prior_of
from gdajax.covariance import by_group
from gdajax.models import Params, check_model
from gdajax.models.student import log_mean_square
from gdajax.scoring import sampling


def group_df(posterior: Posterior) -> Float[Array, " g"]:
    """The predictive's degrees of freedom for each covariance."""
    return posterior.df[:1] if posterior.shared else posterior.df


def check_room(params: Params, num_draws: int) -> None:
    """Refuse more draws of this model than memory holds."""
    size = sum(leaf.size for leaf in jax.tree.leaves(params))
    check_memory(
        f"{num_draws:,} draws of {params}",
        num_draws * size // 2,
        params.offsets.dtype,
        "Take fewer draws at a time. The conjugate posterior scores rows without any.",
    )


def sample(key: Array, posterior: Posterior, num_draws: int) -> Params:
    """Exact, independent draws of the parameters, as one `Params` with a leading axis.

    Example:
        >>> import gdajax as gda
        >>> posterior = gda.bayes.fit([[-2.0], [0.0], [0.0], [2.0]], [0, 0, 1, 1])
        >>> sample(jax.random.key(0), posterior, 100).means.shape
        (100, 2, 1)
    """
    check_model(posterior, Posterior)
    num_draws = check_count(num_draws, "num_draws")
    check_room(posterior.params, num_draws)
    return _sample(key, posterior, num_draws)


@pytree
class ExactPrior:
    """The prior of a conjugate posterior, as a `Drawable`."""

    posterior: Posterior

    @classmethod
    def of(cls, posterior: Posterior) -> Self | None:
        """None if the prior is improper."""
        return None if isinstance(posterior.stated, Jeffreys) else cls(posterior)

    @property
    def from_rows(self) -> bool:
        return scales_from_rows(self.posterior.stated)

    def draw(self, key: Array) -> Params:
        one: Params = jax.tree.map(lambda leaf: leaf[0], sample(key, prior_of(self.posterior), 1))
        return one


def sample_predictive(
    key: Array, posterior: Posterior, num_draws: int, n: int
) -> tuple[Float[Array, "draws n d"], Int[Array, "draws n"]]:
    """Replicated data sets of `n` rows, each from its own draw of the parameters.

    For the prior predictive, pass `prior_of(posterior)` or `from_prior(...)`. For rows that are
    independent of each other, use `gdajax.sample`.
    """
    parameter_key, row_key = jax.random.split(key)
    draws = sample(parameter_key, posterior, num_draws)
    row_keys = jax.random.split(row_key, num_draws)
    return jax.vmap(lambda key, params: sampling.sample(key, params, n))(row_keys, draws)


@jit_with(2)
def _sample(key: Array, posterior: Posterior, num_draws: int) -> Params:
    params, concentration = posterior.params, posterior.concentration

    def one(key: Array) -> Params:
        keys = jax.random.split(key, 3)
        factor = family_of(params.kind).draw(keys[0], params.factor, group_df(posterior))
        noise = factor.draw(keys[1], jnp.arange(params.num_classes))
        offsets = params.offsets + noise * lax.rsqrt(posterior.mean_strength)[:, None]
        shares = params.class_prior
        if concentration is not None:
            # Weighting by the mean, not the concentration, carries a bad posterior's NaN along.
            shares = jax.nn.softmax(jnp.log(shares) + log_mean_square(keys[2], 2 * concentration))
        return replace(params, offsets=offsets, factor=factor, class_prior=shares, digits=None)

    return jax.vmap(one)(jax.random.split(key, num_draws))


def mean(posterior: Posterior) -> Params:
    """The posterior means of the class means, covariances and class probabilities.

    E[Σ] = Ψ/(df − 2). It exists under the default prior; where df ≤ 2, it is a bad value.
    """
    check_model(posterior, Posterior)
    if not is_traced(posterior.df) and (df := np.asarray(posterior.df)).min() <= 2:
        raise ValueError(
            f"The covariance of class {df.argmin()} has no posterior mean, as its predictive has "
            f"{df.min():g} degrees of freedom and more than 2 are needed. Use bayes.mode."
        )
    return _mean(posterior)


@jit
def _mean(posterior: Posterior) -> Params:
    params, df = posterior.params, group_df(posterior)
    factor = family_of(params.kind).scaled(params.factor, df / (df - 2))
    factor, shares = nan_if((df <= 2).any(), (factor, params.class_prior))
    return replace(params, factor=factor, class_prior=shares)


def mode(posterior: Posterior) -> Params:
    """The joint mode of the posterior density of the means, covariances and class probabilities.

    For QDA, Σ = Ψ/(ν + d + 2). The class probabilities are in proportion to the concentrations
    less 1, or 0 if that is negative; if none is above 1, they are the posterior mean.
    """
    check_model(posterior, Posterior)
    return _mode(posterior)


@jit
def _mode(posterior: Posterior) -> Params:
    params, df, family = posterior.params, group_df(posterior), family_of(posterior.kind)
    means = by_group(jnp.ones_like(posterior.df), params.shared) * family.cells(params.num_features)
    divisors = df + 2 * family.excess(params.factor.support) + 2 + means
    shares = params.class_prior
    if posterior.concentration is not None:
        peaks = jnp.maximum(posterior.concentration - 1, 0)
        peaks = jnp.where((peaks.sum() > 0) & ~jnp.isnan(shares), peaks, shares)
        shares = peaks / peaks.sum()
    return replace(params, factor=family.scaled(params.factor, df / divisors), class_prior=shares)
