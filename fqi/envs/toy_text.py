"""An MDP from a Gymnasium environment that lists its transitions, as the toy-text ones do."""

import re
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from fqi.mdp import MDP
from fqi.mdp.steps import enumerate_steps

# Gymnasium gives these only in its documentation.
_ACTION_NAMES = {
    "FrozenLakeEnv": ["left", "down", "right", "up"],
    "CliffWalkingEnv": ["up", "right", "down", "left"],
    "TaxiEnv": ["south", "north", "east", "west", "pickup", "dropoff"],
}


def read_gym(env_id: str, arguments: Mapping[str, Any]) -> MDP:
    """Read `P[s][a]`, a list of (probability, next state, reward, terminated).

    `terminated` belongs to the transition, not to the state that it names: CliffWalking's goal
    has ordinary moves of its own. The time limit becomes the horizon.
    """
    with make_gym(env_id, arguments) as env:
        inner, horizon = env.unwrapped, env.spec.max_episode_steps
        if not hasattr(inner, "P"):
            raise ValueError(
                "it has no transition table P, as FrozenLake-v1, CliffWalking-v1 and Taxi-v4 do"
            )
        if getattr(inner, "fickle_passenger", False):
            raise ValueError("fickle_passenger acts outside the table P, so P is not its MDP")
        listed = _listed(inner)
    if names := _ACTION_NAMES.get(type(inner).__name__):
        listed["action_names"] = names
    return MDP(**listed, horizon=horizon, grid_shape=_grid_shape(inner))


def make_gym(env_id: str, arguments: Mapping[str, Any]) -> Any:
    """gymnasium.make, with its errors as bad input and its warnings as plain text."""
    import gymnasium

    if not env_id:
        raise ValueError("name an environment, as in gym:FrozenLake-v1")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            env = gymnasium.make(env_id, **arguments)
        except gymnasium.error.Error as error:
            raise ValueError(str(error)) from None
        except Exception as error:  # the environment's own, most often over an argument
            raise ValueError(f"{type(error).__name__}: {error}") from error
    for warning in caught:
        plain = re.sub(r"\x1b\[[\d;]*m|WARN: ", "", str(warning.message))
        warnings.warn(plain, warning.category, stacklevel=2)
    return env


def _listed(env: Any) -> dict[str, Any]:
    try:
        states, actions = _members(env.observation_space), _members(env.action_space)
        table = {(s, a): env.P[s][a] for s in states for a in actions}
    except (AttributeError, LookupError, TypeError):
        raise ValueError("its spaces must be Discrete, and P[s][a] must cover them") from None
    initial = getattr(env, "initial_state_distrib", None)
    if initial is None:
        warnings.warn("it has no initial_state_distrib, so episodes start anywhere", stacklevel=2)
        initial = np.full(len(states), 1 / len(states))
    if np.shape(initial) != (len(states),):
        raise ValueError(f"initial_state_distrib must have {len(states)} entries")

    def step(s: int, a: int) -> Any:
        if (s, a) not in table:
            raise ValueError(f"P leads to state {s!r}, which is not in {env.observation_space}")
        return table[s, a]

    return enumerate_steps(step, dict(zip(states, initial, strict=True)), actions, 10**9)[1]


def _members(space: Any) -> range:
    return range(space.start, space.start + space.n)


def _grid_shape(env: Any) -> tuple[int, int] | None:
    kind = type(env).__name__
    if kind == "FrozenLakeEnv":
        return env.nrow, env.ncol
    return env.shape if kind == "CliffWalkingEnv" else None
