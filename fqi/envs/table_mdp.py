"""An MDP from a table with a row for each transition."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from fqi.envs.numbering import Numbering, number_actions, number_states
from fqi.envs.rows import Codes, Mask, Rows, pair_of
from fqi.envs.tables import read_table
from fqi.mdp import MDP
from fqi.mdp.outcomes import allowed_pairs
from fqi.mdp.samples import Numbers
from fqi.mdp.transitions import END, Listed, check_size, normaliser

COLUMNS = ("state", "action", "next_state", "probability", "reward")

# A pair takes memory whether it is listed or not, so many of them need enough rows to justify it.
_MANY_PAIRS, _PAIRS_PER_ROW = 10**7, 100
_SHOWN_NAMES = 10


def read_table_mdp(path: Path) -> MDP:
    """Load a table. A pair without rows is forbidden, and a state without rows ends the episode."""
    return MDP(**_listed(read_table(path, COLUMNS, ["done"])))


def _listed(rows: Rows) -> dict[str, Any]:
    """The arguments of the MDP. To save memory, this takes each column out of `rows` as it goes."""
    _check_numbers(rows)
    done = rows.endings()
    states, pair, next_state = number_states(rows)
    actions, action = number_actions(rows)
    _check_pairs(states.count, actions.count, len(pair))
    next_state[done] = END
    pair *= actions.count
    pair += action
    del action, done

    def describe(index: int) -> str:
        s, a = divmod(index, actions.count)
        first = int((pair == index).argmax())
        return f"{rows.place(first)}: state {states.shown(s)}, action {actions.shown(a)}"

    prob = rows.numbers.pop("probability")
    reward = rows.numbers.pop("reward")
    allowed = allowed_pairs(Listed(pair, next_state, prob), reward, (states.count, actions.count))
    _normalise(prob, pair, allowed, describe)
    if (final := _rowless_states(states, pair // actions.count, next_state, rows.place)).size:
        reward = np.append(reward, np.zeros(final.size))  # one action, so a soft value is 0 too
        pair = np.append(pair, final * actions.count)
        next_state = np.append(next_state, np.full_like(final, END))
        prob = np.append(prob, np.ones(final.size))
    return {
        "state": pair // actions.count,
        "action": pair % actions.count,
        "next_state": next_state,
        "prob": prob,
        "reward": reward,
        "state_names": states.names,
        "action_names": actions.names,
    }


def _check_numbers(rows: Rows) -> None:
    prob, reward = rows.numbers["probability"], rows.numbers["reward"]
    faults = [
        (prob < 0, "the probability {p:g} is negative"),
        # Anything less may be rounding.
        (prob > 1.01, "the probability {p:g} is above 1; a percentage needs its % sign"),
        (reward == np.inf, "the reward is inf; it must be finite, or -inf to forbid the action"),
    ]
    for bad, cause in faults:
        if bad.any():
            row = int(bad.argmax())
            pair = pair_of(rows.labels["state"][row], rows.labels["action"][row])
            raise ValueError(f"{rows.place(row)}: {pair}: {cause.format(p=prob[row])}")


def _check_pairs(num_states: int, num_actions: int, num_rows: int) -> None:
    pairs = num_states * num_actions
    check_size("pairs", pairs)
    if pairs > max(_MANY_PAIRS, _PAIRS_PER_ROW * num_rows):
        raise ValueError(
            f"{num_states:,} states and {num_actions:,} actions make {pairs:,} pairs, for only "
            f"{num_rows:,} rows; use the same few action names in every state"
        )


def _normalise(prob: Numbers, pair: Codes, allowed: Mask, describe: Callable[[int], str]) -> None:
    """Make each allowed pair's probabilities sum to 1. The MDP would too, but knows no lines."""
    sums = np.zeros(allowed.size)
    np.add.at(sums, pair, prob)
    sums[~allowed.ravel()] = 1
    divisor = normaliser(sums, lambda index: f"{describe(index)}: the probabilities")
    if (divisor != 1).any():
        prob /= divisor[pair]


def _rowless_states(
    states: Numbering, state: Codes, next_state: Codes, place: Callable[[int], str]
) -> Codes:
    """The states without rows. One that is entered without `done` may be a slip of the pen."""
    rowless = np.ones(states.count + 1, dtype=bool)
    rowless[state] = rowless[END] = False
    entering = np.flatnonzero(rowless[next_state])
    if entering.size:
        entered = np.unique(next_state[entering])
        names = ", ".join(states.shown(s) for s in entered[:_SHOWN_NAMES])
        if entered.size == 1:
            message = f"state {names} has no rows of its own, so it ends the episode"
        else:
            more = f" and {entered.size - _SHOWN_NAMES:,} more" * (entered.size > _SHOWN_NAMES)
            message = f"states {names}{more} have no rows of their own, so they end the episode"
        warnings.warn(f"{place(int(entering[0]))}: {message}", stacklevel=2)
    return np.flatnonzero(rowless).astype(np.int32)
