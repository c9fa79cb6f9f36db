"""What watches an agent's games in `fqi deep play`: a film, and its predicted distributions.

Each is given every step through `add`, as is a `Recorder` of trajectories.
"""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from fqi.deep.agents.dqn import DQN, Categorical, Quantiles
from fqi.deep.plan import Plan
from fqi.deep.replay import Batch
from fqi.deep.step import Array, Environments, Step, joined
from fqi.files import SIGNATURE, replacing

_MAX_FRAMES = 2000
_MAX_PIXELS = 4 * 10**8
_STEPS_SHOWN = 6


class Film:
    """Takes a frame after each step of the first game, while the frames fit in memory."""

    def __init__(self, envs: Environments) -> None:
        self._envs = envs
        self._is_over = False
        self.frames = [self._frame()]

    def add(self, step: Step) -> None:
        width, height = self.frames[0].size
        is_full = len(self.frames) >= min(_MAX_FRAMES, _MAX_PIXELS // (width * height))
        if is_full or step.reset[0]:
            self._is_over = True
        if not self._is_over:
            self.frames.append(self._frame())

    def write(self, path: Path) -> None:
        write_gif(self.frames, path, self._envs.steps_per_second)

    def _frame(self) -> Image.Image:
        return Image.fromarray(self._envs.render()).quantize()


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


class Distributions(NamedTuple):
    """For K steps. The (K, N) arrays are probabilities of `atoms`; without those, quantiles."""

    number: Array  # of the step, counted over all games
    reward: Array
    terminated: Array
    q: Array
    predicted: Array
    target: Array
    following: Array  # the target network's, at the next state
    atoms: Array | None


class _Candidate(NamedTuple):
    draw: float  # those with the lowest are kept, which makes a uniform sample
    number: int
    step: Step


class DistributionProbe:
    """What a distributional DQN predicts at a few random steps, beside the targets there.

    The rare kinds of step are among them: those that terminate, and those with a reward.
    """

    def __init__(self, agent: object, plan: Plan) -> None:
        if not (isinstance(agent, DQN) and isinstance(agent.head, Categorical | Quantiles)):
            raise ValueError("only a DQN with --head c51 or quantile predicts distributions")
        self._agent = agent
        self._discount = plan.problem.discount
        self._rng = np.random.default_rng(plan.seed("agent"))
        self._by_kind: defaultdict[tuple[bool, bool], list[_Candidate]] = defaultdict(list)
        self._count = 0

    def add(self, step: Step) -> None:
        kind = bool(step.terminated[0]), bool(step.reward[0])
        candidate = _Candidate(self._rng.random(), self._count, step)
        self._by_kind[kind] = sorted([*self._by_kind[kind], candidate])[:_STEPS_SHOWN]
        self._count += 1

    @torch.no_grad()
    def distributions(self) -> Distributions:
        """The targets are those of one step, without noise."""
        chosen = self._chosen()
        steps = [candidate.step for candidate in chosen]
        number = np.array([candidate.number for candidate in chosen])
        observation, action, reward, terminated, next_observation = joined(
            steps, "observation", "action", "reward", "terminated", "next_observation"
        )
        masks = [step.next_allowed for step in steps if step.next_allowed is not None]
        batch = Batch(
            observation=observation,
            action=action,
            reward=reward,
            discount=self._discount * ~terminated,
            next_observation=next_observation,
            weight=np.ones(len(steps)),
            slot=number,
            next_allowed=np.concatenate(masks) if masks else None,
        )

        head = self._agent.head
        self._agent.network.set_mode(fitting=False, noise=False)
        predicted, target, following = self._agent.compare(batch)
        q = head.q(predicted)
        atoms = None
        if isinstance(head, Categorical):
            predicted, following = predicted.softmax(-1), following.softmax(-1)
            atoms = head.atoms.numpy(force=True)
        return Distributions(
            number=number,
            reward=reward,
            terminated=terminated,
            q=q.numpy(force=True),
            predicted=predicted.numpy(force=True),
            target=target.numpy(force=True),
            following=following.numpy(force=True),
            atoms=atoms,
        )

    def _chosen(self) -> list[_Candidate]:
        """One of each kind in turn until there are enough, in the order of play."""
        in_turns = sorted(turn for kept in self._by_kind.values() for turn in enumerate(kept))
        chosen = [candidate for _, candidate in in_turns[:_STEPS_SHOWN]]
        return sorted(chosen, key=lambda candidate: candidate.number)
