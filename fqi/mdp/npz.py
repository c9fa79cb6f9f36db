"""Reading the .npz format that `MDP.save` writes."""

import warnings
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from fqi.checks import COUNT, unknown_name
from fqi.mdp.record import FORMAT_VERSION, MDP

MAX_UNPACKED_BYTES = 2**31

_REQUIRED = ("state", "action", "next_state", "prob", "reward")
_SCALARS = ("horizon", "discount", "format_version")
_KNOWN = (*_REQUIRED, *_SCALARS, "initial", "features", "state_names", "action_names", "grid_shape")


def read_npz(path: Path) -> MDP:
    """Load an MDP. Every error names the file."""
    try:
        arrays = _read_arrays(path)
        version = COUNT.integer("format_version", arrays.pop("format_version", FORMAT_VERSION))
        if version > FORMAT_VERSION:
            raise ValueError(f"it has format version {version}; upgrade fqi to read it")
        if missing := [name for name in _REQUIRED if name not in arrays]:
            raise ValueError(f"it lacks the arrays {', '.join(missing)}")
        return MDP(**arrays)
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError) as error:
        raise ValueError(f"{path}: it is damaged, or not a .npz file ({error})") from None
    except OSError as error:
        raise ValueError(f"{path}: {error.strerror or error}") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _read_arrays(path: Path) -> dict[str, Any]:
    arrays: dict[str, Any] = {}
    with zipfile.ZipFile(path) as archive:
        size = sum(member.file_size for member in archive.infolist())
        if size > MAX_UNPACKED_BYTES:
            raise ValueError(f"it unpacks to {size:,} bytes; the limit is {MAX_UNPACKED_BYTES:,}")
        for member in archive.namelist():
            name = member.removesuffix(".npy")
            if name not in _KNOWN:
                # A misspelt `initial` or `features` would otherwise change the MDP in silence.
                warnings.warn(
                    f"{path}: ignoring {unknown_name('array', name, _KNOWN)}", stacklevel=4
                )
                continue
            try:
                with archive.open(member) as file:
                    array = np.lib.format.read_array(file, allow_pickle=False)
            except (ValueError, MemoryError, RuntimeError) as error:
                raise ValueError(f"cannot read the array {name}: {error}") from None
            arrays[name] = array.item() if name in _SCALARS and array.size == 1 else array
    return arrays
