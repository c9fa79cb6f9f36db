"""What a Dask worker does with an order: it starts a process for it, and relays the messages.

A run in Dask's own process would share torch's generator and its plugins' state with other runs,
stall the heartbeat, and take them along when it crashed. It could not be stopped, either.
"""

import pickle
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

from dask.typing import Key
from distributed import Queue, Status, get_worker

from fqi.sweep.cluster.order import Ended, Lost, Message, Order, Started
from fqi.worker import Worker, WorkerDied

_BATCH_SECONDS = 0.25


def host(queue_name: str, pickled_order: bytes, *pieces: bytes) -> None:
    """Put `(key, messages)` on the queue until the run ends, or its sweep no longer wants it."""
    order: Order = pickle.loads(pickled_order)
    key = get_worker().get_current_task()
    with (
        closing(Queue(queue_name, get_worker().client)) as queue,
        tempfile.TemporaryDirectory(dir=get_worker().local_directory) as scratch,
    ):
        queue.put(pickle.dumps((key, [Started()])))
        by_digest = dict(zip(order.parcel.digests, pieces, strict=True))
        work = partial(order.fulfil, by_digest, Path(scratch))
        worker = Worker()
        try:
            worker.send(work)
            while _is_wanted(key):
                batch = list(_receive(worker))
                if over := batch and isinstance(batch[-1], Ended | Lost):
                    worker.stop()
                if batch:
                    queue.put(pickle.dumps((key, batch)))
                if over:
                    break
        finally:
            worker.stop(grace_seconds=0)


def _receive(worker: Worker) -> Iterator[Message]:
    deadline = time.monotonic() + _BATCH_SECONDS
    while (left := deadline - time.monotonic()) > 0 and worker.pipe.poll(left):
        try:
            message = worker.receive()
        except WorkerDied as death:
            message = Lost(str(death))
        if message is not None:
            yield message
        if isinstance(message, Ended | Lost):
            return


def _is_wanted(key: Key) -> bool:
    """Dask only marks a running task as cancelled: on request, or when its client has gone."""
    dask_worker = get_worker()
    task = dask_worker.state.tasks.get(key)
    is_closing = dask_worker.status in (Status.closing, Status.closed, Status.failed)
    return task is not None and task.state != "cancelled" and not is_closing
