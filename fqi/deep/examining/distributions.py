"""What a distributional DQN predicts at a few steps of its games, beside the targets there."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import torch

from fqi.deep.agents.dqn import DQN
from fqi.deep.agents.heads import Categorical, Quantiles
from fqi.deep.buffers.replay import Batch
from fqi.deep.step import Array, Step, joined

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
