"""A user's source: whether it names a file, and which one an error or a warning is about."""

import os
import re
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fqi.envs.suite import ENVIRONMENTS
from fqi.files import expand_home

TABLES = (".csv", ".tsv", ".txt", ".parquet")


@dataclass(frozen=True)
class DataFile:
    """A file, and the arguments that followed its name: maze.txt(noise=0.1)."""

    path: Path
    arguments: Mapping[str, Any]
    spelled_arguments: str = ""

    def columns(self) -> Mapping[str, str | None]:
        """The arguments of a table, which are the titles of its columns."""
        for column, title in self.arguments.items():
            if not isinstance(title, str | None):
                raise ValueError(
                    f"{column}={title!r}: a table's arguments name its columns, as in state='from'"
                )
        return self.arguments


def named_file(source: object, suffixes: Collection[str]) -> DataFile | None:
    """The file that `source` names. It may be of a kind that cannot be read, such as table.xlsx."""
    if not isinstance(source, str | os.PathLike):
        return None
    with_arguments = rf"(?is)(.+?(?:{'|'.join(map(re.escape, suffixes))}))\s*(\(.*\))\s*"
    if isinstance(source, str) and (match := re.fullmatch(with_arguments, source)):
        try:
            call = ENVIRONMENTS.resolve("file:" + match[2])
        except ValueError:
            raise ValueError(
                f"{source}: write an argument as in maze.txt(noise=0.1) or log.csv(state='from')"
            ) from None
        return DataFile(expand_home(match[1]), call.arguments, call.name.removeprefix("file:"))
    path = expand_home(source)
    if not isinstance(source, str) or path.suffix.lower() in suffixes:
        return DataFile(path, {})
    is_code = path.suffix == ".py" or ":" in source
    return DataFile(path, {}) if path.suffix[1:].isalpha() and not is_code else None


def with_columns(source: object, columns: Mapping[str, str | None]) -> str | None:
    """The source of a table with these titles as its arguments; None if it is no table."""
    suffixes = (*TABLES, ".npz")
    file = named_file(source, suffixes)
    if file is None or file.path.suffix.lower() not in suffixes:
        return None
    arguments = {**columns, **file.arguments}
    return f"{file.path}({', '.join(f'{name}={title!r}' for name, title in arguments.items())})"


@contextmanager
def reading(source: object) -> Iterator[None]:
    """Put the name of `source` before each message, and report a failure to read as bad input.

    Warnings wait until the source has been read, so that a broken one gets a single message.
    """
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            yield
        except OSError as error:
            raise ValueError(f"{source}: {error.strerror or error}") from None
        except ValueError as error:
            raise ValueError(f"{source}: {error}") from None
    for warning in caught:
        warnings.warn(f"{source}: {warning.message}", warning.category, stacklevel=4)
