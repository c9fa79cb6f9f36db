"""Handing jobs to a cluster as it has room, and writing what comes back into their folders."""

from __future__ import annotations  # Future takes no type argument in older releases of Dask

import pickle
import time
import uuid
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from distributed import Client, Future, KilledWorker, Queue

from fqi.sweep.cluster.entry import make_entry
from fqi.sweep.cluster.mirror import Mirror, Snapshot
from fqi.sweep.cluster.order import Ended, Lost, Message, Order, Started
from fqi.sweep.cluster.parcel import Packer
from fqi.sweep.job import Job, Outcome, Report
from fqi.sweep.results import make_result

_TRIES = 3
_POLL_SECONDS, _CENSUS_SECONDS = 0.05, 1
_DIED = "its Dask worker died"


@dataclass(eq=False)
class _Run:
    """A job whose lock is held. It has a future while it is on the cluster."""

    job: Job
    place: Path
    lock: ExitStack
    rerun: bool
    future: Future[str | None] | None = None
    started: bool = False
    losses: int = 0
    position: int = 0
    furthest_loss: int = 0  # its position

    @property
    def on_last_try(self) -> bool:
        return self.losses == _TRIES - 1

    def withdraw(self) -> None:
        if self.future is not None:
            self.future.release()
        self.future, self.started = None, False


class Dispatcher:
    """A run that loses its worker is sent again, with the files that have come back so far."""

    def __init__(self, client: Client, jobs: Sequence[Job], report: Report, *, rerun: bool) -> None:
        self._client, self._report, self._rerun = client, report, rerun
        self._waiting = deque(jobs)
        self._runs: list[_Run] = []
        self._has_warned = False
        self._entry, self._packer = make_entry(), Packer()
        self._pieces: dict[str, Future[bytes]] = {}
        self._queue = Queue(_new_key("messages"), client)

    def run(self, workers: int, upkeep: Callable[[], None]) -> None:
        """Make up to `workers` runs at a time. Once the disk is full, no further job starts."""
        threads, next_census = 0, 0.0
        try:
            while self._waiting or self._runs:
                if time.monotonic() > next_census:
                    upkeep()
                    threads, next_census = self._count_threads(), time.monotonic() + _CENSUS_SECONDS
                self._fill(min(workers, max(threads, 1)))  # one task wakes an adaptive cluster
                time.sleep(_POLL_SECONDS)
                self._collect()
        finally:
            for run in self._runs:
                run.withdraw()
                run.lock.close()
            self._queue.close()

    def _count_threads(self) -> int:
        threads: int = sum(self._ask(self._client.nthreads).values())
        if not (threads or self._has_warned):
            warnings.warn("the cluster has no workers now; waiting for some", stacklevel=1)
            self._has_warned = True
        return threads

    def _fill(self, room: int) -> None:
        while self._waiting and len(self._runs) < room:
            self._claim(self._waiting.popleft())
        for run in [run for run in self._runs if run.future is None]:
            # Last tries take turns, so that a run that kills its worker takes no other's.
            if not (run.on_last_try and any(x.on_last_try and x.future for x in self._runs)):
                with self._writing(run):
                    self._submit(run)

    def _claim(self, job: Job) -> None:
        lock = ExitStack()
        try:
            place = lock.enter_context(job.claim(rerun=self._rerun))
        except OSError as error:
            self._announce(job, Outcome.of_folder_error(error))
            return
        if place is None:
            lock.close()
            self._announce(job, Outcome("elsewhere"))
        else:
            self._runs.append(_Run(job, place, lock, self._rerun))

    def _submit(self, run: _Run) -> None:
        parcel = self._packer.pack(run.job.task)
        files = Snapshot() if run.rerun else Mirror(run.place).snapshot()
        order, key = pickle.dumps(Order(parcel, files, run.rerun)), _new_key("run")
        pieces = map(self._piece, parcel.digests)
        run.future = self._client.submit(self._entry, self._queue.name, order, *pieces, key=key)

    def _piece(self, digest: str) -> Future[bytes]:
        if digest not in self._pieces or self._pieces[digest].status == "error":
            content = self._packer.pieces[digest]
            self._pieces[digest] = self._client.submit(bytes, content, key=_new_key("data"))
        return self._pieces[digest]

    def _collect(self) -> None:
        sent = {run.future.key: run for run in self._runs if run.future}
        # A task's last message is on the queue before its future is done, so look in this order.
        done = [run for run in sent.values() if run.future and run.future.done()]
        for key, messages in map(pickle.loads, self._ask(lambda: self._queue.get(batch=True))):
            for message in messages:
                if (run := sent.get(key)) and run.future:
                    self._handle(run, message)
        for run in done:
            if run.future:
                self._handle(run, Lost(_why_silent(run.future)))

    def _handle(self, run: _Run, message: Message) -> None:
        if isinstance(message, dict):
            run.position = run.job.task.position(message)
            self._report(run.job, message)
            return
        with self._writing(run):
            match message:
                case Started() if not run.started:
                    run.started = True
                case Started():  # Dask has begun again, but from files that are out of date
                    self._lose(run, _DIED)
                case Lost(reason):
                    self._lose(run, reason)
                case Snapshot():
                    message.write(run.place)
                    run.rerun = False  # nothing of an earlier attempt is left
                case Ended(result):
                    self._end(run, run.job.conclude(run.place, result))

    def _lose(self, run: _Run, reason: str) -> None:
        if run.position > run.furthest_loss:  # a long run may outlast many of Slurm's time limits
            run.furthest_loss, run.losses = run.position, 0
        if run.on_last_try:
            result = make_result(run.job.task, "failed", f"{reason}, {_TRIES} times in a row")
            self._end(run, run.job.conclude(run.place, result))
        else:
            run.withdraw()
            run.losses += 1

    def _end(self, run: _Run, outcome: Outcome) -> None:
        run.withdraw()
        run.lock.close()
        self._runs.remove(run)
        self._announce(run.job, outcome)

    def _announce(self, job: Job, outcome: Outcome) -> None:
        if outcome.status == "no room":
            self._waiting.clear()
        self._report(job, outcome)

    @contextmanager
    def _writing(self, run: _Run) -> Iterator[None]:
        """An error of a run's folder ends only that run."""
        try:
            yield
        except OSError as error:
            if run not in self._runs:  # it came from the report
                raise
            self._end(run, Outcome.of_folder_error(error))

    def _ask(self, question: Callable[[], Any]) -> Any:
        with suppress(OSError, RuntimeError):
            if self._client.status == "running":
                return question()
        raise OSError("lost the Dask scheduler; the same command goes on from the finished runs")


def _why_silent(future: Future[str | None]) -> str:
    """The reason that a task is done although its run is not."""
    if future.cancelled():
        return "the cluster cancelled it"
    if error := future.exception():
        return _DIED if isinstance(error, KilledWorker) else f"Dask failed ({error!r})"
    if problem := future.result():
        raise ValueError(problem)
    return "its Dask worker was closed"


def _new_key(kind: str) -> str:
    return f"fqi_{kind}-{uuid.uuid4().hex}"
