"""The conjugate posterior, which scores rows by its Student-t predictive."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from gdajax._base.pytree import pytree
from gdajax._base.sparse import Sparse
from gdajax._kernels.distances import Scorer
from gdajax._kernels.sparse import Floats
from gdajax.bayes.families import family_of
from gdajax.bayes.priors import Conjugate, Jeffreys, Prior
from gdajax.fitting.stats import Stats
from gdajax.models.student import LocationScale, student_noise
from gdajax.scoring.sparse import TABLES, Independent, student_table


@pytree
class Posterior(LocationScale):
    """The exact posterior under a conjugate prior. Build it with `bayes.fit`.

    As a model it is the posterior predictive: class k is a t distribution with `df[k]` degrees of
    freedom, centre `means[k]` and scale matrix `scales[k]`, or for the diagonal kinds a product of
    univariate ones. `params` holds Ψ/df in place of the covariances. The read-outs also work with
    leading batch axes.
    """

    df: Float[Array, "*batch k"]
    """The predictive's degrees of freedom. The inverse-Wishart has d − 1 more."""
    mean_strength: Float[Array, "*batch k"]
    """κ, in μ_k | Σ ~ N(means[k], Σ/κ_k)."""
    concentration: Float[Array, "*batch k"] | None
    """The Dirichlet's parameters; None if the class prior was given."""
    stats: Stats
    """The statistics of every row so far."""
    prior: Conjugate
    """The prior's numbers, with its defaults filled in."""
    stated: Prior | Jeffreys
    """The prior as it was stated, with its mean measured from `origin`."""

    @property
    def counts(self) -> Float[Array, "*batch k"]:
        """The total weight of each class's rows so far."""
        return self.stats.counts

    @property
    def scales(self) -> Float[Array, "*batch k d d"]:
        """The predictive's scale matrices, Ψ·(κ + 1)/(κ·df), dense."""
        return self.params.covariances * self._spread()[..., None, None]

    def _spread(self) -> Array:
        return 1 + 1 / self.mean_strength

    def scorer(self, *, relative: bool) -> Scorer:
        family, gaussians = family_of(self.kind), self.params.gaussians._replace(rows=self.counts)
        scorer = family.scorer(self.params, self.df, self._spread(), relative=relative)
        return scorer if relative else gaussians.penalised(scorer)

    def scoring_cost(self) -> int:
        return family_of(self.kind).scoring_cost(self.params)

    def draw(self, key: Array, y: Array) -> Array:
        shape = len(y), family_of(self.kind).mixing_width(self.num_features)
        noise = student_noise(key, self.params, jnp.broadcast_to(self.df[y, None], shape), y)
        return self.params.offsets[y] + jnp.sqrt(self._spread())[y, None] * noise


def _sparse_table(posterior: Posterior, x: Sparse, relative: bool) -> Floats | None:
    own, spread = Independent.of(posterior.params, posterior.counts), posterior._spread()
    jointly = family_of(posterior.kind).mixing_width(posterior.num_features) == 1
    return student_table(own, x, relative, posterior.df, spread, jointly=jointly)


TABLES[Posterior] = _sparse_table
