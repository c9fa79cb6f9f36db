"""Show which runs in a folder are finished, diverged, failed, unfinished, running or damaged."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from fqi.analysis.finding import find_runs
from fqi.cli.reading import folder_parser
from fqi.logger import PROGRESS_FILE
from fqi.run_folder import STATUSES
from fqi.sweep.locks import is_running

_STATUSES = (*STATUSES, "running")
_SHOWN = 10  # runs of each status


def main(arguments: Sequence[str]) -> int:
    parser = folder_parser("status", __doc__)
    parser.add_argument("--verbose", action="store_true", help=f"list more than {_SHOWN} of a kind")
    flags = parser.parse(arguments)
    runs = _survey(flags.folder)
    counts = ", ".join(f"{len(found)} {status}" for status, found in runs.items())
    print(f"{flags.folder}: {counts}")
    for status, found in runs.items():
        if found:
            limit = len(found) if flags.verbose else _SHOWN
            print(f"\n{status}", *_lines(status, found, limit), sep="\n")
    return 0


def _survey(folder: Path) -> dict[str, dict[Path, str | None]]:
    """The runs of each status, with their errors."""
    runs: dict[str, dict[Path, str | None]] = {status: {} for status in _STATUSES}
    for run in find_runs(folder):
        status = "running" if is_running(run.folder) else str(run.result["status"])
        runs.setdefault(status, {})[run.folder] = run.result.get("error")
    return runs


def _lines(status: str, runs: dict[Path, str | None], limit: int) -> Iterator[str]:
    """Runs that share an error come under it, and each error that is shown gets some room."""
    by_error = defaultdict(list)
    for run, error in runs.items():
        by_error[" ".join(str(error or "").split())].append(run)
    groups = sorted(by_error.items(), key=lambda group: -len(group[1]))[:limit]
    each, shown = limit if len(runs) <= limit else limit // len(groups), 0
    for error, group in groups:
        if error:
            yield f"  {error} ({len(group)})"
        for run in group[:each]:
            progress = f"  rows: {_rows(run)}" if status in ("unfinished", "running") else ""
            yield f"{'    ' if error else '  '}{run.resolve().name}{progress}"
            shown += 1
    if shown < len(runs):
        yield f"  and {len(runs) - shown} more; --verbose lists them"


def _rows(run: Path) -> int:
    try:
        return max((run / PROGRESS_FILE).read_bytes().count(b"\n") - 1, 0)
    except OSError:
        return 0
