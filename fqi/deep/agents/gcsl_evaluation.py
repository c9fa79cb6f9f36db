"""Evaluating a policy on goals. Episodes run side by side, so that the network sees batches."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from numbers import Real
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from fqi.deep.envs.goals import GoalProblem, split
from fqi.deep.envs.vector import Adapted, Env
from fqi.deep.step import Array

_AT_ONCE = 25

Act = Callable[[Array], Array]


class Attempt(NamedTuple):
    """One episode, as lists with an entry for each step. It has one more observation."""

    observations: list[Array]
    actions: list[int]
    rewards: list[float]
    last_info: dict[str, Any]


def attempt_goals(act: Act, problem: GoalProblem, count: int, seed: int) -> list[Attempt]:
    """Episode i has the seed + i, so every evaluation of a run meets the same goals."""
    with ExitStack() as stack:
        envs = [
            stack.enter_context(closing(Adapted(problem.make_one(False), problem.horizon)))
            for _ in range(min(count, _AT_ONCE))
        ]
        firsts = range(0, count, _AT_ONCE)
        return [x for i in firsts for x in _attempt_once(act, envs[: count - i], seed + i)]


def goal_columns(attempts: Sequence[Attempt], goal_size: int) -> dict[str, float]:
    """Each number in the last steps' `info` gets a column too."""
    ends = split(np.array([attempt.observations[-1] for attempt in attempts]), goal_size)
    success = fmean(attempt.rewards[-1] for attempt in attempts)
    diagnostics: dict[str, list[float]] = {}
    for attempt in attempts:
        for name, value in attempt.last_info.items():
            if isinstance(value, Real | np.bool_):
                diagnostics.setdefault(f"Eval info {name}", []).append(float(value))
    return {
        "returns_eval": success,
        "Eval num episodes": len(attempts),
        "Eval avg final dist": fmean(ends.distance()),
        "Eval success ratio": success,
    } | {name: fmean(values) for name, values in diagnostics.items()}


def as_trajectories(attempts: Sequence[Attempt]) -> dict[str, Array]:
    names = "observations", "actions", "rewards"
    arrays = {name: np.concatenate([getattr(each, name) for each in attempts]) for name in names}
    return arrays | {"lengths": np.array([len(attempt.actions) for attempt in attempts])}


def _attempt_once(act: Act, envs: Sequence[Env], seed: int) -> list[Attempt]:
    attempts = [Attempt([env.reset(seed=seed + i)[0]], [], [], {}) for i, env in enumerate(envs)]
    under_way = dict(enumerate(attempts))
    while under_way:
        actions = act(np.array([attempt.observations[-1] for attempt in under_way.values()]))
        for (i, attempt), action in zip(list(under_way.items()), actions, strict=True):
            observation, reward, terminated, truncated, info = envs[i].step(action)
            attempt.observations.append(observation)
            attempt.actions.append(action)
            attempt.rewards.append(float(reward))
            if terminated or truncated:
                under_way.pop(i).last_info.update(info)
    return attempts
