"""An MDP from a table with a row for each transition."""

import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from fqi.envs.cells import Mask, padded_decimals
from fqi.envs.headers import ENDS, TABLE_COLUMNS, Chosen
from fqi.envs.numbering import Numbering, number
from fqi.envs.spelling import END_WORDS, slips
from fqi.envs.tables import Codes, Rows, read_table, refuse_unread_end
from fqi.mdp import MDP
from fqi.mdp.outcomes import allowed_pairs
from fqi.mdp.rounding import loosely_rescaled
from fqi.mdp.transitions import END, Listed, check_size, normalised

# A pair takes memory whether it is listed or not, so many of them need enough rows to justify it.
_MANY_PAIRS, _PAIRS_PER_ROW = 10**7, 100
_SHOWN_NAMES = 10


def read_table_mdp(path: Path, chosen: Chosen, *, legacy: bool = False) -> MDP:
    """Load a table. A pair without rows is forbidden, and a state without rows ends the episode.

    With `legacy`, a table that is merely doubtful loads, as it did for a checkpoint of version 1.
    """
    return MDP(**_listed(read_table(path, TABLE_COLUMNS, ENDS, chosen), chosen, legacy))


def _listed(rows: Rows, chosen: Chosen, legacy: bool) -> dict[str, Any]:
    """The arguments of the MDP."""
    flags = [rows.flags(column) for column in ENDS if column in rows.columns]
    done = np.any(flags, axis=0) if flags else np.zeros(len(rows.columns["state"]), dtype=bool)
    with ThreadPoolExecutor(1) as pool:  # the states take as long as all the rest
        numbered = pool.submit(number, rows, "state", "next_state", done=done)
        prob, reward = rows.numbers("probability"), rows.numbers("reward")
        actions, (action,) = number(rows, "action")
        states, (state, next_state) = numbered.result()
    _check_pairs(states.count, actions.count, len(state))
    next_state[done] = END
    pair = state * actions.count + action

    def describe(index: int) -> str:
        s, a = divmod(index, actions.count)
        return f"state {states.shown(s)}, action {actions.shown(a)}"

    def first_row(index: int) -> str:
        return f"{rows.place(int((pair == index).argmax()))}: {describe(index)}"

    faults = [
        (prob < 0, "the probability {p:g} is negative"),
        (prob > 1.01, "the probability {p:g} is above 1; a percentage needs its % sign"),
        (reward == np.inf, "the reward is inf; it must be finite, or -inf to forbid the action"),
    ]
    for bad, cause in faults:
        if bad.any():
            row = int(bad.argmax())
            raise ValueError(
                f"{rows.place(row)}: {describe(pair[row])}: {cause.format(p=prob[row])}"
            )

    listed = Listed(pair, next_state, prob)
    allowed = allowed_pairs(listed, reward, (states.count, actions.count))
    has_rows = np.zeros(states.count + 1, dtype=bool)  # the last entry is END's
    has_rows[state] = True
    if legacy:
        listed = listed._replace(prob=loosely_rescaled(prob, pair))
    else:
        if "done" not in chosen:
            refuse_unread_end(rows, lambda flagged: has_rows[next_state[flagged]].any())
        _refuse_slips(rows, states, state, next_state, has_rows, allowed)
    _warn_of_ends(rows, states, next_state, has_rows)
    prob = normalised(listed, allowed, first_row, _decimals(rows)).prob

    # A state without rows gets a single action, so that its soft value is 0 as well.
    final = np.flatnonzero(~has_rows[:END]).astype(np.int32)
    arrays = {"state": state, "action": action, "next_state": next_state}
    arrays |= {"prob": prob, "reward": reward}
    if final.size:
        ends = {"state": final, "action": 0, "next_state": END, "prob": 1, "reward": 0}
        arrays = {
            name: np.append(column, np.full(final.size, ends[name], column.dtype))
            for name, column in arrays.items()
        }
    return arrays | {"state_names": states.names, "action_names": actions.names}


def _decimals(rows: Rows) -> Callable[[Mask], Any] | None:
    printed = rows.printed
    if printed is None:
        return None
    return lambda among: padded_decimals(printed("probability").filter(among))


def _check_pairs(num_states: int, num_actions: int, num_rows: int) -> None:
    pairs = num_states * num_actions
    check_size("pairs", pairs)
    if pairs > max(_MANY_PAIRS, _PAIRS_PER_ROW * num_rows):
        raise ValueError(
            f"{num_states:,} states and {num_actions:,} actions make {pairs:,} pairs, for only "
            f"{num_rows:,} rows; use the same few action names in every state"
        )


def _warn_of_ends(rows: Rows, states: Numbering, next_state: Codes, has_rows: Mask) -> None:
    """Say which states end the episode though nothing says so, in case rows are missing."""
    if has_rows[:END].all():
        return
    entering = np.flatnonzero(~has_rows[next_state] & (next_state != END))
    ends = np.unique(next_state[entering])
    names = [states.shown(s) for s in ends[:_SHOWN_NAMES]]
    if not all(END_WORDS.fullmatch(name.strip("'").casefold()) for name in names):
        more = f" and {ends.size - _SHOWN_NAMES:,} more" if ends.size > _SHOWN_NAMES else ""
        message = f"the episode ends at the states without rows: {', '.join(names)}{more}"
        warnings.warn(f"{rows.place(int(entering[0]))}: {message}", stacklevel=2)


def _refuse_slips(
    rows: Rows, states: Numbering, state: Codes, next_state: Codes, has_rows: Mask, allowed: Mask
) -> None:
    """A misspelt next state would end the episode, and a misspelt state would hide an action."""
    if states.names is None or states.integers == states.count:
        return
    names = np.array(states.names, dtype=object)
    entered = np.zeros_like(has_rows)
    entered[next_state] = True
    has_rows, entered = has_rows[:END], entered[:END]

    for name, meant in slips(names[entered & ~has_rows], names[has_rows]):
        row = int((next_state == states.names.index(name)).argmax())
        raise ValueError(
            f"{rows.place(row)}: state {name!r} has no rows; did you mean {meant!r}? "
            "If the episode ends there, set done in this row"
        )
    # Only a state that lacks some action can be the other half of another.
    partial = has_rows & ~allowed.all(axis=1)
    commented = np.array([name.startswith("#") for name in names[has_rows & ~entered]], dtype=bool)
    suspects = has_rows & ~entered
    suspects[suspects] = partial[suspects] | commented
    for name, meant in slips(names[suspects], names[has_rows & entered]):
        s, other = states.names.index(name), states.names.index(meant)
        if name.startswith("#") or not (allowed[s] & allowed[other]).any():
            raise ValueError(
                f"{rows.place(int((state == s).argmax()))}: no row leads to state {name!r}; did "
                f"you mean {meant!r}? Rename it if not; to leave a row out, delete it"
            )
