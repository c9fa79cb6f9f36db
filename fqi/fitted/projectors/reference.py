"""The torch projector: any module on any device, and the reference for the fused one."""

import copy
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fqi import losses
from fqi.fitted.architecture import Architecture, Parameters
from fqi.fitted.projectors.base import Batch, Monitor, feature_matrix
from fqi.fitted.projectors.loss import checked_loss, suits_unit_values
from fqi.fitted.settings import Settings
from fqi.fitted.slot import Slot
from fqi.learning import networks
from fqi.learning.devices import checked_device, seeded_torch
from fqi.mdp import MDP, Table
from fqi.mdp.samples import Indices
from fqi.registry import Part

_OPTIMIZERS = {"adam": torch.optim.Adam, "sgd": torch.optim.SGD}
_ONE_HOT_ENTRIES = 2**22  # the most that a user's module is given at once


class TorchProjector:
    """A module that maps (B, D) features to (B, A) values, with Adam or SGD.

    Without a `loss`, it is the squared error. The module's outputs and the targets are in units of
    `value_scale`, and a loss is given them in the MDP's own, unless it is fqi's at its defaults.
    """

    def __init__(
        self,
        mdp: MDP,
        arch: Architecture,
        rng: np.random.Generator,
        settings: Settings,
        loss: Slot | None = None,
        *,
        value_scale: float = 1.0,
    ) -> None:
        self._arch, self._device = arch, checked_device(settings.device)
        self._loss = None if loss is None else checked_loss(loss)
        self._scale = 1.0 if loss and suits_unit_values(loss) else value_scale
        self._shape = mdp.num_states, mdp.num_actions
        self._features = arch.features(mdp)
        one_hot = self._features is None
        inputs = np.arange(mdp.num_states) if self._features is None else self._features
        self._inputs = torch.tensor(inputs, device=self._device)
        self._expand = one_hot and arch.module is not None
        limit = max(1, _ONE_HOT_ENTRIES // mdp.num_states)
        self._states_at_once = limit if self._expand else mdp.num_states
        self._forbidden = torch.tensor(~mdp.allowed, device=self._device)
        self._rng = rng
        with self._own_randomness():
            if arch.module:
                self.module = _users_module(arch.module, arch.widths(mdp)[0], mdp.num_actions)
            else:
                self.module = networks.relu_network(arch.draw(mdp, rng), one_hot=one_hot)
            self.module.to(self._device, torch.float32)
            self.q()  # checks the output's shape, and gives lazy modules their parameters
        if not any(x.requires_grad for x in self.module.parameters()):
            raise ValueError(f"arch {arch.name!r} has no parameters to fit")
        self._optimizer = _OPTIMIZERS[settings.optimizer](self.module.parameters(), lr=settings.lr)

    def fit(self, batch: Batch, steps: int, monitor: Monitor, draws: Indices | None = None) -> None:
        chunks = self._chunks(batch) if draws is None else []
        self.module.train()
        with torch.enable_grad(), self._own_randomness():
            for step in range(steps):
                if draws is not None:
                    chunks = self._chunks(Batch._make(column[draws[step]] for column in batch))
                self._optimizer.zero_grad()
                total = sum(self._backward(*chunk) for chunk in chunks)
                self._optimizer.step()
                monitor.record(total)
                if monitor.stopped:
                    break

    def move_away_from(self, other: Parameters) -> None:
        """If the module was handed over with these very parameters, add a fresh draw to each."""
        ours = self.parameters()
        if not all(np.array_equal(array, other.get(name, ())) for name, array in ours.items()):
            return
        with torch.no_grad(), self._own_randomness():
            for parameter in self.module.parameters():
                if parameter.requires_grad and parameter.numel():
                    fan_in = parameter[0].numel() if parameter.ndim > 1 else parameter.numel()
                    parameter.add_(torch.empty_like(parameter).uniform_(-1, 1) / fan_in**0.5)

    def save(self) -> None:
        self._saved = copy.deepcopy((self.module.state_dict(), self._optimizer.state_dict()))

    def restore(self) -> None:
        parameters, optimizer = copy.deepcopy(self._saved)
        self.module.load_state_dict(parameters)
        self._optimizer.load_state_dict(optimizer)

    def q(self) -> Table:
        self.module.eval()
        with torch.no_grad():
            return _joined(
                [self._forward(x) for x in torch.split(self._inputs, self._states_at_once)]
            )

    def hidden(self) -> Any:
        if self._arch.is_linear:
            return feature_matrix(self._features, self._shape[0])
        seen: list[Tensor] = []  # in the order of the calls, which need not be that of the modules
        chunks = []
        self.module.eval()
        with torch.no_grad(), ExitStack() as hooks:
            for layer in self.module.modules():
                if isinstance(layer, nn.Linear):
                    hooks.enter_context(
                        layer.register_forward_pre_hook(lambda _, x: seen.append(x[0]))
                    )
            for x in torch.split(self._inputs, self._states_at_once):
                self._forward(x)
                if not seen:
                    raise ValueError(
                        f"arch {self._arch.name!r} has no nn.Linear, so no hidden layer"
                    )
                chunks.append(seen[-1].reshape(len(x), -1))
                seen.clear()
        return _joined(chunks)

    def parameters(self) -> Parameters:
        return {name: x.numpy(force=True).copy() for name, x in self.module.state_dict().items()}

    def _chunks(self, batch: Batch) -> list[list[Tensor]]:
        """The arguments of `_backward`. Each state goes through the module once."""
        states, row = np.unique(batch.state, return_inverse=True)
        chunks = []
        for first in range(0, len(states), self._states_at_once):
            here = (row >= first) & (row < first + self._states_at_once)
            arrays = (
                states[first : first + self._states_at_once],
                row[here] - first,
                batch.action[here],
                batch.target[here].astype(np.float32),
                batch.weight[here].astype(np.float32),
            )
            chunks.append([torch.as_tensor(array, device=self._device) for array in arrays])
        return chunks

    def _backward(self, states: Tensor, row: Tensor, a: Tensor, y: Tensor, w: Tensor) -> float:
        """Add the gradient of these samples' weighted loss, and return that loss."""
        q = self._forward(self._inputs[states])
        if self._loss is None:
            per_sample = losses.mse(q[row, a], y)
        else:
            allowed_q = q.masked_fill(self._forbidden[states], -torch.inf)
            scale = self._scale
            per_sample = self._loss(scale * q[row, a], scale * y, scale * allowed_q[row]) / scale**2
        loss = (w * per_sample).sum()
        loss.backward()  # type: ignore[no-untyped-call]
        return loss.item()

    def _forward(self, x: Tensor) -> Tensor:
        num_states, num_actions = self._shape
        try:
            q = self.module(nn.functional.one_hot(x, num_states).float() if self._expand else x)
        except Exception as error:
            if self._arch.module is None:
                raise
            raise self._arch.module.failure(error) from error
        if not isinstance(q, Tensor) or q.shape != (len(x), num_actions):
            got = tuple(q.shape) if isinstance(q, Tensor) else type(q).__name__
            raise ValueError(
                f"arch {self._arch.name!r} must return shape {(len(x), num_actions)}, not {got}"
            )
        return q

    def _own_randomness(self) -> AbstractContextManager[None]:
        """Seed what a user's module draws from the run."""
        if not self._arch.module:
            return nullcontext()
        return seeded_torch(int(self._rng.integers(2**63)), self._device)


def _users_module(part: Part, num_features: int, num_actions: int) -> nn.Module:
    """A copy, since even a function may hand the same module to every run."""
    found = part.load()
    module = found if isinstance(found, nn.Module) else part.call(num_features, num_actions)
    if not isinstance(module, nn.Module):
        raise ValueError(f"arch {part.name!r} returned {type(module).__name__}, not an nn.Module")
    return module if isinstance(found, type) else copy.deepcopy(module)


def _joined(chunks: list[Tensor]) -> NDArray[np.float64]:
    return torch.cat(chunks).numpy(force=True).astype(np.float64)
