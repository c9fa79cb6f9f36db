"""One run of a sweep, written to its folder."""

import fcntl
import functools
import hashlib
import platform
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fqi import _core
from fqi.logger import DEBUG_FILE, Row
from fqi.run_folder import DONE, FORMAT_VERSION, PARAMS_FILE, RESULT_FILE, read_result, write_json
from fqi.sweep.tasks import Task


@dataclass(frozen=True)
class Outcome:
    """`status` is finished, diverged or failed; or "elsewhere" if another sweep took the run."""

    status: str
    error: str | None = None


@dataclass(frozen=True)
class Job:
    """A task with its folder."""

    task: Task
    folder: Path
    params: dict[str, Any]

    def perform(self, on_row: Callable[[Row], None], *, rerun: bool) -> Outcome:
        """Run, unless another process is doing so or has just done it."""
        start = time.perf_counter()
        try:
            with self._claim() as ours:
                if not ours or (not rerun and read_result(self.folder)["status"] in DONE):
                    return Outcome("elsewhere")
                outcome = self._run(on_row, rerun)
                self._finish(outcome, time.perf_counter() - start)
                return outcome
        except OSError as error:  # of the folder itself, so there is nowhere to record it
            return Outcome("failed", str(error))

    def record_death(self, error: str) -> Outcome:
        """Mark the run as failed, on behalf of a worker that can no longer do so."""
        outcome = Outcome("failed", error)
        with suppress(OSError), self._claim() as ours:
            if ours and read_result(self.folder)["status"] not in DONE:
                write_json(self.folder / PARAMS_FILE, self.params)
                self._finish(outcome, seconds=None)
        return outcome

    def _run(self, on_row: Callable[[Row], None], rerun: bool) -> Outcome:
        (self.folder / RESULT_FILE).unlink(missing_ok=True)
        write_json(self.folder / PARAMS_FILE, self.params)
        try:
            return Outcome(self.task.run(self.folder, on_row, rerun=rerun))
        except Exception as error:
            with (self.folder / DEBUG_FILE).open("a", encoding="utf-8") as log:
                traceback.print_exc(file=log)
            return Outcome("failed", f"{type(error).__name__}: {error}")

    def _finish(self, outcome: Outcome, seconds: float | None) -> None:
        from importlib.metadata import version

        packages = ["fqi", "numpy", "scipy"] + ["torch"] * (self.task.backend == "torch")
        result = {
            "format_version": FORMAT_VERSION,
            "status": outcome.status,
            "error": outcome.error,
            "seconds": seconds,
            "backend": self.task.backend,
            "instruction_set": _core.simd.active(),
            "source_digest": source_digest(),
            "versions": {"python": platform.python_version()} | {p: version(p) for p in packages},
        }
        write_json(self.folder / RESULT_FILE, result)

    @contextmanager
    def _claim(self) -> Iterator[bool]:
        """Try for the folder's lock, which the operating system frees when its holder dies."""
        self.folder.mkdir(exist_ok=True)
        with (self.folder / ".lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                yield False
            else:
                yield True


@functools.cache
def source_digest() -> str:
    """A fingerprint of fqi's own code, the same for a checkout and for its wheel."""
    digest = hashlib.sha256(_core.simd.SOURCE_DIGEST.encode())
    for path in sorted(Path(__file__).parents[1].rglob("[!.]*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]
