"""Making the runs that are missing, and telling the user how that goes."""

import signal
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import fqi
from fqi.cli.options import Options
from fqi.logger import Row, format_row
from fqi.progress_bar import progress_bar
from fqi.run_folder import DAMAGED, DONE, STATUSES
from fqi.sweep import Job, Outcome, run_jobs, source_digest
from fqi.sweep.grid import check_devices
from fqi.sweep.job import Report
from fqi.sweep.locks import check_locks, is_running
from fqi.sweep.signals import handling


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
            from fqi.sweep.cluster.connecting import run_on_cluster

            run_on_cluster(
                options.scheduler, jobs, report, workers=options.workers, rerun=options.rerun
            )
