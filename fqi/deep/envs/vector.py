"""Gymnasium environments, side by side and in the spaces that agents expect."""

from collections.abc import Callable
from typing import Any, SupportsFloat, cast

import gymnasium
import numpy as np
from gymnasium import wrappers
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from numpy.typing import NDArray

from fqi.deep.envs.grid_goals import GridGoals
from fqi.deep.envs.translating import Translation
from fqi.deep.step import Array, Flags, Step, with_last_observations
from fqi.gym import MDPEnv

Env = gymnasium.Env[Any, Any]
Maker = Callable[[bool], Env]  # of whether it should render

_LONGEST_EPISODE = 27_000  # as on Atari; without a limit, an evaluation might never end


class GymEnvironments:
    """They step in this process, one after the other, whatever the `threads`."""

    def __init__(
        self,
        make: Maker,
        horizon: int | None,
        count: int,
        seed: int,
        *,
        threads: int = 1,
        render: bool = False,
        legacy: bool = False,
    ) -> None:
        makers = [lambda: Adapted(make(render), horizon, legacy=legacy)] * count
        self._envs = SyncVectorEnv(makers, autoreset_mode=AutoresetMode.SAME_STEP)
        first = cast(Adapted, self._envs.envs[0])
        self.translation, self._forbids = first.translation, first.forbids
        self.steps_per_second = float(self._envs.metadata.get("render_fps") or 30)
        self.observation: Array
        self.observation, info = self._envs.reset(seed=seed)
        self.allowed = self._mask(info)

    def step(self, action: Array) -> Step:
        before, allowed = self.observation, self.allowed
        self.observation, reward, terminated, truncated, info = self._envs.step(action)
        reset = terminated | truncated
        self.allowed = next_allowed = self._mask(info)
        if next_allowed is not None and reset.any():
            last = info["final_info"]["action_mask"].astype(bool)
            next_allowed = np.where(reset[:, None], last, next_allowed)
        return Step(
            observation=before,
            action=action,
            reward=reward,
            next_observation=with_last_observations(self.observation, reset, info),
            terminated=terminated,
            truncated=truncated & ~terminated,
            score=reward,
            reset=reset,
            allowed=allowed,
            next_allowed=next_allowed,
        )

    def render(self) -> NDArray[np.uint8]:
        env = self._envs.envs[0]
        if env.render_mode != "rgb_array":
            raise ValueError("this environment draws nothing: it has no render_mode 'rgb_array'")
        try:
            return np.asarray(env.render(), np.uint8)
        except gymnasium.error.DependencyNotInstalled as error:
            raise ValueError(str(error)) from None

    def close(self) -> None:
        self._envs.close()

    def _mask(self, info: dict[str, Any]) -> Flags | None:
        return info["action_mask"].astype(bool) if self._forbids else None


class Adapted(gymnasium.Wrapper[Any, Any, Any, Any]):
    """An environment in the agent's spaces, and with a time limit."""

    def __init__(self, env: Env, horizon: int | None, *, legacy: bool = False) -> None:
        own_limit = env.spec and env.spec.max_episode_steps
        super().__init__(wrappers.TimeLimit(env, horizon or own_limit or _LONGEST_EPISODE))
        self.translation = Translation(env.observation_space, env.action_space, legacy=legacy)
        self.observation_space = self.translation.observation_space
        self.action_space = self.translation.action_space
        # In other environments, such as Taxi, `action_mask` is advice that they do not enforce.
        self.forbids = isinstance(env.unwrapped, MDPEnv | GridGoals) and env.unwrapped._forbids

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        return self.translation.observation(observation), info

    def step(self, action: Any) -> tuple[Array, SupportsFloat, bool, bool, dict[str, Any]]:
        own_action = self.translation.own_action(action)
        observation, reward, terminated, truncated, info = self.env.step(own_action)
        return self.translation.observation(observation), reward, terminated, truncated, info
