"""One run of a sweep, and the rules of its folder."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fqi.logger import PROGRESS_FILE, Row
from fqi.run_folder import (
    DAMAGED,
    DONE,
    PARAMS_FILE,
    RESULT_FILE,
    log_digest,
    read_params,
    read_result,
    run_outputs,
    write_json,
)
from fqi.sweep.locks import LOCK_FILE, locking
from fqi.sweep.results import Result, lack_of_room, make_result, run_task
from fqi.sweep.tasks import Task

_RERUN_FOLDER, _MOVING_FOLDER = ".rerun", ".moving"
JOB_FILES = (LOCK_FILE, PARAMS_FILE, RESULT_FILE, _RERUN_FOLDER)


@dataclass(frozen=True)
class Outcome:
    """`status` is finished, diverged or failed; or the run is still to be made.

    It is then "elsewhere" if another sweep took it, and "no room" if the disk is full.
    """

    status: str
    error: str | None = None

    @classmethod
    def of_folder_error(cls, error: OSError) -> "Outcome":
        """For an error of the folder itself, which leaves nowhere to record it."""
        if lack_of_room(error):
            return cls("no room", error.strerror)
        return cls("failed", str(error))


@dataclass(frozen=True)
class Job:
    """A task with its folder."""

    task: Task
    folder: Path
    params: dict[str, Any]

    def recorded_result(self) -> Result:
        """What its folder says. A run that has lost its settings is damaged too."""
        result = read_result(self.folder)
        if result["status"] in DONE and read_params(self.folder) is None:
            return result | {"status": DAMAGED, "error": f"its {PARAMS_FILE} cannot be read"}
        return result

    def perform(self, on_row: Callable[[Row], None], *, rerun: bool, cores: int = 1) -> Outcome:
        """Run, unless another process is doing so or has just done it."""
        try:
            with self.claim(rerun=rerun) as place:
                if place is None:
                    return Outcome("elsewhere")
                result = run_task(self.task, place, on_row, rerun=rerun, cores=cores)
                return self.conclude(place, result)
        except OSError as error:
            return Outcome.of_folder_error(error)

    def record_death(self, error: str) -> Outcome:
        """Mark the run as failed, on behalf of a worker that can no longer do so."""
        with suppress(OSError), self.claim(rerun=False) as place:
            if place is not None:
                self.conclude(place, make_result(self.task, "failed", error))
        return Outcome("failed", error)

    @contextmanager
    def claim(self, *, rerun: bool) -> Iterator[Path | None]:
        """Lock the run, and give the place to make it in; None if it is taken or done.

        A finished run is redone in a subfolder, so that it is lost only to a finished one.
        """
        with locking(self.folder) as ours:
            if ours:
                self._finish_replacing()
            status = self.recorded_result()["status"]
            done = status in DONE
            if not ours or (done and not rerun):
                yield None
            elif done:
                _remove(place := self.folder / _RERUN_FOLDER)
                place.mkdir()
                yield place
            else:
                if status == DAMAGED and (log := self.folder / PROGRESS_FILE).exists():
                    # Whoever changed it may want it.
                    log.rename(log.with_stem(f"progress-changed-{log_digest(self.folder)[:6]}"))
                for leftover in [self.folder / RESULT_FILE, *self.folder.rglob(".*.partial")]:
                    _remove(leftover)
                write_json(self.folder / PARAMS_FILE, self.params)
                yield self.folder

    def conclude(self, place: Path, result: Result) -> Outcome:
        """Record the result of what was made in the claimed place."""
        if place == self.folder:
            write_json(place / RESULT_FILE, result)
        elif result["status"] in DONE:
            write_json(self.folder / PARAMS_FILE, self.params)
            write_json(place / RESULT_FILE, result)
            self._finish_replacing()
        else:
            return Outcome("failed", f"{result['error']} (the earlier run is kept)")
        return Outcome(result["status"], result["error"])

    def _finish_replacing(self) -> None:
        """Put a finished rerun in the old run's place, and leave the user's files where they are.

        It needs no room, and may be interrupted.
        """
        rerun, moving = self.folder / _RERUN_FOLDER, self.folder / _MOVING_FOLDER
        if (rerun / RESULT_FILE).exists():
            _remove(self.folder / RESULT_FILE)
            for path in run_outputs(self.folder):
                path.unlink()
            rerun.rename(moving)
        if moving.exists():
            files = [path for path in moving.rglob("*") if not path.is_dir()]
            for path in sorted(files, key=lambda path: path == moving / RESULT_FILE):
                place = self.folder / path.relative_to(moving)
                place.parent.mkdir(parents=True, exist_ok=True)
                path.replace(place)
            shutil.rmtree(moving)


Report = Callable[[Job, Row | Outcome], None]


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
