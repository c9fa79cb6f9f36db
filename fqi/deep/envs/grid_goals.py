"""Any grid as an environment in Gymnasium's goal convention. States and goals are (row, column)."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from fqi.deep.step import Array
from fqi.envs.rendering import grid_shape
from fqi.gym import MDPEnv
from fqi.mdp import MDP

_GOAL_COLOUR = 204, 121, 167


class GridGoals(gymnasium.Env[dict[str, Array], int]):
    """Each episode draws its goal from the cells that can be reached. Nothing is paid.

    An agent must be able to wait at its goal, so a grid with no action named "stay" gets one.
    """

    def __init__(self, mdp: MDP, render: bool = False) -> None:
        self.render_mode = "rgb_array" if render else None
        self._grid = MDPEnv(mdp, observation="state", render_mode=self.render_mode)
        self.metadata, self._shape = self._grid.metadata, grid_shape(mdp)
        self._goals, self._added_stay = np.flatnonzero(mdp.reachable), mdp.num_actions
        cell = spaces.Box(0, np.array(self._shape, np.float32) - 0.5)
        self.observation_space = spaces.Dict(  # type: ignore[assignment]
            observation=cell, achieved_goal=cell, desired_goal=cell
        )
        count = mdp.num_actions + ("stay" not in (mdp.action_names or ()))
        self.action_space = spaces.Discrete(count)  # type: ignore[assignment]
        self._state = self._goal = 0
        self._forbids = self._grid._forbids

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Array], dict[str, Any]]:
        self._state = self._grid.reset(seed=seed)[0]
        self._goal = int(self._grid.np_random.choice(self._goals))
        return self._observation(), self._info()

    def step(self, action: int) -> tuple[dict[str, Array], float, bool, bool, dict[str, Any]]:
        terminated = False
        if action != self._added_stay:
            self._state, _, terminated, _, _ = self._grid.step(action)
        return self._observation(), 0.0, terminated, False, self._info()

    def render(self) -> Any:
        """The grid's own picture, with a frame around the goal."""
        if (image := self._grid.render()) is not None:
            side = len(image) // self._shape[0]
            top, left = (side * i for i in divmod(self._goal, self._shape[1]))
            offset = np.abs(np.indices((side, side)) - (side - 1) / 2).max(axis=0)
            image[top : top + side, left : left + side][offset >= 0.38 * (side - 1)] = _GOAL_COLOUR
        return image

    def _info(self) -> dict[str, Any]:
        mask = np.ones(self.action_space.n, np.int8)  # type: ignore[attr-defined]
        mask[: self._added_stay] = self._grid.mdp.allowed[self._state]
        return {"action_mask": mask}

    def _observation(self) -> dict[str, Array]:
        cells = [divmod(state, self._shape[1]) for state in (self._state, self._goal)]
        here, goal = np.array(cells, np.float32)
        return {"observation": here, "achieved_goal": here, "desired_goal": goal}


def describe_cells(mdp: MDP, cells: Array, *, one_hot: bool) -> Array:
    """The features of (B, 2) cells. Without any, the row and the column are each one-hot.

    With `one_hot`, the cell itself is, and nothing carries over to its neighbours.
    """
    (height, width), (row, column) = grid_shape(mdp), cells.astype(int).T
    if mdp.features is not None:
        return mdp.features[row * width + column]  # type: ignore[no-any-return]
    if one_hot:
        return (row * width + column)[:, None] == np.arange(mdp.num_states)  # type: ignore[no-any-return]
    both = row[:, None] == np.arange(height), column[:, None] == np.arange(width)
    return np.hstack(both)
