"""A fixed buffer of whole games, T steps in all, and the returns that follow from it.

An episode is a game, or with `life_loss` a life. Returns stop at its end, and bootstrap on the
value of its last observation unless it terminated.
"""

import math
from collections.abc import Callable

import numpy as np

from fqi.deep.envs.problems import Problem
from fqi.deep.returns import lambda_returns
from fqi.deep.step import Array, Flags
from fqi.deep.storage.trajectories import Trajectories

OFFSETS = np.arange(-30, 31)

_CHUNK = 256  # observations in a pass through a network, and episodes in a pass back through time


class Buffer:
    """`score` and `terminated` are (T,). So are `states` of an MDP, and `ram` is (T, 128)."""

    def __init__(
        self,
        games: Trajectories,
        problem: Problem,
        score: Array,
        terminated: Flags,
        *,
        states: Array | None = None,
        ram: Array | None = None,
    ) -> None:
        self.games, self.states, self.ram = games, states, ram
        self.allowed_at = problem.allowed_at
        self.game_scores: list[float] = np.add.reduceat(score, games.first_step).tolist()
        self._reward = score.clip(-1, 1) if problem.stack else score
        self._discount = problem.discount * ~terminated
        self._ended = terminated.copy()
        self._ended[games.first_step - 1] = True  # the first game's -1 is the last game's end
        self._episode: Array = np.cumsum(self._ended) - self._ended

    def __len__(self) -> int:
        return len(self._reward)

    def apply(
        self, function: Callable[[Array], Array], steps: Array, *, following: bool = False
    ) -> Array:
        """A function of the observations at these steps, or of those that follow them."""
        seen = (self.games.observations(chunk, following=following) for chunk in chunks(steps))
        return np.concatenate([function(observations) for observations in seen])

    def values(self, function: Callable[[Array], Array]) -> tuple[Array, Array]:
        """A function of each step's observation and of its next one, for the price of one."""
        following = self.apply(function, np.arange(len(self)), following=True)
        values = np.roll(following, 1, axis=0)
        values[self.games.first_step] = self.apply(function, self.games.first_step)
        return values, following

    def returns(self, next_value: Array, td_lambda: float) -> Array:
        """Each step's λ-return: the one-step target at λ = 0, and Monte Carlo's at λ = 1."""
        returns, last = np.empty(len(self)), np.flatnonzero(self._ended)
        lengths = np.diff(last, prepend=-1)
        for group in chunks(np.argsort(lengths)):
            # Episodes of similar length side by side. The shorter ones repeat their last step.
            time = np.arange(lengths[group].max())[:, None]
            steps = last[group] - (lengths[group] - 1 - time).clip(0)
            returns[steps] = lambda_returns(
                self._reward[steps],
                self._discount[steps],
                next_value[steps],
                ended=self._ended[steps],
                td_lambda=td_lambda,
            )
        return returns

    def reward_distances(self) -> Array:
        """Steps to the episode's next reward that is not 0. It is nan if there is none."""
        steps, paying = np.arange(len(self)), np.flatnonzero(self._reward)
        following = np.append(paying, len(self))[np.searchsorted(paying, steps)]
        is_ours = np.append(self._episode, -1)[following] == self._episode
        return np.where(is_ours, following - steps, np.nan)

    def neighbours(self, steps: Array) -> tuple[Array, Flags]:
        """The steps at each offset from these, (B, 61), and which are in the same episode."""
        wanted = steps[:, None] + OFFSETS
        near = wanted.clip(0, len(self) - 1)
        return near, (near == wanted) & (self._episode[near] == self._episode[steps, None])


def chunks(steps: Array, size: int = _CHUNK) -> list[Array]:
    return np.array_split(steps, math.ceil(len(steps) / size))
