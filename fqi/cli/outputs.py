"""The paths that a command is given, and the files that it is asked to write.

A command replaces what it wrote itself, which it knows by the content. Any other file it replaces
only with --overwrite, and one of its inputs or a run's own files never.
"""

import argparse
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from fqi.analysis import saving
from fqi.files import expand_home
from fqi.run_folder import is_run_file

FIGURES = saving.SUFFIXES

_HEAD_BYTES = 2**16


@dataclass(frozen=True)
class Output:
    """A file to write. `is_ours` says whether one that is there is an earlier output of its kind.

    `flag` is the one that names the file, unless fqi chose the name.
    """

    path: Path
    is_ours: Callable[[Path], bool]
    flag: str | None = None

    def __str__(self) -> str:
        return f"--{self.flag} {self.path}" if self.flag else str(self.path)


def user_path(text: str) -> Path:
    """A flag's type. An empty path, as from an unset shell variable, would mean this folder."""
    if not text:
        raise argparse.ArgumentTypeError("the path is empty")
    return expand_home(text)


def add_overwrite(parser: argparse.ArgumentParser) -> None:
    """Add the flag that `check_nothing_is_lost` points to."""
    about = "replace a file that this command did not write"
    parser.add_argument("--overwrite", action="store_true", help=about)


def begins_with(pattern: str) -> Callable[[Path], bool]:
    """The `is_ours` of a text file that is known by its first lines."""

    def is_ours(path: Path) -> bool:
        with path.open("rb") as file:
            return re.match(pattern.encode(), file.read(_HEAD_BYTES)) is not None

    return is_ours


def check_writable(output: Output, suffixes: Sequence[str]) -> None:
    """Refuse before the work what would fail after it."""
    if output.path.suffix.lower() not in suffixes:
        raise ValueError(f"{output}: the name must end in {' or '.join(suffixes)}")
    try:
        output.path.is_dir()  # which fails for a name that is too long
        tempfile.TemporaryFile(dir=output.path.parent).close()
    except OSError as error:
        raise ValueError(f"{output}: cannot write there: {error.strerror}") from None


def check_nothing_is_lost(
    outputs: Sequence[Output], inputs: Iterable[object], *, overwrite: bool
) -> None:
    """Refuse outputs that would destroy something.

    `inputs` are the command's paths and settings. They are gone through only if an output exists.
    """
    places: dict[Path, Output] = {}
    for output in outputs:
        place = Path(os.path.realpath(output.path))
        if place in places:
            raise ValueError(f"{places[place]} and {output} are the same file")
        places[place] = output
        if place.is_dir():
            raise ValueError(f"{output}: it is a folder")
        if is_run_file(place) or is_run_file(output.path.absolute()):
            raise ValueError(f"{output}: that is a run's own file; choose another --out")

    taken = [output for output in outputs if os.path.lexists(output.path)]
    if not taken:
        return
    read = {_identity(path) for value in inputs for path in _files_in(value)}
    for output in taken:
        other = f"choose another --{output.flag or 'out'}"
        is_file = output.path.is_file()
        if is_file and _identity(output.path) in read:
            raise ValueError(f"{output}: that is an input of this command; {other}")
        if not overwrite and not (is_file and output.is_ours(output.path)):
            raise ValueError(
                f"{output} exists, and this command did not write it; "
                f"move it, {other}, or add --overwrite"
            )


def _files_in(value: object) -> Iterator[Path]:
    """The files that a setting names, as maze.txt(noise=0.1) and my.py:make(path='a.csv') do."""
    if isinstance(value, str | os.PathLike):
        text = os.fspath(value)
        before_marks = [text[: mark.start()].strip() for mark in re.finditer(r"[(:]", text)]
        quoted = [match[2] for match in re.finditer(r"""(['"])(.*?)\1""", text)]
        for name in (text, *before_marks, *quoted):
            if os.path.isfile(path := expand_home(name)):  # noqa: PTH113 - it never raises
                yield path


def _identity(path: Path) -> tuple[int, int]:
    """The same for every link to a file."""
    info = path.stat()
    return info.st_dev, info.st_ino
