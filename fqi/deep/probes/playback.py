"""The start of a game as a GIF.

What a distributional DQN predicts at a few steps of its games, beside the targets there.
"""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from fqi.deep.agents.dqn import DQN, Categorical, Quantiles
from fqi.deep.replay import Batch
from fqi.deep.step import Array, Environments, Step, joined
from fqi.files import SIGNATURE, replacing

_MAX_FRAMES, _MAX_PIXELS = 2000, 4 * 10**8


class Film:
    """Takes a frame after each step of the first game, while the frames fit in memory."""

    def __init__(self, envs: Environments) -> None:
        self._envs, self._is_over = envs, False
        self.frames: list[Image.Image] = []
        self._take()

    def add(self, step: Step) -> None:
        width, height = self.frames[0].size
        is_full = len(self.frames) >= min(_MAX_FRAMES, _MAX_PIXELS // (width * height))
        self._is_over = self._is_over or is_full or bool(step.reset[0])
        if not self._is_over:
            self._take()

    def write(self, path: Path) -> None:
        write_gif(self.frames, path, self._envs.steps_per_second)

    def _take(self) -> None:
        self.frames.append(Image.fromarray(self._envs.render()).quantize())


def write_gif(frames: Iterable[Image.Image], path: Path, per_second: float) -> None:
    first, *rest = frames
    milliseconds = max(20, 1000 / per_second)  # viewers slow down any faster
    with replacing(path) as file:
        first.save(
            file,
            "GIF",
            save_all=True,
            append_images=rest,
            duration=milliseconds,
            loop=0,
            comment=SIGNATURE,
        )


_SHOWN = 6

_Kind = tuple[bool, bool]  # whether a step terminates, and whether it pays


class Distributions(NamedTuple):
    """For K steps. The (K, N) arrays are probabilities of `atoms`; without those, quantiles."""

    number: Array  # of the step, counted over all games
    reward: Array
    terminated: Array
    q: Array
    predicted: Array
    target: Array
    following: Array
    atoms: Array | None


class Selection:
    """A random few steps, with the rare kinds among them: those that terminate, or pay."""

    def __init__(self, agent: object, discount: float, rng: np.random.Generator) -> None:
        if not (isinstance(agent, DQN) and isinstance(agent._head, Categorical | Quantiles)):
            raise ValueError("only a DQN with --head c51 or quantile predicts distributions")
        self._agent, self._discount, self._rng = agent, discount, rng
        self._kept: defaultdict[_Kind, list[tuple[float, int, Step]]] = defaultdict(list)
        self._count = 0

    def add(self, step: Step) -> None:
        kept = self._kept[bool(step.terminated[0]), bool(step.reward[0])]
        kept[:] = sorted([*kept, (self._rng.random(), self._count, step)])[:_SHOWN]
        self._count += 1

    @torch.no_grad()
    def distributions(self) -> Distributions:
        """The targets are those of one step, without noise."""
        in_turns = sorted((i, *each) for kept in self._kept.values() for i, each in enumerate(kept))
        steps = dict(sorted((number, step) for _, _, number, step in in_turns[:_SHOWN]))
        names = "observation", "action", "reward", "terminated", "next_observation"
        observation, action, reward, terminated, next_observation = joined(
            list(steps.values()), *names
        )
        number, discount = np.array(list(steps)), self._discount * ~terminated
        batch = Batch(observation, action, reward, discount, next_observation, discount, number)
        masks = [step.next_allowed for step in steps.values() if step.next_allowed is not None]
        if masks:
            batch = batch._replace(next_allowed=np.concatenate(masks))
        self._agent.network.set_mode(fitting=False, noise=False)
        predicted, target, following = self._agent._compare(batch)
        head, q, atoms = self._agent._head, self._agent._head.q(predicted), None
        if isinstance(head, Categorical):
            predicted, following = predicted.softmax(-1), following.softmax(-1)
            atoms = head.atoms.numpy(force=True)
        arrays = [x.numpy(force=True) for x in (q, predicted, target, following)]
        return Distributions._make([number, reward, terminated, *arrays, atoms])
