"""From a function `step(state, action)` to the transitions of the states that it can reach."""

from array import array
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from fqi.checks import COUNT, real_array
from fqi.mdp.outcomes import with_every_action
from fqi.mdp.transitions import END, check_size

Step = Callable[[Any, Any], Any]


def enumerate_steps(
    step: Step, start: Any, actions: Iterable[Any], max_states: int
) -> tuple[list[Any], dict[str, Any]]:
    """The reachable states, and the arguments of their `MDP`.

    Integer states are put in numeric order. Others stay in breadth-first order.
    """
    starts = start if isinstance(start, Mapping) else {_hashable(start, "the start"): 1}
    if not isinstance(actions, Iterable) or isinstance(actions, str):
        raise ValueError(f"actions must list the actions, as range(4) does, not be {actions!r}")
    actions = list(actions)
    if not (starts and actions):
        raise ValueError("there must be at least one start and one action")
    states: list[Any] = list(starts)
    listed = _search(step, states, actions, COUNT.integer("max_states", max_states))
    state, action, next_state, prob, reward = map(np.asarray, listed)

    order = np.arange(len(states))
    if all(isinstance(found, Integral) for found in states):
        order = np.array(sorted(range(len(states)), key=lambda s: int(states[s])))
    rank = np.append(np.argsort(order), END)  # so that rank[END] is END
    initial = np.zeros(len(states))
    initial[rank[: len(starts)]] = real_array("start", list(starts.values()), (len(starts),))
    states, state = [states[i] for i in order], rank[state]
    transitions = {
        "state": state,
        "action": action,
        "next_state": rank[next_state],
        "prob": prob,
        "reward": reward,
    }
    return states, with_every_action(transitions, len(actions)) | {
        "initial": initial,
        "state_names": _names(states),
        "action_names": _names(actions),
    }


def _search(
    step: Step, states: list[Any], actions: list[Any], max_states: int
) -> Sequence["array[Any]"]:
    """List state, action, next state, probability and reward, adding new states to `states`."""
    index = {state: s for s, state in enumerate(states)}
    listed: list[array[Any]] = [array(kind) for kind in "iiidd"]
    for s, state in enumerate(states):  # the list grows as this goes
        listed_before = len(listed[0])
        for a, action in enumerate(actions):
            result = step(state, action)
            if isinstance(result, Iterator):  # so that an error inside it is not taken for ours
                result = list(result)
            try:
                outcomes = _outcomes(result)
            except ValueError as error:
                raise ValueError(f"step({state!r}, {action!r}): {error}") from None
            for prob, reached, reward, done in outcomes:
                moves = prob != 0 and not done
                s_next = index.setdefault(reached, len(states)) if moves else END
                if s_next == len(states):
                    states.append(reached)
                for column, value in zip(listed, (s, a, s_next, prob, reward), strict=True):
                    column.append(value)
        if len(listed[0]) == listed_before:
            raise ValueError(
                f"state {state!r} has no allowed action; if the episode ends there, "
                "set done in the steps that lead to it"
            )
        check_size("transitions", len(listed[0]))
        if len(states) > max_states:
            raise ValueError(
                f"step reaches more than {max_states:,} states, such as {states[-1]!r}; "
                "bound them, or raise max_states"
            )
    return listed


def _outcomes(result: Any) -> list[tuple[float, Any, float, Any]]:
    """What `step` returned, as (probability, next state, reward, done) for each outcome."""
    is_certain = isinstance(result, tuple) and len(result) == 3 and _is_flag(result[2])
    try:
        listed = [(1, *result)] if is_certain else result
        outcomes = [(float(p), reached, float(r), done) for p, reached, r, done in listed]
    except (TypeError, ValueError, OverflowError, RuntimeError):  # the last is torch's
        outcomes = None
    if outcomes is None or not all(_is_flag(outcome[3]) for outcome in outcomes):
        raise ValueError(
            "it must return (next_state, reward, done), or a list of "
            f"(probability, next_state, reward, done), not {result!r:.200}"
        )
    for _, reached, _, done in outcomes:
        if not done:
            _hashable(reached, "the next state")
    return outcomes


def _is_flag(value: Any) -> bool:
    return isinstance(value, int | np.integer | np.bool_) and value in (0, 1)


def _hashable(state: Any, role: str) -> Hashable:
    try:
        hash(state)
    except TypeError:
        raise ValueError(f"{role} {state!r:.200} is not hashable; make it a tuple") from None
    return state  # type: ignore[no-any-return]


def _names(values: list[Any]) -> list[str] | None:
    with np.printoptions(legacy="1.25"):  # (1, 2), not (np.int64(1), np.int64(2))
        names = [str(value) for value in values]
    return None if all(name == str(i) for i, name in enumerate(names)) else names
