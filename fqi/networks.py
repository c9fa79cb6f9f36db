"""Torch modules."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn


class StateLinear(nn.Linear):
    """A linear layer that also takes one-hot states as their indices, and then looks them up."""

    def forward(self, input: Tensor) -> Tensor:
        if input.is_floating_point():
            return super().forward(input)
        rows = self.weight.T[input]
        return rows if self.bias is None else rows + self.bias


class Mean(nn.Module):
    """The mean of several networks' outputs."""

    def __init__(self, members: Iterable[nn.Module]) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)

    def forward(self, input: Tensor) -> Tensor:
        return torch.stack([member(input) for member in self.members]).mean(0)


def relu_network(parameters: Mapping[str, NDArray[Any]], *, one_hot: bool) -> nn.Sequential:
    """The float32 stack of linear layers and ReLUs that has this state dict."""
    layers: list[nn.Module] = []
    for name, weight in parameters.items():
        if name.endswith(".weight"):
            kind = StateLinear if one_hot and not layers else nn.Linear
            bias = name.replace(".weight", ".bias") in parameters
            # On the meta device, so that no numbers are drawn from torch's global generator.
            layers += [kind(weight.shape[1], weight.shape[0], bias, device="meta"), nn.ReLU()]
    network = nn.Sequential(*layers[:-1]).to_empty(device="cpu")
    network.load_state_dict({name: torch.tensor(array) for name, array in parameters.items()})
    return network
