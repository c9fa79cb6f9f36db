"""The torch projector: any module on any device, and the reference for the fused one."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fqi import losses, networks
from fqi.fitted.architecture import Architecture, Parameters
from fqi.fitted.projectors.base import feature_matrix
from fqi.fitted.stopping import Monitor
from fqi.mdp import MDP, Table
from fqi.registry import Part

_OPTIMIZERS = {"adam": torch.optim.Adam, "sgd": torch.optim.SGD}
_ONE_HOT_ENTRIES = 2**22  # the most that a user's module is given at once


class TorchProjector:
    """A module that maps (B, D) features to (B, A) values, with Adam or SGD."""

    def __init__(
        self,
        mdp: MDP,
        arch: Architecture,
        rng: np.random.Generator,
        *,
        optimizer: str,
        lr: float,
        device: str,
    ) -> None:
        self._arch, self._device = arch, checked_device(device)
        self._shape = mdp.num_states, mdp.num_actions
        self._features = arch.features(mdp)
        one_hot = self._features is None
        inputs = np.arange(mdp.num_states) if self._features is None else self._features
        self._inputs = torch.tensor(inputs, device=self._device)
        self._expand = one_hot and arch.module is not None
        self._rng = rng
        with self._own_randomness():
            if arch.module:
                self.module = _users_module(arch.module, arch.widths(mdp)[0], mdp.num_actions)
            else:
                self.module = networks.relu_network(arch.draw(mdp, rng), one_hot=one_hot)
            self.module.to(self._device, torch.float32)
            self.q()  # checks the output's shape, and gives lazy modules their parameters
        self._optimizer = _OPTIMIZERS[optimizer](self.module.parameters(), lr=lr)

    def fit(self, target: Table, weights: Table, steps: int, monitor: Monitor) -> None:
        y, w = (
            torch.tensor(x, dtype=torch.float32, device=self._device) for x in (target, weights)
        )
        self.module.train()
        with torch.enable_grad(), self._own_randomness():
            for _ in range(steps):
                self._optimizer.zero_grad()
                total = 0.0
                for rows, q in self._forward():
                    loss = (w[rows] * losses.mse(q, y[rows])).sum()
                    loss.backward()  # type: ignore[no-untyped-call]
                    total += loss.item()
                self._optimizer.step()
                monitor.record(total)
                if monitor.stopped:
                    break

    def q(self) -> Table:
        self.module.eval()
        with torch.no_grad():
            return _joined([q for _, q in self._forward()])

    def hidden(self) -> Any:
        if self._arch.is_linear:
            return feature_matrix(self._features, self._shape[0])
        linear = [layer for layer in self.module.modules() if isinstance(layer, nn.Linear)]
        if not linear:
            raise ValueError(f"arch {self._arch.name!r} has no nn.Linear, so no last hidden layer")
        seen: list[Tensor] = []
        with linear[-1].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
            self.q()
        return _joined(seen)

    def parameters(self) -> Parameters:
        return {name: x.numpy(force=True).copy() for name, x in self.module.state_dict().items()}

    def _forward(self) -> Iterator[tuple[slice, Tensor]]:
        """Q on every state: at once, unless one-hot rows have to be written out."""
        num_states, num_actions = self._shape
        size = max(1, _ONE_HOT_ENTRIES // num_states) if self._expand else num_states
        for first in range(0, num_states, size):
            rows = slice(first, first + size)
            x = self._inputs[rows]
            q = self.module(nn.functional.one_hot(x, num_states).float() if self._expand else x)
            if not isinstance(q, Tensor) or q.shape != (len(x), num_actions):
                got = tuple(q.shape) if isinstance(q, Tensor) else type(q).__name__
                raise ValueError(
                    f"arch {self._arch.name!r} must return shape {(len(x), num_actions)}, not {got}"
                )
            yield rows, q

    @contextmanager
    def _own_randomness(self) -> Iterator[None]:
        """Seed what a user's module draws (weights, dropout) from the run, then restore torch."""
        on_gpu = self._device.type == "cuda"
        if not self._arch.module:
            yield
            return
        with torch.random.fork_rng([self._device] if on_gpu else []):
            seed = int(self._rng.integers(2**63))
            torch.default_generator.manual_seed(seed)
            if on_gpu:
                with torch.cuda.device(self._device):
                    torch.cuda.manual_seed(seed)
            yield


@contextmanager
def one_thread() -> Iterator[None]:
    """Small networks gain nothing from threads, and the order of their sums would vary."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def checked_device(name: str) -> torch.device:
    """The device, if this machine has it."""
    try:
        torch.ones(1, device=name).item()
    except Exception as error:  # torch raises several kinds, AssertionError among them
        reason = str(error).splitlines()[0].split(". ")[0]
        raise ValueError(f"device {name!r} cannot be used here: {reason}") from None
    return torch.device(name)


def _users_module(part: Part, num_features: int, num_actions: int) -> nn.Module:
    found = part.load()
    if isinstance(found, nn.Module):
        return copy.deepcopy(found)
    module = part.call(num_features, num_actions)
    if not isinstance(module, nn.Module):
        raise ValueError(f"arch {part.name!r} returned {type(module).__name__}, not an nn.Module")
    return module


def _joined(chunks: list[Tensor]) -> NDArray[np.float64]:
    return torch.cat(chunks).numpy(force=True).astype(np.float64)
