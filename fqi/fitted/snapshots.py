"""Q, its target and the weights at every n-th iteration, written to disk as they come."""

import math
import shutil
import tempfile
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

TABLES = ("q", "target", "sampled_target", "weights")

_MAX_BYTES = 2**33


def check_snapshot_size(iterations: int, every: int, num_pairs: int) -> None:
    """Refuse snapshots that would pass the limit."""
    count = math.ceil(iterations / every) if every else 0
    size = count * len(TABLES) * num_pairs * 8
    if size > _MAX_BYTES:
        raise ValueError(
            f"snapshot_every {every} would keep {size / 2**30:,.1f} GiB in each run, and the limit "
            f"is {_MAX_BYTES // 2**30} GiB; raise it, or lower iterations"
        )


class SnapshotFiles:
    """A file for each of TABLES. They have no names, so a killed run leaves none behind."""

    def __init__(self, folder: Path, shape: tuple[int, ...]) -> None:
        self._shape = shape
        self._steps: list[int] = []
        self._files = {name: tempfile.TemporaryFile(dir=folder) for name in TABLES}  # noqa: SIM115

    def add(self, step: int, tables: dict[str, NDArray[Any]]) -> None:
        self._steps.append(step)
        for name, table in tables.items():
            self._files[name].write(np.ascontiguousarray(table, "<f8").data)

    def move_into(self, archive: zipfile.ZipFile) -> None:
        """Add `snapshot_step`, (K,), and `snapshot_<name>`, (K, S, A), to an open .npz file."""
        if not self._steps:
            return
        with archive.open("snapshot_step.npy", "w") as member:
            np.save(member, self._steps)
        header = {"descr": "<f8", "fortran_order": False, "shape": (len(self._steps), *self._shape)}
        for name, file in self._files.items():
            with file, archive.open(f"snapshot_{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array_header_1_0(member, header)
                file.seek(0)
                shutil.copyfileobj(file, member)

    def close(self) -> None:
        for file in self._files.values():
            file.close()
