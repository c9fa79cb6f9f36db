"""The torch projector: any module and loss on any device, and the reference for the fused one."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fqi import losses
from fqi.fitted.projectors import (
    Architecture,
    Batch,
    Monitor,
    Parameters,
    Projector,
    feature_matrix,
)
from fqi.learning import networks
from fqi.learning.devices import checked_device, seeded_torch
from fqi.learning.plugins import Loss, checked_loss, is_body
from fqi.mdp import MDP, Table
from fqi.mdp.samples import Indices
from fqi.registry import Part

_OPTIMIZERS = {"adam": torch.optim.Adam, "sgd": torch.optim.SGD}
_ONE_HOT_ENTRIES = 2**22  # the most that a user's module is given at once


class TorchProjector(Projector):
    """A module that maps (B, D) features to (B, A) values, with Adam or SGD.

    Without a `loss`, it is the squared error.
    """

    def __init__(
        self,
        mdp: MDP,
        arch: Architecture,
        rng: np.random.Generator,
        *,
        optimizer: str,
        lr: float,
        device: str = "cpu",
        loss: Loss | None = None,
    ) -> None:
        self._arch, self._device, self._loss = arch, checked_device(device), loss
        self._shape = mdp.num_states, mdp.num_actions
        self._features = arch.features(mdp)
        one_hot = self._features is None
        inputs = np.arange(mdp.num_states) if self._features is None else self._features
        self._inputs = torch.tensor(inputs, device=self._device)
        takes_rows = arch.module is not None and not is_body(arch.module, if_unclear=False)
        self._expand = one_hot and takes_rows
        limit = max(1, _ONE_HOT_ENTRIES // mdp.num_states)
        self._states_at_once = limit if self._expand else mdp.num_states
        self._forbidden = torch.tensor(~mdp.allowed, device=self._device)
        self._rng = rng
        with self._own_randomness():
            if arch.module:
                self.module = _users_module(arch.module, mdp, arch.widths(mdp)[0])
            else:
                self.module = networks.relu_network(arch.draw(mdp, rng), one_hot=one_hot)
            self.module.to(self._device, torch.float32)
            self.q()  # checks the output's shape, and gives lazy modules their parameters
        if not any(x.requires_grad for x in self.module.parameters()):
            raise ValueError(f"arch {arch.name!r} has no parameters to fit")
        self._optimizer = _OPTIMIZERS[optimizer](self.module.parameters(), lr=lr)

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
            per_sample = self._loss(q[row, a], y, allowed_q[row])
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


def in_network_units(function: Callable[..., Any], part: Part, value_scale: float) -> Loss:
    """A loss for outputs in units of `value_scale`, which still sees the MDP's own.

    fqi's losses without arguments are left in the network's, as their defaults suit rewards near 1.
    """
    per_sample = checked_loss(function)
    has_defaults = any(function is it for it in (losses.huber, losses.cql, losses.square_or_abs))
    scale = 1.0 if has_defaults else value_scale

    def loss(prediction: Tensor, target: Tensor, q: Tensor) -> Tensor:
        try:
            return per_sample(scale * prediction, scale * target, scale * q) / scale**2
        except (Exception, SystemExit) as error:
            raise part.failure(error) from error

    return loss


def try_loss(function: Callable[..., Any], part: Part) -> None:
    """Call the loss on one sample."""
    q = torch.zeros(1, 1, requires_grad=True)
    in_network_units(function, part, 1.0)(q[:, 0], torch.zeros(1), q)


def _users_module(part: Part, mdp: MDP, num_features: int) -> nn.Module:
    """A copy, since even a function may hand the same module to every run."""
    if is_body(part, if_unclear=False):
        return _body_with_head(part, mdp)
    found = part.load()
    module = found if isinstance(found, nn.Module) else part.call(num_features, mdp.num_actions)
    _check_is_module(part, module)
    return module if isinstance(found, type) else copy.deepcopy(module)


def _body_with_head(part: Part, mdp: MDP) -> nn.Module:
    """A body sees what a deep agent's would: the features, or else the state's number."""
    from fqi.gym import MDPEnv

    body = part.call(MDPEnv(mdp).observation_space)
    _check_is_module(part, body)
    body = copy.deepcopy(body)
    inputs = torch.zeros(2, dtype=torch.int64)
    if mdp.features is not None:
        inputs = torch.zeros(2, mdp.features.shape[1])
    try:
        with torch.no_grad():
            width = body.eval()(inputs).shape[-1]
    except Exception as error:
        raise part.failure(error) from error
    return nn.Sequential(body, nn.Linear(width, mdp.num_actions))


def _check_is_module(part: Part, module: object) -> None:
    if not isinstance(module, nn.Module):
        raise ValueError(f"arch {part.name!r} returned {type(module).__name__}, not an nn.Module")


def _joined(chunks: list[Tensor]) -> NDArray[np.float64]:
    return torch.cat(chunks).numpy(force=True).astype(np.float64)
