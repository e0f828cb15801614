"""The two faces of a covariance structure: matrices to combine, and their factors to score with.

Both hold G matrices at once. G is the number of classes, or 1 when the classes share one.
"""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from gdajax._kernels.arithmetic import weighted_sum
from gdajax._kernels.cholesky import singular_below
from gdajax._kernels.distances import Polynomial, Scorer
from gdajax.covariance.support import Support

# A column is tight if the others explain all but this share of its variance.
TIGHT = 1e-3


class Covariance(ABC):
    """Symmetric positive semi-definite matrices of one structure. They may be singular."""

    correlated: ClassVar[bool]
    """Whether the structure has entries off the diagonal."""

    @abstractmethod
    def variances(self) -> Float[Array, "g d"]:
        """The diagonals."""

    @abstractmethod
    def dense(self) -> Float[Array, "g d d"]:
        """The matrices in full."""

    @abstractmethod
    def apply(self, vectors: Float[Array, "m d"]) -> Float[Array, "g m d"]:
        """Each matrix times each vector."""

    @abstractmethod
    def scaled(self, factors: Float[Array, " g"]) -> Self:
        """Each matrix times its own factor. One matrix is repeated for as many as there are."""

    @abstractmethod
    def plus(self, other: Self) -> Self:
        """The sum with matrices that `scaled` and `pooled` made from the same source."""

    @abstractmethod
    def pooled(self, shares: Float[Array, " g"]) -> Self:
        """One matrix: the weighted sum of them all."""

    @abstractmethod
    def add_diagonal(self, amounts: Float[Array, " g"], variances: Float[Array, " d"]) -> Self:
        """Each matrix plus its amount times diag(variances)."""

    @abstractmethod
    def square_trace(self, inverse_sds: Float[Array, " d"]) -> Float[Array, " g"]:
        """tr((SΣS)²) for S = diag(inverse_sds)."""

    @abstractmethod
    def rescaled(self, scales: Float[Array, " d"]) -> "Covariance":
        """SΣS for S = diag(scales)."""

    @abstractmethod
    def factor(self, support: Support) -> tuple["Factor", Float[Array, " g"]]:
        """Factorise over the kept columns, and give each matrix's largest variance inflation.

        That is infinite where the factorisation fails. The factor is then meaningless but finite.
        """

    def as_variances(self, values: Float[Array, " d"]) -> Float[Array, " d"]:
        """The nearest diagonal to `values` that the structure can hold."""
        return values

    def whole_support(self) -> Support:
        """The support that keeps every column."""
        return Support.whole(self.variances()[0], self.most_independent())

    def most_independent(self) -> int | None:
        """A bound on the rank, or None if no column can be a combination of others."""
        return None

    def may_have_dependence(self, support: Support, deviations: Float[Array, "k d"]) -> Any:
        """A cheap test that is False when a search for dependent columns would be wasted."""
        return jnp.asarray(False)

    def root(self) -> Float[Array, "g m d"]:
        """Rows whose outer products sum to each matrix, if columns can be dependent."""
        raise TypeError(f"A {type(self).__name__} has no dependent columns to search for.")

    def resolution(self) -> Array | float:
        """The least share of a column's variance that can be told from rounding."""
        return singular_below(self.variances().dtype)

    def root_resolution(self) -> Array | float:
        """The same for `root`."""
        return self.resolution()

    def least_ridge(self) -> float:
        """The share of its variances that must be added before a singular matrix factorises.

        It is that of float32 in any type, since a model may be rounded to float32 later.
        """
        return 30 * singular_below(jnp.float32)

    def is_singular(self, inflation: Array) -> Array:
        """Whether these matrices, with this variance inflation, are singular up to rounding."""
        return ~(inflation * self.resolution() < 1)

    def with_root(self) -> "Covariance":
        """The same matrices, in the form whose `factor` copes best with ill-conditioning."""
        return self

    def pooling_exactly(self, exactly: bool) -> Self:
        """The same matrices, set to pool exactly even if that makes them larger, or else not."""
        return self

    def compacted(self) -> "Covariance":
        """The same matrices, in another structure if that is smaller."""
        return self

    def filled(self, empty: Bool[Array, " g"], other: Self) -> Self:
        """With one matrix that `pooled` made in place of the `empty` ones."""
        shares = empty.astype(self.variances().dtype)
        return self.scaled(1 - shares).plus(other.scaled(shares))


class StoredCovariance(Covariance):
    """A structure that is one array of its distinct entries, so that `Stats` can hold it."""

    axes: ClassVar[int]
    """The number of feature axes of one matrix's entries."""
    entries: Array

    @classmethod
    @abstractmethod
    def of(cls, entries: Array, num_features: int) -> Self:
        """From entries `(G, d, d)`, `(G, d)` or `(G,)`, as the structure has them."""

    @classmethod
    def from_products(cls, products: Array) -> Self:
        """From mean outer products `(G, d, d)` if `correlated`, else mean squares `(G, d)`."""
        return cls.of(products, products.shape[-1])

    @classmethod
    def from_rows(cls, rows: Float[Array, "g m d"], weights: Float[Array, "g m"]) -> Self:
        """Σ_i w_i·r_i·r_iᵀ for each group, as far as the structure holds it."""
        return cls.from_products((weights[..., None] * rows * rows).sum(1))

    @classmethod
    def from_variances(cls, variances: Float[Array, "g d"]) -> Self:
        """The nearest matrices to the diagonal ones with these entries."""
        return cls.from_products(jax.vmap(jnp.diag)(variances) if cls.correlated else variances)

    def symmetrised(self) -> tuple[Self, Bool[Array, " g"]]:
        """A user's matrices made symmetric, and whether each was not so, or was not finite."""
        entries, sds = self.entries, jnp.sqrt(jnp.abs(self.variances()))
        wrong = ~jnp.isfinite(entries)
        if self.correlated:
            wrong |= jnp.abs(entries - entries.mT) > 1e-4 * sds[:, :, None] * sds[:, None]
            entries = 0.5 * (entries + entries.mT)
        return self._with(entries), wrong.reshape(len(entries), -1).any(1)

    def _with(self, entries: Array) -> Self:
        return replace(self, entries=entries)  # type: ignore[type-var]

    def _per_matrix(self, values: Array) -> Array:
        return values.reshape(-1, *[1] * self.axes)

    def scaled(self, factors: Array) -> Self:
        return self._with(self.entries * self._per_matrix(factors))

    def plus(self, other: Self) -> Self:
        return self._with(self.entries + other.entries)

    def pooled(self, shares: Array) -> Self:
        return self._with(weighted_sum(shares, self.entries)[None])


class Factor(ABC):
    """Non-singular covariances over the kept columns, ready to score with.

    In `whiten` and `solve`, a leading axis of length 1 meets every matrix.
    """

    support: Support

    @abstractmethod
    def log_det(self) -> Float[Array, " g"]:
        """log|Σ|."""

    @abstractmethod
    def whiten(self, vectors: Float[Array, "#g n d"]) -> Float[Array, "g n d"]:
        """W·v, where WᵀW = Σ⁻¹. Dropped columns give 0."""

    @abstractmethod
    def solve(self, vectors: Float[Array, "#g n d"]) -> Float[Array, "g n d"]:
        """Σ⁻¹·v."""

    @abstractmethod
    def distances(self, means: Float[Array, "g d"]) -> Scorer:
        """A function from rows `(n, d)` to their squared distances `(n, G)` from the means."""

    @abstractmethod
    def distance_cost(self) -> int:
        """The array elements that `distances` holds for each row."""

    @abstractmethod
    def draw(self, key: Array, groups: Int[Array, " n"]) -> Float[Array, "n d"]:
        """A zero-mean draw for each row, with the covariance that `groups` names."""

    @abstractmethod
    def covariance(self) -> Covariance:
        """The matrices over all columns; singular if some were dropped."""

    @abstractmethod
    def condition(self) -> Float[Array, " g"]:
        """The condition numbers with the columns standardised."""

    @abstractmethod
    def of_group(self, group: Int[Array, ""]) -> Self:
        """The factor of one of the matrices."""

    @abstractmethod
    def free(self) -> Any:
        """Arrays in the shapes of the unconstrained coordinates that `moved` takes."""

    @abstractmethod
    def moved(self, free: Any) -> "Factor":
        """A valid factor of this structure for any real coordinates. Zeros give this one."""

    def polynomial(self, means: Float[Array, "g d"]) -> Polynomial | None:
        """`distances` as a polynomial in each column, if the structure has that form."""
        return None

    def refactor(self, support: Support) -> "Factor":
        """The factor of the same matrices over other columns."""
        return self.covariance().factor(support)[0]


def worst_inflation(
    kept: Bool[Array, " d"], usable: Bool[Array, "g d_or_1"], inflation: Array
) -> Array:
    """The inflation `(G,)`, or infinity where a kept column has no usable variance."""
    return jnp.where((usable | ~kept[None]).all(-1), inflation, jnp.inf)


def map_matrices(function: Any, *factors: Factor) -> Factor:
    """Apply a function to the arrays of factors that have one entry for each matrix."""
    own: Any = factors
    arrays = jax.tree.map(function, *(replace(factor, support=None) for factor in own))
    mapped: Factor = replace(arrays, support=factors[0].support)
    return mapped
