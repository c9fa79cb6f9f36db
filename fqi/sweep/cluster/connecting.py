"""From `--scheduler` to a client of a cluster that can make runs."""

import logging
import resource
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

import dask
from distributed import Client
from distributed.utils import silence_logging_cmgr

from fqi.sweep.cluster.dispatch import Dispatcher
from fqi.sweep.cluster.entry import make_entry
from fqi.sweep.job import Job, Report


def run_on_cluster(
    scheduler: str, jobs: Sequence[Job], report: Report, *, workers: int, rerun: bool
) -> None:
    """Perform up to `workers` jobs at a time on a cluster. No run outlives the call."""
    with suppress(ValueError, OSError):  # each run in flight holds its lock file open
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    # MDPs go inside tasks on purpose: scattered data would be lost with the worker that held it.
    quiet = {"distributed.admin.large-graph-warning-threshold": "1PB"}
    with (
        dask.config.set(quiet),
        silence_logging_cmgr(logging.CRITICAL),  # Dask logs tracebacks of what is reported here
        _connected(scheduler, min(workers, len(jobs))) as (client, upkeep),
    ):
        Dispatcher(client, jobs, report, rerun=rerun).run(workers, upkeep)


@contextmanager
def _connected(scheduler: str, workers: int) -> Iterator[tuple[Client, Callable[[], None]]]:
    """A client, and what to call now and then to keep its cluster at strength."""
    with ExitStack() as stack:
        upkeep: Callable[[], None] = lambda: None  # noqa: E731
        if scheduler == "slurm":
            on_ctrl_c = signal.getsignal(signal.SIGINT)
            from fqi.sweep.cluster.slurm import slurm_cluster

            signal.signal(signal.SIGINT, on_ctrl_c)  # dask-jobqueue's import makes it exit with 0
            scheduler, upkeep = stack.enter_context(slurm_cluster(workers))
        client = stack.enter_context(_client(scheduler))
        for problem in client.run(make_entry(), on_error="ignore").values():
            if problem:
                raise ValueError(problem)
        yield client, upkeep


def _client(address: str) -> Client:
    """Its certificates and its time limit come from Dask's configuration."""
    try:
        return Client(address, set_as_default=False)
    except (OSError, RuntimeError, TypeError, ValueError, ImportError) as error:
        hint = "check the address, that it is running, and any TLS settings in Dask's configuration"
        raise ValueError(f"cannot reach a Dask scheduler at {address} ({error}); {hint}") from None
