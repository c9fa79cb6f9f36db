"""The flags that the tools on checkpoints share.

Each writes its data to --out, its figure to --plot and its film to --gif, as far as it has those.
Trajectories and checkpoints are what other work builds on, so each records the command that made
it, and only that same command replaces it unasked.
"""

import argparse
import hashlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from fqi.analysis.saving import is_our_figure
from fqi.cli.flags import Parser, number
from fqi.cli.outputs import (
    FIGURES,
    Output,
    add_overwrite,
    check_nothing_is_lost,
    check_writable,
    user_path,
)

ONE = "CHECKPOINT", "a .pt file, or a run for its best"
SEVERAL = "RUNS", "a folder of runs, a run, or a .pt file"
INSTEAD = "in place of the run's own"

_CHANGE_NO_DATA = ("out", "plot", "gif", "overwrite", "trust", "device")


def tool_parser(name: str, about: str | None, source: tuple[str, str]) -> Parser:
    parser = Parser(f"deep {name}", about)
    parser.usage = f"%(prog)s {source[0]} [flags]"
    parser.add_argument("source", type=user_path, metavar=source[0], help=source[1])
    add = parser.add_argument_group("of every tool").add_argument
    add("--env", metavar="NAME", help=INSTEAD)
    add("--seed", type=number, metavar="N", help=INSTEAD)
    add("--device", metavar="NAME", help="the torch device [auto]")
    add("--trust", action="store_true", help="run the Python files that a checkpoint names")
    add_overwrite(parser)
    return parser


def add_file(parser: Parser, flag: str, about: str, *, required: bool = False) -> None:
    parser.add_argument(flag, type=user_path, required=required, metavar="FILE", help=about)


def add_states(parser: Parser, purpose: str, *, required: bool) -> None:
    add_file(parser, "--states", f"a file of trajectories, {purpose}", required=required)
    about = "passes over those states [100]"
    parser.add_argument("--epochs", type=number, default=100, metavar="N", help=about)


def outputs(
    asked: argparse.Namespace, suffix: str = "", is_ours: Callable[[Path], bool] | None = None
) -> dict[str, Path]:
    """The files that were asked for, by their flag, once it is known that they can be written.

    `suffix` and `is_ours` are for --out. Without `is_ours`, that file holds `made_by`.
    """

    def is_of_this_command(path: Path) -> bool:
        return _stated_maker(path) == made_by(asked)

    kinds: dict[str, tuple[Sequence[str], Callable[[Path], bool]]] = {
        "gif": ([".gif"], is_our_figure),
        "out": ([suffix], is_ours or is_of_this_command),
        "plot": (FIGURES, is_our_figure),
    }
    files = {}
    for flag, (suffixes, recognise) in kinds.items():
        if path := getattr(asked, flag, None):
            files[flag] = Output(path, recognise, flag)
            check_writable(files[flag], suffixes)
    check_nothing_is_lost(list(files.values()), _inputs(asked), overwrite=asked.overwrite)
    return {flag: file.path for flag, file in files.items()}


def made_by(asked: argparse.Namespace) -> str:
    """A digest of the command. A file that is passed on then tells nobody its maker's paths."""
    flags = {
        name: str(value.resolve() if isinstance(value, Path) else value)
        for name, value in sorted(vars(asked).items())
        if name not in _CHANGE_NO_DATA
    }
    return hashlib.sha256(repr(flags).encode()).hexdigest()[:16]


def _stated_maker(path: Path) -> object:
    from fqi.deep.checkpoints import read_checkpoint
    from fqi.mdp.archive import open_archive

    try:
        if path.suffix.lower() == ".pt":
            return read_checkpoint(path)["made_by"]
        with open_archive(path) as archive:
            return str(archive.read(["made_by"])["made_by"])
    except (KeyError, ValueError):
        return None


def _inputs(asked: argparse.Namespace) -> Iterator[object]:
    """What the flags name, and what the settings of the checkpoints among them do."""
    from fqi.deep.checkpoints import find_checkpoint, find_runs, read_checkpoint

    yield from (value for name, value in vars(asked).items() if name not in _CHANGE_NO_DATA)
    expert = getattr(asked, "expert", None)
    sources = find_runs(asked.source)
    if expert and not expert.lower().endswith(".npz"):
        sources.append(user_path(expert))
    for source in sources:
        yield from read_checkpoint(find_checkpoint(source))["settings"].values()


def changes(asked: argparse.Namespace) -> dict[str, Any]:
    """The settings that take the place of a checkpoint's."""
    names = "env", "seed", "horizon", "device"
    return {name: x for name in names if (x := getattr(asked, name, None)) is not None}
