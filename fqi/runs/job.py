"""What a job does in its folder. The job itself looks after the lock, the status and failures.

One run of a sweep, and the rules of its folder.

Running a task in a folder, and the result.json that says how it went and what made it.

A lock for each run's folder, which the operating system frees when its holder dies.
"""

import errno
import fcntl
import functools
import hashlib
import platform
import shutil
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Protocol

from fqi import _core
from fqi.logger import DEBUG_FILE, PROGRESS_FILE, Row
from fqi.registry import Part, fresh_plugins
from fqi.run_folder import (
    DAMAGED,
    DONE,
    FORMAT_VERSION,
    PARAMS_FILE,
    RESULT_FILE,
    log_digest,
    read_params,
    read_result,
    run_outputs,
    write_json,
)

Result = dict[str, Any]

LOCK_FILE = ".lock"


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


def run_task(
    task: Task, folder: Path, on_row: Callable[[Row], None], *, rerun: bool, cores: int = 1
) -> Result:
    """Any error makes a failed result, but for a lack of room: that is no fault of the run's."""
    start = time.perf_counter()
    try:
        with fresh_plugins(task.parts):
            status, message = task.run(folder, on_row, rerun=rerun, cores=cores), None
    except Exception as error:
        if cause := lack_of_room(error):
            raise cause from None
        with (folder / DEBUG_FILE).open("a", encoding="utf-8") as log:
            traceback.print_exc(file=log)
        status, message = "failed", f"{type(error).__name__}: {error}"
    result = make_result(task, status, message, time.perf_counter() - start)
    if status in DONE:
        result["log_digest"] = log_digest(folder)
    return result


def make_result(task: Task, status: str, error: str | None, seconds: float | None = None) -> Result:
    from importlib.metadata import version

    packages = ["fqi", "numpy", "scipy", *task.packages]
    return {
        "format_version": FORMAT_VERSION,
        "status": status,
        "error": error,
        "seconds": seconds,
        "backend": task.backend,
        "device": task.device,
        "instruction_set": _core.simd.active(),
        "source_digest": source_digest(),
        "versions": {"python": platform.python_version()} | {p: version(p) for p in packages},
    }


def lack_of_room(error: BaseException | None) -> OSError | None:
    """The full disk, quota or limit on a file's size that lies behind an error, if one does."""
    while error is not None:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            return error
        error = error.__context__
    return None


@functools.cache
def source_digest() -> str:
    """A fingerprint of the code that makes runs, the same for a checkout and for its wheel."""
    digest = hashlib.sha256(_core.simd.SOURCE_DIGEST.encode())
    package = Path(__file__).parents[1]
    for path in sorted(package.rglob("[!.]*.py")):
        if path.relative_to(package).parts[0] not in ("analysis", "cli", "studies"):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


@contextmanager
def locking(folder: Path) -> Iterator[bool]:
    """Hold the folder's lock and give True, or give False if its run is being made."""
    folder.mkdir(exist_ok=True)
    with (folder / LOCK_FILE).open("a+") as file:
        # Only `is_running` takes a shared lock. It is gone in a moment, and must cost no run.
        while not (ours := _take(file, fcntl.LOCK_EX)) and _take(file, fcntl.LOCK_SH):
            fcntl.flock(file, fcntl.LOCK_UN)
            time.sleep(0.01)
        yield ours


def check_locks(out: Path) -> None:
    """Refuse a folder without locks, in which two sweeps could spoil each other's runs."""
    with tempfile.TemporaryFile("w", dir=out) as file:
        try:
            _take(file, fcntl.LOCK_EX)
        except OSError as error:
            raise ValueError(
                f"cannot lock runs in {out}, as its file system has no flock ({error.strerror}); "
                "choose an --out on another, such as a local disk, and copy the runs afterwards, "
                "or have it mounted with locks (on Lustre, the option flock or localflock)"
            ) from None


def is_running(folder: Path) -> bool:
    """Whether some process holds the folder's lock. It writes nothing."""
    try:
        with (folder / LOCK_FILE).open() as file:
            return not _take(file, fcntl.LOCK_SH)
    except OSError:
        return False


def _take(file: IO[str], kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
