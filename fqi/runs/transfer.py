"""A task packed for another machine, with its large pieces apart so that they travel once.

Keeping a copy of a task's files on another machine.

A run as it is sent to a cluster, and as it is made there. This imports no Dask.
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
from typing import Any

import numpy as np

from fqi.files import replacing
from fqi.logger import Row
from fqi.mdp import MDP
from fqi.run_folder import run_outputs
from fqi.runs.job import JOB_FILES, Result, Task, run_task
from fqi.worker import Send

_LARGE_BYTES = 2**16


@dataclass(frozen=True)
class Parcel:
    """A pickled task, and the digests of its large pieces."""

    pickled: bytes
    digests: list[str]

    def open(self, pieces: Mapping[str, bytes]) -> Task:
        """Unpack the task."""
        loaded = {digest: pickle.loads(pieces[digest]) for digest in self.digests}

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, digest: str) -> Any:
                return loaded[digest]

        return Unpickler(io.BytesIO(self.pickled)).load()  # type: ignore[no-any-return]


class Packer:
    """Packs a sweep's tasks. `pieces` has each MDP, large array and file once, by its digest."""

    def __init__(self) -> None:
        self.pieces: dict[str, bytes] = {}
        self._seen: dict[int, tuple[object, str]] = {}  # holding an object keeps its id its own

    def pack(self, task: Task) -> Parcel:
        digests: dict[str, None] = {}
        digest_of = self._digest_of

        class Pickler(pickle.Pickler):
            def persistent_id(self, thing: object) -> str | None:
                if _is_large(thing):
                    digests[digest := digest_of(thing)] = None
                    return digest
                return None

        Pickler(buffer := io.BytesIO()).dump(task)
        return Parcel(buffer.getvalue(), list(digests))

    def _digest_of(self, thing: object) -> str:
        if id(thing) not in self._seen:
            piece = pickle.dumps(thing)
            digest = hashlib.sha256(piece).hexdigest()
            self.pieces[digest], self._seen[id(thing)] = piece, (thing, digest)
        return self._seen[id(thing)][1]


def _is_large(thing: object) -> bool:
    if isinstance(thing, bytes):
        return len(thing) > _LARGE_BYTES
    return isinstance(thing, MDP) or (isinstance(thing, np.ndarray) and thing.nbytes > _LARGE_BYTES)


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
