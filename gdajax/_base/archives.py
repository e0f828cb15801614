"""The container of every saved file: a zip of NumPy arrays with a JSON header."""

import contextlib
import io
import json
import os
import secrets
import shutil
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

type Unpack[T] = Callable[[dict[str, Any], Mapping[str, Any]], T]
VERSION = 2
type File = str | os.PathLike[str] | IO[bytes]

HEADER = "gdajax"
"""The entry that holds the JSON header, as UTF-8 bytes."""
ZIP_START = b"PK\x03\x04"
# What zipfile, NumPy and the decoder raise, between them, on bytes that were cut or changed.
DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, TypeError, ValueError)


class FormatError(ValueError):
    """A file is damaged, is not gdajax's, or comes from a newer version."""


def check_version(header: dict[str, Any]) -> None:
    """Raise if a newer gdajax wrote it."""
    if header["version"] > VERSION:
        raise FormatError(
            f"its format is version {header['version']}, and this gdajax reads up to {VERSION}. "
            "Upgrade gdajax"
        )


def write_archive(
    path: File, header: dict[str, Any], arrays: Mapping[str, Any], encode: Callable[[Any], Any]
) -> None:
    """A file appears whole or not at all. `encode` is given what JSON cannot hold."""
    entries = {
        **arrays,
        HEADER: np.frombuffer(json.dumps(header, default=encode).encode(), np.uint8),
    }
    if isinstance(path, str | os.PathLike):
        with _replacing(path) as file:
            np.savez(file, **entries)
    else:
        np.savez(path, **entries)


def check_writable(path: str | os.PathLike[str]) -> Path:
    """The file that a write to `path` would replace. Raise if there can be none."""
    target = Path(path).resolve()
    if target.exists() and not target.is_file():
        raise OSError(f"{path} is not a regular file.")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"The folder of {path} does not exist.")
    return target


@contextlib.contextmanager
def _replacing(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """A new file that takes the place of `path`, or of what it links to, once it is complete."""
    target = check_writable(path)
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


def read_archive[T](path: File, unpack: Unpack[T]) -> T:
    """`unpack(header, arrays)` of a file. Whatever is wrong with it is a `FormatError`."""
    if isinstance(path, str | os.PathLike):
        with open(path, "rb") as file:
            return _read(file, os.fspath(path), unpack)
    if hasattr(path, "read") and not isinstance(path, io.TextIOBase) and path.seekable():
        return _read(path, "The file", unpack)
    raise TypeError(
        f"load takes a path or a seekable binary file, not a {type(path).__name__}. Open files "
        "with mode 'rb', and wrap bytes in io.BytesIO."
    )


def _check_archive(archive: zipfile.ZipFile, position: int) -> None:
    # NumPy parses an entry's header before the checksum is compared, and may never read that far.
    if (entry := archive.testzip()) is not None:
        raise zipfile.BadZipFile(f"the entry {entry!r} fails its checksum")
    # A zip file is read from its end, so of several archives the last is found.
    if min(entry.header_offset for entry in archive.infolist()) != position:
        raise FormatError("it holds more than one archive. Save each model to a file of its own")


def _read[T](file: IO[bytes], name: str, unpack: Unpack[T]) -> T:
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
            return unpack(json.loads(archive[HEADER].tobytes()), archive)
    except FormatError as error:
        raise FormatError(f"{name} cannot be loaded: {error}.") from None
    except (*DAMAGE, LookupError, AttributeError) as error:
        raise FormatError(f"{name} is truncated or damaged ({error}).") from error
