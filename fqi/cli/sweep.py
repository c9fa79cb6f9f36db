"""Run fitted Q-iteration for every combination of the settings."""

import dataclasses
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

from fqi.checks import COUNT
from fqi.cli.flags import Parser
from fqi.fitted import Settings
from fqi.logger import Row, format_row
from fqi.progress_bar import progress_bar
from fqi.run_folder import DONE, read_result
from fqi.sweep import Job, Outcome, plan_jobs, run_jobs, source_digest, usable_cores

DEFAULT_GRID: dict[str, Sequence[object]] = {
    "env": ["grid16randomobs", "grid16onehot", "cliffwalk"],
    "seed": [0, 1, 2],
}


def main(arguments: Sequence[str]) -> int:
    values = vars(_parser().parse(arguments))
    out, rerun, verbose = values.pop("out").expanduser(), values.pop("rerun"), values.pop("verbose")
    workers = COUNT.integer("workers", values.pop("workers"))
    if "diagnostic" in values:  # they change no result, so every run gets them all
        values["diagnostic"] = [list(dict.fromkeys(values["diagnostic"]))]
    jobs = plan_jobs(DEFAULT_GRID | values, out)
    _check_writable(out)

    results = [read_result(job.folder) for job in jobs]
    done = [not rerun and result["status"] in DONE for result in results]
    pending = [job for job, skip in zip(jobs, done, strict=True) if not skip]
    print(_headline(jobs, min(workers, len(pending)), out), flush=True)
    if skipped := [result for result, skip in zip(results, done, strict=True) if skip]:
        print(f"Skipping {_plural(len(skipped), 'finished run')}; --rerun redoes them", flush=True)
    if stale := sum(result.get("source_digest") != source_digest() for result in skipped):
        warnings.warn(f"another version of fqi's code made {stale} of them", stacklevel=1)

    statuses = _run(pending, workers=workers, rerun=rerun, verbose=verbose or len(jobs) == 1)
    if statuses["elsewhere"]:
        print(f"Another sweep took {_plural(statuses['elsewhere'], 'run')}")
    _summarise(out)
    return 1 if statuses["failed"] else 0


def _parser() -> Parser:
    parser = Parser("sweep", __doc__)
    parser.add_argument("--out", type=Path, default=Path("runs"), help="results folder [runs]")
    parser.add_argument(
        "--workers", type=int, default=usable_cores(), metavar="N", help="processes [one per core]"
    )
    parser.add_argument("--rerun", action="store_true", help="redo finished runs")
    parser.add_argument("--verbose", action="store_true", help="print every iteration's table")
    parser.add_settings(dataclasses.fields(Settings), DEFAULT_GRID)
    return parser


def _check_writable(out: Path) -> None:
    try:
        out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()
    except OSError as error:
        reason = "it is a file" if out.is_file() else error.strerror
        raise ValueError(f"cannot write to {out}: {reason}; choose another --out") from None


def _headline(jobs: Sequence[Job], workers: int, out: Path) -> str:
    backends = sorted({job.plan.backend for job in jobs})
    hint = " (--backend torch is the reference)" if backends == ["fused"] else ""
    crew = f" on {_plural(workers, 'worker')}" if workers else ""
    return f"{_plural(len(jobs), 'run')} in {out}{crew}, backend {' and '.join(backends)}{hint}"


def _plural(count: int, noun: str) -> str:
    return f"{count} {noun}" + "s" * (count != 1)


def _run(jobs: Sequence[Job], *, workers: int, rerun: bool, verbose: bool) -> Counter[str]:
    """Perform the jobs under a progress bar, and count their outcomes."""
    from tqdm import tqdm

    statuses: Counter[str] = Counter()
    rows_left = {job.folder: job.plan.settings.iterations for job in jobs}
    layout = "{desc} |{bar}| {percentage:3.0f}%, {elapsed} elapsed, {remaining} left"
    bar = progress_bar(f"0/{len(jobs)} runs", layout, total=sum(rows_left.values()))

    def report(job: Job, message: Row | Outcome) -> None:
        if isinstance(message, Outcome):
            statuses[message.status] += 1
            bar.total -= rows_left[job.folder]  # the rows that it will never log
            bar.set_description_str(f"{statuses.total()}/{len(jobs)} runs", refresh=False)
            if message.error:
                tqdm.write(f"failed: {job.folder}: {message.error}", file=sys.stderr)
            return
        rows_left[job.folder] -= 1
        bar.update()
        if verbose:
            with tqdm.external_write_mode() if sys.stdout.isatty() else nullcontext():
                print(job.folder.name, format_row(message), sep="\n", flush=True)

    with bar:
        run_jobs(jobs, report, workers=workers, rerun=rerun)
    return statuses


def _summarise(out: Path) -> None:
    """Sum up every run in the folder, so that a later sweep appears beside the first."""
    from fqi.analysis.figures import write_returns
    from fqi.analysis.grouping import group_runs
    from fqi.analysis.loading import read_runs
    from fqi.analysis.summary import format_summary, write_summary

    groups = group_runs(read_runs(out))
    write_summary(groups, out / "summary.csv")
    print(f"\n{format_summary(groups)}\n")
    print("Returns are means of the last 50 iterations: 0 is a random policy, and 1 the expert.")
    write_returns(groups, out / "returns.png")
    print(f"Wrote {out / 'summary.csv'} and {out / 'returns.png'}")
