"""What the probes of a softmax policy start from: a saved actor, and a set of states.

A set of states is a file of trajectories. Several probes fit a small model to one.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fqi.deep.actions import among
from fqi.deep.agents.actor_critic import ActorCritic
from fqi.deep.agents.elastic import Elastic
from fqi.deep.agents.empowerment import Empowerment
from fqi.deep.bodies import as_tensor
from fqi.deep.checkpoints import find_checkpoint, restore
from fqi.deep.plan import Plan
from fqi.deep.step import Flags
from fqi.deep.trajectories import read_trajectories, trajectories_file
from fqi.learning.devices import seeded_torch, using_threads
from fqi.system import progress_bar, usable_cores

_BATCH_SIZE = 40
_WEIGHT_DECAY = 1e-5
_BAR = "{desc}: {n}/{total} epochs{postfix} [{elapsed}<{remaining}]"


class Actor:
    """An agent whose policy is the softmax of a network's logits."""

    def __init__(self, agent: Any, plan: Plan) -> None:
        self.agent = agent
        self.plan = plan
        self.problem = plan.problem
        network: Any = getattr(agent, "network", None)
        if isinstance(agent, Elastic):
            self.network: nn.Module = network["policy"].eval()
        elif isinstance(agent, Empowerment) or isinstance(network, ActorCritic):
            self.network = network.eval()
        else:
            raise ValueError(f"{plan.agent.name} has no softmax actor, as a2c and empowerment have")
        self.has_critic = isinstance(self.network, ActorCritic)
        self.device = next(self.network.parameters()).device

    @classmethod
    def load(cls, path: Path, changes: Mapping[str, Any], *, trust: bool) -> "Actor":
        """Of a checkpoint, or of a run's best one."""
        path = find_checkpoint(path)
        agent, plan = restore(path, changes, trust=trust)
        try:
            return cls(agent, plan)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None

    def tensor(self, values: Any) -> Tensor:
        return as_tensor(values, self.device)

    def allowed_at(self, observations: Tensor) -> Flags | None:
        """For a set of states, which holds no masks."""
        if not self.problem.forbids:
            return None
        return self.problem.allowed_at(observations.numpy(force=True))

    def logits(self, observations: Tensor, allowed: Flags | None = None) -> Tensor:
        if self.has_critic:
            logits, _ = self.network(observations)
        else:
            logits = self.network(observations)
        return self.masked(logits, allowed)

    def masked(self, logits: Tensor, allowed: Flags | None) -> Tensor:
        return logits if self.problem.version_1 else among(logits, allowed)

    @contextmanager
    def working(self) -> Iterator[np.random.Generator]:
        """As in a run: all random numbers follow from its seed, and only images take many cores."""
        threads = usable_cores() if self.problem.has_images else 1
        seed = self.plan.seed("evaluation")
        with using_threads(threads), seeded_torch(seed, self.device):
            yield np.random.default_rng(seed)


def check_same_spaces(plans: Mapping[Path, Plan]) -> None:
    """One set of states must fit every one of these runs."""

    def spaces_of(run: Path) -> tuple[object, ...]:
        problem = plans[run].problem
        observations = problem.observation_space
        return observations.shape or str(observations), observations.dtype, problem.action_space

    first, *others = plans
    for run in others:
        if spaces_of(run) != spaces_of(first):
            raise ValueError(f"{first} and {run} differ in their observations or actions")


class StateSet:
    """The observations on which a file's actions were taken, as this actor would see them."""

    def __init__(self, path: Path, actor: Actor) -> None:
        self._trajectories = read_trajectories(trajectories_file(path), actor.problem)
        self._tensor = actor.tensor
        self._rng = np.random.default_rng(actor.plan.seed("agent"))

    def sample(self, count: int) -> Tensor:
        return self._tensor(self._trajectories.sample(count, self._rng).observation)

    def fit(
        self, model: nn.Module, loss: Callable[[Tensor], Tensor], *, epochs: int, lr: float
    ) -> None:
        """Adam on the mean of a loss per state. An epoch draws as many states as there are."""
        optimizer = torch.optim.Adam(model.parameters(), lr, weight_decay=_WEIGHT_DECAY, fused=True)
        batches = math.ceil(len(self._trajectories.actions) / _BATCH_SIZE)
        model.train()
        with _without_denormals(), progress_bar("Fitting", _BAR, epochs) as bar:
            for epoch in range(epochs):
                total = torch.zeros(())
                for _ in range(batches):
                    optimizer.zero_grad()
                    mean = loss(self.sample(_BATCH_SIZE)).mean()
                    torch.autograd.backward(mean)
                    optimizer.step()
                    total = total + mean.detach()
                if not total.isfinite():
                    raise ValueError(f"the loss is not finite in epoch {epoch + 1}, at lr {lr:g}")
                bar.set_postfix_str(f"loss {total / batches:.4g}", refresh=False)
                bar.update()
        model.eval()


@contextmanager
def _without_denormals() -> Iterator[None]:
    """Unused weights decay to numbers so small that a CPU computes with them many times slower."""
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)
