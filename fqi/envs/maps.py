"""A gridworld from a text map."""

import re
from pathlib import Path

import numpy as np

from fqi.checks import FRACTION
from fqi.envs.grids import gridworld
from fqi.envs.text import read_utf8
from fqi.mdp import MDP

MAX_CELLS = 2_000_000

_MAX_CHARACTERS = 5 * MAX_CELLS  # leaves room for line ends and trailing blanks
_SAMPLED_CHARACTERS = 1000
_REWARDS = {"R": 1, "2": 2, "3": 3, "4": 4, "L": -1}
_NOT_A_CELL = re.compile(r"[^O. #SR234Losrl]")
_LEGEND = "O, . or a space for floor, # wall, S start, R, 2, 3 or 4 reward, and L lava"
_BLANKS = " \t\xa0\u200b\ufeff\x1a"

_Row = tuple[int, str]  # its line, and its text


def read_map(path: Path, noise: float = 0.0) -> MDP:
    """Load a map. With probability `noise`, a uniformly drawn action replaces the chosen one."""
    noise = FRACTION.number("noise", noise)
    text = read_utf8(path)[:].decode().replace("\r\n", "\n").replace("\r", "\n")
    if len(text) > _MAX_CHARACTERS:
        raise ValueError(f"it is too long for a map, whose limit is {MAX_CELLS:,} cells")
    _refuse_lake(text)
    rows = _rectangle(_split(text))
    cells = np.array([row.upper() for row in rows]).view("U1").reshape(len(rows), -1)
    if not (cells == "S").any():
        raise ValueError("the map has no start; mark one or more cells with S")
    gaps = cells == " "
    is_spaced_out = gaps[:, 1::2].all() and not gaps[:, ::2].any()
    if is_spaced_out and len(rows) > 1 and len(rows[0]) > 3:
        raise ValueError(
            "every second column is blank, but a space is floor; "
            "take out the spaces between the cells, or write . for floor"
        )
    reward = np.select([cells == cell for cell in _REWARDS], [*map(float, _REWARDS.values())])
    return gridworld(cells == "#", reward, cells == "S", noise=noise, traps=cells == "L")


def looks_like_map(text: bytes) -> bool:
    """Whether most of its marks are cells, here or in FrozenLake. Prose has fewer."""
    marks = "".join(text[:_SAMPLED_CHARACTERS].decode(errors="ignore").split())
    return 3 * len(re.findall(r"[^O.#SR234LFHG\\]", marks.upper())) <= len(marks)


def _refuse_lake(text: str) -> None:
    """A lake has other moves and rewards than a map, and its letters do not say if it slips."""
    if re.fullmatch(r"[SFHG\s]+", text.upper()) and re.search("[FHG]", text.upper()):
        rows = ["".join(line.split()) for line in text.upper().splitlines() if line.strip()]
        shown = str(rows) if len(text) <= _SAMPLED_CHARACTERS else f"[{rows[0][:20]!r}, ...]"
        raise ValueError(
            f"these are FrozenLake's letters; load that lake as \"gym:FrozenLake-v1(desc={shown}, "
            'is_slippery=True)", or with is_slippery=False'
        )


def _split(text: str) -> list[_Row]:
    """Rows end at a line's end or at a backslash."""
    if text.count("\n") + text.count("\\") > MAX_CELLS:
        raise ValueError(f"it has too many rows for a map, whose limit is {MAX_CELLS:,} cells")
    rows = []
    for line, content in enumerate(text.replace("\xa0", " ").split("\n"), start=1):
        column = 1
        for row in re.sub(r"\\\s*$", "", content).split("\\"):
            if unknown := _NOT_A_CELL.search(row.rstrip(_BLANKS)):
                raise ValueError(
                    f"line {line}, column {column + unknown.start()}: "
                    f"{unknown[0]!r} is not a cell; a map has {_LEGEND}"
                )
            rows.append((line, row))
            column += len(row) + 1
    return rows


def _rectangle(rows: list[_Row]) -> list[str]:
    """Tell floor from padding: a space is a cell only within the width of the longest row.

    A blank row counts if spaces fill it, and it lies within the map or spaces are floor elsewhere.
    """
    visible = [row.rstrip(_BLANKS) for _, row in rows]
    if not (filled := [i for i, row in enumerate(visible) if row]):
        raise ValueError(f"it is empty; a map has {_LEGEND}")
    width, widest = max((len(visible[i]), -rows[i][0]) for i in filled)
    spaces_are_floor = any(" " in row for row in visible)
    kept = []
    for i, (line, row) in enumerate(rows):
        length = len(visible[i]) + _leading_spaces(row[len(visible[i]) :])
        within = filled[0] <= i <= filled[-1]
        if length >= width and (within or spaces_are_floor):
            kept.append(row[:width])
        elif visible[i] or (within and spaces_are_floor):
            raise ValueError(
                f"line {line}: the row has {length} cells, but one on line {-widest} has {width}; "
                "rows must be equally long"
            )
    if len(kept) * width > MAX_CELLS:
        raise ValueError(f"the map has {len(kept) * width:,} cells; the limit is {MAX_CELLS:,}")
    return kept


def _leading_spaces(text: str) -> int:
    return len(text) - len(text.lstrip(" "))
