"""Flags made from a dataclass's fields. Each takes several values, and each error is one line."""

import argparse
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import Field
from typing import Any, NoReturn, get_args

from fqi.checks import unknown_name

_SWITCH_WORDS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


class Parser(argparse.ArgumentParser):
    """Accepts `_` for `-` in flags, and raises a ValueError where argparse would print usage."""

    def __init__(self, command: str, description: str | None) -> None:
        super().__init__(f"fqi {command}", "%(prog)s [flags]", description, allow_abbrev=False)
        # Before Python 3.14, argparse takes -1e-3 for a flag.
        self._negative_number_matcher = re.compile(r"-(\.?\d|inf$)")

    def parse(self, arguments: Sequence[str]) -> argparse.Namespace:
        hyphenated = [re.sub(r"^--[\w-]+", lambda m: m[0].replace("_", "-"), a) for a in arguments]
        parsed, unknown = self.parse_known_args(hyphenated)
        if unknown and unknown[0].startswith("-"):
            flags = [flag for action in self._actions for flag in action.option_strings]
            raise unknown_name("flag", unknown[0].partition("=")[0], flags)
        if unknown:
            self.error(f"no flag takes {unknown[0]!r}; see `{self.prog} --help`")
        return parsed

    def error(self, message: str) -> NoReturn:
        raise ValueError(message)

    def add_settings(self, fields: Sequence[Field[Any]], defaults: Mapping[str, Any]) -> None:
        """Add a flag per field. A flag that is not given is left out of the result."""
        group = self.add_argument_group("run settings (several values make a sweep of the product)")
        for field in fields:
            default = " ".join(map(str, defaults.get(field.name, [field.default])))
            reader, metavar = _READERS[_kind(field.type)]
            if field.default is None and reader is number:
                reader = _number_or_none
            group.add_argument(
                f"--{field.name.replace('_', '-')}",
                action=_Values,
                nargs="*" if field.type is bool else "+",
                type=reader,
                default=argparse.SUPPRESS,
                metavar=metavar,
                help=field.metadata["help"] + ("" if default == "None" else f" [{default}]"),
            )


class _Values(argparse.Action):
    """A repeated flag adds to its values, and a bare switch means true."""

    def __call__(self, _: Any, parsed: Any, values: Any, flag: str | None = None) -> None:
        setattr(parsed, self.dest, [*getattr(parsed, self.dest, []), *(values or [True])])


def _kind(annotation: Any) -> type:
    options = get_args(annotation) or (annotation,)
    return next((kind for kind in (bool, int, float) if kind in options), str)


def number(text: str) -> int | float:
    """Any number: the setting's own check says whether it is whole and in range."""
    for kind in (int, float):
        try:
            return kind(text)
        except ValueError:
            continue
    hint = "; use a decimal point, and spaces between values" if "," in text else ""
    raise argparse.ArgumentTypeError(f"{text!r} is not a number{hint}")


def _number_or_none(text: str) -> int | float | None:
    return None if text.lower() == "none" else number(text)


def _switch(text: str) -> bool:
    if text.lower() not in _SWITCH_WORDS:
        raise argparse.ArgumentTypeError(f"{text!r} is neither true nor false")
    return _SWITCH_WORDS[text.lower()]


_READERS: dict[type, tuple[Callable[[str], Any], str]] = {
    bool: (_switch, "BOOL"),
    int: (number, "N"),
    float: (number, "X"),
    str: (str, "NAME"),
}
