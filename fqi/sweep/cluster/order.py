"""A run as it is sent to a cluster, and as it is made there. This imports no Dask."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from fqi.logger import Row
from fqi.sweep.cluster.mirror import Mirror, Snapshot
from fqi.sweep.cluster.parcel import Parcel
from fqi.sweep.results import Result, run_task
from fqi.worker import Send

_SNAPSHOT_SECONDS = 30


@dataclass(frozen=True)
class Started:
    """An order's first message. Rows and snapshots follow, and then Ended or Lost."""


@dataclass(frozen=True)
class Ended:
    result: Result


@dataclass(frozen=True)
class Lost:
    reason: str


Message = Started | Row | Snapshot | Ended | Lost


@dataclass(frozen=True)
class Order:
    """A task, with the files of any earlier attempt."""

    parcel: Parcel
    files: Snapshot
    rerun: bool

    def fulfil(self, pieces: Mapping[str, bytes], scratch: Path, send: Send) -> Ended | Lost:
        """Snapshots are taken while the task waits at a row, so that its files fit each other."""
        folder, last = scratch / "run", -math.inf

        def on_row(row: Row) -> None:
            nonlocal last
            if time.monotonic() - last > _SNAPSHOT_SECONDS:
                send(mirror.snapshot())
                last = time.monotonic()
            send(row)

        try:
            folder.mkdir()
            self.files.write(folder)
            mirror = Mirror(folder, self.files)
            task = self.parcel.open(pieces)
            result = run_task(task, folder, on_row, rerun=self.rerun)
            send(mirror.snapshot())
        except (OSError, ImportError) as error:  # another machine may do better
            return Lost(f"its worker could not make it ({error})")
        return Ended(result)
