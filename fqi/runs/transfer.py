"""What travels between a sweep and a machine that shares no file system with it.

A `RemoteRun` goes out: a packed task, and the files of any earlier attempt. Messages come back: the
rows of its log, updates of its folder, and how it ended. This imports no Dask.
"""

import hashlib
import io
import math
import os
import pickle
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fqi.files import replacing
from fqi.logger import Row
from fqi.mdp import MDP
from fqi.run_folder import run_outputs
from fqi.runs.job import JOB_FILES, Result, Task, run_task
from fqi.worker import Send

_LARGE_BYTES = 2**16
_COPY_PERIOD_SECONDS = 30
_SETTLED_NANOSECONDS = 2 * 10**9  # a file that is younger could change, and keep its time stamp


@dataclass(frozen=True)
class RemoteRun:
    """A task that is sent to another machine, with the files of any earlier attempt."""

    task: "PackedTask"
    files: "FolderUpdate"
    rerun: bool

    def run(self, pieces: Mapping[str, bytes], scratch: Path, send: Send) -> "Ended | Lost":
        """Make the run in a scratch folder, and send back its rows and its files.

        Files are copied while the task waits at a row, so that they fit each other.
        """
        folder = scratch / "run"
        last_copy = -math.inf

        def on_row(row: Row) -> None:
            nonlocal last_copy
            if time.monotonic() - last_copy > _COPY_PERIOD_SECONDS:
                send(watcher.changes())
                last_copy = time.monotonic()
            send(row)

        try:
            folder.mkdir()
            self.files.apply(folder)
            watcher = FolderWatcher(folder, self.files)
            result = run_task(self.task.unpack(pieces), folder, on_row, rerun=self.rerun)
            send(watcher.changes())
        except (OSError, ImportError) as error:  # another machine may do better
            return Lost(f"its worker could not make it ({error})")
        return Ended(result)


@dataclass(frozen=True)
class PackedTask:
    """A pickled task, and the digests of the large pieces that were left out of it."""

    pickled: bytes
    digests: list[str]

    def unpack(self, pieces: Mapping[str, bytes]) -> Task:
        """The task, with its large pieces put back."""
        loaded = {digest: pickle.loads(pieces[digest]) for digest in self.digests}

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, digest: str) -> Any:
                return loaded[digest]

        task: Task = Unpickler(io.BytesIO(self.pickled)).load()
        return task


class Packer:
    """Packs a sweep's tasks. `pieces` has each MDP, large array and file once, by its digest."""

    def __init__(self) -> None:
        self.pieces: dict[str, bytes] = {}
        self._seen: dict[int, tuple[object, str]] = {}  # holding an object keeps its id its own

    def pack(self, task: Task) -> PackedTask:
        """Pickle the task, and keep its large pieces apart, so that each travels only once."""
        digests: list[str] = []
        keep = self._keep

        class Pickler(pickle.Pickler):
            def persistent_id(self, thing: object) -> str | None:
                if not _is_large(thing):
                    return None
                digest = keep(thing)
                if digest not in digests:
                    digests.append(digest)
                return digest

        buffer = io.BytesIO()
        Pickler(buffer).dump(task)
        return PackedTask(buffer.getvalue(), digests)

    def _keep(self, thing: object) -> str:
        """Add it to `pieces`, and return its digest."""
        if id(thing) not in self._seen:
            piece = pickle.dumps(thing)
            digest = hashlib.sha256(piece).hexdigest()
            self.pieces[digest] = piece
            self._seen[id(thing)] = thing, digest
        _, digest = self._seen[id(thing)]
        return digest


@dataclass(frozen=True)
class FolderUpdate:
    """When each of a task's files was written, and the content of those that have changed.

    `removed` has the files that were in an earlier update, and are gone.
    """

    times: dict[str, int] = field(default_factory=dict)
    contents: dict[str, bytes] = field(default_factory=dict)
    removed: frozenset[str] = frozenset()

    def apply(self, folder: Path) -> None:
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


class _Stamp(NamedTuple):
    """What shows that a file has changed."""

    nanoseconds: int
    size: int

    @classmethod
    def of(cls, path: Path) -> "_Stamp":
        status = path.stat()
        return cls(status.st_mtime_ns, status.st_size)


class FolderWatcher:
    """Finds what has changed among a task's files.

    Files that were `received` from the other side go back only if they change, since the user may
    be editing some of them there.
    """

    def __init__(self, folder: Path, received: FolderUpdate | None = None) -> None:
        names = received.contents if received else {}
        self._folder = folder
        self._received = {name: _Stamp.of(folder / name) for name in names}
        self._sent: dict[str, _Stamp] = {}
        self._known = set(names)

    def changes(self) -> FolderUpdate:
        """Those since the last call. The first call has every file that was not received."""
        settled = time.time_ns() - _SETTLED_NANOSECONDS
        stamps, contents = {}, {}
        for name, path in _task_files(self._folder).items():
            with suppress(FileNotFoundError):  # a thread or a child of the task has removed it
                stamp = _Stamp.of(path)
                if stamp not in (self._sent.get(name), self._received.get(name)):
                    contents[name] = path.read_bytes()
                stamps[name] = stamp
        removed = frozenset(self._known - stamps.keys())
        self._known = set(stamps)
        self._sent = {name: stamp for name, stamp in stamps.items() if stamp.nanoseconds < settled}
        times = {name: stamp.nanoseconds for name, stamp in stamps.items()}
        return FolderUpdate(times, contents, removed)


@dataclass(frozen=True)
class Started:
    """A remote run's first message. Rows and updates follow, and then Ended or Lost."""


@dataclass(frozen=True)
class Ended:
    """The run has a result, which may be that it failed."""

    result: Result


@dataclass(frozen=True)
class Lost:
    """The run was cut off by its machine, and may be tried again."""

    reason: str


Message = Started | Row | FolderUpdate | Ended | Lost


def _is_large(thing: object) -> bool:
    if isinstance(thing, bytes):
        return len(thing) > _LARGE_BYTES
    return isinstance(thing, MDP) or (isinstance(thing, np.ndarray) and thing.nbytes > _LARGE_BYTES)


def _task_files(folder: Path) -> dict[str, Path]:
    paths = {path.relative_to(folder): path for path in folder.rglob("*") if path.is_file()}
    return {str(name): path for name, path in paths.items() if name.parts[0] not in JOB_FILES}
