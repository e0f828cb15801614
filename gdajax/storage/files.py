"""Writing and reading the file."""

import contextlib
import io
import json
import os
import secrets
import shutil
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from gdajax._base.programs import is_traced
from gdajax.fitting.precision import to_float32
from gdajax.fitting.stats import Stats
from gdajax.models import Model
from gdajax.storage.schema import WHOLE, FormatError, pack, refuse_setting, unpack

File: TypeAlias = str | os.PathLike[str] | IO[bytes]

HEADER = "gdajax"
"""The entry that holds the JSON header, as UTF-8 bytes."""
ZIP_START = b"PK\x03\x04"
# What zipfile, NumPy and the decoder raise, between them, on bytes that were cut or changed.
DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, TypeError, ValueError)


def save(path: File, model: Model | Stats) -> None:
    """Write a model or `Stats`, with any batch axes and column names, to one `.npz` file.

    The name is used as given. The file appears whole or not at all, so a failure leaves an earlier
    file as it was. `path` may also be a binary file object.

    Example:
        >>> import io, gdajax as gda
        >>> file = io.BytesIO()
        >>> save(file, gda.from_moments([[-1.0], [1.0]], [[1.0]], shared=True))
        >>> load(io.BytesIO(file.getvalue()))
        Params(2 classes, 1 features, covariance='full', shared=True, float32)
    """
    if not isinstance(model, WHOLE):
        hint = " An iterative fit returns (model, info)." if isinstance(model, tuple) else ""
        hint = " The path comes first." if isinstance(path, WHOLE) else hint
        hint = " Pass the estimator's model_, or pickle it." if hasattr(model, "fit") else hint
        raise TypeError(f"save takes a gdajax model or Stats, not {type(model).__name__}.{hint}")
    if is_traced(model):
        raise TypeError("save needs values, so it cannot run inside jit, vmap or grad.")
    header, arrays = pack(model)
    arrays[HEADER] = np.frombuffer(json.dumps(header, default=refuse_setting).encode(), np.uint8)
    if isinstance(path, str | os.PathLike):
        with _replacing(path) as file:
            np.savez(file, **arrays)
    else:
        np.savez(path, **arrays)


@contextlib.contextmanager
def _replacing(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """A new file that takes the place of `path`, or of what it links to, once it is complete."""
    target = Path(path).resolve()
    if target.exists() and not target.is_file():
        raise OSError(f"{path} is not a regular file.")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"The folder of {path} does not exist.")
    draft = target.with_name(f".gdajax-{secrets.token_hex(8)}.tmp")
    try:
        with open(draft, "xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)


def load(path: File, *, dtype: DTypeLike | None = None) -> Any:
    """The model or `Stats` that `save` wrote, bit for bit. No code in the file is run.

    Args:
        path: a file's name, or a binary file object.
        dtype: float32 or float64, to convert the arrays. By default they keep their type.

    Raises:
        FormatError: a ValueError, for a file that is damaged, foreign or from a newer gdajax.
        ValueError: for float64 while JAX is limited to float32.
    """
    if dtype is not None and np.dtype(dtype) not in (np.float32, np.float64):
        raise ValueError(f"dtype must be float32 or float64, not {np.dtype(dtype)}.")
    if isinstance(path, str | os.PathLike):
        with open(path, "rb") as file:
            model = _read(file, os.fspath(path))
    elif hasattr(path, "read") and not isinstance(path, io.TextIOBase) and path.seekable():
        model = _read(path, "The file")
    else:
        raise TypeError(
            f"load takes a path or a seekable binary file, not a {type(path).__name__}. Open files "
            "with mode 'rb', and wrap bytes in io.BytesIO."
        )
    double = any(leaf.dtype == np.float64 for leaf in jax.tree.leaves(model))
    if dtype is not None and np.dtype(dtype) == np.float32:
        model = to_float32(model) if double else model
    elif (double or dtype is not None) and jax.dtypes.canonicalize_dtype(np.float64) != np.float64:
        raise ValueError(
            "The model would be float64, and JAX is limited to float32. Load and use it under "
            "jax.enable_x64(True), or pass dtype='float32' to round it."
        )
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), model)


def _check_archive(archive: zipfile.ZipFile, position: int) -> None:
    # NumPy parses an entry's header before the checksum is compared, and may never read that far.
    if (entry := archive.testzip()) is not None:
        raise zipfile.BadZipFile(f"the entry {entry!r} fails its checksum")
    # A zip file is read from its end, so of several archives the last is found.
    if min(entry.header_offset for entry in archive.infolist()) != position:
        raise FormatError("it holds more than one archive. Save each model to a file of its own")


def _read(file: IO[bytes], name: str) -> Any:
    position, start = file.tell(), file.read(len(ZIP_START))
    file.seek(position)
    try:
        if not ZIP_START.startswith(start):
            raise FormatError("it is not an .npz file")
        if start != ZIP_START:
            raise EOFError("it is empty, or is being read from its end")
        with np.load(file, allow_pickle=False) as archive:
            _check_archive(archive.zip, position)
            if HEADER not in archive:
                raise FormatError("it is an archive that gdajax.save did not write")
            model = unpack(json.loads(archive[HEADER].tobytes()), archive)
        if not isinstance(model, WHOLE):
            raise FormatError("it holds no model")
    except FormatError as error:
        raise FormatError(f"{name} cannot be loaded: {error}.") from None
    except (*DAMAGE, LookupError, AttributeError) as error:
        raise FormatError(f"{name} is truncated or damaged ({error}).") from error
    return model
