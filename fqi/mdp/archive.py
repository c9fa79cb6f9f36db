"""The arrays of a .npz file: never through pickle, and never more than the limit."""

import os
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from fqi.files import expand_home, replacing

MAX_UNPACKED_BYTES = 2**31

_HEADER_BYTES = 128  # what NumPy puts before an array of ours


class Archive:
    """An open .npz file."""

    def __init__(self, file: zipfile.ZipFile) -> None:
        self._file = file
        self._members = {m.filename.removesuffix(".npy"): m for m in file.infolist()}
        self.names = list(self._members)

    def read(self, names: Sequence[str]) -> dict[str, NDArray[Any]]:
        """Read these arrays, having checked their size. Integers become int32 where they fit."""
        _check_bytes(sum(self._members[name].file_size for name in names))
        return {name: _narrowed(self._read(name)) for name in names}

    def vector(self, name: str) -> NDArray[Any] | None:
        """An array that nobody asked for, if it is a single row or column of numbers."""
        try:
            with self._file.open(self._members[name]) as file:
                np.lib.format.read_magic(file)
                shape, _, dtype = np.lib.format.read_array_header_1_0(file)
        except (ValueError, RuntimeError, SyntaxError, TokenError, TypeError, LookupError):
            return None
        if not shape or shape[1:] not in ((), (1,)) or dtype.kind not in "biuf":
            return None
        return self.read([name])[name]

    def _read(self, name: str) -> NDArray[Any]:
        member = self._members[name]
        # zipfile stops at the stated size only for these methods, which are the two of NumPy.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise NotImplementedError(f"{name} is not compressed as NumPy does it")
        try:
            with self._file.open(member) as file:
                return np.lib.format.read_array(file, allow_pickle=False)
        except (ValueError, MemoryError, OverflowError, RuntimeError) as error:
            raise ValueError(f"cannot read the array {name}: {error}") from None
        except (SyntaxError, TokenError, TypeError, LookupError):  # NumPy parses it as Python
            raise ValueError(f"cannot read the array {name}: its header is damaged") from None


@contextmanager
def open_archive(path: Path | BinaryIO) -> Iterator[Archive]:
    """Open a .npz file. Damage to it, whenever it shows, raises a ValueError."""
    try:
        with zipfile.ZipFile(path) as file:
            yield Archive(file)
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError) as error:
        raise ValueError(f"it is damaged, or not a .npz file ({error})") from None


def write_archive(path: str | os.PathLike[str], arrays: Mapping[str, Any]) -> None:
    """Write a .npz file, unless it would be too large to read back. A tuple is of names."""
    _check_bytes(sum(_HEADER_BYTES + _bytes_of(values) for values in arrays.values()))
    with replacing(expand_home(path)) as file:
        np.savez_compressed(file, **arrays)


def _bytes_of(values: Any) -> int:
    if isinstance(values, tuple) and isinstance(values[0], str):
        return 4 * len(values) * max(map(len, values))  # NumPy pads each to the longest
    return np.asarray(values).nbytes


def _check_bytes(size: int) -> None:
    if size > MAX_UNPACKED_BYTES:
        raise ValueError(f"the arrays take {size:,} bytes; the limit is {MAX_UNPACKED_BYTES:,}")


def _narrowed(array: NDArray[Any]) -> NDArray[Any]:
    if array.dtype.kind not in "iu" or array.itemsize <= 4 or not array.size:
        return array
    fits = int(array.min()) >= -(2**31) and int(array.max()) < 2**31
    return array.astype(np.int32) if fits else array
