"""A point near the data, from which every mean is measured so that large offsets cost no digits."""

from dataclasses import replace
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float
from numpy.typing import NDArray

from gdajax._base.arrays import AnyArray, Data, borrow_rows, float_type
from gdajax._base.frames import Names, column_names
from gdajax._base.programs import is_traced
from gdajax._base.pytree import map_nodes, pytree, static
from gdajax._base.sparse import Sparse, dense

# A part of the largest weight.
NEGLIGIBLE_WEIGHT = 1e-7


def loses_digits(x: AnyArray | Sparse, dtype: np.dtype[Any]) -> bool:
    """Whether a cast of `x` to the working type would round."""
    if x.dtype.kind in "iu":
        return x.dtype.itemsize >= dtype.itemsize
    return x.dtype.itemsize > dtype.itemsize


def vanishing_below(dtype: Any) -> float:
    """The size under which the differences between values underflow, so that they count as 0."""
    return float(jnp.finfo(dtype).tiny) / float(jnp.finfo(dtype).eps)


def split_digits(x: AnyArray, dtype: np.dtype[Any]) -> tuple[Any, Any]:
    """`x` in the working type, and what that rounded away."""
    with np.errstate(over="ignore", invalid="ignore"):
        high = x.astype(dtype)
        if not loses_digits(x, dtype):
            return high, np.zeros(x.shape, dtype)
        if isinstance(x, np.ndarray):
            return high, (x - high).astype(dtype)
    return high, (x - high.astype(x.dtype)).astype(f"int{8 * x.dtype.itemsize}").astype(dtype)


@pytree
class Origin:
    """The point `high + low`, with twice the digits of its float type, and the column names."""

    high: Float[Array, "*batch d"]
    low: Float[Array, "*batch d"]
    names: Names = static(default=None)

    @classmethod
    def near(
        cls,
        x: AnyArray,
        weights: AnyArray | None = None,
        names: Names = None,
        span: tuple[Any, Any] | None = None,
    ) -> Self:
        """In each column, the median of the first, a middle and the last of the rows that count.

        So it is one of the column's own values, and one wild row cannot drag it away. Nor can any
        number of rows whose weights are negligible. A `span` says where the rows start and stop.
        """
        xp: Any = np if isinstance(x, np.ndarray | Sparse) and not is_traced(weights) else jnp
        dtype = float_type(x)
        if weights is None:
            first, stop = span or (0, len(x))
            rows = (np if span is None else jnp).array([first, (first + stop) // 2, stop - 1])
        else:
            live = xp.asarray(weights)
            live = live if live.dtype == bool else live > NEGLIGIBLE_WEIGHT * live.max()
            first, last = live.argmax(), len(x) - 1 - live[::-1].argmax()
            middle = (live & (xp.arange(len(x)) >= (first + last + 1) // 2)).argmax()
            rows = xp.stack([first, middle, last])
        if isinstance(x, np.ndarray) and xp is jnp:
            highs, lows = (jnp.asarray(part)[rows] for part in split_digits(x, dtype))
        else:
            highs, lows = split_digits(dense(x[rows]), dtype)
        a, b, c = highs
        high = xp.maximum(xp.minimum(a, b), xp.minimum(xp.maximum(a, b), c))
        low = xp.where(high == a, lows[0], xp.where(high == b, lows[1], lows[2]))
        parts = [xp.where(xp.isfinite(high), part, 0) for part in (high, low)]
        high, low = lax.stop_gradient(parts) if xp is jnp else parts
        return cls(high, low, names).portable()

    def portable(self) -> Self:
        """The same point, in parts that keep its digits even if JAX rounds them to float32."""
        if self.high.dtype != np.float64:
            return self
        if isinstance(self.high, np.ndarray):
            fraction, exponent = np.frexp(self.high)
            high = np.ldexp(fraction.astype(np.float32).astype(np.float64), exponent)
        else:
            high = lax.reduce_precision(lax.stop_gradient(self.high), 11, 23)
        return replace(self, high=high, low=(self.high - high) + self.low)

    def on_host(self) -> NDArray[np.float64]:
        """The point with all its digits."""
        return np.asarray(self.high, np.float64) + np.asarray(self.low, np.float64)

    def working_type(self, x: AnyArray | Sparse) -> np.dtype[Any]:
        """The float type in which these rows meet the origin."""
        return np.promote_types(float_type(x), self.high.dtype)

    def centre(self, x: AnyArray, out: NDArray[Any] | None = None) -> Any:
        """x − origin, subtracted before any digit of `x` is lost. A host array gives one, `out`."""
        dtype = self.working_type(x)
        if isinstance(x, np.ndarray) and not is_traced(self):
            point, out = self.on_host(), np.empty(x.shape, dtype) if out is None else out
            with np.errstate(over="ignore", invalid="ignore"):
                return np.subtract(x, point, out=out, casting="same_kind")
        own_high, own_low = (jnp.broadcast_to(part, x.shape) for part in (self.high, self.low))
        if not loses_digits(x, dtype):
            return (x.astype(dtype) - own_high) - own_low
        high, low = split_digits(x, dtype)
        return (high - own_high) + (low - own_low)

    def rebase(self, x: Float[Array, "n d"], old: "Origin | None") -> Float[Array, "n d"]:
        """Rows measured from `old`, or from zero if that is None, as offsets from this origin."""
        rebased: Array = self.centre(x) if old is None else x + old.minus(self)[None]
        return rebased

    def place(self, offsets: Float[Array, "*batch n d"]) -> Float[Array, "*batch n d"]:
        """The points at these offsets, in the user's coordinates."""
        return self.high[..., None, :] + (self.low[..., None, :] + offsets)

    def minus(self, other: "Origin") -> Float[Array, "*batch d"]:
        """What to add to an offset from this origin to measure it from `other`."""
        return (self.high - other.high) + (self.low - other.low)

    def rounding(self, reach: Array | float = 0.0) -> Float[Array, "*batch d"]:
        """A bound on the error with which values within `reach` of the origin are stored."""
        sizes = lax.stop_gradient(jnp.abs(self.high) + reach)
        return 4 * float(jnp.finfo(sizes.dtype).eps) * sizes + vanishing_below(sizes.dtype)

    def column_order(self, names: Names) -> list[int] | None:
        """Where this origin's columns are among `names`; None if they need no reordering."""
        if names is None or self.names is None or names == self.names:
            return None
        missing = [name for name in self.names if name not in names]
        unknown = [name for name in names if name not in self.names]
        if missing or unknown or len(set(names)) < len(names):
            raise ValueError(
                f"The columns of x are not those of the fit: missing {missing[:5]}, unknown "
                f"{unknown[:5]}, and {len(names) - len(set(names))} names repeat."
            )
        return [names.index(name) for name in self.names]

    def in_order(self, x: Data) -> Data:
        """Rows `(n, d)` of these columns; if they are named and in another order, rearranged."""
        order, rows = self.column_order(column_names(x)), borrow_rows(x)
        if rows.shape[1:] != self.high.shape:
            raise ValueError(f"x must have shape (n, {len(self.high)}), not {rows.shape}.")
        return x if order is None else rows[:, np.array(order)]


def with_names[T](tree: T, names: Names) -> T:
    """The same model or statistics, of columns with these names."""
    return map_nodes(Origin, lambda origin: replace(origin, names=names), tree)
