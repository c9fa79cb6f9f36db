"""Giving indices to a table's states and actions: integers in order, then names as they appear."""

from dataclasses import dataclass

import numpy as np
import pyarrow.compute as pc

from fqi.envs.cells import Mask, integers_in
from fqi.envs.tables import Codes, Rows
from fqi.mdp.fields import label
from fqi.mdp.transitions import END, MAX_SIZE


@dataclass(frozen=True)
class Numbering:
    """How many states or actions there are. `names` is None if they are 0, 1, 2 and so on."""

    count: int
    names: list[str] | None
    integers: int  # how many of them, the first, are integers

    def shown(self, index: int) -> str:
        return label(self.names, index)


def number(rows: Rows, *columns: str, done: Mask | bool = False) -> tuple[Numbering, Codes]:
    """The states or the actions, and their indices in each of the columns.

    A second column holds next states. It may be empty where `done` is true, and -1 in it is the
    end, unless the first column has that too.
    """
    names, codes = rows.labels(*columns)
    values = integers_in(names)
    is_end = np.array(pc.equal(names, ""))
    if is_end.any():
        rows.refuse(is_end[codes[0]], lambda _: f"the {columns[0]} is empty")
        advice = "the next_state is empty; to end the episode, write -1 or set done"
        rows.refuse(is_end[codes[-1]] & np.logical_not(done), lambda _: advice)
    if (is_huge := np.abs(values) >= MAX_SIZE).any():
        rows.refuse(
            is_huge[codes[0]] | is_huge[codes[-1]],
            lambda row: (
                f"{columns[0]} {names[codes[is_huge[codes[:, row]].argmax(), row]]} is too large; "
                f"numbers must be below the limit of {MAX_SIZE:,}, so if it is a name, put a "
                "letter before it"
            ),
        )
    if not (values == END)[codes[0]].any():
        is_end |= values == END

    index = np.full(len(names), END, dtype=np.int32)
    is_integer = ~np.isnan(values) & ~is_end
    integers, index[is_integer] = np.unique(values[is_integer].astype(int), return_inverse=True)
    named = np.flatnonzero(np.isnan(values) & ~is_end)
    if not named.size and (integers[0], integers[-1]) == (0, len(integers) - 1):
        return Numbering(len(integers), None, len(integers)), index[codes]
    first_cell = np.full(len(names), codes.size, dtype=np.int32)
    for k, column in enumerate(codes):
        np.minimum.at(first_cell, column, np.arange(k, codes.size, len(codes), dtype=np.int32))
    named = named[np.argsort(first_cell[named])]
    index[named] = len(integers) + np.arange(len(named))
    listed = [*map(str, integers.tolist()), *names.take(named).to_numpy(zero_copy_only=False)]
    return Numbering(len(listed), listed, len(integers)), index[codes]
