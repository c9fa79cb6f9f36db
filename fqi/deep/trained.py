"""An agent as its user meets it, outside the runner."""

from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from fqi.deep.agent import Agent, choose_actions
from fqi.deep.envs.problems import Problem
from fqi.deep.step import Array, Flags


class Trained:
    """Takes the environment's own observations, and gives its own actions.

    Every other attribute is that of the agent itself, which is `unwrapped`. So is its class, as
    far as `isinstance` goes.
    """

    unwrapped: Any
    _problem: Problem

    def __init__(self, agent: Agent, problem: Problem) -> None:
        vars(self).update(unwrapped=agent, _problem=problem)

    def act(
        self, observations: Any, *, greedy: bool = True, allowed: ArrayLike | None = None
    ) -> Array:
        """Choose an action for each observation.

        Args:
            observations: A batch of the environment's own observations, such as `[observation]`.
            greedy: With False, the agent explores as it did while it learned.
            allowed: A (B, A) mask. An MDP's own is used wherever the observations tell it.

        Returns:
            B actions, each of which `env.step` takes as it is.

        Example:
            ```python
            observation, info = env.reset()
            (action,) = agent.act([observation])
            ```
        """
        rows = self._rows(observations)
        mask = self._mask(rows, allowed)
        actions = choose_actions(self.unwrapped, self._problem, rows, mask, greedy=greedy)
        return np.asarray(self._problem.translation.own_action(actions))

    def q_values(self, observations: Any, *, allowed: ArrayLike | None = None) -> Array:
        """Give the action values of an agent that has any.

        Args:
            observations: A batch of the environment's own observations.
            allowed: A (B, A) mask, as for `act`.

        Returns:
            (B, A) values, with the first action in column 0, and -inf for a forbidden one.
        """
        rows = self._rows(observations)
        q = self.unwrapped.q_values(rows)
        mask = self._mask(rows, allowed)
        return q if mask is None else np.where(mask, q, -np.inf)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.unwrapped)

    def __getattribute__(self, name: str) -> Any:
        if name == "q_values" and not hasattr(self.unwrapped, name):
            raise AttributeError(name)
        return super().__getattribute__(name)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.unwrapped, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.unwrapped, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.unwrapped, name)

    def __dir__(self) -> list[str]:
        return [*dir(self.unwrapped), "unwrapped"]

    def __reduce__(self) -> tuple[Any, ...]:
        return Trained, (self.unwrapped, self._problem)

    def _rows(self, observations: Any) -> Array:
        """Rows that are already flat, as those of a file of trajectories are, stay so."""
        translation, space = self._problem.translation, self._problem.observation_space
        if isinstance(observations, dict) or np.isscalar(observations):
            raise ValueError("give a batch of observations, such as [observation]")
        if translation.flattens and not _are_flat(observations, space.shape):
            return np.array([translation.observation(each) for each in observations])
        rows = np.asarray(observations)
        if not rows.ndim or rows.shape[1:] != space.shape:
            raise ValueError(
                f"give a batch of observations of shape {space.shape}, such as [observation], "
                f"not an array of shape {rows.shape}"
            )
        if not isinstance(space, spaces.Discrete):
            return rows
        if rows.dtype.kind not in "iu" or (rows < 0).any() or (rows >= space.n).any():
            raise ValueError(f"observations must be whole numbers from 0 to {space.n - 1}")
        return rows.astype(space.dtype)

    def _mask(self, rows: Array, allowed: ArrayLike | None) -> Flags | None:
        if allowed is None:
            try:
                return self._problem.allowed_at(rows)
            except ValueError as error:
                raise ValueError(f"{error}; pass allowed=[info['action_mask']]") from None
        mask, actions = np.asarray(allowed, bool), self._problem.action_space
        if not isinstance(actions, spaces.Discrete):
            raise ValueError("allowed is for discrete actions")
        if mask.shape != (len(rows), actions.n) or not mask.any(axis=1).all():
            shape = len(rows), int(actions.n)
            raise ValueError(f"allowed must have shape {shape}, and an action in each row")
        return mask


def _are_flat(observations: Any, shape: tuple[int, ...] | None) -> bool:
    if isinstance(observations, list | tuple):
        return all(isinstance(row, np.ndarray) and row.shape == shape for row in observations)
    return bool(np.shape(observations)[1:] == shape)
