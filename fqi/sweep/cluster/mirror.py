"""Keeping a copy of a task's files on another machine."""

import os
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

from fqi.files import replacing
from fqi.run_folder import run_outputs
from fqi.sweep.job import JOB_FILES

_SETTLED_NANOSECONDS = 2 * 10**9  # a file that is younger could change, and keep its time stamp


@dataclass(frozen=True)
class Snapshot:
    """When each of a task's files was written, and the content of those that have changed.

    `removed` has the files that were in an earlier snapshot, and are gone.
    """

    times: dict[str, int] = field(default_factory=dict)
    contents: dict[str, bytes] = field(default_factory=dict)
    removed: frozenset[str] = frozenset()

    def write(self, folder: Path) -> None:
        """Make the folder a copy, but for the user's files. Without room, it stays as it was."""
        with ExitStack() as stack:
            # The oldest is put in place last, so a checkpoint is never ahead of its log.
            for name in sorted(self.contents, key=self.times.__getitem__):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                file = stack.enter_context(replacing(folder / name))
                file.write(self.contents[name])
                file.flush()
                os.utime(file.fileno(), ns=(self.times[name], self.times[name]))
        outputs = {str(path.relative_to(folder)) for path in run_outputs(folder)}
        for name in (outputs | self.removed) - self.times.keys():
            (folder / name).unlink(missing_ok=True)


class Mirror:
    """Takes snapshots of a folder, each with what has changed since the one before.

    Files that were `received` from the other side go back only if they change, since the user may
    be editing some of them there.
    """

    def __init__(self, folder: Path, received: Snapshot | None = None) -> None:
        self._folder = folder
        self._sent: dict[str, tuple[int, int]] = {}
        self._received: dict[str, tuple[int, int]] = {}
        for name in received.contents if received else ():
            status = (folder / name).stat()
            self._received[name] = status.st_mtime_ns, status.st_size
        self._known = set(self._received)

    def snapshot(self) -> Snapshot:
        settled = time.time_ns() - _SETTLED_NANOSECONDS
        stamps, contents = {}, {}
        for name, path in _task_files(self._folder).items():
            with suppress(FileNotFoundError):  # a thread or a child of the task has removed it
                status = path.stat()
                stamp = status.st_mtime_ns, status.st_size
                if stamp not in (self._sent.get(name), self._received.get(name)):
                    contents[name] = path.read_bytes()
                stamps[name] = stamp
        self._sent = {name: stamp for name, stamp in stamps.items() if stamp[0] < settled}
        removed, self._known = frozenset(self._known - stamps.keys()), set(stamps)
        return Snapshot({name: stamp[0] for name, stamp in stamps.items()}, contents, removed)


def _task_files(folder: Path) -> dict[str, Path]:
    paths = {path.relative_to(folder): path for path in folder.rglob("*") if path.is_file()}
    return {str(name): path for name, path in paths.items() if name.parts[0] not in JOB_FILES}
