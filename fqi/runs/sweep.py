"""From several values per setting to a checked job for each combination.

A sweep cut into parts, for the tasks of a job array.

Making the runs that are missing, and telling the user how that goes.
"""

import itertools
import math
import re
import signal
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import fqi
from fqi.fields import SEEDS
from fqi.logger import Row, format_row
from fqi.run_folder import DAMAGED, DONE, STATUSES
from fqi.runs.identity import identity
from fqi.runs.job import Job, Outcome, Report, check_locks, is_running, source_digest
from fqi.runs.pool import handling, run_jobs
from fqi.system import progress_bar

MAX_RUNS = 100_000


def check_devices(jobs: Iterable[Job]) -> None:
    """Refuse a device that this machine lacks. Only one other than the CPU imports torch."""
    for device in sorted({job.task.device for job in jobs} - {"cpu"}):
        from fqi.learning.devices import checked_device

        checked_device(device)


def split_product(values: Mapping[str, Sequence[Any]]) -> tuple[list[int], list[dict[str, Any]]]:
    """The seeds that were given, and each way to take one value of every other setting."""
    if (count := math.prod(map(len, values.values()))) > MAX_RUNS:
        raise ValueError(f"these settings make {count:,} runs, and the limit is {MAX_RUNS:,}")
    others = {name: values[name] for name in values if name != "seed"}
    seeds = [SEEDS.integer("seed", seed) for seed in values.get("seed", ())]
    return seeds, [dict(zip(others, x, strict=True)) for x in itertools.product(*others.values())]


@dataclass(frozen=True)
class Shard:
    """Part `index` of `count`, counted from 0."""

    index: int
    count: int

    @classmethod
    def parse(cls, text: str) -> "Shard":
        match = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", text)
        if not match or int(match[1]) >= int(match[2]):
            raise ValueError(
                f"shard must be i/n with i from 0 to n - 1, as in 0/4 to 3/4, not {text!r}"
            )
        return cls(int(match[1]), int(match[2]))

    def select(self, jobs: Sequence[Job]) -> list[Job]:
        """Deal the jobs out in the order of their settings.

        Neither the order of the flags nor what is done changes that. Neighbours in it cost about
        the same, and so do the shards.
        """
        in_order = sorted(
            jobs, key=lambda job: (identity(job.params | {"seed": 0}), job.params["seed"])
        )
        ours = {job.folder for job in in_order[self.index :: self.count]}
        return [job for job in jobs if job.folder in ours]

    def __str__(self) -> str:
        return f"{self.index}/{self.count}"


@dataclass(frozen=True)
class Options:
    """Where and how to make the runs. `workers` is the most that are made at once."""

    out: Path
    workers: int
    rerun: bool
    overwrite: bool
    verbose: bool
    dry_run: bool
    shard: Shard | None
    scheduler: str | None

    @property
    def makes_all(self) -> bool:
        """Whether every run is made, so that there is something whole to sum up afterwards."""
        return not self.dry_run and self.shard is None


def execute(jobs: Sequence[Job], options: Options) -> int:
    """Make the runs that are missing, and return the exit code. A full disk raises an OSError."""
    ours = options.shard.select(jobs) if options.shard else jobs
    results = [job.recorded_result() for job in ours]
    done = [not options.rerun and result["status"] in DONE for result in results]
    pending = [job for job, skip in zip(ours, done, strict=True) if not skip]
    skipped = [result for result, skip in zip(results, done, strict=True) if skip]
    if not options.scheduler:
        check_devices(pending)
    if not options.dry_run:
        _check_writable(options.out)
        check_locks(options.out)

    print(_headline(jobs, len(pending), options), flush=True)
    if options.shard:
        print(f"Shard {options.shard} has {len(ours)} of them", flush=True)
    if options.dry_run:
        print(_census(ours, [result["status"] for result in results]))
        print(f"Would make {_plural(len(pending), 'run')}")
    elif skipped:
        print(f"Skipping {_plural(len(skipped), 'finished run')}; --rerun redoes them", flush=True)
    if edited := sum(map(_is_of_edited_code, skipped)):
        warnings.warn(
            f"fqi's own code has been edited since it made {edited} of them", stacklevel=1
        )
    for job, result in zip(ours, results, strict=True):
        if result["status"] == DAMAGED:
            print(f"Damaged, and to be made again: {job.folder}: {result['error']}", flush=True)
    if options.dry_run:
        return 0
    outcomes = _run(pending, options, verbose=options.verbose or len(jobs) == 1)
    return _exit_code(outcomes, len(pending), options.out)


def count_pending(jobs: Sequence[Job], options: Options) -> int:
    """How many runs `execute` would make."""
    ours = options.shard.select(jobs) if options.shard else jobs
    return sum(options.rerun or job.recorded_result()["status"] not in DONE for job in ours)


def _is_of_edited_code(result: Mapping[str, Any]) -> bool:
    """Another release that changed a run's results has made it another run. An edit has not."""
    is_this_release = result.get("versions", {}).get("fqi") == fqi.__version__
    return is_this_release and result.get("source_digest") != source_digest()


def _check_writable(out: Path) -> None:
    try:
        out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()
    except OSError as error:
        reason = "it is a file" if out.is_file() else error.strerror
        raise ValueError(f"cannot write to {out}: {reason}; choose another --out") from None


def _headline(jobs: Sequence[Job], pending: int, options: Options) -> str:
    backends = sorted({job.task.backend for job in jobs})
    hint = " (--backend torch is the reference)" if backends == ["fused"] else ""
    crew = options.scheduler or _plural(min(options.workers, pending), "worker")
    place = f"{options.out} on {crew}" if pending else options.out
    return f"{_plural(len(jobs), 'run')} in {place}, backend {' and '.join(backends)}{hint}"


def _census(jobs: Sequence[Job], statuses: Sequence[str]) -> str:
    counts = Counter(dict.fromkeys(STATUSES, 0))
    for job, status in zip(jobs, statuses, strict=True):
        if not job.folder.exists():
            counts["not started"] += 1
        else:
            counts["running" if is_running(job.folder) else status] += 1
    return ", ".join(f"{count} {status}" for status, count in counts.items())


def _exit_code(outcomes: Sequence[Outcome], pending: int, out: Path) -> int:
    statuses = Counter(outcome.status for outcome in outcomes)
    if statuses["elsewhere"]:
        print(f"Another sweep took {_plural(statuses['elsewhere'], 'run')}")
    if reasons := [outcome.error for outcome in outcomes if outcome.status == "no room"]:
        left = _plural(pending - len(outcomes) + len(reasons), "run")
        raise OSError(
            f"no room in {out} ({reasons[0]}), with {left} left; "
            "make room, and the same command goes on from the finished runs"
        )
    return 1 if statuses["failed"] else 0


def _plural(count: int, noun: str) -> str:
    return f"{count} {noun}" + "s" * (count != 1)


def _run(jobs: Sequence[Job], options: Options, *, verbose: bool) -> list[Outcome]:
    """Perform the jobs under a progress bar."""
    from tqdm import tqdm

    outcomes: list[Outcome] = []
    positions: Counter[Path] = Counter()
    layout = "{desc} |{bar}| {percentage:3.0f}%, {elapsed} elapsed, {remaining} left"
    bar = progress_bar(f"0/{len(jobs)} runs", layout, total=sum(job.task.length for job in jobs))

    def report(job: Job, message: Row | Outcome) -> None:
        if isinstance(message, Outcome):
            outcomes.append(message)
            bar.total -= job.task.length - positions[job.folder]  # what it will never do
            bar.set_description_str(f"{len(outcomes)}/{len(jobs)} runs", refresh=False)
            if message.status == "failed":
                tqdm.write(f"failed: {job.folder}: {message.error}", file=sys.stderr)
            return
        before, positions[job.folder] = positions[job.folder], job.task.position(message)
        if not before:  # a run may have resumed, so its first row says nothing of the speed
            bar.initial += positions[job.folder]
        bar.update(positions[job.folder] - before)
        if verbose:
            with tqdm.external_write_mode() if sys.stdout.isatty() else nullcontext():
                print(job.folder.name, format_row(message), sep="\n", flush=True)

    def warn(*warning: Any, show: Any = warnings.showwarning) -> None:
        with tqdm.external_write_mode(sys.stderr):
            show(*warning)

    with bar, warnings.catch_warnings():
        warnings.showwarning = warn  # type: ignore[assignment]
        _perform(jobs, report, options)
    return outcomes


def _perform(jobs: Sequence[Job], report: Report, options: Options) -> None:
    """Here or on a cluster. SIGTERM and SIGHUP do what Ctrl-C does."""
    interrupt = signal.default_int_handler
    with handling(signal.SIGTERM, interrupt), handling(signal.SIGHUP, interrupt):
        if options.scheduler is None:
            run_jobs(jobs, report, workers=options.workers, rerun=options.rerun)
        elif jobs:
            from fqi.runs.cluster import run_on_cluster

            run_on_cluster(
                options.scheduler, jobs, report, workers=options.workers, rerun=options.rerun
            )
