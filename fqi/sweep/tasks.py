"""What a job does in its folder. The job itself looks after the lock, the status and failures."""

import zipfile
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

import numpy as np

from fqi.files import replacing
from fqi.fitted.plan import Plan
from fqi.fitted.running import execute
from fqi.fitted.snapshots import SnapshotFiles
from fqi.logger import DEBUG_FILE, PROGRESS_FILE, Logger, Row
from fqi.registry import Part
from fqi.run_folder import ARRAYS_FILE


class Task(Protocol):
    """It is pickled, and holds all that a worker needs: the MDP and any plugin's code too."""

    @property
    def backend(self) -> str: ...

    @property
    def device(self) -> str:
        """Where it computes, on the machine that is asked."""

    @property
    def packages(self) -> list[str]:
        """Those beside NumPy and SciPy whose versions matter to it."""

    @property
    def length(self) -> int:
        """The work in a whole run, in any unit."""

    @property
    def parts(self) -> list[Part]:
        """Those that may be plugins."""

    def position(self, row: Row) -> int:
        """How much of `length` is done once this row is logged."""

    def run(self, folder: Path, on_row: Callable[[Row], None], *, rerun: bool, cores: int) -> str:
        """Fill the folder on at most `cores` cores, and return "finished" or "diverged".

        The folder may hold an earlier attempt. With `rerun`, nothing of that may be used.
        """


@dataclass(frozen=True)
class FittedTask:
    """A run of fitted Q-iteration. It always starts from scratch."""

    plan: Plan

    @property
    def backend(self) -> str:
        return self.plan.backend

    @property
    def device(self) -> str:
        return self.plan.settings.device

    @property
    def packages(self) -> list[str]:
        return ["torch"] * (self.backend == "torch")

    @property
    def length(self) -> int:
        return self.plan.settings.iterations

    @property
    def parts(self) -> list[Part]:
        return self.plan.parts

    def position(self, row: Row) -> int:
        return int(row["step"]) + 1

    def run(self, folder: Path, on_row: Callable[[Row], None], *, rerun: bool, cores: int) -> str:
        for name in (PROGRESS_FILE, DEBUG_FILE, ARRAYS_FILE):
            (folder / name).unlink(missing_ok=True)
        plan = replace(self.plan, threads=cores)
        with closing(SnapshotFiles(folder, plan.mdp.rewards.shape)) as snapshots:
            result = execute(plan, Logger(folder), on_row=on_row, on_snapshot=snapshots.add)
            with replacing(folder / ARRAYS_FILE) as file, zipfile.ZipFile(file, "w") as archive:
                for name, array in result._arrays().items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.save(member, array)
                snapshots.move_into(archive)
        return result.status
