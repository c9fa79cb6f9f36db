"""What the commands that read runs share: the folder, the choice of runs, and the file to write."""

import argparse
import re
from collections.abc import Collection
from contextlib import suppress

from fqi.analysis.finding import Run, find_runs
from fqi.analysis.loading import read_settings
from fqi.cli.flags import Parser
from fqi.cli.outputs import add_overwrite, user_path


def folder_parser(command: str, description: str | None) -> Parser:
    parser, about = Parser(command, description), "a folder of runs, or one run [runs]"
    parser.usage = "%(prog)s [DIR] [flags]"
    parser.add_argument(
        "folder", nargs="?", default="runs", metavar="DIR", type=user_path, help=about
    )
    return parser


def writer_parser(command: str, description: str | None, out: str) -> Parser:
    """For a command that writes a file, which `out` describes, about some of the runs."""
    parser = folder_parser(command, description)
    parser.add_argument("--out", type=user_path, metavar="FILE", help=out)
    add_overwrite(parser)
    add_names(parser, "--where", "SETTING=A,B", "use only the runs with one of these values")
    return parser


def add_names(parser: Parser, flag: str, metavar: str, text: str) -> None:
    parser.add_argument(flag, nargs="+", action="extend", default=[], metavar=metavar, help=text)


def chosen_runs(flags: argparse.Namespace) -> list[Run]:
    """The runs in the folder that meet every `--where`. No log is read."""
    runs = find_runs(flags.folder)
    for condition in flags.where:
        runs = _meeting(condition, runs)
    return runs


def _meeting(condition: str, runs: list[Run]) -> list[Run]:
    from fqi.analysis.columns import check_name
    from fqi.analysis.grouping import AUTO, label_runs, natural

    name, equals, listed = condition.partition("=")
    if not equals:
        raise ValueError(f"--where {condition}: write SETTING=VALUE, as in arch=4x4,16x16")
    settings = read_settings(runs)
    name = setting_name(name, settings.columns)
    check_name("setting", name, [*settings.columns, "agent"])
    # A value may be spelled as in a legend or as in params.json, which differ for files.
    labels = label_runs(settings, [name])[name].tolist()
    typed = [str(run.params.get(name)) for run in runs]
    spellings = [
        {_canonical(a or "none"), _canonical(b)} for a, b in zip(labels, typed, strict=True)
    ]
    for run, names in zip(runs, spellings, strict=True):
        if name in run.automatic:
            names.add(AUTO)
    known = set().union(*spellings)
    wanted = [listed] if _canonical(listed) in known else re.split(r",(?![^(\[]*[)\]])", listed)
    for value in wanted:
        if _canonical(value) not in known:
            choices = ", ".join(sorted({label or "none" for label in labels}, key=natural))
            raise ValueError(
                f"--where {condition}: no run has {name} {value!r}; there are {choices}"
            )
    chosen = set(map(_canonical, wanted))
    return [run for run, names in zip(runs, spellings, strict=True) if names & chosen]


def setting_name(typed: str, known: Collection[str]) -> str:
    """Settings may be spelled like their flags, with `-` for `_`."""
    return typed if typed in known else typed.replace("-", "_")


def _canonical(text: str) -> str | float:
    """So that 5e-3 is 0.005, and true is True."""
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return text.lower() if text.lower() in ("true", "false", "none") else text
