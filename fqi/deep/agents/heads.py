"""What a Q-network says of each action: a value, a categorical distribution, or quantiles.

N is the number of outputs per action. In `target`, `following` is the target network's output at
the next state and action, (B, N), and the reward and the discount are (B, 1).
"""

import copy
from typing import Protocol

import torch
from torch import Tensor

from fqi import losses
from fqi.deep.agents.support import Support
from fqi.registry import Part


class Head(Protocol):
    size: int

    def q(self, outputs: Tensor) -> Tensor:
        """The mean return: (..., N) to (...)."""

    def target(self, following: Tensor, reward: Tensor, discount: Tensor) -> Tensor: ...

    def loss(self, outputs: Tensor, target: Tensor) -> Tensor:
        """(B,), from two of (B, N)."""


class Scalar:
    """Q itself, with y = r + γ Q'."""

    size = 1

    def __init__(self, loss: Part) -> None:
        self._loss = copy.deepcopy(loss.build())  # an instance may serve other runs too
        try:
            prediction = torch.zeros(2, requires_grad=True)
            losses.checked_per_sample(self._loss(prediction, torch.zeros(2)), prediction)
        except Exception as error:
            raise loss.failure(error) from error

    def q(self, outputs: Tensor) -> Tensor:
        return outputs[..., 0]

    def target(self, following: Tensor, reward: Tensor, discount: Tensor) -> Tensor:
        return reward + discount * following

    def loss(self, outputs: Tensor, target: Tensor) -> Tensor:
        return self._loss(outputs[:, 0], target[:, 0])  # type: ignore[no-any-return]


class Categorical:
    """C51 (Bellemare et al., 2017): logits over atoms z, and the target r + γ z."""

    def __init__(self, support: Support) -> None:
        self.support, self.atoms, self.size = support, support.atoms, len(support.atoms)

    def q(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(-1) @ self.atoms

    def target(self, following: Tensor, reward: Tensor, discount: Tensor) -> Tensor:
        moved = reward + discount * self.atoms
        return losses.categorical_projection(following.softmax(-1), moved, atoms=self.atoms)

    def loss(self, outputs: Tensor, target: Tensor) -> Tensor:
        return losses.cross_entropy(outputs, target)


class Quantiles:
    """QR-DQN (Dabney et al., 2018): equally likely values θ, and the targets r + γ θ'."""

    def __init__(self, size: int) -> None:
        self.size = size

    def q(self, outputs: Tensor) -> Tensor:
        return outputs.mean(-1)

    def target(self, following: Tensor, reward: Tensor, discount: Tensor) -> Tensor:
        return reward + discount * following

    def loss(self, outputs: Tensor, target: Tensor) -> Tensor:
        return losses.quantile_huber(outputs, target)
