"""An MDP from a Gymnasium environment that lists its transitions, as the toy-text ones do."""

import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from fqi.mdp import MDP
from fqi.mdp.builders import enumerate_steps

# Gymnasium gives these only in its documentation.
_ACTION_NAMES = {
    "FrozenLakeEnv": ["left", "down", "right", "up"],
    "CliffWalkingEnv": ["up", "right", "down", "left"],
    "TaxiEnv": ["south", "north", "east", "west", "pickup", "dropoff"],
}
# Gymnasium's wrappers that leave observations, actions, rewards and ends as they are.
_NEUTRAL_WRAPPERS = (
    *("PassiveEnvChecker", "OrderEnforcing", "TimeLimit", "RecordEpisodeStatistics"),
    *("RecordVideo", "RenderCollection", "HumanRendering"),
)
_TRIED_STEPS, _TRIED_RESETS = 5000, 5000
_RESETS_PER_STATE, _MOST_RESETS = 30, 10**6  # so that each of many starts is seen twice
_IMPROBABLE = 1e-9  # a count with a smaller chance than this contradicts its probability


def read_gym(env_id: str, arguments: Mapping[str, Any]) -> MDP:
    """Read `P[s][a]`, a list of (probability, next state, reward, terminated).

    `terminated` belongs to the transition, not to the state that it names: CliffWalking's goal
    has ordinary moves of its own. The time limit becomes the horizon.
    """
    with make_gym(env_id, arguments) as env:
        inner, horizon = env.unwrapped, env.spec.max_episode_steps
        if cause := why_not_tabular(env):
            raise ValueError(cause)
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
        warnings.filterwarnings("ignore", ".*Overriding environment")  # each run imports it anew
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


def why_not_tabular(env: Any) -> str | None:
    """Why the table `P` is not the MDP that this environment's `step` follows; None if it is."""
    import gymnasium

    inner, layer = env.unwrapped, env
    if not hasattr(inner, "P"):
        return "it has no transition table P, as FrozenLake-v1, CliffWalking-v1 and Taxi-v4 do"
    if getattr(inner, "fickle_passenger", False):
        return "fickle_passenger acts outside the table P, so P is not its MDP"
    while layer is not inner:
        kind = type(layer)
        is_neutral = kind.__module__.startswith("gymnasium.") and kind.__name__ in _NEUTRAL_WRAPPERS
        plain = gymnasium.Wrapper
        if not is_neutral and (kind.step, kind.reset) != (plain.step, plain.reset):
            return f"the wrapper {kind.__name__} acts outside the table P, so P is not its MDP"
        layer = layer.env
    owners = [c for c in type(inner).__mro__ if "step" in vars(c) and c is not gymnasium.Env]
    if any(owner.__module__.startswith("gymnasium.envs.") for owner in owners[1:]):
        return f"{owners[0].__name__} overrides the step that follows P, so P may not be its MDP"
    try:
        table = _table(inner)
        if _is_own(inner, "step"):
            with suppress(NotImplementedError):  # then the table is all that there is
                _check_steps(inner, table)
        _initial(inner)
    except ValueError as error:
        return str(error)
    return None


def _is_own(env: Any, method: str) -> bool:
    """Whether the user wrote this method. Gymnasium's own follow the table, or are missing."""
    return not getattr(env, method).__module__.startswith("gymnasium.")


def _table(env: Any) -> dict[tuple[int, int], Any]:
    try:
        states, actions = _members(env.observation_space), _members(env.action_space)
        return {(s, a): list(env.P[s][a]) for s in states for a in actions}
    except (AttributeError, LookupError, TypeError):
        raise ValueError("its spaces must be Discrete, and P[s][a] must cover them") from None


def _check_steps(env: Any, table: dict[tuple[int, int], Any]) -> None:
    """Take random steps, and compare how they turn out with the table."""

    def outcome(s_next: Any, reward: Any, terminated: Any) -> tuple[int | None, float]:
        return None if terminated else int(s_next), float(np.float32(reward))

    rng, actions = np.random.default_rng(0), _members(env.action_space)
    seen: dict[tuple[int, int], Counter[Any]] = defaultdict(Counter)
    s = _reset(env, seed=0)
    for _ in range(_TRIED_STEPS):
        listed = [a for a in actions if table.get((s, a))]
        if not listed:
            raise ValueError(f"step reaches state {s}, for which P has no action")
        a = listed[rng.integers(len(listed))]
        s_next, reward, terminated, truncated, _ = _answer("step", env.step(a), 5)
        seen[s, a][outcome(s_next, reward, terminated)] += 1
        starts_again = terminated or truncated or rng.random() < 0.01
        s = _reset(env) if starts_again else int(s_next)
    for (s, a), counts in seen.items():
        stated: dict[Any, float] = defaultdict(float)
        for prob, *rest in table[s, a]:
            stated[outcome(*rest)] += prob
        if _contradicts(counts, stated):
            raise ValueError(f"step({a}) in state {s} does not follow P, so P is not its MDP")


def _reset(env: Any, seed: int | None = None) -> int:
    try:
        state, _ = _answer("reset", env.reset(seed=seed), 2)
        return int(state)
    except TypeError as error:
        raise ValueError(f"its reset does not follow Gymnasium's interface: {error}") from None


def _answer(method: str, answer: Any, count: int) -> Any:
    if not isinstance(answer, tuple | list) or len(answer) != count:
        raise ValueError(f"its {method} must return {count} values, as Gymnasium's interface says")
    return answer


def _initial(env: Any) -> dict[int, float]:
    """`initial_state_distrib`, or else equal shares for the states that `reset` gives."""
    states = _members(env.observation_space)
    counts: Counter[int] = Counter()
    if _is_own(env, "reset"):
        tries = min(max(_TRIED_RESETS, _RESETS_PER_STATE * len(states)), _MOST_RESETS)
        with suppress(NotImplementedError):
            _reset(env, seed=0)
            counts.update(_reset(env) for _ in range(tries))
    stated = getattr(env, "initial_state_distrib", None)
    if stated is None:
        starts = counts or states
        initial = {s: 1 / len(starts) if s in starts else 0.0 for s in states}
        if 1 in counts.values() or _contradicts(counts, initial):  # others may be unseen
            raise ValueError("its starts cannot be told from reset; set initial_state_distrib")
        return initial
    if np.shape(stated) != (len(states),):
        raise ValueError(f"initial_state_distrib must have {len(states)} entries")
    initial = dict(zip(states, stated, strict=True))
    if _contradicts(counts, initial):
        raise ValueError("reset does not follow initial_state_distrib")
    return initial


def _contradicts(counts: Counter[Any], stated: Mapping[Any, float]) -> bool:
    """Whether some outcome was drawn far too often or too seldom, by the binomial's tails."""
    from scipy.special import bdtr, bdtrc

    outcomes = list({*counts, *stated})
    drawn = np.array([counts[outcome] for outcome in outcomes])
    prob = np.clip([stated.get(outcome, 0) for outcome in outcomes], 0, 1)
    at_most, at_least = bdtr(drawn, counts.total(), prob), bdtrc(drawn - 1, counts.total(), prob)
    return bool((np.minimum(at_most, at_least) < _IMPROBABLE).any())


def _listed(env: Any) -> dict[str, Any]:
    table = _table(env)

    def step(s: int, a: int) -> Any:
        if (s, a) not in table:
            raise ValueError(f"P leads to state {s!r}, which is not in {env.observation_space}")
        return table[s, a]

    _, listed = enumerate_steps(step, _initial(env), _members(env.action_space), max_states=10**9)
    return listed


def _members(space: Any) -> range:
    return range(space.start, space.start + space.n)


def _grid_shape(env: Any) -> tuple[int, int] | None:
    kind = type(env).__name__
    if kind == "FrozenLakeEnv":
        return env.nrow, env.ncol
    return env.shape if kind == "CliffWalkingEnv" else None
