"""Flags in a TOML file. A value is read as its flag would read it."""

import argparse
import re
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import Field
from pathlib import Path
from typing import Any

from fqi.checks import unknown_name
from fqi.files import expand_home

_EXAMPLE = 'write lines such as env = ["cliffwalk", "pendulum"] or seed = 0'
# A name that starts with a file: my.py:f(x=1), maze.txt(noise=0.1), steps.csv
_FILE = re.compile(
    r"(?P<path>.+?\.(?:py(?=:)|(?:npz|csv|tsv|txt|parquet|map|pt)(?!:)))(?P<rest>(?::[\w.]+)?\s*(?:\(.*\))?)",
    re.IGNORECASE | re.DOTALL,
)


class Config:
    """`settings` has a list for each of the `fields` in the file, and `options` its other flags.

    Paths start from the file's folder. An error names the file, and the key or the line.
    """

    def __init__(
        self, path: Path, actions: Iterable[argparse.Action], fields: Mapping[str, Field[Any]]
    ) -> None:
        self._path, self._fields = path, fields
        self._actions = {a.dest: a for a in actions if a.option_strings and a.dest != "config"}
        self.settings: dict[str, list[Any]] = {}
        self.options: dict[str, Any] = {}
        if not (content := _read_toml(path)):
            raise ValueError(f"{path}: it sets nothing; {_EXAMPLE}")
        for key, value in content.items():
            try:
                self._add(key.replace("-", "_"), value)
            except (ValueError, argparse.ArgumentTypeError) as error:
                raise ValueError(f"{path}: {key}: {error}") from None

    def place_of(self, message: str) -> str | None:
        """The file and the key, if a message is about a name or a file among the settings."""
        for key, values in self.settings.items():
            for name in (value for value in values if isinstance(value, str)):
                file = _FILE.fullmatch(name)
                if (file["path"] if file else repr(name)) in message:
                    return f"{self._path}: {key}"
        return None

    def _add(self, name: str, value: object) -> None:
        if isinstance(value, dict):
            raise ValueError("tables are not read; put each key at the top of the file")
        if name not in self._actions:
            raise unknown_name("key", name, self._actions)
        if name in self.settings or name in self.options:
            raise ValueError("it is given twice, once with - and once with _")
        action, listed = self._actions[name], value if isinstance(value, list) else [value]
        if action.nargs == 0:
            raise ValueError(f"give this on the command line, as {action.option_strings[-1]}")
        if not listed:
            raise ValueError("the list is empty")
        values = [self._read(action, each) for each in listed]
        if name in self._fields:
            self.settings[name] = values
        elif action.nargs == "+":
            self.options[name] = values
        elif len(values) == 1:
            self.options[name] = values[0]
        else:
            raise ValueError("it takes one value")

    def _read(self, action: argparse.Action, given: object) -> Any:
        if not isinstance(given, str | int | float):
            raise ValueError(f"a value is a number, true, false or text in quotes, not {given}")
        value: Any = action.type(str(given)) if callable(action.type) else str(given)
        if isinstance(value, Path):
            return self._path.parent / value
        field = self._fields.get(action.dest)
        if field and value is not None and (check := field.metadata.get("check")):
            check(field.name, value)
        if isinstance(value, str) and (file := _FILE.fullmatch(value.strip())):
            return f"{self._path.parent / expand_home(file['path'])}{file['rest']}"
        return value


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise ValueError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ValueError(f"{path}: it is not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{path}: {error}; {_EXAMPLE}") from None
