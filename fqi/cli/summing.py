"""What a command prints and writes once its runs are made."""

from collections.abc import Sequence
from pathlib import Path

from fqi.analysis.saving import is_our_figure, may_be_our_figure, write_figure
from fqi.cli.options import Options
from fqi.cli.outputs import Output, begins_with, check_nothing_is_lost
from fqi.sweep import Job

_SUMMARY_FILE, _FIGURE_FILE = "summary.csv", "returns.png"
_HEADER = r"run,(env,)?(agent,)?(wscheme,)?(arch,)?(seed,)?status,iterations_logged,"


def check_sweep_outputs(outputs: Sequence[Output], jobs: Sequence[Job], options: Options) -> None:
    """Refuse before any run is made, and in a dry run too. A shard writes only its runs."""
    if options.shard is None:
        inputs = {value for job in jobs for value in job.params.values() if isinstance(value, str)}
        check_nothing_is_lost(outputs, inputs, overwrite=options.overwrite)


def summary_files(out: Path) -> list[Output]:
    """What `summarise` writes."""
    return [
        Output(out / _SUMMARY_FILE, begins_with(_HEADER)),
        Output(out / _FIGURE_FILE, _is_our_returns),
    ]


def summarise(out: Path, *, overwrite: bool = False) -> None:
    """Sum up every run in the folder, so that a later sweep appears beside the first."""
    from fqi.analysis.finding import find_runs
    from fqi.analysis.panels import draw_panels
    from fqi.analysis.summary import read_scores, write_summary
    from fqi.analysis.summary_tables import format_summary

    runs = find_runs(out, nested=False)
    results = read_scores(runs)
    print(f"\n{format_summary(results)}")
    check_nothing_is_lost(summary_files(out), (), overwrite=overwrite)  # hours may have passed
    write_figure(draw_panels(results), out / _FIGURE_FILE)
    write_summary(runs, results, out / _SUMMARY_FILE)
    print(f"Wrote {out / _SUMMARY_FILE} and {out / _FIGURE_FILE}")


def _is_our_returns(path: Path) -> bool:
    """fqi 0.1.0 signed no figure. Its summary, which has no column `automatic`, vouches for it."""
    summary, is_of_0_1_0 = path.with_name(_SUMMARY_FILE), begins_with(_HEADER + r"(?!.*automatic)")
    if summary.is_file() and is_of_0_1_0(summary):
        return may_be_our_figure(path)
    return is_our_figure(path)
