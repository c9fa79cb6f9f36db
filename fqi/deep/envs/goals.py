"""Problems of reaching a goal: any grid, or an environment in Gymnasium's goal convention.

An agent sees one row of floats: observation, achieved goal, desired goal, steps left. The score of
an episode is 1 if it ends nearer to its goal than a threshold, and 0 if not.

Any grid as an environment in Gymnasium's goal convention. States and goals are (row, column).
"""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces

from fqi.deep.envs.problems import Problem, load_source, make_env, sampled_problem
from fqi.deep.envs.vector import Env, GymEnvironments, Maker
from fqi.deep.settings import ATARI, Settings
from fqi.deep.step import Array, Flags
from fqi.envs.grids import grid_shape
from fqi.files import reading
from fqi.gym import MDPEnv
from fqi.mdp import MDP

DEFAULT_HORIZON = 50

_KEYS = ("observation", "achieved_goal", "desired_goal")
_NEEDS = "reaching goals needs a grid, or observations that are a dict of " + ", ".join(_KEYS)


class Parts(NamedTuple):
    state: Array
    achieved: Array
    desired: Array
    steps_left: Array

    def distance(self) -> Array:
        return np.linalg.norm(self.achieved - self.desired, axis=-1)  # type: ignore[no-any-return]


def split(rows: Array, goal_size: int) -> Parts:
    """Views of the parts of rows, along the last axis."""
    achieved, desired = -1 - 2 * goal_size, -1 - goal_size
    return Parts(
        rows[..., :achieved], rows[..., achieved:desired], rows[..., desired:-1], rows[..., -1]
    )


@dataclass(frozen=True, kw_only=True)
class GoalProblem(Problem):
    """`describe` turns a batch of states, or of goals, into what a network should see of them."""

    make_one: Maker
    horizon: int
    goal_size: int
    describe: Callable[[Array], Array]

    def allowed_at(self, observations: Array) -> Flags | None:
        if not (self.forbids and self.mdp):
            return super().allowed_at(observations)
        row, column = split(observations, self.goal_size).state.astype(int).T
        mask = np.ones((len(row), self.action_space.n), np.bool_)  # type: ignore[attr-defined]
        mask[:, : self.mdp.num_actions] = self.mdp.allowed[row * grid_shape(self.mdp)[1] + column]
        return mask


class GoalRows(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Dicts become rows, and success takes the place of the reward."""

    def __init__(self, env: Env, horizon: int, threshold: float) -> None:
        super().__init__(env)
        seen = env.observation_space
        if not (isinstance(seen, spaces.Dict) and set(_KEYS) <= set(seen.spaces)):
            got = f"of {', '.join(seen)}" if isinstance(seen, spaces.Dict) else type(seen).__name__
            raise ValueError(f"{_NEEDS}, not {got}")
        self._spaces = {key: seen[key] for key in _KEYS}
        if not all(space.is_np_flattenable for space in self._spaces.values()):
            raise ValueError(f"its observations, {seen}, do not fit an array; wrap it so they do")
        boxes: list[Any] = [spaces.flatten_space(space) for space in self._spaces.values()]
        _, self.goal_size, desired_size = (box.shape[0] for box in boxes)
        if self.goal_size != desired_size:
            raise ValueError(
                f"its achieved_goal has {self.goal_size} numbers, but desired_goal {desired_size}"
            )
        low, high = (
            _row(*(box.low for box in boxes), 0),
            _row(*(box.high for box in boxes), horizon),
        )
        self.observation_space = spaces.Box(low, high)
        self._horizon, self._threshold, self._steps_left = horizon, threshold, 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        self._steps_left = self._horizon
        return self._flat(observation), info

    def step(self, action: Any) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        observation, _, terminated, truncated, info = self.env.step(action)
        self._steps_left -= 1
        row, truncated = self._flat(observation), truncated or not self._steps_left
        is_over = terminated or truncated
        success = is_over and split(row, self.goal_size).distance() < self._threshold
        return row, float(success), terminated, truncated, info

    def _flat(self, observation: dict[str, Any]) -> Array:
        parts = (spaces.flatten(space, observation[key]) for key, space in self._spaces.items())
        return _row(*parts, self._steps_left)


def load_goal_problem(settings: Settings, threshold: float) -> GoalProblem:
    """A grid keeps its MDP but has no oracle, as its rewards are not what is learned."""
    if str(settings.env).startswith(ATARI):
        raise ValueError(f"{settings.env}: {_NEEDS}")
    found = load_source(settings)
    describe: Callable[[Array], Array] = np.asarray
    with reading(settings.env if isinstance(settings.env, str) else "env"):
        if isinstance(found, MDP):
            if found.grid_shape is None:
                raise ValueError(f"{_NEEDS}, and this MDP is not a grid")
            horizon = int(found._stated.get("horizon", DEFAULT_HORIZON))
            mdp = found.replace(horizon=horizon)
            inner: Maker = partial(GridGoals, mdp)
            describe = partial(describe_cells, mdp, one_hot=settings.features != "own")
            settings = replace(settings, features="own", discount=mdp.discount)
        else:
            mdp, inner = None, partial(make_env, found, horizon=settings.horizon)
            with closing(inner(False)) as env:
                own_limit = env.spec.max_episode_steps if env.spec else None
            horizon = settings.horizon or own_limit or DEFAULT_HORIZON
        make_one = partial(_make_rows, inner, horizon, threshold)
        with closing(make_one(False)) as rows:
            more = {"mdp": mdp, "goal_size": rows.goal_size}
        problem = sampled_problem(partial(GymEnvironments, make_one, horizon), settings)
    return GoalProblem(
        **vars(problem) | more, make_one=make_one, horizon=horizon, describe=describe
    )


def _make_rows(inner: Maker, horizon: int, threshold: float, render: bool) -> GoalRows:
    return GoalRows(inner(render), horizon, threshold)


def _row(*parts: Any) -> Array:
    return np.concatenate([*parts[:-1], parts[-1:]], dtype=np.float32)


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
        self.forbids_actions = self._grid.forbids_actions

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
