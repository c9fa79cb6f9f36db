"""Draw any column of a folder's runs, or one run's grid."""

import argparse
import re
import zlib
from collections.abc import Sequence
from pathlib import Path

from fqi import analysis
from fqi.analysis.finding import Run
from fqi.analysis.loading import read_results
from fqi.analysis.saving import is_our_figure, may_be_our_figure
from fqi.checks import unknown_name
from fqi.cli.flags import Parser
from fqi.cli.outputs import FIGURES, Output, check_nothing_is_lost, check_writable
from fqi.cli.reading import add_names, chosen_runs, setting_name, writer_parser

# The flags that each kind reads, beside --where and --out.
_KINDS = {
    "curves": ("y", "x", "by", "pool", "statistic"),
    "comparison": ("y", "x", "by", "pool", "statistic", "last"),
    "scatter": ("y", "x", "by", "pool", "last"),
    "error_split": ("by", "pool", "statistic"),
    "grid": ("y", "step", "env"),
}
_FLAGS = tuple(dict.fromkeys(flag for flags in _KINDS.values() for flag in flags))
_NAME_LENGTH = 200


def main(arguments: Sequence[str]) -> int:
    flags = _parser().parse(arguments)
    if flags.kind is not None:
        flags.kind = setting_name(flags.kind, _KINDS)
        _check_flags(flags, flags.kind)
    is_grid = flags.kind == "grid"
    runs = chosen_runs(flags)
    if flags.out:
        output = Output(flags.out, is_our_figure, "out")
    else:
        output = Output(flags.folder / _default_name(flags), may_be_our_figure)
    check_writable(output, (*FIGURES, ".gif") if is_grid else FIGURES)
    inputs = [flags.env, runs[0].params.get("env")]
    check_nothing_is_lost([output], inputs, overwrite=flags.overwrite)
    (_write_grid if is_grid else _write_panels)(runs, flags, output.path)
    print(f"Wrote {output.path}")
    return 0


def _parser() -> Parser:
    out = ".png, .pdf or .svg; .gif animates a grid [a .png in DIR, named after the flags]"
    parser = writer_parser("plot", __doc__, out)
    parser.add_argument(
        "--y", metavar="COLUMN", help="of a grid: value, error, weights or policy [the return; all]"
    )
    parser.add_argument("--x", metavar="COLUMN", help="a setting or a log column [the steps]")
    add_names(parser, "--by", "SETTING", "a line for each value [wscheme or agent]")
    add_names(parser, "--pool", "SETTING", "average over its values; env makes a single panel")
    parser.add_argument(
        "--kind",
        metavar="NAME",
        help=f"{', '.join(_KINDS)} [curves; comparison if --x is a setting]",
    )
    parser.add_argument("--statistic", metavar="NAME", help="mean, or iqm [mean]")
    parser.add_argument("--last", type=int, metavar="N", help="rows in a run's final value [1]")
    parser.add_argument("--step", type=int, metavar="N", help="a grid's snapshot [the run's end]")
    parser.add_argument("--env", metavar="SOURCE", help="a grid's MDP, if it is code or has moved")
    return parser


def _check_flags(flags: argparse.Namespace, kind: str) -> None:
    if kind not in _KINDS:
        raise unknown_name("kind", kind, _KINDS)
    for flag in _FLAGS:
        if getattr(flags, flag) not in (None, []) and flag not in _KINDS[kind]:
            readers = " or ".join(name for name, read in _KINDS.items() if flag in read)
            raise ValueError(f"--{flag} is not for --kind {kind}; it is for {readers}")


def _default_name(flags: argparse.Namespace) -> str:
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
    by, pool = ([setting_name(x, results.columns) for x in xs] for xs in (flags.by, flags.pool))
    x = flags.x and setting_name(flags.x, results.columns)
    _check_flags(flags, flags.kind or default_kind(results, x))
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
    folder, y = runs[0].folder, flags.y or ()
    if out.suffix.lower() != ".gif":
        analysis.write_figure(analysis.draw_grid(folder, y, step=flags.step, env=flags.env), out)
    elif flags.step is None:
        analysis.animate_grid(folder, out, y=y, env=flags.env)
    else:
        raise ValueError("--step picks one snapshot, and a .gif shows them all")
