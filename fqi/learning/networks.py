"""Torch layers and networks, for the torch projector and for the deep agents."""

import math
from collections.abc import Iterable, Mapping, Sequence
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


class NoisyLinear(nn.Linear):
    """W = μ + σ ε with independent Gaussian ε (Fortunato et al., 2018). In eval mode, W = μ.

    An output is then Gaussian too, so it is drawn directly. That gives each sample its own W, for
    one draw per output in place of one per weight. σ starts at `sigma` / √inputs.
    """

    def __init__(self, inputs: int, outputs: int, *, sigma: float) -> None:
        super().__init__(inputs, outputs)
        first = sigma / math.sqrt(inputs)
        self.weight_sigma = nn.Parameter(torch.full_like(self.weight, first))
        self.bias_sigma = nn.Parameter(torch.full_like(self.bias, first))

    def forward(self, input: Tensor) -> Tensor:
        mean = super().forward(input)
        if not self.training:
            return mean
        floor = self.bias_sigma.square() + 1e-12  # the root has no gradient at 0
        variance = nn.functional.linear(input.square(), self.weight_sigma.square(), floor)
        return mean + variance.sqrt() * torch.randn_like(mean)


class NatureConvolutions(nn.Module):
    """The three convolutions of Mnih et al. (2015), from a batch of byte images to flat features.

    An image is (H, W), (H, W, C), or a stack of either along its first axis.
    """

    def __init__(self, shape: Sequence[int], *, stacked: bool) -> None:
        super().__init__()
        self._stacked = stacked
        height, width = shape[1:3] if stacked else shape[:2]
        channels = math.prod(shape) // (height * width)
        layers: list[nn.Module] = []
        for filters, size, stride in ((32, 8, 4), (64, 4, 2), (64, 3, 1)):
            layers += [nn.Conv2d(channels, filters, size, stride), nn.ReLU(inplace=True)]
            channels = filters
            height, width = ((side - size) // stride + 1 for side in (height, width))
        self.out_features = channels * height * width
        # Channels last is the faster layout on a CPU, and flattens without a copy.
        self.layers = nn.Sequential(*layers).to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, images: Tensor) -> Tensor:
        if self._stacked:
            images = torch.stack(images.unbind(1), 3)  # twice as fast as copying a permuted view
        pixels = images.reshape(*images.shape[:3], -1).to(torch.float32, copy=True).mul_(1 / 255)
        features: Tensor = self.layers(pixels.permute(0, 3, 1, 2))
        return features.permute(0, 2, 3, 1).flatten(1)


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
