"""Finding a table's header, and in it the columns under their usual names."""

import csv
import difflib
import itertools
import re
import unicodedata
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TextIO

_SEPARATORS = ",;\t"
_SEARCHED_LINES, _SEARCHED_CHARACTERS = 100, 100_000

# Each column's full names, the most telling first, and then its short ones. `done` comes after
# `terminated` because a log that has both also sets `done` at a time limit.
_NAMES = {
    "state": ("state", "s st from from_state current_state source src obs observation"),
    "action": ("action", "a act"),
    "next_state": (
        "next_state",
        "next s' state' s2 sp ns s_next next_s state_next new_state to to_state successor "
        "target destination dest dst next_obs next_observation",
    ),
    "probability": ("probability", "p pr prob proba transition_probability transition_prob"),
    "reward": ("reward", "r rew rwd"),
    "done": (
        "terminated done",
        "terminal is_terminal is_done is_terminated terminates term episode_end",
    ),
}


@dataclass(frozen=True)
class Header:
    """The line that names a table's columns."""

    line: int
    separator: str
    titles: list[str]
    found: int  # how many of the wanted columns it names


def find_header(file: TextIO, columns: Sequence[str]) -> Header | None:
    """The first line that names all `columns`, or else the one that names most, and at least two.

    If it names all, `file` is left at the line below it.
    """
    best, most = None, 1
    for line, text in enumerate(itertools.islice(file, _SEARCHED_LINES), start=1):
        for separator in _SEPARATORS:
            cells = csv.reader(
                [text[:_SEARCHED_CHARACTERS]], delimiter=separator, skipinitialspace=True
            )
            titles = next(cells)
            found = len({_meaning(title)[0] for title in titles}.intersection(columns))
            if found > most:
                best, most = Header(line, separator, titles, found), found
            if found == len(columns):
                return best
    return best


def match_columns(
    titles: Sequence[str], required: Sequence[str], optional: Sequence[str]
) -> dict[str, int]:
    """Where each column is among `titles`. A full name wins over a short one."""
    meanings = [_meaning(title) for title in titles]
    positions = {}
    for column in (*required, *optional):
        ranked = sorted((rank, i) for i, (meant, rank) in enumerate(meanings) if meant == column)
        if len(ranked) > 1 and ranked[0][0] == ranked[1][0]:
            first, second = (titles[i] for _, i in ranked[:2])
            raise ValueError(f"both {first!r} and {second!r} could be the {column}; rename one")
        if ranked:
            positions[column] = ranked[0][1]
    if missing := [column for column in required if column not in positions]:
        present = ", ".join(repr(title) for title in titles[:20])
        raise ValueError(f"there is no column for {', '.join(missing)} among {present}")
    # A misspelt optional column would otherwise change the result in silence.
    unknown = {_key(t): t for t, (meant, _) in zip(titles, meanings, strict=True) if not meant}
    for column in optional:
        if column not in positions and (near := difflib.get_close_matches(column, unknown, 1, 0.7)):
            message = f"ignoring the column {unknown[near[0]]!r}; did you mean {column!r}?"
            warnings.warn(message, stacklevel=2)
    return positions


def _key(title: str) -> str:
    """A title without case, spacing, punctuation or a remark in brackets."""
    title = unicodedata.normalize("NFKC", title).casefold()
    title = re.sub(r"(?<=.)[(\[].*", "", title)
    return re.sub(r"[\W_]", "", re.sub("['\u2019\u2032]", "prime", title))


def _ranked_names() -> dict[str, tuple[str, int]]:
    ranked: dict[str, tuple[str, int]] = {}
    for column, (full, short) in _NAMES.items():
        names = full.split()
        ranked |= {_key(name): (column, len(names)) for name in short.split()}
        ranked |= {_key(name): (column, rank) for rank, name in enumerate(names)}
    plurals = {f"{key}s": meaning for key, meaning in ranked.items() if len(key) > 3}
    return plurals | ranked


_RANKED_NAMES = _ranked_names()


def _meaning(title: str) -> tuple[str, int]:
    """The column that a title stands for, or "", and the rank of that name."""
    column, rank = _RANKED_NAMES.get(_key(title), ("", 0))
    if column and re.search(r".[(\[]", title):  # "Reward (old)" has no better claim than "r"
        rank = len(_NAMES[column][0].split())
    return column, rank
