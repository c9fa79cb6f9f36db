"""Between an environment's own spaces and those that agents work in.

Observations are a Box or a Discrete from 0; of anything else, the parts that are numbers are
flattened into one row. Discrete actions count from 0, and a Box of actions becomes [-1, 1].
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from fqi.deep.step import Array

Space = spaces.Space[Any]

_NUMBERS = spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary


class _Part(NamedTuple):
    keys: tuple[str | int, ...]  # that lead to it, through Dicts and Tuples
    space: Space


class Translation:
    """`observation_space` and `action_space` are the agent's. `legacy` keeps a Dict's text."""

    def __init__(self, observations: Space, actions: Space, *, legacy: bool = False) -> None:
        self._parts = list(_usable_parts(observations, (), legacy))
        if not self._parts:
            raise ValueError(
                f"its observations, a {type(observations).__name__}, have no part that is an "
                "array of numbers; wrap it so they do"
            )
        is_numbered = isinstance(observations, spaces.Discrete) and not observations.start
        self.flattens = not (is_numbered or isinstance(observations, spaces.Box))
        self.observation_space = observations
        if self.flattens:
            kept = spaces.Tuple(part.space for part in self._parts)
            self.observation_space = spaces.flatten_space(kept)
        self._own_actions, self.action_space = actions, _agents_actions(actions)

    def observation(self, own: Any) -> Array:
        """Always a new array, as an environment may write its next observation into its last."""
        space = self.observation_space
        try:
            if self.flattens:
                own = np.concatenate([_flat(part, own) for part in self._parts])
            array = np.asarray(own).astype(space.dtype, casting="same_kind")
        except (LookupError, TypeError, ValueError) as error:
            cause = f"{type(error).__name__}: {error}"
            raise ValueError(f"an observation does not fit its space ({cause})") from None
        if array.shape != space.shape:
            raise ValueError(f"an observation has shape {array.shape}, not {space.shape}")
        if isinstance(space, spaces.Discrete) and not 0 <= int(array) < space.n:
            raise ValueError(f"the observation {array} is not in its space, {space}")
        return array

    def own_action(self, action: Any) -> Any:
        """Of one action, or of a batch."""
        own = self._own_actions
        if isinstance(own, spaces.Discrete):
            return action + own.start
        if isinstance(own, spaces.Box):
            low, high = own.low.astype(np.float64), own.high.astype(np.float64)
            scaled = (low + high) / 2 + action * (high - low) / 2
            return np.asarray(scaled.clip(low, high), own.dtype)
        return action

    def byte_ranges(self) -> tuple[Array, Array]:
        """For each entry of a flattened observation: `low` and `high - low` if it is a byte.

        Any other entry has 0 and 1.
        """
        lows, widths = [], []
        for _, space in self._parts:
            if isinstance(space, spaces.Box) and space.dtype == np.uint8:
                lows.append(space.low.ravel())
                widths.append((space.high - space.low).ravel().clip(min=1))
            else:
                lows.append(np.zeros(spaces.flatdim(space), np.uint8))
                widths.append(np.ones(spaces.flatdim(space), np.uint8))
        return np.concatenate(lows), np.concatenate(widths)


def _usable_parts(space: Space, keys: tuple[str | int, ...], legacy: bool) -> Iterator[_Part]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        inner = space.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        for key, each in inner:
            if legacy or not isinstance(each, spaces.Text):
                yield from _usable_parts(each, (*keys, key), legacy)
    elif _fits_an_array(space):
        yield _Part(keys, space)


def _fits_an_array(space: Space) -> bool:
    try:
        return space.is_np_flattenable and spaces.flatdim(space) > 0
    except NotImplementedError:  # a space of a package's own, such as MiniGrid's missions
        return False


def _flat(part: _Part, observation: Any) -> Any:
    for key in part.keys:
        observation = observation[key]
    return spaces.flatten(part.space, observation)


def _agents_actions(own: Space) -> Space:
    if isinstance(own, spaces.Discrete):
        return spaces.Discrete(int(own.n))
    if not isinstance(own, _NUMBERS):
        raise ValueError(f"its actions are a {type(own).__name__}; wrap it so they are an array")
    if not isinstance(own, spaces.Box):
        return own
    if np.dtype(own.dtype).kind != "f":
        raise ValueError("its actions are a Box of whole numbers; wrap it so they are a Discrete")
    if not own.is_bounded():
        raise ValueError(f"its actions, a Box of shape {own.shape}, have no bounds; give it some")
    one = np.ones(own.shape, own.dtype)
    return spaces.Box(-one, one, dtype=one.dtype.type)
