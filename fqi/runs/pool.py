"""Jobs on this machine.

concurrent.futures gives up on every task once one worker dies, and cannot stop a running one. Here
each worker has a pipe of its own: if the worker dies, only its run fails and another takes its
place.

Handling a signal for a while.
"""

import signal
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from multiprocessing.connection import wait

from fqi.logger import Row
from fqi.runs.job import Job, Outcome, Report
from fqi.system import usable_cores
from fqi.worker import Worker, WorkerDied


def run_jobs(jobs: Sequence[Job], report: Report, *, workers: int, rerun: bool) -> None:
    """Perform the jobs, reporting each row and each outcome. No worker outlives the call.

    With fewer jobs than `workers`, each gets a share of the cores that would be idle. Once the disk
    is full, no further job starts.
    """
    waiting, cores = deque(jobs), max(1, min(workers, usable_cores()) // max(1, len(jobs)))
    busy: dict[Worker, Job] = {}

    def attend(worker: Worker, job: Job) -> None:
        if (message := _receive(worker, job)) is None:
            worker.send(partial(job.perform, rerun=rerun, cores=cores))
            return
        report(job, message)
        if isinstance(message, Outcome):
            if message.status == "no room":
                waiting.clear()
            if waiting and not worker.pipe.closed:
                busy[worker] = waiting.popleft()
            else:
                worker.stop()
                del busy[worker]

    try:
        with handling(signal.SIGTSTP, lambda *_: _suspend(busy)):
            while waiting or busy:
                while waiting and len(busy) < workers:
                    busy[Worker()] = waiting.popleft()
                ready = wait([worker.pipe for worker in busy])
                for worker in [worker for worker in busy if worker.pipe in ready]:
                    attend(worker, busy[worker])
    finally:
        for worker in busy:
            worker.stop(grace_seconds=0)


def _receive(worker: Worker, job: Job) -> Row | Outcome | None:
    try:
        return worker.receive()  # type: ignore[no-any-return]
    except WorkerDied as death:
        return job.record_death(str(death))


def _suspend(workers: Collection[Worker]) -> None:
    """Ctrl-Z reaches only this process, so pass it on."""
    for worker in workers:
        worker.send_signal(signal.SIGSTOP)
    signal.raise_signal(signal.SIGSTOP)
    for worker in workers:
        worker.send_signal(signal.SIGCONT)


@contextmanager
def handling(number: int, handler: Callable[..., object]) -> Iterator[None]:
    """A signal that is already handled or ignored, as under nohup, stays as it is."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    if not in_main_thread or signal.getsignal(number) != signal.SIG_DFL:
        yield
        return
    signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, signal.SIG_DFL)
