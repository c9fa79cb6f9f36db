"""Files of whole episodes: `fqi deep play` writes them, A2C imitates them, and TD(λ) values them.

With E episodes and T steps in all, there are T + E observations, as each episode keeps its last.
Of an Atari observation only the newest frame is stored. docs/formats.md lists the arrays.
"""

import io
import os
import warnings
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from fqi.deep.envs.problems import Problem
from fqi.deep.formats import TRAJECTORIES
from fqi.deep.step import Array, Step
from fqi.files import expand_home, reading
from fqi.mdp.archive import MAX_UNPACKED_BYTES
from fqi.registry import SourceFile


class Examples(NamedTuple):
    observation: Array
    action: Array


class Trajectories:
    """The observations and actions of a file, checked against an environment."""

    def __init__(self, arrays: dict[str, Array], problem: Problem) -> None:
        lengths = arrays["lengths"]
        if lengths.ndim != 1 or lengths.dtype.kind not in "iu" or not lengths.size:
            raise ValueError("lengths must list each episode's steps, as whole numbers")
        if lengths.min() < 1:
            raise ValueError(f"episode {lengths.argmin()} has no steps")
        steps = sum(lengths.tolist())
        observations, actions = problem.observation_space, problem.action_space
        frame_shape = observations.shape or ()
        if problem.stack:
            frame_shape = frame_shape[1:]
        frame_count = steps + len(lengths)
        self._stack = problem.stack
        self._frames = _fitted("observations", arrays, (frame_count, *frame_shape), observations)
        self.actions = _fitted("actions", arrays, (steps, *(actions.shape or ())), actions)
        self._episode = np.repeat(np.arange(len(lengths)), lengths)
        self.first_step = np.cumsum(lengths) - lengths

    def sample(self, count: int, rng: np.random.Generator) -> Examples:
        step = rng.integers(len(self.actions), size=count)
        return Examples(self.observations(step), self.actions[step])

    def observations(self, step: Array, *, following: bool = False) -> Array:
        """What the agent saw at these steps, or with `following`, what each led to."""
        episode = self._episode[step]  # each earlier one has stored one frame more than its steps
        time = step + 1 if following else step
        if not self._stack:
            return np.asarray(self._frames[time + episode])
        history = time[:, None] + np.arange(1 - self._stack, 1)
        stacks: Array = self._frames[(history + episode[:, None]).clip(0)]
        stacks[history < self.first_step[episode, None]] = 0
        return stacks


def trajectories_file(name: object) -> SourceFile:
    """The bytes of the file that a setting names."""
    if not isinstance(name, str | os.PathLike):
        raise ValueError(f"trajectories must be given as the name of a file, not {name!r}")
    with reading(name):
        if expand_home(name).stat().st_size > MAX_UNPACKED_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_UNPACKED_BYTES:,} bytes")
    return SourceFile.read("trajectories", name)


def read_trajectories(file: SourceFile, problem: Problem) -> Trajectories:
    with reading(file.path.name):
        return Trajectories(TRAJECTORIES.read(io.BytesIO(file.code)), problem)


def read_rewarded_trajectories(
    file: SourceFile, problem: Problem
) -> tuple[Trajectories, Array, Array]:
    """Also each step's unclipped reward, and whether it terminated."""
    with reading(file.path.name):
        arrays = TRAJECTORIES.read(io.BytesIO(file.code), "rewards", "terminated")
        games = Trajectories(arrays, problem)
        steps = len(games.actions)
        ends = _fitted("terminated", arrays, games.first_step.shape, spaces.Discrete(2))
        terminated = np.zeros(steps, bool)
        terminated[np.cumsum(arrays["lengths"]) - 1] = ends
        rewards = _fitted("rewards", arrays, (steps,), spaces.Box(-np.inf, np.inf, (), np.float64))
        return games, rewards, terminated


class Recorder:
    """Gathers the games of one environment, for as long as they fit in a file."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._games: list[dict[str, Array]] = []
        self._game: dict[str, list[Any]] = {}
        self._bytes = 0

    def add(self, step: Step) -> None:
        if self._bytes > MAX_UNPACKED_BYTES:
            return
        if not self._game:
            first = stored_frame(step.observation, self._problem).copy()
            self._game = {"observations": [first], "actions": [], "rewards": []}
        self._game["observations"].append(stored_frame(step.next_observation, self._problem).copy())
        self._game["actions"].append(step.action[0])
        self._game["rewards"].append(step.score[0])
        if step.reset[0]:
            ending = {"lengths": [len(self._game["actions"])], "terminated": step.terminated}
            self._finish({name: np.array(x) for name, x in (self._game | ending).items()})

    def write(self, path: os.PathLike[str], made_by: str = "") -> None:
        if not self._games:
            raise ValueError("not even the first game fits in a file; shorten it with --horizon")
        names = self._games[0].keys()
        arrays = {name: np.concatenate([game[name] for game in self._games]) for name in names}
        TRAJECTORIES.write(path, arrays | {"made_by": made_by})

    def _finish(self, game: dict[str, Array]) -> None:
        self._game = {}
        self._bytes += sum(array.nbytes + 256 for array in game.values())
        if self._bytes <= MAX_UNPACKED_BYTES:
            self._games.append(game)
        else:
            warnings.warn(f"only the first {len(self._games)} games fit in the file", stacklevel=2)


def stored_frame(observations: Array, problem: Problem) -> Array:
    """What a file holds of the first environment's observation."""
    return np.asarray(observations[0, -1] if problem.stack else observations[0])


def _fitted(
    name: str, arrays: dict[str, Array], shape: tuple[int, ...], space: spaces.Space[Any]
) -> Array:
    """The array in the space's type, if no value changes on the way."""
    array = arrays[name]
    if array.shape != shape:
        raise ValueError(
            f"for this environment and these lengths, {name} must have shape {shape}, "
            f"not {array.shape}"
        )
    has_floats = array.dtype.kind == "f"
    if array.dtype.kind not in "biuf" or (has_floats and not np.isfinite(array).all()):
        raise ValueError(f"{name} must be finite numbers")
    kind: np.dtype[Any] = np.dtype(space.dtype)
    if kind.kind in "iu":
        low, high = np.iinfo(kind).min, np.iinfo(kind).max
        if isinstance(space, spaces.Discrete):
            low, high = 0, int(space.n) - 1
        if array.min() < low or array.max() > high or (has_floats and (array % 1).any()):
            raise ValueError(f"{name} must be whole numbers from {low} to {high}")
    return array.astype(kind, copy=False)
