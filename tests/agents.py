"""Environments and agents that the tests of the deep layer share."""

from contextlib import contextmanager

import gymnasium
import numpy as np
import torch
from gymnasium import spaces

import fqi.deep
from fqi.deep.agent import built_agent
from fqi.deep.plan import make_plan

from examples import from_rows


class Counting(gymnasium.Env):
    """Shows (episode's number, step), and pays 1, 2, 3, ... Each seed takes the next length."""

    observation_space = spaces.Box(0, np.inf, (2,))
    action_space = spaces.Discrete(2)

    def __init__(self, *lengths, truncate=False):
        self.lengths, self.truncate, self.episode = lengths, truncate, 0

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.length = self.lengths[seed % len(self.lengths)]
            self.episode = 1000 * self.length
        self.episode, self.time = self.episode + 1, 0
        return np.float32([self.episode, 0]), {}

    def step(self, action):
        self.time += 1
        over = self.time == self.length
        ends = over and not self.truncate, over and self.truncate
        return np.float32([self.episode, self.time]), self.time, *ends, {}


class Random:
    """Acts at random, and keeps every step."""

    def __init__(self, ctx):
        self.ctx, self.steps = ctx, []
        ctx.action_space.seed(int(ctx.rng.integers(2**31)))

    def act(self, observations, *, greedy=False):
        return np.array([self.ctx.action_space.sample() for _ in observations])

    def learn(self, step):
        self.steps.append(step)

    def get_state(self):
        return {}

    def set_state(self, state):
        pass


def collect(capacity=1000, n_steps=1, **settings):
    """A Random agent that has also put its steps in a replay."""

    class Collecting(Random):
        def __init__(self, ctx):
            super().__init__(ctx)
            self.replay = fqi.deep.Replay(ctx, capacity, n_steps=n_steps)

        def learn(self, step):
            super().learn(step)
            self.replay.add(step)

    return fqi.deep.run(Collecting, eval_episodes=0, **settings).agent


@contextmanager
def built(agent, on="cpu", **settings):
    with built_agent(make_plan(agent, settings), torch.device(on)) as (made, ctx):
        yield made, ctx


def corridor(unit=1):
    """Action 0 ends the episode for 0.3. Action 1 moves on, and pays 1 after four states."""
    rows = [(s, a, s + 1 if a and s < 3 else -1, 1) for s in range(4) for a in range(2)]
    reward = [[0.3 * unit, 0]] * 3 + [[0.3 * unit, unit]]
    return from_rows(rows, reward, initial=[1, 0, 0, 0], discount=0.9, horizon=10)


def untimed(progress):
    return progress.drop(columns="steps_per_second")
