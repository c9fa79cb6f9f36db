"""A process whose libraries keep to one thread, and that nothing outlives.

It leads a process group, so that whatever a run starts is ended with it, and Ctrl-C reaches only
its parent. Its standard input is a lifeline: nothing is sent there, and it closes when the parent
dies. `multiprocessing` could start it neither from a thread nor from one of Dask's daemons.
"""

import fcntl
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any

Send = Callable[[Any], None]

_MAIN = "import sys; from fqi.worker import serve; serve(int(sys.argv[1]))"
_ONE_THREAD = dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"), "1"
)


class WorkerDied(Exception):
    """Its one argument says of what."""

    def __str__(self) -> str:
        return f"its worker died ({self.args[0]})"


class Worker:
    """The parent's end. The worker sends None for work, the work's messages, then its answer."""

    def __init__(self) -> None:
        environment = os.environ | _ONE_THREAD | {"PYTHONPATH": os.pathsep.join(sys.path)}
        # Dask sets this for its workers. It makes malloc hand back every large array that is freed.
        environment.pop("MALLOC_TRIM_THRESHOLD_", None)
        self.pipe, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _MAIN, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                process_group=0,
                env=environment,
            )

    def send(self, message: object) -> None:
        """Work, which is called with the Parent; or an answer that the work waits for."""
        with suppress(ConnectionError):  # the next receive reports the death
            self.pipe.send(message)

    def receive(self) -> Any:
        """The next message. If the worker has died, this raises WorkerDied."""
        try:
            return self.pipe.recv()
        except (EOFError, OSError):
            self.stop()
            code = self._process.returncode
            cause = signal.strsignal(-code) if code < 0 else f"exit code {code}"
            raise WorkerDied(cause) from None

    def send_signal(self, number: int) -> None:
        """To the worker, and to all that it started."""
        with suppress(ProcessLookupError, PermissionError):  # macOS has the latter for zombies
            os.killpg(self._process.pid, number)

    def stop(self, grace_seconds: float = 5) -> None:
        """End the worker and all that it started, after it has had this long to leave."""
        if self.pipe.closed and self._process.returncode is not None:
            return
        self.pipe.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(grace_seconds)  # an idle one leaves by itself, flushing its output
        self.send_signal(signal.SIGKILL)
        self._process.communicate()


class Parent:
    """The worker's end. Calling it sends a message. The worker leaves once the pipe is closed."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe

    def __call__(self, message: object) -> None:
        try:
            self._pipe.send(message)
        except ConnectionError:
            raise SystemExit from None  # not an Exception, so the run is left unfinished

    def receive(self) -> Any:
        """Wait for the parent's next message."""
        try:
            return self._pipe.recv()
        except (EOFError, ConnectionError):
            raise SystemExit from None


def serve(descriptor: int) -> None:
    """The worker's whole life: it asks for work, does it, and answers."""
    _die_with_parent()
    pipe = Connection(descriptor)
    os.set_inheritable(descriptor, False)  # a child that held it would hide this process's death
    os.register_at_fork(after_in_child=pipe.close)
    parent = Parent(pipe)
    while True:
        parent(None)
        work = parent.receive()
        answer = work(parent)
        parent(answer)


def _die_with_parent() -> None:
    lifeline = os.dup(0)
    with open(os.devnull) as nothing:  # noqa: PTH123
        os.dup2(nothing.fileno(), 0)

    def watch() -> None:
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()
    if sys.platform == "linux":  # the kernel can do the same, even while a run holds the GIL
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
