"""Gridworlds: their dynamics, the text maps that describe them, and their pictures.

The state of the cell in row y and column x is y * width + x. A picture is read off the transitions,
so any MDP with a `grid_shape` can be drawn.
"""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fqi.checks import FRACTION
from fqi.envs.text import read_utf8
from fqi.mdp import MDP
from fqi.mdp.samples import Indices

MOVES = {"stay": (0, 0), "up": (-1, 0), "down": (1, 0), "left": (0, -1), "right": (0, 1)}

MAX_CELLS = 2_000_000

_MAX_CHARACTERS = 5 * MAX_CELLS  # leaves room for line ends and trailing blanks
_SAMPLED_CHARACTERS = 1000
_REWARDS = {"R": 1, "2": 2, "3": 3, "4": 4, "L": -1}
_NOT_A_CELL = re.compile(r"[^O. #SR234Losrl]")
_LEGEND = "O, . or a space for floor, # wall, S start, R, 2, 3 or 4 reward, and L lava"
_BLANKS = " \t\xa0\u200b\ufeff\x1a"

WALL = (45, 45, 50)

_FLOOR, _EXIT = (245, 245, 240), (150, 150, 155)
_GAIN, _LOSS, _AGENT = (0, 158, 115), (213, 94, 0), (0, 70, 160)
_FRAME_PIXELS, _LARGEST_CELL = 512, 48


class _Row(NamedTuple):
    line: int
    text: str


def gridworld(
    walls: NDArray[np.bool_],
    reward: NDArray[np.float64],
    initial: NDArray[np.bool_],
    *,
    noise: float,
    traps: NDArray[np.bool_] | None = None,
) -> MDP:
    """A gridworld from (height, width) arrays. The reward is paid for the cell that one is in.

    With probability `noise`, a uniformly drawn action takes the place of the chosen one. A move
    into a wall or off the edge changes nothing. Nor does any move from a wall or a trap.
    """
    cell = np.arange(walls.size, dtype=np.int32).reshape(walls.shape)
    y, x = np.indices(walls.shape)
    fenced = np.pad(walls, 1, constant_values=True)
    stuck = walls if traps is None else walls | traps
    width = walls.shape[1]
    reached = np.empty((walls.size, len(MOVES)), dtype=np.int32)
    for move, (dy, dx) in enumerate(MOVES.values()):
        blocked = stuck | fenced[y + dy + 1, x + dx + 1]
        reached[:, move] = np.where(blocked, cell, cell + dy * width + dx).ravel()
    slips = (1 - noise) * np.eye(len(MOVES)) + noise / len(MOVES)
    chosen, taken = np.nonzero(slips)
    return MDP(
        np.repeat(cell, chosen.size),
        np.tile(chosen.astype(np.int8), walls.size),
        reached.take(taken, axis=1).ravel(),
        np.tile(slips[chosen, taken], walls.size),
        np.repeat(reward.reshape(-1, 1), len(MOVES), axis=1),
        initial=initial.ravel() / initial.sum(),
        action_names=list(MOVES),
        grid_shape=walls.shape,
    )


# Text maps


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
    reward = np.zeros(cells.shape)
    for letter, value in _REWARDS.items():
        reward[cells == letter] = value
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
            rows.append(_Row(line, row))
            column += len(row) + 1
    return rows


def _rectangle(rows: list[_Row]) -> list[str]:
    """Tell floor from padding: a space is a cell only within the width of the longest row.

    A blank row counts if spaces fill it, and it lies within the map or spaces are floor elsewhere.
    """
    visible = [row.text.rstrip(_BLANKS) for row in rows]
    if not (filled := [i for i, row in enumerate(visible) if row]):
        raise ValueError(f"it is empty; a map has {_LEGEND}")
    widest = max(filled, key=lambda i: len(visible[i]))
    width = len(visible[widest])
    spaces_are_floor = any(" " in row for row in visible)
    kept = []
    for i, (line, row) in enumerate(rows):
        length = len(visible[i]) + _leading_spaces(row[len(visible[i]) :])
        within = filled[0] <= i <= filled[-1]
        if length >= width and (within or spaces_are_floor):
            kept.append(row[:width])
        elif visible[i] or (within and spaces_are_floor):
            raise ValueError(
                f"line {line}: the row has {length} cells, but one on line {rows[widest].line} "
                f"has {width}; rows must be equally long"
            )
    if len(kept) * width > MAX_CELLS:
        raise ValueError(f"the map has {len(kept) * width:,} cells; the limit is {MAX_CELLS:,}")
    return kept


def _leading_spaces(text: str) -> int:
    return len(text) - len(text.lstrip(" "))


# Pictures


class Painter:
    """Frames of one grid: walls dark, exits grey, gains green, losses orange, the agent blue."""

    def __init__(self, mdp: MDP) -> None:
        height, self._width = grid_shape(mdp)
        self._cell = int(np.clip(_FRAME_PIXELS // max(height, self._width), 1, _LARGEST_CELL))
        walls = find_walls(mdp)
        worth = _worth(mdp, walls)
        exits = np.diff(mdp._transitions.row_start[:: mdp.num_actions]) == 0
        exits |= ~mdp.reachable  # a step towards a cliff or a goal never arrives there
        floor = np.where(exits[:, None], _EXIT, _FLOOR)
        tint = np.where(worth[:, None] > 0, _GAIN, _LOSS)
        colours = np.where(walls[:, None], WALL, floor + 0.8 * abs(worth[:, None]) * (tint - floor))
        cells = colours.round().astype(np.uint8).reshape(height, self._width, 3)
        self._background = cells.repeat(self._cell, axis=0).repeat(self._cell, axis=1)
        y, x = np.indices((self._cell, self._cell)) - (self._cell - 1) / 2
        self._disc = np.hypot(y, x) <= 0.36 * self._cell

    def frame(self, state: int) -> NDArray[np.uint8]:
        """An RGB image, (rows, columns, 3), with the agent in `state`."""
        image = self._background.copy()
        top, left = (self._cell * i for i in divmod(state, self._width))
        image[top : top + self._cell, left : left + self._cell][self._disc] = _AGENT
        return image


def grid_shape(mdp: MDP) -> tuple[int, int]:
    """(height, width)."""
    if mdp.grid_shape is None:
        raise ValueError("only a grid can be drawn, and this MDP has no grid_shape")
    height, width = mdp.grid_shape
    return height, width


def find_walls(mdp: MDP) -> NDArray[np.bool_]:
    """The states that nothing enters, leaves or starts in: (S,)."""
    state, _, successor = _moves(mdp)
    used = (mdp.initial > 0) | mdp._transitions.end_prob.reshape(mdp.rewards.shape).any(axis=1)
    moving = state != successor
    used[state[moving]] = used[successor[moving]] = True
    return ~used


def find_dead_ends(mdp: MDP) -> NDArray[np.bool_]:
    """The states that lead to no other: (S,)."""
    state, _, successor = _moves(mdp)
    dead: NDArray[np.bool_] = np.bincount(state[state != successor], minlength=mdp.num_states) == 0
    return dead


def find_directions(mdp: MDP) -> NDArray[np.float64]:
    """Where each action's moves to neighbouring cells lead on average: (A, 2) steps (dy, dx)."""
    state, action, successor = _moves(mdp)
    width = grid_shape(mdp)[1]
    steps = np.subtract(np.divmod(successor, width), np.divmod(state, width))
    weight = mdp._transitions.prob * (np.abs(steps).max(axis=0) == 1)
    mean = np.stack([np.bincount(action, weight * d, mdp.num_actions) for d in steps], axis=1)
    size = np.abs(mean).max(axis=1, keepdims=True)
    clear = (np.abs(mean) > size / 2) & (size > size.max() / 10)
    directions: NDArray[np.float64] = np.sign(mean) * clear
    return directions


def _worth(mdp: MDP, walls: NDArray[np.bool_]) -> NDArray[np.float64]:
    """From -1 to 1, what each cell's best action pays beyond the cost of any step: (S,).

    A cell that is never occupied counts for the worst step towards it. It is a goal if that step
    may end the episode, and either pays or puts an end to a cost.
    """
    reward = mdp.rewards.max(axis=1)
    step_cost = min(reward[~walls].max(), 0)
    state, action, aim = _steps_towards(mdp, ~mdp.reachable & ~walls)
    reward[aim] = np.inf
    np.minimum.at(reward, aim, mdp.rewards[state, action])
    ends = mdp._transitions.end_prob.reshape(mdp.rewards.shape)[state, action] > 0
    to_goal = ends & (np.isclose(reward[aim], step_cost) if step_cost else reward[aim] > 0)
    reward -= step_cost
    reward[state[to_goal]] = 0  # the goal gets the colour, and not the cell beside it
    worth: NDArray[np.float64] = reward / (np.abs(reward[~walls]).max() or 1)
    worth[aim[to_goal]] = 1
    return worth


def _steps_towards(mdp: MDP, cells: NDArray[np.bool_]) -> tuple[Indices, Indices, Indices]:
    """The state, the action and the cell, wherever a moving agent can head for one of `cells`."""
    height, width = grid_shape(mdp)
    state, action = np.nonzero(mdp.allowed & (mdp.reachable & ~find_dead_ends(mdp))[:, None])
    y, x = np.divmod(state, width) + find_directions(mdp)[action].T.astype(np.int64)
    aim = y.clip(0, height - 1) * width + x.clip(0, width - 1)
    heads = cells[aim]
    return state[heads], action[heads], aim[heads]


def _moves(mdp: MDP) -> tuple[Indices, Indices, NDArray[np.int32]]:
    """The state, action and successor of each transition that does not end the episode."""
    rows = mdp._transitions
    pair = np.repeat(np.arange(mdp.rewards.size), np.diff(rows.row_start))
    state, action = np.divmod(pair, mdp.num_actions)
    return state, action, rows.successor
