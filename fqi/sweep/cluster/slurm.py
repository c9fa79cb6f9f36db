"""A scheduler in this process, and its workers as Slurm jobs, set up by Dask's configuration."""

import math
import shutil
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import dask
from dask_jobqueue.slurm import SLURMCluster, SLURMJob
from distributed import Security, Status

from fqi.checks import COUNT

_GIBIBYTES_PER_CORE = 4
_PRIVATE = "127.0.0.1:0"  # Dask's status pages would otherwise listen on every interface


@contextmanager
def slurm_cluster(workers: int) -> Iterator[tuple[str, Callable[[], None]]]:
    """The scheduler's address, and a function that submits whichever jobs are missing."""
    if not shutil.which("sbatch"):
        raise ValueError("--scheduler slurm needs sbatch; run this on the cluster's login node")
    options = _options()
    refusals: list[str] = []
    announced: set[str] = set()
    try:
        cluster = SLURMCluster(job_cls=_noting_refusals(refusals), **options)
    except (OSError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(f"jobqueue.slurm in Dask's configuration: {error}") from None
    jobs = math.ceil(workers / options["cores"])

    def upkeep() -> None:
        cluster.scale(jobs=jobs)
        if len(refusals) >= jobs:
            raise ValueError(f"Slurm refused a job: {refusals[-1]}")
        for refusal in set(refusals) - announced:
            warnings.warn(f"Slurm refused some of the jobs: {refusal}", stacklevel=1)
            announced.add(refusal)

    with cluster:
        yield cluster.scheduler_address, upkeep


def _noting_refusals(refusals: list[str]) -> type:
    """A class of jobs. Dask's own would only log an error of sbatch, and then fail to close."""

    class Job(SLURMJob):  # type: ignore[misc]
        async def start(self) -> None:
            try:
                await super().start()
            except (OSError, RuntimeError, ValueError) as error:
                refusals.append(str(error).rpartition("stderr:")[2].strip())
                self.status = Status.running  # so that it is not submitted again

        async def close(self) -> None:
            await super().close()
            self.status = Status.closed

    return Job


def _options() -> dict[str, Any]:
    def configured(key: str) -> Any:
        return dask.config.get(f"jobqueue.slurm.{key}", None)

    scheduler = {
        key.replace("-", "_"): x for key, x in (configured("scheduler-options") or {}).items()
    }
    if not (configured("interface") or scheduler.keys() & {"host", "interface"}):
        raise ValueError(
            "--scheduler slurm needs the network that reaches the compute nodes: set "
            "jobqueue.slurm.interface in Dask's configuration, as in "
            "DASK_JOBQUEUE__SLURM__INTERFACE=ib0"
        )
    cores = COUNT.integer("jobqueue.slurm.cores", configured("cores") or 1)
    security = Security()
    return {
        "cores": cores,
        "processes": 1,  # with a thread for each core, as each run gets a process anyway
        "memory": configured("memory") or f"{_GIBIBYTES_PER_CORE * cores}GiB",
        "security": security if security.tls_ca_file else None,
        "silence_logs": "critical",
        "scheduler_options": {"dashboard_address": _PRIVATE} | scheduler,
        "worker_extra_args": [
            *("--dashboard-address", _PRIVATE),
            *(configured("worker-extra-args") or ()),
        ],
    }
