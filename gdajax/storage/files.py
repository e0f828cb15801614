"""Writing and reading the file."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from gdajax._base.archives import File, FormatError, read_archive, write_archive
from gdajax._base.programs import is_traced
from gdajax.fitting.precision import to_float32
from gdajax.fitting.stats import Stats
from gdajax.models import Model
from gdajax.simulate.results import Study
from gdajax.simulate.saving import save_study, unpack_study
from gdajax.storage.schema import WHOLE, pack, refuse_setting, unpack


def save(path: File, model: Model | Stats | Study) -> None:
    """Write a study, or a model or `Stats` with any batch axes and names, to one `.npz` file.

    The name is used as given. The file appears whole or not at all, so a failure leaves an earlier
    file as it was. `path` may also be a binary file object.

    Example:
        >>> import io, gdajax as gda
        >>> file = io.BytesIO()
        >>> save(file, gda.from_moments([[-1.0], [1.0]], [[1.0]], shared=True))
        >>> load(io.BytesIO(file.getvalue()))
        Params(2 classes, 1 features, covariance='full', shared=True, float32)
    """
    if isinstance(model, Study):
        save_study(path, model)
        return
    if not isinstance(model, WHOLE):
        hint = " An iterative fit returns (model, info)." if isinstance(model, tuple) else ""
        hint = " The path comes first." if isinstance(path, WHOLE) else hint
        hint = " Pass the estimator's model_, or pickle it." if hasattr(model, "fit") else hint
        raise TypeError(f"save takes a gdajax model or Stats, not {type(model).__name__}.{hint}")
    if is_traced(model):
        raise TypeError("save needs values, so it cannot run inside jit, vmap or grad.")
    write_archive(path, *pack(model), refuse_setting)


def load(path: File, *, dtype: DTypeLike | None = None) -> Any:
    """The model, `Stats` or study that `save` wrote, bit for bit. No code in the file is run.

    Args:
        path: a file's name, or a binary file object.
        dtype: float32 or float64, to convert a model's arrays. By default they keep their type.

    Raises:
        FormatError: a ValueError, for a file that is damaged, foreign or from a newer gdajax.
        ValueError: for float64 while JAX is limited to float32.
    """
    if dtype is not None and np.dtype(dtype) not in (np.float32, np.float64):
        raise ValueError(f"dtype must be float32 or float64, not {np.dtype(dtype)}.")
    if isinstance(model := read_archive(path, _content), Study):
        return model
    double = any(leaf.dtype == np.float64 for leaf in jax.tree.leaves(model))
    if dtype is not None and np.dtype(dtype) == np.float32:
        model = to_float32(model) if double else model
    elif (double or dtype is not None) and jax.dtypes.canonicalize_dtype(np.float64) != np.float64:
        raise ValueError(
            "The model would be float64, and JAX is limited to float32. Load and use it under "
            "jax.enable_x64(True), or pass dtype='float32' to round it."
        )
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), model)


def _content(header: dict[str, Any], arrays: Mapping[str, Any]) -> Any:
    if "study" in header:
        return unpack_study(header, arrays)
    if not isinstance(model := unpack(header, arrays), WHOLE):
        raise FormatError("it holds no model")
    return model
