"""Spawned workers, one thread each.

concurrent.futures gives up on every task once one worker dies, and cannot stop a running one. Here
each worker has a pipe of its own: if the worker dies, only its run fails and another takes its
place; if the parent dies, the worker exits at its next row.
"""

import multiprocessing
import os
import signal
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, wait

from fqi.logger import Row
from fqi.sweep.job import Job, Outcome

_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)


def run_jobs(
    jobs: Sequence[Job], report: Callable[[Job, Row | Outcome], None], *, workers: int, rerun: bool
) -> None:
    """Perform the jobs, reporting each row and each outcome. No worker outlives the call."""
    waiting = deque(jobs)
    busy: dict[_Worker, Job] = {}
    try:
        while waiting or busy:
            if waiting and len(busy) < workers:
                worker = _Worker(rerun)
                busy[worker] = waiting.popleft()
                continue
            ready = wait([worker.pipe for worker in busy])
            for worker, job in [(w, job) for w, job in busy.items() if w.pipe in ready]:
                message = worker.receive(job)
                if message is None:
                    worker.send(job)
                    continue
                report(job, message)
                if not isinstance(message, Outcome):
                    continue
                if waiting and not worker.pipe.closed:
                    busy[worker] = waiting.popleft()
                else:
                    worker.stop()
                    del busy[worker]
    finally:
        for worker in busy:
            worker.stop(grace_seconds=0)


class _Worker:
    """The parent's end of a worker. The worker sends None for a job, its rows, then an Outcome."""

    def __init__(self, rerun: bool) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, rerun))
        with theirs, _inherited_by_workers():
            self._process.start()

    def send(self, job: Job) -> None:
        with suppress(ConnectionError):  # the next receive reports the death
            self.pipe.send(job)

    def receive(self, job: Job) -> Row | Outcome | None:
        try:
            return self.pipe.recv()  # type: ignore[no-any-return]
        except (EOFError, OSError):
            self.stop()
            code = self._process.exitcode or 0
            cause = signal.strsignal(-code) if code < 0 else f"exit code {code}"
            return job.record_death(f"its worker died ({cause})")

    def stop(self, grace_seconds: float = 5) -> None:
        self.pipe.close()
        self._process.join(grace_seconds)  # an idle worker leaves by itself, flushing its output
        self._process.kill()
        self._process.join()


@contextmanager
def _inherited_by_workers() -> Iterator[None]:
    """One thread, and deafness to Ctrl-C, from a worker's first instruction on."""
    saved = {name: os.environ.get(name) for name in _THREAD_VARIABLES}
    os.environ.update(dict.fromkeys(_THREAD_VARIABLES, "1"))
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        for name, value in saved.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def _serve(pipe: Connection, rerun: bool) -> None:
    def send(message: Row | Outcome | None) -> None:
        try:
            pipe.send(message)
        except ConnectionError:
            raise SystemExit from None  # not an Exception, so the run is left unfinished

    with suppress(EOFError, ConnectionError):
        while True:
            send(None)
            send(pipe.recv().perform(send, rerun=rerun))
