"""The commands that read a folder of runs: `fqi status`, `fqi plot` and `fqi report`."""

import argparse
import re
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from fqi import analysis
from fqi.analysis.folders import Run, find_runs, read_results, read_settings
from fqi.analysis.saving import is_our_figure, may_be_our_figure
from fqi.checks import unknown_name
from fqi.cli.flags import Parser
from fqi.cli.outputs import (
    FIGURES,
    Output,
    add_overwrite,
    begins_with,
    check_nothing_is_lost,
    check_writable,
    user_path,
)
from fqi.files import replacing
from fqi.logger import PROGRESS_FILE
from fqi.run_folder import STATUSES
from fqi.runs.job import is_running

_STATUSES = (*STATUSES, "running")
_SHOWN = 10  # runs of each status

# The flags that each kind of plot reads, beside --where and --out.
_PLOT_KINDS = {
    "curves": ("y", "x", "by", "pool", "statistic"),
    "comparison": ("y", "x", "by", "pool", "statistic", "last"),
    "scatter": ("y", "x", "by", "pool", "last"),
    "error_split": ("by", "pool", "statistic"),
    "grid": ("y", "step", "env"),
}
_PLOT_FLAGS = tuple(dict.fromkeys(flag for flags in _PLOT_KINDS.values() for flag in flags))
_NAME_LENGTH = 200

_is_report = begins_with(r"(?s)<!DOCTYPE html>\n.{0,2000}</style>\n<title>fqi: ")


def status(arguments: Sequence[str]) -> int:
    """Show which runs in a folder are finished, failed, running and so on."""
    parser = _folder_parser("status", status.__doc__)
    parser.add_argument("--verbose", action="store_true", help=f"list more than {_SHOWN} of a kind")
    flags = parser.parse(arguments)
    runs = _runs_by_status(flags.folder)
    counts = ", ".join(f"{len(found)} {status}" for status, found in runs.items())
    print(f"{flags.folder}: {counts}")
    for state, found in runs.items():
        if found:
            limit = len(found) if flags.verbose else _SHOWN
            print(f"\n{state}", *_status_lines(state, found, limit), sep="\n")
    return 0


def plot(arguments: Sequence[str]) -> int:
    """Draw any column of a folder's runs, or one run's grid."""
    flags = _plot_parser().parse(arguments)
    if flags.kind is not None:
        flags.kind = _setting_name(flags.kind, _PLOT_KINDS)
        _check_plot_flags(flags, flags.kind)
    is_grid = flags.kind == "grid"
    runs = _chosen_runs(flags)
    if flags.out:
        output = Output(flags.out, is_our_figure, "out")
    else:
        output = Output(flags.folder / _default_plot_name(flags), may_be_our_figure)
    check_writable(output, (*FIGURES, ".gif") if is_grid else FIGURES)
    inputs = [flags.env, runs[0].params.get("env")]
    check_nothing_is_lost([output], inputs, overwrite=flags.overwrite)
    if is_grid:
        _write_grid(runs, flags, output.path)
    else:
        _write_panels(runs, flags, output.path)
    print(f"Wrote {output.path}")
    return 0


def report(arguments: Sequence[str]) -> int:
    """Write a folder's figures and tables as one HTML page."""
    flags = _writer_parser("report", report.__doc__, "the page [DIR/report.html]").parse(arguments)
    runs = _chosen_runs(flags)
    out = flags.out or flags.folder / "report.html"
    output = Output(out, _is_report, "out" if flags.out else None)
    check_writable(output, (".html", ".htm"))
    check_nothing_is_lost([output], (), overwrite=flags.overwrite)

    from fqi.analysis.report import render_report

    name = " ".join([flags.folder.resolve().name, *flags.where])
    page = render_report(name, runs)
    with replacing(out) as file:
        file.write(page.encode(errors="replace"))
    print(f"Wrote {out}")
    return 0


def _runs_by_status(folder: Path) -> dict[str, dict[Path, str | None]]:
    """The runs of each status, with their errors."""
    runs: dict[str, dict[Path, str | None]] = {status: {} for status in _STATUSES}
    for run in find_runs(folder):
        status = "running" if is_running(run.folder) else str(run.result["status"])
        runs.setdefault(status, {})[run.folder] = run.result.get("error")
    return runs


def _status_lines(status: str, runs: dict[Path, str | None], limit: int) -> Iterator[str]:
    """Runs that share an error come under it, and each error that is shown gets some room."""
    by_error = defaultdict(list)
    for run, error in runs.items():
        by_error[" ".join(str(error or "").split())].append(run)
    commonest = sorted(by_error, key=lambda error: -len(by_error[error]))[:limit]
    per_error = limit if len(runs) <= limit else limit // len(commonest)
    shown = 0
    for error in commonest:
        group = by_error[error]
        indent = "    " if error else "  "
        if error:
            yield f"  {error} ({len(group)})"
        for run in group[:per_error]:
            progress = f"  rows: {_count_rows(run)}" if status in ("unfinished", "running") else ""
            yield f"{indent}{run.resolve().name}{progress}"
            shown += 1
    if shown < len(runs):
        yield f"  and {len(runs) - shown} more; --verbose lists them"


def _count_rows(run: Path) -> int:
    try:
        return max((run / PROGRESS_FILE).read_bytes().count(b"\n") - 1, 0)
    except OSError:
        return 0


def _plot_parser() -> Parser:
    out = ".png, .pdf or .svg; .gif animates a grid [a .png in DIR, named after the flags]"
    parser = _writer_parser("plot", plot.__doc__, out)
    parser.add_argument(
        "--y", metavar="COLUMN", help="of a grid: value, error, weights or policy [the return; all]"
    )
    parser.add_argument("--x", metavar="COLUMN", help="a setting or a log column [the steps]")
    _add_names(parser, "--by", "SETTING", "a line for each value [wscheme or agent]")
    _add_names(parser, "--pool", "SETTING", "average over its values; env makes a single panel")
    parser.add_argument(
        "--kind",
        metavar="NAME",
        help=f"{', '.join(_PLOT_KINDS)} [curves; comparison if --x is a setting]",
    )
    parser.add_argument("--statistic", metavar="NAME", help="mean, or iqm [mean]")
    parser.add_argument("--last", type=int, metavar="N", help="rows in a run's final value [1]")
    parser.add_argument("--step", type=int, metavar="N", help="a grid's snapshot [the run's end]")
    parser.add_argument("--env", metavar="SOURCE", help="a grid's MDP, if it is code or has moved")
    return parser


def _check_plot_flags(flags: argparse.Namespace, kind: str) -> None:
    if kind not in _PLOT_KINDS:
        raise unknown_name("kind", kind, _PLOT_KINDS)
    for flag in _PLOT_FLAGS:
        if getattr(flags, flag) not in (None, []) and flag not in _PLOT_KINDS[kind]:
            readers = " or ".join(name for name, read in _PLOT_KINDS.items() if flag in read)
            raise ValueError(f"--{flag} is not for --kind {kind}; it is for {readers}")


def _default_plot_name(flags: argparse.Namespace) -> str:
    """Never returns.png, which is the sweep's own. A name that is cut short gets a digest."""
    words = ["plot", flags.kind, flags.y, *flags.where, flags.statistic]
    for flag in ("x", "by", "pool", "last", "step"):
        given = getattr(flags, flag)
        listed = given if isinstance(given, list) else [given]
        words += [f"{flag}_{value}" for value in listed if value is not None]
    name = "-".join(re.sub(r"\W+", "_", word) for word in words if word)
    if len(encoded := name.encode()) > _NAME_LENGTH:
        name = f"{encoded[:_NAME_LENGTH].decode(errors='ignore')}-{zlib.crc32(encoded):08x}"
    return f"{name}.png"


def _write_panels(runs: list[Run], flags: argparse.Namespace, out: Path) -> None:
    from fqi.analysis.panels import default_kind
    from fqi.analysis.style import GREY

    results = read_results(runs)
    by = [_setting_name(name, results.columns) for name in flags.by]
    pool = [_setting_name(name, results.columns) for name in flags.pool]
    x = flags.x and _setting_name(flags.x, results.columns)
    _check_plot_flags(flags, flags.kind or default_kind(results, x))
    last = 1 if flags.last is None else flags.last
    average = analysis.Average(statistic=flags.statistic or "mean", pool=pool, last=last)
    figure = analysis.draw_panels(results, flags.y, x=x, by=by, kind=flags.kind, average=average)
    if flags.where:
        only = f"only {', '.join(flags.where)}"
        figure.supxlabel(only, fontsize="x-small", color=GREY, parse_math=False)
    analysis.write_figure(figure, out)


def _write_grid(runs: list[Run], flags: argparse.Namespace, out: Path) -> None:
    if len(runs) > 1:
        raise ValueError(
            f"a grid shows one run, and there are {len(runs):,}; narrow them with --where, "
            f"or name a run's folder, such as {runs[0].folder}"
        )
    folder = runs[0].folder
    y = flags.y or ()
    if out.suffix.lower() != ".gif":
        analysis.write_figure(analysis.draw_grid(folder, y, step=flags.step, env=flags.env), out)
    elif flags.step is None:
        analysis.animate_grid(folder, out, y=y, env=flags.env)
    else:
        raise ValueError("--step picks one snapshot, and a .gif shows them all")


def _folder_parser(command: str, description: str | None) -> Parser:
    parser = Parser(command, description)
    about = "a folder of runs, or one run [runs]"
    parser.usage = "%(prog)s [DIR] [flags]"
    parser.add_argument(
        "folder", nargs="?", default="runs", metavar="DIR", type=user_path, help=about
    )
    return parser


def _writer_parser(command: str, description: str | None, out: str) -> Parser:
    """For a command that writes a file, which `out` describes, about some of the runs."""
    parser = _folder_parser(command, description)
    parser.add_argument("--out", type=user_path, metavar="FILE", help=out)
    add_overwrite(parser)
    _add_names(parser, "--where", "SETTING=A,B", "use only the runs with one of these values")
    return parser


def _add_names(parser: Parser, flag: str, metavar: str, text: str) -> None:
    parser.add_argument(flag, nargs="+", action="extend", default=[], metavar=metavar, help=text)


def _chosen_runs(flags: argparse.Namespace) -> list[Run]:
    """The runs in the folder that meet every `--where`. No log is read."""
    runs = find_runs(flags.folder)
    for condition in flags.where:
        runs = _runs_where(condition, runs)
    return runs


def _runs_where(condition: str, runs: list[Run]) -> list[Run]:
    from fqi.analysis.columns import check_name
    from fqi.analysis.groups import AUTO, label_runs, natural

    name, equals, listed = condition.partition("=")
    if not equals:
        raise ValueError(f"--where {condition}: write SETTING=VALUE, as in arch=4x4,16x16")
    settings = read_settings(runs)
    name = _setting_name(name, settings.columns)
    check_name("setting", name, [*settings.columns, "agent"])
    # A value may be spelled as in a legend or as in params.json, which differ for files.
    labels = label_runs(settings, [name])[name].tolist()
    spellings = []
    for run, label in zip(runs, labels, strict=True):
        names = {_canonical(label or "none"), _canonical(str(run.params.get(name)))}
        if name in run.automatic:
            names.add(AUTO)
        spellings.append(names)
    known = set().union(*spellings)
    # Commas part several values, unless they stand in brackets or the whole is some run's value.
    wanted = [listed] if _canonical(listed) in known else re.split(r",(?![^(\[]*[)\]])", listed)
    for value in wanted:
        if _canonical(value) not in known:
            choices = ", ".join(sorted({label or "none" for label in labels}, key=natural))
            raise ValueError(
                f"--where {condition}: no run has {name} {value!r}; there are {choices}"
            )
    chosen = set(map(_canonical, wanted))
    return [run for run, names in zip(runs, spellings, strict=True) if names & chosen]


def _setting_name(typed: str, known: Collection[str]) -> str:
    """Settings may be spelled like their flags, with `-` for `_`."""
    return typed if typed in known else typed.replace("-", "_")


def _canonical(text: str) -> str | float:
    """So that 5e-3 is 0.005, and true is True."""
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return text.lower() if text.lower() in ("true", "false", "none") else text
