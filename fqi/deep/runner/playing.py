"""Whole games without learning: for evaluation, GIFs and files of trajectories."""

import copy
import inspect
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import numpy as np
from gymnasium import spaces
from torch import Tensor

from fqi.deep.agent import Agent
from fqi.deep.allowed import or_first_allowed, random_actions
from fqi.deep.envs.problems import Problem
from fqi.deep.plan import Plan
from fqi.deep.step import Array, Environments, Flags, Step


def play(
    agent: Agent,
    envs: Environments,
    problem: Problem,
    epsilon: float,
    rng: np.random.Generator,
) -> Iterator[Step]:
    """Greedy steps of one environment, without end. A share `epsilon` of the actions is random."""
    space = copy.deepcopy(problem.action_space)  # the agent may draw from the original
    while True:
        if rng.random() >= epsilon:
            action = choose_actions(agent, problem, envs.observation, envs.allowed, greedy=True)
        elif envs.allowed is None:
            space.seed(int(rng.integers(2**31)))
            action = np.array([space.sample()])
        else:
            action = random_actions(rng, envs.allowed.shape[1], 1, envs.allowed)
        yield envs.step(action)


@contextmanager
def evaluation(
    agent: Agent, plan: Plan, epsilon: float, *, render: bool = False
) -> Iterator[tuple[Iterator[Step], Environments]]:
    """`play` in an environment of its own, and on the same seed each time."""
    seed = plan.seed("evaluation")
    with closing(plan.problem.make(1, seed, render=render)) as envs:
        yield play(agent, envs, plan.problem, epsilon, np.random.default_rng(seed)), envs


def games(steps: Iterator[Step], count: int) -> Iterator[Step]:
    """The steps of the next `count` whole games."""
    while count:
        yield (step := next(steps))
        count -= int(step.reset[0])


def draw_actions(logits: Array | Tensor, rng: np.random.Generator) -> Array:
    """The largest of the logits plus Gumbel noise is a draw from their softmax."""
    array = logits.numpy(force=True) if isinstance(logits, Tensor) else logits
    return np.asarray((array + rng.gumbel(size=array.shape)).argmax(axis=1))


def ask(agent: Any, observations: Array, allowed: Flags | None, *, greedy: bool) -> Any:
    """Call `act`, with the mask if there is one and it takes it."""
    if allowed is None or "allowed" not in inspect.signature(agent.act).parameters:
        return agent.act(observations, greedy=greedy)
    return agent.act(observations, greedy=greedy, allowed=allowed)


def choose_actions(
    agent: Agent, problem: Problem, observations: Array, allowed: Flags | None, *, greedy: bool
) -> Array:
    """The agent's actions, checked. None of them is forbidden."""
    answer = ask(agent, observations, None if problem.legacy else allowed, greedy=greedy)
    actions = _checked_actions(answer, problem.action_space, len(observations))
    if allowed is None or problem.legacy:
        return or_first_allowed(actions, allowed)
    forbidden = ~allowed[np.arange(len(actions)), actions]
    if forbidden.any():
        row = forbidden.argmax()
        raise ValueError(
            f"act chose action {actions[row]}, which is forbidden at the observation "
            f"{observations[row].tolist()!r:.80}; give act a parameter allowed, for the mask"
        )
    return actions


def _checked_actions(actions: Any, space: spaces.Space[Any], count: int) -> Array:
    """An agent's answer as an array that the environments take. ale-py checks too little."""
    array = actions.numpy(force=True) if isinstance(actions, Tensor) else np.asarray(actions)
    if array.shape != (shape := (count, *(space.shape or ()))):
        raise ValueError(f"act must return shape {shape}, not {array.shape}")
    if isinstance(space, spaces.Discrete):
        if array.dtype.kind not in "iu" or array.min() < 0 or array.max() >= space.n:
            raise ValueError(f"act must return whole numbers from 0 to {space.n - 1}, not {array}")
    elif isinstance(space, spaces.Box):
        if np.isnan(array).any():
            raise FloatingPointError("an action is nan")
        array = array.clip(space.low, space.high)
    return array.astype(space.dtype)
