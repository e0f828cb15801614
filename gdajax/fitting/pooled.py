"""Class means and one pooled covariance, for methods that read them without factorising it."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array, Float

from gdajax._base.faults import Faults
from gdajax._base.rows import NO_ROWS, Rows
from gdajax._kernels.arithmetic import inverse_sqrt
from gdajax._kernels.cholesky import least_variance
from gdajax.covariance import Covariance, Moments
from gdajax.fitting.ranges import out_of_range, small_columns
from gdajax.fitting.stats import Stats, summarize_rows
from gdajax.fitting.step import Evidence
from gdajax.kinds import kind_of


def pooled_evidence(rows: Rows, *, correlated: bool = True) -> Evidence:
    """What LDA is fitted to. Wide rows stand for their own covariance, so it has no d×d matrix."""
    kind = kind_of("full" if correlated else "diagonal")
    route = kind.route(rows, True)
    stats = summarize_rows(rows, "diagonal" if route else kind.statistics, True)
    return Evidence(stats, kind.statistics, None, route)


class Pooled(NamedTuple):
    """An unbiased estimate, and the factors that standardise its columns."""

    moments: Moments
    scales: Float[Array, " d"]
    """1 over the standard deviations within the classes; 0 for a constant column."""
    flags: dict[str, Array]
    """What is wrong with the statistics, for `Faults.of` and then `report`."""

    @classmethod
    def of(cls, evidence: Evidence) -> Self:
        stats, moments = evidence.stats, evidence.estimates(None, True)[0]
        scale, total = moments.scale, stats.counts.sum()
        flags = {
            "The statistics are not finite, since a row held a bad value.": ~jnp.isfinite(total),
            NO_ROWS: total == 0,
            "{out_of_range}": (~jnp.isfinite(scale) | small_columns(stats, scale)[0]).any(),
        }
        scales = inverse_sqrt(jnp.where(scale < least_variance(scale.dtype), 0, scale))
        return cls(moments, scales, flags)

    def correlations(self) -> Covariance:
        """Within the classes. A column that varies only between them has a zero diagonal entry."""
        return self.moments.pooled().rescaled(self.scales)

    def gaps(self) -> Float[Array, "k d"]:
        """Each class's mean less the mean of all rows, standardised."""
        return (self.moments.offsets - self.moments.centre()[None]) * self.scales[None]

    def effective(self) -> Self:
        """With classes as large as their effective rows, which set the precision of their means."""
        moments = self.moments
        own = moments.replace(counts=moments.rows, row_weight=jnp.sign(moments.row_weight))
        return self._replace(moments=own)


def report(faults: Faults, stats: Stats, rows: Rows | None) -> None:
    """Raise for faults that start with `Pooled.flags`, if they can be read. A bad row is named."""

    def check_rows() -> None:
        if rows is not None:
            rows.check_values()
            if not jnp.isfinite(stats.counts).all():  # Good rows do that only by overflow.
                raise ValueError(out_of_range(stats))

    faults.report(check_rows, out_of_range=lambda _: out_of_range(stats))
