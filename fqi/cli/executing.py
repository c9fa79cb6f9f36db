"""What the commands that make runs share: the flags that change no result, and the running."""

import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from fqi.checks import COUNT
from fqi.cli.flags import Parser
from fqi.logger import Row, format_row
from fqi.progress_bar import progress_bar
from fqi.run_folder import DONE, read_result
from fqi.sweep import Job, Outcome, run_jobs, source_digest, usable_cores


@dataclass(frozen=True)
class Options:
    """Where and how to make the runs."""

    out: Path
    workers: int
    rerun: bool
    verbose: bool


def add_options(parser: Parser, out: str = "runs") -> None:
    parser.add_argument("--out", type=Path, default=Path(out), help=f"results folder [{out}]")
    parser.add_argument(
        "--workers", type=int, default=usable_cores(), metavar="N", help="processes [one per core]"
    )
    parser.add_argument("--rerun", action="store_true", help="redo finished runs")
    parser.add_argument("--verbose", action="store_true", help="print every row's table")


def take_options(values: dict[str, Any]) -> Options:
    """Remove the options from the parsed flags, which leaves the command's own."""
    given = {field.name: values.pop(field.name) for field in fields(Options)}
    given["workers"] = COUNT.integer("workers", given["workers"])
    return Options(**given | {"out": given["out"].expanduser()})


def execute(jobs: Sequence[Job], options: Options) -> int:
    """Make the runs that are missing, and return the exit code."""
    _check_writable(options.out)
    results = [read_result(job.folder) for job in jobs]
    done = [not options.rerun and result["status"] in DONE for result in results]
    pending = [job for job, skip in zip(jobs, done, strict=True) if not skip]
    print(_headline(jobs, min(options.workers, len(pending)), options.out), flush=True)
    if skipped := [result for result, skip in zip(results, done, strict=True) if skip]:
        print(f"Skipping {_plural(len(skipped), 'finished run')}; --rerun redoes them", flush=True)
    if stale := sum(result.get("source_digest") != source_digest() for result in skipped):
        warnings.warn(f"another version of fqi's code made {stale} of them", stacklevel=1)

    statuses = _run(pending, options, verbose=options.verbose or len(jobs) == 1)
    if statuses["elsewhere"]:
        print(f"Another sweep took {_plural(statuses['elsewhere'], 'run')}")
    return 1 if statuses["failed"] else 0


def _check_writable(out: Path) -> None:
    try:
        out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()
    except OSError as error:
        reason = "it is a file" if out.is_file() else error.strerror
        raise ValueError(f"cannot write to {out}: {reason}; choose another --out") from None


def _headline(jobs: Sequence[Job], workers: int, out: Path) -> str:
    backends = sorted({job.task.backend for job in jobs})
    hint = " (--backend torch is the reference)" if backends == ["fused"] else ""
    crew = f" on {_plural(workers, 'worker')}" if workers else ""
    return f"{_plural(len(jobs), 'run')} in {out}{crew}, backend {' and '.join(backends)}{hint}"


def _plural(count: int, noun: str) -> str:
    return f"{count} {noun}" + "s" * (count != 1)


def _run(jobs: Sequence[Job], options: Options, *, verbose: bool) -> Counter[str]:
    """Perform the jobs under a progress bar, and count their outcomes."""
    from tqdm import tqdm

    statuses: Counter[str] = Counter()
    positions: Counter[Path] = Counter()
    layout = "{desc} |{bar}| {percentage:3.0f}%, {elapsed} elapsed, {remaining} left"
    bar = progress_bar(f"0/{len(jobs)} runs", layout, total=sum(job.task.length for job in jobs))

    def report(job: Job, message: Row | Outcome) -> None:
        if isinstance(message, Outcome):
            statuses[message.status] += 1
            bar.total -= job.task.length - positions[job.folder]  # what it will never do
            bar.set_description_str(f"{statuses.total()}/{len(jobs)} runs", refresh=False)
            if message.error:
                tqdm.write(f"failed: {job.folder}: {message.error}", file=sys.stderr)
            return
        before, positions[job.folder] = positions[job.folder], job.task.position(message)
        bar.update(positions[job.folder] - before)
        if verbose:
            with tqdm.external_write_mode() if sys.stdout.isatty() else nullcontext():
                print(job.folder.name, format_row(message), sep="\n", flush=True)

    with bar:
        run_jobs(jobs, report, workers=options.workers, rerun=options.rerun)
    return statuses
